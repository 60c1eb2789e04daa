//! The hub's side towards devices: the tunnel's gateway, its local listeners, and enrolment.

mod admission;
mod callout;
pub(super) mod denied;
mod enroll;
pub(super) mod forward;
pub(super) mod listeners;
mod provider_keys;
mod recorder;
mod revocations;
mod stays;

use super::files::Files;
use crate::control::identity::authority::{CA, GATEWAY, OPERATOR};
use crate::control::identity::callout::SETTINGS;
use crate::control::identity::register::read_local;
use crate::control::identity::{revocation, server};
use crate::control::store::target::Target;
use crate::net::address::HostPort;
use crate::net::expiry::{self, Expiries};
use crate::net::http::ListenAddr;
use crate::protocol::condition::Code;
use crate::sys::task::Task;
use crate::tunnel::gateway::{self, Gateway, HubIdentity};
use anyhow::Result;
use denied::{DENIED, Denied};
use enroll::Enrolment;
use forward::{Forward, lead, listen};
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;
use revocations::Revocations;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};
use tokio::time::sleep;

pub struct GateSettings {
    pub listen: ListenAddr,
    /// Holds the gateway's identity, the authority's certificate, and perhaps a list of the denied.
    pub folder: PathBuf,
    /// Where it keeps the revocations that it has seen.
    pub state: PathBuf,
    pub forwards: Vec<Forward>,
    pub ping_interval: Duration,
}

#[derive(Clone)]
pub(super) struct GatewayService {
    pub gateway: Arc<Gateway>,
    enrolment: Arc<Enrolment>,
    callout: callout::Current,
}

impl GatewayService {
    pub(super) async fn start(
        settings: GateSettings,
        peer_hubs: Vec<HostPort>,
        files: &Files,
        tasks: &mut Vec<Task>,
    ) -> Result<Self> {
        let path = |name| settings.folder.join(name);
        let takes_hubs = !peer_hubs.is_empty();
        let (tls, tls_reloads) = files.follow(vec![path(GATEWAY), path(CA)], move |files| {
            Ok(gateway::tls_config_with(files[0], files[1], takes_hubs)?)
        })?;
        let mut denied = Denied::default();
        let (denied, denied_reloads) = files.follow(vec![path(DENIED)], move |files| {
            denied.reload(files[0]);
            Ok(denied.clone())
        })?;
        let revocations = Arc::new(Revocations::open(&settings.folder, &settings.state)?);
        let from_file = revocations.clone();
        let (_, revoked_reloads) = files.follow(vec![path(revocation::FILE)], move |files| {
            read_local(files[0]).map(|revoked| from_file.learn(&revoked))
        })?;
        let (policy, policy_updates) = admission::combine(denied, revocations.revoked.subscribe());
        let (recorder, recording) = recorder::Recorder::start(revocations.target.clone());
        let enrolment = Arc::new(Enrolment {
            recorder,
            folder: settings.folder.clone(),
            revocations: revocations.clone(),
            policy: policy.clone(),
            meters: enroll::Meters::default(),
        });
        let (admitting, state) = (enrolment.clone(), settings.state.clone());
        let (callout, callout_reloads) = files
            .follow(vec![path(SETTINGS)], move |_| callout::Callout::open(&admitting, &state))?;
        tasks.extend([callout_reloads, Task::spawn(callout::serve(callout.clone()))]);
        let gateway = Gateway::new(policy, settings.ping_interval, enrolment.clone());
        tasks.extend([tls_reloads, denied_reloads, revoked_reloads, policy_updates, recording]);
        tasks.push(Task::spawn(async move { revocations.follow().await }));
        tasks.push(Task::spawn(warn_of_expiry(settings.folder.clone())));
        if takes_hubs {
            let (identity, reloads) =
                files.follow(vec![path(GATEWAY)], |files| Ok(HubIdentity::read(files[0])?))?;
            tasks.extend(gateway.join_hubs(peer_hubs, identity).into_iter().chain([reloads]));
        }
        for forward in settings.forwards {
            let listener =
                listen(forward.listen, format!("{}/{}", forward.device, forward.target)).await?;
            tasks.push(Task::spawn(lead(listener, gateway.clone(), forward)));
        }
        let serving = gateway.clone().serve(listen(settings.listen, "gateway").await?, tls);
        tasks.push(Task::spawn(async { match serving.await {} }));
        Ok(Self { gateway, enrolment, callout })
    }

    /// The fleet that the folder gives the hub a login to.
    pub(super) fn target(&self) -> Option<&Target> {
        self.enrolment.revocations.target.as_ref()
    }

    fn is_connected(&self) -> Option<bool> {
        self.target().map(|_| self.enrolment.revocations.bucket().is_some())
    }

    /// A gateway that has never reached its NATS is used for tunnels alone, and has nothing to follow.
    pub(super) fn doubt(&self) -> Option<String> {
        let has_lost =
            self.is_connected() == Some(false) && self.enrolment.revocations.was_followed();
        has_lost.then(|| format!("{}: no new revocation is seen", Code::NatsUnreachable.as_str()))
    }

    pub(super) fn warnings(&self) -> impl Iterator<Item = String> {
        let cut_off = (self.is_connected() == Some(false))
            .then(|| format!("{}: no device can enrol", Code::NatsUnreachable.as_str()));
        let oidc = self.callout.borrow().as_ref().and_then(|callout| callout.warning());
        let own = cut_off.into_iter().chain(expiry_warning(&self.enrolment.folder)).chain(oidc);
        own.chain(self.gateway.hub_warnings())
    }

    pub(super) fn register_metrics(&self, registry: &mut Registry) {
        self.gateway.register_metrics(registry);
        self.enrolment.register_metrics(registry);
        expiries(&self.enrolment.folder).register(registry);
        if let Some(up) = self.is_connected() {
            registry.register(
                "nats_connected",
                "Whether the NATS connection is up",
                ConstGauge::new(i64::from(up)),
            );
        }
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
        if let Some(warning) = expiry_warning(&folder) {
            tracing::warn!("{warning}");
        }
        sleep(Duration::from_hours(24)).await;
    }
}
