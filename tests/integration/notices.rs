//! A change reaches a device as a delta, and whatever goes wrong with that is mended.

use crate::harness::*;
use serde_json::{Value, json};

const NOTICES: &str = "fleet.default.down.notice";
const DELETE_CONSUMER: &str = "$JS.API.CONSUMER.DELETE.KV_fleet_default.notices";

fn elsewhere(name: &str, version: u32) -> String {
    manifest(name, &script("app", &format!("sleep {version}"))).replace("\"*\"", "'site=elsewhere'")
}

/// As large a plan as 300 deployments make, and none of it is for the device.
fn fill(dir: &Dir, prefix: &str) -> String {
    let sites = Vec::from_iter((0..500).map(|number| format!("s{number:04}"))).join(",");
    for index in 0..12 {
        let manifest = elsewhere(&format!("{prefix}-{index}"), 0);
        dir.write(
            &format!("all/{index}.toml"),
            manifest.replace("=elsewhere", &format!(" in ({sites})")),
        );
    }
    dir.join("all")
}

#[test]
fn a_change_to_a_large_plan_is_under_a_kilobyte_and_a_reconnect_reads_no_plan() {
    let (site, podman, port) = (Site::start(), Podman::serving(), free_port());
    site.ctl(&["apply", "-f", &fill(&site.dir, "app")]).ok();
    let ci = site.operator("ci", "--role deployer --deployments ci-*");
    let theirs = Dir::new();
    ci.ctl(&format!("apply -f {}", fill(&theirs, "ci"))).ok();

    let (relay, id) = (Relay::to(site.ports[0]), format!("a-{}", podman.mark));
    let settings = format!(
        "[agent]\nheartbeat_interval = '1h'\nstate_dir = 'state'\n[runtime]\nsocket = {:?}",
        podman.socket()
    );
    let agent = site.add_with(&id, &settings, &[], |dir, _| {
        let config = std::fs::read_to_string(dir.join("config.toml")).unwrap();
        dir.write(
            "config.toml",
            config.replace(&format!(":{}", site.ports[0]), &format!(":{}", relay.port)),
        );
    });
    let apply = |manifest: String| {
        site.ctl(&["apply", "--wait", "-f", &site.dir.write("app.toml", manifest)]).ok()
    };
    site.wait_device(&id, "the plan", |info| info["plan_generation"] != 0);
    apply(manifest("shop", &web(port, "one")));
    // The relay counts both ways, so this is a round trip after which nothing else is on its way.
    let cost = |change: &dyn Fn()| {
        let counted = || {
            site.ctl(&["ping", &id]).ok();
            relay.bytes()
        };
        let [first, second] = [counted(), counted()];
        change();
        (counted() - second).saturating_sub(second - first)
    };

    let saved = agent.dir.join(&format!("state/default.{id}/plan.json"));
    let (state, heartbeats) = (std::fs::read(&saved).unwrap(), agent.metric("heartbeats_total"));
    let bytes = cost(&|| {
        drop(site.ctl(&["apply", "-f", &site.dir.write("app.toml", elsewhere("app-7", 1))]).ok())
    });
    assert!((400..900).contains(&bytes), "{bytes}");
    assert_eq!(
        (std::fs::read(&saved).unwrap(), agent.metric("heartbeats_total")),
        (state, heartbeats)
    );
    let bytes = cost(&|| {
        drop(ci.ctl(&format!("apply -f {}", theirs.write("0.toml", elsewhere("ci-0", 1)))).ok())
    });
    assert!((400..1000).contains(&bytes), "{bytes}");

    // These bring a spec, events and heartbeats, but never a plan.
    let bytes = cost(&|| drop(apply(manifest("shop", &web(port, "two")))));
    assert!(bytes < 11_000, "{bytes}");
    wait_page(port, "two");
    site.ctl(&["operator", "revoke", "ci", "--yes"]).ok();
    apply(manifest("shop", &web(port, "three")));
    let before = relay.bytes();
    relay.cut_after([0]);
    site.ctl(&["ping", &id, "--timeout", "1s"]);
    wait_until("a new connection", || agent.metric("nats_connects_total") == 2.0);

    apply(manifest("shop", &web(port, "four")));
    assert!(relay.bytes() - before < 25_000, "{}", relay.bytes() - before);
}

#[test]
fn a_lost_notice_is_found_by_the_next_or_else_by_the_recheck() {
    let (rig, ports) = (Rig::start(), [free_port(), free_port()]);
    let pages = |name, port, page| manifest(name, &web(port, page));
    rig.apply(&pages("a", ports[0], "one"), &[]).ok();
    let (id, config) = rig.config("a", "");
    let mut device =
        rig.adopt(id, Agent::start(&config.replace("interval = 1", "interval = '1h'")));
    wait_page(ports[0], "one");

    // A writer that sends no delta, while the server sends no notice.
    let (admin, mut plan) = (rig.nats.login(), rig.nats.plan());
    wait_until("the consumer to go", || admin.ask_json(DELETE_CONSUMER, "")["success"] == true);
    let generation = plan["generation"].as_u64().unwrap() + 1;
    plan["generation"] = generation.into();
    plan["deployments"]["a"] = json!({ "generation": generation, "deleted": true });
    let promise = [("Plan-Delta", "whole")];
    admin.send("$KV.fleet_default.plan", None, &promise, plan.to_string());
    rig.apply(&pages("b", ports[1], "one"), &[]).ok();
    wait_page(ports[1], "one");
    wait_until("a to go", || rig.podman.running(".a.web.").is_empty());
    let mut notices = admin.subscribe(NOTICES);
    rig.apply(&pages("b", ports[1], "two"), &[]).ok();
    // If the server is slow, the writer's own notice comes first.
    let reply = wait_for("the server's notice", || admin.next(&mut notices).reply);
    assert_has(reply.as_str(), "$JS.ACK.KV_fleet_default.notices");
    wait_page(ports[1], "two");

    let relay = Relay::losing(rig.nats.port, "$JS.ACK");
    let config = config.replace(&format!(":{}", rig.nats.port), &format!(":{}", relay.port));
    device.dir.write("config.toml", config.replace("interval = 1", "interval = 0.1"));
    device.restart();
    for page in ["three", "four"] {
        rig.apply(&pages("b", ports[1], page), &[]).ok();
        wait_page(ports[1], page);
    }
    assert!(relay.dropped() > 0);
}

#[test]
fn a_forged_or_replayed_delta_changes_nothing() {
    let (site, podman, port) = (Site::start(), Podman::serving(), free_port());
    let (id, _agent) = site.runner(&podman, "a", "", &[]);
    let admin = site.admin();
    let apply = |page| {
        site.ctl(&[
            "apply",
            "--wait",
            "-f",
            &site.dir.write("app.toml", manifest("shop", &web(port, page))),
        ])
        .ok();
        admin.get("plan").headers.unwrap().get("Plan-Delta").unwrap().to_string()
    };
    let [_, old, last] = ["one", "two", "three"].map(apply);
    let running = podman.running("");
    let [old, last] = [&old, &last].map(|header| Vec::from_iter(header.splitn(4, ' ')));
    let generation =
        site.wait_device(&id, "a heartbeat", |_| true)["plan_generation"].as_u64().unwrap() + 1;
    let removal = json!({ "v": 1, "generation": generation,
        "deployments": { "shop": { "generation": generation, "deleted": true } } });
    let removal = data_encoding::BASE64.encode(removal.to_string().as_bytes());
    for words in [
        &old[..],
        &[last[1], old[1], old[2], old[3]],
        &[last[1], "0123456789ab", &removal, last[3]],
        &[last[1], "0123456789ab", &removal],
    ] {
        admin.send(NOTICES, None, &[("Plan-Delta", &words.join(" "))], "");
        site.ctl(&["ping", &id]).ok();
    }
    site.ctl(&["label", "device", &id, "seen=yes"]).ok();
    let info: Value = site.wait_device(&id, "its label", |info| info["labels"]["seen"] == "yes");
    assert!(info["plan_generation"].as_u64() < Some(generation), "{info}");
    assert_eq!(podman.running(""), running);
}

#[test]
fn a_recheck_reads_no_plan_after_a_delta_or_another_devices_label() {
    let (rig, port) = (Rig::start(), free_port());
    rig.apply(&manifest("shop", &web(port, "one")), &[]).ok();
    let (id, config) = rig.config("a", "");
    let _device = rig.adopt(id, Agent::start(&config.replace("interval = 1", "interval = 0.1")));
    Wire::connect(&rig.nats).beat("other", json!({ "no_runtime": true }));
    wait_page(port, "one");
    let admin = rig.nats.login();
    let [mut plans, mut heads] = ["plan", "head"].map(|key| admin.subscribe(&direct_get(key)));
    rig.deploy(&manifest("shop", &web(port, "two")));
    rig.ctl(&["label", "device", "other", "site=paris"]).ok();
    admin.drain(&mut heads);
    (0..3).for_each(|_| drop(admin.next(&mut heads)));
    assert_eq!(admin.drain(&mut plans).len(), 0);

    // As version 0.1 writes it.
    admin.put("head", None, "0badf00d");
    admin.next(&mut plans);
}
