//! The fleet that the faults strike.

use super::operator::{DEPLOYMENTS, Operator};
use crate::harness::*;
use std::os::unix::process::CommandExt;

pub const DEVICES: usize = 3;
pub const HUBS: usize = 2;

pub struct World {
    pub devices: Vec<Board>,
    pub site: Site,
    pub hubs: Hubs,
    pub host: Host,
    /// Counts the changes to the host's `resolv.conf`.
    pub name_server: u32,
}

/// An agent and its own podman, which share one small disk.
pub struct Board {
    pub id: String,
    pub agent: Agent,
    pub podman: Podman,
    /// By which the firewall tells its packets.
    pub group: u32,
    /// The container and process of the deployment that never changes.
    pub anchor: Vec<(String, u64)>,
}

impl World {
    pub fn start() -> (Self, [Operator; 4]) {
        let host = Host::here();
        let mut site = Site::cluster(&[]);
        let hubs = Hubs::replace(&mut site, HUBS, &["--ping-interval=3s"]);
        let mut devices: Vec<Board> =
            (0..DEVICES).map(|index| Board::start(&site, index)).collect();
        let operators = DEPLOYMENTS.map(|name| Operator::start(&site, name, &["--wait"]));
        for device in &mut devices {
            device.anchor = device.podman.running(".anchor.");
            assert_eq!(device.anchor.len(), 1);
            DEPLOYMENTS.iter().for_each(|name| std::fs::write(device.marker(name), name).unwrap());
        }
        (Self { devices, site, hubs, host, name_server: 0 }, operators)
    }
}

impl Board {
    fn start(site: &Site, index: usize) -> Self {
        let (mut podman, group) = (Podman::new(), 62_000 + index as u32);
        let (disk, id) = (podman.dir.join("root"), format!("d{index}-{}", podman.mark));
        run(&mut command("sh", &["-ec", "mkdir $0; mount -t tmpfs -o size=32m none $0", &disk]))
            .ok();
        podman.import(IMAGE, "base", &[]);
        podman.serve();
        let settings = format!(
            "[agent]\nheartbeat_interval = 1\nstate_dir = '{disk}/state'\n\
             [runtime]\nsocket = {:?}\n[tunnel]\nping_interval = 2",
            podman.socket()
        );
        let agent = site.add_with(
            &id,
            &settings,
            &["--target", &format!("echo={}", echo_service())],
            |dir, launch| {
                fake_clock(launch.gid(group), &dir.write("clock", "+0"));
            },
        );
        agent.wait_ready();
        Self { id, agent, podman, group, anchor: Vec::new() }
    }

    /// Of the container that has a network, unless it is down or podman is held up.
    pub fn inspect(&self, format: &str) -> Option<String> {
        let podman = self.podman.command(&[]);
        let script =
            r#"timeout 3 "$@" inspect -f "$0" $(timeout 3 "$@" ps -qf name=networked | head -n 1)"#;
        let mut shell = command("sh", &["-c", script, format]);
        shell.arg(podman.get_program()).args(podman.get_args());
        let said = run(shell.env("CONTAINERS_CONF", self.podman.dir.join("containers.conf"))).out;
        Some(said.trim().to_owned())
            .filter(|said| !said.is_empty() && !said.split(' ').any(|pid| pid == "0"))
    }

    pub fn kill(&self, processes: &str) {
        self.inspect(processes)
            .into_iter()
            .for_each(|pids| drop(sh(&format!("kill -KILL {pids} || true"))));
    }

    pub fn on_disk(&self, path: &str) -> String {
        self.podman.dir.join(&format!("root/{path}"))
    }

    /// A file in a deployment's volume, which is written once.
    pub fn marker(&self, deployment: &str) -> String {
        self.on_disk(&format!("volumes/default.{}.{deployment}.data/_data/marker", self.id))
    }
}
