//! Packs on the device's disk. A file holds one's chunks as they came, each with its check, so what has
//! arrived outlasts a power cut, and only what is damaged is fetched again. The calls block.

use crate::agent::parcel::Parcel;
use crate::protocol::delivery::{CHUNK_BYTES, Pack};
use crate::sys::atomic;
use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

const SCRATCH: &str = "scratch";

#[derive(Clone)]
pub(super) struct Folder(pub PathBuf);

impl Folder {
    fn path(&self, pack: &Pack) -> PathBuf {
        self.0.join(pack.hash.as_str())
    }

    /// Going by its length alone.
    pub(super) fn bytes_to_go(&self, pack: &Pack) -> u64 {
        let here = fs::metadata(self.path(pack)).map_or(0, |file| file.len());
        pack.wire_bytes().saturating_sub(here)
    }

    fn file(&self, path: &Path) -> io::Result<File> {
        atomic::private_folder(&self.0)?;
        File::options().read(true).write(true).create(true).truncate(false).open(path)
    }

    pub(super) fn open(&self, pack: &Pack) -> io::Result<PackFile> {
        Ok(PackFile { file: self.file(&self.path(pack))?.into(), start: 0, pack: pack.clone() })
    }

    /// It has no name, so it goes with the process, and may never reach the card.
    pub(super) fn scratch(&self) -> io::Result<File> {
        let path = self.0.join(SCRATCH);
        let file = self.file(&path)?;
        fs::remove_file(path).map(|()| file)
    }

    pub(super) fn remove(&self, pack: &Pack) {
        let _ = fs::remove_file(self.path(pack));
    }

    /// Tells whether there were others.
    pub(super) fn keep_only(&self, wanted: &[Pack]) -> bool {
        let all = fs::read_dir(&self.0).into_iter().flatten().flatten().map(|file| file.path());
        let others = all.filter(|path| {
            wanted.iter().all(|pack| self.path(pack) != *path) && !path.ends_with(SCRATCH)
        });
        let count = others.filter_map(|other| fs::remove_file(other).ok()).count();
        let _ = wanted.is_empty().then(|| fs::remove_dir_all(&self.0));
        count > 0
    }

    pub(super) fn free_bytes(&self) -> Option<u64> {
        let disk = self.0.ancestors().find_map(|folder| rustix::fs::statvfs(folder).ok())?;
        Some(disk.f_bavail.saturating_mul(disk.f_frsize))
    }
}

/// A pack, from `start` on in a file.
#[derive(Clone)]
pub(crate) struct PackFile {
    pub file: Arc<File>,
    pub start: u64,
    pub pack: Pack,
}

impl PackFile {
    /// None unless the parcel has all of it, undamaged.
    pub(crate) fn whole_in(parcel: &Parcel, pack: &Pack) -> Option<Self> {
        let file =
            Self { file: parcel.file.clone(), start: parcel.pack(pack)?, pack: pack.clone() };
        file.lacking().is_empty().then_some(file)
    }

    fn offset(&self, number: u64) -> u64 {
        self.start + number * CHUNK_BYTES as u64
    }

    fn data(&self, number: u64) -> Option<Vec<u8>> {
        let mut chunk = vec![0; self.pack.chunk_bytes(number)];
        self.file.read_exact_at(&mut chunk, self.offset(number)).ok()?;
        self.pack.open(number, &chunk).map(Into::into)
    }

    /// The chunks that are missing or damaged.
    pub(crate) fn lacking(&self) -> VecDeque<u64> {
        let length = self.file.metadata().map_or(0, |file| file.len());
        let lacks = |number: &u64| self.offset(*number) >= length || self.data(*number).is_none();
        (0..self.pack.chunks()).filter(lacks).collect()
    }

    pub(super) fn write(&self, number: u64, chunk: &[u8]) -> io::Result<()> {
        self.file.write_all_at(chunk, self.offset(number))
    }

    pub(super) fn reader(self) -> Box<dyn Read + Send> {
        let mut numbers = 0..self.pack.chunks();
        let next = move || {
            let data = numbers.next().map(|number| self.data(number));
            data.map(|data| {
                data.map(Into::into).ok_or_else(|| io::Error::other("the disk has damaged it"))
            })
        };
        super::pieces::reader(Box::new(next))
    }
}
