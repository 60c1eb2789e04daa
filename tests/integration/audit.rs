//! The audit trail.

use crate::harness::*;
use serde_json::{Value, json};

fn ctl(site: &Site, words: &str) -> Outcome {
    site.ctl(&Vec::from_iter(words.split(' ')))
}

fn actions(site: &Site, flags: &str) -> Vec<String> {
    let rows = ctl(site, &format!("audit -o json {flags}")).json();
    rows.as_array().unwrap().iter().map(|row| row["action"].as_str().unwrap().into()).collect()
}

#[test]
fn it_tells_who_did_what_to_which_devices_and_holds_no_secret() {
    let (site, podman) = (Site::start(), Podman::serving());
    let target = format!("echo={}", echo_service());
    let (id, _agent) = site.runner(&podman, "till", "allow = ['exec']", &["--target", &target]);
    let ana = site.operator("ana", "");
    let _new = Agent::start(&site.joining("new", &site.token(&[])));
    ana.ctl("secret set db hunter2").ok();
    ana.apply(&manifest("shop", &script("a", "exec sleep 999")), "--wait").ok();
    ana.ctl(&format!("var set {id} password=hunter2")).ok();
    ana.ctl(&format!("exec {id} shop -- grep hunter2 /etc/motd")).fails(1, "");
    site.wait_connected(&id);
    let (mut forwarder, port) = site.port_forward(&id, "echo");
    (0..3).for_each(|_| assert!(echoes(&visit(port))));
    forwarder.end(Signal::INT);
    site.wait_device("new", "its heartbeat", |_| true);
    ctl(&site, "device revoke new").ok();
    ctl(&site, "operator revoke ana --yes").ok();

    let mut rows = Vec::new();
    for (by, operator, action, devices, result) in [
        ("operator", json!("ana"), "secret set db", json!([]), "ok"),
        ("operator", json!("ana"), "apply", json!([id]), "ok"),
        ("device", json!("ana"), "run", json!([id]), "started"),
        ("operator", json!("ana"), "var set", json!([id]), "ok"),
        ("device", json!("ana"), "take settings", json!([id]), "ok"),
        ("device", json!("ana"), "exec", json!([id]), "exit 1"),
        ("hub", json!("admin"), "tunnel", json!([id]), "ok"),
        ("hub", Value::Null, "enrol", json!(["new"]), "ok"),
        ("operator", json!("admin"), "device revoke", json!(["new"]), "ok"),
        ("operator", json!("admin"), "operator revoke", json!([]), "ok"),
    ] {
        rows = site.wait_audited(json!({ "recorded_by": by, "operator": operator, "action": action, "devices": devices, "result": result }));
    }
    // Ana's too, although her key is gone.
    assert!(rows.iter().all(|row| row["signature"] == "valid"), "{rows:#?}");
    assert!(!json!(rows).to_string().contains("hunter2"));
    assert_eq!(
        actions(&site, "--operator ana --deployment shop"),
        ["apply", "run", "exec", "exec"]
    );
    assert_eq!(actions(&site, "--device new"), ["enrol", "device revoke"]);
    assert_eq!(
        actions(&site, &format!("--device {id} --operator admin")),
        ["device add", "tunnel", "tunnel"]
    );
    let revoked = rows.iter().find(|row| row["action"] == "operator revoke").unwrap();
    assert_eq!(
        actions(&site, &format!("--since {}", revoked["time"].as_str().unwrap()))[0],
        "operator revoke"
    );
    assert_eq!(actions(&site, "--since 1h").len(), rows.len());
    assert_eq!(actions(&site, "--since 2999-01-01"), [""; 0]);
    let viewer = site.operator("board", "--read-only").ctl("audit --since 1h");
    assert_has(&viewer.err, "kept for 90d");
    assert_has(&viewer.ok(), "grep in shop");
}

#[test]
fn an_entry_can_not_be_erased_crowded_out_or_forged_unseen() {
    let site = Site::start();
    let device = site.add("till", QUICK, &[]);
    let sam = site.operator("sam", "--role support");
    let admin = site.admin();
    for (call, body) in [("MSG.DELETE", r#"{"seq":1}"#), ("PURGE", "")] {
        let answer = admin.ask_json(&format!("$JS.API.STREAM.{call}.FLEET_AUDIT_default"), body);
        assert_has(&answer["error"].to_string(), "not permitted");
    }
    let (subject, body) = ("fleet.default.up.audit.operator.sam", r#"{"action":"framed"}"#);
    admin.store(subject, Some(&sign_with(&site.key("signing.key"), subject, body)), body);
    site.wait_audited(json!({ "action": "framed", "operator": "sam", "signature": "invalid" }));

    ctl(&site, "audit retention 30d --entries 6").fails(1, "pass --yes");
    assert_has(
        &ctl(&site, "audit retention 30d --entries 6 --yes").ok(),
        "kept for 30d, and at most 6",
    );
    site.wait_device("till", "its heartbeat", |_| true);
    let refusal = wait_for("the device's share to be used up", || {
        (0..8).map(|_| sam.ctl("logs till --tail 1")).find(|one| one.code != Some(0))
    });
    refusal.fails(1, "the audit trail takes no entry of this device");
    assert_eq!(
        actions(&site, "--operator sam --device till"),
        [&["logs"; 6][..], &["gap"]].concat()
    );
    let mut runs = Vec::from_iter((0..6).map(|n| ctl(&site, &format!("secret set a {n}"))));
    let warned = runs.pop().unwrap();
    warned.fails(0, "warning: that was done, but is not in the audit trail");

    // What waited is stored once there is room.
    ctl(&site, "audit retention --entries 1000").ok();
    wait_until("room", || sam.ctl("logs till --tail 1").code == Some(0));
    wait_until("every entry", || actions(&site, "--operator sam --device till").len() > 6 + 32);
    assert!(!actions(&site, "--device till").contains(&"gap".into()));

    let login = site.login(&device.dir.join("nats.creds")).unwrap();
    for n in [1, 4] {
        login.store(
            "fleet.default.up.audit.till",
            None,
            json!({ "action": "logs", "run": "r", "n": n }).to_string(),
        );
    }
    site.wait_audited(
        json!({ "action": "gap", "devices": ["till"], "detail": "2 entries never stored" }),
    );
}

#[test]
fn devices_record_a_change_that_an_admin_made_without_fleetctl() {
    let (site, podman, port) = (Site::start(), Podman::serving(), free_port());
    let (id, _agent) = site.runner(&podman, "till", "", &[]);
    let eve = site.operator("eve", "");
    site.ctl(&[
        "apply",
        "--no-pin",
        "--wait",
        "-f",
        &site.dir.write("app.toml", manifest("shop", &web(port, "one"))),
    ])
    .ok();
    let login = site.login(&eve.file("operator.creds")).unwrap();
    let mut plan: Value = serde_json::from_slice(&login.get("plan").payload).unwrap();
    plan["deployments"]["shop"] =
        json!({ "generation": plan["generation"].as_u64().unwrap() + 1, "deleted": true });
    login.put("plan", Some(&eve.sign("plan", &plan.to_string())), plan.to_string());
    site.wait_audited(
        json!({ "operator": "eve", "action": "remove", "deployment": "shop", "devices": [id] }),
    );
}
