//! Picks the devices of each wave, from those that are online. Pure.

use crate::control::error::{ErrorKind, OpResult, Remedy};
use crate::control::state::snapshot::{FleetSnapshot, Member};
use crate::control::state::status::DeploymentState;
use crate::control::state::view::Liveness;
use crate::protocol::rollout::{Gate, RolloutProgress, State, Wave, rank};
use crate::protocol::upgrade;
use crate::sys::clock;

/// The ranks of the online devices that a rollout is for, lowest first, each with whether it is
/// reached.
pub(crate) struct Queue(pub(super) Vec<(u32, bool)>);

impl Queue {
    pub(crate) fn of(subject: &str, course: &RolloutProgress, members: &[Member<'_>]) -> Self {
        let online = members.iter().filter(|member| {
            member.liveness == Liveness::Online && cordoned(subject, member).is_none()
        });
        let place = |member: &Member<'_>| {
            (
                rank(subject, member.id()),
                course.gate(subject, member.id(), &member.labels).is_some(),
            )
        };
        let mut places: Vec<_> = online.map(place).collect();
        places.sort_unstable();
        Self(places)
    }

    /// The cut-off that lets in up to `more` further devices, if there are any.
    fn further(&self, more: usize) -> Option<u32> {
        self.0.iter().filter(|(_, reached)| !reached).take(more).last().map(|(rank, _)| *rank)
    }

    /// The gate that lets in wave number `index`. A count or a share adds at least one device, if
    /// any is left.
    pub(crate) fn gate(&self, index: usize, wave: &Wave) -> Gate {
        let gate = Gate { wave: index, ..Gate::default() };
        let total = match wave {
            Wave::Selector(selector) => return Gate { selector: Some(selector.clone()), ..gate },
            _ if *wave == Wave::ALL => return gate,
            Wave::Count(count) => *count as usize,
            Wave::Share(share) => (self.0.len() * *share as usize).div_ceil(Wave::WHOLE as usize),
        };
        let last = self.0.iter().take(total).next_back().map(|(rank, _)| *rank);
        Gate { through: Some(last.max(self.further(1)).unwrap_or(0)), ..gate }
    }

    /// A gate that lets more devices into a wave in which none has passed.
    pub(crate) fn widen(&self, index: usize, more: usize) -> Option<Gate> {
        Some(Gate { wave: index, through: Some(self.further(more.max(1))?), ..Gate::default() })
    }
}

/// A drained or paused device takes no new deployment, so it counts as offline. It does take upgrades.
pub(crate) fn cordoned(subject: &str, member: &Member<'_>) -> Option<DeploymentState> {
    if subject == upgrade::SUBJECT {
        None
    } else if member.cordon.drained {
        Some(DeploymentState::Drained)
    } else {
        member.cordon.paused.then_some(DeploymentState::Paused)
    }
}

/// Adds `gate` to the rollout, with the server's time.
pub(crate) fn open(
    course: &mut RolloutProgress,
    gate: Gate,
    generation: u64,
    fleet: FleetSnapshot<'_>,
) {
    let opened = clock::unix_millis(fleet.now).min(fleet.ceiling);
    course.gates.push(Gate { generation, opened, ..gate });
}

/// Opens the first wave, or ends a course that has no waves or nobody to try them on. `members` are
/// the devices that the change is for.
pub(crate) fn begin(
    course: &mut RolloutProgress,
    subject: &str,
    members: &[Member<'_>],
    generation: u64,
    fleet: FleetSnapshot<'_>,
) -> OpResult<()> {
    let is_mistyped = |wave: &&Wave| match wave {
        Wave::Selector(selector) => fleet.matching(selector).next().is_none(),
        _ => false,
    };
    if let Some(wave) = course.policy.waves.iter().find(is_mistyped) {
        return Err(ErrorKind::Invalid.because(format!(
            "no device of the fleet matches the wave {wave}; mend it, or take it out"
        )));
    }
    let first = course.policy.waves.first().cloned().unwrap_or(Wave::ALL);
    let gate = Queue::of(subject, course, members).gate(0, &first);
    open(course, gate, generation, fleet);
    let is_tried = Queue::of(subject, course, members).0.iter().any(|(_, reached)| *reached);
    course.state = match is_tried {
        true if !course.policy.waves.is_empty() => State::Running,
        _ if first == Wave::ALL => State::Done,
        _ => {
            let cause =
                format!("the first wave, {first}, has no online device to try the change on");
            return Err(ErrorKind::Conflict.because(cause).with(Remedy::ChooseOtherWaves));
        }
    };
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #[test]
        fn a_share_lets_in_that_many_rounded_up_and_always_somebody_new(
            places in prop::collection::btree_map(any::<u32>(), any::<bool>(), 1..200),
            share in 1..Wave::WHOLE,
        ) {
            let queue = Queue(places.into_iter().collect());
            let through = queue.gate(0, &Wave::Share(share)).through.unwrap();
            let inside: Vec<bool> = queue.0.iter().filter(|(rank, _)| *rank <= through).map(|(_, reached)| *reached).collect();
            let wanted = (queue.0.len() as f64 * f64::from(share) / 1e4).ceil() as usize;
            let new = inside.iter().filter(|reached| !**reached).count();
            prop_assert!(inside.len() == wanted || (inside.len() > wanted && new == 1));
            prop_assert!(new > 0 || queue.0.iter().all(|(_, reached)| *reached));
        }
    }
}
