//! Visitors: operators' streams, and connections to a local listener. Each leaves an audit line.

use super::peer::{self, Peer};
use super::stays::Stays;
use super::{Gateway, Link};
use crate::protocol::names::{DeviceId, TargetName};
use crate::tunnel::backlog::Backlog;
use crate::tunnel::carry::{self, Break, Local, Traffic};
use crate::tunnel::chunk::Chunk;
use crate::tunnel::wire::{self, Refusal, tuned};
use h2::server::SendResponse;
use h2::{RecvStream, SendStream};
use hyper::http::{Method, Request, Response, StatusCode};
use prometheus_client::metrics::counter::Counter;
use std::fmt::Display;
use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;
use tokio::io::AsyncWrite;
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout};

const HUNG_UP: [io::ErrorKind; 3] =
    [io::ErrorKind::ConnectionReset, io::ErrorKind::BrokenPipe, io::ErrorKind::NotConnected];

/// One stream, from its request to its audit line, which is written however it ends.
struct Visit<'a> {
    gateway: &'a Gateway,
    who: &'a (dyn Display + Sync),
    device: &'a DeviceId,
    target: &'a TargetName,
    started: Instant,
    traffic: Traffic,
    outcome: Option<Result<(), Break>>,
    /// An operator's.
    stays: Option<&'a Stays>,
}

impl<'a> Visit<'a> {
    fn begin(
        gateway: &'a Gateway,
        who: &'a (dyn Display + Sync),
        device: &'a DeviceId,
        target: &'a TargetName,
    ) -> Self {
        gateway.meters.open.inc();
        Self {
            gateway,
            who,
            device,
            target,
            started: Instant::now(),
            traffic: Traffic::default(),
            outcome: None,
            stays: None,
        }
    }
}

impl Drop for Visit<'_> {
    fn drop(&mut self) {
        let (meters, Traffic { sent, received }) = (&self.gateway.meters, &self.traffic);
        let (outcome, counter): (&dyn Display, _) = match &self.outcome {
            Some(Ok(())) => (&"closed", &meters.streams),
            Some(Err(refusal @ Break::Refused(_))) => (refusal, &meters.refused),
            // ssh ends a clean session so: it doesn't wait for the other side to close.
            Some(Err(Break::Local(error))) if HUNG_UP.contains(&error.kind()) => {
                (&"closed by the visitor", &meters.streams)
            }
            Some(Err(cause)) => (cause, &meters.streams),
            None => (&"cut off", &meters.streams),
        };
        if let Some(stays) = self.stays {
            stays.amend(self.device, self.target, |stay| {
                stay.to_device += sent.get();
                stay.from_device += received.get();
                if let Some(Err(Break::Refused(refusal))) = &self.outcome {
                    stay.refusal = Some(refusal.reason.clone());
                }
            });
        }
        counter.inc();
        meters.open.dec();
        meters.traffic.sent.inc_by(sent.get());
        meters.traffic.received.inc_by(received.get());
        tracing::info!(
            target: "audit",
            who = %self.who,
            device = self.device.as_str(),
            target = self.target.as_str(),
            to_device = sent.get(),
            from_device = received.get(),
            millis = self.started.elapsed().as_millis() as u64,
            %outcome,
            "stream"
        );
    }
}

/// The device that an operator's request, or another hub's, is for.
pub(super) fn device_of(request: &Request<RecvStream>) -> Option<DeviceId> {
    request.headers().get(wire::WHOSE)?.to_str().ok()?.parse().ok()
}

impl Gateway {
    /// Joins a local connection to a device's target. `who` names it in the audit line.
    pub async fn forward(
        &self,
        socket: TcpStream,
        who: &(dyn Display + Sync),
        device: &DeviceId,
        target: &TargetName,
    ) {
        let (mut visit, socket) = (Visit::begin(self, who, device, target), Local::new(socket));
        let carrying = async {
            let route = self.route(device)?;
            let _seat = route.take_seat()?;
            let (send, answer) = route.open(target)?;
            let traffic = [&route.channel.traffic, &visit.traffic];
            socket.carry(send, answer, &route.channel.lane, traffic).await
        };
        visit.outcome = Some(carrying.await);
    }

    /// Without `stays`, the stream is another hub's, which has judged and recorded it.
    pub(super) async fn relay(
        &self,
        who: &str,
        stays: Option<&Stays>,
        request: Request<RecvStream>,
        respond: &mut SendResponse<Chunk>,
    ) -> Result<(), Refusal> {
        let device = device_of(&request);
        let target = request.uri().host().and_then(|target| target.parse().ok());
        let named = device.zip(target).filter(|_| request.method() == Method::CONNECT);
        let (device, target) = named
            .ok_or_else(|| Refusal::new(StatusCode::BAD_REQUEST, "name a device and a target"))?;
        let route = || if stays.is_some() { self.route(&device) } else { self.own_route(&device) };
        if let Some(stays) = stays {
            stays.admit(&device, &target).await?;
        }
        if request.headers().contains_key(wire::PROBE) {
            let probed = async { route()?.probe(&target).await }.await;
            if let (Err(refusal), Some(stays)) = (&probed, stays) {
                stays.amend(&device, &target, |stay| stay.refusal = Some(refusal.reason.clone()));
            }
            probed?;
            let _ = respond.send_response(Response::new(()), true);
            return Ok(());
        }
        let (mut visit, body) = (Visit::begin(self, &who, &device, &target), request.into_body());
        visit.stays = stays;
        let relaying = async {
            let route = route()?;
            let _seat = route.take_seat()?;
            let (send, answer) = route.open(&target)?;
            let traffic = [&route.channel.traffic, &visit.traffic];
            let up = pass_on(body, send, &self.backlog, traffic.map(|one| &one.sent));
            let down = async {
                let answer = answer.await?;
                let back = respond.send_response(Response::new(()), false)?;
                pass_on(answer, back, &self.backlog, traffic.map(|one| &one.received)).await
            };
            // A write that fails here is a reset at the far end.
            let mut has_left = false;
            let far = |cause| {
                has_left = matches!(cause, Break::Remote);
                if matches!(cause, Break::Local(_)) { Break::Remote } else { cause }
            };
            let outcome = carry::both_ways(async { up.await.map_err(far) }, down).await;
            outcome.map_err(|cause| match cause {
                Break::Remote if has_left => Break::Local(reset(())),
                cause => cause,
            })
        };
        let outcome = relaying.await;
        match visit.outcome.insert(outcome) {
            Err(Break::Refused(refusal)) => Err(refusal.clone()),
            _ => Ok(()),
        }
    }
}

/// Holds an operator's connection until it ends. Its streams end with it.
pub(super) async fn host(
    gateway: &Arc<Gateway>,
    link: Link,
    peer: Peer,
    is_scoped: bool,
    address: SocketAddr,
) {
    let who = Arc::<str>::from(format!("{}@{address}", peer.name));
    let stays = Arc::new(Stays::new(gateway.annex.clone(), peer.clone(), is_scoped, address));
    let relay = |request, mut respond| {
        let (gateway, who, stays) = (gateway.clone(), who.clone(), stays.clone());
        async move {
            if let Err(refusal) = gateway.relay(&who, Some(&stays), request, &mut respond).await {
                let _ = respond.send_response(refusal.response(), true);
            }
        }
    };
    let dismissed = async {
        let reason = peer::dismissed(gateway.policy.clone(), &peer).await;
        tracing::info!(who = &*who, reason, "operator dismissed");
    };
    let builder = tuned!(h2::server::Builder::new());
    serve(link, &builder, gateway.ping_interval, relay, dismissed).await;
}

/// Answers each stream in a task of its own, until the connection ends, falls silent or is `dismissed`.
pub(super) async fn serve<F: Future<Output = ()> + Send + 'static>(
    link: Link,
    builder: &h2::server::Builder,
    ping_interval: Duration,
    answer: impl Fn(Request<RecvStream>, SendResponse<Chunk>) -> F,
    dismissed: impl Future<Output = ()>,
) {
    let hearing = link.get_ref().0.hearing();
    let handshake = builder.handshake::<_, Chunk>(link);
    let Ok(Ok(mut connection)) = timeout(wire::OPEN_DEADLINE, handshake).await else { return };
    let silenced = hearing.silenced(connection.ping_pong(), || ping_interval);
    let mut streams = JoinSet::new();
    let serving = async {
        while let Some(Ok((request, respond))) = connection.accept().await {
            while streams.try_join_next().is_some() {}
            streams.spawn(answer(request, respond));
        }
    };
    let watching = async {
        tokio::select! {
            () = silenced => {}
            () = dismissed => {}
        }
    };
    if super::drive(serving, watching).await.is_none() {
        // What was sent just before the hang-up may still be on its way to the device.
        streams.detach_all();
    }
}

async fn pass_on(
    from: RecvStream,
    to: SendStream<Chunk>,
    backlog: &Backlog,
    counters: [&Counter; 2],
) -> Result<(), Break> {
    let mut onward = Onward::new(to);
    let outcome = carry::download(from, &mut onward, backlog, counters).await;
    if matches!(outcome, Err(Break::Remote)) {
        // Dropping the stream resets it, which would overtake what came before the break.
        Box::pin(carry::drained(&onward.1)).await;
    }
    outcome
}

/// A stream to write on, and the mark of its chunks.
pub(super) struct Onward(SendStream<Chunk>, Arc<()>);

impl Onward {
    pub(super) fn new(stream: SendStream<Chunk>) -> Self {
        Self(stream, Arc::default())
    }

    /// Ends once nobody reads the stream any more.
    pub(super) async fn abandoned(&mut self) {
        let _ = std::future::poll_fn(|cx| self.0.poll_reset(cx)).await;
    }
}

fn reset<T>(_: T) -> io::Error {
    io::ErrorKind::ConnectionReset.into()
}

impl AsyncWrite for Onward {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let count =
            ready!(carry::poll_room(&mut self.0, bytes.len(), cx)).map_err(reset)?.min(bytes.len());
        let mut chunk = Chunk::from(bytes[..count].to_vec());
        chunk.held = Some((None, self.1.clone()));
        Poll::Ready(self.0.send_data(chunk, false).map(|()| count).map_err(reset))
    }

    /// There is nothing to flush, but this is when a reset would go unnoticed.
    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(if self.0.poll_reset(cx).is_ready() { Err(reset(())) } else { Ok(()) })
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(self.0.send_data(Chunk::default(), true).map_err(reset))
    }
}
