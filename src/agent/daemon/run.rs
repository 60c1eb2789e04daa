//! Runs an agent until a signal stops it, applying reloads on the way.

use super::keeper::{self, Keeper, SETTLE};
use super::reload::Reloader;
use super::{Failure, findings, join, notify};
use crate::agent::host::LinuxHost;
use crate::agent::runtime::Podman;
use crate::agent::{Agent, LiveConfig, Platform, Status, health};
use crate::agent::{parcel, preload};
use crate::config::enroll::Enroll;
use crate::config::{Config, Source};
use crate::net::http::ListenAddr;
use crate::protocol::condition::{Code, HostCode};
use crate::sys::alarm::{self, Alarm};
use crate::sys::pages;
use crate::sys::signals::{Signal, Signals};
use crate::sys::task::Task;
use futures_util::future::OptionFuture;
use std::convert::Infallible;
use std::pin::Pin;
use std::process::ExitCode;
use std::sync::Arc;
use tokio::sync::watch;

pub(super) async fn until_stopped(
    source: Source,
    debug_addr: Option<ListenAddr>,
) -> Result<ExitCode, Failure> {
    let signals = Signals::catch()?;
    let status = Status::default();
    if let Err(error) = keeper::unstash() {
        tracing::warn!("can't put the state back: {error}");
    }
    let (reloader, config) = Reloader::start(source, status.clone())?;
    let _systemd = notify::start(status.clone());
    let _shedding = Task::spawn(pages::keep_shedding());
    let health = Health { flag: debug_addr, status: status.clone(), serving: None };
    let mut daemon = Daemon { signals, reloader, health };
    let mut next = Some(config);
    while let Some(config) = next.take() {
        daemon.health.follow(&config);
        if let Some(settings) = config.enroll.clone() {
            let live = watch::Sender::new(Arc::new(config.clone()));
            next = tokio::select! {
                () = Box::pin(join::keep_trying(&config, &settings, &status)) => match daemon.reloader.reload(&config) {
                    None => daemon.supervise(&live).await,
                    enrolled => enrolled,
                },
                next = daemon.supervise(&live) => next,
                never = Box::pin(run_preloaded(live.subscribe(), &settings, &status)) => match never {},
            };
            continue;
        }
        tracing::info!("device {} of fleet {}", config.device_id, config.fleet);
        let (live, config) = watch::channel(Arc::new(config));
        let (agent, _beside) = equip(config, &status);
        agent.run(Box::pin(async { next = daemon.supervise(&live).await }) as Stop<'_>).await;
    }
    Ok(ExitCode::SUCCESS)
}

/// One type for both callers, so that the binary has one copy of the agent.
type Stop<'a> = Pin<Box<dyn Future<Output = ()> + 'a>>;

/// The agent, and the tasks that must run beside it.
fn equip(live: LiveConfig, status: &Status) -> (Agent<LinuxHost, Podman>, Vec<Task>) {
    let (config, mut beside) = (live.borrow().clone(), Vec::new());
    let platform = config.takes_deployments().then(|| {
        let keeper = Keeper::new(&config);
        beside.push(Task::spawn(findings::publish(&config, status.clone())));
        beside.push(Task::spawn(keeper.clone().run(status.clone())));
        Platform { runtime: Podman::new(&config), store: keeper.state }
    });
    (
        Agent { config: live, host: LinuxHost::new(&config), platform, status: status.clone() },
        beside,
    )
}

/// Runs an imported file's workloads, once there is one, on a device that has not enrolled.
async fn run_preloaded(mut live: LiveConfig, settings: &Enroll, status: &Status) -> Infallible {
    loop {
        let config = live.borrow_and_update().clone();
        let alarm = alarm::on_paths(&[parcel::path(&config)]).and_then(Alarm::new).ok();
        let found = preload::config(&config, settings);
        status.set_host(HostCode::ImportInvalid, "the file", found.as_ref().err().cloned());
        if let Ok(Some(own)) = found {
            let (_live, own) = watch::channel(Arc::new(own));
            let (agent, _beside) = equip(own, status);
            agent.run(Box::pin(async { drop(live.changed().await) }) as Stop<'_>).await;
            continue;
        }
        tokio::select! {
            Some(()) = OptionFuture::from(alarm.as_ref().map(Alarm::rung)) => tokio::time::sleep(SETTLE).await,
            _ = live.changed() => {}
        }
    }
}

struct Daemon {
    signals: Signals,
    reloader: Reloader,
    health: Health,
}

impl Daemon {
    /// Returns when the agent must end: with the config for its successor, or none to exit.
    async fn supervise(&mut self, live: &watch::Sender<Arc<Config>>) -> Option<Config> {
        loop {
            let current = live.borrow().clone();
            let reloaded = tokio::select! {
                signal = self.signals.next() => match signal {
                    Signal::Stop => {
                        notify::stopping();
                        return None;
                    }
                    Signal::Hangup => notify::reloading(|| self.reloader.reload(&current)),
                },
                () = self.reloader.due() => self.reloader.reload(&current),
            };
            match reloaded {
                Some(new) if needs_new_agent(&current, &new) => return Some(new),
                Some(new) => {
                    self.health.follow(&new);
                    live.send_replace(Arc::new(new));
                }
                None => {}
            }
        }
    }
}

fn needs_new_agent(old: &Config, new: &Config) -> bool {
    old.device_id != new.device_id
        || old.enroll != new.enroll
        || old.fleet != new.fleet
        || old.state_dir != new.state_dir
        || old.runtime_enabled != new.runtime_enabled
        || old.takes_deployments() != new.takes_deployments()
        || old.runtime_socket != new.runtime_socket
}

/// The health endpoint, wherever the flag or else the config puts it.
struct Health {
    flag: Option<ListenAddr>,
    status: Status,
    serving: Option<(ListenAddr, Task)>,
}

impl Health {
    fn follow(&mut self, config: &Config) {
        let wanted = self.flag.or(config.health_listen);
        if wanted != self.serving.as_ref().map(|(address, _)| *address) {
            self.serving = None;
            self.status.set(Code::HealthListenFailed, None);
            self.serving =
                wanted.map(|at| (at, Task::spawn(health::serve(at, self.status.clone()))));
        }
    }
}
