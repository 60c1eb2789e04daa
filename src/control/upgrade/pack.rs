//! Takes the program and its units out of packages, and cuts them into chunks.

use crate::control::provision::package::{Format, Package, Packages};
use crate::protocol::FORMAT;
use crate::protocol::stored::Stored;
use crate::protocol::upgrade::{BlobHash, CHUNK_BYTES, Files, MAX_RELEASE_BYTES, PROGRAM, Release};
use anyhow::{Context, Result, bail, ensure};
use std::collections::BTreeMap;
use std::io::Read;

/// All that the server is to hold for one version.
#[derive(Default)]
pub struct PackedRelease {
    pub version: String,
    /// By architecture, with the bytes that a device fetches.
    pub releases: BTreeMap<String, (BlobHash, usize)>,
    pub blobs: BTreeMap<BlobHash, Vec<u8>>,
}

impl PackedRelease {
    /// Of the newest version among `packages`. A `.deb` and a tarball hold the same files, so
    /// either will do.
    pub fn pack(packages: &Packages) -> Result<Self> {
        let mut packed = Self::default();
        for package in packages.newest() {
            let arch = if package.arch == "armhf" { "armv6" } else { &package.arch };
            if !packed.releases.contains_key(arch) {
                let release = unpack(package).and_then(|files| packed.add(&files));
                packed.releases.insert(
                    arch.into(),
                    release.with_context(|| package.path.display().to_string())?,
                );
                packed.version = package.version.to_string();
            }
        }
        Ok(packed)
    }

    fn put(&mut self, bytes: Vec<u8>) -> BlobHash {
        let hash = BlobHash::of(&bytes);
        self.blobs.insert(hash.clone(), bytes);
        hash
    }

    fn add(&mut self, files: &Files) -> Result<(BlobHash, usize)> {
        let all = files.values().map(Vec::as_slice).collect::<Vec<_>>().concat();
        let packed: Vec<_> = all
            .chunks(CHUNK_BYTES)
            .map(|chunk| miniz_oxide::deflate::compress_to_vec(chunk, 9))
            .collect();
        let size = packed.iter().map(Vec::len).sum();
        let files = files.iter().map(|(path, bytes)| (path.clone(), bytes.len())).collect();
        let release = Release {
            v: FORMAT,
            files,
            chunks: packed.into_iter().map(|chunk| self.put(chunk)).collect(),
        };
        Ok((self.put(release.encode()?), size))
    }
}

fn unpack(package: &Package) -> Result<Files> {
    let bytes = package.read()?;
    let files = match package.format {
        Format::Tarball => from_tar(flate2::read::GzDecoder::new(&bytes[..])),
        Format::Deb => from_deb(&bytes),
    };
    let files = files.context("it is damaged, or no package of the agent's")?;
    ensure!(files.keys().any(|path| path.as_str() == PROGRAM), "it has no {PROGRAM}");
    Ok(files)
}

fn from_deb(bytes: &[u8]) -> Result<Files> {
    let mut archive = ar::Archive::new(bytes);
    while let Some(member) = archive.next_entry().transpose()? {
        if member.header().identifier() == b"data.tar.xz" {
            return from_tar(lzma_rust2::XzReader::new(member, false));
        }
    }
    bail!("it has no data.tar.xz")
}

/// Both kinds have everything under one folder: `usr`, or the package's name.
fn from_tar(source: impl Read) -> Result<Files> {
    let mut archive = tar::Archive::new(source.take(MAX_RELEASE_BYTES as u64));
    let mut files = Files::new();
    for entry in archive.entries()? {
        let mut entry = entry?;
        let name = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
        let path =
            name.trim_start_matches("./").split_once('/').and_then(|(_, path)| path.parse().ok());
        if let Some(path) = path.filter(|_| entry.header().entry_type().is_file()) {
            entry.read_to_end(files.entry(path).or_default())?;
        }
    }
    // The compressed stream's checksum is at its end, so read on to have it checked.
    let mut rest = archive.into_inner();
    std::io::copy(&mut rest, &mut std::io::sink())?;
    ensure!(rest.limit() > 0, "it holds more than {} MiB", MAX_RELEASE_BYTES >> 20);
    Ok(files)
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(8))]
        #[test]
        fn what_is_cut_up_is_put_together_the_same(size in 0..3 * CHUNK_BYTES, unit: Vec<u8>) {
            let program = std::iter::repeat_with(|| fastrand::u8(..)).take(size).collect();
            let files = Files::from([(PROGRAM.parse().unwrap(), program), ("lib/systemd/system/fleet-agent.service".parse().unwrap(), unit)]);
            let mut packed = PackedRelease::default();
            let (hash, _) = packed.add(&files).unwrap();
            let release = Release::decode(&packed.blobs[&hash]).unwrap();
            prop_assert!(release.assemble(&|hash| Ok(packed.blobs[hash].clone())) == Ok(files));
        }
    }
}
