//! Notices that containers have changed, and whether the runtime is there at all.
//!
//! What the runtime tells of is only a wake-up. A rare listing backs that up, for what ends no
//! process, such as a pause.

use super::Shared;
use crate::agent::runtime::{ObservedContainer, Runtime};
use crate::net::backoff::{Backoff, jitter};
use crate::protocol::condition::Code;
use crate::protocol::names::DeploymentName;
use std::collections::BTreeSet;
use std::convert::Infallible;
use std::time::Duration;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

const RETRY: Backoff = Backoff { first: Duration::from_millis(500), cap: Duration::from_secs(15) };

pub(super) struct RuntimeWatcher<'a, R> {
    pub shared: &'a Shared<R>,
    /// The deployments that have a worker.
    pub working: watch::Receiver<BTreeSet<DeploymentName>>,
    /// Those whose containers may have changed, for the supervisor to take.
    pub stirred: &'a watch::Sender<BTreeSet<DeploymentName>>,
}

impl<R: Runtime> RuntimeWatcher<'_, R> {
    pub(super) async fn run(self) -> Infallible {
        tokio::select! {
            never = self.list_for_ever() => never,
            never = self.follow_events() => never,
        }
    }

    fn stir(&self, names: impl IntoIterator<Item = DeploymentName>) {
        self.stirred.send_modify(|stirred| stirred.extend(names));
    }

    /// Each listing wakes a socket-activated podman, which costs as much as minutes of the agent.
    fn period(&self) -> Duration {
        let heartbeat = self.shared.config.borrow().heartbeat_interval;
        let beats = if self.working.borrow().is_empty() { 20 } else { 40 };
        jitter((heartbeat * beats).clamp(Duration::from_secs(5), Duration::from_hours(1)))
    }

    async fn list_for_ever(&self) -> Infallible {
        let (mut before, mut failures): (Vec<ObservedContainer>, u32) = (Vec::new(), 0);
        loop {
            let listing = self.shared.runtime.list(None).await;
            self.shared
                .status
                .set(Code::RuntimeUnavailable, listing.as_ref().err().map(ToString::to_string));
            if listing.is_ok() != (failures == 0) {
                self.stir(self.working.borrow().clone());
            }
            let pause = match listing {
                Ok(now) => {
                    let changed = now.iter().filter(|one| !before.contains(one));
                    let changed = changed.chain(before.iter().filter(|one| !now.contains(one)));
                    self.stir(changed.map(|one| one.id.deployment.clone()));
                    (before, failures) = (now, 0);
                    self.period()
                }
                Err(_) => {
                    failures = failures.saturating_add(1);
                    RETRY.delay(failures - 1)
                }
            };
            tokio::select! {
                () = sleep(pause) => {}
                () = self.shared.doubt.notified(), if failures == 0 => {}
            }
        }
    }

    /// That may keep podman's service in memory, so it is done only while it is of use.
    async fn follow_events(&self) -> Infallible {
        let (mut working, mut failures) = (self.working.clone(), 0u32);
        loop {
            let _ = working.wait_for(|names| !names.is_empty()).await;
            let opened = Instant::now();
            let events = self.shared.runtime.watch(|changed| match changed {
                Some(name) => self.stir([name]),
                None => self.shared.doubt.notify_one(),
            });
            tokio::select! {
                _ = events => {}
                _ = working.wait_for(BTreeSet::is_empty) => continue,
            }
            // The listing finds out why.
            if failures == 0 || opened.elapsed() > RETRY.cap {
                failures = 0;
                self.shared.doubt.notify_one();
            }
            sleep(RETRY.delay(failures)).await;
            failures = failures.saturating_add(1);
        }
    }
}
