//! How each layer of an image is to be had, and what that takes. The calls block.

use super::packs::{Folder, PackFile};
use crate::agent::parcel::Parcel;
use crate::protocol::delivery::{Catalogue, Holding, Layer, Pack, Way};
use crate::protocol::upgrade::BlobHash;
use std::collections::VecDeque;
use std::io;

pub(super) const MEGABYTE: u64 = 1_000_000;

#[derive(Clone)]
pub(super) struct Step {
    pub layer: Layer,
    pub way: Way,
    /// None for a layer that is held.
    pub file: Option<PackFile>,
    /// The chunks that are still to come.
    pub lacking: VecDeque<u64>,
}

pub(super) struct Route(pub Vec<Step>);

impl Route {
    /// A pack that is `shunned` is on it only if there is no other way.
    pub(super) fn cheapest(
        catalogue: &Catalogue,
        held: &[Holding],
        shunned: &[BlobHash],
        (folder, parcel): (&Folder, Option<&Parcel>),
    ) -> io::Result<Self> {
        let imported = |pack: &Pack| PackFile::whole_in(parcel?, pack);
        let mut steps = Vec::<Step>::new();
        for layer in &catalogue.layers {
            let cost =
                |pack: &Pack| (!shunned.contains(&pack.hash)).then(|| folder.bytes_to_go(pack));
            let is_repeat = steps.iter().any(|step| step.layer == *layer);
            let mut way = if is_repeat { Way::Held } else { layer.cheapest(held, &cost) };
            let (mut file, mut lacking) = (None, VecDeque::new());
            if way != Way::Held
                && let Some(whole) = imported(&layer.whole)
            {
                (way, file) = (Way::Whole, Some(whole));
            } else if let Some(pack) = layer.pack(&way) {
                lacking = file.insert(folder.open(pack)?).lacking();
            }
            steps.push(Step { layer: layer.clone(), way, file, lacking });
        }
        Ok(Self(steps))
    }

    pub(super) fn packs(&self) -> Vec<Pack> {
        self.0.iter().filter_map(|step| Some(step.file.as_ref()?.pack.clone())).collect()
    }

    pub(super) fn bytes_to_go(&self) -> u64 {
        let files = self.0.iter().filter_map(|step| Some((step.file.as_ref()?, &step.lacking)));
        files
            .flat_map(|(file, lacking)| {
                lacking.iter().map(|number| file.pack.chunk_bytes(*number) as u64)
            })
            .sum()
    }

    /// The bytes that are needed and those that are free, if the state folder's disk or podman's would fill up.
    pub(super) fn shortage(&self, own: Option<u64>, podmans: Option<u64>) -> Option<(u64, u64)> {
        let (mut scratch, mut loading, to_go) = (0, 0, self.bytes_to_go());
        // At the worst moment podman has the archive three times, and the layers unpacked.
        for Step { layer, way, .. } in &self.0 {
            match way {
                Way::Held => {}
                Way::Patch(patch) => {
                    (scratch, loading) = (patch.scratch.max(scratch), loading + 4 * layer.bytes)
                }
                Way::Whole => loading += 3 * layer.whole.bytes + layer.bytes,
            }
        }
        // Two folders with as much room are taken to share it.
        if own.zip(podmans).is_some_and(|(own, podmans)| own.abs_diff(podmans) < 10 * MEGABYTE) {
            loading += to_go;
        }
        let needs = [(loading, podmans), (to_go + scratch, own)];
        needs
            .into_iter()
            .find_map(|(needed, free)| Some((needed, free.filter(|free| *free < needed)?)))
    }
}
