//! The packages and units, under a real systemd.

use crate::harness::*;
use crate::machine::Machine;
use crate::{DIST, VERSION, dist};

fn device_config(nats: &Nats) -> String {
    format!(
        "[agent]\ndevice_id = 'pi'\nheartbeat_interval = 1\nallow = 'host-network'\n[nats]\nurls = {:?}\n",
        nats.url()
    )
}

fn deploy_page(nats: &Nats, machine: &Machine, as_user: &str) -> u16 {
    deploy_page_with(&|args| nats.ctl(args), machine, as_user)
}

/// Deploys a container that serves a file which the agent laid out, and gives its port.
pub fn deploy_page_with(ctl: &dyn Fn(&[&str]) -> Outcome, machine: &Machine, as_user: &str) -> u16 {
    let (builder, dir, port) = (Podman::new(), Dir::new(), free_port());
    builder.import(IMAGE, "base", &[]);
    builder.run(&["save", "-o", &machine.path("/srv/image.tar"), IMAGE]);
    machine.sh(&format!("chmod 644 /srv/image.tar; {as_user} podman load -i /srv/image.tar"));
    dir.write("page", "from the plan");
    let serve = script("web", &format!("exec httpd -f -p 127.0.0.1:{port} -h /www"));
    let more = "network = 'host'\nfiles = { '/www/index.html' = 'page' }\n";
    ctl(&["apply", "--wait", "-f", &dir.write("web.toml", manifest("web", &(serve + more)))]).ok();
    wait_page(port, "from the plan");
    port
}

#[test]
fn the_packages_have_no_lintian_errors_and_match_their_sums() {
    for program in ["fleet-agent", "fleetctl"] {
        for arch in ["amd64", "arm64", "armhf"] {
            let package = dist(program, &format!("{arch}.deb"));
            run(&mut command("lintian", &["--allow-root", "--fail-on", "error", &package])).ok();
            let files = run(&mut command("dpkg-deb", &["--contents", &package])).ok();
            assert_has(&files, &format!("man1/{program}.1.gz"));
            assert_has(&files, &format!("bash-completion/completions/{program}"));
        }
    }
    let checked = run(command("sha256sum", &["-c", "SHA256SUMS"]).current_dir(DIST)).ok();
    assert_eq!(checked.lines().count() + 1, std::fs::read_dir(DIST).unwrap().count());
}

#[test]
fn an_unconfigured_install_says_what_to_do_and_stays_down() {
    let mut machine = Machine::start();
    assert_has(&machine.dpkg("fleet-agent"), "fleetctl install USER@HOST");
    assert_eq!(machine.agent("ActiveState"), "inactive");
    machine.cut_power();
    machine.boot();
    assert_eq!(
        [machine.agent("ActiveState"), machine.agent("ExecMainStatus"), machine.agent("NRestarts")],
        ["failed", "78", "0"]
    );
    assert_has(&machine.try_sh("systemctl status -l fleet-agent").out, "not set up yet");

    // What it said to do works, with no network at all.
    machine.sh("cp /usr/share/doc/fleet-agent/examples/config.toml /etc/fleet-agent/; systemctl restart fleet-agent");
    wait_until("the status line", || machine.agent("StatusText").contains("nats-unreachable"));
}

#[test]
fn the_package_from_install_to_purge() {
    let (mut machine, mut nats) = (Machine::start(), Nats::start());
    machine.sh("dpkg --remove podman");
    machine.dpkg("fleet-agent");
    machine.write("/etc/fleet-agent/config.toml", device_config(&nats));
    machine.sh("cd /etc/fleet-agent; chmod 600 config.toml; echo s3cret > password; systemctl start fleet-agent");
    let device = nats
        .wait_device("pi", "no podman", |device| codes(device).contains(&"runtime-unavailable"));
    assert!(device["inventory"]["memory_mib"].as_u64() > Some(0), "{device}");
    assert_eq!(
        machine.sh(&format!("ps -o user:20= -p {}", machine.agent("MainPID"))),
        "fleet-agent"
    );
    machine.sh("systemd-analyze security --threshold=20 fleet-agent.service");

    // podman comes later, and needs no restart.
    let first = machine.agent("MainPID");
    machine.sh("dpkg -i /root/podman_*.deb");
    nats.wait_device("pi", "podman", |device| !codes(device).contains(&"runtime-unavailable"));
    let port = deploy_page(&nats, &machine, "");
    let container = || machine.sh("podman ps --format '{{.ID}} {{.Pid}}'");
    let running = container();
    assert_eq!(machine.readable_by_others("/etc/fleet-agent /var/lib/fleet-agent"), "");
    machine
        .try_sh("for user in fleet-agent nobody; do runuser -u $user -- curl -fsS --unix-socket /run/fleet-agent-podman.sock podman/_ping; done 2>&1")
        .fails(7, "OKcurl");
    assert_has(&machine.sh("runuser -u fleet-agent -- fleet-agent doctor"), "ok   podman");

    machine.sh("cd /etc/fleet-agent; umask 077; mkdir config.d; echo 'labels.site = \"oslo\"' > config.d/a.toml; systemctl reload fleet-agent");
    nats.wait_device("pi", "the label", |device| device["labels"]["site"] == "oslo");
    machine
        .try_sh("echo nonsense > /etc/fleet-agent/config.d/b.toml; systemctl reload fleet-agent")
        .fails(1, "failed");
    machine.sh("rm /etc/fleet-agent/config.d/b.toml");
    assert_eq!(machine.agent("MainPID"), first);

    // At the unit's own deadline, through which a sound agent has just kept the watchdog fed.
    machine.sh(&format!("kill -STOP {first}"));
    wait_until("the watchdog", || {
        machine.agent("NRestarts") == "1" && machine.agent("SubState") == "running"
    });
    assert_has(&machine.sh("journalctl -u fleet-agent"), "Watchdog timeout");

    let stored = || {
        machine.sh("find /etc/fleet-agent /var/lib/fleet-agent -type f | sort | xargs sha256sum")
    };
    let (before, second) = (stored(), machine.agent("MainPID"));
    assert_has(&before, "workload.web.json");
    machine.sh("dpkg -i /newer/fleet-agent_99.0.0_amd64.deb");
    assert!(![&second, "0"].contains(&&*machine.agent("MainPID")));
    nats.wait_device("pi", "web", |device| device["workloads"][0]["state"] == "running");
    assert_eq!((stored(), container()), (before, running));

    nats.stop();
    machine.cut_power();
    assert_eq!(http_get(port, "/"), None);
    machine.boot();
    wait_page(port, "from the plan");

    assert_has(&machine.sh("dpkg --remove fleet-agent"), "left as they are");
    assert_eq!(machine.try_sh("pgrep -x fleet-agent; ls /run/fleet-agent*").out, "");
    machine.sh(
        "test -s /etc/fleet-agent/config.toml; test -s /var/lib/fleet-agent/default.pi/plan.json",
    );
    machine.dpkg("fleet-agent");
    assert_eq!(
        [machine.agent("ActiveState"), machine.agent("UnitFileState")],
        ["active", "enabled"]
    );
    machine.sh("dpkg --purge fleet-agent");
    assert_eq!(machine.sh("find /etc /usr /var/lib/systemd /var/lib/fleet* -name 'fleet-agent*' 2>/dev/null || true"), "");
    assert_eq!(machine.sh("podman ps -q | wc -l"), "1");
}

#[test]
fn the_user_unit_runs_containers_with_rootless_podman() {
    let (machine, nats) = (Machine::start(), Nats::start());
    machine.dpkg("fleet-agent");
    machine.sh("useradd -m pi; loginctl enable-linger pi");
    machine.write("/home/pi/.config/fleet-agent/config.toml", device_config(&nats));
    machine.sh("chown -R pi: /home/pi; systemctl start user@$(id -u pi)");
    let as_pi = "systemd-run -q --user -M pi@ --wait --pipe -p KillMode=process";
    machine.sh("systemctl --user -M pi@ enable --now fleet-agent");
    nats.wait_status("pi", "online");
    deploy_page(&nats, &machine, as_pi);
    machine.sh("test -s /home/pi/.local/state/fleet-agent/default.pi/plan.json; systemctl --user -M pi@ reload fleet-agent");
    assert_eq!(machine.sh("ps -o user= -C httpd"), "pi");
}

#[test]
fn the_hub_unit_serves_on_port_443_and_a_purge_spares_its_keys() {
    let machine = Machine::start();
    machine.dpkg("fleetctl");
    assert_eq!(machine.try_sh("systemctl is-enabled fleet-hub").out, "disabled\n");
    machine.sh("cd /root; fleetctl init shops --host 127.0.0.1 --gateway-port 443
        cp shops/gateway.pem shops/ca.pem /etc/fleet-hub/
        echo 'ARGS=--gateway :443' > /etc/default/fleet-hub
        systemctl enable --now fleet-hub");
    assert_eq!(machine.sh("fleetctl get tunnels -o json"), "[]");
    assert_eq!(machine.readable_by_others("/etc/fleet-hub"), "");
    machine.sh("dpkg --purge fleetctl; test -s /etc/fleet-hub/gateway.pem");
    assert_eq!(machine.try_sh("pgrep -x fleetctl").out, "");
}

#[test]
fn the_tarball_installs_upgrades_and_removes() {
    let (machine, nats) = (Machine::start(), Nats::start());
    let install = format!(
        "cd /root; tar -xf /dist/fleet-agent_{VERSION}_amd64.tar.gz; fleet-agent_*/install.sh"
    );
    assert_has(&machine.sh(&install), "no config yet");
    machine.write("/etc/fleet-agent/config.toml", device_config(&nats));
    machine.sh("systemctl restart fleet-agent");
    let first = nats.wait_status("pi", "online")["instance"].clone();
    machine.sh(&install);
    let device = nats.wait_device("pi", "a new run", |device| {
        device["instance"] != first && device["status"] == "online"
    });
    assert!(!codes(&device).contains(&"runtime-unavailable"), "{device}");
    machine.sh("/root/fleet-agent_*/install.sh --remove; test -s /etc/fleet-agent/config.toml");
    nats.wait_status("pi", "stopped");
    assert_eq!(machine.sh("find /usr/local /etc/systemd -name 'fleet-agent*' ! -type d"), "");
}

#[test]
fn a_device_reboots_when_told_to_and_only_if_its_config_allows_that() {
    let (mut machine, nats) = (Machine::start(), Nats::start());
    machine.write("/etc/fleet-agent/config.toml", device_config(&nats));
    machine.dpkg("fleet-agent");
    let before = nats.wait_status("pi", "online");
    nats.ctl(&["reboot", "pi"]).fails(1, "add \"reboot\" to `allow`");
    // The privileged unit doesn't take the agent's word for it.
    machine.sh("runuser -u fleet-agent touch /run/fleet-agent/reboot-request");
    wait_until("the refusal", || {
        machine.sh("journalctl -u fleet-agent-reboot").contains("does not allow a reboot")
    });

    machine.sh(
        "sed -i s/host-network/reboot/ /etc/fleet-agent/config.toml; systemctl reload fleet-agent",
    );
    nats.wait_device("pi", "the reload", |device| device["allow"][0] == "reboot");
    assert_has(&nats.ctl(&["reboot", "pi"]).ok(), "pi is rebooting");
    machine.finish_reboot();
    nats.wait_device("pi", "back", |device| {
        device["status"] == "online" && device["instance"] != before["instance"]
    });
    assert_has(&nats.ctl(&["get", "events"]).ok(), "asked for a reboot");
}
