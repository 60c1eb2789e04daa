//! The steps that move a rollout along. Each is written only if the rollout still calls for it, so
//! two drivers can't take one twice.

use super::history::{self, Outcome};
use super::propose::{rewrite, settled};
use super::subject::RolloutSubject;
use super::{lease, waves};
use crate::control::error::{ErrorKind, OpResult, Remedy};
use crate::control::state::live::LiveFleet;
use crate::control::state::snapshot::FleetSnapshot;
use crate::control::store::audit;
use crate::protocol::audit::AuditEntry;
use crate::protocol::keys::Key;
use crate::protocol::names::DeploymentName;
use crate::protocol::plan::{Entry, Plan, Slot};
use crate::protocol::rollout::{Gate, RolloutProgress, State};
use crate::protocol::upgrade::Upgrades;
use std::collections::BTreeSet;

#[derive(Debug, Clone, PartialEq)]
pub enum Step {
    /// The first number is how many gates the driver saw, so that two of them open only one.
    Open(usize, Gate),
    Finish(usize),
    /// With the reason.
    Halt(String),
    /// A halt by hand, which can also take back what is staged, or an upgrade that is done.
    Undo,
    Pause,
    /// Starts a staged one too.
    Resume {
        max_failures: Option<u32>,
        now: bool,
    },
}

impl Step {
    fn entry(&self, subject: &RolloutSubject, id: u64) -> AuditEntry {
        let (verb, detail) = match self {
            Self::Open(seen, _) => ("wave", format!("wave {}", seen + 1)),
            Self::Finish(_) => ("finish", String::new()),
            // The reason may quote a container's last words.
            Self::Halt(_) => ("halt", "`fleetctl rollout history` has the reason".into()),
            Self::Undo => ("undo", String::new()),
            Self::Pause => ("pause", String::new()),
            Self::Resume { .. } => ("resume", String::new()),
        };
        let kind = if subject.deployment().is_some() { "rollout" } else { "upgrade" };
        let deployment = subject.deployment().map(ToString::to_string).unwrap_or_default();
        AuditEntry { deployment, change: id, ..AuditEntry::new(&format!("{kind} {verb}"), &detail) }
    }

    fn halt_reason(&self) -> Option<&str> {
        match self {
            Self::Halt(reason) => Some(reason),
            Self::Undo => Some(history::BY_HAND),
            _ => None,
        }
    }
}

/// Takes `step` if the rollout `id` is still there and still calls for it, and tells whether it did.
/// Either way, `fleet` is brought up to date.
pub(crate) async fn take(
    fleet: &mut LiveFleet,
    subject: &RolloutSubject,
    id: u64,
    step: &Step,
) -> OpResult<bool> {
    let taken = match subject {
        RolloutSubject::Deployment(name) => step_deployment(fleet, name, id, step).await?,
        RolloutSubject::Agent => step_agent(fleet, id, step).await?,
    };
    if taken {
        audit::record(&fleet.bucket, [step.entry(subject, id)]).await;
    }
    if taken && !subject.progress(fleet.snapshot()).is_some_and(RolloutProgress::is_under_way) {
        // If this fails, gc erases the lease.
        let _ = lease::end(&fleet.bucket, id).await;
    }
    Ok(taken)
}

async fn step_deployment(
    fleet: &mut LiveFleet,
    name: &DeploymentName,
    id: u64,
    step: &Step,
) -> OpResult<bool> {
    let written =
        fleet.bucket.update_plan(|plan| advance_plan(plan, fleet.snapshot(), name, id, step));
    let (plan, state) = written.await?;
    fleet.plan = plan;
    let outcome = match (state, step.halt_reason()) {
        (Some(State::Done), _) => Outcome::Applied,
        (Some(_), Some(reason)) => Outcome::Halted(reason.into()),
        _ => return Ok(state.is_some()),
    };
    // The plan has the truth, and the next change mends a history that lags.
    let _ = history::conclude(&fleet.bucket, name, id, outcome).await;
    Ok(true)
}

async fn step_agent(fleet: &mut LiveFleet, id: u64, step: &Step) -> OpResult<bool> {
    let written = fleet.bucket.try_update(&Key::Upgrades, |upgrades: &mut Upgrades| {
        let generation = fleet.snapshot().next_for_list(upgrades.generation);
        let order = upgrades.orders.last_mut().filter(|order| order.course.id == id);
        let Some(order) = order else { return Ok((upgrades.clone(), false)) };
        let taken =
            advance(&mut order.course, fleet.snapshot(), &RolloutSubject::Agent, step, generation)?;
        if taken {
            order.halted = step.halt_reason().map(Into::into);
            upgrades.generation = generation;
        }
        Ok((upgrades.clone(), taken))
    });
    let (upgrades, taken) = written.await?;
    fleet.upgrades = upgrades;
    Ok(taken)
}

/// Gives the rollout's new state, or leaves the plan alone if it doesn't call for `step`.
pub(super) fn advance_plan(
    plan: &mut Plan,
    fleet: FleetSnapshot<'_>,
    name: &DeploymentName,
    id: u64,
    step: &Step,
) -> OpResult<Option<State>> {
    let is_ours = |entry: &&Entry| entry.course().is_some_and(|rollout| rollout.id == id);
    let Some(candidate) = plan.entry(name).filter(is_ours).cloned() else { return Ok(None) };
    // Only steps by hand are refused. A device that lies about its generation can't block a halt.
    let is_by_hand = matches!(step, Step::Undo | Step::Pause | Step::Resume { .. });
    if is_by_hand && fleet.is_behind_devices(name, &candidate) {
        let cause = format!(
            "devices have a later version of {name} than the plan, which may be from a backup"
        );
        return Err(ErrorKind::Conflict.because(cause).with(Remedy::ApplySuperseding));
    }
    let subject = RolloutSubject::Deployment(name.clone());
    let mut next = plan.clone();
    let mut state = None;
    rewrite(&mut next, fleet, name, |generation| {
        let mut entry = Entry { generation, ..candidate.clone() };
        if let Some(rollout) = &mut entry.rollout
            && advance(&mut rollout.course, fleet, &subject, step, generation)?
        {
            state = Some(rollout.course.state);
        }
        entry.now |= matches!(step, Step::Resume { now: true, .. });
        Ok(Slot::Live(settled(entry)))
    })?;
    if state == Some(State::Halted) {
        withdraw_secrets(&mut next, &candidate);
    }
    if state.is_some() {
        *plan = next;
    }
    Ok(state)
}

/// Tells whether the rollout called for `step`.
fn advance(
    rollout: &mut RolloutProgress,
    fleet: FleetSnapshot<'_>,
    subject: &RolloutSubject,
    step: &Step,
    generation: u64,
) -> OpResult<bool> {
    let is_at = |gates: &usize| rollout.state == State::Running && rollout.gates.len() == *gates;
    match (step, rollout.state) {
        (Step::Open(seen, gate), _) if is_at(seen) => {
            waves::open(rollout, gate.clone(), generation, fleet)
        }
        (Step::Finish(seen), _) if is_at(seen) => rollout.state = State::Done,
        (Step::Halt(_), State::Running | State::Paused) => rollout.state = State::Halted,
        (Step::Undo, state) if state != State::Halted => rollout.state = State::Halted,
        (Step::Pause, State::Running) => rollout.state = State::Paused,
        (Step::Resume { max_failures, .. }, State::Staged | State::Running | State::Paused) => {
            rollout.policy.max_failures = max_failures.unwrap_or(rollout.policy.max_failures);
            if rollout.state == State::Staged {
                let members = subject.members(fleet, &BTreeSet::new());
                waves::begin(rollout, subject.salt(), &members, generation, fleet)?;
            } else {
                rollout.state = State::Running;
            }
        }
        _ => return Ok(false),
    }
    Ok(true)
}

/// After `candidate` was halted, a secret goes back to its old value, unless another deployment uses
/// the new one. Otherwise the next `apply` would bring it again.
fn withdraw_secrets(plan: &mut Plan, candidate: &Entry) {
    for (name, old) in candidate.stable().into_iter().flat_map(|stable| &stable.secrets) {
        let new = candidate.secrets.get(name);
        if *old > 0
            && new == plan.secrets.get(name)
            && !plan.entries().any(|(_, entry)| entry.secrets.get(name) == new)
        {
            plan.secrets.insert(name.clone(), *old);
        }
    }
}
