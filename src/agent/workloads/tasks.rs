//! Does a workload's jobs, each in a task of its own, and brings back their news.

use super::images::{Healing, Pull};
use super::probe::Probe;
use super::track::Checkup;
use super::wall_clock::{self, NextRun};
use super::workload::Job;
use super::{Shared, autoscale, locks};
use crate::agent::host_change::Setback;
use crate::agent::runtime::{Fault, Instance, InstanceId, Runtime};
use crate::net::backoff::Backoff;
use crate::protocol::spec::{ImageRef, Port};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::{OwnedSemaphorePermit, mpsc};

/// For a runtime that is down, and for a disk that is full.
pub(super) const RETRY: Backoff =
    Backoff { first: Duration::from_secs(1), cap: Duration::from_secs(30) };

/// The kernel has no way to tell when a port is let go.
const PORTS_EVERY: Duration = Duration::from_secs(3);

pub(super) enum News {
    Fetched(ImageRef, Result<bool, Fault>),
    AwaitsRegistry(ImageRef, bool),
    Healed(ImageRef, Healing),
    Listeners(Vec<Port>, Option<Port>),
    Turn(OwnedSemaphorePermit),
    Checked(InstanceId, u32, Checkup),
    Located(InstanceId, u32, u16, SocketAddr),
    Window(Option<String>),
    Locks,
    Schedule(InstanceId, NextRun, bool),
    HostAsked(Result<(), Setback>),
    Scale(Vec<Instance>, u32, u32),
}

pub(super) async fn work<R: Runtime>(job: Job, shared: Arc<Shared<R>>, news: mpsc::Sender<News>) {
    // The worker outlives its jobs, so sending can't fail.
    let tell = |item| async { drop(news.send(item).await) };
    match job {
        Job::Fetch { instance, limit } => {
            let is_waiting = &|is_waiting| {
                drop(news.try_send(News::AwaitsRegistry(instance.image(), is_waiting)))
            };
            let outcome = shared.fetch(&Pull { instance: &instance, limit, is_waiting }).await;
            tell(News::Fetched(instance.image(), outcome)).await;
        }
        Job::Heal { instance, limit, since } => {
            let outcome =
                shared.heal(&Pull { instance: &instance, limit, is_waiting: &|_| {} }, since).await;
            tell(News::Healed(instance.image(), outcome)).await;
        }
        // What a cut still breaks is mended by the ladder.
        Job::Flush => drop(shared.runtime.flush().await),
        Job::WatchPorts(ports) => loop {
            tell(News::Listeners(ports.clone(), shared.runtime.first_taken(&ports))).await;
            tokio::time::sleep(PORTS_EVERY).await;
        },
        Job::AwaitTurn => {
            if let Ok(turn) = shared.swaps.clone().acquire_owned().await {
                tell(News::Turn(turn)).await;
            }
        }
        Job::Locate { instance, run } => {
            for port in instance.shape.container.tunnel.values().copied() {
                for failures in 0.. {
                    match shared.runtime.reach(&instance, port).await {
                        Ok(reach) => {
                            tell(News::Located(instance.id.clone(), run, port, reach.address))
                                .await;
                            break;
                        }
                        Err(_) => tokio::time::sleep(RETRY.delay(failures)).await,
                    }
                }
            }
        }
        Job::Scale(copies) => {
            while let Some((to, percent)) = autoscale::decide(&shared.runtime, &copies).await {
                tell(News::Scale(copies.clone(), to, percent)).await;
            }
        }
        Job::WatchLocks => loop {
            tell(News::Locks).await;
            tokio::time::sleep(locks::POLL).await;
        },
        Job::Schedule { id, schedule, last } => {
            let tell = |next, is_due| tell(News::Schedule(id.clone(), next, is_due));
            wall_clock::watch_schedule(shared.config.clone(), &schedule, last, tell).await
        }
        Job::ChangeHost(name, ask) => {
            tell(News::HostAsked(shared.host.ask(name.as_str(), ask).await)).await
        }
        Job::WatchWindow => {
            wall_clock::watch_window(shared.config.clone(), |closed| tell(News::Window(closed)))
                .await
        }
        Job::Probe { instance, run, allowance } => {
            let probe = Probe { runtime: &shared.runtime, instance: &instance, allowance };
            probe.run(|checkup| tell(News::Checked(instance.id.clone(), run, checkup))).await;
        }
    }
}
