use crate::harness::*;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::os::unix::net::UnixListener;

/// Gives each request the same answer, for what no real server here can be made to say.
fn answer_all<S: Read + Write>(
    streams: impl Iterator<Item = std::io::Result<S>>,
    head: &str,
    body: &str,
) {
    for mut stream in streams.flatten() {
        let mut reader = BufReader::new(&mut stream);
        // A TLS greeting has no blank line.
        if reader.fill_buf().is_ok_and(|start| start.first().is_some_and(u8::is_ascii_uppercase)) {
            reader.lines().map_while(Result::ok).take_while(|line| !line.is_empty()).for_each(drop);
        }
        let _ = write!(
            stream,
            "HTTP/1.1 {head}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n{body}",
            body.len()
        );
    }
}

#[test]
fn a_slow_stop_is_named_on_the_way_to_a_new_version_and_on_the_way_back() {
    let rig = Rig::start();
    let device = rig.device("a", "allow = ['exec']");
    let stubborn = |name: &str| {
        script(name, "until [ -e /quit ]; do sleep 0.1; done")
            .replace("stop_timeout = 0", "stop_timeout = 600")
    };
    let quit = |part: &str| {
        let pid = rig.podman.containers(part)[0]["Pid"].clone();
        sh(&format!("touch /proc/{pid}/root/quit"));
    };
    rig.deploy(&manifest("shop", &stubborn("old")));
    let failing = script("bad", "sleep 1; exit 3");
    rig.apply(
        &manifest("shop", &(stubborn("new") + &failing)).replace("probation = 1", "probation = 60"),
        &[],
    )
    .ok();
    let waiting = rig.wait_reason(&device, "shop", "waiting up to 10m for the old old to stop");
    assert!(waiting["running"].is_string());
    wait_until("exec to say why", || {
        rig.ctl(&["exec", &device.id, "shop", "--", "true"]).err.contains("is stopping")
    });
    assert_eq!(device.log().matches("workload-starting").count(), 1);
    quit(".old.");

    assert_eq!(rig.wait_reason(&device, "shop", "going back to spec")["state"], "starting");
    assert!(!device.log().contains("workload-rolled-back"));
    quit(".new.");
    assert_eq!(rig.wait_state(&device, "shop", "rolled-back")["verdict"], "failed");
    assert_eq!(rig.podman.running(".old.").len(), 1);
    rig.wait_event("workload-rolled-back");
}

#[test]
fn nothing_counts_as_ready_while_podman_does_not_answer() {
    let mut rig = Rig::start();
    let device = rig.device("a", "");
    rig.deploy(&manifest("shop", &script("app", "exec sleep 9999")));
    rig.podman.kill_service();
    rig.wait_state(&device, "shop", "unknown");
    assert_has(&rig.ctl(&["get", "deployments"]).ok(), "0/1");
    assert_has(&rig.ctl(&["get", "pods"]).ok(), "was running (podman does not answer)");
}

#[test]
fn a_registry_that_limits_its_requests_is_named() {
    let (rig, port) = (Rig::start(), free_port());
    let listener = TcpListener::bind(("127.0.0.1", port)).unwrap();
    std::thread::spawn(move || answer_all(listener.incoming(), "429 Too Many Requests", ""));
    let device = rig.device("a", "");
    rig.apply(
        &manifest("shop", &format!("[containers.web]\nimage = '127.0.0.1:{port}/shop:1'")),
        &["--no-pin"],
    )
    .ok();
    rig.wait_reason(&device, "shop", "429");
}

#[test]
fn an_old_podman_is_named_and_no_answer_of_podmans_spoils_a_heartbeat() {
    let (nats, dir) = (Nats::start(), Dir::new());
    let start = |id: &'static str, version: &'static str| {
        let listener = UnixListener::bind(dir.join(id)).unwrap();
        let labels = format!(
            r#""fleet-agent.deployment":"shop","fleet-agent.container":"web","fleet-agent.replica":"0","fleet-agent.hash":"{}""#,
            "HASH"
        );
        let listing = format!(
            r#"[{{"Names":["default.{id}.shop.web.0.HASH"],"State":"running","Labels":{{{labels}}},"Ports":[{{"hostPort":8080,"containerPort":80}}]}}]"#
        );
        let listing = listing.replace("HASH", "e12e4f1d59");
        std::thread::spawn(move || {
            answer_all(
                listener.incoming(),
                &format!("200 OK\r\nLibpod-API-Version: {version}"),
                &listing,
            )
        });
        Agent::start(
            &config(id, &nats.url(), &format!("[runtime]\nsocket = {:?}", dir.join(id)))
                .replace("runtime_enabled = false", ""),
        )
    };
    let (old, _odd) = (start("old", "3.4.4"), start("odd", "4.3.1"));
    let app =
        dir.write("app.toml", manifest("shop", "[containers.web]\nimage = 'localhost/shop:1'"));
    nats.ctl(&["apply", "-f", &app]).ok();
    nats.wait_device("old", "a condition", |info| {
        info["conditions"].to_string().contains("podman 3.4.4 is too old")
    });
    run(&mut command(AGENT, &["doctor", "--config", &old.dir.join("config.toml")]))
        .fails(1, "3.4.4 is too old");
    nats.wait_device("odd", "its pod", |info| {
        info["workloads"][0]["pods"][0]["state"] == "running"
    });
}

#[test]
fn a_leaf_node_that_keeps_the_plan_away_is_a_condition_and_the_documented_one_works() {
    let page =
        include_str!("../../../docs/configuration.md").split("## Leaf nodes").nth(1).unwrap();
    let [centre, leaf] =
        [1, 3].map(|block| page.split("```").nth(block).unwrap().trim_start_matches("text"));
    let (leaf_port, port) = (free_port().to_string(), free_port());
    let centre = Nats::with(
        &centre
            .replace("port: 7422", &format!("listen: 127.0.0.1:{leaf_port}"))
            .replace("/var/lib/nats", "store"),
    );
    let leaf = leaf.replace("nats.example.com:7422", &format!("127.0.0.1:{leaf_port}"));
    let mut rig = Rig {
        nats: Nats::with(&leaf.replace("default_js_domain", "#")),
        podman: Podman::serving(),
        dir: Dir::new(),
    };
    centre
        .ctl(&["apply", "-f", &rig.dir.write("app.toml", manifest("shop", &web(port, "shop")))])
        .ok();
    let (id, config) = rig.config("a", "");
    let _agent = Agent::start(&config);
    centre.wait_device(&id, "a condition", |info| codes(info) == ["plan-unreadable"]);
    examine("doctor", &config).fails(1, "Leaf nodes");
    let host_only = config.replace("[agent]", "[agent]\nruntime_enabled = false\nallow = 'host'");
    examine("doctor", &host_only).fails(1, "Leaf nodes");

    rig.nats.stop();
    rig.nats.configure(&leaf);
    rig.nats.resume();
    wait_page(port, "shop");
    centre.wait_device(&id, "no condition", |info| codes(info).is_empty());
    assert_has(&examine("doctor", &config).ok(), "ok   plan");
}
