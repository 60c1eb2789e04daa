//! What the host's routing tables say of where a bridge may go.

use crate::agent::runtime::facts::{HostFacts, Route};
use crate::sys::netlink::{self, DUMP, fixed};
use crate::sys::{kernel, task};
use ipnet::Ipv4Net;
use rustix::net::netdevice::{index_to_name, name_to_index};
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixDatagram;

// From linux/rtnetlink.h.
/// To IPv4's addresses, routes and settings, forwarding among them.
const CHANGES: u32 = 0x10 | 0x40 | 1 << 23;
const GET: u16 = 26;
const HEAD_BYTES: usize = 12;
const IPV4: u8 = 2;
const UNICAST: u8 = 1;
const LOCAL: u8 = 2;
const DESTINATION: u16 = 1;
const INTERFACE: u16 = 4;
const GATEWAY: u16 = 5;
const OWN_ADDRESS: u16 = 7;

/// A route wider than this is a way to everywhere, as a VPN's two halves are.
const WIDEST: u8 = 8;
/// A route to all of a private range, as a VPN has, leads to few of its addresses, unless it is a LAN's.
const PRIVATE_RANGES: [&str; 3] = ["10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16"];
/// podman keeps its own bridges apart by itself.
const PODMAN: [&str; 2] = ["podman", "cni-podman"];
/// Docker's bridges come and go with its networks, and nobody asks for DNS there.
const DOCKER: [&str; 2] = ["docker", "br-"];

pub(super) fn alarm() -> io::Result<OwnedFd> {
    netlink::subscribe(None, CHANGES)
}

pub(super) fn has_interface(name: &str) -> bool {
    UnixDatagram::unbound().is_ok_and(|socket| name_to_index(&socket, name).is_ok())
}

/// `host` with the routes, the addresses and the bridges, if they can be read.
pub(super) async fn facts(host: HostFacts) -> HostFacts {
    let mut routed = host.clone();
    // It waits for the kernel's lock on all networking.
    let routed = task::blocking(move || read(&mut routed).map(|()| routed)).await;
    routed.inspect_err(|error| tracing::debug!("can't read the routes: {error}")).unwrap_or(host)
}

fn read(host: &mut HostFacts) -> io::Result<()> {
    let (socket, mut request) = (UnixDatagram::unbound()?, [0; HEAD_BYTES]);
    request[0] = IPV4;
    let mut bridges = Vec::new();
    netlink::ask(None, GET, DUMP, &request, &mut |message| {
        let Some((head, rest)) = message.split_first_chunk::<HEAD_BYTES>() else { return };
        let (prefix, kind) = (head[1], head[7]);
        let address = |attribute| fixed(rest, &[attribute]).map(Ipv4Addr::from);
        let index = fixed(rest, &[INTERFACE]).map(u32::from_ne_bytes);
        let by = index.and_then(|index| index_to_name(&socket, index).ok()).unwrap_or_default();
        let is_of = |makers: [&str; 2]| makers.iter().any(|start| by.starts_with(start));
        let to = address(DESTINATION).and_then(|to| Ipv4Net::new(to, prefix).ok());
        if is_of(PODMAN) {
            return bridges.extend(to.filter(|_| kind == UNICAST).map(|to| (by, to)));
        }
        let to = to.filter(|_| prefix >= WIDEST && [UNICAST, LOCAL].contains(&kind));
        if kind == LOCAL && prefix == 32 && !is_of(DOCKER) {
            host.addresses.extend(address(DESTINATION));
        }
        let is_lan = address(GATEWAY).is_none() && address(OWN_ADDRESS).is_some();
        let is_broad =
            !is_lan && to.is_some_and(|to| PRIVATE_RANGES.contains(&to.to_string().as_str()));
        host.routes.extend(to.map(|to| Route { to, by: by.clone(), is_broad }));
        host.routes.extend(address(GATEWAY).map(|to| Route { to: to.into(), by, is_broad: false }));
    })?;
    host.bridges = Some(bridges);
    host.has_stopped_forwarding =
        kernel::read_value("/proc/sys/net/ipv4/ip_forward").as_deref() == Some("0");
    Ok(())
}
