//! Devices, pods and events as rows and as JSON, for the several commands that list them.

use super::output::{self, Format, Table};
use super::sheet::Sheet;
use crate::control::ops::describe::LATEST_EVENTS;
use crate::control::ops::query::DeviceList;
use crate::control::state::events::DatedEvent;
use crate::control::state::health;
use crate::control::state::health::{DUPLICATE_ID, Health, Problem, Verdict};
use crate::control::state::snapshot::Member;
use crate::control::state::view::{Device, Liveness};
use crate::protocol::command::Pods;
use crate::protocol::delivery::Download;
use crate::protocol::device_info::{DeviceInfo, Timetable};
use crate::protocol::labels::{ARCH, DEVICE_ID, OS};
use crate::protocol::names::DeviceId;
use crate::protocol::record::Cordon;
use crate::protocol::workload::{Pod, PodState, WorkloadState, WorkloadStatus};
use crate::sys::{clock, text};
use serde::Serialize;
use serde_json::{Value, json};
use std::borrow::Cow;
use std::time::{Duration, SystemTime};

#[derive(Serialize)]
pub(crate) struct DeviceJson<'a> {
    #[serde(flatten)]
    info: Cow<'a, DeviceInfo>,
    status: Liveness,
    last_seen: String,
    duplicate_id: bool,
    health: Health,
    problems: Vec<Problem>,
}

impl<'a> DeviceJson<'a> {
    pub(crate) fn new(member: &Member<'a>, verdict: &Verdict) -> Self {
        Self {
            info: member.info(),
            status: member.liveness,
            last_seen: clock::rfc3339_millis(member.device.last_seen),
            duplicate_id: verdict.has(DUPLICATE_ID),
            health: verdict.health(),
            problems: verdict.troubles().cloned().collect(),
        }
    }
}

/// `online`, or `online,drained`.
pub(crate) fn device_status(liveness: Liveness, cordon: Cordon) -> String {
    output::join([liveness.as_str()].into_iter().chain(cordon.words()))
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
    Table::listing(format, if format.is_wide() { &COLUMNS } else { &COLUMNS[..8] })
}

pub(crate) fn print_devices(list: &DeviceList) -> anyhow::Result<()> {
    let fleet = list.snapshot();
    let mut table = devices(Format::Table);
    for member in fleet.members() {
        table.row(device_row(&member, &health::of_device(fleet, &member), fleet.now));
    }
    table.print()
}

/// A device that is away shows no figures or conditions, since its last ones may be long past.
pub(crate) fn device_row(member: &Member<'_>, verdict: &Verdict, now: SystemTime) -> [String; 13] {
    let device = member.device;
    let DeviceInfo { inventory, usage, .. } = &device.info;
    let current =
        |cell: String| if member.liveness == Liveness::Online { cell } else { String::new() };
    let mut codes: Vec<&str> = verdict.troubles().map(|one| &*one.code).collect();
    codes.dedup();
    let own_labels =
        member.labels.iter().filter(|(key, _)| ![ARCH, OS, DEVICE_ID].contains(&key.as_str()));
    [
        device.info.device_id.to_string(),
        device_status(member.liveness, member.cordon),
        output::age(device.last_seen, now),
        current(usage.cpu_percent.map(|percent| format!("{percent:.0}%")).unwrap_or_default()),
        current(output::share(usage.memory_mib, inventory.memory_mib)),
        current(output::share(usage.disk_mib, inventory.disk_mib)),
        current(output::join(codes)),
        output::join(own_labels.map(|(key, value)| format!("{key}={value}"))),
        device.info.agent_version.clone(),
        output::join(inventory.addresses.first()),
        current(usage.temperature_c.map(|celsius| format!("{celsius:.0}°C")).unwrap_or_default()),
        current(text::span(Duration::from_secs(usage.uptime_s))),
        format!("{} {}", inventory.os, inventory.arch).trim().into(),
    ]
}

/// One copy of one container on one device.
pub(crate) struct ListedPod<'a> {
    device: &'a DeviceId,
    liveness: Liveness,
    pub workload: &'a WorkloadStatus,
    pod: &'a Pod,
    download: Option<Download>,
    timetable: Option<&'a Timetable>,
}

pub(crate) fn pods_of(device: &Device, liveness: Liveness) -> impl Iterator<Item = ListedPod<'_>> {
    let id = &device.info.device_id;
    let workloads = device.info.workloads.iter();
    workloads.flat_map(move |workload| {
        let download = device.download(&workload.name);
        let schedules = &device.extras.schedules;
        let timetable = move |pod: &Pod| {
            let name = || Pods::one(&workload.name, &pod.name, pod.replica).to_string();
            schedules.iter().find(|one| one.pod == name())
        };
        workload.pods.iter().map(move |pod| ListedPod {
            device: id,
            liveness,
            workload,
            pod,
            download,
            timetable: timetable(pod),
        })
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
    Table::listing(format, if format.is_wide() { &COLUMNS } else { &COLUMNS[..6] })
}

fn time(seconds: u32) -> String {
    output::timestamp(u64::from(seconds) * 1000)
}

/// The state of a pod with a schedule, with its last result and its next run.
fn runs(state: PodState, Timetable { last, exit, next, .. }: &Timetable) -> String {
    let last = match (last.map(time), exit) {
        (Some(at), Some(code)) => format!("{at}: exit {code}; "),
        (Some(at), None) if state == PodState::Running => format!("since {at}; "),
        (Some(at), None) => format!("{at}: cut short; "),
        (None, _) => String::new(),
    };
    format!("{state} ({last}next {})", next.map_or("waits for the clock".into(), time))
}

impl ListedPod<'_> {
    pub(crate) fn is_among(&self, pods: &Pods) -> bool {
        self.workload.name == pods.deployment && pods.covers(&self.pod.name, self.pod.replica)
    }

    fn spec(&self) -> &str {
        self.workload.running.as_ref().unwrap_or(&self.workload.spec)
    }

    pub(crate) fn row(&self) -> [String; 9] {
        let Self { device, liveness, workload, pod, download, timetable } = self;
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
                Liveness::Online if let Some(download) = download => {
                    format!("{} ({download})", pod.state)
                }
                Liveness::Online if let Some(timetable) = timetable => runs(pod.state, timetable),
                Liveness::Online => pod.state.to_string(),
                away if let Some(timetable) = timetable => {
                    format!("was {} (device {})", runs(pod.state, timetable), away.as_str())
                }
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
        let Self { device, liveness, workload, pod, download, timetable } = self;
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
            "download": download,
            "schedule": timetable.map(|one| json!({
                "last_run": one.last.map(time), "last_exit_code": one.exit, "next_run": one.next.map(time),
            })),
        })
    }
}

pub(crate) fn events(all: &[DatedEvent], format: Format) -> Table {
    let mut table = Table::listing(format, &["TIME", "DEVICE", "LEVEL", "REASON", "MESSAGE"]);
    all.iter().for_each(|event| table.row(event_row(event)));
    table
}

pub(crate) fn event_row(DatedEvent { device, time, event }: &DatedEvent) -> [String; 5] {
    let level = event.level.as_str().into();
    [clock::rfc3339(*time), device.to_string(), level, event.reason.clone(), event.text()]
}

/// The part of a description.
pub(crate) fn latest_events(sheet: &mut Sheet, latest: &[DatedEvent]) {
    sheet.table("Events", events(latest, Format::Table));
    if latest.len() == LATEST_EVENTS {
        sheet.field("Earlier", "`fleetctl get events` lists any");
    }
}
