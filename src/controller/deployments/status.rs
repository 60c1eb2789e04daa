//! A `FleetDeployment`'s status. `Ready`, `Reconciling` and `Stalled` are as Flux's kstatus reads them. Pure.

use crate::control::ops::owned::Pins;
use crate::control::state::health::Health;
use crate::control::state::status::Phase;
use crate::controller::api::{camel, message};
use crate::controller::fleet::Progress;
use crate::protocol::plan::Entry;
use crate::protocol::rollout::State;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Stage {
    Ready,
    Reconciling,
    /// It stays so until someone acts.
    Stalled,
}

/// How a resource stands, and why.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct Finding {
    pub stage: Stage,
    pub reason: String,
    pub message: String,
}

impl Finding {
    /// `code` is a word like `rollout-halted`.
    pub(super) fn new(stage: Stage, code: &str, words: impl ToString) -> Self {
        Self { stage, reason: camel(code), message: message(&words.to_string()) }
    }

    /// For the version that the resource asks for.
    pub(super) fn of_current(entry: &Entry, progress: &Progress) -> Self {
        let Counts { selected, ready, .. } = Counts::of(progress);
        let tally = format!("{ready} of {selected} devices are ready");
        let is_rolling = entry.course().is_some_and(|course| course.state == State::Running);
        let has = |phase| progress.devices.contains_key(&phase);
        match progress.verdict.0.first() {
            Some(worst) => {
                // A rollout may tolerate a failure, and else it is about to halt.
                let is_stalled = worst.health == Health::Failing && !is_rolling;
                let stage = if is_stalled { Stage::Stalled } else { Stage::Reconciling };
                let code = if is_rolling && worst.health == Health::Updating {
                    "rolling-out"
                } else {
                    &worst.code
                };
                let is_news = !worst.message.is_empty() && worst.health != Health::Updating;
                Self::new(stage, code, if is_news { &worst.message } else { &tally })
            }
            None if has(Phase::Working) || has(Phase::Struggling) || has(Phase::Failed) => {
                Self::new(Stage::Reconciling, "workload-waiting", tally)
            }
            None => Self::new(Stage::Ready, "ready", tally),
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Counts {
    selected: usize,
    ready: usize,
    updating: usize,
    /// For their wave, their update window or an uncordon, or on the version before a halt.
    waiting: usize,
    failed: usize,
    offline: usize,
}

impl Counts {
    /// For devices that run another version than the resource's.
    pub(super) fn hold_back(&mut self) {
        self.waiting += std::mem::take(&mut self.ready);
    }

    pub(super) fn of(Progress { devices, .. }: &Progress) -> Self {
        let count = |phase| devices.get(&phase).copied().unwrap_or(0);
        Self {
            selected: devices.values().sum(),
            ready: count(Phase::Done),
            updating: count(Phase::Working) + count(Phase::Struggling),
            waiting: count(Phase::Held),
            failed: count(Phase::Failed),
            offline: count(Phase::Offline),
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Condition {
    #[serde(rename = "type")]
    kind: String,
    status: String,
    pub reason: String,
    message: String,
    pub observed_generation: i64,
    last_transition_time: String,
}

/// The last generation that went into the plan.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Applied {
    pub generation: i64,
    pub spec: String,
    /// Kept here too, so that a wiped server gets the same bytes again.
    pub images: Pins,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Status {
    observed_generation: i64,
    conditions: Vec<Condition>,
    pub devices: Counts,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub applied: Option<Applied>,
    /// What will not work quite as the author may expect.
    pub notes: Vec<String>,
}

impl Status {
    pub(super) fn ready(&self) -> Option<&Condition> {
        self.conditions.iter().find(|one| one.kind == "Ready")
    }

    /// `now` is in RFC 3339.
    pub(super) fn conclude(&mut self, finding: &Finding, generation: i64, now: &str) {
        self.observed_generation = generation;
        let all = [
            ("Ready", Stage::Ready),
            ("Reconciling", Stage::Reconciling),
            ("Stalled", Stage::Stalled),
        ];
        let conditions = all.map(|(kind, stage)| {
            let status = if stage == finding.stage { "True" } else { "False" };
            let same = self.conditions.iter().find(|old| old.kind == kind && old.status == status);
            let is_told = stage == finding.stage || stage == Stage::Ready;
            Condition {
                kind: kind.into(),
                status: status.into(),
                reason: finding.reason.clone(),
                message: if is_told { finding.message.clone() } else { String::new() },
                observed_generation: generation,
                last_transition_time: same.map_or(now, |old| &old.last_transition_time).into(),
            }
        });
        self.conditions = conditions.into();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_condition_keeps_its_time_until_it_turns() {
        let mut status = Status::default();
        status.conclude(&Finding::new(Stage::Reconciling, "applying", ""), 1, "first");
        let before = status.clone();
        status.conclude(&Finding::new(Stage::Reconciling, "applying", ""), 1, "second");
        assert_eq!(status, before);
        status.conclude(&Finding::new(Stage::Ready, "ready", ""), 1, "third");
        let times = Vec::from_iter(status.conditions.iter().map(|one| &*one.last_transition_time));
        assert_eq!(times, ["third", "third", "first"]);
    }
}
