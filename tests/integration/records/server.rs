//! Servers that are full, small or set up by an earlier release.

use super::{apply, idle};
use crate::harness::*;
use serde_json::json;

pub(super) fn limit_bucket(nats: &Nats, bytes: u32) {
    let login = nats.login();
    let mut config = login.ask_json("$JS.API.STREAM.INFO.KV_fleet_default", "")["config"].take();
    config["max_bytes"] = bytes.into();
    let answer = login.ask_json("$JS.API.STREAM.UPDATE.KV_fleet_default", config.to_string());
    assert_eq!(answer["config"]["max_bytes"], bytes);
}

fn heavy(name: &str, kilobytes: usize) -> String {
    let variables = (0..kilobytes / 10)
        .map(|index| format!("V{index} = '{}'", name.repeat(10_000 / name.len())));
    let container = script("web", "exec sleep 999");
    manifest(name, &format!("{container}env = {{ {} }}", Vec::from_iter(variables).join(", ")))
}

#[test]
fn a_full_bucket_warns_first_still_takes_a_drain_and_can_always_be_emptied() {
    let nats = Nats::start();
    let _agent = Agent::start(&config("a", &nats.url(), ""));
    nats.wait_status("a", "online");
    let hub_before = WebHub::start(&nats, &[]);
    hub_before.wait_text("/metrics", r#"store_limit_bytes{store="bucket"} 268435456"#);
    limit_bucket(&nats, 1 << 20);
    let outcomes =
        Vec::from_iter((0..12).map(|n| apply(&nats, &heavy(&format!("d{n}"), 100), &[])));
    outcomes[8].fails(0, "% full");
    outcomes[11].fails(1, "the fleet's bucket is full; `fleetctl gc`");
    assert_eq!(WebHub::start(&nats, &[]).wait_text("/readyz", "warning the bucket store is"), 200);
    nats.ctl(&["drain", "a"]).ok();

    // Something else takes nearly all the rest, and small records the last bytes. No key is evicted.
    let login = nats.login();
    let used = login.ask_json("$JS.API.STREAM.INFO.KV_fleet_default", "")["state"]["bytes"].take();
    login.put("other", None, vec![b'x'; (1 << 20) - used.as_u64().unwrap() as usize - 5000]);
    let (before, mut wire) = (nats.keys(""), Wire::connect(&nats));
    let mut pause = |number| {
        wire.beat(&format!("d{number}"), json!({ "state": "stopping" }));
        nats.ctl(&["pause", &format!("d{number}")]).err.contains("the fleet's bucket is full")
    };
    assert!((0..60).any(&mut pause));
    let after = nats.keys("");
    assert!(before.iter().all(|key| after.contains(key)));
    nats.ctl(&["get", "deployments"]).ok();
    nats.ctl(&["delete", "deployment", "d0", "d1", "d2", "--yes"]).ok();
    assert_has(&nats.ctl(&["gc"]).ok(), "other key");
    apply(&nats, &heavy("d11", 100), &[]).ok();
}

#[test]
fn a_small_store_and_a_small_payload_are_named_with_their_remedies() {
    let small = Nats::with("jetstream { store_dir: store, max_file_store: 300MB }");
    small.ctl(&["get", "devices"]).fails(1, "raise `max_file_store`");
    let enough =
        Nats::with("max_payload: 256KB\njetstream { store_dir: store, max_file_store: 600MB }");
    apply(&enough, &heavy("large", 400), &[]).fails(1, "max_payload");
    apply(&enough, &heavy("small", 100), &[]).ok();
}

#[test]
fn no_device_is_evicted_for_the_others_heartbeats_even_from_an_old_fleets_stream() {
    let nats = Nats::start();
    nats.devices();
    let login = nats.login();
    let config = || login.ask_json("$JS.API.STREAM.INFO.FLEET_INFO_default", "")["config"].take();
    assert_eq!(config()["max_bytes"], -1);
    let mut released = config();
    released["max_bytes"] = json!(256 << 20);
    login.ask("$JS.API.STREAM.UPDATE.FLEET_INFO_default", released.to_string());
    assert_eq!(config()["max_bytes"], 256 << 20);
    apply(&nats, &idle("shop", "1"), &[]).ok();
    assert_eq!(config()["max_bytes"], -1);
}

#[test]
fn the_limits_grow_with_the_fleet_and_its_latest_events_are_found() {
    let nats = Nats::start();
    nats.devices();
    let (login, mut wire) = (nats.login(), Wire::connect(&nats));

    let limit = |stream| {
        login.ask_json(&format!("$JS.API.STREAM.INFO.{stream}_default"), "")["config"]["max_bytes"]
            .take()
    };
    assert_eq!(["KV_fleet", "FLEET_EVENTS"].map(limit), [256 << 20; 2]);
    let more = (0..30_001).map(|number| format!("PUB fleet.default.up.info.d{number} 0\r\n\r\n"));
    wire.send(String::from_iter(more).as_bytes());
    wait_until("larger limits", || {
        nats.ctl(&["secret", "list"]).ok();
        ["KV_fleet", "FLEET_EVENTS"].map(limit) == [512 << 20; 2]
    });

    // Only the end of the events is read, unless that can't have the answer.
    let events = (0..21_000).map(|number| {
        let deployment = if number == 0 { "first" } else { "later" };
        let event = json!({ "v": 1, "level": "info", "reason": "x", "message": "", "deployment": deployment, "age_ms": 0 });
        format!("PUB fleet.default.up.event.d{number} {}\r\n{event}\r\n", event.to_string().len())
    });
    wire.send(String::from_iter(events).as_bytes());
    wait_until("the last event", || nats.ctl(&["get", "events"]).ok().contains("d20999"));
    assert_has(&nats.ctl(&["get", "events", "--deployment", "first"]).ok(), "d0 ");
}

#[test]
fn a_selector_finds_in_a_large_fleet_what_a_listing_of_all_shows() {
    let nats = Nats::start();
    nats.devices();
    let mut wire = Wire::connect(&nats);
    let mut beat = |id: &str, site: &str, instance: &str, state: &str, interval: u32| {
        let more = json!({ "labels": { "site": site }, "instance": instance, "state": state, "interval_s": interval, "held": 0 });
        wire.beat(id, more);
    };
    beat("away", "oslo", "1", "running", 1);
    nats.ctl(&["label", "device", "away", "site=paris"]).ok();
    (0..5001).for_each(|number| beat(&format!("d{number}"), "oslo", "1", "running", 3600));
    for instance in ["a", "b", "b", "a"] {
        beat("cloned", "paris", instance, "running", 3600);
        beat("steady", "paris", "1", "running", 3600);
    }
    for (site, instance, state) in
        [("oslo", "old", "running"), ("paris", "new", "running"), ("oslo", "old", "stopping")]
    {
        beat("restarted", site, instance, state, 3600);
    }
    beat("moved", "paris", "1", "running", 3600);
    beat("moved", "oslo", "1", "running", 3600);
    wait_until("away to be offline", || {
        nats.ctl(&["get", "devices", "away"]).out.contains("offline")
    });

    let brief =
        |one: &serde_json::Value| json!([one["device_id"], one["status"], one["duplicate_id"]]);
    let all = nats.devices();
    let expected =
        Vec::from_iter(all.iter().filter(|one| one["labels"]["site"] == "paris").map(brief));
    let found = nats.ctl(&["get", "devices", "-l", "site=paris", "-o", "json"]).json();
    assert_eq!(Vec::from_iter(found.as_array().unwrap().iter().map(brief)), expected);
    assert_eq!((expected.len(), &expected[1]), (4, &json!(["cloned", "online", true])));
    assert_eq!(
        nats.ctl(&["get", "devices", "-l", "site=oslo"]).ok().matches(" online ").count(),
        5002
    );
    nats.ctl(&["get", "devices", "-l", "site=rome"]).fails(0, "the fleet has 5006");

    wire.beat(
        "steady",
        json!({ "held": 0, "labels": { "site": "paris" }, "inventory": "garbage" }),
    );
    assert_has(&nats.ctl(&["get", "devices", "-l", "site=paris"]).ok(), "steady");
}

#[test]
fn a_viewer_of_a_fleet_with_the_longest_name_can_read() {
    let (name, port) = ("f".repeat(63), free_port().to_string());
    let hub = Hub::initialised(
        FLEETCTL,
        "127.0.0.1",
        &[],
        &[],
        &["--nats-port", &port, "--fleet", &name],
    );
    let program = std::env::var("NATS_SERVER").unwrap_or("nats-server".into());
    let server =
        Process::spawn(&mut command(&program, &["-c", &hub.dir.join("keys/nats-server.conf")]));
    server.wait_log("Server is ready");
    hub.ctl(&["apply", "-f", &hub.dir.write("app.toml", idle("shop", "1"))]).ok();
    hub.ctl(&["operator", "add", "eve", "--read-only", "--out", &hub.dir.join("eve")]).ok();
    let home = Dir::new();
    let as_viewer = |args: &[&str]| run(command(FLEETCTL, args).env("FLEETCTL_HOME", home.path()));
    as_viewer(&["get", "devices"]).fails(1, "no context is saved");
    assert_has(&as_viewer(&["context", "import", &hub.dir.join("eve")]).ok(), &name);
    assert_has(&as_viewer(&["get", "deployments"]).ok(), "shop");
}

#[test]
fn from_nats_2_10_a_change_is_synced_before_it_is_acknowledged() {
    let site = Site::start();
    let system = site.login(&site.key("system.creds")).unwrap();
    let answer = system.ask_json("$SYS.REQ.SERVER.PING.JSZ", "");
    let is_old = answer["server"]["ver"].as_str().unwrap().starts_with("2.9.");
    assert_eq!(answer["data"]["config"]["sync_always"] == true, !is_old);
    assert_has(answer["data"]["config"]["store_dir"].as_str().unwrap(), &site.key("nats-data"));
}
