//! Puts a change's images on the server, with a patch from each image that its devices hold.

use super::bases::{Base, Supply, Versions};
use super::cost::{self, Cost};
use super::diff;
use super::files::{LayerFiles, Tree};
use super::pairs::Pairs;
use super::work::{Shipment, Shipping, blocking, watch};
use super::workshop::Workshop;
use crate::control::deployment::preview::Preview;
use crate::control::deployment::resolve::Pinning;
use crate::control::error::{ErrorKind, OpError, OpResult};
use crate::control::state::live::LiveFleet;
use crate::protocol::FORMAT;
use crate::protocol::condition::HostCode;
use crate::protocol::delivery::{Catalogue, Layer, Pack, Patch};
use crate::protocol::spec::ImageRef;
use crate::protocol::upgrade::BlobHash;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::sync::Arc;

/// For each layer. The oldest make way.
const MOST_PATCHES: usize = 12;

#[derive(Default)]
pub(crate) struct Shipped {
    pub costs: Vec<Cost>,
    pub warnings: Vec<String>,
}

struct Shipper<'a, T> {
    fleet: &'a LiveFleet,
    workshop: Arc<Workshop>,
    tell: T,
    /// The build at hand, in words.
    title: String,
    catalogues: BTreeMap<BlobHash, Catalogue>,
    /// The builds that a device has found damaged. Nothing stored of them is relied on.
    doubted: BTreeSet<BlobHash>,
}

/// For each of `previews`, what it costs. A dry run stores nothing.
pub(crate) async fn ship(
    fleet: &LiveFleet,
    previews: &[Preview],
    mut shipment: Shipment,
    (pinning, dry_run): (&Pinning, bool),
    tell: impl FnMut(Shipping<'_>) -> OpResult<()>,
) -> OpResult<Vec<Shipped>> {
    let mut all = Vec::from_iter(previews.iter().map(|_| Shipped::default()));
    if !previews.iter().any(|one| one.new.spec.is_delivered()) {
        return Ok(all);
    } else if !dry_run {
        fleet.bucket.require_writer()?;
    }
    let (workshop, title) = (shipment.workshop()?, String::new());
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
                let bases = versions.bases(name, &container.image, platform).await;
                let supply = shipment.builds.get(id).cloned().map(Supply::Origin);
                let mut catalogue =
                    shipper.catalogue(&container.image, id, supply.as_ref(), &bases).await?;
                let supply = supply.unwrap_or_else(|| Supply::Stored(catalogue.clone().into()));
                for base in bases.iter().filter(|base| base.holding.id != *id) {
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
    async fn watch<R>(
        &mut self,
        step: &str,
        total: u64,
        work: impl Future<Output = OpResult<R>>,
    ) -> OpResult<R> {
        watch(
            &self.workshop,
            &mut self.tell,
            Shipping { what: &self.title, step, done: 0, total },
            work,
        )
        .await
    }

    fn failure(&self) -> impl Fn(anyhow::Error) -> OpError + use<T> {
        let title = self.title.clone();
        move |cause| ErrorKind::Failed.caused_by(cause.context(format!("can't read {title}")))
    }

    /// Brings a layer into the workshop.
    async fn fetch(&mut self, hash: &BlobHash, supply: &Supply) -> OpResult<Layer> {
        let (workshop, own, failure) = (self.workshop.clone(), hash.clone(), self.failure());
        let lost = || ErrorKind::Failed.because(format!("the image has no layer {hash}"));
        match supply {
            Supply::Origin(build) => {
                let (_, blob, bytes) =
                    build.layers.iter().find(|one| one.0 == own).cloned().ok_or_else(lost)?;
                let origin = build.origin.clone();
                let taking = blocking(move || workshop.take(&own, &mut origin.blob(&blob)?));
                self.watch("reading a layer", bytes, async { taking.await.map_err(failure) }).await
            }
            Supply::Stored(catalogue) => {
                let layer = catalogue.layers.iter().find(|one| one.hash == own).ok_or_else(lost)?;
                let bucket = &self.fleet.bucket;
                let taking = async {
                    let path = workshop.new_path();
                    let mut file = File::create(&path).map_err(anyhow::Error::from)?;
                    bucket.read_pack(&layer.whole, false, &mut file, &workshop.done).await?;
                    let take = move || {
                        let mut file = File::open(&path)?;
                        std::fs::remove_file(path)?;
                        workshop.take(&own, &mut file)
                    };
                    blocking(take).await.map_err(failure)
                };
                self.watch("reading a stored layer", layer.whole.bytes, taking).await
            }
        }
    }

    async fn files(&mut self, hash: &BlobHash, supply: &Supply) -> OpResult<LayerFiles> {
        let path = self.workshop.path(hash);
        if !path.exists() {
            self.fetch(hash, supply).await?;
        }
        blocking(move || Ok(LayerFiles::open(&path)?)).await.map_err(self.failure())
    }

    async fn is_at_hand(&self, pack: &Pack) -> OpResult<bool> {
        Ok(self.workshop.path(&pack.hash).exists()
            || self.fleet.bucket.lacking_chunks(pack).await?.is_empty())
    }

    fn is_doubted(&self, id: &BlobHash) -> bool {
        let conditions =
            self.fleet.snapshot().view.devices().flat_map(|device| &device.info.conditions);
        let mut failures = conditions.filter(|one| one.code == HostCode::DownloadFailed.as_str());
        failures.any(|one| one.message.contains(&id.as_str()[..12]))
    }

    /// One whose packs are all stored, or in the workshop. A layer that is stored already is not read.
    async fn catalogue(
        &mut self,
        image: &ImageRef,
        id: &BlobHash,
        supply: Option<&Supply>,
        bases: &[Base],
    ) -> OpResult<Catalogue> {
        if let Some(known) = self.catalogues.get(id) {
            return Ok(known.clone());
        }
        let gone = || {
            let cause =
                format!("{} is no longer on the server; apply its manifest again", image.brief());
            ErrorKind::NotFound.because(cause)
        };
        let stored = self.fleet.bucket.catalogue(id).await?;
        let Some(supply @ Supply::Origin(build)) = supply else {
            let stored = stored.ok_or_else(gone)?;
            for layer in &stored.layers {
                self.is_at_hand(&layer.whole).await?.then_some(()).ok_or_else(gone)?;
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
        Ok(Catalogue { v: FORMAT, name, config, layers, tried: bases_tried, manifests: Vec::new() })
    }

    async fn tree(&mut self, base: &Base, from: usize) -> OpResult<Tree> {
        let mut tree = Tree::default();
        for hash in &base.holding.layers[from..] {
            tree.add(&self.files(hash, &base.supply).await?);
        }
        Ok(tree)
    }

    async fn add_patches(
        &mut self,
        catalogue: &mut Catalogue,
        supply: &Supply,
        base: &Base,
    ) -> OpResult<()> {
        let (id, old) = (&base.holding.id, &base.holding.layers);
        if catalogue.tried.contains(id) {
            return Ok(());
        }
        let shared =
            catalogue.layers.iter().zip(old).take_while(|(new, old)| new.hash == **old).count();
        let is_due = |layer: &&mut Layer| {
            !old.contains(&layer.hash) && layer.patches.iter().all(|one| one.base != *id)
        };
        let due = Vec::from_iter(catalogue.layers.iter_mut().filter(is_due));
        for layer in due {
            let new = self.files(&layer.hash, supply).await?;
            // The layers that both share may be most of the image, and are read only if they may help.
            let mut tree = self.tree(base, shared).await?;
            let pairs = Pairs::new(&tree);
            let unpaired = new.files().filter(|(path, content)| !pairs.has_namesake(path, content));
            if unpaired.map(|(_, content)| content.bytes).sum::<u64>() > layer.bytes / 20 {
                tree = self.tree(base, 0).await?;
            }
            let workshop = self.workshop.clone();
            let making = blocking(move || {
                workshop
                    .make(false, |out| diff::write(&Pairs::new(&tree), &new, out, &workshop.done))
            });
            let failure = |cause| ErrorKind::Failed.caused_by(cause);
            let made =
                self.watch("making a patch", layer.bytes, async { making.await.map_err(failure) });
            // A patch costs the device more work and more room, so it has to save something.
            if let (pack, Some(scratch)) = made.await?
                && pack.bytes < layer.whole.bytes / 10 * 9
            {
                layer.patches.insert(0, Patch { base: id.clone(), pack, scratch });
                layer.patches.truncate(MOST_PATCHES);
            }
        }
        catalogue.tried.insert(0, id.clone());
        catalogue.tried.truncate(MOST_PATCHES);
        Ok(())
    }

    /// The catalogues come last, so that each names only what is there, and is new when the plan names it.
    async fn store(&mut self) -> OpResult<()> {
        let (bucket, workshop) = (&self.fleet.bucket, self.workshop.clone());
        // A second round makes good what a gc has taken meanwhile.
        for is_first in [true, false] {
            for (id, catalogue) in self.catalogues.clone() {
                let mut uploads = BTreeMap::new();
                for pack in catalogue.packs().filter(|pack| workshop.path(&pack.hash).exists()) {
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
                        let file =
                            File::open(workshop.path(&pack.hash)).map_err(anyhow::Error::from)?;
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
