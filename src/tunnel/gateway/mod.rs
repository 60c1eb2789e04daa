//! The gateway: one TLS port for devices, operators, other hubs and plain HTTPS, told apart by ALPN.

mod channel;
mod clients;
mod pages;
mod peer;
mod peer_hubs;
mod relay;
mod sessions;
mod stays;
mod visits;

pub use pages::TUNNELS;
pub(crate) use peer::SCOPED_MARK;
pub use peer::{LivePolicy, Peer, Policy, Role};
pub(crate) use peer_hubs::HubIdentity;
pub use sessions::Listing;
pub use stays::Stay;

use super::Traffic;
use super::backlog::Backlog;
use super::socket::{Socket, TLS_BUFFER};
use super::wire::{self, Refusal};
use crate::net::address::HostPort;
use crate::net::nats::relay::PROTOCOL as RELAY;
use crate::net::pem::Pem;
use crate::net::{http, tls};
use crate::protocol::names::DeviceId;
use crate::sys::task::Task;
use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::stream::{FuturesUnordered, StreamExt};
use hyper::StatusCode;
use peer_hubs::PeerHubs;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;
use rustls::ServerConfig;
use rustls::pki_types::CertificateDer;
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use rustls::sign::SingleCertAndKey;
use sessions::Sessions;
use std::collections::VecDeque;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

/// Connections that have yet to finish their handshake, or their one page. The oldest makes room.
const MAX_NEWCOMERS: usize = 1024;
const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(15);
/// Longer than a device gets to answer.
const PAGE_DEADLINE: Duration = Duration::from_secs(20);
/// For stalled readers, of all devices together.
const BACKLOG_BYTES: usize = 128 << 20;

type Link = tokio_rustls::server::TlsStream<Socket>;

#[derive(Default)]
struct Meters {
    handshakes: Counter,
    turned_away: Counter,
    streams: Counter,
    refused: Counter,
    open: Gauge,
    relayed: Gauge,
    traffic: Traffic,
}

/// What else is offered on the gateway's port, to callers who may have no certificate yet.
pub trait Annex: Send + Sync {
    /// Answers a POST.
    fn post<'a>(
        &'a self,
        path: &'a str,
        body: Bytes,
        from: SocketAddr,
    ) -> BoxFuture<'a, http::Response>;
    /// The servers that a caller who asks for the relay is joined to, any one of them.
    fn relay_to(&self) -> Vec<HostPort>;

    /// Decides on each of an operator's streams. `stay.streams` is 0 for the first to that target.
    fn admit<'a>(&'a self, stay: &'a Stay) -> BoxFuture<'a, Result<(), String>> {
        let verdict =
            if stay.is_scoped { Err("this gateway knows no scopes".into()) } else { Ok(()) };
        Box::pin(std::future::ready(verdict))
    }

    /// Told of each target that an operator was admitted to, once their connection has ended.
    fn conclude(&self, _stay: &Stay) {}
}

/// A connection that outlives its handshake.
enum Guest {
    /// With whether it is a scoped operator.
    Peer(Peer, bool),
    Relayed,
    Hub,
}

pub struct Gateway {
    annex: Arc<dyn Annex>,
    policy: LivePolicy,
    ping_interval: Duration,
    sessions: Sessions,
    peer_hubs: PeerHubs,
    backlog: Arc<Backlog>,
    meters: Meters,
}

/// A client's certificate is optional at the handshake, but one that is shown must be valid.
pub fn tls_config(identity: &Path, ca: &Path) -> Result<Arc<ServerConfig>, tls::TlsSetupError> {
    tls_config_with(identity, ca, false)
}

/// The same, and with `takes_hubs` the gateway's own certificate is valid too.
pub(crate) fn tls_config_with(
    identity: &Path,
    ca: &Path,
    takes_hubs: bool,
) -> Result<Arc<ServerConfig>, tls::TlsSetupError> {
    let (identity, ca) = (Pem::read(identity)?, Pem::read(ca)?);
    let clients =
        WebPkiClientVerifier::builder_with_provider(tls::roots(&ca)?.into(), tls::provider());
    let usual = clients.allow_unauthenticated().build().map_err(|error| ca.error(error))?;
    let own = tls::identity(&identity, &identity)?;
    let gateway = own.cert.first().filter(|_| takes_hubs).cloned();
    let mut config = ServerConfig::builder_with_provider(tls::provider())
        .with_safe_default_protocol_versions()?
        .with_client_cert_verifier(Arc::new(clients::Clients { usual, gateway }))
        .with_cert_resolver(Arc::new(SingleCertAndKey::from(own)));
    config.alpn_protocols =
        [wire::DEVICE, wire::OPERATOR, wire::HUB, RELAY, wire::HTTPS].map(Vec::from).into();
    // A resumed session would skip the check of the certificate's dates.
    (config.session_storage, config.send_tls13_tickets) = (Arc::new(NoServerSessionStorage {}), 0);
    Ok(Arc::new(config))
}

fn certificate(link: &Link) -> Option<&CertificateDer<'static>> {
    link.get_ref().1.peer_certificates()?.first()
}

/// Runs a connection until it ends, or until `watching` gives a reason to end it. A busy connection
/// wakes its task all the time, and this polls the watchers only when one of their own has woken.
async fn drive<T>(connection: impl Future, watching: impl Future<Output = T>) -> Option<T> {
    let mut watching: FuturesUnordered<_> = [watching].into_iter().collect();
    tokio::select! {
        biased;
        reason = watching.next() => reason,
        _ = connection => None,
    }
}

impl Gateway {
    pub fn new(policy: LivePolicy, ping_interval: Duration, annex: Arc<dyn Annex>) -> Arc<Self> {
        let backlog = Arc::new(Backlog::new(BACKLOG_BYTES));
        Arc::new(Self {
            annex,
            policy,
            ping_interval,
            sessions: Sessions::default(),
            peer_hubs: PeerHubs::new(),
            backlog,
            meters: Meters::default(),
        })
    }

    /// On this hub or another.
    pub fn has_tunnel(&self, device: &DeviceId) -> bool {
        self.sessions.newest(device).or_else(|| self.peer_hubs.newest(device)).is_some()
    }

    pub fn open_streams(&self) -> usize {
        self.meters.open.get().unsigned_abs() as usize
    }

    /// Each handshake uses `tls` as it is then. Dropping this ends every session.
    pub async fn serve(
        self: Arc<Self>,
        listener: TcpListener,
        tls: watch::Receiver<Arc<ServerConfig>>,
    ) -> Infallible {
        let (mut newcomers, mut sessions) = (VecDeque::<Task>::new(), JoinSet::new());
        let (admit, mut admitted) = mpsc::channel::<(Box<Link>, Guest, SocketAddr)>(16);
        loop {
            tokio::select! {
                Some(_) = sessions.join_next() => {}
                Some((link, guest, address)) = admitted.recv() => {
                    let gateway = self.clone();
                    match guest {
                        Guest::Relayed => sessions.spawn(async move { relay::join(&gateway, *link).await }),
                        Guest::Hub => sessions.spawn(async move { peer_hubs::host(&gateway, *link, address).await }),
                        Guest::Peer(peer @ Peer { role: Role::Device, .. }, _) => sessions.spawn(async move { sessions::host(&gateway, *link, peer, address).await }),
                        Guest::Peer(peer, is_scoped) => sessions.spawn(async move { visits::host(&gateway, *link, peer, is_scoped, address).await }),
                    };
                }
                (stream, address) = http::accept(&listener) => {
                    newcomers.retain(|task| !task.has_ended());
                    if newcomers.len() == MAX_NEWCOMERS {
                        newcomers.pop_front();
                        self.meters.turned_away.inc();
                    }
                    let (gateway, admit, tls) = (self.clone(), admit.clone(), tls.borrow().clone());
                    let address = SocketAddr::new(address.ip().to_canonical(), address.port());
                    newcomers.push_back(Task::spawn(async move {
                        if let Some((link, guest)) = gateway.receive(stream, address, tls).await {
                            let _ = admit.send((Box::new(link), guest, address)).await;
                        }
                    }));
                    // A burst of arrivals must not push out those that never had their turn.
                    tokio::task::yield_now().await;
                }
            }
        }
    }

    /// Gives the connection back if it is to be a session.
    async fn receive(
        &self,
        stream: TcpStream,
        address: SocketAddr,
        tls: Arc<ServerConfig>,
    ) -> Option<(Link, Guest)> {
        let handshake = timeout(
            HANDSHAKE_DEADLINE,
            TlsAcceptor::from(tls).accept(Socket::new(stream)).into_fallible(),
        );
        let mut link = match handshake.await {
            Ok(Ok(link)) => link,
            failed => {
                self.meters.turned_away.inc();
                let (error, mut socket) = failed.ok()?.err()?;
                match tls::TlsFault::find(&error)
                    .filter(|_| error.to_string().contains("certificate"))
                {
                    Some(_) => tracing::info!(%address, %error, "handshake failed"),
                    None => tracing::debug!(%address, %error, "handshake failed"),
                }
                // Closing with something unread would reset the connection, and lose our alert.
                let _ = timeout(Duration::from_secs(2), socket.shutdown()).await;
                return None;
            }
        };
        self.meters.handshakes.inc();
        link.get_mut().1.set_buffer_limit(TLS_BUFFER);
        let identified = self.identify(&link);
        let is_scoped = matches!(identified, Ok((_, true)));
        let peer = identified.map(|(peer, _)| peer);
        let role = match link.get_ref().1.alpn_protocol() {
            Some(wire::DEVICE) => Role::Device,
            Some(wire::OPERATOR) => Role::Operator,
            Some(RELAY) => return Some((link, Guest::Relayed)),
            Some(wire::HUB) => {
                let verdict = self.peer_hubs.greeting(certificate(&link));
                return self.greet(link, address, verdict.map(|line| (line, Guest::Hub))).await;
            }
            _ => {
                let _ = timeout(
                    PAGE_DEADLINE,
                    http::answer_one(link, |request| self.page(request, peer.as_ref(), address)),
                )
                .await;
                return None;
            }
        };
        let peer =
            peer.map_err(|refusal| refusal.reason).and_then(|peer| match peer.role == role {
                true => Ok(peer),
                false => Err(format!("it is that of {peer}, and this needs the role {role}")),
            });
        let verdict = peer.map(|peer| (wire::WELCOME.into(), Guest::Peer(peer, is_scoped)));
        self.greet(link, address, verdict).await
    }

    /// Sends the first line, which is the reason if the caller is refused.
    async fn greet(
        &self,
        mut link: Link,
        address: SocketAddr,
        verdict: Result<(String, Guest), String>,
    ) -> Option<(Link, Guest)> {
        if let Err(reason) = &verdict {
            self.meters.turned_away.inc();
            tracing::info!(%address, reason, "certificate refused");
        }
        let (Ok((line, _)) | Err(line)) = &verdict;
        let greet =
            async { link.write_all(format!("{line}\n").as_bytes()).await.and(link.flush().await) };
        timeout(HANDSHAKE_DEADLINE, greet).await.ok()?.ok()?;
        Some((link, verdict.ok()?.1))
    }

    /// With whether it is a scoped operator.
    fn identify(&self, link: &Link) -> Result<(Peer, bool), Refusal> {
        let certificate = certificate(link).ok_or_else(|| {
            Refusal::new(StatusCode::UNAUTHORIZED, "this needs a client certificate")
        })?;
        if self.peer_hubs.is_hub(certificate) {
            return Err(Refusal::new(StatusCode::FORBIDDEN, "it is the gateway's own"));
        }
        let scoped = Peer::scoped(certificate);
        let is_scoped = scoped.is_some();
        let peer = scoped.map_or_else(|| Peer::of(certificate), Ok);
        let admitted =
            peer.and_then(|peer| self.policy.borrow().admit(&peer).map(|()| (peer, is_scoped)));
        admitted.map_err(|reason| Refusal::new(StatusCode::FORBIDDEN, reason))
    }

    pub fn register_metrics(&self, registry: &mut Registry) {
        let (registry, meters) = (registry.sub_registry_with_prefix("gateway"), &self.meters);
        for (name, help, value) in [
            ("devices", "Devices with a tunnel to this hub", self.sessions.count()),
            ("peer_hubs", "Other hubs that this one is in touch with", self.peer_hubs.count()),
            ("streams_open", "Visitors' streams now", self.open_streams()),
            (
                "relayed",
                "Connections passed on to NATS now",
                meters.relayed.get().unsigned_abs() as usize,
            ),
            ("backlog_bytes", "Held for readers that are behind", self.backlog.bytes()),
        ] {
            registry.register(name, help, ConstGauge::new(value as i64));
        }
        for (name, help, counter) in [
            ("handshakes", "TLS handshakes completed", &meters.handshakes),
            (
                "turned_away",
                "Connections that failed, were refused, or made room for newer ones",
                &meters.turned_away,
            ),
            ("streams", "Streams that were opened and have ended", &meters.streams),
            ("streams_refused", "Streams that could not be opened", &meters.refused),
            (
                "to_device_bytes",
                "Carried to devices by streams that have ended",
                &meters.traffic.sent,
            ),
            (
                "from_device_bytes",
                "Carried from devices by streams that have ended",
                &meters.traffic.received,
            ),
        ] {
            registry.register(name, help, counter.clone());
        }
    }
}
