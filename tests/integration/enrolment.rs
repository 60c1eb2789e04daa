//! Join tokens.

use crate::harness::*;
use serde_json::Value;

fn enroll(dir: &Dir, flags: &[&str]) -> Outcome {
    run(command(AGENT, &["enroll", "--config", &dir.join("config.toml")]).args(flags))
}

/// A folder with the config of a device that has yet to enrol.
fn newcomer(site: &Site, id: &str, token: &str) -> Dir {
    let dir = Dir::new();
    dir.write("config.toml", site.joining(id, token));
    dir
}

fn listed(site: &Site, token: &str) -> Value {
    let all = site.ctl(&["token", "list", "-o", "json"]).json();
    assert!(!all.to_string().contains(&token[9..41]));
    all.as_array().unwrap().iter().find(|one| one["id"] == token[..8]).unwrap().clone()
}

#[test]
fn a_device_that_boots_before_the_hub_enrols_by_itself_and_only_once() {
    let mut site = Site::start();
    let token = site.token(&["--label", "site=paris", "--label", "ring=lab"]);
    site.stop(Signal::TERM);
    let config = site.joining("a", &token) + "[labels]\nring = 'own'";
    assert!(!examine("check", &config).ok().contains(&token[9..41]));
    examine("doctor", &config).fails(1, "has not enrolled");
    let mut device = Agent::start(&config);
    assert_eq!(device.wait_condition("enroll-failed").0, 503);
    site.start_hub();
    device.wait_ready();
    let info = site.wait_device("a", "online", |device| device["status"] == "online");
    assert_eq!([&info["labels"]["site"], &info["labels"]["ring"]], ["paris", "own"]);
    assert_has(&site.ctl(&["ping", "a"]).ok(), "signed by admin");
    assert!(!device.log().contains(&token[9..41]));

    // Neither the token nor the hub is needed again.
    site.stop(Signal::TERM);
    device.dir.write(
        "config.toml",
        format!("{QUICK}device_id = 'a'\n[nats]\nurls = 'tls://127.0.0.1:{}'", site.ports[0]),
    );
    device.restart();
    site.wait_device("a", "a new run", |device| device["instance"] != info["instance"]);
    assert_eq!(listed(&site, &token)["status"], "used up");
}

#[test]
fn a_lost_reply_or_a_power_cut_at_any_step_is_safe_to_retry() {
    let site = Site::start();
    let token = site.token(&[]);
    let dir = newcomer(&site, "a", &token);
    assert_has(&enroll(&dir, &[]).ok(), "has enrolled;");
    let (folder, keys) = (dir.join("state/enrolled-a"), dir.read("state/enrolled-a/keys.json"));
    // In the reverse of the order that they are written. With only the keys left, the reply was lost.
    let written = ["receipt.json", "nats.creds", "ca.pem", "identity.pem"];
    for missing in 1..=written.len() {
        written[..missing]
            .iter()
            .for_each(|name| std::fs::remove_file(format!("{folder}/{name}")).unwrap());
        dir.write(&format!("state/enrolled-a/{}.tmp", written[missing - 1]), "half");
        assert_has(&enroll(&dir, &[]).ok(), "has enrolled;");
    }
    dir.write("state/enrolled-a/receipt.json", [0; 100]);
    let _agent = Process::spawn(&mut command(AGENT, &["--config", &dir.join("config.toml")]));
    site.wait_connected("a");
    site.wait_device("a", "online", |device| device["status"] == "online");
    assert_eq!(
        (dir.read("state/enrolled-a/keys.json"), &listed(&site, &token)["used"]),
        (keys, &1.into())
    );
}

#[test]
fn killing_the_hub_or_the_device_midway_never_costs_a_use() {
    let mut site = Site::start();
    let token = site.token(&["--uses", "12"]);
    for round in 0..12 {
        let dir = newcomer(&site, &format!("d{round}"), &token);
        let mut first =
            Process::spawn(&mut command(AGENT, &["enroll", "--config", &dir.join("config.toml")]));
        wait_until("its keys", || {
            std::fs::exists(dir.join(&format!("state/enrolled-d{round}/keys.json"))).unwrap()
        });
        std::thread::sleep(seconds(fastrand::f64() * 0.05));
        if round % 2 == 0 {
            site.stop(Signal::KILL);
            site.start_hub();
        }
        first.end(Signal::KILL);
        enroll(&dir, &[]).ok();
    }
    assert_eq!(listed(&site, &token)["used"], 12);
}

#[test]
fn a_retry_that_overlaps_its_first_try_costs_no_second_use() {
    let site = Site::start();
    let token = site.token(&["--uses", "7"]);
    let first = newcomer(&site, "a", &token);
    enroll(&first, &[]).ok();
    for id in ["b", "c", "d", "e", "f", "g"] {
        let dirs = [(); 8].map(|()| newcomer(&site, id, &token));
        let tries = dirs.each_ref().map(|dir| {
            let keys = first.read("state/enrolled-a/keys.json");
            dir.write(&format!("state/enrolled-{id}/keys.json"), keys);
            Process::spawn(&mut command(AGENT, &["enroll", "--config", &dir.join("config.toml")]))
        });
        tries.into_iter().for_each(|mut one| drop(one.wait().ok()));
    }
    assert_eq!(listed(&site, &token)["used"], 7);
}

#[test]
fn the_use_count_and_each_id_hold_in_a_race_between_two_hubs() {
    let (site, port) = (Site::start(), free_port());
    let state = Dir::new();
    let twin = Process::spawn(&mut site.ctl_command(&[
        "serve",
        "--gateway",
        &format!("127.0.0.1:{port}"),
        "--state-dir",
        &state.join(""),
    ]));
    twin.wait_log("connected to NATS");
    let race = |token: &str, id: &dyn Fn(usize) -> String| {
        let dirs: Vec<Dir> = (0..12).map(|number| newcomer(&site, &id(number), token)).collect();
        dirs.iter().step_by(2).for_each(|dir| {
            _ = dir.write(
                "config.toml",
                dir.read("config.toml").replace(&site.url(), &format!("https://127.0.0.1:{port}")),
            )
        });
        let mut all: Vec<Process> = dirs
            .iter()
            .map(|dir| {
                Process::spawn(&mut command(
                    AGENT,
                    &["enroll", "--config", &dir.join("config.toml")],
                ))
            })
            .collect();
        let outcomes: Vec<Outcome> = all.iter_mut().map(Process::wait).collect();
        assert!(
            outcomes.iter().all(|one| one.code == Some(0) || one.err.contains("refuses")),
            "{outcomes:?}"
        );
        (
            outcomes.iter().filter(|one| one.code == Some(0)).count(),
            listed(&site, token)["used"].clone(),
        )
    };
    assert_eq!(race(&site.token(&["--uses", "3"]), &|number| format!("d{number}")), (3, 3.into()));
    assert_eq!(race(&site.token(&["--uses", "50"]), &|_| "same".into()), (1, 1.into()));
}

#[test]
fn a_token_takes_no_existing_id_unless_it_replaces_that_one() {
    let mut site = Site::start();
    // This one is issued while no server can hear of it.
    site.stop_nats(0);
    site.ctl(&["device", "add", "boxed", "--out", &site.dir.join("boxed")]).ok();
    site.start_nats(0);
    let (old, token) = (site.add("a", QUICK, &[]), site.token(&["--uses", "9"]));
    wait_until("the hub", || site.process().log().matches("connected to NATS").count() == 2);
    for id in ["a", "boxed"] {
        enroll(&newcomer(&site, id, &token), &[]).fails(1, "is taken");
    }
    assert_eq!(listed(&site, &token)["used"], 0);

    site.ctl(&["token", "create", "--replace", "a"]).fails(1, "--yes");
    let replacement = site.token(&["--replace", "a", "--yes"]);
    old.wait_condition("nats-auth-rejected");
    enroll(&newcomer(&site, "a", &token), &[]).fails(1, "is taken");
    enroll(&newcomer(&site, "b", &replacement), &[]).fails(1, "only for the device a");
    let mut new = Agent::start(&site.joining("a", &replacement));
    new.wait_ready();
    old.wait_condition("is revoked");

    // The same card, after it was revoked in turn. A refusal leaves what it had.
    site.ctl(&["device", "revoke", "a"]).ok();
    enroll(&new.dir, &["--again"]).fails(1, "used up");
    assert_has(&enroll(&new.dir, &[]).ok(), "already");
    let file = new.dir.write("token", site.token(&["--replace", "a", "--yes"]) + "\r\n");
    enroll(&new.dir, &["--again", "--url", &site.url(), "--token-file", &file]).ok();
    new.restart();
    new.wait_ready();
}

#[test]
fn a_token_that_is_wrong_revoked_expired_or_for_another_hub_gets_nothing() {
    let (site, elsewhere) = (Site::start(), Site::start());
    let [good, revoked, expired] =
        [site.token(&[]), site.token(&[]), site.token(&["--ttl", "1ms"])];
    site.ctl(&["token", "revoke", &revoked[..8]]).ok();
    site.ctl(&["token", "revoke", "00000000"]).fails(1, "no token");
    let guessed = good.replace(&good[9..41], &"0".repeat(32));
    for (token, why) in [
        (&guessed, "not known"),
        (&revoked, "is revoked"),
        (&expired, "is expired"),
        (&elsewhere.token(&[]), "for another hub, and was not sent"),
    ] {
        enroll(&newcomer(&site, "a", token), &[]).fails(1, why);
    }
    enroll(&newcomer(&site, "a", &good[..100]), &[]).fails(78, "not a whole join token");
    assert_eq!(site.process().log().matches("path=").count(), 3);
    enroll(&newcomer(&site, "a", &good), &[]).ok();
}

#[test]
fn one_written_config_serves_many_devices_and_the_hub_needs_no_signing_key() {
    let (mut site, hub) = (Site::start(), Dir::new());
    site.stop(Signal::TERM);
    let page = include_str!("../../docs/install.md");
    let files = page
        .lines()
        .find_map(|line| line.split_once("sudo cp ")?.1.strip_suffix(" /etc/fleet-hub/)"))
        .unwrap();
    assert!(!files.contains("signing") && !files.contains("operator"), "{files}");
    run(command("cp", &files.split(' ').collect::<Vec<_>>())
        .arg(hub.path())
        .current_dir(site.key("")))
    .ok();
    let serving = Process::spawn(&mut command(
        FLEETCTL,
        &["serve", "--gateway", &format!("127.0.0.1:{}", site.port), "--dir", &hub.join("")],
    ));
    serving.wait_log("connected to NATS");

    site.ctl(&["token", "create", "--allow", "exec"]).fails(1, "--out");
    site.token(&["--uses", "2", "--allow", "exec", "--out", &site.dir.join("image")]);
    let devices = ["a", "b"].map(|id| {
        Agent::start_with(&site.dir.read("image/config.toml"), |dir, _| {
            _ = dir.write("config.d/own.toml", format!("{QUICK}device_id = {id:?}"))
        })
    });
    devices.iter().for_each(Agent::wait_ready);
    site.wait_device("b", "its list", |device| device["allow"][0] == "exec");
    site.ctl(&["device", "revoke", "a"]).ok();
    devices[0].wait_condition("is revoked");
    site.ctl(&["ping", "b"]).ok();
}

#[test]
fn no_mishap_around_enrolling_leaves_a_device_stuck() {
    let mut site = Site::start();
    // Its reply was lost, and the operator has taken it for a dead card.
    let dir = newcomer(&site, "a", &site.token(&[]));
    enroll(&dir, &[]).ok();
    std::fs::remove_file(dir.join("state/enrolled-a/receipt.json")).unwrap();
    dir.write("config.toml", site.joining("a", &site.token(&["--replace", "a"])));
    enroll(&dir, &[]).ok();

    // A bundle's identity would hide the new one, so no use is spent and no config is left.
    let (bundled, token) = (site.add("b", QUICK, &[]), site.token(&["--label", "extra=1"]));
    enroll(&bundled.dir, &["--url", &site.url(), "--token", &token])
        .fails(1, "[enroll] gives the device its identity");
    assert!(!std::fs::exists(bundled.dir.join("config.d/enroll.toml")).unwrap());

    // Its config is broken while it waits, and has no room for the token's label.
    site.stop(Signal::TERM);
    let labels: String = (0..64).map(|number| format!("l{number} = 'x'\n")).collect();
    let device = Agent::start(&format!("{}[labels]\n{labels}", site.joining("c", &token)));
    device.wait_condition("enroll-failed");
    let broken = device.dir.write("config.d/broken.toml", "nonsense");
    device.wait_condition("config-invalid");
    site.start_hub();
    device.wait_log("enrolled");
    std::fs::remove_file(broken).unwrap();
    device.wait_ready();
}

/// Leads to `port` as to a server that has just come back: it drops one connection, and then is slow.
fn swamped(port: u16) -> String {
    let is_first = std::sync::Arc::new(std::sync::atomic::AtomicBool::new(true));
    let own = service(move |near| {
        if is_first.swap(false, std::sync::atomic::Ordering::Relaxed) {
            return Ok(());
        }
        std::thread::sleep(fleet_agent::net::redial::PATIENCE + seconds(2.0));
        let far = std::net::TcpStream::connect(("127.0.0.1", port))?;
        std::thread::scope(|scope| {
            scope.spawn(|| std::io::copy(&mut &near, &mut &far));
            std::io::copy(&mut &far, &mut &near).map(drop)
        })
    });
    format!("https://127.0.0.1:{own}")
}

#[test]
fn enrolment_and_the_tunnel_wait_longer_for_a_hub_that_has_shown_signs_of_life() {
    let site = Site::start();
    let config = site.joining("new", &site.token(&[])).replace(&site.url(), &swamped(site.port));
    let _joining = Agent::start(&config);
    let _tunnel = tunnel_alone(&swamped(site.port), &site.identity("old"), |_| {});
    site.wait_connected("old");
    site.wait_device("new", "online", |device| device["status"] == "online");
}
