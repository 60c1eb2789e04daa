//! The networks on which containers find each other by name: each deployment's own, and those that
//! deployments share by a name, which the agent makes unless the device has them.

use super::api::{Api, Error, SLOW, encode};
use super::naming::Owner;
use super::routes;
use crate::agent::helper::{self, Request};
use crate::agent::runtime::facts::{self, HostFacts, Link, Setup};
use crate::agent::runtime::{Fault, Instance};
use crate::protocol::labels::Labels;
use crate::protocol::names::{DeploymentName, NetworkName, is_host_name};
use crate::protocol::spec::Network;
use crate::sys::digest;
use hyper::{Method, StatusCode};
use ipnet::{IpNet, Ipv4Net};
use serde_json::{Value, json};
use std::net::{IpAddr, Ipv4Addr};
use vecmap::VecMap;

/// Where a bridge goes when podman's own choice would hide something.
const POOLS: [&str; 3] = ["10.90.0.0/15", "172.26.0.0/15", "192.168.128.0/17"];

/// Marks a network that deployments share, with a digest of its settings.
const SHARED: &str = "fleet-agent.shared";
const FLEET: &str = "fleet-agent.fleet";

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
    network["subnets"].as_array()?.iter().find_map(|pool| pool["subnet"].as_str()?.parse().ok())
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
    let own = |key| container.advanced.get(key)[network.as_str()].as_str();
    let second = own("ipv6_address").and_then(|address| address.parse().ok());
    let addresses = Vec::from_iter(address.into_iter().chain(second));
    let mut settings = json!({ "aliases": given.aliases, "static_ips": addresses });
    // Or its neighbours would go on sending to the hardware address of the one before.
    let takes_mac = instance.shape.networks.get(network).is_some_and(|one| {
        !one.advanced.has("external") && one.advanced.text("driver") != Some("ipvlan")
    });
    if let Some(IpAddr::V4(address)) = address.filter(|_| takes_mac) {
        let [a, b, c, d] = address.octets();
        settings["static_mac"] = format!("02:46:{a:02x}:{b:02x}:{c:02x}:{d:02x}").into();
    }
    for (key, theirs) in [("mac_address", "static_mac"), ("interface_name", "interface_name")] {
        own(key).into_iter().for_each(|value| settings[theirs] = value.into());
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

async fn remove(api: &Api, name: &str, with_containers: bool) -> Result<(), Error> {
    api.delete(&format!("networks/{name}?force={with_containers}"), SLOW).await?;
    drop_bridge(api, name, true).await;
    Ok(())
}

/// Of a network as podman describes it.
pub(super) fn link(name: &str, network: &Value, address: Option<Ipv4Addr>) -> Link {
    let is_bridge = network["driver"] == "bridge";
    Link {
        bridge: network["network_interface"].as_str().map_or_else(|| bridge(name), Into::into),
        subnet: subnet(network).filter(|_| is_bridge),
        has_gateway: network["subnets"][0]["gateway"].is_string(),
        address,
        is_foreign: false,
    }
}

/// Whether the agent made it for deployments to share. Agents of one fleet may share a podman too.
fn is_shared(owner: &Owner, network: &Value) -> bool {
    network["labels"][SHARED].is_string() && network["labels"][FLEET] == owner.fleet.as_str()
}

/// Whether a network that a spec names takes `host-network`.
pub(super) fn is_foreign(owner: &Owner, network: &Value) -> bool {
    !is_shared(owner, network) || network["driver"] != "bridge"
}

/// Of what a shared network is made with. Empty if the spec asks for nothing but its name.
fn settings(network: &Network) -> String {
    let is_plain = network.subnet.is_none()
        && !network.internal
        && network.advanced.0.keys().all(|key| key == "name" || key == "external");
    digest::short(json!(network).to_string().as_bytes(), if is_plain { 0 } else { 8 })
}

fn pools(network: &Network) -> Vec<Value> {
    let gateways = || network.advanced.list("gateways").filter_map(|ip| ip.parse::<IpAddr>().ok());
    let ranges = || network.advanced.list("ranges").filter_map(|net| net.parse::<IpNet>().ok());
    let pool = |subnet: IpNet| {
        let own = network.gateway.filter(|_| network.subnet.is_some_and(|own| own.0 == subnet));
        let gateway = own.or(gateways().find(|ip| subnet.contains(ip)));
        let range = ranges().find(|range| subnet.contains(range));
        let range =
            range.map(|net| json!({ "start_ip": net.network(), "end_ip": net.broadcast() }));
        json!({ "subnet": subnet.trunc().to_string(), "gateway": gateway, "lease_range": range })
    };
    network.subnets().map(pool).collect()
}

/// podman's request to create it. It picks a subnet if there is none.
fn request(name: &str, network: &Network, labels: Labels, is_rootless: bool) -> Value {
    let given = &network.advanced;
    let mut body = json!({
        "name": name,
        "labels": labels,
        "driver": given.text("driver").unwrap_or("bridge"),
        "dns_enabled": network.is_bridge(),
        "internal": network.internal,
        "ipv6_enabled": given.has("ipv6"),
        "subnets": pools(network),
        "network_interface": if network.is_bridge() { bridge(name).into() } else { given.get("parent").clone() },
    });
    // The agent's own rules can't reach a rootless podman's bridges.
    let isolate = (network.isolated && is_rootless).then(|| "strict".into());
    let mtu = given.get("mtu").as_u64().map(|mtu| mtu.to_string());
    for (key, value) in
        [("isolate", isolate), ("mtu", mtu), ("mode", given.text("mode").map(Into::into))]
    {
        value.into_iter().for_each(|value: String| body["options"][key] = value.into());
    }
    body
}

/// A shared network, if the device has it as `network` needs it. None if it is to be made.
async fn find_shared(
    api: &Api,
    owner: &Owner,
    name: &str,
    network: &Network,
    setup: &Setup,
) -> Result<Option<Value>, Fault> {
    let about: Value = match api.get(&format!("networks/{name}/json")).await {
        Err(error) if error.is(StatusCode::NOT_FOUND) => return Ok(None),
        about => about?,
    };
    let (wanted, made) = (settings(network), &about["labels"][SHARED]);
    if is_foreign(owner, &about) && !setup.may_join_any {
        return Err(Fault::Passing(facts::foreign_network(name)));
    } else if network.advanced.has("external") || !is_shared(owner, &about) || *made == wanted {
        return Ok(Some(about));
    }
    // Those who came first asked for no settings, and their containers are made anew on the next one.
    let path = format!("containers/json?all=true&filters={}", encode(json!({ "network": [name] })));
    let members: Value = api.get(&path).await?;
    let mut members = members.as_array().into_iter().flatten();
    let may_evict = *made == "" && members.all(|one| one["Labels"][FLEET] == owner.fleet.as_str());
    match remove(api, name, may_evict).await {
        Ok(()) => Ok(None),
        Err(_) if wanted.is_empty() => Ok(Some(about)),
        Err(Error::Down(cause)) => Err(Fault::Down(cause)),
        // The version before may have been on it as it is.
        Err(_) => Err(Fault::Release(format!(
            "the network {name} is in use with other settings; give it the same in each deployment"
        ))),
    }
}

pub(super) async fn ensure(
    api: &Api,
    owner: &Owner,
    instance: &Instance,
    setup: &Setup,
    host: &HostFacts,
) -> Result<Subnets, Fault> {
    let (deployment, mut subnets) = (&instance.id.deployment, Subnets::new());
    for (in_spec, name, network) in of(owner, instance) {
        let (mut labels, mut found) = (owner.labels(Some(deployment)), None);
        if network.shared_name().is_some() {
            found = find_shared(api, owner, &name, network, setup).await?;
            labels = owner.labels(None);
            labels.insert(SHARED.into(), settings(network));
            let given = instance.shape.container.networks.get(in_spec).and_then(|one| one.ip);
            if found.is_none() && given.is_some() && network.subnets().next().is_none() {
                let words = format!("there is no network {name}; create it on the device");
                return Err(Fault::Passing(words));
            }
        }
        let mut body = request(&name, network, labels, api.peer().await.is_rootless);
        let create = async |body: &Value| {
            let made = api.call(Method::POST, "networks/create", body.clone(), SLOW).await?;
            Ok::<Value, Error>(serde_json::from_slice(&made).unwrap_or_default())
        };
        let is_fixed = network.subnets().next().is_some();
        let (about, is_new) = match found {
            Some(about) => (about, false),
            None => match create(&body).await {
                Err(error) if error.is(StatusCode::CONFLICT) => {
                    (api.get(&format!("networks/{name}/json")).await?, false)
                }
                Err(Error::Refused(..)) if is_fixed => {
                    // The previous version's network may hold the subnet. One in use stays.
                    let _ = tidy(api, owner, deployment, std::slice::from_ref(instance)).await;
                    (create(&body).await?, true)
                }
                made => (made?, true),
            },
        };
        let Some(mut chosen) = link(&name, &about, None).subnet else { continue };
        let may_move = network.subnets().all(|net| net.addr().is_ipv6())
            && (network.shared_name().is_none() || is_shared(owner, &about));
        let mut hidden = host.routes.iter().filter(|route| is_new || !route.is_broad);
        if may_move && hidden.any(|route| route.overlaps(chosen)) {
            let all: Vec<Value> = api.get("networks/json").await?;
            let taken: Vec<_> = all.iter().filter_map(subnet).collect();
            let none = || {
                Fault::Passing("each private subnet is in use; give the network a subnet".into())
            };
            chosen = free_subnet(host, &taken).ok_or_else(none)?;
            remove(api, &name, false).await?;
            let moved = json!({ "subnet": chosen.to_string() });
            body["subnets"] = [moved].into_iter().chain(pools(network)).collect();
            create(&body).await?;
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
    let listed: Value = api.get(&format!("networks/json?{}", owner.filter(None))).await?;
    let labels = json!(owner.labels(Some(deployment)));
    let mut outcome = Ok(());
    for network in listed.as_array().into_iter().flatten() {
        let name = network["name"].as_str().filter(|name| !kept.iter().any(|kept| kept == name));
        match name {
            Some(name) if network["labels"] == labels => {
                outcome = outcome.and(remove(api, name, false).await)
            }
            // podman refuses while another deployment is on it.
            Some(name) if is_shared(owner, network) => drop(remove(api, name, false).await),
            _ => {}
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
