//! Deployments as people write them: manifests and Compose files.

mod carry;
mod compose;
mod fields;
mod json;
mod native;
mod render;
mod services;
#[cfg(test)]
mod tests;

pub use json::{from_json, to_json};
pub use render::render;

use crate::config::document::{Field, Place, Problem, Problems, parse_toml, read_source};
use crate::protocol::FORMAT;
use crate::protocol::names::{ContainerName, DeploymentName};
use crate::protocol::rollout::Policy;
use crate::protocol::selector::Selector;
use crate::protocol::spec::{Flaw, Spec};
use crate::protocol::stored::Stored;
use crate::sys::text;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

const COMPOSE_FILES: [&str; 4] =
    ["compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml"];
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

#[derive(Debug)]
pub struct Manifest {
    pub deployment: Deployment,
    pub place: Place,
    /// What will not work quite as the file's author may expect.
    pub notes: Vec<Problem>,
    /// Where each container's keys stand, for mistakes that only the fleet or a registry shows.
    places: BTreeMap<(ContainerName, &'static str), Place>,
    carried: BTreeSet<PathBuf>,
    /// It says `delivery = "fleet"`.
    pub(crate) through_fleet: bool,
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
    /// The value that each key of each container came from. The key `""` is the container itself.
    origins: BTreeMap<(ContainerName, &'static str), Field<'a>>,
}

/// podman can give a tmpfs only to the container's own user. Devices don't check this, so that a
/// spec that is stored already stays readable.
fn foreign_tmpfs(spec: &Spec) -> impl Iterator<Item = Flaw> {
    spec.containers.iter().flat_map(|(name, one)| {
        let user = one.user.as_deref().unwrap_or("0");
        let (uid, gid) = user.split_once(':').unwrap_or((user, user));
        let options = one.tmpfs.iter().filter_map(|given| given.split_once(':'));
        let foreign =
            options.flat_map(|(_, all)| all.split(',')).filter(move |option| {
                match option.split_once('=') {
                    Some(("uid", id)) => id != "0" && id != uid,
                    Some(("gid", id)) => id != "0" && id != gid,
                    _ => false,
                }
            });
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
        // A value that could not be read would make others look wrong too.
        for flaw in self.spec.flaws().into_iter().chain(foreign_tmpfs(&self.spec)).filter(|_| sound)
        {
            let origin = flaw.at.and_then(|(name, key)| {
                self.origins.get(&(name.clone(), key)).or(self.origins.get(&(name, "")))
            });
            origin.unwrap_or(root).fail::<()>(flaw.message);
        }
        root.check(
            self.spec
                .encode()
                .map_err(|cause| format!("the spec {cause}; put large files in the image")),
        );
        let deployment = Deployment {
            name: self.name?,
            selector: self.selector?,
            spec: self.spec,
            policy: self.policy,
        };
        let places =
            self.origins.into_iter().map(|(at, field)| (at, field.node.place.clone())).collect();
        let place = root.node.place.clone();
        let carried = self.carrier.paths;
        self.notes.sort();
        self.notes.dedup();
        Some(Manifest {
            deployment,
            place,
            notes: self.notes,
            places,
            carried,
            through_fleet: self.through_fleet,
        })
    }
}

/// Reads one file's text. `file` names it in messages, and relative paths start in its folder.
pub fn parse(file: &Path, source: &str, options: &Options) -> Result<Manifest, Problems> {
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
        true => compose::read(file, source, folder, options),
        false => native::read(parse_toml(file, source)?, folder, options),
    }
}

/// A file, or a folder's Compose file, or else all its manifests.
pub fn load(path: &Path, options: &Options) -> Result<Vec<Manifest>, Problems> {
    let files = if path.is_dir() { list(path)? } else { vec![path.to_owned()] };
    let read = |file: &PathBuf| parse(file, &read_source(file)?, options);
    let outcomes: Vec<_> = files.iter().map(read).collect();
    // A TOML file that a manifest carries as a config file is no manifest itself.
    let carried: BTreeSet<PathBuf> =
        outcomes.iter().flatten().flat_map(|one| one.carried.clone()).collect();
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

fn list(folder: &Path) -> Result<Vec<PathBuf>, Problem> {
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
