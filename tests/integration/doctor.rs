use crate::harness::*;

#[test]
fn a_healthy_device_passes_and_leaves_no_trace() {
    let nats = Nats::start();
    assert!(nats.devices().is_empty());
    let report = examine("doctor", &config("d", &nats.url(), "")).ok();
    let steps: Vec<&str> =
        report.lines().map(|line| line.split_whitespace().nth(1).unwrap()).collect();
    assert_eq!(steps, ["config", "dns", "tcp", "tls", "clock", "auth", "permissions"]);
    nats.ctl(&["delete", "device", "d"]).fails(1, "no device d");
}

#[test]
fn it_names_the_first_step_that_fails() {
    let nats = Nats::with(
        "authorization { users: [{ user: u, password: p, permissions: { publish: { deny: \">\" } } }] }",
    );
    let login = |login: &str| nats.url().replace("//", &format!("//{login}@"));
    for (url, step) in [
        (format!("127.0.0.1:{}", free_port()), "tcp"),
        (nats.url().replace("nats:", "ws:"), "nats"),
        (login("u:wrong"), "auth"),
        (login("u:p"), "permissions"),
    ] {
        let outcome = examine("doctor", &config("d", &url, ""));
        outcome.fails(1, &format!("FAIL {step}"));
        assert!(outcome.out.lines().last().unwrap().trim().starts_with("fix"), "{outcome:?}");
    }
}

#[test]
fn it_names_dns_and_the_clock() {
    let (nats, dir) = (Nats::with(""), Dir::new());
    let path = dir.write("config.toml", config("d", "nats.test", ""));
    run(&mut command("unshare", &["--net", AGENT, "doctor", "--config", &path]))
        .fails(1, "FAIL dns");

    dir.write("config.toml", config("d", &nats.url(), ""));
    let mut doctor = command(AGENT, &["doctor", "--config", &path]);
    fake_clock(&mut doctor, &dir.write("clock", "@1970-01-02 00:00:00"));
    run(&mut doctor).fails(1, "FAIL clock");
}
