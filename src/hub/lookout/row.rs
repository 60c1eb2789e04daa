//! What the hub keeps of one device besides its heartbeat: its health in a word, and its recent past.

use crate::control::events::DatedEvent;
use crate::control::view::{Device, Liveness};
use crate::hub::catalogue::Place;
use crate::protocol::condition::Code;
use crate::protocol::upgrade::UpgradeState;
use crate::protocol::workload::{Verdict, WorkloadState};
use crate::sys::clock;
use serde::Serialize;
use std::collections::VecDeque;
use std::time::SystemTime;

/// An hour, at the default heartbeat.
const SAMPLES: usize = 120;
const EVENTS: usize = 10;
const PROBLEMS: usize = 8;

/// The worst first.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Health {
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
pub struct Sample(u32, Option<u8>, Option<u8>, Option<i16>);

#[derive(Debug, Default)]
pub struct Row {
    /// The board's version at its last change.
    pub version: u64,
    /// What the rest was worked out from: liveness, whether it has a tunnel, and whether its id is duplicated.
    pub basis: Option<(Liveness, bool, bool)>,
    pub health: Health,
    /// Short, and the same on every device that has one, so that they can be counted.
    pub problems: Vec<String>,
    pub places: Vec<Place>,
    pub samples: VecDeque<Sample>,
    pub events: VecDeque<DatedEvent>,
}

pub fn memory_percent(device: &Device) -> Option<u8> {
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
pub fn plain(code: &str) -> &str {
    let is_plain =
        code.len() <= 40 && code.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'-');
    if is_plain { code } else { "unknown" }
}

impl Row {
    pub fn judge(&mut self, device: &Device, liveness: Liveness, is_duplicated: bool) {
        let info = &device.info;
        let conditions = info.conditions.iter().map(|one| {
            let is_grave =
                Code::ALL.iter().any(|code| code.as_str() == one.code && code.fails_readiness());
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
    pub fn sample(&mut self, device: &Device) {
        let seconds = |time: SystemTime| clock::since_epoch(time).as_secs() as u32;
        let (now, usage) = (seconds(device.last_seen), &device.info.usage);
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

    pub fn note(&mut self, event: DatedEvent) {
        push(&mut self.events, event, EVENTS);
    }
}

/// The oldest makes room.
pub fn push<T>(queue: &mut VecDeque<T>, item: T, most: usize) {
    if queue.len() == most {
        queue.pop_front();
    }
    queue.push_back(item);
}
