//! The folder where a release gathers. Each file is named by its hash, so what has arrived is kept
//! across a lost link or a power cut, and what is damaged is fetched again. The calls block.

use crate::agent::privileged::read_plain;
use crate::config::Config;
use crate::protocol::upgrade::{BlobHash, CHUNK_BYTES};
use crate::sys::atomic;

use std::fs;
use std::io;
use std::path::PathBuf;

#[derive(Clone)]
pub(super) struct Chunks(PathBuf);

impl Chunks {
    pub(super) fn of(config: &Config) -> Self {
        Self(config.own_state_dir().join("upgrade"))
    }

    pub(super) fn read(&self, hash: &BlobHash) -> Result<Vec<u8>, String> {
        // Compressing can make a chunk a little larger.
        let bytes = read_plain(&self.0.join(hash.as_str()), 2 * CHUNK_BYTES).ok();
        bytes
            .filter(|bytes| BlobHash::of(bytes) == *hash)
            .ok_or_else(|| "a part of the release is missing, or does not match its hash".into())
    }

    pub(super) fn write(&self, hash: &BlobHash, bytes: &[u8]) -> io::Result<()> {
        atomic::write(&self.0.join(hash.as_str()), bytes, atomic::PRIVATE)
    }

    pub(super) fn keep_only(&self, wanted: &[BlobHash]) {
        let all = fs::read_dir(&self.0).into_iter().flatten().flatten();
        for other in all.filter(|file| !wanted.iter().any(|hash| file.file_name() == hash.as_str()))
        {
            let _ = fs::remove_file(other.path());
        }
    }

    /// Makes the folder. Its being there says that an outcome is still to be reported.
    pub(super) fn open(&self) -> io::Result<()> {
        atomic::private_folder(&self.0)
    }

    /// Tells whether there was anything.
    pub(super) fn clear(&self) -> bool {
        fs::remove_dir_all(&self.0).is_ok()
    }
}
