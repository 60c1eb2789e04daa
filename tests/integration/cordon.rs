//! `drain`, `pause`, `uncordon`, `wait`, `describe` and `delete volumes`.

use crate::harness::*;

fn shop(version: &str) -> String {
    let web = script("web", "echo start >> /data/starts; exec sleep 999");
    manifest(
        "shop",
        &format!(
            "{web}network = 'none'\nvolumes = ['data:/data', 'common:/common:shared']\nenv = {{ V = {version:?} }}"
        ),
    )
}

#[test]
fn a_drain_stops_all_and_keeps_the_data_across_a_reboot_and_reaches_a_device_that_was_offline() {
    let mut rig = Rig::start();
    let (mut a, mut b) = (rig.device("a", ""), rig.device("b", ""));
    rig.deploy(&shop("1"));
    rig.podman.exec(&a.id, "echo kept > /scratch");
    b.end(Signal::TERM);
    rig.ctl(&["wait", "device", &b.id, "--for", "offline"]).ok();
    rig.ctl(&["drain", "-l", "*"]).fails(1, "This stops every container on 2 devices");
    assert_has(
        &rig.ctl(&["drain", "-l", "*", "--yes"]).err,
        &format!("reaches 1 device ({}) when back online", b.id),
    );
    assert!(rig.podman.running(&a.id).is_empty());
    assert_has(&rig.ctl(&["get", "devices"]).ok(), "online,drained");
    b.restart();
    rig.ctl(&["wait", "device", "-l", "*", "--for", "drained"]).ok();
    assert!(rig.podman.running(".shop.").is_empty());

    rig.nats.stop();
    rig.reboot(&mut a);
    a.wait_condition("nats-unreachable");
    rig.nats.resume();
    rig.wait_beats(&a, 3);
    assert!(rig.podman.running(".shop.").is_empty());
    assert_has(
        &rig.ctl(&["describe", "pod", &a.id, "shop"]).ok(),
        "`fleetctl uncordon` starts it again",
    );

    rig.ctl(&["uncordon", &a.id]).ok();
    rig.ctl(&["wait", "deployment", "shop"]).ok();
    assert_eq!(rig.podman.exec(&a.id, "cat /data/starts /scratch"), "start\nstart\nkept\n");
    assert!(!rig.ctl(&["get", "events"]).ok().contains("crashed"));
    assert_has(&rig.apply(&shop("2"), &["--waves", "1"]).ok(), "rolled out to 1 device");
    assert!(rig.podman.running(&b.id).is_empty());
}

#[test]
fn a_paused_device_keeps_its_versions_alive_through_changes_and_reboots_and_then_catches_up() {
    let rig = Rig::start();
    let (mut a, b) = (rig.device("a", ""), rig.device("b", ""));
    rig.deploy(&shop("1"));
    rig.deploy(&shop("1").replace("shop", "old"));
    rig.ctl(&["pause", &a.id]).ok();
    assert_has(&rig.apply(&shop("2"), &["--wait"]).ok(), "1 running, 1 paused");
    rig.ctl(&["delete", "deployment", "old", "--yes", "--wait"]).ok();
    rig.deploy(&shop("1").replace("shop", "new"));
    let has = |device: &Device| {
        ["new", "old", "shop"]
            .map(|name| rig.podman.running(&format!("{}.{name}.", device.id)).len())
    };
    let version = |device: &Device| rig.podman.exec(&format!("{}.shop.", device.id), "printf $V");
    rig.reboot(&mut a);
    wait_until("both to recover", || (has(&a), has(&b)) == ([0, 1, 1], [1, 0, 1]));
    rig.wait_beats(&a, 3);
    assert_eq!((has(&a), version(&a), version(&b)), ([0, 1, 1], "1".into(), "2".into()));
    rig.ctl(&["delete", "volumes", "old", "--device", &a.id, "--yes"])
        .fails(1, "it has not removed old");

    rig.ctl(&["uncordon", "-l", "*"]).ok();
    rig.ctl(&["wait", "deployment", "old", "--for=delete"]).ok();
    rig.ctl(&["wait", "deployment", "shop", "new"]).ok();
    assert_eq!((has(&a), version(&a)), ([1, 0, 1], "2".into()));
}

#[test]
fn volumes_go_only_when_asked_and_only_those_of_the_deleted_deployment() {
    let rig = Rig::start();
    let (a, _b) = (rig.device("a", ""), rig.device("b", ""));
    rig.deploy(&shop("1"));
    rig.deploy(&shop("1").replace("shop", "shop2"));
    let volumes = || rig.podman.run(&["volume", "ls", "-q"]);
    rig.ctl(&["delete", "volumes", "shop", "--yes"]).fails(1, "shop is not deleted");
    rig.ctl(&["scale", "shop", "--replicas", "0", "--wait"]).ok();
    rig.ctl(&["delete", "volumes", "shop", "--device", &a.id, "--yes"])
        .fails(1, "it has not removed shop");
    rig.ctl(&["delete", "deployment", "shop", "--yes", "--wait"]).ok();
    assert_has(
        &rig.ctl(&["delete", "volumes", "shop", "--dry-run"]).ok(),
        &format!("{0} has default.{0}.shop.data", a.id),
    );
    rig.ctl(&["delete", "volumes", "shop"])
        .fails(1, "This erases 2 volumes of shop for good, on 2 devices");
    assert_eq!(volumes().lines().count(), 6);

    let mut terminal = Terminal::run(&rig.nats.ctl_command(&["delete", "volumes", "shop"]));
    terminal.wait_shown("[y/N]");
    terminal.press("y\r");
    assert_eq!(terminal.wait(), Some(0));
    assert!(volumes().lines().count() == 4 && !volumes().contains(".shop."));
}

#[test]
fn describe_says_why_a_deployment_is_not_running_here_and_wait_says_what_it_lacks() {
    let rig = Rig::start();
    let (lab, shop_floor) =
        (rig.device("a", "[labels]\nring = 'lab'"), rig.device("b", "[labels]\nring = 'shop'"));
    let why = |device: &Device, name: &str, text: &str| {
        wait_until(text, || {
            rig.ctl(&["describe", "deployment", name, "--device", &device.id]).ok().contains(text)
        });
        assert_has(&rig.ctl(&["describe", "device", &device.id]).ok(), text);
    };
    let named = |name, more: &str| manifest(name, &(script("web", "exec sleep 999") + more));
    rig.apply(&named("picky", ""), &["-l", "ring=lab"]).ok();
    why(&shop_floor, "picky", "the selector needs ring=lab, and the device has ring=shop");
    rig.apply(&named("bold", "privileged = true"), &[]).ok();
    why(&lab, "bold", "add \"privileged\" to `allow`");
    rig.ctl(&["wait", "deployment", "bold"]).fails(1, "refused");
    rig.apply(
        &named("lost", "").replace(IMAGE, &format!("127.0.0.1:{}/none:1", free_port())),
        &["--no-pin"],
    )
    .ok();
    why(&lab, "lost", "can't pull");
    rig.ctl(&["wait", "deployment", "lost", "--timeout", "1s"]).fails(28, "retrying: can't pull");

    rig.deploy(&named("app", ""));
    rig.apply(
        &named("app", "").replace("exec sleep 999", "exit 9"),
        &["--waves", "ring=lab", "--timeout", "0s"],
    )
    .fails(1, "waits in wave 1/2");
    why(&lab, "app", "exited with code 9");
    why(&shop_floor, "app", "in wave 1/2 (ring=lab), which doesn't include it");

    rig.ctl(&["wait", "node/late", "--timeout", "0"]).fails(28, "late has never reported");
    rig.ctl(&["wait", "device", &lab.id, "--for", "onlin"]).fails(1, "online");
    let mut waiting = Process::spawn(&mut rig.nats.ctl_command(&["wait", "device", "late"]));
    let _late = Agent::start(&config("late", &rig.nats.url(), ""));
    waiting.wait().ok();
}
