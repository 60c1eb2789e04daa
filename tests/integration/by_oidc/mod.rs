//! Devices that log in by OIDC, with a real provider and each kind of nats-server. `make test-oidc` runs these.

mod provider;

use crate::harness::*;
use provider::*;
use serde_json::{Value, json};

/// Debian 13 has nats-server 2.10, and unstable a later one.
fn server(release: &str) -> String {
    sh(&format!("find {TOOLS}/nats-{release} -type f -name nats-server -path '*bin/*'"))
        .trim()
        .into()
}

fn restart_nats(site: &mut Site) {
    (0..site.ports.len()).for_each(|node| site.stop_nats(node));
    (0..site.ports.len()).for_each(|node| site.start_nats(node));
    wait_until("JetStream", || site.ctl(&["token", "list"]).code == Some(0));
}

fn enable(site: &Site, provider: &Provider, flags: &str) -> Outcome {
    let words = format!(
        "oidc enable --issuer {} --issuer-ca {} {flags}",
        provider.url(),
        provider.pki.ca()
    );
    site.ctl(&Vec::from_iter(words.split(' ')))
}

/// Gives what `oidc enable` said.
fn set_up(site: &mut Site, release: &str, provider: &Provider, flags: &str) -> String {
    site.program = server(release);
    restart_nats(site);
    let said = enable(site, provider, flags).ok();
    site.stop(Signal::TERM);
    restart_nats(site);
    site.start_hub();
    site.process().wait_log("answering for devices");
    said
}

fn zitadel(provider: &Provider) -> Site {
    let mut site = Site::start();
    set_up(&mut site, "sid", provider, &format!("--type zitadel-jwt --audience {PROJECT}"));
    site
}

/// Harmony's config, which says nothing of authorities, with the key file of `client`.
fn harmony(site: &Site, provider: &Provider, id: &str, client: &str) -> String {
    format!(
        "[agent]\ndevice_id = {id:?}\nruntime_enabled = false\n\n[credentials]\ntype = \"zitadel-jwt\"\nkey_path = {:?}\n\
         oidc_issuer_url = {:?}\naudience = {PROJECT:?}\n\n[nats]\nurls = [\"nats://127.0.0.1:{}\"]\n\n[labels]\ne2e = \"true\"\n",
        provider.pki.dir.join(&format!("{client}.json")),
        provider.url(),
        site.ports[0]
    )
}

/// Stands for the system's authorities.
fn roots(site: &Site, provider: &Provider) -> String {
    site.dir.write("roots.pem", site.dir.read("keys/ca.pem") + &provider.pki.dir.read("ca.pem"))
}

fn start(site: &Site, provider: &Provider, config: &str, clock: Option<&str>) -> Agent {
    Agent::start_with(config, |dir, launch| {
        launch
            .env("SSL_CERT_FILE", roots(site, provider))
            .env("FLEET_AGENT_STATE_DIR", dir.join("state"));
        clock.into_iter().for_each(|at| fake_clock(launch, &dir.write("clock", at)));
    })
}

fn doctor(site: &Site, provider: &Provider, config: &str) -> (Option<i32>, String) {
    let mut doctor =
        command(AGENT, &["doctor", "--config", &site.dir.write("doctor.toml", config)]);
    let outcome = run(doctor.env("SSL_CERT_FILE", roots(site, provider)));
    (outcome.code, outcome.out + &outcome.err)
}

fn online(device: &Value) -> bool {
    device["status"] == "online"
}

#[test]
fn harmonys_config_logs_in_and_renews_its_token_by_any_clock() {
    let users =
        ["early", "late"].map(|id| (format!("device-{id}"), service_user(id, PROJECT, "device")));
    let provider = Provider::start(Value::from_iter(users), 8);
    let site = zitadel(&provider);
    let agents = [("early", "@1970-01-02 00:00:00"), ("late", "+1500d")].map(|(id, clock)| {
        start(
            &site,
            &provider,
            &harmony(&site, &provider, id, &format!("device-{id}")),
            Some(clock),
        )
    });
    for (id, agent) in ["early", "late"].iter().zip(&agents) {
        assert_eq!(site.wait_device(id, "online", online)["labels"]["e2e"], "true");
        wait_until("more than a token's life", || agent.metric("nats_connects_total") >= 4.0);
        // Each connection was made before the last one ended.
        assert!(!agent.log().contains("the connection was lost"), "{}", agent.log());
    }
    site.ctl(&["label", "device", "late", "ring=lab"]).ok();
    site.wait_device("late", "its label", |one| one["labels"]["ring"] == "lab");
    let rows =
        site.wait_audited(json!({ "action": "enrol", "devices": ["early"], "signature": "valid" }));
    assert_eq!(rows.iter().filter(|row| row["action"] == "enrol").count(), 2);
}

#[test]
fn doctor_names_what_is_wrong_with_a_key_or_a_token() {
    let mut clients = json!({
        "device-good": service_user("1", PROJECT, "device"),
        "device-guest": service_user("2", PROJECT, "guest"),
        "device-foreign": service_user("3", "2718", "device"),
        "device-opaque": service_user("4", PROJECT, "device"),
        "device-issued": service_user("5", PROJECT, "device"),
        "device-a.b": service_user("6", PROJECT, "device"),
    });
    clients["device-opaque"]["opaque"] = true.into();
    let provider = Provider::start(clients, 600);
    let mut site = zitadel(&provider);
    site.identity("issued");
    let key = |client: &str| {
        serde_json::from_str::<Value>(&provider.pki.dir.read(&format!("{client}.json"))).unwrap()
    };
    let mut stale = key("device-good");
    stale["key"] = key("device-guest")["key"].take();
    provider.pki.dir.write("stale.json", stale.to_string());
    provider.pki.dir.write("nonsense.json", "{}");
    let own = |id: &str| harmony(&site, &provider, id, &format!("device-{id}"));
    let good = own("good");
    let (code, said) = doctor(&site, &provider, &good);
    assert_eq!(code, Some(0), "{said}");
    assert_has(&said, "without [trust] root_keys");
    for (config, cause) in [
        (
            harmony(&site, &provider, "good", "stale"),
            "refuses this device's key or secret (invalid_grant",
        ),
        (harmony(&site, &provider, "good", "nonsense"), "not a Zitadel service user's key"),
        (good.replace(PROJECT_LINE, "audience = \"2718\""), "its audience is \"2718\", not 3141"),
        (own("guest"), "it lacks the role device"),
        // Its audience is the fleet's, since anyone can ask for that.
        (own("foreign"), "it lacks the role device"),
        (own("opaque"), "access token type to JWT"),
        (own("issued"), "was issued another way"),
        (harmony(&site, &provider, "other", "device-good"), "it is for the device good"),
        (harmony(&site, &provider, "a", "device-a.b"), "is not a valid device id"),
    ] {
        let (code, said) = doctor(&site, &provider, &config);
        assert_has(&said, cause);
        assert_ne!(code, Some(0));
    }
    assert_eq!(site.ctl(&["get", "devices", "-o", "json"]).json(), json!([]));
    site.stop(Signal::TERM);
    assert_has(&doctor(&site, &provider, &good).1, "hub is up");
}

const PROJECT_LINE: &str = "audience = \"3141\"";

fn client_config(site: &Site, provider: &Provider, id: &str, more: &str) -> String {
    let urls = Vec::from_iter(site.ports.iter().map(|port| format!("tls://127.0.0.1:{port}")));
    format!(
        "[nats]\nurls = {urls:?}\ntls.ca = {:?}\n[credentials]\ntype = 'oidc'\noidc_issuer_url = {:?}\noidc_ca = {:?}\n\
         client_id = 'client-{id}'\nclient_secret = 's3:cr t&+'\nresource = {RESOURCE:?}\n{more}\n\
         [trust]\nroot_keys = [{:?}]\n{QUICK}device_id = {id:?}\n",
        site.key("ca.pem"),
        provider.url(),
        provider.pki.ca(),
        site.dir.read("keys/root.pub").trim(),
    )
}

const OWN_CLAIMS: &str = "--type oidc --audience urn:example:fleet --id-claim serial --role-claim realm.roles --role till";

fn client(id: &str) -> Value {
    // Far more than the server takes in a login by default.
    let claims =
        json!({ "serial": id, "realm": { "roles": ["till"] }, "groups": "x".repeat(6000) });
    json!({ format!("client-{id}"): { "secret": "s3:cr t&+", "claims": claims } })
}

#[test]
fn on_2_10_it_takes_a_sentinel_and_workloads_outlive_an_outage_and_a_change_of_keys() {
    let (podman, port) = (Podman::serving(), free_port());
    let id = &format!("till-{}", podman.mark);
    let (mut provider, mut site) = (Provider::start(client(id), 6), Site::start());
    assert_has(&set_up(&mut site, "trixie", &provider, OWN_CLAIMS), "as sentinel_file");
    assert_has(
        &doctor(&site, &provider, &client_config(&site, &provider, id, "")).1,
        "has the sentinel",
    );
    let config = client_config(
        &site,
        &provider,
        id,
        &format!("sentinel_file = {:?}", site.key("sentinel.jwt")),
    );
    let config = format!(
        "{}[runtime]\nsocket = {:?}\n",
        config.replace("runtime_enabled = false", ""),
        podman.socket()
    );
    let mut agent = Agent::start(&config);
    site.wait_device(id, "online", online);
    site.operator("ci", "--role deployer")
        .apply(&manifest("shop", &web(port, "one")), "--wait")
        .ok();

    provider.stop();
    agent.wait_log("token-not-renewed");
    // The server ends the connection with the token.
    assert_eq!(agent.wait_condition("no token from the provider").0, 503);
    agent.end(Signal::KILL);
    podman.run(&["stop", "--all", "--time", "0"]);
    agent.restart();
    wait_page(port, "one");
    let began = std::time::Instant::now();
    wait_until("some tries", || agent.metric("nats_connect_failures_total") >= 5.0);
    assert!(began.elapsed() > seconds(1.0), "it does not back off");

    provider.settings["keys"] = json!(["ec-2"]);
    provider.settings["ttl"] = 600.into();
    provider.restart();
    agent.wait_ready();

    // With its token and the hub's saved keys, it needs no provider to come back.
    provider.stop();
    site.stop(Signal::TERM);
    let connects = agent.metric("nats_connects_total");
    restart_nats(&mut site);
    site.start_hub();
    wait_until("its return", || agent.metric("nats_connects_total") > connects);
    assert_has(&site.ctl(&["ping", id]).ok(), "signed by admin");
    site.ctl(&["device", "revoke", id]).ok();
    agent.wait_condition("nats-auth-rejected");
    wait_page(port, "one");
}

#[test]
fn on_a_cluster_it_is_confined_as_any_device_is_and_revoking_ends_its_connection() {
    let provider = Provider::start(client("till"), 3600);
    let mut site = Site::cluster(&[]);
    set_up(&mut site, "sid", &provider, OWN_CLAIMS);
    let config = client_config(&site, &provider, "till", "");
    let agent = Agent::start(&config);
    site.wait_device("till", "online", online);
    let endpoint = fleet_agent::config::Source::new(site.dir.write("till.toml", &config).as_ref())
        .load()
        .unwrap()
        .nats;
    let mut thief = Login::at(&endpoint, "till").unwrap();
    for subject in [
        "fleet.default.up.info.other",
        "$KV.fleet_default.plan",
        &direct_get("device.other"),
        "$SYS.REQ.USER.AUTH",
    ] {
        thief.cannot_publish(subject);
    }
    thief.cannot_subscribe("fleet.default.down.cmd.other.*");
    let joining = Agent::start(&site.joining("till", &site.token(&[])));
    joining.wait_log("the id till is taken");

    assert_eq!(site.ctl(&["device", "revoke", "till"]).ok(), "device till revoked\n");
    agent.wait_condition("nats-auth-rejected");
    assert!(Login::at(&endpoint, "till").is_none());
    assert_has(&doctor(&site, &provider, &config).1, "`fleetctl oidc readmit till`");
    site.ctl(&["oidc", "readmit", "till"]).ok();
    wait_until("the hub to take it", || Login::at(&endpoint, "till").is_some());
    site.ctl(&["device", "revoke", "till"]).ok();
    assert!(Login::at(&endpoint, "till").is_none());
    // A key that is known takes no request. `oidc enable` asked, and a hub before and after its restart.
    assert!(provider.requests("GET /jwks") <= 3);
}

#[test]
fn on_2_9_it_is_refused_and_a_later_downgrade_lets_the_sentinel_do_nothing() {
    let (provider, mut site) = (Provider::start(client("till"), 600), Site::start());
    let version = sh(&format!("{} --version", site.program));
    assert_has(&version, "v2.9.");
    enable(&site, &provider, OWN_CLAIMS).fails(1, "has no auth callout, and would let anyone in");
    assert!(!std::fs::exists(site.key("sentinel.jwt")).unwrap());
    let (early, config) = (site.program.clone(), site.dir.read("keys/nats-server.conf"));
    set_up(&mut site, "trixie", &provider, OWN_CLAIMS);
    site.program = early;
    restart_nats(&mut site);
    let sentinel = format!("sentinel_file = {:?}", site.key("sentinel.jwt"));
    Agent::start(&client_config(&site, &provider, "till", &sentinel)).wait_condition("nats-");
    assert_eq!(site.ctl(&["get", "devices", "-o", "json"]).json(), json!([]));
    site.ctl(&["oidc", "disable"]).ok();
    assert_eq!(site.dir.read("keys/nats-server.conf"), config);
}
