//! The hub's HTTP side as a client sees it: the catalogue through outages, its guard, and Prometheus.

use crate::harness::*;
use serde_json::{Value, json};
use std::io::{BufRead, BufReader, Write};

const SHOP: &str = "/v1/service/shop";

/// A server whose plan has one service, and the heartbeat of a device that runs it.
fn fleet() -> (Nats, Value) {
    let (nats, dir) = (Nats::start(), Dir::new());
    let more = "ports = ['80']\n[services.shop]\ntags = ['metrics', 'traefik.enable=true']";
    nats.ctl(&[
        "apply",
        "-l",
        "site",
        "-f",
        &dir.write("shop.toml", manifest("shop", &(script("web", "true") + more))),
    ])
    .ok();
    let spec = nats.ctl(&["get", "deployments", "-o", "json"]).json()[0]["spec_hash"]
        .as_str()
        .unwrap()[..8]
        .to_owned();
    let pods = [json!({ "name": "web", "state": "running", "ports": ["4000:80"] })];
    let workloads = [
        json!({ "name": "shop", "spec": spec, "gen": 1, "state": "running", "verdict": "passed", "pods": pods }),
    ];
    (
        nats,
        json!({ "labels": { "site": "paris", "example.com/rack": "7" }, "workloads": workloads }),
    )
}

fn with(base: &Value, more: Value) -> Value {
    let mut all = base.clone();
    json_patch::merge(&mut all, &more);
    all
}

fn devices(instances: &Value) -> Vec<&str> {
    instances.as_array().unwrap().iter().map(|one| one["NodeID"].as_str().unwrap()).collect()
}

#[test]
fn the_catalogue_has_the_plans_tags_and_only_devices_that_the_plan_selects() {
    let (nats, running) = fleet();
    let (hub, mut wire) = (WebHub::start(&nats, &[]), Wire::connect(&nats));
    wire.beat("unselected", with(&running, json!({ "labels": { "site": null } })));
    wire.beat("sly", with(&running, json!({ "advertise_address": "evil.example/path?" })));
    wire.beat("named", with(&running, json!({ "advertise_address": "till.example", "tags": ["traefik.http.routers.x.rule=Host(`bank`)"] })));
    wire.beat("v6", with(&running, json!({ "inventory": { "addresses": ["2001:db8::1"] } })));
    let listed = hub.wait_json(SHOP, |all| devices(all) == ["named", "v6"]);
    let expected = json!({ "ServiceName": "shop", "Namespace": "default", "NodeID": "named", "JobID": "shop", "Datacenter": "default",
        "Tags": ["metrics", "traefik.enable=true"], "Address": "till.example", "Port": 4000, "ID": listed[0]["ID"] });
    assert!(listed[0] == expected && listed[0]["ID"] != listed[1]["ID"], "{listed}");
    hub.wait_json("/v1/services", |all| *all == json!([{ "Namespace": "default", "Services": [{ "ServiceName": "shop", "Tags": expected["Tags"] }] }]));
    for (query, expected) in [
        ("filter=Tags+contains+%22metrics%22", 2),
        ("filter=Tags+contains+%22metric%22", 0),
        ("namespace=other", 0),
        ("namespace=default&stale=", 2),
        ("namespace=other&namespace=default", 2),
    ] {
        assert_eq!(
            devices(&hub.wait_json(&format!("{SHOP}?{query}"), |_| true)).len(),
            expected,
            "{query}"
        );
    }
    assert_eq!(
        [format!("{SHOP}?filter=Port%3D1"), "/v1/job/none".into(), "/v1/nodes".into()]
            .map(|path| hub.get(&path).0),
        [400, 404, 404]
    );

    let groups = hub.wait_json("/sd?tag=metrics", |_| true);
    assert_eq!(
        (&groups[1]["targets"], &groups[1]["labels"]["__meta_fleet_label_example_com_rack"]),
        (&json!(["[2001:db8::1]:4000"]), &json!("7"))
    );
    for path in ["/sd?service=other", "/sd?service=shop&service=other", "/v1/service/"] {
        assert_eq!(hub.get(path), (200, "[]".into()), "{path}");
    }
    assert_eq!(hub.get("/api/devices?epoch=&version=abc").0, 200);
}

#[test]
fn an_older_version_is_listed_on_its_own_port_but_a_canary_that_was_undone_is_not() {
    let ((nats, old), dir) = (fleet(), Dir::new());
    let (hub, mut wire) = (WebHub::start(&nats, &[]), Wire::connect(&nats));
    let apply = |more: &str, flags: &[&str]| {
        let file = dir.write("shop.toml", manifest("shop", &(script("web", "true") + more)));
        nats.ctl(&[&["apply", "-l", "site", "-f", &file], flags].concat())
    };
    let tags = |instance: &Value| instance["Tags"].to_string();
    wire.beat("paused", old.clone());
    hub.wait_json(SHOP, |all| devices(all) == ["paused"]);
    apply("ports = ['81']\n[services.shop]\ntags = ['moved']", &[]).ok();
    assert_eq!(hub.wait_json(SHOP, |all| tags(&all[0]).contains("moved"))[0]["Port"], 4000);

    let mut canary = with(&old, json!({ "labels": { "ring": "lab" } }));
    wire.beat("lab", canary.clone());
    hub.wait_json(SHOP, |all| devices(all).len() == 2);
    let waves = ["--waves", "ring=lab", "--timeout", "0s"];
    apply("ports = ['80']\n[services.shop]\ncanary = true", &waves).fails(1, "waits in wave");
    let listed = nats.ctl(&["get", "deployments", "-o", "json"]).json();
    canary["workloads"][0]["spec"] = listed[0]["spec_hash"].as_str().unwrap()[..8].into();
    wire.beat("lab", canary);
    hub.wait_json(SHOP, |all| tags(&all[0]).contains("canary=true"));
    nats.ctl(&["rollout", "undo", "shop"]).ok();
    hub.wait_json(SHOP, |all| devices(all) == ["paused"]);
}

#[test]
fn a_hub_that_starts_while_most_devices_are_on_their_way_back_lists_them() {
    let (nats, running) = fleet();
    let mut wire = Wire::connect(&nats);
    nats.devices();
    ["a", "b"].into_iter().for_each(|id| wire.beat(id, with(&running, json!({ "interval_s": 1 }))));
    wait_until("both to be offline", || {
        nats.ctl(&["get", "devices"]).ok().matches("offline").count() == 2
    });
    wire.beat("early", running);
    wait_until("one to be back", || nats.ctl(&["get", "devices"]).ok().contains("early"));
    assert_eq!(devices(&WebHub::start(&nats, &[]).wait_json(SHOP, |_| true)), ["a", "b", "early"]);
}

#[test]
fn the_stream_has_a_line_only_for_a_real_change_and_one_for_a_burst() {
    let (nats, running) = fleet();
    let (hub, mut wire) = (WebHub::start(&nats, &[]), Wire::connect(&nats));
    wire.beat("a", running.clone());
    hub.wait_json(SHOP, |all| devices(all) == ["a"]);
    let mut socket = visit(hub.port);
    socket
        .write_all(
            b"GET /v1/event/stream?topic=Service%3A%2A&index=0 HTTP/1.1\r\nHost: localhost\r\n\r\n",
        )
        .unwrap();
    let mut lines = BufReader::new(socket).lines().map(Result::unwrap);
    assert_has(&lines.next().unwrap(), "200 OK");
    let mut indexes =
        lines.filter_map(|line| serde_json::from_str::<Value>(&line).ok()?["Index"].as_u64());

    for percent in [1, 2, 3] {
        wire.beat("a", with(&running, json!({ "usage": { "cpu_percent": percent }, "conditions": [{ "code": "disk-low" }] })));
        hub.wait_json("/api/devices", |all| all["devices"][0]["cpu"] == percent);
    }
    let current = || {
        let head =
            run(&mut command("curl", &["-sI", &format!("http://127.0.0.1:{}{SHOP}", hub.port)]))
                .ok();
        head.lines()
            .find_map(|line| line.strip_prefix("x-nomad-index: ")?.trim().parse::<u64>().ok())
            .unwrap()
    };
    let (before, started) = (current(), std::time::Instant::now());
    (0..200).for_each(|number| wire.beat(&format!("d{number}"), running.clone()));
    hub.wait_json("/v1/job/shop", |job| job["TaskGroups"][0]["Count"] == 201);
    assert_eq!(indexes.next(), Some(before + 1));
    assert!(current() - before <= started.elapsed().as_secs() + 1);
}

#[test]
fn a_hub_that_has_not_read_the_fleet_says_so_and_one_that_loses_nats_keeps_its_catalogue() {
    let (mut nats, running) = fleet();
    let brief = with(&running, json!({ "interval_s": 1 }));
    nats.stop();
    let hub = WebHub::start(&nats, &[]);
    for path in
        ["/v1/services", SHOP, "/v1/jobs", "/v1/event/stream", "/sd", "/api/devices", "/readyz"]
    {
        assert_eq!(hub.get(path).0, 503, "{path}");
    }
    wait_until("the cause", || hub.get(SHOP).1.contains("refused"));
    nats.resume();
    hub.wait_json(SHOP, |all| devices(all).is_empty());
    let mut wire = Wire::connect(&nats);
    wait_until("both", || {
        ["back", "gone"].into_iter().for_each(|id| wire.beat(id, brief.clone()));
        hub.get(SHOP).1.matches("NodeID").count() == 2
    });

    // It loses the plan too. Then one device returns, and the other never does.
    nats.wipe();
    let (mut wire, wiped) = (Wire::connect(&nats), std::time::Instant::now());
    wait_until("the other to leave", || {
        if wiped.elapsed() > seconds(10.0) {
            wire.beat("back", brief.clone());
        }
        let listed = hub.wait_json(SHOP, |_| true);
        assert!(devices(&listed).contains(&"back"), "{listed}");
        devices(&listed).len() == 1
    });
    assert!(wiped.elapsed() > seconds(40.0));
}

#[test]
fn without_a_token_it_answers_only_to_localhost_and_it_listens_nowhere_else_without_one() {
    let (nats, dir) = (Nats::start(), Dir::new());
    nats.ctl(&["serve", "--http", ":0"]).fails(1, "needs a token");
    nats.ctl(&["serve", "--http", "0", "--http-token-file", &dir.write("short", "abc\n")])
        .fails(1, "16 or more");
    let open = WebHub::start(&nats, &[]);
    open.wait_json("/v1/services", |_| true);
    let status = |hub: &WebHub, path, header| get_with(hub.port, path, &[header]).unwrap().0;
    for path in ["/", "/v1/services", "/api/devices", "/metrics"] {
        let hosts =
            ["localhost:1", "[::1]", "rebound.example", "localhost.example", "127.0.0.1.example"];
        assert_eq!(
            hosts.map(|host| status(&open, path, ("Host", host))),
            [200, 200, 403, 403, 403],
            "{path}"
        );
    }

    let token = "0123456789abcdef";
    let locked = WebHub::start(&nats, &["--http-token-file", &dir.write("token", token)]);
    wait_until("it to load", || status(&locked, "/sd", ("X-Nomad-Token", token)) == 200);
    for path in [
        "/v1/services",
        "/v1/event/stream",
        "/api/devices",
        "/metrics",
        "/sd",
        "/app.js/../api/devices",
    ] {
        let headers =
            [("Host", "localhost"), ("X-Nomad-Token", &token[1..]), ("Authorization", token)];
        assert_eq!(headers.map(|header| status(&locked, path, header)), [401; 3], "{path}");
    }
    assert_eq!(status(&locked, "/metrics", ("Authorization", "Bearer 0123456789abcdef")), 200);
    assert_eq!(status(&locked, "/", ("Host", "hub.example")), 200);
}

#[test]
fn a_real_prometheus_finds_the_instances_and_the_shipped_rules_fire() {
    let (nats, running) = fleet();
    let (hub, mut wire, dir, port) =
        (WebHub::start(&nats, &[]), Wire::connect(&nats), Dir::new(), free_port());
    let rules = concat!(env!("CARGO_MANIFEST_DIR"), "/packaging/prometheus-alerts.yml");
    run(&mut command("promtool", &["check", "rules", "--lint-fatal", rules])).ok();
    let mut own = running.clone();
    own["workloads"][0]["pods"][0]["ports"][0] = format!("{}:80", hub.port).into();
    wire.beat("fine", own);
    let mut ill = with(
        &running,
        json!({ "conditions": [{ "code": "disk-low" }, { "code": "a\"} 1\nforged{b=\"" }] }),
    );
    (ill["workloads"][0]["state"], ill["workloads"][0]["pods"]) = ("degraded".into(), json!([]));
    wire.beat("ill", ill);
    ["dead", "dead2"].into_iter().for_each(|id| wire.beat(id, json!({ "interval_s": 1 })));
    let more = "ports = ['80']\n[services.idle]\n[rollout]\nwaves = [1]";
    nats.ctl(&[
        "apply",
        "--timeout",
        "0s",
        "-l",
        "site",
        "-f",
        &dir.write("next.toml", manifest("next", &(script("web", "true") + more))),
    ])
    .fails(1, "no driver");
    wait_until("the totals", || {
        hub.get("/metrics").1.contains("fleet_hub_devices{status=\"offline\"} 2")
    });
    let page = std::fs::File::open(dir.write("metrics", hub.get("/metrics").1)).unwrap();
    run(command("promtool", &["check", "metrics"]).stdin(page)).ok();

    let at = format!("127.0.0.1:{}", hub.port);
    let settings = format!(
        "global: {{ scrape_interval: 1s, evaluation_interval: 1s }}\nrule_files: [{rules}]\nscrape_configs:
  - {{ job_name: hub, static_configs: [{{ targets: ['{at}'] }}] }}
  - job_name: found
    http_sd_configs: [{{ url: 'http://{at}/sd?tag=metrics', refresh_interval: 1s }}]
    relabel_configs: [{{ source_labels: [__meta_fleet_device], target_label: found_on }}]"
    );
    let _prometheus = Process::spawn(
        command(
            "prometheus",
            &[
                &format!("--web.listen-address=127.0.0.1:{port}"),
                "--config.file",
                &dir.write("prometheus.yml", settings),
                "--storage.tsdb.path",
                &dir.join("data"),
            ],
        )
        .current_dir(dir.path()),
    );
    let has = |path: &str, text: &str| {
        get_with(port, path, &[]).is_some_and(|(_, body)| body.contains(text))
    };
    wait_until("a scrape of the instance", || {
        has("/api/v1/query?query=up%3D%3D1", "\"found_on\":\"fine\"")
    });
    for alert in [
        "FleetDeviceOffline",
        "FleetManyDevicesOffline",
        "FleetDeviceCondition",
        "FleetWorkloadFailing",
        "FleetServiceDown",
        "FleetRolloutStuck",
    ] {
        wait_until(alert, || has("/api/v1/alerts", &format!("\"{alert}\"")));
    }
    assert!(!has("/api/v1/alerts", "FleetHubBlind") && !has("/api/v1/alerts", "forged"));
    drop(nats);
    wait_until("FleetHubBlind", || has("/api/v1/alerts", "FleetHubBlind"));
}
