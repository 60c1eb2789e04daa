//! Erases the specs, versions of secrets and chunks of releases that nothing points at any more.

use super::observer::{Event, Observer, notify};
use crate::control::error::{OpResult, StoreError};
use crate::control::rollout::history::{self, History};
use crate::control::store::bucket::{Bucket, for_each};
use crate::control::upgrade::order;
use crate::protocol::keys::Key;
use crate::protocol::plan::Plan;
use crate::protocol::record::DeviceRecord;
use std::collections::BTreeSet;
use std::time::Duration;

/// A writer stores a value before it points at it, and has this long to do so.
pub const GRACE: Duration = Duration::from_hours(1);

/// The change itself has been made, so a failure here is only an event.
pub(crate) async fn after_change(bucket: &Bucket, observer: &mut impl Observer) -> OpResult<()> {
    match collect(bucket, GRACE).await {
        Ok(_) => Ok(()),
        Err(error) => notify(observer, Event::GcFailed(&error)),
    }
}

/// Gives how many values it erased. It erases by revision, so one that is stored again meanwhile stays.
pub async fn collect(bucket: &Bucket, grace: Duration) -> Result<usize, StoreError> {
    // The time of the last write is the server's time, or an earlier one.
    let Some(now) = bucket.read(Key::Head).await?.map(|head| head.time) else { return Ok(0) };
    let plan = bucket.get::<Plan>(&Key::Plan).await?;
    let stored = for_each(collectable(plan.as_ref()), |kind| bucket.keys(kind)).await?.concat();
    let mut unused = candidates(stored.iter().filter_map(|key| Key::parse(key)).collect());
    let plan = plan.unwrap_or_default();
    spare(&mut unused, plan.references());
    // The rest is read only if something that it may point at is left.
    let owners = unused.iter().filter_map(|key| match key {
        Key::Secret(owner, ..) => owner.clone(),
        _ => None,
    });
    let records = for_each(owners.collect::<BTreeSet<_>>(), |id| async move {
        let record: DeviceRecord = bucket.get(&Key::Device(id.clone())).await?.unwrap_or_default();
        Ok(record.references(&id).collect::<Vec<_>>())
    });
    spare(&mut unused, records.await?.into_iter().flatten());
    if unused.iter().any(|key| matches!(key, Key::Spec(_))) {
        let histories = for_each(plan.entries(), |(name, _)| history::read(bucket, name)).await?;
        spare(&mut unused, histories.iter().flat_map(History::references));
    }
    if unused.iter().any(|key| matches!(key, Key::Blob(_))) {
        spare(&mut unused, order::references(bucket).await?);
    }
    let erased = for_each(unused, |key| async move {
        match bucket.read(&key).await?.filter(|found| found.time + grace <= now) {
            Some(old) => bucket.erase(&old).await.map(|()| 1),
            None => Ok(0),
        }
    });
    Ok(erased.await?.into_iter().sum())
}

/// The kinds of key that may be erased. Without a whole plan, any spec or secret may be in use.
fn collectable(plan: Option<&Plan>) -> &'static [&'static str] {
    match plan {
        Some(plan) if !plan.has_foreign() => &["blob.*", "driver.*", "spec.*", "secret.>"],
        _ => &["blob.*", "driver.*"],
    }
}

/// Leaves out the secrets of each device that has only one version of each, so that its record need
/// not be read.
fn candidates(mut stored: Vec<Key>) -> BTreeSet<Key> {
    stored.sort();
    let has_spares = stored.windows(2).filter_map(|pair| match pair {
        [Key::Secret(Some(id), name, _), Key::Secret(Some(next_id), next_name, _)]
            if (id, name) == (next_id, next_name) =>
        {
            Some(id.clone())
        }
        _ => None,
    });
    let has_spares: BTreeSet<_> = has_spares.collect();
    stored.retain(|key| !matches!(key, Key::Secret(Some(id), ..) if !has_spares.contains(id)));
    stored.into_iter().collect()
}

fn spare(unused: &mut BTreeSet<Key>, used: impl IntoIterator<Item = Key>) {
    for key in used {
        unused.remove(&key);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::control::state::fixture::{TestFleet, version};
    use crate::protocol::plan::Slot;
    use serde_json::json;

    fn keys(all: &[&str]) -> Vec<Key> {
        all.iter().map(|key| Key::parse(key).unwrap()).collect()
    }

    #[test]
    fn specs_and_secrets_are_safe_while_the_plan_is_missing_or_partly_unreadable() {
        let mut plan = TestFleet::new().plan;
        assert!(collectable(Some(&plan)).contains(&"spec.*"));
        plan.deployments.insert("newer".parse().unwrap(), Slot::Foreign(json!({})));
        for plan in [None, Some(&plan)] {
            assert_eq!(collectable(plan), ["blob.*", "driver.*"]);
        }
    }

    #[test]
    fn what_the_plan_points_at_stays_and_so_does_a_devices_only_version_of_a_secret() {
        let mut plan = TestFleet::new().plan;
        plan.secrets.insert("key".parse().unwrap(), 2);
        let spec = |name| Key::Spec(version(name).spec).to_string();
        let kept =
            [&spec("v1"), "secret.fleet.key.2", "secret.device.a.key.1", "secret.device.a.other.1"];
        let left =
            [&spec("v0"), "secret.fleet.key.1", "secret.device.b.key.1", "secret.device.b.key.2"];
        let mut unused = candidates([keys(&kept), keys(&left)].concat());
        spare(&mut unused, plan.references());
        assert_eq!(unused, keys(&left).into_iter().collect());
    }
}
