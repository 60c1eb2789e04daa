//! Where a Compose file's folders are on a device. Pure.
//!
//! A relative path that a service may write is in a volume, which its files are seeded into. The
//! outermost such path gets the volume, and those under it mount a part. A path stays in the volume
//! that the running version has it in, whatever else the file comes to mount.
//!
//! Version 0.1 sent such files read-only, and created no path. A deployment that runs so stays so.

use super::advanced;
use super::carry::Tree;
use crate::config::document::{Place, Problem};
use crate::protocol::names::ContainerName;
use crate::protocol::spec::advanced::CREATES;
use crate::protocol::spec::{Container, ContainerPath, Mount, Source, Spec};
use crate::sys::digest;
use serde_json::{Value, json};
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

/// These only keep an empty folder in git.
pub(super) const KEEPERS: [&str; 3] = [".gitkeep", ".keep", ".gitignore"];
const OPT_IN: &str = "`x-fleet: { folders: writable }`";

type Containers = BTreeMap<ContainerName, Container>;

/// A mount of a relative path.
#[derive(Debug, Clone)]
pub(super) struct Bind {
    pub container: ContainerName,
    /// Its container has this as it stands, to keep its place in the order.
    pub mount: Mount,
    pub typed: String,
    /// Its first part is how many folders up it starts, or `home`. The rest has no `..`.
    pub path: PathBuf,
    pub kind: Kind,
    /// By their paths in the container.
    pub tree: Tree,
    pub place: Place,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Missing,
    Empty,
    Folder,
    File,
}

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

fn name_of(path: &str) -> String {
    let words = path.split(|c: char| !c.is_ascii_alphanumeric() && !"-_".contains(c));
    ["local"].into_iter().chain(words.filter(|word| !word.is_empty())).collect::<Vec<_>>().join("-")
}

/// The names that a volume for `path` may have: the plain one, and one for when that won't do.
fn names_of(path: &Path) -> [String; 2] {
    let whole = path.to_string_lossy();
    let plain = name_of(whole.trim_start_matches(|c: char| c.is_ascii_digit()));
    let marked = format!("{plain:.54}-{}", digest::short(whole.as_bytes(), 8));
    [plain, marked]
}

fn is_valid(name: &str) -> bool {
    Mount::new(name, "/a", []).is_ok()
}

fn volumes(containers: &Containers) -> BTreeSet<&str> {
    let mounts = containers.values().flat_map(|one| &one.volumes);
    mounts
        .filter_map(|one| if let Source::Volume(name) = &one.source { Some(&**name) } else { None })
        .collect()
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

impl Bind {
    fn has_files(&self) -> bool {
        matches!(self.kind, Kind::Folder | Kind::File)
    }

    fn overlaps(&self, other: &Self) -> bool {
        self.path.starts_with(&other.path) || other.path.starts_with(&self.path)
    }

    fn note(&self, words: impl std::fmt::Display) -> Problem {
        self.place.problem(format!("{} {words}", self.typed))
    }

    /// Mounts its files from the spec, read-only.
    fn send(&self, one: &mut Container) {
        one.volumes.retain(|mount| *mount != self.mount);
        one.folders.extend((self.kind != Kind::File).then(|| self.mount.target.clone()));
        one.files.extend(self.tree.files.clone());
    }

    fn put_in(&self, one: &mut Container, volume: &str) {
        let own = one.volumes.iter_mut().filter(|mount| **mount == self.mount);
        own.for_each(|mount| mount.source = Source::Volume(volume.into()));
    }

    fn empty_note(&self, volume: Option<&str>) -> Problem {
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

/// The paths that have a volume of their own, with its name and whether the path is a file.
#[derive(Default)]
struct Roots(BTreeMap<PathBuf, (String, bool)>);

impl Roots {
    /// The volume that holds `path`, and the path in it.
    fn find(&self, path: &Path) -> Option<(&str, PathBuf)> {
        let (root, (volume, is_file)) =
            path.ancestors().find_map(|one| self.0.get_key_value(one))?;
        let start = root.parent().filter(|_| *is_file).unwrap_or(root);
        Some((volume, path.strip_prefix(start).ok()?.into()))
    }

    fn has(&self, name: &str) -> bool {
        self.0.values().any(|(own, _)| own == name)
    }
}

impl Folders {
    fn roots(&self, current: &Containers) -> Roots {
        let (declared, running, mut roots) =
            (volumes(&self.base), volumes(current), Roots::default());
        // Two paths may have one plain name, and the mount tells whose it is.
        for bind in &self.binds {
            let theirs = current.get(&bind.container).into_iter().flat_map(|one| &one.volumes);
            let mut theirs = theirs.filter(|mount| mount.target == bind.mount.target);
            let name = name_of(&bind.typed);
            if theirs.any(|mount| mount.source == Source::Volume(name.clone())) {
                roots.0.insert(bind.path.clone(), (name, bind.kind == Kind::File));
            }
        }
        for bind in &self.binds {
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
        let is_written = |bind: &&Bind| {
            self.binds.iter().any(|other| !other.mount.read_only && other.overlaps(bind))
        };
        let mut written = Vec::from_iter(self.binds.iter().filter(is_written));
        written.sort_by_key(|bind| &bind.path);
        for bind in written {
            if roots.find(&bind.path).is_none() {
                let [plain, marked] = names_of(&bind.path);
                let is_free = is_valid(&plain) && !declared.contains(&*plain) && !roots.has(&plain);
                let name = if is_free { plain } else { marked };
                roots.0.insert(bind.path.clone(), (name, bind.kind == Kind::File));
            }
        }
        roots
    }

    /// As on the machine where Compose runs.
    fn writable(&self, current: &Containers) -> Layout {
        let (roots, mut containers, mut notes) =
            (self.roots(current), self.base.clone(), Vec::new());
        for bind in &self.binds {
            let Some(one) = containers.get_mut(&bind.container) else { continue };
            let found = roots.find(&bind.path);
            notes.extend(
                (!bind.has_files()).then(|| bind.empty_note(found.as_ref().map(|one| one.0))),
            );
            let Some((volume, _)) = found else {
                bind.send(one);
                continue;
            };
            bind.put_in(one, volume);
            let mut places = vec![(bind.path.clone(), bind.mount.target.clone())];
            for (path, (volume, _)) in &roots.0 {
                let rest = path.strip_prefix(&bind.path).ok().map(Path::display);
                let target = rest.and_then(|rest| {
                    ContainerPath::tidy(&format!("{}/{rest}", bind.mount.target)).ok()
                });
                if let Some(target) =
                    target.filter(|at| one.volumes.iter().all(|own| own.target != *at))
                {
                    let source = Source::Volume(volume.clone());
                    one.volumes.push(Mount {
                        source,
                        target: target.clone(),
                        ..bind.mount.clone()
                    });
                    places.push((path.clone(), target));
                }
            }
            for (path, target) in places {
                if let Some((_, part)) =
                    roots.find(&path).filter(|(_, part)| part.iter().count() > 0)
                {
                    let option = format!("subpath={}", part.display());
                    advanced::push_under(
                        &mut one.advanced,
                        "mount_options",
                        target.as_str(),
                        option,
                    );
                }
            }
            let mut seeded = current.values().flat_map(|one| one.advanced.table("seeds"));
            let was_seeded = seeded.any(|(path, _)| Path::new(path).starts_with(volume));
            // podman would give an empty volume to whichever user comes first.
            let user = |bind: &Bind| self.base.get(&bind.container).map(|one| &one.user);
            let is_contested =
                self.binds.iter().filter(|other| other.overlaps(bind)).any(|other| {
                    other.container != bind.container
                        && (other.mount.read_only != bind.mount.read_only
                            || user(other) != user(bind))
                });
            seed(one, bind, &roots, was_seeded || is_contested);
            if bind.has_files() && !bind.mount.read_only {
                notes.push(bind.note(format_args!(
                    "is sent to the volume {volume}, and what the app writes stays on its device"
                )));
            }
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
        notes.extend(self.left_behind(current, &containers, &roots));
        Layout { containers, notes }
    }

    /// A volume's name tells that its folder lies in one that is mounted now, but not quite where.
    fn left_behind(&self, current: &Containers, next: &Containers, roots: &Roots) -> Vec<Problem> {
        let note = |old: &&str| {
            let is_above = |bind: &&Bind| {
                roots.find(&bind.path).is_some()
                    && old.starts_with(&format!("{}-", names_of(&bind.path)[0]))
            };
            let words = format!(
                "does not show what is in the volume {old}; to keep that, mount its folder too"
            );
            self.binds.iter().find(is_above).map(|bind| bind.note(words))
        };
        volumes(current).difference(&volumes(next)).filter_map(note).collect()
    }

    /// As version 0.1 had them.
    fn read_only(&self) -> Layout {
        let (mut containers, mut notes) = (self.base.clone(), Vec::new());
        for bind in &self.binds {
            let Some(one) = containers.get_mut(&bind.container) else { continue };
            if bind.mount.read_only || bind.has_files() {
                bind.send(one);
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

/// With `is_needed`, a folder without files is a seed too. Devices then open it to all users, and remove
/// the files that it had.
fn seed(one: &mut Container, bind: &Bind, roots: &Roots, is_needed: bool) {
    let mut add = |inside: &Path, seed| {
        let rest = inside.strip_prefix(bind.mount.target.as_str()).ok()?;
        let (volume, part) = roots.find(&bind.path.iter().chain(rest).collect::<PathBuf>())?;
        let key = Path::new(volume).iter().chain(&part).collect::<PathBuf>();
        one.advanced.0.entry("seeds".into()).or_default()[key.to_str()?] = seed;
        Some(())
    };
    if !bind.has_files() {
        is_needed.then(|| add(Path::new(bind.mount.target.as_str()), json!({})));
        return;
    }
    for (path, file) in &bind.tree.files {
        let path = Path::new(path.as_str());
        match path.parent() {
            Some(folder)
                if bind.kind == Kind::Folder && KEEPERS.iter().any(|name| path.ends_with(name)) =>
            {
                add(folder, json!({}))
            }
            _ => add(path, json!(file)),
        };
    }
    bind.tree.empty.iter().for_each(|path| _ = add(Path::new(path.as_str()), json!({})));
}
