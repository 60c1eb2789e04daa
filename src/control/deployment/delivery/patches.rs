//! Gives a build's layers their patches from an older image.

use super::bases::{Base, Supply};
use super::diff;
use super::files::Tree;
use super::pairs::Pairs;
use super::shipper::Shipper;
use super::work::{Shipping, blocking};
use crate::control::error::{ErrorKind, OpResult};
use crate::protocol::delivery::{Catalogue, Layer, Patch};

/// For each layer. The oldest make way.
const MOST_PATCHES: usize = 12;

impl<T: FnMut(Shipping<'_>) -> OpResult<()>> Shipper<'_, T> {
    async fn tree(&mut self, base: &Base, from: usize) -> OpResult<Tree> {
        let mut tree = Tree::default();
        for hash in &base.holding.layers[from..] {
            tree.add(&self.files(hash, &base.supply).await?);
        }
        Ok(tree)
    }

    pub(super) async fn add_patches(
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
}
