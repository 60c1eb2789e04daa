//! Writes to the audit trail, and sets how long that is kept.

use super::bucket::Bucket;
use super::connection::Connection;
use super::jetstream::{self, StreamInfo};
use super::streams;
use super::target::Target;
use crate::control::error::StoreError;
use crate::control::error::code::{STORE_FAILED, STREAM_NOT_FOUND};
use crate::protocol::audit::{self, AuditEntry};
use crate::protocol::names::DeviceId;
use crate::sys::{clock, text};
use async_nats::connection::State;
use nkeys::KeyPair;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use std::time::{Duration, SystemTime};
use tokio::time::timeout;

/// The target of the warning that an entry was lost.
pub(crate) const LOST: &str = "audit-lost";
/// The change has been made by then, so its caller is not kept through a whole election.
const PATIENCE: Duration = Duration::from_secs(15);
/// Devices' own entries tell of the rest.
const NAMED_DEVICES: usize = 20;

/// A connection of its own, since a server that refuses the trail's subjects would break a bucket's.
pub(crate) struct Trail {
    connection: Connection,
    info: StreamInfo,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Retention {
    /// Zero is for ever.
    pub age: Duration,
    pub entries_per_writer: u64,
}

impl std::fmt::Display for Retention {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let age = if self.age.is_zero() { "ever".into() } else { text::span(self.age) };
        write!(f, "kept for {age}, and at most {} of each writer", self.entries_per_writer)
    }
}

pub(crate) fn used_up(share: &str) -> String {
    format!("the share of {share} is used up; `fleetctl audit retention --entries N` raises it")
}

impl Trail {
    /// Makes the stream if there is none and the login may.
    pub(crate) async fn open(target: &Target) -> Result<Self, StoreError> {
        let connection = Connection::connect(target).await?;
        let ask = format!("STREAM.INFO.{}", streams::audit_name(&target.fleet));
        let info = match connection.call(&ask, Value::Null).await {
            Err(error) if error.is_api(STREAM_NOT_FOUND) && !target.is_read_only() => {
                connection.create_bounded(streams::audit(&target.fleet, target.replicas)).await?;
                connection.call(&ask, Value::Null).await
            }
            info => info,
        };
        Ok(Self { info: info?, connection })
    }

    /// A connection that is lost stays so.
    pub(crate) fn is_open(&self) -> bool {
        self.connection.client().connection_state() == State::Connected
    }

    pub(crate) async fn write(
        &self,
        writer: &str,
        entry: &AuditEntry,
        key: Option<&KeyPair>,
    ) -> Result<(), StoreError> {
        let subject = audit::subject(&self.connection.name, writer);
        let (headers, body) = entry.seal(&self.connection.name, &subject, key);
        let stored = self.connection.request(
            &subject,
            Some(&headers),
            body.into(),
            jetstream::decode::<IgnoredAny>,
        );
        match stored.await {
            Err(StoreError::Api { code: STORE_FAILED, description })
                if description.contains("per subject") =>
            {
                Err(StoreError::Refused(used_up(writer)))
            }
            stored => stored.map(drop),
        }
    }

    pub(crate) fn retention(&self) -> Retention {
        let number = |key: &str| self.info.config[key].as_u64().unwrap_or(0);
        Retention {
            age: Duration::from_nanos(number("max_age")),
            entries_per_writer: number("max_msgs_per_subject"),
        }
    }

    pub(crate) async fn retain(&mut self, new: Retention) -> Result<(), StoreError> {
        let mut config = self.info.config.clone();
        config["max_age"] = u64::try_from(new.age.as_nanos()).unwrap_or(0).into();
        config["max_msgs_per_subject"] = new.entries_per_writer.into();
        let update = format!("STREAM.UPDATE.{}", streams::audit_name(&self.connection.name));
        self.info = self.connection.call(&update, config).await?;
        Ok(())
    }

    /// When the stream was made. Nothing earlier is in it.
    pub(crate) fn created(&self) -> Result<SystemTime, StoreError> {
        jetstream::time(&self.info.created)
    }

    /// The first place in the stream that was stored at `time` or later.
    pub(crate) async fn place_of(&self, time: SystemTime) -> Result<u64, StoreError> {
        let stream = streams::audit_name(&self.connection.name);
        let config = json!({ "stream_name": stream, "config": {
            "deliver_policy": "by_start_time",
            "opt_start_time": clock::rfc3339_millis(time),
            "ack_policy": "none",
            "mem_storage": true,
            "num_replicas": 1,
        }});
        let consumer: Value =
            self.connection.call(&format!("CONSUMER.CREATE.{stream}"), config).await?;
        Ok(consumer["delivered"]["stream_seq"].as_u64().unwrap_or(0) + 1)
    }
}

impl AuditEntry {
    pub(crate) fn on<'a>(self, devices: impl IntoIterator<Item = &'a DeviceId>) -> Self {
        let all = Vec::from_iter(devices);
        let devices = all.iter().take(NAMED_DEVICES).map(ToString::to_string).collect();
        Self { devices, device_count: all.len(), ..self }
    }
}

/// Records what this operator has just done. It is done all the same, so a failure is only a warning.
pub(crate) async fn record(bucket: &Bucket, entries: impl IntoIterator<Item = AuditEntry>) {
    let entries = Vec::from_iter(entries);
    if entries.is_empty() {
        return;
    }
    let writing = async {
        let author = bucket.author().await?;
        let key = bucket.signer().await?.map(|signer| &signer.key);
        let writer = format!("operator.{}", author.as_ref().map_or("-", DeviceId::as_str));
        let trail = Trail::open(bucket.target()).await?;
        for entry in entries {
            let entry = if entry.result.is_empty() { entry.ending("ok") } else { entry };
            trail.write(&writer, &entry.by(author.as_ref()), key).await?;
        }
        Ok(())
    };
    if let Err(error) = timeout(PATIENCE, writing).await.unwrap_or(Err(StoreError::Timeout)) {
        tracing::warn!(target: LOST, "that was done, but is not in the audit trail: {error}");
    }
}
