//! Each deployment's bridge networks, on which its containers find each other by name.

use super::api::{Api, Error, SLOW};
use super::naming::Owner;
use super::routes;
use crate::agent::helper::{self, Request};
use crate::agent::runtime::facts::{HostFacts, Link};
use crate::agent::runtime::{Fault, Instance};
use crate::protocol::names::{DeploymentName, NetworkName, is_host_name};
use crate::protocol::spec::Network;
use crate::sys::digest;
use hyper::{Method, StatusCode};
use ipnet::Ipv4Net;
use serde_json::{Value, json};
use std::net::{IpAddr, Ipv4Addr};
use vecmap::VecMap;

/// Where a bridge goes when podman's own choice would hide something.
const POOLS: [&str; 3] = ["10.90.0.0/15", "172.26.0.0/15", "192.168.128.0/17"];

pub(super) type Subnets = VecMap<NetworkName, Ipv4Net>;

/// Each with its name in the spec, and in podman.
pub(super) fn of<'a>(
    owner: &'a Owner,
    Instance { id, shape }: &'a Instance,
) -> impl Iterator<Item = (&'a NetworkName, String, &'a Network)> {
    let named = |(name, network)| (name, owner.network(&id.deployment, name, network), network);
    shape.networks.iter().map(named)
}

/// podman's own numbering is per storage, and clashes where a host has two.
pub(super) fn bridge(network: &str) -> String {
    format!("podman{}", digest::short(network.as_bytes(), 9))
}

/// Of a network as podman describes it.
pub(super) fn subnet(network: &Value) -> Option<Ipv4Net> {
    network["subnets"][0]["subnet"].as_str()?.parse().ok()
}

pub(super) fn address(subnet: Ipv4Net, slot: u32) -> Option<Ipv4Addr> {
    let address = Ipv4Addr::from_bits(subnet.network().to_bits().checked_add(slot)?);
    (address < subnet.broadcast()).then_some(address)
}

/// How a container joins a network: at the spec's address, or else at `kept`, or else at any.
pub(super) fn attachment(
    instance: &Instance,
    network: &NetworkName,
    kept: Option<Ipv4Addr>,
) -> Value {
    let container = &instance.shape.container;
    let mut given = container.attachments().remove(network).unwrap_or_default();
    given.aliases.push(instance.id.container.to_string());
    given.aliases.extend(container.hostname.clone().filter(|name| is_host_name(name)));
    let address = given.ip.or(kept.map(IpAddr::V4));
    let mut settings = json!({ "aliases": given.aliases, "static_ips": Vec::from_iter(address) });
    // Or its neighbours would go on sending to the hardware address of the one before.
    if let Some(IpAddr::V4(address)) = address {
        let [a, b, c, d] = address.octets();
        settings["static_mac"] = format!("02:46:{a:02x}:{b:02x}:{c:02x}:{d:02x}").into();
    }
    settings
}

fn free_subnet(host: &HostFacts, taken: &[Ipv4Net]) -> Option<Ipv4Net> {
    let pools = POOLS.iter().filter_map(|pool| pool.parse::<Ipv4Net>().ok()?.subnets(24).ok());
    let is_taken =
        |one: &Ipv4Net| taken.iter().any(|other| other.contains(one) || one.contains(other));
    let mut free = pools.flatten().filter(|one| !is_taken(one) && host.clash(*one, &[]).is_none());
    let first = free.next()?;
    let is_clear = |one: &Ipv4Net| !host.routes.iter().any(|route| route.overlaps(*one));
    std::iter::once(first).chain(free).find(is_clear).or(Some(first))
}

/// netavark leaves a bridge in place while anything is on it, even the remains of a start that broke
/// off, and gives its subnet only to a new one.
pub(super) async fn drop_bridge(api: &Api, name: &str, is_removed: bool) {
    let (bridge, peer) = (bridge(name), api.peer().await);
    if peer.shares_host && !peer.is_rootless && routes::has_interface(&bridge) {
        let request = Request::DropBridge { bridge, network: is_removed.then(|| name.into()) };
        // The planner sees it if a container then has no way in.
        let _ = helper::ask::<()>(request, false).await;
    }
}

async fn remove(api: &Api, name: &str) -> Result<(), Error> {
    api.delete(&format!("networks/{name}"), SLOW).await?;
    drop_bridge(api, name, true).await;
    Ok(())
}

/// Of a network as podman describes it.
pub(super) fn link(name: &str, network: &Value, address: Option<Ipv4Addr>) -> Link {
    let has_gateway = network["subnets"][0]["gateway"].is_string();
    Link { bridge: bridge(name), subnet: subnet(network), has_gateway, address }
}

pub(super) async fn ensure(
    api: &Api,
    owner: &Owner,
    instance: &Instance,
    host: &HostFacts,
) -> Result<Subnets, Fault> {
    let (deployment, mut subnets) = (&instance.id.deployment, Subnets::new());
    for (in_spec, name, network) in of(owner, instance) {
        // The agent's own rules can't reach a rootless podman's bridges.
        let is_strict = network.isolated && api.peer().await.is_rootless;
        let create = async |subnet: Option<String>| {
            let body = json!({
                "name": name,
                "labels": owner.labels(Some(deployment)),
                "dns_enabled": true,
                "internal": network.internal,
                "subnets": subnet.map(|subnet| [json!({ "subnet": subnet, "gateway": network.gateway })]),
                "network_interface": bridge(&name),
                "options": is_strict.then(|| json!({ "isolate": "strict" })),
            });
            let made = api.call(Method::POST, "networks/create", body, SLOW).await?;
            Ok::<Value, Error>(serde_json::from_slice(&made).unwrap_or_default())
        };
        let fixed = network.subnet.map(|subnet| subnet.to_string());
        let (about, is_new) = match create(fixed.clone()).await {
            Err(error) if error.is(StatusCode::CONFLICT) => {
                (api.get(&format!("networks/{name}/json")).await?, false)
            }
            Err(Error::Refused(..)) if fixed.is_some() => {
                // The previous version's network may hold the subnet. One in use stays.
                let _ = tidy(api, owner, deployment, std::slice::from_ref(instance)).await;
                (create(fixed.clone()).await?, true)
            }
            made => (made?, true),
        };
        let Some(mut chosen) = subnet(&about) else { continue };
        let mut hidden = host.routes.iter().filter(|route| is_new || !route.is_broad);
        if fixed.is_none() && hidden.any(|route| route.overlaps(chosen)) {
            let all: Vec<Value> = api.get("networks/json").await?;
            let taken: Vec<_> = all.iter().filter_map(subnet).collect();
            let none = || {
                Fault::Passing("each private subnet is in use; give the network a subnet".into())
            };
            chosen = free_subnet(host, &taken).ok_or_else(none)?;
            remove(api, &name).await?;
            create(Some(chosen.to_string())).await?;
        }
        subnets.insert(in_spec.clone(), chosen);
    }
    Ok(subnets)
}

pub(super) async fn tidy(
    api: &Api,
    owner: &Owner,
    deployment: &DeploymentName,
    keep: &[Instance],
) -> Result<(), Error> {
    let kept: Vec<String> =
        keep.iter().flat_map(|instance| of(owner, instance)).map(|(_, name, _)| name).collect();
    let listed: Value =
        api.get(&format!("networks/json?{}", owner.filter(Some(deployment)))).await?;
    let labels = json!(owner.labels(Some(deployment)));
    let ours =
        listed.as_array().into_iter().flatten().filter(|network| network["labels"] == labels);
    let mut outcome = Ok(());
    for name in ours.filter_map(|network| network["name"].as_str()) {
        if !kept.iter().any(|kept| kept == name) {
            outcome = outcome.and(remove(api, name).await);
        }
    }
    outcome
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::agent::runtime::facts::Route;

    #[test]
    fn a_moved_bridge_keeps_clear_of_a_broad_route_if_it_can() {
        let chosen = |routes: &[(&str, bool)]| {
            let route = |(to, is_broad): &(&str, bool)| Route {
                to: to.parse().unwrap(),
                by: "eth0".into(),
                is_broad: *is_broad,
            };
            let host =
                HostFacts { routes: routes.iter().map(route).collect(), ..HostFacts::default() };
            free_subnet(&host, &["10.90.0.0/24".parse().unwrap()]).unwrap().to_string()
        };
        assert_eq!(chosen(&[("10.90.1.53/32", false)]), "10.90.2.0/24");
        assert_eq!(chosen(&[("10.0.0.0/8", true)]), "172.26.0.0/24");
        let everything =
            [("10.0.0.0/8", true), ("172.16.0.0/12", false), ("192.168.0.0/16", false)];
        assert_eq!(chosen(&everything), "10.90.1.0/24");
    }
}
