//! Tells whether anyone is driving a rollout. That is only for display: it locks nothing.

use crate::control::error::StoreError;
use crate::control::state::live::LiveFleet;
use crate::control::store::bucket::{Bucket, for_each};
use crate::protocol::keys::Key;
use std::time::{Duration, SystemTime};

pub(super) const RENEW_EVERY: Duration = Duration::from_secs(3);
const LASTS: Duration = Duration::from_secs(10);

pub(super) async fn renew(bucket: &Bucket, id: u64) -> Result<(), StoreError> {
    bucket.put(&Key::Driver(id), b"{}").await
}

pub async fn end(bucket: &Bucket, id: u64) -> Result<(), StoreError> {
    bucket.remove(&Key::Driver(id)).await
}

/// By the server's clock.
pub async fn ends(bucket: &Bucket, id: u64) -> Result<Option<SystemTime>, StoreError> {
    let keys = bucket.places(Key::Driver(id)).await?;
    let leases = for_each(&keys, |key| bucket.read_at(key)).await?;
    Ok(leases.into_iter().flatten().map(|lease| lease.time + LASTS).max())
}

pub async fn is_held(fleet: &LiveFleet, id: u64) -> Result<bool, StoreError> {
    Ok(ends(&fleet.bucket, id).await?.is_some_and(|end| is_current(end, fleet.watch.now())))
}

/// One that ends far ahead is from before the server's clock was put back.
pub(crate) fn is_current(end: SystemTime, now: SystemTime) -> bool {
    (now..now + LASTS * 2).contains(&end)
}
