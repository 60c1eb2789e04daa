//! The two things that are rolled out, and the fenced writes that move either along.

use super::change::{affected, rewrite, settled};
use super::{gates, lease};
use crate::control::bucket::unix_millis;
use crate::control::census::{Census, Member};
use crate::control::history::{self, Outcome};
use crate::control::outlook::{self, Outlook, Phase};
use crate::control::{Error, secrets, upgrade};
use crate::protocol::keys::Key;
use crate::protocol::names::{DeploymentName, DeviceId};
use crate::protocol::plan::{Entry, Plan, Slot};
use crate::protocol::rollout::{Course, Gate, State};
use crate::protocol::stored::next_generation;
use crate::protocol::upgrade::{SUBJECT, Upgrades};
use std::collections::BTreeSet;
use std::fmt;
use std::time::Duration;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Subject {
    Deployment(DeploymentName),
    Agent,
}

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
    fn halt_reason(&self) -> Option<&str> {
        match self {
            Self::Halt(reason) => Some(reason),
            Self::Undo => Some("undone by hand"),
            _ => None,
        }
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Deployment(name) => name.fmt(f),
            Self::Agent => f.write_str("fleet-agent"),
        }
    }
}

impl Subject {
    /// What devices are ranked by.
    pub(super) fn salt(&self) -> &str {
        match self {
            Self::Deployment(name) => name.as_str(),
            Self::Agent => SUBJECT,
        }
    }

    pub async fn reload(&self, census: &mut Census) -> Result<(), Error> {
        match self {
            Self::Deployment(_) => census.reload_plan().await?,
            Self::Agent => {
                census.upgrades = census.bucket.get(&Key::Upgrades).await?.unwrap_or_default()
            }
        }
        Ok(())
    }

    pub fn course<'a>(&self, census: &'a Census) -> Option<&'a Course> {
        match self {
            Self::Deployment(name) => census.plan.entry(name)?.course(),
            Self::Agent => census.upgrades.orders.last().map(|order| &order.course),
        }
    }

    /// Whether the rollout `id`, which is not the current course, was taken to its end.
    pub(super) fn has_finished(&self, census: &Census, id: u64) -> bool {
        match self {
            Self::Deployment(name) => census.plan.entry(name).is_some_and(|entry| {
                entry
                    .stable()
                    .or(entry.rollout.is_none().then_some(entry))
                    .is_some_and(|proven| proven.since() == id)
            }),
            Self::Agent => {
                census.upgrades.order(id).is_some_and(|order| order.course.state == State::Done)
            }
        }
    }

    /// Whether the rollout `id` was halted, and nothing has come since.
    pub(super) fn is_halted(&self, census: &Census, id: u64) -> bool {
        match (self, self.course(census)) {
            (_, Some(course)) => (course.id, course.state) == (id, State::Halted),
            (Self::Deployment(name), None) => {
                census.plan.entry(name).is_some_and(|entry| entry.since() < id)
            }
            (Self::Agent, None) => false,
        }
    }

    /// The devices that the change is for. Those in `reached` were so before.
    pub(super) fn members<'a>(
        &self,
        census: &'a Census,
        reached: &BTreeSet<DeviceId>,
    ) -> Vec<Member<'a>> {
        match self {
            Self::Deployment(name) => {
                census.plan.entry(name).map(|entry| affected(census, entry, entry.stable()))
            }
            Self::Agent => {
                census.upgrades.orders.last().map(|order| upgrade::members(census, order, reached))
            }
        }
        .unwrap_or_default()
    }

    /// What the last heartbeat of a device that `gate` let in says of the change.
    pub(super) fn reported(&self, census: &Census, member: &Member<'_>, gate: &Gate) -> Outlook {
        let waiting = || Outlook::new(Phase::Working, "waiting", None);
        match self {
            Self::Deployment(name) => {
                let spec = census.plan.entry(name).map(|entry| entry.spec.short());
                let is_of_another = member.workload(name).is_some_and(|one| {
                    one.generation >= gate.generation && Some(&*one.spec) != spec
                });
                if is_of_another {
                    waiting()
                } else {
                    outlook::reported(member, name, gate.generation)
                }
            }
            Self::Agent => self
                .course(census)
                .map_or_else(waiting, |course| upgrade::reported(member, course.id)),
        }
    }

    /// How much longer than usual a device may be silent, since the change itself takes it off the air.
    pub(super) fn blackout(&self, census: &Census) -> Duration {
        let order = census.upgrades.orders.last().filter(|_| *self == Self::Agent);
        order.map_or(Duration::ZERO, |order| order.connect_within.0 + Duration::from_mins(1))
    }

    fn take(
        &self,
        course: &mut Course,
        step: &Step,
        members: &[Member<'_>],
        generation: u64,
        census: &Census,
    ) -> Result<bool, Error> {
        let is_at = |gates: &usize| course.state == State::Running && course.gates.len() == *gates;
        match (step, course.state) {
            (Step::Open(seen, gate), _) if is_at(seen) => {
                gates::open(course, gate.clone(), generation, census)
            }
            (Step::Finish(seen), _) if is_at(seen) => course.state = State::Done,
            (Step::Halt(_), State::Running | State::Paused) => course.state = State::Halted,
            (Step::Undo, state) if state != State::Halted => course.state = State::Halted,
            (Step::Pause, State::Running) => course.state = State::Paused,
            (Step::Resume { max_failures, .. }, State::Staged | State::Running | State::Paused) => {
                course.policy.max_failures = max_failures.unwrap_or(course.policy.max_failures);
                match course.state {
                    State::Staged => {
                        gates::begin(course, self.salt(), members, generation, census)?
                    }
                    _ => course.state = State::Running,
                }
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// Takes `step` if the rollout `id` is still there and still calls for it, and tells whether it
    /// did. Either way the census is brought up to date.
    pub async fn step(&self, census: &mut Census, id: u64, step: &Step) -> Result<bool, Error> {
        let taken = match self {
            Self::Deployment(name) => self.step_deployment(census, name, id, step).await?,
            Self::Agent => self.step_agent(census, id, step).await?,
        };
        if taken && !self.course(census).is_some_and(Course::is_under_way) {
            // A sweep takes it otherwise.
            let _ = lease::end(&census.bucket, id).await;
        }
        Ok(taken)
    }

    async fn step_deployment(
        &self,
        census: &mut Census,
        name: &DeploymentName,
        id: u64,
        step: &Step,
    ) -> Result<bool, Error> {
        let members = self.members(census, &BTreeSet::new());
        let written = census.bucket.update(&Key::Plan, |plan: &mut Plan| {
            let Some(mut entry) = plan.entry(name).filter(|entry| entry.course().is_some_and(|course| course.id == id)).cloned() else {
                return Ok((plan.clone(), None));
            };
            let is_behind = census.generation_on_devices(name) > entry.revision();
            // A driver's own steps follow a resume. A device that lies about its generation can't block a halt.
            if is_behind && matches!(step, Step::Undo | Step::Pause | Step::Resume { .. }) {
                return Err(Error::Refused(format!("devices have a later version of {name} than the plan, which may be from a backup; apply it with --supersede")));
            }
            let (mut next, mut state, candidate) = (plan.clone(), None, entry.clone());
            rewrite(&mut next, census, name, |generation| {
                if let Some(rollout) = &mut entry.rollout
                    && self.take(&mut rollout.course, step, &members, generation, census)?
                {
                    state = Some(rollout.course.state);
                }
                entry.now |= matches!(step, Step::Resume { now: true, .. });
                Ok(Slot::Live(settled(Entry { generation, ..entry })))
            })?;
            if state == Some(State::Halted) {
                secrets::withdraw(&mut next, &candidate);
            }
            if state.is_some() {
                *plan = next;
            }
            Ok((plan.clone(), state))
        });
        let (plan, state) = written.await?;
        census.plan = plan;
        let outcome = match (state, step.halt_reason()) {
            (Some(State::Done), _) => Outcome::Applied,
            (Some(_), Some(reason)) => Outcome::Halted(reason.into()),
            _ => return Ok(state.is_some()),
        };
        // The plan has the truth, and the next change mends a history that lags.
        let _ = history::conclude(&census.bucket, name, id, outcome).await;
        Ok(true)
    }

    async fn step_agent(&self, census: &mut Census, id: u64, step: &Step) -> Result<bool, Error> {
        let written = census.bucket.update(&Key::Upgrades, |upgrades: &mut Upgrades| {
            let generation = next_generation(upgrades.generation, unix_millis());
            let order = upgrades.orders.last_mut().filter(|order| order.course.id == id);
            let Some(order) = order else { return Ok((upgrades.clone(), false)) };
            let taken = self.take(&mut order.course, step, &[], generation, census)?;
            if taken {
                order.halted = step.halt_reason().map(Into::into);
                upgrades.generation = generation;
            }
            Ok((upgrades.clone(), taken))
        });
        let (upgrades, taken) = written.await?;
        census.upgrades = upgrades;
        Ok(taken)
    }
}
