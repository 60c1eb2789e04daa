//! Lets devices know of writes cheaply: by `head`, which they poll, and by a notice of each plan.

use super::Bucket;
use crate::control::error::StoreError;
use crate::control::store::connection::Connection;
use crate::control::store::value::StoredValue;
use crate::protocol::delta::{self, Delta};
use crate::protocol::keys::{self, Key};
use crate::protocol::{scope, signature};
use async_nats::HeaderMap;
use futures_util::StreamExt;
use serde::de::IgnoredAny;
use serde_json::json;
use std::time::Duration;
use tokio::time::{Instant, timeout};

/// The one consumer that sends the notices to all devices.
const CONSUMER: &str = "notices";
/// One change of `head` serves the writes that follow it this closely. Readers look again later than that.
const HEAD_LASTS: Duration = Duration::from_millis(100);
const HEAD_RACES: u32 = 3;
const NOTICE_WAIT: Duration = Duration::from_secs(1);
const CONSUMER_WAIT: Duration = Duration::from_secs(3);

fn random() -> String {
    format!("{:08x}", fastrand::u32(..))
}

impl Bucket {
    /// Changes the `head` key. Devices poll that, so one that misses the next write still finds it.
    pub async fn announce(&self) -> Result<(), StoreError> {
        // Without a mark, devices read the plan again too.
        match self.write(Key::Head, random().as_bytes(), HeaderMap::new()).await {
            // The write that follows may be the one that makes room.
            Err(error) if error.is_full() => Ok(()),
            written => written,
        }
    }

    /// The same before a write of anything but the plan, unless that was done a moment ago.
    pub(super) async fn announce_once(&self) -> Result<(), StoreError> {
        let mut announced = self.announced.lock().await;
        if announced.is_none_or(|at| at.elapsed() > HEAD_LASTS) {
            self.move_head(None).await?;
            *announced = Some(Instant::now());
        }
        Ok(())
    }

    /// Changes the mark if `plan` is about to be written, and otherwise the other part. Tells whether there
    /// was room for that.
    async fn move_head(&self, plan: Option<&[u8]>) -> Result<bool, StoreError> {
        let (key, random) = (self.locate(Key::Head), random());
        let moved = async {
            for _ in 0..HEAD_RACES {
                let found = self.read(Key::Head).await?;
                let (old, sequence) = found.map(|it| (it.bytes, it.sequence)).unwrap_or_default();
                let (start, mark) = delta::split_head(&old);
                let start = if start.len() == random.len() { start } else { random.as_bytes() };
                let head = match plan {
                    Some(plan) => [start, delta::mark(plan).as_bytes()].concat(),
                    None => [random.as_bytes(), mark].concat(),
                };
                if self.swap(&key, &head, HeaderMap::new(), sequence).await? {
                    return Ok(());
                }
            }
            self.write(Key::Head, random.as_bytes(), HeaderMap::new()).await
        };
        match moved.await {
            Err(error) if error.is_full() => Ok(false),
            moved => moved.map(|()| true),
        }
    }

    /// Writes this operator's plan with its delta, if it is still `before`. Tells whether it was.
    pub(super) async fn replace_plan(
        &self,
        before: Option<&StoredValue>,
        bytes: &[u8],
    ) -> Result<bool, StoreError> {
        let had_room = self.move_head(Some(bytes)).await?;
        let has_won = self.swap_plan(before, bytes).await?;
        // With the old mark, a device that is offline would never look. The plan may have made room.
        if has_won && !had_room {
            self.announce().await?;
        }
        Ok(has_won)
    }

    async fn swap_plan(
        &self,
        before: Option<&StoredValue>,
        bytes: &[u8],
    ) -> Result<bool, StoreError> {
        let (key, sequence) = (self.locate(Key::Plan), before.map_or(0, |found| found.sequence));
        let mut headers = self.headers_for(&key, bytes).await?;
        // Devices take the header as a promise of notices. A deployer's stream sends its own.
        let had_delta = before.is_some_and(|found| found.header(delta::HEADER).is_some());
        if self.grant.is_none() && !had_delta && !self.start_notices().await {
            return self.swap(&key, bytes, headers, sequence).await;
        }
        headers.insert(delta::HEADER, self.delta(before, bytes).await?);
        if self.grant.is_some() {
            return self.swap(&key, bytes, headers, sequence).await;
        }
        let subject = delta::notices(&self.fleet);
        let heard = self.connection.line().client.subscribe(subject.clone()).await;
        let has_won = self.swap(&key, bytes, headers.clone(), sequence).await?;
        // In a cluster, the consumer may be between leaders. Or someone has deleted it.
        if has_won
            && !matches!(
                timeout(NOTICE_WAIT, async { heard.ok()?.next().await }).await,
                Ok(Some(_))
            )
        {
            let line = self.connection.line();
            // If these fail too, devices find the change by `head`.
            let _ = line.client.publish_with_headers(subject, headers, "".into()).await;
            let _ = timeout(NOTICE_WAIT, line.client.flush()).await;
            self.start_notices().await;
        }
        Ok(has_won)
    }

    async fn delta(
        &self,
        before: Option<&StoredValue>,
        after: &[u8],
    ) -> Result<String, StoreError> {
        let Some(mut delta) = before.and_then(|found| Delta::between(&found.bytes, after)) else {
            return Ok(delta::WHOLE.into());
        };
        let place =
            self.grant.as_ref().map_or(delta.key(), |own| scope::key(&own.name, delta.key()));
        let signed = self.signed(&place, &delta.body).await?;
        delta.signature = signed.get(signature::HEADER).map(ToString::to_string);
        let header = delta.header();
        let fits = after.len() + header.len() <= self.largest_value();
        Ok(if fits { header } else { delta::WHOLE.into() })
    }

    /// Tells whether the server sends notices now. A refusal ends a connection, so this has its own.
    async fn start_notices(&self) -> bool {
        let (stream, subject) = (keys::stream(&self.fleet), delta::notices(&self.fleet));
        let config = json!({ "stream_name": stream, "config": {
            "durable_name": CONSUMER,
            "filter_subject": keys::subject(&self.fleet, Key::Plan),
            "deliver_subject": subject,
            "deliver_policy": "new",
            "ack_policy": "none",
            "headers_only": true,
        }});
        let start = async {
            let connection = Connection::connect(self.target()).await.ok()?;
            let _may_listen = connection.client().subscribe(subject.clone()).await.ok()?;
            let create = format!("CONSUMER.DURABLE.CREATE.{stream}.{CONSUMER}");
            connection.call::<IgnoredAny>(&create, config).await.ok()
        };
        matches!(timeout(CONSUMER_WAIT, start).await, Ok(Some(_)))
    }
}
