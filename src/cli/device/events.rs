//! `fleetctl get events`.

use crate::cli::ui::output::{self, Format};
use crate::cli::ui::tables;
use crate::cli::ui::terminal::Terminal;
use crate::control::ops;
use crate::control::ops::query::EventQuery;
use crate::control::state::events::{DatedEvent, PER_DEVICE};
use crate::control::store::target::Target;
use crate::protocol::names::{DeploymentName, DeviceId};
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

pub(crate) async fn get(target: &Target, args: GetArgs) -> Result<()> {
    let query = EventQuery {
        device: args.device.as_ref(),
        deployment: args.deployment.as_ref(),
        limit: args.tail,
    };
    if args.watch {
        return follow(target, &query, args.output).await;
    }
    let one_more = EventQuery { limit: args.tail.saturating_add(1), ..query };
    let mut events = ops::query::events(target, &one_more).await?;
    if events.len() > args.tail {
        events.remove(0);
        output::note(format_args!("note: these are the latest {}; --tail shows more", args.tail));
    } else if args.device.is_some() && events.len() == PER_DEVICE {
        output::note(format_args!("note: only a device's last {PER_DEVICE} events are kept"));
    }
    match args.output {
        Format::Json => output::json(&events.iter().map(DatedEvent::json).collect::<Vec<_>>()),
        _ => tables::events(&events, args.output).print_or("No events."),
    }
}

async fn follow(target: &Target, query: &EventQuery<'_>, format: Format) -> Result<()> {
    let mut table = tables::events(&[], format);
    let show = |events: &[DatedEvent]| {
        for event in events {
            match format {
                Format::Json => output::json_line(&event.json())?,
                _ => table.row(tables::event_row(event)),
            }
        }
        table.print()
    };
    match ops::query::watch_events(target, query, show, &mut Terminal::default()).await? {}
}
