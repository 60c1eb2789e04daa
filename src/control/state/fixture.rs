//! A fleet made up for a unit test, with one deployment, `web`.

use super::snapshot::FleetSnapshot;
use super::view::FleetView;
use crate::protocol::names::{DeploymentName, DeviceId};
use crate::protocol::plan::{Entry, Plan, Slot};
use crate::protocol::record::DeviceRecord;
use crate::protocol::spec::SpecHash;
use crate::protocol::upgrade::Upgrades;
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

pub(crate) struct TestFleet {
    pub view: FleetView,
    pub now: SystemTime,
    pub plan: Plan,
    pub upgrades: Upgrades,
    pub records: BTreeMap<DeviceId, DeviceRecord>,
}

pub(crate) fn web() -> DeploymentName {
    "web".parse().unwrap()
}

/// A version of `web` for the devices in Paris.
pub(crate) fn version(spec: &str) -> Entry {
    Entry::new("site=paris".parse().unwrap(), SpecHash::of(spec.as_bytes()), BTreeMap::new())
}

impl TestFleet {
    /// Its plan has the version `v1` at generation 10.
    pub(crate) fn new() -> Self {
        let entry = Slot::Live(Entry { generation: 10, ..version("v1") });
        Self {
            view: FleetView::default(),
            now: UNIX_EPOCH + Duration::from_secs(1000),
            plan: Plan { generation: 10, deployments: [(web(), entry)].into(), ..Plan::default() },
            upgrades: Upgrades::default(),
            records: BTreeMap::new(),
        }
    }

    pub(crate) fn snapshot(&self) -> FleetSnapshot<'_> {
        let Self { view, now, plan, upgrades, records } = self;
        FleetSnapshot {
            among: None,
            view,
            now: *now,
            plan,
            is_plan_known: true,
            ceiling: super::generation::ceiling(None),
            upgrades,
            records,
        }
    }

    pub(crate) fn entry(&self) -> &Entry {
        self.plan.entry(&web()).unwrap()
    }

    /// A heartbeat, as of now, from a device in Paris. `patch` is merged into it.
    pub(crate) fn hear(&mut self, id: &str, patch: Value) -> &mut Self {
        let mut beat = json!({
            "device_id": id,
            "instance": "a",
            "interval_s": 10,
            "state": "running",
            "labels": { "site": "paris" },
        });
        json_patch::merge(&mut beat, &patch);
        let subject = format!("fleet.f.up.info.{id}");
        self.view.apply(&subject, beat.to_string().as_bytes(), self.now).unwrap();
        self
    }

    /// The part of a heartbeat that reports on the plan's current entry. `patch` is merged into the
    /// workload.
    pub(crate) fn report(&self, state: &str, verdict: &str, patch: Value) -> Value {
        let mut workload = json!({
            "name": "web",
            "spec": self.entry().spec.short(),
            "gen": self.entry().generation,
            "state": state,
            "verdict": verdict,
        });
        json_patch::merge(&mut workload, &patch);
        json!({ "workloads": [workload] })
    }

    /// A heartbeat that reports on the plan's current entry.
    pub(crate) fn hear_state(&mut self, id: &str, state: &str, verdict: &str) -> &mut Self {
        self.hear(id, self.report(state, verdict, json!({})))
    }

    /// Long enough for every device to count as offline.
    pub(crate) fn fall_silent(&mut self) -> &mut Self {
        self.now += Duration::from_mins(1);
        self
    }
}
