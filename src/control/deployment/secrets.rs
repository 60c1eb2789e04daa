//! Secrets. Each version has a key of its own, and the plan or a device's record names the current one.

use super::change::{self, Committed};
use super::settings;
use crate::control::error::{ErrorKind, OpResult, StoreError};
use crate::control::rollout::propose::{RolloutOptions, propose};
use crate::control::state::live::LiveFleet;
use crate::control::state::snapshot::FleetSnapshot;
use crate::control::store::audit;
use crate::control::store::bucket::{Bucket, for_each};
use crate::protocol::FORMAT;
use crate::protocol::audit::AuditEntry;
use crate::protocol::keys::Key;
use crate::protocol::names::{DeploymentName, DeviceId, SecretName};
use crate::protocol::plan::{Entry, Plan, SecretVersions, Slot};
use crate::protocol::record::{DeviceRecord, Setting};
use crate::protocol::rollout::State;
use crate::protocol::stored::{Blob, MAX_SECRET_BYTES, SecretValue, Stored};
use std::collections::{BTreeMap, BTreeSet};

/// The device that owns a secret, if any; its name; and its current version.
pub type Listed = (Option<DeviceId>, SecretName, u64);

async fn current_version(
    bucket: &Bucket,
    owner: Option<&DeviceId>,
    name: &SecretName,
) -> Result<Option<u64>, StoreError> {
    let versions = match owner {
        Some(id) => bucket
            .get_leniently::<DeviceRecord>(&Key::Device(id.clone()))
            .await?
            .map(|record| record.secrets),
        None => Some(bucket.plan_leniently().await?.secrets),
    };
    Ok(versions.and_then(|versions| versions.get(name).copied()))
}

pub async fn value(
    bucket: &Bucket,
    owner: Option<&DeviceId>,
    name: &SecretName,
) -> Result<Option<Blob>, StoreError> {
    let Some(version) = current_version(bucket, owner, name).await? else { return Ok(None) };
    let key = Key::Secret(owner.cloned(), name.clone(), version);
    match bucket.get_leniently::<SecretValue>(&key).await? {
        Some(secret) => Ok(Some(secret.value)),
        None => Ok(bucket.deployers_secret(&key).await?.map(|(secret, _)| secret.value)),
    }
}

pub fn users<'a>(plan: &'a Plan, name: &'a SecretName) -> impl Iterator<Item = &'a DeploymentName> {
    plan.entries()
        .filter(|(_, entry)| entry.versions().any(|version| version.secrets.contains_key(name)))
        .map(|(deployment, _)| deployment)
}

/// A device's own secrets are in its record, which only an admin signs.
fn require_right(bucket: &Bucket, owner: Option<&DeviceId>, name: &SecretName) -> OpResult<()> {
    if owner.is_some() { bucket.require_writer() } else { bucket.require_deployer() }?;
    let verdict = bucket.grant.as_ref().map_or(Ok(()), |grant| grant.check_secret(name));
    verdict.map_err(|cause| ErrorKind::Forbidden.because(cause))
}

/// Gives the version that has this value, and whether it is new. Nothing points at a new one yet.
async fn store(
    fleet: &LiveFleet,
    owner: Option<&DeviceId>,
    name: &SecretName,
    new: Blob,
) -> OpResult<(u64, bool)> {
    if new.0.len() > MAX_SECRET_BYTES {
        return Err(ErrorKind::Invalid
            .because(format!("a secret holds at most {} KiB", MAX_SECRET_BYTES / 1024)));
    }
    let bucket = &fleet.bucket;
    require_right(bucket, owner, name)?;
    let key = |version| Key::Secret(owner.cloned(), name.clone(), version);
    let mut version = current_version(bucket, owner, name).await?.unwrap_or(0);
    let is_new =
        bucket.get_leniently::<SecretValue>(key(version)).await?.is_none_or(|old| old.value != new);
    if is_new {
        let bytes = SecretValue { v: FORMAT, value: new }
            .encode()
            .map_err(|cause| StoreError::Stored(key(0).to_string(), cause))?;
        let plan = bucket.plan_leniently().await?;
        version = fleet.snapshot().next_for_plan(version.max(plan.generation));
        bucket.require_room(bytes.len()).await?;
        while !bucket.replace(&key(version), &bytes, 0).await? {
            version = version.wrapping_add(1);
        }
    }
    Ok((version, is_new))
}

/// Tells whether the value is new. If so, the device's deployments that use it get a new version.
pub(crate) async fn set_for_device(
    fleet: &mut LiveFleet,
    id: &DeviceId,
    name: &SecretName,
    new: Blob,
) -> OpResult<bool> {
    let (version, is_new) = store(fleet, Some(id), name, new).await?;
    let setting = Setting::Secret(name.clone(), Some(version));
    settings::write(fleet, std::slice::from_ref(id), &[setting]).await.map(|_| is_new)
}

/// Gives each deployment that uses it a new version, through its waves if it has any.
pub(crate) async fn set(
    fleet: &mut LiveFleet,
    name: &SecretName,
    new: Blob,
    options: &RolloutOptions,
) -> OpResult<Committed> {
    let (version, _) = store(fleet, None, name, new).await?;
    if !fleet.bucket.keys(&format!("secret.device.*.{name}.*")).await?.is_empty() {
        fleet.load_records(|_| true).await?;
    }
    change::commit(fleet, &format!("secret set {name}"), |plan, fleet| {
        point(plan, fleet.snapshot(), name, version, options)
    })
    .await
}

/// Makes these the current values, and leaves it to the next `apply` to give them to a deployment.
pub(crate) async fn supply(
    fleet: &mut LiveFleet,
    values: &BTreeMap<SecretName, Blob>,
) -> OpResult<()> {
    let mut versions = SecretVersions::new();
    for (name, value) in values {
        versions.insert(name.clone(), store(fleet, None, name, value.clone()).await?.0);
    }
    let Some(latest) = versions.values().copied().max() else { return Ok(()) };
    let written = fleet.bucket.update_plan(|plan| {
        plan.generation = plan.generation.max(latest);
        plan.secrets.extend(versions.clone());
        Ok(())
    });
    let (written, ()) = written.await?;
    // The entries stay as they were read, since the caller has decided by those.
    (fleet.plan.generation, fleet.plan.secrets) = (written.generation, written.secrets);
    Ok(())
}

/// Makes `version` the secret's current one. Of two writers at once, the later version wins, as it
/// does on devices.
fn point(
    plan: &mut Plan,
    fleet: FleetSnapshot<'_>,
    name: &SecretName,
    version: u64,
    options: &RolloutOptions,
) -> OpResult<()> {
    let version = version.max(plan.secrets.get(name).copied().unwrap_or(0));
    plan.generation = plan.generation.max(version);
    plan.secrets.insert(name.clone(), version);
    let lags = |(_, entry): &(&DeploymentName, &Entry)| {
        entry.secrets.get(name).is_some_and(|used| *used != version)
    };
    let lagging: Vec<_> = plan
        .entries()
        .filter(lags)
        .map(|(deployment, entry)| (deployment.clone(), entry.clone()))
        .collect();
    for (deployment, mut entry) in lagging {
        // An entry that is outdated or halted gets the value at its next apply. A new generation
        // now would make devices take it as current.
        if fleet.is_behind_devices(&deployment, &entry)
            || entry.course().is_some_and(|course| course.state == State::Halted)
        {
            continue;
        }
        entry.secrets.insert(name.clone(), version);
        if options.policy(&entry.policy).waves.is_empty() && entry.rollout.is_none() && !options.now
        {
            plan.deployments.insert(deployment, Slot::Live(entry));
        } else {
            change::amendable(plan, fleet, &deployment, options)?;
            propose(plan, fleet, &deployment, entry, options)?;
        }
    }
    Ok(())
}

/// Erases every version, and tells whether there was any.
pub(crate) async fn delete(
    bucket: &Bucket,
    owner: Option<&DeviceId>,
    name: &SecretName,
) -> OpResult<bool> {
    require_right(bucket, owner, name)?;
    // Listed first, so that a version that someone sets meanwhile is not erased.
    let any_version = Key::Secret(owner.cloned(), name.clone(), 0).to_string();
    let versions = bucket.keys(&format!("{}*", any_version.trim_end_matches('0'))).await?;
    let unlist = |plan: &mut Plan| {
        let users: Vec<&str> = users(plan, name).map(DeploymentName::as_str).collect();
        if !users.is_empty() && plan.secrets.contains_key(name) {
            return Err(ErrorKind::Conflict.because(format!(
                "{name} is used by {}; change or delete that first",
                users.join(", ")
            )));
        }
        Ok(plan.secrets.remove(name).is_some())
    };
    let was_set = match owner {
        Some(id) => {
            let mut fleet = LiveFleet::of(bucket.target(), Some(id)).await?;
            let setting = Setting::Secret(name.clone(), None);
            !settings::write(&mut fleet, std::slice::from_ref(id), &[setting])
                .await?
                .changed
                .is_empty()
        }
        None => {
            let was_set = bucket.update_plan(unlist).await?.1;
            let entry = was_set.then(|| AuditEntry::new(&format!("secret delete {name}"), ""));
            audit::record(bucket, entry).await;
            was_set
        }
    };
    for_each(&versions, |key| bucket.discard(key)).await?;
    Ok(was_set || !versions.is_empty())
}

/// The fleet's secrets, then each device's.
pub async fn list(bucket: &Bucket, plan: &Plan) -> Result<Vec<Listed>, StoreError> {
    let keys = bucket.keys("secret.device.>").await?;
    let owners = keys.iter().filter_map(|key| match Key::parse(key)? {
        Key::Secret(owner, ..) => owner,
        _ => None,
    });
    let own = for_each(owners.collect::<BTreeSet<_>>(), |id| async move {
        let record: DeviceRecord = bucket.get(&Key::Device(id.clone())).await?.unwrap_or_default();
        Ok(record.secrets.into_iter().map(move |(name, version)| (Some(id.clone()), name, version)))
    });
    let fleet_wide = plan.secrets.iter().map(|(name, version)| (None, name.clone(), *version));
    Ok(fleet_wide.chain(own.await?.into_iter().flatten()).collect())
}

/// Whether the fleet or any device has a secret of this name.
pub async fn exists(bucket: &Bucket, plan: &Plan, name: &SecretName) -> Result<bool, StoreError> {
    Ok(plan.secrets.contains_key(name)
        || !bucket.keys(&format!("secret.device.*.{name}.*")).await?.is_empty())
}
