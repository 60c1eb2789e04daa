//! Moving between releases: staging, the swap, probation and the way back.

use super::{Fetch, Saved, Workload};
use crate::agent::runtime::{ContainerState, Instance, InstanceId, ObservedContainer};
use crate::agent::workloads::progress::Failure;
use crate::agent::workloads::track::Checkup;
use crate::protocol::event::Level;
use crate::protocol::spec::Network;
use std::time::Duration;
use tokio::time::Instant;

impl Workload {
    /// To be called when a release has changed its role.
    pub(super) fn changed(&mut self) {
        self.touch();
        self.retarget();
    }

    pub(super) fn retarget(&mut self) {
        self.note_host_digests();
        let progress = &self.progress;
        let target = progress.target().filter(|id| Some(*id) != progress.active.as_ref());
        let ahead = self.instances(progress.ahead.as_ref());
        if ahead != self.ahead {
            self.fetches.extend(ahead.iter().map(|one| (one.image(), Fetch::default())));
            self.ahead = ahead;
        }
        let before = std::mem::take(&mut self.staged);
        (self.running, self.staged) =
            (self.instances(progress.active.as_ref()), self.instances(target));
        self.untidy |= self.saved != Saved::Yes;
        let images: Vec<_> = self
            .running
            .iter()
            .chain(&self.staged)
            .chain(&self.ahead)
            .map(|one| one.image())
            .collect();
        self.fetches.retain(|image, _| images.contains(image));
        let unconfirmed = self.progress.unconfirmed.as_ref();
        self.doubts.retain(|image, _| images.contains(image) || unconfirmed == Some(image));
        if !self.stages_by_creating() && self.staged != before {
            self.fetches.extend(self.staged.iter().map(|one| (one.image(), Fetch::default())));
        }
    }

    /// None for a release that the device's config has stopped allowing.
    pub(super) fn instances(&self, id: Option<&String>) -> Vec<Instance> {
        let release = self.progress.release(id).filter(|_| self.refusal(id).is_none());
        release
            .and_then(|release| release.scaled_instances(&self.name, &self.progress.scales).ok())
            .unwrap_or_default()
    }

    pub(super) fn refusal(&self, id: Option<&String>) -> Option<String> {
        self.progress.release(id)?.refusal(&self.allow)
    }

    /// New containers are made beside the old, so that most faults show while the old still run.
    /// Two networks can't hold one subnet or one name, though, so then only the images come first.
    /// The same goes while a `[host]` has yet to make what they may need.
    pub(super) fn stages_by_creating(&self) -> bool {
        let is_in_the_way = |new: &Network| {
            let mut old = self.running.iter().flat_map(|one| one.shape.networks.values());
            let name = new.shared_name();
            new.subnets().next().is_some()
                || (name.is_some() && old.any(|old| old.shared_name() == name && old != new))
        };
        !self.staged.iter().flat_map(|one| one.shape.networks.values()).any(is_in_the_way)
            && !self.awaits_host()
    }

    /// The release that waits to replace the active one.
    pub(super) fn incoming(&self) -> Option<&String> {
        let target = self.progress.target();
        target.filter(|id| {
            Some(*id) != self.progress.active.as_ref() && self.refusal(target).is_none()
        })
    }

    /// Whether there is an incoming release, with all that it needs on the device.
    pub(super) fn is_prepared(&self) -> bool {
        let is_staged = |one: &Instance| match self.stages_by_creating() {
            true => self.life(&one.id).is_some() || self.finished(&one.id).is_some(),
            false => !self.fetches.contains_key(&one.image()),
        };
        self.incoming().is_some() && self.staged.iter().all(is_staged)
    }

    pub(super) fn is_going_back(&self) -> bool {
        self.incoming().is_some() && self.incoming() == self.progress.good.as_ref()
    }

    /// Whether it goes back because a version has failed, rather than by an operator's wish.
    pub(super) fn is_mending(&self) -> bool {
        self.is_going_back() && self.progress.must_go_back()
    }

    /// Whether the incoming release is ready to be put in place, but for its ports and its turn.
    pub(super) fn may_swap(&self) -> bool {
        let going_back = self.is_going_back();
        // After a power cut, the saved state must explain the containers that are found.
        let safe = self.saved == Saved::Yes || self.progress.active.is_none() || going_back;
        let is_frozen = self.progress.cordon.paused && !self.is_mending();
        let is_held = is_frozen
            || self.is_drained()
            || (self.is_incoming_hindered() && !going_back && !self.awaits_host());
        safe && !is_held && self.is_prepared() && !self.is_deferred()
    }

    /// Tells of a swap once the old containers have stopped, and of a failure once it is the
    /// release's own and the way back has been gone.
    pub(super) fn announce(&mut self) {
        if self.lingering().is_some() {
            return;
        }
        self.outgoing = None;
        let Some(active) = self.progress.active.clone() else { return };
        if std::mem::take(&mut self.is_start_untold) {
            self.events.push((
                Level::Info,
                "workload-starting",
                format!("starting {}", self.label(&active)),
            ));
        }
        let is_due = self.is_failure_untold && self.progress.unconfirmed.is_none();
        let Some(Failure { release, reason }) = self.progress.failure.as_ref().filter(|_| is_due)
        else {
            return;
        };
        let label = self.label(release);
        self.events.push(match &self.progress.good {
            Some(_) if !self.is_back() => return,
            Some(good) => {
                let message =
                    format!("{label} failed, so {} runs instead: {reason}", self.label(good));
                (Level::Warning, "workload-rolled-back", message)
            }
            None => (
                Level::Warning,
                "workload-failed",
                format!("{label} failed, with nothing to go back to: {reason}"),
            ),
        });
        self.is_failure_untold = false;
    }

    /// A container of no wanted version that has yet to stop.
    pub(super) fn lingering(&self) -> Option<&ObservedContainer> {
        let is_up = |one: &&ObservedContainer| !one.life.is_at_rest();
        self.found.iter().filter(is_up).find(|one| self.instance(&one.id).is_none())
    }

    /// Whether the last good version is in place, and up.
    pub(super) fn is_back(&self) -> bool {
        let is_up = |one: &Instance| {
            self.life(&one.id) == Some(ContainerState::Running) || self.finished(&one.id).is_some()
        };
        self.progress.active == self.progress.good && self.running.iter().all(is_up)
    }

    pub(super) fn swap(&mut self) {
        let Some(incoming) = self.incoming().cloned() else { return };
        // A first version that works so far is a better way back than none.
        if self.progress.good.is_none()
            && self.ready_since.is_some()
            && self.progress.failure.is_none()
        {
            self.progress.pass();
        }
        self.is_start_untold = self.progress.wanted_id() == Some(&incoming);
        if self.is_start_untold {
            self.progress.placed = self.timing.since;
        }
        self.listeners = None;
        self.outgoing =
            self.progress.release(self.progress.active.as_ref()).map(|old| old.hash.clone());
        (self.progress.active, self.ready_since) = (Some(incoming), None);
        self.progress.forget_unused();
        self.forget_other_scales();
        let old = std::mem::take(&mut self.running);
        self.changed();
        // A container that stays, but with another health check, has yet to pass that.
        let rechecked = |new: &&Instance| {
            old.iter().any(|one| {
                one.id == new.id && one.shape.container.health != new.shape.container.health
            })
        };
        for instance in self.running.iter().filter(rechecked) {
            self.tracks.entry(instance.id.clone()).or_default().checkup = Checkup::Starting;
        }
        // A crash loop's backoff must not hold up its replacement.
        for gone in old.iter().filter(|one| !self.running.iter().any(|kept| kept.id == one.id)) {
            self.tracks.entry(gone.id.clone()).or_default().forgive();
        }
        self.forget_other_jobs();
    }

    /// So that a number that was picked long ago doesn't come back with the same `replicas`.
    fn forget_other_scales(&mut self) {
        let spec = self
            .progress
            .release(self.progress.active.as_ref())
            .map(|release| release.spec.clone());
        self.progress.scales.retain(|name, scale| {
            spec.as_ref()
                .and_then(|spec| spec.containers.get(name))
                .is_some_and(|one| one.scaler().is_some() && one.replicas() == scale.from)
        });
    }

    /// A release whose image may be to blame may come back, and its jobs have run.
    pub(super) fn forget_other_jobs(&mut self) {
        let good = self.instances(self.progress.good.as_ref());
        let failure =
            self.progress.failure.as_ref().filter(|_| self.progress.unconfirmed.is_some());
        let doubted = self.instances(failure.map(|failure| &failure.release));
        let kept: Vec<String> = self
            .running
            .iter()
            .chain(&good)
            .chain(&doubted)
            .map(|one| one.id.to_string())
            .collect();
        self.progress.finished.retain(|id, _| kept.contains(id));
    }

    pub(super) fn label(&self, id: &String) -> String {
        let Some(release) = self.progress.release(Some(id)) else { return String::new() };
        let has_twin = self
            .progress
            .releases
            .iter()
            .any(|other| other.hash == release.hash && other.id != *id);
        let values = match (has_twin, self.progress.good.as_ref() == Some(id)) {
            (false, _) => "",
            (true, true) => " with the old values",
            (true, false) => " with new values",
        };
        format!("spec {}{values}", release.hash.short())
    }

    /// How long the active release is on probation for, if it is.
    pub(super) fn probation(&self) -> Option<Duration> {
        let active = self.progress.active.as_ref();
        let judged = self.progress.is_on_probation() && self.refusal(active).is_none();
        self.progress.release(active).filter(|_| judged).map(|release| release.spec.probation())
    }

    pub(super) fn probation_ends(&self) -> Option<Instant> {
        Some(self.ready_since? + self.probation()?)
    }

    /// Runs the probation's clock, which counts only while every container is ready.
    pub(super) fn judge(&mut self, seen_at: Instant, now: Instant) {
        let ready = self.probation().is_some()
            && self.running.iter().all(|one| self.is_ready(one))
            && self.hindrance().is_none();
        self.ready_since = ready.then(|| self.ready_since.unwrap_or(now));
        let in_doubt =
            self.running.iter().filter_map(|one| self.tracks.get(&one.id)).any(|track| {
                track.ending.is_some()
                    || (track.up_since.is_some() && track.checkup == Checkup::Failing)
            });
        let nothing_can_fail = ready
            && !self.has_schedule()
            && self.running.iter().all(|one| self.finished(&one.id).is_some());
        let served = self.probation_ends().is_some_and(|end| end <= seen_at);
        if (served || nothing_can_fail) && !in_doubt && !self.acted {
            self.progress.pass();
            let label = self.progress.good.as_ref().map(|id| self.label(id)).unwrap_or_default();
            self.events.push((Level::Info, "workload-passed", format!("{label} passed probation")));
            self.ready_since = None;
            self.changed();
        }
    }

    /// The release that a container is of, unless that has passed probation.
    pub(super) fn suspect(&self, id: &InstanceId) -> Option<&String> {
        let release = if self.runs(id) { self.progress.active.as_ref() } else { self.incoming() };
        release.filter(|id| Some(*id) != self.progress.good.as_ref())
    }

    /// Holds a container's failure against its release, unless its image turns out to be damaged. Tells whether that was news.
    pub(super) fn condemn(&mut self, id: &InstanceId, reason: &str) -> bool {
        let Some(release) = self.suspect(id).cloned() else { return false };
        if self.progress.active.as_ref() == Some(&release) {
            self.ready_since = None;
        }
        if self.progress.failure.as_ref().is_some_and(|failure| failure.release == release) {
            return false;
        }
        if let Some(instance) = self.instance(id).cloned() {
            self.progress.unconfirmed = Some(instance.image());
            self.doubt(&instance);
        }
        (self.is_failure_untold, self.is_checking) = (true, false);
        self.progress.failure = Some(Failure { release, reason: reason.into() });
        self.changed();
        true
    }
}
