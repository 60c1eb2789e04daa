//! Keeps what the hub has read from its files current, and knows which it can't.

use crate::config::Stamp;
use crate::sys::task::{Task, lock};
use anyhow::Result;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::sync::watch;
use tokio::time::sleep;

/// How long to wait before reading a file that has changed, since half of a file can be valid too.
const SETTLE: Duration = Duration::from_millis(250);

/// Why each file that has changed is not in force.
#[derive(Clone, Default)]
pub(super) struct Files(Arc<Mutex<BTreeMap<PathBuf, String>>>);

impl Files {
    /// What `read` makes of some files. After a bad edit the old value stays.
    pub(super) fn follow<T: Send + Sync + 'static>(
        &self,
        files: Vec<PathBuf>,
        mut read: impl FnMut(&[&Path]) -> Result<T> + Send + 'static,
    ) -> Result<(watch::Receiver<T>, Task)> {
        let mut stamp = Stamp::of(&files);
        let (sender, receiver) =
            watch::channel(read(&files.iter().map(PathBuf::as_path).collect::<Vec<_>>())?);
        let faults = self.0.clone();
        let reloads = Task::spawn(async move {
            let files: Vec<&Path> = files.iter().map(PathBuf::as_path).collect();
            loop {
                stamp.outdated(&files).await;
                sleep(SETTLE).await;
                stamp = Stamp::of(&files);
                match read(&files) {
                    Ok(value) => {
                        sender.send_replace(value);
                        lock(&faults).remove(files[0]);
                        tracing::info!("applied {}", files[0].display());
                    }
                    Err(error) => {
                        let fault = format!("keeping the old settings: {error:#}");
                        tracing::warn!("{fault}");
                        lock(&faults).insert(files[0].into(), fault);
                    }
                }
            }
        });
        Ok((receiver, reloads))
    }

    pub(super) fn faults(&self) -> Vec<String> {
        lock(&self.0).values().cloned().collect()
    }
}
