use crate::harness::*;

#[test]
fn an_agent_that_starts_before_dns_and_the_server_connects_unaided() {
    let mut nats = Nats::stopped(JETSTREAM);
    let only_hosts = "echo 'hosts: files' > nsswitch; : > hosts
        mount --bind nsswitch /etc/nsswitch.conf; mount --bind hosts /etc/hosts";
    let url = format!("nats://nats.test:{}", nats.port);
    let agent = Agent::start_in_namespace(&config("early", &url, ""), only_hosts);
    assert_has(&agent.wait_condition("DNS").1, "nats-unreachable");
    agent.in_namespace("echo '127.0.0.1 nats.test' >> hosts");
    agent.wait_condition("refused");
    nats.resume();
    nats.wait_status("early", "online");
    assert_eq!(agent.log().matches("Connection refused").count(), 1, "retries are not logged");
}

#[test]
fn a_server_that_is_slow_after_its_restart_is_waited_for() {
    let mut nats = Nats::stopped("");
    let agent = Agent::start(&config("d", &nats.url(), ""));
    agent.wait_condition("refused");
    agent.signal(Signal::STOP);
    nats.resume();
    // Its connections queue up, as they do behind a whole fleet's.
    nats.signal(Signal::STOP);
    agent.signal(Signal::CONT);
    let port = format!(":{}", nats.port);
    wait_until("a dial", || {
        !run(&mut command("ss", &["-tnH", "dport", "=", &port])).ok().is_empty()
    });
    let failures = agent.metric("nats_connect_failures_total");
    std::thread::sleep(fleet_agent::net::redial::PATIENCE.mul_f32(1.2));
    nats.signal(Signal::CONT);
    agent.wait_ready();
    assert_eq!(agent.metric("nats_connect_failures_total"), failures);
}

#[test]
fn it_fails_over_between_urls() {
    let mut servers = [Nats::with(""), Nats::with("")];
    let urls =
        format!("{},nats://127.0.0.1:{},{}", servers[0].url(), free_port(), servers[1].url());
    let agent = Agent::start(&config("d", &urls, ""));
    agent.wait_log("connected to");
    let used = usize::from(agent.log().contains(&format!("connected to {}", servers[1].url())));
    let mut other = Wire::subscribe(&servers[1 - used], "fleet.default.up.info.d");
    servers[used].stop();
    assert_eq!(other.next()["state"], "running");
}

#[test]
fn a_silent_link_is_noticed_and_no_backlog_follows() {
    let nats = Nats::start();
    let relay = Relay::to(nats.port);
    let url = format!("nats://127.0.0.1:{}", relay.port);
    let agent = Agent::start(&config("d", &url, "[labels]\nera = \"before\""));
    nats.wait_status("d", "online");

    relay.go_silent();
    assert_eq!(agent.wait_condition("nats-unreachable").0, 503);
    nats.wait_status("d", "offline");
    agent.dir.write("config.toml", config("d", &url, "[labels]\nera = \"after\""));
    agent.wait_log("config-reloaded");
    let mut wire = Wire::subscribe(&nats, "fleet.default.up.info.d");
    relay.heal();
    assert_eq!(wire.next()["labels"]["era"], "after");
    wait_until("the outage as an event", || {
        nats.ctl(&["get", "events"]).ok().contains("the connection was lost")
    });
}

#[test]
fn each_outage_costs_one_connection_and_leaks_nothing() {
    let mut nats = Nats::with("");
    let agent = Agent::start(&config("d", &nats.url(), ""));
    let descriptors = || std::fs::read_dir(format!("/proc/{}/fd", agent.pid())).unwrap().count();
    agent.wait_ready();
    let before = descriptors();
    for round in 2..5 {
        nats.stop();
        nats.resume();
        wait_until("a new connection", || agent.metric("nats_connects_total") == f64::from(round));
    }
    wait_until("descriptors to return", || descriptors() <= before);
}

#[test]
fn a_stop_while_offline_is_clean() {
    let nats = Nats::with("");
    let relay = Relay::to(nats.port);
    relay.go_silent();
    let mut agent = Agent::start(&config("d", &format!("127.0.0.1:{}", relay.port), ""));
    wait_until("a hanging attempt", || relay.connections() == 1);
    agent.end(Signal::TERM).ok();
}

#[test]
fn refused_heartbeats_make_it_unready_until_they_are_allowed() {
    let users = |denied: &str| {
        format!(
            "authorization {{ users: [{{ user: u, password: p, permissions: {{ publish: {{ deny: {denied:?} }} }} }}] }}"
        )
    };
    let nats = Nats::with(&users("fleet.*.up.info.*"));
    let agent = Agent::start(&config("d", &nats.url().replace("//", "//u:p@"), ""));
    let (status, body) = agent.wait_condition("nats-permission-denied");
    assert_eq!(status, 503);
    assert_has(&body, "fleet.default.up.info.d");
    nats.configure(&users("fleet.*.up.event.*"));
    agent.wait_cleared("nats-permission-denied");
    assert_eq!(agent.wait_condition("warning nats-permission-limited").0, 200);
}
