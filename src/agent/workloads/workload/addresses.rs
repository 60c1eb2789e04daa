//! podman gives a container another address at each start, which a proxy that looked it up once
//! never learns. So one that has siblings keeps its place in the subnet across restarts and versions.

use super::Workload;
use crate::agent::runtime::facts::Slots;
use crate::agent::runtime::{Instance, InstanceId};
use crate::protocol::event::Level;
use crate::protocol::names::NetworkName;
use ipnet::{IpNet, Ipv4Net};
use std::net::{IpAddr, Ipv4Addr};
use vecmap::VecMap;

/// The subnet's own address and its gateway come first.
const FIRST_SLOT: u32 = 2;

fn key(id: &InstanceId, network: &NetworkName) -> String {
    format!("{}.{}.{network}", id.container, id.replica)
}

fn slot_of(subnet: Ipv4Net, address: Ipv4Addr) -> Option<u32> {
    subnet.contains(&address).then(|| address.to_bits() - subnet.network().to_bits())
}

/// The networks on which `instance` has siblings, and no address in the spec. On one that others
/// share or that has ranges of its own, only podman knows which addresses are free.
fn shared<'a>(
    instance: &'a Instance,
    release: &'a [Instance],
) -> impl Iterator<Item = &'a NetworkName> {
    let own = instance.shape.networks.iter().filter(|(_, network)| {
        !["name", "driver", "subnets", "ranges"].iter().any(|key| network.advanced.has(key))
    });
    own.map(|(name, _)| name).filter(|name| {
        let is_given =
            instance.shape.container.networks.get(*name).is_some_and(|one| one.ip.is_some());
        !is_given
            && release
                .iter()
                .any(|other| other.id != instance.id && other.shape.networks.contains_key(*name))
    })
}

impl Workload {
    pub(super) fn slots(&self, instance: &Instance) -> Slots {
        let mut slots = Slots::new();
        for name in instance.shape.networks.keys() {
            slots.extend(
                self.progress.slots.get(&key(&instance.id, name)).map(|slot| (name.clone(), *slot)),
            );
        }
        slots
    }

    /// Those that the specs give to containers and gateways.
    pub(super) fn given_addresses(&self) -> Vec<Ipv4Addr> {
        let each =
            self.running.iter().chain(&self.staged).flat_map(|Instance { shape, .. }| {
                let gateways = shape.networks.values().map(|network| network.gateway);
                shape.container.networks.values().map(|attachment| attachment.ip).chain(gateways)
            });
        each.filter_map(
            |address| if let IpAddr::V4(address) = address? { Some(address) } else { None },
        )
        .collect()
    }

    /// One that runs keeps the address that it has.
    pub(super) fn assign_slots(&mut self) {
        let (given, mut slots) = (self.given_addresses(), VecMap::new());
        let running = |name: &NetworkName| -> Vec<(String, u32)> {
            let links = self
                .details
                .iter()
                .filter_map(|(id, details)| Some((id, details.links.get(name)?)));
            links
                .filter_map(|(id, link)| {
                    Some((key(id, name), slot_of(link.subnet?, link.address?)?))
                })
                .collect()
        };

        let releases = [&self.running, &self.staged].into_iter();
        for (instance, release) in
            releases.flat_map(|release| release.iter().map(move |one| (one, release)))
        {
            for name in shared(instance, release) {
                let barred = |slot: &u32| {
                    let is_given = match instance.shape.networks[name].subnet.map(|subnet| subnet.0)
                    {
                        Some(IpNet::V4(subnet)) => {
                            given.iter().any(|address| slot_of(subnet, *address) == Some(*slot))
                        }
                        _ => false,
                    };
                    is_given || self.lost_slots.contains(&(name.clone(), *slot))
                };
                let own = key(&instance.id, name);
                let mut slot = slots
                    .get(&own)
                    .or(self.progress.slots.get(&own))
                    .copied()
                    .filter(|slot| !barred(slot));
                if slot.is_none() {
                    let (running, suffix) = (running(name), format!(".{name}"));
                    let held = slots
                        .iter()
                        .chain(&self.progress.slots)
                        .filter(|(other, _)| other.ends_with(&suffix));
                    let taken: Vec<u32> = held
                        .map(|(_, slot)| *slot)
                        .chain(running.iter().map(|(_, slot)| *slot))
                        .collect();
                    let present =
                        running.iter().filter(|(other, _)| *other == own).map(|(_, slot)| *slot);
                    slot = present
                        .chain((FIRST_SLOT..).filter(|slot| !taken.contains(slot)))
                        .find(|slot| !barred(slot));
                }
                slots.extend(slot.map(|slot| (own, slot)));
            }
        }
        // The way back may need the others.
        if self.progress.is_on_probation() {
            let others: Vec<_> = self
                .progress
                .slots
                .iter()
                .filter(|(key, _)| !slots.contains_key(*key))
                .map(|(key, slot)| (key.clone(), *slot))
                .collect();
            slots.extend(others);
        }
        if slots != self.progress.slots {
            self.progress.slots = slots;
            self.touch();
        }
    }

    /// For when something else holds its address. Those that depend on it must then look it up again.
    pub(super) fn give_up_slots(&mut self, instance: &Instance) {
        let slots = self.slots(instance);
        if slots.is_empty() {
            return;
        }
        self.lost_slots.extend(slots);
        let name = &instance.id.container;
        for dependent in
            self.running.iter().filter(|one| one.shape.container.depends_on.contains_key(name))
        {
            if let Some(track) = self.tracks.get_mut(&dependent.id) {
                track.must_restart = track.up_since.is_some()
                    && dependent.shape.container.restart == Default::default();
            }
        }
        let message = format!(
            "{name} gets another address, since its own is taken; what depends on it restarts"
        );
        self.events.push((Level::Info, "address-moved", message));
    }
}
