//! The two things that are rolled out: a version of a deployment, and a release of the agent.

use super::history;
use super::propose::affected;
use crate::control::error::StoreError;
use crate::control::state::live::LiveFleet;
use crate::control::state::snapshot::{FleetSnapshot, Member};
use crate::control::state::status::{self, DeploymentState, DeploymentStatus, Phase};
use crate::control::state::upgrade;
use crate::protocol::keys::Key;
use crate::protocol::names::{DeploymentName, DeviceId};
use crate::protocol::rollout::{Gate, RolloutProgress, State};
use crate::protocol::upgrade::SUBJECT;
use crate::protocol::workload::Verdict;
use std::collections::BTreeSet;
use std::fmt;
use std::time::Duration;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum RolloutSubject {
    Deployment(DeploymentName),
    Agent,
}

impl fmt::Display for RolloutSubject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Deployment(name) => name.fmt(f),
            Self::Agent => f.write_str("fleet-agent"),
        }
    }
}

impl RolloutSubject {
    pub(crate) fn deployment(&self) -> Option<&DeploymentName> {
        match self {
            Self::Deployment(name) => Some(name),
            Self::Agent => None,
        }
    }

    /// Hashed with each device's id, to give the order in which devices join the waves.
    pub(super) fn salt(&self) -> &str {
        match self {
            Self::Deployment(name) => name.as_str(),
            Self::Agent => SUBJECT,
        }
    }

    pub async fn reload(&self, fleet: &mut LiveFleet) -> Result<(), StoreError> {
        match self {
            Self::Deployment(_) => fleet.reload_plan().await?,
            Self::Agent => {
                fleet.upgrades = fleet.bucket.get(&Key::Upgrades).await?.unwrap_or_default()
            }
        }
        Ok(())
    }

    pub(crate) fn progress<'a>(&self, fleet: FleetSnapshot<'a>) -> Option<&'a RolloutProgress> {
        match self {
            Self::Deployment(name) => fleet.plan.entry(name)?.course(),
            Self::Agent => fleet.upgrades.orders.last().map(|order| &order.course),
        }
    }

    /// Whether the rollout `id`, which is no longer the current one, was taken to its end.
    pub(super) fn has_finished(&self, fleet: FleetSnapshot<'_>, id: u64) -> bool {
        match self {
            Self::Deployment(name) => fleet.plan.entry(name).is_some_and(|entry| {
                history::proven(entry).is_some_and(|proven| proven.since() == id)
            }),
            Self::Agent => {
                fleet.upgrades.order(id).is_some_and(|order| order.course.state == State::Done)
            }
        }
    }

    /// Whether the rollout `id` was halted, and nothing has come since.
    pub(super) fn is_halted(&self, fleet: FleetSnapshot<'_>, id: u64) -> bool {
        match (self, self.progress(fleet)) {
            (_, Some(course)) => (course.id, course.state) == (id, State::Halted),
            (Self::Deployment(name), None) => {
                fleet.plan.entry(name).is_some_and(|entry| entry.since() < id)
            }
            (Self::Agent, None) => false,
        }
    }

    /// The devices that the change is for. Those in `reached` were let in by a wave earlier.
    pub(super) fn members<'a>(
        &self,
        fleet: FleetSnapshot<'a>,
        reached: &BTreeSet<DeviceId>,
    ) -> Vec<Member<'a>> {
        match self {
            Self::Deployment(name) => {
                fleet.plan.entry(name).map(|entry| affected(fleet, entry, entry.stable()))
            }
            Self::Agent => {
                fleet.upgrades.orders.last().map(|order| upgrade::members(fleet, order, reached))
            }
        }
        .unwrap_or_default()
    }

    /// What the last heartbeat of a device that `gate` let in says of the change.
    pub(super) fn reported(
        &self,
        fleet: FleetSnapshot<'_>,
        member: &Member<'_>,
        gate: &Gate,
    ) -> DeploymentStatus {
        let waiting = || DeploymentStatus::waiting(None);
        match self {
            Self::Deployment(name) => {
                let spec = fleet.plan.entry(name).map(|entry| entry.spec.short());
                let is_of_another = member.workload(name).is_some_and(|one| {
                    one.generation >= gate.generation && Some(&*one.spec) != spec
                });
                let is_current = member.workload(name).is_some_and(|one| {
                    one.generation >= gate.generation && one.verdict == Verdict::Passed
                });
                match member.device.extras.crashed.get(name) {
                    _ if is_of_another => waiting(),
                    Some(cause) if is_current => {
                        DeploymentStatus::new(Phase::Failed, DeploymentState::Crashed)
                            .because(format!("{cause}, after its probation"))
                    }
                    _ => status::reported(member, name, gate.generation),
                }
            }
            Self::Agent => self
                .progress(fleet)
                .map_or_else(waiting, |course| upgrade::reported(member, course.id)),
        }
    }

    /// How much longer than usual a device may be silent, since the change itself takes it off the air.
    pub(super) fn blackout(&self, fleet: FleetSnapshot<'_>) -> Duration {
        let order = fleet.upgrades.orders.last().filter(|_| *self == Self::Agent);
        order.map_or(Duration::ZERO, |order| order.connect_within.0 + Duration::from_mins(1))
    }
}
