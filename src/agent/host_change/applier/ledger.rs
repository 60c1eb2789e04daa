//! What the applier remembers. Only root can read it, since it holds secrets and the files replaced.

use super::files;
use crate::agent::host_change::handover::{
    FOLDER, Note, Outcome, Pending, REPORT, Report, Standing,
};
use crate::agent::store::{COPIES, Folder, Store, seal};
use crate::protocol::names::FleetName;
use crate::protocol::signature::PublicKey;
use crate::protocol::spec::Host;
use crate::protocol::spec::host::is_under;
use crate::sys::{atomic, text};
use serde::{Deserialize, Serialize};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

/// There for as long as a change is, so that systemd runs the applier after a boot. It also holds room
/// for the ledger, since a change may fill the disk. Emptying it takes no room, and says "undo".
const MARK: &str = "pending";
const MAX_BYTES: usize = 16 << 20;
const SPARE_BYTES: usize = 128 * 1024;
const MAX_NOTES: usize = 32;
const MAX_WORDS_BYTES: usize = 800;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Ledger {
    /// The root key that the generations are under, and its fleet.
    pub owner: Option<(PublicKey, FleetName)>,
    /// The highest generations of the keys, the plan and the record, so that no older one is obeyed.
    pub seen: [u64; 3],
    /// The agent's user.
    pub reader: u32,
    pub report: Report,
    /// Those in place, and those that may be gone back to.
    pub versions: Vec<Version>,
    /// Each file and unit as it was before any deployment had it.
    pub originals: Host,
    /// Those of the files that an undoing could not put back, and that no deployment has.
    pub strays: Host,
    /// Those that were made for files, the deepest last.
    pub folders: Vec<String>,
    pub change: Option<Change>,
}

/// A deployment's `[host]`, with real paths, and each file as [`files::read`] would give it.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Version {
    pub name: String,
    pub digest: String,
    pub host: Host,
    /// For how many seconds it must stay well once it is confirmed.
    pub probation_s: u64,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Step {
    Writing,
    Running,
    Starting,
    Rebooting,
    Confirming,
    Undoing,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Change {
    pub to: Version,
    pub good: Option<String>,
    /// It takes back the last change, by that one's `undo`.
    pub is_reversal: bool,
    /// What had drifted, if that is what it mends.
    pub drift: Option<String>,
    /// The two ends. The `run` and `reboot` of each are those of the way there.
    pub before: Host,
    pub after: Host,
    pub step: Step,
    /// The boot in which it was last worked on, and how often it was cut short.
    pub boot: String,
    pub cuts: u32,
    /// Why it is being undone.
    pub failure: String,
}

fn mark() -> PathBuf {
    Path::new(FOLDER).join(MARK)
}

impl Ledger {
    pub(super) fn load() -> Self {
        let mut ledger: Self = Folder(FOLDER.into()).peek("ledger").unwrap_or_default();
        if let Some(change) = ledger.change.as_mut().filter(|it| it.step != Step::Undoing)
            && mark().metadata().is_ok_and(|it| it.len() == 0)
        {
            (change.step, change.failure) =
                (Step::Undoing, "it failed, and the cause could not be saved".into());
        }
        ledger
    }

    /// From here on the change can only be undone, whether or not the ledger can be saved.
    pub(super) fn give_up(&self) {
        let _ = std::fs::File::create(mark()).and_then(|emptied| emptied.sync_all());
    }

    /// Writes only the files that differ, so that a look for drift costs the card nothing.
    pub(super) fn save(&mut self) -> io::Result<()> {
        let folder = Folder(FOLDER.into());
        let write = |name: &str, bytes: &[u8]| match folder.read(name) {
            Ok(Some(old)) if old == bytes => Ok(()),
            _ => folder.write(name, bytes),
        };
        self.report.pending = self.change.as_ref().map(Change::pending);
        self.report.has_strays = !self.strays.files.is_empty();
        let sealed = seal(self)?;
        if sealed.len() > MAX_BYTES {
            return Err(io::Error::other("the host's files, old and new, exceed 16 MiB"));
        }
        if self.change.is_some() && !mark().exists() {
            folder.write(MARK, &vec![b'.'; sealed.len() + SPARE_BYTES])?;
        }
        COPIES.iter().try_for_each(|end| write(&format!("ledger{end}"), &sealed))?;
        self.publish()?;
        if self.change.is_none() { folder.remove(MARK) } else { Ok(()) }
    }

    pub(super) fn publish(&self) -> io::Result<()> {
        let bytes = serde_json::to_vec(&self.report)?;
        if std::fs::read(REPORT).is_ok_and(|old| old == bytes) {
            return Ok(());
        }
        atomic::write_with(Path::new(REPORT), 0o400, &mut |file| {
            std::os::unix::fs::fchown(&*file, Some(self.reader), None)?;
            file.write_all(&bytes)
        })
    }

    pub(super) fn version(&self, name: &str, digest: &str) -> Option<&Version> {
        self.versions.iter().find(|one| one.name == name && one.digest == digest)
    }

    pub(super) fn in_place(&self) -> impl Iterator<Item = &Version> {
        self.report.each.iter().filter_map(|one| self.version(&one.name, &one.digest))
    }

    pub(super) fn note(&mut self, about: &Version, outcome: Outcome, words: &str) {
        let words = text::shorten(words, MAX_WORDS_BYTES).into_owned();
        tracing::warn!("{}: {words}", about.name);
        let (number, notes) = (self.report.next_number(), &mut self.report.notes);
        if notes.len() == MAX_NOTES {
            notes.remove(0);
        }
        notes.push(Note {
            number,
            name: about.name.clone(),
            digest: about.digest.clone(),
            outcome,
            words,
        });
    }

    /// Makes `change`'s version the one in place.
    pub(super) fn hold(&mut self, Change { to, good, is_reversal, .. }: &Change) {
        let name = &to.name;
        let previous = (!is_reversal).then(|| self.report.digest(name).to_owned());
        self.versions.retain(|one| {
            one.name != *name || (Some(&one.digest) == good.as_ref() && one.digest != to.digest)
        });
        if good.as_ref().is_some_and(String::is_empty) && self.version(name, "").is_none() {
            self.versions.push(Version { name: name.clone(), ..Version::default() });
        }
        self.report.each.retain(|one| one.name != *name);
        if !to.digest.is_empty() {
            self.versions.push(to.clone());
            self.report.each.push(Standing {
                name: name.clone(),
                digest: to.digest.clone(),
                reboots_at_removal: to.host.reboots_at_removal(),
                previous,
                drift: None,
            });
        }
    }

    /// Keeps what `goal` has for the files that are still otherwise, if no deployment mends them.
    pub(super) fn note_strays(&mut self, goal: &Host) {
        for (path, file) in
            goal.files.iter().filter(|(path, file)| files::read(path).as_ref() != Ok(file))
        {
            if self.in_place().all(|one| !one.host.files.contains_key(path)) {
                self.strays
                    .files
                    .insert(path.clone(), self.originals.files.get(path).unwrap_or(file).clone());
            }
        }
    }

    /// Between two changes, finishes what an earlier one has left.
    pub(super) fn clear_up(&mut self) {
        let _ = std::fs::remove_file(mark());
        let _ = files::put_all(&self.strays);
        self.strays.files.retain(|path, file| files::read(path).as_ref() != Ok(file));
    }

    /// Ends the change, and forgets what no deployment has any more.
    pub(super) fn close(&mut self) {
        self.change = None;
        let (mut originals, mut folders) =
            (std::mem::take(&mut self.originals), std::mem::take(&mut self.folders));
        let owned = Vec::from_iter(self.in_place().map(|one| &one.host));
        originals.files.retain(|path, _| owned.iter().any(|host| host.files.contains_key(path)));
        originals.units.retain(|name, _| owned.iter().any(|host| host.units.contains_key(name)));
        let is_used = |folder: &String| originals.files.keys().any(|path| is_under(path, folder));
        folders
            .iter()
            .rev()
            .filter(|folder| !is_used(folder))
            .for_each(|folder| files::remove_if_empty(folder));
        folders.retain(is_used);
        (self.originals, self.folders) = (originals, folders);
    }
}

impl Change {
    /// Whether the way there is a `run`, and the way back its `undo`, rather than the other way round.
    pub(super) fn runs_forward(&self) -> bool {
        self.to.host.run.is_some() && !self.is_reversal
    }

    fn pending(&self) -> Pending {
        let doing = match self.step {
            _ if self.drift.is_some() => "",
            Step::Writing => "writing the host's files",
            Step::Running => "running its command on the host",
            Step::Starting => "starting the host's units",
            Step::Rebooting => "rebooting",
            Step::Confirming => "confirming its change to the host",
            Step::Undoing => "undoing its change to the host",
        };
        let will_reboot = self.step == Step::Rebooting;
        Pending { name: self.to.name.clone(), doing: doing.into(), will_reboot, nonce: None }
    }
}
