//! Keeps one `Device` resource for each device. It writes only where the two differ.

mod ledger;
mod resource;

use super::api::{self, Cluster, Object};
use crate::control::state::snapshot::FleetSnapshot;
use crate::control::state::view::{Device, Liveness};
use crate::protocol::names::{DeviceId, FleetName};
use crate::sys::task::lock;
use anyhow::Result;
use futures_util::future::join_all;
use kube::ResourceExt;
use kube::api::{DeleteParams, PatchParams, PostParams};
use kube::runtime::watcher::Event;
use ledger::{Found, Ledger, Write};
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Mutex;
use std::time::{Duration, SystemTime};
use tokio::task::yield_now;
use tokio::time::{Instant, sleep};

const KIND: &str = "Device";
const WRITES_AT_ONCE: usize = 16;
const IDLE: Duration = Duration::from_millis(50);
const RETRY: Duration = Duration::from_secs(5);
/// A verdict can change with time alone. Looking at every device for that takes a fiftieth of the time.
const REST: u32 = 50;
const LEAST_REST: Duration = Duration::from_secs(1);
/// How many devices are looked at before the other parts get a turn.
const BATCH: usize = 256;

#[derive(Clone, Copy, PartialEq)]
struct Heard {
    at: SystemTime,
    liveness: Liveness,
    /// Of its workloads, added up. They count for a deployment's status, and are not in the resource.
    generations: u64,
}

impl Heard {
    fn of(device: &Device, now: SystemTime) -> Self {
        let generations = device.info.workloads.iter().map(|one| one.generation);
        Self {
            at: device.last_seen,
            liveness: device.liveness(now),
            generations: generations.fold(0, u64::wrapping_add),
        }
    }
}

/// What each device's resource was last worked out from.
#[derive(Default)]
struct Basis {
    heard: BTreeMap<DeviceId, Heard>,
    all_due: Option<Instant>,
}

pub(super) struct Mirror<'a> {
    cluster: &'a Cluster,
    fleet: &'a FleetName,
    basis: tokio::sync::Mutex<Basis>,
    ledger: Mutex<Ledger>,
}

impl<'a> Mirror<'a> {
    pub(super) fn new(cluster: &'a Cluster, fleet: &'a FleetName) -> Self {
        Self { cluster, fleet, basis: Default::default(), ledger: Mutex::default() }
    }

    /// Works out the resources of the devices that have been heard from or have fallen silent, and
    /// tells whether any has changed. Until `returned_by`, silence may be the server's fault.
    pub(super) async fn reflect(
        &self,
        fleet: FleetSnapshot<'_>,
        has_plan_changed: bool,
        returned_by: SystemTime,
    ) -> bool {
        let Basis { heard, all_due } = &mut *self.basis.lock().await;
        let began = Instant::now();
        let is_all = has_plan_changed || all_due.is_none_or(|due| due <= began);
        let is_sure = fleet.now >= returned_by;
        let mut has_news = false;
        for (index, device) in fleet.view.devices().enumerate() {
            let id = &device.info.device_id;
            let now = Heard::of(device, fleet.now);
            let before = heard.get(id).copied();
            let may_return = !is_sure
                && now.liveness == Liveness::Offline
                && before.is_some_and(|one| one.liveness == Liveness::Online);
            if (is_all || before != Some(now)) && !may_return {
                heard.insert(id.clone(), now);
                has_news |= before.is_none_or(|one| one.generations != now.generations);
                let content = resource::content(fleet, self.fleet, &fleet.member(device));
                has_news |= lock(&self.ledger).want(resource::name(id), &content);
            }
            if is_all && index % BATCH == 0 {
                yield_now().await;
            }
        }
        if is_all {
            *all_due = Some(began + (began.elapsed() * REST).max(LEAST_REST));
        }
        let mut ledger = lock(&self.ledger);
        if is_sure && heard.len() > fleet.view.devices().count() {
            for (id, _) in heard.extract_if(.., |id, _| fleet.view.device(id).is_none()) {
                ledger.forget(&resource::name(&id));
            }
            has_news = true;
        }
        ledger.set_whole(is_sure);
        ledger.is_current = true;
        self.cluster.vitals.devices.set(heard.len() as i64);
        has_news
    }

    /// Until the next [`Self::reflect`], what it knows may be out of date.
    pub(super) fn suspend(&self) {
        lock(&self.ledger).is_current = false;
    }

    fn found(&self, object: &Object) -> Found {
        let spec = api::value(&object.spec);
        let is_ours = spec["fleet"] == self.fleet.as_str();
        Found::new(&[json!(object.labels()), spec, api::value(&object.status)], is_ours)
    }

    pub(super) async fn run(&self) -> Infallible {
        let take = |event| {
            let mut ledger = lock(&self.ledger);
            match event {
                Event::Init => ledger.begin_list(),
                Event::InitDone => ledger.end_list(),
                Event::Apply(one) | Event::InitApply(one) => {
                    ledger.see(Object::name_any(&one), Some(self.found(&one)))
                }
                Event::Delete(one) => ledger.see(one.name_any(), None),
            }
        };
        tokio::select! {
            never = self.cluster.follow(KIND, None, take) => never,
            never = self.write_all() => never,
        }
    }

    async fn write_all(&self) -> Infallible {
        let mut failed = Vec::new();
        let mut retry_at = Instant::now();
        loop {
            let (writes, behind) = {
                let mut ledger = lock(&self.ledger);
                if retry_at <= Instant::now() {
                    failed.drain(..).for_each(|name| ledger.enqueue(name));
                    ledger.enqueue_seen();
                    retry_at = Instant::now() + RETRY;
                }
                (
                    Vec::from_iter(std::iter::from_fn(|| ledger.next()).take(WRITES_AT_ONCE)),
                    ledger.behind(),
                )
            };
            self.cluster.vitals.devices_behind.set((behind + writes.len() + failed.len()) as i64);
            let done = join_all(writes.iter().map(|(name, write)| self.write(name, write))).await;
            let mut fault = None;
            let has_progress = done.iter().any(Result::is_ok);
            for ((name, write), done) in writes.into_iter().zip(done) {
                match done {
                    Ok(found) => lock(&self.ledger).wrote(name, &write, found),
                    Err(error) => {
                        fault.get_or_insert(format!("can't write the Device {name}: {error}"));
                        failed.push(name);
                    }
                }
            }
            let pause = if fault.is_some() { IDLE * 10 } else { IDLE };
            if fault.is_some() || (failed.is_empty() && behind == 0) {
                self.cluster.vitals.report("Device writes", fault);
            }
            if !has_progress {
                sleep(pause).await;
            }
        }
    }

    /// Gives what the server has now.
    async fn write(&self, name: &str, write: &Write) -> Result<Option<Found>> {
        let api = self.cluster.objects(KIND, None);
        let parts = |content: &str| serde_json::from_str::<[Value; 3]>(content);
        let stored = match write {
            Write::Create(content) => {
                let [labels, spec, status] = parts(content)?;
                let object = serde_json::from_str(
                    &json!({
                        "apiVersion": api::kind(KIND).api_version,
                        "kind": KIND,
                        "metadata": { "name": name, "labels": labels },
                        "spec": spec,
                        "status": status,
                    })
                    .to_string(),
                )?;
                self.cluster.write(KIND, api.create(&PostParams::default(), &object)).await?
            }
            // Annotations stay. A label that the device lacks would make `-l` lie.
            Write::Update(content) => {
                let steps =
                    ["/metadata/labels", "/spec", "/status"].into_iter().zip(parts(content)?);
                let steps =
                    steps.map(|(path, value)| json!({ "op": "add", "path": path, "value": value }));
                let patch = api::json_patch(steps.collect())?;
                self.cluster.write(KIND, api.patch(name, &PatchParams::default(), &patch)).await?
            }
            Write::Delete => {
                self.cluster.write(KIND, api.delete(name, &DeleteParams::default())).await?;
                return Ok(None);
            }
            Write::Taken => anyhow::bail!("another fleet's device has that name"),
        };
        Ok(Some(self.found(&stored)))
    }
}
