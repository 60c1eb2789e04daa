use crate::harness::*;

const ALWAYS: std::ops::Range<i32> = 2020..2120;

fn trusting(pki: &Pki) -> String {
    format!("[nats.tls]\nca = {:?}\n", pki.ca())
}

#[test]
fn mutual_tls_with_a_rotated_certificate() {
    let pki = Pki::new();
    let nats = Nats::with(&format!("{JETSTREAM}\n{}", pki.server_block(ALWAYS, true)));
    let url = nats.url().replace("nats:", "tls:");
    let expired = pki.issue("device", 2020..2021);
    let agent = Agent::start(&config("d", &url, &format!("{}cert = {expired:?}", trusting(&pki))));
    assert_has(&agent.wait_condition("nats-tls-failed").1, "wants a valid client certificate");

    let renewed = std::fs::read_to_string(pki.issue("renewed", ALWAYS)).unwrap();
    let pem = pki.dir.write("device.pem", pki.dir.read("ca.pem") + &renewed);
    agent.wait_ready();
    let args = ["get", "devices", "--tls-ca", &pki.ca(), "--tls-cert", &pem];
    wait_until("the device", || nats.ctl(&args).ok().contains("online"));
}

#[test]
fn websockets_plain_and_secure() {
    let pki = Pki::new();
    for (scheme, server, client) in [
        ("ws", "no_tls: true".into(), String::new()),
        ("wss", pki.server_block(ALWAYS, false), trusting(&pki)),
    ] {
        let port = free_port();
        let nats = Nats::with(&format!("websocket {{ listen: \"127.0.0.1:{port}\", {server} }}"));
        let mut wire = Wire::subscribe(&nats, "fleet.default.up.info.d");
        let mut agent =
            Agent::start(&config("d", &format!("{scheme}://127.0.0.1:{port}"), &client));
        assert_eq!(wire.next()["state"], "running");
        agent.end(Signal::TERM).ok();
        wire.next_where(|beat| beat["state"] == "stopping");
    }
}

#[test]
fn the_systems_authorities_apply_when_a_plain_url_meets_a_tls_server() {
    let pki = Pki::new();
    let nats = Nats::with(&pki.server_block(ALWAYS, false));
    let config = config("d", &nats.url(), "");
    Agent::start(&config).wait_condition("not from a trusted authority");
    Agent::start_with(&config, |_, command| _ = command.env("SSL_CERT_FILE", pki.ca()))
        .wait_ready();
}

#[test]
fn a_damaged_file_among_the_systems_authorities_locks_no_device_out() {
    let pki = Pki::new();
    let nats = Nats::with(&pki.server_block(ALWAYS, false));
    pki.dir.write("a-damaged.pem", "-----BEGIN CERTIFICATE-----\n!");
    let (own, system) = (trusting(&pki), String::new());
    for settings in [own, system] {
        let config = config("d", &nats.url(), &settings);
        Agent::start_with(&config, |_, command| _ = command.env("SSL_CERT_DIR", pki.dir.path()))
            .wait_ready();
    }
}

#[test]
fn a_server_that_cant_prove_itself_is_refused() {
    let pki = Pki::new();
    let (good, plain) = (Nats::with(&pki.server_block(ALWAYS, false)), Nats::with(""));
    let expired = Nats::with(&pki.server_block(2020..2021, false));
    for (url, settings, cause) in [
        (good.url(), trusting(&Pki::new()), "not from a trusted authority"),
        (good.url().replace("127.0.0.1", "localhost"), trusting(&pki), "not valid for"),
        (expired.url(), trusting(&pki), "expired at 2021-01-01"),
        (plain.url(), trusting(&pki), "does not offer TLS"),
        (plain.url().replace("nats:", "tls:"), String::new(), "does not offer TLS"),
    ] {
        let outcome = examine("doctor", &config("d", &url, &settings));
        outcome.fails(1, "FAIL tls");
        outcome.fails(1, cause);
    }
}

fn agent_in_1970(config: &str) -> Agent {
    Agent::start_with(config, |dir, command| {
        fake_clock(command, &dir.write("clock", "@1970-01-02 00:00:00"))
    })
}

#[test]
fn a_device_in_1970_connects_and_counts_as_online() {
    let pki = Pki::new();
    let nats = Nats::with(&format!("{JETSTREAM}\n{}", pki.server_block(ALWAYS, false)));
    let agent = agent_in_1970(&config("d", &nats.url(), &trusting(&pki)));
    wait_until("the device, with its condition", || {
        let listing = nats.ctl(&["get", "devices", "--tls-ca", &pki.ca()]).ok();
        listing.contains("online") && listing.contains("clock-behind")
    });
    agent.dir.write("clock", "+0");
    agent.wait_cleared("clock-behind");
}

#[test]
fn a_certificate_from_the_devices_future_names_the_clock_until_it_is_stepped() {
    let pki = Pki::new();
    let nats = Nats::with(&pki.server_block(2100..2120, false));
    let agent = agent_in_1970(&config("d", &nats.url(), &trusting(&pki)));
    assert_has(&agent.wait_condition("nats-tls-failed").1, "clock is before 2100-01-01");
    agent.dir.write("clock", "@2101-01-01 00:00:00");
    agent.wait_ready();

    let own = format!("{}cert = {:?}", trusting(&pki), pki.issue("device", 2101..2120));
    agent_in_1970(&config("e", &nats.url(), &own)).wait_ready();
}
