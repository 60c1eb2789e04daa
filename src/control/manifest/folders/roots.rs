//! Which volume each relative path is in. A folder gets one of its own, as it did in version 0.1. But a
//! path stays in the volume that the running version has it in, whatever else the file comes to mount.

use super::Containers;
use super::bind::{Bind, Kind};
use crate::protocol::spec::{Mount, Source};
use crate::sys::digest;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

pub(super) fn name_of(path: &str) -> String {
    let words = path.split(|c: char| !c.is_ascii_alphanumeric() && !"-_".contains(c));
    ["local"].into_iter().chain(words.filter(|word| !word.is_empty())).collect::<Vec<_>>().join("-")
}

/// The names that a volume for `path` may have: the plain one, and one for when that won't do.
pub(super) fn names_of(path: &Path) -> [String; 2] {
    let whole = path.to_string_lossy();
    let plain = name_of(whole.trim_start_matches(|c: char| c.is_ascii_digit()));
    let marked = format!("{plain:.54}-{}", digest::short(whole.as_bytes(), 8));
    [plain, marked]
}

pub(super) fn is_valid(name: &str) -> bool {
    Mount::new(name, "/a", []).is_ok()
}

pub(super) fn volumes(containers: &Containers) -> BTreeSet<&str> {
    let mounts = containers.values().flat_map(|one| &one.volumes);
    mounts
        .filter_map(|one| if let Source::Volume(name) = &one.source { Some(&**name) } else { None })
        .collect()
}

/// The paths that have a volume of their own, with its name and whether the path is a file.
#[derive(Default)]
pub(super) struct Roots(BTreeMap<PathBuf, (String, bool)>);

impl Roots {
    /// The volume that holds `path`, and the path in it.
    pub(super) fn find(&self, path: &Path) -> Option<(&str, PathBuf)> {
        let (root, (volume, is_file)) =
            path.ancestors().find_map(|one| self.0.get_key_value(one))?;
        let start = root.parent().filter(|_| *is_file).unwrap_or(root);
        Some((volume, path.strip_prefix(start).ok()?.into()))
    }

    pub(super) fn all(&self) -> impl Iterator<Item = (&Path, &str, bool)> {
        self.0.iter().map(|(path, (volume, is_file))| (&**path, &**volume, *is_file))
    }

    fn has(&self, name: &str) -> bool {
        self.all().any(|(_, own, _)| own == name)
    }

    /// Those that the `current` version has.
    fn running(binds: &[Bind], declared: &BTreeSet<&str>, current: &Containers) -> Self {
        let (running, mut roots) = (volumes(current), Self::default());
        // Two paths may have one plain name, and the mount tells whose it is. It also tells of a folder
        // that is now mounted only through its parent.
        for bind in binds {
            let Some(one) = current.get(&bind.container) else { continue };
            for mount in &one.volumes {
                let rest =
                    Path::new(mount.target.as_str()).strip_prefix(bind.mount.target.as_str());
                let (Source::Volume(name), Ok(rest)) = (&mount.source, rest) else { continue };
                let path: PathBuf = bind.path.iter().chain(rest).collect();
                let is_typed =
                    path == bind.path && !path.starts_with("home") && *name == name_of(&bind.typed);
                if is_typed || (names_of(&path).contains(name) && !declared.contains(&**name)) {
                    roots.0.insert(path, (name.clone(), one.subpath(&mount.target).is_some()));
                }
            }
        }
        for bind in binds {
            for path in bind.path.ancestors().filter(|path| path.parent().is_some()) {
                let is_its = |name: &String| {
                    running.contains(&**name) && !declared.contains(&**name) && !roots.has(name)
                };
                if let Some(name) = names_of(path).into_iter().rfind(is_its) {
                    let is_file = bind.kind == Kind::File && path == bind.path;
                    roots.0.entry(path.into()).or_insert((name, is_file));
                }
            }
        }
        roots
    }

    /// `base` has the volumes that the file names itself.
    pub(super) fn choose(binds: &[Bind], base: &Containers, current: &Containers) -> Self {
        let declared = volumes(base);
        let mut roots = Self::running(binds, &declared, current);
        let is_written =
            |bind: &&Bind| binds.iter().any(|other| !other.mount.read_only && other.overlaps(bind));
        let written = Vec::from_iter(binds.iter().filter(is_written));
        let mut new =
            Vec::from_iter(written.iter().filter(|bind| roots.find(&bind.path).is_none()));
        new.sort_by_key(|bind| &bind.path);
        for bind in new {
            // An app saves a file by renaming another over it, which it can't do to a mount.
            let is_file = bind.kind == Kind::File;
            if !(roots.0.contains_key(&bind.path) || is_file && roots.find(&bind.path).is_some()) {
                let [plain, marked] = names_of(&bind.path);
                // Which of two would get it must not depend on the order that they came in.
                let is_twin =
                    |other: &&Bind| other.path != bind.path && names_of(&other.path)[0] == plain;
                let is_free = is_valid(&plain)
                    && bind.typed.is_ascii()
                    && !declared.contains(&*plain)
                    && !roots.has(&plain)
                    && !written.iter().any(is_twin);
                roots.0.insert(bind.path.clone(), (if is_free { plain } else { marked }, is_file));
            }
        }
        roots
    }
}
