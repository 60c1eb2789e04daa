//! What `fleetctl serve` runs: the tunnel's gateway, its local listeners, enrolment, and their health.
//! Workloads never depend on it.

mod admission;
mod denied;
mod desk;
mod register;

use crate::config::Stamp;
use crate::control::authority::{CA, GATEWAY, OPERATOR};
use crate::control::identity::register::read_local;
use crate::control::identity::{revocation, server};
use crate::net::expiry::{self, Expiries};
use crate::net::http::{self, ListenAddr};
use crate::protocol::condition::Code;
use crate::protocol::names::{DeviceId, TargetName};
use crate::sys::limits;
use crate::sys::task::Task;
use crate::tunnel::gateway::{self, Gateway};
use anyhow::{Context, Result};
use denied::Denied;
use desk::Desk;
use hyper::StatusCode;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;
use register::Register;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};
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
    /// Where it keeps the revocations that it has seen.
    pub state: PathBuf,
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
        let (denied, denied_reloads) = follow(vec![path(DENIED)], move |files| {
            denied.reload(files[0]);
            Ok(denied.clone())
        })?;
        let register = Arc::new(Register::open(&settings.folder, &settings.state)?);
        let learner = register.clone();
        let (_, revoked_reloads) = follow(vec![path(revocation::FILE)], move |files| {
            read_local(files[0]).map(|revoked| learner.learn(&revoked))
        })?;
        let (policy, policy_updates) = admission::combine(denied, register.revoked.subscribe());
        let desk = Arc::new(Desk {
            folder: settings.folder.clone(),
            register: register.clone(),
            policy: policy.clone(),
            meters: desk::Meters::default(),
        });
        let gateway = Gateway::new(policy, settings.ping_interval, desk.clone());
        let mut tasks = vec![tls_reloads, denied_reloads, revoked_reloads, policy_updates];
        tasks.push(Task::spawn(async move { register.follow().await }));
        tasks.push(Task::spawn(warn_of_expiry(settings.folder.clone())));
        for forward in settings.forwards {
            let listener =
                listen(forward.listen, format!("{}/{}", forward.device, forward.target)).await?;
            tasks.push(Task::spawn(lead(listener, gateway.clone(), forward)));
        }
        if let Some(address) = settings.health {
            let (listener, gateway) = (listen(address, "health endpoint").await?, gateway.clone());
            tasks.push(Task::spawn(async move {
                match http::serve(listener, move |path| health(&gateway, &desk, path)).await {}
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

fn expiries(folder: &Path) -> Expiries {
    let mut ends = Expiries::default();
    ends.set("ca", expiry::of_authorities(&folder.join(CA)));
    for (name, file) in [
        ("gateway", GATEWAY),
        ("nats-server", server::IDENTITY),
        ("nats-cluster", server::CLUSTER_IDENTITY),
        ("operator", OPERATOR),
    ] {
        ends.set(name, expiry::of_chain(&folder.join(file)));
    }
    ends
}

fn expiry_warning(folder: &Path) -> Option<String> {
    let warning = expiries(folder).warning(SystemTime::now())?;
    Some(format!("{}: {warning}", Code::CertificateExpiring.as_str()))
}

async fn warn_of_expiry(folder: PathBuf) {
    loop {
        expiry_warning(&folder).iter().for_each(|warning| tracing::warn!("{warning}"));
        sleep(Duration::from_hours(24)).await;
    }
}

fn health(gateway: &Gateway, desk: &Desk, path: &str) -> http::Response {
    let is_connected = desk.register.target.as_ref().map(|_| desk.register.bucket().is_some());
    match path {
        "/healthz" => http::text(StatusCode::OK, "ok\n"),
        // Tunnels work without NATS, so that is only a warning.
        "/readyz" => {
            let cut_off = (is_connected == Some(false))
                .then(|| format!("{}: no device can enrol", Code::NatsUnreachable.as_str()));
            let warnings = cut_off.into_iter().chain(expiry_warning(&desk.folder));
            http::text(
                StatusCode::OK,
                warnings.fold("ok\n".to_owned(), |page, line| format!("{page}warning {line}\n")),
            )
        }
        "/metrics" => {
            let mut registry = Registry::with_prefix("fleet_hub");
            gateway.register_metrics(&mut registry);
            desk.register_metrics(&mut registry);
            expiries(&desk.folder).register(&mut registry);
            if let Some(up) = is_connected {
                registry.register(
                    "nats_connected",
                    "Whether the NATS connection is up",
                    ConstGauge::new(i64::from(up)),
                );
            }
            http::metrics(&registry)
        }
        _ => http::text(StatusCode::NOT_FOUND, "try /healthz, /readyz or /metrics\n"),
    }
}
