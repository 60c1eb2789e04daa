//! Several hubs of one fleet, behind a load balancer that knows nothing of it.

use crate::harness::*;
use serde_json::Value;
use std::io::{Read, Write};

/// Runs `port-forward` by way of one hub, and gives its local port.
fn forward(site: &Site, url: &str, id: &str) -> (Process, u16) {
    forward_to(site, url, id, "echo")
}

fn forward_to(site: &Site, url: &str, id: &str, target: &str) -> (Process, u16) {
    let port = free_port();
    let mut command =
        site.ctl_command(&["port-forward", id, &format!("{port}:{target}"), "--url", url]);
    let process = Process::spawn(&mut command);
    process.wait_stdout("Forwarding");
    (process, port)
}

fn tunnels(site: &Site, hub: &PeerHub) -> Vec<String> {
    let listed = site.ctl(&["get", "tunnels", "-o", "json", "--url", &hub.url()]).json();
    let id = |one: &Value| one["device_id"].as_str().unwrap().to_owned();
    listed.as_array().unwrap().iter().map(id).collect()
}

/// The hub that has a device's latest tunnel.
fn holder(hubs: &Hubs, id: &str) -> usize {
    let has = |hub: &PeerHub| {
        let log = hub.process().log();
        log.lines()
            .rfind(|line| line.contains("tunnel ") && line.contains(id))
            .is_some_and(|line| line.contains("tunnel up"))
    };
    wait_for("a tunnel", || hubs.each.iter().position(has))
}

#[test]
fn any_hub_reaches_any_device_and_the_death_of_one_loses_only_its_streams() {
    let mut site = Site::start();
    let (mut hubs, echo) = (Hubs::replace(&mut site, 3, &[]), echo_service());
    let ids = ["till-a", "till-b", "till-c"];
    let identities = ids.map(|id| site.identity(id));
    let target = format!("--target=echo=127.0.0.1:{echo}");
    let _devices =
        identities.each_ref().map(|pem| tunnel_alone(&site.url(), pem, |it| _ = it.arg(&target)));
    wait_until("one list", || hubs.each.iter().all(|hub| tunnels(&site, hub) == ids));
    let holders = ids.map(|id| holder(&hubs, id));
    assert!(holders[0] != holders[1] && holders[1] != holders[2], "{holders:?}");

    let mut streams = Vec::new();
    for (entry, hub) in hubs.each.iter().enumerate() {
        for (device, id) in ids.iter().enumerate() {
            let (process, port) = forward(&site, &hub.url(), id);
            let stream = visit(port);
            assert!(echoes(&stream));
            streams.push((stream, entry != 0 && holders[device] != 0, process));
            let check = ["statuscheck", "--url", &hub.url(), "--cert", &identities[device]];
            run(&mut command(AGENT, &check)).ok();
        }
        let unknown = site.ctl(&["connect", "till-a", "nothing", "--url", &hub.url()]);
        unknown.fails(1, "echo");
    }

    hubs.each[0].stop(Signal::KILL);
    for (stream, survives, _) in &streams {
        assert_eq!(echoes(stream), *survives);
    }
    wait_until("a warning", || {
        hubs.each[1].get("/readyz").contains("warning hub-unreachable: 127.0.0.1:")
    });
    wait_until("all to be back", || hubs.each[1..].iter().all(|hub| tunnels(&site, hub) == ids));
    hubs.each[0].resume();
    hubs.wait_linked();
    wait_until("the newcomer to know", || tunnels(&site, &hubs.each[0]) == ids);
    for (url, id) in ids.iter().flat_map(|id| [(hubs.each[0].url(), id), (site.url(), id)]) {
        assert!(echoes(&visit(forward(&site, &url, id).1)));
    }
    assert!(!hubs.each[1].get("/readyz").contains("hub-unreachable"));
}

#[test]
fn a_newer_session_on_another_hub_outranks_one_that_is_dead_unnoticed() {
    let mut site = Site::start();
    let (hubs, pem) = (Hubs::replace(&mut site, 2, &[]), site.identity("till"));
    let target = format!("--target=echo=127.0.0.1:{}", echo_service());
    let [_frozen, _alive] = [0, 1].map(|at| {
        let agent = tunnel_alone(&hubs.each[at].url(), &pem, |it| _ = it.arg(&target));
        hubs.each[at].process().wait_log("tunnel up");
        wait_until("its listing", || hubs.each[at].metric("gateway_devices") == Some(1.0));
        if at == 0 {
            agent.signal(Signal::STOP);
        }
        agent
    });
    let listed = site.ctl(&["get", "tunnels", "-o", "json"]).json();
    assert_eq!((listed.as_array().unwrap().len(), &listed[0]["sessions"]), (1, &2.into()));
    let (_forward, port) = forward(&site, &hubs.each[0].url(), "till");
    assert!(echoes(&visit(port)));
}

#[test]
fn enrolment_discovery_the_page_and_revocation_agree_on_all() {
    let (mut site, podman) = (Site::start(), Podman::serving());
    let (hubs, id) = (Hubs::replace(&mut site, 2, &[]), format!("till-{}", podman.mark));
    let token = site.token(&["--uses", "1"]);
    let through =
        |id: &str, hub: &PeerHub| site.joining(id, &token).replace(&site.url(), &hub.url());
    let config = through(&id, &hubs.each[0])
        .replace("runtime_enabled = false", "allow = ['tunnel-services']");
    let _till = Agent::start(&format!("{config}[runtime]\nsocket = {:?}", podman.socket()));
    site.wait_device(&id, "its heartbeat", |_| true);
    Agent::start(&through("second", &hubs.each[1])).wait_log("used up");

    let serve = script("web", "echo -n hello > /www/index.html; exec httpd -f -h /www");
    let shop = manifest("shop", &format!("{serve}[services.shop]\nport = 80\nvia = 'tunnel'"));
    site.ctl(&["apply", "--wait", "-f", &site.dir.write("shop.toml", shop)]).ok();
    let instances =
        |hub: &PeerHub| serde_json::from_str::<Vec<Value>>(&hub.get("/v1/service/shop")).ok();
    let listed = Vec::from_iter(
        hubs.each.iter().map(|hub| wait_for("an instance", || instances(hub)?.pop())),
    );
    assert_eq!(listed[0]["ID"], listed[1]["ID"]);
    for (hub, instance) in hubs.each.iter().zip(listed) {
        wait_page(instance["Port"].as_u64().unwrap() as u16, "hello");
        let fine = format!(r#""id":"{id}","health":"fine""#);
        wait_until("the page", || hub.get("/api/devices").contains(&fine));
    }

    site.ctl(&["device", "revoke", &id]).ok();
    for hub in &hubs.each {
        wait_until("the tunnel to end", || tunnels(&site, hub).is_empty());
        wait_until("the route to go", || instances(hub) == Some(Vec::new()));
    }
}

#[test]
fn only_a_holder_of_the_gateways_key_is_a_hub() {
    let (ours, theirs) = (Hub::start(&[]), Hub::stopped("127.0.0.1", &[], &[]));
    let serve = |hub: &Hub, port: u16, peer: u16| {
        let flags = [format!("--gateway=127.0.0.1:{port}"), format!("--peer-hub=127.0.0.1:{peer}")];
        Process::spawn(hub.ctl_command(&["serve"]).args(flags))
    };
    let port = free_port();
    let second = serve(&ours, port, ours.port);
    second.wait_log("it runs without --peer-hub");
    let url = format!("https://127.0.0.1:{port}");
    tunnel_alone(&url, &ours.dir.join("keys/gateway.pem"), |_| {})
        .wait_condition("it is the gateway's own");
    serve(&theirs, free_port(), port).wait_log("give every hub the same gateway.pem");

    for pem in [ours.identity("till"), ours.dir.join("keys/operator.pem")] {
        let dial = format!(
            "openssl s_client -quiet -alpn fleet-hub/1 -cert {pem} -connect 127.0.0.1:{port}"
        );
        assert_has(
            &run(&mut command("sh", &["-c", &dial])).out,
            "this needs the gateway's own certificate",
        );
    }
}

#[test]
fn thousands_of_idle_streams_between_two_hubs_hold_up_no_other() {
    const EACH: usize = 2800;
    fleet_agent::sys::limits::allow_many_files();
    let (mut site, sink, echo) = (Site::start(), free_port(), echo_service());
    let hubs = Hubs::replace(&mut site, 2, &[]);
    let listener = std::net::TcpListener::bind(("127.0.0.1", sink)).unwrap();
    let targets =
        [format!("--target=sink=127.0.0.1:{sink}"), format!("--target=echo=127.0.0.1:{echo}")];
    let (mut held, mut processes) = (Vec::new(), Vec::new());
    for id in ["a", "b", "c"] {
        let device =
            tunnel_alone(&hubs.each[1].url(), &site.identity(id), |it| _ = it.args(&targets));
        wait_until("its tunnel", || tunnels(&site, &hubs.each[0]).contains(&id.into()));
        let (forwarder, port) = forward_to(&site, &hubs.each[0].url(), id, "sink");
        for _ in 0..EACH {
            let mut visitor = visit(port);
            visitor.write_all(b"x").unwrap();
            let (mut arrived, _) = listener.accept().unwrap();
            arrived.set_read_timeout(Some(DEADLINE)).unwrap();
            arrived.read_exact(&mut [0]).unwrap();
            // The other way has ended, which spares this process a descriptor.
            held.push(visitor);
        }
        processes.push((device, forwarder));
    }
    assert!(echoes(&visit(forward(&site, &hubs.each[0].url(), "a").1)));
}
