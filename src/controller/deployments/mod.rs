//! Gives each `FleetDeployment` a reconciler. A resource that is simply gone ends its reconciler and
//! nothing else, so a lost or empty cluster removes no workload.

mod attempts;
mod finalizer;
mod publisher;
mod reconciler;
mod secrets;
mod spec;
mod status;

pub(super) use finalizer::release_doomed;

use super::Settings;
use super::api::{Cluster, Object};
use super::fleet::Latest;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use kube::ResourceExt;
use kube::runtime::watcher::Event;
use reconciler::Reconciler;
use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::Arc;
use tokio::sync::{Semaphore, mpsc, watch};

const KIND: &str = "FleetDeployment";
/// How many changes run at once in a small fleet. Each reads all devices, so in a large one two do.
const SHARES: u32 = 32;
const DEVICES_A_SHARE: i64 = 500;

pub(super) struct Deployments<'a> {
    settings: &'a Settings,
    cluster: &'a Cluster,
    fleet: watch::Receiver<Latest>,
    shares: Semaphore,
    /// Those that have failed go one at a time, so that a silent registry holds up no other.
    retries: Semaphore,
}

impl<'a> Deployments<'a> {
    pub(super) fn new(
        settings: &'a Settings,
        cluster: &'a Cluster,
        fleet: watch::Receiver<Latest>,
    ) -> Self {
        Self {
            settings,
            cluster,
            fleet,
            shares: Semaphore::new(SHARES as usize),
            retries: Semaphore::new(1),
        }
    }

    /// To be held during a change.
    async fn turn(&self, is_retry: bool) -> impl Sized {
        let lane = if is_retry { self.retries.acquire().await.ok() } else { None };
        let shares =
            (self.cluster.vitals.devices.get() / DEVICES_A_SHARE).clamp(1, (SHARES / 2).into());
        (lane, self.shares.acquire_many(shares as u32).await.ok())
    }

    pub(super) async fn run(&self) -> Infallible {
        // It holds at most one for each resource.
        let (arrive, mut arrivals) = mpsc::unbounded_channel();
        let mut by_uid = BTreeMap::<String, watch::Sender<Arc<Object>>>::new();
        let mut listed = BTreeSet::new();
        let take = |event: Event<Object>| match event {
            Event::Init => listed.clear(),
            Event::InitDone => by_uid.retain(|uid, _| listed.contains(uid)),
            Event::Delete(object) => {
                let uid = object.uid().unwrap_or_default();
                listed.remove(&uid);
                by_uid.remove(&uid);
            }
            Event::Apply(object) | Event::InitApply(object) => {
                let uid = object.uid().unwrap_or_default();
                listed.insert(uid.clone());
                if let Some(known) = by_uid.get(&uid) {
                    known.send_replace(object.into());
                } else {
                    let (sender, receiver) = watch::channel(object.into());
                    by_uid.insert(uid, sender);
                    let _ = arrive.send(receiver);
                }
            }
        };
        let reconcile = async {
            let mut running = FuturesUnordered::new();
            loop {
                tokio::select! {
                    Some(resource) = arrivals.recv() => running.push(Reconciler::run(self, resource)),
                    Some(()) = running.next() => {}
                }
            }
        };
        tokio::select! {
            never = self.cluster.follow(KIND, self.settings.namespace.as_deref(), take) => never,
            never = reconcile => never,
        }
    }
}
