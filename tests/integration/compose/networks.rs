//! Shared, external and macvlan networks, and addresses.

use super::*;

fn on_front(service: &str, declaration: &str) -> String {
    format!(
        "services: {{ {service}: {{ <<: *idle, command: httpd -f -h /www, networks: [front] }} }}\n\
         networks: {{ front: {declaration} }}"
    )
}

#[test]
fn deployments_that_name_one_network_reach_each_other_and_the_last_removes_it() {
    Host::run(|_| {
        let rig = Rig::start();
        let _device = rig.device("a", "");
        rig.up("shop", &on_front("web", "{ external: true, name: proxy }"));
        rig.up("edge", &on_front("gate", "{ name: proxy }"));
        rig.assert_seen(&[
            (".gate.", "wget -qO- web", "base"),
            (".web.", "wget -qO- gate", "base"),
        ]);
        let exists = || rig.podman.run(&["network", "ls"]).contains("proxy");

        // A new device may get the one that only joins it first.
        rig.up(
            "edge",
            &on_front("gate", "{ name: proxy, ipam: { config: [{ subnet: 10.77.0.0/24 }] } }"),
        );
        rig.podman.wait_output(".web.", "ip address; wget -qO- gate", "inet 10.77.0.");
        rig.podman.wait_output(".gate.", "wget -qO- web", "base");
        rig.ctl(&["delete", "deployment", "shop", "--yes", "--wait"]).ok();
        assert!(exists());

        rig.up("edge", &on_front("gate", "{ name: proxy }"));
        assert!(!rig.podman.exec(".gate.", "ip address").contains("inet 10.77.0."));
        rig.ctl(&["delete", "deployment", "edge", "--yes", "--wait"]).ok();
        wait_until("the network to go", || !exists());
    });
}

#[test]
fn a_network_that_the_agent_did_not_make_takes_host_network_and_stays() {
    Host::run(|_| {
        let rig = Rig::start();
        let device = rig.device("a", "");
        rig.podman.run(&["network", "create", "--subnet", "10.78.0.0/24", "front"]);
        rig.podman.run(&["run", "-d", "--name", "theirs", "--network", "front", IMAGE]);
        let services = on_front("web", "{ external: true }")
            .replace("[front]", "{ front: { ipv4_address: 10.78.0.9 } }");
        rig.compose("shop", &services, &[]).ok();
        rig.wait_reason(&device, "shop", "add \"host-network\" to `allow`");
        let allow = |words: &str| {
            device.dir.write("config.toml", rig.config("a", &format!("allow = [{words}]")).1);
            device.signal(Signal::HUP);
        };
        allow("'host-network'");
        rig.podman.wait_output(".web.", "wget -qO- theirs", "base");
        rig.assert_seen(&[("theirs", "wget -qO- 10.78.0.9", "base")]);
        allow("");
        device.wait_condition("network-forbidden");
        wait_until("web to stop", || rig.podman.running(".web.").is_empty());
        rig.ctl(&["delete", "deployment", "shop", "--yes", "--wait"]).ok();
        assert_has(&rig.podman.run(&["network", "ls"]), "front");
    });
}

#[test]
fn a_macvlan_container_is_on_the_lan() {
    Host::run(|host| {
        let rig = Rig::start();
        let device = rig.device("a", "allow = ['host-network']");
        rig.up(
            "shop",
            "services:
  web:
    <<: *idle
    command: httpd -f -h /www
    networks: { lan: { ipv4_address: 192.0.2.50, mac_address: '02:00:00:00:00:50' } }
  other: { <<: *idle, networks: [lan] }
networks:
  lan:
    driver: macvlan
    driver_opts: { parent: eth0, macvlan_mode: bridge }
    ipam: { config: [{ subnet: 192.0.2.0/24, gateway: 192.0.2.1, ip_range: 192.0.2.64/30 }] }",
        );
        assert_eq!(host.on_lan("curl -s -m 5 192.0.2.50"), "base");
        assert_has(&host.on_lan("ip neighbour"), "02:00:00:00:00:50");
        assert_has(&rig.podman.exec(".other.", "ip address"), "inet 192.0.2.6");
        let before = rig.podman.running(".shop.");
        rig.wait_beats(&device, 4);
        assert_eq!(rig.podman.running(".shop."), before);
        assert!(!rig.ctl(&["get", "events"]).ok().contains("network-"));
    });
}

#[test]
fn addresses_and_names_are_as_given_and_host_gateway_leads_to_the_device() {
    Host::run(|host| {
        let rig = Rig::start();
        let _device = rig.device("a", "allow = ['host-network']");
        host.set_resolver("search old.example\nnameserver 192.0.2.1\n");
        let notes = rig.up(
            "shop",
            "services:
  on.host: { <<: *idle, command: httpd -f -p 8099 -h /www, network_mode: host, ports: ['8099:8099'] }
  db.main: { <<: *idle, command: httpd -f -h /www, mac_address: '02:00:00:00:00:07' }
  app:
    <<: *idle
    extra_hosts: ['host.docker.internal:host-gateway']
    dns_search: own.example
    networks: { default: , six: { ipv4_address: 10.79.0.9, ipv6_address: 'fd00:79::9', interface_name: back0 } }
networks:
  six:
    enable_ipv6: true
    internal: true
    driver_opts: { com.docker.network.driver.mtu: 1400 }
    ipam: { config: [{ subnet: 10.79.0.0/24 }, { subnet: 'fd00:79::/64' }] }",
        );
        assert_has(&notes, "ports is ignored");
        let addresses =
            "ip address show back0 | grep -oE 'mtu [0-9]+|10.79.0.9|fd00:79::9' | xargs";
        rig.assert_seen(&[
            (".app.", "wget -qO- host.docker.internal:8099", "base"),
            (".app.", "wget -qO- db.main", "base"),
            (".app.", addresses, "mtu 1400 10.79.0.9 fd00:79::9"),
            (".db-main.", "cat /sys/class/net/eth0/address", "02:00:00:00:00:07"),
        ]);
        host.set_resolver("search new.example\nnameserver 192.0.2.1\noptions edns0\n");
        rig.podman.wait_output(".app.", "cat /etc/resolv.conf", "edns0");
        assert_has(&rig.podman.exec(".app.", "grep search /etc/resolv.conf"), "own.example");
    });
}
