//! A seeded model of years of applying and deleting, with the real rules of both sides.

use super::{Birth, Expected, all, drop_from, holder};
use crate::agent::plan::known::Known;
use crate::control::rollout::propose::rewrite;
use crate::control::state::fixture::{TestFleet, version};
use crate::control::state::view::FleetView;
use crate::protocol::labels::Labels;
use crate::protocol::names::DeploymentName;
use crate::protocol::plan::{Entry, Plan, Slot};
use crate::protocol::stored::Stored;
use crate::sys::clock;
use serde_json::{Value, json};
use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, UNIX_EPOCH};

const NAMES: usize = 100_000;
/// Applied in each step, and deleted about `LIFE` steps later.
const BATCH: usize = 20;
const LIFE: usize = 2;
const STEP: Duration = Duration::from_hours(3);

#[derive(Default)]
struct Device {
    known: Known,
    /// Each with its generation.
    runs: BTreeMap<DeploymentName, u64>,
    /// What it has removed for a tombstone.
    removed: BTreeSet<DeploymentName>,
    away_until: usize,
    paused_until: usize,
}

struct World {
    server: TestFleet,
    births: BTreeMap<DeploymentName, Birth>,
    expected: Vec<Expected>,
    devices: Vec<Device>,
    /// What the operator means to run.
    live: BTreeSet<DeploymentName>,
    step: usize,
    /// How often each rare thing has happened.
    seen: BTreeMap<&'static str, usize>,
}

impl World {
    fn write(&mut self, name: &DeploymentName, is_live: bool) {
        let mut plan = std::mem::take(&mut self.server.plan);
        if is_live && !plan.deployments.contains_key(name) {
            self.server.plan.generation = plan.generation;
            self.births.entry(name.clone()).or_insert(Birth::now(self.server.snapshot()));
        }
        let slot = |generation| match is_live {
            true => Ok(Slot::Live(Entry { generation, ..version("v1") })),
            false => Ok(Slot::deleted(generation)),
        };
        rewrite(&mut plan, self.server.snapshot(), name, slot).unwrap();
        self.server.plan = plan;
    }

    /// The device reads a plan, acts on what it then knows, and reports.
    fn deliver(&mut self, index: usize, plan: Plan) {
        let device = &mut self.devices[index];
        let labels = Labels::from([("site".into(), "paris".into())]);
        device.known.merge_plan(plan, &labels, &|name| device.runs.contains_key(name));
        for (name, slot) in device.known.slots.iter().filter(|_| device.paused_until <= self.step) {
            if slot.live().is_some() {
                assert!(!device.removed.contains(name), "{name} came back on d{index}");
                device.runs.insert(name.clone(), slot.generation());
            } else if device.runs.remove(name).is_some() {
                assert!(!self.live.contains(name), "d{index} lost {name}");
                device.removed.insert(name.clone());
            }
        }
        assert!(device.runs.keys().all(|name| device.known.slots.contains_key(name)));
        let workloads = device.runs.iter().map(|(name, generation)| {
            json!({ "name": name, "gen": generation, "state": "running", "verdict": "passed" })
        });
        let beat = json!({ "plan_generation": device.known.generation, "workloads": Value::from_iter(workloads), "held": 0 });
        self.server.hear(&format!("d{index}"), beat);
    }

    fn present(&self) -> Vec<usize> {
        (0..self.devices.len()).filter(|one| self.devices[*one].away_until <= self.step).collect()
    }

    fn broadcast(&mut self) {
        self.present().into_iter().for_each(|one| self.deliver(one, self.server.plan.clone()));
    }

    fn reclaim(&mut self) {
        let fleet = self.server.snapshot();
        let spent = all(fleet.plan).into_iter().filter(|(name, generation)| {
            let birth = self.births.get(*name).copied().unwrap_or_default();
            holder(fleet, &self.expected, name, *generation, birth).is_none()
        });
        let spent = Vec::from_iter(spent.map(|(name, generation)| (name.clone(), generation)));
        drop_from(&mut self.server.plan, &spent);
        spent.iter().for_each(|(name, _)| _ = self.births.remove(name));
    }

    /// As an operator would: applies what is missing, and deletes what is shown as orphaned or is
    /// back from a backup. Tells how many it deleted.
    fn put_right(&mut self) -> usize {
        let fleet = self.server.snapshot();
        let is_deleted = |name| matches!(fleet.plan.deployments.get(name), Some(Slot::Deleted(_)));
        let unwanted = fleet.deployments().into_iter();
        let unwanted = unwanted.filter(|name| !self.live.contains(*name) && !is_deleted(*name));
        let unwanted = Vec::from_iter(unwanted.cloned());
        let missing = self.live.iter().filter(|name| fleet.plan.entry(name).is_none());
        Vec::from_iter(missing.cloned()).iter().for_each(|name| self.write(name, true));
        unwanted.iter().for_each(|name| self.write(name, false));
        unwanted.len()
    }

    fn count(&mut self, what: &'static str, times: usize) {
        *self.seen.entry(what).or_default() += times;
    }
}

fn name(number: usize) -> DeploymentName {
    format!("pr-{number}").parse().unwrap()
}

#[test]
fn a_hundred_thousand_names_leave_a_small_plan_and_nothing_comes_back_or_is_lost() {
    let seed = std::env::var("SEED").map_or(17, |seed| seed.parse().unwrap());
    let mut random = fastrand::Rng::with_seed(seed);
    let now = UNIX_EPOCH + Duration::from_secs(1_800_000_000);
    let mut world = World {
        server: TestFleet { now, plan: Plan::default(), ..TestFleet::new() },
        births: BTreeMap::new(),
        expected: Vec::new(),
        devices: (0..4).map(|_| Device::default()).collect(),
        live: ["shop".parse().unwrap()].into(),
        step: 0,
        seen: BTreeMap::new(),
    };
    world.put_right();
    let mut backups = Vec::new();
    // Until each device has been heard from again, a server that lost its data may not know of some.
    let mut lost_track = BTreeSet::new();
    let steps = NAMES / BATCH;
    for step in 0..steps + LIFE + 1 {
        world.step = step;
        world.server.now += STEP;
        world.broadcast();
        let orphans = world.put_right();
        assert!(orphans == 0 || !lost_track.is_empty(), "step {step}: a tombstone went too soon");
        world.count("orphans", orphans);
        world.present().iter().for_each(|one| _ = lost_track.remove(one));

        for number in (step * BATCH..(step + 1) * BATCH).filter(|number| *number < NAMES) {
            world.live.insert(name(number));
            world.write(&name(number), true);
        }
        for number in step.saturating_sub(LIFE) * BATCH..(step + 1).saturating_sub(LIFE) * BATCH {
            if world.live.remove(&name(number)) {
                world.write(&name(number), false);
            }
        }
        world.broadcast();
        world.reclaim();

        let index = random.usize(..world.devices.len());
        let is_present = world.present().contains(&index);
        match if step < steps { random.usize(..400) } else { usize::MAX } {
            0..4 if is_present => {
                world.devices[index].away_until = (step + random.usize(2..300)).min(steps);
                world.count("absences", 1);
            }
            4..6 => world.devices[index].paused_until = (step + random.usize(2..10)).min(steps),
            6..16 => backups.push(world.server.plan.clone()),
            16..60 if is_present && !backups.is_empty() => {
                world.deliver(index, backups[random.usize(..backups.len())].clone());
                world.count("replays", 1);
            }
            fault @ 60..63 if !backups.is_empty() => {
                // A wiped server, a restore onto one, and a restore over the live fleet.
                let backup = backups[random.usize(..backups.len())].clone();
                world.server.plan = if fault == 60 { Default::default() } else { backup };
                if fault < 62 {
                    world.server.view = FleetView::default();
                    world.births.clear();
                }
                let restored = clock::unix_millis(world.server.now);
                let ids =
                    (0..4).filter(|_| fault > 60).map(|one| format!("d{one}").parse().unwrap());
                world.expected = ids.map(|id| (id, restored)).collect();
                lost_track.extend(0..4);
                world.count(if fault == 60 { "wipes" } else { "restores" }, 1);
            }
            _ => {}
        }
        let most = 30 * BATCH;
        assert!(world.server.plan.deployments.len() < most, "step {step}: the plan grows");
        assert!(world.devices.iter().all(|one| one.known.slots.len() < most), "step {step}");
    }
    world.broadcast();
    world.reclaim();
    world.broadcast();

    assert!(world.server.plan.encode().unwrap().len() < 500);
    for device in &world.devices {
        assert_eq!(Vec::from_iter(device.runs.keys()), Vec::from_iter(&world.live));
        assert_eq!(device.known.slots.len(), 2, "the shop and the horizon");
    }
    let rare = ["absences", "orphans", "replays", "restores", "wipes"];
    assert!(rare.iter().all(|what| world.seen.get(what) > Some(&0)), "{:?}", world.seen);
}
