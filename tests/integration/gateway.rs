//! Who the gateway lets in, and what it tells them.

use crate::harness::*;
use std::io::Read;
use std::os::unix::fs::PermissionsExt;

/// A certificate of the hub's own authority, made by OpenSSL with a key of the given kind.
fn issue(hub: &Hub, file: &str, subject: &str, key: &str, when: &str) -> String {
    let script = format!(
        "openssl {key} > {file}.key 2>/dev/null
        openssl req -new -x509 -key {file}.key -subj {subject} -days 2 -CA keys/ca.pem -CAkey keys/ca.key \\
            -addext basicConstraints=CA:false -addext extendedKeyUsage=clientAuth -out {file}.crt
        cat {file}.key keys/ca.pem {file}.crt > {file}.new; mv {file}.new {file}"
    );
    let mut shell = command("sh", &["-ec", &script]);
    fake_clock(shell.current_dir(hub.dir.path()), &hub.dir.write("clock", when));
    run(&mut shell).ok();
    hub.dir.join(file)
}

const SEC1: &str = "ecparam -name prime256v1 -genkey";

fn curl(hub: &Hub, identity: Option<&str>, path: &str) -> String {
    let mut curl = command(
        "curl",
        &[
            "-sS",
            "-w",
            " %{http_code}",
            "--cacert",
            &hub.dir.join("keys/ca.pem"),
            &(hub.url() + path),
        ],
    );
    run(curl.args(identity.iter().flat_map(|identity| ["--cert", identity]))).ok()
}

#[test]
fn wrong_expired_and_wrong_role_certificates_are_refused_and_a_replaced_one_is_used() {
    let (hub, other) = (Hub::start(&[]), Hub::stopped("127.0.0.1", &[], &[]));
    let (ca, operator) = (hub.dir.join("keys/ca.pem"), hub.dir.join("keys/operator.pem"));
    let foreign = other.identity("a");
    tunnel_alone(&hub.url(), &foreign, |_| {})
        .wait_condition("the server's certificate is not from a trusted authority");
    tunnel_alone(&hub.url(), &foreign, |launch| _ = launch.args(["--ca-crt", &ca]))
        .wait_condition("wants a valid client certificate");
    tunnel_alone(&hub.url(), &hub.dir.join("keys/gateway.pem"), |_| {})
        .wait_condition("tunnel-tls-failed");
    tunnel_alone(&hub.url(), &operator, |_| {})
        .wait_condition("it is that of operator admin, and this needs the role device");
    tunnel_alone(&hub.url().replace("127.0.0.1", "localhost"), &hub.identity("a"), |_| {})
        .wait_condition("connect by a name that the certificate lists");
    assert_has(&hub.ctl(&["get", "tunnels"]).err, "No tunnels");

    // The hub renews no RSA key.
    let agent =
        tunnel_alone(&hub.url(), &issue(&hub, "b.pem", "/CN=b", "genrsa", "-9d"), |launch| {
            _ = launch.arg(format!("--target=echo={}", echo_service()))
        });
    agent.wait_condition("CertificateExpired");
    issue(&hub, "b.pem", "/O=shops/CN=b", SEC1, "-1d");
    hub.wait_connected("b");
    let _pkcs1 = tunnel_alone(
        &hub.url(),
        &issue(&hub, "c.pem", "/CN=c", "genrsa -traditional", "-1d"),
        |_| {},
    );
    hub.wait_connected("c");

    hub.ctl(&["connect", "b", "echo"]).ok();
    hub.ctl(&["connect", "b", "echo", "-i", &hub.identity("a")])
        .fails(1, "it is that of device a, and this needs the role operator");
    hub.ctl(&["get", "tunnels", "-i", &hub.identity("a")])
        .fails(1, "needs an operator's certificate");
    assert_eq!(agent.metric("tunnel_streams_total"), 1.0);
}

#[test]
fn a_denial_ends_live_sessions_and_a_bad_edit_lifts_none() {
    let hub = Hub::start(&[]);
    let (a, _b) = (
        hub.device("a", &[("echo", echo_service())]),
        hub.device("b", &[("echo", echo_service())]),
    );
    let ((_to_a, port_a), (_to_b, port_b)) =
        (hub.port_forward("a", "echo"), hub.port_forward("b", "echo"));
    let (held_a, held_b) = (visit(port_a), visit(port_b));
    assert!(echoes(&held_a) && echoes(&held_b));

    hub.dir.write("keys/denied", "# stolen\r\ndevce z\r\ndevice a\r\n");
    a.wait_condition("tunnel-rejected");
    assert!(!echoes(&held_a) && echoes(&held_b));
    hub.dir.write("keys/denied", "devices a");
    hub.process().wait_log("denied:1: \"devices a\" is neither");
    assert_eq!(curl(&hub, Some(&hub.identity("a")), "/statuscheck"), "device a is denied\n 403");

    hub.dir.write("keys/denied", "operator admin");
    hub.process().wait_log("operator dismissed");
    assert!(!echoes(&held_b));
    a.wait_ready();
}

#[test]
fn statuscheck_and_errors_tell_an_offline_device_from_an_unknown_target_from_a_refused_port() {
    let (hub, port) = (Hub::start(&[]), free_port());
    let pem = hub.identity("a");
    let check = |flags: &str| {
        let line = format!("{AGENT} statuscheck --url {} --cert <(cat {pem}) {flags}", hub.url());
        Process::spawn(&mut command("bash", &["-c", &line]))
    };
    assert_eq!(curl(&hub, None, "/statuscheck"), "this needs a client certificate\n 401");
    assert_eq!(
        curl(&hub, Some(&pem), "/statuscheck?connected"),
        "device a is not connected to the gateway\n 503"
    );
    check("--connected --wait 1 --interval 0.2").wait().fails(28, "not connected");
    hub.ctl(&["connect", "a", "web"]).fails(1, "device a is not connected to the gateway");

    let mut waiting = check("--wait 80");
    let agent = hub.device("a", &[("web", port)]);
    assert_eq!(curl(&hub, Some(&pem), "/statuscheck?connected"), "OK 200");
    assert_eq!(curl(&hub, Some(&pem), "//statuscheck?connected"), "OK 200");
    assert_eq!(check("--connected").wait().ok(), "OK\n");
    assert_has(&curl(&hub, Some(&pem), "/statuscheck"), "Connection refused (os error 111))\n 503");
    assert_has(&curl(&hub, Some(&hub.identity("b")), "/statuscheck?connected&device=a"), " 403");
    hub.ctl(&["connect", "a", "web"]).fails(
        1,
        &format!("the target web takes no connection (127.0.0.1:{port}: Connection refused"),
    );
    hub.ctl(&["port-forward", "a", "ssh"]).fails(1, "the device has no target \"ssh\"; it has web");
    assert!(waiting.is_running());

    let _listener = std::net::TcpListener::bind(("127.0.0.1", port)).unwrap();
    waiting.wait().ok();
    assert_eq!(curl(&hub, Some(&pem), "/statuscheck"), "OK 200");
    for (page, line) in [
        (agent.get("/metrics").1, "fleet_agent_tunnel_connected 1"),
        (http_get(hub.health, "/metrics").unwrap().1, "fleet_hub_gateway_devices 1"),
    ] {
        assert_has(&page, line);
        run(command("promtool", &["check", "metrics"])
            .stdin(std::fs::File::open(hub.dir.write("page", page)).unwrap()))
        .ok();
    }
}

#[test]
fn clients_that_never_finish_their_handshake_lock_nobody_out_and_are_dropped() {
    fleet_agent::sys::limits::allow_many_files();
    let hub = Hub::start(&[]);
    let before = hub.process().descriptors();
    let idle: Vec<_> = (0..1100).map(|_| visit(hub.port)).collect();
    let agent = hub.device("a", &[]);
    assert!(hub.process().descriptors() <= before + 1024 + 2);
    idle.into_iter().for_each(|mut stream| assert_eq!(stream.read(&mut [0]).unwrap(), 0));
    assert_eq!(agent.metric("tunnel_connects_total"), 1.0);
}

#[test]
fn init_keeps_its_keys_private_and_never_replaces_one() {
    let hub = Hub::stopped("hub.example", &[], &[]);
    let (keys, before) = (hub.dir.join("keys"), hub.dir.read("keys/ca.key"));
    assert_has(&hub.ctl(&["init", &keys, "--host", "hub.example"]).ok(), "made nothing new");
    hub.ctl(&["init", &keys, "--host", "other.example"]).fails(1, "not issued for other.example");
    for name in ["keys/gateway.pem", "keys/nats.pem"] {
        std::fs::remove_file(hub.dir.join(name)).unwrap();
    }
    assert_has(
        &hub.ctl(&["init", &keys, "--host", "other.example", "--host", "::1"]).ok(),
        "made gateway.pem, nats.pem\n",
    );
    assert_eq!(hub.dir.read("keys/ca.key"), before);
    hub.ctl(&["init", &hub.dir.join("elsewhere/keys"), "--host", "a"])
        .fails(1, "belongs to another folder");

    let identity = hub.identity("a");
    for secret in [
        hub.dir.join("keys/ca.key"),
        hub.dir.join("keys/gateway.pem"),
        hub.dir.join("keys/operator.pem"),
        identity.clone(),
    ] {
        assert_eq!(std::fs::metadata(secret).unwrap().permissions().mode() & 0o777, 0o600);
    }
    run(&mut command(
        "openssl",
        &[
            "verify",
            "-x509_strict",
            "-purpose",
            "sslclient",
            "-CAfile",
            &hub.dir.join("a/ca.pem"),
            &identity,
        ],
    ))
    .ok();
    let fragment = hub.dir.write("bad.toml", "\n[agent]\nalow = []");
    hub.ctl(&["device", "add", "b", "--out", &hub.dir.join("b"), "--config-fragment", &fragment])
        .fails(1, &format!("{fragment}:3: agent.alow"));
    assert!(!std::fs::exists(hub.dir.join("b")).unwrap());
}
