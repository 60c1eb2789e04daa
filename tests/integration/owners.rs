//! A folder in git as the fleet's source: `apply -R --prune --owner`, and `diff`.

use crate::harness::*;
use serde_json::{Value, json};

/// Runs `verb` on the folder `repo`, as the owner `git`.
#[track_caller]
fn sync(rig: &Rig, verb: &str, flags: &[&str]) -> Outcome {
    rig.ctl(
        &[&[verb, "-R", "-f", &rig.dir.join("repo"), "--prune", "--owner", "git"], flags].concat(),
    )
}

fn effects(receipt: &Value) -> String {
    let all = receipt["deployments"].as_array().unwrap().iter();
    Vec::from_iter(all.map(|one| format!("{} {}", one["name"], one["effect"])))
        .join(", ")
        .replace('"', "")
}

/// It rises with any write to the bucket.
fn last_write(nats: &Nats) -> Value {
    nats.login().ask_json("$JS.API.STREAM.INFO.KV_fleet_default", "")["state"]["last_seq"].take()
}

fn idle(name: &str) -> String {
    manifest(name, &(script("a", "exec sleep 999") + "network = 'none'"))
}

#[test]
fn the_fleet_matches_a_folder_all_or_none_and_only_its_owners_deployments_are_pruned() {
    let (rig, port) = (Rig::start(), free_port());
    let _device = rig.device("a", "");
    rig.apply(&idle("by-hand"), &[]).ok();
    rig.apply(&idle("theirs"), &["--owner", "other"]).ok();
    rig.apply(&idle("adopted"), &[]).ok();
    rig.dir.write("repo/adopted.toml", idle("adopted"));
    rig.dir.write("repo/paris/web.toml", manifest("web", &web(port, "one")));
    sync(&rig, "diff", &[]).fails(1, "+name = \"web\"");
    let receipt = sync(&rig, "apply", &["--wait", "-o", "json"]).json();
    assert_eq!(effects(&receipt), "adopted unchanged, web created");
    assert_eq!(receipt["deployments"][1]["states"], json!({ "running": 1 }));
    assert_eq!(http_get(port, "/").unwrap().1, "one");

    let written = last_write(&rig.nats);
    assert_eq!(sync(&rig, "diff", &[]).ok(), "");
    assert_has(&sync(&rig, "apply", &[]).ok(), "deployment web unchanged");

    // A rename, which the old one must make room for.
    rig.dir.write("repo/paris/web.toml", manifest("shop", &web(port, "two")));
    let shown = sync(&rig, "diff", &[]);
    shown.fails(1, "deployment web pruned");
    assert!(shown.out.contains("would lose web") && !shown.out.contains("port 1"), "{}", shown.out);
    sync(&rig, "apply", &[]).fails(1, "pass --yes");
    for (bad, words) in [
        ("name = 'x'".into(), "containers is missing"),
        (idle("theirs"), "theirs belongs to other"),
    ] {
        let file = rig.dir.write("repo/z.toml", bad);
        sync(&rig, "diff", &[]).fails(2, words);
        let refused = sync(&rig, "apply", &["--yes", "-o", "json"]);
        let receipt: Value = serde_json::from_str(&refused.out).unwrap();
        assert_eq!((refused.code, &receipt["ok"]), (Some(1), &json!(false)));
        assert_has(receipt["error"].as_str().unwrap(), words);
        std::fs::remove_file(file).unwrap();
    }
    let empty = rig.dir.write("empty/sub/README.md", "").replace("/sub/README.md", "");
    rig.ctl(&["apply", "-R", "-f", &empty, "--prune", "--owner", "git", "-y"])
        .fails(1, "there is no manifest");
    rig.dir.write("repo/paris/old.toml", manifest("web", &web(port, "one")));
    rig.ctl(&["apply", "-f", &rig.dir.join("repo"), "--prune", "--owner", "git", "-y"])
        .fails(1, "pass -R");
    std::fs::remove_file(rig.dir.join("repo/paris/old.toml")).unwrap();
    assert_eq!(last_write(&rig.nats), written);

    let receipt = sync(&rig, "apply", &["--yes", "--wait", "-o", "json"]).json();
    assert_eq!(effects(&receipt), "adopted unchanged, shop created, web pruned");
    assert_eq!(http_get(port, "/").unwrap().1, "two");

    // What is changed or deleted by hand comes back, and a name that is used anew is no longer its own.
    assert_has(&rig.ctl(&["scale", "shop", "--replicas", "0"]).err, "shop belongs to git");
    rig.ctl(&["delete", "deployment", "adopted", "--yes"]).ok();
    assert_eq!(
        effects(&sync(&rig, "apply", &["-o", "json"]).json()),
        "adopted created, shop updated"
    );
    rig.ctl(&["delete", "deployment", "adopted", "--yes"]).ok();
    rig.apply(&idle("adopted"), &[]).ok();
    std::fs::remove_file(rig.dir.join("repo/adopted.toml")).unwrap();
    assert_eq!(
        effects(&sync(&rig, "apply", &["--yes", "--wait", "-o", "json"]).json()),
        "shop unchanged"
    );
    assert_eq!(rig.ctl(&["get", "deployments", "-o", "json"]).json().as_array().unwrap().len(), 4);
}

#[test]
fn an_owner_retries_nothing_until_its_file_changes_and_a_plain_apply_does() {
    let (rig, registry, port) = (Rig::start(), Registry::start(false), free_port());
    let _device = rig.device("a", "");
    let (tag, _) = registry.push("app:latest", "one");
    let good = manifest(
        "app",
        &format!(
            "[containers.a]\nimage = '{tag}'\nstop_timeout = 0\nports = ['127.0.0.1:{port}:80']"
        ),
    );
    let bad = manifest("app", &script("a", "exit 3"));
    let file = rig.dir.write("repo/app.toml", &good);
    sync(&rig, "apply", &["--wait"]).ok();
    let stays = |effect: &str| {
        let written = last_write(&rig.nats);
        assert_eq!(effects(&sync(&rig, "apply", &["-o", "json"]).json()), format!("app {effect}"));
        sync(&rig, "diff", &[]).ok();
        assert_eq!(last_write(&rig.nats), written);
    };
    registry.push("app:latest", "two");
    stays("unchanged");

    rig.dir.write("repo/app.toml", &bad);
    let receipt: Value =
        serde_json::from_str(&sync(&rig, "apply", &["--wait", "-o", "json"]).out).unwrap();
    assert_eq!(receipt["deployments"][0]["failures"][0]["state"], "rolled-back");
    stays("unchanged");
    assert_has(&rig.ctl(&["apply", "-f", &file]).ok(), "to be tried again");
    stays("unchanged");

    rig.dir.write("repo/app.toml", &good);
    sync(&rig, "apply", &["--wait"]).ok();
    wait_page(port, "two");
    rig.dir.write("repo/app.toml", format!("{bad}[rollout]\nwaves = ['100%']"));
    let receipt: Value = serde_json::from_str(&sync(&rig, "apply", &["-o", "json"]).out).unwrap();
    assert_eq!(receipt["deployments"][0]["rollout"], "halted");
    stays("halted");
    rig.ctl(&["rollout", "restart", "app", "--wait"]).ok();
    stays("halted");
    sync(&rig, "apply", &["--wait"]).fails(1, "is not tried again, since its rollout was halted: ");

    rig.dir.write("repo/app.toml", manifest("app", &web(port, "three")));
    sync(&rig, "apply", &["--stage"]).ok();
    sync(&rig, "apply", &["--wait"]).ok();
    wait_page(port, "three");
    rig.ctl(&["rollout", "undo", "app"]).ok();
    stays("undone");
    wait_page(port, "two");
}

#[test]
fn a_run_that_was_cut_off_before_the_plan_is_made_good_by_the_next() {
    let (nats, dir) = (Nats::start(), Dir::new());
    let apply = |url: &str, file: &str| {
        command(FLEETCTL, &["apply", "-s", url, "-f", &dir.write("a.toml", file), "--owner", "git"])
    };
    run(&mut apply(&nats.url(), &idle("a"))).ok();
    let (plan, claims) = (nats.plan(), nats.login().get("owners").payload);
    let next = idle("a").replace("999", "998");
    let relay = Relay::losing(nats.port, "PUB $KV.fleet_default.plan");
    let cut = Process::spawn(&mut apply(&format!("nats://127.0.0.1:{}", relay.port), &next));
    wait_until("the write of the plan", || relay.dropped() > 0);
    drop(cut);
    assert!(nats.plan() == plan && nats.login().get("owners").payload != claims);
    assert_has(&run(&mut apply(&nats.url(), &next)).ok(), "deployment a updated");
}

#[test]
fn claims_are_signed_and_outlive_a_key_and_a_server_and_a_reader_can_diff() {
    let site = Site::start();
    let as_operator = |name: &str, args: &[&str]| {
        let home = site.dir.join(&format!("{name}-home"));
        run(command(FLEETCTL, &["context", "import", &site.dir.join(name)])
            .env("FLEETCTL_HOME", &home));
        run(command(FLEETCTL, args).env("FLEETCTL_HOME", &home))
    };
    site.ctl(&["operator", "add", "ci", "--out", &site.dir.join("ci")]).ok();
    site.ctl(&["operator", "add", "pr", "--read-only", "--out", &site.dir.join("pr")]).ok();
    let file = site.dir.write("a.toml", idle("a"));
    let [apply, diff] =
        ["apply", "diff"].map(|verb| [verb, "-f", &file, "--owner", "git", "--prune"]);
    as_operator("pr", &diff).fails(1, "deployment a created");
    as_operator("ci", &apply).ok();
    site.ctl(&["operator", "revoke", "ci", "--yes"]).ok();
    as_operator("pr", &diff).ok();

    site.ctl(&["backup", &site.dir.join("backup.json")]).ok();
    let stored = site.admin().get("owners");
    let forged = String::from_utf8_lossy(&stored.payload).replace("\"git\"", "\"thief\"");
    site.admin().put("owners", signature(&stored), forged);
    site.ctl(&diff).fails(2, "owners was altered");
    site.ctl(&["restore", &site.dir.join("backup.json"), "--yes"]).ok();
    site.ctl(&diff).ok();
}

#[test]
fn of_two_equal_runs_at_once_the_loser_leaves_the_winners_claim() {
    let (nats, dir) = (Nats::start(), Dir::new());
    nats.ctl(&["apply", "-f", &dir.write("first.toml", idle("first"))]).ok();
    for name in ["a", "b", "c", "d"] {
        let apply = ["apply", "-f", &dir.write("a.toml", idle(name)), "--owner", "git"];
        let runs = [(); 2].map(|()| Process::spawn(&mut nats.ctl_command(&apply)));
        assert!(runs.map(|mut one| one.wait().code).contains(&Some(0)));
        assert_has(&nats.ctl(&["describe", "deployment", name]).ok(), "Owner:");
    }
}

#[test]
fn the_next_run_takes_up_a_rollout_that_was_left_unless_it_is_paused() {
    let rig = Rig::start();
    let _device = rig.device("a", "");
    let slow = idle("app").replace("probation = 1", "probation = 4");
    rig.dir.write("repo/app.toml", slow + "\n[rollout]\nwaves = ['100%']");
    sync(&rig, "apply", &["--timeout", "0s"]).fails(1, "with no driver");
    rig.ctl(&["rollout", "pause", "app"]).ok();
    sync(&rig, "apply", &["--wait"]).fails(1, "the rollout of app is paused");
    rig.ctl(&["rollout", "resume", "app", "--timeout", "0s"]).fails(1, "with no driver");
    assert_eq!(sync(&rig, "apply", &["-o", "json"]).json()["deployments"][0]["rollout"], "done");

    rig.dir.write("repo/later.toml", idle("later").replace('*', "site=rome"));
    sync(&rig, "apply", &["--wait"]).fails(1, "later runs nowhere yet");
    sync(&rig, "apply", &["--wait"]).ok();
}
