//! What follows from an action, a fetch, a health check or the end of a run.

use super::{Workload, is_final};
use crate::agent::runtime::{Fault, InstanceId, Remains};
use crate::agent::workloads::planner::Action;
use crate::agent::workloads::progress::Wanted;
use crate::agent::workloads::track::{Checkup, Ending, RETRY, Trouble};
use crate::net::backoff::Backoff;
use crate::protocol::event::Level;
use crate::protocol::spec::{ImageRef, Restart};
use crate::sys::text;
use std::net::SocketAddr;
use std::time::Duration;
use tokio::time::Instant;

/// A reason is repeated in each heartbeat, so each of its two parts is kept short.
const MAX_CAUSE_BYTES: usize = 400;
const MAX_OUTPUT_BYTES: usize = 400;

/// A layer that breaks off is downloaded again from its start.
const METERED_PULLS: Backoff =
    Backoff { first: Duration::from_mins(2), cap: Duration::from_hours(24) };
/// Before that applies. A rollout gives up on a device that waits for minutes.
const QUICK_RETRIES: u32 = 2;

/// `web`, or `web/1` for a further replica.
fn pod(id: &InstanceId) -> String {
    match id.replica {
        0 => id.container.to_string(),
        replica => format!("{}/{replica}", id.container),
    }
}

impl Workload {
    /// podman's errors say the most at their end.
    fn cause(&self, fault: &Fault) -> String {
        text::ending(&self.progress.redact(fault.to_string()), MAX_CAUSE_BYTES)
    }

    pub fn acted(&mut self, action: &Action, outcome: Result<(), Fault>, now: Instant) {
        self.acted = true;
        let id = action.id();
        let Err(fault) = outcome else { return self.succeeded(action, now) };
        let verb = match action {
            Action::Create(_) => "create",
            Action::Start(_) => "start",
            Action::Stop(_) => "stop",
            Action::Remove(_) => "remove",
        };
        let reason = format!("can't {verb} {}: {}", pod(id), self.cause(&fault));
        match (&fault, action) {
            (Fault::NoImage, Action::Create(instance)) => {
                self.fetches.entry(instance.image()).or_default();
            }
            // A podman that died midway can leave a container without its files.
            (Fault::Release(_), Action::Start(_))
                if self.suspect(id).is_some() && !self.track_mut(id).is_pristine =>
            {
                self.track_mut(id).must_recreate = true;
            }
            (Fault::Release(_), _) => {
                self.track_mut(id).failed(Trouble::Crash(reason.clone()), now);
                self.condemn(id, &reason);
            }
            _ => self.track_mut(id).failed(Trouble::Obstacle(reason), now),
        }
        if matches!(fault, Fault::Down(_)) {
            self.lose_runtime(&fault);
        }
    }

    fn succeeded(&mut self, action: &Action, now: Instant) {
        action.apply(&mut self.found);
        let track = self.track_mut(action.id());
        track.is_pristine |= matches!(action, Action::Create(_));
        match action {
            // The obstacle that led to a new container is over only once that has started.
            Action::Create(_) if track.is_being_recreated => track.is_being_recreated = false,
            Action::Create(_) => track.succeeded(),
            Action::Stop(_) => drop(track.stopped(now)),
            Action::Remove(_) => {
                track.stopped(now);
                track.is_being_recreated = std::mem::take(&mut track.must_recreate);
                self.untidy = true;
                if self.progress.wanted == Wanted::Nothing && self.found.is_empty() {
                    self.events.push((
                        Level::Info,
                        "workload-removed",
                        "removed; its volumes stay".into(),
                    ));
                }
            }
            Action::Start(instance) => {
                track.started(now);
                self.is_resuming = false;
                if instance.shape.container.restart != Restart::Always
                    && self.progress.boot != self.boot
                {
                    self.progress.boot = self.boot.clone();
                    self.touch();
                }
            }
        }
    }

    /// `outcome` tells whether the image had to be pulled.
    pub fn fetched(&mut self, image: &ImageRef, outcome: Result<bool, Fault>, now: Instant) {
        let is_free =
            image.is_local() || matches!(outcome, Err(Fault::Down(_) | Fault::NoRegistry(_)));
        let costs = self.is_metered && !is_free;
        let outcome = outcome
            .map_err(|fault| format!("can't pull {}: {}", image.brief(), self.cause(&fault)));
        let Some(fetch) = self.fetches.get_mut(image) else { return };
        match outcome {
            Ok(pulled) => {
                self.fetches.remove(image);
                self.events
                    .extend(pulled.then(|| (Level::Info, "image-pulled", image.to_string())));
            }
            Err(problem) => {
                let delay = match fetch.costly_failures.checked_sub(QUICK_RETRIES) {
                    Some(failures) if costs => METERED_PULLS.delay(failures),
                    _ => RETRY.delay(fetch.failures),
                };
                (fetch.rests_until, fetch.problem) = (Some(now + delay), Some(problem));
                fetch.failures = fetch.failures.saturating_add(1);
                fetch.costly_failures = fetch.costly_failures.saturating_add(costs.into());
            }
        }
    }

    pub fn checked(&mut self, id: &InstanceId, run: u32, checkup: Checkup, now: Instant) {
        let current =
            self.tracks.get_mut(id).filter(|track| track.run == run && track.up_since.is_some());
        let Some(track) = current else { return };
        if let Checkup::Unhealthy(cause) = &checkup {
            track.ending = Some((Ending::Unhealthy(cause.clone()), now));
        }
        track.checkup = checkup;
    }

    pub fn located(&mut self, id: &InstanceId, run: u32, port: u16, address: SocketAddr) {
        if let Some(track) = self.tracks.get_mut(id).filter(|track| track.run == run) {
            track.addresses.insert(port, address);
        }
    }

    pub fn examined(&mut self, id: &InstanceId, remains: Remains, now: Instant) {
        let Some((ending, _)) = self.track_mut(id).ending.take() else { return };
        let restart = self.instance(id).map(|one| one.shape.container.restart).unwrap_or_default();
        let memory = self.instance(id).and_then(|one| one.shape.container.memory);
        let what = match &ending {
            Ending::Exited(0) if restart != Restart::Always => return self.finish(id, 0),
            Ending::Exited(0) => "exited with code 0 (a job needs restart = \"on-failure\")".into(),
            Ending::Exited(_) if remains.out_of_memory => "ran out of memory".into(),
            // podman 4.3 doesn't always learn of the kernel's kill.
            Ending::Exited(137) if memory.is_some() => {
                "was killed (code 137); its memory limit may be too low".into()
            }
            Ending::Exited(code) => format!("exited with code {code}"),
            Ending::Unhealthy(cause) => format!("is unhealthy: {cause}"),
        };
        let output = self.progress.redact(remains.last_output);
        let lines: Vec<&str> =
            output.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
        let reason = match text::ending(&lines.join(" | "), MAX_OUTPUT_BYTES) {
            none if none.is_empty() => format!("{} {what}", pod(id)),
            output => format!("{} {what}; last output: {output}", pod(id)),
        };
        let track = self.track_mut(id);
        track.crashed(reason.clone(), now);
        track.must_restart = track.up_since.is_some();
        // A crash loop is reported ever more rarely.
        let is_news = track.crashes.is_power_of_two();
        if let Ending::Exited(code) = ending
            && is_final(restart, code)
        {
            self.finish(id, code);
        }
        if !self.condemn(id, &reason) && is_news {
            self.events.push((Level::Warning, "container-crashed", reason));
        }
    }

    pub(super) fn finish(&mut self, id: &InstanceId, code: i32) {
        if self.progress.finished.insert(id.to_string(), code) != Some(code) {
            self.touch();
            self.events.extend(
                (code == 0)
                    .then(|| (Level::Info, "job-done", format!("{} exited with code 0", pod(id)))),
            );
        }
    }
}
