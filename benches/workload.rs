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

fn app(name: &str, port: u16, more: &str) -> String {
    let container = format!(
        "[containers.web]\nimage = {IMAGE:?}\nstop_timeout = 0\nports = [\"127.0.0.1:{port}:80\"]\n{more}"
    );
    manifest(name, &container)
}

fn api(podman: &Podman, method: &str, path: &str, body: Value) {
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
            while !answers(port) {
                assert!(started.elapsed() < DEADLINE);
                std::thread::sleep(Duration::from_millis(2));
            }
            started.elapsed().as_secs_f64() * 1000.0
        });
        let _held = begin();
        visitor.join().unwrap()
    })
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
        let (idle, [podman_pss, podman_cpu]) = watch_idle();
        report("memory (PSS)", idle.pss, "MiB", Goal::AtMost(4.5));
        report("CPU, with an HTTP check every 10 s", idle.cpu_percent, "%", Goal::AtMost(0.1));
        report("written to disk", idle.written, "bytes", Goal::AtMost(0.0));
        report("on the wire per heartbeat", idle.wire, "bytes", Goal::AtMost(1150.0));
        report(
            "podman's service, which the event stream keeps up: PSS",
            podman_pss,
            "MiB",
            Goal::None,
        );
        report("podman's service: CPU", podman_cpu, "%", Goal::None);
        let all = everything.join().unwrap();
        report(
            "with TLS, signatures and the tunnel too: memory (PSS)",
            all.pss,
            "MiB",
            Goal::AtMost(5.0),
        );
        report("the same: CPU", all.cpu_percent, "%", Goal::AtMost(0.1));
        report("the same: written to disk", all.written, "bytes", Goal::AtMost(0.0));
    });
}

/// The agent's figures, and podman's memory and CPU.
fn watch_idle() -> (Idle, [f64; 2]) {
    let rig = Rig::start();
    let config = rig.config("a", "").1.replace("interval = 1", "interval = 30");
    let agent = Agent::start_with(&config, own_copy);
    wait_until("the device", || !rig.nats.devices().is_empty());
    rig.deploy(&app("web", free_port(), CHECK));
    let (podman, started) = (rig.podman.service_pid(), Instant::now());
    let (before, mut wire) = (cpu_time(podman), Wire::subscribe(&rig.nats, INFO));
    let idle = Idle::measure(agent.pid(), rig.nats.port, || drop(wire.next()));
    let share = (cpu_time(podman) - before).div_duration_f64(started.elapsed());
    (idle, [memory_mib(podman, "Pss"), share * 100.0])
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
    let mut heartbeats = admin.subscribe(INFO);
    Idle::measure(agent.pid(), site.ports[0], || drop(admin.next(&mut heartbeats)))
}
