//! The heartbeat. It is whole every time, so one message repairs any loss.

use super::condition::Condition;
use super::labels::Labels;
use super::names::{DeviceId, HostName};
use super::record::Cordon;
use super::upgrade::UpgradeStatus;
use super::workload::WorkloadStatus;
use serde::{Deserialize, Serialize};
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

impl DeviceInfo {
    /// Gives up the workloads' details until it is small enough to be stored: a device whose
    /// heartbeats were refused would seem offline.
    pub fn shrink_to_fit(&mut self) {
        let cuts: [fn(&mut Vec<WorkloadStatus>); 4] = [
            |all| all.iter_mut().flat_map(|one| &mut one.pods).for_each(|pod| pod.ports.clear()),
            |all| all.iter_mut().for_each(|one| one.pods.clear()),
            |all| all.iter_mut().for_each(|one| one.reason = None),
            |all| all.truncate(100),
        ];
        for cut in cuts {
            if self.workloads.is_empty()
                || serde_json::to_vec(self)
                    .is_ok_and(|body| body.len() <= super::MAX_REPORT_BYTES - 1024)
            {
                return;
            }
            cut(&mut self.workloads);
        }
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
    fn fields_from_a_newer_agent_are_ignored() {
        let newer = r#"{"device_id":"a","instance":"1","interval_s":5,"state":"running",
            "gpu":[1],"usage":{"fan_rpm":9,"uptime_s":7}}"#;
        assert_eq!(serde_json::from_str::<DeviceInfo>(newer).unwrap().usage.uptime_s, 7);
    }
}
