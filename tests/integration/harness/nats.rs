use super::*;
use fleet_agent::control::ops::Target;
use fleet_agent::net::nats::Endpoint;
use serde_json::Value;
use std::process::Command;

pub const JETSTREAM: &str = "jetstream { store_dir: store }";

/// A real nats-server. `NATS_SERVER` names another build than the one on `PATH`.
pub struct Nats {
    pub port: u16,
    pub dir: Dir,
    process: Option<Process>,
    shift: Option<i64>,
}

impl Nats {
    /// With JetStream and no login.
    pub fn start() -> Self {
        Self::with(JETSTREAM)
    }

    pub fn with(settings: &str) -> Self {
        let mut nats = Self::stopped(settings);
        nats.resume();
        nats
    }

    pub fn stopped(settings: &str) -> Self {
        let nats = Self { port: free_port(), dir: Dir::new(), process: None, shift: None };
        nats.configure(settings);
        nats
    }

    /// Takes effect at once if the server is running.
    pub fn configure(&self, settings: &str) {
        self.dir.write("nats.conf", format!("listen: 127.0.0.1:{}\n{settings}\n", self.port));
        if let Some(process) = &self.process {
            let reloads = || process.log().matches("Reloaded server configuration").count();
            let before = reloads();
            process.signal(Signal::HUP);
            wait_until("the server to reload", || reloads() > before);
        }
    }

    /// From its next start, its clock is this many days ahead.
    pub fn shift_clock(&mut self, days: i64) {
        self.shift = Some(days);
    }

    pub fn resume(&mut self) {
        let program = std::env::var("NATS_SERVER").unwrap_or("nats-server".into());
        let mut server = command(&program, &["-c", "nats.conf"]);
        if let Some(days) = self.shift {
            shift_go_clock(&mut server, &self.dir, days);
        }
        let process = Process::spawn(server.current_dir(self.dir.path()));
        process.wait_log("Server is ready");
        self.process = Some(process);
    }

    pub fn stop(&mut self) {
        self.process.take().unwrap().end(Signal::INT);
    }

    #[allow(dead_code, reason = "for the benchmarks")]
    pub fn pid(&self) -> u32 {
        self.process.as_ref().unwrap().pid()
    }

    pub fn signal(&self, signal: Signal) {
        self.process.as_ref().unwrap().signal(signal);
    }

    /// The keys in the default fleet's bucket that start with `prefix`.
    pub fn keys(&self, prefix: &str) -> Vec<String> {
        let all = r#"{"subjects_filter":">"}"#;
        let info = self.login().ask_json("$JS.API.STREAM.INFO.KV_fleet_default", all);
        let subjects = info["state"]["subjects"].as_object().into_iter().flatten();
        let keys = subjects.map(|(subject, _)| subject.replace("$KV.fleet_default.", ""));
        keys.filter(|key| key.starts_with(prefix)).collect()
    }

    pub fn login(&self) -> Login {
        Login::open(&self.url(), None).unwrap()
    }

    pub fn plan(&self) -> Value {
        serde_json::from_slice(&self.login().get("plan").payload).unwrap()
    }

    /// Restarts with nothing stored.
    pub fn wipe(&mut self) {
        self.stop();
        std::fs::remove_dir_all(self.dir.join("store")).unwrap();
        self.resume();
    }

    /// For the library.
    pub fn target(&self, fleet: &str) -> Target {
        let urls = vec![self.url().parse().unwrap()];
        let endpoint = Endpoint { urls, credentials: Default::default(), tls: Default::default() };
        Target::new(endpoint, fleet.parse().unwrap())
    }

    pub fn url(&self) -> String {
        format!("nats://127.0.0.1:{}", self.port)
    }

    pub fn ctl_command(&self, args: &[&str]) -> Command {
        let mut command = command(FLEETCTL, args);
        command.env("NATS_URL", self.url());
        command
    }

    #[track_caller]
    pub fn ctl(&self, args: &[&str]) -> Outcome {
        run(&mut self.ctl_command(args))
    }

    #[track_caller]
    pub fn devices(&self) -> Vec<Value> {
        serde_json::from_value(self.ctl(&["get", "devices", "-o", "json"]).json()).unwrap()
    }

    #[track_caller]
    pub fn wait_device(&self, id: &str, what: &str, holds: impl Fn(&Value) -> bool) -> Value {
        wait_for(&format!("{id}: {what}"), || {
            self.devices().into_iter().find(|device| device["device_id"] == id && holds(device))
        })
    }

    #[track_caller]
    pub fn wait_status(&self, id: &str, status: &str) -> Value {
        self.wait_device(id, status, |device| device["status"] == status)
    }
}

/// Puts a Go program's clock ahead, with a library that is built in `dir`.
pub fn shift_go_clock(program: &mut Command, dir: &Dir, days: i64) {
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/go_clock.rs");
    let library = dir.join("clock.so");
    if !Path::new(&library).exists() {
        let rustc = Path::new(env!("CARGO")).with_file_name("rustc");
        let flags = ["--edition=2024", "--crate-type=cdylib", "-o", &library, source];
        run(&mut command(rustc.to_str().unwrap(), &flags)).ok();
    }
    program.env("LD_PRELOAD", library).env("CLOCK_SHIFT", (days * 86_400).to_string());
}

/// The codes of a DeviceInfo's conditions.
pub fn codes(device: &Value) -> Vec<&str> {
    device["conditions"].as_array().unwrap().iter().map(|c| c["code"].as_str().unwrap()).collect()
}
