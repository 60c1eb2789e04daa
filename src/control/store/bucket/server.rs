//! What the server has besides the keys: its clock, and the room in its streams.

use super::Bucket;
use crate::control::error::StoreError;
use crate::control::error::code::STREAM_NOT_FOUND;
use crate::control::store::connection::Origin;
use crate::control::store::jetstream::{self, StreamInfo};
use crate::control::store::streams::{self, MAX_STREAM_BYTES};
use crate::protocol::keys::{self, Key};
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
        let time = jetstream::time(
            &self.connection.consumer(&stream, &nobody, Origin::Sequence(1)).await?.created,
        )?;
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

    /// Raises the limits that the fleet has outgrown, and tells whether there were any. A server or an account
    /// may have no more room, and the gauges then warn instead.
    pub(crate) async fn grow_with_fleet(&self) -> bool {
        if self.require_writer().is_err() {
            return false;
        }
        let Ok(heartbeats) = self.info(&Report::Info.stream(&self.fleet)).await else {
            return false;
        };
        let wanted = streams::limit_for(heartbeats.state.num_subjects);
        // Version 0.1 gave the heartbeats a limit, at which offline devices are evicted.
        let mut has_grown = heartbeats.config["max_bytes"] == MAX_STREAM_BYTES
            && self.set_limit(heartbeats.config, (-1).into()).await.is_ok();
        let others = [keys::stream(&self.fleet), Report::Event.stream(&self.fleet)];
        for stream in others.into_iter().filter(|_| wanted > MAX_STREAM_BYTES) {
            let Ok(StreamInfo { config, .. }) = self.info(&stream).await else { continue };
            // Any other limit is someone's own choice.
            let is_outgrown =
                |limit: u64| limit.is_power_of_two() && (MAX_STREAM_BYTES..wanted).contains(&limit);
            if config["max_bytes"].as_u64().is_some_and(is_outgrown) {
                has_grown |= self.set_limit(config, wanted.into()).await.is_ok();
            }
        }
        has_grown
    }

    async fn set_limit(&self, mut config: Value, limit: Value) -> Result<(), StoreError> {
        config["max_bytes"] = limit;
        let operation = format!("STREAM.UPDATE.{}", config["name"].as_str().unwrap_or_default());
        self.connection.call::<IgnoredAny>(&operation, config).await.map(drop)
    }
}
