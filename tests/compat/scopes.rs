//! Scoped operators, on a fleet that the release made and among the release's programs.

use crate::harness::*;
use crate::shop::agent;
use crate::{NEW, OLD};
use serde_json::{Value, json};

fn ctl(site: &Site, words: &str) -> Outcome {
    site.ctl(&Vec::from_iter(words.split(' ')))
}

#[test]
fn the_released_agent_and_hub_take_a_scoped_operator_for_a_stranger() {
    let mut site = Site::made_by(OLD.fleetctl, &[]);
    let config = site.joining("till", &site.token(&[]));
    let device = agent(OLD, &format!("{config}[tunnel.targets]\necho = {}\n", echo_service()));
    site.wait_connected("till");
    site.fleetctl = NEW.fleetctl;
    let sam = site.operator("sam", "--role support");
    sam.ctl("ping till").fails(1, "is too old for a scoped operator");
    // The new rights make the server drop the device, which hears nothing until it is back.
    wait_until("the device", || ctl(&site, "ping till --timeout 2s").code == Some(0));

    // With an admin's login to NATS, so that only the signature stands in the way.
    let admin = site.admin();
    let mut answers = admin.subscribe("fleet.default.up.reply.till.>");
    let (subject, open) =
        ("fleet.default.down.cmd.till.1", r#"{"op":"open","v":1,"within_ms":9000}"#);
    admin.send(subject, None, &[(SIGNATURE, &sam.sign(subject, open))], open);
    assert_has(&String::from_utf8_lossy(&admin.next(&mut answers).payload), "not trusted");
    let record =
        json!({ "v": 1, "generation": 1, "labels": { "a": "b" }, "changed": { "label.a": 1 } })
            .to_string();
    admin.put("device.till", Some(&sam.sign("device.till", &record)), record);
    device.wait_condition("signed by a key that is not trusted");

    let (certificate, invalid) = (sam.file("operator.pem"), "is not a valid device id");
    sam.ctl("connect till echo").fails(1, invalid);
    sam.ctl("get tunnels").fails(1, invalid);
    tunnel_alone(&site.url(), &certificate, |launch| _ = launch.arg("--target=x=127.0.0.1:9"))
        .wait_log(invalid);
    let renew = format!(
        "openssl x509 -in {certificate} -outform der | curl -s --cacert {certificate} --data-binary @- {}/renew",
        site.url()
    );
    assert_has(&sh(&renew), "no device's certificate");
}

#[test]
fn the_released_fleetctl_sweeps_nothing_of_a_deployers_and_the_released_agent_runs_none_of_it() {
    let (mut site, podman, [port, own]) =
        (Site::made_by(OLD.fleetctl, &[]), Podman::serving(), [free_port(), free_port()]);
    let id = format!("till-{}", podman.mark);
    let config = site.joining(&id, &site.token(&[])).replace("runtime_enabled = false", "");
    let mut device = agent(NEW, &format!("{config}[runtime]\nsocket = {:?}\n", podman.socket()));
    device.wait_ready();
    let early = site.operator("early", "--read-only");
    let admins = site.dir.write("app.toml", manifest("admins", &web(own, "admins")));
    ctl(&site, &format!("apply --no-pin --wait -f {admins}")).ok();
    // It has an entry for the audit trail that it may not send, and makes no fuss.
    assert_eq!(site.wait_device(&id, "a heartbeat", |_| true)["conditions"], json!([]));

    site.fleetctl = NEW.fleetctl;
    ctl(&site, &format!("init {} --host 127.0.0.1", site.key(""))).ok();
    let ci = site.operator("ci", "--role deployer --deployments shop");
    ci.ctl("secret set db own").ok();
    ci.apply(
        &manifest("shop", &format!("{}secrets = {{ DB = 'db' }}", web(port, "$DB"))),
        "--wait",
    )
    .ok();
    site.wait_audited(
        json!({ "deployment": "admins", "recorded_by": "device", "signature": "valid" }),
    );
    assert_has(&early.ctl("get deployments").ok(), "admins");

    // The release sweeps what is an hour older than `head`, by the server's clock.
    let keys = |site: &Site| -> Vec<String> {
        let backup: Value =
            run(command(NEW.fleetctl, &["backup", "-"]).env("FLEETCTL_HOME", site.dir.path()))
                .json();
        backup["keys"].as_object().unwrap().keys().cloned().collect()
    };
    let unused = format!("spec.{}", "0".repeat(32));
    site.admin().put(&unused, None, "{}");
    let mut kept = keys(&site);
    kept.retain(|key| *key != unused);
    site.stop_nats(0);
    site.days_ahead = 1;
    site.start_nats(0);
    site.fleetctl = OLD.fleetctl;
    site.wait_device(&id, "its return", |one| one["status"] == "online");
    site.dir.write("app.toml", manifest("admins", &web(own, "admins")).replace("\"*\"", "\"os\""));
    ctl(&site, &format!("apply --no-pin --wait -f {admins}")).ok();
    assert_eq!(keys(&site), kept);
    assert_has(&ctl(&site, "operator list").ok(), "ci");

    // After an undone upgrade it keeps what runs, and takes no more from the deployer.
    device.end(Signal::TERM);
    podman.run(&["stop", "--all", "--time", "0"]);
    let _released =
        Process::spawn(&mut command(OLD.agent, &["--config", &device.dir.join("config.toml")]));
    wait_page(own, "admins");
    wait_page(port, "own");
    site.wait_device(&id, "the release", |one| one["agent_version"] == "0.1.0");
    assert_has(
        &ci.apply(&manifest("shop", &web(port, "two")), "").err,
        "too old for a scoped operator",
    );
    ctl(&site, "rollout restart admins --wait").ok();
    assert_eq!(http_get(port, "/").unwrap().1, "own");
}
