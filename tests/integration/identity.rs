//! `init`, bundles, operators, and revoking them.

use crate::harness::*;
use std::os::unix::fs::PermissionsExt;

fn has_tunnel(site: &Site, id: &str) -> bool {
    site.ctl(&["get", "tunnels", "-o", "json"]).ok().contains(&format!("{id:?}"))
}

#[test]
fn every_file_with_a_secret_is_private_and_daily_work_needs_no_offline_key() {
    let site = Site::start();
    let device = site.add("a", QUICK, &[]);
    let secrets = run(&mut command(
        "grep",
        &["-rlE", "PRIVATE KEY|S[UAO][A-Z2-7]{56}", &site.key(""), &device.dir.join("")],
    ))
    .ok();
    assert!(secrets.lines().count() > 15 && secrets.contains("offline/root.nk"), "{secrets}");
    secrets.lines().for_each(|path| {
        assert_eq!(std::fs::metadata(path).unwrap().permissions().mode() & 0o777, 0o600, "{path}")
    });

    std::fs::rename(site.key("offline"), site.dir.join("safe")).unwrap();
    assert_has(&site.ctl(&["init", &site.key(""), "--host", "127.0.0.1"]).ok(), "made nothing new");
    site.ctl(&["init", &site.key(""), "--host", "127.0.0.1", "--nats-port", "1"])
        .fails(1, "is set up for NATS at");
    site.ctl(&["label", "device", "a", "ring=lab"]).ok();
    site.wait_device("a", "its label", |device| device["labels"]["ring"] == "lab");
    assert_has(&site.ctl(&["ping", "a"]).ok(), "signed by admin");
    Agent::start(&site.joining("b", &site.token(&[]))).wait_ready();
    site.ctl(&["device", "revoke", "b"]).ok();
    assert_has(
        &run(&mut command(AGENT, &["doctor", "--config", &device.dir.join("config.toml")])).ok(),
        "refuses none",
    );
    site.ctl(&["operator", "add", "eve", "--out", &site.dir.join("eve")]).fails(1, "--root-key");

    // A lost signing key is replaced without dropping any other, or the root.
    std::fs::remove_file(site.key("signing.key")).unwrap();
    site.ctl(&["init", &site.key(""), "--host", "127.0.0.1"]).fails(1, "key add admin");
    site.ctl(&[
        "key",
        "add",
        "admin",
        "--out",
        &site.key("signing.key"),
        "--root-key",
        &site.dir.join("safe/root.nk"),
    ])
    .ok();
    assert_has(&site.ctl(&["key", "adopt"]).ok(), "signed already");
    site.ctl(&["ping", "a"]).ok();
}

#[test]
fn a_revoked_device_stays_out_across_restarts_and_keeps_its_workloads() {
    let (mut site, podman, port) = (Site::start(), Podman::serving(), free_port());
    let id = format!("till-{}", podman.mark);
    let settings =
        format!("{}[runtime]\nsocket = {:?}", QUICK.replace("false", "true"), podman.socket());
    let (mut stolen, _other) = (site.add(&id, &settings, &[]), site.add("other", QUICK, &[]));
    site.ctl(&["secret", "set", "page", "--device", &id, "its own"]).ok();
    site.ctl(&["secret", "set", "shared", " and ours"]).ok();
    // More than a device may itself send at once.
    site.dir.write("large", "x".repeat(300_000));
    let more = "secrets = { PAGE = 'page', SHARED = 'shared' }\nfiles = { '/large' = 'large' }";
    let file = site.dir.write("web.toml", manifest("web", &(web(port, "$PAGE$SHARED") + more)));
    site.ctl(&["apply", "--wait", "-f", &file]).ok();
    wait_page(port, "its own and ours");
    let (running, creds) = (podman.running(&id), stolen.dir.join("nats.creds"));
    assert!(site.login(&creds).is_some() && has_tunnel(&site, &id));

    site.ctl(&["device", "revoke", "nobody"]).fails(1, "issued nothing");
    site.ctl(&["device", "revoke", &id]).ok();
    stolen.wait_condition("nats-auth-rejected");
    stolen.wait_condition("is revoked");
    assert!(site.login(&creds).is_none() && !has_tunnel(&site, &id));

    // The hub comes back first, and without the file that `revoke` left in its folder.
    site.stop_nats(0);
    site.stop(Signal::KILL);
    std::fs::remove_file(site.key("revoked.json")).unwrap();
    site.resume();
    stolen.restart();
    stolen.wait_condition("is revoked");
    site.wait_connected("other");
    site.start_nats(0);
    assert!(site.login(&creds).is_none());
    wait_until("the other to return", || {
        site.ctl(&["ping", "other", "--timeout", "1"]).code == Some(0)
    });
    assert_eq!(podman.running(&id), running);

    // The id can be issued anew, which doesn't let the old card back in.
    let _new = site.add(&id, QUICK, &[]);
    stolen.restart();
    stolen.wait_condition("is revoked");
    stolen.wait_condition("nats-auth-rejected");
}

#[test]
fn an_old_backup_on_a_wiped_server_lifts_no_revocation_and_revives_no_token() {
    let mut site = Site::start();
    let token = site.token(&["--uses", "5"]);
    let enrolled = Agent::start(&site.joining("a", &token));
    enrolled.wait_ready();
    let (creds, backup) =
        (enrolled.dir.join("state/enrolled-a/nats.creds"), site.dir.join("backup"));
    site.ctl(&["label", "device", "a", "ring=lab"]).ok();
    site.ctl(&["backup", &backup]).ok();
    site.ctl(&["device", "revoke", "a"]).ok();

    site.stop_nats(0);
    std::fs::remove_dir_all(site.key("nats-data")).unwrap();
    site.start_nats(0);
    assert!(site.login(&creds).is_some());
    wait_until("the hub to refill the bucket", || {
        site.ctl(&["token", "list"]).code == Some(0)
            && !site.admin().get("revoked").payload.is_empty()
    });
    site.ctl(&["backup", &backup]).fails(1, "nothing stored");
    site.ctl(&["restore", &backup]).ok();
    assert!(site.login(&creds).is_none());
    Agent::start(&site.joining("b", &token)).wait_condition("the token is revoked");
    assert_has(&site.ctl(&["key", "adopt"]).ok(), "signed already");
}

#[test]
fn a_colleague_works_with_their_own_keys_until_revoked() {
    let (site, home) = (Site::start(), Dir::new());
    let mut device = site.add("a", QUICK, &["--target", &format!("echo={}", echo_service())]);
    site.ctl(&["operator", "add", "eve", "--out", &home.join("eve")]).ok();
    site.ctl(&["operator", "add", "eve", "--out", &home.join("again")]).fails(1, "already");
    let eve = |args: &[&str]| run(command(FLEETCTL, args).env("FLEETCTL_HOME", home.path()));
    eve(&["context", "import", &home.join("eve")]).ok();
    eve(&["label", "device", "a", "by=eve"]).ok();
    assert_has(&eve(&["ping", "a"]).ok(), "signed by eve");
    assert_has(&eve(&["get", "tunnels"]).ok(), "echo");
    Agent::start(&site.joining("b", eve(&["token", "create"]).ok().trim())).wait_ready();
    let parting = eve(&["token", "create"]).ok();
    eve(&["device", "revoke", "a"]).fails(1, "no authority");

    site.ctl(&["operator", "revoke", "admin"]).fails(1, "that is you");
    assert_has(&site.ctl(&["operator", "revoke", "eve", "--yes"]).ok(), "withdrawn");
    eve(&["get", "devices"]).fails(1, "rejected the credentials");
    Agent::start(&site.joining("c", parting.trim())).wait_condition("the token is revoked");
    wait_until("the hub to refuse", || {
        eve(&["get", "tunnels"]).err.contains("operator eve is revoked")
    });
    site.ctl(&["ping", "a", "--signing-key", &home.join("eve/signing.key")]).fails(1, "withdrawn");
    // It saves nothing, so it can have the label again only by the new signature.
    let before =
        site.wait_device("a", "the label", |device| device["labels"]["by"] == "eve")["instance"]
            .clone();
    device.restart();
    site.wait_device("a", "the label again", |device| {
        device["instance"] != before && device["labels"]["by"] == "eve"
    });
}

#[test]
fn a_cluster_spreads_a_revocation_and_outlives_a_node() {
    let mut site = Site::cluster(&[]);
    let [_kept, stolen] = ["kept", "stolen"].map(|id| site.add(id, QUICK, &[]));
    let info = site.admin().ask_json("$JS.API.STREAM.INFO.KV_fleet_default", "");
    assert_eq!(info["config"]["num_replicas"], 3);
    site.ctl(&["device", "revoke", "stolen"]).ok();
    let (creds, ca) = (stolen.dir.join("nats.creds"), site.key("ca.pem"));
    for port in &site.ports {
        wait_until("each node to refuse", || {
            Login::open(&format!("tls://127.0.0.1:{port}"), Some((&creds, &ca))).is_none()
        });
    }
    // A device's certificate makes nobody a node.
    let join = |pem: &str| {
        let script = format!(
            "sleep 1 | openssl s_client -connect 127.0.0.1:{} -cert {pem} -brief 2>&1",
            site.ports[0] + 2000
        );
        run(&mut command("sh", &["-c", &script])).out
    };
    assert_has(&join(&site.key("nats-cluster.pem")), "INFO {");
    assert!(!join(&stolen.dir.join("identity.pem")).contains("INFO {"));

    site.stop_nats(0);
    wait_until("a write with a node down", || {
        site.ctl(&["label", "device", "kept", "ring=lab"]).code == Some(0)
    });
    site.wait_device("kept", "its label", |device| device["labels"]["ring"] == "lab");
}

#[test]
fn a_cluster_loses_none_of_the_writes_that_race() {
    const WRITERS: usize = 8;
    let site = Site::cluster(&[]);
    let start = std::sync::Barrier::new(WRITERS);
    for round in 0..6 {
        let files = (0..WRITERS).map(|writer| {
            let name = format!("app-{round}-{writer}");
            site.dir.write(&format!("{name}.toml"), manifest(&name, &script("app", "true")))
        });
        let applies: Vec<_> = files.map(|file| site.ctl_command(&["apply", "-f", &file])).collect();
        std::thread::scope(|scope| {
            for mut apply in applies {
                let start = &start;
                scope.spawn(move || {
                    start.wait();
                    run(&mut apply).ok()
                });
            }
        });
    }
    let planned = site.ctl(&["get", "deployments", "-o", "json"]).json();
    assert_eq!(planned.as_array().unwrap().len(), 6 * WRITERS);
}

#[test]
fn a_device_does_everything_through_one_port_and_a_proxy() {
    let (site, proxy, echo) = (Site::start(), free_port(), echo_service());
    // The proxy leads to the hub's port alone.
    let settings =
        format!("Port {proxy}\nListen 127.0.0.1\nConnectPort {}\nLogLevel Connect\n", site.port);
    let log = Process::spawn(&mut command(
        "tinyproxy",
        &["-d", "-c", &site.dir.write("proxy.conf", settings)],
    ));
    let config = site.joining("shop", &site.token(&["--via-hub"]))
        + &format!("[tunnel.targets]\necho = {echo}");
    let through = format!("http://127.0.0.1:{proxy}");
    let device = Agent::start_with(&config, |_, launch| _ = launch.env("HTTPS_PROXY", &through));
    device.wait_ready();
    site.ctl(&["label", "device", "shop", "ring=lab"]).ok();
    site.wait_device("shop", "its label", |device| device["labels"]["ring"] == "lab");
    site.ctl(&["ping", "shop"]).ok();
    let (_forwarder, port) = site.port_forward("shop", "echo");
    assert!(echoes(&visit(port)));
    run(command(AGENT, &["doctor", "--config", &device.dir.join("config.toml")])
        .env("HTTPS_PROXY", &through))
    .ok();

    let sockets = run(&mut command("ss", &["-Htnp", "state", "established"])).ok();
    let peers = sockets
        .lines()
        .filter(|line| line.contains(&format!("pid={},", device.pid())))
        .map(|line| line.split_whitespace().nth(3).unwrap());
    let count =
        |port: u16| peers.clone().filter(|peer| *peer == format!("127.0.0.1:{port}")).count();
    assert_eq!([proxy, site.port, site.ports[0]].map(count), [2, 0, 0], "{sockets}");
    drop(log);
    device.wait_condition("through the proxy");
    assert_has(&device.wait_condition("nats-unreachable").1, "hub://");
}
