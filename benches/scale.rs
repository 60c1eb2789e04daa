//! Thousands of devices, each with a connection of its own.

use crate::harness::*;
use crate::measure::*;
use crate::simulated::*;
use std::thread::sleep;
use std::time::Instant;

/// By then every device waits its longest between two dials.
const OUTAGE_SECONDS: f64 = 60.0;
const SIMULATED: &str =
    "  Devices are simulated: the agent's code, with stand-ins for podman, disk and hardware.";

pub fn scale() {
    let devices: usize = std::env::var("DEVICES").map_or(10_000, |size| size.parse().unwrap());
    let tunnels = ["--tunnels", &(devices / 2).to_string()];
    println!(
        "{SIMULATED}\n  {devices} devices, {} tunnels, {DEPLOYMENTS} deployments",
        devices / 2
    );
    let released = Namespace::new().enter(|| {
        let mut fleet = Simulated::start(RELEASED, DEPLOYMENTS);
        let load = fleet.load(devices, &tunnels);
        load.last_of(" plan ", devices);
        fleet.change_all(devices)
    });
    Namespace::new().enter(|| {
        let mut fleet = Simulated::start(OURS, DEPLOYMENTS);
        let [plan, notice, checked] = fan_out(&fleet, devices);
        let load = fleet.load(devices, &tunnels);
        load.last_of(" plan ", devices);
        let taken = change_one_site(&mut fleet, &load, devices);
        report("a change, until every device has verified and read it", taken, "s", Goal::None);
        report("that / a bare fan-out of the plan", taken / plan, "x", Goal::AtMost(3.0));
        report("that / a bare fan-out of a notice's bytes", taken / notice, "x", Goal::None);
        report("that / the same with a signature check", taken / checked, "x", Goal::None);

        let ours = fleet.change_all(devices);
        report("apply --wait of a new version on every device", ours, "s", Goal::None);
        report("the same with the released fleetctl, hub and agents", released, "s", Goal::None);
        report("ours / released", ours / released, "x", Goal::AtMost(0.5));
        rest(&fleet, devices);
        let [time, memory] = fleet.list(devices);
        report("get devices -l", time, "s", Goal::AtMost(0.5));
        report("get devices -l: memory at its peak", memory, "MB", Goal::AtMost(100.0));
        restart(&mut fleet, &load, devices);
    });
}

/// Plain publishes to clients that only count them: the plan's bytes, a notice's, and those signed.
fn fan_out(fleet: &Simulated, devices: usize) -> [f64; 3] {
    let load = fleet.load(devices, &["--bare"]);
    load.last_of("connected", devices);
    let admin = fleet.site.admin();
    let (plan, notice) = (admin.get("plan").payload, [b' '; 600]);
    let statement = fleet_agent::protocol::signature::Statement {
        fleet: &Default::default(),
        place: "plan",
        body: &notice,
    };
    let signature = statement.sign(&nkeys::KeyPair::new_account()).unwrap();
    report("the plan", plan.len() as f64 / 1e3, "kB", Goal::None);
    [
        ("a bare fan-out of it, until all have read it", &plan[..], &[][..]),
        ("the same of a notice's bytes", &notice, &[]),
        ("the same, and each checks its signature", &notice, &[(SIGNATURE, &*signature)]),
    ]
    .map(|(what, body, headers)| {
        let times = (0..ROUNDS).map(|_| {
            sleep(seconds(2.0));
            let sent = now();
            admin.send("fleet.default.down.state.plan", None, headers, body);
            load.last_of("message", devices) - sent
        });
        let time = median(times.collect());
        report(what, time, "s", Goal::None);
        time
    })
}

/// From when the server stored it. Every device verifies and reads it, and one in a hundred acts on it.
fn change_one_site(fleet: &mut Simulated, load: &Talker, devices: usize) -> f64 {
    let times = (0..ROUNDS).map(|_| {
        sleep(seconds(10.0));
        let manifest = fleet.manifest(0);
        fleet.site.ctl(&["apply", "-f", &manifest]).ok();
        let plan = fleet.site.admin().get("plan");
        let stamp = plan.headers.as_ref().unwrap().get("Nats-Time-Stamp").unwrap();
        let written = unix_seconds(humantime::parse_rfc3339(stamp.as_str()).unwrap());
        let body: serde_json::Value = serde_json::from_slice(&plan.payload).unwrap();
        load.last_of(&format!(" plan {}", body["generation"]), devices) - written
    });
    median(times.collect())
}

/// For two heartbeats and two of each tunnel's pings.
fn rest(fleet: &Simulated, devices: usize) {
    let tunnels = fleet.site.ctl(&["get", "tunnels", "-o", "json"]).json();
    assert_eq!(tunnels.as_array().unwrap().len(), devices / 2);
    sleep(seconds(10.0));
    let pids = [fleet.site.process().pid(), fleet.site.server(0).pid()];
    let [hub, server] = cpu_percent(pids, seconds(60.0));
    report("the hub, idle: CPU", hub, "%", Goal::AtMost(10.0));
    report("nats-server, idle: CPU", server, "%", Goal::None);
    report("nats-server: memory at its peak", peak_mb(pids[1]), "MB", Goal::None);
}

fn restart(fleet: &mut Simulated, load: &Talker, devices: usize) {
    fleet.site.stop_nats(0);
    sleep(seconds(OUTAGE_SECONDS));
    load.skip_lines();
    let started = now();
    fleet.site.start_nats(0);
    let times = load.times_of("connected", devices);
    let within_a_second =
        |(at, time): (usize, &f64)| times[at..].partition_point(|later| *later < time + 1.0);
    let busiest = times.iter().enumerate().map(within_a_second).max().unwrap();
    report(
        "all back after a server restart",
        times[devices - 1] - started,
        "s",
        Goal::AtMost(60.0),
    );
    report(
        "of them in the busiest second",
        busiest as f64 * 100.0 / devices as f64,
        "%",
        Goal::None,
    );
    sleep(seconds(10.0));
    let spent = cpu_time(fleet.site.server(0).pid()).as_secs_f64() * 1000.0;
    report("nats-server's CPU since, for each device", spent / devices as f64, "ms", Goal::None);
    let consumers = fleet.site.admin().ask_json("$JS.API.INFO", "")["consumers"].as_f64().unwrap();
    report("JetStream consumers", consumers, "", Goal::AtMost(10.0));
    report(
        "the hub: memory at its peak",
        peak_mb(fleet.site.process().pid()),
        "MB",
        Goal::AtMost(400.0),
    );
}

/// What a device receives for a change that is for others.
pub fn change_bytes() {
    let (mut fleet, podman) = (Simulated::start(OURS, 300), Podman::serving());
    let settings = format!(
        "[agent]\nheartbeat_interval = '1h'\nstate_dir = 'state'\n[runtime]\nsocket = {:?}",
        podman.socket()
    );
    let agent = fleet.site.add(&format!("a-{}", podman.mark), &settings, &[]);
    let released = fleet.load_of(RELEASED, 1, &[]);
    released.last_of(" plan ", 1);
    let port = fleet.site.ports[0];
    let rounds = Vec::from_iter((0..5).map(|_| {
        sleep(seconds(2.0));
        let received = || [agent.pid(), released.pid()].map(|pid| received_bytes(pid, port));
        let (manifest, before) = (fleet.manifest(200), received());
        fleet.site.ctl(&["apply", "-f", &manifest]).ok();
        sleep(seconds(1.0));
        [0, 1].map(|at| received()[at] - before[at])
    }));
    let [ours, theirs] = [0, 1].map(|at| median(rounds.iter().map(|round| round[at]).collect()));
    report("to a device, when one of 300 deployments changes", ours, "bytes", Goal::AtMost(1000.0));
    report("to a released agent in the same fleet", theirs, "bytes", Goal::None);
}

/// Until every tunnel is up again: after a lone hub's restart, and after the death of one of two.
pub fn hubs() {
    const TUNNELS: usize = 5000;
    println!("{SIMULATED}\n  {TUNNELS} devices, each with a tunnel, through HAProxy");
    for (count, what) in [(1, "a lone hub is killed and started"), (2, "one of two hubs is killed")]
    {
        Namespace::new().enter(|| {
            let mut fleet = Simulated::start(OURS, 1);
            let mut hubs = Hubs::replace(&mut fleet.site, count, &[]);
            let load = fleet.load(TUNNELS, &["--tunnels", &TUNNELS.to_string()]);
            load.last_of(" plan ", TUNNELS);
            let wait_for_all = |hubs: &[PeerHub]| {
                let own = |hub: &PeerHub| hub.metric("gateway_devices").unwrap_or(0.0) as usize;
                while hubs.iter().map(own).sum::<usize>() < TUNNELS {
                    sleep(seconds(0.25));
                }
            };
            let times = (0..ROUNDS).map(|round| {
                wait_for_all(&hubs.each);
                // By then a device takes its tunnel for a steady one, and redials at once.
                sleep(seconds(15.0));
                let (victim, killed) = (round % count, Instant::now());
                hubs.each[victim].stop(Signal::KILL);
                if count == 1 {
                    hubs.each[victim].resume();
                }
                wait_for_all(&hubs.each);
                let time = killed.elapsed().as_secs_f64();
                if count > 1 {
                    hubs.each[victim].resume();
                }
                time
            });
            report(
                &format!("{what}: until all are back, worst of 3"),
                times.fold(0.0, f64::max),
                "s",
                Goal::None,
            );
        });
    }
}
