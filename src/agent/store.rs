//! What a device remembers across restarts.
//!
//! Each document is kept twice, with a checksum: a worn card can return damaged what was written
//! and synced long before.

use super::Status;
use crate::protocol::condition::Code;
use crate::protocol::event::Level;
use crate::sys::gather::Gather;
use crate::sys::{atomic, digest, task, text};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

/// Rises only when an older agent would misread the files.
const VERSION: u32 = 1;
/// In the order that they are written and read, so the first is never the older.
pub(super) const COPIES: [&str; 2] = [".json", ".copy"];
const MAX_FILE_BYTES: u64 = 32 << 20;

/// Named files. The calls may block.
pub trait Store: Send + Sync {
    fn names(&self) -> io::Result<Vec<String>>;
    fn read(&self, name: &str) -> io::Result<Option<Vec<u8>>>;
    /// Whole or not at all, even across a power cut.
    fn write(&self, name: &str, bytes: &[u8]) -> io::Result<()>;
    fn remove(&self, name: &str) -> io::Result<()>;
}

/// A folder, made at the first write.
pub struct Folder(pub PathBuf);

impl Folder {
    /// A document, without the repair that [`Documents::load`] may make.
    pub(super) fn peek<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        COPIES.iter().find_map(|end| unseal(&self.read(&format!("{name}{end}")).ok()??).ok())
    }

    /// Names the folder in an error, and takes an absence for nothing.
    fn found<T>(&self, outcome: io::Result<T>) -> io::Result<Option<T>> {
        match outcome {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            outcome => outcome.map(Some).map_err(|error| self.located(&error)),
        }
    }

    fn located(&self, error: &io::Error) -> io::Error {
        io::Error::other(format!("{}: {error}", self.0.display()))
    }
}

impl Store for Folder {
    fn names(&self) -> io::Result<Vec<String>> {
        let entries = self.found(fs::read_dir(&self.0))?.into_iter().flatten().flatten();
        Ok(entries.filter_map(|entry| entry.file_name().into_string().ok()).collect())
    }

    fn read(&self, name: &str) -> io::Result<Option<Vec<u8>>> {
        let file = File::open(self.0.join(name));
        self.found(file.and_then(|file| text::read_limited(file, MAX_FILE_BYTES)))
    }

    fn write(&self, name: &str, bytes: &[u8]) -> io::Result<()> {
        atomic::private_folder(&self.0)
            .and_then(|()| atomic::write(&self.0.join(name), bytes, atomic::PRIVATE))
            .map_err(|error| self.located(&error))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        self.found(fs::remove_file(self.0.join(name))).map(drop)
    }
}

#[derive(Serialize, Deserialize)]
struct Envelope<'a> {
    v: u32,
    sha256: String,
    #[serde(borrow)]
    state: &'a RawValue,
}

pub fn seal(state: &impl Serialize) -> io::Result<Vec<u8>> {
    let state = serde_json::value::to_raw_value(state)?;
    let sha256 = digest::sha256(state.get().as_bytes());
    Ok(serde_json::to_vec(&Envelope { v: VERSION, sha256, state: &state })?)
}

pub fn unseal<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, &'static str> {
    let Envelope { v, sha256, state } = serde_json::from_slice(bytes).map_err(|_| "is damaged")?;
    if sha256 != digest::sha256(state.get().as_bytes()) {
        return Err("is damaged");
    }
    let read = serde_json::from_slice(state.get().as_bytes()).ok().filter(|_| v <= VERSION);
    read.ok_or("was written by a newer agent")
}

/// Documents in a [`Store`], and the conditions that say when those fail.
pub struct Documents {
    store: Arc<dyn Store>,
    status: Status,
    /// Held by the thread that writes, since a write goes on when its caller is cancelled.
    turn: Arc<tokio::sync::Mutex<()>>,
    problems: Mutex<BTreeMap<(Code, String), String>>,
}

impl Documents {
    pub fn new(store: Arc<dyn Store>, status: Status) -> Self {
        Self { store, status, turn: Arc::default(), problems: Mutex::default() }
    }

    pub fn names(&self) -> BTreeSet<String> {
        let files = self.store.names().unwrap_or_default();
        let stem =
            |file: &String| COPIES.iter().find_map(|end| file.strip_suffix(end)).map(Into::into);
        files.iter().filter_map(stem).gather()
    }

    /// The first sound copy, which then replaces the other if they differ.
    pub fn load<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        let copies =
            COPIES.map(|end| format!("{name}{end}")).map(|file| (self.store.read(&file), file));
        let mut problem = None;
        for (read, file) in &copies {
            let bytes = match read {
                Ok(Some(bytes)) => bytes,
                Ok(None) => continue,
                Err(error) => {
                    problem = Some(format!("can't read {file} in {error}"));
                    continue;
                }
            };
            match unseal(bytes) {
                Err(cause) => problem = Some(format!("{file} {cause}")),
                Ok(state) => {
                    let differs =
                        |read: &io::Result<_>| !matches!(read, Ok(Some(other)) if other == bytes);
                    for (_, other) in copies.iter().filter(|(read, _)| differs(read)) {
                        // The next save tries again, and reports a failure.
                        let _ = self.store.write(other, bytes);
                    }
                    if let Some(problem) = problem {
                        self.status.event(
                            Level::Warning,
                            "state-repaired",
                            format!("{problem}; using its copy"),
                        );
                    }
                    return Some(state);
                }
            }
        }
        let advice =
            |problem| format!("{problem}; what runs is left alone until the plan is read again");
        self.report(Code::StateUnreadable, name, problem.map(advice));
        None
    }

    /// Tells whether it worked.
    pub async fn save(&self, name: &str, state: &impl Serialize) -> bool {
        let (store, stem, sealed) = (self.store.clone(), name.to_owned(), seal(state));
        let write = move || {
            let bytes = sealed?;
            COPIES.iter().try_for_each(|end| store.write(&format!("{stem}{end}"), &bytes))
        };
        self.change(name, write).await
    }

    /// Tells whether it worked.
    pub async fn remove(&self, name: &str) -> bool {
        let (store, stem) = (self.store.clone(), name.to_owned());
        let remove =
            move || COPIES.iter().rev().try_for_each(|end| store.remove(&format!("{stem}{end}")));
        self.change(name, remove).await
    }

    async fn change(
        &self,
        name: &str,
        work: impl FnOnce() -> io::Result<()> + Send + 'static,
    ) -> bool {
        let turn = self.turn.clone().lock_owned().await;
        let outcome = task::blocking(move || {
            let _turn = turn;
            work()
        });
        let outcome = outcome.await;
        if outcome.is_ok() {
            self.report(Code::StateUnreadable, name, None);
        }
        let problem = outcome.as_ref().err().map(|error| format!("can't save in {error}"));
        self.report(Code::StateUnwritable, name, problem);
        outcome.is_ok()
    }

    fn report(&self, code: Code, name: &str, problem: Option<String>) {
        let mut problems = task::lock(&self.problems);
        match problem {
            Some(problem) => problems.insert((code, name.into()), problem),
            None => problems.remove(&(code, name.into())),
        };
        let first = problems.iter().find(|((kind, _), _)| *kind == code);
        self.status.set(code, first.map(|(_, problem)| problem.clone()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn one_sound_copy_repairs_the_other_and_none_is_a_condition() {
        let (dir, status) = (tempfile::tempdir().unwrap(), Status::default());
        let documents = Documents::new(Arc::new(Folder(dir.path().into())), status.clone());
        let [first, second] = ["a.json", "a.copy"].map(|name| dir.path().join(name));
        assert!(documents.save("a", &[1234]).await);
        let sound = fs::read_to_string(&first).unwrap();

        fs::write(&first, sound.replace("[1234]", "[1235]")).unwrap();
        assert_eq!(documents.load("a"), Some([1234]));
        assert_eq!(fs::read_to_string(&first).unwrap(), sound);
        assert!(status.state().conditions.is_empty());

        fs::write(&first, "").unwrap();
        fs::write(&second, sound.replace("\"v\":1", "\"v\":2")).unwrap();
        assert_eq!(documents.load::<[u32; 1]>("a"), None);
        assert!(status.state().conditions[&Code::StateUnreadable].contains("newer agent"));
        assert!(documents.save("a", &[5]).await);
        assert!(status.state().conditions.is_empty());
    }
}
