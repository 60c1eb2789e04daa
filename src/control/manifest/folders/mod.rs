//! Where a Compose file's folders are on a device. Pure.
//!
//! A relative path that a service may write is in a volume, which its files are seeded into. One that
//! mounts a folder above it gets that volume too, in its place.
//!
//! Version 0.1 sent such files read-only, and created no path. A deployment that runs so stays so.

mod bind;
mod roots;
mod volumes;

pub(super) use bind::{Bind, Kind};

use crate::config::document::{Place, Problem};
use crate::protocol::names::ContainerName;
use crate::protocol::spec::advanced::CREATES;
use crate::protocol::spec::{Container, ContainerPath, Mount, Source, Spec};
use roots::{Roots, is_valid, name_of, names_of, volumes};
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::path::Path;
use volumes::{mount, seed, seed_mount_points};

/// These only keep an empty folder in git.
pub(super) const KEEPERS: [&str; 3] = [".gitkeep", ".keep", ".gitignore"];
const OPT_IN: &str = "`x-fleet: { folders: writable }`";

type Containers = BTreeMap<ContainerName, Container>;

/// A balena label that stands for mounts.
#[derive(Debug, Clone)]
pub(super) struct Feature {
    pub container: ContainerName,
    pub label: String,
    pub mounts: Vec<Mount>,
    pub place: Place,
}

#[derive(Debug, Clone, Default)]
pub(super) struct Folders {
    /// Before any of the others is placed.
    pub base: Containers,
    pub binds: Vec<Bind>,
    /// The mounts whose paths on the device Compose would create.
    pub created: Vec<(ContainerName, ContainerPath)>,
    pub features: Vec<Feature>,
    /// What `x-fleet.folders` says.
    pub is_writable: Option<bool>,
}

#[derive(Debug)]
pub(super) struct Layout {
    pub containers: Containers,
    pub notes: Vec<Problem>,
}

/// All that `one` has at `target` or under it, but for what is in the files.
fn shape(one: &Container, target: &ContainerPath) -> (Vec<Mount>, [bool; 3]) {
    let mounts =
        one.volumes.iter().filter(|own| own.target == *target || own.target.is_under(target));
    let is_sent = one.folders.contains(target) || one.files.contains_key(target);
    let is_seeded = seeds_at(one, target).next().is_some();
    (mounts.cloned().collect(), [is_sent, is_seeded, one.creates(target)])
}

fn has_seeds_or_parts(one: &Container) -> bool {
    let is_part = |mount: &Mount| {
        matches!(&mount.source, Source::Volume(name) if name.starts_with("local"))
            && one.subpath(&mount.target).is_some()
    };
    one.advanced.has("seeds") || one.volumes.iter().any(is_part)
}

impl Folders {
    /// Whether a config or a mount of one file has this path, where `bind` would put a file too.
    fn is_fixed(&self, bind: &Bind) -> impl Fn(&ContainerPath) -> bool {
        let is_other = |one: &&Bind| {
            one.container == bind.container && one.kind == Kind::File && one.mount != bind.mount
        };
        let files = Vec::from_iter(self.binds.iter().filter(is_other).map(|one| &one.mount.target));
        move |path| {
            files.contains(&path)
                || self.base.get(&bind.container).is_some_and(|one| one.files.contains_key(path))
        }
    }

    /// As on the machine where Compose runs.
    fn writable(&self, current: &Containers) -> Layout {
        let roots = Roots::choose(&self.binds, &self.base, current);
        let (mut containers, mut notes) = (self.base.clone(), Vec::new());
        for bind in &self.binds {
            let Some(one) = containers.get_mut(&bind.container) else { continue };
            match roots.find(&bind.path) {
                Some((volume, _)) => {
                    mount(one, bind, &roots);
                    let mut seeded = current.values().flat_map(|one| one.advanced.table("seeds"));
                    let was_seeded = seeded.any(|(path, _)| Path::new(path).starts_with(volume));
                    seed(one, bind, &roots, was_seeded || self.is_contested(bind));
                }
                None => bind.send(one, &self.is_fixed(bind)),
            }
            notes.extend(self.note(bind, &roots));
        }
        for (name, target) in &self.created {
            containers.get_mut(name).into_iter().for_each(|one| allow_creating(one, target));
        }
        for Feature { container, mounts, .. } in &self.features {
            let Some(one) = containers.get_mut(container) else { continue };
            for mount in mounts {
                if one.volumes.iter().all(|own| own.target != mount.target) {
                    one.volumes.push(mount.clone());
                    allow_creating(one, &mount.target);
                }
            }
        }
        for bind in self.binds.iter().filter(|bind| bind.mount.read_only) {
            containers
                .get_mut(&bind.container)
                .into_iter()
                .for_each(|one| seed_mount_points(one, bind, &roots));
        }
        notes.extend(self.left_behind(current, &containers, &roots));
        Layout { containers, notes }
    }

    /// podman would give an empty volume to whichever user comes first.
    fn is_contested(&self, bind: &Bind) -> bool {
        let user = |bind: &Bind| self.base.get(&bind.container).map(|one| &one.user);
        let mut others =
            self.binds.iter().filter(|one| one.overlaps(bind) && one.container != bind.container);
        others
            .any(|other| other.mount.read_only != bind.mount.read_only || user(other) != user(bind))
    }

    /// One for each path, however many mount it.
    fn note(&self, bind: &Bind, roots: &Roots) -> Option<Problem> {
        let first = self
            .binds
            .iter()
            .filter(|other| other.path == bind.path)
            .min_by_key(|one| one.mount.read_only);
        first.filter(|first| std::ptr::eq(*first, bind))?;
        let Some((volume, part)) = roots.find(&bind.path) else {
            return (!bind.has_files()).then(|| bind.empty_note(None));
        };
        let writers =
            || self.binds.iter().filter(|other| !other.mount.read_only && other.overlaps(bind));
        let is_above = |other: &Bind| {
            other.path.iter().count() < bind.path.iter().count()
                && roots.find(&other.path).is_some_and(|(own, _)| own == volume)
        };
        Some(if writers().any(is_above) {
            bind.note(format_args!(
                "is a part of the volume {volume}, so devices must allow host-paths"
            ))
        } else if bind.kind != Kind::File && part.iter().count() > 0 {
            bind.note(format_args!(
                "stays a part of the volume {volume}, for as long as the deployment exists"
            ))
        } else if writers().next().is_none() {
            bind.note(format_args!("stays in the volume {volume}, with what the app wrote there"))
        } else if bind.has_files() {
            bind.note(format_args!(
                "is sent to the volume {volume}, and what the app writes stays on its device"
            ))
        } else {
            bind.empty_note(Some(volume))
        })
    }

    /// The data that a mount showed or would show on one machine, and that nothing mounts any more.
    fn left_behind(&self, current: &Containers, next: &Containers, roots: &Roots) -> Vec<Problem> {
        let note = |old: &&str| {
            let had_it = |bind: &&Bind| {
                let mut theirs =
                    current.get(&bind.container).into_iter().flat_map(|one| &one.volumes);
                theirs.any(|one| {
                    one.target == bind.mount.target && one.source == Source::Volume((*old).into())
                })
            };
            let may_hold_it = |bind: &&Bind| {
                let is_named = bind.typed.is_ascii()
                    && bind.kind != Kind::File
                    && roots.find(&bind.path).is_some();
                is_named && old.starts_with(&format!("{}-", names_of(&bind.path)[0]))
            };
            let words = format!(
                "does not show the data in the volume {old}, which stays for whatever mounts its path"
            );
            self.binds
                .iter()
                .find(had_it)
                .or(self.binds.iter().find(may_hold_it))
                .map(|bind| bind.note(words))
        };
        volumes(current).difference(&volumes(next)).filter_map(note).collect()
    }

    /// As version 0.1 had them.
    fn read_only(&self) -> Layout {
        let (mut containers, mut notes) = (self.base.clone(), Vec::new());
        for bind in &self.binds {
            let Some(one) = containers.get_mut(&bind.container) else { continue };
            if bind.mount.read_only || bind.has_files() {
                bind.send(one, &self.is_fixed(bind));
                notes.extend((bind.kind == Kind::Missing).then(|| bind.empty_note(None)));
                notes.extend((!bind.mount.read_only).then(|| bind.note("is mounted read-only")));
            } else {
                let own = Some(name_of(&bind.typed))
                    .filter(|name| is_valid(name) && !bind.path.starts_with("home"));
                let [_, marked] = names_of(&bind.path);
                let volume = own.unwrap_or(marked);
                bind.put_in(one, &volume);
                notes.push(bind.empty_note(Some(&volume)));
            }
        }
        let unmapped = |one: &Feature| one.place.problem(format!("{} mounts nothing", one.label));
        notes.extend(self.features.iter().map(unmapped));
        Layout { containers, notes }
    }

    /// Whether `current` has a mount as only the old rules would make it. What the file has gained
    /// since says nothing of that.
    fn is_old(&self, current: &Containers) -> bool {
        let is_mounted = |bind: &&Bind| {
            let (mounts, [is_sent, ..]) = current
                .get(&bind.container)
                .map(|one| shape(one, &bind.mount.target))
                .unwrap_or_default();
            is_sent || mounts.iter().any(|mount| mount.target == bind.mount.target)
        };
        let known =
            Self { binds: self.binds.iter().filter(is_mounted).cloned().collect(), ..self.clone() };
        let (old, new) = (&known.read_only().containers, &known.writable(current).containers);
        let has_label = |one: &&Feature| {
            current.get(&one.container).is_some_and(|theirs| theirs.labels.contains_key(&one.label))
        };
        let features = self.features.iter().filter(has_label);
        let features =
            features.flat_map(|one| one.mounts.iter().map(|own| (&one.container, &own.target)));
        let binds = known.binds.iter().map(|bind| (&bind.container, &bind.mount.target));
        let mut all = binds.chain(self.created.iter().map(|(name, at)| (name, at))).chain(features);
        all.any(|(name, target)| {
            let [current, old, new] =
                [current, old, new].map(|all| all.get(name).map(|one| shape(one, target)));
            current == old && current != new
        })
    }

    /// `current` is the version that the plan has, and `has_old_agents` says that a selected device
    /// would refuse seeds. `whole` is for a note on all of it.
    pub(super) fn lay_out(
        &self,
        current: Option<&Spec>,
        has_old_agents: bool,
        whole: &Place,
    ) -> Result<Layout, Problem> {
        let none = Containers::new();
        let current = current.map_or(&none, |spec| &spec.containers);
        // Most likely this is another checkout, which lacks it.
        for bind in self.binds.iter().filter(|bind| bind.kind == Kind::Missing) {
            if current.get(&bind.container).is_some_and(|one| had_files(one, &bind.mount.target)) {
                return Err(bind.note("does not exist, though the deployment has files from it"));
            }
        }
        let (mut old, new) = (self.read_only(), self.writable(current));
        let is_new =
            current.values().any(|one| has_seeds_or_parts(one) || one.labels.contains_key(CREATES));
        let why = match self.is_writable {
            Some(false) => return Ok(old),
            None if !is_new && self.is_old(current) => format!(
                "this deployment keeps its mounts as they are; {OPT_IN} makes them as under Compose, and keeps the data"
            ),
            None if has_old_agents
                && !current.values().any(has_seeds_or_parts)
                && new.containers.values().any(has_seeds_or_parts) =>
            {
                format!(
                    "an agent is too old for folders as under Compose; upgrade it, and then set {OPT_IN}"
                )
            }
            _ => return Ok(new),
        };
        old.notes.push(whole.problem(why));
        Ok(old)
    }
}

/// Those of the volume that is mounted at `target`.
fn seeds_at<'a>(
    one: &'a Container,
    target: &ContainerPath,
) -> impl Iterator<Item = &'a Value> + use<'a> {
    let place = one.volumes.iter().find_map(|mount| match &mount.source {
        Source::Volume(name) if mount.target == *target => {
            Some(Path::new(name).join(one.subpath(target).unwrap_or_default()))
        }
        _ => None,
    });
    let is_there =
        move |path: &String| place.as_ref().is_some_and(|place| Path::new(path).starts_with(place));
    one.advanced.table("seeds").filter(move |(path, _)| is_there(path)).map(|(_, seed)| seed)
}

fn had_files(one: &Container, target: &ContainerPath) -> bool {
    let is_kept = |path: &str| KEEPERS.iter().any(|name| Path::new(path).ends_with(name));
    let mut sent = one.files.keys().filter(|path| *path == target || path.is_under(target));
    let is_own = one.folders.contains(target) || one.files.contains_key(target);
    (is_own && sent.any(|path| !is_kept(path.as_str())))
        || seeds_at(one, target).any(|seed| *seed != json!({}))
}

fn allow_creating(one: &mut Container, target: &ContainerPath) {
    let all = one.labels.entry(CREATES.into()).or_default();
    *all = format!("{all}{}{target}", if all.is_empty() { "" } else { ":" });
}
