//! A mount of a relative path.

use crate::config::document::{Place, Problem};
use crate::control::manifest::carry::Tree;
use crate::protocol::names::ContainerName;
use crate::protocol::spec::{Container, ContainerPath, Mount, Source};
use std::path::{Path, PathBuf};

#[derive(Debug, Clone)]
pub(in crate::control::manifest) struct Bind {
    pub container: ContainerName,
    /// Its container has this as it stands, to keep its place in the order.
    pub mount: Mount,
    pub typed: String,
    /// Its first part is how many folders up it starts, or `home`. The rest has no `..`.
    pub path: PathBuf,
    /// Where it is on this machine.
    pub real: PathBuf,
    pub kind: Kind,
    /// By their paths in the container.
    pub tree: Tree,
    pub place: Place,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::control::manifest) enum Kind {
    Missing,
    Empty,
    Folder,
    File,
}

impl Bind {
    pub(super) fn has_files(&self) -> bool {
        matches!(self.kind, Kind::Folder | Kind::File)
    }

    pub(in crate::control::manifest) fn overlaps(&self, other: &Self) -> bool {
        self.path.starts_with(&other.path) || other.path.starts_with(&self.path)
    }

    pub(super) fn note(&self, words: impl std::fmt::Display) -> Problem {
        self.place.problem(format!("{} {words}", self.typed))
    }

    /// Mounts its files from the spec, read-only.
    pub(super) fn send(&self, one: &mut Container, is_taken: &dyn Fn(&ContainerPath) -> bool) {
        one.volumes.retain(|mount| *mount != self.mount);
        one.folders.extend((self.kind != Kind::File).then(|| self.mount.target.clone()));
        one.files.extend(self.tree.files.clone().into_iter().filter(|(path, _)| !is_taken(path)));
    }

    pub(super) fn put_in(&self, one: &mut Container, volume: &str) {
        let own = one.volumes.iter_mut().filter(|mount| **mount == self.mount);
        own.for_each(|mount| mount.source = Source::Volume(volume.into()));
    }

    pub(super) fn empty_note(&self, volume: Option<&str>) -> Problem {
        let like_a_file = Path::new(&self.typed).extension().is_some_and(|end| end != "d");
        let given = volume.map_or("an empty folder".into(), |name| format!("the volume {name}"));
        self.note(match self.kind {
            _ if self.path.starts_with("home") => {
                format!("is not sent, so each device gets {given} for it")
            }
            Kind::Missing if like_a_file => {
                "does not exist, so it is an empty folder; if it is to be a file, create it".into()
            }
            _ => format!("holds no files, so each device gets {given} for it"),
        })
    }
}
