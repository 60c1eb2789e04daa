//! Devices that pin a root key, on a server where anyone can write anything.

use crate::harness::*;
use serde_json::{Value, json};

struct Open {
    nats: Nats,
    hub: Hub,
    attacker: Login,
}

impl Open {
    fn start() -> Self {
        let nats = Nats::start();
        let hub = Hub::initialised(FLEETCTL, "127.0.0.1", &[], &[], &["--server", &nats.url()]);
        Self { attacker: Login::open(&nats.url(), None).unwrap(), nats, hub }
    }

    fn trust(&self) -> String {
        format!(
            "[trust]\nroot_keys = [{}]",
            self.hub.ctl(&["key", "list", "-o", "json"]).json()["root"]
        )
    }

    fn device(&self, id: &str) -> Agent {
        let agent = Agent::start(&config(id, &self.nats.url(), &self.trust()));
        self.nats.wait_status(id, "online");
        agent
    }

    fn label(&self, id: &str, value: &str, flags: &[&str]) {
        self.hub.ctl(&[&["label", "device", id, &format!("ring={value}")], flags].concat()).ok();
        self.nats.wait_device(id, value, |device| device["labels"]["ring"] == value);
    }

    fn ring(&self, id: &str) -> Value {
        self.nats.wait_status(id, "online")["labels"]["ring"].clone()
    }
}

/// The same value, but newer than any, and with other words.
fn doctored(value: &[u8], from: &str, to: &str) -> String {
    let text = String::from_utf8_lossy(value);
    assert_has(&text, from);
    text.replace(from, to).replace("\":1", "\":2").replace("\"v\":2", "\"v\":1")
}

#[test]
fn a_record_that_is_unsigned_altered_replayed_or_misplaced_is_refused_and_reported() {
    let fleet = Open::start();
    let (clock, attacker) = (Dir::new(), &fleet.attacker);
    let device = Agent::start_with(&config("a", &fleet.nats.url(), &fleet.trust()), |_, launch| {
        fake_clock(launch, &clock.write("at", "@1970-01-02 00:00:00"))
    });
    fleet.nats.wait_status("a", "online");
    fleet.label("a", "old", &[]);
    let old = attacker.get("device.a");
    fleet.label("a", "good", &[]);
    let good = attacker.get("device.a");
    fleet.hub.ctl(&["label", "device", "b", "ring=theirs"]).ok();
    let (theirs, evil) = (attacker.get("device.b"), doctored(&good.payload, "good", "evil"));

    // The same operator's key, for the same id in another fleet.
    let key: Value = serde_json::from_str(&fleet.hub.dir.read("keys/signing.key")).unwrap();
    let sign = |key: &nkeys::KeyPair, fleet: &str| {
        let bytes =
            key.sign(format!("fleet-signature-1\n{fleet}\ndevice.a\n{evil}").as_bytes()).unwrap();
        format!("{} {}", key.public_key(), data_encoding::BASE64.encode(&bytes))
    };
    let operator = nkeys::KeyPair::from_seed(key["seed"].as_str().unwrap()).unwrap();
    for (header, body, said) in [
        (None, evil.as_bytes(), "is not signed"),
        (signature(&good), evil.as_bytes(), "was altered"),
        (signature(&theirs), &theirs.payload, "another key, device or fleet"),
        (Some(&sign(&operator, "other")), evil.as_bytes(), "another key, device or fleet"),
        (Some(&sign(&nkeys::KeyPair::new_account(), "default")), evil.as_bytes(), "not trusted"),
        (signature(&old), &old.payload, "plan-behind"),
    ] {
        attacker.put("device.a", header, body);
        device.wait_condition(said);
        let reported = fleet
            .nats
            .wait_device("a", said, |device| device["conditions"].to_string().contains(said));
        assert_eq!(reported["labels"]["ring"], "good");
        attacker.put("device.a", signature(&good), &good.payload);
        device.wait_cleared(said);
    }
    // Only the signature stood in its way.
    attacker.put("device.a", Some(&sign(&operator, "default")), &evil);
    wait_until("the signed one", || fleet.ring("a") == "evil");
}

#[test]
fn a_forged_plan_or_secret_changes_no_container_and_no_operator_signs_it_unawares() {
    let (fleet, podman, port) = (Open::start(), Podman::serving(), free_port());
    let (hub, attacker, id) = (&fleet.hub, &fleet.attacker, format!("a-{}", podman.mark));
    let settings = config(
        &id,
        &fleet.nats.url(),
        &format!("{}\n[runtime]\nsocket = {:?}", fleet.trust(), podman.socket()),
    )
    .replace("= false", "= true");
    let mut device = Agent::start(&settings);
    fleet.nats.wait_status(&id, "online");
    hub.ctl(&["secret", "set", "page", "one"]).ok();
    let file = hub
        .dir
        .write("web.toml", manifest("web", &(web(port, "$PAGE") + "secrets = { PAGE = 'page' }")));
    hub.ctl(&["apply", "--wait", "-f", &file]).ok();
    let running = podman.running(&id);
    fleet.nats.ctl(&["delete", "deployment", "web", "--yes"]).fails(1, "take only what is signed");

    let good = attacker.get("plan");
    attacker.put("plan", None, json!({ "v": 1, "generation": 9u64 << 50, "deployments": { "web": { "generation": 9u64 << 50, "deleted": true } } }).to_string());
    device.wait_condition("signature-invalid: the plan is not signed");
    hub.ctl(&["secret", "set", "other", "x"]).fails(1, "plan is not signed");
    hub.ctl(&["key", "adopt"]).fails(1, "--yes");
    hub.ctl(&["key", "adopt", "--discard", "--yes"]).ok();
    attacker.put("plan", signature(&good), &good.payload);
    device.wait_cleared("signature-invalid");

    device.end(Signal::TERM);
    hub.ctl(&["secret", "set", "page", "two"]).ok();
    let plan: Value = serde_json::from_slice(&attacker.get("plan").payload).unwrap();
    let key = format!("secret.fleet.page.{}", plan["secrets"]["page"]);
    let sound = attacker.get(&key);
    attacker.put(&key, signature(&sound), r#"{"v":1,"value":"ZXZpbA=="}"#);
    device.restart();
    fleet.nats.wait_device(&id, "the reason", |device| {
        device["workloads"].to_string().contains("was altered")
    });
    assert_eq!(podman.running(&id), running);
    attacker.put(&key, signature(&sound), &sound.payload);
    wait_page(port, "two");
}

#[test]
fn keys_rotate_past_a_device_in_a_drawer_and_an_old_list_cannot_come_back() {
    let (fleet, podman) = (Open::start(), Podman::serving());
    let (hub, attacker) = (&fleet.hub, &fleet.attacker);
    let mut device = Agent::start(
        &config(
            "a",
            &fleet.nats.url(),
            &format!("{}\n[runtime]\nsocket = {:?}", fleet.trust(), podman.socket()),
        )
        .replace("= false", "= true"),
    );
    fleet.nats.wait_status("a", "online");
    fleet.label("a", "first", &[]);
    let (first_list, stolen) =
        (attacker.get("trust"), hub.dir.write("stolen.key", hub.dir.read("keys/signing.key")));
    device.end(Signal::TERM);

    let new = hub.dir.join("new.key");
    hub.ctl(&["label", "device", "b", "ring=before"]).ok();
    hub.ctl(&["key", "withdraw", "admin", "--yes"]).fails(1, "the key in use");
    hub.ctl(&["key", "add", "second", "--out", &new]).ok();
    hub.ctl(&["key", "withdraw", "admin", "--signing-key", &new])
        .fails(1, "2 values (device.a, device.b)");
    hub.ctl(&["key", "withdraw", "admin", "--signing-key", &new, "--yes"]).ok();
    hub.ctl(&["label", "device", "a", "ring=x"]).fails(1, "has been withdrawn");
    let _newcomer = fleet.device("b");
    wait_until("what the old key had signed", || fleet.ring("b") == "before");
    device.restart();
    fleet.label("a", "second", &["--signing-key", &new]);
    wait_until("the list to be saved", || {
        device.dir.read("state/default.a/trust.copy").contains("second")
    });

    device.end(Signal::KILL);
    attacker.put("trust", signature(&first_list), &first_list.payload);
    attacker.put("device.a", None, "");
    hub.ctl(&["label", "device", "a", "ring=stolen", "--signing-key", &stolen]).ok();
    device.restart();
    fleet.nats.wait_device("a", "the report", |device| {
        device["conditions"].to_string().contains("older than one that this device has seen")
    });
    hub.ctl(&["ping", "a", "--signing-key", &stolen]).fails(1, "not trusted");
    assert_eq!(fleet.ring("a"), "second");
}

#[test]
fn an_existing_fleet_takes_up_signatures() {
    let fleet = Open::start();
    let device = Agent::start(&config("a", &fleet.nats.url(), ""));
    fleet.nats.wait_status("a", "online");
    fleet.nats.ctl(&["label", "device", "a", "ring=lab"]).ok();
    assert_has(&fleet.nats.ctl(&["ping", "a"]).ok(), "checks no signatures");
    device.dir.write("config.d/trust.toml", fleet.trust());
    device.wait_condition("signature-invalid");
    fleet.hub.ctl(&["label", "device", "a", "site=oslo"]).fails(1, "key adopt");
    fleet.hub.ctl(&["key", "adopt", "--yes"]).ok();
    device.wait_cleared("signature-invalid");
    fleet.label("a", "prod", &[]);
    examine("check", &config("a", "nats", "[trust]\nroot_keys = []")).fails(78, "give a key");
}

#[test]
fn a_command_cannot_be_forged_replayed_redirected_or_run_late() {
    let fleet = Open::start();
    let ([mut device, _other], attacker) = (["a", "b"].map(|id| fleet.device(id)), &fleet.attacker);
    let (mut commands, mut replies) = (
        attacker.subscribe("fleet.default.down.cmd.>"),
        attacker.subscribe("fleet.default.up.reply.>"),
    );
    assert_has(&fleet.hub.ctl(&["ping", "a"]).ok(), "signed by admin");
    let [open, command] = [(); 2].map(|()| attacker.next(&mut commands));
    attacker.drain(&mut replies);
    let mut answer = |subject: &str, header: Option<&str>, body: &[u8]| {
        attacker.send(subject, None, &Vec::from_iter(header.map(|text| (SIGNATURE, text))), body);
        String::from_utf8_lossy(&attacker.next(&mut replies).payload).into_owned()
    };
    assert_has(&answer(&command.subject, signature(&command), &command.payload), "replayed");
    assert_has(&answer(&open.subject, signature(&open), &open.payload), "nonce");
    assert_has(&answer(&command.subject, signature(&command), &command.payload), "replayed");
    assert_has(
        &answer(&command.subject.replace(".a.", ".b."), signature(&command), &command.payload),
        "another key, device or fleet",
    );
    assert_has(&answer(&open.subject, None, &open.payload), "not signed");
    fleet.nats.ctl(&["ping", "a"]).fails(1, "a refused: the command is not signed");
    wait_until("the event", || {
        fleet.nats.ctl(&["get", "events", "--device", "a"]).ok().contains("command-refused")
    });
    // Its nonce is over before the command can come.
    let hurried = fleet.hub.ctl(&["ping", "a", "--timeout", "1us"]);
    assert!(
        hurried.code == Some(1)
            && (hurried.err.contains("did not answer") || hurried.err.contains("too late")),
        "{hurried:?}"
    );

    device.end(Signal::TERM);
    fleet.nats.wait_status("a", "stopped");
    fleet.hub.ctl(&["ping", "a"]).fails(1, "a is stopped");
}

#[test]
fn a_stolen_key_cannot_date_a_container_beyond_deleting() {
    let (fleet, podman) = (Open::start(), Podman::serving());
    let (hub, attacker, id) = (&fleet.hub, &fleet.attacker, format!("a-{}", podman.mark));
    let device = Agent::start(
        &config(
            &id,
            &fleet.nats.url(),
            &format!("{}\n[runtime]\nsocket = {:?}", fleet.trust(), podman.socket()),
        )
        .replace("= false", "= true"),
    );
    fleet.nats.wait_status(&id, "online");
    hub.ctl(&[
        "apply",
        "--wait",
        "-f",
        &hub.dir.write("a.toml", manifest("miner", &script("run", "exec sleep 999"))),
    ])
    .ok();
    let json = |bytes: &[u8]| serde_json::from_slice::<Value>(bytes).unwrap();
    let stolen = nkeys::KeyPair::from_seed(
        json(hub.dir.read("keys/signing.key").as_bytes())["seed"].as_str().unwrap(),
    )
    .unwrap();
    let mut plan = json(&attacker.get("plan").payload);
    let mut date = |generation: u64| {
        plan["deployments"]["miner"]["generation"] = generation.into();
        let bytes =
            stolen.sign(format!("fleet-signature-1\ndefault\nplan\n{plan}").as_bytes()).unwrap();
        attacker.put(
            "plan",
            Some(&format!("{} {}", stolen.public_key(), data_encoding::BASE64.encode(&bytes))),
            plan.to_string(),
        );
    };
    date(u64::MAX);
    device.wait_condition("over a century ahead");
    let limit = json(&attacker.get("trust").payload)["generation"].as_u64().unwrap()
        + 100 * 365 * 86_400_000;
    date(limit);
    fleet.nats.wait_device(&id, "the latest that it takes", |device| {
        device["workloads"][0]["gen"] == limit
    });

    let new = hub.dir.join("new.key");
    hub.ctl(&["key", "add", "second", "--out", &new]).ok();
    hub.ctl(&["key", "withdraw", "admin", "--yes", "--signing-key", &new]).ok();
    hub.ctl(&["delete", "deployment", "miner", "--yes", "--wait", "--signing-key", &new]).ok();
    assert_eq!(podman.running(&id), []);
}
