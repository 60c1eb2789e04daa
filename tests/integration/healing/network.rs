use super::{kill, wait_diagnosis};
use crate::harness::*;

const LOOK_UP: &str = "nslookup -type=a shop.test 2>&1";
const BRIDGE: &str = "$(ip -brief link | grep -o '^podman[0-9a-f]*')";

fn idle(name: &str) -> String {
    script(name, "exec sleep 9999")
}

/// Serves on all of the device's addresses.
fn public(port: u16, page: &str) -> String {
    web(port, page).replace("127.0.0.1:", "")
}

/// What a start that broke off leaves on the bridge, for which netavark never removes that.
fn leave_remains() {
    sh(&format!("ip link add master {BRIDGE} type veth"));
}

fn address(rig: &Rig, part: &str) -> String {
    rig.podman.exec(part, "hostname -i").trim().into()
}

#[test]
fn containers_follow_the_hosts_name_servers_without_a_restart() {
    Host::run(|host| {
        let rig = Rig::start();
        let mut device = rig.device("a", "allow = ['host-network']");
        let own = format!("{}dns = ['192.0.2.99']", idle("own"));
        let on_host = format!("{}network = 'host'", idle("host"));
        rig.deploy(&manifest("shop", &[idle("bridge"), own, on_host].join("\n")));
        let before = rig.podman.running(".shop.");
        let wait_answer = |answer| {
            [".bridge.", ".host."].map(|part| rig.podman.wait_output(part, LOOK_UP, answer))
        };

        let first = host.use_name_server(NEIGHBOUR_IP, "203.0.113.1");
        wait_answer("203.0.113.1");
        rig.wait_event("dns-updated");
        drop(first);
        device.end(Signal::KILL);
        let _second = host.use_name_server("192.0.2.7", "203.0.113.2");
        device.restart();
        wait_answer("203.0.113.2");

        rig.podman.exec(".bridge.", "ping -c 1 -W 1 own 2>&1 | grep -v 'bad address'");
        assert!(!rig.podman.exec(".own.", "cat /etc/resolv.conf").contains("192.0.2.7"));
        assert_eq!(rig.podman.running(".shop."), before);
    });
}

#[test]
fn a_container_can_publish_port_53_while_its_siblings_resolve() {
    Host::run(|host| {
        let rig = Rig::start();
        let _device = rig.device("a", "");
        rig.deploy(&manifest("other", &idle("neighbour")));
        let server =
            script("dns", "exec httpd -f -p 53 -h /www") + "ports = ['53:53/udp', '53:53']\n";
        rig.deploy(&manifest("hole", &(server + &idle("client"))));
        let _sensor = host.sensor(53);
        rig.podman.wait_packets(".dns.");
        rig.podman.wait_output(".client.", "wget -qO- dns:53", "base");

        sh("ip address add 192.0.2.3/24 dev eth0");
        wait_until("the new address to be served", || {
            host.on_lan("curl -s -m 1 192.0.2.3:53 || true") == "base"
        });
    });
}

#[test]
fn a_sender_that_never_pauses_reaches_each_new_receiver() {
    Host::run(|host| {
        let (rig, _sensor) = (Rig::start(), host.sensor(5140));
        let _device = rig.device("a", "");
        for version in ["one", "two"] {
            rig.deploy(&manifest("meter", &format!("{}ports = ['5140:514/udp']", idle(version))));
            rig.podman.wait_packets(&format!(".{version}."));
        }
        kill(rig.podman.running(".two.")[0].1);
        rig.podman.wait_packets(".two.");
        rig.wait_event("udp-redirected");

        rig.ctl(&["delete", "deployment", "meter", "--yes", "--wait"]).ok();
        let socket = std::net::UdpSocket::bind((DEVICE_IP, 5140)).unwrap();
        socket.set_read_timeout(Some(DEADLINE)).unwrap();
        socket.recv(&mut [0; 8]).expect("a packet for the port's next owner");
    });
}

#[test]
fn ports_and_the_way_out_come_back_after_a_reload_of_the_firewall() {
    Host::run(|host| {
        let rig = Rig::start();
        let mut device = rig.device("a", "");
        let _server = host.lan.enter(|| {
            Process::spawn(&mut command("busybox", &["httpd", "-f", "-h", &rig.dir.join("")]))
        });
        rig.dir.write("index.html", "outside");
        rig.deploy(&manifest("shop", &public(8080, "shop")));
        rig.deploy(&manifest("client", &idle("app")));
        let wait_way_out = || {
            rig.podman.wait_output(
                ".client.",
                &format!("timeout 1 wget -qO- {NEIGHBOUR_IP}"),
                "outside",
            )
        };
        let wait_both_ways = || {
            wait_until("the published port", || host.page(8080) == "shop");
            wait_way_out();
        };
        wait_both_ways();
        let before = rig.podman.running("");

        sh("iptables -A INPUT -s 198.51.100.1 -j DROP; iptables -F INPUT");
        rig.wait_beats(&device, 3);
        assert!(!device.log().contains("network-restored"), "another's rules are no fault");
        for reload in ["iptables -t nat -F; iptables -F", "iptables -t nat -F PREROUTING"] {
            sh(reload);
            wait_both_ways();
        }
        // podman's rules let nothing in through such a firewall, but they do let containers out.
        sh("iptables -P FORWARD DROP; iptables -F");
        wait_way_out();
        assert_eq!(rig.podman.running(""), before);
        rig.wait_event("network-restored");

        device.end(Signal::KILL);
        sh(
            "iptables -P FORWARD ACCEPT; for table in nat filter; do iptables -t $table -F; iptables -t $table -X; done",
        );
        assert_eq!(host.page(8080), "");
        device.restart();
        wait_both_ways();
    });
}

/// `make test-versions` runs this with netavark's nftables driver too.
#[test]
fn a_port_and_a_name_answer_although_podman_was_killed_halfway_through_a_start() {
    Host::run(|host| {
        // netavark runs one of these, and podman runs netavark.
        let trap = r#"#!/bin/sh
            /usr/sbin/${0##*/} "$@" || exit
            (/usr/sbin/iptables-save; /usr/sbin/nft list ruleset) 2>&1 | grep -q '[0-9]:80\b' || exit 0
            [ "$(cat /proc/$PPID/comm)" != netavark ] || ! mkdir ${0%/*}/sprung 2>/dev/null ||
                kill -KILL $(cut -d ' ' -f 4 /proc/$PPID/stat)"#;
        let mut rig = Rig::start();
        let trap = rig.dir.write("trap", trap);
        sh(&format!(
            "mount -t tmpfs none /usr/local/sbin
            for name in iptables nft; do install {trap} /usr/local/sbin/$name; done"
        ));
        let device = rig.device("a", "");
        rig.apply(&manifest("shop", &(public(8080, "shop") + &idle("client"))), &[]).ok();
        wait_until("podman to be killed", || sh("ls /usr/local/sbin").contains("sprung"));
        rig.podman.kill_service();
        rig.podman.serve();
        wait_until("the page", || host.page(8080) == "shop");
        device.wait_log("with a container that is gone");
        let named = rig
            .podman
            .exec(".client.", "nslookup -type=a web.dns.podman | sed -n 's/^Address: //p'");
        assert_eq!(named.trim(), address(&rig, ".web."));

        sh("nft flush ruleset");
        wait_until("the page", || host.page(8080) == "shop");
    });
}

#[test]
fn a_container_that_a_broken_start_left_half_prepared_gets_its_name_servers() {
    Host::run(|_| {
        let rig = Rig::start();
        let mut device = rig.device("a", "");
        rig.deploy(&manifest("shop", &(public(8080, "shop") + &idle("client"))));
        let (id, _) = rig.podman.running(".client.").remove(0);
        device.end(Signal::KILL);
        rig.podman.run(&["stop", "--time", "0", &id]);
        rig.podman.run(&["init", &id]);
        let files = rig.podman.run(&["inspect", "-f", "{{.ResolvConfPath}} {{.HostsPath}}", &id]);
        sh(&format!("truncate -s 0 {files}"));
        device.restart();
        rig.podman.wait_output(".client.", "timeout 1 wget -qO- web", "shop");
        assert_has(&rig.podman.exec(".client.", "cat /etc/hosts"), "localhost");
    });
}

#[test]
fn a_firewall_that_was_saved_under_an_earlier_version_is_brought_up_to_date() {
    Host::run(|host| {
        let rig = Rig::start();
        let _device = rig.device("a", "");
        // With a sibling, it keeps its address, and so the old rules still name it.
        let deploy =
            |port| rig.deploy(&manifest("shop", &(public(port, "shop") + &idle("client"))));
        deploy(8080);
        let saved = rig.dir.write("rules", sh("iptables-save"));
        deploy(9090);
        let before = rig.podman.running("");
        sh(&format!("iptables-restore {saved}"));
        wait_until("the page", || host.page(9090) == "shop");
        assert_eq!(rig.podman.running(""), before);
    });
}

#[test]
fn an_internal_network_comes_back_after_its_bridge_is_deleted() {
    Host::run(|_| {
        let rig = Rig::start();
        let _device = rig.device("a", "");
        // So many that the new bridge is seen before the last is back on it.
        let clients = ["a", "b", "c", "d", "e", "f", "g", "z"];
        let all = script("web", "exec httpd -f -h /www") + &clients.map(idle).concat();
        rig.deploy(&manifest("shop", &format!("[networks.default]\ninternal = true\n{all}")));
        sh(&format!("ip link delete {BRIDGE}"));
        for part in clients {
            rig.podman.wait_output(&format!(".{part}."), "timeout 1 wget -qO- web", "base");
        }
    });
}

#[test]
fn a_network_comes_back_after_its_bridge_its_forwarding_or_its_name_server_is_taken_away() {
    Host::run(|host| {
        let rig = Rig::start();
        let device = rig.device("a", "");
        rig.deploy(&manifest("shop", &(public(8080, "shop") + &idle("client"))));
        let before = rig.podman.running("");
        for (fault, event) in [
            ("echo 0 > /proc/sys/net/ipv4/ip_forward", "IP forwarding was turned off"),
            (
                "kill -KILL $(cat /run/containers/networks/aardvark-dns/aardvark.pid)",
                "aardvark-dns had died",
            ),
        ] {
            sh(fault);
            device.wait_log(event);
            wait_until("the page", || host.page(8080) == "shop");
            rig.podman.wait_output(".client.", "timeout 1 wget -qO- web", "shop");
        }
        assert_eq!(rig.podman.running(""), before);
        // For these, podman 5 needs the containers made anew.
        for fault in ["link delete", "address flush"] {
            leave_remains();
            sh(&format!("ip {fault} {BRIDGE}"));
            wait_until("the page", || host.page(8080) == "shop");
            rig.podman.wait_output(".client.", "timeout 1 wget -qO- web", "shop");
        }
    });
}

#[test]
fn a_bridge_gives_way_to_the_lan_and_to_a_name_server_and_reruns_no_job() {
    Host::run(|host| {
        let rig = Rig::start();
        let _device = rig.device("a", "");
        let job = script("job", "echo ran >> /data/log")
            + "restart = 'on-failure'\nvolumes = ['data:/data']\n";
        rig.deploy(&manifest(
            "shop",
            &format!("{}volumes = ['data:/data']\n{job}", public(8080, "shop")),
        ));
        let subnet = || address(&rig, ".web.").rsplit_once('.').unwrap().0.to_owned();

        let lan = subnet();
        leave_remains();
        host.on_lan(&format!("ip address add {lan}.20/24 dev eth0"));
        sh(&format!("ip address add {lan}.200/24 dev eth0"));
        wait_until("the LAN", || {
            sh(&format!("busybox ping -c 1 -W 1 {lan}.20 || true")).contains("1 packets received")
        });
        wait_until("the page", || host.page(8080) == "shop");
        rig.wait_event("network-moved");

        let server = format!("{}.53", subnet());
        let _server = host.use_name_server(&server, "203.0.113.1");
        rig.podman.wait_output(".web.", LOOK_UP, "203.0.113.1");
        assert_eq!(rig.podman.exec(".web.", "cat /data/log"), "ran\n");
    });
}

#[test]
fn a_given_subnet_that_would_hide_a_route_is_not_put_in_place() {
    Host::run(|host| {
        let rig = Rig::start();
        let device = rig.device("a", "");
        rig.deploy(&manifest("shop", &public(8080, "old")));
        sh(&format!("ip route add 172.20.0.0/16 via {NEIGHBOUR_IP}"));
        let new = public(8080, "new") + "[networks.default]\nsubnet = '172.20.5.0/24'";
        rig.wait_beats(&device, 2);
        rig.apply(&manifest("shop", &new), &[]).ok();
        assert_has(
            &wait_diagnosis(&device, "address-clash", "another `subnet`"),
            "172.20.0.0/16 (eth0)",
        );
        assert_eq!(host.page(8080), "old");
        sh("ip route delete 172.20.0.0/16");
        wait_until("the new page", || host.page(8080) == "new");
        device.wait_cleared("address-clash");
    });
}

#[test]
fn a_backend_keeps_its_address_across_updates_crashes_and_a_restart_of_the_agent() {
    let rig = Rig::start();
    let mut device = rig.device("a", "");
    let backend = |page: &str| {
        script("backend", &format!("echo {page} > /www/index.html; exec httpd -f -h /www"))
    };
    rig.deploy(&manifest("shop", &backend("alone")));
    let ask = format!("timeout 1 wget -qO- {}", address(&rig, ".backend."));
    let version = |page| manifest("shop", &(backend(page) + &idle("proxy")));
    rig.deploy(&version("alone"));
    let proxy = rig.podman.running(".proxy.");

    // This one was made before it had a sibling, as any by an earlier agent was.
    let (_, pid) = rig.podman.running(".backend.")[0];
    kill(pid);
    wait_until("its restart", || {
        rig.podman.running(".backend.").iter().any(|(_, new)| *new != pid)
    });
    rig.podman.wait_output(".proxy.", &ask, "alone");
    device.restart();
    rig.deploy(&version("updated"));
    assert_eq!(rig.podman.exec(".proxy.", &ask), "updated\n");
    assert_eq!(rig.podman.running(".proxy."), proxy);
}

#[test]
fn an_isolated_deployment_and_its_neighbours_meet_only_at_published_ports() {
    Host::run(|_| {
        let rig = Rig::start();
        let _device = rig.device("a", "");
        rig.deploy(&manifest("open", &public(8080, "open")));
        rig.deploy(&manifest("plain", &idle("app")));
        rig.deploy(&manifest(
            "bank",
            &format!("isolated = true\n{}{}", public(8081, "bank"), idle("teller")),
        ));
        let get = |from, to: &str| rig.podman.try_exec(from, &format!("timeout 2 wget -qO- {to}"));
        let [open, bank] = [".open.", ".bank.web."].map(|part| address(&rig, part));
        assert_eq!([get(".plain.", &open), get(".teller.", "web")], ["open", "bank"]);
        assert_eq!([get(".plain.", &bank), get(".teller.", &open)], ["", ""]);
        assert_eq!(get(".plain.", &format!("{DEVICE_IP}:8081")), "bank");

        sh("iptables -t mangle -F");
        rig.wait_event("the rules that isolate it");
        assert_eq!(get(".plain.", &bank), "");
    });
}

#[test]
fn a_new_version_waits_for_its_port_while_the_old_one_serves() {
    let (rig, [a, b, c]) = (Rig::start(), [(); 3].map(|()| free_port()));
    let mut device = rig.device("a", "");
    rig.deploy(&manifest("a", &web(a, "old a")));
    rig.deploy(&manifest("b", &web(b, "b")));
    let old = rig.podman.running("");
    rig.apply(&manifest("a", &web(b, "new a")), &[]).ok();
    assert_has(&wait_diagnosis(&device, "port-taken", "free the port"), "the deployment b");
    assert_eq!(rig.podman.running(""), old);
    rig.reboot(&mut device);
    wait_page(a, "old a");
    wait_page(b, "b");

    rig.deploy(&manifest("b", &web(a, "traded b")));
    wait_page(a, "traded b");
    wait_page(b, "new a");

    let listener = std::net::TcpListener::bind(("0.0.0.0", c)).unwrap();
    rig.apply(&manifest("a", &web(c, "third a")), &[]).ok();
    rig.wait_reason(&device, "a", "a process of the device");
    wait_page(b, "new a");
    drop(listener);
    wait_page(c, "third a");
    device.wait_cleared("port-taken");
}
