//! The devices that are connected, and each one's connection.

use super::peer::{self, Peer};
use super::{Gateway, Link};
use crate::protocol::names::{DeviceId, TargetName};
use crate::sys::task::lock;
use crate::sys::{clock, text};
use crate::tunnel::carry::{Lane, Traffic};
use crate::tunnel::chunk::Chunk;
use crate::tunnel::wire::{self, About, Refusal, tuned};
use h2::client::SendRequest;
use h2::{RecvStream, SendStream};
use hyper::http::{Request, StatusCode};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;
use tokio::sync::{Notify, Semaphore};
use tokio::time::timeout;

/// Older ones stay for the visitors that they have, and in case the newest was a clone's.
const MAX_SESSIONS: usize = 4;
const MAX_ABOUT_BYTES: usize = 64 * 1024;

pub(super) struct Session {
    device: DeviceId,
    address: SocketAddr,
    since: SystemTime,
    expires: SystemTime,
    about: Mutex<About>,
    requests: SendRequest<Chunk>,
    pub lane: Lane,
    pub traffic: Traffic,
    /// One for each visitor that it still has room for.
    pub seats: Semaphore,
    crowded_out: Notify,
}

/// A connected device, as `GET /tunnels` lists it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Listing {
    pub device_id: DeviceId,
    pub address: SocketAddr,
    pub since: String,
    pub certificate_expires: String,
    pub agent_version: String,
    pub targets: Vec<String>,
    pub sessions: usize,
    pub streams: usize,
    pub bytes_to_device: u64,
    pub bytes_from_device: u64,
}

/// Each device's sessions, the newest last.
#[derive(Default)]
pub(super) struct Sessions(Mutex<BTreeMap<DeviceId, Vec<Arc<Session>>>>);

/// A session's place among them, for as long as it takes new visitors.
struct Listed<'a>(&'a Sessions, Arc<Session>);

impl Sessions {
    fn add(&self, session: Arc<Session>) -> Listed<'_> {
        let mut all = lock(&self.0);
        let own = all.entry(session.device.clone()).or_default();
        if own.len() == MAX_SESSIONS {
            own.remove(0).crowded_out.notify_one();
        }
        own.push(session.clone());
        Listed(self, session)
    }

    pub(super) fn newest(&self, device: &DeviceId) -> Result<Arc<Session>, Refusal> {
        let newest = lock(&self.0).get(device).and_then(|own| own.last().cloned());
        newest.ok_or_else(|| {
            Refusal::new(
                StatusCode::SERVICE_UNAVAILABLE,
                format_args!("device {device} is not connected to the gateway"),
            )
        })
    }

    pub(super) fn has(&self, device: &DeviceId) -> bool {
        lock(&self.0).contains_key(device)
    }

    pub(super) fn count(&self) -> usize {
        lock(&self.0).len()
    }

    pub(super) fn list(&self) -> Vec<Listing> {
        let listing = |own: &Vec<Arc<Session>>| {
            let newest = own.last()?;
            let About { version, targets, .. } = lock(&newest.about).clone();
            Some(Listing {
                device_id: newest.device.clone(),
                address: newest.address,
                since: clock::rfc3339(newest.since),
                certificate_expires: clock::rfc3339(newest.expires),
                agent_version: version,
                targets,
                sessions: own.len(),
                streams: own
                    .iter()
                    .map(|one| wire::MAX_STREAMS as usize - one.seats.available_permits())
                    .sum(),
                bytes_to_device: own.iter().map(|one| one.traffic.sent.get()).sum(),
                bytes_from_device: own.iter().map(|one| one.traffic.received.get()).sum(),
            })
        };
        lock(&self.0).values().filter_map(listing).collect()
    }
}

impl Drop for Listed<'_> {
    fn drop(&mut self) {
        let (mut all, device) = (lock(&self.0.0), &self.1.device);
        if let Some(own) = all.get_mut(device) {
            own.retain(|other| !Arc::ptr_eq(other, &self.1));
            if own.is_empty() {
                all.remove(device);
            }
        }
    }
}

impl Session {
    fn lost(&self) -> Refusal {
        Refusal::new(
            StatusCode::SERVICE_UNAVAILABLE,
            format_args!("the tunnel to device {} has just ended", self.device),
        )
    }

    /// Sends the request at once. What follows it needn't wait for the answer.
    fn ask(
        &self,
        request: hyper::http::request::Builder,
        has_body: bool,
    ) -> Result<(SendStream<Chunk>, impl Future<Output = Result<RecvStream, Refusal>>), Refusal>
    {
        let request =
            request.body(()).map_err(|error| Refusal::new(StatusCode::BAD_REQUEST, error))?;
        let (response, send) =
            self.requests.clone().send_request(request, !has_body).map_err(|_| self.lost())?;
        Ok((send, async move {
            let late = |_| {
                Refusal::new(
                    StatusCode::GATEWAY_TIMEOUT,
                    format_args!("device {} does not answer", self.device),
                )
            };
            Refusal::unless_ok(
                timeout(wire::OPEN_DEADLINE, response)
                    .await
                    .map_err(late)?
                    .map_err(|_| self.lost())?,
            )
        }))
    }

    pub(super) fn open(
        &self,
        target: &TargetName,
    ) -> Result<(SendStream<Chunk>, impl Future<Output = Result<RecvStream, Refusal>>), Refusal>
    {
        self.ask(Request::connect(target.as_str()), true)
    }

    /// Whether the device has such a target.
    pub(super) async fn probe(&self, target: &TargetName) -> Result<(), Refusal> {
        self.ask(Request::connect(target.as_str()).header(wire::PROBE, "1"), false)?
            .1
            .await
            .map(drop)
    }

    pub(super) async fn get(&self, path: &str) -> Result<RecvStream, Refusal> {
        self.ask(Request::get(format!("https://device{path}")), false)?.1.await
    }

    /// Lists the session from the device's first word about itself until it starts to drain.
    async fn follow(self: &Arc<Self>, sessions: &Sessions) -> Result<(), String> {
        let mut lines = self.get(wire::ABOUT).await.map_err(|refusal| refusal.reason)?;
        let (mut unread, mut listed) = (Vec::new(), None);
        while let Some(Ok(piece)) = lines.data().await {
            let _ = lines.flow_control().release_capacity(piece.len());
            unread.extend(piece);
            if unread.len() > MAX_ABOUT_BYTES {
                return Err("it says too much about itself".into());
            } else if let Some(whole) = unread.strip_suffix(b"\n") {
                let last = whole.rsplit(|byte| *byte == b'\n').next().unwrap_or_default();
                *lock(&self.about) = serde_json::from_slice(last).unwrap_or_default();
                listed.get_or_insert_with(|| sessions.add(self.clone()));
                unread = Vec::new();
            }
        }
        Ok(())
    }
}

/// Holds a device's connection until it ends.
pub(super) async fn host(gateway: &Gateway, link: Link, peer: Peer, address: SocketAddr) {
    let hearing = link.get_ref().0.hearing();
    let mut builder = tuned!(h2::client::Builder::new());
    builder.enable_push(false);
    let Ok(Ok((requests, mut connection))) =
        timeout(wire::OPEN_DEADLINE, builder.handshake(link)).await
    else {
        return;
    };
    let session = Arc::new(Session {
        device: peer.name.clone(),
        address,
        since: SystemTime::now(),
        expires: peer.expires,
        about: Mutex::default(),
        requests,
        lane: Lane::new(gateway.backlog.clone()),
        traffic: Traffic::default(),
        seats: Semaphore::new(wire::MAX_STREAMS as usize),
        crowded_out: Notify::new(),
    });
    tracing::info!(device = peer.name.as_str(), %address, "tunnel up");
    let silenced = hearing.silenced(connection.ping_pong(), || {
        lock(&session.about).ping_interval(gateway.ping_interval)
    });
    let watching = async {
        tokio::select! {
            Err(reason) = session.follow(&gateway.sessions) => reason,
            () = silenced => "it stopped answering".into(),
            () = session.crowded_out.notified() => "it has too many newer sessions".into(),
            reason = peer::dismissed(gateway.policy.clone(), &peer) => reason,
        }
    };
    let reason =
        super::drive(connection, watching).await.unwrap_or_else(|| "the connection closed".into());
    tracing::info!(device = peer.name.as_str(), %address, reason = %text::shorten(&reason, 200), "tunnel down");
}
