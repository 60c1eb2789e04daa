//! How far each device has got with the plan's word on a deployment.

use super::census::{Census, Member};
use super::view::Liveness;
use crate::protocol::names::DeploymentName;
use crate::protocol::plan::{Entry, Side, Slot};
use crate::protocol::rollout::State;
use crate::protocol::workload::{Pod, PodState, Verdict, WorkloadState, WorkloadStatus};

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

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Outlook {
    pub phase: Phase,
    /// One word, for counting by.
    pub state: String,
    pub reason: Option<String>,
    /// Its containers are all up or done, of whichever version.
    pub serving: bool,
}

/// The devices that a deployment concerns: those it selects, and those that still have it.
pub fn survey<'a>(
    census: &'a Census,
    name: &'a DeploymentName,
) -> impl Iterator<Item = (Member<'a>, Outlook)> {
    let slot = census.plan.deployments.get(name);
    census
        .members()
        .filter_map(move |member| outlook(&member, name, slot).map(|outlook| (member, outlook)))
}

impl Outlook {
    pub fn new(phase: Phase, state: impl Into<String>, reason: Option<String>) -> Self {
        Self { phase, state: state.into(), reason, serving: false }
    }
}

pub fn outlook(member: &Member<'_>, name: &DeploymentName, slot: Option<&Slot>) -> Option<Outlook> {
    let (entry, workload) = (slot.and_then(Slot::live), member.workload(name));
    let side = member.side(name, entry);
    let is_concerned =
        entry.is_some_and(|entry| entry.versions().any(|one| member.is_selected(&one.selector)));
    if !is_concerned && workload.is_none() {
        return None;
    } else if member.liveness != Liveness::Online {
        return Some(Outlook::new(Phase::Offline, member.liveness.as_str(), None));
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
    let outlook = match entry {
        _ if is_frozen => Outlook::new(
            Phase::Held,
            "paused",
            Some("`fleetctl uncordon` lets it take changes again".into()),
        ),
        _ if member.cordon.drained && side != Side::Outside => {
            Outlook::new(Phase::Held, "drained", Some("`fleetctl uncordon` starts it again".into()))
        }
        Some(entry) if side != Side::Latest && entry.rollout.is_some() && is_concerned => {
            unreached(member, name, entry)
        }
        _ if is_ahead(entry.filter(|_| side == Side::Latest)) => Outlook::new(
            Phase::Failed,
            "ahead",
            Some("it has a newer version than the plan; apply or delete it".into()),
        ),
        _ => match reported(member, name, generation) {
            done if done.phase == Phase::Done && side == Side::Outside => {
                Outlook { phase: Phase::Working, ..done }
            }
            other => other,
        },
    };
    let is_up = |pod: &Pod| matches!(pod.state, PodState::Running | PodState::Done);
    let serving = workload.filter(|_| !member.device.info.has_lost_runtime()).is_some_and(|one| {
        let is_in_doubt = matches!(one.state, WorkloadState::Unknown | WorkloadState::Degraded);
        one.state == WorkloadState::Running
            || (!is_in_doubt && !one.pods.is_empty() && one.pods.iter().all(is_up))
    });
    Some(Outlook { serving, ..outlook })
}

/// For a device that is not to run the rollout's candidate, or not yet.
fn unreached(member: &Member<'_>, name: &DeploymentName, entry: &Entry) -> Outlook {
    let workload = member.workload(name);
    if entry.course().is_some_and(|course| course.state == State::Halted) {
        return match workload {
            Some(workload) => Outlook { phase: Phase::Held, ..of_workload(workload) },
            None => Outlook::new(
                Phase::Held,
                "halted",
                Some("the rollout was halted before its wave".into()),
            ),
        };
    } else if !entry.stages_on(&member.labels) {
        return Outlook::new(
            Phase::Held,
            "awaiting-wave",
            Some("the rollout has not reached it".into()),
        );
    }
    let Some(staging) =
        workload.filter(|one| one.generation >= entry.since()).and_then(|one| one.staged.as_ref())
    else {
        return unheard(member, name);
    };
    let phase = match staging.state {
        WorkloadState::Staged => Phase::Held,
        WorkloadState::Refused => Phase::Failed,
        _ if staging.reason.is_some() => Phase::Struggling,
        _ => Phase::Working,
    };
    Outlook::new(phase, staging.state.to_string(), staging.reason.clone())
}

/// What its last heartbeat, however old, says of the word that the plan gave at `generation`.
pub fn reported(member: &Member<'_>, name: &DeploymentName, generation: u64) -> Outlook {
    member
        .workload(name)
        .filter(|workload| workload.generation >= generation)
        .map_or_else(|| unheard(member, name), of_workload)
}

/// It has not acted on the entry yet, and a condition may say why.
fn unheard(member: &Member<'_>, name: &DeploymentName) -> Outlook {
    let mut conditions = member.device.info.conditions.iter();
    let cause = conditions.find(|one| match one.code.as_str() {
        "plan-behind" => one.message.split([' ', ',']).any(|word| word == name.as_str()),
        code => code.starts_with("plan-") || code == "signature-invalid",
    });
    let phase = if cause.is_some() { Phase::Struggling } else { Phase::Working };
    Outlook::new(phase, "waiting", cause.map(|one| format!("{}: {}", one.code, one.message)))
}

fn of_workload(workload: &WorkloadStatus) -> Outlook {
    let state = workload.state.to_string();
    let (phase, state) = match (workload.state, workload.verdict) {
        (WorkloadState::Removing, _) if workload.reason.is_none() => (Phase::Working, &*state),
        (WorkloadState::Removing, _) => (Phase::Struggling, &*state),
        (WorkloadState::Refused, _) | (_, Verdict::Failed) => (Phase::Failed, &*state),
        (WorkloadState::Running | WorkloadState::Done, Verdict::Passed) => (Phase::Done, &*state),
        (WorkloadState::Running, Verdict::Probation) => (Phase::Working, "on-probation"),
        (WorkloadState::Deferred, _) => (Phase::Held, &*state),
        (WorkloadState::Starting, _) => (Phase::Working, &*state),
        _ if workload.reason.is_some() => (Phase::Struggling, &*state),
        _ => (Phase::Working, &*state),
    };
    Outlook::new(phase, state, workload.reason.clone())
}
