//! Makes the patch that `protocol::patch` applies: each file of the new layer is diffed against its
//! partner in the old image, and all else in the tar travels as it is. The calls block.

use super::files::{Content, LayerFiles, split};
use super::pairs::Pairs;
use crate::protocol::patch::{BLOCK_BYTES, DICTIONARY_BYTES, MAX_PATHS, op};
use bzip2::read::BzDecoder;
use lzma_rust2::{Lzma2Options, Lzma2WriterMt};
use qbsdiff::Bsdiff;
use std::collections::HashSet;
use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, Write};
use std::sync::atomic::{AtomicU64, Ordering};

/// A larger file is diffed in parts. Each takes six times its size in memory.
const WINDOW_BYTES: u64 = 256 << 20;
/// A change that is no longer than this is not searched for in the old file.
const SHORT_BYTES: usize = 32;
/// Fewer unchanged bytes in a row cost less as zeros to add than as a copy.
const COPY_BYTES: usize = 2048;
/// Each such part is compressed by itself, on a core of its own.
const PART_BYTES: u64 = 32 << 20;

/// The operations, before they are compressed.
struct Ops {
    out: BufWriter<File>,
    /// Where the device is in its file.
    at: u64,
    /// How much of the layer they take from old files.
    reused: u64,
}

impl Ops {
    fn op(&mut self, op: u8, mut number: u64) -> io::Result<()> {
        self.out.write_all(&[op])?;
        while number >= 0x80 {
            self.out.write_all(&[number as u8 | 0x80])?;
            number >>= 7;
        }
        self.out.write_all(&[number as u8])
    }

    fn literal(&mut self, bytes: &[u8]) -> io::Result<()> {
        if !bytes.is_empty() {
            self.op(op::LITERAL, bytes.len() as u64)?;
        }
        self.out.write_all(bytes)
    }

    fn verbatim(&mut self, content: &Content) -> io::Result<()> {
        let mut starts = (0..content.bytes).step_by(PART_BYTES as usize);
        starts.try_for_each(|start| self.literal(&content.read(start, PART_BYTES)?))
    }

    /// What lies between two files: the padding of the first, and headers.
    fn gap(&mut self, gap: &Content) -> io::Result<()> {
        let padding = gap.start.next_multiple_of(BLOCK_BYTES) - gap.start;
        if gap.read(0, padding)? != vec![0; padding as usize] {
            return self.verbatim(gap);
        }
        self.out.write_all(&[op::PAD])?;
        self.verbatim(&gap.part(gap.start + padding, gap.start + gap.bytes))
    }

    /// Makes `new` from as many bytes of the file, which are `old` and stand at `from`.
    fn alike(&mut self, file: &Content, from: u64, old: &[u8], new: &[u8]) -> io::Result<()> {
        if new.is_empty() {
            return Ok(());
        } else if from != self.at {
            self.op(op::SEEK, from)?;
        }
        (self.at, self.reused) = (from + new.len() as u64, self.reused + new.len() as u64);
        let (mut written, mut next) = (0, 0);
        while next < new.len() {
            let same = common(old[next..].iter(), new[next..].iter());
            let is_rest = next + same == new.len() && self.at == file.bytes;
            if same >= COPY_BYTES || is_rest {
                self.add(&old[written..next], &new[written..next])?;
                if is_rest {
                    self.out.write_all(&[op::REST])?
                } else {
                    self.op(op::COPY, same as u64)?
                }
                written = next + same;
            }
            next += same + 1;
        }
        self.add(&old[written..], &new[written..])
    }

    fn add(&mut self, old: &[u8], new: &[u8]) -> io::Result<()> {
        if !new.is_empty() {
            self.op(op::ADD, new.len() as u64)?;
        }
        new.iter().zip(old).try_for_each(|(new, old)| self.out.write_all(&[new.wrapping_sub(*old)]))
    }

    /// Makes `new` from `old`, which stands at `from` in the file.
    fn diff(&mut self, file: &Content, from: u64, old: &[u8], new: &[u8]) -> io::Result<()> {
        let head = common(old.iter(), new.iter());
        let tail = common(old[head..].iter().rev(), new[head..].iter().rev());
        let (old_end, new_end) = (old.len() - tail, new.len() - tail);
        if old.len() == new.len() && new_end - head <= SHORT_BYTES {
            return self.alike(file, from, old, new);
        }
        self.alike(file, from, &old[..head], &new[..head])?;
        match new_end - head <= SHORT_BYTES || old_end == head {
            true => self.literal(&new[head..new_end])?,
            false => {
                self.search(file, from + head as u64, &old[head..old_end], &new[head..new_end])?
            }
        }
        self.alike(file, from + old_end as u64, &old[old_end..], &new[new_end..])
    }

    /// Takes only the instructions from bsdiff's output, since a device must read one stream, in order.
    fn search(&mut self, file: &Content, from: u64, old: &[u8], mut new: &[u8]) -> io::Result<()> {
        let mut output = tempfile::spooled_tempfile(1 << 20);
        Bsdiff::new(old, new).compression_level(1).compare(&mut output)?;
        output.seek(io::SeekFrom::Start(32))?;
        let (mut instructions, mut at) = (io::BufReader::new(BzDecoder::new(output)), 0i64);
        while !new.is_empty() {
            let mut number = || {
                let mut bytes = [0; 8];
                instructions.read_exact(&mut bytes)?;
                let signed = i64::from_le_bytes(bytes);
                Ok::<_, io::Error>(if signed < 0 { -(signed & i64::MAX) } else { signed })
            };
            let (alike, fresh, jump) = (number()? as usize, number()? as usize, number()?);
            if alike > 0 {
                self.alike(file, from + at as u64, &old[at as usize..][..alike], &new[..alike])?;
            }
            self.literal(&new[alike..][..fresh])?;
            (new, at) = (&new[alike + fresh..], at + alike as i64 + jump);
        }
        Ok(())
    }

    fn file(&mut self, old: &Content, new: &Content) -> io::Result<()> {
        self.out.write_all(&[op::OPEN])?;
        self.at = 0;
        (0..new.bytes).step_by(WINDOW_BYTES as usize).try_for_each(|start| {
            self.diff(old, start, &old.read(start, WINDOW_BYTES)?, &new.read(start, WINDOW_BYTES)?)
        })
    }
}

fn common<'a>(old: impl Iterator<Item = &'a u8>, new: impl Iterator<Item = &'a u8>) -> usize {
    old.zip(new).take_while(|(old, new)| old == new).count()
}

/// The deepest folder that all the paths are under, and each file's paths from there.
fn list(files: &[&[&[u8]]]) -> Vec<u8> {
    let paths = files.iter().copied().flatten().copied();
    let shared = paths.reduce(|a, b| &a[..common(a.iter(), b.iter())]).unwrap_or_default();
    let folder = split(shared.utf8_chunks().next().map_or(&[], |text| text.valid().as_bytes())).0;
    let mut list = [folder.strip_suffix(b"/").unwrap_or_default(), b"\0"].concat();
    for paths in files {
        paths.iter().for_each(|path| list.extend([&path[folder.len()..], b"\0"].concat()));
        list.push(0);
    }
    list.push(0);
    list
}

/// Writes the patch, and gives how much of the old files it needs. Writes nothing if it would take
/// hardly anything from them. `done` counts the layer's bytes.
pub(super) fn write(
    old: &Pairs<'_>,
    new: &LayerFiles,
    patch: &mut dyn Write,
    done: &AtomicU64,
) -> io::Result<Option<u64>> {
    let mut ops = Ops { out: BufWriter::new(tempfile::tempfile()?), at: 0, reused: 0 };
    let (mut files, mut paths, mut end) = (Vec::new(), 0, 0);
    let (mut used, mut scratch) = (HashSet::new(), 0);
    for (path, content) in new.files() {
        ops.gap(&new.whole.part(end, content.start))?;
        match old.partner(path, content).filter(|one| paths + old.paths(one).len() <= MAX_PATHS) {
            Some(partner) => {
                files.push(old.paths(partner));
                paths += old.paths(partner).len();
                scratch += if used.insert(partner.identity()) { partner.bytes } else { 0 };
                ops.file(partner, content)?;
            }
            None => ops.verbatim(content)?,
        }
        end = content.start + content.bytes;
        done.store(end, Ordering::Relaxed);
    }
    ops.gap(&new.whole.part(end, new.whole.bytes))?;
    if ops.reused <= new.whole.bytes / 50 {
        return Ok(None);
    }
    let mut ops = ops.out.into_inner()?;
    let mut options =
        Lzma2Options::with_preset(if ops.stream_position()? > 2 * PART_BYTES { 3 } else { 9 });
    options.lzma_options.dict_size = DICTIONARY_BYTES;
    options.lzma_options.pb = 0;
    options.set_chunk_size(PART_BYTES.try_into().ok());
    let cores = std::thread::available_parallelism().map_or(1, |cores| cores.get().min(8));
    let mut packer = Lzma2WriterMt::new(patch, options, cores as u32)?;
    ops.rewind()?;
    io::copy(&mut list(&files).chain(ops), &mut packer)?;
    packer.finish().map(|_| Some(scratch))
}
