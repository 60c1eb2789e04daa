//! The kernel decides where a flow goes at its first packet. A sender that never pauses therefore
//! keeps reaching a container that is gone, or the host, unless its flow is forgotten.

use crate::protocol::spec::{Port, Transport};
use crate::sys::netlink::{self, ACKNOWLEDGE, DUMP, attribute, fixed};
use rustix::net::netlink::NETFILTER;
use std::io;
use std::net::{Ipv4Addr, UdpSocket};

// From linux/netfilter/nfnetlink_conntrack.h.
const GET: u16 = 0x101;
const DELETE: u16 = 0x102;
const IPV4: [u8; 4] = [2, 0, 0, 0];
const ORIGINAL: u16 = 1;
const REPLY: u16 = 2;
const NESTED: u16 = 0x8000;
const UDP: u8 = 17;

enum Stale {
    /// Meant for a published port, and led elsewhere.
    Inbound,
    /// From the container, and begun while nothing masqueraded it.
    Outbound,
}

fn judge(flow: &[u8], ports: &[Port], addresses: &[Ipv4Addr]) -> Option<Stale> {
    let address = |direction, end| fixed(flow, &[direction, 1, end]).map(Ipv4Addr::from);
    fixed(flow, &[ORIGINAL, 2, 1]).filter(|protocol| *protocol == [UDP])?;
    let (from, to) = (address(ORIGINAL, 1)?, address(ORIGINAL, 2)?);
    let host = Some(u16::from_be_bytes(fixed(flow, &[ORIGINAL, 2, 3])?));
    let asked =
        Port { ip: Some(to.into()), host, container: 0, count: 1, transport: Transport::Udp };
    if ports.iter().any(|port| port.clashes_with(&asked))
        && !addresses.contains(&address(REPLY, 1)?)
        // Only an address of this host can be bound.
        && UdpSocket::bind((to, 0)).is_ok()
    {
        return Some(Stale::Inbound);
    }
    (addresses.contains(&from) && address(REPLY, 2)? == from).then_some(Stale::Outbound)
}

/// Gives the number of inbound flows.
pub(super) fn forget(ports: &[Port], addresses: &[Ipv4Addr]) -> io::Result<usize> {
    let mut stale = Vec::new();
    netlink::ask(Some(NETFILTER), GET, DUMP, &IPV4, &mut |message| {
        let flow = message.get(IPV4.len()..).unwrap_or_default();
        let tuple = attribute(flow, &[ORIGINAL]);
        stale.extend(
            judge(flow, ports, addresses).zip(tuple).map(|(kind, key)| (kind, key.to_vec())),
        );
    })?;
    for (_, tuple) in &stale {
        let head = [tuple.len() as u16 + 4, ORIGINAL | NESTED].map(u16::to_ne_bytes);
        let body = [&IPV4[..], head.as_flattened(), tuple].concat();
        match netlink::ask(Some(NETFILTER), DELETE, ACKNOWLEDGE, &body, &mut |_| {}) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            outcome => outcome?,
        }
    }
    Ok(stale.iter().filter(|(kind, _)| matches!(kind, Stale::Inbound)).count())
}
