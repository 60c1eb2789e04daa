//! Each static binary, on the oldest processor that it is meant for, under qemu-user.

use crate::dist;
use crate::harness::*;
use std::io::{Read, Write};
use std::process::Command;

/// The ARMv6 is a Pi Zero's, the ARMv7 a Pi 2's, and the arm64 a Pi 3's.
const PROCESSORS: [(&str, &[&str]); 4] = [
    ("armv6", &["qemu-arm", "-cpu", "arm1176"]),
    ("armv7", &["qemu-arm", "-cpu", "cortex-a7"]),
    ("arm64", &["qemu-aarch64", "-cpu", "cortex-a53"]),
    ("amd64", &["qemu-x86_64", "-cpu", "qemu64"]),
];

fn emulated(arch: &str, path: &str) -> Command {
    let (_, qemu) = PROCESSORS.iter().find(|(name, _)| *name == arch).unwrap();
    let mut launch = command(qemu[0], &qemu[1..]);
    launch.arg(path);
    launch
}

struct Setting {
    pki: Pki,
    nats: Nats,
    hub: Hub,
    /// Leads to the device's echo service.
    port: u16,
}

impl Setting {
    fn new(server_years: std::ops::Range<i32>) -> Self {
        let (pki, port) = (Pki::new(), free_port());
        let nats = Nats::with(&format!("{JETSTREAM}\n{}", pki.server_block(server_years, false)));
        Self { pki, nats, hub: Hub::start(&[(port, "pi/echo")]), port }
    }

    fn device(&self, arch: &str, prepare: impl FnOnce(&Dir, &mut Command)) -> Agent {
        let more = format!(
            "tls.ca = {:?}\n[tunnel]\nurl = {:?}\nidentity = {:?}\ntargets.echo = {}",
            self.pki.ca(),
            self.hub.url(),
            self.hub.identity("pi"),
            echo_service()
        );
        Agent::start_with(&config("pi", &self.nats.url(), &more), |dir, launch| {
            let mut qemu = emulated(arch, &dist("fleet-agent", arch));
            prepare(dir, qemu.args(launch.get_args()));
            *launch = qemu;
        })
    }

    /// Sends this many MiB through the tunnel, and checks what comes back.
    fn echo(&self, mebibytes: usize) {
        let (stream, block) =
            (visit(self.port), Vec::from_iter((0..1 << 20).map(|_| fastrand::u8(..))));
        std::thread::scope(|scope| {
            scope.spawn(|| (0..mebibytes).for_each(|_| (&stream).write_all(&block).unwrap()));
            let mut back = vec![0; block.len()];
            for _ in 0..mebibytes {
                (&stream).read_exact(&mut back).unwrap();
                assert!(back == block);
            }
        });
    }
}

#[test]
fn each_agent_is_static_and_small_and_reports_over_tls_and_carries_a_tunnel() {
    for (arch, _) in PROCESSORS {
        let binary = dist("fleet-agent", arch);
        let layout =
            run(&mut command("readelf", &["--program-headers", "--sections", "--wide", &binary]))
                .ok();
        assert!(
            layout.contains(".text") && !layout.contains("INTERP") && !layout.contains(".symtab"),
            "{layout}"
        );
        assert!(std::fs::metadata(&binary).unwrap().len() <= 5_000_000);

        let setting = Setting::new(2020..2100);
        let agent = setting.device(arch, |_, _| {});
        agent.wait_ready();
        let listing = [
            "get",
            "devices",
            "-o",
            "json",
            "--server",
            &setting.nats.url(),
            "--tls-ca",
            &setting.pki.ca(),
        ];
        let device = &run(emulated(arch, &dist("fleetctl", arch)).args(listing)).json()[0];
        assert_eq!(device["labels"]["arch"], if arch.starts_with("armv") { "arm" } else { arch });
        let disk = rustix::fs::statvfs(agent.dir.path()).unwrap();
        let mib = (disk.f_blocks - disk.f_bfree + disk.f_bavail) * disk.f_frsize / (1 << 20);
        assert!(device["inventory"]["disk_mib"].as_u64().unwrap().abs_diff(mib) < 64, "{device}");
        setting.echo(8);
    }
}

#[test]
fn the_armhf_package_holds_the_build_that_a_pi_zero_runs() {
    let dir = Dir::new();
    run(&mut command("dpkg-deb", &["-x", &dist("fleet-agent", "armhf.deb"), &dir.join("")])).ok();
    run(emulated("armv6", &dir.join("usr/bin/fleet-agent")).arg("--version")).ok();
    // The emulator does tell the two apart.
    assert_ne!(
        run(emulated("armv6", &dist("fleet-agent", "armv7")).arg("--version")).code,
        Some(0)
    );
}

#[test]
fn the_32_bit_agents_live_through_january_2038() {
    for arch in ["armv6", "armv7"] {
        // The server's certificate is valid only by a clock that reads right after that.
        let setting = Setting::new(2039..2041);
        // The emulator reads the clock for the agent, and it is not static.
        let agent = setting.device(arch, |dir, qemu| {
            fake_clock(qemu, &dir.write("clock", "@2030-01-01 00:00:00"))
        });
        agent.wait_condition("clock is before 2039");
        wait_until("the tunnel", || agent.metric("tunnel_connected") == 1.0);
        agent.dir.write("clock", "@2040-01-01 00:00:00");
        agent.wait_ready();
        setting.echo(1);

        let edit = agent.dir.write("config.d/a.new", "labels.late = 'yes'");
        run(&mut command("sh", &["-ec", "touch -d 2040-01-01 $0; mv $0 ${0%new}toml", &edit])).ok();
        wait_until("a reload in 2040", || {
            agent.log().lines().any(|line| line.starts_with("2040-") && line.contains("applied"))
        });
    }
}

#[test]
fn a_32_bit_agent_counts_past_4_gib() {
    const MEBIBYTES: usize = 4100;
    let setting = Setting::new(2020..2100);
    let agent = setting.device("armv6", |_, _| {});
    agent.wait_ready();
    setting.echo(MEBIBYTES);
    for way in ["sent", "received"] {
        wait_until("the counters", || {
            agent.metric(&format!("tunnel_{way}_bytes_total")) == (MEBIBYTES << 20) as f64
        });
    }
}
