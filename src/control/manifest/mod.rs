//! Deployments as people write them: manifests and Compose files.

mod advanced;
mod carry;
mod compose;
mod fields;
mod folders;
mod follow;
mod host;
mod json;
mod native;
pub(crate) mod recipe;
mod render;
mod services;
#[cfg(test)]
mod tests;
mod tree;

pub(crate) use fields::shell;
pub use json::{from_json, to_json};
pub use render::render;
pub(crate) use tree::load_tree;

use crate::config::document::{Field, Place, Problem, Problems, parse_toml, read_source};
use crate::protocol::FORMAT;
use crate::protocol::names::{ContainerName, DeploymentName};
use crate::protocol::rollout::Policy;
use crate::protocol::selector::Selector;
use crate::protocol::spec::{Container, Flaw, Spec};
use crate::protocol::stored::Stored;
use crate::sys::text;
use folders::{Folders, Layout};
use recipe::{Dockerfile, Recipe};
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

const COMPOSE_FILES: [&str; 4] =
    ["compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml"];
const ONLY_A_DOCKERFILE: &str = "services: { app: { build: ., restart: always } }";
const MAX_MANIFESTS: usize = 1000;

/// What to run, where, and through which waves.
#[derive(Debug, Clone, PartialEq)]
pub struct Deployment {
    pub name: DeploymentName,
    pub selector: Selector,
    pub spec: Spec,
    pub policy: Policy,
}

/// What comes from outside the file.
#[derive(Debug, Clone, Default)]
pub struct Options {
    pub name: Option<DeploymentName>,
    pub selector: Option<Selector>,
    /// For Compose's `${…}`, over its `.env`.
    pub environment: BTreeMap<String, String>,
}

/// What comes from outside a Compose file, and only such a file can take.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct ComposeOptions {
    /// Files to lay over it, in order.
    pub overrides: Vec<PathBuf>,
    /// Its services' `build` is to be run when it is applied.
    pub build: bool,
    /// It comes from someone who may see none of this machine's files.
    pub(crate) is_sealed: bool,
}

#[derive(Debug)]
pub struct Manifest {
    pub deployment: Deployment,
    pub place: Place,
    /// What will not work quite as the file's author may expect.
    pub notes: Vec<Problem>,
    /// Where each container's keys stand, for mistakes that only the fleet or a registry shows.
    places: BTreeMap<(ContainerName, &'static str), Place>,
    /// The files that it carries or includes, by their real paths.
    read: BTreeSet<PathBuf>,
    /// It says `delivery = "fleet"`.
    pub(crate) through_fleet: bool,
    /// Its images that are to be built.
    pub(crate) recipes: Vec<Recipe>,
    /// A Compose file's, with how they are laid out now.
    folders: Option<(Folders, Layout)>,
    /// A Compose file as version 0.1 read it.
    earlier: Option<Box<Self>>,
}

impl Manifest {
    pub fn place_of(&self, container: &ContainerName, key: &'static str) -> &Place {
        self.places.get(&(container.clone(), key)).unwrap_or(&self.place)
    }
}

/// What a reader has made of a file, before the rules that span it are checked.
#[derive(Default)]
struct Draft<'a> {
    name: Option<DeploymentName>,
    selector: Option<Selector>,
    spec: Spec,
    policy: Policy,
    notes: Vec<Problem>,
    carrier: carry::Carrier,
    through_fleet: bool,
    recipes: Vec<Recipe>,
    folders: Option<Folders>,
    /// The value that each key of each container came from. The key `""` is the container itself.
    origins: BTreeMap<(ContainerName, &'static str), Field<'a>>,
    /// Where a mistake in `[host]` is.
    host_origin: Option<Field<'a>>,
}

/// podman can give a tmpfs only to the container's own user. Devices don't check this, so that a
/// spec that is stored already stays readable.
fn foreign_tmpfs(spec: &Spec) -> impl Iterator<Item = Flaw> {
    spec.containers.iter().flat_map(|(name, one)| {
        let foreign = one.tmpfs.iter().flat_map(|given| fields::foreign_owners(one, given));
        foreign.map(|option| Flaw {
            at: Some((name.clone(), "tmpfs")),
            message: format!(
                "podman can't set {}, unless `user` is that number; write mode=1777 instead",
                text::quote(option)
            ),
        })
    })
}

impl Draft<'_> {
    /// Gives `None` only after recording why.
    fn finish(mut self, root: &Field<'_>, sound: bool) -> Option<Manifest> {
        self.spec.v = FORMAT;
        let mut folders = None;
        if let Some(own) = self.folders.take() {
            let layout = root.check(own.lay_out(None, false, &root.node.place))?;
            self.spec.containers.clone_from(&layout.containers);
            self.notes.extend(layout.notes.iter().cloned());
            folders = Some((own, layout));
        }
        // The reader of a Compose file has seen to these.
        let foreign = foreign_tmpfs(&self.spec).filter(|_| folders.is_none());
        // A value that could not be read would make others look wrong too.
        for flaw in self.spec.flaws().into_iter().chain(foreign).filter(|_| sound) {
            let origin = flaw.at.and_then(|(name, key)| {
                self.origins.get(&(name.clone(), key)).or(self.origins.get(&(name, "")))
            });
            match self
                .host_origin
                .as_ref()
                .zip(self.spec.host.as_ref().and_then(|host| host.flaw()))
            {
                Some((field, (_, words))) => field.fail::<()>(words),
                None => origin.unwrap_or(root).fail(flaw.message),
            };
        }
        if let Some(cause) = self.spec.encode().err().filter(|_| sound) {
            let size =
                |(_, one): &(_, &Container)| serde_json::to_vec(one).map_or(0, |bytes| bytes.len());
            let largest = self.spec.containers.iter().max_by_key(size).map(|(name, _)| name);
            let mut keys = ["files", "advanced", "volumes"].into_iter();
            let origin = keys.find_map(|key| self.origins.get(&(largest?.clone(), key)));
            origin
                .unwrap_or(root)
                .fail::<()>(format_args!("the spec {cause}; put large files in the image"));
        }
        let deployment = Deployment {
            name: self.name?,
            selector: self.selector?,
            spec: self.spec,
            policy: self.policy,
        };
        let places =
            self.origins.into_iter().map(|(at, field)| (at, field.node.place.clone())).collect();
        let place = root.node.place.clone();
        self.notes.sort();
        self.notes.dedup();
        Some(Manifest {
            deployment,
            place,
            notes: self.notes,
            places,
            read: self.carrier.paths,
            through_fleet: self.through_fleet,
            recipes: self.recipes,
            folders,
            earlier: None,
        })
    }
}

/// Reads one file's text. `file` names it in messages, and relative paths start in its folder.
pub fn parse(file: &Path, source: &str, options: &Options) -> Result<Manifest, Problems> {
    parse_with(file, source, options, &ComposeOptions::default())
}

/// [`parse`], with what a Compose file may take.
pub fn parse_with(
    file: &Path,
    source: &str,
    options: &Options,
    compose: &ComposeOptions,
) -> Result<Manifest, Problems> {
    let folder = file.parent().unwrap_or(Path::new(""));
    let is_compose =
        match file.extension().map(|end| end.to_string_lossy().to_lowercase()).as_deref() {
            Some("yaml" | "yml") => true,
            Some("toml") => false,
            _ => {
                source.lines().any(|line| line.starts_with("services:"))
                    && parse_toml(file, source).is_err()
            }
        };
    match is_compose {
        true => compose::read(file, source, folder, options, compose),
        false if !compose.overrides.is_empty() => {
            Err(Place::whole(file).problem("only a Compose file takes --override").into())
        }
        false => native::read(parse_toml(file, source)?, Some(folder), options),
    }
}

/// Reads a Compose file's text, and no file or variable of this machine. `origin` names it in messages.
pub(crate) fn from_compose(
    source: &str,
    origin: &str,
    name: DeploymentName,
    selector: Selector,
) -> Result<Manifest, Problems> {
    let options = Options { name: Some(name), selector: Some(selector), ..Options::default() };
    let sealed = ComposeOptions { is_sealed: true, ..ComposeOptions::default() };
    // Nothing is inside it, so no `.env` or override is found.
    let nowhere = Path::new("/dev/null");
    compose::read(Path::new(origin), source, nowhere, &options, &sealed)
}

/// A file, or a folder's Compose file, or else all its manifests.
pub fn load(path: &Path, options: &Options) -> Result<Vec<Manifest>, Problems> {
    load_with(path, options, &ComposeOptions::default())
}

/// [`load`], with what a Compose file may take. To be built, a folder needs only a Dockerfile.
pub fn load_with(
    path: &Path,
    options: &Options,
    compose: &ComposeOptions,
) -> Result<Vec<Manifest>, Problems> {
    if path.is_file() && Dockerfile::NAMES.iter().any(|name| path.ends_with(name)) {
        return Err(Place::whole(path).problem("name its folder instead, and pass --build").into());
    }
    let has_compose = COMPOSE_FILES.iter().any(|name| path.join(name).is_file());
    let has_dockerfile = !has_compose && Dockerfile::find(path).is_some();
    if has_dockerfile && compose.build {
        let file = &path.join("Dockerfile");
        let mut one = compose::read(file, ONLY_A_DOCKERFILE, path, options, compose)?;
        one.recipes.iter_mut().for_each(|recipe| recipe.place = Place::whole(file));
        one.notes.push(
            Place::whole(file)
                .problem("it runs with no port published; a compose.yaml can say more"),
        );
        return Ok(vec![one]);
    }
    let files = if path.is_dir() { list(path, has_dockerfile)? } else { vec![path.to_owned()] };
    read_all(&files, options, compose)
}

fn read_all(
    files: &[PathBuf],
    options: &Options,
    compose: &ComposeOptions,
) -> Result<Vec<Manifest>, Problems> {
    let read = |file: &PathBuf| parse_with(file, &read_source(file)?, options, compose);
    let outcomes: Vec<_> = files.iter().map(read).collect();
    // A TOML file that a manifest carries as a config file is no manifest itself.
    let carried: BTreeSet<PathBuf> =
        outcomes.iter().flatten().flat_map(|one| one.read.clone()).collect();
    let mut manifests = Vec::new();
    let mut problems = Vec::new();
    for (file, outcome) in files.iter().zip(outcomes) {
        match outcome {
            Ok(manifest) => manifests.push(manifest),
            Err(_) if file.canonicalize().is_ok_and(|file| carried.contains(&file)) => {}
            Err(Problems(more)) => problems.extend(more),
        }
    }
    if problems.is_empty() { Ok(manifests) } else { Err(Problems(problems)) }
}

fn list(folder: &Path, has_dockerfile: bool) -> Result<Vec<PathBuf>, Problem> {
    let problem = |message: &str| Place::whole(folder).problem(message);
    if let Some(file) =
        COMPOSE_FILES.iter().map(|name| folder.join(name)).find(|file| file.is_file())
    {
        return Ok(vec![file]);
    }
    let entries = std::fs::read_dir(folder).map_err(|error| problem(&error.to_string()))?.flatten();
    let is_manifest = |name: String| name.ends_with(".toml") && !name.starts_with('.');
    let entries =
        entries.filter(|entry| is_manifest(entry.file_name().to_string_lossy().to_lowercase()));
    let mut files: Vec<PathBuf> =
        entries.map(|entry| entry.path()).take(MAX_MANIFESTS + 1).collect();
    files.sort();
    match files.len() {
        0 if has_dockerfile => Err(problem("this folder has only a Dockerfile; pass --build")),
        0 => Err(problem("this folder has no *.toml manifest and no compose.yaml")),
        1..=MAX_MANIFESTS => Ok(files),
        _ => Err(problem(&format!("this folder has more than {MAX_MANIFESTS} manifests"))),
    }
}

/// Two manifests of one name would overwrite each other.
pub fn check_distinct(manifests: &[Manifest]) -> Result<(), Problem> {
    let mut seen = BTreeMap::new();
    manifests.iter().try_for_each(|Manifest { deployment, place, .. }| {
        match seen.insert(&deployment.name, place) {
            Some(first) => Err(place.problem(format!(
                "{} is in {} too; give each its own name",
                deployment.name,
                first.file.display()
            ))),
            None => Ok(()),
        }
    })
}
