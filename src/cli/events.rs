//! `fleetctl get events`.

use super::outage::Outage;
use super::output::{self, Format, Table};
use crate::control::Target;
use crate::control::events::{DatedEvent, EventLog};
use crate::protocol::names::{DeploymentName, DeviceId};
use crate::sys::clock;
use anyhow::Result;

#[derive(Debug, clap::Args)]
pub struct GetArgs {
    /// Only this device's
    #[arg(short, long, value_name = "ID")]
    device: Option<DeviceId>,
    /// Only those about this deployment
    #[arg(long, value_name = "NAME")]
    deployment: Option<DeploymentName>,
    /// How many of the latest to show
    #[arg(long, value_name = "N", default_value_t = 100)]
    tail: usize,
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: Format,
    /// Then print new ones as they arrive. With -o json, one object a line
    #[arg(short, long)]
    watch: bool,
}

pub async fn get(target: &Target, args: GetArgs) -> Result<()> {
    let wanted =
        |dated: &DatedEvent| args.deployment.is_none() || dated.event.deployment == args.deployment;
    let (mut log, mut events) =
        EventLog::load(target, args.device.as_ref(), args.tail, wanted).await?;
    let mut table = table();
    if !args.watch {
        if args.output == Format::Json {
            return output::json(&events.iter().map(DatedEvent::json).collect::<Vec<_>>());
        }
        events.iter().for_each(|event| table.row(row(event)));
        return table.print_or("No events.");
    }
    let mut outage = Outage::default();
    loop {
        for event in events.drain(..) {
            match args.output {
                Format::Json => output::json_line(&event.json())?,
                _ => table.row(row(&event)),
            }
        }
        table.print()?;
        events.extend(outage.filter(log.next().await).filter(wanted));
    }
}

pub fn table() -> Table {
    Table::new(&["TIME", "DEVICE", "LEVEL", "REASON", "MESSAGE"])
}

pub fn row(DatedEvent { device, time, event }: &DatedEvent) -> [String; 5] {
    let level = event.level.as_str().into();
    [clock::rfc3339(*time), device.to_string(), level, event.reason.clone(), event.text()]
}
