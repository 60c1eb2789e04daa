//! `[host]`, with the real applier and a loop in the place of systemd. `tests/vm` has units and reboots.

use super::*;
use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::Path;

/// By which a firewall can tell the agent's packets.
const GROUP: u32 = 61_100;

struct Till {
    id: String,
    agent: Agent,
    applier: Option<Process>,
    /// Stands for the root of its files.
    root: Dir,
}

/// Runs a program with the folders that the units would give it.
fn with_folders(dir: &Dir, program: &str) -> std::process::Command {
    let script = format!(
        "cd {:?}; mkdir -p run/fleet-agent lib; mount --bind run /run; mount --rbind lib /var/lib; exec \"$@\"",
        dir.path()
    );
    let mut wrapped = command("unshare", &["--mount", "sh", "-ec", &script, "sh", program]);
    wrapped.env("RUNTIME_DIRECTORY", "/run/fleet-agent");
    wrapped
}

impl Till {
    fn start(site: &Site, podman: Option<&Podman>) -> Self {
        let id = podman.map_or("till".into(), |podman| format!("till-{}", podman.mark));
        let settings = match podman {
            Some(podman) => format!(
                "{}[runtime]\nsocket = {:?}\n",
                QUICK.replace("runtime_enabled = false", ""),
                podman.socket()
            ),
            None => QUICK.into(),
        };
        let agent =
            site.add_with(&id, &settings, &["--allow", "host,exec,host-paths"], |dir, launch| {
                let mut wrapped = with_folders(dir, AGENT);
                wrapped.args(launch.get_args()).gid(GROUP);
                *launch = wrapped;
            });
        site.wait_device(&id, "online", |device| device["status"] == "online");
        let mut till = Self { id, agent, applier: None, root: Dir::new() };
        till.watch();
        till
    }

    fn watch(&mut self) {
        let script = format!(
            "while sleep 0.05; do [ ! -e run/fleet-agent/host-request -a ! -e lib/fleet-agent-host/pending ] || setpriv --pdeathsig KILL {AGENT} -c config.toml change-host; done"
        );
        self.applier =
            Some(Process::spawn(with_folders(&self.agent.dir, "sh").args(["-c", &script])));
    }

    /// A manifest, in which `ROOT` stands for its root.
    fn manifest(&self, name: &str, host: &str) -> String {
        manifest(
            name,
            &format!("[host]\n{host}").replace("ROOT", self.root.path().to_str().unwrap()),
        )
    }

    fn read(&self, name: &str) -> Option<String> {
        fs::read_to_string(self.root.join(name)).ok()
    }

    fn mode_and_owner(&self, name: &str) -> (u32, u32, u32) {
        let about = fs::metadata(self.root.join(name)).unwrap();
        (about.mode() & 0o7777, about.uid(), about.gid())
    }

    #[track_caller]
    fn wait_file(&self, name: &str, content: Option<&str>) {
        wait_until(&format!("{name} to be {content:?}"), || self.read(name).as_deref() == content);
    }
}

#[track_caller]
fn wait_event(site: &Site, words: &str) {
    wait_until(&format!("the event {words:?}"), || {
        site.ctl(&["get", "events"]).out.contains(words)
    });
}

#[test]
fn files_are_written_and_kept_so_and_deleting_puts_back_what_they_replaced() {
    let site = Site::start();
    let till = Till::start(&site, None);
    till.root.write("etc/motd", "the vendor's");
    sh(&format!(
        "cd {:?}; chown 7:8 etc/motd; chmod 640 etc/motd; ln -s UTC etc/localtime",
        till.root.path()
    ));
    site.ctl(&["secret", "set", "psk", "--from-file", &site.dir.write("psk", "hunter2")]).ok();
    site.ctl(&["var", "set", "till", "shop=Rue $(touch /x) 1"]).ok();
    let base = till.manifest(
        "base",
        r#"env.SHOP = "${var.shop}"
run = 'echo "$SHOP" >> ROOT/ran'
check = 'test -s ROOT/ran'
undo = 'echo undone >> ROOT/ran'
[host.files]
"ROOT/etc/motd" = { text = "${device.id} in ${var.shop}", template = true }
"ROOT/etc/localtime" = { link = "Paris" }
"ROOT/etc/wifi/deep/psk" = { secret = "psk", owner = "daemon" }"#,
    );
    apply(&site, &base, &["--wait"]).ok();
    assert_eq!(till.read("etc/motd").unwrap(), "till in Rue $(touch /x) 1");
    assert_eq!(till.read("ran").unwrap(), "Rue $(touch /x) 1\n");
    assert_eq!(till.read("etc/wifi/deep/psk").unwrap(), "hunter2");
    assert_eq!(
        (till.mode_and_owner("etc/motd"), till.mode_and_owner("etc/wifi/deep/psk")),
        ((0o644, 0, 0), (0o600, 1, 1))
    );
    assert_eq!(fs::read_link(till.root.join("etc/localtime")).unwrap(), Path::new("Paris"));
    site.wait_audited(json!({ "action": "change host", "operator": "admin", "result": "changed" }));
    let saved = site.ctl(&["get", "deployment", "base", "-o", "toml"]).ok();
    assert_has(&apply(&site, &saved, &[]).ok(), "unchanged");

    site.ctl(&["secret", "set", "psk", "--from-file", &site.dir.write("psk", "hunter3")]).ok();
    till.wait_file("etc/wifi/deep/psk", Some("hunter3"));
    site.ctl(&["rollout", "status", "base"]).ok();
    // Neither a restart nor drift runs the command again.
    site.ctl(&["rollout", "restart", "base", "--wait"]).ok();
    till.root.write("etc/motd", "scribbled");
    wait_event(&site, "etc/motd had changed");
    assert_eq!(till.read("etc/motd").unwrap(), "till in Rue $(touch /x) 1");
    assert_eq!(till.read("ran").unwrap().lines().count(), 2);

    site.ctl(&["delete", "deployment", "base", "--yes", "--wait"]).ok();
    assert_eq!(
        (till.read("etc/motd").unwrap(), till.mode_and_owner("etc/motd")),
        ("the vendor's".into(), (0o640, 7, 8))
    );
    assert_eq!(fs::read_link(till.root.join("etc/localtime")).unwrap(), Path::new("UTC"));
    assert_eq!(sh(&format!("ls -A {}", till.root.join("etc"))), "localtime\nmotd\n");
    assert!(till.read("ran").unwrap().ends_with("undone\n"));
    // `aHVudGVy` is how the secrets begin in Base64.
    assert!(!till.agent.dir.read("lib/fleet-agent-host/ledger.json").contains("aHVudGVy"));
    apply(&site, &manifest("web", &web(80, "")), &["--wait"]).fails(1, "takes only a [host]");
}

#[test]
fn a_change_that_lets_no_new_connection_through_is_undone_and_so_is_such_a_removal() {
    Namespace::new().enter(|| {
        let site = Site::start();
        let till = Till::start(&site, None);
        // The connection that is open stays so, as it does under a wrong Wi-Fi password.
        let rule = format!("OUTPUT -p tcp --syn -m owner --gid-owner {GROUP} -j REJECT");
        let reassociate = format!("iptables -F OUTPUT; grep -q right ROOT/wifi || iptables -A {rule}");
        let wifi = |psk: &str| {
            let host = format!("confirm_within = 4\nrun = '{reassociate}'\nundo = '{reassociate}'\nfiles.'ROOT/wifi'.text = '{psk}'");
            till.manifest("wifi", &host)
        };
        apply(&site, &wifi("right"), &["--wait"]).ok();
        apply(&site, &wifi("wrong"), &["--wait"]).fails(1, "did not connect to NATS anew within 4s");
        assert_eq!(till.read("wifi").unwrap(), "right");
        wait_state(&site, "till", "wifi", "rolled-back");
        wait_event(&site, "host-undone");

        site.ctl(&["delete", "deployment", "wifi", "--yes"]).ok();
        till.wait_file("wifi", None);
        wait_until("the removal to be undone", || wait_state(&site, "till", "wifi", "rolled-back").contains("it stays on the host"));
        assert_eq!(till.read("wifi").unwrap(), "right");
    });
}

#[test]
fn a_failed_or_interrupted_run_is_reported_and_its_check_decides() {
    let site = Site::start();
    let till = Till::start(&site, None);
    let job = |host: &str| {
        till.manifest("job", &format!("confirm_within = 2\nundo = 'echo undone >> ROOT/log'\nfiles.'ROOT/new'.text = ''\n{host}"))
    };
    for (count, (host, words)) in [
        ("run = 'echo no such mirror; exit 100'", "`run` exited with code 100: no such mirror"),
        ("run = 'sleep 600'", "`run` did not end within"),
        ("run = 'kill -9 $PPID'", "`run` was interrupted, and there is no `check`"),
        (
            "run = 'kill -9 $PPID'\ncheck = 'echo half done; false'",
            "`check` exited with code 1: half done",
        ),
    ]
    .into_iter()
    .enumerate()
    {
        apply(&site, &job(host), &["--wait"]).fails(1, words);
        assert_eq!(
            (till.read("new"), till.read("log").unwrap().lines().count()),
            (None, count + 1),
            "{host}"
        );
    }
    apply(
        &site,
        &job("run = 'echo once >> ROOT/done; kill -9 $PPID'\ncheck = 'test -e ROOT/done'"),
        &["--wait"],
    )
    .ok();
    assert_eq!(
        (till.read("new").unwrap(), till.read("done").unwrap()),
        ("".into(), "once\n".into())
    );
    wait_event(&site, "was interrupted, and its `check` decides");

    // It passes at first, and no longer once its probation is over.
    let fading = job("run = 'touch ROOT/well'\ncheck = 'rm ROOT/well'");
    apply(&site, &fading, &["--wait"]).fails(1, "`check` exited with code 1");
}

#[test]
fn a_file_has_one_owner_and_no_link_leads_to_the_agents_or_out_of_a_users_folder() {
    let site = Site::start();
    let till = Till::start(&site, None);
    let file =
        |name: &str, path: &str| till.manifest(name, &format!("files.'{path}'.text = '{name}'"));
    till.root.write("etc/hosts", "");
    apply(&site, &file("first", "ROOT/etc/ntp"), &["--wait"]).ok();
    apply(&site, &file("second", "ROOT/etc/ntp"), &["--dry-run"]).fails(0, "both want");
    symlink("etc", till.root.join("alias")).unwrap();
    apply(&site, &file("second", "ROOT/alias/ntp"), &["--wait"])
        .fails(1, "belongs to the deployment first");
    site.ctl(&["delete", "deployment", "first", "--yes"]).ok();
    till.wait_file("etc/ntp", Some("second"));

    apply(&site, &file("own", "/etc/fleet-agent/config.toml"), &[]).fails(1, "is the agent's own");
    symlink(till.agent.dir.path(), till.root.join("agent")).unwrap();
    for path in ["config.toml", "config.d/more.toml", "state/x"] {
        apply(&site, &file("own", &format!("ROOT/agent/{path}")), &["--wait"])
            .fails(1, &format!("{path} is the agent's own"));
    }
    sh(&format!("cd {:?}; mkdir pi; ln -s ../etc pi/.ssh; chown 1000 pi", till.root.path()));
    apply(&site, &file("keys", "ROOT/pi/.ssh/keys"), &["--wait"])
        .fails(1, "a link that a user could change");
    assert_eq!(till.read("etc/keys"), None);
}

#[test]
fn the_applier_takes_only_what_an_admin_has_signed_and_no_deployer_changes_a_host() {
    let site = Site::start();
    let mut till = Till::start(&site, None);
    till.applier = None;
    let motd = |text: &str| {
        till.manifest(
            "motd",
            &format!("confirm = 'check'\ncheck = 'true'\nfiles.'ROOT/motd'.text = '{text}'"),
        )
    };
    let next_request = || {
        let path = till.agent.dir.join("run/fleet-agent/host-request");
        wait_for("a request", || {
            fs::read_to_string(&path).ok().filter(|it| it.contains("\"motd\""))
        })
    };
    // In folders of its own, so that the agent's next request can't come between.
    let own = Dir::new();
    let answer = |request: &str| {
        own.write("run/fleet-agent/host-request", request);
        run(with_folders(&own, AGENT).args([
            "-c",
            &till.agent.dir.join("config.toml"),
            "change-host",
        ]))
        .ok();
        serde_json::from_str::<Value>(&own.read("lib/fleet-agent-host/report.json")).unwrap()["refusal"][0].to_string()
    };
    apply(&site, &motd("first"), &[]).ok();
    let first = next_request();
    assert_has(&answer(&first.replace("first", "forged")), "does not match its hash");
    assert_has(
        &answer(&first.replace(r#"\"selector\":\"*\""#, r#"\"selector\":\"os\""#)),
        "plan was altered",
    );
    assert_eq!(till.read("motd"), None);
    assert_eq!((answer(&first), till.read("motd").unwrap()), ("null".into(), "first".into()));
    let mut removal: Value = serde_json::from_str(&first).unwrap();
    (removal["digest"], removal["is_back"]) = (json!(""), json!(true));
    assert_has(&answer(&removal.to_string()), "only an admin");
    apply(&site, &motd("second"), &[]).ok();
    answer(&wait_for("the second request", || {
        Some(next_request()).filter(|it| it.contains("second"))
    }));
    assert_has(&answer(&first), "plan is older");
    assert_eq!(till.read("motd").unwrap(), "second");

    let deployer = site.operator("ci", "--role deployer");
    deployer.apply(&motd("theirs"), "").fails(1, "[host] needs the role admin");
    deployer.ctl("delete deployment motd --yes").fails(1, "motd has a [host]");
    site.ctl(&[
        "operator",
        "add",
        "x",
        "--role",
        "deployer",
        "--allow",
        "host",
        "--out",
        &own.join("x"),
    ])
    .fails(1, "admins alone");
}

#[test]
fn the_host_changes_before_the_containers_waits_for_their_lock_and_goes_back_with_them() {
    let (site, podman, port) = (Site::start(), Podman::serving(), free_port());
    let till = Till::start(&site, Some(&podman));
    till.root.write("rules", "the vendor's");
    let shop = |rules: &str, containers: &str| {
        till.manifest("shop", &format!("files.'ROOT/rules'.text = '{rules}'\n{containers}"))
    };
    let serving = |page| format!("{}update_lock = true", web(port, page));
    apply(&site, &manifest("shop", &serving("plain")), &["--wait"]).ok();
    apply(&site, &shop("bad", &script("web", "exit 3")), &["--wait"])
        .fails(1, "exited with code 3");
    wait_page(port, "plain");
    till.wait_file("rules", Some("the vendor's"));

    podman.exec("web", "touch /run/fleet/update.lock");
    // It mounts a file that is not there before its `[host]` is.
    let needy = format!(
        "{}\nvolumes = ['ROOT/made:/made']\n[host.files]\n'ROOT/made'.text = ''",
        serving("first")
    );
    apply(&site, &till.manifest("shop", &format!("{needy}\n'ROOT/rules'.text = 'one'")), &[]).ok();
    wait_until("the lock to hold it", || {
        wait_state(&site, &till.id, "shop", "deferred").contains("update lock")
    });
    assert_eq!(till.read("rules").unwrap(), "the vendor's");
    podman.exec("web", "rm /run/fleet/update.lock");
    wait_page(port, "first");
    assert_eq!(till.read("rules").unwrap(), "one");
    site.ctl(&["rollout", "status", "shop"]).ok();

    let running = podman.running("web");
    let failing = shop("two", &serving("second")).replace("[host]", "[host]\nrun = 'false'");
    apply(&site, &failing, &["--wait"]).fails(1, "`run` exited with code 1");
    assert_eq!((podman.running("web"), till.read("rules").unwrap()), (running, "one".into()));
}

#[test]
fn without_a_network_only_a_change_that_its_check_confirms_is_made() {
    let mut site = Site::start();
    let mut till = Till::start(&site, None);
    till.agent.end(Signal::TERM);
    apply(
        &site,
        &till.manifest("a", "confirm = 'check'\ncheck = 'true'\nfiles.'ROOT/a'.text = 'a'"),
        &[],
    )
    .ok();
    apply(&site, &till.manifest("b", "files.'ROOT/b'.text = 'b'"), &[]).ok();
    let file = site.dir.join("update");
    site.ctl(&["export", "--out", &file, "-l", "*"]).ok();
    site.stop_nats(0);
    run(&mut command(AGENT, &["import", &file, "--config", &till.agent.dir.join("config.toml")]))
        .ok();
    till.agent.restart();
    till.agent.wait_log("a: its change to the host is confirmed");
    till.agent.wait_log("b: a change to the host begins only while NATS can be reached");
    assert_eq!((till.read("a").unwrap(), till.read("b")), ("a".into(), None));
    site.start_nats(0);
    till.wait_file("b", Some("b"));
}

#[test]
fn going_back_undoes_the_later_run_and_does_not_repeat_the_earlier() {
    let site = Site::start();
    let till = Till::start(&site, None);
    let version = |name: &str| {
        till.manifest("os", &format!("env.V = '{name}'\nrun = 'echo run $V >> ROOT/log'\nundo = 'echo undo $V >> ROOT/log'\nfiles.'ROOT/file'.text = '{name}'"))
    };
    for name in ["january", "february", "march"] {
        apply(&site, &version(name), &["--wait"]).ok();
    }
    site.ctl(&["rollout", "undo", "os", "--wait"]).ok();
    assert_eq!(till.read("file").unwrap(), "february");
    site.ctl(&["rollout", "undo", "os", "--to-revision", "1", "--wait"]).ok();
    assert_eq!(
        till.read("log").unwrap(),
        "run january\nrun february\nrun march\nundo march\nrun january\n"
    );
}

#[test]
fn a_change_that_fills_the_disk_is_undone_once_and_a_file_that_cannot_be_put_back_is_not_forgotten()
{
    Namespace::new().enter(|| {
        Podman::leave_host();
        let site = Site::start();
        let mut till = Till::start(&site, None);
        till.applier = None;
        till.agent.end(Signal::TERM);
        let (lib, card) = (till.agent.dir.join("lib"), till.root.join("card"));
        sh(&format!("mkdir {card}; mount -t tmpfs -o size=1m none {lib}; mount -t tmpfs none {card}; echo vendor > {card}/file"));
        site.wait_device(&till.id, "stopped", |device| device["status"] == "stopped");
        till.agent.restart();
        site.wait_device(&till.id, "online", |device| device["status"] == "online");
        till.watch();
        let change = |run: &str| till.manifest("big", &format!("run = '{run}'\nundo = 'echo undone >> ROOT/log'\nfiles.'ROOT/card/file'.text = 'new'"));
        apply(&site, &change("cat /dev/zero > /var/lib/filler || true"), &["--wait"]).fails(1, "No space left");
        assert_eq!((till.read("card/file").unwrap(), till.read("log").unwrap()), ("vendor\n".into(), "undone\n".into()));

        sh(&format!("rm {lib}/filler"));
        apply(&site, &change("mount -o remount,bind,ro ROOT/card; false"), &["--wait"]).fails(1, "Undoing it failed too");
        assert_eq!(till.read("card/file").unwrap(), "new");
        // The card is read-only only among that applier's mounts.
        till.applier = None;
        till.watch();
        till.wait_file("card/file", Some("vendor\n"));
        sh(&format!("umount -l {lib} {card}"));
    });
}
