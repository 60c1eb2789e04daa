//! What a change will have each device download. Pure.

use super::bases::Versions;
use crate::control::deployment::preview::Preview;
use crate::control::state::snapshot::FleetSnapshot;
use crate::protocol::delivery::{Catalogue, Holding};
use crate::protocol::names::DeviceId;
use crate::protocol::upgrade::BlobHash;
use std::collections::BTreeMap;

/// Devices that have as much to download. One that holds other images with the same layers has less.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Cost {
    pub bytes: u64,
    /// What a device that has nothing would download.
    pub whole_bytes: u64,
    pub devices: Vec<DeviceId>,
}

fn bytes(builds: &[(&BlobHash, &Catalogue)], mut held: Vec<Holding>) -> u64 {
    let mut bytes = 0;
    for (id, catalogue) in builds {
        let same = held.iter_mut().filter(|one| one.id == **id);
        same.for_each(|one| {
            one.layers = catalogue.layers.iter().map(|layer| layer.hash.clone()).collect()
        });
    }
    for (id, layer) in
        builds.iter().flat_map(|(id, one)| one.layers.iter().map(move |layer| (id, layer)))
    {
        let way = layer.cheapest(&held, &|pack| Some(pack.wire_bytes()));
        bytes += layer.pack(&way).map_or(0, |pack| pack.wire_bytes());
        held.push(Holding { id: (*id).clone(), layers: vec![layer.hash.clone()] });
    }
    bytes
}

/// The dearest first.
pub(super) fn costs(
    fleet: FleetSnapshot<'_>,
    preview: &Preview,
    versions: &Versions<'_>,
    catalogues: &BTreeMap<BlobHash, Catalogue>,
) -> Vec<Cost> {
    let mut alike = BTreeMap::<_, (Vec<Holding>, Vec<DeviceId>)>::new();
    for member in preview.gain.iter().chain(&preview.keep).filter_map(|id| fleet.find(id)) {
        let held = versions.holdings(&member);
        let key = (member.platform(), Vec::from_iter(held.iter().map(|one| one.id.clone())));
        alike.entry(key).or_insert((held, Vec::new())).1.push(member.id().clone());
    }
    let mut costs = BTreeMap::<_, Vec<DeviceId>>::new();
    for ((platform, _), (held, devices)) in alike {
        let builds = preview.new.spec.containers.values().flat_map(|one| one.image.builds());
        let own = builds.filter(|(own, _)| Some(own.as_str()) == platform);
        let own = Vec::from_iter(own.filter_map(|(_, id)| catalogues.get_key_value(id)));
        costs.entry((bytes(&own, held), bytes(&own, Vec::new()))).or_default().extend(devices);
    }
    let costs = costs.into_iter().rev().filter(|((bytes, _), _)| *bytes > 0);
    costs.map(|((bytes, whole_bytes), devices)| Cost { bytes, whole_bytes, devices }).collect()
}
