//! `fleetctl install` against a real sshd, and `render cloud-init` against a real cloud-init.

use crate::harness::*;
use crate::machine::Machine;
use crate::{DIST, NEWER, dist};

const PASSWORD: &str = "s3cret pass'word";

/// A machine with sshd, and an operator whose server wants a password.
struct Shop {
    machine: Machine,
    nats: Nats,
    hub: Hub,
    fragment: String,
}

impl Shop {
    fn start(mut machine: Machine) -> Self {
        let nats = Nats::with(&format!(
            "{JETSTREAM}\nauthorization {{ users: [{{user: op, password: op}}, {{user: device, password: {PASSWORD:?}}}] }}"
        ));
        let hub = Hub::start(&[]);
        let fragment = hub.dir.write(
            "login.toml",
            format!("[credentials]\nnats_user = 'device'\nnats_pass = {PASSWORD:?}\n"),
        );
        let (keys, server) =
            (hub.dir.join("keys"), format!("nats://op:op@127.0.0.1:{}", nats.port));
        hub.ctl(&[
            "init",
            &keys,
            "--host",
            "127.0.0.1",
            "--gateway-port",
            &hub.port.to_string(),
            "--server",
            &server,
        ])
        .ok();
        run(&mut command(
            "ssh-keygen",
            &["-q", "-t", "ed25519", "-N", "", "-f", &hub.dir.join("key")],
        ))
        .ok();
        machine.write("/etc/ssh/keys", hub.dir.read("key.pub"));
        machine.write("/etc/ssh/sshd_config.d/test.conf", "AuthorizedKeysFile /etc/ssh/keys\n");
        machine.boot();
        Self { machine, nats, hub, fragment }
    }

    fn install(&self, user: &str, flags: &[&str]) -> Outcome {
        let key = format!("IdentityFile={}", self.hub.dir.join("key"));
        let mut install = self.hub.ctl_command(&["install", &format!("{user}@127.0.0.1")]);
        let options = SSH_OPTIONS.into_iter().chain([key.as_str()]);
        run(install
            .args(options.flat_map(|option| ["-o", option]))
            .args(flags)
            .current_dir(self.hub.dir.path()))
    }

    fn device(&self, id: &str) -> serde_json::Value {
        self.hub.ctl(&["get", "devices", id, "-o", "json"]).json()[0].clone()
    }

    /// Changes if any of the agent's files is written, or it restarts.
    fn fingerprint(&self) -> String {
        self.machine.sh("find /etc/fleet-agent /usr/bin/fleet-agent -printf '%p %i %C@\\n'")
            + &self.machine.agent("MainPID")
    }
}

#[test]
fn install_provisions_then_changes_nothing_then_upgrades() {
    let site = Shop::start(Machine::off());
    let (machine, url) = (&site.machine, site.nats.url());
    machine.sh("useradd -m -G sudo pi; echo 'pi:sudo s3cret' | chpasswd; echo 'echo Welcome' > /home/pi/.bashrc; chsh -s /bin/bash pi");
    let password = site.hub.dir.write("sudo", "sudo s3cret\r\n");
    let first = [
        "--sudo-password-file",
        &password,
        "--device-id",
        "till-07",
        "--label",
        "site=paris",
        "--target",
        "ssh=127.0.0.1:22",
        "--nats-url",
        &url,
        "--config-fragment",
        &site.fragment,
        "--package",
        DIST,
    ];
    site.install("pi", &["--sudo-password-file", &site.fragment])
        .fails(1, "sudo on pi@127.0.0.1 refused");
    site.install("pi", &first[..2]).fails(1, "pass --nats-url");
    site.install("pi", &first[..12]).fails(1, "needs fleet-agent_VERSION_amd64.deb or");

    let said = site.install("pi", &first).ok();
    assert_has(&said, "_amd64.deb");
    assert!(
        said.lines().last().unwrap().split_whitespace().take(2).eq(["till-07", "online"]),
        "{said}"
    );
    site.hub.wait_connected("till-07");
    assert_eq!(machine.readable_by_others("/etc/fleet-agent"), "");
    // sudo logs each command line, and every step runs under one.
    let journal = machine.sh("journalctl");
    assert!(
        journal.contains("host.sh") && !journal.contains("s3cret") && !journal.contains("PRIVATE")
    );
    assert_eq!(machine.try_sh("ls -d /run/fleetctl.*").out, "");

    let before = site.fingerprint();
    assert_has(&site.install("pi", &first).ok(), "unchanged");
    assert_has(&site.install("root", &[]).ok(), "unchanged");
    site.install("root", &["--device-id", "other"]).fails(1, "--reconfigure");
    let bad = site.hub.dir.write("bad.toml", "[agent]\nheartbeat_interval = 'soon'\n");
    site.install("root", &["--config-fragment", &bad])
        .fails(1, "/etc/fleet-agent/config.d/01-bad.toml:2");
    machine.sh("echo s3cret > /home/pi/password");
    let hidden = site
        .hub
        .dir
        .write("hidden.toml", "[credentials]\ntype = 'token'\ntoken_file = '/home/pi/password'");
    site.install("root", &["--config-fragment", &hidden]).fails(1, "/home/pi/password");
    assert_eq!(site.fingerprint(), before);

    let (identity, run) = (
        machine.sh("cat /etc/fleet-agent/identity.pem"),
        site.device("till-07")["instance"].clone(),
    );
    assert_has(
        &site.install("root", &["--package", NEWER]).ok(),
        "installing fleet-agent_99.0.0_amd64.deb",
    );
    assert_ne!(site.device("till-07")["instance"], run);
    assert_has(
        &site.install("root", &["--package", DIST, "--label", "ring=lab"]).ok(),
        "keeps fleet-agent 99.0.0",
    );
    let labels = &site.device("till-07")["labels"];
    assert_eq!([&labels["site"], &labels["ring"]], ["paris", "lab"]);
    assert_eq!(machine.sh("cat /etc/fleet-agent/identity.pem"), identity);

    // Without its login it can't report, and the operator learns why.
    let lost = site.install(
        "root",
        &["--reconfigure", "--device-id", "till-08", "--nats-url", &url, "--timeout", "2s"],
    );
    lost.fails(1, "FAIL auth");
    assert_eq!(
        machine.sh(
            "cat $(dirname $(grep -l ring /etc/fleet-agent/.before-*/config.toml))/identity.pem"
        ),
        identity
    );
}

#[test]
fn install_takes_a_tarball_and_the_hardwares_id_but_not_another_devices() {
    let site = Shop::start(Machine::off());
    site.machine.sh("mount -o remount,noexec /run; useradd -m pi; echo 'pi ALL=(ALL) NOPASSWD: ALL' > /etc/sudoers.d/pi");
    let login = std::fs::read_to_string(&site.fragment).unwrap();
    let other = Agent::start(&config("taken", &site.nats.url(), &login));
    other.wait_ready();
    let flags = [
        "--nats-url",
        &site.nats.url(),
        "--config-fragment",
        &site.fragment,
        "--package",
        &dist("fleet-agent", "amd64.tar.gz"),
    ];
    site.install("pi", &[&flags[..], &["--device-id", "taken"]].concat())
        .fails(1, "online already");
    site.install("pi", &flags).ok();
    let id = site.machine.sh("grep device_id /etc/fleet-agent/config.toml | cut -d'\"' -f2");
    assert!(["host-", "mac-", "board-"].iter().any(|kind| id.starts_with(kind)), "{id}");
    assert_eq!(site.device(&id)["status"], "online");
    assert_has(&site.install("pi", &flags).ok(), "already");
    site.install("nobody-here", &[]).fails(1, "Permission denied");
}

#[test]
fn user_data_installs_at_first_boot_despite_a_bad_download_and_a_power_cut() {
    let mut site = Shop::start(Machine::off());
    let (served, port) = (Dir::new(), free_port());
    let name = format!("fleet-agent_{}_amd64.deb", crate::VERSION);
    served.write(&name, "a captive portal's page");
    let _web = Process::spawn(&mut command(
        "busybox",
        &["httpd", "-f", "-p", &format!("127.0.0.1:{port}"), "-h", &served.join("")],
    ));
    let flags = [
        "--device-id",
        "vm",
        "--label",
        "open=no",
        "--nats-url",
        &site.nats.url(),
        "--config-fragment",
        &site.fragment,
    ];
    let mut render = site.hub.ctl_command(&[
        "render",
        "cloud-init",
        "--package",
        DIST,
        "--package-url",
        &format!("http://127.0.0.1:{port}/"),
    ]);
    let seed = "/var/lib/cloud/seed/nocloud";
    site.machine.write(&format!("{seed}/user-data"), run(render.args(flags)).ok());
    site.machine.write(&format!("{seed}/meta-data"), "instance-id: one\n");
    site.machine.sh(&format!("cloud-init schema --config-file {seed}/user-data; rm /etc/cloud/cloud-init.disabled /etc/apt/sources.list"));

    site.machine.cut_power();
    site.machine.boot();
    wait_until("the checksum to fail", || {
        site.machine.sh("journalctl -u fleet-agent-first-boot").contains("did NOT match")
    });
    site.machine.cut_power();
    served.write(&name, std::fs::read(dist("fleet-agent", "amd64.deb")).unwrap());
    site.machine.boot();
    site.hub.wait_connected("vm");
    wait_until("the heartbeat", || {
        site.hub.ctl(&["get", "devices", "-l", "open=no"]).out.contains("online")
    });
    assert_eq!(site.machine.readable_by_others("/etc/fleet-agent"), "");
    wait_until("its leftovers to go", || {
        site.machine
            .sh("find /etc/systemd /var/lib -name '*first-boot*' -path '*fleet*'")
            .is_empty()
    });
}

#[test]
fn the_install_page_leads_to_a_row_and_the_fleet_works_from_there() {
    let machine = Machine::start();
    let mut blocks = include_str!("../../docs/install.md")
        .split("```sh\n")
        .map(|rest| rest.split("```").next().unwrap());
    // The machine is both the operator's and the Pi.
    machine.sh(
        "echo 127.0.0.1 hub.example.com raspberrypi.local >> /etc/hosts; dpkg -i /root/nats-server_*.deb
        useradd -m pi; echo 'pi ALL=(ALL) NOPASSWD: ALL' > /etc/sudoers.d/pi
        ssh-keygen -q -N '' -t ed25519 -f /root/.ssh/id_ed25519; install -D /root/.ssh/id_ed25519.pub /home/pi/.ssh/authorized_keys
        ssh-keyscan raspberrypi.local > /root/.ssh/known_hosts; mkdir /root/release; cp /dist/*.deb /root/release",
    );
    let (servers, device) = blocks.nth(1).unwrap().rsplit_once("\n\n").unwrap();
    machine.sh(&format!("cd /root/release\n{servers}"));
    wait_until("both services", || {
        machine.sh("journalctl -u fleet-hub").contains("connected to NATS")
    });
    let said = machine.sh(&format!("cd /root/release\n{device}"));
    assert!(
        said.lines().last().unwrap().split_whitespace().take(2).eq(["till-07", "online"]),
        "{said}"
    );

    // An upgrade and a change, through the tunnel of the agent that they restart.
    machine.sh("fleetctl install pi@raspberrypi.local --target ssh=22");
    wait_until("the target", || machine.sh("fleetctl get tunnels").contains("ssh"));
    let said = machine.sh("fleetctl install pi@raspberrypi.local -o 'ProxyCommand=fleetctl connect till-07 ssh' --package /newer --label ring=lab");
    assert!(said.contains("99.0.0") && said.contains("ring=lab"), "{said}");

    machine.sh("systemctl stop fleet-agent; rm -r /etc/fleet-agent/*");
    machine.sh("fleetctl token create | fleet-agent enroll --url https://hub.example.com:8443 --token-file /dev/stdin; systemctl restart fleet-agent");
    let id = wait_for("the enrolled device", || {
        machine
            .sh("fleetctl get devices | awk '$2 == \"online\" { print $1 }'")
            .lines()
            .next()
            .map(String::from)
    });
    assert_has(&machine.sh(&format!("fleetctl ping {id}")), "signed by admin");
    machine.sh("fleetctl install pi@raspberrypi.local --target ssh=22");
    assert_eq!(
        machine.readable_by_others("/etc/fleet-agent /etc/fleet-hub /var/lib/fleet-agent"),
        ""
    );
    machine.sh(&format!("fleetctl device revoke {id}"));
    wait_until("the revocation", || machine.agent("StatusText").contains("is revoked"));
    machine.sh("test -s /var/lib/fleet-hub/revoked-seen.json; systemctl disable --now fleet-agent");
    machine.try_sh("fleetctl install pi@raspberrypi.local").fails(1, "turned off");
}
