//! What a device remembers of one deployment across restarts: which version is wanted, which is
//! in place, and which to go back to.

use super::Release;
use super::autoscale::Scales;
use super::images::Kept;
use super::order::Stamp;
use crate::protocol::is_default;
use crate::protocol::record::Cordon;
use crate::protocol::spec::ImageRef;
use crate::sys::gather::Gather;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use vecmap::VecMap;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Wanted {
    /// No order has been seen, so whatever exists is left alone.
    #[default]
    Unknown,
    Nothing,
    Release(String),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Failure {
    pub release: String,
    pub reason: String,
}

/// Releases are named by id, so that each is stored once.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Progress {
    pub stamp: Stamp,
    pub wanted: Wanted,
    pub attempt: u32,
    /// The one whose containers are in place.
    pub active: Option<String>,
    /// The last to pass probation.
    pub good: Option<String>,
    pub failure: Option<Failure>,
    /// The exit codes of jobs that are not to run again, by instance.
    pub finished: BTreeMap<String, i32>,
    /// The boot in which a job last started. An exit in an earlier one may be the shutdown's doing.
    pub boot: String,
    /// Those of the good release before this one, kept for an operator who goes back.
    pub spare_images: BTreeSet<ImageRef>,
    /// The one whose images are pulled ahead of its wave.
    #[serde(skip_serializing_if = "is_default")]
    pub ahead: Option<String>,
    /// When the version that last took its place was applied.
    #[serde(skip_serializing_if = "is_default")]
    pub placed: u64,
    /// The record has it too, but may be lost when this is not.
    #[serde(skip_serializing_if = "is_default")]
    pub cordon: Cordon,
    #[serde(skip_serializing_if = "is_default")]
    pub cordoned_at: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub scales: Scales,
    /// The image that is to be checked before the failure is held against its release.
    #[serde(skip_serializing_if = "is_default")]
    pub unconfirmed: Option<ImageRef>,
    /// The wanted version's first crash since it passed its probation.
    #[serde(skip_serializing_if = "is_default")]
    pub late_crash: Option<String>,
    /// A digest of the DNS settings that the running containers have.
    #[serde(skip_serializing_if = "is_default")]
    pub resolver: String,
    /// Each container's place in a subnet, by `CONTAINER.REPLICA.NETWORK`.
    #[serde(skip_serializing_if = "is_default")]
    pub slots: VecMap<String, u32>,
    /// It has never had a container here, so it can do without podman.
    #[serde(skip_serializing_if = "is_default")]
    pub is_host_only: bool,
    /// The number of the applier's first note that is still to be heard.
    #[serde(skip_serializing_if = "is_default")]
    pub host_heard: u64,
    /// The digest of a `[host]` that was undone, and why. Only a new order has it tried again.
    #[serde(skip_serializing_if = "is_default")]
    pub host_failure: Option<(String, String)>,
    pub releases: Vec<Arc<Release>>,
}

fn images(release: &Release) -> impl Iterator<Item = ImageRef> {
    release.logins().map(|(image, _)| image)
}

impl Progress {
    pub(super) fn release(&self, id: Option<&String>) -> Option<&Arc<Release>> {
        self.releases.iter().find(|release| Some(&release.id) == id)
    }

    pub(super) fn wanted_id(&self) -> Option<&String> {
        match &self.wanted {
            Wanted::Release(id) => Some(id),
            _ => None,
        }
    }

    /// Why the wanted release failed, if it has.
    pub(super) fn wanted_failure(&self) -> Option<&str> {
        let failure =
            self.failure.as_ref().filter(|failure| Some(&failure.release) == self.wanted_id());
        failure.map(|failure| failure.reason.as_str())
    }

    /// The release to get in place: the wanted one, unless a failure calls for the good one.
    pub(super) fn target(&self) -> Option<&String> {
        self.good.as_ref().filter(|_| self.must_go_back()).or(self.wanted_id())
    }

    pub(super) fn must_go_back(&self) -> bool {
        let failed = self.failure.as_ref().map(|failure| &failure.release);
        failed.is_some() && (failed == self.wanted_id() || failed == self.active.as_ref())
    }

    pub(super) fn is_on_probation(&self) -> bool {
        self.active.is_some() && self.active != self.good
    }

    /// Tells whether that is news.
    pub(super) fn want(&mut self, release: &Arc<Release>, attempt: u32) -> bool {
        if self.wanted_id() == Some(&release.id) && self.attempt == attempt {
            return false;
        }
        (self.wanted, self.attempt) = (Wanted::Release(release.id.clone()), attempt);
        self.keep(release);
        self.failure.take_if(|failure| failure.release == release.id);
        self.finished.retain(|_, code| *code == 0);
        self.forget_unused();
        true
    }

    /// Gives up a version that is still on its way, and tells whether there was one.
    pub(super) fn stay(&mut self) -> bool {
        let is_coming = self.wanted_id().is_some_and(|id| Some(id) != self.active.as_ref())
            && self.wanted_failure().is_none();
        if is_coming {
            self.wanted = self.active.clone().map_or(Wanted::Unknown, Wanted::Release);
            self.forget_unused();
        }
        is_coming
    }

    /// Tells whether that is news.
    pub(super) fn look_ahead(&mut self, release: Option<&Arc<Release>>) -> bool {
        let id = release.map(|release| release.id.clone());
        let is_news = std::mem::replace(&mut self.ahead, id) != self.ahead;
        release.into_iter().for_each(|release| self.keep(release));
        self.forget_unused();
        is_news
    }

    fn keep(&mut self, release: &Arc<Release>) {
        if self.release(Some(&release.id)).is_none() {
            self.releases.push(release.clone());
        }
    }

    pub(super) fn pass(&mut self) {
        if let Some(previous) = self.release(self.good.as_ref()) {
            let current: BTreeSet<_> =
                self.release(self.active.as_ref()).into_iter().flat_map(|r| images(r)).gather();
            let replaced: BTreeSet<_> =
                images(previous).filter(|image| !current.contains(image)).gather();
            if !replaced.is_empty() {
                self.spare_images = replaced;
            }
        }
        self.good = self.active.clone();
        self.failure.take_if(|failure| Some(&failure.release) == self.good.as_ref());
        self.forget_unused();
    }

    pub(super) fn forget_unused(&mut self) {
        self.unconfirmed.take_if(|_| self.failure.is_none());
        let used =
            [self.wanted_id().cloned(), self.active.clone(), self.good.clone(), self.ahead.clone()];
        self.releases.retain(|release| used.iter().flatten().any(|id| *id == release.id));
    }

    /// What must not be pruned.
    pub(super) fn images(&self) -> Kept {
        let mut kept = Kept { spare: self.spare_images.clone(), ..Kept::default() };
        for release in &self.releases {
            let id = Some(&release.id);
            let has_failed = self.failure.as_ref().map(|failure| &failure.release) == id
                && self.unconfirmed.is_none();
            match has_failed && id != self.active.as_ref() {
                true => kept.spare.extend(images(release)),
                false => kept.needed.extend(release.logins()),
            }
        }
        kept
    }

    pub(super) fn redact(&self, text: String) -> String {
        super::release::redact(&self.releases, text)
    }
}
