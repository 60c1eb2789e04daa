//! Finds the config file and its fragments, merges them, and tells when they change.

use super::document::{Node, Place, Problem, Problems, Reader, Value, read_toml};
use super::enroll::{self, Enroll, Receipt};
use super::{Config, validate};
use crate::protocol::signature::PublicKey;
use std::collections::HashSet;
use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

const MAX_FRAGMENTS: usize = 64;

/// A config file, with the `config.d` beside it.
#[derive(Debug, Clone)]
pub struct Source {
    path: PathBuf,
}

/// Changes whenever one of some files does. It follows links and includes the inode, so it sees a
/// ConfigMap's symlink swap, and it compares times only for equality, so any clock will do.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Stamp(Vec<Option<(u64, u64, i64, i64)>>);

impl Stamp {
    pub fn of(paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Self {
        let stamp = |meta: fs::Metadata| (meta.ino(), meta.size(), meta.ctime(), meta.ctime_nsec());
        Self(paths.into_iter().map(|path| fs::metadata(path).ok().map(stamp)).collect())
    }

    /// Resolves when `paths` no longer have this stamp, which is never if there are none.
    pub async fn outdated(&self, paths: &[&Path]) {
        if paths.is_empty() {
            return std::future::pending().await;
        }
        while Self::of(paths) == *self {
            tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        }
    }
}

impl Source {
    pub fn new(path: &Path) -> Self {
        // Not canonical: a ConfigMap's link leads to a folder that the next swap deletes.
        Self { path: std::path::absolute(path).unwrap_or_else(|_| path.to_owned()) }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// All that it reads, or would if it were there.
    pub(crate) fn watched(&self) -> Vec<PathBuf> {
        [self.fragments().unwrap_or_default(), vec![self.path.clone(), self.fragment_folder()]]
            .concat()
    }

    pub fn stamp(&self) -> Stamp {
        Stamp::of(self.fragments().unwrap_or_default().iter().chain([&self.path]))
    }

    /// The config, whether or not the credentials and certificates that it names are there yet.
    pub fn load(&self) -> Result<Config, Problems> {
        self.read(false)
    }

    /// The config, provided that the files it names are usable too.
    pub fn load_with_files(&self) -> Result<Config, Problems> {
        self.read(true)
    }

    /// The root keys that these files themselves name. One that enrolment left in the state folder
    /// is the agent's to change, so nothing that runs as root may go by it.
    pub fn pinned_roots(&self) -> Result<Vec<PublicKey>, Problems> {
        let reader = Reader::new(self.folder());
        let merged = self.merge(&reader)?;
        let root = reader.root(&merged).map();
        let listed =
            root.section("trust").get("root_keys").map(|field| validate::root_keys(&field));
        let in_token = || Some(vec![Enroll::read(&root.get("enroll")?.map())?.token.root]);
        reader.finish(Some(listed.or_else(in_token).unwrap_or_default()))
    }

    fn merge(&self, reader: &Reader) -> Result<Node, Problem> {
        let mut merged = read_layer(&self.path, reader)?;
        let unlisted = |e: io::Error| Place::whole(&self.fragment_folder()).problem(e.to_string());
        for path in self.fragments().map_err(unlisted)? {
            overlay(&mut merged, read_layer(&path, reader)?);
        }
        Ok(merged)
    }

    fn read(&self, open_files: bool) -> Result<Config, Problems> {
        let reader = Reader::new(self.folder());
        let mut merged = self.merge(&reader)?;
        let root = reader.root(&merged).map();
        let enroll = root.get("enroll").map(|field| Enroll::read(&field.map()));
        // The section may be taken out once it has served. A bundle's own identity supersedes it.
        let own_identity = root.section("tunnel").get("identity");
        let mut receipt = None;
        if enroll.is_some() || own_identity.is_none() {
            let agent = root.section("agent");
            if let Some(id) = validate::device_id(&agent) {
                let folder = enroll::folder(&validate::state_dir(&agent), &id);
                let found = Receipt::read(&folder)
                    .or_else(|problem| if enroll.is_some() { Err(problem) } else { Ok(None) })?;
                receipt = found.map(|found| found.layer(&folder, &root)).transpose()?;
            }
        }
        if let Some(field) = own_identity.filter(|_| enroll.is_some()) {
            field.fail::<()>("[enroll] gives the device its identity; remove this, and any [credentials] that came with it");
        }
        let pending = enroll.filter(|_| receipt.is_none());
        let stand_in = pending
            .as_ref()
            .map(|enroll| enroll::placeholder(&self.path, enroll.as_ref()))
            .transpose()?;
        if let Some(mut under) = receipt.or(stand_in) {
            under.place = merged.place.clone();
            under.merge(merged);
            merged = under;
        }
        let config = validate::config(&reader.root(&merged).map(), open_files && pending.is_none());
        reader.finish(config.map(|config| Config { enroll: pending.flatten(), ..config }))
    }

    fn folder(&self) -> &Path {
        self.path.parent().unwrap_or(Path::new("/"))
    }

    fn fragment_folder(&self) -> PathBuf {
        self.folder().join("config.d")
    }

    /// In order of name, without the hidden files that editors and Kubernetes leave.
    fn fragments(&self) -> io::Result<Vec<PathBuf>> {
        let entries = match fs::read_dir(self.fragment_folder()) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries?,
        };
        let mut paths = Vec::new();
        for entry in entries {
            let entry = entry?;
            let name = entry.file_name().to_string_lossy().to_ascii_lowercase();
            if name.ends_with(".toml") && !name.starts_with('.') {
                paths.push(entry.path());
            }
            if paths.len() > MAX_FRAGMENTS {
                return Err(io::Error::other(format!("more than {MAX_FRAGMENTS} fragments")));
            }
        }
        paths.sort();
        Ok(paths)
    }
}

/// One file, with its labels flat so that both spellings of a dotted key merge as one.
fn read_layer(path: &Path, reader: &Reader) -> Result<Node, Problem> {
    let mut layer = read_toml(path)?;
    if let Some(labels) = layer.child_mut("labels") {
        labels.flatten();
        if let Value::Table(entries) = &labels.value {
            let mut seen = HashSet::new();
            for (key, node) in entries.iter().filter(|(key, _)| !seen.insert(key)) {
                reader.report(node.place.problem(format!("labels.{key} is set twice; keep one")));
            }
        }
    }
    Ok(layer)
}

fn overlay(merged: &mut Node, mut fragment: Node) {
    // A fragment that names a kind of credentials must not inherit another kind's keys.
    let names_kind = fragment.child_mut("credentials").and_then(|c| c.child_mut("type")).is_some();
    if let (true, Value::Table(sections)) = (names_kind, &mut merged.value) {
        sections.retain(|(name, _)| name != "credentials");
    }
    merged.merge(fragment);
}
