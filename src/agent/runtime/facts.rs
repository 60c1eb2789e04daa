//! What a container depends on beyond its spec: facts of the host, and those that it was made with.
//! Plain data.

use super::{Instance, ObservedContainer};
use crate::agent::helper::Firewall;
use crate::config::Stamp;
use crate::protocol::is_default;
use crate::protocol::names::NetworkName;
use crate::protocol::spec::{Container, Port};
use crate::sys::gather::Gather;
use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use vecmap::{VecMap, VecSet};

/// The facts that cost something to find out, as far as anyone asks for them.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Needs {
    pub devices: BTreeSet<String>,
    pub controllers: bool,
    pub firewall: bool,
    /// Those that the device must go on reaching: NATS, the hub and registries.
    pub servers: VecSet<Ipv4Addr>,
}

/// By default nothing is known, and so nothing is amiss.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct HostFacts {
    /// A digest of the DNS settings, while they name a server.
    pub resolver: Option<String>,
    /// Differs once their file has been written, even with the same.
    pub resolver_file: Option<Stamp>,
    /// The numbers of the device nodes at each path.
    pub nodes: VecMap<String, VecSet<u64>>,
    /// The cgroup controllers that are off.
    pub lacking: BTreeSet<String>,
    /// What a bridge would cut the device off from.
    pub routes: Vec<Route>,
    /// The device's own, where aardvark-dns keeps port 53 from being published on all.
    pub addresses: VecSet<Ipv4Addr>,
    /// Those of podman's that are up, with their subnets, where the agent can see them.
    pub bridges: Option<Vec<(String, Ipv4Net)>>,
    /// The kernel passes nothing on to containers, or from them.
    pub has_stopped_forwarding: bool,
    /// aardvark-dns, which gives containers each other's names and the world's, has died.
    pub has_lost_name_server: bool,
    /// The addresses of containers whose names it also gives a dead address for.
    pub twinned: Vec<Ipv4Addr>,
    pub firewall: Option<Firewall>,
    /// Why device nodes or the firewall can't be seen.
    pub blindness: Option<String>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Route {
    pub to: Ipv4Net,
    /// An interface, or a word for what is at that address.
    pub by: String,
    /// So wide, as a VPN's can be, that it only steers the choice of a new subnet.
    pub is_broad: bool,
}

/// A container's place in each of its subnets, counted from the subnet's own address.
pub(crate) type Slots = VecMap<NetworkName, u32>;

/// What a container was made with that its spec doesn't say. It is kept in a label.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Setup {
    #[serde(skip_serializing_if = "is_default")]
    pub nodes: VecMap<String, VecSet<u64>>,
    /// The controllers whose limits were left out.
    #[serde(skip_serializing_if = "is_default")]
    pub unlimited: BTreeSet<String>,
    /// Where port 53 is published.
    #[serde(skip_serializing_if = "is_default")]
    pub addresses: VecSet<Ipv4Addr>,
    #[serde(skip_serializing_if = "is_default")]
    pub slots: Slots,
    /// The device allows `host-network`. It holds only for the moment, so it isn't kept.
    #[serde(skip)]
    pub may_join_any: bool,
}

/// A container that exists, with what it has of the host.
#[derive(Debug, Clone, PartialEq)]
pub struct Observed {
    pub found: ObservedContainer,
    /// None from a runtime that can't tell.
    pub details: Option<Details>,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Details {
    pub setup: Setup,
    /// The networks that it is attached to.
    pub links: VecMap<NetworkName, Link>,
    /// While it runs. Someone may have attached it to other networks too.
    pub addresses: Vec<Ipv4Addr>,
    /// It has ended along with its monitor, so podman can neither tell how nor start it again.
    pub is_orphaned: bool,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Link {
    pub bridge: String,
    pub subnet: Option<Ipv4Net>,
    /// Under CNI, an internal one has none.
    pub has_gateway: bool,
    /// While the container runs.
    pub address: Option<Ipv4Addr>,
    /// The agent didn't make it, or it is no bridge.
    pub is_foreign: bool,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct StoredImage {
    /// Its first layer. Images that differ in that share none.
    pub base: String,
    pub bytes: u64,
}

/// A repair that restarts nothing.
#[derive(Debug, Clone, PartialEq)]
pub enum Mend {
    Resolver,
    /// Attaches it afresh, so that podman writes its rules again. One that runs keeps its addresses.
    Reconnect(Slots),
    Isolate,
    /// Removes what leads its ports or its name elsewhere.
    Leftovers,
    Flows,
}

/// The paths on the host of a container's `devices`.
pub(crate) fn device_paths(container: &Container) -> impl Iterator<Item = &str> {
    container.devices.iter().filter_map(|node| node.0.split(':').next())
}

/// The controllers that a container's limits need.
pub(crate) fn controllers(container: &Container) -> impl Iterator<Item = &'static str> {
    let Container { memory, cpus, pids, advanced, .. } = container;
    let has = |starts: &[&str]| {
        advanced.0.keys().any(|key| starts.iter().any(|start| key.starts_with(start)))
    };
    let all = [
        ("memory", memory.is_some() || has(&["mem"])),
        ("cpu", cpus.is_some() || has(&["cpu_"])),
        ("cpuset", has(&["cpuset"])),
        ("pids", pids.is_some()),
        ("io", has(&["blkio_", "weight_", "device_read_", "device_write_"])),
    ];
    all.into_iter().filter_map(|(name, is_needed)| is_needed.then_some(name))
}

/// Why a container may not be on a network that [`Link::is_foreign`].
pub(crate) fn foreign_network(name: &str) -> String {
    format!(
        "the network {name} is the device's own; add \"host-network\" to `allow` under [agent] in its config"
    )
}

/// Whether it takes port 53 of every address, and so of the bridges too.
pub(crate) fn covers_dns(port: &Port) -> bool {
    let covers = |first: u16| first <= 53 && 53 - first < port.count;
    port.host.is_some_and(covers) && port.ip.is_none_or(|ip| ip == Ipv4Addr::UNSPECIFIED)
}

impl Setup {
    /// What `instance` would be made with now.
    pub fn of(instance: &Instance, host: &HostFacts, slots: Slots) -> Self {
        let container = &instance.shape.container;
        let known = |path: &str| Some((path.to_owned(), host.nodes.get(path)?.clone()));
        let lacking = controllers(container).filter(|name| host.lacking.contains(*name));
        let has_dns = container.ports.iter().any(covers_dns);
        Self {
            nodes: device_paths(container).filter_map(known).gather(),
            unlimited: lacking.map(Into::into).gather(),
            addresses: host.addresses.iter().copied().filter(|_| has_dns).gather(),
            slots,
            may_join_any: false,
        }
    }

    /// `ports` as podman is asked for them.
    pub fn publish(&self, ports: &[Port]) -> Vec<Port> {
        let mut all = Vec::new();
        for port in ports {
            match covers_dns(port) && !self.addresses.is_empty() {
                true => all.extend(
                    self.addresses.iter().map(|ip| Port { ip: Some((*ip).into()), ..*port }),
                ),
                false => all.push(*port),
            }
        }
        all
    }
}

impl Route {
    pub fn overlaps(&self, subnet: Ipv4Net) -> bool {
        self.to.contains(&subnet) || subnet.contains(&self.to)
    }
}

impl HostFacts {
    /// Whether its bridge is gone, down, or on another subnet.
    pub fn has_lost(&self, link: &Link) -> bool {
        let wanted = link.subnet.filter(|_| link.has_gateway).map(|to| (link.bridge.clone(), to));
        self.bridges.as_ref().zip(wanted).is_some_and(|(all, wanted)| !all.contains(&wanted))
    }

    /// What a bridge on `subnet` would hide. The addresses in `own` are meant to be behind it.
    pub fn clash(&self, subnet: Ipv4Net, own: &[Ipv4Addr]) -> Option<&Route> {
        let is_own = |route: &Route| own.iter().any(|address| route.to == Ipv4Net::from(*address));
        self.routes.iter().find(|route| !route.is_broad && route.overlaps(subnet) && !is_own(route))
    }
}
