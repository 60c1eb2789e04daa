//! Marks of the devices that the server has no heartbeat of: those that a restored backup expects,
//! and those that were deleted but whose settings are still stored.

use super::{KEPT_FOR, Round};
use crate::control::deployment::tombstones::Expected;
use crate::control::error::StoreError;
use crate::control::provision::options;
use crate::control::state::live::LiveFleet;
use crate::control::store::bucket::{Bucket, for_each};
use crate::protocol::keys::Key;
use crate::protocol::names::DeviceId;
use crate::sys::clock;

pub(crate) const EXPECTED: &str = "expected.";
const DELETED: &str = "deleted.";

async fn marked(bucket: &Bucket, prefix: &str) -> Result<Vec<DeviceId>, StoreError> {
    let keys = bucket.keys(&format!("{prefix}*")).await?;
    Ok(keys.iter().filter_map(|key| key.strip_prefix(prefix)?.parse().ok()).collect())
}

/// The devices of a restored backup. Some may have reported since.
pub(crate) async fn expected_ids(bucket: &Bucket) -> Result<Vec<DeviceId>, StoreError> {
    marked(bucket, EXPECTED).await
}

pub(super) async fn expected(bucket: &Bucket) -> Result<Vec<Expected>, StoreError> {
    let all = for_each(expected_ids(bucket).await?, |id| async move {
        let mark = bucket.read(format!("{EXPECTED}{id}")).await?;
        Ok(mark.map(|mark| (id, clock::unix_millis(mark.time))))
    });
    Ok(all.await?.into_iter().flatten().collect())
}

/// Stops expecting a device, and starts the time after which its settings go. Tells whether the
/// bucket knew of it.
pub(crate) async fn mark_deleted(bucket: &Bucket, id: &DeviceId) -> Result<bool, StoreError> {
    let expected = bucket.read(format!("{EXPECTED}{id}")).await?;
    if let Some(mark) = &expected {
        bucket.erase(mark).await?;
    }
    let has_settings = bucket.read(Key::Device(id.clone())).await?.is_some()
        || bucket.read(options::device_key(id)).await?.is_some();
    if has_settings {
        match bucket.write(format!("{DELETED}{id}"), b"", Default::default()).await {
            Err(error) if !error.is_full() => return Err(error),
            _ => {}
        }
    }
    Ok(expected.is_some() || has_settings)
}

pub(super) async fn collect(round: &mut Round, fleet: &LiveFleet) -> Result<(), StoreError> {
    let bucket = &fleet.bucket;
    let mut spent = Vec::new();
    for id in expected_ids(bucket).await? {
        match fleet.watch.view.device(&id) {
            Some(_) => spent.push(format!("{EXPECTED}{id}")),
            None => round.note(
                "expected device",
                id,
                Some("it is in a restored backup, and has not reported since".into()),
            ),
        }
    }
    for id in marked(bucket, DELETED).await? {
        let key = format!("{DELETED}{id}");
        let Some(mark) = bucket.read(&key).await? else { continue };
        let record = Key::Device(id.clone());
        let is_set_again =
            bucket.read(&record).await?.is_some_and(|found| found.sequence > mark.sequence);
        if is_set_again || fleet.watch.view.device(&id).is_some() {
            spent.push(key);
        } else if mark.time + KEPT_FOR <= round.now {
            spent.extend(bucket.keys(&format!("secret.device.{id}.>")).await?);
            spent.extend([record.to_string(), options::device_key(&id), key]);
            round.note("deleted device's record", id, None);
        } else {
            round.note(
                "deleted device's record",
                id,
                Some("each stays for 30 days, in case the device returns".into()),
            );
        }
    }
    round.discard(bucket, spent).await
}
