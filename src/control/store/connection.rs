//! An operator's connection to one fleet. In a cluster, a request to JetStream waits out an election
//! and tries the other nodes.

use super::jetstream::{self, API, StreamInfo, VIEW_API};
use super::line::Line;
use super::streams;
use super::target::Target;
use crate::control::error::{StoreError, code};
use crate::protocol::names::{DeviceId, FleetName};
use crate::protocol::subjects::{self, Report};
use crate::sys::task::lock;
use async_nats::{Client, HeaderMap, Message, Request};
use bytes::Bytes;
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::time::{Instant, sleep};

/// How long devices get to answer a roll call: their throttle, and a slow link's round trip.
pub(super) const ROLL_CALL_WAIT: Duration = Duration::from_millis(1500);
/// An election takes up to 9 s, and a leader that is cut off takes up to 20 s to notice.
pub(super) const ELECTION_WAIT: Duration = Duration::from_secs(40);
const DEADLINE: Duration = Duration::from_secs(10);
/// In a cluster, silence most often means a lost leader. Later tries wait longer, for a slow link.
const FIRST_DEADLINE: Duration = Duration::from_secs(2);
const RETRY_PAUSE: Duration = Duration::from_millis(500);
const CONSUMER_IDLE: Duration = Duration::from_secs(15);

#[derive(Deserialize)]
pub(super) struct Consumer {
    pub name: String,
    /// The only way to ask a 2.9 server the time.
    pub created: String,
    pub num_pending: u64,
}

/// Where a consumer begins.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Origin {
    Sequence(u64),
    LastOfEach,
}

pub struct Connection {
    pub name: FleetName,
    pub(super) target: Target,
    /// Where this login finds JetStream's API.
    pub(super) api: &'static str,
    pub(super) is_clustered: bool,
    has_jetstream: bool,
    /// The line that subscriptions are on.
    pub(super) home: Arc<Line>,
    /// The line that requests to JetStream take.
    current: Mutex<Arc<Line>>,
    redialling: tokio::sync::Mutex<()>,
    retries: AtomicU64,
    has_called: AtomicBool,
}

impl Connection {
    pub async fn connect(target: &Target) -> Result<Self, StoreError> {
        let home = Arc::new(Line::open(&target.nats).await?);
        let server = home.client.server_info();
        Ok(Self {
            name: target.fleet.clone(),
            target: target.clone(),
            api: if target.is_read_only() { VIEW_API } else { API },
            is_clustered: server.jetstream && server.cluster.is_some(),
            has_jetstream: server.jetstream,
            current: Mutex::new(home.clone()),
            home,
            redialling: tokio::sync::Mutex::default(),
            retries: AtomicU64::new(0),
            has_called: AtomicBool::new(false),
        })
    }

    pub fn client(&self) -> &Client {
        &self.home.client
    }

    /// Completes when the server refuses something, or goes.
    pub(crate) async fn broken(&self) -> StoreError {
        self.home.broken().await
    }

    /// Moves later subscriptions to the node that has just served a request.
    pub(super) fn settle(&mut self) {
        self.home = lock(&self.current).clone();
    }

    /// Rises whenever a request is sent again. The earlier try may still have been carried out.
    pub(super) fn retries(&self) -> u64 {
        self.retries.load(Ordering::Relaxed)
    }

    /// Leaves the node that requests go to, unless another request has left `failed` already.
    pub(super) async fn redial(&self, failed: &Arc<Line>) -> Result<(), StoreError> {
        let _turn = self.redialling.lock().await;
        if Arc::ptr_eq(failed, &lock(&self.current)) {
            let next = failed.move_on(&self.target.nats).await?;
            *lock(&self.current) = Arc::new(next);
        }
        Ok(())
    }

    pub(super) fn line(&self) -> Arc<Line> {
        lock(&self.current).clone()
    }

    /// Sends a request until `read` takes its answer, or fails for more than a passing reason.
    pub(super) async fn request<T>(
        &self,
        subject: &str,
        headers: Option<&HeaderMap>,
        body: Bytes,
        read: fn(Message) -> Result<T, StoreError>,
    ) -> Result<T, StoreError> {
        let started = Instant::now();
        let mut deadline = if self.is_clustered { FIRST_DEADLINE } else { DEADLINE };
        let mut may_be_early = self.has_jetstream && subject.contains("JS.API.");
        loop {
            let line = self.line();
            let mut request = Request::new().payload(body.clone()).timeout(Some(deadline));
            request.headers = headers.cloned();
            let sending = line.client.send_request(subject.to_owned(), request);
            let answer = match line.unless_broken(sending).await.and_then(jetstream::answered) {
                // Nobody listens on a stream's subjects while it has no leader.
                Err(StoreError::NoJetStream) if self.is_clustered => Err(StoreError::Timeout),
                // While one login makes the server load an account, a second gets in before its imports.
                Err(StoreError::NoJetStream) if std::mem::take(&mut may_be_early) => {
                    sleep(RETRY_PAUSE).await;
                    continue;
                }
                answer => answer,
            };
            match answer.and_then(read) {
                Err(error) if self.may_pass(&error) && started.elapsed() < ELECTION_WAIT => {}
                outcome => return outcome,
            }
            self.retries.fetch_add(1, Ordering::Relaxed);
            deadline = (deadline + FIRST_DEADLINE / 2).min(DEADLINE);
            sleep(RETRY_PAUSE).await;
            self.redial(&line).await?;
        }
    }

    fn may_pass(&self, error: &StoreError) -> bool {
        self.is_clustered && error.is_passing() && !matches!(error, StoreError::NoJetStream)
    }

    /// Calls JetStream's API. A null body is sent as none.
    pub(super) async fn call<T: DeserializeOwned>(
        &self,
        operation: &str,
        body: Value,
    ) -> Result<T, StoreError> {
        let body = if body.is_null() { String::new() } else { body.to_string() };
        let subject = format!("{}.{operation}", self.api);
        // Boxed, since every caller's future would hold two of them.
        let ask = || Box::pin(self.request(&subject, None, body.clone().into(), jetstream::decode));
        let again = async {
            sleep(FIRST_DEADLINE).await;
            ask().await
        };
        // When an account's first requests come at once, a 2.9 server can lose an answer.
        let is_first = !self.has_called.swap(true, Ordering::Relaxed);
        let is_read =
            ["STREAM.INFO.", "STREAM.MSG.GET."].iter().any(|it| operation.starts_with(it));
        tokio::select! {
            answer = ask() => answer,
            answer = again, if is_first && is_read && !self.is_clustered => answer,
        }
    }

    /// The stream of `report`. On first use it makes all the streams, and gives the devices that
    /// were already running a moment to appear in them.
    pub(super) async fn stream(&mut self, report: Report) -> Result<StreamInfo, StoreError> {
        let info = format!("STREAM.INFO.{}", report.stream(&self.name));
        let mut known = self.call(&info, Value::Null).await;
        if known.as_ref().is_err_and(|error| error.is_api(code::STREAM_NOT_FOUND)) {
            self.create_streams().await?;
            self.roll_call().await?;
            sleep(ROLL_CALL_WAIT).await;
            known = self.call(&info, Value::Null).await;
        }
        self.settle();
        known
    }

    /// Makes whichever stream is missing. One that exists keeps its settings.
    pub async fn create_streams(&mut self) -> Result<(), StoreError> {
        for config in streams::all(&self.name, self.target.replicas) {
            let is_audit = config["name"] == streams::audit_name(&self.name);
            match self.create_bounded(config).await {
                // A fleet works without it, and each change then warns.
                Err(StoreError::Api { .. }) if is_audit => {}
                made => made?,
            }
        }
        Ok(())
    }

    /// With a limit on its bytes, where the account insists on one.
    pub(super) async fn create_bounded(&self, mut config: Value) -> Result<(), StoreError> {
        match self.create_stream(&config).await {
            Err(error) if error.is_api(code::NEEDS_MAX_BYTES) => {
                config["max_bytes"] = streams::MAX_STREAM_BYTES.into();
                self.create_stream(&config).await
            }
            made => made,
        }
    }

    pub(super) async fn create_stream(&self, config: &Value) -> Result<(), StoreError> {
        let operation = format!("STREAM.CREATE.{}", config["name"].as_str().unwrap_or_default());
        let create = || self.call::<IgnoredAny>(&operation, config.clone());
        let answer = match create().await {
            // A 2.9 server says this of the same stream too, if another client made it just then.
            Err(error) if error.is_api(code::SUBJECTS_OVERLAP) => create().await,
            answer => answer,
        };
        let info = operation.replace(".CREATE.", ".INFO.");
        match answer {
            // A 2.9 server asks for room again, even if the stream is there.
            Err(error) if error.is_api(code::NO_ROOM_FOR_STREAM) => {
                self.call::<IgnoredAny>(&info, Value::Null).await.map(drop).map_err(|_| error)
            }
            Err(error) if !error.is_api(code::NAME_IN_USE) => Err(error),
            _ => Ok(()),
        }
    }

    /// Makes a consumer, which the server removes once it is left idle.
    pub(super) async fn consumer(
        &self,
        stream: &str,
        filter: &str,
        from: Origin,
    ) -> Result<Consumer, StoreError> {
        let (policy, sequence) = match from {
            Origin::Sequence(sequence) => ("by_start_sequence", sequence),
            Origin::LastOfEach => ("last_per_subject", 0),
        };
        let config = json!({ "stream_name": stream, "config": {
            "deliver_policy": policy, "opt_start_seq": sequence,
            "filter_subject": filter,
            "ack_policy": "none",
            "mem_storage": true,
            "num_replicas": 1,
            "inactive_threshold": CONSUMER_IDLE.as_nanos() as u64,
        }});
        self.call(&format!("CONSUMER.CREATE.{stream}"), config).await
    }

    pub(super) async fn roll_call(&self) -> Result<(), StoreError> {
        let sent = self.line().client.publish(subjects::roll_call(&self.name), "".into()).await;
        sent.map_err(|_| StoreError::Disconnected)
    }

    /// Erases a device's heartbeats and events, and tells whether there were any.
    pub async fn forget(&mut self, device: &DeviceId) -> Result<bool, StoreError> {
        #[derive(Deserialize)]
        struct Purged {
            purged: u64,
        }
        let mut erased = 0;
        for report in [Report::Info, Report::Event] {
            self.stream(report).await?;
            let purge = format!("STREAM.PURGE.{}", report.stream(&self.name));
            let filter = json!({ "filter": report.subject(&self.name, device) });
            erased += self.call::<Purged>(&purge, filter).await?.purged;
        }
        Ok(erased > 0)
    }
}
