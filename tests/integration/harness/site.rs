use super::*;
use serde_json::Value;
use std::ops::{Deref, DerefMut};
use std::os::unix::process::CommandExt;

/// A fleet as `fleetctl init` sets it up: its own NATS, and the hub. It derefs to the hub.
pub struct Site {
    hub: Hub,
    pub ports: Vec<u16>,
    servers: Vec<Option<Process>>,
    /// The server from its next start.
    pub program: String,
    /// Of its clock, from then on too.
    pub days_ahead: i64,
}

/// Settings for a device that only reports, every second.
pub const QUICK: &str =
    "[agent]\nheartbeat_interval = 1\nruntime_enabled = false\nstate_dir = 'state'\n";

impl Site {
    pub fn start() -> Self {
        Self::serving(&[])
    }

    /// With more flags for the hub.
    pub fn serving(hub_flags: &[&str]) -> Self {
        Self::made_by(FLEETCTL, hub_flags)
    }

    pub fn made_by(fleetctl: &'static str, hub_flags: &[&str]) -> Self {
        Self::with(fleetctl, "127.0.0.1", vec![free_port()], &[], hub_flags)
    }

    #[allow(dead_code, reason = "for the tests on a whole machine")]
    pub fn at(host: &str) -> Self {
        Self::with(FLEETCTL, host, vec![free_port()], &[], &[])
    }

    /// Three nodes, on ports that follow each other.
    pub fn cluster(hub_flags: &[&str]) -> Self {
        Self::with(FLEETCTL, "127.0.0.1", free_ports_for_cluster(), &["--cluster"], hub_flags)
    }

    fn with(
        fleetctl: &'static str,
        host: &str,
        ports: Vec<u16>,
        flags: &[&str],
        hub_flags: &[&str],
    ) -> Self {
        let port = ports[0].to_string();
        let hub = Hub::initialised(
            fleetctl,
            host,
            &[],
            hub_flags,
            &[&["--nats-port", &port], flags].concat(),
        );
        let program = std::env::var("NATS_SERVER").unwrap_or("nats-server".into());
        let mut site = Self {
            hub,
            servers: ports.iter().map(|_| None).collect(),
            ports,
            program,
            days_ahead: 0,
        };
        (0..site.ports.len()).for_each(|node| site.start_nats(node));
        wait_until("JetStream", || site.ctl(&["token", "list"]).code == Some(0));
        site.start_hub();
        site
    }

    pub fn start_hub(&mut self) {
        self.hub.resume();
        self.hub.process().wait_log("connected to NATS");
    }

    pub fn start_nats(&mut self, node: usize) {
        let name = if self.ports.len() == 1 { String::new() } else { format!("-{}", node + 1) };
        let mut server =
            command(&self.program, &["-c", &self.key(&format!("nats-server{name}.conf"))]);
        if self.days_ahead != 0 {
            shift_go_clock(&mut server, &self.dir, self.days_ahead);
        }
        if self.ports.len() > 1 {
            // With more threads, a node of 2.10.23 to 2.10.29 can lose a race as it starts, and stay mute.
            server.env("GOMAXPROCS", "1");
        }
        let server = Process::spawn(server.current_dir("/").gid(Self::group(node)));
        server.wait_log("Server is ready");
        self.servers[node] = Some(server);
    }

    /// Each node runs in a group of its own, by which a firewall can tell its packets.
    pub fn group(node: usize) -> u32 {
        61_000 + node as u32
    }

    pub fn server(&self, node: usize) -> &Process {
        self.servers[node].as_ref().unwrap()
    }

    /// Waits until each node has the whole bucket, and gives its leader.
    pub fn wait_for_replicas(&self) -> usize {
        wait_for("each node to have the whole bucket", || {
            let login = self.login(&self.key("operator.creds"))?;
            let cluster = login.try_ask("$JS.API.STREAM.INFO.KV_fleet_default")?["cluster"].take();
            let current =
                cluster["replicas"].as_array()?.iter().filter(|one| one["current"] == true);
            let leader: usize = cluster["leader"].as_str()?.rsplit('-').next()?.parse().ok()?;
            (current.count() == 2).then_some(leader - 1)
        })
    }

    pub fn kill_nats(&mut self, node: usize) {
        self.servers[node] = None;
    }

    pub fn stop_nats(&mut self, node: usize) {
        self.servers[node].take().unwrap().end(Signal::INT);
    }

    /// The path of a file that `init` made.
    pub fn key(&self, name: &str) -> String {
        self.dir.join(&format!("keys/{name}"))
    }

    /// Runs a new bundle, moved to a folder of its own. `settings` is a fragment.
    pub fn add(&self, id: &str, settings: &str, flags: &[&str]) -> Agent {
        let agent = self.add_with(id, settings, flags, |_, _| {});
        agent.wait_ready();
        agent
    }

    pub fn add_with(
        &self,
        id: &str,
        settings: &str,
        flags: &[&str],
        prepare: impl FnOnce(&Dir, &mut std::process::Command),
    ) -> Agent {
        let made = Dir::new();
        self.ctl(
            &[
                &[
                    "device",
                    "add",
                    id,
                    "--out",
                    &made.join("out"),
                    "--config-fragment",
                    &made.write("test.toml", settings),
                ],
                flags,
            ]
            .concat(),
        )
        .ok();
        Agent::start_with("", |dir, launch| {
            run(&mut command(
                "cp",
                &["-a", "--remove-destination", &made.join("out/."), &dir.join("")],
            ))
            .ok();
            prepare(dir, launch.current_dir("/"));
        })
    }

    #[track_caller]
    pub fn wait_device(&self, id: &str, what: &str, holds: impl Fn(&Value) -> bool) -> Value {
        wait_for(&format!("{id}: {what}"), || {
            let all: Vec<Value> =
                serde_json::from_str(&self.ctl(&["get", "devices", "-o", "json"]).out).ok()?;
            all.into_iter().find(|device| device["device_id"] == id && holds(device))
        })
    }

    #[track_caller]
    pub fn token(&self, flags: &[&str]) -> String {
        self.ctl(&[&["token", "create"], flags].concat()).ok().trim().into()
    }

    /// The config of a device that enrols.
    pub fn joining(&self, id: &str, token: &str) -> String {
        format!("{QUICK}device_id = {id:?}\n[enroll]\nurl = {:?}\ntoken = {token:?}\n", self.url())
    }

    pub fn login(&self, creds: &str) -> Option<Login> {
        Login::open(
            &format!("tls://127.0.0.1:{}", self.ports[0]),
            Some((creds, &self.key("ca.pem"))),
        )
    }

    /// Adds an operator, whose context is then in use in a folder of their own.
    #[track_caller]
    pub fn operator(&self, name: &str, flags: &str) -> Operator {
        let dir = Dir::new();
        let add = ["operator", "add", name, "--out", &dir.join("keys")];
        self.ctl(&[&add, &Vec::from_iter(flags.split_whitespace())[..]].concat()).ok();
        let operator = Operator { name: name.into(), dir };
        operator.ctl(&format!("context import {}", operator.dir.join("keys"))).ok();
        operator
    }

    /// A device that runs containers. `agent` has more keys for `[agent]`.
    pub fn runner(
        &self,
        podman: &Podman,
        name: &str,
        agent: &str,
        flags: &[&str],
    ) -> (String, Agent) {
        let id = format!("{name}-{}", podman.mark);
        let settings = QUICK.replace("runtime_enabled = false", agent);
        let agent =
            self.add(&id, &format!("{settings}[runtime]\nsocket = {:?}\n", podman.socket()), flags);
        self.wait_device(&id, "its heartbeat", |_| true);
        (id, agent)
    }

    /// The audit trail's rows, once one of them has each field of `wanted`.
    #[track_caller]
    pub fn wait_audited(&self, wanted: Value) -> Vec<Value> {
        wait_for(&format!("the audit entry {wanted}"), || {
            let rows: Vec<Value> =
                serde_json::from_str(&self.ctl(&["audit", "-o", "json"]).out).ok()?;
            let fits = |row: &Value| {
                wanted.as_object().unwrap().iter().all(|(key, value)| row[key] == *value)
            };
            rows.iter().any(fits).then_some(rows)
        })
    }

    pub fn admin(&self) -> Login {
        self.login(&self.key("operator.creds")).unwrap()
    }
}

impl Deref for Site {
    type Target = Hub;

    fn deref(&self) -> &Hub {
        &self.hub
    }
}

impl DerefMut for Site {
    fn deref_mut(&mut self) -> &mut Hub {
        &mut self.hub
    }
}
