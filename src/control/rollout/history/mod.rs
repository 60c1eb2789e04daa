//! A deployment's past versions, for `rollout history` and `rollout undo`. It is written after the
//! plan, and each write mends what an interrupted one left out.

mod parts;

pub use parts::read;
pub(crate) use parts::update;

use crate::control::error::StoreError;
use crate::control::store::bucket::Bucket;
use crate::protocol::FORMAT;
use crate::protocol::keys::Key;
use crate::protocol::names::{DeploymentName, DeviceId};
use crate::protocol::plan::Entry;
use crate::protocol::spec::SpecHash;
use crate::protocol::stored::Stored;
use parts::{Combined, fleets_part, leniently};
use serde::{Deserialize, Serialize};
use std::time::SystemTime;

const KEPT: usize = 10;
/// The reason for a halt that an operator asked for. The format has no other way to mark one.
pub(crate) const BY_HAND: &str = "undone by hand";
/// Starts the cause of a revision that went back to an earlier one, for the same reason.
pub(crate) const UNDO: &str = "undo to";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct History {
    pub v: u32,
    /// Oldest first.
    pub revisions: Vec<Revision>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Revision {
    pub number: u32,
    /// Without its rollout.
    pub entry: Entry,
    /// The command that made it.
    pub cause: String,
    /// The holder of the signing key.
    pub by: Option<DeviceId>,
    pub outcome: Outcome,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    /// It is staged or under way, or another version replaced it before its rollout ended.
    Begun,
    Applied,
    Halted(String),
}

impl Default for History {
    fn default() -> Self {
        Self { v: FORMAT, revisions: Vec::new() }
    }
}

impl Stored for History {
    const MAX_BYTES: usize = 256 * 1024;
}

/// The version that a halt would bring back: the stable one during a rollout, and else the entry's own.
pub(crate) fn proven(entry: &Entry) -> Option<&Entry> {
    if entry.rollout.is_some() { entry.stable() } else { Some(entry) }
}

impl History {
    pub fn find(&self, entry: &Entry) -> Option<usize> {
        self.revisions.iter().rposition(|revision| revision.entry.since() == entry.since())
    }

    pub(crate) fn may_be_trimmed(&self) -> bool {
        self.revisions.len() >= KEPT
    }

    /// The latest version before `current` that was applied to every device and differs from it.
    pub fn before(&self, current: &Entry) -> Option<&Revision> {
        let earlier = &self.revisions[..self.find(current).unwrap_or(self.revisions.len())];
        earlier.iter().rfind(|Revision { entry, outcome, .. }| {
            *outcome == Outcome::Applied
                && (&entry.spec, &entry.selector) != (&current.spec, &current.selector)
        })
    }

    /// Why the latest rollout was halted, if it was and `current` is no later.
    pub fn last_halt(&self, current: &Entry) -> Option<&str> {
        match self.revisions.last()? {
            Revision { entry, outcome: Outcome::Halted(reason), .. }
                if entry.since() >= current.since() =>
            {
                Some(reason)
            }
            _ => None,
        }
    }

    pub fn changed_only_secrets(&self, current: &Entry) -> bool {
        let own = self.find(current).unwrap_or(0);
        // A secret that is set without waves adds no revision, so the entry can be newer than its
        // own revision.
        let [mut earlier, mut later] =
            [&self.revisions[..own], &self.revisions[own..]].map(|part| part.iter());
        let last = later
            .next()
            .filter(|one| !one.entry.is_same_version(current))
            .or_else(|| earlier.rfind(|one| one.outcome == Outcome::Applied));
        last.is_some_and(|Revision { entry, .. }| {
            entry.spec == current.spec && entry.secrets != current.secrets
        })
    }

    fn push(&mut self, entry: &Entry, cause: &str, by: Option<&DeviceId>) {
        let number = self.revisions.last().map_or(1, |last| last.number.saturating_add(1));
        let outcome = if entry.rollout.is_some() { Outcome::Begun } else { Outcome::Applied };
        let entry = Entry { rollout: None, ..entry.clone() };
        self.revisions.push(Revision {
            number,
            entry,
            cause: cause.into(),
            by: by.cloned(),
            outcome,
        });
    }

    fn add(&mut self, before: Option<&Entry>, after: &Entry, cause: &str, by: Option<&DeviceId>) {
        let proven = before.and_then(proven);
        if let Some(proven) = proven {
            match self.find(proven) {
                Some(index) => self.revisions[index].outcome = Outcome::Applied,
                None => self.push(proven, "", None),
            }
        }
        match proven
            .filter(|proven| proven.is_same_version(after))
            .and_then(|proven| self.find(proven))
        {
            Some(index) => self.revisions[index].entry = after.clone(),
            None if self.find(after).is_none() => self.push(after, cause, by),
            None => {}
        }
        self.trim();
    }

    /// Adds a revision from another operator's part, or what that knows of how one ended.
    fn take_in(&mut self, other: Revision) {
        // Applying a version again gives its revision the new entry.
        let is_same = |own: &&mut Revision| {
            own.number == other.number
                && (own.entry.since() == other.entry.since()
                    || own.entry.is_same_version(&other.entry))
        };
        match self.revisions.iter_mut().find(is_same) {
            Some(own) => {
                own.by = own.by.take().or(other.by);
                if own.entry.since() < other.entry.since() {
                    own.entry = other.entry;
                }
                if own.outcome == Outcome::Begun {
                    own.outcome = other.outcome;
                }
            }
            None => {
                let order = |one: &Revision| (one.number, one.entry.since());
                let at = self.revisions.partition_point(|own| order(own) < order(&other));
                self.revisions.insert(at, other);
            }
        }
    }

    /// A run of failures must not push out the versions that can be gone back to.
    fn trim(&mut self) {
        while self.revisions.len() > KEPT {
            let failed = self.revisions[..KEPT / 2]
                .iter()
                .position(|revision| revision.outcome != Outcome::Applied);
            self.revisions.remove(failed.unwrap_or(0));
        }
    }

    pub fn references(&self) -> impl Iterator<Item = Key> {
        self.revisions.iter().map(|revision| Key::Spec(revision.entry.spec.clone()))
    }
}

pub async fn record(
    bucket: &Bucket,
    name: &DeploymentName,
    before: Option<&Entry>,
    after: &Entry,
    cause: &str,
) -> Result<(), StoreError> {
    let by = bucket.author().await?;
    update(bucket, name, before.is_none(), |history| history.add(before, after, cause, by.as_ref()))
        .await
}

/// A rollout that failed, with nothing applied since.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Halt {
    pub reason: String,
    pub spec: SpecHash,
    /// By the server's clock.
    pub at: SystemTime,
}

/// How the last rollout of `current` failed, if it did. A history that can't be read tells nothing.
pub(crate) async fn failure(
    bucket: &Bucket,
    name: &DeploymentName,
    current: &Entry,
) -> Result<Option<Halt>, StoreError> {
    // Only a rollout sets it.
    if current.since == 0 {
        return Ok(None);
    }
    let fleets = leniently(fleets_part(bucket, name).await)?;
    let Combined { whole, written, .. } = Combined::read(bucket, name, fleets).await?;
    let halted = whole.last_halt(current).filter(|reason| *reason != BY_HAND);
    let (Some(reason), Some(last), Some(at)) = (halted, whole.revisions.last(), written) else {
        return Ok(None);
    };
    Ok(Some(Halt { reason: reason.into(), spec: last.entry.spec.clone(), at }))
}

/// Notes that `current` was applied again after a halt, which closes the matter.
pub(crate) async fn reaffirm(
    bucket: &Bucket,
    name: &DeploymentName,
    current: &Entry,
    cause: &str,
) -> Result<(), StoreError> {
    let by = bucket.author().await?;
    let add = |history: &mut History| {
        if history.last_halt(current).is_some() {
            history.push(current, cause, by.as_ref());
            history.trim();
        }
    };
    update(bucket, name, false, add).await
}

pub(super) async fn conclude(
    bucket: &Bucket,
    name: &DeploymentName,
    id: u64,
    outcome: Outcome,
) -> Result<(), StoreError> {
    let mark = |history: &mut History| {
        for revision in history.revisions.iter_mut().filter(|one| one.entry.since() == id) {
            revision.outcome = outcome.clone();
        }
    };
    update(bucket, name, false, mark).await
}
