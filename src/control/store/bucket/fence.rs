//! Keeps a cluster's reads from going back past an acknowledged write.
//!
//! A node answers reads for as long as it believes that it leads: while it is cut off, just after it
//! was frozen, and when it has been elected but has yet to apply its log. Only a write goes through
//! the majority. So a reader first writes a key, the fence, and believes only a node that has it.

use super::Bucket;
use crate::control::error::StoreError;
use crate::control::error::code::STREAM_NOT_FOUND;
use crate::control::store::connection::{Connection, ELECTION_WAIT};
use crate::control::store::jetstream::{API, Encoded};
use crate::protocol::keys;
use async_nats::HeaderMap;
use serde_json::json;
use std::time::Duration;
use tokio::time::{Instant, sleep};

pub(crate) const KEY: &str = "fence";
/// One fence serves the reads that follow it this closely.
const LASTS: Duration = Duration::from_millis(500);
/// The keys whose every read is checked. The others count on the fence of [`Bucket::open`].
const CHECKED: [&str; 4] = ["plan", "upgrades", "revoked", "owners"];

#[derive(Clone, Copy)]
pub(super) enum Fence {
    /// A single server needs none, and a login that may not write can't have one.
    Off,
    Due,
    At(u64, Instant),
}

impl Fence {
    pub(super) fn of(connection: &Connection) -> Self {
        if connection.is_clustered && connection.api == API { Self::Due } else { Self::Off }
    }
}

impl Bucket {
    /// A sequence that is above every write that was acknowledged before.
    pub(super) async fn fence(&self) -> Result<Option<u64>, StoreError> {
        let mut fence = self.fence.lock().await;
        match *fence {
            Fence::Off => return Ok(None),
            Fence::At(sequence, at) if at.elapsed() < LASTS => return Ok(Some(sequence)),
            Fence::At(..) => {}
            // A write can't tell a missing bucket from one that has no leader.
            Fence::Due => match self.usage(None).await {
                Err(error) if error.is_api(STREAM_NOT_FOUND) => self.create().await?,
                found => drop(found?),
            },
        }
        match self.store(KEY, b"", HeaderMap::new()).await {
            Ok(receipt) => {
                *fence = Fence::At(receipt.seq, Instant::now());
                Ok(Some(receipt.seq))
            }
            Err(StoreError::Denied(_)) => {
                *fence = Fence::Off;
                self.connection.redial(&self.connection.line()).await.map(|()| None)
            }
            // A full bucket must still be readable.
            Err(error) if error.is_full() => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// The key's current message.
    pub(super) async fn latest(&self, key: &str) -> Result<Option<Encoded>, StoreError> {
        let fence = if CHECKED.contains(&key) { self.fence().await? } else { None };
        let subject = self.subject_of(key);
        let mut latest = self.message(key, json!({ "last_by_subj": subject })).await?;
        // An answer doesn't say how far its node has got. But the keys of one word are few, and going
        // through them as far as the fence passes any later value of this one.
        let mut reached = latest.as_ref().map_or(0, |message| message.seq);
        let started = Instant::now();
        while fence.is_some_and(|fence| reached < fence) {
            let wanted =
                json!({ "seq": reached + 1, "next_by_subj": keys::subject(&self.fleet, "*") });
            match self.message(key, wanted).await? {
                Some(next) => {
                    reached = next.seq;
                    latest = Some(next).filter(|next| next.subject == subject).or(latest);
                }
                None if started.elapsed() > ELECTION_WAIT => return Err(StoreError::Timeout),
                None => sleep(LASTS).await,
            }
        }
        Ok(latest)
    }
}
