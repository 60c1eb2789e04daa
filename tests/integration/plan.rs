//! Only a valid, newer word changes what runs.

use crate::harness::*;
use fleet_agent::protocol::spec::SpecHash;
use serde_json::{Value, json};

const PLAN: &str = "$KV.fleet_default.plan";

fn plan(generation: u64, shop: Value) -> String {
    json!({ "v": 1, "generation": generation, "deployments": { "shop": shop } }).to_string()
}

#[test]
fn a_bad_plan_or_spec_changes_nothing_and_says_why() {
    let (rig, port) = (Rig::start(), free_port());
    let device = rig.device("a", "");
    let good = manifest("shop", &web(port, "good"));
    rig.deploy(&good);
    let (before, mut wire) = (rig.podman.running(""), Wire::connect(&rig.nats));
    let mut generation = rig.nats.devices()[0]["plan_generation"].as_u64().unwrap();

    for (body, condition) in [
        ("\u{1b}[2Jgarbage".to_owned(), "plan-invalid: the plan is damaged"),
        (String::new(), "plan-invalid: the plan is empty"),
        (r#"{"v":2}"#.into(), "plan-invalid: the plan needs a newer version"),
        (plan(1, json!({ "generation": 1, "deleted": true })), "plan-behind"),
        (
            plan(
                generation + 1,
                json!({ "generation": generation + 1, "deleted": true, "when": "noon" }),
            ),
            "needs a newer agent",
        ),
        (r#"{"v":1,"generation":1,"deployments":{}}"#.into(), "plan-behind"),
    ] {
        wire.publish(PLAN, body);
        assert_eq!(device.wait_condition(condition).0, 200);
    }
    wire.publish(&format!("$KV.fleet_default.device.{}", device.id), "[]");
    device.wait_condition("this device's record is damaged");
    rig.ctl(&["label", "device", &device.id, "mended=yes"]).ok();

    let newer = r#"{"v":1,"containers":{"web":{"image":"a","gpus":1}}}"#;
    let invalid = r#"{"v":1,"containers":{"web":{"image":"a","secrets":{"/../../x":"s"}}}}"#;
    for (named, stored, reason) in [
        ("absent", None, "is not on the server"),
        ("one", Some("another"), "does not match its hash"),
        (newer, Some(newer), "needs a newer version of this program (unknown field `gpus`)"),
        (invalid, Some(invalid), "is not a plain absolute path"),
    ] {
        let hash = SpecHash::of(named.as_bytes());
        stored
            .into_iter()
            .for_each(|body| wire.publish(&format!("$KV.fleet_default.spec.{hash}"), body));
        generation += 2;
        wire.publish(
            PLAN,
            plan(
                generation,
                json!({ "generation": generation, "selector": "*", "spec": hash, "attempt": 1 }),
            ),
        );
        rig.wait_reason(&device, "shop", reason);
    }

    wire.publish(PLAN, "garbage again");
    assert_has(&rig.apply(&good, &["--wait"]).err, "warning: the plan is damaged");
    device.wait_cleared("plan-");
    assert_eq!(rig.podman.running(""), before);
}

#[test]
fn a_wiped_or_restored_server_neither_removes_nor_downgrades() {
    let (mut rig, port) = (Rig::start(), free_port());
    let device = rig.device("a", "");
    let (shop, backup) =
        (|page: &str| manifest("shop", &web(port, page)), rig.dir.join("backup.json"));
    rig.ctl(&["label", "device", &device.id, "role=till"]).ok();
    rig.apply(&shop("old"), &["-l", "role=till", "--wait"]).ok();
    rig.ctl(&["backup", &backup]).ok();
    rig.apply(&shop("new"), &["-l", "role=till", "--wait"]).ok();
    let before = rig.podman.running(".shop.");

    rig.nats.wipe();
    device.wait_condition("plan-unreadable: the server has lost this fleet's bucket");
    rig.nats.wait_status(&device.id, "online");
    rig.deploy(&manifest("other", &script("app", "exec sleep 999")));
    assert_has(&rig.ctl(&["get", "deployments"]).ok(), "(not in the plan)");
    assert_has(&device.get("/readyz").1, "apply or delete: shop");

    rig.ctl(&["restore", &backup]).fails(1, "This replaces 1 key on the server (plan)");
    rig.ctl(&["restore", &backup, "--yes"]).ok();
    device.wait_condition("apply or delete: other, shop");
    assert_has(&rig.ctl(&["get", "deployments", "shop"]).ok(), "1 ahead");
    assert_eq!(rig.podman.running(".shop."), before);

    rig.apply(&shop("old"), &["-l", "role=till", "--wait"]).ok();
    wait_page(port, "old");
    rig.ctl(&["delete", "deployment", "other", "--yes", "--wait"]).ok();
    device.wait_cleared("plan-behind");
}

#[test]
fn a_write_whose_notice_is_lost_is_found_by_the_slow_recheck() {
    let permissions = r#"{ subscribe: { deny: ["fleet.default.down.state.>"] } }"#;
    let users = format!(
        "authorization {{ users: [{{ user: op }}, {{ user: deaf, password: x, permissions: {permissions} }}] }}\nno_auth_user: op"
    );
    let nats = Nats::with(&format!("{JETSTREAM}\n{users}"));
    let config = config("a", &nats.url().replace("//", "//deaf:x@"), "")
        .replace("interval = 1", "interval = 0.1");
    let _agent = Agent::start(&config);
    nats.wait_status("a", "online");
    for site in ["paris", "oslo"] {
        nats.ctl(&["label", "device", "a", &format!("site={site}")]).ok();
        nats.wait_device("a", site, |info| info["labels"]["site"] == site);
    }
}

#[test]
fn a_device_that_connected_before_there_was_a_bucket_takes_the_first_plan_without_a_fuss() {
    let (rig, port) = (Rig::start(), free_port());
    let agent = Agent::start(&rig.config("a", "").1.replace("interval = 1", "interval = \"1h\""));
    agent.wait_ready();
    rig.apply(&manifest("shop", &web(port, "up")), &[]).ok();
    wait_page(port, "up");
    assert!(!agent.log().contains("plan-"), "{}", agent.log());
}

#[test]
fn after_a_restore_a_variable_or_secret_changes_nothing_else() {
    let (rig, port) = (Rig::start(), free_port());
    let (device, backup) = (rig.device("a", ""), rig.dir.join("backup.json"));
    let app = |name: &str, container: String| manifest(name, &(container + "secrets = [\"key\"]"));
    rig.ctl(&["secret", "set", "key", "first"]).ok();
    rig.deploy(&app("gone", script("app", "exec sleep 999")));
    rig.deploy(&app("shop", web(port, "old")));
    rig.ctl(&["backup", &backup]).ok();
    rig.ctl(&["label", "device", &device.id, "role=till"]).ok();
    rig.ctl(&["delete", "deployment", "gone", "--yes", "--wait"]).ok();
    rig.apply(&app("shop", web(port, "new")), &["-l", "role=till", "--wait"]).ok();
    let before = rig.podman.running("");

    Wire::connect(&rig.nats)
        .publish(&format!("$KV.fleet_default.device.{}", device.id), r#"{"v":1,"generation":0}"#);
    rig.ctl(&["restore", &backup, "--yes"]).ok();
    rig.ctl(&["var", "set", &device.id, "x=1"]).ok();
    rig.ctl(&["secret", "set", "key", "second"]).ok();
    device.wait_condition("apply or delete: gone, shop");
    rig.wait_beats(&device, 3);
    assert_eq!(rig.podman.running(""), before);

    rig.ctl(&["delete", "deployment", "gone", "--yes"]).ok();
    rig.apply(&app("shop", web(port, "new")), &["-l", "role=till", "--wait"]).ok();
    device.wait_condition("set again: label.role");
    rig.ctl(&["label", "device", &device.id, "role=till"]).ok();
    device.wait_cleared("plan-behind");
}
