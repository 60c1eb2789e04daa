//! The heartbeat. It is whole every time, so one message repairs any loss.

use super::condition::Condition;
use super::delivery::Download;
use super::labels::Labels;
use super::names::{DeploymentName, DeviceId, HostName};
use super::record::Cordon;
use super::upgrade::UpgradeStatus;
use super::workload::WorkloadStatus;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::net::IpAddr;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct DeviceInfo {
    #[serde(default = "first_format")]
    pub v: u32,
    pub device_id: DeviceId,
    #[serde(default)]
    pub labels: Labels,
    #[serde(default)]
    pub agent_version: String,
    /// Random for each run of the agent. Two that take turns on one id reveal a cloned device.
    pub instance: String,
    pub interval_s: u32,
    pub state: RunState,
    #[serde(default)]
    pub inventory: Inventory,
    #[serde(default)]
    pub usage: Usage,
    #[serde(default, skip_serializing_if = "super::is_default")]
    pub advertise_address: Option<HostName>,
    #[serde(default)]
    pub allow: Vec<String>,
    /// The device runs no containers, whatever selects it.
    #[serde(default, skip_serializing_if = "super::is_default")]
    pub no_runtime: bool,
    #[serde(default, skip_serializing_if = "super::is_default")]
    pub cordon: Cordon,
    /// Of the newest plan that the device has seen.
    #[serde(default)]
    pub plan_generation: u64,
    #[serde(default)]
    pub workloads: Vec<WorkloadStatus>,
    #[serde(default, skip_serializing_if = "super::is_default")]
    pub upgrade: Option<UpgradeStatus>,
    #[serde(default)]
    pub conditions: Vec<Condition>,
}

pub(super) fn first_format() -> u32 {
    1
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RunState {
    Running,
    Stopping,
}

/// What a device is. In a container, `cpus` and `memory_mib` are the container's limits.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Inventory {
    pub hostname: String,
    pub os: String,
    pub kernel: String,
    pub arch: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
    pub cpus: f32,
    pub memory_mib: u64,
    /// The size of the filesystem that holds the state folder.
    pub disk_mib: u64,
    pub addresses: Vec<IpAddr>,
}

/// What changes all the time, and so never triggers a heartbeat.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Usage {
    /// Of all `cpus`, since the previous reading. The first heartbeat has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpu_percent: Option<f32>,
    pub memory_mib: u64,
    pub disk_mib: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub temperature_c: Option<f32>,
    pub uptime_s: u64,
}

/// The heartbeat's fields that came after [`DeviceInfo`] was fixed. They travel in the same object.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Extras {
    /// The highest generation that the device has seen of its record, the keys and the upgrades.
    /// Version 0.1 doesn't say.
    pub held: Option<u64>,
    /// The first crash of each wanted version that had passed its probation.
    #[serde(skip_serializing_if = "super::is_default")]
    pub crashed: BTreeMap<DeploymentName, String>,
    /// The device has no `root_keys`, and so can't tell a scoped operator's word from anyone's.
    #[serde(skip_serializing_if = "super::is_default")]
    pub unchecked: bool,
    /// How many workloads did not fit.
    #[serde(skip_serializing_if = "super::is_default")]
    pub omitted: usize,
    /// Of the images that are on their way through the fleet.
    #[serde(skip_serializing_if = "super::is_default")]
    pub downloads: BTreeMap<DeploymentName, Download>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub schedules: Vec<Timetable>,
}

/// The last and the next run of a pod that has a schedule. Times are Unix seconds by the device's clock.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Timetable {
    /// `DEPLOYMENT/CONTAINER/REPLICA`.
    pub pod: String,
    pub last: Option<u32>,
    /// None while that run lasts, or if it was cut short.
    pub exit: Option<i32>,
    /// None while the clock can't be trusted.
    pub next: Option<u32>,
}

/// What a heartbeat may take before its [`Extras`] and the condition that tells of a cut.
const ROOM: usize = super::MAX_REPORT_BYTES - 4096;

fn size(value: &impl Serialize) -> usize {
    serde_json::to_vec(value).map_or(usize::MAX, |body| body.len())
}

impl DeviceInfo {
    /// Gives up the workloads' details until it is small enough to be stored: a device whose
    /// heartbeats were refused would seem offline.
    pub fn shrink_to_fit(&mut self) {
        self.shrink();
    }

    /// The same, and says what was left out.
    pub(crate) fn shrink(&mut self) -> Option<&'static str> {
        type Cut = fn(&mut WorkloadStatus);
        let cuts: [(Cut, &str); 3] = [
            (|one| one.pods.iter_mut().for_each(|pod| pod.ports.clear()), "ports"),
            (|one| one.pods.clear(), "pods"),
            (|one| one.reason = None, "pods and reasons"),
        ];
        let mut lacking = None;
        for (cut, words) in cuts {
            if self.workloads.is_empty() || size(self) <= ROOM {
                return lacking;
            }
            self.workloads.iter_mut().for_each(cut);
            lacking = Some(words);
        }
        let mut excess = size(self).saturating_sub(ROOM);
        // Those in trouble and those that changed last are the ones that somebody is waiting for.
        let interest = |one: &WorkloadStatus| (!one.is_well(), one.generation);
        while excess > 0
            && let Some(dullest) =
                (0..self.workloads.len()).min_by_key(|at| interest(&self.workloads[*at]))
        {
            excess = excess.saturating_sub(size(&self.workloads.remove(dullest)));
            lacking = Some("pods, reasons and some of the deployments");
        }
        lacking
    }

    /// Its pods are then only as they were last seen.
    #[cfg(feature = "operator")]
    pub(crate) fn has_lost_runtime(&self) -> bool {
        self.conditions
            .iter()
            .any(|one| one.code == super::condition::Code::RuntimeUnavailable.as_str())
    }

    /// Whether the two differ in more than usage.
    pub fn differs_from(&self, other: &Self) -> bool {
        *self != Self { usage: self.usage.clone(), ..other.clone() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_documented_heartbeat_is_exactly_the_format() {
        let page = include_str!("../../docs/protocol.md");
        let example = page.split("```json").nth(1).unwrap().split("```").next().unwrap();
        let info: DeviceInfo = serde_json::from_str(example).unwrap();
        let json = |text: &str| serde_json::from_str::<serde_json::Value>(text).unwrap();
        assert_eq!(json(&serde_json::to_string(&info).unwrap()), json(example));
    }

    #[test]
    fn a_heartbeat_that_is_too_large_keeps_the_workloads_in_trouble_and_the_latest() {
        let workloads = (0..2000).map(|number| {
            let state = if number == 3 { "degraded" } else { "running" };
            serde_json::json!({ "name": format!("d{number}"), "gen": number, "state": state, "verdict": "passed" })
        });
        let beat = serde_json::json!({
            "device_id": "a", "instance": "1", "interval_s": 5, "state": "running", "workloads": Vec::from_iter(workloads),
        });
        let mut info: DeviceInfo = serde_json::from_value(beat).unwrap();
        assert!(info.shrink().unwrap().ends_with("some of the deployments"));
        assert!((ROOM - 2000..=ROOM).contains(&size(&info)));
        let kept = Vec::from_iter(info.workloads.iter().map(|one| one.generation));
        assert_eq!((kept[0], kept[kept.len() - 1]), (3, 1999));
        assert_eq!(info.shrink(), None);
    }

    #[test]
    fn fields_from_a_newer_agent_are_ignored() {
        let newer = r#"{"device_id":"a","instance":"1","interval_s":5,"state":"running",
            "gpu":[1],"usage":{"fan_rpm":9,"uptime_s":7}}"#;
        assert_eq!(serde_json::from_str::<DeviceInfo>(newer).unwrap().usage.uptime_s, 7);
    }
}
