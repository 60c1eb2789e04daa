//! Where a container and its host no longer agree, and the smallest step that mends each. Pure.

use crate::agent::helper::Forward;
use crate::agent::runtime::facts::{self, Details, HostFacts, Link, Mend, Setup, Slots};
use crate::agent::runtime::{ContainerState, Instance, ObservedContainer};
use crate::protocol::condition::HostCode;
use crate::protocol::spec::{Network, NetworkMode, Port, Transport};
use ipnet::IpNet;
use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use vecmap::VecSet;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Kind {
    Forbidden,
    Clash,
    Orphaned,
    Unplugged,
    Replugged,
    Addresses,
    Limits,
    Detached,
    Unpinned,
    Firewall,
    Leftovers,
    NameServer,
    Isolation,
    Resolver,
    Flows,
}

#[derive(Debug, Clone, PartialEq)]
pub(super) enum Remedy {
    Mend(Mend),
    Recreate,
    /// Removes it even if it has finished or is only staged, so that its network can be made anew.
    Vacate,
    /// Leaves it as it is, and does not start it.
    Wait,
    KeepDown,
}

#[derive(Debug, Clone, PartialEq)]
pub(super) struct Drift {
    pub kind: Kind,
    pub remedy: Remedy,
    /// What follows the container's name.
    pub words: String,
}

/// What the agent itself remembers of a container.
#[derive(Debug, Clone, Default)]
pub(super) struct Known {
    /// The DNS settings that this run has.
    pub resolver: String,
    /// Whether this agent started it, and so has not merely read them from its state.
    pub is_resolver_sure: bool,
    pub has_checked_flows: bool,
    /// Since then a sibling's repair has made another of that name.
    pub has_lost_bridge: bool,
    /// For one without a label that says so.
    pub setup: Setup,
}

impl Kind {
    /// Whether it may keep a sound release from working.
    pub(super) fn is_fault(self) -> bool {
        !matches!(self, Self::Limits | Self::Unpinned | Self::Flows)
    }

    /// The event that tells of its repair.
    pub(super) fn event(self) -> Option<&'static str> {
        Some(match self {
            Self::Clash => "network-moved",
            Self::Orphaned | Self::Replugged | Self::Addresses | Self::Limits => {
                "container-recreated"
            }
            Self::Detached
            | Self::Firewall
            | Self::Leftovers
            | Self::NameServer
            | Self::Isolation => "network-restored",
            Self::Resolver => "dns-updated",
            Self::Flows => "udp-redirected",
            Self::Forbidden | Self::Unplugged | Self::Unpinned => return None,
        })
    }

    /// The condition while it lasts.
    pub(super) fn code(self) -> HostCode {
        match self {
            Self::Clash => HostCode::AddressClash,
            Self::Forbidden => HostCode::NetworkForbidden,
            Self::Unplugged => HostCode::DeviceMissing,
            _ => HostCode::RepairFailed,
        }
    }
}

/// An earlier agent may have kept no record.
fn verb(is_sure: bool) -> &'static str {
    if is_sure { "had" } else { "may have had" }
}

/// One container against the host.
pub(super) struct Case<'a> {
    pub instance: &'a Instance,
    pub container: Option<(&'a ObservedContainer, &'a Details)>,
    pub host: &'a HostFacts,
    pub slots: Slots,
    /// The addresses that the release gives. The device may well have its name server at one.
    pub given: &'a [Ipv4Addr],
    /// The device allows `host-network`.
    pub may_join_any: bool,
    pub known: &'a Known,
    /// The firewall was read after podman last wrote this container's rules.
    pub has_fresh_rules: bool,
    /// Its run is over, and not judged yet.
    pub has_just_ended: bool,
}

impl Case<'_> {
    /// In the order that they are to be seen to.
    pub(super) fn diagnose(&self) -> Vec<Drift> {
        let mut all = Vec::new();
        let mut note = |kind, remedy, words: String| all.push(Drift { kind, remedy, words });
        let wanted = Setup::of(self.instance, self.host, self.slots.clone());
        if let Some(words) = self.fixed_clash() {
            note(Kind::Clash, Remedy::KeepDown, words);
        }
        if let Some((path, _)) = wanted.nodes.iter().find(|(_, nodes)| nodes.is_empty()) {
            note(
                Kind::Unplugged,
                Remedy::Wait,
                format!("needs {path}, which is missing; plug the device in"),
            );
        }
        let Some((found, details)) = self.container else { return all };
        let (shape, is_up) = (&self.instance.shape, found.life == ContainerState::Running);
        if matches!(found.life, ContainerState::Paused | ContainerState::Changing) {
            return all;
        }
        for (name, link) in &details.links {
            let Some(network) = shape.networks.get(name) else { continue };
            if link.is_foreign && !self.may_join_any {
                let refusal = facts::foreign_network(network.shared_name().unwrap_or_default());
                note(Kind::Forbidden, Remedy::KeepDown, format!("can't run: {refusal}"));
            }
            let is_chosen = !link.is_foreign && network.subnets().all(|net| net.addr().is_ipv6());
            if let Some(subnet) = link.subnet.filter(|_| is_chosen)
                && let Some(route) = self.host.clash(subnet, &[])
            {
                note(
                    Kind::Clash,
                    Remedy::Vacate,
                    format!("was on {subnet}, which hides {} ({})", route.to, route.by),
                );
            }
        }
        if details.is_orphaned {
            note(
                Kind::Orphaned,
                Remedy::Recreate,
                "ended unseen by podman, since its monitor had died".into(),
            );
        }
        for (path, now) in wanted.nodes.iter().filter(|(_, now)| !now.is_empty()) {
            let had = details.setup.nodes.get(path);
            // In a folder, one that is only added or taken away is no reason to stop what works.
            let is_swapped = |had: &VecSet<u64>| !had.is_subset(now) && !now.is_subset(had);
            let differs = match is_up {
                true => had.or(self.known.setup.nodes.get(path)).is_some_and(is_swapped),
                false => had != Some(now),
            };
            if differs {
                note(
                    Kind::Replugged,
                    Remedy::Recreate,
                    format!(
                        "{} another device than {path} names now",
                        verb(is_up || had.is_some())
                    ),
                );
            }
        }
        let had = &details.setup.addresses;
        let has_gained = !had.is_empty() && !wanted.addresses.is_subset(had);
        if has_gained || (!is_up && wanted.addresses != *had) {
            note(
                Kind::Addresses,
                Remedy::Recreate,
                "had port 53 on other addresses than the device's".into(),
            );
        }
        if !is_up && wanted.unlimited != details.setup.unlimited {
            note(
                Kind::Limits,
                Remedy::Recreate,
                "had other limits than the kernel can keep".into(),
            );
        }
        let reconnect = || Remedy::Mend(Mend::Reconnect(self.slots.clone()));
        if let Some(name) = shape.networks.keys().find(|name| !details.links.contains_key(*name)) {
            note(Kind::Detached, reconnect(), format!("was not on its network {name}"));
        }
        let is_pinned =
            [&details.setup, &self.known.setup].iter().any(|one| one.slots == self.slots);
        if !is_up && !self.slots.is_empty() && !is_pinned {
            note(Kind::Unpinned, reconnect(), "would not keep its address".into());
        }
        if is_up && self.has_fresh_rules {
            if self.known.has_lost_bridge
                || self.links(details, |_| true).any(|link| self.host.has_lost(link))
            {
                note(Kind::Detached, reconnect(), "had lost its bridge".into());
            }
            if self.host.has_stopped_forwarding
                && self.links(details, |network| !network.internal).next().is_some()
            {
                note(
                    Kind::Firewall,
                    reconnect(),
                    "was cut off, since IP forwarding was turned off".into(),
                );
            }
            if self.host.has_lost_name_server && !details.links.is_empty() {
                note(
                    Kind::NameServer,
                    reconnect(),
                    "had no DNS, since aardvark-dns had died".into(),
                );
            }
            if self.lacks_rules(found, details) {
                note(Kind::Firewall, reconnect(), "had lost its rules in the firewall".into());
            }
            if self.is_bypassed(found, details) {
                note(
                    Kind::Leftovers,
                    Remedy::Mend(Mend::Leftovers),
                    "shared a port or its name with a container that is gone".into(),
                );
            }
            if self.is_exposed(details) {
                note(
                    Kind::Isolation,
                    Remedy::Mend(Mend::Isolate),
                    "had lost the rules that isolate it".into(),
                );
            }
        }
        let uses_hosts_dns =
            shape.container.network != NetworkMode::None && shape.container.dns.is_empty();
        let is_stale = self.host.resolver.as_ref().is_some_and(|now| *now != self.known.resolver);
        if (is_up || self.has_just_ended) && uses_hosts_dns && is_stale {
            note(
                Kind::Resolver,
                Remedy::Mend(Mend::Resolver),
                format!("{} other DNS settings than the device", verb(self.known.is_resolver_sure)),
            );
        }
        let has_udp = found.ports.iter().any(|port| port.transport == Transport::Udp);
        if is_up && has_udp && !self.known.has_checked_flows {
            note(
                Kind::Flows,
                Remedy::Mend(Mend::Flows),
                "was passed over by senders that began before it".into(),
            );
        }
        all
    }

    /// A subnet that the spec gives can't move, and the device must stay on its network.
    fn fixed_clash(&self) -> Option<String> {
        let bridges = self.instance.shape.networks.values().filter(|network| network.is_bridge());
        bridges.flat_map(Network::subnets).find_map(|subnet| {
            let IpNet::V4(subnet) = subnet else { return None };
            let route = self.host.clash(subnet, self.given)?;
            Some(format!(
                "can't be on {subnet}, which would hide {} ({}); give its network another subnet",
                route.to, route.by
            ))
        })
    }

    /// Those on which it has an IPv4 address.
    fn links<'a>(
        &'a self,
        details: &'a Details,
        is_meant: fn(&Network) -> bool,
    ) -> impl Iterator<Item = &'a Link> {
        let networks =
            self.instance.shape.networks.iter().filter(move |(_, network)| is_meant(network));
        networks
            .filter_map(|(name, _)| details.links.get(name))
            .filter(|link| link.address.is_some() && link.subnet.is_some())
    }

    fn lacks_rules(&self, found: &ObservedContainer, details: &Details) -> bool {
        let Some(firewall) = &self.host.firewall else { return false };
        let links = self.links(details, |network| !network.internal);
        let names: Vec<_> = links
            .filter_map(|link| Some([link.subnet?.to_string(), link.address?.to_string()]))
            .collect();
        let lacks = |rules: &BTreeSet<String>| {
            names.iter().any(|both| !both.iter().any(|name| rules.contains(name)))
        };
        let own = || firewall.forwards.iter().filter(|rule| details.addresses.contains(&rule.to));
        let is_published = |port: &Port| {
            let serves = |rule: &Forward| {
                rule.port.clashes_with(port) && !rule.leads_astray(&[*port], &details.addresses)
            };
            names.iter().any(|[_, address]| firewall.published.contains(address))
                && (own().any(serves) || own().next().is_none())
        };
        let mut ports = found.ports.iter().filter(|port| port.ip.is_none_or(|ip| ip.is_ipv4()));
        lacks(&firewall.masqueraded)
            || firewall.admitted.as_ref().is_some_and(lacks)
            || (!names.is_empty() && !ports.all(is_published))
    }

    fn is_bypassed(&self, found: &ObservedContainer, Details { addresses, .. }: &Details) -> bool {
        let mut rules = self.host.firewall.iter().flat_map(|firewall| &firewall.forwards);
        addresses.iter().any(|address| self.host.twinned.contains(address))
            || (!addresses.is_empty()
                && rules.any(|rule| rule.leads_astray(&found.ports, addresses)))
    }

    fn is_exposed(&self, details: &Details) -> bool {
        let mut isolated = self.links(details, |network| network.isolated);
        self.host
            .firewall
            .as_ref()
            .is_some_and(|firewall| isolated.any(|link| !firewall.isolated.contains(&link.bridge)))
    }
}
