//! Finds the old file that each new one is most like, by their paths and sizes alone.

use super::files::{Content, Tree, split};
use std::collections::HashMap;

/// Below this, a size says nothing of what a file is.
const TELLING_BYTES: u64 = 4096;

pub(super) struct Pairs<'a> {
    /// Each list is in order of size.
    by_trait: HashMap<(usize, Vec<u8>), Vec<&'a Content>>,
    paths: HashMap<(usize, u64), Vec<&'a [u8]>>,
}

/// Without the words that have a digit, which are versions and hashes.
fn unversioned(path: &[u8]) -> Vec<u8> {
    let words = path.chunk_by(|a, b| a.is_ascii_alphanumeric() == b.is_ascii_alphanumeric());
    words.filter(|word| !word.iter().any(u8::is_ascii_digit)).flatten().copied().collect()
}

/// What two files may have in common, the surest first.
fn traits(path: &[u8], content: &Content) -> impl Iterator<Item = (usize, Vec<u8>)> {
    let (name, size) = (split(path).1, content.bytes.to_string().into_bytes());
    let size = if content.bytes >= TELLING_BYTES { size } else { Vec::new() };
    let all = [
        path.into(),
        [name, b"/", content.bytes.to_string().as_bytes()].concat(),
        unversioned(path),
        name.into(),
        size,
        unversioned(name),
    ];
    all.into_iter().enumerate().filter(|(_, value)| !value.is_empty())
}

impl<'a> Pairs<'a> {
    pub(super) fn new(old: &'a Tree) -> Self {
        let mut own = Self { by_trait: HashMap::new(), paths: HashMap::new() };
        for (path, content) in old.files() {
            own.paths.entry(content.identity()).or_default().push(path);
            traits(path, content)
                .for_each(|key| own.by_trait.entry(key).or_default().push(content));
        }
        own.by_trait.values_mut().for_each(|all| all.sort_by_key(|content| content.bytes));
        own
    }

    pub(super) fn partner(&self, path: &[u8], new: &Content) -> Option<&'a Content> {
        let all = traits(path, new).find_map(|key| self.by_trait.get(&key))?;
        let larger = all.partition_point(|old| old.bytes < new.bytes);
        let nearest = all[larger.saturating_sub(1)..].iter().take(2);
        nearest.min_by_key(|old| old.bytes.abs_diff(new.bytes)).copied()
    }

    /// Whether it has a partner by its path, and not only by chance.
    pub(super) fn has_namesake(&self, path: &[u8], new: &Content) -> bool {
        traits(path, new).take(3).any(|key| self.by_trait.contains_key(&key))
    }

    /// All the hard links to it.
    pub(super) fn paths(&self, old: &Content) -> &[&'a [u8]] {
        self.paths.get(&old.identity()).map_or(&[], Vec::as_slice)
    }
}
