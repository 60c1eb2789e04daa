//! Secrets. Each version has a key of its own, and the plan or a device's record names the current one.

use super::bucket::{Bucket, for_each, unix_millis};
use super::census::Census;
use super::rollout::{self, Manner};
use super::{Error, deploy, records};
use crate::protocol::FORMAT;
use crate::protocol::keys::Key;
use crate::protocol::names::{DeploymentName, DeviceId, SecretName};
use crate::protocol::plan::{Entry, Plan, Slot};
use crate::protocol::record::{DeviceRecord, Setting};
use crate::protocol::rollout::State;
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
        .filter(|(_, entry)| entry.versions().any(|version| version.secrets.contains_key(name)))
        .map(|(deployment, _)| deployment)
}

/// Gives the version that has this value, and whether it is new. Nothing points at a new one yet.
async fn store(
    bucket: &Bucket,
    owner: Option<&DeviceId>,
    name: &SecretName,
    new: Blob,
) -> Result<(u64, bool), Error> {
    if new.0.len() > MAX_SECRET_BYTES {
        return Err(Error::Refused(format!(
            "a secret holds at most {} KiB",
            MAX_SECRET_BYTES / 1024
        )));
    }
    let key = |version| Key::Secret(owner.cloned(), name.clone(), version);
    let mut version = current_version(bucket, owner, name).await?.unwrap_or(0);
    let is_new =
        bucket.get_leniently::<SecretValue>(key(version)).await?.is_none_or(|old| old.value != new);
    if is_new {
        let bytes = SecretValue { v: FORMAT, value: new }
            .encode()
            .map_err(|cause| Error::Stored(key(0).to_string(), cause))?;
        let plan = bucket.get_leniently::<Plan>(&Key::Plan).await?.unwrap_or_default();
        version = next_generation(version.max(plan.generation), unix_millis());
        while !bucket.replace(&key(version), &bytes, 0).await? {
            version = version.wrapping_add(1);
        }
    }
    Ok((version, is_new))
}

/// Tells whether the value is new. If so, the device's deployments that use it get a new version.
pub async fn set_for_device(
    bucket: &Bucket,
    id: &DeviceId,
    name: &SecretName,
    new: Blob,
) -> Result<bool, Error> {
    let (version, is_new) = store(bucket, Some(id), name, new).await?;
    records::edit(bucket, id, &[Setting::Secret(name.clone(), Some(version))]).await.map(|_| is_new)
}

/// Gives each deployment that uses it a new version, through its waves if it has any. See [`deploy::commit`].
pub async fn set(
    census: &mut Census,
    name: &SecretName,
    new: Blob,
    manner: &Manner,
) -> Result<Option<Error>, Error> {
    let (version, _) = store(&census.bucket, None, name, new).await?;
    if !census.bucket.keys(&format!("secret.device.*.{name}.*")).await?.is_empty() {
        census.load_records(|_| true).await?;
    }
    deploy::commit(census, &format!("secret set {name}"), |plan, census| {
        point(plan, census, name, version, manner)
    })
    .await
}

/// Of two writers at once, the one with the later version wins, as it does on devices.
fn point(
    plan: &mut Plan,
    census: &Census,
    name: &SecretName,
    version: u64,
    manner: &Manner,
) -> Result<(), Error> {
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
        // Such an entry gets the value when it is applied again. Raising it now would pass it off as current.
        if census.generation_on_devices(&deployment) > entry.revision()
            || entry.course().is_some_and(|course| course.state == State::Halted)
        {
            continue;
        }
        entry.secrets.insert(name.clone(), version);
        if manner.policy(&entry.policy).waves.is_empty() && entry.rollout.is_none() && !manner.now {
            plan.deployments.insert(deployment, Slot::Live(entry));
        } else {
            deploy::amendable(plan, census, &deployment, manner)?;
            rollout::propose(plan, census, &deployment, entry, manner)?;
        }
    }
    Ok(())
}

/// After `candidate` was halted: a value that it brought, and that nothing else has taken up, stops
/// being the current one. Otherwise the next `apply` would bring it again.
pub(super) fn withdraw(plan: &mut Plan, candidate: &Entry) {
    for (name, old) in candidate.stable().into_iter().flat_map(|stable| &stable.secrets) {
        let new = candidate.secrets.get(name);
        if *old > 0
            && new == plan.secrets.get(name)
            && !plan.entries().any(|(_, entry)| entry.secrets.get(name) == new)
        {
            plan.secrets.insert(name.clone(), *old);
        }
    }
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
