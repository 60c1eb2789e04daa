//! `fleetctl get devices` and `fleetctl delete device`.

use crate::cli::ui::output::{self, Format};
use crate::cli::ui::tables::{self, DeviceJson};
use crate::cli::ui::terminal::Terminal;
use crate::control::ops;
use crate::control::state::view::Device;
use crate::control::state::watch::FleetWatch;
use crate::control::store::target::Target;
use crate::protocol::names::DeviceId;
use crate::protocol::selector::Selector;
use anyhow::Result;

#[derive(Debug, clap::Args)]
pub struct GetArgs {
    /// Only this device
    id: Option<DeviceId>,
    /// Only devices with these labels, such as 'site=paris,tier in (edge,lab),!retired'
    #[arg(short = 'l', long)]
    selector: Option<Selector>,
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: Format,
    /// Then print a device again whenever it changes. With -o json, one object a line
    #[arg(short, long)]
    watch: bool,
}

pub(crate) async fn get(target: &Target, args: GetArgs) -> Result<()> {
    let watch = ops::query::devices(target, args.id.as_ref()).await?;
    if watch.is_live_only() {
        output::note("note: the server has no JetStream, so only connected devices are listed");
    }
    if watch.view.ignored() > 0 {
        let messages = output::count(watch.view.ignored() as usize, "message");
        output::note(format_args!("note: ignored {messages} that no agent could have sent"));
    }
    let selector = args.selector.unwrap_or_default();
    if args.watch {
        return follow(watch, &selector, args.output).await;
    } else if let Some(id) = &args.id {
        ops::query::require_device(target, &watch, id).await?;
    }
    let now = watch.now();
    let chosen = watch.view.devices().filter(|device| selector.matches(&device.info.labels));
    if args.output == Format::Json {
        return output::json(
            &chosen.map(|device| DeviceJson::new(device, now)).collect::<Vec<_>>(),
        );
    }
    let mut table = tables::devices(args.output);
    chosen.for_each(|device| table.row(tables::device_row(device, now)));
    table.print_or(match watch.view.devices().count() {
        0 => format!(
            "No devices in fleet {} yet. On a device, `fleet-agent doctor` tells why.",
            target.fleet
        ),
        all => format!("No device matches {selector}; the fleet has {all}."),
    })
}

async fn follow(watch: FleetWatch, selector: &Selector, format: Format) -> Result<()> {
    let mut table = tables::devices(format);
    let show = |devices: &[&Device], now| {
        for device in devices {
            match format {
                Format::Json => output::json_line(&DeviceJson::new(device, now))?,
                _ => table.row(tables::device_row(device, now)),
            }
        }
        table.print()
    };
    match ops::query::watch_devices(watch, selector, show, &mut Terminal::default()).await? {}
}

pub(crate) async fn delete(target: &Target, ids: &[DeviceId]) -> Result<()> {
    let forgotten = |id: &DeviceId, is_online| {
        output::print(format_args!("device {id} deleted"))?;
        if is_online {
            output::note(format_args!("note: {id} is online, and returns with its next heartbeat"));
        }
        Ok(())
    };
    Ok(ops::device::forget(target, ids, forgotten).await?)
}
