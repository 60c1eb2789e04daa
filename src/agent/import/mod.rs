//! Takes a file that stands in for the server. It lies in the state folder until every workload has had
//! from it what it needs, so a restart or a power cut meanwhile loses nothing.

pub(super) mod command;

use super::parcel::{Import, Parcel, path};
use super::trust::Guard;
use super::workloads::{Command, Orders};
use super::{LiveConfig, Status};
use crate::config::{Config, Stamp};
use crate::protocol::condition::HostCode;
use crate::protocol::event::Level;
use crate::protocol::workload::WorkloadState::{self, *};
use crate::sys::task::blocking;
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;
use tokio::sync::watch;

/// While there is a file, which may be one that is still being copied.
const LOOK_EVERY: Duration = Duration::from_secs(3);

pub(super) struct Intake {
    pub config: LiveConfig,
    pub status: Status,
    pub guard: Guard,
    pub orders: watch::Receiver<Orders>,
    pub imports: watch::Sender<Option<Arc<Import>>>,
}

impl Intake {
    pub(super) async fn run(mut self) -> Infallible {
        let (mut seen, mut was_spent) = (None, false);
        loop {
            let config = self.config.borrow_and_update().clone();
            let path = path(&config);
            let now = path.exists().then(|| (Stamp::of([&path]), config.clone()));
            if std::mem::replace(&mut seen, now) != seen {
                self.read(config, seen.is_some()).await;
            } else if was_spent && self.is_spent() && std::fs::remove_file(&path).is_ok() {
                continue;
            }
            // A second look gives the workloads time to save what they have taken.
            was_spent = self.is_spent();
            tokio::select! {
                () = self.status.state_folder_changed() => was_spent = false,
                () = tokio::time::sleep(LOOK_EVERY), if seen.is_some() => {}
            }
        }
    }

    async fn read(&self, config: Arc<Config>, is_there: bool) {
        let (guard, record, path) =
            (self.guard.clone(), self.status.state().record.clone(), path(&config));
        let name = path.display().to_string();
        let read = blocking(move || {
            let parcel = Parcel::open(&path, &config.device_id).map_err(std::io::Error::other)?;
            let word = parcel.verify(&config, &guard, record).map_err(std::io::Error::other)?;
            Ok(Arc::new(Import { parcel, word, is_taken: false.into() }))
        });
        let read = if is_there { Some(read.await) } else { None };
        let problem = read
            .as_ref()
            .and_then(|read| read.as_ref().err())
            .map(|cause| format!("{name}: {cause}"));
        self.status.set_host(HostCode::ImportInvalid, "the file", problem);
        if let Some(Ok(import)) = &read {
            let message =
                format!("{name}, with the plan of generation {}", import.word.plan.generation);
            self.status.event(Level::Info, "imported", message);
        }
        self.imports.send_replace(read.and_then(Result::ok));
    }

    /// Whether each version that the device is to have is saved, with its images.
    fn is_spent(&self) -> bool {
        let is_taken =
            self.imports.borrow().as_ref().is_some_and(|one| one.is_taken.load(Ordering::Relaxed));
        let (orders, state) = (self.orders.borrow(), self.status.state());
        let has_all =
            |state: WorkloadState| matches!(state, Running | Done | Deferred | Staged | RolledBack);
        let mut due = orders.each.iter().filter(|(_, order)| {
            order.stage.is_some() || matches!(order.command, Command::Run { .. } | Command::Hold(_))
        });
        is_taken
            && !state.record.cordon.paused
            && due.all(|(name, order)| {
                state.workloads.get(name).is_some_and(|one| {
                    // The applier reads the signed values from the file when the change begins.
let has_host = matches!(&order.command, Command::Run { release, .. } if release.spec.host.is_some());
!(has_host && one.state == Deferred) && one.generation >= order.stamp.entry
                        && has_all(one.state)
                        && one.staged.as_ref().is_none_or(|ahead| has_all(ahead.state))
                })
            })
    }
}
