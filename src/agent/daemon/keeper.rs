//! Writes the state folder again if it is deleted or damaged under a running agent, which would
//! otherwise show only at the next boot, perhaps offline.

use crate::agent::Status;
use crate::agent::store::{Folder, Store};
use crate::config::{Config, enroll};
use crate::protocol::condition::Code;
use crate::protocol::event::Level;
use crate::sys::alarm::{self, Alarm};
use crate::sys::task;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::time::sleep;
use vecmap::VecMap;

/// For a removal or a copy to finish.
pub(super) const SETTLE: Duration = Duration::from_millis(500);
const RETRY: Duration = Duration::from_secs(15);

/// A folder that remembers what it has read and written.
pub(super) struct Mirrored {
    folder: Folder,
    /// Locked during each write.
    files: Mutex<VecMap<String, Vec<u8>>>,
}

impl Store for Mirrored {
    fn names(&self) -> io::Result<Vec<String>> {
        self.folder.names()
    }

    fn read(&self, name: &str) -> io::Result<Option<Vec<u8>>> {
        let read = self.folder.read(name)?;
        task::lock(&self.files).extend(read.clone().map(|bytes| (name.into(), bytes)));
        Ok(read)
    }

    fn write(&self, name: &str, bytes: &[u8]) -> io::Result<()> {
        let mut files = task::lock(&self.files);
        self.folder.write(name, bytes).map(|()| drop(files.insert(name.into(), bytes.into())))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        let mut files = task::lock(&self.files);
        files.remove(name);
        self.folder.remove(name)
    }
}

impl Mirrored {
    fn new(path: PathBuf) -> Arc<Self> {
        Arc::new(Self { folder: Folder(path), files: Mutex::default() })
    }

    /// Tells whether `to` lacked anything.
    fn copy_to(&self, to: &Folder) -> io::Result<bool> {
        let (files, mut lacked) = (task::lock(&self.files), false);
        for (name, bytes) in files.iter() {
            if to.read(name).ok().flatten().as_ref() != Some(bytes) {
                to.write(name, bytes)?;
                lacked = true;
            }
        }
        Ok(lacked)
    }

    /// A save may have made the folder again since, but not every file in it.
    fn was_deleted(&self) -> bool {
        let Folder(folder) = &self.folder;
        !folder.exists() || task::lock(&self.files).keys().any(|name| !folder.join(name).exists())
    }

    fn read_all(&self) {
        self.names().into_iter().flatten().for_each(|name| drop(self.read(&name)));
    }
}

#[derive(Clone)]
pub(super) struct Keeper {
    pub state: Arc<Mirrored>,
    /// What enrolment left. `enroll --again` moves that, so it comes back only along with the state.
    identity: Arc<Mirrored>,
}

/// The state folder and the stash, under the system unit. Its sandbox lets the agent write in the
/// first but not make it, so a deleted one comes back by way of the second and a restart.
fn sandbox() -> Option<(PathBuf, PathBuf)> {
    let folder = |name| std::env::var_os(name).map(PathBuf::from);
    Some((folder("STATE_DIRECTORY")?, folder("RUNTIME_DIRECTORY")?.join("state")))
}

/// Takes back what the run before this one stashed.
pub(super) fn unstash() -> io::Result<()> {
    let Some((state, stash)) = sandbox().filter(|(_, stash)| stash.exists()) else { return Ok(()) };
    for name in Folder(stash.clone()).names()? {
        let stashed = Mirrored::new(stash.join(&name));
        stashed.read_all();
        stashed.copy_to(&Folder(state.join(name)))?;
    }
    std::fs::remove_dir_all(stash)
}

impl Keeper {
    pub(super) fn new(config: &Config) -> Self {
        Self {
            state: Mirrored::new(config.own_state_dir()),
            identity: Mirrored::new(enroll::folder(&config.state_dir, &config.device_id)),
        }
    }

    fn restore(&self) -> io::Result<bool> {
        let Self { state, identity } = self;
        let is_gone = |folder: &Path| state.folder.0.starts_with(folder) && !folder.exists();
        if let Some((_, stash)) = sandbox().filter(|(folder, _)| is_gone(folder)) {
            for one in [state, identity] {
                one.copy_to(&Folder(stash.join(one.folder.0.file_name().unwrap_or_default())))?;
            }
            rustix::process::kill_process(
                rustix::process::getpid(),
                rustix::process::Signal::TERM,
            )?;
            return Ok(true);
        }
        if state.was_deleted() && !identity.folder.0.exists() {
            identity.copy_to(&identity.folder)?;
        }
        identity.read_all();
        state.copy_to(&state.folder)
    }

    pub(super) async fn run(self, status: Status) {
        let mut has_failed = false;
        loop {
            let alarm = alarm::on_paths(&[&self.state.folder.0]).and_then(Alarm::new).ok();
            status.stir_state_folder();
            let keeper = self.clone();
            let outcome = task::blocking(move || keeper.restore()).await;
            if let Ok(true) = outcome {
                let message = format!(
                    "{} was lost or damaged, and is written again",
                    self.state.folder.0.display()
                );
                status.event(Level::Warning, "state-repaired", message);
            }
            if std::mem::replace(&mut has_failed, outcome.is_err()) || has_failed {
                status.set(
                    Code::StateUnwritable,
                    outcome.err().map(|error| format!("can't save in {error}")),
                );
            }
            match alarm.filter(|_| !has_failed) {
                Some(alarm) => {
                    alarm.rung().await;
                    sleep(SETTLE).await;
                }
                None => sleep(RETRY).await,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::fs;

    #[test]
    fn the_identity_comes_back_with_the_state_even_if_a_save_came_first_but_never_alone() {
        let dir = tempfile::tempdir().unwrap();
        let root = dir.path().join("state");
        let [state, identity] = ["own", "enrolled"].map(|name| Mirrored::new(root.join(name)));
        let keeper = Keeper { state, identity };
        keeper.state.write("plan.json", b"plan").unwrap();
        keeper.identity.write("key.pem", b"key").unwrap();

        fs::remove_dir_all(&root).unwrap();
        keeper.state.write("images.json", b"images").unwrap();
        assert!(keeper.restore().unwrap());
        assert_eq!(fs::read(root.join("own/plan.json")).unwrap(), b"plan");
        assert_eq!(fs::read(root.join("enrolled/key.pem")).unwrap(), b"key");

        fs::rename(root.join("enrolled"), root.join("aside")).unwrap();
        assert!(!keeper.restore().unwrap());
        assert!(!root.join("enrolled").exists());
    }
}
