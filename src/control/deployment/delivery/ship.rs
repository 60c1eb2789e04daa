//! Puts a change's images on the server, with a patch from each image that its devices hold.

use super::bases::{Base, Supply, Versions};
use super::cost::{self, Cost};
use super::shipper::Shipper;
use super::work::{Shipment, Shipping};
use crate::control::deployment::preview::Preview;
use crate::control::deployment::resolve::Pinning;
use crate::control::error::{ErrorKind, OpError, OpResult};
use crate::control::state::live::LiveFleet;
use crate::protocol::FORMAT;
use crate::protocol::condition::HostCode;
use crate::protocol::delivery::{Catalogue, Pack};
use crate::protocol::spec::ImageRef;
use crate::protocol::upgrade::BlobHash;
use crate::sys::limits;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

#[derive(Default)]
pub(crate) struct Shipped {
    pub costs: Vec<Cost>,
    pub warnings: Vec<String>,
}

/// For each of `previews`, what it costs. A dry run stores nothing.
pub(crate) async fn ship(
    fleet: &LiveFleet,
    previews: &[Preview],
    shipment: Shipment,
    (pinning, dry_run): (&Pinning, bool),
    tell: impl FnMut(Shipping<'_>) -> OpResult<()>,
) -> OpResult<Vec<Shipped>> {
    let mut all = Vec::from_iter(previews.iter().map(|_| Shipped::default()));
    if !previews.iter().any(|one| one.new.spec.is_delivered()) {
        return Ok(all);
    }
    if fleet.bucket.grant.is_some() {
        if previews.iter().all(keeps_its_builds) {
            return Ok(all);
        }
        // Images share one stream, in which a deployer could overwrite another's.
        let may = fleet.bucket.require_writer();
        may.map_err(|error| OpError::from(error).context("can't send images through the fleet"))?;
    } else if !dry_run {
        fleet.bucket.require_writer()?;
    }
    // Each layer that is worked on is an open file.
    limits::allow_many_files();
    let (workshop, title) = (Arc::default(), String::new());
    let mut shipper = Shipper {
        fleet,
        workshop,
        tell,
        title,
        catalogues: BTreeMap::new(),
        doubted: BTreeSet::new(),
    };
    for (preview, shipped) in
        previews.iter().zip(&mut all).filter(|(one, _)| one.new.spec.is_delivered())
    {
        let mut versions = Versions::of(fleet, preview, pinning).await?;
        for (name, container) in &preview.new.spec.containers {
            for (platform, id) in container.image.builds() {
                shipper.title = format!("{} for {platform}", container.image.unpinned());
                let bases = versions.bases(name, &container.image, (platform, id)).await;
                let supply = shipment.builds.get(id).cloned().map(Supply::Origin);
                let found =
                    shipper.catalogue(&container.image, id, supply.as_ref(), &bases).await?;
                // Scaling and going back must still work.
                let Some(mut catalogue) = found else {
                    shipped.warnings.push(format!("{} is not on the server, so only devices that have it can run it; apply its manifest again", shipper.title));
                    continue;
                };
                let supply = supply.unwrap_or_else(|| Supply::Stored(catalogue.clone().into()));
                // A read-only operator's dry run can't read the layers that a patch starts from.
                let can_patch = !fleet.bucket.is_read_only();
                for base in bases.iter().filter(|base| can_patch && base.holding.id != *id) {
                    match shipper.add_patches(&mut catalogue, &supply, base).await {
                        Err(error) if error.kind() == ErrorKind::Cancelled => return Err(error),
                        Err(error) => shipped
                            .warnings
                            .push(format!("no patch to {}: {error:#}", shipper.title)),
                        Ok(()) => {}
                    }
                }
                shipper.catalogues.insert(id.clone(), catalogue);
            }
        }
        shipped.costs = cost::costs(fleet.snapshot(), preview, &versions, &shipper.catalogues);
        shipped.warnings.append(&mut versions.warnings);
    }
    if !dry_run {
        shipper.store().await?;
    }
    Ok(all)
}

impl<T: FnMut(Shipping<'_>) -> OpResult<()>> Shipper<'_, T> {
    async fn is_at_hand(&self, pack: &Pack) -> OpResult<bool> {
        Ok(self.workshop.has(&pack.hash)
            || self.fleet.bucket.lacking_chunks(pack).await?.is_empty())
    }

    fn is_doubted(&self, id: &BlobHash) -> bool {
        let conditions =
            self.fleet.snapshot().view.devices().flat_map(|device| &device.info.conditions);
        let mut failures = conditions.filter(|one| one.code == HostCode::DownloadFailed.as_str());
        failures.any(|one| one.message.contains(&id.as_str()[..12]))
    }

    /// One whose packs are all stored, or in the workshop. A layer that is stored already is not read.
    /// None for a build that is neither stored whole nor at hand.
    async fn catalogue(
        &mut self,
        image: &ImageRef,
        id: &BlobHash,
        supply: Option<&Supply>,
        bases: &[Base],
    ) -> OpResult<Option<Catalogue>> {
        if let Some(known) = self.catalogues.get(id) {
            return Ok(Some(known.clone()));
        }
        let stored = self.fleet.bucket.catalogue(id).await?;
        let Some(supply @ Supply::Origin(build)) = supply else {
            for layer in stored.iter().flat_map(|one| &one.layers) {
                if !self.is_at_hand(&layer.whole).await? {
                    return Ok(None);
                }
            }
            return Ok(stored);
        };
        let (mut known, mut layers, mut bases_tried) = (Vec::new(), Vec::new(), Vec::new());
        if self.is_doubted(id) {
            self.doubted.insert(id.clone());
        } else {
            stored.into_iter().for_each(|own| (known, bases_tried) = (own.layers, own.tried));
            let older = bases.iter().filter_map(|base| match &base.supply {
                Supply::Stored(catalogue) => Some(&**catalogue),
                Supply::Origin(_) => None,
            });
            known.extend(older.chain(self.catalogues.values()).flat_map(|one| one.layers.clone()));
        }
        for (hash, ..) in &build.layers {
            let mut layer = match known.iter().find(|one| one.hash == *hash) {
                Some(layer) if self.is_at_hand(&layer.whole).await? => layer.clone(),
                _ => self.fetch(hash, supply).await?,
            };
            for patch in std::mem::take(&mut layer.patches) {
                match self.is_at_hand(&patch.pack).await? {
                    true => layer.patches.push(patch),
                    false => bases_tried.retain(|base| *base != patch.base),
                }
            }
            layers.push(layer);
        }
        let (name, config) = (image.unpinned().to_string(), build.config.clone());
        Ok(Some(Catalogue {
            v: FORMAT,
            name,
            config,
            layers,
            tried: bases_tried,
            manifests: Vec::new(),
        }))
    }

    /// The catalogues come last, so that each names only what is there, and is new when the plan names it.
    async fn store(&mut self) -> OpResult<()> {
        let (bucket, workshop) = (&self.fleet.bucket, self.workshop.clone());
        // A second round makes good what a gc has taken meanwhile.
        for is_first in [true, false] {
            for (id, catalogue) in self.catalogues.clone() {
                let mut uploads = BTreeMap::new();
                for pack in catalogue.packs().filter(|pack| workshop.has(&pack.hash)) {
                    let numbers = match is_first && self.doubted.contains(&id) {
                        true => (0..pack.chunks()).collect(),
                        false => bucket.lacking_chunks(pack).await?,
                    };
                    uploads.insert(&pack.hash, (pack, numbers));
                }
                let chunks = uploads
                    .values()
                    .flat_map(|(pack, numbers)| numbers.iter().map(|one| pack.chunk_bytes(*one)));
                let total = chunks.sum::<usize>() as u64;
                let storing = async {
                    bucket.reserve_for_images(total).await?;
                    for (pack, numbers) in uploads.values() {
                        let file = workshop.open(&pack.hash).map_err(anyhow::Error::from)?;
                        bucket.write_pack(pack, numbers, &file, &workshop.done).await?;
                    }
                    Ok(())
                };
                if total > 0 {
                    self.title = catalogue.name.clone();
                    self.watch("storing", total, storing).await?;
                }
            }
        }
        for (id, catalogue) in &self.catalogues {
            bucket.write_catalogue(id, catalogue).await?;
        }
        Ok(())
    }
}

/// Whether the fleet has all its builds from the version before.
fn keeps_its_builds(preview: &Preview) -> bool {
    let old = preview.old.iter().flat_map(|old| old.spec.containers.values());
    let mut delivered =
        preview.new.spec.containers.values().filter(|one| !one.image.builds().is_empty());
    delivered.all(|new| old.clone().any(|old| old.image == new.image))
}
