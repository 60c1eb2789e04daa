//! The state machine against a model of a runtime, with time in hand.

use super::*;
use crate::agent::runtime::ExitInfo;
use crate::agent::runtime::facts::{HostFacts, Setup};
use crate::agent::store;
use crate::agent::workloads::images::Healing;
use crate::agent::workloads::order::Stamp;
use crate::agent::workloads::release::tests::release;
use crate::protocol::record::Cordon;
use crate::protocol::workload::{Verdict, WorkloadState, WorkloadStatus};
use proptest::prelude::*;
use serde_json::{Value, json};
use std::time::Duration;

/// Containers of an image named `bad` exit as soon as they start.
pub(super) struct World {
    pub workload: Workload,
    pub found: Vec<ObservedContainer>,
    setups: BTreeMap<InstanceId, Setup>,
    pub host: HostFacts,
    /// What each check of an image finds, the last first. After these, it is sound.
    pub healings: Vec<Healing>,
    /// Each action and check so far.
    pub done: Vec<&'static str>,
    disk: Progress,
    now: Instant,
    generation: u64,
    pub starts: usize,
    /// For the next starts, the last first.
    start_faults: Vec<Fault>,
    has_images: bool,
    has_window: bool,
    is_open: bool,
}

impl World {
    pub(super) fn new() -> Self {
        let workload = Workload::new(
            "d".parse().unwrap(),
            Progress::default(),
            BTreeSet::new(),
            "boot".into(),
        );
        Self {
            workload,
            found: Vec::new(),
            setups: BTreeMap::new(),
            host: HostFacts::default(),
            healings: Vec::new(),
            done: Vec::new(),
            disk: Progress::default(),
            now: Instant::now(),
            generation: 0,
            starts: 0,
            start_faults: Vec::new(),
            has_images: true,
            has_window: false,
            is_open: false,
        }
    }

    pub(super) fn order(&mut self, container: Value, attempt: u32) {
        self.order_timed(
            container,
            attempt,
            Timing { since: self.generation + 1, ..Timing::default() },
        );
    }

    fn order_timed(&mut self, container: Value, attempt: u32, timing: Timing) {
        self.send(json!({ "containers": { "web": container } }), attempt, timing);
    }

    pub(super) fn order_spec(&mut self, spec: Value) {
        self.send(spec, 1, Timing::default());
    }

    fn send(&mut self, spec: Value, attempt: u32, timing: Timing) {
        self.generation += 1;
        let release = Arc::new(release(spec));
        self.workload.order(&Order {
            stamp: Stamp { entry: self.generation, record: 0 },
            command: Command::Run { release, attempt, timing },
            stage: None,
        });
    }

    pub(super) fn restart(&mut self, boot: &str) {
        self.workload =
            Workload::new("d".parse().unwrap(), self.disk.clone(), BTreeSet::new(), boot.into());
    }

    pub(super) fn exit(&mut self, code: i32) {
        self.found
            .iter_mut()
            .filter(|one| one.life == ContainerState::Running)
            .for_each(|one| one.life = ContainerState::Exited(code));
    }

    pub(super) fn run(&mut self, seconds: u64) -> WorkloadStatus {
        let end = self.now + Duration::from_secs(seconds);
        self.look();
        self.list();
        for _ in 0..100_000 {
            self.workload.set_has_window(self.has_window);
            match self.workload.step(self.now) {
                Step::Wait(_) if self.show_window() || self.do_jobs() => {}
                Step::Look => self.look(),
                Step::Act(actions) => actions.iter().for_each(|action| self.perform(action)),
                Step::Examine(id) => {
                    drop(self.workload.examined(&id, &ExitInfo::default(), self.now))
                }
                Step::List => self.list(),
                Step::Tidy(_) => {}
                Step::Wait(_) if self.workload.saved != Saved::Yes => {
                    (self.disk, self.workload.saved) = (self.workload.progress.clone(), Saved::Yes);
                }
                Step::Wait(Some(timer)) if timer <= end => {
                    self.now = timer;
                    self.list();
                }
                Step::Wait(_) | Step::End => {
                    self.now = end;
                    return self.workload.status().unwrap();
                }
            }
        }
        panic!("it never comes to rest");
    }

    fn list(&mut self) {
        let observe = |found: &ObservedContainer| {
            let links = [("default".parse().unwrap(), Default::default())].into();
            let details =
                Details { setup: self.setups[&found.id].clone(), links, ..Details::default() };
            Observed { found: found.clone(), details: Some(details) }
        };
        self.workload.observe(Ok(self.found.iter().map(observe).collect()), self.now);
    }

    fn look(&mut self) {
        let (facts, needs) = (self.host.clone(), self.workload.needs());
        self.workload.see_host(&Arc::new(Sight { facts, needs, at: self.now }));
    }

    /// Tells whether there were any.
    fn do_jobs(&mut self) -> bool {
        self.workload.has_turn = false;
        self.workload.jobs().into_iter().any(|job| {
            match job {
                Job::Fetch { instance, .. } if self.has_images => {
                    self.workload.fetched(&instance.image(), Ok(false), self.now)
                }
                Job::AwaitTurn => self.workload.has_turn = true,
                Job::Heal { instance, .. } => {
                    self.done.push("check");
                    let outcome = self.healings.pop().unwrap_or(Healing::Sound);
                    self.workload.healed(&instance.image(), outcome, self.now);
                }
                _ => return false,
            }
            true
        })
    }

    /// Tells whether that was news.
    fn show_window(&mut self) -> bool {
        let before = self.workload.window.clone();
        if self.workload.jobs().contains(&Job::WatchWindow) {
            self.workload.saw_window((!self.is_open).then(|| "closed".into()));
        }
        before != self.workload.window
    }

    fn perform(&mut self, action: &Action) {
        if let Some(fault) = self.start_faults.pop_if(|_| matches!(action, Action::Start(_))) {
            return self.workload.acted(action, Err(fault), self.now);
        }
        action.apply(&mut self.found);
        self.done.push(match action {
            Action::Create(instance) => {
                self.setups.insert(instance.id.clone(), self.workload.setup(instance));
                "create"
            }
            Action::Start(_) => "start",
            Action::Stop(_) => "stop",
            Action::Remove(_) => "remove",
            Action::Mend(..) => "mend",
        });
        if let Action::Start(instance) = action {
            self.starts += 1;
            if instance.shape.container.image.repository().contains("bad") {
                self.found
                    .iter_mut()
                    .filter(|one| one.id == instance.id)
                    .for_each(|one| one.life = ContainerState::Exited(1));
            }
        }
        self.workload.acted(action, Ok(true), self.now);
    }
}

#[test]
fn a_metered_device_rations_the_failing_pulls_that_reach_a_registry() {
    let mut world = World::new();
    world.has_images = false;
    world.workload.set_metered(true);
    let container = json!({ "image": "registry.example/app:1" });
    world.order(container.clone(), 1);
    world.list();
    world.look();
    let Step::Act(actions) = world.workload.step(world.now) else { panic!("nothing is made") };
    world.workload.acted(&actions[0], Err(Fault::NoImage), world.now);
    let pulls = |world: &mut World, minutes, fault: fn(String) -> Fault| {
        let tries = (0..minutes).filter(|_| {
            world.run(60);
            let image = world.workload.jobs().iter().find_map(Job::image);
            let failure = Err(fault("no luck".into()));
            image.map(|image| world.workload.fetched(&image, failure, world.now)).is_some()
        });
        tries.count()
    };
    assert!(pulls(&mut world, 24 * 60, Fault::NoRegistry) > 200);
    assert!((11..=14).contains(&pulls(&mut world, 24 * 60, Fault::Passing)));
    assert!((0..30).all(|_| pulls(&mut world, 24 * 60, Fault::Passing) <= 2));
    world.order(container, 2);
    assert_eq!(pulls(&mut world, 3, Fault::Passing), 3, "an apply starts afresh");
    pulls(&mut world, 24 * 60, Fault::Passing);
    world.workload.set_metered(false);
    assert_eq!(pulls(&mut world, 3, Fault::Passing), 3, "and so does the end of metering");
}

#[test]
fn a_container_that_podman_died_on_is_made_anew_before_its_release_is_blamed() {
    for (failures, verdict) in [(1, Verdict::Passed), (2, Verdict::Failed)] {
        let mut world = World::new();
        world.order(json!({ "image": "old" }), 1);
        world.run(100);
        world.order(json!({ "image": "new" }), 1);
        world.start_faults = vec![Fault::Release("sh: executable file not found".into()); failures];
        world.start_faults.push(Fault::Down("podman broke off".into()));
        world.run(1);
        assert_eq!(world.run(100).verdict, verdict);
    }
}

#[test]
fn a_crash_just_after_the_disk_was_full_costs_no_release_its_probation() {
    let mut world = World::new();
    world.order(json!({ "image": "a" }), 1);
    world.run(100);
    for (image, seconds, verdict) in [("b", 5, Verdict::Passed), ("c", 30, Verdict::Failed)] {
        world.start_faults = vec![Fault::Passing("no space left on device".into())];
        world.order(json!({ "image": image }), 1);
        world.run(seconds);
        world.exit(1);
        assert_eq!(world.run(200).verdict, verdict, "{image}");
    }
}

#[test]
fn probation_lasts_a_minute_and_starts_again_after_a_restart_or_an_outage() {
    let mut world = World::new();
    world.order(json!({ "image": "a" }), 1);
    assert_eq!(world.run(59).verdict, Verdict::Probation);
    world.restart("boot");
    assert_eq!(world.run(59).verdict, Verdict::Probation);
    world.workload.observe(Err(Fault::Down("hung".into())), world.now);
    world.exit(137);
    assert_eq!(world.run(59).verdict, Verdict::Probation);
    assert_eq!(world.run(1).verdict, Verdict::Passed);
}

#[test]
fn a_crash_loop_backs_off_to_minutes_and_its_fix_waits_for_none_of_that() {
    let mut world = World::new();
    world.order(json!({ "image": "bad" }), 1);
    assert_eq!(world.run(3600).state, WorkloadState::Degraded);
    assert!((20..40).contains(&world.starts), "{}", world.starts);
    assert!(world.workload.take_events().len() < 14);
    world.order(json!({ "image": "fixed" }), 2);
    assert_eq!(world.run(0).state, WorkloadState::Running);
}

#[test]
fn a_job_is_done_if_it_exited_0_by_itself_but_not_if_a_shutdown_ended_it() {
    for (boot, starts) in [("boot", 1), ("next boot", 2)] {
        let mut world = World::new();
        world.order(json!({ "image": "a", "restart": "on-failure" }), 1);
        world.run(1);
        world.exit(0);
        world.restart(boot);
        let state = world.run(5).state;
        assert_eq!((world.starts, state == WorkloadState::Done), (starts, starts == 1));
    }
}

#[test]
fn a_job_that_must_not_restart_runs_again_only_for_a_new_attempt() {
    let (mut world, job) = (World::new(), json!({ "image": "bad", "restart": "never" }));
    world.order(job.clone(), 1);
    world.run(600);
    world.restart("boot");
    world.order(job.clone(), 1);
    assert_eq!((world.run(600).verdict, world.starts), (Verdict::Failed, 1));
    world.order(job.clone(), 2);
    assert_eq!((world.run(600).verdict, world.starts), (Verdict::Failed, 2));
    world.restart("boot");
    world.order(job, 3);
    assert_eq!((world.run(600).verdict, world.starts), (Verdict::Failed, 3));
}

/// One that runs the image `a`, and whose window is closed.
fn at_lunchtime() -> World {
    let mut world = World::new();
    world.has_window = true;
    world.order(json!({ "image": "a" }), 1);
    assert_eq!(world.run(60).verdict, Verdict::Passed);
    world
}

#[test]
fn a_window_holds_a_swap_across_crashes_and_reboots_and_is_not_remembered_as_open() {
    let mut world = at_lunchtime();
    world.order(json!({ "image": "b" }), 2);
    assert_eq!((world.run(600).state, world.starts), (WorkloadState::Deferred, 1));
    world.exit(143);
    world.restart("next boot");
    assert_eq!((world.run(600).state, world.starts), (WorkloadState::Deferred, 2));
    world.exit(1);
    let status = world.run(600);
    assert_eq!((status.state, status.pods[0].restarts), (WorkloadState::Deferred, 1));
    world.is_open = true;
    assert_eq!(world.run(60).verdict, Verdict::Passed);
    world.is_open = false;
    world.order(json!({ "image": "c" }), 3);
    assert_eq!(world.run(600).state, WorkloadState::Deferred);
}

#[test]
fn a_window_holds_no_way_back_and_nothing_that_stops_no_service() {
    let mut world = at_lunchtime();
    let now = |since| Timing { since, now: true, is_undo: false };
    world.order_timed(json!({ "image": "bad" }), 2, now(2));
    assert_eq!(world.run(60).state, WorkloadState::RolledBack);
    world.order_timed(json!({ "image": "b" }), 3, now(3));
    assert_eq!(world.run(60).verdict, Verdict::Passed);
    // As a new variable does, under the same entry.
    world.order_timed(json!({ "image": "b", "user": "1" }), 3, now(3));
    assert_eq!(world.run(60).state, WorkloadState::Deferred);
    world.order_timed(json!({ "image": "a" }), 1, Timing { since: 1, ..Timing::default() });
    assert_eq!(world.run(60).verdict, Verdict::Passed);
    world.order(json!({ "image": "a", "replicas": 2 }), 4);
    assert_eq!(world.run(60).verdict, Verdict::Passed);

    let mut world = World::new();
    world.has_window = true;
    world.order(json!({ "image": "bad" }), 1);
    assert_eq!(world.run(60).state, WorkloadState::Degraded);
    world.order(json!({ "image": "fixed" }), 2);
    assert_eq!(world.run(60).verdict, Verdict::Passed);
}

#[test]
fn a_halt_with_no_stable_version_calls_off_a_swap_that_was_waiting() {
    let mut world = at_lunchtime();
    world.order(json!({ "image": "b" }), 2);
    assert_eq!(world.run(600).state, WorkloadState::Deferred);
    world.workload.order(&Order {
        stamp: Stamp { entry: 9, record: 0 },
        command: Command::Keep,
        stage: None,
    });
    world.is_open = true;
    assert_eq!(
        (world.run(600).state, world.starts, world.found.len()),
        (WorkloadState::Running, 1, 1)
    );
}

#[test]
fn the_end_of_a_drain_starts_the_latest_version_alone_and_a_lost_record_ends_none() {
    let (mut world, drained) = (World::new(), Cordon { drained: true, paused: false });
    world.order(json!({ "image": "a", "replicas": 2 }), 1);
    world.run(60);
    world.found[0].life = ContainerState::Paused;
    world.workload.set_cordon(5, drained);
    world.order(json!({ "image": "b" }), 2);
    assert_eq!(
        (world.run(60).state, world.found[1].life),
        (WorkloadState::Drained, ContainerState::Exited(143))
    );
    world.restart("next boot");
    world.workload.set_cordon(0, Cordon::default());
    assert_eq!((world.run(60).state, world.starts), (WorkloadState::Drained, 2));
    world.workload.set_cordon(6, Cordon::default());
    assert_eq!((world.run(60).verdict, world.starts, world.found.len()), (Verdict::Passed, 3, 1));
}

#[test]
fn an_order_from_before_the_saved_one_is_ignored() {
    let mut world = World::new();
    world.generation = 10;
    world.order(json!({ "image": "new" }), 1);
    let before = world.run(100);
    world.restart("boot");
    world.generation = 5;
    world.order(json!({ "image": "old" }), 1);
    world.workload.order(&Order {
        stamp: Stamp { entry: 7, record: 0 },
        command: Command::Remove,
        stage: None,
    });
    assert_eq!(world.run(100), before);
}

#[test]
fn state_saved_in_the_first_format_still_loads_whole() {
    let golden = include_str!("../../../../tests/fixtures/state-v1/workload.shop.json");
    let progress: Progress = store::unseal(golden.as_bytes()).unwrap();
    assert_eq!(String::from_utf8(store::seal(&progress).unwrap()).unwrap(), golden);
    let workload = Workload::new("shop".parse().unwrap(), progress, BTreeSet::new(), String::new());
    assert_eq!(workload.status().unwrap().state, WorkloadState::RolledBack);
    assert_eq!(
        workload.running.iter().map(|one| one.id.to_string()).collect::<Vec<_>>(),
        ["web.0.5ed3db5ffe"]
    );
}

proptest! {
    /// Whatever happens in between, the device ends on the last order if that works, and
    /// otherwise on something that does.
    #[test]
    fn any_history_ends_with_a_working_version(history in prop::collection::vec((0..7, 0..90u64), 0..12), last in 0..2) {
        let mut world = World::new();
        world.order(json!({ "image": "first" }), 0);
        world.run(60);
        for (attempt, (event, seconds)) in (1..).zip(history) {
            match event {
                0 => world.exit(1),
                1 => world.restart("boot"),
                2 => {
                    world.exit(143);
                    world.restart(&format!("boot {attempt}"));
                }
                3 => world.order(json!({ "image": "bad" }), attempt),
                other => world.order(json!({ "image": format!("good{other}"), "replicas": other - 3 }), attempt),
            }
            world.run(seconds);
        }
        world.order(json!({ "image": if last == 0 { "good4" } else { "bad" } }), 99);
        let status = world.run(1000);
        let expected = [(WorkloadState::Running, Verdict::Passed), (WorkloadState::RolledBack, Verdict::Failed)];
        prop_assert_eq!((status.state, status.verdict), expected[last as usize]);
        prop_assert!(!world.found.is_empty() && world.found.len() == status.pods.len());
        prop_assert!(world.found.iter().all(|one| one.life == ContainerState::Running));
        let starts = world.starts;
        prop_assert_eq!((world.run(1000), world.starts), (status, starts));
    }
}
