//! A connection on which the gateway opens streams: a device's own, or one to the hub that has that.

use super::Gateway;
use crate::protocol::names::{DeviceId, TargetName};
use crate::tunnel::carry::{Lane, Traffic};
use crate::tunnel::chunk::Chunk;
use crate::tunnel::wire::{self, Refusal};
use h2::client::SendRequest;
use h2::{RecvStream, SendStream};
use hyper::http::request::Builder;
use hyper::http::{Request, StatusCode};
use std::sync::Arc;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::timeout;

pub(super) struct Channel {
    requests: SendRequest<Chunk>,
    leads_to_hub: bool,
    pub lane: Lane,
    pub traffic: Traffic,
    /// One for each visitor that it still has room for.
    seats: Semaphore,
}

/// The way to one device.
pub(super) struct Route<'a> {
    pub channel: Arc<Channel>,
    pub device: &'a DeviceId,
}

impl Channel {
    pub(super) fn new(
        gateway: &Gateway,
        requests: SendRequest<Chunk>,
        leads_to_hub: bool,
    ) -> Arc<Self> {
        let lane = Lane::new(gateway.backlog.clone());
        let seats = Semaphore::new(Self::size(leads_to_hub));
        Arc::new(Self { requests, leads_to_hub, lane, traffic: Traffic::default(), seats })
    }

    fn size(leads_to_hub: bool) -> usize {
        (if leads_to_hub { wire::MAX_HUB_STREAMS } else { wire::MAX_STREAMS }) as usize
    }

    pub(super) fn streams(&self) -> usize {
        Self::size(self.leads_to_hub) - self.seats.available_permits()
    }

    /// A page of the other hub's own.
    pub(super) async fn get(&self, path: &str) -> Option<RecvStream> {
        let request = get(path).body(()).ok()?;
        let (response, _) = self.requests.clone().send_request(request, true).ok()?;
        Refusal::unless_ok(response.await.ok()?).ok()
    }
}

fn get(path: &str) -> Builder {
    Request::get(format!("https://device{path}"))
}

impl Route<'_> {
    pub(super) fn take_seat(&self) -> Result<SemaphorePermit<'_>, Refusal> {
        self.channel.seats.try_acquire().map_err(|_| {
            let whose = if self.channel.leads_to_hub { "the device's hub" } else { "the device" };
            let reason =
                format_args!("{whose} has {} streams open already", self.channel.streams());
            Refusal::new(StatusCode::TOO_MANY_REQUESTS, reason)
        })
    }

    fn lost(&self) -> Refusal {
        let reason = format_args!("the tunnel to device {} has just ended", self.device);
        Refusal::new(StatusCode::SERVICE_UNAVAILABLE, reason)
    }

    /// Sends the request at once. What follows it needn't wait for the answer.
    fn ask(
        &self,
        mut request: Builder,
        has_body: bool,
    ) -> Result<(SendStream<Chunk>, impl Future<Output = Result<RecvStream, Refusal>>), Refusal>
    {
        if self.channel.leads_to_hub {
            request = request.header(wire::WHOSE, self.device.as_str());
        }
        let request =
            request.body(()).map_err(|error| Refusal::new(StatusCode::BAD_REQUEST, error))?;
        let sent = self.channel.requests.clone().send_request(request, !has_body);
        let (response, send) = sent.map_err(|_| self.lost())?;
        Ok((send, async move {
            let response = timeout(wire::OPEN_DEADLINE, response).await.map_err(|_| {
                let reason = format_args!("device {} does not answer", self.device);
                Refusal::new(StatusCode::GATEWAY_TIMEOUT, reason)
            })?;
            Refusal::unless_ok(response.map_err(|_| self.lost())?)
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
        let request = Request::connect(target.as_str()).header(wire::PROBE, "1");
        self.ask(request, false)?.1.await.map(drop)
    }

    pub(super) async fn get(&self, path: &str) -> Result<RecvStream, Refusal> {
        self.ask(get(path), false)?.1.await
    }
}

impl Gateway {
    /// By the device's newest session, on whichever hub. An older one may be dead without anyone knowing.
    pub(super) fn route<'a>(&self, device: &'a DeviceId) -> Result<Route<'a>, Refusal> {
        let sessions =
            self.peer_hubs.newest(device).into_iter().chain(self.sessions.newest(device));
        Self::by(sessions.max_by_key(|(since, _)| *since).map(|(_, channel)| channel), device)
    }

    /// By a session on this hub. So what another hub asks for can never go round in a circle.
    pub(super) fn own_route<'a>(&self, device: &'a DeviceId) -> Result<Route<'a>, Refusal> {
        Self::by(self.sessions.newest(device).map(|(_, channel)| channel), device)
    }

    fn by(channel: Option<Arc<Channel>>, device: &DeviceId) -> Result<Route<'_>, Refusal> {
        channel.map(|channel| Route { channel, device }).ok_or_else(|| {
            let reason = format_args!("device {device} is not connected to the gateway");
            Refusal::new(StatusCode::SERVICE_UNAVAILABLE, reason)
        })
    }
}
