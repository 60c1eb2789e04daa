//! An operator's connection to one fleet.

use super::jetstream::{self, API, STREAM_NOT_FOUND, StreamInfo, VIEW_API};
use super::streams;
use super::target::Target;
use crate::control::error::StoreError;
use crate::net::nats::{Dial, Session};
use crate::protocol::names::{DeviceId, FleetName};
use crate::protocol::subjects::{self, Report};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use std::time::Duration;

/// How long devices get to answer a roll call: their throttle, and a slow link's round trip.
pub(super) const ROLL_CALL_WAIT: Duration = Duration::from_millis(1500);

pub struct Connection {
    pub(super) session: Session,
    pub name: FleetName,
    replicas: u8,
    /// Where this login finds JetStream's API.
    pub(super) api: &'static str,
}

impl Connection {
    pub async fn connect(target: &Target) -> Result<Self, StoreError> {
        let dial = Dial {
            name: "fleetctl".into(),
            inbox_prefix: "_INBOX".into(),
            timeout: Duration::from_secs(5),
            ping_interval: Duration::from_secs(10),
            backlog: 65_536,
        };
        Ok(Self {
            session: target.nats.connect(&dial).await?,
            name: target.fleet.clone(),
            replicas: target.replicas,
            api: if target.is_read_only() { VIEW_API } else { API },
        })
    }

    pub fn client(&self) -> &async_nats::Client {
        &self.session.client
    }

    /// Gives up on `work` as soon as the server refuses something, or goes.
    pub(super) async fn unless_broken<T>(
        &mut self,
        work: impl Future<Output = T>,
    ) -> Result<T, StoreError> {
        tokio::select! {
            done = work => Ok(done),
            notice = self.session.notice() => Err(notice.into()),
        }
    }

    /// Calls JetStream's API, and fails as soon as the server refuses that or the connection ends.
    pub(super) async fn call<T: DeserializeOwned>(
        &mut self,
        operation: &str,
        body: Value,
    ) -> Result<T, StoreError> {
        let client = self.client().clone();
        let (subject, request) = jetstream::prepare(self.api, operation, &body);
        self.unless_broken(jetstream::send(&client, subject, request)).await?
    }

    /// The stream of `report`. On first use it makes all the streams, and gives the devices that
    /// were already running a moment to appear in them.
    pub(super) async fn stream(&mut self, report: Report) -> Result<StreamInfo, StoreError> {
        let info = format!("STREAM.INFO.{}", report.stream(&self.name));
        match self.call(&info, Value::Null).await {
            Err(error) if error.is_api(STREAM_NOT_FOUND) => {}
            known => return known,
        }
        self.create_streams().await?;
        self.roll_call().await?;
        tokio::time::sleep(ROLL_CALL_WAIT).await;
        self.call(&info, Value::Null).await
    }

    /// Makes whichever stream is missing. One that exists keeps its settings.
    pub async fn create_streams(&mut self) -> Result<(), StoreError> {
        for config in streams::all(&self.name, self.replicas) {
            let client = self.client().clone();
            self.unless_broken(jetstream::create_stream(&client, self.api, &config)).await??;
        }
        Ok(())
    }

    pub(super) async fn roll_call(&self) -> Result<(), StoreError> {
        let sent = self.session.client.publish(subjects::roll_call(&self.name), "".into()).await;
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
