//! The entries for the audit trail that the server has yet to store.

use crate::protocol::audit::AuditEntry;
use crate::protocol::names::{DeploymentName, DeviceId};
use crate::protocol::spec::SpecHash;
use crate::sys::task::lock;
use std::collections::VecDeque;
use std::sync::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

/// The oldest make room, and leave a gap in the count.
const MAX_WAITING: usize = 256;
/// From here on scoped operators' commands are refused, so that they can't push their own out.
const CROWDED: usize = 32;

/// Authors that are remembered after a later change, since a workload may lag behind the plan.
const PAST_AUTHORS: usize = 32;

/// A change to a deployment, and whose key signed it.
#[derive(Clone, PartialEq)]
pub(super) struct Author {
    pub deployment: DeploymentName,
    pub change: u64,
    /// None if it takes the deployment off this device.
    pub spec: Option<SpecHash>,
    /// None if it is the device's labels that do so.
    pub signer: Option<DeviceId>,
}

#[derive(Default)]
pub(super) struct Outbox {
    inner: Mutex<Inner>,
    pub news: Notify,
}

#[derive(Default)]
struct Inner {
    waiting: VecDeque<(Instant, AuditEntry)>,
    count: u64,
    /// The latest last.
    authors: Vec<Author>,
    record_signer: Option<DeviceId>,
}

impl Outbox {
    pub(super) fn record(&self, entry: AuditEntry) {
        let mut inner = lock(&self.inner);
        if inner.waiting.len() == MAX_WAITING {
            inner.waiting.pop_front();
        }
        inner.count += 1;
        let entry = AuditEntry { n: inner.count, ..entry };
        inner.waiting.push_back((Instant::now(), entry));
        self.news.notify_one();
    }

    /// It also has another try made at once, since the last may have been long ago.
    pub(super) fn is_crowded(&self) -> bool {
        self.news.notify_one();
        lock(&self.inner).waiting.len() >= CROWDED
    }

    pub(super) fn note_authors(&self, current: Vec<Author>) {
        let known = &mut lock(&self.inner).authors;
        let most = current.len() + PAST_AUTHORS;
        known.retain(|old| !current.contains(old));
        known.extend(current);
        known.drain(..known.len().saturating_sub(most));
    }

    pub(super) fn note_settings(&self, keys: &str, signer: Option<DeviceId>) {
        self.record(AuditEntry::new("take settings", keys).by(signer.as_ref()).ending("ok"));
        lock(&self.inner).record_signer = signer;
    }

    /// Records those of a workload's events that tell what became of a change. `active` is the spec in place.
    pub(super) fn note_workload(
        &self,
        name: &DeploymentName,
        active: Option<&SpecHash>,
        reason: &str,
        message: &str,
    ) {
        let (action, result, detail, spec) = match reason.strip_prefix("workload-") {
            // What a script has printed may hold a secret too.
            None if let Some(result) = reason.strip_prefix("host-") => {
                ("change host", result, "", None)
            }
            Some("starting") => ("run", "started", message, active),
            Some("refused") => ("run", "refused", message, None),
            // A container's last words may hold a secret.
            Some(state @ ("failed" | "rolled-back")) => ("run", state, "", None),
            Some("removed") => ("remove", "removed", "", None),
            _ => return,
        };
        let mut entry =
            AuditEntry { deployment: name.to_string(), ..AuditEntry::new(action, detail) };
        let inner = lock(&self.inner);
        let is_meant = |one: &&Author| {
            one.deployment == *name && (spec.is_none() || spec == one.spec.as_ref())
        };
        entry = match inner.authors.iter().rfind(is_meant) {
            Some(Author { signer: None, .. }) => entry.by(inner.record_signer.as_ref()),
            Some(Author { signer, change, .. }) => {
                AuditEntry { change: *change, ..entry.by(signer.as_ref()) }
            }
            None => entry,
        };
        drop(inner);
        self.record(entry.ending(result));
    }

    /// With its age.
    pub(super) fn oldest(&self) -> Option<AuditEntry> {
        let (since, entry) = lock(&self.inner).waiting.front().cloned()?;
        Some(AuditEntry { age_ms: since.elapsed().as_millis() as u64, ..entry })
    }

    pub(super) fn forget(&self, stored: &AuditEntry) {
        lock(&self.inner).waiting.retain(|(_, waiting)| waiting.n != stored.n);
    }
}
