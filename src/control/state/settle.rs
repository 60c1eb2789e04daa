//! Follows one deployment outside a rollout, until each device has taken the change or failed to. Pure.

use super::snapshot::FleetSnapshot;
use super::status::{self, DeploymentState, DeploymentStatus, Phase};
use super::view::Liveness;
use crate::protocol::names::{DeploymentName, DeviceId};
use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

/// How long a device may keep retrying before that counts as a failure.
const PATIENCE: Duration = Duration::from_secs(30);

/// How a change to one deployment stands on every device that it concerns.
#[derive(Debug)]
#[non_exhaustive]
pub struct DeploymentProgress {
    pub name: DeploymentName,
    pub devices: BTreeMap<DeviceId, DeploymentStatus>,
    is_planned: bool,
    /// How long its `[host]` may keep a device off the air.
    pub(crate) blackout: Duration,
    /// When each device was last seen at work on the change.
    working_at: BTreeMap<DeviceId, Instant>,
    seen_online: BTreeSet<DeviceId>,
    struggling_since: BTreeMap<DeviceId, Instant>,
}

impl DeploymentProgress {
    pub(crate) fn new(name: DeploymentName) -> Self {
        Self {
            name,
            devices: BTreeMap::new(),
            is_planned: false,
            blackout: Duration::ZERO,
            working_at: BTreeMap::new(),
            seen_online: BTreeSet::new(),
            struggling_since: BTreeMap::new(),
        }
    }

    pub(crate) fn update(&mut self, fleet: FleetSnapshot<'_>, now: Instant) {
        self.is_planned = fleet.plan.entry(&self.name).is_some();
        let statuses = status::statuses(fleet, &self.name);
        self.devices = statuses.map(|(member, status)| (member.id().clone(), status)).collect();
        for (id, status) in &mut self.devices {
            if status.phase != Phase::Offline {
                self.seen_online.insert(id.clone());
                match status.phase {
                    Phase::Working if !self.blackout.is_zero() => {
                        self.working_at.insert(id.clone(), now)
                    }
                    _ => self.working_at.remove(id),
                };
            } else if let Some(at) = self.working_at.get(id) {
                *status = match now - *at < self.blackout {
                    true => DeploymentStatus::new(Phase::Working, DeploymentState::Silent),
                    false => DeploymentStatus::new(Phase::Failed, DeploymentState::WentSilent),
                };
            } else if self.seen_online.contains(id)
                && status.state == DeploymentState::Away(Liveness::Offline)
            {
                status.phase = Phase::Failed;
                status.reason = Some("it went silent meanwhile".into());
            }
            if status.phase != Phase::Struggling {
                self.struggling_since.remove(id);
            } else if now - *self.struggling_since.entry(id.clone()).or_insert(now) > PATIENCE {
                status.phase = Phase::Failed;
            }
        }
    }

    /// Whether no device is still at work on it.
    pub fn is_settled(&self) -> bool {
        !self.devices.values().any(|one| matches!(one.phase, Phase::Working | Phase::Struggling))
    }

    /// Whether it should run, but selects no online device.
    pub fn runs_nowhere(&self) -> bool {
        self.is_planned && self.devices.values().all(|one| one.phase == Phase::Offline)
    }

    /// The devices that have failed, or are still at work.
    pub fn unfinished(&self) -> impl Iterator<Item = (&DeviceId, &DeploymentStatus)> {
        self.devices
            .iter()
            .filter(|(_, one)| !matches!(one.phase, Phase::Done | Phase::Held | Phase::Offline))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::control::state::fixture::{TestFleet, web};
    use serde_json::json;

    #[test]
    fn a_device_fails_by_retrying_for_too_long_or_by_falling_silent_meanwhile() {
        let mut fleet = TestFleet::new();
        fleet.hear("was-off", json!({})).fall_silent();
        fleet.hear("retries", fleet.report("retrying", "pending", json!({ "reason": "no route" })));
        let mut progress = DeploymentProgress::new(web());
        let mut phases = |fleet: &TestFleet, now| {
            progress.update(fleet.snapshot(), now);
            (
                progress.devices.values().map(|one| one.phase).collect::<Vec<_>>(),
                progress.is_settled(),
            )
        };
        let start = Instant::now();
        assert_eq!(phases(&fleet, start), (vec![Phase::Struggling, Phase::Offline], false));
        assert_eq!(
            phases(&fleet, start + PATIENCE * 2),
            (vec![Phase::Failed, Phase::Offline], true)
        );
        fleet.hear_state("retries", "pulling", "pending");
        assert_eq!(phases(&fleet, start + PATIENCE * 2).0, [Phase::Working, Phase::Offline]);
        assert_eq!(
            phases(fleet.fall_silent(), start + PATIENCE * 2).0,
            [Phase::Failed, Phase::Offline]
        );
    }

    #[test]
    fn a_deployment_without_an_online_device_runs_nowhere_unless_it_was_deleted() {
        let mut fleet = TestFleet::new();
        fleet.hear("a", json!({})).fall_silent();
        let mut progress = DeploymentProgress::new(web());
        progress.update(fleet.snapshot(), Instant::now());
        assert!(progress.runs_nowhere());
        fleet.plan.deployments.clear();
        progress.update(fleet.snapshot(), Instant::now());
        assert!(!progress.runs_nowhere());
    }
}
