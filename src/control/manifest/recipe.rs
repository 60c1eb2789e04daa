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
    /// This folder has one for each processor, or a template, as balena wants them.
    Balena(PathBuf),
}

/// What balena calls each platform.
pub(crate) const BALENA: [(&str, &str); 4] =
    [("amd64", "amd64"), ("arm64", "aarch64"), ("arm/v7", "armv7hf"), ("arm/v6", "rpi")];

impl Dockerfile {
    pub(super) const NAMES: [&str; 3] = ["Dockerfile", "dockerfile", "Containerfile"];

    pub(super) fn find(folder: &Path) -> Option<Self> {
        let plain = Self::NAMES.iter().map(|name| folder.join(name)).find(|file| file.is_file());
        let mut ends = BALENA.iter().map(|(_, arch)| *arch).chain(["template"]);
        let is_balenas = ends.any(|end| folder.join("Dockerfile").with_extension(end).is_file());
        plain.map(Self::At).or(is_balenas.then(|| Self::Balena(folder.into())))
    }
}
