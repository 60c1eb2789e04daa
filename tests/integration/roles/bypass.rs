//! A scoped operator's own credentials, in a client that makes none of `fleetctl`'s checks.

use super::*;
use fleet_agent::protocol::spec::SpecHash;
use std::time::{SystemTime, UNIX_EPOCH};

pub(super) fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_millis() as u64
}

/// Stores a spec that sleeps, with `more` merged into it, and gives an entry for Paris.
pub(super) fn entry(ci: &Operator, login: &Login, more: Value) -> Value {
    let container = json!({ "image": IMAGE, "command": ["sleep", "999"], "stop_timeout": "0s" });
    let mut spec = json!({ "v": 1, "probation": "1s", "containers": { "a": container } });
    json_patch::merge(&mut spec, &more);
    let hash = SpecHash::of(spec.to_string().as_bytes());
    ci.put(login, &format!("spec.{hash}"), &spec.to_string());
    json!({ "generation": now(), "selector": "site=paris", "spec": hash, "attempt": 1 })
}

pub(super) fn put_plan(ci: &Operator, login: &Login, deployments: Value) {
    ci.put(
        login,
        "plan",
        &json!({ "v": 1, "generation": now(), "deployments": deployments }).to_string(),
    );
}

pub(super) fn container(keys: Value) -> Value {
    json!({ "containers": { "a": keys } })
}

#[test]
fn a_device_takes_from_a_deployers_plan_only_what_is_within_the_scope() {
    let company = Company::start();
    let (paris, lyon) = (&company.paris, &company.lyon);
    let ci = company.site.operator("ci", CI);
    let login = &company.site.login(&ci.file("operator.creds")).unwrap();
    company.ctl("secret set db fleets").ok();
    company.ctl(&format!("secret set own devices --device {paris}")).ok();
    company.deploy(&in_paris("bank", &script("a", "exec sleep 999")));
    company.deploy(&idle("shop-all"));
    let before = company.podman.running(&company.podman.mark);
    let plan: Value = serde_json::from_slice(&login.get("plan").payload).unwrap();

    let plain = entry(&ci, login, json!({}));
    let with = |mut entry: Value, key: &str, value: Value| {
        entry[key] = value;
        entry
    };
    let network =
        |name: &str| json!({ "networks": { "default": { "advanced": { "name": name } } } });
    let refused = [
        ("shop-root", container(json!({ "privileged": true })), "--allow privileged"),
        ("shop-paths", container(json!({ "volumes": ["/etc:/host"] })), "--allow host-paths"),
        ("shop-own", container(json!({ "secrets": { "S": "own" } })), "the secret own"),
        ("shop-data", container(json!({ "volumes": ["bank:/data:shared"] })), "shared volume bank"),
        ("shop-net", network("bank"), "shared network bank"),
        ("shop-dots", network("shop.bank.default"), "shared network shop.bank"),
        (
            "shop-route",
            json!({ "services": { "bank": { "container": "a", "port": 80 } } }),
            "service bank",
        ),
    ];
    let secretive = entry(&ci, login, container(json!({ "secrets": { "S": "db" } })));
    let deleted = json!({ "generation": now(), "deleted": true });
    let wide = with(plain.clone(), "selector", json!("*"));
    let rollout = |stable: Value| json!({ "course": { "id": 1, "state": "staged", "policy": {}, "gates": [] }, "stable": stable });
    let mut deployments = json!({
        "bank": deleted,
        "shop-all": deleted,
        "other": plain,
        "fleet-agent-reclaimed": deleted,
        "shop-wide": wide,
        "shop-db": with(secretive, "secrets", plan["secrets"].clone()),
        "shop-fine": plain,
        "shop-deep": with(plain.clone(), "rollout", rollout(with(plain.clone(), "rollout", rollout(wide.clone())))),
    });
    for (name, more, _) in &refused {
        deployments[name] = entry(&ci, login, more.clone());
    }
    put_plan(&ci, login, deployments);

    wait_until("what is within the scope", || {
        company.workload(paris, "shop-fine")["state"] == "running"
    });
    for (name, _, cause) in &refused {
        let reason =
            wait_for(name, || company.workload(paris, name)["reason"].as_str().map(String::from));
        assert_has(&reason, cause);
        assert_has(&reason, CI_SCOPE);
    }
    for name in ["other", "shop-wide", "shop-db", "shop-deep"] {
        assert_eq!([paris, lyon].map(|id| company.workload(id, name)), [Value::Null, Value::Null]);
    }
    let mut after = company.podman.running(&company.podman.mark);
    after.retain(|one| !company.podman.running(".shop-fine.").contains(one));
    assert_eq!(after, before);
    // An admin's change to one of them would sign it.
    company.ctl("scale shop-root --replicas 2").fails(1, "no deployment shop-root");
    company.ctl("rollout undo shop-deep").fails(1, "no deployment shop-deep");
    let planted = json!({ "number": 0, "entry": with(plain.clone(), "generation", json!(1)), "cause": "", "by": "admin", "outcome": "applied" });
    ci.put(login, "history.shop-all", &json!({ "v": 1, "revisions": [planted] }).to_string());
    assert_eq!(company.ctl("rollout history shop-all -o json").json().as_array().unwrap().len(), 1);
    let seen = json!({ "operator": "ci", "deployment": "shop-fine", "result": "started", "recorded_by": "device" });
    company.site.wait_audited(seen);

    // No generation puts a deployment out of an admin's reach.
    const YEAR: u64 = 365 * 86_400_000;
    let ahead = |years: u64| with(plain.clone(), "generation", json!(now() + years * YEAR));
    put_plan(&ci, login, json!({ "shop-fine": ahead(50) }));
    company.agents[0].wait_log("years ahead");
    put_plan(&ci, login, json!({ "shop-fine": ahead(8) }));
    wait_until("eight years", || {
        company.workload(paris, "shop-fine")["gen"].as_u64() > Some(now() + YEAR)
    });
    ci.put(login, "plan", "nonsense");
    company.ctl("delete deployment shop-fine --yes --wait").ok();
    assert_eq!(company.podman.running(".shop-fine."), []);
    let shop = in_paris("shop", &script("a", "exec sleep 999"));
    ci.apply(&shop, "--wait").ok();
    // Nor does a tombstone that is taken back once the device has it.
    company.deploy(&in_paris("shop-new", &script("a", "exec sleep 999")));
    let later = |years: u64, slots: Value| {
        ci.put(
            login,
            "plan",
            &json!({ "v": 1, "generation": now() + years * YEAR, "deployments": slots })
                .to_string(),
        )
    };
    later(13, json!({ "shop-new": { "generation": now() + 12 * YEAR, "deleted": true } }));
    wait_until("its removal", || company.workload(paris, "shop-new").is_null());
    later(14, json!({}));
    company.ctl(&format!("ping {paris}")).ok();
    company.deploy(&in_paris("shop-new", &script("a", "exec sleep 999")));
    assert_eq!(company.podman.running(".shop-new.").len(), 1);
}

#[test]
fn nats_keeps_a_scoped_operator_from_all_that_is_anothers() {
    let site = Site::start();
    let [ci, other] = ["ci", "other"]
        .map(|name| site.operator(name, &format!("--role deployer --deployments {name}-*")));
    let sam = site.operator("sam", "--role support");
    site.ctl(&["secret", "set", "db", "fleets"]).ok();
    other.apply(&idle("other-app"), "").ok();
    other.ctl("secret set db theirs").ok();
    site.ctl(&["device", "add", "thief", "--out", &site.dir.join("thief")]).ok();
    let stored = || {
        let audit = site.admin().ask_json("$JS.API.STREAM.INFO.FLEET_AUDIT_default", "");
        (
            site.ctl(&["backup", "-"]).json()["keys"].take(),
            audit["state"]["last_seq"].clone(),
            audit["config"].clone(),
        )
    };
    let before = stored();
    let secret = |mark: &str| {
        before.0.as_object().unwrap().keys().find(|key| key.starts_with(mark)).unwrap()
    };
    let theirs = "$JS.API.DIRECT.GET.FLEET_SCOPED_default_other.fleet.default";
    let mut harmful = Vec::from(
        [
            "$KV.fleet_default.plan",
            "$KV.fleet_default.spec.scopes",
            "$KV.fleet_default.device.thief",
            "fleet.default.scoped.other.plan",
            "fleet.default.down.state.scoped.other.plan",
            "fleet.default.up.audit.operator.admin",
            "fleet.default.up.audit.victim",
            "fleet.default.up.info.victim",
            "fleet.default.image.build.x",
        ]
        .map(String::from),
    );
    for stream in ["KV_fleet_default", "FLEET_SCOPED_default_other", "FLEET_AUDIT_default"] {
        for call in ["PURGE", "DELETE", "UPDATE", "MSG.DELETE"] {
            harmful.extend(["$", "view."].map(|api| format!("{api}JS.API.STREAM.{call}.{stream}")));
        }
    }
    let secrets = [
        direct_get(secret("secret.fleet.db.")),
        format!("{theirs}.secret.{}", secret("scoped.other.secret.")),
        "view.JS.API.STREAM.MSG.GET.KV_fleet_default".into(),
        "view.JS.API.STREAM.MSG.GET.FLEET_SCOPED_default_other".into(),
        "view.JS.API.CONSUMER.CREATE.FLEET_SCOPED_default_other".into(),
    ];
    for operator in [&ci, &sam] {
        let mut login = site.login(&operator.file("operator.creds")).unwrap();
        let mut overheard = ["fleet.>", "_INBOX.*.*"].map(|all| login.subscribe(all));
        site.admin().send("fleet.default.up.reply.thief.session", None, &[], "an admin's output");
        other.ctl("secret list").ok();
        assert!(login.drain(&mut overheard[0]).is_empty());
        assert!(
            login.drain(&mut overheard[1]).iter().all(|one| one.subject.starts_with(&login.inbox))
        );
        secrets.iter().chain(&harmful).for_each(|subject| login.cannot_publish(subject));
        for subject in &harmful {
            login.send(&direct_get("plan"), Some(subject), &[], "");
            let push = json!({ "stream_name": "FLEET_AUDIT_default", "config": { "deliver_subject": subject, "ack_policy": "none" } });
            login.ask("view.JS.API.CONSUMER.CREATE.FLEET_AUDIT_default", push.to_string());
        }
        // The secret was that stream's last write but for the plan, which a wildcard might pass over.
        let mut answers = login.subscribe("_INBOX.loot");
        for key in ["scoped.>.plan", "scoped.*.spec.>", "scoped.>.history.x"] {
            login.send(&format!("{theirs}.{key}"), Some("_INBOX.loot"), &[], "");
            assert!(
                !String::from_utf8_lossy(&login.next(&mut answers).payload).contains("\"value\"")
            );
        }
    }
    // A device's receipt for an entry goes wherever it asks, too.
    let thief = site.login(&site.dir.join("thief/nats.creds")).unwrap();
    for subject in &harmful {
        thief.send(&direct_get("plan"), Some(subject), &[], "");
    }
    assert_eq!(stored(), before);

    // Nothing odd in their own stream stops anyone else.
    let login = site.login(&ci.file("operator.creds")).unwrap();
    login.send("fleet.default.secret.scoped.ci.secret.fleet.x.+1", None, &[], "");
    for key in ["plan", "head"] {
        login.send(
            &format!("fleet.default.scoped.ci.{key}"),
            None,
            &[("Nats-Time-Stamp", "junk")],
            "{}",
        );
    }
    assert_has(&sam.ctl("get deployments").ok(), "other-app");
    ci.ctl("secret set db own").ok();

    // Their own stream is all that they can fill.
    for number in 0..70 {
        login.send(
            &format!("fleet.default.scoped.ci.junk.{number}"),
            None,
            &[],
            vec![b' '; 500_000],
        );
    }
    ci.apply(&idle("ci-app"), "").fails(1, "is full");
    other.apply(&idle("other-more"), "").ok();
    assert!(!site.ctl(&["backup", "-"]).ok().contains("junk"));
}

#[test]
fn a_device_refuses_a_signed_command_that_is_outside_the_scope() {
    let company = Company::start();
    let (paris, lyon) = (&company.paris, &company.lyon);
    ["shop", "bank"].iter().for_each(|name| company.deploy(&idle(name)));
    let sam = company.site.operator("sam", "--role support -l site=paris --deployments shop");
    let ci = company.site.operator("ci", CI);
    let send = |operator: &Operator, id: &str, command: Value| {
        let login = company.site.login(&operator.file("operator.creds")).unwrap();
        let session = format!("s{}", fastrand::u32(..));
        let mut answers =
            login.subscribe(&format!("fleet.default.up.reply.{id}.{session}.{}", operator.name));
        let mut ask = |body: Value| {
            let (subject, body) =
                (format!("fleet.default.down.cmd.{id}.{session}"), body.to_string());
            login.send(&subject, None, &[(SIGNATURE, &operator.sign(&subject, &body))], body);
            serde_json::from_slice::<Value>(&login.next(&mut answers).payload).unwrap()
        };
        let nonce = ask(json!({ "op": "open", "v": 1, "within_ms": 60_000 }))["nonce"].take();
        ask(json!({ "op": "run", "v": 1, "nonce": nonce, "command": command }))
    };
    let exec = |name: &str| json!({ "exec": [name, { "argv": ["touch", "/tmp/was-here"] }] });
    for (operator, id, command, cause) in [
        (&sam, lyon, exec("shop"), "is outside the scope; sam has the role support"),
        (&sam, paris, exec("bank"), "the deployment bank is outside the scope"),
        (&sam, paris, json!({ "logs": ["bank", {}] }), "the deployment bank is outside the scope"),
        (&sam, paris, json!({ "remove-volumes": "shop" }), "this needs the role deployer"),
        (&sam, paris, json!("reboot"), "the role admin"),
        (&ci, paris, exec("shop"), CI_SCOPE),
    ] {
        assert_has(send(operator, id, command)["refused"].as_str().unwrap(), cause);
    }
    assert!(send(&sam, paris, exec("shop"))["frame"].is_object());
    let was_here = |id: &str, name: &str| company.podman.exec(&format!("{id}.{name}."), "ls /tmp");
    wait_until("the command", || was_here(paris, "shop") == "was-here\n");
    assert_eq!([was_here(lyon, "shop"), was_here(paris, "bank")], ["", ""]);
    company.site.wait_audited(
        json!({ "operator": "sam", "action": "exec", "result": "started", "signature": "valid" }),
    );
    // The device's own targets belong to no deployment.
    company.site.wait_connected(paris);
    sam.ctl(&format!("connect {paris} echo")).fails(1, "the target echo is outside the scope");
}
