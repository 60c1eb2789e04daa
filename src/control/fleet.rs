//! An operator's connection to one fleet, and the streams that hold the fleet's reports.

use super::identity::accounts::READ_ONLY_TAG;
use super::jetstream::{self, API, STREAM_NOT_FOUND, StreamInfo, VIEW_API};
use super::{Error, bucket};
use crate::net::nats::{Dial, Endpoint, Session};
use crate::protocol::MAX_REPORT_BYTES;
use crate::protocol::names::{DeviceId, FleetName};
use crate::protocol::subjects::{self, Report};
use serde::Deserialize;
use serde_json::{Value, json};
use std::path::PathBuf;
use std::time::Duration;

/// How long devices get to answer a roll call: their throttle, and a slow link's round trip.
pub(super) const ROLL_CALL_WAIT: Duration = Duration::from_millis(1500);

/// JetStream reserves this much storage for each of a fleet's streams.
pub(super) const MAX_STREAM_BYTES: u64 = 256 << 20;

/// Which fleet, on which servers.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Target {
    pub nats: Endpoint,
    pub fleet: FleetName,
    pub signing_key: Option<PathBuf>,
    /// For streams that are still to be made.
    pub replicas: u8,
}

impl Target {
    pub fn new(nats: Endpoint, fleet: FleetName) -> Self {
        Self { nats, fleet, signing_key: None, replicas: 1 }
    }

    pub fn is_read_only(&self) -> bool {
        self.nats
            .credentials
            .claims()
            .is_some_and(|claims| claims["nats"]["tags"][0] == READ_ONLY_TAG)
    }
}

pub struct Fleet {
    pub(super) session: Session,
    pub name: FleetName,
    replicas: u8,
    /// Where this login finds JetStream's API.
    pub(super) api: &'static str,
}

impl Fleet {
    pub async fn connect(target: &Target) -> Result<Self, Error> {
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
    ) -> Result<T, Error> {
        tokio::select! {
            done = work => Ok(done),
            notice = self.session.notice() => Err(notice.into()),
        }
    }

    /// The stream of `report`. On first use it makes all the streams, and gives the devices that
    /// were already running a moment to appear in them.
    pub(super) async fn stream(&mut self, report: Report) -> Result<StreamInfo, Error> {
        let info = format!("STREAM.INFO.{}", report.stream(&self.name));
        match jetstream::call(self, &info, Value::Null).await {
            Err(error) if error.is_api(STREAM_NOT_FOUND) => {}
            known => return known,
        }
        self.create_streams().await?;
        self.roll_call().await?;
        tokio::time::sleep(ROLL_CALL_WAIT).await;
        jetstream::call(self, &info, Value::Null).await
    }

    /// Makes whichever stream is missing. One that exists keeps its settings.
    pub async fn create_streams(&mut self) -> Result<(), Error> {
        let reports = |report: Report, per_device: u32, max_age: Duration| {
            json!({
                "name": report.stream(&self.name),
                "subjects": [report.wildcard(&self.name)],
                "storage": "file",
                "num_replicas": self.replicas,
                "discard": "old",
                "max_msgs_per_subject": per_device,
                "max_age": max_age.as_nanos() as u64,
                "max_bytes": MAX_STREAM_BYTES,
                "max_msg_size": MAX_REPORT_BYTES,
                // An acknowledgement goes wherever the publisher asks, and a rollup header erases
                // other devices' messages.
                "no_ack": true,
                "allow_rollup_hdrs": false,
            })
        };
        for config in [
            bucket::stream_config(&self.name, self.replicas),
            reports(Report::Event, 200, Duration::from_hours(7 * 24)),
            reports(Report::Info, 4, Duration::ZERO),
        ] {
            let client = self.client().clone();
            self.unless_broken(jetstream::create_stream(&client, self.api, &config)).await??;
        }
        Ok(())
    }

    pub(super) async fn roll_call(&self) -> Result<(), Error> {
        let sent = self.session.client.publish(subjects::roll_call(&self.name), "".into()).await;
        sent.map_err(|_| Error::Disconnected)
    }

    /// Erases a device's heartbeats and events, and tells whether there were any.
    pub async fn forget(&mut self, device: &DeviceId) -> Result<bool, Error> {
        #[derive(Deserialize)]
        struct Purged {
            purged: u64,
        }
        let mut erased = 0;
        for report in [Report::Info, Report::Event] {
            self.stream(report).await?;
            let purge = format!("STREAM.PURGE.{}", report.stream(&self.name));
            let filter = json!({ "filter": report.subject(&self.name, device) });
            erased += jetstream::call::<Purged>(self, &purge, filter).await?.purged;
        }
        Ok(erased > 0)
    }
}
