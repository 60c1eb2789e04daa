//! `fleetctl apply` and its neighbours, as far as they need no containers.

use crate::harness::*;
use fleet_agent::control::bucket::Bucket;
use fleet_agent::control::{Fleet, sweep};
use futures_util::future::try_join_all;
use serde_json::json;
use std::io::{Read, Write};
use std::time::Duration;

fn app(name: &str, selector: &str, more: &str) -> String {
    format!(
        "name = {name:?}\nselector = {selector:?}\n[containers.web]\nimage = {IMAGE:?}\n{more}\n"
    )
}

/// Reports for a device that exists only as its heartbeat.
fn report(nats: &Nats, id: &str, site: &str, more: serde_json::Value) {
    let mut info = json!({ "device_id": id, "instance": "1", "interval_s": 600, "state": "running", "labels": { "site": site } });
    info.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    nats.devices();
    Wire::connect(nats).publish(&format!("fleet.default.up.info.{id}"), info.to_string());
    nats.wait_device(id, "as reported", |listed| listed["labels"]["site"] == site);
}

#[test]
fn a_dry_run_shows_the_difference_and_who_gains_loses_or_refuses() {
    let (nats, dir) = (Nats::start(), Dir::new());
    let apply = |text: String, flags: &[&str]| {
        nats.ctl(&[&["apply", "-f", &dir.write("a.toml", text)], flags].concat())
    };
    report(&nats, "paris-1", "paris", json!({}));
    report(&nats, "oslo-1", "oslo", json!({ "allow": ["privileged"] }));
    report(&nats, "oslo-2", "oslo", json!({}));
    report(&nats, "oslo-3", "oslo", json!({ "no_runtime": true }));
    assert_has(
        &apply(app("web", "site=paris", "env = { A = \"1\" }"), &[]).ok(),
        "deployment web created",
    );
    let before = nats.ctl(&["get", "deployments", "-o", "json"]).json();

    let moved = app("web", "site=oslo", "env = { A = \"2\" }\nprivileged = true");
    let shown = apply(moved.clone(), &["--dry-run"]).ok();
    for line in [
        "-env = { A = \"1\" }\n+env = { A = \"2\" }",
        "1 device (oslo-1) would gain web",
        "1 device (paris-1) would lose web",
        "1 device (oslo-2) would refuse web: not allowed here; add \"privileged\"",
        "web leaves out 1 device with runtime_enabled = false",
    ] {
        assert_has(&shown, line);
    }
    apply(moved.clone(), &[]).fails(
        1,
        "This removes web from 1 device (paris-1).\nerror: nothing was changed; pass --yes",
    );
    assert_eq!(nats.ctl(&["get", "deployments", "-o", "json"]).json(), before);

    let asked = |answer: &str| {
        let line = format!("{FLEETCTL} -s {} apply -f {}", nats.url(), dir.join("a.toml"));
        let answer = std::fs::File::open(dir.write("answer", answer)).unwrap();
        run(command("script", &["-qec", &line, "/dev/null"]).stdin(answer))
    };
    asked("\n").fails(1, "Go ahead? [y/N]");
    assert_has(&asked("y\n").ok(), "deployment web updated");
    apply(moved, &["--wait", "--timeout", "0.3"])
        .fails(1, "web on 2 devices (oslo-1, oslo-2): still waiting when time ran out");
}

#[test]
fn concurrent_applies_all_survive() {
    let (nats, dir) = (Nats::start(), Dir::new());
    let applies = (0..12).map(|number| {
        let file = dir.write(&format!("{number}.toml"), app(&format!("app-{number}"), "*", ""));
        Process::spawn(&mut nats.ctl_command(&["apply", "-f", &file]))
    });
    applies.collect::<Vec<_>>().iter_mut().for_each(|apply| drop(apply.wait().ok()));
    assert_eq!(
        nats.ctl(&["get", "deployments", "-o", "json"]).json().as_array().unwrap().len(),
        12
    );
}

#[test]
fn a_folder_is_applied_whole_or_not_at_all_and_standard_input_works() {
    let (nats, dir) = (Nats::start(), Dir::new());
    dir.write("a.toml", app("a", "*", "files = { \"/app.toml\" = \"settings.toml\" }"));
    dir.write("settings.toml", "colour = 1");
    dir.write("b.toml", app("b", "*", "prots = []"));
    let folder = ["apply", "-f", &dir.join("")];
    nats.ctl(&folder)
        .fails(1, "b.toml:5: containers.web.prots: unknown key; did you mean \"ports\"?");
    assert_has(&nats.ctl(&["get", "deployments"]).err, "No deployments");
    dir.write("b.toml", app("a", "*", ""));
    nats.ctl(&folder).fails(1, "a.toml too; give each its own name");
    dir.write("b.toml", app("b", "*", ""));
    assert_eq!(nats.ctl(&folder).ok().matches("created").count(), 2);

    let piped =
        std::fs::File::open(dir.write("piped", "services:\n  web:\n    image: localhost/a\n"))
            .unwrap();
    assert_has(
        &run(nats.ctl_command(&["apply", "-f", "-", "--name", "c", "-l", "*"]).stdin(piped)).ok(),
        "c created",
    );
    nats.ctl(&["delete", "deployment", "cc"]).fails(1, "did you mean c?");
}

#[test]
fn a_plan_past_its_limit_is_refused_and_the_old_one_stays() {
    let (nats, dir) = (Nats::start(), Dir::new());
    let sites: Vec<String> = (0..60).map(|number| format!("{number:060}")).collect();
    let selector = format!("site in ({})", sites.join(","));
    nats.ctl(&["apply", "-f", &dir.write("first.toml", app("first", &selector, ""))]).ok();
    (0..80).for_each(|number| {
        drop(dir.write(&format!("many/{number}.toml"), app(&format!("a{number}"), &selector, "")))
    });
    nats.ctl(&["apply", "-f", &dir.join("many")])
        .fails(1, "plan is larger than the limit of 256 KiB");
    assert_eq!(nats.ctl(&["get", "deployments", "-o", "json"]).json().as_array().unwrap().len(), 1);
}

#[test]
fn a_sweep_takes_only_what_nothing_points_at_and_only_after_its_grace() {
    let (nats, dir) = (Nats::start(), Dir::new());
    for version in ["one", "two"] {
        nats.ctl(&["secret", "set", "key", version]).ok();
        nats.ctl(&["secret", "set", "key", version, "--device", "a"]).ok();
        nats.ctl(&[
            "apply",
            "-f",
            &dir.write(
                "a.toml",
                app("a", "*", &format!("secrets = [\"key\"]\nuser = {version:?}")),
            ),
        ])
        .ok();
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let bucket = runtime.block_on(async {
        let bucket = Bucket::open(&nats.target("default")).await.unwrap();
        assert_eq!(sweep::sweep(&bucket, sweep::GRACE).await.unwrap(), 0);
        let stale = bucket.read("head").await.unwrap().unwrap();
        bucket.announce().await.unwrap();
        bucket.erase(&stale).await.unwrap();
        assert_eq!(
            sweep::sweep(&bucket, Duration::ZERO).await.unwrap(),
            2,
            "the history spares the old spec"
        );
        bucket
    });
    assert_has(&nats.ctl(&["backup", &dir.join("whole")]).err, "7 keys");
    nats.ctl(&["secret", "delete", "key", "--device", "a"]).ok();
    assert_eq!(nats.ctl(&["secret", "list", "-o", "json"]).json().as_array().unwrap().len(), 1);
    assert_has(&nats.ctl(&["backup", &dir.join("whole")]).err, "6 keys");
    nats.ctl(&["delete", "deployment", "a"]).ok();
    assert_eq!(runtime.block_on(sweep::sweep(&bucket, Duration::ZERO)).unwrap(), 2);
}

/// Debian's registry can't issue tokens itself, so this stands in for one that does, as Docker Hub.
#[test]
fn pinning_fetches_a_token_where_the_registry_asks_for_one() {
    let (nats, dir, port) = (Nats::start(), Dir::new(), free_port());
    let listener = std::net::TcpListener::bind(("127.0.0.1", port)).unwrap();
    let digest = format!("sha256:{}", "5".repeat(64));
    let granted = format!("200 OK\r\nDocker-Content-Digest: {digest}\r\n\r\n");
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let mut buffer = [0; 4096];
            let length = stream.read(&mut buffer).unwrap();
            let request = String::from_utf8_lossy(&buffer[..length]).to_lowercase();
            let asks_for_token = [
                "get /token?",
                "scope=repository%3ateam%2fapp%3apull",
                "service=hub",
                "basic bwu6chc=",
            ];
            let answer = match () {
                () if asks_for_token.iter().all(|part| request.contains(part)) => {
                    "200 OK\r\n\r\n{\"token\":\"t0k\"}".into()
                }
                () if request.starts_with("head /v2/team/app/manifests/1 ")
                    && request.contains("bearer t0k") =>
                {
                    granted.clone()
                }
                () => format!(
                    "401 No\r\nWWW-Authenticate: Bearer realm=\"http://127.0.0.1:{port}/token\",service=\"hub\"\r\n\r\n"
                ),
            };
            let _ = write!(stream, "HTTP/1.0 {answer}");
        }
    });
    nats.ctl(&["secret", "set", "login", "me:pw"]).ok();
    let file = app("a", "*", "registry_secret = \"login\"")
        .replace(IMAGE, &format!("127.0.0.1:{port}/team/app:1"));
    assert_has(
        &nats.ctl(&["apply", "--dry-run", "-f", &dir.write("a.toml", file)]).ok(),
        &format!("team/app:1@{digest}"),
    );
}

#[test]
fn variables_are_free_text_and_labels_are_not() {
    let nats = Nats::start();
    assert_has(
        &nats.ctl(&["var", "set", "unborn", "greeting=a=b \u{1b}[2J", "spare=1"]).err,
        "no device unborn has reported yet",
    );
    nats.ctl(&["var", "unset", "unborn", "spare"]).ok();
    let listed = nats.ctl(&["var", "list", "-o", "json"]).json();
    assert_eq!(
        listed,
        json!([{ "device_id": "unborn", "name": "greeting", "value": "a=b \u{1b}[2J" }])
    );
    assert_has(&nats.ctl(&["var", "list"]).ok(), "a=b \\u{1b}[2J");
    nats.ctl(&["label", "device", "unborn", "site=new york"]).fails(1, "not a valid label value");
    nats.ctl(&["label", "device", "unborn", "device-id=other"]).fails(1, "can't be changed");
    nats.ctl(&["label", "device", "site=paris"]).fails(1, "either by id or with -l");
    let mistake = nats.ctl(&["secret", "set", "key=hunter2"]);
    mistake.fails(1, "give the name alone");
    assert!(!mistake.err.contains("hunter2"));
}

#[test]
fn many_can_be_the_first_to_use_a_fleet_but_a_strangers_stream_is_in_the_way() {
    let nats = Nats::start();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async {
        let mut fleets = Vec::new();
        for _ in 0..8 {
            fleets.push(Fleet::connect(&nats.target("default")).await.unwrap());
        }
        let client = fleets[0].client().clone();
        // With its last stream gone, nats-server 2.10 removes their folder under the next one.
        let bystander = json!({ "name": "bystander", "subjects": ["other.>"] }).to_string();
        client.request("$JS.API.STREAM.CREATE.bystander", bystander.into()).await.unwrap();
        for _ in 0..100 {
            try_join_all(fleets.iter_mut().map(Fleet::create_streams)).await.unwrap();
            for stream in ["KV_fleet", "FLEET_AUDIT", "FLEET_EVENTS", "FLEET_INFO"] {
                let deleted =
                    client.request(format!("$JS.API.STREAM.DELETE.{stream}_default"), "".into());
                assert_has(&String::from_utf8_lossy(&deleted.await.unwrap().payload), "success");
            }
        }
        let stranger = json!({ "name": "stranger", "subjects": ["fleet.>"] }).to_string();
        client.request("$JS.API.STREAM.CREATE.stranger", stranger.into()).await.unwrap();
        assert_has(&fleets[0].create_streams().await.unwrap_err().to_string(), "overlap");
    });
}
