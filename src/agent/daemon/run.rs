//! Runs an agent until a signal stops it, applying reloads on the way.

use super::keeper::{self, Keeper};
use super::reload::Reloader;
use super::{Failure, findings, join, notify};
use crate::agent::host::LinuxHost;
use crate::agent::runtime::Podman;
use crate::agent::{Agent, Platform, Status, health};
use crate::config::{Config, Source};
use crate::net::http::ListenAddr;
use crate::protocol::condition::Code;
use crate::sys::signals::{Signal, Signals};
use crate::sys::task::Task;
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
            };
            continue;
        }
        tracing::info!("device {} of fleet {}", config.device_id, config.fleet);
        let host = LinuxHost::new(&config);
        let mut beside = Vec::new();
        let platform = config.runtime_enabled.then(|| {
            let keeper = Keeper::new(&config);
            beside.push(Task::spawn(findings::publish(&config, status.clone())));
            beside.push(Task::spawn(keeper.clone().run(status.clone())));
            Platform { runtime: Podman::new(&config), store: keeper.state }
        });
        let (live, config) = watch::channel(Arc::new(config));
        let agent = Agent { config, host, platform, status: status.clone() };
        agent.run(async { next = daemon.supervise(&live).await }).await;
    }
    Ok(ExitCode::SUCCESS)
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
