//! Workloads through power cuts, partitions, full disks and a podman that fails.

use crate::harness::*;

#[test]
fn after_an_offline_boot_in_1970_workloads_return_with_their_files() {
    let (mut rig, mut registry, port) = (Rig::start(), Registry::start(false), free_port());
    let (id, config) = rig.config("a", "");
    let clock = rig.dir.write("clock", "+0");
    let mut device =
        rig.adopt(id, Agent::start_with(&config, |_, launch| fake_clock(launch, &clock)));
    let files = "files = { \"/www/index.html\" = { text = \"cached\" } }";
    let image = registry.push("shop:1", "").0;
    rig.deploy(&manifest(
        "shop",
        &format!("[containers.web]\nimage = {image:?}\nports = [\"127.0.0.1:{port}:80\"]\n{files}"),
    ));

    rig.nats.stop();
    registry.stop();
    rig.dir.write("clock", "@1970-01-01 00:00:10");
    std::fs::remove_dir_all(device.state("files")).unwrap();
    rig.reboot(&mut device);
    wait_page(port, "cached");
    device.wait_condition("clock-behind");
}

#[test]
fn a_long_partition_restarts_nothing_and_a_change_made_meanwhile_arrives() {
    let (rig, port) = (Rig::start(), free_port());
    let relay = Relay::to(rig.nats.port);
    let (id, config) = rig.config("a", "");
    let device = rig.adopt(
        id,
        Agent::start(&config.replace(&rig.nats.url(), &format!("127.0.0.1:{}", relay.port))),
    );
    rig.deploy(&manifest("old", &script("app", "exec sleep 999")));
    let before = rig.podman.running(".old.");

    relay.go_silent();
    rig.nats.wait_status(&device.id, "offline");
    assert_has(&rig.ctl(&["get", "pods"]).ok(), "was running (device offline)");
    rig.apply(&manifest("new", &web(port, "late")), &["--wait"])
        .fails(1, "selects no online device");
    relay.heal();
    wait_page(port, "late");
    assert_eq!(rig.podman.running(".old."), before);
}

#[test]
fn being_killed_at_any_moment_of_an_update_ends_in_the_new_version() {
    let (rig, port) = (Rig::start(), free_port());
    let mut device = rig.device("a", "");
    let version =
        |page: &str| manifest("shop", &(script("side", "exec sleep 999") + &web(port, page)));
    rig.deploy(&version("first"));
    let untouched = rig.podman.running(".side.");
    for delay_ms in [0, 15, 40, 80, 150, 250, 400, 700] {
        rig.apply(&version(&delay_ms.to_string()), &[]).ok();
        std::thread::sleep(std::time::Duration::from_millis(delay_ms));
        device.restart();
        wait_page(port, &delay_ms.to_string());
    }
    rig.wait_workload(&device, "shop", "passed", |one| one["verdict"] == "passed");
    assert_eq!(rig.podman.containers("").len(), 2);
    assert_eq!(rig.podman.running(".side."), untouched);
}

#[test]
fn damaged_state_removes_nothing_and_is_mended() {
    let (mut rig, port) = (Rig::start(), free_port());
    let mut device = rig.device("a", "");
    rig.deploy(&manifest("shop", &web(port, "up")));
    rig.nats.stop();

    device.end(Signal::TERM).ok();
    let saved = std::fs::read(device.state("workload.shop.json")).unwrap();
    std::fs::write(device.state("workload.shop.json"), &saved[..saved.len() / 2]).unwrap();
    device.restart();
    device.wait_log("state-repaired");
    rig.reboot(&mut device);
    wait_page(port, "up");

    let before = rig.podman.running("");
    device.end(Signal::KILL);
    for file in ["workload.shop.json", "workload.shop.copy", "plan.json", "plan.copy"] {
        std::fs::write(device.state(file), vec![0; saved.len()]).unwrap();
    }
    device.restart();
    device.wait_condition("state-unreadable");
    rig.nats.resume();
    rig.wait_workload(&device, "shop", "passed anew", |_| device.log().contains("workload-passed"));
    device.wait_cleared("state-unreadable");
    assert_eq!(rig.podman.running(""), before);
}

#[test]
fn an_update_waits_for_room_to_save_the_state() {
    let (rig, port) = (Rig::start(), free_port());
    let (id, config) = rig.config("a", "");
    let device = rig.adopt(
        id,
        Agent::start_in_namespace(&config, "mkdir state; mount -t tmpfs -o size=256k none state"),
    );
    rig.deploy(&manifest("shop", &web(port, "old")));
    rig.wait_beats(&device, 2);
    device.in_namespace("! cat /dev/zero > state/filler 2>&-");

    rig.apply(&manifest("shop", &web(port, "new")), &[]).ok();
    rig.wait_reason(&device, "shop", "waits until the state can be saved");
    device.wait_condition("state-unwritable");
    wait_page(port, "old");

    device.in_namespace("rm state/filler");
    wait_page(port, "new");
    device.wait_cleared("state-unwritable");
}

#[test]
fn with_podman_absent_or_hung_heartbeats_go_on_and_work_resumes() {
    // The other tests' podmans share one DNS server, and a repair of that would hang halfway.
    Host::run(|_| {
        let (mut rig, port) = (Rig::start(), free_port());
        rig.podman.kill_service();
        let device = rig.device("a", "");
        assert_eq!(device.wait_condition("runtime-unavailable: can't reach podman at").0, 503);
        run(&mut command(AGENT, &["doctor", "--config", &device.dir.join("config.toml")]))
            .fails(1, "FAIL podman");
        rig.apply(&manifest("shop", &web(port, "one")), &[]).ok();
        assert_eq!(rig.wait_reason(&device, "shop", "can't reach podman")["state"], "retrying");
        rig.podman.serve();
        wait_page(port, "one");
        device.wait_ready();
        assert_has(
            &run(&mut command(AGENT, &["doctor", "--config", &device.dir.join("config.toml")]))
                .ok(),
            "ok   podman",
        );

        rig.podman.signal_service(Signal::STOP);
        rig.apply(&manifest("shop", &web(port, "two")), &[]).ok();
        let info = rig.nats.wait_device(&device.id, "a hung podman", |info| {
            codes(info).contains(&"runtime-unavailable")
        });
        assert_eq!(info["status"], "online");
        assert_eq!(device.get("/healthz").0, 200);
        wait_page(port, "one");
        rig.podman.signal_service(Signal::CONT);
        wait_page(port, "two");
        rig.wait_workload(&device, "shop", "passed", |one| one["verdict"] == "passed");
    });
}
