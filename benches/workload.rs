//! An agent that runs a container.

use crate::harness::*;
use crate::heartbeat::{INFO, Idle, own_copy};
use crate::measure::*;
use serde_json::{Value, json};
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

const CHECK: &str = "health = { http = \"/\", port = 80 }";
const ROUNDS: usize = 21;
/// Seconds, at the default heartbeat.
const LISTING_EVERY: f64 = 1200.0;

fn app(name: &str, port: u16, more: &str) -> String {
    let container = format!(
        "[containers.web]\nimage = {IMAGE:?}\nstop_timeout = 0\nports = [\"127.0.0.1:{port}:80\"]\n{more}"
    );
    manifest(name, &container)
}

pub fn api(podman: &Podman, method: &str, path: &str, body: Value) {
    let mut socket = UnixStream::connect(podman.socket()).unwrap();
    let body = if body.is_null() { String::new() } else { body.to_string() };
    let length = body.len();
    write!(
        socket,
        "{method} /v4.0.0/libpod/{path} HTTP/1.0\r\nContent-Length: {length}\r\n\r\n{body}"
    )
    .unwrap();
    let mut answer = String::new();
    socket.read_to_string(&mut answer).unwrap();
    assert!(answer.starts_with("HTTP/1.0 2"), "{answer}");
}

/// Milliseconds from calling `begin` to the first 200 on `port`.
fn until_serving<T>(port: u16, begin: impl FnOnce() -> T) -> f64 {
    std::thread::sleep(Duration::from_millis(500));
    let started = Instant::now();
    std::thread::scope(|scope| {
        let visitor = scope.spawn(|| {
            wait_closely(port);
            started.elapsed().as_secs_f64() * 1000.0
        });
        let _held = begin();
        visitor.join().unwrap()
    })
}

fn wait_closely(port: u16) {
    let started = Instant::now();
    while !answers(port) {
        assert!(started.elapsed() < DEADLINE);
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// podman holds the port open while it sets up, so an early visitor must not wait for an answer.
fn answers(port: u16) -> bool {
    let patience = Duration::from_millis(4);
    let visit = || {
        let mut stream =
            std::net::TcpStream::connect_timeout(&([127, 0, 0, 1], port).into(), patience)?;
        stream.set_read_timeout(Some(patience))?;
        stream.write_all(b"GET / HTTP/1.0\r\n\r\n")?;
        let mut head = [0; 12];
        stream.read_exact(&mut head).map(|()| head.ends_with(b"200"))
    };
    visit().unwrap_or(false)
}

/// `network` is made beforehand, unless it is podman's own.
fn bare(podman: &Podman, network: Option<&str>) -> f64 {
    let port = free_port();
    network.inspect(|name| {
        api(podman, "POST", "networks/create", json!({ "name": name, "dns_enabled": true }))
    });
    let body = json!({
        "name": "bare",
        "image": IMAGE,
        "netns": { "nsmode": "bridge" },
        "Networks": { network.unwrap_or("podman"): {} },
        "portmappings": [{ "host_ip": "127.0.0.1", "host_port": port, "container_port": 80 }],
    });
    let time = until_serving(port, || {
        api(podman, "POST", "containers/create", body);
        api(podman, "POST", "containers/bare/start", Value::Null);
    });
    api(podman, "DELETE", "containers/bare?force=true&timeout=0", Value::Null);
    network.inspect(|name| api(podman, "DELETE", &format!("networks/{name}"), Value::Null));
    time
}

pub fn apply() {
    let rig = Rig::start();
    let (id, config) = rig.config("a", "");
    let _device = rig.adopt(id, Agent::start(&config.replace("interval = 1", "interval = 30")));
    let named = format!("bare-{}", rig.podman.mark);
    let mut times = [const { Vec::new() }; 3];
    for _ in 0..ROUNDS {
        times[0].push(bare(&rig.podman, None));
        times[1].push(bare(&rig.podman, Some(&named)));
        let port = free_port();
        let mut apply = rig.nats.ctl_command(&[
            "apply",
            "-f",
            &rig.dir.write("app.toml", app("web", port, "")),
        ]);
        times[2].push(until_serving(port, || Process::spawn(&mut apply)));
        rig.ctl(&["delete", "deployment", "web", "--yes", "--wait"]).ok();
    }
    let [default, with_names, ours] = times.map(median);
    report("bare create and start, default network, to the first 200", default, "ms", Goal::None);
    report("the same on a network with names, as a deployment has", with_names, "ms", Goal::None);
    report("fleetctl apply to the first 200", ours, "ms", Goal::None);
    report("apply / bare, default network", ours / default, "x", Goal::AtMost(1.15));
    report("apply / bare, network with names", ours / with_names, "x", Goal::AtMost(1.15));
}

pub fn idle() {
    std::thread::scope(|scope| {
        let everything = scope.spawn(watch_everything);
        watch_idle();
        let all = everything.join().unwrap();
        report(
            "the agent with TLS, signatures and the tunnel too: memory (PSS)",
            all.pss,
            "MiB",
            Goal::AtMost(4.0),
        );
        report("the same: major faults", all.major_faults, "", Goal::AtMost(0.0));
        report("the same: CPU", all.cpu_percent, "%", Goal::AtMost(0.1));
        report("the same: written to disk", all.written, "bytes", Goal::AtMost(0.0));
    });
}

/// With a podman that is started by its socket, and a workload. Gives the port too.
fn asleep() -> (Rig, Activator, Agent, u16) {
    let (mut rig, port) = (Rig::start(), free_port());
    rig.podman.kill_service();
    let activator = rig.podman.activate("5");
    let config = rig.config("a", "").1.replace("interval = 1", "interval = 30");
    let agent = Agent::start_with(&config, own_copy);
    wait_until("the device", || !rig.nats.devices().is_empty());
    rig.deploy(&app("web", port, CHECK));
    wait_until("podman to sleep", || activator.service().is_none());
    (rig, activator, agent, port)
}

/// What podman's service takes during `work`: MiB times seconds, and CPU seconds.
fn podman_costs<T: Send>(activator: &Activator, work: impl FnOnce() -> T + Send) -> (T, [f64; 2]) {
    let (before, mut memory, mut last) = (activator.cpu_time(), 0.0, Instant::now());
    let done = std::thread::scope(|scope| {
        let working = scope.spawn(work);
        while !working.is_finished() || activator.service().is_some() {
            std::thread::sleep(Duration::from_millis(100));
            let pss = activator.service().and_then(pss_if_alive).unwrap_or(0.0);
            memory += pss * std::mem::replace(&mut last, Instant::now()).elapsed().as_secs_f64();
        }
        working.join().unwrap()
    });
    (done, [memory, (activator.cpu_time() - before).as_secs_f64()])
}

fn watch_idle() {
    let (rig, activator, agent, _) = asleep();
    let (mut wire, wakes, started) =
        (Wire::subscribe(&rig.nats, INFO), activator.wakes(), Instant::now());
    let (pid, port) = (agent.pid(), rig.nats.port);
    let (idle, seen) = podman_costs(&activator, || Idle::over(20, pid, port, || drop(wire.next())));
    let (window, wakes) = (started.elapsed().as_secs_f64(), activator.wakes() - wakes);
    let monitor =
        rig.podman.run(&["inspect", "-f", "{{.State.ConmonPid}}", &rig.podman.running("")[0].0]);
    let monitor = memory_mib(monitor.trim().parse().unwrap(), "Pss");
    // The agent's own listing is rarer than the window is long, so its share is added.
    let ((), wake) = podman_costs(&activator, || {
        api(&rig.podman, "GET", "containers/json?all=true", Value::Null)
    });
    let [memory, cpu] = [0, 1].map(|cost| seen[cost] / window + wake[cost] / LISTING_EVERY);
    report(
        "the agent and podman's service: memory (PSS)",
        idle.pss + memory,
        "MiB",
        Goal::AtMost(5.0),
    );
    report(
        "the same: CPU, with an HTTP check every 10 s",
        idle.cpu_percent + cpu * 100.0,
        "%",
        Goal::AtMost(0.03),
    );
    report("podman's part: memory", memory, "MiB", Goal::None);
    report("podman's part: CPU", cpu * 100.0, "%", Goal::None);
    report("times that podman woke in those ten minutes", wakes as f64, "", Goal::None);
    report("conmon, for each container: memory (PSS)", monitor, "MiB", Goal::None);
    report("written to disk by the agent", idle.written, "bytes", Goal::AtMost(0.0));
    report("on the wire per heartbeat", idle.wire, "bytes", Goal::AtMost(1150.0));
}

pub fn crash() {
    for (what, fields) in [
        ("a crash", "{{.State.Pid}}"),
        ("conmon's and its death", "{{.State.ConmonPid}} {{.State.Pid}}"),
    ] {
        // Each is a first crash, since later ones back off.
        let times = (0..5).map(|_| {
            let (rig, _activator, _agent, port) = asleep();
            let pids = rig.podman.run(&["inspect", "-f", fields, &rig.podman.running("")[0].0]);
            sh(&format!("kill -KILL {pids}"));
            let killed = Instant::now();
            while answers(port) {}
            wait_closely(port);
            killed.elapsed().as_secs_f64()
        });
        report(
            &format!("from {what} while podman sleeps to a 200, worst of 5"),
            times.fold(0.0, f64::max),
            "s",
            Goal::AtMost(2.0),
        );
    }
}

/// With a login, TLS, signatures and the tunnel too.
fn watch_everything() -> Idle {
    let (site, podman) = (Site::start(), Podman::serving());
    let settings =
        format!("[agent]\nstate_dir = 'state'\n[runtime]\nsocket = {:?}", podman.socket());
    let agent = site.add_with(&format!("a-{}", podman.mark), &settings, &[], own_copy);
    agent.wait_ready();
    site.ctl(&[
        "apply",
        "--wait",
        "-f",
        &site.dir.write("app.toml", app("web", free_port(), CHECK)),
    ])
    .ok();
    let admin = site.admin();
    std::thread::sleep(seconds(20.0));
    let mut heartbeats = admin.subscribe(INFO);
    Idle::over(18, agent.pid(), site.ports[0], || drop(admin.next(&mut heartbeats)))
}
