//! An agent that only reports.

use crate::harness::*;
use crate::measure::*;
use std::process::Command;
use std::time::{Duration, Instant};

const HARMONY: &str = include_str!("../tests/fixtures/harmony.toml");
pub const INFO: &str = "fleet.default.up.info.*";

/// Heartbeats in the idle window, at the default 30 s.
const BEATS: u32 = 12;

pub fn start() {
    let (nats, dir) = (Nats::start(), Dir::new());
    let path = dir.write("config.toml", HARMONY.replace("4222", &nats.port.to_string()));
    let mut wire = Wire::subscribe(&nats, INFO);
    let times = (0..21).map(|_| {
        let started = Instant::now();
        let _agent = Process::spawn(&mut command(AGENT, &["--config", &path]));
        wire.next();
        started.elapsed().as_secs_f64() * 1000.0
    });
    report(
        "start to first heartbeat, median of 21",
        median(times.collect()),
        "ms",
        Goal::AtMost(50.0),
    );
    report("binary", std::fs::metadata(AGENT).unwrap().len() as f64 / 1e6, "MB", Goal::AtMost(5.0));
}

pub fn idle() {
    let (pki, port) = (Pki::new(), free_port());
    let exporter =
        command("prometheus-node-exporter", &[&format!("--web.listen-address=127.0.0.1:{port}")]);
    let exporter = Process::spawn(&mut { exporter });
    wait_for("a scrape", || http_get(port, "/metrics"));

    let tls = (
        format!("{}\nallow_non_tls: true", pki.server_block(2020..2120, false)),
        format!("[nats.tls]\nca = {:?}", pki.ca()),
    );
    let results = std::thread::scope(|scope| {
        [("", ""), (&tls.0, &tls.1)]
            .map(|(server, client)| scope.spawn(|| watch_idle(server, client)))
            .map(|run| run.join().unwrap())
    });
    let peer = memory_mib(exporter.pid(), "Pss");
    for (name, idle) in ["plain", "TLS"].iter().zip(&results) {
        report(&format!("{name}: memory (PSS)"), idle.pss, "MiB", Goal::AtMost(4.0));
        report(&format!("{name}: major faults"), idle.major_faults, "", Goal::AtMost(0.0));
        report(&format!("{name}: CPU"), idle.cpu_percent, "%", Goal::AtMost(0.05));
        report(&format!("{name}: written to disk"), idle.written, "bytes", Goal::AtMost(0.0));
        report(
            &format!("{name}: on the wire per heartbeat"),
            idle.wire,
            "bytes",
            Goal::AtMost(1000.0),
        );
    }
    report("prometheus-node-exporter after one scrape: memory (PSS)", peer, "MiB", Goal::None);
    report("plain agent / node-exporter", results[0].pss / peer, "x", Goal::None);
}

fn watch_idle(server: &str, client: &str) -> Idle {
    let (nats, dir) = (Nats::with(&format!("{JETSTREAM}\n{server}")), Dir::new());
    let path = dir.write(
        "config.toml",
        format!("{HARMONY}{client}").replace(":4222", &format!(":{}", nats.port)),
    );
    let mut wire = Wire::subscribe(&nats, INFO);
    let mut launch = command(AGENT, &["--config", &path]);
    own_copy(&dir, &mut launch);
    let agent = Process::spawn(&mut launch);
    // The first is sent as it starts, and it lets go of the pages of that before the second.
    wire.next();
    Idle::measure(agent.pid(), nats.port, || drop(wire.next()))
}

/// Agents that ran one file would share its pages, and each show only a part of them.
pub fn own_copy(dir: &Dir, launch: &mut Command) {
    let copy = dir.join("fleet-agent");
    run(&mut command("cp", &[AGENT, &copy])).ok();
    let mut own = command(&copy, &[]);
    own.args(launch.get_args());
    *launch = own;
}

pub struct Idle {
    /// The most after any heartbeat.
    pub pss: f64,
    /// In two more heartbeats, once the pages that it has let go of are gone from the cache.
    pub major_faults: f64,
    pub cpu_percent: f64,
    pub written: f64,
    pub wire: f64,
}

impl Idle {
    /// From just after the next heartbeat to just after [`BEATS`] more.
    pub fn measure(pid: u32, port: u16, next_heartbeat: impl FnMut()) -> Self {
        Self::over(BEATS, pid, port, next_heartbeat)
    }

    pub fn over(beats: u32, pid: u32, port: u16, mut next_heartbeat: impl FnMut()) -> Self {
        let mut pss = 0.0;
        let mut after = |beats: u32| {
            for _ in 0..beats {
                next_heartbeat();
                std::thread::sleep(Duration::from_secs(3));
                pss = memory_mib(pid, "Pss").max(pss);
            }
            (Instant::now(), cpu_time(pid), bytes_written(pid), wire_bytes(pid, port))
        };
        let (before, after) = (after(1), after(beats));
        let (program, faults) =
            (std::fs::File::open(format!("/proc/{pid}/exe")).unwrap(), major_faults(pid));
        program.sync_all().unwrap();
        rustix::fs::fadvise(&program, 0, None, rustix::fs::Advice::DontNeed).unwrap();
        (0..2).for_each(|_| next_heartbeat());
        Self {
            pss,
            major_faults: major_faults(pid) - faults,
            cpu_percent: (after.1 - before.1).div_duration_f64(after.0 - before.0) * 100.0,
            written: after.2 - before.2,
            wire: (after.3 - before.3) / f64::from(beats),
        }
    }
}
