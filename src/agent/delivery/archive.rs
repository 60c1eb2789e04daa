//! Writes the OCI archive that podman loads. podman 4.3 takes a layer that doesn't match its hash, so
//! each is checked here, and the archive gets its index and its end only if all do. The calls block.

use super::pieces;
use crate::protocol::delivery::{CHUNK_BYTES, Catalogue, Layer};
use crate::protocol::patch::BLOCK_BYTES;
use crate::protocol::spec::ImageRef;
use crate::protocol::upgrade::BlobHash;
use bytes::Bytes;
use data_encoding::HEXLOWER;
use flate2::write::MultiGzDecoder;
use ring::digest::{Context, SHA256};
use serde_json::{Value, json};
use std::io::{self, BufWriter, Read, Write};
use tokio::sync::mpsc;

const OCI: &str = "application/vnd.oci.image.";

pub(super) struct Archive {
    out: BufWriter<pieces::Writer>,
    layers: Vec<(BlobHash, Value)>,
}

/// Hashes a layer on its way to `out`.
struct Check<'a> {
    /// The hash and the size.
    expected: (&'a BlobHash, u64),
    out: &'a mut dyn Write,
    hash: Context,
    bytes: u64,
}

impl<'a> Check<'a> {
    fn new(expected: (&'a BlobHash, u64), out: &'a mut dyn Write) -> Self {
        Self { expected, out, hash: Context::new(&SHA256), bytes: 0 }
    }

    fn finish(self) -> io::Result<()> {
        let hash = HEXLOWER.encode(self.hash.finish().as_ref());
        match (hash.as_str(), self.bytes) == (self.expected.0.as_str(), self.expected.1) {
            true => Ok(()),
            false => Err(io::Error::other("the result does not match the signed spec")),
        }
    }
}

impl Write for Check<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.bytes += bytes.len() as u64;
        if self.bytes > self.expected.1 {
            return Err(io::Error::other("it makes more than the layer's size"));
        }
        self.hash.update(bytes);
        self.out.write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

type Fill<'a> = &'a mut dyn FnMut(&mut dyn Write) -> io::Result<()>;

fn descriptor(kind: &str, hash: &BlobHash, bytes: u64) -> Value {
    json!({ "mediaType": format!("{OCI}{kind}"), "digest": format!("sha256:{hash}"), "size": bytes })
}

impl Archive {
    pub(super) fn new(tar: mpsc::Sender<Bytes>) -> Self {
        Self { out: BufWriter::with_capacity(CHUNK_BYTES, pieces::Writer(tar)), layers: Vec::new() }
    }

    fn file(&mut self, path: &str, bytes: u64, fill: Fill<'_>) -> io::Result<()> {
        let mut header = tar::Header::new_gnu();
        header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
        header.set_size(bytes);
        header.set_mode(0o600);
        header.set_uid(0);
        header.set_gid(0);
        header.set_cksum();
        self.out.write_all(header.as_bytes())?;
        fill(&mut self.out)?;
        self.zeros(bytes.next_multiple_of(BLOCK_BYTES) - bytes)
    }

    fn zeros(&mut self, count: u64) -> io::Result<()> {
        self.out.write_all(&vec![0; count as usize])
    }

    fn blob(
        &mut self,
        kind: &str,
        hash: &BlobHash,
        bytes: u64,
        fill: Fill<'_>,
    ) -> io::Result<Value> {
        self.file(&format!("blobs/sha256/{hash}"), bytes, fill)?;
        Ok(descriptor(kind, hash, bytes))
    }

    fn text(&mut self, kind: &str, text: &str) -> io::Result<Value> {
        let bytes = text.as_bytes();
        self.blob(kind, &BlobHash::of(bytes), bytes.len() as u64, &mut |out| out.write_all(bytes))
    }

    /// One that podman has, and finds by its hash, or that is in the archive already.
    pub(super) fn leave_out(&mut self, layer: &Layer) {
        let earlier = self.layers.iter().find(|(hash, _)| *hash == layer.hash).cloned();
        let own = || (layer.hash.clone(), descriptor("layer.v1.tar", &layer.hash, layer.bytes));
        self.layers.push(earlier.unwrap_or_else(own));
    }

    /// It stays compressed, since podman writes an archive to disk three times before it unpacks it.
    pub(super) fn add_whole(&mut self, layer: &Layer, gzip: &mut dyn Read) -> io::Result<()> {
        let copy = &mut |out: &mut dyn Write| {
            let (nowhere, mut buffer) = (&mut io::sink(), vec![0; CHUNK_BYTES]);
            let mut check = MultiGzDecoder::new(Check::new((&layer.hash, layer.bytes), nowhere));
            // podman would take any layer that it has under this hash, and not read the gzip.
            let mut packed = Check::new((&layer.whole.hash, layer.whole.bytes), out);
            while let size @ 1.. = gzip.read(&mut buffer)? {
                check.write_all(&buffer[..size])?;
                packed.write_all(&buffer[..size])?;
            }
            check.finish()?.finish().and(packed.finish())
        };
        let added = self.blob("layer.v1.tar+gzip", &layer.whole.hash, layer.whole.bytes, copy)?;
        self.layers.push((layer.hash.clone(), added));
        Ok(())
    }

    pub(super) fn add_rebuilt(&mut self, layer: &Layer, rebuild: Fill<'_>) -> io::Result<()> {
        let added = self.blob("layer.v1.tar", &layer.hash, layer.bytes, &mut |out| {
            let mut check = Check::new((&layer.hash, layer.bytes), out);
            rebuild(&mut check)?;
            check.finish()
        })?;
        self.layers.push((layer.hash.clone(), added));
        Ok(())
    }

    pub(super) fn finish(mut self, name: &ImageRef, catalogue: &Catalogue) -> io::Result<()> {
        let layers = Vec::from_iter(self.layers.drain(..).map(|(_, descriptor)| descriptor));
        let config = self.text("config.v1+json", &catalogue.config)?;
        let own = [json!({ "schemaVersion": 2, "config": config, "layers": layers }).to_string()];
        let mut manifest = Value::Null;
        for text in if catalogue.manifests.is_empty() { &own } else { &catalogue.manifests[..] }
            .iter()
            .rev()
        {
            manifest = self.text(
                if manifest.is_null() { "manifest.v1+json" } else { "index.v1+json" },
                text,
            )?;
            // Docker's kinds always say which they are.
            if let Ok(Value::String(kind)) = serde_json::from_slice(text.as_bytes())
                .map(|mut one: Value| one["mediaType"].take())
            {
                manifest["mediaType"] = kind.into();
            }
        }
        manifest["annotations"] = json!({ "org.opencontainers.image.ref.name": name });
        for (path, json) in [
            ("oci-layout", json!({ "imageLayoutVersion": "1.0.0" })),
            ("index.json", json!({ "schemaVersion": 2, "manifests": [manifest] })),
        ] {
            let text = json.to_string();
            self.file(path, text.len() as u64, &mut |out| out.write_all(text.as_bytes()))?;
        }
        self.zeros(2 * BLOCK_BYTES)?;
        self.out.flush()?;
        self.out.get_mut().write(&[]).map(drop)
    }
}
