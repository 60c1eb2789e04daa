//! Holds one change's images while they are worked on, and reads their layers from wherever they are.

use super::bases::Supply;
use super::files::LayerFiles;
use super::work::{Shipping, blocking, watch};
use super::workshop::{Workshop, reopen, temporary_file};
use crate::control::error::{ErrorKind, OpError, OpResult};
use crate::control::state::live::LiveFleet;
use crate::protocol::delivery::{Catalogue, Layer};
use crate::protocol::upgrade::BlobHash;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

pub(super) struct Shipper<'a, T> {
    pub fleet: &'a LiveFleet,
    pub workshop: Arc<Workshop>,
    pub tell: T,
    /// The build at hand, in words.
    pub title: String,
    pub catalogues: BTreeMap<BlobHash, Catalogue>,
    /// The builds that a device has found damaged. Nothing stored of them is relied on.
    pub doubted: BTreeSet<BlobHash>,
}

impl<T: FnMut(Shipping<'_>) -> OpResult<()>> Shipper<'_, T> {
    pub(super) async fn watch<R>(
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
    pub(super) async fn fetch(&mut self, hash: &BlobHash, supply: &Supply) -> OpResult<Layer> {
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
                    let mut file = temporary_file()?;
                    bucket.read_pack(&layer.whole, false, &mut file, &workshop.done).await?;
                    let take = move || workshop.take(&own, &mut reopen(&file)?);
                    blocking(take).await.map_err(failure)
                };
                self.watch("reading a stored layer", layer.whole.bytes, taking).await
            }
        }
    }

    pub(super) async fn files(&mut self, hash: &BlobHash, supply: &Supply) -> OpResult<LayerFiles> {
        if !self.workshop.has(hash) {
            self.fetch(hash, supply).await?;
        }
        let tar = self.workshop.open(hash);
        blocking(move || Ok(LayerFiles::read(tar?)?)).await.map_err(self.failure())
    }
}
