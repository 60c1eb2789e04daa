//! The logs that outlive a container: the last lines of the one that died last, which stay on the device,
//! and all lines of a deployment with `keep_logs`, which go to the server.

use super::Shared;
use super::workload::Workload;
use crate::agent::log_keeper::{LogKeeper, Runs};
use crate::agent::runtime::{InstanceId, Runtime};
use crate::protocol::names::DeploymentName;
use crate::sys::task::{self, Task, lock};
use crate::sys::{atomic, clock, text};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;
use tokio::sync::watch;

const LAST_WORDS_BYTES: usize = 32 * 1024;
/// Of containers that are gone, and whose logs the server has yet to take.
const MAX_DRAINING: usize = 16;

impl<R: Runtime> Shared<R> {
    /// It has a file for each of the deployment's containers that has died.
    pub(super) fn last_words(&self, name: &DeploymentName) -> PathBuf {
        self.config.borrow().own_state_dir().join("previous").join(name.as_str())
    }

    pub(super) async fn keep_last_words(&self, id: &InstanceId, how: String, output: String) {
        let folder = self.last_words(&id.deployment);
        let path = folder.join(format!("{}.{}", id.container, id.replica));
        let mut words = text::ending(&output, LAST_WORDS_BYTES);
        words.extend((!words.is_empty() && !words.ends_with('\n')).then_some('\n'));
        words += &format!("fleet-agent: {how}, at {}\n", clock::rfc3339(SystemTime::now()));
        let write = move || {
            atomic::private_folder(&folder)
                .and_then(|()| atomic::write(&path, words.as_bytes(), atomic::PRIVATE))
        };
        // On a full disk, the workload's reason still has the very last lines.
        let _ = task::blocking(write).await;
    }

    pub(super) fn forget_last_words(&self, name: &DeploymentName) {
        let _ = std::fs::remove_dir_all(self.last_words(name));
    }
}

/// A task for each container of a deployment whose log is kept.
#[derive(Default)]
pub(super) struct KeptLogs(Vec<(InstanceId, watch::Sender<Runs>, Task)>);

impl KeptLogs {
    pub(super) fn keep_to<R: Runtime>(&mut self, shared: &Arc<Shared<R>>, workload: &Workload) {
        let wanted = workload.kept_logs();
        for (id, _, task) in
            self.0.extract_if(.., |(id, ..)| wanted.iter().all(|(other, _)| other != id))
        {
            // podman goes on with a log that is open, also of a container that has been removed.
            if !workload.runs(&id) {
                let mut draining = lock(&shared.draining);
                draining.retain(|task| !task.has_ended());
                if draining.len() == MAX_DRAINING {
                    draining.remove(0);
                }
                draining.push(task);
            }
        }
        for (id, runs) in wanted {
            if let Some((_, known, _)) = self.0.iter().find(|(other, ..)| *other == id) {
                known.send_if_modified(|known| std::mem::replace(known, runs) != runs);
                continue;
            }
            let ((sender, runs), shared, own) = (watch::channel(runs), shared.clone(), id.clone());
            let task = Task::spawn(async move {
                let connection = shared.host.connection.clone();
                LogKeeper::new(own, shared.config.clone(), shared.status.clone(), connection, runs)
                    .run(&shared.runtime)
                    .await
            });
            self.0.push((id, sender, task));
        }
    }
}
