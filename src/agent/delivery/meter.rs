//! Tells how far a download is. Each telling is a heartbeat, so it is kept to a hundredth of the bytes.

use crate::agent::Status;
use crate::protocol::delivery::Download;
use crate::protocol::names::DeploymentName;
use crate::protocol::upgrade::BlobHash;
use std::time::Duration;
use tokio::time::Instant;

const LEAST_BYTES: u64 = 128 * 1024;
const LEAST_TIME: Duration = Duration::from_secs(2);

pub(super) struct Meter<'a> {
    status: &'a Status,
    key: (DeploymentName, BlobHash),
    download: Download,
    /// How much was done at the last telling, and when that was.
    told: Option<(u64, Instant)>,
}

impl<'a> Meter<'a> {
    pub(super) fn new(status: &'a Status, deployment: &DeploymentName, id: &BlobHash) -> Self {
        Self {
            status,
            key: (deployment.clone(), id.clone()),
            download: Download::default(),
            told: None,
        }
    }

    fn tell(&mut self) {
        self.told = Some((self.download.done, Instant::now()));
        self.status.set_download(&self.key, Some(self.download));
    }

    pub(super) fn start(&mut self, total: u64, to_go: u64) {
        self.download = Download { done: total - to_go, total };
        if to_go > 4 * LEAST_BYTES || self.told.is_some() {
            self.tell();
        }
    }

    pub(super) fn add(&mut self, bytes: usize) {
        self.download.done += bytes as u64;
        let is_due = |(done, at): (u64, Instant)| {
            self.download.done >= done + LEAST_BYTES && at.elapsed() >= LEAST_TIME
        };
        if self.told.is_some_and(is_due) {
            self.tell();
        }
    }

    pub(super) fn finish(&mut self) {
        if self.told.is_some() {
            self.tell();
        }
    }
}

impl Drop for Meter<'_> {
    fn drop(&mut self) {
        self.status.set_download(&self.key, None);
    }
}
