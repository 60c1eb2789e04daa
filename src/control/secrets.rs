//! Secrets. Each version has a key of its own, and the plan or a device's record names the current one.

use super::bucket::{Bucket, for_each, unix_millis};
use super::{Error, records};
use crate::protocol::FORMAT;
use crate::protocol::keys::Key;
use crate::protocol::names::{DeploymentName, DeviceId, SecretName};
use crate::protocol::plan::{Plan, Slot};
use crate::protocol::record::{DeviceRecord, Setting};
use crate::protocol::stored::{Blob, MAX_SECRET_BYTES, SecretValue, Stored, next_generation};
use std::collections::BTreeSet;

/// Whose a secret is, its name and its current version.
pub type Listed = (Option<DeviceId>, SecretName, u64);

async fn current_version(
    bucket: &Bucket,
    owner: Option<&DeviceId>,
    name: &SecretName,
) -> Result<Option<u64>, Error> {
    let versions = match owner {
        Some(id) => bucket
            .get_leniently::<DeviceRecord>(&Key::Device(id.clone()))
            .await?
            .map(|record| record.secrets),
        None => bucket.get_leniently::<Plan>(&Key::Plan).await?.map(|plan| plan.secrets),
    };
    Ok(versions.and_then(|versions| versions.get(name).copied()))
}

pub async fn value(
    bucket: &Bucket,
    owner: Option<&DeviceId>,
    name: &SecretName,
) -> Result<Option<Blob>, Error> {
    let Some(version) = current_version(bucket, owner, name).await? else { return Ok(None) };
    let key = Key::Secret(owner.cloned(), name.clone(), version);
    Ok(bucket.get_leniently::<SecretValue>(&key).await?.map(|secret| secret.value))
}

pub fn users<'a>(plan: &'a Plan, name: &'a SecretName) -> impl Iterator<Item = &'a DeploymentName> {
    plan.entries()
        .filter(|(_, entry)| entry.secrets.contains_key(name))
        .map(|(deployment, _)| deployment)
}

/// Tells whether the value is new. If so, every deployment that uses it gets a new version.
pub async fn set(
    bucket: &Bucket,
    owner: Option<&DeviceId>,
    name: &SecretName,
    new: Blob,
) -> Result<bool, Error> {
    if new.0.len() > MAX_SECRET_BYTES {
        return Err(Error::Refused(format!(
            "a secret holds at most {} KiB",
            MAX_SECRET_BYTES / 1024
        )));
    }
    let is_new = value(bucket, owner, name).await?.as_ref() != Some(&new);
    let mut version = current_version(bucket, owner, name).await?.unwrap_or(0);
    if is_new {
        let key = |version| Key::Secret(owner.cloned(), name.clone(), version);
        let bytes = SecretValue { v: FORMAT, value: new }
            .encode()
            .map_err(|cause| Error::Stored(key(0).to_string(), cause))?;
        let plan = bucket.get_leniently::<Plan>(&Key::Plan).await?.unwrap_or_default();
        version = next_generation(version.max(plan.generation), unix_millis());
        while !bucket.replace(&key(version), &bytes, 0).await? {
            version = version.wrapping_add(1);
        }
    }
    match owner {
        Some(id) => records::edit(bucket, id, &[Setting::Secret(name.clone(), Some(version))])
            .await
            .map(drop)?,
        None => bucket
            .update(&Key::Plan, |plan: &mut Plan| Ok(point(plan, name, version)))
            .await
            .map(drop)?,
    }
    Ok(is_new)
}

/// Of two writers at once, the one with the later version wins, as it does on devices.
fn point(plan: &mut Plan, name: &SecretName, version: u64) -> u64 {
    let version = version.max(plan.secrets.get(name).copied().unwrap_or(0));
    plan.generation = plan.generation.max(version);
    plan.secrets.insert(name.clone(), version);
    for slot in plan.deployments.values_mut() {
        if let Slot::Live(entry) = slot {
            entry.secrets.entry(name.clone()).and_modify(|used| *used = version);
        }
    }
    version
}

/// Erases every version, and tells whether there was any.
pub async fn delete(
    bucket: &Bucket,
    owner: Option<&DeviceId>,
    name: &SecretName,
) -> Result<bool, Error> {
    // Listed first, so that a version that someone sets meanwhile is not erased.
    let any_version = Key::Secret(owner.cloned(), name.clone(), 0).to_string();
    let versions = bucket.keys(&format!("{}*", any_version.trim_end_matches('0'))).await?;
    let unlist = |plan: &mut Plan| {
        let users: Vec<&str> = users(plan, name).map(DeploymentName::as_str).collect();
        if !users.is_empty() && plan.secrets.contains_key(name) {
            return Err(Error::Refused(format!(
                "{name} is used by {}; change or delete that first",
                users.join(", ")
            )));
        }
        Ok(plan.secrets.remove(name).is_some())
    };
    let was_set = match owner {
        Some(id) => records::edit(bucket, id, &[Setting::Secret(name.clone(), None)]).await?,
        None => bucket.update(&Key::Plan, unlist).await?,
    };
    for key in &versions {
        if let Some(revision) = bucket.read(key).await? {
            bucket.erase(&revision).await?;
        }
    }
    Ok(was_set || !versions.is_empty())
}

/// The fleet's secrets, then each device's.
pub async fn list(bucket: &Bucket, plan: &Plan) -> Result<Vec<Listed>, Error> {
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
pub async fn exists(bucket: &Bucket, plan: &Plan, name: &SecretName) -> Result<bool, Error> {
    Ok(plan.secrets.contains_key(name)
        || !bucket.keys(&format!("secret.device.*.{name}.*")).await?.is_empty())
}
