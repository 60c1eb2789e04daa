//! `fleetctl get pods` and `fleetctl delete pod`. A pod is one copy of one container on one device.

use super::devices;
use super::output::{self, Format, Table};
use super::remote::{self, Remote};
use crate::control::view::{Device, Liveness};
use crate::control::watch::FleetWatch;
use crate::control::{Target, command};
use crate::protocol::command::{Command, Pods};
use crate::protocol::names::{DeploymentName, DeviceId};
use crate::protocol::selector::Selector;
use crate::protocol::workload::{Pod, PodState, WorkloadState, WorkloadStatus};
use anyhow::{Context, Result};
use serde_json::{Value, json};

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

pub struct Listed<'a> {
    device: &'a DeviceId,
    liveness: Liveness,
    workload: &'a WorkloadStatus,
    pod: &'a Pod,
}

pub fn of(device: &Device, liveness: Liveness) -> impl Iterator<Item = Listed<'_>> {
    let (id, workloads) = (&device.info.device_id, device.info.workloads.iter());
    workloads.flat_map(move |workload| {
        workload.pods.iter().map(move |pod| Listed { device: id, liveness, workload, pod })
    })
}

pub async fn get(target: &Target, args: GetArgs) -> Result<()> {
    let watch = FleetWatch::load(target, args.device.as_ref()).await?;
    if let Some(id) = args.device.filter(|id| watch.view.device(id).is_none()) {
        return Err(devices::unknown(target, &id).await);
    }
    let selector = args.selector.unwrap_or_default();
    let chosen = || watch.view.devices().filter(|device| selector.matches(&device.info.labels));
    let wanted = |workload: &WorkloadStatus| {
        args.deployment.as_ref().is_none_or(|name| *name == workload.name)
    };
    let pods = chosen()
        .flat_map(|device| of(device, device.liveness(watch.now())))
        .filter(|one| wanted(one.workload));
    if args.output == Format::Json {
        return output::json(&pods.map(|one| one.json()).collect::<Vec<_>>());
    }
    let mut table = table(args.output);
    pods.for_each(|one| table.row(one.row()));
    table.print_or(
        args.deployment
            .as_ref()
            .map_or("No pods.".into(), |name| format!("No device reports a pod of {name}.")),
    )?;
    let absent = chosen().flat_map(|device| &device.info.workloads);
    match absent.filter(|one| wanted(one) && one.pods.is_empty()).count() {
        0 => {}
        count => output::note(format_args!(
            "note: {} no container yet; `fleetctl get deployments` shows why",
            match count {
                1 => "1 workload has".into(),
                _ => format!("{count} workloads have"),
            }
        )),
    }
    Ok(())
}

/// Gives the names of the pods that the device has removed, and makes anew.
pub async fn recreate(target: &Target, id: &DeviceId, pods: Option<Pods>) -> Result<Vec<String>> {
    let pods = pods.context("name the pod as DEVICE/DEPLOYMENT[/CONTAINER[/REPLICA]]")?;
    let deleted =
        command::lines(&Remote::one(target, id).await?.bucket, id, Command::Recreate(pods)).await?;
    Ok(deleted.iter().map(|pod| format!("{id}/{pod}")).collect())
}

pub async fn delete(target: &Target, words: &[String]) -> Result<()> {
    let (id, pods) = remote::place(words)?;
    recreate(target, &id, pods).await?.iter().try_for_each(|pod| {
        output::print(format_args!("pod {pod} deleted; the device makes it anew"))
    })
}

pub fn table(format: Format) -> Table {
    const COLUMNS: [&str; 9] = [
        "DEVICE",
        "DEPLOYMENT",
        "CONTAINER",
        "STATE",
        "RESTARTS",
        "PORTS",
        "SPEC",
        "VERDICT",
        "REASON",
    ];
    Table::new(if format == Format::Wide { &COLUMNS } else { &COLUMNS[..6] })
}

impl Listed<'_> {
    pub fn is_among(&self, pods: &Pods) -> bool {
        self.workload.name == pods.deployment && pods.covers(&self.pod.name, self.pod.replica)
    }

    fn spec(&self) -> &str {
        self.workload.running.as_ref().unwrap_or(&self.workload.spec)
    }

    pub fn row(&self) -> [String; 9] {
        let Self { device, liveness, workload, pod } = self;
        [
            device.to_string(),
            workload.name.to_string(),
            if pod.replica == 0 {
                pod.name.to_string()
            } else {
                format!("{}/{}", pod.name, pod.replica)
            },
            match liveness {
                Liveness::Online if workload.state == WorkloadState::Unknown => {
                    format!("was {} (podman does not answer)", pod.state)
                }
                Liveness::Online => pod.state.to_string(),
                away => format!("was {} (device {})", pod.state, away.as_str()),
            },
            pod.restarts.to_string(),
            output::join(&pod.ports),
            self.spec().into(),
            workload.verdict.to_string(),
            workload.reason.clone().unwrap_or_default(),
        ]
    }

    pub fn json(&self) -> Value {
        let Self { device, liveness, workload, pod } = self;
        json!({
            "name": format!("{device}/{}/{}/{}", workload.name, pod.name, pod.replica),
            "device_id": device,
            "device_status": liveness,
            "deployment": workload.name,
            "container": pod.name,
            "replica": pod.replica,
            "state": if workload.state == WorkloadState::Unknown { PodState::Unknown } else { pod.state },
            "restarts": pod.restarts,
            "ports": pod.ports,
            "spec": self.spec(),
            "verdict": workload.verdict,
            "reason": workload.reason,
        })
    }
}
