//! A large fleet on one machine: the real server, hub and `fleetctl`, and devices from `load/`.

use crate::harness::*;
use crate::measure::*;
use rustix::process::{Pid, kill_process};
use std::collections::{BTreeMap, HashSet};
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread::sleep;
use std::time::{Instant, SystemTime, UNIX_EPOCH};

pub const LOAD: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/../bench/load");
/// One for each site, and one for all devices.
const DEPLOYMENTS: usize = 100;
const ROUNDS: usize = 3;
/// By then every device waits its longest between two dials.
const OUTAGE_SECONDS: f64 = 60.0;

/// By what they are of.
type Figures = BTreeMap<&'static str, f64>;

pub fn scale() {
    println!(
        "  Devices are simulated: the agent's code, with stand-ins for podman, disk and hardware."
    );
    let sizes = std::env::var("DEVICES").unwrap_or("1000 10000".into());
    let mut before = Figures::new();
    for devices in sizes.split(' ').map(|size| size.parse().unwrap()) {
        println!("  {devices} devices, {} tunnels, {DEPLOYMENTS} deployments", devices / 2);
        before = Namespace::new().enter(|| Fleet::measure(devices, before));
    }
}

fn unix_seconds(time: SystemTime) -> f64 {
    time.duration_since(UNIX_EPOCH).unwrap().as_secs_f64()
}

fn now() -> f64 {
    unix_seconds(SystemTime::now())
}

/// A process whose output is read as it comes.
pub struct Talker(Child, Receiver<String>);

impl Talker {
    pub fn spawn(command: &mut Command) -> Self {
        let (mut child, (tell, told)) =
            (command.stdout(Stdio::piped()).spawn().unwrap(), mpsc::channel());
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines().map_while(Result::ok);
        std::thread::spawn(move || lines.try_for_each(|line| tell.send(line)));
        Self(child, told)
    }

    pub fn lines_with(&self, text: &str, count: usize) -> Vec<String> {
        let lines = std::iter::repeat_with(|| self.1.recv_timeout(DEADLINE).expect(text));
        lines.filter(|line| line.contains(text)).take(count).collect()
    }

    /// When the generator said `text` of each of its devices, in order.
    fn times_of(&self, text: &str, devices: usize) -> Vec<f64> {
        let micros = |line: &String| line.split(' ').next().unwrap().parse::<f64>().unwrap();
        let mut times: Vec<f64> =
            self.lines_with(text, devices).iter().map(|line| micros(line) / 1e6).collect();
        times.sort_by(f64::total_cmp);
        times
    }

    fn last_of(&self, text: &str, devices: usize) -> f64 {
        self.times_of(text, devices)[devices - 1]
    }
}

impl Drop for Talker {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

struct Fleet {
    site: Site,
    devices: usize,
    version: u32,
    /// Those of the smaller fleet, until this one has its own.
    figures: Figures,
}

impl Fleet {
    fn measure(devices: usize, figures: Figures) -> Figures {
        let site = Site::serving(&[&format!("--http={}", free_port())]);
        let mut fleet = Self { site, devices, version: 0, figures };
        fleet.site.ctl(&["device", "add", "model", "--out", &fleet.site.dir.join("devices")]).ok();
        (0..DEPLOYMENTS).for_each(|index| drop(fleet.manifest(index)));
        fleet.site.ctl(&["apply", "-f", &fleet.site.dir.join("manifests")]).ok();
        let [received, read] = fleet.fan_out();
        let load = fleet.load(&["--tunnels", &(devices / 2).to_string()]);
        load.last_of(" plan ", devices);
        fleet.deliver(&load, received);
        fleet.change_one_site(&load, read);
        fleet.change_all();
        fleet.rest();
        fleet.list();
        fleet.restart(&load);
        fleet.figures
    }

    /// The goals are for 10,000 devices.
    fn note(&mut self, what: &'static str, value: f64, unit: &'static str, goal: Option<f64>) {
        let growth =
            self.figures.insert(what, value).map(|small| format!(" (grew {:.1} x)", value / small));
        let goal = goal.filter(|_| self.devices == 10_000).map_or(Goal::None, Goal::AtMost);
        report(&format!("{what}{}", growth.unwrap_or_default()), value, unit, goal);
    }

    /// A new version of one deployment. The last is on every device.
    fn manifest(&mut self, index: usize) -> String {
        self.version += 1;
        let selector = if index + 1 == DEPLOYMENTS { "*".into() } else { format!("site={index}") };
        let container = format!("image = '{IMAGE}'\nenv = {{ VERSION = '{}' }}", self.version);
        self.site.dir.write(
            &format!("manifests/{index}.toml"),
            format!("name = 'app-{index}'\nselector = '{selector}'\nprobation = 0\n[containers.app]\n{container}"),
        )
    }

    fn load(&self, flags: &[&str]) -> Talker {
        let (keys, model) = (self.site.key(""), self.site.dir.join("devices/config.toml"));
        let args = ["--keys", &keys, "--model", &model, "--devices", &self.devices.to_string()];
        Talker::spawn(command(LOAD, &args).args(flags))
    }

    /// How long the plan takes to reach the devices' sockets, from the time that `send` gives. They
    /// are stopped meanwhile, since real ones don't share their cores with the server.
    fn delivery(&self, load: &Talker, plan_bytes: usize, send: impl FnOnce() -> f64) -> f64 {
        let (pid, (sampling, sampled)) = (Pid::from_child(&load.0), mpsc::channel::<()>());
        let sampler = std::thread::spawn(move || {
            let goes_on = || sampled.recv_timeout(seconds(0.002)) == Err(RecvTimeoutError::Timeout);
            Vec::from_iter(std::iter::from_fn(|| goes_on().then(|| (now(), loopback_bytes()))))
        });
        kill_process(pid, Signal::STOP).unwrap();
        sleep(seconds(0.1));
        let sent = send();
        sleep(seconds(2.0));
        let port = format!(":{}", self.site.ports[0]);
        let sockets = run(&mut command("ss", &["-tnH", "dport", "=", &port])).ok();
        let unread =
            sockets.lines().filter_map(|line| line.split_whitespace().nth(1)?.parse().ok());
        assert_eq!(unread.filter(|bytes: &usize| *bytes >= plan_bytes).count(), self.devices);
        kill_process(pid, Signal::CONT).unwrap();
        drop(sampling);
        let samples = sampler.join().unwrap();
        let (_, before) = samples.iter().rfind(|(time, _)| *time <= sent).unwrap();
        samples.iter().find(|(_, bytes)| *bytes >= before + plan_bytes * self.devices).unwrap().0
            - sent
    }

    /// The plan's bytes and signature, published plainly to clients that do nothing with them.
    /// Gives the time until they have received it, and until they have read it.
    fn fan_out(&mut self) -> [f64; 2] {
        let load = self.load(&["--bare"]);
        load.last_of("connected", self.devices);
        let (admin, mut received, mut read) = (self.site.admin(), Vec::new(), Vec::new());
        let plan = admin.get("plan");
        let headers = [(SIGNATURE, signature(&plan).unwrap())];
        let send = || {
            let sent = now();
            admin.send("fleet.default.down.state.plan", None, &headers, &plan.payload);
            sent
        };
        for _ in 0..ROUNDS {
            sleep(seconds(2.0));
            received.push(self.delivery(&load, plan.payload.len(), send));
            load.last_of("message", self.devices);
            sleep(seconds(2.0));
            let sent = send();
            read.push(load.last_of("message", self.devices) - sent);
        }
        let [received, read] = [received, read].map(median);
        self.note("the plan", plan.payload.len() as f64 / 1e3, "kB", None);
        self.note("a bare fan-out of it, until all have received it", received, "s", None);
        self.note("a bare fan-out, until all have read it", read, "s", None);
        [received, read]
    }

    /// When the server stored the plan, its generation, and its size.
    fn plan(&self) -> (f64, u64, usize) {
        let plan = self.site.admin().get("plan");
        let stamp = plan.headers.as_ref().unwrap().get("Nats-Time-Stamp").unwrap();
        let written = unix_seconds(humantime::parse_rfc3339(stamp.as_str()).unwrap());
        let body: serde_json::Value = serde_json::from_slice(&plan.payload).unwrap();
        (written, body["generation"].as_u64().unwrap(), plan.payload.len())
    }

    fn deliver(&mut self, load: &Talker, bare: f64) {
        let times = (0..ROUNDS).map(|_| {
            sleep(seconds(2.0));
            let manifest = self.manifest(0);
            let time = self.delivery(load, self.plan().2, || {
                self.site.ctl(&["apply", "-f", &manifest]).ok();
                self.plan().0
            });
            load.last_of(&format!(" plan {}", self.plan().1), self.devices);
            time
        });
        let time = median(times.collect());
        self.note("a change, until every device has received it", time, "s", None);
        self.note("received / bare", time / bare, "x", Some(2.0));
    }

    /// Every device must verify, read and save the new plan, and say so. One in a hundred acts on it.
    fn change_one_site(&mut self, load: &Talker, bare: f64) {
        let watcher =
            Talker::spawn(&mut self.site.ctl_command(&["get", "devices", "--watch", "-o", "json"]));
        let (mut taken, mut seen) = (Vec::new(), Vec::new());
        for _ in 0..ROUNDS {
            sleep(seconds(5.0));
            let manifest = self.manifest(0);
            self.site.ctl(&["apply", "-f", &manifest]).ok();
            let (written, generation, _) = self.plan();
            let (news, mut devices) = (format!("\"plan_generation\":{generation}"), HashSet::new());
            while devices.len() < self.devices {
                let line = watcher.lines_with(&news, 1).remove(0);
                devices.insert(line[line.find("till-").unwrap()..][..10].to_owned());
            }
            seen.push(now() - written);
            taken.push(load.last_of(&format!(" plan {generation}"), self.devices) - written);
        }
        let taken = median(taken);
        self.note("a change, until every device has verified and read it", taken, "s", None);
        self.note("verified and read / bare, read", taken / bare, "x", None);
        self.note(
            "until fleetctl has seen every device acknowledge it",
            median(seen),
            "s",
            Some(5.0),
        );
    }

    fn change_all(&mut self) {
        let times = (0..ROUNDS).map(|_| {
            sleep(seconds(5.0));
            let (manifest, started) = (self.manifest(DEPLOYMENTS - 1), Instant::now());
            let said = self.site.ctl(&["apply", "--wait", "-f", &manifest]).ok();
            assert_has(&said, &format!(": {} running\n", self.devices));
            started.elapsed().as_secs_f64()
        });
        let time = median(times.collect());
        self.note("apply --wait of a new version on every device", time, "s", None);
    }

    /// For two heartbeats and two of each tunnel's pings.
    fn rest(&mut self) {
        let tunnels = self.site.ctl(&["get", "tunnels", "-o", "json"]).json();
        assert_eq!(tunnels.as_array().unwrap().len(), self.devices / 2);
        sleep(seconds(10.0));
        let pids = [self.site.process().pid(), self.site.server(0).pid()];
        let (started, before) = (Instant::now(), pids.map(cpu_time));
        sleep(seconds(60.0));
        let [hub, server] =
            [0, 1].map(|at| (cpu_time(pids[at]) - before[at]).div_duration_f64(started.elapsed()));
        self.note("the hub, idle: CPU", hub * 100.0, "%", Some(10.0));
        self.note("nats-server, idle: CPU", server * 100.0, "%", None);
        self.note("nats-server: memory at its peak", peak_mb(pids[1]), "MB", None);
    }

    fn list(&mut self) {
        let (mut times, mut memory) = (Vec::new(), Vec::new());
        for _ in 0..5 {
            let mut timed =
                command("time", &["-f", "%e %M", FLEETCTL, "get", "devices", "-l", "site=7"]);
            let Outcome { out, err, .. } = run(timed.env("FLEETCTL_HOME", self.site.dir.path()));
            assert_eq!(
                out.matches(" online ").count(),
                (7..self.devices).step_by(DEPLOYMENTS - 1).count()
            );
            let (time, kib) = err.trim().split_once(' ').unwrap();
            times.push(time.parse().unwrap());
            memory.push(kib.parse::<f64>().unwrap() * 1024.0 / 1e6);
        }
        self.note("get devices -l", median(times), "s", Some(0.5));
        self.note("get devices -l: memory at its peak", median(memory), "MB", Some(100.0));
    }

    fn restart(&mut self, load: &Talker) {
        self.site.stop_nats(0);
        sleep(seconds(OUTAGE_SECONDS));
        load.1.try_iter().for_each(drop);
        let started = now();
        self.site.start_nats(0);
        let times = load.times_of("connected", self.devices);
        let within_a_second =
            |(at, time): (usize, &f64)| times[at..].partition_point(|later| *later < time + 1.0);
        let busiest = times.iter().enumerate().map(within_a_second).max().unwrap();
        self.note(
            "all back after a server restart",
            times[self.devices - 1] - started,
            "s",
            Some(60.0),
        );
        self.note(
            "of them in the busiest second",
            busiest as f64 * 100.0 / self.devices as f64,
            "%",
            None,
        );
        sleep(seconds(10.0));
        let account = self.site.admin().ask_json("$JS.API.INFO", "");
        self.note(
            "JetStream consumers, all the hub's",
            account["consumers"].as_f64().unwrap(),
            "",
            Some(10.0),
        );
        self.note(
            "the hub: memory at its peak",
            peak_mb(self.site.process().pid()),
            "MB",
            Some(400.0),
        );
    }
}
