//! `[host]` and reboots, with the packaged units, a real network and real power cuts.

use crate::harness::*;
use crate::setting;
use crate::shop::Shop;

/// A service that serves the file that it finds at its start, so its page shows whether it was restarted.
fn menu(text: &str, more: &str) -> String {
    format!(
        r#"name = "menu"
selector = "site=paris"
probation = 5
[host]
units = ["menu"]
{more}
[host.files]
"/etc/menu/today".text = "{text}"
"/etc/systemd/system/menu.service".text = """
[Service]
ExecStartPre=install -D /etc/menu/today /run/menu/index.html
ExecStart=sh -c 'grep -q poison /etc/menu/today && sleep 1 && exit 1; exec busybox httpd -f -p 81 -h /run/menu'
Restart=always
[Install]
WantedBy=multi-user.target
"""
"#
    )
}

impl Shop {
    #[track_caller]
    fn wait_menu(&self, text: &str) {
        self.machine.wait(&format!("the menu {text:?}"), || self.machine.get(81, "") == text);
    }

    #[track_caller]
    fn ctl(&self, args: &[&str]) -> Outcome {
        self.machine.finish(Process::spawn(&mut self.site.ctl_command(args)))
    }

    #[track_caller]
    fn wait_event(&self, words: &str) {
        self.machine
            .wait_every(1.0, words, || self.site.ctl(&["get", "events"]).out.contains(words));
    }

    /// Under `-no-reboot`, qemu ends when the machine reboots.
    fn finish_reboot(&mut self) {
        self.machine.wait_off();
        self.machine.boot("");
    }
}

#[test]
fn units_follow_their_files_and_drift_is_mended_and_deleting_puts_all_back() {
    Shop::run(|shop| {
        shop.machine.sh("sed -i '/^.agent.$/a heartbeat_interval = 2' /etc/fleet-agent/config.toml; systemctl reload fleet-agent");
        shop.deploy(&menu("soup", ""));
        shop.wait_menu("soup");
        shop.deploy(&menu("fish", ""));
        assert_eq!(shop.machine.get(81, ""), "fish");
        shop.machine
            .finish(shop.apply(&menu("poison", "confirm_within = '30s'"), &["--wait"]))
            .fails(1, "was undone");
        shop.wait_menu("fish");

        shop.machine.sh("systemctl disable --now menu; echo scribbled > /etc/menu/today");
        shop.wait_event("/etc/menu/today, menu.service had changed");
        assert_eq!(
            (shop.machine.get(81, ""), shop.machine.sh("systemctl is-enabled menu")),
            ("fish".into(), "enabled".into())
        );

        // The manual's example.
        let key = shop.machine.dir.read("key.pub");
        shop.deploy(&format!(
            "name = 'keys'\nselector = '*'\n[host.files]\n'/home/pi/.ssh/authorized_keys' = {{ text = {key:?}, owner = 'pi', mode = '0600' }}"
        ));
        assert_eq!(
            shop.machine.sh("stat -c '%U %a' /home/pi/.ssh /home/pi/.ssh/*"),
            "pi 755\npi 600"
        );

        shop.ctl(&["delete", "deployment", "menu", "keys", "--yes", "--wait"]).ok();
        assert_eq!(shop.machine.get(81, ""), "");
        assert_eq!(
            shop.machine
                .sh("find /etc /home -name 'menu*' -o -name .ssh; systemctl --failed --no-legend"),
            ""
        );
    });
}

#[test]
fn a_change_that_breaks_the_network_is_undone_and_reported_across_a_power_cut_and_a_reboot_too() {
    Shop::run(|shop| {
        let broken = |more: &str| {
            format!(
                "name = 'lan'\nselector = '*'\n[host]\nconfirm_within = '40s'\n{more}\n[host.files]\n\
                '/etc/systemd/system/dhcp.service.d/static.conf'.text = \"\"\"\n[Service]\nExecStart=\n\
                ExecStart=sh -c 'ip address flush dev eth0; echo lan-is-broken > /dev/console; exec sleep infinity'\n\"\"\""
            )
        };
        let is_broken = |shop: &Shop| {
            shop.machine
                .wait("the network to break", || shop.machine.console().contains("lan-is-broken"))
        };
        let is_undone = |shop: &Shop, apply| {
            shop.machine.finish(apply).fails(1, "did not connect to NATS anew within 40s");
            shop.wait_page(&[1]);
            assert_eq!(shop.machine.sh("ls /etc/systemd/system | grep dhcp"), "dhcp.service");
        };
        let apply = shop.apply(&broken("units = ['dhcp']"), &["--wait"]);
        is_broken(shop);
        is_undone(shop, apply);
        shop.wait_event("host-undone");

        let apply = shop.apply(&broken("units = ['dhcp']\nrun = 'true'"), &["--wait"]);
        shop.machine.wait("it to break again", || {
            shop.machine.console().matches("lan-is-broken").count() > 1
        });
        shop.machine.cut_power();
        shop.machine.boot("");
        is_undone(shop, apply);

        // It breaks only at the next boot, and so it takes another to undo it.
        let apply = shop.apply(&broken("reboot = true"), &["--wait"]);
        shop.finish_reboot();
        is_broken(shop);
        shop.finish_reboot();
        is_undone(shop, apply);
    });
}

#[test]
fn reboots_wait_for_an_update_lock_and_a_rollout_waits_for_the_reboot() {
    Shop::run(|shop| {
        let locking = shop.release("update_lock = true");
        shop.deploy(&locking);
        let lock = |shop: &Shop, verb| {
            shop.ctl(&["exec", "till-07", "web", "--", verb, "/run/fleet/update.lock"])
        };
        lock(shop, "touch").ok();
        let reboot = Process::spawn(&mut shop.site.ctl_command(&["reboot", "-l", "*", "--yes"]));
        reboot.wait_log("deferred: waits for the update lock of web/web");
        lock(shop, "rm");
        shop.finish_reboot();
        assert_eq!(shop.machine.finish(reboot).ok(), "till-07 rebooted\n");
        shop.wait_page(&[2]);

        lock(shop, "touch").ok();
        let upgrade = "name = 'os'\nselector = '*'\nprobation = 1\n[host]\nreboot = true\n\
            run = 'cp /proc/sys/kernel/random/boot_id /ran-in'\ncheck = '! cmp /proc/sys/kernel/random/boot_id /ran-in'";
        let apply = shop.apply(upgrade, &["--waves", "100%"]);
        shop.wait_event("os: waits for the update lock of web/web");
        lock(shop, "rm");
        shop.finish_reboot();
        shop.machine.finish(apply).ok();
        shop.wait_page(&[2]);
        lock(shop, "touch").ok();
    });
}

/// Tells the console what a service finds at boot: each version that the files have.
const WITNESS: &str = "printf '[Service]\\nType=oneshot\\nExecStart=sh -c \"echo at-boot: `cat /etc/many/* | sort -u` :end > /dev/console\"\\n[Install]\\nWantedBy=multi-user.target\\n' \
    > /etc/systemd/system/witness.service; systemctl enable witness; sync";

#[test]
fn a_cut_at_any_step_leaves_files_and_units_all_old_or_all_new() {
    Shop::run(|shop| {
        let version = |number: u32, is_sound: bool, holds: bool| {
            let files = (0..12).map(|at| format!("'/etc/many/{at}'.text = \"{number}\\n\"\n"));
            let (tell, verdict) =
                ("> /dev/console", if is_sound { "grep -q done /ran" } else { "false" });
            // An emulated boot can take a minute to get its network. Only a failing check waits this out.
            let within = if holds { "5m" } else { "20s" };
            let scripts = format!(
                "confirm_within = '{within}'\nrun = 'echo step-run {tell}; echo > /ran; sync; sleep 3; echo done > /ran; echo step-start {tell}'\n\
                check = 'echo step-check {tell}; {verdict}'\nundo = 'echo done > /ran'"
            );
            menu(&number.to_string(), &scripts) + &files.collect::<String>()
        };
        shop.machine.sh(WITNESS);
        shop.deploy(&version(0, true, true));
        // Each with the console's word for it, and whether the new version is to hold in the end.
        let steps = [
            ("step-write", true),
            ("step-run", false),
            ("step-start", true),
            ("step-check", true),
            ("step-unwrite", false),
        ];
        let rounds = setting("CUTS", "10").parse::<usize>().unwrap().div_ceil(steps.len());
        let (mut old, mut random) =
            (0, fastrand::Rng::with_seed(setting("SEED", "1").parse().unwrap()));
        for (new, (step, holds)) in (1..).zip(steps.repeat(rounds)) {
            let watcher = shop.machine.spawn(&format!(
                "echo ready; until grep -qx {new} /etc/many/10; do sleep 0.05; done; echo step-write > /dev/console
                until grep -qx {old} /etc/many/10; do sleep 0.05; done; echo step-unwrite > /dev/console"
            ));
            watcher.wait_stdout("ready");
            if step.ends_with("write") {
                shop.machine.limit_writes(20);
            }
            let before = shop.machine.console().len();
            let apply = shop.apply(&version(new, step != "step-unwrite", holds), &["--wait"]);
            shop.machine.wait_every(0.02, step, || shop.machine.console()[before..].contains(step));
            // What the script wrote last is on disk only once the step after it has begun.
            std::thread::sleep(seconds(
                random.f64() * 0.5 + if step == "step-start" { 1.0 } else { 0.0 },
            ));
            shop.machine.cut_power();
            shop.machine.boot("");
            let outcome = shop.machine.finish(apply);
            let console = shop.machine.console();
            let seen = console.split_once("at-boot: ").unwrap().1.split_once(" :end").unwrap().0;
            println!(
                "cut at {step}, from {old} to {new}: {seen} at boot, and apply gave {:?}",
                outcome.code
            );
            assert!([old, new].iter().any(|one| one.to_string() == seen), "{seen}");
            assert_eq!(outcome.code == Some(0), holds, "{outcome:?}");
            old = if holds { new } else { old };
            shop.wait_menu(&old.to_string());
            assert_eq!(
                shop.machine.sh(
                    "cat /etc/many/* | sort -u; ls -A /etc/many | wc -l; systemctl is-enabled menu"
                ),
                format!("{old}\n12\nenabled")
            );
            if step == "step-run" {
                shop.wait_event("was interrupted, and its `check` decides");
            }
        }
    });
}
