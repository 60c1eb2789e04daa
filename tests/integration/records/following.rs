//! The hub and `wait` keep up with keys, records and tokens, or say that they can't.

use super::{apply, idle};
use crate::harness::*;
use serde_json::json;
use std::io::{BufRead, BufReader, Write};

fn wait_ready(port: u16, status: u16, text: &str) {
    wait_until(&format!("{status} {text} at /readyz"), || {
        http_get(port, "/readyz")
            .is_some_and(|answer| answer.0 == status && answer.1.contains(text))
    });
}

#[test]
fn the_hub_and_wait_follow_a_new_operator_and_the_hub_is_not_ready_when_it_cannot() {
    let http = free_port();
    let mut site = Site::start();
    // With the operator's context, it checks signatures.
    let _web = Process::spawn(&mut site.ctl_command(&["serve", "--http", &http.to_string()]));
    let shop = |version| site.dir.write("app.toml", idle("shop", version));
    site.ctl(&["apply", "-f", &shop("1")]).ok();
    let mut waiting =
        Process::spawn(&mut site.ctl_command(&["wait", "deployment", "shop", "--for", "deleted"]));
    wait_ready(http, 200, "ok");

    site.ctl(&["operator", "add", "ana", "--out", &site.dir.join("ana")]).ok();
    let home = Dir::new();
    let as_ana =
        |args: &[&str]| run(command(FLEETCTL, args).env("FLEETCTL_HOME", home.path())).ok();
    as_ana(&["context", "import", &site.dir.join("ana")]);
    as_ana(&["apply", "-f", &site.dir.write("app.toml", idle("till", "1"))]);
    wait_until("the hub to list it", || {
        http_get(http, "/api/deployments").unwrap().1.contains("till")
    });
    assert!(waiting.is_running());
    as_ana(&["delete", "deployment", "shop", "--yes"]);
    waiting.wait().ok();
    let as_long =
        |args: &[&str]| Process::spawn(command(FLEETCTL, args).env("FLEETCTL_HOME", home.path()));
    let revoked = [as_long(&["wait", "device", "nobody"]), as_long(&["get", "devices", "-w"])];

    let admin = site.admin();
    let plan = admin.get("plan");
    admin.put("head", None, "1");
    admin.put("plan", None, &plan.payload);
    wait_ready(http, 503, "can't read the plan");
    admin.put("plan", signature(&plan), &plan.payload);
    wait_ready(http, 200, "ok");

    site.stop_nats(0);
    wait_ready(http, 503, "the hub has lost NATS");
    site.stop(Signal::TERM);
    site.resume();
    wait_ready(site.health, 503, "no new revocation is seen");
    site.start_nats(0);
    wait_ready(http, 200, "ok");

    site.ctl(&["operator", "revoke", "ana", "--yes"]).ok();
    for mut command in revoked {
        command.wait().fails(1, "rejected the credentials");
    }
}

#[test]
fn a_watch_says_when_the_server_has_hung() {
    let nats = Nats::start();
    let _agent = Agent::start(&config("a", &nats.url(), ""));
    let watch = Process::spawn(&mut nats.ctl_command(&["get", "devices", "-w"]));
    watch.wait_stdout("online");
    nats.signal(Signal::STOP);
    watch.wait_log("trying again");
    assert!(!watch.stdout().contains("offline"));
}

/// The metrics of a large fleet hold it up as long.
#[test]
fn a_hub_that_was_held_up_does_not_blame_nats() {
    let (nats, http) = (Nats::start(), free_port());
    let hub = Process::spawn(&mut nats.ctl_command(&["serve", "--http", &http.to_string()]));
    wait_ready(http, 200, "ok");
    // With both held, the hub's next look comes before any answer.
    nats.signal(Signal::STOP);
    hub.signal(Signal::STOP);
    std::thread::sleep(seconds(3.0));
    hub.signal(Signal::CONT);
    std::thread::sleep(seconds(0.3));
    assert_eq!(http_get(http, "/readyz").unwrap().0, 200);
    wait_ready(http, 503, "lost NATS");
}

/// nats-server 2.9.10 says nothing of a pull that expires just as a heartbeat arrives.
#[test]
fn a_watch_goes_on_without_a_gap_when_a_pull_expires_unannounced() {
    let nats = Nats::start();
    nats.ctl(&["get", "devices"]).ok();
    let relay = Relay::losing(nats.port, "NATS/1.0 408");
    let mut consumers = Wire::subscribe(&nats, "$JS.API.CONSUMER.CREATE.>");
    let url = format!("nats://127.0.0.1:{}", relay.port);
    let watch = Process::spawn(&mut nats.ctl_command(&["get", "devices", "-w", "--server", &url]));
    wait_for("a pull to expire", || (relay.dropped() > 0).then_some(()));
    assert!(!consumers.drain().is_empty());
    let _agent = Agent::start(&config("a", &nats.url(), ""));
    watch.wait_stdout("online");
    assert_eq!(consumers.drain(), [] as [serde_json::Value; 0], "the watch began anew");
}

#[test]
fn every_answer_has_an_offline_devices_present_labels() {
    let nats = Nats::start();
    let mut agent = Agent::start(&config("a", &nats.url(), "[labels]\nsite = 'paris'"));
    nats.wait_status("a", "online");
    let hub = WebHub::start(&nats, &[]);
    apply(&nats, &idle("shop", "1"), &[]).ok();
    agent.end(Signal::TERM);
    for site in ["oslo", "rome"] {
        nats.ctl(&["label", "device", "a", &format!("site={site}")]).ok();
        assert_eq!(nats.devices()[0]["labels"]["site"], site);
        hub.wait_json("/api/devices/a", |device| device["line"]["labels"]["site"] == site);
        assert_eq!(hub.get(&format!("/api/select?selector=site%3D{site}")).1, r#"["a"]"#);
        assert!(!hub.get("/api/devices/a").1.contains("paris"));
    }
}

#[test]
fn the_hub_takes_a_new_token_from_its_file_and_is_not_ready_with_a_bad_one() {
    let nats = Nats::start();
    let [old, new] = ["0123456789abcdef", "fedcba9876543210"];
    let hub = WebHub::start(&nats, &["--http-token-file", &nats.dir.write("token", old)]);
    let ask = |token| get_with(hub.port, "/readyz", &[("X-Nomad-Token", token)]).unwrap();
    nats.dir.write("token", format!("{new}\r\n"));
    wait_until("the new token", || ask(new).0 == 200);
    assert_eq!(ask(old).0, 401);
    nats.dir.write("token", "short");
    wait_until("the complaint", || ask(new).0 == 503 && ask(new).1.contains("16 or more"));
}

#[test]
fn idle_connections_shut_out_neither_a_visitor_nor_a_watcher() {
    fleet_agent::sys::limits::allow_many_files();
    let nats = Nats::start();
    let hub = WebHub::start(&nats, &[]);
    hub.wait_json("/v1/services", |_| true);
    let mut watcher = visit(hub.port);
    watcher.write_all(b"GET /v1/event/stream HTTP/1.1\r\nHost: localhost\r\n\r\n").unwrap();
    let mut lines = BufReader::new(watcher).lines().map(Result::unwrap);
    assert_has(&lines.next().unwrap(), "200");
    let _idle = Vec::from_iter((0..1100).map(|_| visit(hub.port)));
    assert_eq!(hub.get("/v1/services").0, 200);
    apply(&nats, &manifest("shop", &(web(8080, "") + "[services.shop]")), &[]).ok();
    assert!(lines.any(|line| line.contains("Index")));
}

#[test]
fn an_outage_is_stored_once_and_outlasts_the_hub() {
    let nats = Nats::start();
    let mut agent = Agent::start(&config("a", &nats.url(), ""));
    nats.wait_status("a", "online");
    let stored = |reason| nats.ctl(&["get", "events"]).ok().matches(reason).count();
    let hub = WebHub::start(&nats, &[]);
    agent.end(Signal::KILL);
    wait_until("the outage", || stored("device-offline") == 1);
    drop(hub);
    let hub = WebHub::start(&nats, &[]);
    hub.wait_json("/api/events", |page| page["is_loaded"] == true);
    agent.restart();
    wait_until("its end", || stored("device-online") == 1);
    assert_eq!(stored("device-offline"), 1);
    assert_eq!(hub.wait_json("/api/events?warnings", |_| true)["matching"], json!(1));
}
