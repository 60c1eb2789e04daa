//! The fleet's other hubs. Each hub dials every other, learns from it which devices it has, and passes
//! the streams for those on. A hub is whoever has this gateway's own certificate and key.

mod host;
mod pinned;

pub(super) use host::host;
pub(crate) use pinned::HubIdentity;

use super::channel::Channel;
use super::{Gateway, HANDSHAKE_DEADLINE, Listing, TUNNELS};
use crate::net::address::HostPort;
use crate::net::backoff::Backoff;
use crate::protocol::names::DeviceId;
use crate::sys::task::{Task, lock};
use crate::sys::{random, text};
use crate::tunnel::dial;
use crate::tunnel::socket::{Socket, TLS_BUFFER};
use crate::tunnel::wire::{self, tuned};
use futures_util::future::join_all;
use h2::RecvStream;
use rustls::pki_types::CertificateDer;
use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;

/// A hub answers with a line for each device, and another at each change: the id, and the age of its
/// newest session in milliseconds, or nothing once it has none.
const DEVICES: &str = "/devices";
const RETRY: Backoff =
    Backoff { first: Duration::from_millis(50), cap: Duration::from_millis(500) };
const LOOK_UP_EVERY: Duration = Duration::from_secs(2);
/// Hubs are close to each other, and a silent one must not hold up streams for long.
const PING_INTERVAL: Duration = Duration::from_secs(5);

/// A hub that this one is in touch with.
struct PeerHub {
    channel: Arc<Channel>,
    /// With when the newest session of each began.
    devices: HashMap<DeviceId, Instant>,
}

pub(super) struct PeerHubs {
    /// Random for each run. It tells this hub from the others, whatever address leads to it.
    instance: String,
    /// Set once this hub is one of several.
    identity: OnceLock<watch::Receiver<HubIdentity>>,
    /// By instance.
    linked: Mutex<BTreeMap<String, PeerHub>>,
    /// Why a name or an address leads to no hub.
    problems: Mutex<BTreeMap<String, String>>,
}

/// Takes its key out of a map when it is dropped.
struct Entered<'a, T>(&'a Mutex<BTreeMap<String, T>>, String);

impl<T> Drop for Entered<'_, T> {
    fn drop(&mut self) {
        lock(self.0).remove(&self.1);
    }
}

impl PeerHubs {
    pub(super) fn new() -> Self {
        let (identity, linked, problems) = Default::default();
        Self { instance: random::instance(), identity, linked, problems }
    }

    pub(super) fn is_hub(&self, shown: &CertificateDer<'_>) -> bool {
        self.identity.get().is_some_and(|identity| identity.borrow().is(shown))
    }

    /// The first line for a caller with this certificate, if it is a hub.
    pub(super) fn greeting(&self, shown: Option<&CertificateDer<'_>>) -> Result<String, String> {
        match shown.is_some_and(|shown| self.is_hub(shown)) {
            true => Ok(format!("{} {}", wire::WELCOME, self.instance)),
            false => Err("this needs the gateway's own certificate".into()),
        }
    }

    pub(super) fn count(&self) -> usize {
        lock(&self.linked).len()
    }

    pub(super) fn newest(&self, device: &DeviceId) -> Option<(Instant, Arc<Channel>)> {
        let linked = lock(&self.linked);
        let holders =
            linked.values().filter_map(|hub| Some((*hub.devices.get(device)?, &hub.channel)));
        holders.max_by_key(|(since, _)| *since).map(|(since, channel)| (since, channel.clone()))
    }

    /// `own` and the other hubs' tunnels, in order, with each device once.
    pub(super) async fn list_with(&self, own: Vec<Listing>) -> Vec<Listing> {
        let channels = Vec::from_iter(lock(&self.linked).values().map(|hub| hub.channel.clone()));
        let theirs = join_all(channels.iter().map(async |channel| {
            let (mut body, mut bytes) = (channel.get(TUNNELS).await?, Vec::new());
            while read_more(&mut body, &mut bytes).await {}
            serde_json::from_slice::<Vec<Listing>>(&bytes).ok()
        }));
        let mut all = BTreeMap::<DeviceId, Listing>::new();
        for mut one in theirs.await.into_iter().flatten().flatten().chain(own) {
            if let Some(mut other) = all.remove(&one.device_id) {
                if other.since > one.since {
                    std::mem::swap(&mut one, &mut other);
                }
                one.sessions += other.sessions;
                one.streams += other.streams;
                one.bytes_to_device += other.bytes_to_device;
                one.bytes_from_device += other.bytes_from_device;
            }
            all.insert(one.device_id.clone(), one);
        }
        all.into_values().collect()
    }

    fn report(&self, place: &str, problem: Option<String>) {
        let mut problems = lock(&self.problems);
        match problem {
            Some(cause) if problems.get(place) != Some(&cause) => {
                tracing::warn!("can't reach the hub at {place}: {cause}");
                problems.insert(place.into(), cause);
            }
            Some(_) => {}
            None => drop(problems.remove(place)),
        }
    }
}

/// Tells whether there was more.
async fn read_more(body: &mut RecvStream, bytes: &mut Vec<u8>) -> bool {
    let Some(Ok(piece)) = body.data().await else { return false };
    let _ = body.flow_control().release_capacity(piece.len());
    bytes.extend(piece);
    true
}

impl Gateway {
    /// Makes this gateway one of several. A name stands for all its addresses, and may lead to this one too.
    pub(crate) fn join_hubs(
        self: &Arc<Self>,
        names: Vec<HostPort>,
        identity: watch::Receiver<HubIdentity>,
    ) -> Vec<Task> {
        let _ = self.peer_hubs.identity.set(identity.clone());
        let follow = |name| Task::spawn(self.clone().follow_name(name, identity.clone()));
        names.into_iter().map(follow).collect()
    }

    /// A line for each other hub that is out of reach.
    pub(crate) fn hub_warnings(&self) -> Vec<String> {
        let line = |(place, cause)| format!("hub-unreachable: {place}: {cause}");
        lock(&self.peer_hubs.problems).iter().map(line).collect()
    }

    async fn follow_name(self: Arc<Self>, name: HostPort, identity: watch::Receiver<HubIdentity>) {
        // A link outlasts its address's place in the name, since it may be carrying streams.
        let mut links = BTreeMap::<SocketAddr, (watch::Sender<bool>, Task)>::new();
        loop {
            let found = name.resolve().await;
            self.peer_hubs.report(&name.host, found.as_ref().err().map(ToString::to_string));
            links.retain(|_, (_, task)| !task.has_ended());
            if let Ok(addresses) = found {
                for &address in &addresses {
                    links.entry(address).or_insert_with(|| {
                        let (listing, is_listed) = watch::channel(true);
                        (
                            listing,
                            Task::spawn(self.clone().keep_link(
                                address,
                                identity.clone(),
                                is_listed,
                            )),
                        )
                    });
                }
                for (address, (listing, _)) in &links {
                    listing.send_replace(addresses.contains(address));
                }
            }
            sleep(LOOK_UP_EVERY).await;
        }
    }

    async fn keep_link(
        self: Arc<Self>,
        address: SocketAddr,
        identity: watch::Receiver<HubIdentity>,
        is_listed: watch::Receiver<bool>,
    ) {
        let place = Entered(&self.peer_hubs.problems, address.to_string());
        let mut failures = 0u32;
        while *is_listed.borrow() {
            let (began, identity) = (Instant::now(), identity.borrow().clone());
            let Err(error) = self.link(address, &identity).await;
            self.peer_hubs.report(&place.1, Some(error.to_string()));
            failures = if began.elapsed() > RETRY.cap { 0 } else { failures.saturating_add(1) };
            sleep(RETRY.delay(failures)).await;
        }
    }

    /// Holds one connection to another hub until it ends.
    async fn link(&self, address: SocketAddr, identity: &HubIdentity) -> io::Result<Infallible> {
        let greeted = timeout(HANDSHAKE_DEADLINE, async {
            let socket = Socket::new(TcpStream::connect(address).await?);
            let connecting =
                TlsConnector::from(identity.tls.clone()).connect(address.ip().into(), socket);
            let mut link = connecting.await?;
            io::Result::Ok((dial::read_greeting(&mut link).await?, link))
        });
        let (greeting, mut link) = greeted
            .await
            .map_err(|_| io::Error::other("it does not answer"))?
            .map_err(pinned::explain)?;
        let Some((wire::WELCOME, instance)) = greeting.split_once(' ') else {
            return Err(io::Error::other(text::escape(&greeting).into_owned()));
        };
        link.get_mut().1.set_buffer_limit(TLS_BUFFER);
        let hearing = link.get_ref().0.hearing();
        let handshake = tuned!(h2::client::Builder::new()).enable_push(false).handshake(link);
        let (requests, mut connection) = handshake.await.map_err(io::Error::other)?;
        let channel = Channel::new(self, requests, true);
        let silenced =
            hearing.silenced(connection.ping_pong(), || self.ping_interval.min(PING_INTERVAL));
        let hubs = &self.peer_hubs;
        hubs.report(&address.to_string(), None);
        let watching = async {
            tokio::select! {
                () = hubs.follow(instance, &channel) => "it has stopped telling of its devices",
                () = silenced => "it stopped answering",
            }
        };
        Err(io::Error::other(
            super::drive(connection, watching).await.unwrap_or("the connection closed"),
        ))
    }
}

impl PeerHubs {
    /// Lists a hub and its devices for as long as it tells of them.
    async fn follow(&self, instance: &str, channel: &Arc<Channel>) {
        // It may be this hub, or one that another address leads to as well.
        let _entered = loop {
            if instance != self.instance
                && let Entry::Vacant(place) = lock(&self.linked).entry(instance.into())
            {
                place.insert(PeerHub { channel: channel.clone(), devices: HashMap::new() });
                break Entered(&self.linked, instance.into());
            }
            sleep(LOOK_UP_EVERY).await;
        };
        let Some(mut lines) = channel.get(DEVICES).await else { return };
        tracing::info!(hub = instance, "linked to another hub");
        let mut unread = Vec::new();
        while read_more(&mut lines, &mut unread).await {
            let whole = unread.iter().rposition(|byte| *byte == b'\n').map_or(0, |at| at + 1);
            if let Some(hub) = lock(&self.linked).get_mut(instance) {
                String::from_utf8_lossy(&unread[..whole])
                    .lines()
                    .for_each(|line| _ = hub.hear(line));
            }
            unread.drain(..whole);
        }
    }
}

impl PeerHub {
    fn hear(&mut self, line: &str) -> Option<Instant> {
        let (device, age) = line.split_once(' ')?;
        let (device, now) = (device.parse().ok()?, Instant::now());
        match age.parse().map(Duration::from_millis) {
            Ok(age) => self.devices.insert(device, now.checked_sub(age).unwrap_or(now)),
            Err(_) => self.devices.remove(&device),
        }
    }
}
