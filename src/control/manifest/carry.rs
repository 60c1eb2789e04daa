//! Reads the operator's config files into a spec, byte for byte.

use crate::protocol::spec::{Container, ContainerPath, File, Spec};
use crate::protocol::stored::{Blob, Stored};
use crate::sys::text;
use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

/// Files and folders looked at for one spec. This also ends a loop of links.
const MAX_ENTRIES: usize = 1000;
const CLUTTER: [&str; 3] = [".git", ".DS_Store", "Thumbs.db"];

#[derive(Default)]
pub(super) struct Carrier {
    /// Every file read, by its real path.
    pub paths: BTreeSet<PathBuf>,
    entries: usize,
    bytes: usize,
}

/// What is at a path, by where it goes.
#[derive(Debug, Clone, Default)]
pub(super) struct Tree {
    pub files: BTreeMap<ContainerPath, File>,
    /// The files that only their owner may read.
    pub private: BTreeSet<ContainerPath>,
    /// The folders that hold nothing.
    pub empty: Vec<ContainerPath>,
}

impl Carrier {
    /// Puts a file, or a folder with all in it, at `target`.
    pub(super) fn carry(
        &mut self,
        container: &mut Container,
        source: &Path,
        target: &ContainerPath,
        template: bool,
    ) -> Result<(), String> {
        if source.is_dir() {
            container.folders.insert(target.clone());
        }
        let files = self.tree(source, target)?.files.into_iter();
        container.files.extend(files.map(|(path, file)| (path, File { template, ..file })));
        Ok(())
    }

    pub(super) fn tree(&mut self, source: &Path, target: &ContainerPath) -> Result<Tree, String> {
        let mut tree = Tree::default();
        self.walk(source, target, &mut tree).map(|()| tree)
    }

    fn walk(
        &mut self,
        source: &Path,
        target: &ContainerPath,
        tree: &mut Tree,
    ) -> Result<(), String> {
        let at = |error: io::Error| match error.kind() {
            ErrorKind::NotFound if source.is_symlink() => {
                format!("{} is a link to nothing", source.display())
            }
            ErrorKind::NotFound => format!("{} does not exist", source.display()),
            _ => format!("{}: {error}", source.display()),
        };
        self.entries += 1;
        let about = fs::metadata(source).map_err(at)?;
        if self.entries > MAX_ENTRIES {
            return Err(format!(
                "a spec carries at most {MAX_ENTRIES} files; put them in the image"
            ));
        } else if about.is_dir() {
            let before = self.entries;
            for entry in fs::read_dir(source).map_err(at)? {
                let name = entry.map_err(at)?.file_name();
                let name = name
                    .to_str()
                    .ok_or_else(|| format!("a name in {} is not UTF-8", source.display()))?;
                if !CLUTTER.contains(&name) {
                    self.walk(&source.join(name), &format!("{target}/{name}").parse()?, tree)?;
                }
            }
            tree.empty.extend((self.entries == before).then(|| target.clone()));
            return Ok(());
        } else if !about.is_file() {
            return Err(format!("{} is not a plain file", source.display()));
        }
        let room = Spec::MAX_BYTES.saturating_sub(self.bytes) as u64;
        if about.len() > room {
            let limit = Spec::MAX_BYTES / 1024;
            return Err(format!(
                "{} takes the spec past its limit of {limit} KiB; put it in the image or a volume",
                source.display()
            ));
        }
        let bytes =
            fs::File::open(source).and_then(|file| text::read_limited(file, room)).map_err(at)?;
        self.bytes += bytes.len();
        self.paths.extend(source.canonicalize());
        tree.private.extend((about.permissions().mode() & 0o077 == 0).then(|| target.clone()));
        tree.files.insert(
            target.clone(),
            File { executable: about.permissions().mode() & 0o100 != 0, ..file_of(bytes) },
        );
        Ok(())
    }
}

/// As text where it is that, so that a diff can show it.
fn file_of(bytes: Vec<u8>) -> File {
    match str::from_utf8(&bytes) {
        Ok(text) if !text.contains('\0') => File { text: Some(text.into()), ..File::default() },
        _ => File { base64: Some(Blob(bytes)), ..File::default() },
    }
}
