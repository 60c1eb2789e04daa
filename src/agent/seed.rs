//! `fleet-agent seed`, which brings the files that a spec sends for a container's volumes into them.
//!
//! It runs in a container of its own, as the workload's user and with only those volumes. So it can
//! write wherever the app can, and no link that the app has made leads it to the host.
//!
//! A list in each volume has the hash of each file as it was last sent, which tells the app's changes
//! from the operator's. Each step can be done again after a power cut.

use crate::protocol::spec::{Container, Mount, Source, Spec};
use crate::protocol::stored::{Blob, Stored};
use crate::sys::{atomic, digest, text};
use serde_json::{Map, Value};
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown};
use std::path::Path;

/// Holds the program, [`JOB`], and each volume under its name.
pub(super) const HOME: &str = "/.fleet-agent";
/// The container, as JSON.
pub(super) const JOB: &str = ".job";
const LIST: &str = ".fleet-sent";
/// That of a laptop's user, and so of the user whom many an entrypoint hands over to.
const FIRST_GROUP: u32 = 1000;
const HASH_DIGITS: usize = 12;

/// By each path in a volume, the hash of what was last sent for it.
type List = Map<String, Value>;

/// A mount that has seeds, or is of a part of a volume.
pub(super) struct Plot<'a> {
    pub mount: &'a Mount,
    pub volume: &'a str,
    /// Empty for all of it.
    part: &'a str,
    /// By their paths in the volume.
    seeds: Vec<(&'a str, &'a Value)>,
}

pub(super) fn plots(container: &Container) -> Vec<Plot<'_>> {
    let plots = container.volumes.iter().filter_map(|mount| {
        let (Source::Volume(volume) | Source::Shared(volume) | Source::Existing(volume)) =
            &mount.source
        else {
            return None;
        };
        let part = container.subpath(&mount.target).unwrap_or_default();
        let seeds = container.advanced.table("seeds").filter_map(|(key, seed)| {
            let path = Path::new(key).strip_prefix(volume).ok()?;
            Some((path.to_str().filter(|_| path.starts_with(part))?, seed))
        });
        Some(Plot { mount, volume, part, seeds: seeds.collect() })
    });
    plots.filter(|plot| !plot.part.is_empty() || !plot.seeds.is_empty()).collect()
}

/// With `is_staging` it makes only what is needed to create the container, since the version before
/// may still be running. It prints a line for each file that both sides have changed.
pub(super) fn run(is_staging: bool) -> io::Result<()> {
    let home = Path::new(HOME);
    let container: Container = serde_json::from_slice(&fs::read(home.join(JOB))?)?;
    for plot in plots(&container) {
        let sown = plot.sow(&home.join(plot.volume), is_staging);
        let at = |error| io::Error::other(format!("{}: {error}", plot.mount.target));
        sown.map_err(at)?.iter().try_for_each(|line| writeln!(io::stdout(), "{line}"))?;
    }
    Ok(())
}

/// None for a folder.
fn content(seed: &Value) -> Option<Vec<u8>> {
    let binary = || Some(Blob::try_from(seed["base64"].as_str()?.to_owned()).ok()?.0);
    seed["text"].as_str().map(Into::into).or_else(binary)
}

/// The app may have put anything there, such as a pipe or a vast file.
fn read_file(path: &Path) -> Option<Vec<u8>> {
    path.symlink_metadata().ok().filter(|about| about.is_file())?;
    text::read_limited(File::open(path).ok()?, Spec::MAX_BYTES as u64).ok()
}

/// None if nothing is there, and a word for what can't be a file that was sent.
fn hash_at(path: &Path) -> Option<String> {
    path.symlink_metadata().ok()?;
    Some(read_file(path).map_or("kept".into(), |bytes| digest::short(&bytes, HASH_DIGITS)))
}

/// An entrypoint may hand over to a user that nothing here knows of.
fn open_to_all(folder: &Path) -> io::Result<()> {
    fs::set_permissions(folder, Permissions::from_mode(0o777))
}

impl Plot<'_> {
    /// A file in its place is the app's, and is set aside.
    fn make_folder(&self, folder: &Path) -> io::Result<()> {
        if folder.is_dir() {
            return Ok(());
        } else if let Some(hash) = hash_at(folder) {
            set_aside(folder, &hash)?;
        }
        folder.parent().map_or(Ok(()), |parent| self.make_folder(parent))?;
        fs::create_dir(folder)?;
        open_to_all(folder)?;
        self.disown(folder)
    }

    /// What a reader makes is root's, until a writer comes.
    fn disown(&self, path: &Path) -> io::Result<()> {
        if self.mount.read_only { lchown(path, Some(0), Some(0)) } else { Ok(()) }
    }

    fn adopt(&self, path: &Path) -> io::Result<()> {
        let user = rustix::process::geteuid();
        let is_roots = path.symlink_metadata().is_ok_and(|about| about.uid() == 0);
        match is_roots && !self.mount.read_only && !user.is_root() {
            true => lchown(path, Some(user.as_raw()), None),
            false => Ok(()),
        }
    }

    fn sow(&self, root: &Path, is_staging: bool) -> io::Result<Vec<String>> {
        let place = root.join(self.part);
        if place.ancestors().take_while(|path| *path != root).any(Path::is_symlink) {
            return Err(io::Error::other(format!("{} is a link; remove it", self.part)));
        } else if fs::read_dir(root)?.next().is_none() {
            open_to_all(root)?;
        }
        let read = read_file(&root.join(LIST)).unwrap_or_default();
        let before: List = serde_json::from_slice(&read).unwrap_or_default();
        let mut list = before.clone();
        let conflicts = self.update(root, is_staging, &before, &mut list);
        // Even after a failure, or the version before would take these files for its own.
        if list != before {
            atomic::write(&root.join(LIST), &serde_json::to_vec(&list)?, 0o644)?;
        }
        conflicts
    }

    fn update(
        &self,
        root: &Path,
        is_staging: bool,
        before: &List,
        list: &mut List,
    ) -> io::Result<Vec<String>> {
        let (place, mut conflicts) = (root.join(self.part), Vec::new());
        let is_withdrawn = |path: &&String| {
            let is_ours = Path::new(path).starts_with(self.part) && !self.seeds.is_empty();
            let is_sent = |(own, seed): &(&str, &Value)| own == path && content(seed).is_some();
            is_ours && !is_staging && !self.seeds.iter().any(is_sent)
        };
        for path in before.keys().filter(is_withdrawn) {
            if hash_at(&root.join(path)).as_deref() == before[path].as_str() {
                fs::remove_file(root.join(path))?;
            }
            list.remove(path);
        }
        for (name, seed) in &self.seeds {
            let path = root.join(name);
            let is_needed = *name == self.part && !path.exists();
            match content(seed) {
                _ if is_staging && !is_needed => continue,
                None => self.make_folder(&path)?,
                Some(bytes) => {
                    let hash = digest::short(&bytes, HASH_DIGITS);
                    let last = before.get(*name).and_then(Value::as_str);
                    if last != Some(&hash) || is_needed {
                        let kept =
                            self.replace(root, name, &bytes, seed["private"] == true, last)?;
                        conflicts.extend(kept.map(|kept| {
                            format!("{name} was changed here too; that copy is now {kept}")
                        }));
                    }
                    list.insert((*name).into(), hash.into());
                    if seed["executable"] == true {
                        make_executable(&path)?;
                    }
                }
            }
            let mut own = path.ancestors().take_while(|one| one.starts_with(&place));
            own.try_for_each(|one| self.adopt(one))?;
        }
        if !place.exists() {
            self.make_folder(&place)?;
        }
        Ok(conflicts)
    }

    /// Puts a file in place of the one that had the hash `last` when it was sent. A copy that the app
    /// has changed is kept under that hash, and comes back if that version does. Gives its name.
    fn replace(
        &self,
        root: &Path,
        name: &str,
        bytes: &[u8],
        is_private: bool,
        last: Option<&str>,
    ) -> io::Result<Option<String>> {
        let (path, hash) = (root.join(name), digest::short(bytes, HASH_DIGITS));
        let (folder, present) = (path.parent().unwrap_or(root), hash_at(&path));
        if present.as_ref() == Some(&hash) {
            return Ok(None);
        }
        self.make_folder(folder)?;
        let mut next = root.join(format!("{name}.fleet-{hash}"));
        if !next.symlink_metadata().is_ok_and(|about| about.is_file()) {
            next = root.join(".fleet-next");
            let old = path.symlink_metadata().ok().filter(|about| about.is_file());
            atomic::write(&next, bytes, atomic::PRIVATE)?;
            match &old {
                Some(old) => lchown(&next, Some(old.uid()), Some(old.gid()))?,
                None => {
                    self.disown(&next)?;
                    // Rootless podman may have no such group.
                    let _ = lchown(&next, None, Some(FIRST_GROUP));
                }
            }
            let mode = if is_private { 0o600 } else { old.map_or(0o664, |old| old.mode() & 0o777) };
            fs::set_permissions(&next, Permissions::from_mode(mode))?;
        }
        let changed = present.as_deref().filter(|present| Some(*present) != last);
        let kept = changed.map(|present| set_aside(&path, last.unwrap_or(present))).transpose()?;
        fs::rename(next, &path)?;
        File::open(folder)?.sync_all().map(|()| kept)
    }
}

/// Gives its new name, which nothing had before.
fn set_aside(path: &Path, hash: &str) -> io::Result<String> {
    let mut kept = path.with_added_extension(format!("fleet-{hash}"));
    while kept.symlink_metadata().is_ok() {
        kept.add_extension("new");
    }
    fs::rename(path, &kept)?;
    Ok(kept.file_name().unwrap_or_default().to_string_lossy().into())
}

fn make_executable(path: &Path) -> io::Result<()> {
    match path.symlink_metadata().ok().filter(|about| about.is_file() && about.mode() & 0o100 == 0)
    {
        Some(about) => fs::set_permissions(path, Permissions::from_mode(about.mode() | 0o111)),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    fn sow(root: &Path, part: &str, files: &[(&str, &str)], is_staging: bool) -> io::Result<usize> {
        let seeds = files.iter().map(|(path, text)| (format!("v/{path}"), json!({ "text": text })));
        let options = Vec::from_iter((!part.is_empty()).then(|| format!("subpath={part}")));
        let advanced =
            json!({ "seeds": seeds.collect::<Value>(), "mount_options": { "/a": options } });
        let container = json!({ "volumes": ["v:/a"], "advanced": advanced });
        let container = serde_json::from_value(container).unwrap();
        plots(&container)[0].sow(root, is_staging).map(|conflicts| conflicts.len())
    }

    fn read(root: &Path, name: &str) -> Option<String> {
        fs::read_to_string(root.join(name)).ok()
    }

    #[test]
    fn each_side_keeps_what_only_it_changed() {
        let dir = tempfile::tempdir().unwrap();
        let root = dir.path();
        let first = ["ours", "theirs", "deleted", "d/gone", "adopted"].map(|name| (name, "1"));
        sow(root, "", &first, false).unwrap();
        for name in ["theirs", "adopted", "new"] {
            fs::write(root.join(name), "app").unwrap();
        }
        fs::remove_file(root.join("deleted")).unwrap();
        let second = [("ours", "2"), ("theirs", "1"), ("deleted", "1")];
        assert_eq!(sow(root, "", &second, false).unwrap(), 0);
        let seen = ["ours", "theirs", "deleted", "d/gone", "adopted", "new"]
            .map(|name| read(root, name).unwrap_or_default());
        assert_eq!(seen, ["2", "app", "", "", "app", "app"]);
    }

    #[test]
    fn a_file_that_both_changed_is_replaced_and_a_rollback_brings_the_apps_copy_back() {
        let dir = tempfile::tempdir().unwrap();
        let root = dir.path();
        sow(root, "", &[("a", "1")], false).unwrap();
        fs::write(root.join("a"), "app").unwrap();
        assert_eq!(sow(root, "", &[("a", "2")], true).unwrap(), 0);
        assert_eq!(read(root, "a").unwrap(), "app", "the old version still runs");
        assert_eq!(sow(root, "", &[("a", "2")], false).unwrap(), 1);
        let kept = format!("a.fleet-{}", digest::short(b"1", HASH_DIGITS));
        assert_eq!([read(root, "a").unwrap(), read(root, &kept).unwrap()], ["2", "app"]);
        assert_eq!(sow(root, "", &[("a", "1")], false).unwrap(), 0);
        assert_eq!((read(root, "a").unwrap(), read(root, &kept)), ("app".into(), None));
    }

    #[test]
    fn a_cut_before_the_list_is_written_loses_nothing() {
        let dir = tempfile::tempdir().unwrap();
        let root = dir.path();
        sow(root, "", &[("a", "1"), ("b", "1")], false).unwrap();
        fs::write(root.join("a"), "app").unwrap();
        let list = fs::read(root.join(LIST)).unwrap();
        sow(root, "", &[("a", "2"), ("b", "2")], false).unwrap();
        fs::write(root.join(LIST), list).unwrap();
        assert_eq!(sow(root, "", &[("a", "2"), ("b", "2")], false).unwrap(), 0);
        sow(root, "", &[("a", "1"), ("b", "1")], false).unwrap();
        assert_eq!([read(root, "a").unwrap(), read(root, "b").unwrap()], ["app", "1"]);
    }

    #[test]
    fn an_update_that_fails_midway_can_be_undone_and_a_file_can_become_a_folder() {
        let dir = tempfile::tempdir().unwrap();
        let root = dir.path();
        let first = [("a", "1"), ("b", "1")];
        sow(root, "", &first, false).unwrap();
        ["a", "b"].iter().for_each(|name| fs::write(root.join(name), "app").unwrap());
        // No name can be that long with a hash on its end.
        let long = "z".repeat(240);
        fs::write(root.join(&long), "").unwrap();
        sow(root, "", &[("a", "2"), ("b", "1"), (&long, "2")], false).unwrap_err();
        sow(root, "", &first, false).unwrap();
        assert_eq!(read(root, "a").unwrap(), "app");
        sow(root, "", &[("b/c", "2")], false).unwrap();
        let kept = format!("b.fleet-{}", digest::short(b"app", HASH_DIGITS));
        assert_eq!([read(root, "b/c").unwrap(), read(root, &kept).unwrap()], ["2", "app"]);
    }

    #[test]
    fn a_part_leaves_the_rest_of_its_volume_alone_and_is_never_a_link() {
        let dir = tempfile::tempdir().unwrap();
        let root = dir.path();
        sow(root, "", &[("a", "1"), ("sub/b", "1")], false).unwrap();
        sow(root, "sub", &[("sub/c", "1")], false).unwrap();
        assert_eq!(
            ["a", "sub/b", "sub/c"].map(|name| read(root, name).is_some()),
            [true, false, true]
        );
        std::os::unix::fs::symlink("/", root.join("link")).unwrap();
        let refusal = sow(root, "link/etc", &[], false).unwrap_err();
        assert!(refusal.to_string().contains("is a link"));
    }
}
