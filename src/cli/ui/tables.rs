//! Devices, pods and events as rows and as JSON, for the several commands that list them.

use super::output::{self, Format, Table};
use crate::control::state::events::DatedEvent;
use crate::control::state::view::{Device, Liveness};
use crate::protocol::command::Pods;
use crate::protocol::device_info::DeviceInfo;
use crate::protocol::labels::{ARCH, DEVICE_ID, OS};
use crate::protocol::names::DeviceId;
use crate::protocol::workload::{Pod, PodState, WorkloadState, WorkloadStatus};
use crate::sys::{clock, text};
use serde::Serialize;
use serde_json::{Value, json};
use std::time::{Duration, SystemTime};

/// Listed among a device's conditions. The device can't report it: only its heartbeats show it.
pub(crate) const DUPLICATE_ID: &str = "duplicate-id";

#[derive(Serialize)]
pub(crate) struct DeviceJson<'a> {
    #[serde(flatten)]
    info: &'a DeviceInfo,
    status: Liveness,
    last_seen: String,
    duplicate_id: bool,
}

impl<'a> DeviceJson<'a> {
    pub(crate) fn new(device: &'a Device, now: SystemTime) -> Self {
        Self {
            info: &device.info,
            status: device.liveness(now),
            last_seen: clock::rfc3339_millis(device.last_seen),
            duplicate_id: device.is_duplicated(now),
        }
    }
}

/// `online`, or `online,drained`.
pub(crate) fn device_status(device: &Device, now: SystemTime) -> String {
    output::join([device.liveness(now).as_str()].into_iter().chain(device.info.cordon.words()))
}

pub(crate) fn devices(format: Format) -> Table {
    const COLUMNS: [&str; 13] = [
        "DEVICE",
        "STATUS",
        "SEEN",
        "CPU",
        "MEMORY",
        "DISK",
        "CONDITIONS",
        "LABELS",
        "VERSION",
        "ADDRESS",
        "TEMP",
        "UPTIME",
        "SYSTEM",
    ];
    Table::new(if format == Format::Wide { &COLUMNS } else { &COLUMNS[..8] })
}

pub(crate) fn device_row(device: &Device, now: SystemTime) -> [String; 13] {
    let DeviceInfo { inventory, usage, labels, conditions, .. } = &device.info;
    let duplicate = device.is_duplicated(now).then_some(DUPLICATE_ID);
    let own_labels =
        labels.iter().filter(|(key, _)| ![ARCH, OS, DEVICE_ID].contains(&key.as_str()));
    [
        device.info.device_id.to_string(),
        device_status(device, now),
        output::age(device.last_seen, now),
        usage.cpu_percent.map(|percent| format!("{percent:.0}%")).unwrap_or_default(),
        output::share(usage.memory_mib, inventory.memory_mib),
        output::share(usage.disk_mib, inventory.disk_mib),
        output::join(duplicate.into_iter().chain(conditions.iter().map(|c| c.code.as_str()))),
        output::join(own_labels.map(|(key, value)| format!("{key}={value}"))),
        device.info.agent_version.clone(),
        output::join(inventory.addresses.first()),
        usage.temperature_c.map(|celsius| format!("{celsius:.0}°C")).unwrap_or_default(),
        text::span(Duration::from_secs(usage.uptime_s)),
        format!("{} {}", inventory.os, inventory.arch).trim().into(),
    ]
}

/// One copy of one container on one device.
pub(crate) struct ListedPod<'a> {
    device: &'a DeviceId,
    liveness: Liveness,
    pub workload: &'a WorkloadStatus,
    pod: &'a Pod,
}

pub(crate) fn pods_of(device: &Device, liveness: Liveness) -> impl Iterator<Item = ListedPod<'_>> {
    let id = &device.info.device_id;
    let workloads = device.info.workloads.iter();
    workloads.flat_map(move |workload| {
        workload.pods.iter().map(move |pod| ListedPod { device: id, liveness, workload, pod })
    })
}

pub(crate) fn pods(format: Format) -> Table {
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

impl ListedPod<'_> {
    pub(crate) fn is_among(&self, pods: &Pods) -> bool {
        self.workload.name == pods.deployment && pods.covers(&self.pod.name, self.pod.replica)
    }

    fn spec(&self) -> &str {
        self.workload.running.as_ref().unwrap_or(&self.workload.spec)
    }

    pub(crate) fn row(&self) -> [String; 9] {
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

    pub(crate) fn json(&self) -> Value {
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

pub(crate) fn events(all: &[DatedEvent]) -> Table {
    let mut table = Table::new(&["TIME", "DEVICE", "LEVEL", "REASON", "MESSAGE"]);
    all.iter().for_each(|event| table.row(event_row(event)));
    table
}

pub(crate) fn event_row(DatedEvent { device, time, event }: &DatedEvent) -> [String; 5] {
    let level = event.level.as_str().into();
    [clock::rfc3339(*time), device.to_string(), level, event.reason.clone(), event.text()]
}
