//! Writes the entries of an export, and its images: from the server, or from their registries.

use super::origin::Build;
use super::pin::Search;
use super::work::{Shipping, blocking, watch};
use super::workshop::Workshop;
use crate::control::deployment::resolve::Pinning;
use crate::control::error::{ErrorKind, OpResult};
use crate::control::state::live::LiveFleet;
use crate::protocol::FORMAT;
use crate::protocol::delivery::{Catalogue, DATA_BYTES, Layer, Pack};
use crate::protocol::export::{PACK, build_entry};
use crate::protocol::patch::BLOCK_BYTES;
use crate::protocol::spec::{Container, ImageRef};
use crate::protocol::upgrade::BlobHash;
use anyhow::{Result, ensure};
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Read, Write};
use std::sync::Arc;

pub(crate) struct ExportFile<'a> {
    out: tar::Builder<&'a mut (dyn Write + Send)>,
    workshop: Arc<Workshop>,
    written: BTreeSet<String>,
    /// Those that came from registries, by the hashes of their blobs.
    layers: BTreeMap<BlobHash, Layer>,
}

impl<'a> ExportFile<'a> {
    pub(crate) fn new(out: &'a mut (dyn Write + Send)) -> Self {
        let workshop = Arc::default();
        Self {
            out: tar::Builder::new(out),
            workshop,
            written: BTreeSet::new(),
            layers: BTreeMap::new(),
        }
    }

    /// Writes the header, unless the file has that entry already. Tells whether it did.
    fn begin(&mut self, name: &str, bytes: u64) -> Result<bool> {
        let mut header = tar::Header::new_gnu();
        header.set_size(bytes);
        header.set_mode(0o600);
        let is_new = self.written.insert(name.into());
        if is_new {
            self.out.append_data(&mut header, name, io::empty())?;
        }
        Ok(is_new)
    }

    fn end(&mut self, bytes: u64) -> Result<()> {
        Ok(self.out.get_mut().write_all(&vec![
            0;
            (bytes.next_multiple_of(BLOCK_BYTES) - bytes)
                as usize
        ])?)
    }

    fn entry(&mut self, name: &str, bytes: &[u8]) -> Result<()> {
        if self.begin(name, bytes.len() as u64)? {
            self.out.get_mut().write_all(bytes)?;
            self.end(bytes.len() as u64)?;
        }
        Ok(())
    }

    pub(crate) fn signed(
        &mut self,
        name: &str,
        signature: Option<&str>,
        body: &[u8],
    ) -> Result<()> {
        self.entry(name, &[signature.unwrap_or_default().as_bytes(), b"\n", body].concat())
    }

    pub(crate) fn finish(&mut self) -> Result<()> {
        Ok(self.out.finish()?)
    }

    /// Gives the platforms that it has no build for. The image must be pinned or delivered.
    pub(crate) async fn image(
        &mut self,
        (fleet, pinning): (&LiveFleet, &Pinning),
        container: &Container,
        platforms: &BTreeSet<String>,
        tell: &mut impl FnMut(Shipping<'_>) -> OpResult<()>,
    ) -> OpResult<BTreeSet<String>> {
        let (image, mut lacking) = (&container.image, platforms.clone());
        let title = |platform: &str| format!("{} for {platform}", image.unpinned());
        if let Some(digest) = image.digest().filter(|_| image.builds().is_empty()) {
            let search = Search::registry(fleet, container, pinning, platforms.clone()).await?;
            for (platform, build) in blocking(move || search.run()).await?.builds {
                let catalogue =
                    self.pulled(image, (&digest, build), &title(&platform), tell).await?;
                self.entry(
                    &build_entry(&platform, &digest),
                    &catalogue.pack().map_err(anyhow::Error::from)?,
                )?;
                lacking.remove(&platform);
            }
        }
        for (platform, id) in
            image.builds().iter().filter(|(platform, _)| platforms.contains(platform))
        {
            let gone = || {
                ErrorKind::NotFound.because("it is not on the server; apply the deployment again")
            };
            let mut catalogue = fleet.bucket.catalogue(id).await?.ok_or_else(gone)?;
            for Layer { whole, patches, .. } in &mut catalogue.layers {
                // Any device can take a whole layer, and a stick's bytes cost nothing.
                patches.clear();
                let total = whole.wire_bytes();
                if self.begin(&format!("{PACK}{}", whole.hash), total)? {
                    let copying = fleet.bucket.read_pack(
                        whole,
                        true,
                        self.out.get_mut(),
                        &self.workshop.done,
                    );
                    let step = Shipping {
                        what: &title(platform),
                        step: "copying a layer",
                        done: 0,
                        total,
                    };
                    watch(&self.workshop, tell, step, copying).await?;
                    self.end(total)?;
                }
            }
            self.entry(
                &build_entry(platform, id),
                &catalogue.pack().map_err(anyhow::Error::from)?,
            )?;
            lacking.remove(platform);
        }
        Ok(lacking)
    }

    async fn pulled(
        &mut self,
        image: &ImageRef,
        (digest, build): (&BlobHash, Build),
        what: &str,
        tell: &mut impl FnMut(Shipping<'_>) -> OpResult<()>,
    ) -> OpResult<Catalogue> {
        let mut layers = Vec::new();
        for (hash, blob, total) in build.layers {
            if !self.layers.contains_key(&blob) {
                let (workshop, origin, own) =
                    (self.workshop.clone(), build.origin.clone(), blob.clone());
                let taking = async {
                    Ok(blocking(move || workshop.take(&hash, &mut origin.blob(&own)?)).await?)
                };
                let step = Shipping { what, step: "reading a layer", done: 0, total };
                let layer = watch(&self.workshop, tell, step, taking).await?;
                self.pack_from_workshop(&layer, &blob)?;
                self.layers.insert(blob.clone(), layer);
            }
            layers.push(self.layers[&blob].clone());
        }
        let mut chain = vec![digest.clone(), build.manifest];
        chain.dedup();
        let manifests =
            blocking(move || chain.iter().map(|hash| build.origin.text(hash, true)).collect())
                .await?;
        Ok(Catalogue {
            v: FORMAT,
            name: image.to_string(),
            config: build.config,
            layers,
            tried: Vec::new(),
            manifests,
        })
    }

    fn pack_from_workshop(
        &mut self,
        Layer { hash, whole, .. }: &Layer,
        blob: &BlobHash,
    ) -> Result<()> {
        ensure!(
            whole.hash == *blob,
            "its layers are not gzip; apply it with --delivery fleet, which repacks them"
        );
        if self.begin(&format!("{PACK}{blob}"), whole.wire_bytes())? {
            seal(whole, self.workshop.open(blob)?, self.out.get_mut())?;
            self.end(whole.wire_bytes())?;
        }
        [hash, blob].into_iter().for_each(|spent| self.workshop.discard(spent));
        Ok(())
    }
}

fn seal(pack: &Pack, file: File, out: &mut dyn Write) -> io::Result<()> {
    (0..pack.chunks()).try_for_each(|number| {
        let mut data = Vec::with_capacity(DATA_BYTES);
        (&file).take(DATA_BYTES as u64).read_to_end(&mut data)?;
        out.write_all(&pack.seal(number, &data))
    })
}
