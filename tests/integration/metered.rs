//! `metered = true`: what an idle or flapping link may cost.

use crate::harness::*;

fn metered(config: &str) -> String {
    config.replace("[agent]\n", "[agent]\nmetered = true\n")
}

fn tunnel(hub: &Hub, url: &str) -> String {
    format!("[tunnel]\nurl = {url:?}\nidentity = {:?}\n", hub.identity("a"))
}

#[test]
fn it_slows_the_defaults_and_leaves_what_is_set() {
    let hub = Hub::stopped("127.0.0.1", &[], &[]);
    let set = metered(&config("a", "nats://127.0.0.1", &tunnel(&hub, &hub.url())));
    let unset = examine("check", &set.replace("heartbeat_interval = 1\n", "")).ok();
    assert_has(&unset, "heartbeat_interval = \"10m\"\nmetered = true");
    assert_has(&unset, "ping_interval = \"4m\"");
    assert_has(&examine("check", &set).ok(), "heartbeat_interval = \"1s\"");
}

#[test]
fn a_server_that_keeps_dropping_the_device_gets_a_few_dials_and_then_one_a_half_hour() {
    let mut nats = Nats::start();
    let agent = Agent::start(&metered(&config("a", &nats.url(), "")));
    let is_saving = || agent.log().contains("the link is metered, so the next dial is in");
    let connections = (0..10).take_while(|_| {
        wait_until("a connection, or its absence", || is_saving() || agent.get("/readyz").0 == 200);
        nats.stop();
        agent.wait_condition("nats-unreachable");
        nats.resume();
        !is_saving()
    });
    assert!((4..=7).contains(&connections.count()));
}

#[test]
fn the_gateway_leaves_the_pinging_to_a_metered_device() {
    let mut hub = Hub::stopped("127.0.0.1", &[], &["--ping-interval=1s"]);
    hub.resume();
    let settings = config("a", "nats://127.0.0.1:1", &tunnel(&hub, &hub.url()));
    let frugal = Agent::start(&metered(&settings));
    hub.wait_connected("a");
    frugal.signal(Signal::STOP);
    let usual = hub.device("b", &[]);
    usual.signal(Signal::STOP);
    hub.process().wait_log("it stopped answering");
    assert_has(&hub.ctl(&["get", "tunnels", "-o", "json"]).ok(), "\"a\"");
}

#[test]
fn a_hub_that_answers_while_nats_is_down_counts_as_a_handshake() {
    let mut site = Site::start();
    let agent = site.add("a", &metered(QUICK), &["--via-hub"]);
    site.stop_nats(0);
    agent.wait_log("the link is metered, so the next dial is in");
}

/// The agent tells a pull that cost nothing by these words.
#[test]
fn podman_says_when_it_reached_no_registry() {
    let image = format!("127.0.0.1:{}/app:1", free_port());
    let said = run(&mut Podman::new().command(&["pull", &image])).err;
    assert_has(&said, "pinging container registry");
    assert_has(&said, "dial tcp");
}
