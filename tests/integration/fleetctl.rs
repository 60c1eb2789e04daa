use crate::harness::*;
use serde_json::{Value, json};
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;

fn heartbeat(id: &str, labels: Value) -> Value {
    json!({ "device_id": id, "instance": "1", "interval_s": 3600, "state": "running", "labels": labels })
}

/// A server whose streams exist, and a client to play devices with.
fn empty_fleet() -> (Nats, Wire) {
    let nats = Nats::start();
    assert_has(&nats.ctl(&["get", "devices"]).err, "No devices in fleet default");
    let wire = Wire::connect(&nats);
    (nats, wire)
}

fn announce(wire: &mut Wire, beat: &Value) {
    wire.publish(
        &format!("fleet.default.up.info.{}", beat["device_id"].as_str().unwrap()),
        beat.to_string(),
    );
}

fn ids(listing: Outcome) -> Vec<String> {
    let devices = listing.json();
    devices.as_array().unwrap().iter().map(|d| d["device_id"].as_str().unwrap().into()).collect()
}

#[test]
fn selectors_and_fleets_narrow_a_listing() {
    let nats = Nats::start();
    let _agents = [
        ("a", "site = \"paris\"\ntier = \"edge\""),
        ("b", "site = \"paris\""),
        ("c", "site = \"oslo\""),
    ]
    .map(|(id, labels)| Agent::start(&config(id, &nats.url(), &format!("[labels]\n{labels}"))));
    let _other =
        Agent::start(&config("z", &nats.url(), "").replace("[nats]", "fleet = \"shops\"\n[nats]"));
    wait_until("three devices", || nats.devices().len() == 3);

    let select = |selector| ids(nats.ctl(&["get", "devices", "-o", "json", "-l", selector]));
    assert_eq!(select("site=paris,tier in (edge,lab)"), ["a"]);
    assert_eq!(select("!tier,os=linux"), ["b", "c"]);
    assert_eq!(select("site=rome"), [""; 0]);
    nats.ctl(&["get", "devices", "-l", "site in paris"]).fails(2, "expected a list such as (a,b)");
    wait_until("the other fleet", || {
        ids(nats.ctl(&["get", "devices", "-o", "json", "--fleet", "shops"])) == ["z"]
    });

    assert_has(&nats.ctl(&["get", "devices", "a"]).ok(), "site=paris,tier=edge");
    assert_has(&nats.ctl(&["get", "devices", "-o", "wide"]).ok(), env!("CARGO_PKG_VERSION"));
}

/// The server itself does these about once in a thousand starts.
#[test]
fn a_listing_outlives_the_loss_of_each_connections_first_answer() {
    list_with_first_answers(|_| String::new());
}

#[test]
fn a_listing_outlives_a_first_answer_that_nobody_listens() {
    list_with_first_answers(|to| format!("HMSG {to} 16 16\r\nNATS/1.0 503\r\n\r\n\r\n"));
}

/// `instead` gets the subject and the subscription that an answer was for.
fn list_with_first_answers(instead: fn(String) -> String) {
    let (nats, mut wire) = empty_fleet();
    announce(&mut wire, &heartbeat("a", json!({})));
    let (listener, port) = (TcpListener::bind("127.0.0.1:0").unwrap(), nats.port);
    let url = format!("nats://{}", listener.local_addr().unwrap());
    let (lost, losses) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let mut server = TcpStream::connect(("127.0.0.1", port)).unwrap();
            let (mut from, mut to) = (client.try_clone().unwrap(), server.try_clone().unwrap());
            std::thread::spawn(move || std::io::copy(&mut from, &mut to));
            let (mut lost, mut buffer) = (Some(lost.clone()), [0; 65_536]);
            std::thread::spawn(move || {
                while let Ok(length @ 1..) = server.read(&mut buffer) {
                    let mut passed = buffer[..length].to_vec();
                    if let Some(lost) = lost.take_if(|_| passed.starts_with(b"MSG _INBOX")) {
                        let text = String::from_utf8_lossy(&passed);
                        let to: Vec<_> = text.split(' ').skip(1).take(2).collect();
                        passed = instead(to.join(" ")).into();
                        lost.send(()).ok();
                    }
                    drop(client.write_all(&passed));
                }
            });
        }
    });
    let mut listing = nats.ctl_command(&["get", "devices", "-o", "json"]);
    let listed = run(listing.env("NATS_URL", url));
    assert_eq!(listed.err, "");
    assert_eq!(ids(listed), ["a"]);
    assert!(losses.try_iter().count() > 0);
}

#[test]
fn describe_events_and_delete() {
    let (nats, _) = empty_fleet();
    let mut agent = Agent::start(&config("till-07", &nats.url(), "[labels]\nsite = \"paris\""));
    let _other = Agent::start(&config("other", &nats.url(), ""));
    nats.wait_status("till-07", "online");
    nats.wait_status("other", "online");
    agent.end(Signal::TERM).ok();

    let reasons = || {
        let events = nats.ctl(&["get", "events", "--device", "till-07", "-o", "json"]).json();
        Value::from_iter(events.as_array().unwrap().iter().map(|event| event["reason"].clone()))
    };
    wait_until("both events", || reasons() == json!(["agent-started", "agent-stopped"]));
    assert_has(
        nats.ctl(&["get", "events", "--tail", "1"]).ok().lines().nth(1).unwrap(),
        "agent-stopped",
    );
    let description = nats.ctl(&["describe", "device", "till-07"]).ok();
    for part in ["Status:       stopped", "site=paris", "Memory:", "agent-stopped"] {
        assert_has(&description, part);
    }
    nats.ctl(&["describe", "device", "till-7"]).fails(1, "did you mean till-07?");

    nats.ctl(&["delete", "device", "till-07"]).ok();
    assert_eq!(ids(nats.ctl(&["get", "devices", "-o", "json"])), ["other"]);
    assert_eq!(reasons(), json!([]));
    nats.ctl(&["delete", "device", "*"]).fails(2, "not a valid device id");
    assert_has(&nats.ctl(&["delete", "device", "other"]).err, "returns with its next heartbeat");
}

#[test]
fn no_garbage_breaks_a_listing() {
    let (nats, mut wire) = empty_fleet();
    announce(&mut wire, &heartbeat("first", json!({})));
    let forged = heartbeat("first", json!({ "forged": "yes" })).to_string();
    let deep = "[".repeat(50_000);
    let bodies: [&[u8]; 6] =
        [b"", b"null", b"\xff\x00", b"{\"device_id\":7}", deep.as_bytes(), forged.as_bytes()];
    let headers: [&[u8]; 6] = [
        b"NATS/1.0\r\n\xff\xfe: x\r\n\r\n",
        b"NATS/1.0\r\nno colon\r\n\r\n",
        b"HTTP/1.1\r\n\r\n",
        b"NATS/1.0 408 Request Timeout\r\n\r\n",
        b"NATS/1.0 409 Consumer Deleted\r\n\r\n",
        b"NATS/1.0\r\nNats-Rollup: all\r\n\r\n",
    ];
    for kind in ["info", "event"] {
        for (n, (body, header)) in bodies.iter().zip(headers).enumerate() {
            let subject = format!("fleet.default.up.{kind}.junk{n}");
            wire.publish(&subject, body);
            wire.publish_with(subject.as_bytes(), header, body);
        }
        wire.publish_with(
            &[format!("fleet.default.up.{kind}.").as_bytes(), b"\xff"].concat(),
            b"",
            b"{}",
        );
    }
    // Enough to need several batches, and then one more that drops the connection.
    (0..1200).for_each(|n| announce(&mut wire, &heartbeat(&format!("n{n}"), json!({}))));
    wire.publish_with(b"fleet.default.up.info.late", headers[0], b"");
    announce(&mut wire, &heartbeat("last", json!({})));
    wire.publish(
        "fleet.default.up.event.last",
        r#"{"level":"info","reason":"r","message":"good event"}"#,
    );

    assert_eq!(nats.wait_status("last", "online")["labels"], json!({}));
    let devices = nats.devices();
    assert_eq!((devices.len(), &devices[0]["labels"]), (1202, &json!({})));
    assert_has(&nats.ctl(&["get", "devices"]).err, "that no agent could have sent");
    wait_until("the good event", || nats.ctl(&["get", "events"]).ok().contains("good event"));
}

#[test]
fn device_text_never_reaches_the_terminal_raw() {
    const EVIL: &str = "x\x1b]0;t\x07\u{9b}2J\u{202e}\r\nFORGED";
    let (nats, mut wire) = empty_fleet();
    let mut beat = heartbeat("evil", json!({ EVIL: EVIL }));
    beat["agent_version"] = EVIL.into();
    beat["interval_s"] = u32::MAX.into();
    beat["allow"] = json!([EVIL]);
    beat["inventory"] =
        json!({ "hostname": EVIL, "os": EVIL, "model": EVIL, "memory_mib": u64::MAX });
    beat["usage"] = json!({ "uptime_s": u64::MAX, "disk_mib": u64::MAX, "cpu_percent": 1e38 });
    beat["conditions"] = json!([{ "code": EVIL, "message": EVIL }]);
    let event = json!({ "level": "info", "reason": EVIL, "message": EVIL, "age_ms": u64::MAX });
    wire.publish("fleet.default.up.event.evil", event.to_string());
    announce(&mut wire, &beat);
    assert_eq!(nats.wait_status("evil", "online")["agent_version"], EVIL);

    for args in [
        "get devices -o wide",
        "get devices -o json",
        "describe device evil",
        "get events",
        "get events -o json",
    ] {
        let printed = nats.ctl(&Vec::from_iter(args.split(' '))).ok();
        assert_has(&printed, "FORGED");
        assert!(
            printed.chars().all(|c| c == '\n' || c.is_ascii_graphic() || c == ' '),
            "{printed:?}"
        );
        assert!(!printed.lines().any(|line| line.trim().starts_with("FORGED")), "{printed}");
    }
}

#[test]
fn liveness_ignores_the_operators_own_clock() {
    let (nats, mut wire) = empty_fleet();
    announce(&mut wire, &heartbeat("d", json!({})));
    nats.wait_status("d", "online");
    let mut listing = nats.ctl_command(&["get", "devices"]);
    fake_clock(&mut listing, &nats.dir.write("clock", "+400d"));
    assert_has(&run(&mut listing).ok(), "online");
}

#[test]
fn watching_shows_changes_and_silence_and_outlives_a_wiped_server() {
    let (mut nats, _) = empty_fleet();
    let watch = Process::spawn(&mut nats.ctl_command(&["get", "devices", "--watch"]));
    let events = Process::spawn(&mut nats.ctl_command(&["get", "events", "--watch", "-o", "json"]));
    let mut agent = Agent::start(&config("d", &nats.url(), ""));
    watch.wait_stdout("online");
    events.wait_stdout("\"agent-started\"");
    agent.end(Signal::KILL);
    watch.wait_stdout("offline");

    nats.stop();
    watch.wait_log("trying again");
    nats.resume();
    watch.wait_log("connected again");
    nats.wipe();
    let _new = Agent::start(&config("new", &nats.url(), ""));
    watch.wait_stdout("new      online");
    assert_eq!(watch.stdout().matches("DEVICE").count(), 1);
}

#[test]
fn a_saved_context_is_private_and_is_not_sent_to_other_servers() {
    let (nats, home) = (
        Nats::with(&format!("{JETSTREAM}\nauthorization {{ user: u, password: hunter2 }}")),
        Dir::new(),
    );
    let ctl = |args: &[&str]| run(command(FLEETCTL, args).env("HOME", home.path()));
    let url = nats.url();
    ctl(&[
        "context",
        "save",
        "prod",
        "--server",
        &url,
        "--user",
        "u",
        "--password",
        "hunter2",
        "--fleet",
        "shops",
    ])
    .ok();
    assert_has(&ctl(&["get", "devices"]).err, "No devices in fleet shops");
    ctl(&["get", "devices", "--server", &url]).fails(1, "rejected the credentials");

    let file = std::fs::metadata(home.join(".config/fleetctl/contexts/prod.toml")).unwrap();
    assert_eq!(file.permissions().mode() & 0o777, 0o600);
    ctl(&["context", "save", "second", "--server", &url.replace("//", "//u:hunter2@")]).ok();
    assert_eq!(ctl(&["get", "devices", "-o", "json"]).json(), json!([]));
    assert!(
        !(ctl(&["context", "show"]).ok() + &ctl(&["context", "list"]).ok()).contains("hunter2")
    );
    ctl(&["context", "use", "prod"]).ok();
    assert_has(&ctl(&["context", "list"]).ok(), "*         prod");
    ctl(&["context", "delete", "prod"]).ok();
    ctl(&["get", "devices", "--context", "prod"]).fails(1, "no context \"prod\"");
}

#[test]
fn failures_name_their_cause_and_no_password() {
    let ctl = |url: &str, args: &[&str]| run(command(FLEETCTL, args).env("NATS_URL", url));
    let closed = format!("nats://u:hunter2@127.0.0.1:{}", free_port());
    let denying = Nats::with(
        "authorization { users: [{ user: u, password: hunter2, permissions: { publish: none } }] }",
    );
    for (url, cause) in [
        (closed.clone(), "Connection refused"),
        ("http://u:hunter2@127.0.0.1".into(), "starts with nats://"),
        (denying.url().replace("//", "//u:hunter2@"), "Permissions Violation"),
    ] {
        let outcome = ctl(&url, &["get", "devices"]);
        outcome.fails(1, cause);
        assert!(!outcome.err.contains("hunter2"));
    }
    assert!(!ctl(&closed, &["--help"]).ok().contains("hunter2"));
    Nats::with("").ctl(&["get", "events"]).fails(1, "start nats-server with -js");
}

#[test]
fn a_closed_pipe_ends_it_quietly() {
    let (nats, mut wire) = empty_fleet();
    announce(&mut wire, &heartbeat("d", json!({})));
    for args in [
        &["get", "devices", "--watch"][..],
        &["get", "devices", "-o", "json"],
        &["completions", "zsh"],
    ] {
        let (_, writer) = std::io::pipe().unwrap();
        let output = nats.ctl_command(args).stdout(writer).output().unwrap();
        assert_eq!((output.status.code(), output.stderr), (Some(0), vec![]));
    }
}

#[test]
fn bash_completes_commands() {
    let script = format!(
        "source <({FLEETCTL} completions bash); COMP_WORDS=(fleetctl get dev); COMP_CWORD=2; _fleetctl fleetctl dev get; echo ${{COMPREPLY[*]}}"
    );
    assert_eq!(run(&mut command("bash", &["-c", &script])).ok(), "devices\n");
}
