//! Answers "why isn't this running here?". Pure.

use super::snapshot::{FleetSnapshot, Member};
use super::status::{self, DeploymentState, DeploymentStatus};
use crate::protocol::names::DeploymentName;
use crate::protocol::plan::{Assignment, Entry, Slot};
use crate::protocol::workload::WorkloadStatus;

/// A deployment's state on a device, and the reason for it.
pub(crate) struct Explanation {
    /// None if the deployment neither selects the device nor is on it.
    pub state: Option<DeploymentState>,
    pub reason: Option<String>,
}

impl Explanation {
    pub(crate) fn word(&self) -> String {
        self.state.as_ref().map_or("not here".into(), ToString::to_string)
    }
}

pub(crate) fn explain(
    fleet: FleetSnapshot<'_>,
    member: &Member<'_>,
    name: &DeploymentName,
) -> Explanation {
    let slot = fleet.plan.deployments.get(name);
    let workload = member.workload(name);
    let Some(DeploymentStatus { state, reason, download, .. }) = status::of(member, name, slot)
    else {
        return Explanation { state: None, reason: Some(exclusion(member, slot)) };
    };
    let reason = match (&state, slot.and_then(Slot::live)) {
        (DeploymentState::Away(_), _) => Some(last_heard(workload)),
        (DeploymentState::AwaitingWave, Some(entry)) => current_wave(entry, workload.is_some()),
        (_, entry) if member.side(name, entry) == Assignment::Outside => {
            reason.or(Some(exclusion(member, slot)))
        }
        _ => reason.or(download.map(|download| download.to_string())),
    };
    Explanation { state: Some(state), reason }
}

fn last_heard(workload: Option<&WorkloadStatus>) -> String {
    match workload {
        Some(WorkloadStatus { state, reason: Some(reason), .. }) => {
            format!("it was last heard {state}: {reason}")
        }
        Some(last) => format!("it was last heard {}", last.state),
        None => "it gets this once it is back".into(),
    }
}

fn current_wave(entry: &Entry, has_workload: bool) -> Option<String> {
    let rollout = entry.course()?;
    let waves = &rollout.policy.waves;
    let index = rollout.gates.last().map_or(0, |gate| gate.wave);
    let wave = waves.get(index).map(|wave| format!(" ({wave})")).unwrap_or_default();
    let stable = entry.stable().filter(|_| has_workload);
    let stays = stable.map(|stable| format!(", so it stays on {}", stable.spec.short()));
    Some(format!(
        "the rollout is {} in wave {}/{}{wave}, which doesn't include it{}",
        rollout.state.as_str(),
        index + 1,
        waves.len(),
        stays.unwrap_or_default()
    ))
}

fn exclusion(member: &Member<'_>, slot: Option<&Slot>) -> String {
    let unmet = |slot: &Slot| slot.live()?.selector.unmet(&member.labels).cloned();
    match (slot, slot.and_then(unmet)) {
        (_, Some(requirement)) => match member.labels.get(requirement.key()) {
            Some(value) => format!(
                "the selector needs {requirement}, and the device has {}={value}",
                requirement.key()
            ),
            None => format!(
                "the selector needs {requirement}, and the device has no label {}",
                requirement.key()
            ),
        },
        (Some(Slot::Live(_)), None) => "the device has runtime_enabled = false".into(),
        (Some(Slot::Deleted(_)), None) => "the deployment was deleted".into(),
        (Some(Slot::Foreign(_)), None) => {
            "the plan's entry is damaged, or needs a newer fleetctl".into()
        }
        (None, None) => "the plan has no such deployment".into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::control::state::fixture::{TestFleet, web};
    use serde_json::json;

    fn why(fleet: &TestFleet) -> String {
        let fleet = fleet.snapshot();
        let why = explain(fleet, &fleet.members().next().unwrap(), &web());
        format!("{}: {}", why.word(), why.reason.as_deref().unwrap_or_default())
    }

    #[test]
    fn it_names_the_label_the_setting_or_the_silence_that_keeps_a_deployment_away() {
        let mut fleet = TestFleet::new();
        assert_eq!(
            why(fleet.hear("a", json!({ "labels": { "site": "oslo" } }))),
            "not here: the selector needs site=paris, and the device has site=oslo"
        );
        assert_eq!(
            why(fleet.hear("a", json!({ "no_runtime": true }))),
            "not here: the device has runtime_enabled = false"
        );
        assert_eq!(
            why(fleet.hear_state("a", "pulling", "pending").fall_silent()),
            "offline: it was last heard pulling"
        );
        fleet.plan.deployments.insert(web(), Slot::deleted(11));
        assert_eq!(why(fleet.hear("a", json!({}))), "not here: the deployment was deleted");
    }
}
