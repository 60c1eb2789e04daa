//! Which services can be reached where. Devices say what is healthy, and the plan says all else. Pure.

use super::planned::{Outline, Planned};
use crate::control::state::snapshot::Member;
use crate::protocol::names::{DeploymentName, DeviceId, PortName, TargetName};
use crate::protocol::permission::Permission;
use crate::protocol::plan::{Assignment, Entry};
use crate::protocol::spec::{MAX_REPLICAS, Service, Via};
use crate::protocol::workload::{Pod, PodState, Verdict};
use crate::sys::digest;
use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

const CANARY: &str = "traefik.nomad.canary=true";

pub(crate) type Tags = Arc<Vec<String>>;

/// A service that is healthy on one device.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Place {
    deployment: DeploymentName,
    service: PortName,
    replica: u32,
    /// None for the tunnel, where the device picks among its copies.
    address: Option<(String, u16)>,
    is_candidate: bool,
    /// A canary whose rollout was halted or undone.
    is_rejected: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Instance {
    pub id: String,
    pub device: DeviceId,
    pub deployment: DeploymentName,
    pub address: String,
    pub port: u16,
    pub tags: Tags,
    pub is_canary: bool,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Catalogue {
    /// Rises with each change.
    pub index: u64,
    /// Those with an instance. Deployments that use one name share the service.
    pub services: BTreeMap<PortName, Vec<Instance>>,
    /// Every service that is declared, with its tags and its number of instances.
    pub declared: BTreeMap<DeploymentName, BTreeMap<PortName, (Tags, usize)>>,
}

fn address(member: &Member<'_>, pod: &Pod, port: u16, on_host: bool) -> Option<(String, u16)> {
    let info = &member.device.info;
    let own = info.advertise_address.as_ref().map(ToString::to_string).or(info
        .inventory
        .addresses
        .first()
        .map(IpAddr::to_string));
    if on_host {
        return Some((own?, port));
    }
    let is_local = own.as_deref().is_some_and(crate::protocol::names::is_loopback);
    pod.ports.iter().find_map(|bound| {
        let host = match bound.ip {
            // A loopback address would lead the proxy to its own machine, not to the device.
            Some(ip) if ip.is_loopback() && !is_local => None,
            Some(ip) if info.advertise_address.is_none() => Some(ip.to_string()),
            _ => own.clone(),
        };
        host.zip(bound.host_port_of(port))
    })
}

/// For a device that is online.
pub(crate) fn places(member: &Member<'_>, planned: &Planned, has_tunnel: bool) -> Vec<Place> {
    let info = &member.device.info;
    let mut places = Vec::new();
    for workload in info.workloads.iter().filter(|_| !info.cordon.drained) {
        let name = &workload.name;
        let runs = workload.running.as_ref().unwrap_or(&workload.spec);
        let Some(entry) = planned.plan.entry(name).filter(|entry| entry.concerns(&info.labels))
        else {
            continue;
        };
        let current = entry.versions().find(|version| version.spec.short() == runs);
        let earlier = planned
            .earlier
            .get(name)
            .and_then(|all| all.iter().find(|one| one.spec.short() == runs));
        // A version from before the hub started is taken to serve on the same port.
        let guess = || planned.outline(current.or(entry.stable()).unwrap_or(entry));
        let Some(outline) = earlier.map(|one| &*one.outline).or_else(guess) else { continue };
        let is_candidate = entry.rollout.is_some()
            && entry.side(name, member.id(), &info.labels) == Assignment::Latest
            && entry.spec.short() == runs
            && (entry.stable().is_none_or(|stable| stable.spec != entry.spec)
                || matches!(workload.verdict, Verdict::Probation | Verdict::Passed));
        for (service, (Service { container, port, via, canary, .. }, on_host)) in &outline.services
        {
            let pods = workload.pods.iter().filter(|pod| {
                Some(&pod.name) == container.as_ref() && pod.state == PodState::Running
            });
            let place = |replica, address| Place {
                deployment: name.clone(),
                service: service.clone(),
                replica,
                address,
                is_candidate,
                is_rejected: *canary && earlier.is_some_and(|one| one.is_rejected),
            };
            match via {
                Via::Tunnel if has_tunnel && member.allows(Permission::TunnelServices) => {
                    places.extend(pods.take(1).map(|_| place(0, None)))
                }
                Via::Tunnel => {}
                Via::Address => {
                    places.extend(pods.filter(|pod| pod.replica < MAX_REPLICAS).filter_map(|pod| {
                        Some(place(pod.replica, Some(address(member, pod, *port, *on_host)?)))
                    }))
                }
            }
        }
    }
    // A device could list a workload or a pod any number of times.
    let key = |place: &Place| (place.deployment.clone(), place.service.clone(), place.replica);
    places.sort_by_cached_key(key);
    places.dedup_by_key(|place| key(place));
    places
}

/// A service's tags, and those of its canaries while it has any. All the other instances have the
/// stable version's until the rollout is done, since Traefik drops a router that they disagree on.
fn tags(planned: &Planned, entry: &Entry) -> BTreeMap<PortName, (Tags, Option<Tags>)> {
    let services = |version| {
        planned.outline(version).into_iter().flat_map(|outline: &Outline| &outline.services)
    };
    // The last wave takes every device, and would leave the usual route with none.
    let is_early = entry.is_in_early_wave();
    let mut all = BTreeMap::new();
    for (name, (service, _)) in services(entry) {
        let own = service.tags_of_canaries();
        let canary = (service.canary && is_early).then(|| {
            Arc::new(
                own.iter().filter(|tag| *tag != CANARY).cloned().chain([CANARY.into()]).collect(),
            )
        });
        all.insert(name.clone(), (Arc::new(service.tags.clone()), canary));
    }
    for (name, (service, _)) in entry.stable().into_iter().flat_map(services) {
        all.entry(name.clone()).or_insert((Tags::default(), None)).0 =
            Arc::new(service.tags.clone());
    }
    all
}

impl Catalogue {
    /// `listener` gives the hub's listener for a device's target.
    pub(crate) fn assemble<'a>(
        planned: &Planned,
        places: impl Iterator<Item = (&'a DeviceId, &'a Place)> + Clone,
        mut listener: impl FnMut(&DeviceId, TargetName) -> Option<SocketAddr>,
    ) -> Self {
        let all: BTreeMap<_, _> = planned
            .plan
            .entries()
            .map(|(name, entry)| (name, tags(planned, entry)))
            .filter(|(_, tags)| !tags.is_empty())
            .collect();
        let usual = |tags: &BTreeMap<PortName, (Tags, Option<Tags>)>| {
            tags.iter().map(|(name, (tags, _))| (name.clone(), (tags.clone(), 0))).collect()
        };
        let mut catalogue = Self {
            declared: all.iter().map(|(name, tags)| ((*name).clone(), usual(tags))).collect(),
            ..Self::default()
        };
        // If a service has only candidates, they take the usual traffic rather than the canaries'.
        let has_stable: BTreeSet<_> = places
            .clone()
            .filter(|(_, place)| !place.is_candidate && !place.is_rejected)
            .map(|(_, place)| (&place.deployment, &place.service))
            .collect();
        for (device, Place { deployment, service, replica, address, is_candidate, is_rejected }) in
            places
        {
            let has_stable = has_stable.contains(&(deployment, service));
            if *is_rejected && has_stable {
                continue;
            }
            let Some((tags, canary)) = all.get(deployment).and_then(|tags| tags.get(service))
            else {
                continue;
            };
            let tunnelled = || {
                listener(device, format!("{deployment}.{service}").parse().ok()?)
                    .map(|at| (at.ip().to_string(), at.port()))
            };
            let Some((address, port)) = address.clone().or_else(tunnelled) else { continue };
            let canary = canary.as_ref().filter(|_| *is_candidate && has_stable);
            // Traefik turns all punctuation into hyphens, which would make some names the same.
            let id =
                digest::short(format!("{device}/{deployment}/{service}/{replica}").as_bytes(), 16);
            let tags = canary.unwrap_or(tags).clone();
            let is_canary = canary.is_some();
            let instance = Instance {
                id,
                device: device.clone(),
                deployment: deployment.clone(),
                address,
                port,
                tags,
                is_canary,
            };
            catalogue.services.entry(service.clone()).or_default().push(instance);
            if let Some((_, count)) =
                catalogue.declared.get_mut(deployment).and_then(|own| own.get_mut(service))
            {
                *count += 1;
            }
        }
        catalogue
    }
}
