//! Changes that are retried, that sweep, or that come after a loss.

use super::idle;
use crate::harness::*;
use serde_json::json;

#[test]
fn the_same_apply_takes_up_its_rollout_and_a_dry_run_always_works() {
    let rig = Rig::start();
    let devices = ["a", "b"].map(|name| rig.device(name, ""));
    rig.deploy(&idle("shop", "1"));
    let next = idle("shop", "2").replace("probation = 1", "probation = 3");
    let file = rig.dir.write("next.toml", &next);
    let mut job =
        Process::spawn(&mut rig.nats.ctl_command(&["apply", "-f", &file, "--waves", "1,100%"]));
    wait_until("the first wave", || rig.nats.plan().to_string().contains("rollout"));
    job.end(Signal::KILL);

    rig.apply(&idle("shop", "3"), &["--dry-run"]).fails(0, "it would be refused just now");
    rig.apply(&idle("shop", "3"), &[]).fails(1, "--supersede");
    rig.apply(&next, &["--waves", "1,100%", "--dry-run"]).fails(0, "would be taken up again");
    assert_has(&rig.apply(&next, &["--waves", "1,100%"]).ok(), "resumed");
    for device in &devices {
        assert_eq!(rig.podman.exec(&device.id, "echo $V").trim(), "2");
    }
}

#[test]
fn setting_a_variable_over_devices_own_values_asks_first() {
    let nats = Nats::start();
    nats.devices();
    let mut wire = Wire::connect(&nats);
    for id in ["a", "b"] {
        wire.beat(id, json!({ "labels": { "site": "paris" }, "held": 0 }));
        nats.ctl(&["var", "set", id, &format!("till=number-{id}")]).ok();
    }
    let set = |more: &[&str]| nats.ctl(&[&["var", "set", "-l", "site=paris"], more].concat());
    set(&["till=0", "--dry-run"]).fails(0, "a has \"number-a\"");
    set(&["till=0"]).fails(1, "--yes");
    assert_has(&nats.ctl(&["var", "list"]).ok(), "number-b");
    set(&["colour=red"]).ok();
    set(&["colour=blue"]).ok();
    set(&["till=0", "--yes"]).ok();
    assert!(!nats.ctl(&["var", "list"]).ok().contains("number"));
}

/// Runs the config that `token create --out` has written, as the device `id`.
fn card(site: &Site, id: &str, flags: &[&str]) -> Agent {
    let out = Dir::new();
    site.token(&[flags, &["--out", &out.join("card")]].concat());
    Agent::start_with("", |dir, _| {
        sh(&format!("cp -a --remove-destination {} {}", out.join("card/."), dir.join("")));
        dir.write("config.d/test.toml", format!("{QUICK}device_id = {id:?}"));
    })
}

#[test]
fn a_replaced_device_comes_back_as_it_was() {
    let site = Site::start();
    let target = format!("echo=127.0.0.1:{}", echo_service());
    let old =
        card(&site, "till", &["--label", "site=paris", "--allow", "exec", "--target", &target]);
    let first = site.wait_device("till", "online", |device| device["status"] == "online");
    site.ctl(&["label", "device", "till", "ring=lab"]).ok();
    drop(old);

    site.ctl(&["token", "create", "--replace", "tlil", "--yes"]).fails(1, "did you mean till");
    let _new = card(&site, "till", &["--replace", "till", "--yes"]);
    let second = site.wait_device("till", "the new card", |device| {
        device["instance"] != first["instance"] && device["labels"]["ring"] == "lab"
    });
    assert_eq!((&second["labels"]["site"], &second["allow"]), (&json!("paris"), &json!(["exec"])));
    site.wait_connected("till");
    let (_forward, port) = site.port_forward("till", "echo");
    assert!(echoes(&visit(port)));
}

#[test]
fn a_restore_says_that_tokens_are_revoked_and_a_command_lets_their_cards_in_again() {
    let mut site = Site::start();
    let token = site.token(&["--uses", "5"]);
    site.ctl(&["apply", "-f", &site.dir.write("app.toml", idle("shop", "1"))]).ok();
    site.ctl(&["backup", &site.dir.join("backup")]).ok();
    site.stop_nats(0);
    std::fs::remove_dir_all(site.key("nats-data")).unwrap();
    site.start_nats(0);
    site.ctl(&["restore", &site.dir.join("backup")]).fails(0, "fleetctl token reinstate");

    let mut card = Agent::start(&site.joining("till", &token));
    card.wait_log("revoked");
    assert_has(&site.ctl(&["token", "reinstate", &token]).ok(), "admits 5 more devices");
    card.restart();
    card.wait_ready();
}

#[test]
fn a_crowd_on_one_token_is_never_refused() {
    let site = Site::start();
    let token = site.token(&["--uses", "40"]);
    let start = |number| Agent::start(&site.joining(&format!("d{number}"), &token));
    site.process().signal(Signal::STOP);
    let crowd = Vec::from_iter((0..40).map(start));
    site.process().signal(Signal::CONT);
    crowd.iter().for_each(Agent::wait_ready);
    assert!(!site.process().log().contains("refused"));
    assert_has(&site.ctl(&["token", "list"]).ok(), "40/40");
}

#[test]
fn scale_and_the_streams_each_get_their_own_replicas() {
    let nats = Nats::start();
    super::apply(&nats, &idle("shop", "1"), &[]).ok();
    nats.ctl(&["--replicas", "1", "scale", "shop", "--replicas", "7"]).ok();
    let listed = nats.ctl(&["get", "deployments", "-o", "json"]).json();
    assert_eq!(listed[0]["spec"]["containers"]["web"]["replicas"], 7);
    nats.ctl(&["--replicas", "1", "scale", "shop"]).fails(2, "--replicas <N>");
    let fresh = Nats::start();
    fresh.ctl(&["scale", "shop", "--replicas", "1", "--stream-replicas", "3"]).fails(1, "replicas");
}
