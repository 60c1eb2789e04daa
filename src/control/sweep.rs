//! Erases the specs and the versions of secrets that nothing points at any more.

use super::Error;
use super::bucket::{Bucket, for_each};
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
    let Some(plan) = bucket.get::<Plan>(&Key::Plan).await?.filter(|plan| !plan.has_foreign())
    else {
        return Ok(0);
    };
    let stored = [bucket.keys("spec.*").await?, bucket.keys("secret.>").await?].concat();
    let mut unused: Vec<Key> = stored.iter().filter_map(|key| Key::parse(key)).collect();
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
    let used: BTreeSet<Key> =
        plan.references().chain(records.await?.into_iter().flatten()).collect();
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
