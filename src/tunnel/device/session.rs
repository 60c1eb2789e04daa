//! One connection to the gateway, on which the device serves visitors.

use super::{Client, Meters, Targets};
use crate::tunnel::backlog::Backlog;
use crate::tunnel::carry::{self, Break, Lane, Local, Traffic};
use crate::tunnel::chunk::Chunk;
use crate::tunnel::dial::Link;
use crate::tunnel::wire::{self, About, Refusal, tuned};
use h2::RecvStream;
use h2::server::SendResponse;
use hyper::http::{Method, Request, Response, StatusCode};
use prometheus_client::metrics::gauge::Gauge;
use std::future::{poll_fn, ready};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;
use tokio::time::timeout;

/// For readers that are behind: four full windows, which the smallest board can spare.
const BACKLOG_BYTES: usize = 16 << 20;
/// How long visitors get to finish after the device is told to stop.
const DRAIN: Duration = Duration::from_secs(10);
/// On a metered link, so many of each five pings give way to one byte that gets no answer. That is two
/// packets and not three, and keeps NATs and proxies open just as well.
const NUDGES: u32 = 4;

struct Session {
    targets: watch::Receiver<Targets>,
    stop: watch::Receiver<bool>,
    meters: Arc<Meters>,
    lane: Lane,
    quiet_s: Option<u32>,
    nudge: Notify,
}

/// Serves until the connection ends, and gives the reason. After `stop`, it drains first.
pub(super) async fn serve(
    link: Link,
    client: &Client,
    mut stop: watch::Receiver<bool>,
) -> &'static str {
    const LOST: &str = "the connection was lost";
    const SILENT: &str = "the gateway stopped answering";
    let hearing = link.get_ref().0.hearing();
    if client.metered {
        link.get_ref().0.give_up_after(client.ping_interval.max(wire::OPEN_DEADLINE));
    }
    let handshake = tuned!(h2::server::Builder::new()).handshake::<_, Chunk>(link);
    let Ok(Ok(mut connection)) = timeout(wire::OPEN_DEADLINE, handshake).await else { return LOST };
    let lane = Lane::new(Arc::new(Backlog::new(BACKLOG_BYTES)));
    let session = Arc::new(Session {
        targets: client.targets.clone(),
        stop: stop.clone(),
        meters: client.meters.clone(),
        lane,
        quiet_s: client.metered.then_some(client.ping_interval.as_secs() as u32),
        nudge: Notify::new(),
    });
    let (nudges, nudge) = (if client.metered { NUDGES } else { 0 }, || session.nudge.notify_one());
    let silenced =
        hearing.silenced_despite(nudges, nudge, connection.ping_pong(), || client.ping_interval);
    let (mut streams, mut drained) = (JoinSet::new(), pin!(drain_ends(stop.clone())));
    let (mut silenced, mut stopping, mut draining) =
        (pin!(silenced), pin!(stopped(&mut stop)), false);
    loop {
        tokio::select! {
            biased;
            Some(_) = streams.join_next() => {}
            accepted = connection.accept() => match accepted {
                Some(Ok((request, respond))) => drop(streams.spawn(session.clone().answer(request, respond))),
                _ => break,
            },
            () = &mut stopping, if !draining => {
                draining = true;
                connection.graceful_shutdown();
            }
            () = &mut drained => return LOST,
            () = &mut silenced => return SILENT,
        }
    }
    if draining {
        // Some may still be writing out what they have received.
        tokio::select! {
            _ = streams.join_all() => {}
            () = drained => {}
        }
    } else {
        // Those that had finished receiving are whole, and the others learn that they aren't.
        streams.detach_all();
    }
    LOST
}

pub(super) async fn stopped(stop: &mut watch::Receiver<bool>) {
    let _ = stop.wait_for(|stop| *stop).await;
}

async fn drain_ends(mut stop: watch::Receiver<bool>) {
    stopped(&mut stop).await;
    tokio::time::sleep(DRAIN).await;
}

/// Counts a stream for as long as it lives, however it ends.
struct Open<'a>(&'a Gauge);

impl<'a> Open<'a> {
    fn count(gauge: &'a Gauge) -> Self {
        gauge.inc();
        Self(gauge)
    }
}

impl Drop for Open<'_> {
    fn drop(&mut self) {
        self.0.dec();
    }
}

impl Session {
    /// Not `async`, so that the request's head is not kept for the stream's life.
    fn answer(
        self: Arc<Self>,
        request: Request<RecvStream>,
        mut respond: SendResponse<Chunk>,
    ) -> impl Future<Output = ()> {
        enum Asked {
            Visit(Box<str>),
            Probe(Box<str>),
            About,
            Ready,
            Other,
        }
        let name = || request.uri().host().unwrap_or_default().into();
        let asked = match (request.method(), request.uri().path()) {
            (&Method::CONNECT, _) if request.headers().contains_key(wire::PROBE) => {
                Asked::Probe(name())
            }
            (&Method::CONNECT, _) => Asked::Visit(name()),
            (_, wire::ABOUT) => Asked::About,
            (_, wire::READY) => Asked::Ready,
            _ => Asked::Other,
        };
        let body = request.into_body();
        async move {
            let outcome = match asked {
                Asked::Visit(name) => self.visit(&name, body, &mut respond).await,
                Asked::Probe(name) => {
                    self.targets.borrow().find(&name).map(drop).map_err(Break::Refused)
                }
                Asked::About => Box::pin(self.tell_about(&mut respond)).await,
                Asked::Ready => {
                    let targets = self.targets.borrow().clone();
                    Box::pin(targets.try_all()).await.map_err(Break::Refused)
                }
                Asked::Other => {
                    Err(Refusal::new(StatusCode::NOT_IMPLEMENTED, "this agent is too old for that")
                        .into())
                }
            };
            // Where there has been a response already, this does nothing.
            let _ = match outcome {
                Ok(()) => respond.send_response(Response::new(()), true).map(drop),
                Err(Break::Refused(refusal)) => {
                    respond.send_response(refusal.response(), true).map(drop)
                }
                Err(cause) => return tracing::debug!("a tunnel stream ended early: {cause}"),
            };
        }
    }

    async fn visit(
        &self,
        name: &str,
        body: RecvStream,
        respond: &mut SendResponse<Chunk>,
    ) -> Result<(), Break> {
        let target = self.targets.borrow().find(name);
        let socket = async { Box::pin(target?.connect(name)).await }
            .await
            .inspect_err(|_| _ = self.meters.refused.inc())?;
        let send = respond.send_response(Response::new(()), false)?;
        self.meters.streams.inc();
        let _open = Open::count(&self.meters.open);
        let own = Traffic::default();
        let outcome = Local::new(socket)
            .carry(send, ready(Ok(body)), &self.lane, [&self.meters.traffic, &own])
            .await;
        if let Err(cause @ Break::Stalled) = &outcome {
            tracing::warn!("a stream to {name} was reset: {cause}");
        }
        tracing::debug!(
            "tunnel stream to {name}: {} bytes in, {} out",
            own.received.get(),
            own.sent.get()
        );
        outcome
    }

    async fn tell_about(&self, respond: &mut SendResponse<Chunk>) -> Result<(), Break> {
        let mut send = respond.send_response(Response::new(()), false)?;
        let (mut targets, mut stop, mut told) = (self.targets.clone(), self.stop.clone(), None);
        loop {
            let about = About {
                version: crate::sys::version().into(),
                targets: targets.borrow_and_update().names(),
                quiet_s: self.quiet_s,
            };
            if told.as_ref() != Some(&about) {
                poll_fn(|cx| carry::poll_room(&mut send, 1, cx)).await?;
                send.send_data(
                    format!("{}\n", serde_json::json!(about)).into_bytes().into(),
                    false,
                )?;
                told = Some(about);
            }
            tokio::select! {
                Ok(()) = targets.changed() => {}
                () = self.nudge.notified() => send.send_data(vec![b' '].into(), false)?,
                () = stopped(&mut stop) => return Ok(send.send_data(Chunk::default(), true)?),
                _ = poll_fn(|cx| send.poll_reset(cx)) => return Err(Break::Remote),
            }
        }
    }
}
