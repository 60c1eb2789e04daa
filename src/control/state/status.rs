//! Each device's progress towards a deployment's current version. Pure.

use super::snapshot::{FleetSnapshot, Member};
use super::view::Liveness;
use crate::protocol::condition::Code;
use crate::protocol::delivery::Download;
use crate::protocol::names::DeploymentName;
use crate::protocol::plan::{Assignment, Entry, Slot};
use crate::protocol::rollout::State;
use crate::protocol::upgrade::UpgradeState;
use crate::protocol::workload::{Pod, PodState, Verdict, WorkloadState, WorkloadStatus};
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    /// It will stay so until someone acts.
    Failed,
    /// It is trying, and may yet succeed.
    Struggling,
    Offline,
    Working,
    /// It waits as it was told to: for its wave, its update window or an uncordon.
    Held,
    Done,
}

/// What a device is doing about a change. It displays as a word that devices can be counted by.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeploymentState {
    /// As the device reports it.
    Workload(WorkloadState),
    /// As the device reports an upgrade of its agent.
    Upgrade(UpgradeState),
    OnProbation,
    /// It has not acted on the change yet.
    Waiting,
    AwaitingWave,
    /// The rollout was halted before its wave.
    Halted,
    Paused,
    Drained,
    /// It has a newer version than the plan.
    Ahead,
    /// It still has a deployment that the plan has no word of.
    Orphaned,
    /// A container crashed after the version had passed its probation.
    Crashed,
    /// Offline or stopped.
    Away(Liveness),
    /// It fell silent during its wave, and may still return.
    Silent,
    /// It fell silent during its wave, and did not return.
    WentSilent,
    /// It was still in this state at the rollout's deadline.
    Overdue(Box<Self>, Duration),
}

impl fmt::Display for DeploymentState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Workload(state) => return state.fmt(f),
            Self::Upgrade(state) => return state.fmt(f),
            Self::Overdue(state, deadline) => {
                return write!(f, "still {state} after {}", humantime::format_duration(*deadline));
            }
            Self::OnProbation => "on-probation",
            Self::Waiting => "waiting",
            Self::AwaitingWave => "awaiting-wave",
            Self::Halted => "halted",
            Self::Paused => "paused",
            Self::Drained => "drained",
            Self::Ahead => "ahead",
            Self::Orphaned => "orphaned",
            Self::Crashed => "crashed",
            Self::Away(liveness) => liveness.as_str(),
            Self::Silent => "silent",
            Self::WentSilent => "went silent",
        })
    }
}

/// How one deployment is doing on one device.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeploymentStatus {
    pub phase: Phase,
    pub state: DeploymentState,
    pub reason: Option<String>,
    /// Its containers are all up or done, of whichever version.
    pub serving: bool,
    /// Of images that come through the fleet.
    pub(crate) download: Option<Download>,
}

impl DeploymentStatus {
    pub(crate) fn new(phase: Phase, state: DeploymentState) -> Self {
        Self { phase, state, reason: None, serving: false, download: None }
    }

    pub(crate) fn because(self, reason: impl Into<Option<String>>) -> Self {
        Self { reason: reason.into(), ..self }
    }

    /// The device has not acted on a change. If a condition says why, it is struggling.
    pub(crate) fn waiting(obstacle: Option<String>) -> Self {
        let phase = if obstacle.is_some() { Phase::Struggling } else { Phase::Working };
        Self::new(phase, DeploymentState::Waiting).because(obstacle)
    }
}

/// The state, and any reason.
impl fmt::Display for DeploymentStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.reason {
            Some(reason) => write!(f, "{}: {reason}", self.state),
            None => self.state.fmt(f),
        }
    }
}

/// How many devices are in each phase and state, the best off first.
pub(crate) fn tally<'a>(
    statuses: impl IntoIterator<Item = &'a DeploymentStatus>,
) -> Vec<(Phase, String, usize)> {
    let mut counts = BTreeMap::new();
    for status in statuses {
        *counts.entry((Reverse(status.phase), status.state.to_string())).or_insert(0) += 1;
    }
    counts.into_iter().map(|((Reverse(phase), state), count)| (phase, state, count)).collect()
}

/// All that these devices are downloading, unless that is nothing.
pub(crate) fn downloads<'a>(
    statuses: impl IntoIterator<Item = &'a DeploymentStatus>,
) -> Option<Download> {
    statuses.into_iter().filter_map(|status| status.download).reduce(Download::plus)
}

/// For each device that a deployment selects, or that still has it.
pub(crate) fn statuses<'a>(
    fleet: FleetSnapshot<'a>,
    name: &'a DeploymentName,
) -> impl Iterator<Item = (Member<'a>, DeploymentStatus)> {
    let slot = fleet.plan.deployments.get(name);
    fleet.members().filter_map(move |member| of(&member, name, slot).map(|status| (member, status)))
}

/// None if the deployment neither selects the device nor is on it.
pub(crate) fn of(
    member: &Member<'_>,
    name: &DeploymentName,
    slot: Option<&Slot>,
) -> Option<DeploymentStatus> {
    let entry = slot.and_then(Slot::live);
    let workload = member.workload(name);
    let assignment = member.side(name, entry);
    let is_selected =
        entry.is_some_and(|entry| entry.versions().any(|one| member.is_selected(&one.selector)));
    if !is_selected && workload.is_none() {
        return None;
    } else if member.liveness != Liveness::Online {
        return Some(DeploymentStatus::new(Phase::Offline, DeploymentState::Away(member.liveness)));
    }
    let generation = slot.map_or(0, Slot::revision);
    let is_ahead = |version: Option<&Entry>| {
        workload.is_some_and(|one| {
            one.generation > generation
                && one.state != WorkloadState::Removing
                && version.is_none_or(|version| version.spec.short() != one.spec)
        })
    };
    let is_frozen = member.cordon.paused && workload.is_none_or(|one| one.generation < generation);
    let status = match entry {
        _ if slot.is_none() && is_ahead(None) => {
            DeploymentStatus::new(Phase::Failed, DeploymentState::Orphaned).because(
                "the plan has no word of it, so it keeps running; apply or delete it".to_owned(),
            )
        }
        _ if is_frozen => {
            held(DeploymentState::Paused, "`fleetctl uncordon` lets it take changes again")
        }
        _ if member.cordon.drained && assignment != Assignment::Outside => {
            held(DeploymentState::Drained, "`fleetctl uncordon` starts it again")
        }
        Some(entry)
            if assignment != Assignment::Latest && entry.rollout.is_some() && is_selected =>
        {
            unreached(member, name, entry)
        }
        _ if is_ahead(entry.filter(|_| assignment == Assignment::Latest)) => {
            DeploymentStatus::new(Phase::Failed, DeploymentState::Ahead)
                .because("it has a newer version than the plan; apply or delete it".to_owned())
        }
        _ => match reported(member, name, generation) {
            // It runs well, but has yet to remove the deployment.
            done if done.phase == Phase::Done && assignment == Assignment::Outside => {
                DeploymentStatus { phase: Phase::Working, ..done }
            }
            other => other,
        },
    };
    let serving = workload.is_some_and(is_serving) && !member.device.info.has_lost_runtime();
    Some(DeploymentStatus { serving, download: member.device.download(name), ..status })
}

fn held(state: DeploymentState, reason: &str) -> DeploymentStatus {
    DeploymentStatus::new(Phase::Held, state).because(reason.to_owned())
}

fn is_serving(workload: &WorkloadStatus) -> bool {
    let is_up = |pod: &Pod| matches!(pod.state, PodState::Running | PodState::Done);
    match workload.state {
        WorkloadState::Running => true,
        WorkloadState::Unknown | WorkloadState::Degraded => false,
        _ => !workload.pods.is_empty() && workload.pods.iter().all(is_up),
    }
}

/// For a device that is not to run the rollout's candidate, or not yet.
fn unreached(member: &Member<'_>, name: &DeploymentName, entry: &Entry) -> DeploymentStatus {
    let workload = member.workload(name);
    if entry.course().is_some_and(|rollout| rollout.state == State::Halted) {
        return match workload {
            Some(workload) => DeploymentStatus { phase: Phase::Held, ..of_workload(workload) },
            None => held(DeploymentState::Halted, "the rollout was halted before its wave"),
        };
    } else if !entry.stages_on(&member.labels) {
        return held(DeploymentState::AwaitingWave, "the rollout has not reached it");
    }
    let current = workload.filter(|one| one.generation >= entry.since());
    let Some(staging) = current.and_then(|one| one.staged.as_ref()) else {
        return not_started(member, name);
    };
    let phase = match staging.state {
        WorkloadState::Staged => Phase::Held,
        WorkloadState::Refused => Phase::Failed,
        _ if staging.reason.is_some() => Phase::Struggling,
        _ => Phase::Working,
    };
    DeploymentStatus::new(phase, DeploymentState::Workload(staging.state))
        .because(staging.reason.clone())
}

/// What the device's last heartbeat, however old, says of the plan's entry at `generation`.
pub(crate) fn reported(
    member: &Member<'_>,
    name: &DeploymentName,
    generation: u64,
) -> DeploymentStatus {
    let status = member
        .workload(name)
        .filter(|workload| workload.generation >= generation)
        .map_or_else(|| not_started(member, name), of_workload);
    DeploymentStatus { download: member.device.download(name), ..status }
}

fn not_started(member: &Member<'_>, name: &DeploymentName) -> DeploymentStatus {
    if member.device.extras.omitted > 0 && member.workload(name).is_none() {
        return DeploymentStatus::new(
            Phase::Struggling,
            DeploymentState::Workload(WorkloadState::Unknown),
        )
        .because("its heartbeat has no room for this deployment".to_owned());
    }
    let obstacle = member.device.info.conditions.iter().find(|one| match one.known_code() {
        Some(Code::PlanBehind) => one.lists(name.as_str()),
        Some(Code::PlanInvalid | Code::PlanUnreadable | Code::SignatureInvalid) => true,
        _ => false,
    });
    DeploymentStatus::waiting(obstacle.map(|one| format!("{}: {}", one.code, one.message)))
}

pub(super) fn of_workload(workload: &WorkloadStatus) -> DeploymentStatus {
    let trying = if workload.reason.is_some() { Phase::Struggling } else { Phase::Working };
    let mut state = DeploymentState::Workload(workload.state);
    let phase = match (workload.state, workload.verdict) {
        (WorkloadState::Removing, _) => trying,
        (WorkloadState::Refused, _) | (_, Verdict::Failed) => Phase::Failed,
        (WorkloadState::Running | WorkloadState::Done, Verdict::Passed) => Phase::Done,
        (WorkloadState::Running, Verdict::Probation) => {
            state = DeploymentState::OnProbation;
            Phase::Working
        }
        (WorkloadState::Deferred, _) => Phase::Held,
        (WorkloadState::Starting, _) => Phase::Working,
        _ => trying,
    };
    DeploymentStatus::new(phase, state).because(workload.reason.clone())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::control::state::fixture::{TestFleet, web};
    use serde_json::json;

    fn status(fleet: &TestFleet) -> Option<(Phase, String)> {
        statuses(fleet.snapshot(), &web()).next().map(|(_, one)| (one.phase, one.to_string()))
    }

    #[test]
    fn a_report_of_the_current_version_gives_the_phase() {
        for (state, verdict, reason, phase, shown) in [
            ("running", "passed", None, Phase::Done, "running"),
            ("done", "passed", None, Phase::Done, "done"),
            ("running", "probation", None, Phase::Working, "on-probation"),
            ("pulling", "pending", None, Phase::Working, "pulling"),
            ("retrying", "pending", Some("no route"), Phase::Struggling, "retrying: no route"),
            ("starting", "pending", Some("slow"), Phase::Working, "starting: slow"),
            ("deferred", "pending", None, Phase::Held, "deferred"),
            ("rolled-back", "failed", None, Phase::Failed, "rolled-back"),
            ("refused", "pending", None, Phase::Failed, "refused"),
            ("removing", "failed", None, Phase::Working, "removing"),
        ] {
            let mut fleet = TestFleet::new();
            fleet.hear("a", fleet.report(state, verdict, json!({ "reason": reason })));
            assert_eq!(status(&fleet), Some((phase, shown.into())));
        }
    }

    #[test]
    fn a_report_of_another_generation_is_not_taken_for_the_current_one() {
        let mut fleet = TestFleet::new();
        fleet.hear("a", fleet.report("running", "passed", json!({ "gen": 9 })));
        assert_eq!(status(&fleet), Some((Phase::Working, "waiting".into())));
        fleet.hear("a", fleet.report("running", "passed", json!({ "gen": 11, "spec": "other" })));
        assert_eq!(status(&fleet).unwrap().0, Phase::Failed);
    }

    #[test]
    fn only_a_condition_that_holds_this_deployment_up_makes_a_waiting_device_struggle() {
        for (code, message, phase) in [
            ("plan-invalid", "damaged", Phase::Struggling),
            ("signature-invalid", "altered", Phase::Struggling),
            ("plan-behind", "older; apply or delete: db, web", Phase::Struggling),
            ("plan-behind", "older; apply or delete: webshop", Phase::Working),
            ("disk-low", "web", Phase::Working),
        ] {
            let mut fleet = TestFleet::new();
            fleet.hear("a", json!({ "conditions": [{ "code": code, "message": message }] }));
            assert_eq!(status(&fleet).unwrap().0, phase, "{code}: {message}");
        }
    }

    #[test]
    fn cordons_and_silence_come_before_what_a_device_reports() {
        let mut fleet = TestFleet::new();
        for word in ["paused", "drained"] {
            let (phase, shown) =
                status(fleet.hear("a", json!({ "cordon": { word: true } }))).unwrap();
            assert!(phase == Phase::Held && shown.starts_with(word), "{shown}");
        }
        fleet.hear_state("a", "running", "passed").fall_silent();
        assert_eq!(status(&fleet), Some((Phase::Offline, "offline".into())));
    }

    #[test]
    fn a_device_that_is_not_selected_counts_only_until_it_has_removed_the_deployment() {
        let mut fleet = TestFleet::new();
        let mut moved = fleet.report("running", "passed", json!({}));
        moved["labels"] = json!({ "site": "oslo" });
        assert_eq!(status(fleet.hear("a", moved)).unwrap().0, Phase::Working);
        assert_eq!(status(fleet.hear("a", json!({ "labels": { "site": "oslo" } }))), None);
    }

    #[test]
    fn an_old_version_serves_unless_its_state_is_in_doubt() {
        let pods = json!({ "pods": [{ "name": "web", "state": "running" }] });
        for (state, serving) in [("rolled-back", true), ("degraded", false), ("unknown", false)] {
            let mut fleet = TestFleet::new();
            fleet.hear("a", fleet.report(state, "failed", pods.clone()));
            let status = statuses(fleet.snapshot(), &web()).next().unwrap().1;
            assert_eq!(status.serving, serving, "{state}");
        }
    }
}
