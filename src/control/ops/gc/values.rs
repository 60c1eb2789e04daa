//! Erases the specs, versions of secrets and chunks of releases that nothing points at any more.

use super::Round;
use crate::control::error::StoreError;
use crate::control::rollout::history::{self, History};
use crate::control::store::bucket::{Bucket, for_each};
use crate::control::store::value::StoredValue;
use crate::control::upgrade::order;
use crate::protocol::keys::Key;
use crate::protocol::plan::Plan;
use crate::protocol::record::DeviceRecord;
use crate::sys::text;
use std::collections::BTreeSet;
use std::time::Duration;

/// A writer stores a value before it points at it, and has this long to do so.
pub const GRACE: Duration = Duration::from_hours(1);
/// The same when room is wanted now. It outlasts a cluster's election.
const LEAST_GRACE: Duration = Duration::from_mins(2);

#[derive(Clone, Copy)]
pub(super) enum Grace {
    Usual(Duration),
    Least,
}

impl Grace {
    pub(super) fn age(self) -> Duration {
        match self {
            Self::Usual(age) => age,
            Self::Least => LEAST_GRACE,
        }
    }
}

/// Gives how many values it erased. It erases by revision, so one that is stored again meanwhile stays.
pub async fn sweep(bucket: &Bucket, grace: Duration) -> Result<usize, StoreError> {
    let mut round = Round::new(bucket.now().await?, false);
    collect(&mut round, bucket, Grace::Usual(grace), false).await?;
    Ok(round.findings.iter().filter(|one| one.kept.is_none()).count())
}

fn kind(key: &Key) -> &'static str {
    match key {
        Key::Spec(_) => "spec",
        Key::Secret(..) => "secret version",
        Key::Blob(_) => "release chunk",
        _ => "driver's lease",
    }
}

/// Only with `is_thorough` does it read the record of every device that has a secret.
pub(super) async fn collect(
    round: &mut Round,
    bucket: &Bucket,
    grace: Grace,
    is_thorough: bool,
) -> Result<(), StoreError> {
    // Read first, so that it is no later than the plan that is judged by.
    let plan_sequence = match grace {
        Grace::Least => bucket.read(Key::Plan).await?.map_or(0, |plan| plan.sequence),
        Grace::Usual(_) => 0,
    };
    let plan = bucket.get::<Plan>(&Key::Plan).await?;
    let stored = for_each(collectable(plan.as_ref()), |kind| bucket.keys(kind)).await?.concat();
    let stored: Vec<Key> = stored.iter().filter_map(|key| Key::parse(key)).collect();
    let unused =
        if is_thorough { stored.iter().cloned().collect() } else { candidates(stored.clone()) };
    let unused = without_used(bucket, &plan.unwrap_or_default(), unused).await?;
    for key in stored.iter().filter(|key| !unused.contains(key)) {
        round.note(
            kind(key),
            key,
            Some("the plan, a history, a record or an upgrade uses it".into()),
        );
    }
    // Their bytes are dropped at once, since they may be most of the bucket.
    let found = for_each(unused, |key| async move {
        Ok(bucket.read(&key).await?.map(|found| (key, StoredValue { bytes: Vec::new(), ..found })))
    });
    let found: Vec<_> = found.await?.into_iter().flatten().collect();
    let age = grace.age();
    let is_uploading = found
        .iter()
        .any(|(key, value)| matches!(key, Key::Blob(_)) && !round.is_older(value.time, age));
    let mut spent = Vec::new();
    for (key, value) in found {
        let is_spent = match key {
            Key::Blob(_) => !is_uploading,
            // A writer that finds a later plan than it had read stores its spec again.
            Key::Spec(_) if value.sequence < plan_sequence => true,
            _ => round.is_older(value.time, age),
        };
        let why = || {
            format!("it was stored in the last {}, and may be about to be used", text::span(age))
        };
        round.note(kind(&key), &key, (!is_spent).then(why));
        spent.extend((is_spent && !round.dry_run).then_some(value));
    }
    for_each(&spent, |value| bucket.erase(value)).await.map(drop)
}

/// Reads only what may point at something that is left.
async fn without_used(
    bucket: &Bucket,
    plan: &Plan,
    mut unused: BTreeSet<Key>,
) -> Result<BTreeSet<Key>, StoreError> {
    spare(&mut unused, plan.references());
    // Another's plan may point at a value here too.
    let whole = match bucket.scopes().await?.deployers().next().is_some() {
        true => &bucket.plan().await?,
        false => plan,
    };
    spare(&mut unused, whole.references());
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
        let histories = for_each(whole.entries(), |(name, _)| history::read(bucket, name)).await?;
        spare(&mut unused, histories.iter().flat_map(History::references));
    }
    if unused.iter().any(|key| matches!(key, Key::Blob(_))) {
        spare(&mut unused, order::references(bucket).await?);
    }
    Ok(unused)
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
