//! The devices that are connected, and each one's connection.

use super::channel::{Channel, Route};
use super::peer::{self, Peer};
use super::{Gateway, Link};
use crate::protocol::names::DeviceId;
use crate::sys::task::lock;
use crate::sys::{clock, text};
use crate::tunnel::wire::{self, About, tuned};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Instant, SystemTime};
use tokio::sync::{Notify, watch};
use tokio::time::timeout;

/// Older ones stay for the visitors that they have, and in case the newest was a clone's.
const MAX_SESSIONS: usize = 4;
const MAX_ABOUT_BYTES: usize = 64 * 1024;

struct Session {
    device: DeviceId,
    address: SocketAddr,
    since: SystemTime,
    began: Instant,
    expires: SystemTime,
    about: Mutex<About>,
    channel: Arc<Channel>,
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

#[derive(Default)]
pub(super) struct Sessions {
    /// Each device's, the newest last.
    all: Mutex<BTreeMap<DeviceId, Vec<Arc<Session>>>>,
    /// For each hub that follows them, the devices that it has yet to be told of.
    followers: Mutex<Vec<Weak<Untold>>>,
}

pub(super) type Untold = watch::Sender<BTreeSet<DeviceId>>;

/// A session's place among them, for as long as it takes new visitors.
struct Listed<'a>(&'a Sessions, Arc<Session>);

impl Sessions {
    fn add(&self, session: Arc<Session>) -> Listed<'_> {
        let mut all = lock(&self.all);
        let own = all.entry(session.device.clone()).or_default();
        if own.len() == MAX_SESSIONS {
            own.remove(0).crowded_out.notify_one();
        }
        own.push(session.clone());
        self.tell(&session.device);
        Listed(self, session)
    }

    fn tell(&self, device: &DeviceId) {
        lock(&self.followers).retain(|follower| {
            let untold = follower.upgrade();
            untold
                .inspect(|untold| untold.send_modify(|all| _ = all.insert(device.clone())))
                .is_some()
        });
    }

    /// Has every device at first, and then each whose sessions change.
    pub(super) fn follow(&self) -> Arc<Untold> {
        let all = lock(&self.all);
        let untold = Arc::new(Untold::new(all.keys().cloned().collect()));
        lock(&self.followers).push(Arc::downgrade(&untold));
        untold
    }

    /// With when it began.
    pub(super) fn newest(&self, device: &DeviceId) -> Option<(Instant, Arc<Channel>)> {
        lock(&self.all).get(device)?.last().map(|one| (one.began, one.channel.clone()))
    }

    pub(super) fn count(&self) -> usize {
        lock(&self.all).len()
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
                streams: own.iter().map(|one| one.channel.streams()).sum(),
                bytes_to_device: own.iter().map(|one| one.channel.traffic.sent.get()).sum(),
                bytes_from_device: own.iter().map(|one| one.channel.traffic.received.get()).sum(),
            })
        };
        lock(&self.all).values().filter_map(listing).collect()
    }
}

impl Drop for Listed<'_> {
    fn drop(&mut self) {
        let (mut all, device) = (lock(&self.0.all), &self.1.device);
        if let Some(own) = all.get_mut(device) {
            own.retain(|other| !Arc::ptr_eq(other, &self.1));
            if own.is_empty() {
                all.remove(device);
            }
        }
        self.0.tell(device);
    }
}

impl Session {
    /// Lists the session from the device's first word about itself until it starts to drain.
    async fn follow(self: &Arc<Self>, sessions: &Sessions) -> Result<(), String> {
        let route = Route { channel: self.channel.clone(), device: &self.device };
        let mut lines = route.get(wire::ABOUT).await.map_err(|refusal| refusal.reason)?;
        let (mut unread, mut listed) = (Vec::new(), None);
        while let Some(Ok(piece)) = lines.data().await {
            let _ = lines.flow_control().release_capacity(piece.len());
            // A metered device sends spaces between its lines.
            unread.extend(if unread.is_empty() { piece.trim_ascii_start() } else { &piece });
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
        began: Instant::now(),
        expires: peer.expires,
        about: Mutex::default(),
        channel: Channel::new(gateway, requests, false),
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
