//! Rebuilds a layer, byte for byte, from a patch and the files of another image. Memory does not
//! grow with either's size. `docs/protocol.md` has the format.

use lzma_rust2::Lzma2Reader;
use std::fs::File;
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, BufRead, BufReader, Read, Seek, Write};
use std::os::unix::fs::FileExt;

/// What a device holds in memory to unpack one.
pub(crate) const DICTIONARY_BYTES: u32 = 1 << 20;
pub(crate) const MAX_PATHS: usize = 100_000;
pub(crate) const MAX_PATH_BYTES: usize = 4096;
/// A tar pads each file to this.
pub(crate) const BLOCK_BYTES: u64 = 512;
const BUFFER_BYTES: usize = 32 * 1024;

/// Each is a byte. All but `PAD`, `OPEN` and `REST` are followed by a number.
pub(crate) mod op {
    /// That many bytes follow, to be written as they are.
    pub(crate) const LITERAL: u8 = 0;
    /// Zeros, up to the next block.
    pub(crate) const PAD: u8 = 1;
    /// Goes to the start of the next file in the list.
    pub(crate) const OPEN: u8 = 2;
    /// Goes to that place in it.
    pub(crate) const SEEK: u8 = 3;
    pub(crate) const COPY: u8 = 4;
    /// That many bytes follow, each to be added to one of the file's.
    pub(crate) const ADD: u8 = 5;
    /// Copies up to its end.
    pub(crate) const REST: u8 = 6;
}

/// A patch whose list of files has been read.
pub(crate) struct Rebuilder<R: Read> {
    ops: BufReader<Lzma2Reader<R>>,
    /// All the files lie under it.
    pub folder: String,
    /// The hash of each path, in order, with the number of its file. A clash only makes the patch fail.
    paths: Vec<(u64, usize)>,
    /// Where each file starts and ends in the scratch file.
    files: Vec<Option<(u64, u64)>>,
}

fn broken(cause: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause)
}

fn hash(path: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    hasher.write(path);
    hasher.finish()
}

/// A path in a tar, without what may stand before and after it.
pub(crate) fn bare(mut path: &[u8]) -> &[u8] {
    while let [b'/', rest @ ..] | [b'.', b'/', rest @ ..] = path {
        path = rest;
    }
    path.strip_suffix(b"/").unwrap_or(path)
}

fn path(ops: &mut dyn BufRead) -> io::Result<Vec<u8>> {
    let mut path = Vec::new();
    ops.take(MAX_PATH_BYTES as u64 + 1).read_until(0, &mut path)?;
    path.pop().filter(|last| *last == 0).map(|_| path).ok_or_else(|| broken("a path has no end"))
}

impl<R: Read> Rebuilder<R> {
    pub(crate) fn new(pack: R) -> io::Result<Self> {
        let mut ops = BufReader::new(Lzma2Reader::new(pack, DICTIONARY_BYTES, None));
        let folder = String::from_utf8_lossy(&path(&mut ops)?).into_owned();
        let (mut paths, mut files) = (Vec::<(u64, usize)>::new(), 0);
        loop {
            match path(&mut ops)? {
                _ if paths.len() > MAX_PATHS => return Err(broken("it names too many files")),
                path if !path.is_empty() => paths.push((hash(&path), files)),
                _ if paths.last().is_some_and(|(_, file)| *file == files) => files += 1,
                _ => break,
            }
        }
        paths.sort_unstable();
        Ok(Self { ops, folder, paths, files: vec![None; files] })
    }

    /// Copies the files that it needs, `limit` bytes at most, from a tar of its folder.
    pub(crate) fn gather(
        &mut self,
        folder: &mut dyn Read,
        mut scratch: &File,
        limit: u64,
    ) -> io::Result<()> {
        let (mut archive, mut lacking) = (tar::Archive::new(folder), self.files.len());
        let mut entries = archive.entries()?;
        while lacking > 0 {
            let mut entry =
                entries.next().ok_or_else(|| broken("the old image lacks a file"))??;
            let own = hash(bare(&entry.path_bytes()));
            let from = self.paths.partition_point(|(other, _)| *other < own);
            let wanted = self.paths[from..].iter().take_while(|(other, _)| *other == own);
            let mut place = None;
            // Of several hard links, whichever comes first has the content.
            for (_, file) in
                wanted.filter(|_| entry.header().entry_type().is_file()).collect::<Vec<_>>()
            {
                if self.files[*file].is_some() {
                    continue;
                } else if place.is_none() {
                    let start = scratch.stream_position()?;
                    if entry.size() > limit.saturating_sub(start) {
                        return Err(broken("it needs more room than it says"));
                    }
                    place = Some((start, start + io::copy(&mut entry, &mut scratch)?));
                }
                (self.files[*file], lacking) = (place, lacking - 1);
            }
        }
        Ok(())
    }

    fn byte(&mut self) -> io::Result<u8> {
        let mut byte = [0];
        self.ops.read_exact(&mut byte).map(|()| byte[0])
    }

    /// As in LEB128.
    fn number(&mut self) -> io::Result<u64> {
        let mut number = 0;
        for shift in (0..64).step_by(7) {
            let byte = self.byte()?;
            number |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(number);
            }
        }
        Err(broken("a number has no end"))
    }

    /// Writes the layer, and stops at `limit` bytes.
    pub(crate) fn write(
        &mut self,
        scratch: &File,
        out: &mut dyn Write,
        limit: u64,
    ) -> io::Result<()> {
        let mut files = std::mem::take(&mut self.files).into_iter().flatten();
        let (mut old, mut new) = (vec![0; BUFFER_BYTES], vec![0; BUFFER_BYTES]);
        let (mut start, mut at, mut end, mut written) = (0, 0, 0u64, 0u64);
        while !self.ops.fill_buf()?.is_empty() {
            let op = self.byte()?;
            let mut left = match op {
                op::OPEN => {
                    (start, end) = files.next().ok_or_else(|| broken("it lacks a file"))?;
                    at = start;
                    0
                }
                op::SEEK => {
                    at = start.saturating_add(self.number()?).min(end);
                    0
                }
                op::PAD => written.next_multiple_of(BLOCK_BYTES) - written,
                op::REST => end - at,
                op::LITERAL | op::COPY | op::ADD => self.number()?,
                _ => return Err(broken("it needs a newer agent")),
            };
            let (reads_file, reads_patch) =
                (matches!(op, op::COPY | op::REST | op::ADD), matches!(op, op::LITERAL | op::ADD));
            if left > limit - written {
                return Err(broken("it makes more than the layer's size"));
            } else if reads_file && left > end - at {
                return Err(broken("a file of the old image is too short"));
            }
            written += left;
            while left > 0 {
                let size = left.min(BUFFER_BYTES as u64) as usize;
                let (old, new) = (&mut old[..size], &mut new[..size]);
                if reads_file {
                    scratch.read_exact_at(old, at)?;
                    at += size as u64;
                } else {
                    old.fill(0);
                }
                if reads_patch {
                    self.ops.read_exact(new)?;
                    old.iter_mut().zip(&*new).for_each(|(old, new)| *old = old.wrapping_add(*new));
                }
                out.write_all(old)?;
                left -= size as u64;
            }
        }
        Ok(())
    }
}
