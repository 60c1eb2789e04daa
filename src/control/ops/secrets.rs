//! Setting, listing and erasing secrets. None of these returns a value's content.

use super::deploy::note_history;
use super::gc::Room;
use super::lookup;
use super::observer::Observer;
use super::wait::Pending;
pub(crate) use crate::control::deployment::scoped::secret_name as whole_name;
use crate::control::deployment::secrets;
use crate::control::error::{ErrorKind, OpResult, Remedy};
use crate::control::rollout::propose::RolloutOptions;
use crate::control::state::live::LiveFleet;
use crate::control::store::bucket::Bucket;
use crate::control::store::target::Target;
use crate::protocol::names::{DeploymentName, DeviceId, SecretName};
use crate::protocol::plan::Entry;
use crate::protocol::rollout::{Policy, RolloutProgress};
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
    let name = whole_name(target, &name)?;
    let before = fleet.plan.clone();
    if let Some(id) = &device {
        lookup::note_if_unknown(&fleet.watch.view, id, observer)?;
    }
    let mut room = Room::default();
    let mut is_new = loop {
        let stored = match &device {
            Some(id) => secrets::set_for_device(&mut fleet, id, &name, value.clone()).await,
            None => match secrets::set(&mut fleet, &name, value.clone(), &rollout).await {
                Ok(committed) => note_history(committed, observer).map(|()| fleet.plan != before),
                Err(error) => Err(error),
            },
        };
        match stored {
            Ok(is_new) => break is_new,
            Err(error) => room.make(error, target).await?,
        }
    };
    let used_by: Vec<_> = secrets::users(&fleet.plan, &name).cloned().collect();
    let mut changed = used_by.clone();
    // A job that is run again takes up the rollouts that it began.
    let is_rolling_out = |entry: &Entry| {
        device.is_none()
            && entry.course().is_some_and(RolloutProgress::is_under_way)
            && entry
                .stable()
                .is_some_and(|stable| stable.secrets.get(&name) != entry.secrets.get(&name))
    };
    changed.retain(|user| {
        fleet.plan.entry(user) != before.entry(user)
            || fleet.plan.entry(user).is_some_and(is_rolling_out)
    });
    is_new |= !changed.is_empty();
    if !is_new {
        return Ok(None);
    }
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
    let bucket = Bucket::open(target).await?;
    let name = &whole_name(target, name)?;
    if secrets::delete(&bucket, device, name).await? {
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
    /// Its generation, which is usually the time of its setting in Unix milliseconds.
    pub version: u64,
    pub used_by: Vec<DeploymentName>,
}

/// The fleet's secrets, and then `only` that device's or else every device's.
pub(crate) async fn list(target: &Target, only: Option<&DeviceId>) -> OpResult<Vec<SecretSummary>> {
    let bucket = Bucket::open(target).await?;
    let plan = bucket.plan().await?;
    let mut all = secrets::list(&bucket, &plan).await?;
    all.retain(|(owner, ..)| owner.is_none() || only.is_none() || owner.as_ref() == only);
    let summaries = all.into_iter().map(|(device, name, version)| {
        let used_by = secrets::users(&plan, &name).cloned().collect();
        SecretSummary { name, device, version, used_by }
    });
    Ok(summaries.collect())
}
