//! What `fleetctl serve` runs: the tunnel's gateway, its local listeners, and their health.
//! Workloads never depend on it.

mod denied;

use crate::config::Stamp;
use crate::control::authority::{CA, GATEWAY};
use crate::net::http::{self, ListenAddr};
use crate::protocol::names::{DeviceId, TargetName};
use crate::sys::limits;
use crate::sys::task::Task;
use crate::tunnel::gateway::{self, Gateway, Policy};
use anyhow::{Context, Result};
use denied::Denied;
use hyper::StatusCode;
use prometheus_client::registry::Registry;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

pub const DENIED: &str = "denied";
/// A little longer than a device's, so that an idle tunnel carries only the device's pings.
pub const PING_INTERVAL: Duration = Duration::from_secs(45);
const DRAIN: Duration = Duration::from_secs(5);
/// A change must rest this long, since half of a file can be valid too.
const SETTLE: Duration = Duration::from_millis(250);

/// A local listener that leads to a device's target.
#[derive(Debug, Clone)]
pub struct Forward {
    pub listen: ListenAddr,
    pub device: DeviceId,
    pub target: TargetName,
}

pub struct Settings {
    pub gateway: ListenAddr,
    /// Holds the gateway's identity, the authority's certificate, and perhaps a list of the denied.
    pub folder: PathBuf,
    pub forwards: Vec<Forward>,
    pub health: Option<ListenAddr>,
    pub ping_interval: Duration,
}

pub struct Hub {
    gateway: Arc<Gateway>,
    _tasks: Vec<Task>,
}

async fn listen(address: ListenAddr, what: impl Display) -> Result<TcpListener> {
    let listener = http::listen_for_visitors(address)
        .await
        .with_context(|| format!("can't listen on {address}"))?;
    tracing::info!("{what} on {}", listener.local_addr()?);
    Ok(listener)
}

impl Hub {
    pub async fn start(settings: Settings) -> Result<Self> {
        limits::allow_many_files();
        let path = |name| settings.folder.join(name);
        let (tls, tls_reloads) = follow(vec![path(GATEWAY), path(CA)], |files| {
            Ok(gateway::tls_config(files[0], files[1])?)
        })?;
        let mut denied = Denied::default();
        let (policy, policy_reloads) = follow(vec![path(DENIED)], move |files| {
            denied.reload(files[0]);
            Ok(Box::new(denied.clone()) as Box<dyn Policy>)
        })?;
        let gateway = Gateway::new(policy, settings.ping_interval);
        let mut tasks = vec![tls_reloads, policy_reloads];
        for forward in settings.forwards {
            let listener =
                listen(forward.listen, format!("{}/{}", forward.device, forward.target)).await?;
            tasks.push(Task::spawn(lead(listener, gateway.clone(), forward)));
        }
        if let Some(address) = settings.health {
            let (listener, gateway) = (listen(address, "health endpoint").await?, gateway.clone());
            tasks.push(Task::spawn(async move {
                match http::serve(listener, move |path| health(&gateway, path)).await {}
            }));
        }
        let listener = listen(settings.gateway, "gateway").await?;
        let serving = gateway.clone().serve(listener, tls);
        tasks.push(Task::spawn(async { match serving.await {} }));
        Ok(Self { gateway, _tasks: tasks })
    }

    /// Gives the visitors a moment to finish.
    pub async fn stop(self) {
        let deadline = Instant::now() + DRAIN;
        while self.gateway.open_streams() > 0 && Instant::now() < deadline {
            sleep(Duration::from_millis(50)).await;
        }
        let gateway = self.gateway.clone();
        drop(self);
        // Those that were cut off write their audit lines as their tasks end.
        while gateway.open_streams() > 0 && Instant::now() < deadline + DRAIN {
            sleep(Duration::from_millis(10)).await;
        }
    }
}

/// What `read` makes of some files, kept current. A bad edit is reported, and the old value stays.
fn follow<T: Send + Sync + 'static>(
    files: Vec<PathBuf>,
    mut read: impl FnMut(&[&Path]) -> Result<T> + Send + 'static,
) -> Result<(watch::Receiver<T>, Task)> {
    let mut stamp = Stamp::of(&files);
    let (sender, receiver) =
        watch::channel(read(&files.iter().map(PathBuf::as_path).collect::<Vec<_>>())?);
    let reloads = Task::spawn(async move {
        let files: Vec<&Path> = files.iter().map(PathBuf::as_path).collect();
        loop {
            stamp.outdated(&files).await;
            sleep(SETTLE).await;
            stamp = Stamp::of(&files);
            match read(&files) {
                Ok(value) => {
                    sender.send_replace(value);
                    tracing::info!("applied {}", files[0].display());
                }
                Err(error) => tracing::warn!("keeping the old settings: {error}"),
            }
        }
    });
    Ok((receiver, reloads))
}

async fn lead(listener: TcpListener, gateway: Arc<Gateway>, forward: Forward) {
    let (forward, mut visitors) = (Arc::new(forward), JoinSet::new());
    loop {
        let (socket, from) = http::accept(&listener).await;
        while visitors.try_join_next().is_some() {}
        let (gateway, forward) = (gateway.clone(), forward.clone());
        visitors.spawn(async move {
            gateway.forward(socket, &from, &forward.device, &forward.target).await
        });
    }
}

fn health(gateway: &Gateway, path: &str) -> http::Response {
    match path {
        "/healthz" | "/readyz" => http::text(StatusCode::OK, "ok\n"),
        "/metrics" => {
            let mut registry = Registry::with_prefix("fleet_hub");
            gateway.register_metrics(&mut registry);
            http::metrics(&registry)
        }
        _ => http::text(StatusCode::NOT_FOUND, "try /healthz, /readyz or /metrics\n"),
    }
}
