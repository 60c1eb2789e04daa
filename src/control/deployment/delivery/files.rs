//! The files of a layer, and those that a container would see through several. The calls block.

use crate::protocol::patch::{MAX_PATH_BYTES, bare};
use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use tar::EntryType;

/// podman lays its own over these, or changes them.
const UNRELIABLE: [&[u8]; 10] = [
    b"dev/",
    b"proc/",
    b"run/",
    b"sys/",
    b"etc/group",
    b"etc/hostname",
    b"etc/hosts",
    b"etc/mtab",
    b"etc/passwd",
    b"etc/resolv.conf",
];

/// Where a file's bytes are in a layer's tar.
#[derive(Debug, Clone)]
pub(super) struct Content {
    tar: Arc<File>,
    pub start: u64,
    pub bytes: u64,
}

impl Content {
    /// At most `limit` bytes, from `offset` on.
    pub(super) fn read(&self, offset: u64, limit: u64) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; self.bytes.saturating_sub(offset).min(limit) as usize];
        self.tar.read_exact_at(&mut bytes, self.start + offset).map(|()| bytes)
    }

    /// The same for all hard links to it.
    pub(super) fn identity(&self) -> (usize, u64) {
        (Arc::as_ptr(&self.tar).addr(), self.start)
    }

    /// Another part of the same tar.
    pub(super) fn part(&self, start: u64, end: u64) -> Self {
        Self { tar: self.tar.clone(), start, bytes: end - start }
    }
}

enum Kind {
    File(Content),
    HardLink(Vec<u8>),
    Folder,
    Other,
}

pub(super) struct LayerFiles {
    pub whole: Content,
    entries: Vec<(Vec<u8>, Kind)>,
}

impl LayerFiles {
    /// Whatever can't be read as a tar is taken as bytes that belong to no file.
    pub(super) fn read(tar: File) -> io::Result<Self> {
        let tar = Arc::new(tar);
        let whole = Content { bytes: tar.metadata()?.len(), tar: tar.clone(), start: 0 };
        let mut archive = tar::Archive::new(&*tar);
        let entries = archive.entries_with_seek()?.map_while(Result::ok).map(|entry| {
            let start = entry.raw_file_position();
            let kind = match entry.header().entry_type() {
                EntryType::Regular if entry.size() <= whole.bytes.saturating_sub(start) => {
                    Kind::File(whole.part(start, start + entry.size()))
                }
                EntryType::Link => {
                    Kind::HardLink(bare(&entry.link_name_bytes().unwrap_or_default()).into())
                }
                EntryType::Directory => Kind::Folder,
                _ => Kind::Other,
            };
            (bare(&entry.path_bytes()).to_vec(), kind)
        });
        Ok(Self { entries: entries.collect(), whole })
    }

    /// Those that have any bytes, in the tar's order.
    pub(super) fn files(&self) -> impl Iterator<Item = (&[u8], &Content)> {
        self.entries.iter().filter_map(|(path, kind)| match kind {
            Kind::File(content) if content.bytes > 0 => Some((&path[..], content)),
            _ => None,
        })
    }
}

/// A path's folder, with its last slash, and its name.
pub(super) fn split(path: &[u8]) -> (&[u8], &[u8]) {
    path.split_at(path.iter().rposition(|byte| *byte == b'/').map_or(0, |slash| slash + 1))
}

/// An image's files by path.
#[derive(Default)]
pub(super) struct Tree(BTreeMap<Vec<u8>, Content>);

impl Tree {
    /// `folder` is empty, or ends in a slash.
    fn empty(&mut self, folder: &[u8]) {
        let under = self.0.range(folder.to_vec()..).map(|(path, _)| path);
        for path in Vec::from_iter(under.take_while(|path| path.starts_with(folder)).cloned()) {
            self.0.remove(&path);
        }
    }

    fn remove(&mut self, path: &[u8]) {
        self.0.remove(path);
        self.empty(&[path, b"/"].concat());
    }

    /// Lays a layer over what is there.
    pub(super) fn add(&mut self, layer: &LayerFiles) {
        // A whiteout hides only what lower layers have, wherever it stands in its own.
        for (folder, name) in layer.entries.iter().map(|(path, _)| split(path)) {
            match name.strip_prefix(b".wh.") {
                Some(b".wh..opq") => self.empty(folder),
                Some(name) => self.remove(&[folder, name].concat()),
                None => {}
            }
        }
        for (path, kind) in
            layer.entries.iter().filter(|(path, _)| !split(path).1.starts_with(b".wh."))
        {
            let content = match kind {
                Kind::Folder => {
                    self.0.remove(path);
                    continue;
                }
                Kind::File(content) => Some(content.clone()),
                Kind::HardLink(target) => self.0.get(target).cloned(),
                Kind::Other => None,
            };
            self.remove(path);
            self.0.extend(content.map(|content| (path.clone(), content)));
        }
    }

    /// Those that have any bytes, and that podman gives back as they are.
    pub(super) fn files(&self) -> impl Iterator<Item = (&[u8], &Content)> {
        let is_plain = |path: &[u8]| {
            let mut parts = path.split(|byte| *byte == b'/');
            path.len() <= MAX_PATH_BYTES
                && !path.contains(&0)
                && parts.all(|part| !matches!(part, b"" | b"." | b".."))
                && !UNRELIABLE.iter().any(|start| path.starts_with(start))
        };
        let all = self.0.iter().map(|(path, content)| (&path[..], content));
        all.filter(move |(path, content)| content.bytes > 0 && is_plain(path))
    }
}
