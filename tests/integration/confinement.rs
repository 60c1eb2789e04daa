//! What the holder of one device's credentials, or of a read-only operator's, can and can't do.

use crate::harness::*;
use serde_json::{Value, json};

const STREAMS: [&str; 3] = ["KV_fleet_default", "FLEET_INFO_default", "FLEET_EVENTS_default"];

/// A fleet with a plan, and a secret for each of two devices. `victim` has reported, and stopped.
fn stocked() -> Site {
    let site = Site::start();
    site.add("victim", QUICK, &[]).end(Signal::TERM).ok();
    site.wait_device("victim", "stopped", |device| device["status"] == "stopped");
    site.ctl(&["device", "add", "thief", "--out", &site.dir.join("thief")]).ok();
    for id in ["victim", "thief"] {
        site.ctl(&["secret", "set", "db", "--device", id, &format!("only for {id}")]).ok();
    }
    site.ctl(&[
        "apply",
        "--no-pin",
        "-f",
        &site.dir.write("web.toml", manifest("web", &script("web", "true"))),
    ])
    .ok();
    site
}

fn secret_key(admin: &Login, id: &str) -> String {
    let record: Value =
        serde_json::from_slice(&admin.get(&format!("device.{id}")).payload).unwrap();
    format!("secret.device.{id}.db.{}", record["secrets"]["db"])
}

/// All that is stored, but for the thief's own reports.
fn stored(site: &Site) -> Value {
    let admin = site.admin();
    let counts = STREAMS.map(|stream| {
        let info =
            admin.ask_json(&format!("$JS.API.STREAM.INFO.{stream}"), r#"{"subjects_filter":">"}"#);
        let mut subjects = info["state"]["subjects"].as_object().unwrap().clone();
        subjects.retain(|subject, _| !(subject.contains(".up.") && subject.ends_with(".thief")));
        json!([info["config"], subjects])
    });
    let last = admin.ask_json(
        "$JS.API.STREAM.MSG.GET.FLEET_INFO_default",
        r#"{"last_by_subj":"fleet.default.up.info.victim"}"#,
    );
    let mut keys = site.ctl(&["backup", "-"]).json()["keys"].take();
    keys.as_object_mut().unwrap().remove("expected.thief");
    json!([counts, last["message"], keys])
}

/// Subjects at which one of the server's own messages would do harm.
fn harmful_subjects() -> Vec<String> {
    let calls = STREAMS.iter().flat_map(|stream| {
        ["PURGE", "DELETE"].map(|call| format!("$JS.API.STREAM.{call}.{stream}"))
    });
    let writes = [
        "$KV.fleet_default.plan",
        "$KV.fleet_default.device.victim",
        "fleet.default.up.info.victim",
        "fleet.default.up.event.victim",
    ];
    calls.chain(writes.map(String::from)).collect()
}

#[test]
fn a_device_reads_its_own_secrets_and_commands_and_no_others() {
    let site = stocked();
    let (admin, mut thief) =
        (site.admin(), site.login(&site.dir.join("thief/nats.creds")).unwrap());
    let [own, theirs] = ["thief", "victim"].map(|id| secret_key(&admin, id));
    let loot = admin.get(&theirs);
    assert_eq!(thief.get(&own).payload, admin.get(&own).payload);
    assert_has(&String::from_utf8_lossy(&thief.get("plan").payload), "\"web\"");

    for key in [
        &theirs,
        "device.victim",
        "secret.device.*.db.*",
        "secret.>",
        ">",
        "identity.device.victim",
    ] {
        thief.cannot_publish(&direct_get(key));
    }
    thief.cannot_publish("$JS.API.DIRECT.GET.KV_fleet_default");
    thief.cannot_publish("$JS.API.STREAM.MSG.GET.KV_fleet_default");
    // A permitted subject, with the other's key in the body.
    let (subject, sequence) = (
        format!("$KV.fleet_default.{theirs}"),
        loot.headers
            .as_ref()
            .unwrap()
            .get("Nats-Sequence")
            .unwrap()
            .as_str()
            .parse::<u64>()
            .unwrap(),
    );
    let mut answers = thief.subscribe("_INBOX.thief.loot");
    for body in [
        json!({ "last_by_subj": subject }),
        json!({ "multi_last": [subject] }),
        json!({ "seq": sequence }),
        json!({ "seq": 1, "next_by_subj": subject, "batch": 99 }),
    ] {
        thief.send(&direct_get("plan"), Some("_INBOX.thief.loot"), &[], body.to_string());
        assert_ne!(thief.next(&mut answers).payload, loot.payload);
    }
    assert!(thief.drain(&mut answers).iter().all(|answer| answer.payload != loot.payload));

    for subject in [
        "fleet.default.down.cmd.victim.*",
        "fleet.default.down.cmd.*.*",
        "fleet.default.down.state.>",
        "fleet.default.down.state.device.victim",
        "fleet.default.up.>",
        "_INBOX.victim.>",
        "_INBOX.>",
        ">",
    ] {
        thief.cannot_subscribe(subject);
    }
    let mut commands = thief.subscribe("fleet.default.down.cmd.thief.*");
    ["victim", "thief"]
        .iter()
        .for_each(|id| admin.send(&format!("fleet.default.down.cmd.{id}.1"), None, &[], id));
    assert_eq!(thief.next(&mut commands).payload, "thief");
}

#[test]
fn a_device_writes_its_own_reports_and_changes_nothing_else() {
    let site = stocked();
    let (before, mut thief) =
        (stored(&site), site.login(&site.dir.join("thief/nats.creds")).unwrap());
    for subject in harmful_subjects() {
        thief.cannot_publish(&subject);
        for permitted in [
            &direct_get("plan"),
            &direct_get("spec.none"),
            "fleet.default.up.info.thief",
            "fleet.default.up.event.thief",
        ] {
            thief.send(
                permitted,
                Some(&subject),
                &[],
                if permitted.starts_with('$') { "" } else { "{}" },
            );
        }
    }
    for subject in [
        "fleet.default.up.reply.victim.1",
        "fleet.default.down.state.plan",
        "fleet.default.down.cmd.victim.1",
        "fleet.other.up.info.thief",
        "$SYS.REQ.CLAIMS.UPDATE",
        "$JS.API.CONSUMER.CREATE.KV_fleet_default",
    ] {
        thief.cannot_publish(subject);
    }
    // Together more than either stream holds.
    let large = vec![b' '; 60_000];
    for report in ["info", "event"].map(|kind| format!("fleet.default.up.{kind}.thief")) {
        ["all", "sub"]
            .iter()
            .for_each(|rollup| thief.send(&report, None, &[("Nats-Rollup", rollup)], "{}"));
        (0..4600).for_each(|_| thief.send(&report, None, &[], &large));
    }

    let beat = |id: &str| {
        json!({ "device_id": id, "instance": "x", "interval_s": 60, "state": "running" })
            .to_string()
    };
    ["victim", "thief"]
        .iter()
        .for_each(|id| thief.send("fleet.default.up.info.thief", None, &[], beat(id)));
    site.wait_device("thief", "online", |device| device["status"] == "online");
    site.wait_device("victim", "stopped", |device| device["status"] == "stopped");
    assert_eq!(stored(&site), before);
    for stream in &STREAMS[1..] {
        assert!(
            site.admin().ask_json(&format!("$JS.API.STREAM.INFO.{stream}"), "")["state"]["bytes"]
                .as_u64()
                < Some(13_000_000)
        );
    }
}

#[test]
fn a_device_holds_a_tunnel_but_opens_no_stream() {
    let site = Site::start();
    let target = format!("echo={}", echo_service());
    let [_victim, thief] =
        ["victim", "thief"].map(|id| site.add(id, QUICK, &["--target", &target]));
    let (_forwarder, port) = site.port_forward("thief", "echo");
    assert!(echoes(&visit(port)));
    site.ctl(&["connect", "victim", "echo", "--identity", &thief.dir.join("identity.pem")])
        .fails(1, "needs the role operator");
}

#[test]
fn a_read_only_operator_sees_the_fleet_and_nothing_more() {
    let site = stocked();
    site.ctl(&["operator", "add", "board", "--read-only", "--out", &site.dir.join("board")]).ok();
    let (home, before) = (Dir::new(), stored(&site));
    let ctl = |args: &[&str]| run(command(FLEETCTL, args).env("FLEETCTL_HOME", home.path()));
    ctl(&["context", "import", &site.dir.join("board")]).ok();
    for (args, shows) in [
        ("get devices", "victim"),
        ("get deployments", "web"),
        ("describe deployment web", "busybox"),
        ("describe device victim", "agent-stopped"),
        ("get events", "agent-started"),
        ("get secrets", "db"),
        ("operator list", "read-only"),
    ] {
        assert_has(&ctl(&args.split(' ').collect::<Vec<_>>()).ok(), shows);
    }
    for args in
        ["backup -", "delete deployment web --yes", "label device victim a=b", "ping victim"]
    {
        ctl(&args.split(' ').collect::<Vec<_>>()).fails(1, "read-only");
    }
    ctl(&["connect", "victim", "ssh"]).fails(1, "no gateway");
    assert!(
        std::fs::read_dir(site.dir.join("board"))
            .unwrap()
            .flatten()
            .all(|file| !std::fs::read_to_string(file.path()).unwrap().contains("PRIVATE KEY"))
    );

    let mut board = site.login(&site.dir.join("board/operator.creds")).unwrap();
    let mut overheard = board.subscribe("fleet.default.down.>");
    for subject in [
        &direct_get(&secret_key(&site.admin(), "victim")),
        "$JS.API.STREAM.MSG.GET.KV_fleet_default",
        "view.JS.API.STREAM.MSG.GET.KV_fleet_default",
        "view.JS.API.CONSUMER.CREATE.KV_fleet_default",
    ] {
        board.cannot_publish(subject);
    }
    for subject in harmful_subjects() {
        board.cannot_publish(&subject);
        board.send("view.JS.API.STREAM.INFO.KV_fleet_default", Some(&subject), &[], "");
        for stream in &STREAMS[1..] {
            let push = json!({ "stream_name": stream, "config": { "deliver_subject": subject, "ack_policy": "none" } });
            board.ask(&format!("view.JS.API.CONSUMER.CREATE.{stream}"), push.to_string());
        }
    }
    assert_eq!(stored(&site), before);
    site.ctl(&["secret", "set", "db", "for the fleet"]).ok();
    assert!(board.drain(&mut overheard).is_empty());

    site.ctl(&["operator", "revoke", "board"]).ok();
    ctl(&["get", "devices"]).fails(1, "rejected the credentials");
}
