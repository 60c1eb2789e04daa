//! States of devices and deployments that can be waited for.

use super::health;
use super::health::RolloutFacts;
use super::live::LiveFleet;
use super::snapshot::{FleetSnapshot, Member};
use super::status::{self, Phase};
use super::view::Liveness;
use super::watch::listening_after;
use crate::control::error::{ErrorKind, OpError, StoreError};
use crate::protocol::keys::Key;
use crate::protocol::names::{DeploymentName, DeviceId};
use crate::protocol::plan::Entry;
use crate::protocol::rollout::State;
use crate::protocol::selector::Selector;
use crate::protocol::workload::WorkloadState;
use crate::sys::text;
use std::str::FromStr;
use std::time::Duration;
use tokio::time::Instant;

const LOOK_EVERY: Duration = Duration::from_millis(100);
const READ_EVERY: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, PartialEq)]
pub enum DeviceCondition {
    Online,
    /// Offline or stopped.
    Offline,
    /// Online, and with nothing wrong.
    Ready,
    /// With every container stopped.
    Drained,
    Paused,
    Uncordoned,
    Version(String),
    Condition(String),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DeploymentCondition {
    /// The plan's version has passed probation on every online device.
    Ready,
    /// Some version is up on each.
    Available,
    Deleted,
}

#[derive(Debug, Clone)]
pub enum Condition {
    /// One that has not reported yet is waited for.
    Devices(Vec<DeviceId>, DeviceCondition),
    /// At least one must match.
    Selected(Selector, DeviceCondition),
    Deployments(Vec<DeploymentName>, DeploymentCondition),
}

/// Why a condition was not reached, with a line for each thing in the way.
#[derive(Debug, thiserror::Error)]
pub enum WaitError {
    #[error("time ran out\n{}", .0.join("\n"))]
    Timeout(Vec<String>),
    /// Waiting would not help.
    #[error("{}", .0.join("\n"))]
    Failed(Vec<String>),
    #[error(transparent)]
    Nats(#[from] StoreError),
}

/// Takes kubectl's `condition=Ready` too.
fn word(given: &str) -> String {
    given.strip_prefix("condition=").unwrap_or(given).to_ascii_lowercase()
}

impl FromStr for DeviceCondition {
    type Err = String;

    fn from_str(given: &str) -> Result<Self, String> {
        Ok(match (word(given).as_str(), given.split_once('=')) {
            ("online", _) => Self::Online,
            ("offline", _) => Self::Offline,
            ("ready", _) => Self::Ready,
            ("drained", _) => Self::Drained,
            ("paused", _) => Self::Paused,
            ("uncordoned", _) => Self::Uncordoned,
            (_, Some(("version", version))) => Self::Version(version.into()),
            (_, Some(("condition", code))) => Self::Condition(code.into()),
            _ => {
                return Err(text::not_one_of(
                    given,
                    &[
                        "online",
                        "offline",
                        "ready",
                        "drained",
                        "paused",
                        "uncordoned",
                        "version=VERSION",
                        "condition=CODE",
                    ],
                ));
            }
        })
    }
}

impl FromStr for DeploymentCondition {
    type Err = String;

    fn from_str(given: &str) -> Result<Self, String> {
        match word(given).as_str() {
            "ready" => Ok(Self::Ready),
            "available" => Ok(Self::Available),
            "delete" | "deleted" => Ok(Self::Deleted),
            _ => Err(text::not_one_of(given, &["ready", "available", "deleted"])),
        }
    }
}

impl DeviceCondition {
    fn obstacle(&self, fleet: FleetSnapshot<'_>, member: &Member<'_>) -> Option<String> {
        let info = &member.device.info;
        let cause = match self {
            Self::Offline => (member.liveness == Liveness::Online).then(|| "is online".into()),
            _ if member.liveness != Liveness::Online => {
                Some(format!("is {}", member.liveness.as_str()))
            }
            Self::Online => None,
            Self::Ready => {
                let verdict = health::of_device(fleet, member);
                verdict.troubles().next().map(|one| format!("has {}: {}", one.code, one.text()))
            }
            Self::Drained if !info.cordon.drained => Some("is not drained".into()),
            Self::Drained => {
                let mut busy = info
                    .workloads
                    .iter()
                    .filter(|one| one.state != WorkloadState::Drained || one.reason.is_some());
                busy.next().map(|one| match &one.reason {
                    Some(reason) => format!("has not stopped {}: {reason}", one.name),
                    None => format!("has not stopped {}", one.name),
                })
            }
            Self::Paused => (!info.cordon.paused).then(|| "is not paused".into()),
            Self::Uncordoned => member.cordon_word().map(|word| format!("is {word}")),
            Self::Version(version) => {
                (info.agent_version != *version).then(|| format!("runs {}", info.agent_version))
            }
            Self::Condition(code) => (!health::of_device(fleet, member).has(code))
                .then(|| format!("doesn't have {code}")),
        };
        cause.map(|cause| format!("{} {}", member.id(), text::escape(&cause)))
    }
}

/// One thing that keeps a condition from holding.
#[derive(Debug, PartialEq)]
struct Obstacle {
    line: String,
    /// Waiting would not remove it.
    is_final: bool,
}

impl Obstacle {
    fn passing(line: String) -> Self {
        Self { line, is_final: false }
    }
}

impl DeploymentCondition {
    fn obstacles(self, fleet: FleetSnapshot<'_>, name: &DeploymentName) -> Vec<Obstacle> {
        let is_halted =
            |entry: &Entry| entry.course().is_some_and(|one| one.state == State::Halted);
        match (self, fleet.plan.entry(name)) {
            (Self::Deleted, Some(_)) => {
                return vec![Obstacle::passing(format!("{name} is still in the plan"))];
            }
            (Self::Ready | Self::Available, None) => {
                return vec![Obstacle::passing(format!("{name} is not in the plan"))];
            }
            (Self::Ready, Some(entry)) if is_halted(entry) => {
                let line = format!("the first rollout of {name} was halted");
                return vec![Obstacle { line, is_final: true }];
            }
            _ => {}
        }
        let concerned: Vec<_> =
            status::statuses(fleet, name).filter(|(member, _)| member.can_run()).collect();
        if concerned.is_empty() && self != Self::Deleted {
            let line = format!("{name} selects no device that is online and uncordoned");
            return vec![Obstacle::passing(line)];
        }
        let lagging = concerned.iter().filter(|(_, status)| match self {
            Self::Ready => status.phase != Phase::Done,
            Self::Available => !status.serving,
            Self::Deleted => true,
        });
        let obstacles = lagging.map(|(member, status)| Obstacle {
            line: format!("{name} on {}: {}", member.id(), text::escape(&status.to_string())),
            is_final: self == Self::Ready && status.phase == Phase::Failed,
        });
        let mut obstacles = Vec::from_iter(obstacles);
        if self == Self::Ready && obstacles.is_empty() {
            // Such as a crash on a paused device.
            let verdict =
                health::of_deployment(fleet, name, RolloutFacts { is_driven: true, halt: None });
            let lines =
                verdict.troubles().map(|one| format!("{name} on {}", text::escape(&one.message)));
            obstacles.extend(lines.map(Obstacle::passing));
        }
        obstacles
    }
}

impl Condition {
    fn obstacles(&self, fleet: FleetSnapshot<'_>) -> Vec<Obstacle> {
        match self {
            Self::Deployments(names, wanted) => {
                names.iter().flat_map(|name| wanted.obstacles(fleet, name)).collect()
            }
            Self::Devices(ids, wanted) => {
                let lines = ids.iter().filter_map(|id| match fleet.find(id) {
                    Some(member) => wanted.obstacle(fleet, &member),
                    None => Some(format!("{id} has never reported")),
                });
                lines.map(Obstacle::passing).collect()
            }
            Self::Selected(selector, _) if fleet.matching(selector).next().is_none() => {
                vec![Obstacle::passing(format!("no device matches {selector}"))]
            }
            Self::Selected(selector, wanted) => {
                let lines =
                    fleet.matching(selector).filter_map(|member| wanted.obstacle(fleet, &member));
                lines.map(Obstacle::passing).collect()
            }
        }
    }

    /// Goes on waiting if NATS is lost. Until it is back, the condition doesn't hold.
    pub async fn wait(&self, fleet: &mut LiveFleet, timeout: Duration) -> Result<(), WaitError> {
        const MAX_LINES: usize = 20;
        let lines = |all: Vec<Obstacle>| {
            let more =
                (all.len() > MAX_LINES).then(|| format!("and {} more", all.len() - MAX_LINES));
            all.into_iter().take(MAX_LINES).map(|one| one.line).chain(more).collect()
        };
        let started = Instant::now();
        let mut read_at = started;
        let mut reports_lost = None;
        let mut bucket_lost = None;
        loop {
            let began = Instant::now();
            let damage = fleet.damage.clone().filter(|_| matches!(self, Self::Deployments(..)));
            let damage = damage.map(|cause| StoreError::Stored(Key::Plan.to_string(), cause));
            let mut obstacles =
                match reports_lost.as_ref().or(bucket_lost.as_ref()).or(damage.as_ref()) {
                    Some(error) if error.is_rejected_login() => return Err(error.clone().into()),
                    Some(error) => vec![Obstacle::passing(error.to_string())],
                    None => self.obstacles(fleet.snapshot()),
                };
            if obstacles.is_empty() {
                return Ok(());
            } else if obstacles.iter().any(|one| one.is_final) {
                // Devices may be on a version that we have not read yet.
                let judged = fleet.plan.generation;
                bucket_lost = fleet.follow().await.err();
                if fleet.plan.generation == judged && bucket_lost.is_none() {
                    obstacles.retain(|one| one.is_final);
                    return Err(WaitError::Failed(lines(obstacles)));
                }
            } else if started.elapsed() >= timeout {
                return Err(WaitError::Timeout(lines(obstacles)));
            }
            let pause = listening_after(began, LOOK_EVERY);
            fleet.watch.follow_for(pause, |update| update.note_loss(&mut reports_lost)).await;
            if reports_lost.is_none() && read_at.elapsed() > READ_EVERY {
                let left = timeout.saturating_sub(started.elapsed()).max(READ_EVERY);
                let followed = tokio::time::timeout(left, fleet.follow()).await;
                bucket_lost = followed.unwrap_or(Err(StoreError::Timeout)).err();
                read_at = Instant::now();
            }
        }
    }
}

impl From<WaitError> for OpError {
    fn from(error: WaitError) -> Self {
        match error {
            WaitError::Timeout(_) => ErrorKind::TimedOut.caused_by(error),
            WaitError::Failed(_) => ErrorKind::Failed.caused_by(error),
            WaitError::Nats(error) => error.into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::control::state::fixture::{TestFleet, web};
    use crate::sys::mangle;
    use serde_json::json;

    #[test]
    fn damaged_text_is_read_or_plainly_refused() {
        mangle::check_word(&["online", "Drained"], str::parse::<DeviceCondition>, |condition| {
            matches!(condition, DeviceCondition::Online | DeviceCondition::Drained)
        });
        mangle::check_word(
            &["condition=Available"],
            str::parse::<DeploymentCondition>,
            |condition| condition == DeploymentCondition::Available,
        );
    }

    #[test]
    fn only_a_failure_ends_the_wait_for_a_deployment_early() {
        let finals = |fleet: &TestFleet, wanted: DeploymentCondition| -> Vec<bool> {
            wanted.obstacles(fleet.snapshot(), &web()).iter().map(|one| one.is_final).collect()
        };
        let mut fleet = TestFleet::new();
        assert_eq!(finals(&fleet, DeploymentCondition::Ready), [false], "no device");
        fleet
            .hear_state("a", "running", "probation")
            .hear("b", json!({ "cordon": { "drained": true } }));
        assert_eq!(finals(&fleet, DeploymentCondition::Ready), [false]);
        assert!(finals(&fleet, DeploymentCondition::Available).is_empty());
        assert_eq!(
            finals(fleet.hear_state("a", "rolled-back", "failed"), DeploymentCondition::Ready),
            [true]
        );
        assert!(
            finals(fleet.hear_state("a", "running", "passed"), DeploymentCondition::Ready)
                .is_empty()
        );
        assert_eq!(finals(&fleet, DeploymentCondition::Deleted), [false]);
    }
}
