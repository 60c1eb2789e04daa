//! A fleet on one machine: the real server, hub and `fleetctl`, and devices from `load/`.

use crate::harness::*;
use crate::measure::median;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::thread::sleep;
use std::time::{Instant, SystemTime, UNIX_EPOCH};

/// One for each site, and one for all devices.
pub const DEPLOYMENTS: usize = 100;
pub const ROUNDS: usize = 3;

#[derive(Clone, Copy)]
pub struct Build {
    pub fleetctl: &'static str,
    pub load: &'static str,
}

pub const OURS: Build =
    Build { fleetctl: FLEETCTL, load: concat!(env!("CARGO_TARGET_TMPDIR"), "/../bench/load") };
pub const RELEASED: Build = Build {
    fleetctl: concat!(env!("CARGO_TARGET_TMPDIR"), "/../compat/speed/fleetctl"),
    load: concat!(env!("CARGO_TARGET_TMPDIR"), "/../compat/speed/examples/load"),
};

pub fn unix_seconds(time: SystemTime) -> f64 {
    time.duration_since(UNIX_EPOCH).unwrap().as_secs_f64()
}

pub fn now() -> f64 {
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

    pub fn pid(&self) -> u32 {
        self.0.id()
    }

    pub fn skip_lines(&self) {
        self.1.try_iter().for_each(drop);
    }

    pub fn lines_with(&self, text: &str, count: usize) -> Vec<String> {
        let lines = std::iter::repeat_with(|| self.1.recv_timeout(DEADLINE).expect(text));
        lines.filter(|line| line.contains(text)).take(count).collect()
    }

    /// When the generator said `text` of each of its devices, in order.
    pub fn times_of(&self, text: &str, devices: usize) -> Vec<f64> {
        let micros = |line: &String| line.split(' ').next().unwrap().parse::<f64>().unwrap();
        let mut times: Vec<f64> =
            self.lines_with(text, devices).iter().map(|line| micros(line) / 1e6).collect();
        times.sort_by(f64::total_cmp);
        times
    }

    pub fn last_of(&self, text: &str, devices: usize) -> f64 {
        self.times_of(text, devices)[devices - 1]
    }
}

impl Drop for Talker {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

pub struct Simulated {
    pub site: Site,
    /// The hub's HTTP port.
    pub http: u16,
    build: Build,
    version: u32,
}

impl Simulated {
    /// With its deployments, and no device yet.
    pub fn start(build: Build, deployments: usize) -> Self {
        let http = free_port();
        let site = Site::made_by(build.fleetctl, &[&format!("--http={http}")]);
        let mut fleet = Self { site, http, build, version: 0 };
        fleet.site.ctl(&["device", "add", "model", "--out", &fleet.site.dir.join("devices")]).ok();
        (0..deployments).for_each(|index| drop(fleet.manifest(index)));
        fleet.site.ctl(&["apply", "-f", &fleet.site.dir.join("manifests")]).ok();
        fleet
    }

    /// A new version of one deployment. The hundredth is on every device.
    pub fn manifest(&mut self, index: usize) -> String {
        self.version += 1;
        let selector = if index + 1 == DEPLOYMENTS { "*".into() } else { format!("site={index}") };
        let container = format!("image = '{IMAGE}'\nenv = {{ VERSION = '{}' }}", self.version);
        self.site.dir.write(
            &format!("manifests/{index}.toml"),
            format!("name = 'app-{index}'\nselector = '{selector}'\nprobation = 0\n[containers.app]\n{container}"),
        )
    }

    pub fn load(&self, devices: usize, flags: &[&str]) -> Talker {
        self.load_of(self.build, devices, flags)
    }

    pub fn load_of(&self, build: Build, devices: usize, flags: &[&str]) -> Talker {
        let (keys, model) = (self.site.key(""), self.site.dir.join("devices/config.toml"));
        let args = ["--keys", &keys, "--model", &model, "--devices", &devices.to_string()];
        Talker::spawn(command(build.load, &args).args(flags))
    }

    /// Seconds for `apply --wait` of a new version on every device.
    pub fn change_all(&mut self, devices: usize) -> f64 {
        let times = (0..ROUNDS).map(|_| {
            sleep(seconds(10.0));
            let (manifest, started) = (self.manifest(DEPLOYMENTS - 1), Instant::now());
            let applied =
                self.site.ctl_command(&["apply", "--wait", "-f", &manifest]).output().unwrap();
            assert_has(
                &String::from_utf8_lossy(&applied.stdout),
                &format!(": {devices} running\n"),
            );
            started.elapsed().as_secs_f64()
        });
        median(times.collect())
    }

    /// The seconds and the peak megabytes of a command, which must print `text` so many times.
    pub fn time(&self, words: &str, text: &str, count: usize, rounds: usize) -> [f64; 2] {
        let runs = Vec::from_iter((0..rounds).map(|_| {
            let mut timed = command("time", &["-f", "%e %M", self.build.fleetctl]);
            let Outcome { out, err, .. } =
                run(timed.args(words.split(' ')).env("FLEETCTL_HOME", self.site.dir.path()));
            assert_eq!(out.matches(text).count(), count, "{err}");
            let (time, kib) = err.lines().last().unwrap().split_once(' ').unwrap();
            [time.parse().unwrap(), kib.parse::<f64>().unwrap() * 1024.0 / 1e6]
        }));
        [0, 1].map(|at| median(runs.iter().map(|run| run[at]).collect()))
    }

    /// The same for `get devices -l`, for one of the sites.
    pub fn list(&self, devices: usize) -> [f64; 2] {
        self.time(
            "get devices -l site=7",
            " online ",
            (7..devices).step_by(DEPLOYMENTS - 1).count(),
            5,
        )
    }
}
