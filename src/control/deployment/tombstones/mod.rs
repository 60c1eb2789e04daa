//! Drops from the plan the tombstones that no device needs any more.
//!
//! A device needs one until it has seen it and removed the deployment. A device that went away before
//! a name was first applied can't have that, so it holds on to only the names of its own time.

use crate::control::error::{OpResult, StoreError};
use crate::control::state::live::LiveFleet;
use crate::control::state::snapshot::FleetSnapshot;
use crate::control::state::view::Device;
use crate::protocol::FORMAT;
use crate::protocol::condition::Code;
use crate::protocol::keys::Key;
use crate::protocol::names::{DeploymentName, DeviceId};
use crate::protocol::plan::{Plan, RECLAIMED, Slot};
use crate::protocol::stored::Stored;
use crate::sys::clock;
use serde::{Deserialize, Serialize};

pub(crate) const BIRTHS: &str = "born.";

/// When a name entered the plan. One that has none may be of any age.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Birth {
    v: u32,
    /// No plan up to this one had the name.
    after: u64,
    /// In Unix milliseconds, by the server's clock.
    at: u64,
}

impl Stored for Birth {
    const MAX_BYTES: usize = 1024;
}

impl Birth {
    pub(crate) fn now(fleet: FleetSnapshot<'_>) -> Self {
        Self { v: FORMAT, after: fleet.plan.generation, at: clock::unix_millis(fleet.now) }
    }
}

pub(crate) fn birth_key(name: &DeploymentName) -> String {
    format!("{BIRTHS}{name}")
}

/// To be called before the name is entered. An earlier birth stays.
pub(super) async fn note_birth(fleet: &LiveFleet, name: &DeploymentName) -> Result<(), StoreError> {
    let key = birth_key(name);
    if fleet.bucket.read(&key).await?.is_none() {
        let birth = Birth::now(fleet.snapshot()).encode();
        let bytes = birth.map_err(|cause| StoreError::Stored(key.clone(), cause))?;
        fleet.bucket.write(&key, &bytes, Default::default()).await?;
    }
    Ok(())
}

/// Each with its generation, the oldest first.
pub(crate) fn all(plan: &Plan) -> Vec<(&DeploymentName, u64)> {
    let deleted = plan
        .deployments
        .iter()
        .filter(|(name, slot)| matches!(slot, Slot::Deleted(_)) && name.as_str() != RECLAIMED);
    let mut all: Vec<_> = deleted.map(|(name, slot)| (name, slot.generation())).collect();
    all.sort_by_key(|(_, generation)| *generation);
    all
}

/// A device that a restored backup names, and the time of that restore in Unix milliseconds.
pub(crate) type Expected = (DeviceId, u64);

/// The first device that may still hold a deployment which was deleted at `generation`. Pure.
pub(crate) fn holder<'a>(
    fleet: FleetSnapshot<'a>,
    expected: &'a [Expected],
    name: &DeploymentName,
    generation: u64,
    birth: Birth,
) -> Option<&'a DeviceId> {
    let known = fleet.view.devices().find(|device| may_hold(device, name, generation, birth));
    let unheard = || {
        expected
            .iter()
            .find(|(id, restored)| birth.at <= *restored && fleet.view.device(id).is_none())
    };
    known.map(|device| &device.info.device_id).or_else(|| unheard().map(|(id, _)| id))
}

fn may_hold(device: &Device, name: &DeploymentName, generation: u64, birth: Birth) -> bool {
    let info = &device.info;
    let can_save =
        !info.conditions.iter().any(|one| one.known_code() == Some(Code::StateUnwritable));
    if info.workloads.iter().any(|one| one.name == *name) {
        return true;
    } else if info.no_runtime || (info.plan_generation >= generation && can_save) {
        return false;
    }
    // It may have read one more plan than it has told of. No generation is below its time.
    let heard = clock::unix_millis(device.last_seen);
    let slack = device.silence_limit().as_millis() as u64;
    let was_listening = birth.at <= heard + slack && heard <= generation.saturating_add(slack);
    info.plan_generation > birth.after || was_listening
}

/// Drops those of `spent` that are still as they were, and moves the horizon past them. The plan's
/// generation stays, since nothing changes for any device. Pure.
pub(crate) fn drop_from(plan: &mut Plan, spent: &[(DeploymentName, u64)]) {
    let before = plan.deployments.len();
    for (name, generation) in spent {
        if plan.deployments.get(name) == Some(&Slot::deleted(*generation)) {
            plan.deployments.remove(name);
        }
    }
    if let Some(name) = RECLAIMED.parse().ok().filter(|_| plan.deployments.len() < before) {
        plan.deployments.insert(name, Slot::deleted(plan.generation));
    }
}

/// Brings `fleet.plan` up to date.
pub(crate) async fn reclaim(
    fleet: &mut LiveFleet,
    spent: &[(DeploymentName, u64)],
) -> OpResult<()> {
    let written = fleet.bucket.try_update(Key::Plan, |plan: &mut Plan| {
        match fleet.bucket.grant {
            None => drop_from(plan, spent),
            // A device takes a deployer's plan only as a whole, so that needs no horizon.
            Some(_) => {
                plan.deployments.retain(|name, slot| {
                    slot.live().is_some() || !spent.contains(&(name.clone(), slot.generation()))
                });
                plan.generation += 1;
            }
        }
        Ok(())
    });
    written.await?;
    Ok(fleet.reload_plan().await?)
}

#[cfg(test)]
mod model_tests;
