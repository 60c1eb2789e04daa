//! The agent's files, and three sets of them under `PREFIX/lib/fleet-agent`: `new`, which is to be
//! tried, `kept`, which was in place before that, and `previous`, for an undo after the trial.
//!
//! Sets share files by hard links, so going back needs no room on the disk. Every step can be repeated.

use crate::agent::upgrade::handover::RESCUE;
use crate::protocol::upgrade::{Files, PROGRAM, ReleasePath};
use crate::sys::atomic;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

const SETS: &str = "lib/fleet-agent";
const SPARE_BYTES: u64 = 1 << 20;
const FOLDERS: [&str; 2] = ["bin", "lib/systemd/system"];
/// These are the way back, so they are replaced only once the new agent has passed.
const OWN_UNITS: &str = "fleet-agent-upgrade.";

pub(super) struct Installation {
    prefix: PathBuf,
}

fn absent_is_fine(outcome: io::Result<()>) -> io::Result<()> {
    outcome.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

fn sync_parent(path: &Path) -> io::Result<()> {
    File::open(path.parent().unwrap_or(path))?.sync_all()
}

/// Makes `to` the same file as `from`, in one step.
fn link(from: &Path, to: &Path) -> io::Result<()> {
    let temporary = to.with_added_extension("tmp");
    absent_is_fine(fs::remove_file(&temporary))?;
    fs::hard_link(from, &temporary)
        .or_else(|_| fs::copy(from, &temporary).and_then(|_| File::open(&temporary)?.sync_all()))?;
    fs::rename(&temporary, to)?;
    // A rename does nothing if both names are of one file already.
    absent_is_fine(fs::remove_file(&temporary))?;
    sync_parent(to)
}

fn list(set: &Path) -> io::Result<Vec<ReleasePath>> {
    let mut paths = Vec::new();
    for folder in FOLDERS {
        for entry in fs::read_dir(set.join(folder))? {
            paths.extend(
                format!("{folder}/{}", entry?.file_name().to_string_lossy()).parse::<ReleasePath>(),
            );
        }
    }
    Ok(paths)
}

impl Installation {
    pub(super) fn own() -> io::Result<Self> {
        Self::above(&std::env::current_exe()?, 2)
    }

    /// From the program in its `kept` set.
    pub(super) fn rescued_by(program: &Path) -> io::Result<Self> {
        Self::above(program, 5)
    }

    fn above(program: &Path, levels: usize) -> io::Result<Self> {
        let prefix = program
            .ancestors()
            .nth(levels)
            .filter(|prefix| FOLDERS.iter().all(|folder| prefix.join(folder).is_dir()));
        let stray =
            || io::Error::other(format!("{} is not where a package puts it", program.display()));
        Ok(Self { prefix: prefix.ok_or_else(stray)?.into() })
    }

    fn set(&self, name: &str) -> PathBuf {
        self.prefix.join(SETS).join(name)
    }

    fn empty_set(&self, name: &str) -> io::Result<PathBuf> {
        let set = self.set(name);
        absent_is_fine(fs::remove_dir_all(&set))?;
        FOLDERS.iter().try_for_each(|folder| fs::create_dir_all(set.join(folder)))?;
        Ok(set)
    }

    pub(super) fn new_program(&self) -> PathBuf {
        self.set("new").join(PROGRAM)
    }

    pub(super) fn previous(&self) -> io::Result<Files> {
        let (set, mut files) = (self.set("previous"), Files::new());
        for path in list(&set)? {
            files.insert(path.clone(), fs::read(set.join(path.as_str()))?);
        }
        Ok(files)
    }

    pub(super) fn stage(&self, files: &Files) -> io::Result<()> {
        // A link that dangles must not come alive with the new `kept`.
        absent_is_fine(fs::remove_file(RESCUE))?;
        let (new, kept) = (self.empty_set("new")?, self.empty_set("kept")?);
        // Finding out by writing would wear the card at each try.
        let (disk, needed) =
            (rustix::fs::statvfs(&new)?, files.values().map(Vec::len).sum::<usize>() as u64);
        if disk.f_bfree.saturating_mul(disk.f_frsize) < needed + SPARE_BYTES {
            return Err(io::Error::other(format!("{} has too little room", self.prefix.display())));
        }
        let staged = files.iter().try_for_each(|(path, bytes)| {
            let path = path.as_str();
            atomic::write(&new.join(path), bytes, if path == PROGRAM { 0o755 } else { 0o644 })?;
            match self.prefix.join(path).try_exists()? {
                true => link(&self.prefix.join(path), &kept.join(path)),
                false => Ok(()),
            }
        });
        // The folders above the files are new too.
        let synced = staged.and_then(|()| Ok(rustix::fs::syncfs(File::open(&kept)?)?));
        synced.inspect_err(|_| self.discard())
    }

    /// From here on, systemd sees to it that the trial is concluded.
    pub(super) fn arm(&self) -> io::Result<()> {
        std::os::unix::fs::symlink(self.set("kept").join(PROGRAM), RESCUE)?;
        sync_parent(Path::new(RESCUE))
    }

    fn lay(&self, own_units: bool) -> io::Result<()> {
        let new = self.set("new");
        let mut paths =
            list(&new)?.into_iter().filter(|path| path.as_str().contains(OWN_UNITS) == own_units);
        paths.try_for_each(|path| link(&new.join(path.as_str()), &self.prefix.join(path.as_str())))
    }

    pub(super) fn swap(&self) -> io::Result<()> {
        self.lay(false)
    }

    pub(super) fn restore(&self) -> io::Result<()> {
        let kept = self.set("kept");
        let old = list(&kept)?;
        old.iter().try_for_each(|path| {
            link(&kept.join(path.as_str()), &self.prefix.join(path.as_str()))
        })?;
        let mut added = list(&self.set("new"))
            .unwrap_or_default()
            .into_iter()
            .filter(|path| !old.contains(path));
        added.try_for_each(|path| absent_is_fine(fs::remove_file(self.prefix.join(path.as_str()))))
    }

    pub(super) fn commit(&self) -> io::Result<()> {
        self.lay(true)?;
        let (kept, previous) = (self.set("kept"), self.empty_set("previous")?);
        list(&kept)?
            .iter()
            .try_for_each(|path| link(&kept.join(path.as_str()), &previous.join(path.as_str())))?;
        Ok(rustix::fs::syncfs(File::open(&previous)?)?)
    }

    pub(super) fn disarm(&self) -> io::Result<()> {
        absent_is_fine(fs::remove_file(RESCUE))?;
        sync_parent(Path::new(RESCUE))?;
        self.discard();
        Ok(())
    }

    /// The next upgrade clears away whatever this leaves.
    pub(super) fn discard(&self) {
        ["new", "kept"].into_iter().for_each(|name| drop(fs::remove_dir_all(self.set(name))));
    }
}
