//! The fleet's key-value bucket, from the operator's side.

mod direct;
mod fence;
mod images;
mod listing;
mod notices;
mod plans;
mod scopes;
mod server;
mod signing;

pub(crate) use plans::Plans;
pub(crate) use scopes::SignedScopes;
pub(crate) use server::Usage;
pub(crate) use signing::{OWNERS, is_signed};

use super::connection::Connection;
use super::jetstream::{self, Encoded, Got};
use super::signer::Signer;
use super::streams;
use super::target::{Rights, Target};
use super::value::StoredValue;
use crate::control::error::code::{self, NO_MESSAGE, STREAM_NOT_FOUND};
use crate::control::error::{OpResult, StoreError};
use crate::protocol::delta;
use crate::protocol::keys::Key;
use crate::protocol::names::FleetName;
use crate::protocol::scope::{self, Grant, Scopes};
use crate::protocol::signature::{HEADER, PublicKey};
use crate::protocol::spec::{Spec, SpecHash};
use crate::protocol::stored::{Stored, Unreadable};
use crate::protocol::subjects::Report;
use async_nats::header::{NATS_EXPECTED_LAST_SUBJECT_SEQUENCE, NATS_MESSAGE_ID};
use async_nats::{Client, HeaderMap};
use bytes::Bytes;
use fence::Fence;
use futures_util::stream::{FuturesOrdered, StreamExt};
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;
use std::time::{Duration, SystemTime};
use tokio::sync::{Mutex, OnceCell};
use tokio::time::Instant;

pub(crate) use fence::KEY as FENCE;

const REQUESTS_AT_ONCE: usize = 64;
const MAX_RACES: u32 = 100;
/// Room for a signature, and for the conditions on a write.
const HEADER_BYTES: usize = 512;

pub struct Bucket {
    connection: Connection,
    pub fleet: FleetName,
    pub(crate) rights: Rights,
    /// This login's own, if it is scoped. It never changes.
    pub(crate) grant: Option<Grant>,
    /// The list of scoped operators as it was last read, and when that was.
    scopes: Mutex<Option<(Arc<Scopes>, Instant)>>,
    /// Whether a scoped operator, by their key, may run a spec.
    verdicts: Mutex<BTreeMap<(PublicKey, SpecHash), bool>>,
    signer: OnceCell<Option<Signer>>,
    /// The signer with the list of keys as it was last read, and when that was.
    latest_signer: Mutex<Option<(Signer, Instant)>>,
    /// Set once the server is known to have the keys that this operator's writes need.
    trust_offered: OnceCell<()>,
    fence: Mutex<Fence>,
    /// The server's time, and when it was learnt.
    clock: Mutex<Option<(SystemTime, Instant)>>,
    /// How many bytes the bucket has free at least, and when the server was last asked.
    room: Mutex<Option<(u64, Instant)>>,
    /// When `head` was last changed for a record.
    announced: Mutex<Option<Instant>>,
}

#[derive(Deserialize)]
struct Receipt {
    seq: u64,
    #[serde(default)]
    duplicate: bool,
}

fn contended(key: &str) -> StoreError {
    let description = format!("{key} keeps being changed by others; try again");
    StoreError::Api { code: code::CHANGED[0], description }
}

/// Does `work` for many items, a few at a time, and keeps their order.
pub fn for_each<I, T, F>(
    items: impl IntoIterator<Item = I>,
    work: impl FnMut(I) -> F,
) -> impl Future<Output = Result<Vec<T>, StoreError>>
where
    F: Future<Output = Result<T, StoreError>>,
{
    try_each(items, work)
}

/// As [`for_each`], with any error.
pub(crate) fn try_each<I, T, E, F: Future<Output = Result<T, E>>>(
    items: impl IntoIterator<Item = I>,
    mut work: impl FnMut(I) -> F,
) -> impl Future<Output = Result<Vec<T>, E>> {
    // With `map` and `buffered`, the compiler can't prove `Send` for a closure that borrows.
    let mut items = Vec::from_iter(items).into_iter();
    async move {
        let mut running = FuturesOrdered::new();
        let mut done = Vec::new();
        loop {
            running.extend(items.by_ref().take(REQUESTS_AT_ONCE - running.len()).map(&mut work));
            match running.next().await {
                Some(result) => done.push(result?),
                None => return Ok(done),
            }
        }
    }
}

impl Bucket {
    pub async fn open(target: &Target) -> Result<Self, StoreError> {
        // NATS 2.9 crashes if a stream is read while it is being made. The heartbeats' is made last.
        let mut connection = Connection::connect(target).await?;
        let devices = connection.stream(Report::Info).await?.state.num_subjects;
        let mut bucket = Self {
            fleet: target.fleet.clone(),
            rights: target.rights(),
            grant: None,
            scopes: Mutex::default(),
            verdicts: Mutex::default(),
            fence: Mutex::new(Fence::of(&connection)),
            connection,
            signer: OnceCell::new(),
            latest_signer: Mutex::default(),
            trust_offered: OnceCell::new(),
            clock: Mutex::default(),
            room: Mutex::default(),
            announced: Mutex::default(),
        };
        bucket.fence().await?;
        bucket.grant = bucket.find_grant().await?;
        if streams::limit_for(devices) > streams::MAX_STREAM_BYTES {
            bucket.grow_with_fleet().await;
        }
        bucket.connection.settle();
        Ok(bucket)
    }

    /// A bucket that has lost its server stays broken, so a caller that runs for long must reconnect.
    pub async fn reopen(&mut self) -> Result<(), StoreError> {
        *self = Self::open(self.target()).await?;
        Ok(())
    }

    pub(crate) fn target(&self) -> &Target {
        &self.connection.target
    }

    /// Rises with each request that had to be sent again, as during a cluster's election.
    pub(crate) fn retries(&self) -> u64 {
        self.connection.retries()
    }

    pub(crate) fn is_read_only(&self) -> bool {
        self.connection.api == jetstream::VIEW_API
    }

    /// Fails for all but an admin.
    pub fn require_writer(&self) -> Result<(), StoreError> {
        match &self.rights {
            Rights::Admin => Ok(()),
            Rights::Viewer | Rights::EarlyViewer => Err(StoreError::Refused(
                "these credentials are read-only, with the role viewer, and can't change anything or send commands".into(),
            )),
            Rights::Support(_) | Rights::Deployer(_) => Err(self.needs_admin()),
        }
    }

    pub fn client(&self) -> &Client {
        self.connection.client()
    }

    /// Gives up on `work` as soon as the server refuses something, or goes.
    pub async fn unless_broken<T>(&self, work: impl Future<Output = T>) -> Result<T, StoreError> {
        self.connection.home.unless_broken(work).await
    }

    /// Calls JetStream about the stream that holds the whole key `at`.
    async fn call<T: DeserializeOwned>(
        &self,
        operation: &str,
        at: &str,
        body: Value,
    ) -> Result<T, StoreError> {
        self.connection.call(&format!("{operation}.{}", self.stream_of(at)), body).await
    }

    /// The message that `wanted` asks for, if there is one.
    async fn message(&self, at: &str, wanted: Value) -> Result<Option<Encoded>, StoreError> {
        match self.call::<Got>("STREAM.MSG.GET", at, wanted).await {
            Err(error) if error.is_api(NO_MESSAGE) || error.is_api(STREAM_NOT_FOUND) => Ok(None),
            answer => Ok(Some(answer?.message)),
        }
    }

    pub async fn read(&self, key: impl Display) -> Result<Option<StoredValue>, StoreError> {
        self.read_at(&self.locate(key)).await
    }

    /// By a whole key, which for a deployer too may be the fleet's.
    pub(crate) async fn read_at(&self, key: &str) -> Result<Option<StoredValue>, StoreError> {
        if self.is_read_only() && !self.is_own(key) {
            return self.read_directly(key).await;
        }
        let Some(message) = self.latest(key).await? else { return Ok(None) };
        let mut headers = message.headers();
        // These were conditions on the write, and are no part of the value.
        headers.retain(|(name, _)| !name.starts_with("Nats-Expected-") && name != "Nats-Msg-Id");
        // A restore must not send headers that a deployer chose.
        let is_signature =
            |(name, value): &(String, String)| name == HEADER && !value.contains(char::is_control);
        headers.retain(|header| is_signature(header) || !key.starts_with(scope::PREFIX));
        headers.sort_by(|a, b| a.0.cmp(&b.0));
        let time = jetstream::time(&message.time)?;
        Ok(Some(StoredValue { sequence: message.seq, time, headers, bytes: message.data.0 }))
    }

    pub async fn get<T: Stored>(&self, key: impl Display) -> Result<Option<T>, StoreError> {
        Ok(self.get_as_stored(key).await?.map(|(value, _)| value))
    }

    /// The same, with its bytes and its signature.
    pub(crate) async fn get_as_stored<T: Stored>(
        &self,
        key: impl Display,
    ) -> Result<Option<(T, StoredValue)>, StoreError> {
        self.get_at(self.locate(key)).await
    }

    /// The same by a whole key.
    pub(crate) async fn get_at<T: Stored>(
        &self,
        key: String,
    ) -> Result<Option<(T, StoredValue)>, StoreError> {
        let Some(found) = self.read_at(&key).await? else { return Ok(None) };
        let value =
            self.open_value(&key, &found).await?.map_err(|cause| StoreError::Stored(key, cause))?;
        Ok(Some((value, found)))
    }

    /// A damaged value counts as none, as it must when it is about to be replaced.
    pub async fn get_leniently<T: Stored>(
        &self,
        key: impl Display,
    ) -> Result<Option<T>, StoreError> {
        match self.get(key).await {
            Err(StoreError::Stored(..)) => Ok(None),
            read => read,
        }
    }

    /// None if it is missing, damaged, or not what its hash says.
    pub(crate) async fn spec(&self, hash: &SpecHash) -> Result<Option<Spec>, StoreError> {
        Ok(self.spec_bytes(hash).await?.and_then(|bytes| Spec::decode(&bytes).ok()))
    }

    async fn spec_bytes(&self, hash: &SpecHash) -> Result<Option<Vec<u8>>, StoreError> {
        for key in self.places(Key::Spec(hash.clone())).await? {
            match self.read_at(&key).await? {
                Some(found) if SpecHash::of(&found.bytes) == *hash => return Ok(Some(found.bytes)),
                _ => {}
            }
        }
        Ok(None)
    }

    /// Makes the bucket if there is none.
    pub async fn write(
        &self,
        key: impl Display,
        bytes: &[u8],
        headers: HeaderMap,
    ) -> Result<(), StoreError> {
        self.store(key, bytes, headers).await.map(drop)
    }

    async fn store(
        &self,
        key: impl Display,
        bytes: &[u8],
        headers: HeaderMap,
    ) -> Result<Receipt, StoreError> {
        let key = self.locate(key);
        if !self.is_own(&key) {
            self.require_writer()?;
        }
        if bytes.len() > self.largest_value() {
            let description = format!(
                "{key} takes {} KiB, and the server's `max_payload` is {} KiB; raise that to 1MB in its config",
                bytes.len().div_ceil(1024),
                (self.largest_value() + HEADER_BYTES) / 1024
            );
            return Err(StoreError::Api { code: code::TOO_LARGE, description });
        }
        let delta = headers.get(delta::HEADER).map_or(0, |header| header.as_str().len());
        self.prevent_eviction(&key, bytes.len() + delta + HEADER_BYTES).await?;
        let subject = self.subject_of(&key);
        let body = Bytes::copy_from_slice(bytes);
        let send =
            || self.connection.request(&subject, Some(&headers), body.clone(), jetstream::decode);
        match send().await {
            Err(StoreError::NoJetStream) if self.is_own(&key) => return Err(scopes::stream_lost()),
            Err(StoreError::NoJetStream) => self.create().await?,
            written => return written,
        }
        send().await
    }

    fn largest_value(&self) -> usize {
        self.connection.line().client.server_info().max_payload.saturating_sub(HEADER_BYTES)
    }

    async fn create(&self) -> Result<(), StoreError> {
        self.connection.create_stream(&streams::bucket(&self.fleet, self.target().replicas)).await
    }

    pub async fn put(&self, key: &Key, bytes: &[u8]) -> Result<(), StoreError> {
        self.write(key, bytes, self.headers_for(&self.locate(key), bytes).await?).await
    }

    /// Writes only if the key is still at `sequence`, where 0 is absent. Tells whether it was.
    pub async fn replace(
        &self,
        key: impl Display,
        bytes: &[u8],
        sequence: u64,
    ) -> Result<bool, StoreError> {
        let key = self.locate(key);
        self.swap(&key, bytes, self.headers_for(&key, bytes).await?, sequence).await
    }

    async fn swap(
        &self,
        key: &str,
        bytes: &[u8],
        mut headers: HeaderMap,
        sequence: u64,
    ) -> Result<bool, StoreError> {
        headers.insert(NATS_EXPECTED_LAST_SUBJECT_SEQUENCE, sequence.to_string());
        // Before 2.9.21, a cluster accepts every write that arrives until the first is stored
        // (nats-server issue 4320). With one id for all that follow a revision, it drops the rest.
        if sequence > 0 && !self.client().is_server_compatible(2, 9, 21) {
            headers.insert(NATS_MESSAGE_ID, sequence.to_string());
        }
        let retries = self.retries();
        let has_won = match self.store(key, bytes, headers).await {
            Err(error) if error.is_lost_race() => false,
            stored => !stored?.duplicate,
        };
        // The write that it lost to may be its own first try.
        if !has_won && self.retries() != retries {
            return Ok(self.read(key).await?.is_some_and(|found| found.bytes == bytes));
        }
        Ok(has_won)
    }

    /// Changes a value by compare-and-swap, so that no other writer's change is lost. `change`
    /// gets a default in place of a damaged value, which is thereby mended.
    pub async fn update<T, R>(
        &self,
        key: impl Display,
        mut change: impl FnMut(&mut T) -> Result<R, StoreError>,
    ) -> Result<R, StoreError>
    where
        T: Stored + Default + Clone + PartialEq,
    {
        Ok(self.try_update(key, |value| Ok(change(value)?)).await?)
    }

    /// As [`Self::update`], for a change that can fail in more ways than NATS can.
    pub(crate) async fn try_update<T, R>(
        &self,
        key: impl Display,
        mut change: impl FnMut(&mut T) -> OpResult<R>,
    ) -> OpResult<R>
    where
        T: Stored + Default + Clone + PartialEq,
    {
        let key = &key.to_string();
        for race in 0..MAX_RACES {
            let (before, stored) = self.read_to_change::<T>(key).await?;
            let mut value = before.clone();
            let outcome = change(&mut value)?;
            if value == before || self.write_back(key, &value, stored.as_ref(), race).await? {
                return Ok(outcome);
            }
        }
        Err(contended(key).into())
    }

    /// The value, and how it is stored. A damaged one reads as the default.
    async fn read_to_change<T: Stored + Default>(
        &self,
        key: &str,
    ) -> Result<(T, Option<StoredValue>), StoreError> {
        let Some(found) = self.read(key).await? else { return Ok((T::default(), None)) };
        match self.open_value::<T>(&self.locate(key), &found).await? {
            // Signing a change to a forged value would vouch for all of it.
            Err(cause @ (Unreadable::Newer(_) | Unreadable::Forged(_))) => {
                Err(StoreError::Stored(key.into(), cause))
            }
            read => Ok((read.unwrap_or_default(), Some(found))),
        }
    }

    /// Tells whether it won the race.
    async fn write_back(
        &self,
        key: &str,
        value: &impl Stored,
        before: Option<&StoredValue>,
        race: u32,
    ) -> Result<bool, StoreError> {
        let bytes = value.encode().map_err(|cause| StoreError::Stored(key.into(), cause))?;
        let has_won = match Key::parse(key) {
            Some(Key::Plan) => self.replace_plan(before, &bytes).await?,
            parsed => {
                if parsed.is_some_and(|key| key.is_signed() && !matches!(key, Key::History(_))) {
                    self.announce_once().await?;
                }
                self.replace(key, &bytes, before.map_or(0, |found| found.sequence)).await?
            }
        };
        if !has_won {
            tokio::time::sleep(Duration::from_millis(fastrand::u64(..=u64::from(race) * 5))).await;
        }
        Ok(has_won)
    }

    /// Erases a key, if it is there.
    pub async fn remove(&self, key: &Key) -> Result<(), StoreError> {
        self.discard(key).await
    }

    /// The same for any key.
    pub(crate) async fn discard(&self, key: impl Display) -> Result<(), StoreError> {
        let key = self.locate(key);
        if !self.is_own(&key) {
            self.require_writer()?;
        }
        match self.read(key).await? {
            Some(revision) => self.erase(&revision).await,
            None => Ok(()),
        }
    }

    /// Erases one revision. If the key has been written since, nothing happens.
    pub async fn erase(&self, revision: &StoredValue) -> Result<(), StoreError> {
        const GONE: [u64; 2] = [10043, 10057];
        self.require_deployer()?;
        let (own, wanted) = (self.locate(Key::Plan), json!({ "seq": revision.sequence }));
        match self.call::<IgnoredAny>("STREAM.MSG.DELETE", &own, wanted).await {
            Err(error) if !GONE.iter().any(|code| error.is_api(*code)) => Err(error),
            _ => Ok(()),
        }
    }
}
