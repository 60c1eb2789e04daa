//! States of devices and deployments that can be waited for.

use super::Error;
use super::census::{Census, Member};
use super::outlook::{self, Phase};
use super::view::Liveness;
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
pub enum DeviceGoal {
    Online,
    /// Or stopped.
    Offline,
    /// Online, without conditions.
    Ready,
    /// With every container stopped.
    Drained,
    Paused,
    Uncordoned,
    Version(String),
    Condition(String),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DeploymentGoal {
    /// The plan's version has passed probation on every online device.
    Ready,
    /// Some version is up on each.
    Available,
    Deleted,
}

#[derive(Debug, Clone)]
pub enum Goal {
    /// One that has not reported yet is waited for.
    Devices(Vec<DeviceId>, DeviceGoal),
    /// At least one must match.
    Selected(Selector, DeviceGoal),
    Deployments(Vec<DeploymentName>, DeploymentGoal),
}

/// What stands in the way, a line each.
#[derive(Debug, thiserror::Error)]
pub enum Missed {
    #[error("time ran out\n{}", .0.join("\n"))]
    Timeout(Vec<String>),
    /// Waiting would not help.
    #[error("{}", .0.join("\n"))]
    Failed(Vec<String>),
    #[error(transparent)]
    Nats(#[from] Error),
}

/// Takes kubectl's `condition=Ready` too.
fn word(given: &str) -> String {
    given.strip_prefix("condition=").unwrap_or(given).to_ascii_lowercase()
}

impl FromStr for DeviceGoal {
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

impl FromStr for DeploymentGoal {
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

impl DeviceGoal {
    fn obstacle(&self, member: &Member<'_>) -> Option<String> {
        let info = &member.device.info;
        let cause = match self {
            Self::Offline => (member.liveness == Liveness::Online).then(|| "is online".into()),
            _ if member.liveness != Liveness::Online => {
                Some(format!("is {}", member.liveness.as_str()))
            }
            Self::Online => None,
            Self::Ready => {
                info.conditions.first().map(|one| format!("has {}: {}", one.code, one.message))
            }
            Self::Drained if !info.cordon.drained => Some("is not drained".into()),
            Self::Drained => {
                let mut busy = info
                    .workloads
                    .iter()
                    .filter(|one| one.state != WorkloadState::Drained || one.reason.is_some());
                busy.next().map(|one| {
                    one.reason
                        .iter()
                        .fold(format!("has not stopped {}", one.name), |line, reason| {
                            format!("{line}: {reason}")
                        })
                })
            }
            Self::Paused => (!info.cordon.paused).then(|| "is not paused".into()),
            Self::Uncordoned => member.cordon_word().map(|word| format!("is {word}")),
            Self::Version(version) => {
                (info.agent_version != *version).then(|| format!("runs {}", info.agent_version))
            }
            Self::Condition(code) => info
                .conditions
                .iter()
                .all(|one| one.code != *code)
                .then(|| format!("doesn't have {code}")),
        };
        cause.map(|cause| format!("{} {}", member.id(), text::escape(&cause)))
    }
}

impl DeploymentGoal {
    /// Each with whether it is final.
    fn obstacles(self, census: &Census, name: &DeploymentName) -> Vec<(String, bool)> {
        let entry = census.plan.entry(name);
        if entry.is_some() == (self == Self::Deleted) {
            return vec![(
                format!(
                    "{name} is {} the plan",
                    if entry.is_some() { "still in" } else { "not in" }
                ),
                false,
            )];
        }
        if self == Self::Ready
            && entry.and_then(Entry::course).is_some_and(|course| course.state == State::Halted)
        {
            return vec![(format!("the first rollout of {name} was halted"), true)];
        }
        let concerned: Vec<_> =
            outlook::survey(census, name).filter(|(member, _)| member.can_run()).collect();
        let lagging = concerned.iter().filter(|(_, outlook)| match self {
            Self::Ready => outlook.phase != Phase::Done,
            Self::Available => !outlook.serving,
            Self::Deleted => true,
        });
        let mut obstacles: Vec<_> = lagging
            .map(|(member, outlook)| {
                let line = outlook.reason.iter().fold(
                    format!("{name} on {}: {}", member.id(), outlook.state),
                    |line, reason| format!("{line}: {}", text::escape(reason)),
                );
                (line, self == Self::Ready && outlook.phase == Phase::Failed)
            })
            .collect();
        if concerned.is_empty() && self != Self::Deleted {
            obstacles
                .push((format!("{name} selects no device that is online and uncordoned"), false));
        }
        obstacles
    }
}

impl Goal {
    fn obstacles(&self, census: &Census) -> Vec<(String, bool)> {
        let lines: Vec<String> = match self {
            Self::Deployments(names, goal) => {
                return names.iter().flat_map(|name| goal.obstacles(census, name)).collect();
            }
            Self::Devices(ids, goal) => ids
                .iter()
                .filter_map(|id| {
                    census.find(id).map_or_else(
                        || Some(format!("{id} has never reported")),
                        |member| goal.obstacle(&member),
                    )
                })
                .collect(),
            Self::Selected(selector, goal) => match census
                .members()
                .filter(|member| selector.matches(&member.labels))
                .collect::<Vec<_>>()
            {
                none if none.is_empty() => vec![format!("no device matches {selector}")],
                members => members.iter().filter_map(|member| goal.obstacle(member)).collect(),
            },
        };
        lines.into_iter().map(|line| (line, false)).collect()
    }

    /// Outlasts the loss of NATS, during which nothing counts as reached.
    pub async fn wait(&self, census: &mut Census, timeout: Duration) -> Result<(), Missed> {
        const MAX_LINES: usize = 20;
        let (started, mut read_at, mut lost) = (Instant::now(), Instant::now(), None::<Error>);
        loop {
            let obstacles = lost
                .as_ref()
                .map_or_else(|| self.obstacles(census), |error| vec![(error.to_string(), false)]);
            let lines = |only_final: bool| {
                obstacles
                    .iter()
                    .filter(|(_, is_final)| *is_final || !only_final)
                    .take(MAX_LINES)
                    .map(|(line, _)| line.clone())
                    .collect()
            };
            if obstacles.is_empty() {
                return Ok(());
            } else if obstacles.iter().any(|(_, is_final)| *is_final) {
                // Devices may be on a version that we have not read yet.
                let judged = census.plan.generation;
                census.reload_plan().await?;
                if census.plan.generation == judged {
                    return Err(Missed::Failed(lines(true)));
                }
            } else if started.elapsed() >= timeout {
                return Err(Missed::Timeout(lines(false)));
            }
            census.watch.follow_for(LOOK_EVERY, |update| update.note_loss(&mut lost)).await;
            if matches!(self, Self::Deployments(..))
                && lost.is_none()
                && read_at.elapsed() > READ_EVERY
            {
                match census.reload_plan().await {
                    // The next reading tries again.
                    Err(error) if error.is_passing() => drop(census.bucket.reopen().await),
                    read => read?,
                }
                read_at = Instant::now();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::mangle;

    #[test]
    fn damaged_text_is_read_or_plainly_refused() {
        mangle::check_word(&["online", "Drained"], str::parse::<DeviceGoal>, |goal| {
            matches!(goal, DeviceGoal::Online | DeviceGoal::Drained)
        });
        mangle::check_word(&["condition=Available"], str::parse::<DeploymentGoal>, |goal| {
            goal == DeploymentGoal::Available
        });
    }
}
