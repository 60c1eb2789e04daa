//! Tells whether anyone is driving a rollout. It is only ever shown: no write depends on it.

use crate::control::Error;
use crate::control::bucket::Bucket;
use crate::control::census::Census;
use crate::protocol::keys::Key;
use std::time::{Duration, SystemTime};

pub(super) const RENEW_EVERY: Duration = Duration::from_secs(3);
const LASTS: Duration = Duration::from_secs(10);

pub(super) async fn renew(bucket: &Bucket, id: u64) -> Result<(), Error> {
    bucket.put(&Key::Driver(id), b"{}").await
}

pub async fn end(bucket: &Bucket, id: u64) -> Result<(), Error> {
    bucket.remove(&Key::Driver(id)).await
}

/// By the server's clock.
pub async fn ends(bucket: &Bucket, id: u64) -> Result<Option<SystemTime>, Error> {
    Ok(bucket.read(Key::Driver(id)).await?.map(|lease| lease.time + LASTS))
}

pub async fn is_held(census: &Census, id: u64) -> Result<bool, Error> {
    Ok(ends(&census.bucket, id).await? > Some(census.watch.now()))
}
