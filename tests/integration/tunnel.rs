//! The device's end of the tunnel, through outages and changes.

use crate::harness::*;
use std::io::{Read, Write};

/// With no tunnel behind the port, even connecting can end in a reset.
fn answers(port: u16) -> bool {
    std::net::TcpStream::connect(("127.0.0.1", port)).is_ok_and(|stream| echoes(&stream))
}

#[test]
fn it_starts_before_its_gateway_and_identity_and_outlives_a_restart_without_lying() {
    let (port, echo) = (free_port(), echo_service());
    let mut hub = Hub::stopped("localhost", &[(port, "a/echo")], &[]);
    let identity = hub.dir.join("later.pem");
    let agent = tunnel_alone(&hub.url(), &identity, |launch| {
        _ = launch.args(["--target", &format!("echo=localhost:{echo}")])
    });
    agent.wait_condition("tunnel-identity-unreadable");
    // The authority first and the key last, as another tool might write it.
    let pem = std::fs::read_to_string(hub.identity("a")).unwrap();
    let blocks: Vec<&str> = pem
        .split_inclusive("-----END CERTIFICATE-----\n")
        .flat_map(|part| part.split_inclusive("-----END PRIVATE KEY-----\n"))
        .collect();
    hub.dir.write("later.pem", [blocks[2], blocks[0], blocks[1]].concat().replace('\n', "\r\n"));
    assert_eq!(agent.wait_condition("tunnel-unreachable").0, 503);

    hub.resume();
    hub.wait_connected("a");
    let (_forwarder, relayed) = hub.port_forward("a", "echo");
    for signal in [Signal::KILL, Signal::TERM] {
        let held = visit(port);
        assert!(echoes(&held) && echoes(&visit(relayed)));
        hub.stop(signal);
        assert!(!echoes(&held));
        assert_eq!(
            (agent.wait_condition("tunnel-unreachable").0, agent.get("/healthz").0),
            (503, 200)
        );
        assert_eq!(agent.metric("tunnel_connected"), 0.0);
        hub.resume();
        agent.wait_ready();
        wait_until("both ways to work again", || answers(port) && answers(relayed));
    }
}

#[test]
fn it_starts_before_dns_and_connects_unaided() {
    let mut hub = Hub::stopped("hub.test", &[], &[]);
    hub.resume();
    let only_hosts = "echo 'hosts: files' > nsswitch; : > hosts
        mount --bind nsswitch /etc/nsswitch.conf; mount --bind hosts /etc/hosts";
    let tunnel = format!("[tunnel]\nurl = {:?}\nidentity = {:?}", hub.url(), hub.identity("a"));
    let agent = Agent::start_in_namespace(&config("a", "nats://127.0.0.1:1", &tunnel), only_hosts);
    assert_has(&agent.wait_condition("tunnel-unreachable: https").1, "lookup");
    agent.in_namespace("echo '127.0.0.1 hub.test' >> hosts");
    hub.process().wait_log("tunnel up device=a");
}

#[test]
fn a_silent_link_is_noticed_at_both_ends_when_idle_and_in_a_transfer() {
    let (port, echo) = (free_port(), echo_service());
    let mut hub = Hub::stopped("127.0.0.1", &[(port, "a/echo")], &["--ping-interval=2"]);
    hub.resume();
    let relay = Relay::to(hub.port);
    let flags = ["--ping-interval=2".into(), format!("--target=echo={echo}")];
    let agent = tunnel_alone(&format!("127.0.0.1:{}", relay.port), &hub.identity("a"), |launch| {
        _ = launch.args(flags)
    });
    for (round, busy) in [(1, false), (2, true)] {
        wait_until("the tunnel", || answers(port));
        let (held, mut received) = (visit(port), [0; 100_000]);
        let mut sender = held.try_clone().unwrap();
        let sending =
            std::thread::spawn(move || while busy && sender.write_all(&[0; 4096]).is_ok() {});
        (&held).read_exact(&mut received[..if busy { 100_000 } else { 0 }]).unwrap();
        relay.go_silent();
        relay.heal();
        wait_until("the agent to notice", || {
            agent.log().matches("the gateway stopped answering").count() == round
        });
        wait_until("the gateway to notice", || {
            hub.process().log().matches("it stopped answering").count() == round
        });
        sending.join().unwrap();
    }
    wait_until("the tunnel", || answers(port));
    assert_eq!(agent.metric("tunnel_connects_total"), 3.0);
}

#[test]
fn the_newest_session_takes_new_visitors_at_once() {
    let port = free_port();
    let hub = Hub::start(&[(port, "a/app")]);
    let says = |word: &'static str| service(move |mut stream| stream.write_all(word.as_bytes()));
    let frozen = hub.device("a", &[("app", says("old"))]);
    frozen.signal(Signal::STOP);
    let _new = hub.device("a", &[("app", says("new"))]);
    wait_until("a second session", || {
        hub.ctl(&["get", "tunnels", "-o", "json"]).json()[0]["sessions"] == 2
    });
    assert_eq!(std::io::read_to_string(visit(port)).unwrap(), "new");
}

#[test]
fn on_sigterm_it_takes_no_new_visitors_but_lets_those_it_has_finish() {
    let port = free_port();
    let hub = Hub::start(&[(port, "a/echo")]);
    let mut agent = hub.device("a", &[("echo", echo_service())]);
    let held = visit(port);
    assert!(echoes(&held));
    agent.signal(Signal::TERM);
    wait_until("it to be unlisted", || {
        hub.ctl(&["connect", "a", "echo"]).err.contains("not connected")
    });
    assert!(echoes(&held));
    drop(held);
    agent.wait().ok();

    let mut agent = hub.device("a", &[("echo", echo_service())]);
    let endless = visit(port);
    assert!(echoes(&endless));
    agent.end(Signal::TERM).ok();
    assert!(!echoes(&endless));
}

#[test]
fn it_goes_through_a_proxy_with_a_password_unless_exempt() {
    let (hub, port) = (Hub::start(&[]), free_port());
    let settings = hub.dir.write(
        "proxy.conf",
        format!("Port {port}\nListen 127.0.0.1\nBasicAuth shop s3cret.pw\nLogLevel Info\n"),
    );
    let _proxy = Process::spawn(&mut command("tinyproxy", &["-d", "-c", &settings]));
    let through = |id: &str, password: &str, exempt: &str| {
        tunnel_alone(&hub.url(), &hub.identity(id), |launch| {
            launch
                .env("HTTPS_PROXY", format!("http://shop:{password}@127.0.0.1:{port}"))
                .env("NO_PROXY", exempt);
        })
    };
    let wrong = through("wrong", "s3cret", "other.example");
    wrong.wait_condition(&format!("through the proxy 127.0.0.1:{port}: it wants a valid login"));
    assert!(!wrong.log().contains("s3cret"));
    through("right", "s3cret%2Epw", "").wait_ready();
    through("exempt", "s3cret", "127.0.0.0/8").wait_ready();
}

#[test]
fn a_bundle_runs_beside_heartbeats_from_any_folder_and_follows_its_config() {
    let (hub, nats, echo) = (Hub::start(&[]), Nats::start(), echo_service());
    let fragment = hub.dir.write("quiet.toml", "[agent]\nruntime_enabled = false");
    let add = [
        "device",
        "add",
        "till-07",
        "--out",
        &hub.dir.join("bundle"),
        "-s",
        &nats.url(),
        "--label",
        "site=paris",
        "--config-fragment",
        &fragment,
    ];
    hub.ctl(&add).ok();
    hub.ctl(&add).fails(1, "keys are never overwritten");
    std::fs::rename(hub.dir.join("bundle"), hub.dir.join("moved")).unwrap();
    let config = hub.dir.join("moved/config.toml");
    let agent = Process::spawn(&mut command(AGENT, &["--config", &config]));
    assert_eq!(nats.wait_status("till-07", "online")["labels"]["site"], "paris");
    hub.wait_connected("till-07");
    assert_has(
        &run(&mut command(AGENT, &["doctor", "--config", &config])).ok(),
        "accepts this device, whose tunnel is up",
    );
    hub.ctl(&["connect", "till-07", "echo"])
        .fails(1, "it has none; add one under [tunnel.targets]");

    hub.dir.write("moved/config.d/targets.toml", format!("[tunnel.targets]\necho = {echo}"));
    wait_until("the new target", || hub.ctl(&["get", "tunnels"]).ok().contains("echo"));
    let (_forwarder, port) = hub.port_forward("till-07", "echo");
    assert!(echoes(&visit(port)));
    assert_eq!(agent.log().matches("up, as till-07").count(), 1);
}

#[test]
fn a_deployments_marked_port_is_a_target_only_where_the_device_allows_it() {
    let (rig, hub) = (Rig::start(), Hub::start(&[]));
    let identity = hub.identity(&rig.config("a", "").0);
    let device =
        rig.device("a", &format!("[tunnel]\nurl = {:?}\nidentity = {identity:?}", hub.url()));
    let shop = |page: &str| {
        manifest(
            "shop",
            &(script("web", &format!("echo -n {page} > /www/index.html; exec httpd -f -h /www"))
                + "tunnel = { admin = 80 }"),
        )
    };
    rig.deploy(&shop("one"));
    hub.ctl(&["port-forward", &device.id, "shop.admin"])
        .fails(1, "add \"tunnel-services\" to `allow`");

    device.dir.write("config.d/allow.toml", "[agent]\nallow = [\"tunnel-services\"]");
    wait_until("the target", || hub.ctl(&["get", "tunnels"]).ok().contains("shop.admin"));
    let (_forwarder, port) = hub.port_forward(&device.id, "shop.admin");
    wait_page(port, "one");
    rig.deploy(&shop("two"));
    wait_page(port, "two");
    rig.ctl(&["delete", "deployment", "shop", "--yes", "--wait"]).ok();
    hub.ctl(&["connect", &device.id, "shop.admin"]).fails(1, "has no target");
}
