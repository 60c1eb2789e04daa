//! Setting, listing and erasing secrets. None of these returns a value's content.

use super::deploy::note_history;
use super::lookup;
use super::observer::Observer;
use super::wait::Pending;
use crate::control::deployment::secrets;
use crate::control::error::{ErrorKind, OpResult, Remedy};
use crate::control::rollout::propose::RolloutOptions;
use crate::control::state::live::LiveFleet;
use crate::control::store::bucket::Bucket;
use crate::control::store::target::Target;
use crate::protocol::keys::Key;
use crate::protocol::names::{DeploymentName, DeviceId, SecretName};
use crate::protocol::plan::Plan;
use crate::protocol::rollout::Policy;
use crate::protocol::stored::Blob;
use std::time::Duration;

pub(crate) struct SetSecret {
    pub name: SecretName,
    pub value: Blob,
    /// For this device alone, in place of the fleet's.
    pub device: Option<DeviceId>,
    pub rollout: RolloutOptions,
}

pub(crate) struct SecretChanged {
    pub used_by: Vec<DeploymentName>,
    pub pending: Pending,
}

/// Gives each deployment that uses the secret a new version. Gives none if it had that value already.
pub(crate) async fn set(
    target: &Target,
    request: SetSecret,
    observer: &mut impl Observer,
) -> OpResult<Option<SecretChanged>> {
    let SetSecret { name, value, device, rollout } = request;
    if device.is_some() && !rollout.policy(&Policy::default()).waves.is_empty() {
        return Err(ErrorKind::Invalid.because("one device's own secret has no waves"));
    }
    let mut fleet = LiveFleet::take(target).await?;
    let before = fleet.plan.clone();
    let is_new = match &device {
        Some(id) => {
            lookup::note_if_unknown(&fleet.watch.view, id, observer)?;
            secrets::set_for_device(&fleet.bucket, id, &name, value).await?
        }
        None => {
            note_history(secrets::set(&mut fleet, &name, value, &rollout).await?, observer)?;
            fleet.plan != before
        }
    };
    if !is_new {
        return Ok(None);
    }
    let used_by: Vec<_> = secrets::users(&fleet.plan, &name).cloned().collect();
    let mut changed = used_by.clone();
    changed.retain(|user| fleet.plan.entry(user) != before.entry(user));
    Ok(Some(SecretChanged {
        used_by,
        pending: Pending::deployments(fleet, changed, Duration::ZERO).with_gc(true),
    }))
}

/// Erases every version of the fleet's secret, or of `device`'s own.
pub(crate) async fn delete(
    target: &Target,
    name: &SecretName,
    device: Option<&DeviceId>,
) -> OpResult<()> {
    if secrets::delete(&Bucket::open(target).await?, device, name).await? {
        return Ok(());
    }
    let owner = device.map_or("the fleet", DeviceId::as_str);
    Err(ErrorKind::NotFound
        .because(format!("there is no secret {name} for {owner}"))
        .with(Remedy::ListSecrets))
}

pub(crate) struct SecretSummary {
    pub name: SecretName,
    /// None for the fleet's.
    pub device: Option<DeviceId>,
    /// The time of its setting in Unix milliseconds, by that operator's clock.
    pub version: u64,
    pub used_by: Vec<DeploymentName>,
}

/// The fleet's secrets, and then `only` that device's or else every device's.
pub(crate) async fn list(target: &Target, only: Option<&DeviceId>) -> OpResult<Vec<SecretSummary>> {
    let bucket = Bucket::open(target).await?;
    let plan: Plan = bucket.get(&Key::Plan).await?.unwrap_or_default();
    let mut all = secrets::list(&bucket, &plan).await?;
    all.retain(|(owner, ..)| owner.is_none() || only.is_none() || owner.as_ref() == only);
    let summaries = all.into_iter().map(|(device, name, version)| {
        let used_by = secrets::users(&plan, &name).cloned().collect();
        SecretSummary { name, device, version, used_by }
    });
    Ok(summaries.collect())
}
