//! Notices a changed config, and refuses one that is broken.
//!
//! The files' metadata decides. inotify says when to look, and a slow poll covers the mounts on
//! which that sees nothing.

use crate::agent::Status;
use crate::config::document::Problems;
use crate::config::{Config, Source, Stamp};
use crate::protocol::condition::Code;
use crate::protocol::event::Level;
use crate::sys::alarm::{self, Alarm};
use std::time::Duration;
use tokio::time::{sleep, timeout};

const POLL: Duration = Duration::from_secs(2);
const SLOW_POLL: Duration = Duration::from_secs(30);

/// A change must rest this long, since half of a file can be valid too.
const SETTLE: Duration = Duration::from_millis(250);

pub(super) struct Reloader {
    source: Source,
    status: Status,
    /// The files as they were when last accepted.
    accepted: Stamp,
}

impl Reloader {
    pub(super) fn start(source: Source, status: Status) -> Result<(Self, Config), Problems> {
        let accepted = source.stamp();
        let config = source.load()?;
        Ok((Self { source, status, accepted }, config))
    }

    /// Resolves when the files are worth reading again.
    pub(super) async fn due(&self) {
        loop {
            let alarm = alarm::on_paths(&self.source.watched()).and_then(Alarm::new).ok();
            // What a refused edit lacked may be a certificate that is about to be copied in.
            let refused = self.status.state().conditions.contains_key(&Code::ConfigInvalid);
            match alarm.filter(|_| !refused) {
                Some(alarm) => {
                    while self.source.stamp() == self.accepted
                        && timeout(SLOW_POLL, alarm.rung()).await.is_err()
                    {}
                }
                None => sleep(POLL).await,
            }
            let seen = self.source.stamp();
            sleep(SETTLE).await;
            if (seen != self.accepted || refused) && self.source.stamp() == seen {
                return;
            }
        }
    }

    /// The new config, if it is valid and differs from `current`.
    pub(super) fn reload(&mut self, current: &Config) -> Option<Config> {
        let stamp = self.source.stamp();
        let access = |config: &Config| config.tunnel.as_ref().map(|tunnel| tunnel.access.clone());
        // New connection settings must be usable, or the edit would cut the device off.
        let loaded = self.source.load().and_then(|new| {
            match new.nats == current.nats && access(&new) == access(current) {
                true => Ok(new),
                false => self.source.load_with_files(),
            }
        });
        let new = match loaded {
            Ok(new) => new,
            Err(problems) => {
                let problems = problems.to_string().replace('\n', "; ");
                self.status
                    .set(Code::ConfigInvalid, Some(format!("keeping the old config: {problems}")));
                return None;
            }
        };
        self.accepted = stamp;
        self.status.set(Code::ConfigInvalid, None);
        if new == *current {
            return None;
        }
        let message = format!("applied {}", self.source.path().display());
        self.status.event(Level::Info, "config-reloaded", message);
        Some(new)
    }
}
