//! `fleetctl top`.

use crate::cli::ui::output::{self, Format, Table};
use crate::cli::ui::terminal::Terminal;
use crate::control::ops;
use crate::control::ops::remote::Scope;
use crate::control::state::view::Liveness;
use crate::control::store::target::Target;
use crate::protocol::command::Usage;
use crate::protocol::device_info::DeviceInfo;
use crate::protocol::names::{DeploymentName, DeviceId};
use crate::protocol::selector::Selector;
use anyhow::Result;
use serde_json::{Value, json};
use std::cmp::Reverse;

#[derive(Debug, clap::Subcommand)]
pub enum Top {
    /// Online devices, as of their last heartbeats
    #[command(aliases = ["device", "nodes", "node"])]
    Devices(Flags),
    /// Containers, as their devices measure them now
    #[command(alias = "pod")]
    Pods {
        /// Only this deployment's
        deployment: Option<DeploymentName>,
        /// Only on this device
        #[arg(short, long, value_name = "ID", conflicts_with = "selector")]
        device: Option<DeviceId>,
        #[command(flatten)]
        flags: Flags,
    },
}

#[derive(Debug, clap::Args)]
pub struct Flags {
    /// Only devices with these labels
    #[arg(short = 'l', long)]
    selector: Option<Selector>,
    /// What to put the highest of first
    #[arg(long, value_name = "WHAT", default_value = "cpu")]
    sort_by: Order,
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: Format,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Order {
    Cpu,
    Memory,
}

pub(crate) async fn run(target: &Target, top: Top) -> Result<()> {
    match top {
        Top::Devices(flags) => devices(target, flags).await,
        Top::Pods { deployment, device, flags } => pods(target, deployment, device, flags).await,
    }
}

async fn devices(target: &Target, flags: Flags) -> Result<()> {
    let list = ops::query::devices_among(target, None, flags.selector.as_ref()).await?;
    let watch = list.watch();
    let selector = flags.selector.unwrap_or_default();
    let online =
        watch.view.devices().filter(|device| device.liveness(watch.now()) == Liveness::Online);
    let mut all: Vec<_> =
        online.map(|device| &device.info).filter(|info| selector.matches(&info.labels)).collect();
    let load = |info: &DeviceInfo| match flags.sort_by {
        Order::Cpu => info.usage.cpu_percent.unwrap_or(0.0),
        Order::Memory => info.usage.memory_mib as f32 / info.inventory.memory_mib.max(1) as f32,
    };
    all.sort_by(|a, b| load(b).total_cmp(&load(a)));
    if flags.output == Format::Json {
        let objects = all.iter().map(|DeviceInfo { device_id, usage, inventory, .. }| {
json!({ "device_id": device_id, "usage": usage, "inventory": inventory })
});
        return output::json(&Value::from_iter(objects));
    }
    let mut table = Table::listing(
        flags.output,
        &["DEVICE", "CPUS", "CPU%", "MEMORY", "MEMORY%", "DISK%", "TEMP", "PODS"],
    );
    for DeviceInfo { device_id, inventory, usage, workloads, .. } in all {
        table.row([
            device_id.to_string(),
            inventory.cpus.to_string(),
            usage.cpu_percent.map(|percent| format!("{percent:.0}%")).unwrap_or_default(),
            output::size(usage.memory_mib),
            output::share(usage.memory_mib, inventory.memory_mib),
            output::share(usage.disk_mib, inventory.disk_mib),
            usage.temperature_c.map(|celsius| format!("{celsius:.0}°C")).unwrap_or_default(),
            workloads.iter().map(|one| one.pods.len()).sum::<usize>().to_string(),
        ]);
    }
    table.print_or(format_args!("No online device matches {selector}."))
}

async fn pods(
    target: &Target,
    deployment: Option<DeploymentName>,
    device: Option<DeviceId>,
    flags: Flags,
) -> Result<()> {
    let scope = device.map_or(Scope::Matching(flags.selector.unwrap_or_default()), Scope::Device);
    let mut usage =
        ops::remote::usage(target, &scope, deployment.as_ref(), &mut Terminal::default()).await?;
    usage.answers.sort_by_key(|(_, one)| match flags.sort_by {
        Order::Cpu => Reverse(one.cpu_milli.into()),
        Order::Memory => Reverse(one.memory_bytes),
    });
    if flags.output == Format::Json {
        let objects = usage.answers.iter().map(|(id, one)| {
            let mut object = json!(one);
            object["device_id"] = json!(id);
            object
        });
        output::json(&Value::from_iter(objects))?;
    } else {
        let mut table = Table::listing(flags.output, &["DEVICE", "POD", "CPU", "MEMORY", "PIDS"]);
        for (id, Usage { pod, cpu_milli, memory_bytes, pids }) in &usage.answers {
            table.row([
                id.to_string(),
                pod.to_string(),
                format!("{cpu_milli}m"),
                output::bytes(*memory_bytes),
                pids.to_string(),
            ]);
        }
        table.print_or("No pod is running.")?;
    }
    Ok(usage.check()?)
}
