//! Answers "why isn't this running here?".

use super::census::{Census, Member};
use super::outlook::{self, Outlook, Phase};
use super::view::Liveness;
use crate::protocol::names::DeploymentName;
use crate::protocol::plan::{Side, Slot};

/// One word, and the reason for it.
pub fn explain(
    census: &Census,
    member: &Member<'_>,
    name: &DeploymentName,
) -> (String, Option<String>) {
    let (slot, workload) = (census.plan.deployments.get(name), member.workload(name));
    let Some(Outlook { phase, state, reason, .. }) = outlook::outlook(member, name, slot) else {
        return ("not here".into(), Some(exclusion(member, slot)));
    };
    let reason = match slot.and_then(Slot::live) {
        _ if member.liveness != Liveness::Online => Some(match workload {
            Some(last) => last
                .reason
                .iter()
                .fold(format!("it was last heard {}", last.state), |state, reason| {
                    format!("{state}: {reason}")
                }),
            None => "it gets this once it is back".into(),
        }),
        Some(entry) if phase == Phase::Held && state == "awaiting-wave" => {
            entry.course().map(|course| {
                let wave = course.gates.last().map_or(0, |gate| gate.wave);
                let current = course
                    .policy
                    .waves
                    .get(wave)
                    .map(|wave| format!(" ({wave})"))
                    .unwrap_or_default();
                let stable = entry
                    .stable()
                    .filter(|_| workload.is_some())
                    .map(|stable| format!(", so it stays on {}", stable.spec.short()));
                format!(
                    "the rollout is {} in wave {}/{}{current}, which doesn't include it{}",
                    course.state.as_str(),
                    wave + 1,
                    course.policy.waves.len(),
                    stable.unwrap_or_default()
                )
            })
        }
        entry if member.side(name, entry) == Side::Outside => {
            reason.or(Some(exclusion(member, slot)))
        }
        _ => reason,
    };
    (state, reason)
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
