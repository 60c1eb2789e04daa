//! The top-level networks, and how each service is attached.

use super::{Project, given, name, only_values, put};
use crate::config::document::{Field, Table};
use crate::control::manifest::advanced;
use crate::control::manifest::fields::{each, flag, string};
use crate::protocol::names::NetworkName;
use crate::protocol::spec::advanced::{CONTAINER, NETWORK};
use crate::protocol::spec::{Attachment, Container, Network, NetworkMode, Subnet};
use ipnet::IpNet;
use serde_json::json;
use std::net::IpAddr;

/// Of Docker's bridge, with the values that podman's has anyway.
const BRIDGE_DEFAULTS: [(&str, &str); 4] = [
    ("com.docker.network.bridge.enable_icc", "true"),
    ("com.docker.network.bridge.enable_ip_masquerade", "true"),
    ("com.docker.network.bridge.host_binding_ipv4", "0.0.0.0"),
    ("com.docker.network.bridge.default_bridge", "false"),
];

/// The name that a volume or a network has outside the project, and whether it is external.
pub(super) fn outer_name<'a>(table: &Table<'a>) -> (Option<Field<'a>>, bool) {
    let external = table.get("external");
    let old_form =
        external.iter().filter(|field| field.is_table()).find_map(|one| one.map().get("name"));
    let is_external = external.is_some_and(|field| field.is_table() || flag(&field));
    (old_form.or(given(table, "name")), is_external)
}

pub(super) fn declared(project: &mut Project<'_, '_>, key: &str, field: &Field<'_>) -> Network {
    let (table, mut network) = (field.map(), Network::default());
    let (name, is_external) = outer_name(&table);
    if name.is_some() || is_external {
        let name = name.and_then(|field| field.text()).unwrap_or(key);
        advanced::set(&mut network.advanced, NETWORK, "name", field, json!(name));
    }
    if is_external {
        network.advanced.0.insert("external".into(), json!(true));
        return network;
    }
    only_values(&table, "driver", &["bridge", "macvlan", "ipvlan"]);
    only_values(&table, "enable_ipv4", &["true"]);
    let driver = given(&table, "driver").and_then(|field| field.scalar());
    if let Some(driver @ ("macvlan" | "ipvlan")) = driver {
        network.advanced.0.insert("driver".into(), json!(driver));
    }
    network.internal = table.get("internal").is_some_and(|field| flag(&field));
    for (key, option) in table.section("driver_opts").entries() {
        let ours = match key {
            "parent" if !network.is_bridge() => "parent",
            "macvlan_mode" | "ipvlan_mode" if !network.is_bridge() => "mode",
            "com.docker.network.driver.mtu" => "mtu",
            "com.docker.network.enable_ipv6" => "ipv6",
            "com.docker.network.bridge.name" => {
                project.note(&option, "the bridge's name is ignored; the agent picks one");
                continue;
            }
            _ if BRIDGE_DEFAULTS.contains(&(key, option.scalar().unwrap_or_default())) => continue,
            _ => {
                option.fail::<()>("podman has no such option; create the network on the device, and make it external");
                continue;
            }
        };
        advanced::read(&mut network.advanced, NETWORK, ours, &option);
    }
    if let Some(field) = given(&table, "enable_ipv6") {
        advanced::read(&mut network.advanced, NETWORK, "ipv6", &field);
    }
    let ipam = table.section("ipam");
    only_values(&ipam, "driver", &["default"]);
    ipam.get("config").iter().flat_map(Field::list).for_each(|one| _ = pool(&mut network, &one));
    if !network.is_bridge() && network.subnets().next().is_none() {
        field.fail::<()>("give the subnet of the device's network, under ipam.config");
    } else if network.is_bridge() && network.reaches_the_host() {
        project
            .note(field, format!("{key} has a public subnet, so devices must allow host-network"));
    }
    network
}

fn pool(network: &mut Network, field: &Field<'_>) -> Option<()> {
    let table = field.map();
    let subnet: IpNet = given(&table, "subnet")?.parse()?;
    let gateway: Option<IpAddr> = given(&table, "gateway").and_then(|field| field.parse());
    let range: Option<IpNet> = given(&table, "ip_range").and_then(|field| field.parse());
    if gateway.is_some_and(|ip| !subnet.contains(&ip))
        || range.is_some_and(|net| !subnet.contains(&net))
    {
        return field.fail(format_args!("its gateway and ip_range must lie in {subnet}"));
    }
    let mut further = vec![("ranges", range.map(|net| net.to_string()))];
    if network.is_bridge() && network.subnet.is_none() && Subnet::is_private(subnet) {
        (network.subnet, network.gateway) = (Some(Subnet(subnet.trunc())), gateway);
    } else {
        further.push(("subnets", Some(subnet.trunc().to_string())));
        further.push(("gateways", gateway.map(|ip| ip.to_string())));
    }
    for (key, text) in further {
        text.into_iter().for_each(|text| advanced::push(&mut network.advanced, key, text));
    }
    Some(())
}

pub(super) fn attach(one: &mut Container, field: &Field<'_>) {
    for (key, at, settings) in super::names(field) {
        let Some(name) = name::<NetworkName>(&at, key) else { continue };
        let get = |key| given(settings.as_ref()?, key);
        for key in ["ipv6_address", "mac_address", "interface_name"] {
            get(key).iter().for_each(|field| put(one, key, name.as_str(), field));
        }
        let aliases = get("aliases").map(|field| each(&field, string)).unwrap_or_default();
        let ip = get("ipv4_address").and_then(|field| field.parse());
        one.networks.insert(name, Attachment { aliases, ip });
    }
}

pub(super) fn add_alias(container: &mut Container, alias: &str) {
    container.networks = container.attachments();
    container.networks.values_mut().for_each(|attachment| attachment.aliases.push(alias.into()));
}

pub(super) fn mode(
    project: &Project<'_, '_>,
    one: &mut Container,
    field: &Field<'_>,
) -> Option<()> {
    let mut mode = field.text()?.to_owned();
    // One that joins another's may be joined in turn.
    for _ in 0..project.root.section("services").entries().take(32).count() {
        let Some(key) = project.sibling(&mode) else { break };
        let theirs = project.root.section("services").section(key).get("network_mode");
        match theirs.and_then(|field| field.scalar()) {
            Some(theirs) if theirs == "host" || theirs.contains(':') => mode = theirs.into(),
            _ => break,
        }
    }
    one.network = match mode.as_str() {
        "host" => NetworkMode::Host,
        "none" => NetworkMode::None,
        "bridge" | "default" | "" => NetworkMode::Bridge,
        _ if mode.contains(':') => {
            let owner = project.owner(one, field, &mode)?;
            advanced::set(&mut one.advanced, CONTAINER, "network_mode", field, json!(owner));
            NetworkMode::None
        }
        _ => {
            return field.fail("use host, none, bridge or service:NAME, or list it under networks");
        }
    };
    Some(())
}

/// Takes out what has no effect in the container's network, as Docker does.
pub(super) fn drop_needless(project: &mut Project<'_, '_>, one: &mut Container, table: &Table<'_>) {
    let is_joined = one.joined("network_mode").is_some();
    let mut note = |key, was_there: bool, why| {
        if let Some(field) = table.get(key).filter(|_| was_there) {
            project.note(&field, format!("{key} is ignored; {why}"));
        }
    };
    if is_joined {
        for key in ["ports", "dns", "extra_hosts", "networks"] {
            let asked = table.get(key).filter(|field| !field.list().is_empty());
            asked.into_iter().for_each(|field| {
                _ = field.fail::<()>("move this to the service whose network it shares")
            });
        }
        for key in ["dns_search", "dns_opt"] {
            note(key, one.advanced.0.remove(key).is_some(), "it has the other service's");
        }
    } else if one.network != NetworkMode::Bridge {
        let why = "on the host's network, or none, nothing is published";
        note("ports", !std::mem::take(&mut one.ports).is_empty(), why);
    }
    if let Some(field) = given(table, "mac_address") {
        let listed = table.get("networks").map(|all| super::names(&all)).unwrap_or_default();
        let ranked = listed.iter().filter_map(|(key, at, settings)| {
            let priority: i32 = settings.as_ref()?.get("priority")?.number()?;
            Some((std::cmp::Reverse(priority), name::<NetworkName>(at, key)?))
        });
        let first = ranked.min().map(|(_, name)| name).or(one.attachments().into_keys().next());
        note("mac_address", first.is_none(), "it has no network of its own");
        first.iter().for_each(|name| put(one, "mac_address", name.as_str(), &field));
    }
}
