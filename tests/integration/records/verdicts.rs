//! Every view of a failure agrees.

use super::{apply, idle};
use crate::harness::*;
use serde_json::json;

fn dying_after(seconds: u32) -> String {
    manifest("shop", &(script("web", &format!("sleep {seconds}; exit 3")) + "network = 'none'"))
}

#[test]
fn a_version_that_dies_after_its_probation_halts_the_rollout() {
    let rig = Rig::start();
    let devices = ["a", "b", "c", "d"].map(|name| rig.device(name, ""));
    rig.deploy(&idle("shop", "good"));
    let bad = dying_after(6).replace("probation = 1", "probation = 4");
    rig.apply(&bad, &["--waves", "1,2,100%"]).fails(1, "halted");

    let listed = rig.ctl(&["get", "deployments", "-o", "json"]).json();
    assert_eq!(listed[0]["health"], "failing");
    assert_has(&listed[0]["problems"].to_string(), "crashed");
    rig.ctl(&["wait", "deployment", "shop"]).fails(1, "the last rollout of shop was halted");
    let action = rig.nats.dir.write("action", r#"{"action_type":"wait"}"#);
    let answer = run(rig.nats.ctl_command(&["act"]).stdin(std::fs::File::open(action).unwrap()));
    assert_has(&answer.ok(), "the last rollout of shop was halted");
    for device in &devices {
        rig.nats.wait_device(&device.id, "well again", |info| info["health"] == "fine");
        assert_eq!(rig.podman.exec(&device.id, "echo $V").trim(), "good");
    }
    rig.deploy(&idle("shop", "good"));
    assert_eq!(rig.ctl(&["get", "deployments", "-o", "json"]).json()[0]["health"], "fine");
}

#[test]
fn a_late_crash_outlasts_a_restart_of_the_agent_and_counts_on_a_paused_device() {
    let rig = Rig::start();
    let (mut canary, other) = (rig.device("a", "[labels]\nring = 'lab'"), rig.device("b", ""));
    let release = |version| {
        idle("shop", version)
            .replace("exec sleep 999", "until test -e /tmp/die; do sleep 0.1; done; exit 3")
    };
    rig.deploy(&release("1"));
    rig.apply(&release("2"), &["--waves", "ring=lab", "--timeout", "0s"]).fails(1, "no driver");
    let spec = rig.nats.plan()["deployments"]["shop"]["spec"].as_str().unwrap()[..8].to_owned();
    rig.wait_workload(&canary, "shop", "passed", |one| {
        one["spec"] == *spec && one["verdict"] == "passed"
    });
    rig.podman.run(&["kill", &rig.podman.running(&canary.id)[0].0]);
    rig.wait_workload(&canary, "shop", "up again", |one| {
        one["pods"][0]["restarts"] == 1 && one["pods"][0]["state"] == "running"
    });
    canary.restart();
    rig.wait_beats(&canary, 2);
    rig.ctl(&["rollout", "resume", "shop"]).fails(1, "crashed");

    rig.deploy(&release("1"));
    rig.ctl(&["pause", &other.id]).ok();
    rig.podman.exec(&other.id, "(sleep 1; touch /tmp/die) >/dev/null 2>&1 &");
    rig.nats.wait_device(&other.id, "a crash loop", |info| codes(info) == ["workload-failing"]);
    rig.ctl(&["wait", "deployment", "shop", "--timeout", "0"]).fails(28, &other.id);
}

#[test]
fn events_from_a_clock_that_was_ahead_do_not_pass_for_the_latest() {
    let mut nats = Nats::start();
    nats.devices();
    let hub = WebHub::start(&nats, &[]);
    for (days, message) in [(3, "earlier"), (0, "later")] {
        nats.stop();
        nats.shift_clock(days);
        nats.resume();
        let event = json!({ "level": "info", "reason": "test", "message": message });
        Wire::connect(&nats).publish("fleet.default.up.event.a", event.to_string());
        hub.wait_json("/api/events", |page| page["events"][0]["message"] == message);
        hub.wait_text("/readyz", "ok");
    }
    assert_has(&nats.ctl(&["get", "events", "--tail", "1"]).ok(), "later");
    hub.wait_text("/api/events", "earlier (its time is not known");
}

#[test]
fn a_crash_loop_shows_in_every_view_even_between_its_crashes() {
    let rig = Rig::start();
    let device = rig.device("a", "");
    let hub = WebHub::start(&rig.nats, &[]);
    rig.deploy(&dying_after(3));
    rig.nats.wait_device(&device.id, "failing", |info| codes(info) == ["workload-failing"]);
    hub.wait_text("/metrics", r#"deployment_health{deployment="shop",health="failing"} 1"#);
    for _ in 0..4 {
        assert_has(&rig.ctl(&["get", "devices"]).ok(), "workload-failing");
        assert_has(&rig.ctl(&["describe", "device", &device.id]).ok(), "workload-failing: shop");
        assert_has(&rig.ctl(&["describe", "deployment", "shop"]).ok(), "workload-failing");
        for what in [["device", &device.id], ["deployment", "shop"]] {
            let waited = rig.ctl(&["wait", what[0], what[1], "--for", "ready", "--timeout", "0"]);
            assert_ne!(waited.code, Some(0), "{what:?}");
        }
        assert_has(&hub.get("/metrics").1, r#"devices_by_health{health="failing"} 1"#);
        assert_has(&hub.get("/api/devices").1, r#""health":"failing""#);
        rig.wait_beats(&device, 1);
    }
    rig.deploy(&idle("shop", "mended"));
    rig.ctl(&["wait", "device", &device.id, "--for", "ready"]).ok();
    hub.wait_text("/metrics", r#"devices_by_health{health="fine"} 1"#);
}

#[test]
fn a_clash_of_ports_and_a_missing_build_are_foreseen() {
    let (nats, registry) = (Nats::start(), Registry::start(false));
    nats.devices();
    Wire::connect(&nats).beat("board", json!({ "labels": { "arch": "riscv64" } }));
    apply(&nats, &manifest("first", &web(8080, "1")), &[]).ok();
    let image = registry.push("shop:1", "one").0;
    let second = manifest("second", &web(8080, "2")).replace(IMAGE, &image);
    for flags in [&["--dry-run"][..], &[]] {
        let outcome = apply(&nats, &second, flags);
        outcome.fails(0, "second and first both want the host port");
        outcome.fails(0, "has no build for the riscv64 of 1 device (board)");
    }
    let elsewhere = manifest("third", &web(8080, "3")).replace("\"*\"", "\"site=oslo\"");
    assert!(!apply(&nats, &elsewhere, &[]).err.contains("host port"));
    nats.ctl(&["label", "device", "board", "site=oslo", "--dry-run"])
        .fails(0, "third and first both want");
}

#[test]
fn a_heartbeat_that_leaves_deployments_out_says_so() {
    let nats = Nats::start();
    let silent = Dir::new();
    let config =
        config("a", &nats.url(), &format!("[runtime]\nsocket = {:?}", silent.join("none")));
    let _agent = Agent::start(&config.replace("runtime_enabled = false\n", ""));
    nats.wait_status("a", "online");
    let folder = Dir::new();
    for number in 0..700 {
        let name = format!("a-deployment-with-a-long-name-{number}");
        folder.write(&format!("{number}.toml"), idle(&name, "1"));
    }
    nats.ctl(&["apply", "-f", &folder.join("")]).ok();
    let info = nats.wait_device("a", "the cut", |info| codes(info).contains(&"report-cut"));
    assert!(info["workloads"].as_array().unwrap().len() > 300);
    let all = nats.ctl(&["get", "deployments", "-o", "json"]).json();
    assert!(all.as_array().unwrap().iter().all(|one| one["health"] != "fine"));
}

#[test]
fn a_list_of_events_says_when_it_is_cut() {
    let nats = Nats::start();
    nats.devices();
    let mut wire = Wire::connect(&nats);
    for number in 0..210 {
        let event = json!({ "level": "info", "reason": "test", "message": number.to_string() });
        wire.publish("fleet.default.up.event.a", event.to_string());
    }
    let events = |flags: &[&str]| nats.ctl(&[&["get", "events"], flags].concat());
    wait_until("the last event", || events(&[]).out.contains("209"));
    events(&[]).fails(0, "these are the latest 100");
    events(&["--tail", "999", "-d", "a"]).fails(0, "only a device's last 200 events are kept");
}
