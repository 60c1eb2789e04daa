use super::*;
use std::ops::{Deref, DerefMut};
use std::process::Command;

/// A config that reports every second. `more` continues the `[nats]` section.
pub fn config(id: &str, url: &str, more: &str) -> String {
    format!(
        "[agent]\ndevice_id = \"{id}\"\nruntime_enabled = false\nheartbeat_interval = 1\nstate_dir = \"state\"\n\
         [nats]\nurls = \"{url}\"\n{more}\n"
    )
}

/// The same, but with only the heartbeats that something triggers.
pub fn slow_config(id: &str, url: &str, more: &str) -> String {
    config(id, url, more).replace("heartbeat_interval = 1", "heartbeat_interval = \"1h\"")
}

/// Runs `fleet-agent check` or `doctor` on a config.
#[track_caller]
pub fn examine(verb: &str, config: &str) -> Outcome {
    let dir = Dir::new();
    run(&mut command(AGENT, &[verb, "--config", &dir.write("config.toml", config)]))
}

/// Runs a command under libfaketime, with the time that `clock_file` gives. The `faketime` program
/// won't do: it fails when a killed process with the same id has left its semaphore behind.
pub fn fake_clock(command: &mut Command, clock_file: &str) {
    let folders = std::fs::read_dir("/usr/lib").unwrap().flatten();
    let mut libraries = folders.map(|folder| folder.path().join("faketime/libfaketimeMT.so.1"));
    command
        .env("LD_PRELOAD", libraries.find(|path| path.exists()).expect("faketime is not installed"))
        .env("FAKETIME_TIMESTAMP_FILE", clock_file)
        .env("FAKETIME_NO_CACHE", "1")
        .env("FAKETIME_DONT_FAKE_MONOTONIC", "1")
        .env("NO_FAKE_STAT", "1");
}

/// Runs it with a clock that is this many days ahead.
#[allow(dead_code, reason = "for the compatibility tests")]
pub fn run_shifted(mut command: Command, days: i64) -> Outcome {
    let dir = Dir::new();
    fake_clock(&mut command, &dir.write("clock", format!("{days:+}d")));
    run(&mut command)
}

/// A real agent with its health endpoint on.
pub struct Agent {
    process: Process,
    pub dir: Dir,
    pub health: u16,
    launch: Command,
}

impl Agent {
    pub fn start(config: &str) -> Self {
        Self::start_with(config, |_, _| {})
    }

    /// `prepare` may add files beside the config and change the command.
    pub fn start_with(config: &str, prepare: impl FnOnce(&Dir, &mut Command)) -> Self {
        let (dir, health) = (Dir::new(), free_port());
        let path = dir.write("config.toml", config);
        let mut launch =
            command(AGENT, &["--config", &path, "--debug-addr", &format!("127.0.0.1:{health}")]);
        prepare(&dir, &mut launch);
        Self { process: Process::spawn(&mut launch), dir, health, launch }
    }

    /// Runs with mounts of its own, after `script` has run in the config's folder.
    pub fn start_in_namespace(config: &str, script: &str) -> Self {
        Self::start_with(config, |dir, launch| {
            let script = format!("{script}\nexec \"$@\"");
            let mut wrapped = command("unshare", &["--mount", "sh", "-ec", &script, "sh", AGENT]);
            wrapped.args(launch.get_args()).current_dir(dir.path());
            *launch = wrapped;
        })
    }

    /// Runs `script` in the config's folder, among the agent's own mounts.
    #[track_caller]
    pub fn in_namespace(&self, script: &str) {
        let script = format!("cd {:?}; {script}", self.dir.path());
        run(&mut command("nsenter", &["-m", "-t", &self.pid().to_string(), "sh", "-ec", &script]))
            .ok();
    }

    /// Kills it if need be, and starts it again.
    pub fn restart(&mut self) {
        if self.is_running() {
            self.end(Signal::KILL);
        }
        self.process = Process::spawn(&mut self.launch);
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> (u16, String) {
        wait_for("the health endpoint", || http_get(self.health, path))
    }

    #[track_caller]
    pub fn wait_ready(&self) {
        wait_until("/readyz to be 200", || self.get("/readyz").0 == 200);
    }

    /// Waits for `text` in `/readyz`, and gives the answer.
    #[track_caller]
    pub fn wait_condition(&self, text: &str) -> (u16, String) {
        wait_for(&format!("{text} in /readyz"), || {
            Some(self.get("/readyz")).filter(|(_, body)| body.contains(text))
        })
    }

    #[track_caller]
    pub fn wait_cleared(&self, code: &str) {
        wait_until(&format!("{code} to clear"), || !self.get("/readyz").1.contains(code));
    }

    #[track_caller]
    pub fn metric(&self, name: &str) -> f64 {
        let (page, prefix) = (self.get("/metrics").1, format!("fleet_agent_{name} "));
        page.lines().find_map(|line| line.strip_prefix(&prefix)).expect(&page).parse().unwrap()
    }
}

impl Deref for Agent {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl DerefMut for Agent {
    fn deref_mut(&mut self) -> &mut Process {
        &mut self.process
    }
}
