//! The entries for the audit trail that the server has yet to store.

use crate::protocol::audit::AuditEntry;
use crate::protocol::names::{DeploymentName, DeviceId};
use crate::sys::task::lock;
use std::collections::VecDeque;
use std::sync::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

/// The oldest make room, and leave a gap in the count.
const MAX_WAITING: usize = 256;
/// From here on scoped operators' commands are refused, so that they can't push their own out.
const CROWDED: usize = 32;

/// The change that a deployment is at, and whose key signed it.
pub(super) type Author = (DeploymentName, u64, DeviceId);

#[derive(Default)]
pub(super) struct Outbox {
    inner: Mutex<Inner>,
    pub news: Notify,
}

#[derive(Default)]
struct Inner {
    waiting: VecDeque<(Instant, AuditEntry)>,
    count: u64,
    authors: Vec<Author>,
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

    /// If so, it also has another try made at once.
    pub(super) fn is_crowded(&self) -> bool {
        self.news.notify_one();
        lock(&self.inner).waiting.len() >= CROWDED
    }

    pub(super) fn set_authors(&self, authors: Vec<Author>) {
        lock(&self.inner).authors = authors;
    }

    /// Records the events that tell what became of an operator's change.
    pub(super) fn note(&self, deployment: Option<&DeploymentName>, reason: &str, message: &str) {
        let (action, result, detail) = match reason.split_once('-') {
            Some(("upgrade", state)) => ("upgrade", state, message),
            Some(("workload", "starting")) => ("run", "started", message),
            Some(("workload", "refused")) => ("run", "refused", message),
            // A container's last words may hold a secret.
            Some(("workload", state @ ("failed" | "rolled-back"))) => ("run", state, ""),
            Some(("workload", "removed")) => ("remove", "removed", ""),
            _ => return,
        };
        let mut entry = AuditEntry::new(action, detail).ending(result);
        entry.deployment = deployment.map(ToString::to_string).unwrap_or_default();
        let known =
            lock(&self.inner).authors.iter().find(|one| Some(&one.0) == deployment).cloned();
        if let Some((_, change, author)) = known {
            entry = AuditEntry { change, ..entry.by(Some(&author)) };
        }
        self.record(entry);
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
