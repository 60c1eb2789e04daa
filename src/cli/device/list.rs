//! `fleetctl get devices` and `fleetctl delete device`.

use crate::cli::ui::output::{self, Format};
use crate::cli::ui::tables::{self, DeviceJson};
use crate::cli::ui::terminal::Terminal;
use crate::control::ops;
use crate::control::ops::query::DeviceList;
use crate::control::state::health::{self, Verdict};
use crate::control::state::snapshot::Member;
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
    let wanted = args.selector.as_ref().filter(|_| !args.watch);
    let list = ops::query::devices_among(target, args.id.as_ref(), wanted).await?;
    let watch = list.watch();
    if watch.is_live_only() {
        output::note("note: the server has no JetStream, so only connected devices are listed");
    }
    if watch.view.ignored() > 0 {
        let messages = output::count(watch.view.ignored() as usize, "message");
        output::note(format_args!("note: ignored {messages} that no agent could have sent"));
    }
    let selector = args.selector.unwrap_or_default();
    if args.watch {
        return follow(list, &selector, args.output).await;
    } else if let Some(id) = &args.id {
        ops::query::require_device(target, watch, id).await?;
    } else if let unheard @ [_, ..] = &list.unheard().await?[..] {
        let devices = output::devices(unheard);
        output::note(format_args!(
            "note: the restored backup also has {devices}, not heard from since"
        ));
    }
    let fleet = list.snapshot();
    let chosen =
        fleet.matching(&selector).map(|member| (health::of_device(fleet, &member), member));
    if args.output == Format::Json {
        let objects = chosen.map(|(verdict, member)| DeviceJson::new(&member, &verdict));
        return output::json(&objects.collect::<Vec<_>>());
    }
    let mut table = tables::devices(args.output);
    chosen
        .for_each(|(verdict, member)| table.row(tables::device_row(&member, &verdict, fleet.now)));
    table.print_or(match watch.count() {
        0 => format!(
            "No devices in fleet {} yet. On a device, `fleet-agent doctor` tells why.",
            target.fleet
        ),
        all => format!("No device matches {selector}; the fleet has {all}."),
    })
}

async fn follow(list: DeviceList, selector: &Selector, format: Format) -> Result<()> {
    let mut table = tables::devices(format);
    let show = |devices: &[(Member<'_>, Verdict)], now| {
        for (member, verdict) in devices {
            match format {
                Format::Json => output::json_line(&DeviceJson::new(member, verdict))?,
                _ => table.row(tables::device_row(member, verdict, now)),
            }
        }
        table.print()
    };
    match ops::query::watch_devices(list, selector, show, &mut Terminal::default()).await? {}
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
