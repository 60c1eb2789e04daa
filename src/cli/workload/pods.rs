//! `fleetctl get pods` and `fleetctl delete pod`. A pod is one copy of one container on one device.

use crate::cli::flags::words;
use crate::cli::ui::output::{self, Format};
use crate::cli::ui::tables;
use crate::control::ops;
use crate::control::store::target::Target;
use crate::protocol::command::Pods;
use crate::protocol::names::{DeploymentName, DeviceId};
use crate::protocol::selector::Selector;
use crate::protocol::workload::WorkloadStatus;
use anyhow::{Context, Result};

const DOWNLOADS_TOLD: usize = 20;

#[derive(Debug, clap::Args)]
pub struct GetArgs {
    /// Only this deployment's
    deployment: Option<DeploymentName>,
    /// Only on this device
    #[arg(short, long, value_name = "ID")]
    device: Option<DeviceId>,
    /// Only on devices with these labels
    #[arg(short = 'l', long)]
    selector: Option<Selector>,
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: Format,
}

pub(crate) async fn get(target: &Target, args: GetArgs) -> Result<()> {
    let list =
        ops::query::devices_among(target, args.device.as_ref(), args.selector.as_ref()).await?;
    let watch = list.watch();
    if let Some(id) = &args.device {
        ops::query::require_device(target, watch, id).await?;
    }
    let selector = args.selector.unwrap_or_default();
    let chosen = || list.snapshot().matching(&selector).map(|member| member.device);
    let is_wanted = |workload: &WorkloadStatus| {
        args.deployment.as_ref().is_none_or(|name| *name == workload.name)
    };
    let pods = chosen()
        .flat_map(|device| tables::pods_of(device, device.liveness(watch.now())))
        .filter(|one| is_wanted(one.workload));
    if args.output == Format::Json {
        return output::json(&pods.map(|one| one.json()).collect::<Vec<_>>());
    }
    let mut table = tables::pods(args.output);
    pods.for_each(|one| table.row(one.row()));
    table.print_or(match &args.deployment {
        Some(name) => format!("No device reports a pod of {name}."),
        None => "No pods.".into(),
    })?;
    let (mut empty, mut told) = (0, 0..DOWNLOADS_TOLD);
    for device in chosen() {
        for one in device
            .info
            .workloads
            .iter()
            .filter(|one| is_wanted(one) && one.pods.is_empty() && !one.is_well())
        {
            match device.download(&one.name).filter(|_| told.next().is_some()) {
                Some(download) => output::note(format_args!(
                    "note: {}/{} has no container yet ({download})",
                    device.info.device_id, one.name
                )),
                None => empty += 1,
            }
        }
    }
    let empty = match empty {
        0 => return Ok(()),
        1 => "1 workload reports".into(),
        count => format!("{count} workloads report"),
    };
    output::note(format_args!("note: {empty} no container; `fleetctl get deployments` shows why"));
    Ok(())
}

/// The pods to delete, as `delete pod` and `act` name them.
pub(crate) fn parse(given: &[String]) -> Result<(DeviceId, Pods)> {
    let (id, pods) = words::device_and_any_pods(given)?;
    Ok((id, pods.context("name the pod as DEVICE/DEPLOYMENT[/CONTAINER[/REPLICA]]")?))
}

pub(crate) async fn delete(target: &Target, given: &[String]) -> Result<()> {
    let (id, pods) = parse(given)?;
    for pod in ops::remote::recreate(target, &id, pods).await? {
        output::print(format_args!("pod {pod} deleted; the device makes it anew"))?;
    }
    Ok(())
}
