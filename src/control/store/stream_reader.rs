//! Reads a report stream from its start and then follows it, across lost connections.
//!
//! A message with a malformed header or subject makes `async-nats` drop its connection, and a
//! stream would deliver it again each time. So a reader has a connection of its own, and after a
//! loss it steps over the next messages with a request that returns them encoded in JSON.

use super::connection::{Connection, ELECTION_WAIT, Origin, ROLL_CALL_WAIT};
use super::jetstream::{self, Encoded, Got, StreamInfo};
use super::streams;
use super::target::Target;
use crate::control::error::StoreError;
use crate::control::error::code::NO_MESSAGE;
use crate::net::backoff::Backoff;
use crate::protocol::names::DeviceId;
use crate::protocol::signature::HEADER;
use crate::protocol::subjects::Report;
use crate::protocol::{audit, kept_logs};
use crate::sys::task::Task;
use async_nats::{Message, StatusCode};
use bytes::Bytes;
use futures_util::StreamExt;
use serde_json::{Value, json};
use std::convert::Infallible;
use std::time::{Duration, SystemTime, UNIX_EPOCH};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until};

/// Messages asked for at once. Two batches must fit a server's buffer for one client, or it hangs up.
const BATCH: u64 = 2048;
/// That many do even at their largest.
const SMALL_BATCH: u64 = 256;
const PULL_EXPIRES: Duration = Duration::from_secs(5);
const SILENCE: Duration = Duration::from_secs(15);
/// A backlog flows at once, unless a cluster has put the consumer on a node that is down.
const BACKLOG_SILENCE: Duration = Duration::from_secs(4);
/// A message whose date is further than this from the time that we expect shows a stepped clock.
const CLOCK_STEP: Duration = Duration::from_secs(5);
const RETRY: Backoff = Backoff { first: Duration::from_millis(250), cap: Duration::from_secs(5) };

/// After this many messages in a row without headers, reading one at a time gives way to batches again.
const CLEAN_RUN: u32 = 32;

/// What a reader of the fleet learns next.
#[derive(Debug)]
pub enum Update<T> {
    Item(T),
    /// All that was stored has been delivered. Comes again after each loss.
    CaughtUp,
    /// Reading failed and is being tried again.
    Lost(StoreError),
}

impl<T> Update<T> {
    /// Sets `lost` when reading fails, and clears it once the reader has caught up again.
    pub fn note_loss(self, lost: &mut Option<StoreError>) {
        self.into_item(lost);
    }

    /// As [`Self::note_loss`], and gives the item if this is one.
    pub(crate) fn into_item(self, lost: &mut Option<StoreError>) -> Option<T> {
        match self {
            Self::Item(item) => return Some(item),
            Self::Lost(error) => *lost = Some(error),
            Self::CaughtUp => *lost = None,
        }
        None
    }
}

pub(crate) enum StreamEntry {
    Message(StoredMessage),
    /// The server's clock.
    Now(SystemTime),
    /// The stream was replaced: what came before no longer exists.
    Reset,
    /// There is no JetStream, so only what is published from now on can be seen.
    LiveOnly,
    /// Some of what is stored is left out, as was asked.
    Skipped,
}

pub(crate) struct StoredMessage {
    pub subject: String,
    pub body: Bytes,
    /// When the server received it.
    pub time: SystemTime,
    /// Its place in the stream, or 0.
    pub sequence: u64,
    pub signature: Option<String>,
}

impl TryFrom<Encoded> for StoredMessage {
    type Error = StoreError;

    fn try_from(message: Encoded) -> Result<Self, StoreError> {
        let time = jetstream::time(&message.time)?;
        let signature = message.headers().into_iter().find(|(name, _)| name == HEADER);
        let signature = signature.map(|(_, value)| value);
        Ok(Self {
            subject: message.subject,
            body: message.data.0.into(),
            time,
            sequence: message.seq,
            signature,
        })
    }
}

#[derive(Clone, Copy)]
enum Start {
    At(u64),
    BeforeEnd(u64),
    /// With the last message of each subject, if there are over this many subjects.
    LastOfEach(u64),
}

pub(crate) struct StreamReader {
    updates: mpsc::Receiver<Update<StreamEntry>>,
    _pump: Task,
}

impl StreamReader {
    /// Every device's reports, or one's.
    pub(crate) fn open(target: &Target, report: Report, device: Option<&DeviceId>) -> Self {
        let fleet = &target.fleet;
        let filter = device.map_or_else(|| report.wildcard(fleet), |id| report.subject(fleet, id));
        Self::start(target, Some(report), report.stream(fleet), filter, Start::At(1))
    }

    /// Every device's heartbeats, but of a fleet of over `most` only the last of each.
    pub(crate) fn of_last_heartbeats(target: &Target, most: u64) -> Self {
        let (fleet, report) = (&target.fleet, Report::Info);
        Self::start(
            target,
            Some(report),
            report.stream(fleet),
            report.wildcard(fleet),
            Start::LastOfEach(most),
        )
    }

    /// Every device's events, from about `count` before the end.
    pub(crate) fn of_last_events(target: &Target, count: u64) -> Self {
        let (fleet, report) = (&target.fleet, Report::Event);
        Self::start(
            target,
            Some(report),
            report.stream(fleet),
            report.wildcard(fleet),
            Start::BeforeEnd(count),
        )
    }

    /// The audit trail, which must exist, from that place in it.
    pub(crate) fn of_audit(target: &Target, from: u64) -> Self {
        let fleet = &target.fleet;
        Self::start(
            target,
            None,
            streams::audit_name(fleet),
            audit::subject(fleet, ">"),
            Start::At(from),
        )
    }

    /// A device's kept logs, whose stream must exist.
    pub(super) fn of_logs(target: &Target, device: &DeviceId) -> Self {
        let fleet = &target.fleet;
        Self::start(
            target,
            None,
            kept_logs::stream(fleet),
            kept_logs::subject(fleet, device),
            Start::At(1),
        )
    }

    fn start(
        target: &Target,
        report: Option<Report>,
        stream: String,
        filter: String,
        start: Start,
    ) -> Self {
        let next = if let Start::At(sequence) = start { sequence } else { 1 };
        let (sender, updates) = mpsc::channel(2 * SMALL_BATCH as usize);
        let pump = Pump {
            report,
            stream,
            filter,
            sender,
            created: None,
            next,
            start: Some(start),
            steps: 0,
            batch: BATCH,
        };
        Self { updates, _pump: Task::spawn(pump.run(target.clone())) }
    }

    /// Safe to cancel.
    pub(crate) async fn next(&mut self) -> Update<StreamEntry> {
        self.updates.recv().await.unwrap_or(Update::Lost(StoreError::Disconnected))
    }
}

/// The task behind a [`StreamReader`].
struct Pump {
    /// None for a stream that reading doesn't make.
    report: Option<Report>,
    stream: String,
    filter: String,
    sender: mpsc::Sender<Update<StreamEntry>>,
    created: Option<String>,
    /// The first sequence number not yet delivered.
    next: u64,
    /// Until it has begun.
    start: Option<Start>,
    /// Clean messages still to step over one by one.
    steps: u32,
    batch: u64,
}

impl Pump {
    async fn run(mut self, target: Target) {
        let mut failures = 0;
        loop {
            let before = self.next;
            let Err(error) = self.follow(&target).await;
            let dropped = matches!(error, StoreError::Disconnected);
            failures = if self.next == before { failures + 1 } else { 0 };
            if dropped {
                (self.steps, self.batch) = (CLEAN_RUN, SMALL_BATCH);
            }
            // One dropped connection may only mean a bad message, which is nothing to report.
            if !dropped || failures > 1 {
                self.send(Update::Lost(error)).await;
                sleep(RETRY.delay(failures)).await;
            }
        }
    }

    async fn send(&self, update: Update<StreamEntry>) {
        // The task is aborted when the reader is dropped.
        let _ = self.sender.send(update).await;
    }

    async fn follow(&mut self, target: &Target) -> Result<Infallible, StoreError> {
        let mut connection = Connection::connect(target).await?;
        let mut flowed_at = Instant::now();
        loop {
            let stream = match self.report {
                Some(report) => connection.stream(report).await,
                None => connection.call(&format!("STREAM.INFO.{}", self.stream), Value::Null).await,
            };
            let stream = match stream {
                // A server that is starting can briefly look like this too.
                Err(StoreError::NoJetStream)
                    if self.report == Some(Report::Info) && self.created.is_none() =>
                {
                    return self.listen(connection).await;
                }
                stream => stream?,
            };
            let replaced = self.created.as_ref().is_some_and(|known| *known != stream.created);
            if replaced || stream.state.last_seq + 1 < self.next {
                self.next = 1;
                self.send(Update::Item(StreamEntry::Reset)).await;
            }
            self.created = Some(stream.created);
            let state = stream.state;
            let (mut has_skipped, mut from) = (true, None);
            match self.start.take() {
                Some(Start::LastOfEach(most)) if state.num_subjects > most => {
                    from = Some(Origin::LastOfEach)
                }
                Some(Start::BeforeEnd(count)) if state.messages > count => {
                    self.next = state.last_seq + 1 - count
                }
                _ => has_skipped = false,
            }
            if has_skipped {
                self.send(Update::Item(StreamEntry::Skipped)).await;
            }
            self.step(&connection, state.last_seq).await?;
            let from = from.unwrap_or(Origin::Sequence(self.next));
            if self.consume(&mut connection, from, state.last_seq).await? {
                flowed_at = Instant::now();
            } else if flowed_at.elapsed() > ELECTION_WAIT {
                return Err(StoreError::Timeout);
            }
        }
    }

    /// Reads one message a request, for as long as any might be malformed.
    async fn step(&mut self, connection: &Connection, last: u64) -> Result<(), StoreError> {
        let get = format!("STREAM.MSG.GET.{}", self.stream);
        while self.steps > 0 && self.next <= last {
            let wanted = json!({ "seq": self.next, "next_by_subj": self.filter });
            let message = match connection.call::<Got>(&get, wanted).await {
                Err(error) if error.is_api(NO_MESSAGE) => break,
                answer => answer?.message,
            };
            let suspect = message.hdrs.is_some() || !message.subject.is_ascii();
            self.steps = if suspect { CLEAN_RUN } else { self.steps - 1 };
            let stored = StoredMessage::try_from(message)?;
            self.next = stored.sequence + 1;
            self.send(Update::Item(StreamEntry::Message(stored))).await;
        }
        Ok(())
    }

    /// Reads in batches through a temporary consumer. Returns when that needs making again, and tells
    /// whether it worked until then.
    async fn consume(
        &mut self,
        connection: &mut Connection,
        from: Origin,
        mut last: u64,
    ) -> Result<bool, StoreError> {
        // A filter that lets everything through still costs the server a quarter more.
        let is_needless = self.filter.ends_with(['*', '>']) && from != Origin::LastOfEach;
        let consumer = connection
            .consumer(&self.stream, if is_needless { "" } else { &self.filter }, from)
            .await?;
        if from == Origin::LastOfEach {
            // Some subjects' last came while the server looked for them.
            let info = format!("STREAM.INFO.{}", self.stream);
            last = connection.call::<StreamInfo>(&info, Value::Null).await?.state.last_seq;
        }
        let clock = (jetstream::time(&consumer.created)?, Instant::now());
        self.send(Update::Item(StreamEntry::Now(clock.0))).await;

        connection.settle();
        let client = connection.client();
        let inbox = client.new_inbox();
        let mut messages =
            client.subscribe(inbox.clone()).await.map_err(|_| StoreError::Disconnected)?;
        let pull =
            format!("{}.CONSUMER.MSG.NEXT.{}.{}", connection.api, self.stream, consumer.name);
        let batch =
            json!({ "batch": self.batch, "expires": PULL_EXPIRES.as_nanos() as u64 }).to_string();
        let mut at_end = consumer.num_pending == 0;
        let mut announced = false;
        let mut outstanding = 0;
        let mut delivered = 0;
        let mut pending = 0;
        let (mut asked_at, mut heard_at) = (Instant::now(), Instant::now());
        loop {
            if at_end && !std::mem::replace(&mut announced, true) {
                self.send(Update::CaughtUp).await;
                heard_at = Instant::now();
            }
            // With a backlog, the server reads the next batch while this side parses the last.
            if outstanding == 0 || (outstanding <= self.batch && pending > outstanding) {
                let asked =
                    client.publish_with_reply(pull.clone(), inbox.clone(), batch.clone().into());
                asked.await.map_err(|_| StoreError::Disconnected)?;
                outstanding += self.batch;
                asked_at = Instant::now();
            }
            let is_stuck_soon = connection.is_clustered && !announced && delivered == 0;
            let silence = if is_stuck_soon { BACKLOG_SILENCE } else { SILENCE };
            let message = tokio::select! {
                // What arrived before a drop comes first, so that `next` stops at the culprit.
                biased;
                message = messages.next() => message.ok_or(StoreError::Disconnected)?,
                error = connection.home.broken() => return Err(error),
                // An early 2.9 server says nothing of a pull that expires as a message arrives.
                () = sleep_until(asked_at + PULL_EXPIRES), if announced && pending == 0 => {
                    outstanding = 0;
                    continue;
                }
                () = sleep_until(heard_at + silence) => return Ok(announced || delivered > 0),
            };
            match Delivery::of(&message) {
                Some(delivery) if delivery.count == delivered + 1 => {
                    outstanding = outstanding.saturating_sub(1);
                    delivered = delivery.count;
                    pending = delivery.pending;
                    at_end = delivery.pending == 0 || delivery.sequence >= last;
                    self.next = delivery.sequence + 1;
                    let stored = StoredMessage {
                        sequence: delivery.sequence,
                        ..stored(message, delivery.time)
                    };
                    self.send(Update::Item(StreamEntry::Message(stored))).await;
                    let expected = clock.0 + clock.1.elapsed();
                    let off =
                        expected.duration_since(delivery.time).unwrap_or_else(|by| by.duration());
                    let is_live = delivery.sequence > last && delivery.pending == 0;
                    if is_live && off.min(clock.1.elapsed()) > CLOCK_STEP {
                        return Ok(true);
                    }
                }
                None if announced && message.status == Some(StatusCode::TIMEOUT) => pending = 0,
                // A gap, a consumer that is gone, or pending messages that were purged meanwhile.
                _ => {
                    sleep(RETRY.first).await;
                    return Ok(announced || delivered > 0);
                }
            }
            heard_at = Instant::now();
        }
    }

    /// Without JetStream: asks every device for a heartbeat, and passes on whatever is published.
    async fn listen(&mut self, connection: Connection) -> Result<Infallible, StoreError> {
        let subscribed = connection.client().subscribe(self.filter.clone()).await;
        let mut messages = subscribed.map_err(|_| StoreError::Disconnected)?;
        self.send(Update::Item(StreamEntry::LiveOnly)).await;
        self.send(Update::Item(StreamEntry::Now(SystemTime::now()))).await;
        connection.roll_call().await?;
        let answered = Instant::now() + ROLL_CALL_WAIT;
        let mut announced = false;
        loop {
            tokio::select! {
                Some(message) = messages.next() => {
                    self.send(Update::Item(StreamEntry::Message(stored(message, SystemTime::now())))).await;
                }
                () = sleep_until(answered), if !announced => {
                    announced = true;
                    self.send(Update::CaughtUp).await;
                }
                error = connection.home.broken() => return Err(error),
            }
        }
    }
}

fn stored(message: Message, time: SystemTime) -> StoredMessage {
    let signature =
        message.headers.as_ref().and_then(|all| all.get(HEADER)).map(ToString::to_string);
    StoredMessage {
        subject: message.subject.to_string(),
        body: message.payload,
        time,
        sequence: 0,
        signature,
    }
}

/// What the server says of a stored message, in the reply subject. No publisher can forge that.
#[derive(Debug, PartialEq)]
struct Delivery {
    sequence: u64,
    /// Counts this consumer's deliveries, from 1.
    count: u64,
    time: SystemTime,
    pending: u64,
}

impl Delivery {
    fn of(message: &Message) -> Option<Self> {
        let tokens: Vec<&str> =
            message.reply.as_ref()?.strip_prefix("$JS.ACK.")?.split('.').collect();
        // The longer form starts with a domain and an account.
        let numbers = tokens.get(if tokens.len() > 7 { 5 } else { 3 }..)?;
        let number = |index: usize| numbers.get(index)?.parse::<u64>().ok();
        let time = UNIX_EPOCH + Duration::from_nanos(number(2)?);
        Some(Self { sequence: number(0)?, count: number(1)?, time, pending: number(3)? })
    }
}
