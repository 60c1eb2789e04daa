//! What the server has besides the keys: its clock, and the room in its streams.

use super::Bucket;
use crate::control::error::StoreError;
use crate::control::error::code::STREAM_NOT_FOUND;
use crate::control::store::jetstream::{self, StreamInfo};
use crate::control::store::streams::MAX_STREAM_BYTES;
use crate::protocol::keys::Key;
use crate::protocol::subjects::Report;
use semver::Version;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use std::time::{Duration, SystemTime};
use tokio::time::Instant;

const LEAST_SAFE_CLUSTER: Version = Version::new(2, 10, 27);
/// Left free for what other writers have on its way.
const BRIM: u64 = 2048;
const ROOM_LASTS: Duration = Duration::from_secs(1);
const CLOCK_LASTS: Duration = Duration::from_secs(10);

/// How much of a bound is used.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Usage {
    pub bytes: u64,
    /// None where only the server's store bounds it.
    pub limit: Option<u64>,
}

impl Usage {
    pub(crate) fn is_nearly_full(self) -> bool {
        self.limit.is_some_and(|limit| self.bytes >= limit / 5 * 4)
    }
}

impl Bucket {
    /// The server's time. No decision goes by an operator's.
    pub(crate) async fn now(&self) -> Result<SystemTime, StoreError> {
        let mut clock = self.clock.lock().await;
        if let Some((time, at)) = clock.filter(|(_, at)| at.elapsed() < CLOCK_LASTS) {
            return Ok(time + at.elapsed());
        }
        let stream = Report::Info.stream(&self.fleet);
        let nobody = Report::Info.subject(&self.fleet, "-");
        let time = jetstream::time(&self.connection.consumer(&stream, &nobody, 1).await?.created)?;
        *clock = Some((time, Instant::now()));
        Ok(time)
    }

    /// Of a cluster whose version is known to lose writes, or was never shown not to.
    pub(crate) fn server_warning(&self) -> Option<String> {
        let version = self.client().server_info().version;
        let is_old = Version::parse(&version).is_ok_and(|own| own < LEAST_SAFE_CLUSTER);
        (is_old && self.connection.is_clustered).then(|| {
            format!("a cluster of nats-server {version} can lose an acknowledged change when a node fails; upgrade it to {LEAST_SAFE_CLUSTER} or later")
        })
    }

    async fn info(&self, stream: &str) -> Result<StreamInfo, StoreError> {
        self.connection.call(&format!("STREAM.INFO.{stream}"), Value::Null).await
    }

    /// Of a stream of reports, or else of the bucket.
    pub(crate) async fn usage(&self, of: Option<Report>) -> Result<Usage, StoreError> {
        let stream = of.map_or_else(
            || self.stream_of(&self.locate(Key::Plan)),
            |report| report.stream(&self.fleet),
        );
        let StreamInfo { state, config, .. } = self.info(&stream).await?;
        Ok(Usage {
            bytes: state.bytes,
            limit: config["max_bytes"].as_u64().filter(|limit| *limit > 0),
        })
    }

    /// Fails unless `bytes` of specs, secrets or releases leave a 64th of the bucket free, so that a
    /// drain or a rollback still fits.
    pub(crate) async fn require_room(&self, bytes: usize) -> Result<(), StoreError> {
        match self.usage(None).await? {
            Usage { bytes: used, limit: Some(limit) }
                if used + bytes as u64 > limit - limit / 64 =>
            {
                Err(StoreError::full())
            }
            _ => Ok(()),
        }
    }

    /// A 2.9 server takes a new key that fits but for its own overhead, and then evicts the oldest keys.
    pub(super) async fn prevent_eviction(&self, key: &str, bytes: usize) -> Result<(), StoreError> {
        if self.client().is_server_compatible(2, 10, 27) {
            return Ok(());
        }
        let needed = bytes as u64 + BRIM;
        let mut room = self.room.lock().await;
        let (free, at) = match room.filter(|(free, at)| *free > needed && at.elapsed() < ROOM_LASTS)
        {
            Some(known) => known,
            None => match self.usage(None).await {
                Ok(Usage { bytes, limit }) => {
                    (limit.unwrap_or(u64::MAX).saturating_sub(bytes), Instant::now())
                }
                Err(error) if error.is_api(STREAM_NOT_FOUND) => return Ok(()),
                Err(error) => return Err(error),
            },
        };
        *room = Some((free.saturating_sub(bytes as u64), at));
        let current = json!({ "last_by_subj": self.subject_of(key) });
        match free <= needed && self.message(key, current).await?.is_none() {
            true => Err(StoreError::full()),
            false => Ok(()),
        }
    }

    /// Takes off the heartbeats' stream the limit that version 0.1 gave it, at which it evicts offline
    /// devices. Tells whether it had that one.
    pub(crate) async fn unbound_heartbeats(&self) -> Result<bool, StoreError> {
        let stream = Report::Info.stream(&self.fleet);
        let mut config = self.info(&stream).await?.config;
        if config["max_bytes"] != MAX_STREAM_BYTES {
            return Ok(false);
        }
        config["max_bytes"] = (-1).into();
        self.connection.call::<IgnoredAny>(&format!("STREAM.UPDATE.{stream}"), config).await?;
        Ok(true)
    }
}
