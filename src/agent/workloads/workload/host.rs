//! A deployment's `[host]`. A new version's comes before its containers, which are swapped only once it
//! is confirmed. On the way back the containers go first, since they need no network for that.

use super::{Job, Saved, Workload};
use crate::agent::host_change::{Ask, Outcome, Pending, Report, Setback};
use crate::agent::workloads::Release;
use crate::agent::workloads::progress::{Failure, Wanted};
use crate::agent::workloads::track::RETRY;
use crate::protocol::event::Level;
use crate::protocol::keys::Key;
use crate::protocol::permission::Permission;
use crate::protocol::spec::host::Confirm;
use crate::protocol::workload::WorkloadState::{self, *};
use std::sync::Arc;
use tokio::time::Instant;

/// What a workload knows of the applier.
#[derive(Default)]
pub(super) struct HostSide {
    report: Arc<Report>,
    is_online: bool,
    /// Of the active release's `[host]`, and of the incoming one's.
    digests: [String; 2],
    setback: Option<Setback>,
    setbacks: u32,
    pub rests_until: Option<Instant>,
}

/// A `[host]` that the device is to have, and has not.
pub(super) struct HostStep<'a> {
    release: Option<&'a Release>,
    digest: &'a str,
    /// It is that of a version which is yet to be swapped in.
    pub is_ahead: bool,
}

impl Workload {
    pub(super) fn note_host_digests(&mut self) {
        let digest = |id| self.progress.release(id).map(|it| it.host_digest()).unwrap_or_default();
        let digests = [digest(self.progress.active.as_ref()), digest(self.progress.target())];
        if digests != self.host.digests {
            self.host = HostSide {
                digests,
                report: self.host.report.clone(),
                is_online: self.host.is_online,
                ..HostSide::default()
            };
        }
    }

    /// Whether it has anything on the host, or is to have.
    pub(crate) fn has_host(&self) -> bool {
        self.is_on_host() || self.host.digests.iter().any(|digest| !digest.is_empty())
    }

    pub(super) fn is_on_host(&self) -> bool {
        let (report, name) = (&self.host.report, self.name.as_str());
        report.of(name).is_some() || report.pending.as_ref().is_some_and(|it| it.name == name)
    }

    pub(crate) fn see_report(&mut self, report: &Arc<Report>, is_online: bool) {
        // Another deployment may have let go of a file.
        if report.each != self.host.report.each || (is_online && !self.host.is_online) {
            self.host.rests_until = None;
        }
        let was_on_host = self.is_on_host();
        (self.host.report, self.host.is_online) = (report.clone(), is_online);
        if !self.has_host() && !was_on_host {
            return;
        }
        // What was said before it came is of an earlier deployment of its name.
        let heard = self.progress.host_heard;
        let news = report
            .notes
            .iter()
            .filter(|it| heard > 0 && it.number >= heard && it.name == self.name.as_str());
        let mut must_save = heard == 0 || heard > report.next_number();
        for note in Vec::from_iter(news) {
            let words = self.progress.redact(note.words.clone());
            let event = match note.outcome {
                Outcome::Changed => (Level::Info, "host-changed", words),
                Outcome::Mended => (Level::Warning, "host-mended", words),
                Outcome::Interrupted => (Level::Warning, "host-interrupted", words),
                Outcome::Undone => {
                    self.host_failed(&note.digest, &words);
                    (Level::Warning, "host-undone", words)
                }
            };
            self.events.push(event);
            (self.host.setback, self.host.setbacks, must_save) = (None, 0, true);
        }
        if must_save {
            self.progress.host_heard = report.next_number();
            self.touch();
        }
    }

    fn host_failed(&mut self, digest: &str, words: &str) {
        let reason = format!("the change to the host was undone: {words}");
        let is_ahead = self.host_goal().is_some_and(|goal| goal.is_ahead && goal.digest == digest);
        if let Some(release) = self.incoming().cloned().filter(|_| is_ahead) {
            self.progress.failure = Some(Failure { release, reason: reason.clone() });
            self.is_failure_untold = self.progress.good.is_some();
        }
        self.progress.host_failure = Some((digest.into(), reason));
        self.changed();
    }

    /// The change of this deployment that is under way, unless it only mends drift.
    pub(super) fn pending_change(&self) -> Option<&Pending> {
        self.host
            .report
            .pending
            .as_ref()
            .filter(|it| it.name == self.name.as_str() && !it.doing.is_empty())
    }

    fn host_goal(&self) -> Option<HostStep<'_>> {
        let (progress, [active, incoming]) = (&self.progress, &self.host.digests);
        let (release, digest, is_ahead) = match self.incoming() {
            _ if progress.wanted == Wanted::Nothing => (None, "", false),
            Some(id) => (progress.release(Some(id)), incoming.as_str(), !self.is_mending()),
            None => (Some(progress.release(progress.active.as_ref())?), active.as_str(), false),
        };
        let step = HostStep { release: release.map(|it| &**it), digest, is_ahead };
        (digest != self.host.report.digest(self.name.as_str())).then_some(step)
    }

    /// Whether the swap must wait for the incoming version's `[host]`.
    pub(super) fn awaits_host(&self) -> bool {
        self.host_goal().is_some_and(|goal| goal.is_ahead)
            || (self.pending_change().is_some() && !self.is_mending())
    }

    pub(super) fn removal_reboots(&self) -> bool {
        self.progress.wanted == Wanted::Nothing
            && self.host.report.of(self.name.as_str()).is_some_and(|it| it.reboots_at_removal)
    }

    fn host_failure(&self, goal: &HostStep<'_>) -> Option<&String> {
        self.progress
            .host_failure
            .as_ref()
            .filter(|(digest, _)| digest == goal.digest)
            .map(|(_, reason)| reason)
    }

    /// For a removal, only the applier knows how it is confirmed.
    fn lacks_network(&self, goal: &HostStep<'_>) -> bool {
        let host = goal.release.and_then(|it| it.spec.host.as_ref());
        !self.host.is_online && host.is_some_and(|host| host.confirm == Confirm::Connection)
    }

    /// The change that can begin now, but for its locks.
    pub(super) fn host_step(&self) -> Option<HostStep<'_>> {
        let goal = self.host_goal()?;
        let is_free = match goal.is_ahead {
            true => self.may_swap(),
            false => !self.is_deferred() && !self.progress.cordon.paused && !self.is_drained(),
        };
        // An agent that forgot of a failure at the reboot which undoes it would ask again for ever.
        let may_ask = self.allow.contains(&Permission::Host)
            && self.saved == Saved::Yes
            && self.progress.host_heard > 0
            && self.host.report.pending.is_none()
            && self.host.rests_until.is_none()
            && self.host_failure(&goal).is_none()
            && !self.lacks_network(&goal);
        (is_free && may_ask).then_some(goal)
    }

    pub(super) fn host_job(&self) -> Option<Job> {
        let HostStep { release, digest, is_ahead, .. } =
            self.host_step().filter(|_| !self.lacks_locks())?;
        let mut keys = Vec::from_iter(release.map(|it| Key::Spec(it.hash.clone())));
        keys.extend(
            release.iter().flat_map(|it| it.secrets.values()).filter_map(|it| Key::parse(&it.key)),
        );
        let may_fail = is_ahead && release.is_some_and(|it| !it.spec.containers.is_empty());
        let good = self.progress.good.as_ref().or(self.progress.active.as_ref());
        let good = self.progress.release(good).filter(|_| may_fail).map(|it| it.host_digest());
        let is_back = !is_ahead && release.is_some();
        Some(Job::ChangeHost(
            self.name.clone(),
            Ask {
                digest: digest.into(),
                good,
                is_back,
                is_rollback: is_back || self.is_rollback(),
                keys,
            },
        ))
    }

    pub(crate) fn host_setback(&mut self, setback: Setback, now: Instant) {
        self.host.rests_until = Some(now + RETRY.delay(self.host.setbacks));
        self.host.setbacks = self.host.setbacks.saturating_add(1);
        self.host.setback = Some(setback);
    }

    /// Whether the deployment could not be taken off the host, and stays there.
    pub(super) fn has_failed_removal(&self) -> bool {
        self.progress.wanted == Wanted::Nothing
            && self.host_goal().is_some_and(|goal| self.host_failure(&goal).is_some())
    }

    /// None while the host has nothing to add to what the containers say.
    pub(super) fn host_state(&self) -> Option<(WorkloadState, Option<String>)> {
        let state = |state, words: &str| Some((state, Some(words.into())));
        if let Some(pending) = self.pending_change() {
            return self
                .lock_wait()
                .map_or(state(Starting, &pending.doing), |wait| state(Deferred, &wait));
        }
        let goal = self.host_goal()?;
        match (self.host_failure(&goal), &self.host.setback) {
            (Some(reason), _) if goal.is_ahead => state(RolledBack, reason),
            (Some(reason), _) if goal.release.is_none() => {
                state(RolledBack, &format!("it stays on the host, since {reason}"))
            }
            (Some(reason), _) => {
                state(Degraded, &format!("the host keeps another version, since {reason}"))
            }
            _ if let Some(wait) = self.deferral() => state(Deferred, &wait),
            _ if goal.is_ahead && !self.may_swap() => None,
            _ if self.saved == Saved::Failed => {
                state(Retrying, "the change waits until the state can be saved")
            }
            _ if !self.allow.contains(&Permission::Host) => {
                state(Refused, &Permission::Host.refusal())
            }
            _ if self.host.report.pending.is_some() => {
                state(Starting, "waiting for another change to the host")
            }
            _ if self.lacks_network(&goal) => {
                state(Retrying, "a change to the host begins only while NATS can be reached")
            }
            (_, Some((cause, is_final))) => {
                state(if *is_final { Refused } else { Retrying }, cause)
            }
            _ => Some((Starting, None)),
        }
    }

    pub(super) fn host_drift(&self) -> Option<String> {
        let (what, cause) = self.host.report.of(self.name.as_str())?.drift.as_ref()?;
        Some(self.progress.redact(format!("{what} has changed, and can't be put back: {cause}")))
    }
}
