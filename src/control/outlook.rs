//! How far each device has got with the plan's word on a deployment.

use super::census::{Census, Member};
use super::view::Liveness;
use crate::protocol::names::DeploymentName;
use crate::protocol::plan::Slot;
use crate::protocol::workload::{Pod, PodState, Verdict, WorkloadState};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    /// It will stay so until someone acts.
    Failed,
    /// It is trying, and may yet succeed.
    Struggling,
    Offline,
    Working,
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

pub fn outlook(member: &Member<'_>, name: &DeploymentName, slot: Option<&Slot>) -> Option<Outlook> {
    let entry = slot.and_then(Slot::live).filter(|entry| member.is_selected(&entry.selector));
    let workload = member.workload(name);
    if entry.is_none() && workload.is_none() {
        return None;
    }
    let is_up = |pod: &Pod| matches!(pod.state, PodState::Running | PodState::Done);
    let serving = member.liveness == Liveness::Online
        && workload.is_some_and(|one| {
            one.state == WorkloadState::Running
                || (!one.pods.is_empty() && one.pods.iter().all(is_up))
        });
    let says =
        |phase, state: &str, reason| Some(Outlook { phase, state: state.into(), reason, serving });
    if member.liveness != Liveness::Online {
        return says(Phase::Offline, member.liveness.as_str(), None);
    }
    let generation = slot.map_or(0, Slot::revision);
    let Some(workload) = workload.filter(|workload| workload.generation >= generation) else {
        // It has not acted on the entry yet, and a condition may say why.
        let mut conditions = member.device.info.conditions.iter();
        let cause = conditions.find(|one| match one.code.as_str() {
            "plan-behind" => one.message.split([' ', ',']).any(|word| word == name.as_str()),
            code => code.starts_with("plan-"),
        });
        let phase = if cause.is_some() { Phase::Struggling } else { Phase::Working };
        return says(phase, "waiting", cause.map(|one| format!("{}: {}", one.code, one.message)));
    };
    let state = workload.state.to_string();
    let ahead = workload.generation > generation
        && entry.is_none_or(|entry| entry.spec.short() != workload.spec);
    let (phase, state) = match (workload.state, workload.verdict) {
        (WorkloadState::Removing, _) if workload.reason.is_none() => (Phase::Working, &*state),
        (WorkloadState::Removing, _) => (Phase::Struggling, &*state),
        _ if ahead => {
            return says(
                Phase::Failed,
                "ahead",
                Some("it has a newer version than the plan; apply or delete it".into()),
            );
        }
        (WorkloadState::Refused, _) | (_, Verdict::Failed) => (Phase::Failed, &*state),
        (WorkloadState::Running | WorkloadState::Done, Verdict::Passed) if entry.is_some() => {
            (Phase::Done, &*state)
        }
        (WorkloadState::Running, Verdict::Probation) => (Phase::Working, "on-probation"),
        (WorkloadState::Starting, _) => (Phase::Working, &*state),
        _ if workload.reason.is_some() => (Phase::Struggling, &*state),
        _ => (Phase::Working, &*state),
    };
    says(phase, state, workload.reason.clone())
}
