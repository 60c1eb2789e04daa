//! Sending the agent a release, as far as that goes without systemd. `tests/shipped` has the rest.

use crate::harness::upgrade::{REQUEST, device, install, package, wait_request};
use crate::harness::*;
use serde_json::Value;
use std::os::unix::fs::MetadataExt;

fn chunk(hash: &Value) -> String {
    format!("state/default.pi/upgrade/{}", hash.as_str().unwrap())
}

fn chunks(site: &Site) -> Vec<Value> {
    let json = |key: &str| serde_json::from_slice::<Value>(&site.admin().get(key).payload).unwrap();
    let order = json("upgrades")["orders"].as_array().unwrap().last().unwrap().clone();
    let release = order["releases"].as_object().unwrap().values().next().unwrap().clone();
    json(&format!("blob.{}", release.as_str().unwrap()))["chunks"].as_array().unwrap().clone()
}

#[test]
fn a_download_resumes_where_it_broke_and_a_program_that_does_not_run_halts_the_upgrade() {
    let (site, dir) = (Site::start(), Dir::new());
    let (mut agent, _unwilling) = (device(&site, AGENT), site.add("other", QUICK, &[]));
    site.wait_device("other", "online", |device| device["status"] == "online");
    agent.signal(Signal::STOP);
    let mut driver =
        Process::spawn(&mut site.ctl_command(&["upgrade", &package(&dir, "9.0.0"), "-l", "*"]));
    driver.wait_stdout("wave 1/3 (1)");
    assert_has(&driver.log(), "without \"upgrade\" in `allow` under [agent]: 1 device (other)");
    site.ctl(&["backup", &dir.join("backup")]).ok();

    let (all, admin) = (chunks(&site), site.admin());
    let lost = format!(r#"{{"filter":"$KV.fleet_default.blob.{}"}}"#, all[5].as_str().unwrap());
    assert_eq!(admin.ask_json("$JS.API.STREAM.PURGE.KV_fleet_default", lost)["purged"], 1);
    agent.signal(Signal::CONT);
    driver.wait_stdout("1 retrying; pi: a part of the release is not on the server");
    agent.end(Signal::KILL);
    let inodes = |agent: &Agent| {
        all[1..5]
            .iter()
            .map(|hash| std::fs::metadata(agent.dir.join(&chunk(hash))).unwrap().ino())
            .collect::<Vec<_>>()
    };
    let before = inodes(&agent);
    agent.dir.write(&chunk(&all[0]), "worn");
    site.ctl(&["restore", &dir.join("backup")]).ok();
    agent.restart();
    wait_request(&agent);
    assert_eq!(inodes(&agent), before);

    assert_eq!(install(&agent), "");
    let outcome = driver.wait();
    outcome.fails(1, "(pi): rolled-back: 9.0.0 does not run on this device: Exec format error");
    outcome.fails(1, "the rollout of fleet-agent is halted in wave 1/3");
    wait_until("the event", || site.ctl(&["get", "events"]).ok().contains("upgrade-rolled-back"));
    assert!(!std::fs::exists(agent.dir.join("state/default.pi/upgrade")).unwrap());
    assert_has(&site.ctl(&["rollout", "history", "--agent"]).ok(), "halted: pi rolled-back");
}

#[test]
fn the_installer_takes_nothing_on_the_agents_word() {
    let (site, other, dir) = (Site::start(), Site::start(), Dir::new());
    let (agent, stranger) = (device(&site, AGENT), device(&other, AGENT));
    let send = |site: &Site, version| {
        site.ctl(&["upgrade", &package(&dir, version), "-l", "*", "--supersede", "--timeout", "0s"])
            .fails(1, "waits in wave 1/3")
    };
    send(&other, "9.0.0");
    send(&site, "9.0.0");
    let (sound, foreign) = (wait_request(&agent), wait_request(&stranger));
    agent.signal(Signal::STOP);
    let refusal = |request: &Value| {
        agent.dir.write(REQUEST, request.to_string());
        install(&agent)
    };
    let with = |field: &str, part: &str, value: Value| {
        let mut request = sound.clone();
        request[field][part] = value;
        request
    };
    assert_has(&refusal(&foreign), "trust is signed by a key that is not trusted");
    assert_has(&refusal(&with("upgrades", "signature", Value::Null)), "upgrades is not signed");
    assert_has(
        &refusal(&with("upgrades", "signature", foreign["upgrades"]["signature"].clone())),
        "upgrades is signed by a key that is not trusted",
    );
    assert_has(
        &refusal(&with(
            "upgrades",
            "body",
            sound["upgrades"]["body"].as_str().unwrap().replace("9.0.0", "9.0.1").into(),
        )),
        "upgrades was altered",
    );
    assert_has(&refusal(&"nonsense".into()), "damaged");

    let part = chunk(&chunks(&site)[3]);
    std::fs::remove_file(agent.dir.join(&part)).unwrap();
    agent.in_namespace(&format!("mkfifo {part}"));
    assert_has(&refusal(&sound), "does not match its hash");
    agent.dir.write(&part, "tampered");
    assert_has(&refusal(&sound), "does not match its hash");

    agent.signal(Signal::CONT);
    site.wait_device("pi", "online", |device| device["status"] == "online");
    send(&site, "9.1.0");
    wait_until("the next request", || wait_request(&agent)["order"] != sound["order"]);
    assert_eq!(install(&agent), "");
    agent.signal(Signal::STOP);
    assert_has(&refusal(&sound), "upgrades is older than one that this device has seen");
    assert_eq!(
        std::fs::read(agent.dir.join("usr/bin/fleet-agent")).unwrap(),
        std::fs::read(AGENT).unwrap()
    );
}

#[test]
fn nothing_unsigned_is_sent_or_taken_and_a_bad_package_is_named() {
    let (nats, dir) = (Nats::start(), Dir::new());
    let _agent = Agent::start(
        &config("pi", &nats.url(), "").replace("[agent]", "[agent]\nallow = 'upgrade'"),
    );
    nats.wait_status("pi", "online");
    let path = package(&dir, "9.0.0");
    nats.ctl(&["upgrade", &path, "-l", "*"]).fails(1, "devices never take an unsigned upgrade");
    let order = r#"{"v":1,"generation":1,"orders":[{"version":"9.0.0","selector":"*","releases":{},"connect_within":"1m","probation":"1m",
        "course":{"id":1,"state":"done","policy":{},"gates":[{"wave":0,"generation":1,"opened":0}]}}]}"#;
    Wire::connect(&nats).publish("$KV.fleet_default.upgrades", order);
    let status =
        nats.wait_device("pi", "a refusal", |device| device["upgrade"]["state"] == "refused");
    assert_has(status["upgrade"]["reason"].as_str().unwrap(), "must be signed");

    let whole = std::fs::read(&path).unwrap();
    for cut in [0, 1000, whole.len() - 4] {
        std::fs::write(&path, &whole[..cut]).unwrap();
        nats.ctl(&["upgrade", &path, "-l", "*"]).fails(1, ".tar.gz: it is damaged");
    }
}
