//! Certificates that near their end, or are past it.

use crate::harness::*;
use fleet_agent::net::{certificate, pem::Pem};
use std::time::{Duration, SystemTime};

const DAY: Duration = Duration::from_hours(24);

/// A bundle that was issued so many days ago. It lasts 1,095.
fn issued(hub: &Hub, id: &str, days_ago: u32) -> String {
    let mut add = hub.ctl_command(&["device", "add", id, "--out", &hub.dir.join(id)]);
    fake_clock(&mut add, &hub.dir.write("clock", format!("-{days_ago}d")));
    run(&mut add).ok();
    hub.identity(id)
}

fn ends(path: &str) -> SystemTime {
    certificate::not_after(&Pem::read(path.as_ref()).unwrap().certificates().unwrap()[0]).unwrap()
}

fn is_fresh(path: &str) -> bool {
    ends(path) > SystemTime::now() + DAY * 1000
}

#[test]
fn a_device_renews_in_good_time_and_after_years_in_a_drawer_whatever_its_clock() {
    let hub = Hub::start(&[]);
    let [young, ageing, expired] = [("young", 700), ("ageing", 800), ("expired", 2000)]
        .map(|(id, days)| issued(&hub, id, days));
    let _agents = [&young, &ageing].map(|identity| tunnel_alone(&hub.url(), identity, |_| {}));
    let drawer = tunnel_alone(&hub.url(), &expired, |launch| {
        fake_clock(launch, &hub.dir.write("1970", "@1970-01-02 00:00:00"))
    });
    ["young", "ageing", "expired"].iter().for_each(|id| hub.wait_connected(id));
    wait_until("the renewals", || is_fresh(&ageing) && is_fresh(&expired));
    assert!(!is_fresh(&young));
    let metric = drawer.metric("certificate_expiry_timestamp_seconds{certificate=\"device\"}");
    assert_eq!(SystemTime::UNIX_EPOCH + seconds(metric), ends(&expired));
    assert_has(&run(&mut command("stat", &["-c", "%a", &expired])).ok(), "600");
}

#[test]
fn a_certificate_that_cannot_be_saved_is_renewed_all_the_same() {
    let hub = Hub::start(&[]);
    let identity = issued(&hub, "a", 2000);
    let config = format!(
        "{}[tunnel]\nurl = {:?}\nidentity = {identity:?}",
        config("a", "127.0.0.1:1", ""),
        hub.url()
    );
    let _agent =
        Agent::start_in_namespace(&config, &format!("mount -o bind,ro {0} {0}", hub.dir.join("a")));
    hub.wait_connected("a");
    run(&mut command(
        AGENT,
        &["statuscheck", "--connected", "--url", &hub.url(), "--cert", &identity],
    ))
    .ok();
    assert!(!is_fresh(&identity));
}

#[test]
fn nothing_is_renewed_for_the_revoked_for_strangers_or_for_operators() {
    let (hub, other) = (Hub::start(&[]), Hub::stopped("127.0.0.1", &[], &[]));
    let renew = |pem: &str| {
        let der = hub
            .dir
            .write("asked", Pem::read(pem.as_ref()).unwrap().certificates().unwrap().remove(0));
        run(&mut command(
            "curl",
            &[
                "-sS",
                "--cacert",
                &hub.dir.join("keys/ca.pem"),
                "--data-binary",
                &format!("@{der}"),
                &format!("{}/renew", hub.url()),
            ],
        ))
        .ok()
    };
    let stolen = issued(&hub, "stolen", 2000);
    assert_has(&renew(&stolen), "BEGIN CERTIFICATE");
    hub.ctl(&["device", "revoke", "stolen"]).fails(1, "revoked only for a hub that runs from");
    wait_until("the refusal", || renew(&stolen).contains("is revoked"));
    tunnel_alone(&hub.url(), &stolen, |_| {}).wait_condition("tunnel-rejected");
    assert_has(&renew(&other.identity("a")), "not from this fleet");
    assert_has(&renew(&hub.dir.join("keys/operator.pem")), "only a device's");
}

#[test]
fn the_end_of_any_certificate_is_a_condition_and_a_metric() {
    let site = Site::start();
    let device = site.add_with("a", QUICK, &[], |dir, launch| {
        // So that it can't renew.
        std::fs::remove_file(site.key("ca.key")).unwrap();
        fake_clock(launch, &dir.write("clock", "+0"));
    });
    device.wait_ready();
    let names = ["device", "gateway", "gateway-ca", "nats-ca", "nats-server"];
    names.iter().for_each(|name| {
        assert!(
            device.metric(&format!("certificate_expiry_timestamp_seconds{{certificate={name:?}}}"))
                > 1e9
        )
    });
    assert!(!device.get("/readyz").1.contains("certificate"));
    device.dir.write("clock", "+1080d");
    assert!(
        !device
            .wait_condition("certificate-expiring: the device certificate ends")
            .1
            .contains("gateway")
    );
    device.dir.write("clock", "+3640d");
    let (status, page) = device.wait_condition("the nats-server certificate");
    assert!(
        status == 200 && page.contains("the gateway certificate") && !page.contains("-ca"),
        "{page}"
    );
    site.wait_device("a", "the condition", |device| {
        codes(device).contains(&"certificate-expiring")
    });

    let (port, clock) = (free_port(), device.dir.join("clock"));
    let mut later = site.ctl_command(&[
        "serve",
        "--gateway",
        "127.0.0.1:0",
        "--debug-addr",
        &format!("127.0.0.1:{port}"),
    ]);
    fake_clock(&mut later, &clock);
    let hub = Process::spawn(&mut later);
    hub.wait_log("certificate-expiring: the gateway certificate");
    assert_has(&wait_for("the hub", || http_get(port, "/readyz")).1, "the operator certificate");
    assert_has(
        &http_get(port, "/metrics").unwrap().1,
        "fleet_hub_certificate_expiry_timestamp_seconds{certificate=\"ca\"}",
    );
}
