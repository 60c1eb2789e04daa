//! Puts a deployment's next version into the plan: at once, staged, or as a rollout's candidate. Pure.

use super::waves;
use crate::control::error::{ErrorKind, OpResult, Remedy};
use crate::control::state::snapshot::{FleetSnapshot, Member};
use crate::protocol::names::DeploymentName;
use crate::protocol::plan::{Entry, Plan, Rollout, Slot};
use crate::protocol::rollout::{Policy, RolloutProgress, State, Wave};
use crate::protocol::spec::Span;

/// How one change is to reach devices.
#[derive(Debug, Clone, Default)]
pub struct RolloutOptions {
    /// These three take the place of the deployment's own, for this change alone.
    pub waves: Option<Vec<Wave>>,
    pub max_failures: Option<u32>,
    pub deadline: Option<Span>,
    /// Takes the place of a rollout that is under way.
    pub supersede: bool,
    /// Devices pull the images, and swap nothing until the rollout is resumed.
    pub stage: bool,
    /// Devices don't wait for their update windows.
    pub now: bool,
}

impl RolloutOptions {
    /// A limit without waves makes one wave of all devices, so that there is something to halt.
    pub fn policy(&self, own: &Policy) -> Policy {
        let has_limit = self.max_failures.is_some() || self.deadline.is_some();
        let own_waves =
            || if own.waves.is_empty() && has_limit { vec![Wave::ALL] } else { own.waves.clone() };
        Policy {
            waves: self.waves.clone().unwrap_or_else(own_waves),
            max_failures: self.max_failures.unwrap_or(own.max_failures),
            deadline: self.deadline.or(own.deadline),
        }
    }
}

/// Replaces the plan's slot for `name`. `slot` makes the new one from a generation that no device
/// has seen.
pub(crate) fn rewrite(
    plan: &mut Plan,
    fleet: FleetSnapshot<'_>,
    name: &DeploymentName,
    slot: impl FnOnce(u64) -> OpResult<Slot>,
) -> OpResult<()> {
    let previous = plan.deployments.get(name).map_or(0, Slot::revision);
    let previous = previous.max(plan.generation).max(fleet.generation_on_devices(name));
    plan.generation = fleet.next_for_plan(previous);
    plan.deployments.insert(name.clone(), slot(plan.generation)?);
    Ok(())
}

/// Clears away a rollout that has ended: the candidate stays if it is done, and the stable version
/// returns if it was halted.
pub(super) fn settled(mut entry: Entry) -> Entry {
    match entry.rollout.take().map(|rollout| *rollout) {
        Some(Rollout { course, .. }) if course.state == State::Done => entry,
        Some(Rollout { course, stable: Some(stable), .. }) if course.state == State::Halted => {
            Entry { generation: entry.generation, since: stable.since(), ..stable }
        }
        Some(rollout) => {
            let stage = rollout.stage && rollout.course.state != State::Halted;
            Entry { rollout: Some(Box::new(Rollout { stage, ..rollout })), ..entry }
        }
        None => entry,
    }
}

/// The devices for which `version` changes something. Any other would pass its wave without having
/// tried it. Their records must have been loaded if it has other secrets than `stable`.
pub(super) fn affected<'a>(
    fleet: FleetSnapshot<'a>,
    version: &Entry,
    stable: Option<&Entry>,
) -> Vec<Member<'a>> {
    let stable = stable
        .filter(|stable| (&stable.spec, stable.restarted) == (&version.spec, version.restarted));
    let has_it = |member: &Member<'_>, stable: &Entry| {
        member.is_selected(&stable.selector)
            && version.secrets.iter().all(|(name, used)| {
                stable.secrets.get(name) == Some(used) || member.has_own_secret(name)
            })
    };
    fleet
        .members()
        .filter(|member| {
            member.is_selected(&version.selector)
                && !stable.is_some_and(|stable| has_it(member, stable))
        })
        .collect()
}

/// Whether `version` is the candidate of a rollout under way, which a job that is run again takes up.
pub(crate) fn resumes(
    plan: &Plan,
    name: &DeploymentName,
    version: &Entry,
    options: &RolloutOptions,
) -> bool {
    plan.entry(name).is_some_and(|current| {
        let is_same = |rollout: &RolloutProgress| {
            rollout.is_under_way() && rollout.policy.waves == options.policy(&version.policy).waves
        };
        !options.supersede
            && !options.stage
            && current.is_same_version(version)
            && current.course().is_some_and(is_same)
    })
}

/// Enters `version` as the deployment's next. Only its policy, and the fields that
/// [`Entry::is_same_version`] compares, are taken from it.
pub(crate) fn propose(
    plan: &mut Plan,
    fleet: FleetSnapshot<'_>,
    name: &DeploymentName,
    version: Entry,
    options: &RolloutOptions,
) -> OpResult<()> {
    if resumes(plan, name, &version, options) {
        return Ok(());
    }
    let current = plan.entry(name).cloned();
    if current.as_ref().and_then(Entry::course).is_some_and(RolloutProgress::is_under_way)
        && !options.supersede
    {
        let error = ErrorKind::Conflict.because(format!("a rollout of {name} is under way"));
        return Err(error.with(Remedy::ResumeOrSupersede(Some(name.clone()))));
    }
    let attempt = current.as_ref().map_or(1, |entry| entry.attempts() + 1);
    let was_staged = current.as_ref().is_some_and(|entry| {
        entry.is_same_version(&version)
            && entry.rollout.as_ref().is_some_and(|rollout| rollout.stage)
    });
    let had_rollout = current.as_ref().is_some_and(|entry| entry.rollout.is_some());
    // An entry from an old backup must not be what the later waves wait on.
    let current = current.filter(|entry| !fleet.is_behind_devices(name, entry));
    let stable = current
        .and_then(|mut entry| entry.rollout.take().map_or(Some(entry), |rollout| rollout.stable));
    let policy = options.policy(&version.policy);
    let members = affected(fleet, &version, stable.as_ref());
    rewrite(plan, fleet, name, |generation| {
        let entry = Entry {
            generation,
            attempt,
            since: 0,
            now: options.now,
            rollout: None,
            ..version.clone()
        };
        if let Some(stable) = stable.as_ref().filter(|stable| stable.is_same_version(&entry)) {
            // Going back to it is a rollback, which no window holds.
            return Ok(Slot::Live(Entry {
                since: if had_rollout && !options.now { stable.since() } else { 0 },
                ..entry
            }));
        } else if !options.stage && (policy.waves.is_empty() || members.is_empty()) {
            return Ok(Slot::Live(entry));
        }
        let mut course =
            RolloutProgress { id: generation, state: State::Staged, policy, gates: Vec::new() };
        if !options.stage {
            waves::begin(&mut course, name.as_str(), &members, generation, fleet)
                .map_err(|error| error.context(name))?;
        }
        let rollout =
            Some(Box::new(Rollout { course, stable, stage: options.stage || was_staged }));
        Ok(Slot::Live(settled(Entry { since: generation, rollout, ..entry })))
    })
}
