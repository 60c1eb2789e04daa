//! How to build one of a Compose file's images. Plain data.

use crate::config::document::Place;
use crate::protocol::spec::ImageRef;
use std::path::{Path, PathBuf};

#[derive(Debug, Clone)]
pub(crate) struct Recipe {
    /// As the spec names it.
    pub image: ImageRef,
    /// A folder or a URL.
    pub context: PathBuf,
    /// None leaves it to the builder.
    pub dockerfile: Option<Dockerfile>,
    /// Each a single `--name=value`.
    pub flags: Vec<String>,
    pub place: Place,
}

#[derive(Debug, Clone)]
pub(crate) enum Dockerfile {
    At(PathBuf),
    Text(String),
}

impl Dockerfile {
    /// The last is balena's.
    pub(super) const NAMES: [&str; 4] =
        ["Dockerfile", "dockerfile", "Containerfile", "Dockerfile.template"];

    pub(super) fn find(folder: &Path) -> Option<PathBuf> {
        Self::NAMES.iter().map(|name| folder.join(name)).find(|file| file.is_file())
    }
}
