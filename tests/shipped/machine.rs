//! A Debian system under systemd-nspawn. It shares a private network with the test that made it,
//! and with whatever that starts afterwards.

use crate::harness::*;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use std::os::fd::AsFd;
use std::path::Path;

pub struct Machine {
    dir: Dir,
    /// nspawn, and the id of the machine's first process.
    booted: Option<(Process, String)>,
}

/// Moves this thread to a network that has only loopback.
pub fn enter_private_network() {
    let holder = Process::spawn(&mut command(
        "unshare",
        &["--net", "sh", "-c", "ip link set lo up; echo up; exec sleep 60"],
    ));
    holder.wait_stdout("up");
    let network = std::fs::File::open(format!("/proc/{}/ns/net", holder.pid())).unwrap();
    move_into_link_name_space(network.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
}

impl Machine {
    pub fn off() -> Self {
        enter_private_network();
        let dir = Dir::new();
        let script = "mkdir root upper work; mount -t overlay -o lowerdir=$0,upperdir=upper,workdir=work none root";
        run(command("sh", &["-ec", script, &format!("{}/tools/rootfs", crate::TARGET)])
            .current_dir(dir.path()))
        .ok();
        let machine = Self { dir, booted: None };
        // podman's defaults, but for limits that a machine inside another may not be able to set.
        let limits = "default_ulimits = ['nofile=4096:4096', 'nproc=4096:4096']\npids_limit = 0";
        machine.write("/etc/containers/containers.conf", format!("[containers]\n{limits}\n"));
        // Overlays don't stack.
        machine.write("/etc/containers/storage.conf", "[storage]\ndriver = 'vfs'\nrunroot = '/run/containers/storage'\ngraphroot = '/var/lib/containers/storage'\n");
        machine
    }

    pub fn start() -> Self {
        let mut machine = Self::off();
        machine.boot();
        machine
    }

    /// Where one of its files is, seen from outside.
    pub fn path(&self, inside: &str) -> String {
        self.dir.join(&format!("root{inside}"))
    }

    pub fn write(&self, inside: &str, content: impl AsRef<[u8]>) {
        self.dir.write(&format!("root{inside}"), content);
    }

    pub fn boot(&mut self) {
        let mut nspawn = command(
            "systemd-nspawn",
            &["-b", "-D", &self.path(""), "--register=no", "--console=pipe"],
        );
        nspawn.args(["--resolv-conf=off", "--link-journal=no"]);
        nspawn.args(
            [(crate::DIST, "/dist"), (crate::NEWER, "/newer")]
                .map(|(from, to)| format!("--bind-ro={from}:{to}")),
        );
        // For podman.
        nspawn.args(["--capability=CAP_NET_ADMIN", "--system-call-filter=@keyring bpf"]);
        nspawn
            .env("SYSTEMD_NSPAWN_UNIFIED_HIERARCHY", "1")
            .env("SYSTEMD_NSPAWN_API_VFS_WRITABLE", "network");
        if !Path::new("/run/systemd/system").exists() {
            nspawn.arg("--keep-unit");
        }
        let process = Process::spawn(&mut nspawn);
        let first = wait_for("the machine's systemd", || {
            let found =
                run(&mut command("pgrep", &["-x", "-P", &process.pid().to_string(), "systemd"]));
            found.out.lines().next().map(String::from)
        });
        self.booted = Some((process, first));
        wait_until("the machine to boot", || {
            ["running\n", "degraded\n"].contains(&&*self.try_sh("systemctl is-system-running").out)
        });
    }

    /// Waits for the machine to shut itself down in order to restart, and boots it.
    pub fn finish_reboot(&mut self) {
        let (mut nspawn, first) = self.booted.take().unwrap();
        wait_until("the shutdown", || !Path::new(&format!("/proc/{first}")).exists());
        // With --keep-unit, nspawn leaves the restart to whoever ran it.
        match Path::new("/run/systemd/system").exists() {
            true => drop(nspawn.end(Signal::TERM)),
            false => assert_eq!(nspawn.wait().code, Some(133)),
        }
        self.boot();
    }

    pub fn cut_power(&mut self) {
        if let Some((mut nspawn, first)) = self.booted.take() {
            run(&mut command("kill", &["-KILL", &first]));
            nspawn.wait();
        }
    }

    pub fn try_sh(&self, script: &str) -> Outcome {
        let first = &self.booted.as_ref().unwrap().1;
        let mut shell = command(
            "nsenter",
            &["-t", first, "-m", "-u", "-i", "-p", "-r", "-w", "sh", "-ec", script],
        );
        run(shell.env("PATH", "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin").env("HOME", "/root"))
    }

    /// What a script that must succeed printed, trimmed.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.try_sh(script).ok().trim().into()
    }

    /// A property of the agent's unit.
    pub fn agent(&self, property: &str) -> String {
        self.sh(&format!("systemctl show --value -p {property} fleet-agent"))
    }

    #[track_caller]
    pub fn dpkg(&self, program: &str) -> String {
        self.sh(&format!("dpkg -i /dist/{program}_{}_amd64.deb", crate::VERSION))
    }

    /// What any other user can read under these folders.
    pub fn readable_by_others(&self, folders: &str) -> String {
        self.try_sh(&format!("runuser -u nobody -- find {folders} -type f -readable")).out
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        if std::thread::panicking() && self.booted.is_some() {
            eprintln!("--- journal\n{}", self.try_sh("journalctl -n 40 -o cat").out);
        }
        self.cut_power();
        run(&mut command("umount", &["-l", &self.path("")]));
    }
}
