//! Keeps this device's containers to its orders. Only downloads, kept logs and changes to the host need
//! NATS, and the rest works the same offline.

mod autoscale;
mod drift;
mod images;
mod locks;
mod logs;
mod order;
mod planner;
mod ports;
mod probe;
mod progress;
mod release;
mod runtime_watcher;
mod surroundings;
mod tasks;
mod track;
mod wall_clock;
mod worker;
mod workload;

pub(super) use autoscale::milli_cores;
pub(super) use order::{Command, Hold, Order, Orders, Stamp, Timing};
pub(super) use release::{HeldSecret, Release};

use super::delivery::Courier;
use super::runtime::{InstanceId, Runtime};
use super::store::Documents;
use super::{LiveConfig, Status, host_change};
use crate::protocol::names::DeploymentName;
use crate::protocol::plan::RECLAIMED;
use crate::sys::gather::Gather;
use crate::sys::task::{self, Task};
use crate::sys::{kernel, random};
use images::Images;
use locks::{Locks, Reach};
use progress::Progress;
use runtime_watcher::RuntimeWatcher;
use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::{Notify, Semaphore, oneshot, watch};
use tokio::task::JoinSet;
use worker::Worker;

const DOCUMENT_PREFIX: &str = "workload.";
/// Of all deployments together. Each request can cost podman a few processes, which a small board feels.
const SWAPS_AT_ONCE: usize = 2;
const CREATIONS_AT_ONCE: usize = 2;
const ACTIONS_AT_ONCE: usize = 4;
/// After this, a reboot that was asked for is taken not to come.
const SHUTDOWN: Duration = Duration::from_mins(5);

pub(super) fn document(name: &DeploymentName) -> String {
    format!("{DOCUMENT_PREFIX}{name}")
}

/// What all workers use.
struct Shared<R> {
    runtime: R,
    documents: Arc<Documents>,
    images: Images,
    courier: Courier,
    status: Status,
    host: host_change::Client,
    locks: Locks,
    /// See `logs`.
    draining: std::sync::Mutex<Vec<Task>>,
    config: LiveConfig,
    orders: watch::Receiver<Orders>,
    boot: String,
    surroundings: surroundings::Surroundings,
    claims: watch::Sender<Arc<ports::Claims>>,
    swaps: Arc<Semaphore>,
    creations: Semaphore,
    actions: Semaphore,
    /// Asks for the runtime to be listed now.
    doubt: Notify,
    /// For their workers to take.
    deletions: watch::Sender<Vec<Deletion>>,
}

/// A container to make anew, and who to tell once the old one is gone.
type Deletion = (InstanceId, oneshot::Sender<Result<(), &'static str>>);

/// What operators' commands may use.
pub(super) struct Handle<R>(Arc<Shared<R>>);

impl<R: Runtime> Handle<R> {
    pub(super) fn runtime(&self) -> &R {
        &self.0.runtime
    }

    pub(super) async fn recreate(&self, id: &InstanceId) -> Result<(), &'static str> {
        let (tell, told) = oneshot::channel();
        self.0.deletions.send_modify(|all| {
            all.retain(|(_, waiting)| !waiting.is_closed());
            all.push((id.clone(), tell));
        });
        told.await.unwrap_or(Ok(()))
    }

    pub(super) fn last_words(&self, name: &DeploymentName) -> std::path::PathBuf {
        self.0.last_words(name)
    }

    /// Does `work` once it has every update lock of the device, and tells what it waits for until then.
    /// If that succeeds, the locks stay taken for a while, and over a stop of the agent.
    pub(super) async fn with_all_locks<F: Future>(
        &self,
        tell: impl Fn(String) -> F,
        work: impl Future<Output = Result<(), String>>,
    ) -> Result<(), String> {
        let (who, began, mut told) =
            (format!("reboot {}", random::instance()), tokio::time::Instant::now(), None);
        while let Err(wait) = self.0.locks.claim(&who, Some(&Reach::Device), began.elapsed()) {
            if told.replace(wait.clone()).as_ref() != Some(&wait) {
                tell(wait).await;
            }
            tokio::time::sleep(locks::POLL).await;
        }
        let (shared, (succeeded, outcome)) = (self.0.clone(), oneshot::channel());
        // It has no owner, since the command is over before the reboot is.
        task::spawn(async move {
            if outcome.await.is_ok() {
                tokio::time::sleep(SHUTDOWN).await;
            }
            let _ = shared.locks.claim(&who, None, Duration::ZERO);
        });
        work.await.inspect(|()| _ = succeeded.send(()))
    }

    /// Whether the device has been told to remove the deployment, and has done so.
    pub(super) fn is_rid_of(&self, name: &DeploymentName) -> bool {
        let orders = self.0.orders.borrow();
        let is_told = match orders.each.get(name) {
            Some(order) => order.command == Command::Remove && order.stage.is_none(),
            // Its tombstone has been forgotten.
            None => {
                orders.each.keys().any(|other| other.as_str() == RECLAIMED)
                    && !self.0.documents.names().contains(&document(name))
            }
        };
        is_told && !self.0.status.state().workloads.contains_key(name)
    }
}

/// Gives each deployment a worker, for as long as anything of it is wanted or left.
pub(super) struct Supervisor<R> {
    shared: Arc<Shared<R>>,
    stirs: BTreeMap<DeploymentName, Arc<Notify>>,
    workers: JoinSet<DeploymentName>,
}

impl<R: Runtime> Supervisor<R> {
    /// Starts on what was saved, and gives the releases in that.
    pub(super) fn start(
        runtime: R,
        documents: Arc<Documents>,
        config: LiveConfig,
        status: Status,
        orders: watch::Receiver<Orders>,
        courier: Courier,
        host: host_change::Client,
    ) -> (Self, Vec<Arc<Release>>) {
        let names = documents.names();
        let names =
            names.iter().filter_map(|name| name.strip_prefix(DOCUMENT_PREFIX)?.parse().ok());
        let saved: Vec<(DeploymentName, Progress)> = names
            .filter_map(|name| documents.load(&document(&name)).map(|saved| (name, saved)))
            .collect();
        let releases = saved.iter().flat_map(|(_, progress)| progress.releases.clone()).collect();
        let (images, doubt) = (Images::load(&documents), Notify::new());
        let boot = kernel::boot_id();
        let locks = Locks::new(config.borrow().own_state_dir());
        let shared = Arc::new(Shared {
            locks,
            host,
            draining: Default::default(),
            runtime,
            documents,
            images,
            courier,
            status,
            config,
            orders,
            boot,
            surroundings: Default::default(),
            claims: Default::default(),
            swaps: Arc::new(Semaphore::new(SWAPS_AT_ONCE)),
            creations: Semaphore::new(CREATIONS_AT_ONCE),
            actions: Semaphore::new(ACTIONS_AT_ONCE),
            doubt,
            deletions: watch::Sender::default(),
        });
        let mut supervisor = Self { shared, stirs: BTreeMap::new(), workers: JoinSet::new() };
        saved.into_iter().for_each(|(name, progress)| supervisor.hire(name, progress));
        (supervisor, releases)
    }

    pub(super) fn handle(&self) -> Handle<R> {
        Handle(self.shared.clone())
    }

    fn hire(&mut self, name: DeploymentName, progress: Progress) {
        let (worker, stir) =
            (Worker::new(name.clone(), progress, self.shared.clone()), Arc::new(Notify::new()));
        self.stirs.insert(name.clone(), stir.clone());
        self.workers.spawn(async move {
            worker.run(stir).await;
            name
        });
    }

    /// Dropping this stops the work, and leaves the containers running.
    pub(super) async fn run(mut self) -> Infallible {
        let (shared, stirred, working) =
            (self.shared.clone(), watch::Sender::default(), watch::Sender::default());
        let has_runtime = shared.config.borrow().runtime_enabled;
        let runtime_watcher =
            RuntimeWatcher { shared: &shared, working: working.subscribe(), stirred: &stirred };
        tokio::select! {
            never = runtime_watcher.run(), if has_runtime => never,
            never = shared.host.run() => never,
            never = shared.follow_host() => never,
            never = self.dispatch(&stirred, &working) => never,
        }
    }

    async fn dispatch(
        &mut self,
        stirred: &watch::Sender<BTreeSet<DeploymentName>>,
        working: &watch::Sender<BTreeSet<DeploymentName>>,
    ) -> Infallible {
        let (mut orders, mut stirrings) = (self.shared.orders.clone(), stirred.subscribe());
        loop {
            let mut names = BTreeSet::new();
            stirred.send_if_modified(|stirred| {
                names = std::mem::take(stirred);
                false
            });
            names.iter().filter_map(|name| self.stirs.get(name)).for_each(|stir| stir.notify_one());
            for (name, order) in &orders.borrow_and_update().each {
                // The applier may remember one that the agent has lost.
                let is_left = order.command == Command::Remove
                    && self.shared.host.report.borrow().of(name.as_str()).is_some();
                names.extend((order.brings_work() || is_left).then(|| name.clone()));
            }
            for name in names {
                if !self.stirs.contains_key(&name) {
                    self.hire(name, Progress::default());
                }
            }
            working.send_replace(self.stirs.keys().cloned().gather());
            tokio::select! {
                Ok(()) = orders.changed() => {}
                Ok(()) = stirrings.changed() => {}
                Some(Ok(name)) = self.workers.join_next() => drop(self.stirs.remove(&name)),
            }
        }
    }
}
