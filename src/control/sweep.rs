//! Erases the specs, versions of secrets and parts of releases that nothing points at any more.

use super::bucket::{Bucket, for_each};
use super::history::{self, History};
use super::{Error, upgrade};
use crate::protocol::keys::Key;
use crate::protocol::plan::Plan;
use crate::protocol::record::DeviceRecord;
use std::collections::BTreeSet;
use std::time::Duration;

/// A writer puts a value before it points at it, and gets this long to do so.
pub const GRACE: Duration = Duration::from_hours(1);

/// Gives how many it erased. It erases by revision, so a value that is put again meanwhile stays.
pub async fn sweep(bucket: &Bucket, grace: Duration) -> Result<usize, Error> {
    // The last write tells the server's time, or an earlier one.
    let Some(now) = bucket.read(Key::Head).await?.map(|head| head.time) else { return Ok(0) };
    let plan = bucket.get::<Plan>(&Key::Plan).await?;
    // Without a whole plan, there is no telling which specs and secrets are in use.
    let is_whole = plan.as_ref().is_some_and(|plan| !plan.has_foreign());
    let kinds =
        ["blob.*", "driver.*", "spec.*", "secret.>"].into_iter().take(if is_whole { 4 } else { 2 });
    let stored = for_each(kinds, |kind| bucket.keys(kind)).await?.concat();
    let mut unused: Vec<Key> = stored.iter().filter_map(|key| Key::parse(key)).collect();
    let plan = plan.unwrap_or_default();
    unused.sort();
    // Only a device with two versions of one secret can have one to spare.
    let owners = unused.windows(2).filter_map(|pair| match pair {
        [Key::Secret(Some(id), name, _), Key::Secret(Some(same), too, _)]
            if (id, name) == (same, too) =>
        {
            Some(id.clone())
        }
        _ => None,
    });
    let owners: BTreeSet<_> = owners.collect();
    let records = for_each(&owners, |id| async move {
        let record: DeviceRecord = bucket.get(&Key::Device(id.clone())).await?.unwrap_or_default();
        Ok(record.references(id).collect::<Vec<_>>())
    });
    let mut used: BTreeSet<Key> =
        plan.references().chain(records.await?.into_iter().flatten()).collect();
    if unused.iter().any(|key| matches!(key, Key::Spec(_)) && !used.contains(key)) {
        let histories = for_each(plan.entries(), |(name, _)| history::read(bucket, name)).await?;
        used.extend(histories.iter().flat_map(History::references));
    }
    if unused.iter().any(|key| matches!(key, Key::Blob(_))) {
        used.extend(upgrade::references(bucket).await?);
    }
    unused.retain(|key| {
        !used.contains(key) && !matches!(key, Key::Secret(Some(id), ..) if !owners.contains(id))
    });
    let erased = for_each(unused, |key| async move {
        match bucket.read(&key).await?.filter(|found| found.time + grace <= now) {
            Some(old) => bucket.erase(&old).await.map(|()| 1),
            None => Ok(0),
        }
    });
    Ok(erased.await?.into_iter().sum())
}
