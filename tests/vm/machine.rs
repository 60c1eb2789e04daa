//! What `scripts/vm.sh` made, on a LAN of its own with the thread that boots it.

use crate::harness::*;
use crate::{TARGET, setting};
use std::io::Write;
use std::os::unix::net::UnixStream;
use std::time::Instant;

pub const SERVER: &str = "192.0.2.1";
pub const GUEST: &str = "192.0.2.50";
/// Emulation on a busy host is slow.
const PATIENCE: f64 = 400.0;

pub struct Machine {
    pub arch: String,
    pub dir: Dir,
    qemu: Option<Process>,
    dhcp: Option<Process>,
}

impl Machine {
    /// To be called in a [`Namespace`].
    pub fn new() -> Self {
        let machine =
            Self { arch: setting("ARCH", "arm64"), dir: Dir::new(), qemu: None, dhcp: None };
        let (made, own) = (machine.made(""), machine.dir.join(""));
        machine.dir.write(
            "agent.conf",
            "[Service]\nDeviceAllow=/dev/console w\nStandardError=file:/dev/console\n",
        );
        sh(&format!(
            "ip tuntap add tap0 mode tap; ip address add {SERVER}/24 dev tap0; ip link set tap0 up
            cd {own}; cp --sparse=always {made}/disk disk; ssh-keygen -q -t ed25519 -N '' -f key
            mkdir root; unshare --mount sh -ec '
                mount -o loop disk root; cd root/etc
                cp ../../key.pub ssh/keys; echo AuthorizedKeysFile /etc/ssh/keys > ssh/sshd_config.d/test.conf
                for unit in fleet-agent fleet-agent-upgrade; do
                    install -D -m 644 ../../agent.conf systemd/system/$unit.service.d/console.conf
                done
                cd ../..; umount root'"
        ));
        machine
    }

    /// A file that the script left.
    pub fn made(&self, name: &str) -> String {
        format!("{TARGET}/tools/vm-{}/{name}", self.arch)
    }

    /// It also answers for `shop.test`.
    pub fn serve_dhcp(&mut self, is_on: bool) {
        self.dhcp = None;
        let flags = format!(
            "-d -C /dev/null --no-resolv --no-hosts --no-ping --leasefile-ro --dhcp-authoritative --interface=tap0 \
            --dhcp-range={GUEST},{GUEST} --local=/test/ --host-record=shop.test,203.0.113.1"
        );
        self.dhcp =
            is_on.then(|| Process::spawn(command("dnsmasq", &[]).args(flags.split_whitespace())));
    }

    pub fn boot(&mut self, kernel_arguments: &str) {
        self.dir.write("console", "");
        let (run, disk) = (format!("{TARGET}/tools/qemu/run"), self.dir.join("disk"));
        let mut qemu = command(&run, &[&self.arch, &disk, kernel_arguments]);
        qemu.args("-serial file:console -monitor unix:monitor,server,nowait".split(' '));
        qemu.args("-netdev tap,id=lan,ifname=tap0,script=no,downscript=no -device virtio-net-pci,netdev=lan,romfile=".split(' '));
        self.qemu = Some(Process::spawn(qemu.current_dir(self.dir.path())));
    }

    /// What the guest had not sent to its disk is lost. No sector is torn.
    pub fn cut_power(&mut self) {
        self.qemu = None;
    }

    pub fn wait_off(&mut self) {
        let mut qemu = self.qemu.take().unwrap();
        self.wait("the machine to shut down", || !qemu.is_running());
    }

    /// As slow as the worst of cards, until the next boot.
    pub fn limit_writes(&self, each_second: u32) {
        let mut monitor = UnixStream::connect(self.dir.join("monitor")).unwrap();
        writeln!(monitor, "block_set_io_throttle card 0 0 0 0 0 {each_second}").unwrap();
        std::thread::sleep(seconds(0.3));
    }

    /// Of this boot. The agent and its installer write there directly.
    pub fn console(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(self.dir.join("console")).unwrap()).into()
    }

    pub fn ssh_options(&self) -> Vec<String> {
        let key = format!("IdentityFile={}", self.dir.join("key"));
        let options = SSH_OPTIONS.into_iter().chain([key.as_str()]);
        options.flat_map(|option| ["-o".into(), option.into()]).collect()
    }

    pub fn spawn(&self, script: &str) -> Process {
        let mut ssh = command("ssh", &["-F", "none", "-o", "ConnectTimeout=20"]);
        let script = shlex::try_quote(script).unwrap();
        Process::spawn(ssh.args(self.ssh_options()).args([
            &format!("root@{GUEST}"),
            "sh",
            "-ec",
            &script,
        ]))
    }

    /// What a script that must succeed printed, trimmed.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.finish(self.spawn(script)).ok().trim().into()
    }

    #[track_caller]
    pub fn finish(&self, mut process: Process) -> Outcome {
        self.wait("a command to end", || !process.is_running());
        process.wait()
    }

    pub fn wait_ssh(&self) {
        self.wait("ssh", || self.finish(self.spawn("true")).code == Some(0));
    }

    #[track_caller]
    pub fn wait(&self, what: &str, holds: impl FnMut() -> bool) {
        self.wait_every(0.2, what, holds);
    }

    #[track_caller]
    pub fn wait_every(&self, pause: f64, what: &str, mut holds: impl FnMut() -> bool) {
        let started = Instant::now();
        while !holds() {
            assert!(started.elapsed() < seconds(PATIENCE), "timed out waiting for {what}");
            std::thread::sleep(seconds(pause));
        }
    }

    pub fn get(&self, port: u16, path: &str) -> String {
        run(&mut command("curl", &["-sf", "-m", "2", &format!("http://{GUEST}:{port}/{path}")])).out
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let journal = self.spawn("podman ps -a; journalctl -b -n 40").wait().out;
            eprintln!("--- console\n{}\n--- journal\n{journal}", self.console());
        }
    }
}
