use crate::harness::*;
use std::os::unix::fs::symlink;

#[test]
fn a_mistake_exits_78_from_every_entry_point() {
    let dir = Dir::new();
    let path =
        dir.write("config.toml", config("d", "127.0.0.1:1", "[labels]\nexample.com/rack = 7"));
    for verb in [&[][..], &["check"], &["doctor"]] {
        let outcome = run(command(AGENT, &["--config", &path]).args(verb));
        outcome.fails(78, &format!("{path}:9: "));
        outcome.fails(78, "needs quotes: \"example.com/rack\"");
    }
    run(&mut command(AGENT, &["--config", &dir.join("absent.toml")])).fails(78, "no such file");
}

#[test]
fn check_prints_the_effective_config_and_opens_its_files() {
    let printed = examine("check", include_str!("../fixtures/harmony.toml")).ok();
    for line in
        ["heartbeat_interval = \"30s\"", "nats_pass = \"<hidden>\"", "device-id = \"vm-device-00\""]
    {
        assert_has(&printed, line);
    }
    let missing = config("d", "127.0.0.1:1", "[credentials]\ncreds_file = \"gone.creds\"");
    examine("check", &missing).fails(78, "config.toml:9: credentials.creds_file: ");
}

#[test]
fn a_bad_edit_keeps_the_old_config_until_it_is_mended() {
    let nats = Nats::start();
    let good = config("d", &nats.url(), "[labels]\nsite = \"paris\"");
    let agent = Agent::start(&good);
    nats.wait_status("d", "online");

    for (bad, cause) in [
        (good.replace("\"paris\"", "rome"), "config.toml:9"),
        (String::new(), "nats.urls is missing"),
        (format!("{good}[credentials]\ntoken_file = \"late\""), "token_file"),
    ] {
        agent.dir.write("config.toml", bad);
        let device = nats.wait_device("d", cause, |d| d["conditions"].to_string().contains(cause));
        assert_eq!(codes(&device), ["config-invalid"]);
        assert_eq!(device["labels"]["site"], "paris");
    }
    agent.dir.write("late", "token");
    agent.dir.write("config.d/site.toml", "[labels]\nsite = \"rome\"");
    nats.wait_device("d", "the new label", |d| {
        d["labels"]["site"] == "rome" && codes(d).is_empty()
    });
}

#[test]
fn a_configmaps_symlink_swap_is_noticed() {
    let nats = Nats::start();
    let publish = |dir: &Dir, version: &str| {
        let labels = format!("[labels]\nversion = {version}");
        dir.write(&format!("..{version}/config.toml"), slow_config("pod", &nats.url(), &labels));
        symlink(format!("..{version}"), dir.join("..data_tmp")).unwrap();
        std::fs::rename(dir.join("..data_tmp"), dir.join("..data")).unwrap();
    };
    let agent = Agent::start_with("", |dir, _| {
        publish(dir, "1");
        std::fs::remove_file(dir.join("config.toml")).unwrap();
        symlink("..data/config.toml", dir.join("config.toml")).unwrap();
    });
    nats.wait_device("pod", "version 1", |device| device["labels"]["version"] == "1");
    publish(&agent.dir, "2");
    std::fs::remove_dir_all(agent.dir.join("..1")).unwrap();
    nats.wait_device("pod", "version 2", |device| device["labels"]["version"] == "2");
    assert_eq!(agent.metric("nats_connects_total"), 1.0);
}

#[test]
fn the_id_the_server_and_the_health_port_change_without_a_restart() {
    let (old, new, port, dir) = (Nats::start(), Nats::start(), free_port(), Dir::new());
    let path = dir.write("config.toml", config("before", &old.url(), ""));
    let agent = Process::spawn(&mut command(AGENT, &["--config", &path]));
    old.wait_status("before", "online");
    assert!(!agent.log().contains("health endpoint"), "off unless set");

    dir.write("config.toml", config("after", &old.url(), ""));
    agent.signal(Signal::HUP);
    old.wait_status("before", "stopped");
    old.wait_status("after", "online");

    dir.write(
        "config.toml",
        config("after", &new.url(), &format!("[health]\nlisten = \":{port}\"")),
    );
    new.wait_status("after", "online");
    assert_eq!(wait_for("the endpoint", || http_get(port, "/healthz")).0, 200);
}
