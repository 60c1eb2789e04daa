//! Whole rollouts, from the proposal through each wave, on snapshots alone.

use super::driver::RolloutDriver;
use super::propose::{RolloutOptions, propose};
use super::step::{Step, advance_plan};
use super::subject::RolloutSubject;
use crate::control::error::{ErrorKind, OpResult};
use crate::control::state::fixture::{TestFleet, version, web};
use crate::protocol::plan::{Assignment, Entry, Slot};
use crate::protocol::rollout::State;
use serde_json::json;
use std::time::{Duration, UNIX_EPOCH};

/// Ten devices that have passed `v1`.
fn fleet() -> TestFleet {
    let mut fleet = TestFleet::new();
    for number in 0..10 {
        fleet.hear_state(&format!("d{number}"), "running", "passed");
    }
    fleet
}

fn waves(list: &str) -> RolloutOptions {
    let waves = list.split(',').map(|wave| wave.parse().unwrap()).collect();
    RolloutOptions { waves: Some(waves), ..RolloutOptions::default() }
}

fn send(fleet: &mut TestFleet, entry: Entry, options: &RolloutOptions) -> OpResult<()> {
    let mut plan = fleet.plan.clone();
    propose(&mut plan, fleet.snapshot(), &web(), entry, options)?;
    fleet.plan = plan;
    Ok(())
}

/// The devices that are to run the entry's own version.
fn reached(fleet: &TestFleet) -> Vec<String> {
    let all = fleet.snapshot().members();
    let reached = all.filter(|one| one.side(&web(), Some(fleet.entry())) == Assignment::Latest);
    reached.map(|one| one.id().to_string()).collect()
}

fn next_step(fleet: &TestFleet) -> Option<Step> {
    let subject = RolloutSubject::Deployment(web());
    let rollout = fleet.entry().course()?;
    RolloutDriver::watcher(fleet.snapshot(), &subject, rollout, true, Duration::MAX)
        .look(fleet.snapshot(), UNIX_EPOCH)
}

fn take(fleet: &mut TestFleet, step: &Step) -> Option<State> {
    let mut plan = fleet.plan.clone();
    let id = fleet.entry().course()?.id;
    let state = advance_plan(&mut plan, fleet.snapshot(), &web(), id, step).unwrap();
    fleet.plan = plan;
    state
}

/// Every device that has been reached reports this, and the driver takes the step that follows.
fn wave_reports(fleet: &mut TestFleet, state: &str, verdict: &str) -> Option<State> {
    for id in reached(fleet) {
        fleet.hear_state(&id, state, verdict);
    }
    take(fleet, &next_step(fleet)?)
}

#[test]
fn each_wave_begins_once_the_last_has_passed() {
    let mut fleet = fleet();
    send(&mut fleet, version("v2"), &waves("1,50%,100%")).unwrap();
    for size in [1, 5, 10] {
        assert_eq!(reached(&fleet).len(), size);
        assert_eq!(wave_reports(&mut fleet, "running", "probation"), None);
        wave_reports(&mut fleet, "running", "passed").unwrap();
    }
    assert_eq!((&fleet.entry().spec, &fleet.entry().rollout), (&version("v2").spec, &None));
}

#[test]
fn a_failure_halts_it_and_brings_back_the_stable_version_with_its_secret() {
    let key = || "key".parse().unwrap();
    let with_secret = |number| Entry { secrets: [(key(), number)].into(), ..version("v1") };
    let mut fleet = fleet();
    fleet.plan.deployments.insert(web(), Slot::Live(Entry { generation: 10, ..with_secret(1) }));
    fleet.plan.secrets.insert(key(), 2);
    send(&mut fleet, with_secret(2), &waves("1,100%")).unwrap();
    assert_eq!(wave_reports(&mut fleet, "rolled-back", "failed"), Some(State::Halted));
    assert_eq!(fleet.entry().rollout, None);
    assert_eq!((fleet.entry().secrets[&key()], fleet.plan.secrets[&key()]), (1, 1));
}

#[test]
fn two_drivers_open_only_one_wave_and_a_pause_opens_none() {
    let mut fleet = fleet();
    send(&mut fleet, version("v2"), &waves("1,2,100%")).unwrap();
    fleet.hear_state(&reached(&fleet)[0], "running", "passed");
    let step = next_step(&fleet).unwrap();
    assert_eq!(take(&mut fleet, &step), Some(State::Running));
    assert_eq!(take(&mut fleet, &step), None);
    take(&mut fleet, &Step::Pause);
    assert_eq!(wave_reports(&mut fleet, "running", "passed"), None);
    assert_eq!(reached(&fleet).len(), 2);
}

#[test]
fn the_first_wave_takes_a_device_that_can_try_the_change() {
    let mut fleet = fleet();
    fleet.fall_silent().hear("d3", json!({ "cordon": { "paused": true } }));
    let error = send(&mut fleet, version("v2"), &waves("1,100%")).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Conflict, "{error}");
    fleet.hear_state("d7", "running", "passed");
    send(&mut fleet, version("v2"), &waves("1,100%")).unwrap();
    assert!(reached(&fleet).contains(&"d7".into()));
}

#[test]
fn a_rollout_under_way_gives_way_only_when_told_to_and_keeps_its_stable_version() {
    let mut fleet = fleet();
    let error = send(&mut fleet, version("v2"), &waves("site=pariss,100%")).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Invalid, "{error}");
    send(&mut fleet, version("v2"), &waves("1,100%")).unwrap();
    let error = send(&mut fleet, version("v3"), &waves("1,100%")).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Conflict, "{error}");
    send(&mut fleet, version("v3"), &RolloutOptions { supersede: true, ..waves("1,100%") })
        .unwrap();
    assert_eq!(fleet.entry().stable().unwrap().spec, version("v1").spec);
}

#[test]
fn a_staged_version_reaches_no_device_until_it_is_resumed() {
    let mut fleet = fleet();
    send(&mut fleet, version("v2"), &RolloutOptions { stage: true, ..waves("3,100%") }).unwrap();
    assert_eq!(reached(&fleet).len(), 0);
    take(&mut fleet, &Step::Resume { max_failures: None, now: false });
    assert_eq!(reached(&fleet).len(), 3);
}
