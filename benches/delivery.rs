//! Images through the fleet, against a pull of the same image from a registry.

use crate::harness::*;
use crate::link::{ADDRESSES, Link};
use crate::measure::*;
use crate::workload::api;
use serde_json::Value;
use std::time::{Duration, Instant};

const ROUNDS: usize = 5;
const MIB: f64 = 1.048576;

/// A device, and a podman that pulls. Each counts the bytes on its own link.
struct Pair {
    device: Device,
    link: Relay,
    rig: Rig,
    peer: Podman,
    peer_link: Relay,
    registry: Registry,
    layers: Layers,
    port: u16,
}

/// What one version cost the device, and what it cost the peer.
struct Costs {
    wire: [f64; 2],
    /// By each podman, and then by the agent.
    disk: [f64; 3],
    seconds: [f64; 2],
    /// Of `fleetctl apply`.
    apply_seconds: f64,
    apply_gb: f64,
}

fn releases() -> String {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/bench-layers.sh");
    let output = std::process::Command::new(script).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().into()
}

impl Pair {
    /// Both have the base layer.
    fn start() -> Self {
        let (rig, registry, mut peer) = (Rig::start(), Registry::start(false), Podman::new());
        peer.serve();
        let (link, (id, config)) = (Relay::to(rig.nats.port), rig.config("a", ""));
        let config = config.replace(&format!(":{}", rig.nats.port), &format!(":{}", link.port));
        let device = rig.adopt(id, Agent::start(&config.replace("heartbeat_interval = 1\n", "")));
        let peer_link = Relay::to(registry.port);
        let pair = Self {
            device,
            link,
            rig,
            peer,
            peer_link,
            registry,
            layers: Layers::new(),
            port: free_port(),
        };
        pair.send("true");
        pair
    }

    /// Gives both the image whose top layer `script` makes. The device's bytes are all that it sends
    /// and gets until the version has passed.
    fn send(&self, script: &str) -> Costs {
        let tag = format!("app:{:08x}", fastrand::u32(..));
        let archive = self.layers.image("localhost/app", &[&self.layers.layer(script)]);
        let image = self.registry.push_archive(&tag, &archive).0;
        let container = format!(
            "image = {image:?}\nstop_timeout = 0\nports = [\"127.0.0.1:{}:80\"]",
            self.port
        );
        let file = self.rig.dir.write(
            "app.toml",
            manifest("app", &format!("delivery = \"fleet\"\n[containers.web]\n{container}")),
        );
        let wire = || [&self.link, &self.peer_link].map(|link| link.bytes() as f64);
        let disk = || {
            [self.rig.podman.service_pid(), self.peer.service_pid(), self.device.pid()]
                .map(bytes_kept)
        };
        let pulls = || self.device.log().matches("image-pulled").count();
        let (wire_before, disk_before, pulls_before) = (wire(), disk(), pulls());

        // Stopped, it takes nothing from the apply's time, and begins at a known moment.
        self.device.signal(Signal::STOP);
        let (apply, figures) =
            (self.rig.nats.ctl_command(&["apply", "-f", &file]), self.rig.dir.join("time"));
        let mut timed = command("/usr/bin/time", &["-f", "%e %M", "-o", &figures, FLEETCTL]);
        timed
            .args(apply.get_args())
            .envs(apply.get_envs().filter_map(|(name, value)| Some((name, value?))));
        let output = timed.output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        sh("sync");
        let started = Instant::now();
        self.device.signal(Signal::CONT);
        while pulls() == pulls_before {
            assert!(started.elapsed() < DEADLINE * 2);
            std::thread::sleep(Duration::from_millis(10));
        }
        let own = started.elapsed().as_secs_f64();
        let spec =
            self.rig.nats.plan()["deployments"]["app"]["spec"].as_str().unwrap()[..8].to_owned();
        self.rig.wait_workload(&self.device, "app", "passed", |one| {
            one["spec"] == spec && one["verdict"] == "passed"
        });
        let own_wire = wire()[0];

        sh("sync");
        let (started, remote) =
            (Instant::now(), format!("127.0.0.1:{}/{tag}", self.peer_link.port));
        api(
            &self.peer,
            "POST",
            &format!("images/pull?tlsVerify=false&reference={remote}"),
            Value::Null,
        );
        let seconds = [own, started.elapsed().as_secs_f64()];
        assert!(self.peer.has_image(&remote));
        let figures = Vec::from_iter(
            self.rig.dir.read("time").split_whitespace().map(|one| one.parse::<f64>().unwrap()),
        );
        Costs {
            wire: [own_wire - wire_before[0], wire()[1] - wire_before[1]],
            disk: [0, 1, 2].map(|side| disk()[side] - disk_before[side]),
            seconds,
            apply_seconds: figures[0],
            apply_gb: figures[1] * 1024.0 / 1e9,
        }
    }

    fn report_memory(&self, what: &str) {
        report(
            &format!("{what}: the agent's peak memory"),
            peak_mb(self.device.pid()) / MIB,
            "MiB",
            Goal::AtMost(12.0),
        );
    }
}

impl Costs {
    fn report(&self, what: &str, goal: Goal) {
        let Self { wire, disk, .. } = self;
        report(&format!("{what}: on the wire"), wire[0] / 1e3, "kB", Goal::None);
        report("  a pull", wire[1] / 1e3, "kB", Goal::None);
        report("  less by", wire[1] / wire[0], "×", goal);
        report("  written to the device's disk", (disk[0] + disk[2]) / 1e6, "MB", Goal::None);
        report("  of that, by the agent", disk[2] / 1e6, "MB", Goal::None);
        report("  by a pull", disk[1] / 1e6, "MB", Goal::None);
    }
}

fn large_layer(seed: usize, line: &str) -> String {
    format!(
        "mkdir app; noise {seed} 60000000 > app/data; (seq 500; echo {line}; seq 500) > app/main.py"
    )
}

pub fn updates() {
    let from = releases();
    let python = |release: &str| format!("mkdir opt; cp -a {from}/{release} opt/site");
    let debian = |suite: &str| format!("mkdir opt; cp -a {from}/{suite}/*/. opt");
    for (what, old, new, goal) in [
        ("one line in 60 MB", large_layer(1, "old"), large_layer(1, "a new line"), 1000.0),
        ("Django 5.1.3 to 5.1.4", python("django-5.1.3"), python("django-5.1.4"), 30.0),
        ("NumPy 2.1.2 to 2.1.3", python("numpy-2.1.2"), python("numpy-2.1.3"), 75.0),
        ("a Debian security update", debian("bookworm"), debian("bookworm-security"), 7.0),
    ] {
        let pair = Pair::start();
        pair.send(&old);
        pair.send(&new).report(what, Goal::AtLeast(goal));
        pair.report_memory("  both versions");
    }
}

fn report_time(rounds: &[Costs]) {
    let [own, peer] =
        [0, 1].map(|side| median(rounds.iter().map(|one| one.seconds[side]).collect()));
    report("  until podman has it, and it is synced", own, "s", Goal::None);
    report("  a pull, which is not synced", peer, "s", Goal::None);
    report("  ratio", own / peer, "×", Goal::AtMost(1.5));
}

pub fn first() {
    let from = releases();
    let real = |_| {
        Pair::start().send(&format!("mkdir opt; cp -a {from}/django-5.1.4 {from}/numpy-2.1.3 opt"))
    };
    let rounds = Vec::from_iter((0..ROUNDS).map(real));
    rounds[0].report("a first download of Django and NumPy", Goal::None);
    report_time(&rounds);

    let pair = Pair::start();
    let idle = memory_mib(pair.device.pid(), "Anonymous");
    // Each has a path of its own, and nothing in common with the one before.
    let fresh = |seed: usize| pair.send(&format!("noise {seed}f 60000000 > {seed}"));
    let rounds = Vec::from_iter((0..ROUNDS).map(fresh));
    rounds[0].report("a first download of 60 MB of noise", Goal::None);
    report_time(&rounds);
    let connections = pair.link.connections();
    pair.link.cut_after((1..=10).map(|cut| cut * 5_500_000));
    let cut = fresh(ROUNDS).wire[0];
    assert!(pair.link.connections() >= connections + 10);
    report("cut ten times, against uncut", cut / rounds[0].wire[0], "×", Goal::AtMost(1.05));
    pair.report_memory("all six");
    std::thread::sleep(seconds(3.0));
    report(
        "  the heap that it keeps afterwards",
        memory_mib(pair.device.pid(), "Anonymous") - idle,
        "MiB",
        Goal::None,
    );
}

pub fn large() {
    let (from, pair) = (releases(), Pair::start());
    pair.send(&format!("cp {from}/traefik-3.6.9/traefik ."));
    let costs = pair.send(&format!("cp {from}/traefik-3.6.12/traefik ."));
    costs.report("Traefik 3.6.9 to 3.6.12, one file of 265 MB", Goal::None);
    report(
        "  the whole apply, which makes the patch",
        costs.apply_seconds,
        "s",
        Goal::AtMost(120.0),
    );
    report("  its peak memory", costs.apply_gb, "GB", Goal::AtMost(2.0));
    pair.report_memory("  both versions");
}

/// What else gets through a link of 2 Mbit/s and 100 ms while an image comes over it.
pub fn far() {
    let (link, layers, podman) = (Link::new(Some(2.0)), Layers::new(), Podman::serving());
    let archive = layers.image("localhost/app", &[&layers.layer("noise 1 20000000 > data")]);
    let (site, registry) = link.at(0, || (Site::at(ADDRESSES[0]), Registry::open_to_all()));
    let _device = link.at(1, || {
        let token = link.at(0, || site.token(&[]));
        let config = site.joining("a", &token).replace("runtime_enabled = false", "");
        let device = Agent::start(&format!(
            "{config}[runtime]\nsocket = {:?}\n[tunnel.targets]\necho = {}\n",
            podman.socket(),
            echo_service()
        ));
        device.wait_ready();
        device
    });
    link.at(0, || {
        let (image, (_forward, port)) =
            (registry.push_archive("app:1", &archive).0, site.port_forward("a", "echo"));
        let stream = visit(port);
        let measure = |what: &str| {
            std::thread::sleep(seconds(6.0));
            let time = |work: &dyn Fn()| {
                let times = (0..15).map(|_| {
                    let started = Instant::now();
                    work();
                    started.elapsed().as_secs_f64() * 1000.0
                });
                median(times.collect())
            };
            report(
                &format!("{what}: an echo through the tunnel"),
                time(&|| assert!(echoes(&stream))),
                "ms",
                Goal::None,
            );
            report(
                "  `fleetctl ping`, two round trips over NATS",
                time(&|| drop(site.ctl(&["ping", "a"]).ok())),
                "ms",
                Goal::None,
            );
        };
        measure("on an idle link");
        let remote = image.replace("127.0.0.1", ADDRESSES[0]);
        let pull = link.at(1, || {
            Process::spawn(&mut podman.command(&["pull", "--tls-verify=false", &remote]))
        });
        measure("during a pull");
        drop(pull);
        let file = site
            .dir
            .write("app.toml", manifest("app", "[containers.web]\nimage = 'localhost/app'"));
        site.ctl(&["apply", "-f", &file, "--delivery", "fleet", "--images-from", &archive]).ok();
        let started = Instant::now();
        measure("during a delivery");
        let said = site.ctl(&["get", "pods"]).err;
        let kibibytes: f64 = said
            .split(['(', ' '])
            .skip_while(|word| *word != "yet")
            .nth(2)
            .expect(&said)
            .parse()
            .unwrap();
        report(
            "  its rate",
            kibibytes * 1024.0 * 8e-6 / started.elapsed().as_secs_f64(),
            "Mbit/s",
            Goal::None,
        );
    });
}
