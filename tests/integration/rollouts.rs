//! Changes that go through several real agents in waves.

use crate::harness::*;
use serde_json::Value;

/// Three devices, of which the first is in the lab, running `v1`.
struct Shops {
    devices: Vec<Device>,
    rig: Rig,
}

/// A release whose container has the variable `V`.
fn release(version: &str, waves: &str) -> String {
    let rollout =
        if waves.is_empty() { String::new() } else { format!("[rollout]\nwaves = [{waves}]\n") };
    manifest(
        "shop",
        &format!(
            "{}network = 'none'\nenv = {{ V = {version:?} }}\n{rollout}",
            script("web", "exec sleep 999")
        ),
    )
}

fn slowly(release: &str, seconds: u32) -> String {
    release.replace("probation = 1", &format!("probation = {seconds}"))
}

impl Shops {
    fn empty() -> Self {
        let rig = Rig::start();
        let devices = [("a", "[labels]\nring = 'lab'"), ("b", ""), ("c", "")]
            .map(|(name, more)| rig.device(name, more));
        Self { devices: devices.into(), rig }
    }

    fn start() -> Self {
        let shops = Self::empty();
        shops.rig.deploy(&release("v1", ""));
        shops
    }

    /// What a variable is on each device, or `-` where nothing runs.
    fn values(&self, variable: &str) -> Vec<String> {
        let value = |device: &Device| {
            let (id, _) = self.rig.podman.running(&device.id).pop()?;
            let outcome = run(&mut self.rig.podman.command(&[
                "exec",
                &id,
                "sh",
                "-c",
                &format!("printf %s ${variable}"),
            ]));
            (outcome.code == Some(0)).then_some(outcome.out)
        };
        self.devices.iter().map(|device| value(device).unwrap_or("-".into())).collect()
    }

    #[track_caller]
    fn wait_versions(&self, expected: [&str; 3]) {
        wait_until(&format!("{expected:?}"), || self.values("V") == expected);
    }

    fn containers(&self) -> Vec<Vec<(String, u64)>> {
        self.devices.iter().map(|device| self.rig.podman.running(&device.id)).collect()
    }

    fn spawn(&self, args: &[&str]) -> Process {
        Process::spawn(&mut self.rig.nats.ctl_command(args))
    }

    fn spawn_apply(&self, manifest: &str) -> Process {
        self.spawn(&[
            "apply",
            "-f",
            &self.rig.dir.write(&format!("{}.toml", fastrand::u32(..)), manifest),
        ])
    }

    fn status(&self) -> Value {
        self.rig.ctl(&["rollout", "status", "shop", "-o", "json"]).json()
    }

    /// The status of each revision.
    fn history(&self) -> Vec<String> {
        let all = self.rig.ctl(&["rollout", "history", "deployment/shop", "-o", "json"]).json();
        all.as_array().unwrap().iter().map(|one| one["status"].as_str().unwrap().into()).collect()
    }
}

#[test]
fn a_good_release_goes_through_every_wave_in_turn_and_can_be_undone_and_restarted() {
    let shops = Shops::start();
    let (rig, next) = (&shops.rig, release("v2", "'ring=lab', '10%'"));
    assert_has(
        &rig.apply(&next, &["--dry-run"]).ok(),
        &format!("first wave would be 1 device ({})", shops.devices[0].id),
    );
    let mut events = Wire::subscribe(&rig.nats, "fleet.default.up.event.*");
    let said = rig.apply(&next, &[]).ok();
    for line in [
        "wave 1/3 (ring=lab): 1 running",
        "wave 2/3 (10%): 1 running",
        "wave 3/3 (100%): 1 running",
        "shop rolled out to 3 devices",
    ] {
        assert_has(&said, line);
    }
    let reasons: Vec<Value> = events.drain().iter().map(|event| event["reason"].clone()).collect();
    assert_eq!(
        reasons,
        ["workload-starting", "workload-passed"].repeat(3),
        "each began after the last had passed"
    );
    assert_eq!(shops.values("V"), ["v2"; 3]);
    rig.ctl(&["rollout", "status", "shop"]).ok();
    assert_has(&rig.apply(&next, &[]).ok(), "unchanged:");

    rig.ctl(&["rollout", "undo", "shop", "--wait"]).ok();
    assert_eq!(shops.values("V"), ["v1"; 3]);
    assert_eq!(shops.history(), ["replaced", "replaced", "current"]);
    assert_has(
        &rig.ctl(&["rollout", "history", "shop", "--revision", "2"]).ok(),
        "[rollout]\nwaves = [\"ring=lab\", \"10%\", \"100%\"]",
    );

    let before = shops.containers();
    assert_has(&rig.ctl(&["rollout", "restart", "shop"]).ok(), "wave 3/3");
    let restarted = shops.containers();
    assert!(before.iter().zip(&restarted).all(|(old, new)| new.len() == 1 && old != new));
    rig.deploy(&slowly(&release("v1", ""), 2));
    assert_eq!(shops.containers(), restarted, "the next apply does not undo the restart");
}

#[test]
fn a_release_that_crashes_after_five_seconds_never_gets_past_the_first_wave() {
    let shops = Shops::start();
    let before = shops.containers();
    let crash = slowly(&release("v2", "1"), 30)
        .replace("exec sleep 999", "sleep 5; echo out of cheese; exit 3");
    let outcome = shops.rig.apply(&crash, &[]);
    outcome.fails(1, "rolled-back: web exited with code 3; last output: out of cheese");
    outcome.fails(1, "halted in wave 1/2; devices that are online are back on spec");
    assert_eq!(shops.values("V"), ["v1"; 3]);
    assert_eq!(before.iter().zip(shops.containers()).filter(|(old, new)| *old != new).count(), 1);
    assert_eq!(shops.history(), ["current", "halted"]);
    shops.rig.ctl(&["rollout", "status", "shop"]).fails(1, "out of cheese");
    shops.rig.ctl(&["rollout", "undo", "shop"]).fails(1, "undone already");
    shops
        .rig
        .apply(&crash, &["--waves", "1,ring=lba"])
        .fails(1, "no device of the fleet matches the wave ring=lba");

    // However many failures are tolerated, a wave in which nobody passed is no proof.
    let at_once = crash.replace("sleep 5; ", "");
    let outcome = shops.rig.apply(&at_once, &["--max-failures", "1"]);
    outcome.fails(1, "on 2 devices");
    outcome.fails(1, "halted in wave 1/2");
}

#[test]
fn a_release_whose_device_goes_silent_is_halted_and_one_that_was_offline_before_catches_up() {
    let mut shops = Shops::start();
    let before = shops.containers();
    let mut driver = shops.spawn_apply(&slowly(&release("v2", "'ring=lab'"), 600));
    driver.wait_stdout("1 on-probation");
    shops.devices[0].signal(Signal::STOP);
    driver.wait().fails(
        1,
        &format!("({}): went silent: it was last heard on-probation", shops.devices[0].id),
    );
    assert_eq!(shops.containers()[1..], before[1..]);
    shops.devices[0].signal(Signal::CONT);
    shops.wait_versions(["v1"; 3]);

    shops.devices[0].end(Signal::KILL);
    shops.rig.nats.wait_status(&shops.devices[0].id, "offline");
    shops
        .rig
        .apply(&release("v3", "'ring=lab'"), &[])
        .fails(1, "the first wave, ring=lab, has no online device");
    let outcome = shops.rig.apply(&release("v3", ""), &["--waves", "1%,ring=lab"]);
    assert_has(&outcome.err, "when back online");
    assert_has(&outcome.ok(), "wave 1/3 (1%): 1 running");
    assert_eq!(shops.values("V"), ["v1", "v3", "v3"]);
    shops.devices[0].restart();
    shops.wait_versions(["v3"; 3]);
}

#[test]
fn a_halt_in_a_later_wave_returns_those_that_passed_and_halting_a_first_deployment_removes_nothing()
{
    let shops = Shops::empty();
    let (rig, picky) = (&shops.rig, |version| {
        release(version, "'ring=lab'")
            .replace("exec sleep", "[ ${label.ring:-none} = lab ]; exec sleep")
    });
    rig.apply(&picky("v1").replace("'ring=lab'", "'ring=lab', 2"), &[])
        .fails(1, "no stable version to go back to, so devices keep what they have");
    let lab = shops.containers().remove(0);
    rig.wait_beats(&shops.devices[0], 3);
    assert_eq!((lab.len(), &shops.containers()[0]), (1, &lab));
    assert_has(&rig.ctl(&["get", "deployments"]).ok(), "halted");
    rig.ctl(&["rollout", "restart", "shop"]).fails(1, "was halted");

    rig.apply(&release("v1", "'ring=lab'"), &[]).ok();
    let outcome = rig.apply(&picky("v2"), &[]);
    assert_has(&outcome.out, "wave 1/2 (ring=lab): 1 running");
    outcome.fails(1, "halted in wave 2/2");
    shops.wait_versions(["v1"; 3]);

    let tolerated = rig.apply(&picky("v2"), &["--max-failures", "2"]);
    assert_has(&tolerated.err, "warning: shop on 2 devices");
    assert_has(&tolerated.ok(), "rolled out to 1 device");
}

#[test]
fn a_rollout_waits_when_its_driver_is_killed_and_two_that_resume_it_do_not_skip_a_wave() {
    let shops = Shops::start();
    let (rig, next) = (&shops.rig, slowly(&release("v2", "'ring=lab', '1%'"), 3));
    let mut driver = shops.spawn_apply(&next);
    driver.wait_stdout("wave 1/3");
    assert_eq!(shops.status()["driven"], true);
    driver.end(Signal::KILL);
    wait_until("the listing to say so", || {
        rig.ctl(&["get", "deployments"])
            .ok()
            .contains("wave 1/3, no driver: 1 running, 2 awaiting-wave")
    });
    assert_eq!(shops.values("V"), ["v2", "v1", "v1"]);
    rig.ctl(&["rollout", "status", "shop"]).fails(1, "`fleetctl rollout resume shop` goes on");
    rig.apply(&release("v3", ""), &[]).fails(1, "--supersede");

    let mut events = Wire::subscribe(&rig.nats, "fleet.default.up.event.*");
    let drivers = [(); 2].map(|()| shops.spawn(&["rollout", "resume", "shop"]));
    for mut driver in drivers {
        assert_has(&driver.wait().ok(), "shop rolled out");
    }
    let reasons: Vec<Value> = events.drain().iter().map(|event| event["reason"].clone()).collect();
    assert_eq!(reasons, ["workload-starting", "workload-passed"].repeat(2));
    assert_eq!(shops.values("V"), ["v2"; 3]);
}

#[test]
fn of_two_applies_one_wins_and_a_superseded_driver_can_change_nothing() {
    let shops = Shops::start();
    let mut racers =
        ["v2", "v3"].map(|version| shops.spawn_apply(&slowly(&release(version, "'ring=lab'"), 4)));
    let lost =
        wait_for("one to be refused", || racers.iter_mut().position(|one| !one.is_running()));
    racers[lost].wait().fails(1, "a rollout of shop is under way");
    let old = &mut racers[1 - lost];
    old.wait_stdout("on-probation");
    old.signal(Signal::STOP);

    let next = slowly(&release("v4", "'ring=lab'"), 600);
    shops.rig.apply(&next, &["--supersede", "--timeout", "1s"]).fails(1, "waits in wave 1/2");
    shops.wait_versions(["v4", "v1", "v1"]);
    let before = shops.status();
    old.signal(Signal::CONT);
    old.wait().fails(1, "was halted or replaced");
    assert_eq!((&shops.status()["id"], &shops.status()["unreached"]), (&before["id"], &2.into()));

    shops.rig.ctl(&["rollout", "undo", "shop"]).ok();
    assert_eq!(shops.values("V"), ["v1"; 3], "the old stable was kept");
    assert_eq!(shops.history(), ["current", "superseded", "halted"]);
}

#[test]
fn a_paused_rollout_begins_no_wave_and_the_driver_outlasts_the_server() {
    let mut shops = Shops::start();
    let mut driver = shops.spawn_apply(&slowly(&release("v2", "'ring=lab'"), 4));
    driver.wait_stdout("wave 1/2");
    shops.rig.ctl(&["rollout", "pause", "shop"]).ok();
    driver.wait_stdout("wave 1/2 (ring=lab): 1 running");
    shops.rig.wait_beats(&shops.devices[1], 3);
    assert_eq!(shops.values("V"), ["v2", "v1", "v1"]);

    // Devices come back later than the driver, and look silent until they do.
    shops.devices.iter().for_each(|device| device.signal(Signal::STOP));
    shops.rig.nats.stop();
    driver.wait_log("trying again");
    shops.rig.nats.resume();
    driver.wait_stdout("1 silent");
    shops.devices.iter().for_each(|device| device.signal(Signal::CONT));
    shops.devices.iter().for_each(|device| drop(shops.rig.nats.wait_status(&device.id, "online")));
    shops.rig.ctl(&["rollout", "resume", "shop"]).ok();
    driver.wait().ok();
    assert_eq!(shops.values("V"), ["v2"; 3]);
}

#[test]
fn a_driver_that_was_suspended_fails_no_device_for_the_heartbeats_that_it_has_yet_to_read() {
    let shops = Shops::start();
    let mut driver = shops.spawn_apply(&slowly(&release("v2", "'ring=lab'"), 2));
    driver.wait_stdout("1 on-probation");
    driver.signal(Signal::STOP);
    shops.rig.wait_beats(&shops.devices[0], 6);
    driver.signal(Signal::CONT);
    driver.wait().ok();
    assert_eq!(shops.values("V"), ["v2"; 3]);
}

#[test]
fn a_changed_secret_goes_through_the_same_waves_and_a_bad_one_is_withdrawn() {
    let shops = Shops::empty();
    let rig = &shops.rig;
    rig.ctl(&["secret", "set", "key", "first"]).ok();
    let app = |version| {
        release(version, "'ring=lab'")
            .replace("exec sleep", "[ $KEY != wrong ]; exec sleep")
            .replace("env =", "secrets = { KEY = 'key' }\nenv =")
    };
    rig.apply(&app("v1"), &[]).ok();
    let before = shops.containers();
    rig.ctl(&["secret", "set", "key", "wrong"]).fails(1, "halted in wave 1/2");
    assert_eq!(shops.containers()[1..], before[1..]);
    rig.apply(&app("v2"), &[]).ok();
    assert_eq!(shops.values("KEY"), ["first"; 3]);
    assert_has(&rig.ctl(&["secret", "set", "key", "second"]).ok(), "wave 2/2 (100%): 2 running");
    assert_eq!(shops.values("KEY"), ["second"; 3]);
    rig.ctl(&["rollout", "undo", "shop"]).fails(1, "was a secret");

    // Those with a value of their own would pass any other, so none of them is the canary.
    for device in &shops.devices[..2] {
        rig.ctl(&["secret", "set", "key", "own", "--device", &device.id]).ok();
    }
    rig.ctl(&["secret", "set", "key", "wrong", "--waves", "1"]).fails(1, "halted in wave 1/2");
}

#[test]
fn after_an_outage_no_wave_begins_before_devices_have_had_time_to_reconnect() {
    let mut shops = Shops::start();
    let mut driver = shops.spawn_apply(&slowly(&release("v2", "'ring=lab', '1%'"), 6));
    driver.wait_stdout("on-probation");
    shops.devices[1..].iter().for_each(|device| device.signal(Signal::STOP));
    shops.rig.nats.stop();
    driver.wait_log("trying again");
    shops.rig.nats.resume();
    driver.wait_stdout("wave 1/3 (ring=lab): 1 running");
    shops.rig.wait_beats(&shops.devices[0], 3);
    assert_eq!(shops.status()["unreached"], 2);
    shops.devices[1..].iter().for_each(|device| device.signal(Signal::CONT));
    assert_has(&driver.wait().ok(), "wave 2/3 (1%): 1 running");
}

#[test]
fn nothing_but_an_apply_makes_a_restored_version_current_again() {
    let shops = Shops::empty();
    let (rig, backup) = (&shops.rig, shops.rig.dir.join("backup"));
    let app = |version, waves| {
        release(version, waves).replace("env =", "secrets = { KEY = 'key' }\nenv =")
    };
    rig.ctl(&["secret", "set", "key", "first"]).ok();
    rig.deploy(&app("v1", ""));
    rig.ctl(&["backup", &backup]).ok();
    rig.deploy(&app("v2", ""));
    rig.ctl(&["restore", &backup, "--yes"]).ok();
    rig.ctl(&["secret", "set", "key", "second"]).ok();
    rig.ctl(&["rollout", "restart", "shop"]).fails(1, "later version");
    rig.apply(&slowly(&app("v3", "'ring=lab'"), 600), &["--timeout", "0s"])
        .fails(1, "waits in wave 1/2");
    shops.wait_versions(["v3", "v2", "v2"]);
    rig.wait_beats(&shops.devices[1], 2);
    assert_eq!(shops.values("V"), ["v3", "v2", "v2"]);
}

#[test]
fn a_terminal_gets_a_bar_for_each_wave() {
    let shops = Shops::start();
    let file = shops.rig.dir.write("next.toml", release("v2", "'ring=lab'"));
    let mut terminal = Terminal::run(&shops.rig.nats.ctl_command(&["apply", "-f", &file]));
    terminal.wait_shown("shop wave 2/2 (100%)     [                    ] not begun");
    terminal.wait_shown("shop wave 2/2 (100%)     [====================] 2 running");
    assert_eq!(terminal.wait(), Some(0));
}

#[test]
fn devices_are_still_online_after_a_slow_answer_to_a_question() {
    let shops = Shops::start();
    let answer_slowly = |args: &[&str]| {
        let mut terminal = Terminal::run(&shops.rig.nats.ctl_command(args));
        terminal.wait_shown("[y/N]");
        shops.rig.wait_beats(&shops.devices[0], 7);
        terminal.press("y\r");
        assert_eq!(terminal.wait(), Some(0), "{}", terminal.shown());
        assert!(!terminal.shown().contains("online"), "{}", terminal.shown());
    };
    let next = shops.rig.dir.write("next.toml", release("v2", "1"));
    answer_slowly(&["apply", "-f", &next, "-l", "ring=lab"]);
    shops.wait_versions(["v2", "-", "-"]);
    answer_slowly(&["drain", "-l", "ring=lab"]);
    assert_eq!(shops.values("V"), ["-", "-", "-"]);
}
