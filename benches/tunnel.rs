//! The tunnel beside its peers. iperf3, wrk and nginx make and take the load.

use crate::harness::*;
use crate::link::Link;
use crate::measure::*;
use crate::tunnels::{Kind, Place, Tunnel};
use std::time::Instant;

/// A figure for each kind, which take turns, and ours as a ratio of ssh's.
fn compare(
    what: &str,
    unit: &str,
    goal: Goal,
    rounds: usize,
    tunnels: &[(Kind, Tunnel)],
    measure: impl Fn(&Tunnel) -> f64,
) {
    let rounds: Vec<Vec<f64>> =
        (0..rounds).map(|_| tunnels.iter().map(|(_, tunnel)| measure(tunnel)).collect()).collect();
    let figure = |index: usize| median(rounds.iter().map(|round| round[index]).collect());
    for (index, (kind, _)) in tunnels.iter().enumerate() {
        report(&format!("{what}: {}", kind.name()), figure(index), unit, Goal::None);
    }
    let ours = tunnels.iter().position(|(kind, _)| *kind == Kind::OneHop).unwrap();
    report(&format!("{what}: fleet-agent / ssh"), figure(ours) / figure(0), "x", goal);
}

fn open_all(place: Place<'_>, services: &[u16]) -> Vec<(Kind, Tunnel)> {
    Kind::all().into_iter().map(|kind| (kind, kind.open(place, services))).collect()
}

fn iperf_server() -> (Process, u16) {
    let port = free_port();
    let server = Process::spawn(&mut command(
        "iperf3",
        &["-s", "-B127.0.0.1", "--forceflush", "-p", &port.to_string()],
    ));
    server.wait_stdout("listening");
    (server, port)
}

/// From the device to the visitor, after `warm_up` seconds.
fn iperf(port: u16, warm_up: u32, seconds: u32) -> Process {
    std::thread::sleep(crate::harness::seconds(1.0));
    Process::spawn(&mut command(
        "iperf3",
        &["-JRc127.0.0.1", &format!("-p{port}"), &format!("-O{warm_up}"), &format!("-t{seconds}")],
    ))
}

fn megabits(mut iperf: Process) -> f64 {
    iperf.wait().json()["end"]["sum_received"]["bits_per_second"].as_f64().unwrap() / 1e6
}

fn wrk(port: u16, flags: &[&str]) -> f64 {
    let printed =
        run(command("wrk", &["-t1", "-c32", "-d3", &format!("http://127.0.0.1:{port}/")])
            .args(flags))
        .ok();
    printed
        .split("Requests/sec:")
        .nth(1)
        .unwrap()
        .split_whitespace()
        .next()
        .unwrap()
        .parse()
        .unwrap()
}

/// In a namespace of its own, since the host's firewall rules would cost more than a tunnel does.
pub fn loopback() {
    Link::new(None).at(0, on_loopback);
}

fn on_loopback() {
    fleet_agent::sys::limits::allow_many_files();
    let (dir, web, (_iperf, bulk)) = (Dir::new(), free_port(), iperf_server());
    let settings = format!(
        "daemon off; master_process off; pid pid; error_log stderr; events {{ worker_connections 4096; }}
        http {{ access_log off; keepalive_requests 100000000; server {{ listen 127.0.0.1:{web} backlog=4096; return 200 ok; }} }}"
    );
    let _nginx = Process::spawn(&mut command(
        "nginx",
        &["-p", &dir.join(""), "-c", &dir.write("nginx.conf", settings)],
    ));
    let tunnels = open_all(Place(None), &[bulk, web]);
    for (kind, tunnel) in &tunnels {
        let held: Vec<_> = (0..1000).map(|_| keep_alive(tunnel.ports[1])).collect();
        let goal = if *kind == Kind::OneHop { Goal::AtMost(10.0) } else { Goal::None };
        report(
            &format!("RSS at {} connections: {}", held.len(), kind.name()),
            memory_mib(tunnel.device.pid(), "Rss"),
            "MiB",
            goal,
        );
    }
    compare("one stream", "Gbit/s", Goal::AtLeast(1.5), 3, &tunnels, |one| {
        megabits(iperf(one.ports[0], 0, 2)) / 1000.0
    });
    compare("32 connections", "req/s", Goal::AtLeast(3.0), 3, &tunnels, |one| {
        wrk(one.ports[1], &[])
    });
    compare("new connections", "/s", Goal::AtLeast(3.0), 3, &tunnels, |one| {
        wrk(one.ports[1], &["-HConnection: close"])
    });
    // No tunnel can beat these, and any doubles the connections that the kernel has to serve.
    report(
        "without a tunnel: one stream",
        megabits(iperf(bulk, 0, 2)) / 1000.0,
        "Gbit/s",
        Goal::None,
    );
    report("without a tunnel: 32 connections", wrk(web, &[]), "req/s", Goal::None);
    report(
        "without a tunnel: new connections",
        wrk(web, &["-HConnection: close"]),
        "/s",
        Goal::None,
    );
}

/// A connection that has made one request.
fn keep_alive(port: u16) -> std::net::TcpStream {
    use std::io::{Read, Write};
    let mut stream = visit(port);
    stream.write_all(b"GET / HTTP/1.1\r\nHost: a\r\n\r\n").unwrap();
    assert!(stream.read(&mut [0; 1024]).unwrap() > 0);
    stream
}

pub fn far() {
    let link = Link::new(None);
    let place = Place(Some(&link));
    let (_iperf, bulk) = place.device(iperf_server);
    compare(
        "one stream at 100 ms",
        "Mbit/s",
        Goal::AtLeast(2.5),
        1,
        &open_all(place, &[bulk]),
        |one| {
            let port = one.ports[0];
            place.gateway(|| megabits(iperf(port, 3, 6)))
        },
    );

    let link = Link::new(Some(20.0));
    let place = Place(Some(&link));
    let (echo, servers) = place.device(|| {
        (echo_service(), Kind::all().iter().map(|_| iperf_server()).collect::<Vec<_>>())
    });
    // A server each, since the last test's bytes can be slow to leave.
    let tunnels = Kind::all()
        .into_iter()
        .zip(&servers)
        .map(|(kind, (_, bulk))| (kind, kind.open(place, &[*bulk, echo])));
    compare(
        "echo during an upload at 20 Mbit/s",
        "ms",
        Goal::AtMost(0.2),
        1,
        &tunnels.collect::<Vec<_>>(),
        |one| {
            let ports = one.ports.clone();
            place.gateway(|| {
                let (stream, upload) = (visit(ports[1]), iperf(ports[0], 0, 12));
                std::thread::sleep(seconds(5.0));
                let (started, mut times) = (Instant::now(), Vec::new());
                while started.elapsed() < seconds(6.0) {
                    let sent = Instant::now();
                    assert!(echoes(&stream));
                    times.push(sent.elapsed().as_secs_f64() * 1000.0);
                }
                assert!(megabits(upload) > 10.0, "the upload did not fill the link");
                median(times)
            })
        },
    );
}
