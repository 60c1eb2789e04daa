//! Operators' and servers' clocks that are a year wrong, with a new and a released agent.

use crate::harness::*;
use crate::shop::agent;
use crate::{NEW, OLD};
use std::time::SystemTime;

const YEAR: i64 = 365;

struct Pair {
    devices: [Device; 2],
    rig: Rig,
}

impl Pair {
    fn start() -> Self {
        let rig = Rig::start();
        let devices = [("new", NEW), ("old", OLD)].map(|(name, build)| {
            let (id, config) = rig.config(name, "");
            rig.adopt(id, agent(build, &config))
        });
        Self { devices, rig }
    }

    /// Runs a `fleetctl` whose clock is `days` ahead. `FILE` stands for a folder.
    #[track_caller]
    fn ctl(&self, fleetctl: &str, days: i64, words: &str) -> String {
        let words = words.replace("FILE", &self.rig.dir.join(""));
        let mut launch = command(fleetctl, &Vec::from_iter(words.split(' ')));
        launch.env("NATS_URL", self.rig.nats.url());
        run_shifted(launch, days).ok()
    }

    /// Applies a version and relabels both, and sees that both obey.
    #[track_caller]
    fn obeys(&self, days: i64, version: &str) {
        let container = script("web", "exec sleep 999") + "network = 'none'";
        self.rig.dir.write(
            "app.toml",
            manifest("shop", &format!("{container}\nenv = {{ V = {version:?} }}")),
        );
        self.ctl(NEW.fleetctl, days, "apply -f FILEapp.toml --wait");
        for device in &self.devices {
            self.ctl(NEW.fleetctl, days, &format!("label device {} v={version}", device.id));
            self.rig.nats.wait_device(&device.id, version, |info| info["labels"]["v"] == version);
            assert_eq!(self.rig.podman.exec(&device.id, "echo $V").trim(), version);
        }
    }

    fn wait_for_return(&self) {
        for device in &self.devices {
            self.rig.wait_beats(device, 1);
            self.rig.nats.wait_status(&device.id, "online");
        }
    }

    /// How many days the plan's generation is ahead of the true time.
    fn lead(&self) -> i64 {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as i64;
        (self.rig.nats.plan()["generation"].as_i64().unwrap() - now + 43_200_000) / 86_400_000
    }
}

#[test]
fn an_operators_clock_decides_nothing() {
    let mut pair = Pair::start();
    for (days, version) in [(YEAR, "ahead"), (0, "right"), (-YEAR, "behind")] {
        pair.obeys(days, version);
        assert_eq!(pair.lead(), 0);
    }
    pair.rig.nats.wipe();
    pair.wait_for_return();
    pair.obeys(-YEAR, "wiped");
}

#[test]
fn what_a_wrong_clock_wrote_before_a_restore_can_be_overruled() {
    let mut pair = Pair::start();
    pair.obeys(0, "one");
    pair.ctl(NEW.fleetctl, 0, "backup FILEbackup");
    for device in &pair.devices {
        pair.ctl(OLD.fleetctl, YEAR, &format!("drain {}", device.id));
        pair.ctl(OLD.fleetctl, YEAR, &format!("label device {} v=ahead", device.id));
    }
    pair.ctl(OLD.fleetctl, YEAR, "delete deployment shop --yes --wait");
    assert_eq!(pair.lead(), YEAR);
    pair.rig.nats.wipe();
    pair.ctl(NEW.fleetctl, 0, "restore FILEbackup");
    pair.wait_for_return();
    for device in &pair.devices {
        pair.ctl(NEW.fleetctl, 0, &format!("uncordon {}", device.id));
    }
    pair.obeys(0, "two");
}

#[test]
fn a_servers_clock_that_jumps_either_way_freezes_nothing() {
    let mut pair = Pair::start();
    pair.obeys(0, "one");
    for (days, is_wiped, version) in
        [(YEAR, false, "ahead"), (0, false, "back"), (-YEAR, true, "wiped")]
    {
        pair.rig.nats.shift_clock(days);
        if is_wiped {
            pair.rig.nats.wipe();
        } else {
            pair.rig.nats.stop();
            pair.rig.nats.resume();
        }
        pair.wait_for_return();
        pair.obeys(0, version);
        assert_eq!(pair.lead(), YEAR);
    }
    pair.devices[0].end(Signal::KILL);
    pair.rig.nats.wait_status(&pair.devices[0].id, "offline");
}

#[test]
fn a_device_and_a_token_from_a_wrong_clock_work_at_once() {
    let site = Site::start();
    let out = site.dir.join("till");
    run_shifted(site.ctl_command(&["device", "add", "till", "--out", &out]), YEAR).ok();
    let _till = tunnel_alone(&site.url(), &format!("{out}/identity.pem"), |_| {});
    site.wait_connected("till");
    let token = run_shifted(site.ctl_command(&["token", "create"]), -YEAR).ok();
    agent(OLD, &site.joining("other", token.trim())).wait_ready();
}
