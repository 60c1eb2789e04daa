//! Health checks for one run of one container. podman's own would need systemd timers.

use super::track::Checkup;
use crate::agent::runtime::{Fault, Instance, Reach, Runtime};
use crate::net::backoff::Backoff;
use crate::net::http_client;
use crate::protocol::spec::Health;
use crate::sys::text;
use bytes::Bytes;
use hyper::Request;
use hyper::header::{CONNECTION, HOST, USER_AGENT};
use std::io;
use std::time::Duration;
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout};

/// Until the first pass, checks come quickly, so that dependents needn't wait out an interval.
const EAGER: Backoff = Backoff { first: Duration::from_millis(100), cap: Duration::from_secs(2) };
/// How long a proxy gets to hang up, as it does when nothing listens behind it.
const PROXY_HANG_UP: Duration = Duration::from_millis(80);

pub(super) struct Probe<'a, R> {
    pub runtime: &'a R,
    pub instance: &'a Instance,
    /// How long the first pass may take.
    pub allowance: Duration,
}

impl<R: Runtime> Probe<'_, R> {
    /// Checks until the container is unhealthy, and tells of each change.
    pub(super) async fn run<F: Future<Output = ()>>(self, tell: impl Fn(Checkup) -> F) {
        let Some(health) = &self.instance.shape.container.health else { return };
        let (started, mut reach) = (Instant::now(), None);
        let (mut checkup, mut failures) = (Checkup::Starting, 0u32);
        loop {
            let next = match self.once(health, &mut reach).await {
                // That podman is down says nothing about the container.
                Err(Fault::Down(_)) => checkup.clone(),
                Ok(()) => Checkup::Healthy,
                Err(cause) => {
                    failures = failures.saturating_add(1);
                    match checkup {
                        Checkup::Starting if started.elapsed() < self.allowance => {
                            Checkup::Starting
                        }
                        _ if failures >= health.retries() => Checkup::Unhealthy(cause.to_string()),
                        Checkup::Starting => Checkup::Starting,
                        _ => Checkup::Failing,
                    }
                }
            };
            if next != checkup {
                tell(next.clone()).await;
            }
            checkup = next;
            match checkup {
                Checkup::Unhealthy(_) => return,
                Checkup::Starting => sleep(EAGER.ceiling(failures).min(health.interval())).await,
                Checkup::Failing => sleep(health.interval()).await,
                Checkup::Healthy => {
                    failures = 0;
                    sleep(health.interval()).await;
                }
            }
        }
    }

    async fn once(&self, health: &Health, reach: &mut Option<Reach>) -> Result<(), Fault> {
        let late = format!("no answer in {}", humantime::format_duration(health.timeout()));
        let Some(port) = health.port.or(health.tcp) else { return self.exec(health, &late).await };
        let known = match *reach {
            Some(known) => known,
            None => self.runtime.reach(self.instance, port).await?,
        };
        let cause =
            match timeout(health.timeout(), knock(known, port, health.http.as_deref())).await {
                Ok(Ok(())) => {
                    // Only a failure makes us ask again: someone may have restarted the container.
                    *reach = Some(known);
                    return Ok(());
                }
                Ok(Err(error)) => text::chain(&error),
                Err(_) => late,
            };
        *reach = None;
        Err(Fault::Release(match &health.http {
            Some(path) => format!("GET {} on port {port}: {cause}", text::shorten(path, 80)),
            None => format!("port {port}: {cause}"),
        }))
    }

    async fn exec(&self, health: &Health, late: &str) -> Result<(), Fault> {
        match timeout(health.timeout(), self.runtime.check(&self.instance.id)).await {
            Ok(Ok(true)) => Ok(()),
            Ok(Ok(false)) => Err(Fault::Release("its check's command failed".into())),
            Ok(Err(fault)) => Err(fault),
            Err(_) => {
                // Tells a hung podman from a hung command.
                self.runtime.has_image(&self.instance.image()).await?;
                Err(Fault::Release(format!("its check's command gave {late}")))
            }
        }
    }
}

async fn knock(reach: Reach, port: u16, path: Option<&str>) -> io::Result<()> {
    let mut socket = TcpStream::connect(reach.address).await?;
    let Some(path) = path else {
        let hung_up = reach.proxied
            && matches!(timeout(PROXY_HANG_UP, socket.read(&mut [0])).await, Ok(Ok(0) | Err(_)));
        return if hung_up { Err(io::ErrorKind::ConnectionRefused.into()) } else { Ok(()) };
    };
    let request = Request::get(path).header(HOST, format!("localhost:{port}"));
    let request = request.header(USER_AGENT, "fleet-agent").header(CONNECTION, "close");
    let mut reply =
        http_client::send(socket, request.body(Bytes::new()).map_err(io::Error::other)?).await?;
    let status = reply.status;
    // Closing with an answer unread resets the connection, which servers log as an error.
    let _ = timeout(PROXY_HANG_UP, async { while let Ok(Some(_)) = reply.chunk().await {} }).await;
    match status.is_success() || status.is_redirection() {
        true => Ok(()),
        false => Err(io::Error::other(format!("answered {status}"))),
    }
}
