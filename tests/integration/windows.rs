//! Update windows, and versions that are staged.

use crate::harness::*;

/// A device in Tokyo that takes updates from two to four, with its clock set by the file `clock`.
pub fn till(rig: &Rig, trusted: bool, clock: &str) -> Device {
    let (id, config) = rig.config("a", "");
    let config = config.replace(
        "[runtime]",
        &format!("[runtime]\nupdate_window = '02:00-04:00'\ntrust_clock = {trusted}"),
    );
    let agent = Agent::start_with(&config, |dir, launch| {
        fake_clock(launch, &dir.write("clock", clock));
        launch.env("TZ", "JST-9");
        // As on a system where nothing vouches for the clock.
        let script = "mount -t tmpfs none /run; exec \"$@\"";
        let mut wrapped = command("unshare", &["--mount", "sh", "-ec", script, "sh", "env"]);
        let variables = launch
            .get_envs()
            .map(|(name, value)| format!("{}={}", name.display(), value.unwrap().display()));
        wrapped.args(variables).arg(AGENT).args(launch.get_args());
        *launch = wrapped;
    });
    rig.adopt(id, agent)
}

const NOON: &str = "@2040-06-01 12:00:00";
const NIGHT: &str = "@2040-06-02 03:00:00";

#[test]
fn a_delivered_image_comes_ahead_of_the_window_which_then_needs_no_server() {
    let (mut rig, layers, port) = (Rig::start(), Layers::new(), free_port());
    let mut device = till(&rig, true, NOON);
    rig.deploy(&manifest("shop", &web(port, "first")));
    let second = manifest("shop", &web(port, "second"));
    rig.apply(&second, &["--delivery", "fleet", "--images-from", &layers.image(IMAGE, &[])]).ok();
    rig.wait_state(&device, "shop", "deferred");
    wait_page(port, "first");
    rig.nats.stop();
    device.dir.write("clock", NIGHT);
    device.restart();
    wait_page(port, "second");
}

#[test]
fn a_swap_waits_for_the_window_but_crash_recovery_and_rollbacks_do_not() {
    let (rig, port) = (Rig::start(), free_port());
    let mut device = till(&rig, true, NOON);
    let version = |page| manifest("shop", &web(port, page));
    rig.deploy(&version("first"));
    assert_has(
        &rig.apply(&version("second"), &["--wait"]).err,
        "waits for an update window or lock on 1 device",
    );
    assert_eq!(
        rig.wait_state(&device, "shop", "deferred")["reason"],
        "waits for the update window 02:00-04:00 (JST)"
    );

    let before = rig.podman.running(".shop.");
    rig.podman.run(&["kill", &before[0].0]);
    wait_until("a restart", || {
        rig.podman.running(".shop.").first().is_some_and(|now| *now != before[0])
    });
    rig.reboot(&mut device);
    wait_page(port, "first");
    rig.wait_beats(&device, 3);
    assert_eq!(rig.podman.running(".shop.")[0].0, before[0].0);

    device.dir.write("clock", NIGHT);
    wait_page(port, "second");
    rig.wait_workload(&device, "shop", "passed", |one| one["verdict"] == "passed");
    device.dir.write("clock", NOON);
    rig.apply(&version("third"), &["--now", "--wait"]).ok();
    wait_page(port, "third");
    rig.ctl(&["rollout", "undo", "shop", "--wait"]).ok();
    wait_page(port, "second");
    rig.apply(&manifest("shop", &script("web", "exit 1")), &["--now", "--wait"])
        .fails(1, "rolled-back");
    wait_page(port, "second");
}

#[test]
fn a_halt_goes_back_outside_the_window_from_a_version_that_had_passed() {
    let (rig, port) = (Rig::start(), free_port());
    let device = till(&rig, true, NOON);
    let _other = rig.device("b", "[labels]\nlate = 'yes'");
    let version =
        |page: &str| manifest("shop", &web(port, page).replace(&format!(":{port}:"), "::"));
    let page = || rig.podman.exec(&device.id, "cat /www/index.html");
    rig.deploy(&version("first"));
    let mut driver = Process::spawn(&mut rig.nats.ctl_command(&[
        "apply",
        "--waves",
        "!late",
        "-f",
        &rig.dir.write("next.toml", version("second")),
    ]));
    driver.wait_stdout("wave 1/2 (!late): 1 deferred");
    rig.ctl(&["rollout", "pause", "shop"]).ok();
    device.dir.write("clock", NIGHT);
    driver.wait_stdout("wave 1/2 (!late): 1 running");
    assert_eq!(page(), "second");
    device.dir.write("clock", NOON);
    rig.ctl(&["rollout", "undo", "shop", "--wait"]).ok();
    assert_eq!(page(), "first");
    driver.wait().fails(1, "halted");
}

#[test]
fn a_device_whose_clock_is_not_synchronised_waits_and_says_so() {
    let (rig, port) = (Rig::start(), free_port());
    let device = till(&rig, false, NIGHT);
    rig.deploy(&manifest("shop", &web(port, "first")));
    rig.apply(&manifest("shop", &web(port, "second")), &[]).ok();
    rig.wait_reason(&device, "shop", "the clock is not synchronised");
    wait_page(port, "first");
    device.in_namespace("mkdir -p /run/systemd/timesync; touch /run/systemd/timesync/synchronized");
    wait_page(port, "second");
}

#[test]
fn a_staged_version_is_pulled_but_not_started_and_then_needs_no_registry() {
    let (rig, mut registry, port) = (Rig::start(), Registry::start(false), free_port());
    let mut device = rig.device("a", "");
    let version = |image: &str| {
        manifest(
            "shop",
            &format!(
                "[containers.web]\nimage = {image:?}\nstop_timeout = 0\nports = ['127.0.0.1:{port}:80']"
            ),
        )
    };
    let [first, second, third] =
        ["first", "second", "third"].map(|page| registry.push(&format!("shop:{page}"), page).1);

    assert_has(&rig.apply(&version(&first), &["--stage", "--wait"]).ok(), "shop: 1 staged");
    assert!(rig.podman.has_image(&first) && rig.podman.containers(".shop.").is_empty());
    rig.deploy(&version(&first));
    let before = rig.podman.running(".shop.");

    rig.apply(&version(&third), &["--stage", "--wait"]).ok();
    rig.apply(&version(&second), &["--stage", "--wait"]).ok();
    wait_until("what is no longer staged to be pruned", || !rig.podman.has_image(&third));
    assert_has(&rig.ctl(&["get", "deployments"]).ok(), "staged: 1 staged");
    rig.ctl(&["rollout", "restart", "shop"]).fails(1, "is staged");
    registry.stop();
    device.restart();
    rig.wait_beats(&device, 3);
    assert_eq!(rig.podman.running(".shop."), before);
    rig.ctl(&["rollout", "resume", "shop"]).ok();
    wait_page(port, "second");
}
