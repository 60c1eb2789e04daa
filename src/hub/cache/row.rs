//! What the hub keeps of one device besides its heartbeat: its health in a word, and its recent past.

use crate::control::state::events::DatedEvent;
use crate::control::state::view::{Device, Liveness};
use crate::hub::discovery::catalogue::Place;
use crate::protocol::condition::Code;
use crate::protocol::upgrade::UpgradeState;
use crate::protocol::workload::{Verdict, WorkloadState};
use crate::sys::clock;
use serde::Serialize;
use std::collections::VecDeque;
use std::time::SystemTime;

/// An hour of samples, at the default heartbeat interval.
const SAMPLES: usize = 120;
const EVENTS: usize = 10;
const PROBLEMS: usize = 8;

/// The worst first.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Health {
    Failing,
    Offline,
    Warning,
    Updating,
    /// Stopped, drained or paused, and so by someone's choice.
    Resting,
    #[default]
    Fine,
}

/// Unix seconds, the percentages of CPU and memory, and degrees.
#[derive(Debug, Clone, Copy, Serialize)]
pub(crate) struct Sample(u32, Option<u8>, Option<u8>, Option<i16>);

/// What a row is worked out from, besides the heartbeat.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Basis {
    /// A silence that may be the server's doesn't count.
    pub liveness: Liveness,
    pub has_tunnel: bool,
    pub is_duplicated: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Row {
    /// The board's version at its last change.
    pub version: u64,
    pub basis: Option<Basis>,
    pub health: Health,
    /// Short, and the same on every device that has one, so that they can be counted.
    pub problems: Vec<String>,
    pub places: Vec<Place>,
    pub samples: VecDeque<Sample>,
    pub events: VecDeque<DatedEvent>,
}

pub(crate) fn memory_percent(device: &Device) -> Option<u8> {
    Some(
        device
            .info
            .usage
            .memory_mib
            .saturating_mul(100)
            .checked_div(device.info.inventory.memory_mib)?
            .min(100) as u8,
    )
}

/// A code that is safe as a label's value. A device can send any text.
pub(crate) fn plain(code: &str) -> &str {
    let is_plain =
        code.len() <= 40 && code.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'-');
    if is_plain { code } else { "unknown" }
}

impl Row {
    pub(crate) fn judge(&mut self, device: &Device, liveness: Liveness, is_duplicated: bool) {
        let info = &device.info;
        let conditions = info.conditions.iter().map(|one| {
            let is_grave = one.known_code().is_some_and(Code::fails_readiness);
            (if is_grave { Health::Failing } else { Health::Warning }, plain(&one.code).to_owned())
        });
        let workloads = info.workloads.iter().filter_map(|one| {
            use WorkloadState::*;
            let (health, word) = match (one.state, one.verdict) {
                (Running, Verdict::Probation) => (Health::Updating, "on-probation".into()),
                (Running | Done | Drained | Staged, _) => return None,
                (Degraded | RolledBack | Refused, _) => (Health::Failing, one.state.to_string()),
                (Retrying | Unmanaged | Unknown, _) => (Health::Warning, one.state.to_string()),
                (Pending | Pulling | Starting | Removing | Deferred, _) => {
                    (Health::Updating, one.state.to_string())
                }
            };
            Some((health, format!("{} {word}", one.name)))
        });
        let upgrade = info.upgrade.iter().filter_map(|one| {
            let health = match one.state {
                UpgradeState::Done | UpgradeState::Undone => return None,
                UpgradeState::Downloading | UpgradeState::Installing | UpgradeState::Probation => {
                    Health::Updating
                }
                _ => Health::Warning,
            };
            Some((health, format!("upgrade {}", one.state)))
        });
        let cordon = info.cordon.words().map(|word| (Health::Resting, word.into()));
        let mut all: Vec<_> = match liveness {
            Liveness::Online => conditions
                .chain(workloads)
                .chain(upgrade)
                .chain(cordon)
                .chain(is_duplicated.then(|| (Health::Warning, "duplicate-id".into())))
                .collect(),
            Liveness::Offline => vec![(Health::Offline, "offline".into())],
            Liveness::Stopped => vec![(Health::Resting, "stopped".into())],
        };
        all.sort();
        all.dedup();
        self.health = all.first().map(|(health, _)| *health).unwrap_or_default();
        self.problems = all.into_iter().take(PROBLEMS).map(|(_, words)| words).collect();
    }

    /// Heartbeats that a change brought forward are left out, so that a busy device has as long a past.
    pub(crate) fn sample(&mut self, device: &Device) {
        let seconds = |time: SystemTime| clock::since_epoch(time).as_secs() as u32;
        let now = seconds(device.last_seen);
        let usage = &device.info.usage;
        if self
            .samples
            .back()
            .is_none_or(|last| now.abs_diff(last.0) >= (device.info.interval_s / 2).max(1))
        {
            let sample = Sample(
                now,
                usage.cpu_percent.map(|percent| percent.round().min(100.0) as u8),
                memory_percent(device),
                usage.temperature_c.map(|celsius| celsius.round() as i16),
            );
            push(&mut self.samples, sample, SAMPLES);
        }
    }

    pub(crate) fn note(&mut self, event: DatedEvent) {
        push(&mut self.events, event, EVENTS);
    }
}

/// Drops the oldest item if the queue is full.
pub(super) fn push<T>(queue: &mut VecDeque<T>, item: T, most: usize) {
    if queue.len() == most {
        queue.pop_front();
    }
    queue.push_back(item);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::control::state::fixture::TestFleet;
    use serde_json::{Value, json};

    fn judged(patch: Value, liveness: Liveness) -> (Health, String) {
        let mut fleet = TestFleet::new();
        let mut row = Row::default();
        row.judge(fleet.hear("a", patch).view.devices().next().unwrap(), liveness, false);
        (row.health, row.problems.join(", "))
    }

    #[test]
    fn the_worst_problem_gives_the_health_and_comes_first() {
        let report = |state, verdict| TestFleet::new().report(state, verdict, json!({}));
        let codes = |all: &[&str]| json!({ "conditions": Value::from_iter(all.iter().map(|code| json!({ "code": code }))) });
        for (patch, health, problems) in [
            (report("running", "passed"), Health::Fine, ""),
            (report("running", "probation"), Health::Updating, "web on-probation"),
            (report("retrying", "pending"), Health::Warning, "web retrying"),
            (report("rolled-back", "failed"), Health::Failing, "web rolled-back"),
            (json!({ "cordon": { "drained": true } }), Health::Resting, "drained"),
            (codes(&["disk-low", "<b>"]), Health::Warning, "disk-low, unknown"),
            (codes(&["disk-low", "tunnel-rejected"]), Health::Failing, "tunnel-rejected, disk-low"),
        ] {
            assert_eq!(judged(patch, Liveness::Online), (health, problems.into()));
        }
    }

    #[test]
    fn what_a_silent_device_last_said_needs_no_attention() {
        let failing = TestFleet::new().report("degraded", "failed", json!({}));
        assert_eq!(judged(failing.clone(), Liveness::Offline), (Health::Offline, "offline".into()));
        assert_eq!(judged(failing, Liveness::Stopped), (Health::Resting, "stopped".into()));
    }
}
