//! What `fleetctl serve` runs. `gateway` faces the devices, `cache` follows the fleet, `discovery`
//! works out which services are reachable, and `web` serves that. Workloads never depend on any of it.

mod cache;
mod discovery;
mod files;
mod gateway;
mod web;

pub use gateway::GateSettings;
pub use gateway::denied::DENIED;
pub use gateway::forward::Forward;

use crate::control::store::target::Target;
use crate::net::address::HostPort;
use crate::net::http::{self, ListenAddr};
use crate::sys::limits;
use crate::sys::secret::Secret;
use crate::sys::task::Task;
use crate::tunnel::gateway::Gateway;
use anyhow::{Context, Result};
use cache::FleetCache;
use files::Files;
use gateway::GatewayService;
use gateway::forward::listen;
use gateway::listeners::Listeners;
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::{Instant, sleep};
use web::Guard;
use web::health::HealthPages;

/// A little longer than a device's, so that an idle tunnel carries only the device's pings.
pub const PING_INTERVAL: Duration = Duration::from_secs(45);
const DRAIN: Duration = Duration::from_secs(5);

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

/// Those that came after [`Settings`] was fixed.
#[derive(Default)]
pub(crate) struct MoreSettings {
    /// The web listener's token is whatever this holds at the time.
    pub token_file: Option<PathBuf>,
    /// The gateways of the fleet's other hubs.
    pub peer_hubs: Vec<HostPort>,
}

pub struct Hub {
    gateway: Option<Arc<Gateway>>,
    _tasks: Vec<Task>,
}

impl Hub {
    pub async fn start(settings: Settings) -> Result<Self> {
        Self::start_with(settings, MoreSettings::default()).await
    }

    pub(crate) async fn start_with(settings: Settings, more: MoreSettings) -> Result<Self> {
        limits::allow_many_files();
        let mut tasks = Vec::new();
        let mut health = HealthPages { gateway: None, cache: None, files: Files::default() };
        let mut web = settings
            .web
            .map(|web| Guard::new(web.listen, web.token.as_ref()).map(|guard| (web, guard)))
            .transpose()?;
        if let (Some((_, guard)), Some(path)) = (&mut web, more.token_file) {
            tasks.push(guard.follow(path, &health.files)?);
        }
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
            health.gateway =
                Some(GatewayService::start(gate, more.peer_hubs, &health.files, &mut tasks).await?);
        }
        let gateway = health.gateway.as_ref().map(|gate| gate.gateway.clone());
        if let Some((listener, WebSettings { target, service_host, .. }, guard)) = web {
            let target = health
                .gateway
                .as_ref()
                .and_then(GatewayService::target)
                .cloned()
                .map_or(target, Ok)?;
            let listeners =
                gateway.clone().map(|gateway| Listeners::new(gateway, service_host)).transpose();
            let (cache, following) = FleetCache::start(
                target,
                listeners.with_context(|| format!("can't listen on {service_host}"))?,
            );
            health.cache = Some(cache.clone());
            let serving = web::serve(listener, web::routes(cache, guard, health.clone()));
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
