//! Logs that outlive their container.

use super::*;

#[test]
fn the_last_lines_of_a_container_that_died_outlast_its_rollback_and_the_agent() {
    let (rig, port) = (Rig::start(), free_port());
    let mut device = rig.device("a", "");
    rig.deploy(&manifest("shop", &web(port, "good")));
    rig.ctl(&["logs", &device.id, "shop", "--previous"])
        .fails(0, "no container of shop has died here");
    rig.apply(
        &manifest("shop", &script("web", "seq 500; echo no database >&2; exit 3")),
        &["--wait"],
    )
    .fails(1, "code 3");
    wait_page(port, "good");
    device.restart();
    device.wait_ready();
    let previous = wait_for("an answer", || {
        Some(rig.ctl(&["logs", &device.id, "shop", "--previous"]).out).filter(|out| !out.is_empty())
    });
    assert_eq!(previous.lines().count(), 201);
    for words in ["\n400\n401\n", "no database\n", "\nfleet-agent: web exited with code 3, at 20"] {
        assert_has(&previous, words);
    }
    assert_eq!(
        rig.ctl(&["logs", "-l", "*", "shop/web", "-p", "--tail", "2"]).ok().lines().count(),
        3
    );
    rig.ctl(&["delete", "deployment", "shop", "--yes", "--wait"]).ok();
    wait_until("them to go with the deployment", || {
        !std::path::Path::new(&device.state("previous/shop")).exists()
    });
}

#[test]
fn last_lines_that_were_written_in_pieces_are_whole_in_a_short_log_and_a_long_one() {
    let rig = Rig::start();
    let device = rig.device("a", "");
    for (name, before) in [("short", 0), ("long", 50_000)] {
        let pieces =
            "for piece in pan ic: ' no' ' database'; do printf \"$piece\"; sleep 0.1; done";
        let crash = script("web", &format!("seq {before}; {pieces}; echo; exit 3"));
        rig.apply(&manifest(name, &crash), &[]).ok();
        rig.wait_reason(&device, name, "panic: no database");
    }
}

#[test]
fn kept_logs_catch_up_after_an_outage_lose_and_repeat_nothing_and_are_read_while_the_device_is_offline()
 {
    let rig = Rig::start();
    let (mut device, relay) = rig.relayed_device("a", "");
    let counter = |last: &str| {
        script(
            "app",
            &format!(
                "n=0; until [ -e /stop ]; do echo $((n += 1)); sleep 0.02; done; echo {last}; exec sleep 999"
            ),
        )
    };
    rig.deploy(&manifest("quiet", &script("other", "echo unkept; exec sleep 999")));
    rig.deploy(&manifest("shop", &format!("keep_logs = true\n{}", counter("the end"))));
    let id = device.id.clone();
    let kept = |name: &str| rig.ctl(&["logs", &id, name, "--kept"]);
    wait_until("some lines", || kept("shop").out.contains("\n5\n"));
    relay.go_silent();
    rig.nats.wait_status(&id, "offline");
    let before = kept("shop").ok().lines().count();
    relay.heal();
    wait_until("the backlog", || kept("shop").out.lines().count() > before + 50);
    // It sends the whole log again.
    device.restart();
    rig.podman.exec("app", "touch /stop");
    wait_until("the last line", || kept("shop").out.ends_with("the end\n"));
    let whole = rig.ctl(&["logs", &id, "shop"]).ok();

    rig.apply(
        &manifest(
            "shop",
            &format!("keep_logs = true\n{}", script("app", "printf 'last words'; exit 3")),
        ),
        &["--wait"],
    )
    .fails(1, "code 3");
    wait_until("a rolled-back version's line", || kept("shop").out.contains("last words\n"));
    device.end(Signal::TERM);
    rig.nats.wait_status(&id, "stopped");
    let offline = rig.ctl(&["logs", &id, "shop"]);
    assert_has(&offline.err, "the lines that the server keeps");
    assert!(offline.out.starts_with(&whole), "{}", offline.out);
    assert!(
        rig.ctl(&["logs", "-l", "*", "shop", "--tail", "1", "--timestamps"])
            .ok()
            .starts_with(&format!("[{id} app] 20"))
    );
    kept("quiet").fails(1, "the server keeps no line of quiet");
    rig.ctl(&["logs", &id, "quiet"]).fails(1, "is stopped");
}

#[test]
fn a_flood_is_counted_and_one_device_can_neither_push_out_nor_read_anothers_logs() {
    let (site, podman) = (Site::start(), Podman::serving());
    let (id, _agent) = site.runner(&podman, "a", "", &[]);
    let noisy = site.add("noisy", QUICK, &[]);
    apply(
        &site,
        &manifest(
            "shop",
            &format!(
                "keep_logs = {{ rate = '100' }}\n{}",
                script("app", "seq 20000; exec sleep 999")
            ),
        ),
        &["--wait"],
    )
    .ok();
    let kept = || site.ctl(&["logs", &id, "shop", "--kept"]).out;
    let accounted = |lines: &str| -> u32 {
        lines
            .lines()
            .map(|line| {
                line.strip_prefix("fleet-agent: ")
                    .map_or(1, |note| note.split(' ').next().unwrap().parse().unwrap())
            })
            .sum()
    };
    let before = wait_for("each line to be kept or counted", || {
        Some(kept()).filter(|lines| accounted(lines) == 20_000)
    });
    assert!(
        before.starts_with("1\n2\n") && before.lines().count() < 4000,
        "{}",
        before.lines().count()
    );
    site.wait_audited(json!({ "action": "logs", "operator": "admin", "detail": "shop, as kept" }));

    let mut other = site.login(&noisy.dir.join("nats.creds")).unwrap();
    (0..4200).for_each(|_| drop(other.ask("fleet.default.up.log.noisy", "x")));
    let stream = site
        .admin()
        .ask_json("$JS.API.STREAM.INFO.FLEET_LOGS_default", r#"{"subjects_filter":">"}"#);
    assert_eq!(stream["state"]["subjects"]["fleet.default.up.log.noisy"], 4096);
    assert_eq!(kept(), before);
    other.cannot_publish(&format!("fleet.default.up.log.{id}"));
    other.cannot_subscribe(&format!("fleet.default.up.log.{id}"));
    other.cannot_publish("$JS.API.STREAM.MSG.GET.FLEET_LOGS_default");
    site.operator("vic", "--role viewer").ctl(&format!("logs {id} shop --kept")).fails(1, "viewer");
}
