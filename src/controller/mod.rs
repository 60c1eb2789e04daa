//! What `fleetctl controller` runs. `fleet` follows NATS and drives rollouts, `devices` mirrors that
//! into Kubernetes, and `deployments` turns resources into calls of `control::ops`. The copy that holds
//! the `lease` runs them all in one future, so losing it stops every write at once.

mod api;
mod deployments;
mod devices;
mod fleet;
mod lease;
mod vitals;

use crate::control::deployment::owners::Owner;
use crate::control::store::target::Target;
use crate::net::http::{self, ListenAddr};
use crate::sys::task::Task;
use anyhow::{Context, Result};
use api::Cluster;
use deployments::Deployments;
use devices::Mirror;
use fleet::Follower;
use lease::Lease;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use vitals::Vitals;

const STANDBY_PAUSE: Duration = Duration::from_secs(2);
/// For each of the steps before it exits.
const PARTING: Duration = Duration::from_secs(5);

pub(crate) struct Settings {
    pub target: Target,
    /// None serves all of them.
    pub namespace: Option<String>,
    pub lease_namespace: Option<String>,
    /// A resource owns its deployment as `OWNER/NAMESPACE/NAME`.
    pub owner: Owner,
    pub insecure_registries: Vec<String>,
    pub health: Option<ListenAddr>,
}

impl Settings {
    /// What the owners of its deployments start with.
    fn owner_prefix(&self) -> String {
        let namespace = self.namespace.as_ref().map(|name| format!("{name}/"));
        format!("{}/{}", self.owner, namespace.unwrap_or_default())
    }
}

/// Runs until `stop` completes. It outlasts the loss of NATS and of the API server.
pub(crate) async fn run(settings: Settings, stop: impl Future<Output = ()>) -> Result<()> {
    let vitals = Arc::new(Vitals::default());
    let cluster = Cluster::connect(vitals.clone()).await?;
    let mut _health = None;
    if let Some(address) = settings.health {
        let listener =
            address.bind().await.with_context(|| format!("can't listen on {address}"))?;
        let pages = http::serve(listener, move |path| vitals.answer(path));
        _health = Some(Task::spawn(async { match pages.await {} }));
    }
    let home = settings.lease_namespace.as_ref().or(settings.namespace.as_ref());
    let mut lease = Lease::new(&cluster, home.map(String::as_str));
    tokio::select! {
        () = stop => {}
        never = take_turns(&settings, &cluster, &mut lease) => match never {},
    }
    // If its own namespace is being deleted, no copy will be left to do this.
    let _ = timeout(PARTING, deployments::release_doomed(&settings, &cluster)).await;
    let _ = timeout(PARTING, lease.give_up()).await;
    Ok(())
}

async fn take_turns(settings: &Settings, cluster: &Cluster, lease: &mut Lease<'_>) -> Infallible {
    loop {
        match lease.take().await {
            Ok(None) => {}
            Ok(Some(taken)) => {
                let scope = settings.namespace.as_ref().map(|name| format!("the namespace {name}"));
                let scope = scope.unwrap_or("all namespaces".into());
                tracing::info!("leading, for fleet {} and {scope}", settings.target.fleet);
                cluster.vitals.set_leading(true);
                tokio::select! {
                    biased;
                    () = lease.keep(taken) => tracing::warn!("no longer leading"),
                    never = lead(settings, cluster) => match never {},
                }
                cluster.vitals.set_leading(false);
            }
            // No Lease can be made in a namespace that is being deleted.
            Err(_) => drop(deployments::release_doomed(settings, cluster).await),
        }
        sleep(STANDBY_PAUSE).await;
    }
}

async fn lead(settings: &Settings, cluster: &Cluster) -> Infallible {
    let mirror = Mirror::new(cluster, &settings.target.fleet);
    let (readings, reading) = watch::channel(Ok(None));
    let follower = Follower { settings, vitals: &cluster.vitals, mirror: &mirror, readings };
    let deployments = Deployments::new(settings, cluster, reading);
    tokio::select! {
        never = follower.run() => never,
        never = mirror.run() => never,
        never = deployments.run() => never,
    }
}
