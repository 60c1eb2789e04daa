//! What `fleetctl serve` runs: the `gate` for devices, the `web` for proxies and people, and their
//! health. Workloads never depend on it.

mod admission;
mod catalogue;
mod denied;
mod desk;
mod gate;
mod inlets;
mod lookout;
mod register;
mod web;

pub use gate::GateSettings;

use crate::control::Target;
use crate::net::http::{self, ListenAddr};
use crate::protocol::names::{DeviceId, TargetName};
use crate::sys::limits;
use crate::sys::secret::Secret;
use crate::sys::task::Task;
use crate::tunnel::gateway::Gateway;
use anyhow::{Context, Result};
use gate::Gate;
use hyper::StatusCode;
use inlets::Inlets;
use lookout::Lookout;
use prometheus_client::registry::Registry;
use std::fmt::Display;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};
use web::{Guard, Web};

pub const DENIED: &str = "denied";
/// A little longer than a device's, so that an idle tunnel carries only the device's pings.
pub const PING_INTERVAL: Duration = Duration::from_secs(45);
const DRAIN: Duration = Duration::from_secs(5);

/// A local listener that leads to a device's target.
#[derive(Debug, Clone)]
pub struct Forward {
    pub listen: ListenAddr,
    pub device: DeviceId,
    pub target: TargetName,
}

pub struct WebSettings {
    pub listen: ListenAddr,
    pub token: Option<Secret>,
    /// The fleet to show, unless the gate's folder has a login for the hub.
    pub target: Result<Target>,
    /// Where the listeners for services that go through the tunnel are.
    pub service_host: IpAddr,
}

pub struct Settings {
    pub gate: Option<GateSettings>,
    pub web: Option<WebSettings>,
    pub health: Option<ListenAddr>,
}

pub struct Hub {
    gateway: Option<Arc<Gateway>>,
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
        let (mut tasks, mut health) = (Vec::new(), Health { gate: None, lookout: None });
        let web = settings
            .web
            .map(|web| Guard::new(web.listen, web.token.as_ref()).map(|guard| (web, guard)))
            .transpose()?;
        // The gateway comes last, since its line in the log says that all listeners are there.
        let health_listener = match settings.health {
            Some(address) => Some(listen(address, "health endpoint").await?),
            None => None,
        };
        let web = match web {
            Some((web, guard)) => {
                Some((listen(web.listen, "web page and discovery").await?, web, guard))
            }
            None => None,
        };
        if let Some(gate) = settings.gate {
            health.gate = Some(Gate::start(gate, &mut tasks).await?);
        }
        let gateway = health.gate.as_ref().map(|gate| gate.gateway.clone());
        if let Some((listener, WebSettings { target, service_host, .. }, guard)) = web {
            let target = health.gate.as_ref().and_then(Gate::target).cloned().map_or(target, Ok)?;
            let inlets =
                gateway.clone().map(|gateway| Inlets::new(gateway, service_host)).transpose();
            let (lookout, following) = Lookout::start(
                target,
                inlets.with_context(|| format!("can't listen on {service_host}"))?,
            );
            health.lookout = Some(lookout.clone());
            let health = health.clone();
            let serving = Web { lookout, guard, health: Box::new(move |path| health.answer(path)) }
                .serve(listener);
            tasks.extend(
                following.into_iter().chain([Task::spawn(async { match serving.await {} })]),
            );
        }
        if let Some(listener) = health_listener {
            tasks.push(Task::spawn(async move {
                match http::serve(listener, move |path| health.answer(path)).await {}
            }));
        }
        Ok(Self { gateway, _tasks: tasks })
    }

    /// Gives the visitors a moment to finish.
    pub async fn stop(self) {
        let (Some(gateway), deadline) = (self.gateway.clone(), Instant::now() + DRAIN) else {
            return;
        };
        while gateway.open_streams() > 0 && Instant::now() < deadline {
            sleep(Duration::from_millis(50)).await;
        }
        drop(self);
        // Those that were cut off write their audit lines as their tasks end.
        while gateway.open_streams() > 0 && Instant::now() < deadline + DRAIN {
            sleep(Duration::from_millis(10)).await;
        }
    }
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

#[derive(Clone)]
struct Health {
    gate: Option<Gate>,
    lookout: Option<Arc<Lookout>>,
}

impl Health {
    fn answer(&self, path: &str) -> http::Response {
        match path {
            "/healthz" => http::text(StatusCode::OK, "ok\n"),
            "/readyz" => {
                let unread = self.lookout.as_ref().and_then(|lookout| lookout.read(|_| ()).err());
                // A gateway is of use before that, and may be the way to NATS.
                if let Some(cause) = unread.as_ref().filter(|_| self.gate.is_none()) {
                    return http::text(StatusCode::SERVICE_UNAVAILABLE, format!("{cause}\n"));
                }
                let warnings = self.gate.iter().flat_map(Gate::warnings).chain(unread);
                http::text(
                    StatusCode::OK,
                    warnings
                        .fold("ok\n".to_owned(), |page, line| format!("{page}warning {line}\n")),
                )
            }
            "/metrics" => {
                let mut registry = Registry::with_prefix("fleet_hub");
                self.gate.iter().for_each(|gate| gate.register_metrics(&mut registry));
                self.lookout
                    .iter()
                    .for_each(|lookout| web::prometheus::register(lookout, &mut registry));
                http::metrics(registry)
            }
            _ => http::text(StatusCode::NOT_FOUND, "try /healthz, /readyz or /metrics\n"),
        }
    }
}
