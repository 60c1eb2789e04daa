//! `fleetctl upgrade` against the real units.

use crate::harness::*;
use crate::machine::Machine;
use crate::packages::deploy_page_with;
use crate::{VERSION, dist};
use std::cell::Cell;

const UNIT: &str = "lib/systemd/system/fleet-agent.service";

struct Shop {
    site: Site,
    machine: Machine,
    dir: Dir,
    releases: Cell<u32>,
}

struct Release {
    version: String,
    path: String,
}

impl Shop {
    fn start(install: impl FnOnce(&Machine)) -> Self {
        let (machine, site, dir) = (Machine::start(), Site::start(), Dir::new());
        install(&machine);
        let settings = dir.write("test.toml", "[agent]\nheartbeat_interval = 5\n");
        site.ctl(&[
            "device",
            "add",
            "pi",
            "--out",
            &machine.path("/srv/bundle"),
            "--allow",
            "upgrade",
            "--allow",
            "host-network",
            "--config-fragment",
            &settings,
        ])
        .ok();
        machine.sh("cp -r /srv/bundle/. /etc/fleet-agent; systemctl restart fleet-agent");
        let shop = Self { site, machine, dir, releases: Cell::new(0) };
        shop.wait_version(VERSION);
        shop
    }

    fn from_deb() -> Self {
        Self::start(|machine| drop(machine.dpkg("fleet-agent")))
    }

    /// The real agent under the next version, after `change` has run in its folder.
    fn release(&self, kind: &str, change: &str) -> Release {
        let number = self.releases.replace(self.releases.get() + 1);
        let version = format!(
            "{:9>width$}",
            format!("9.{}.{}", number / 10, number % 10),
            width = VERSION.len()
        );
        let path = self.dir.join(&format!("fleet-agent_{version}_amd64.{kind}"));
        let (unpack, pack) = match kind {
            "deb" => ("dpkg-deb -R $0 tree; cd tree/usr", "cd ../..; dpkg-deb -Zxz -z0 -b tree $1"),
            _ => (
                "mkdir tree; tar -xzf $0 -C tree --strip-components 1; cd tree",
                "cd ..; tar -czf $1 tree",
            ),
        };
        let script = format!(
            "rm -rf tree; {unpack}; sed -i 's|fleet-agent/{VERSION}|fleet-agent/{version}|' bin/fleet-agent\nV={version}\n{change}\n{pack}"
        );
        run(command(
            "sh",
            &["-ec", &script, &dist("fleet-agent", &format!("amd64.{kind}")), &path],
        )
        .current_dir(self.dir.path()))
        .ok();
        Release { version, path }
    }

    fn send(&self, release: &Release, probation: &str) -> Process {
        Process::spawn(&mut self.site.ctl_command(&[
            "upgrade",
            &release.path,
            "-l",
            "*",
            "--probation",
            probation,
            "--connect-within",
            "8s",
        ]))
    }

    /// Waits until that version reports, and the installer has finished.
    #[track_caller]
    fn wait_version(&self, version: &str) {
        wait_until("the installer to rest", || {
            self.machine.sh("systemctl show --value -p ActiveState fleet-agent-upgrade")
                == "inactive"
        });
        self.site.wait_device("pi", version, |device| {
            device["status"] == "online" && device["agent_version"] == version
        });
        assert_eq!(
            self.machine.sh(
                "fleet-agent --version; ls /var/lib/fleet-agent-upgrade/rescue 2>/dev/null || true"
            ),
            format!("fleet-agent {version}")
        );
    }

    fn files(&self) -> String {
        self.machine.sh("sha256sum /usr/bin/fleet-agent* /usr/lib/systemd/system/fleet-agent*")
    }

    fn reboot(&mut self) {
        self.machine.cut_power();
        self.machine.boot();
    }
}

/// Passes what comes before the trial, and then exits.
const CRASHES: &str =
    r#"printf '#!/bin/sh\n[ $# != 0 ] || exit 3\necho fleet-agent %s\n' $V > bin/fleet-agent"#;

#[test]
fn a_good_upgrade_replaces_the_program_and_its_units_and_can_be_undone_while_containers_run_on() {
    let shop = Shop::from_deb();
    let (machine, before) = (&shop.machine, shop.files());
    let port = deploy_page_with(&|args| shop.site.ctl(args), machine, "");
    let container = || machine.sh("podman ps --format '{{.ID}} {{.Pid}}'");
    let running = container();

    let good = shop.release("deb", &format!("sed -i 's/^Description=.*/Description=Newer/' {UNIT} lib/systemd/system/fleet-agent-upgrade.service"));
    assert_has(&shop.send(&good, "2s").wait().ok(), "fleet-agent rolled out to 1 device");
    shop.wait_version(&good.version);
    assert_eq!(
        machine.sh("systemctl show --value -p Description fleet-agent fleet-agent-upgrade"),
        "Newer\n\nNewer"
    );
    assert_has(
        &shop.site.ctl(&["get", "events"]).ok(),
        &format!("from {VERSION} to {}", good.version),
    );
    assert_has(&shop.send(&good, "2s").wait().ok(), "on that version already");
    let original = Release { version: VERSION.into(), path: dist("fleet-agent", "amd64.tar.gz") };
    shop.send(&original, "2s").wait().fails(1, "without --downgrade");

    shop.site.ctl(&["rollout", "undo", "--agent"]).ok();
    wait_until("the undo", || shop.site.ctl(&["get", "events"]).ok().contains("upgrade-undone"));
    shop.wait_version(VERSION);
    assert_eq!((shop.files(), container()), (before, running));
    wait_page(port, "from the plan");
    machine.sh("dpkg --purge fleet-agent");
    assert_eq!(machine.sh("find /usr/lib /usr/bin /var/lib /etc/systemd -name 'fleet-agent*'"), "");
}

#[test]
fn a_tarball_install_is_upgraded_in_its_own_place() {
    let shop = Shop::start(|machine| {
        drop(machine.sh(&format!(
            "cd /srv; tar -xzf /dist/fleet-agent_{VERSION}_amd64.tar.gz; fleet-agent_*/install.sh"
        )))
    });
    let good = shop.release("tar.gz", "");
    shop.send(&good, "1s").wait().ok();
    shop.wait_version(&good.version);
    assert_eq!(shop.machine.sh("command -v fleet-agent"), "/usr/local/bin/fleet-agent");
}

#[test]
fn each_kind_of_broken_release_gives_way_to_the_previous_agent_which_says_why() {
    let mut shop = Shop::from_deb();
    let before = shop.files();
    let deaf = format!(
        "sed -i 's/^RestrictAddressFamilies=.*/RestrictAddressFamilies=AF_UNIX/; /^Wants=/d' {UNIT}; touch lib/systemd/system/fleet-agent-extra.timer"
    );
    for (change, reason) in [
        ("head -c 9999 /dev/urandom > bin/fleet-agent", "does not run on this device"),
        (
            "sed -i \"s|fleet-agent/$V|fleet-agent/$(echo $V | tr 9 8)|\" bin/fleet-agent",
            "is not what its package's name says",
        ),
        (&CRASHES.replace("$# != 0", "$# = 1"), "could not check an upgrade itself"),
        (CRASHES, "exited with code 3"),
        (&format!("sed -i 's/^WatchdogSec=.*/RuntimeMaxSec=2/' {UNIT}"), "failed to run (timeout)"),
        (&format!("echo nonsense > {UNIT}"), "could not be installed"),
        (&deaf, "did not reach NATS within 8s: nats-unreachable"),
    ] {
        let release = shop.release("tar.gz", change);
        let outcome = shop.send(&release, "20s").wait();
        outcome.fails(1, &format!("rolled-back: {} {reason}", release.version));
        outcome.fails(1, &format!("; {VERSION} runs"));
        shop.wait_version(VERSION);
        assert_eq!(shop.files(), before);
    }

    // Its unit pulls in no watcher, and the power goes each time that it is tried.
    let mut driver = shop.send(&shop.release("tar.gz", &deaf), "20s");
    for tries in 1..=3 {
        wait_until("the trial", || {
            shop.machine
                .sh("cat /var/lib/fleet-agent-upgrade/ledger.json")
                .contains(&format!("{tries},\"outcome\":\"begun"))
                && shop.machine.agent("StatusText").contains("Address family not supported")
        });
        shop.reboot();
    }
    driver.wait().fails(1, "was cut short, on 3 of 3 tries");
    shop.wait_version(VERSION);
    assert_eq!(shop.files(), before);
}

#[test]
fn an_agent_that_loses_nats_during_its_probation_does_not_pass() {
    let mut shop = Shop::from_deb();
    let mut driver = shop.send(&shop.release("tar.gz", ""), "6s");
    driver.wait_stdout("on-probation");
    shop.site.stop_nats(0);
    wait_until("the way back", || shop.machine.sh("fleet-agent --version").ends_with(VERSION));
    shop.site.start_nats(0);
    driver.wait().fails(1, "did not reach NATS within 8s");
}

#[test]
fn a_package_that_is_tampered_with_on_the_server_or_on_the_device_is_not_installed() {
    let shop = Shop::from_deb();
    let (machine, before, first) = (&shop.machine, shop.files(), shop.machine.agent("MainPID"));
    machine.sh("systemctl stop fleet-agent-upgrade.path");
    let mut driver = shop.send(&shop.release("tar.gz", ""), "1s");
    driver.wait_stdout("installing");
    machine.sh("cd /var/lib/fleet-agent/*/upgrade; echo evil >> $(ls -S | head -n 1); systemctl start fleet-agent-upgrade.path");
    driver.wait().fails(1, "refused: a part of the release is missing, or does not match its hash");

    wait_until("the download to be cleared", || {
        machine.try_sh("ls -d /var/lib/fleet-agent/*/upgrade").code != Some(0)
    });
    let release = shop.release("tar.gz", "");
    machine.sh(&format!("kill -STOP {first}"));
    let mut driver = shop.send(&release, "1s");
    driver.wait_stdout("wave 1/3");
    let admin = shop.site.admin();
    let orders: serde_json::Value = serde_json::from_slice(&admin.get("upgrades").payload).unwrap();
    admin.put(
        &format!("blob.{}", orders["orders"][1]["releases"]["amd64"].as_str().unwrap()),
        None,
        "evil",
    );
    machine.sh(&format!("kill -CONT {first}"));
    driver.wait().fails(1, "refused: a part of the release on the server does not match its hash");
    assert_eq!((shop.files(), machine.agent("MainPID")), (before, first));
}

/// Runs the installer until it is about to make its Nth write durable, and kills it there.
const SABOTEUR: &str = r#"#!/bin/sh
[ -e /run/kill-at ] || exec /usr/bin/fleet-agent "$@"
read -r step then < /run/kill-at
rm /run/kill-at
if strace -o /dev/null -e trace=fsync -e inject=fsync:signal=KILL:when=$step /usr/bin/fleet-agent "$@"; then
    echo no > /run/killed
else
    echo yes > /run/killed
    [ "$then" != freeze ] || exec sleep 999
    exit 1
fi
"#;

/// Gives how many steps there were.
fn kill_at_each_step(
    change: &str,
    cuts_power: bool,
    check: impl Fn(&Shop, &Release, Outcome),
) -> u32 {
    let mut shop = Shop::from_deb();
    shop.machine.write("/opt/fleet-agent", SABOTEUR);
    shop.machine.write(
        "/etc/systemd/system/fleet-agent-upgrade.service.d/test.conf",
        "[Service]\nEnvironment=PATH=/opt:/usr/bin\nSystemCallFilter=\nRestartSec=1\n",
    );
    shop.machine.sh("chmod +x /opt/fleet-agent; systemctl daemon-reload");
    for step in 1.. {
        let release = shop.release("tar.gz", change);
        shop.machine.sh(&format!(
            "rm -f /run/killed; echo {step} {} > /run/kill-at",
            if cuts_power { "freeze" } else { "" }
        ));
        let mut driver = shop.send(&release, "0s");
        let killed = wait_for("the installer", || {
            Some(shop.machine.try_sh("cat /run/killed").out).filter(|said| !said.is_empty())
        }) == "yes\n";
        eprintln!("step {step}");
        if killed && cuts_power {
            shop.reboot();
        }
        check(&shop, &release, driver.wait());
        if !killed {
            return step;
        }
    }
    unreachable!()
}

fn arrives(shop: &Shop, release: &Release, outcome: Outcome) {
    outcome.ok();
    shop.wait_version(&release.version);
}

#[test]
fn a_good_upgrade_arrives_when_the_installer_is_killed_at_any_step() {
    assert!(kill_at_each_step("", false, arrives) > 20);
}

#[test]
fn a_good_upgrade_arrives_when_the_power_goes_at_any_step() {
    assert!(kill_at_each_step("", true, arrives) > 20);
}

#[test]
fn a_broken_upgrade_goes_back_when_the_power_goes_at_any_step() {
    let steps = kill_at_each_step(CRASHES, true, |shop, _, outcome| {
        outcome.fails(1, "exited with code 3");
        shop.wait_version(VERSION);
        shop.machine.sh("test -z \"$(dpkg --verify fleet-agent)\"");
    });
    assert!(steps > 20);
}

#[test]
fn the_sandboxed_agent_can_ask_whether_the_clock_is_synchronised() {
    let shop = Shop::from_deb();
    let machine = &shop.machine;
    // The kernel's answer is not ours to set, so a wrapper runs the real program and then says yes.
    machine.write("/usr/local/bin/timedatectl", "#!/bin/sh\n/usr/bin/timedatectl \"$@\" | grep -qx -e yes -e no && [ -e /srv/synchronised ] && echo yes\n");
    machine.write(
        "/etc/fleet-agent/config.d/window.toml",
        "[runtime]\nupdate_window = '00:00-24:00'\n",
    );
    machine.sh("chmod +x /usr/local/bin/timedatectl; systemctl reload fleet-agent");
    deploy_page_with(&|args| shop.site.ctl(args), machine, "");
    shop.site.ctl(&["rollout", "restart", "web"]).ok();
    shop.site.wait_device("pi", "deferred", |device| device["workloads"][0]["state"] == "deferred");
    machine.sh("touch /srv/synchronised");
    shop.site.ctl(&["rollout", "status", "web"]).ok();
    shop.site.wait_device("pi", "passed", |device| device["workloads"][0]["verdict"] == "passed");
}
