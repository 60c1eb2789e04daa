//! Where layers are unpacked, checked and packed. Its files have no names, so they go with the process,
//! however that ends. The calls block.

use crate::protocol::delivery::{Layer, MAX_LAYER_BYTES, Pack};
use crate::protocol::upgrade::BlobHash;
use crate::sys::task::lock;
use anyhow::{Context, Result, ensure};
use data_encoding::HEXLOWER;
use flate2::read::MultiGzDecoder;
use flate2::write::GzEncoder;
use ring::digest::{Context as Hash, SHA256};
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::os::fd::AsRawFd;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

#[derive(Default)]
pub(super) struct Workshop {
    files: Mutex<BTreeMap<BlobHash, File>>,
    /// How many bytes the work at hand has got through.
    pub done: AtomicU64,
}

/// Hashes and counts what is written to a file.
struct Output<'a> {
    file: BufWriter<File>,
    hash: Hash,
    bytes: u64,
    done: Option<&'a AtomicU64>,
}

impl Write for Output<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.bytes += bytes.len() as u64;
        if self.bytes > MAX_LAYER_BYTES {
            return Err(io::Error::other("a layer is larger than the limit of 64 GiB"));
        }
        self.done.iter().for_each(|done| done.store(self.bytes, Ordering::Relaxed));
        self.hash.update(bytes);
        self.file.write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

pub(super) fn temporary_file() -> Result<File> {
    tempfile::tempfile()
        .with_context(|| format!("can't write in {}", std::env::temp_dir().display()))
}

/// The same file from its start, with a position of its own.
pub(super) fn reopen(file: &File) -> io::Result<File> {
    File::open(format!("/proc/self/fd/{}", file.as_raw_fd()))
}

impl Workshop {
    pub(super) fn has(&self, hash: &BlobHash) -> bool {
        lock(&self.files).contains_key(hash)
    }

    pub(super) fn open(&self, hash: &BlobHash) -> io::Result<File> {
        reopen(lock(&self.files).get(hash).ok_or(io::ErrorKind::NotFound)?)
    }

    pub(super) fn discard(&self, hash: &BlobHash) {
        lock(&self.files).remove(hash);
    }

    /// Keeps what `fill` writes. With `is_counted`, that is the progress.
    pub(super) fn make<T>(
        &self,
        is_counted: bool,
        fill: impl FnOnce(&mut dyn Write) -> io::Result<T>,
    ) -> Result<(Pack, T)> {
        let (file, done) = (BufWriter::new(temporary_file()?), is_counted.then_some(&self.done));
        let mut output = Output { file, hash: Hash::new(&SHA256), bytes: 0, done };
        let made = fill(&mut output).and_then(|made| output.flush().map(|()| made));
        let made = made.map_err(|error| match error.kind() {
            io::ErrorKind::StorageFull => anyhow::anyhow!(
                "{} is full; TMPDIR names another folder",
                std::env::temp_dir().display()
            ),
            _ => error.into(),
        })?;
        let hash: BlobHash =
            HEXLOWER.encode(output.hash.finish().as_ref()).parse().map_err(anyhow::Error::msg)?;
        lock(&self.files).insert(hash.clone(), output.file.into_parts().0);
        Ok((Pack { hash, bytes: output.bytes }, made))
    }

    /// Takes in the layer `hash` from a blob of any kind, and leaves it here as a tar and as gzip.
    pub(super) fn take(&self, hash: &BlobHash, blob: &mut dyn Read) -> Result<Layer> {
        let (given, _) = self.make(true, |out| io::copy(blob, out))?;
        let mut file = BufReader::new(self.open(&given.hash)?);
        let (is_gzip, mut tar): (_, Box<dyn Read>) = match file.fill_buf()? {
            [0x1f, 0x8b, ..] => (true, Box::new(MultiGzDecoder::new(file))),
            [0x28, 0xb5, 0x2f, 0xfd, ..] => (false, Box::new(zstd::Decoder::with_buffer(file)?)),
            _ => (false, Box::new(file)),
        };
        let (tar, _) =
            self.make(false, |out| io::copy(&mut tar, out)).context("a layer can't be unpacked")?;
        ensure!(tar.hash == *hash, "a layer does not match the hash in the image's config");
        let gzip = |out: &mut dyn Write| {
            let mut gzip = GzEncoder::new(out, flate2::Compression::default());
            io::copy(&mut self.open(hash)?, &mut gzip).and_then(|_| gzip.try_finish())
        };
        let whole = if is_gzip { given } else { self.make(false, gzip)?.0 };
        Ok(Layer { hash: tar.hash, bytes: tar.bytes, whole, patches: Vec::new() })
    }
}
