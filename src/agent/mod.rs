//! The device's side. An [`Agent`] is a plain value with no globals, so a process can run many;
//! `daemon` wraps one in a process.

mod audit;
mod commands;
pub mod daemon;
mod delivery;
mod enroll;
mod health;
mod heartbeat;
mod helper;
pub mod host;
mod host_change;
mod import;
mod link;
mod log_keeper;
mod outbox;
mod pace;
mod parcel;
pub(crate) mod plan;
mod preload;
mod privileged;
mod reboot;
mod released;
pub mod runtime;
mod seed;
mod source;
mod status;
pub mod store;
mod systemd;
mod trust;
mod tunnel;
mod upgrade;
mod workloads;

pub use status::Status;

use crate::config::Config;
use crate::protocol::event::Level;
use futures_util::StreamExt;
use futures_util::future::{BoxFuture, join};
use futures_util::stream::FuturesUnordered;
use host::Host;
use runtime::Runtime;
use std::convert::Infallible;
use std::sync::Arc;
use store::{Documents, Store};
use tokio::sync::watch;

/// The config in force. The device id, fleet, state folder and runtime must stay as they were
/// when the agent started; everything else applies as it changes.
pub type LiveConfig = watch::Receiver<Arc<Config>>;

/// Where a device's workloads run, and where it remembers them.
pub struct Platform<R> {
    pub runtime: R,
    pub store: Arc<dyn Store>,
}

pub struct Agent<H, R> {
    pub config: LiveConfig,
    pub host: H,
    /// None for a device that only reports.
    pub platform: Option<Platform<R>>,
    pub status: Status,
}

impl<H: Host, R: Runtime> Agent<H, R> {
    /// Works until `stop` resolves, then says goodbye, and lets the tunnel's visitors finish.
    pub async fn run(self, stop: impl Future<Output = ()>) {
        let Self { config, host, platform, status } = self;
        let version = crate::sys::version();
        status.event(Level::Info, "agent-started", format!("fleet-agent {version} started"));
        status.forget_workloads();
        let (orders, ordered) = watch::channel(workloads::Orders::default());
        let (online, connection) = watch::channel(None);
        let (imports, imported) = watch::channel(None);
        let pace = pace::Pace::new(config.clone());
        let (mut documents, mut supervisor, mut held) = (None, None, Vec::new());
        if let Some(Platform { runtime, store }) = platform {
            let saved = documents.insert(Arc::new(Documents::new(store, status.clone()))).clone();
            let started = workloads::Supervisor::start(
                runtime,
                saved,
                config.clone(),
                status.clone(),
                ordered.clone(),
                delivery::Courier::new(
                    config.clone(),
                    status.clone(),
                    connection.clone(),
                    imported.clone(),
                    pace.clone(),
                ),
                host_change::Client::new(
                    config.clone(),
                    status.clone(),
                    connection.clone(),
                    imported.clone(),
                ),
            );
            (supervisor, held) = (Some(started.0), started.1);
        }
        let guard = trust::Guard::new(
            config.clone(),
            documents.as_ref().and_then(|saved| saved.load(plan::TRUST_DOCUMENT)),
        );
        let commands = commands::Commands::new(
            config.clone(),
            status.clone(),
            guard.clone(),
            supervisor.as_ref().map(workloads::Supervisor::handle),
        );
        let follower = plan::Follower::new(
            config.clone(),
            status.clone(),
            guard.clone(),
            orders,
            documents,
            &std::mem::take(&mut held),
        );
        let intake = supervisor.is_some().then(|| import::Intake {
            config: config.clone(),
            status: status.clone(),
            guard: guard.clone(),
            orders: ordered,
            imports,
        });
        // Until then it has nobody to dial, and only runs what was preloaded.
        let has_enrolled = config.borrow().enroll.is_none();
        let downloader = upgrade::Downloader {
            config: config.clone(),
            status: status.clone(),
            guard,
            readings: follower.readings(),
            pace,
        };
        let heartbeat =
            heartbeat::Heartbeat::new(config.clone(), host, status.clone(), connection.clone());
        let (stopping, stopped) = watch::channel(false);
        let stop = async {
            stop.await;
            stopping.send_replace(true);
        };
        let until_drained =
            join(heartbeat.run(stop), tunnel::keep_up(config.clone(), status.clone(), stopped));
        // Unlike the arms of a `select!`, each of these is polled only when it has been woken itself.
        let mut parts = FuturesUnordered::<BoxFuture<'_, Infallible>>::new();
        parts.push(Box::pin(audit::run(config.clone(), status.clone(), connection.clone())));
        parts.push(Box::pin(commands.run(connection.clone())));
        parts.push(Box::pin(downloader.run(connection.clone())));
        parts.push(Box::pin(follower.run(connection, imported)));
        if let Some((intake, supervisor)) = intake.zip(supervisor) {
            parts.push(Box::pin(intake.run()));
            parts.push(Box::pin(supervisor.run()));
        }
        if has_enrolled {
            parts.push(Box::pin(link::keep_up(config, status, online)));
        }
        tokio::select! {
            Some(never) = parts.next() => match never {},
            _ = until_drained => {}
        }
    }
}
