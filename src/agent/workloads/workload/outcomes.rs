//! What follows from an action, a fetch, a health check or the end of a run.

use super::{AFTERMATH, Workload, is_final};
use crate::agent::runtime::{ExitInfo, Fault, InstanceId};
use crate::agent::workloads::planner::Action;
use crate::agent::workloads::progress::Wanted;
use crate::agent::workloads::track::{Checkup, Ending, Trouble};
use crate::protocol::condition::HostCode;
use crate::protocol::event::Level;
use crate::protocol::spec::{ImageRef, Restart};
use crate::sys::text;
use std::net::SocketAddr;
use tokio::time::Instant;

/// A reason is repeated in each heartbeat, so each of its two parts is kept short.
const MAX_CAUSE_BYTES: usize = 400;
const MAX_OUTPUT_BYTES: usize = 400;
const MAX_LATE_CRASH_BYTES: usize = 100;

/// The ladder: a container that keeps crashing is made anew before this crash, and its image is
/// checked at it. Both are done again each time that the count has doubled.
const CHECK_AT: u32 = 4;

fn is_rung(count: u32) -> bool {
    count >= CHECK_AT && count.is_power_of_two()
}

/// By podman's words, which are the kernel's.
fn code_of(fault: &Fault) -> Option<HostCode> {
    let is_taken = fault.to_string().contains("address already in use");
    fault
        .is_lack_of_room()
        .then_some(HostCode::StorageFull)
        .or(is_taken.then_some(HostCode::PortTaken))
}

/// `web`, or `web/1` for a further replica.
pub(super) fn pod(id: &InstanceId) -> String {
    match id.replica {
        0 => id.container.to_string(),
        replica => format!("{}/{replica}", id.container),
    }
}

impl Workload {
    /// podman's errors say the most at their end.
    pub(super) fn cause(&self, fault: &Fault) -> String {
        text::ending(&self.progress.redact(fault.to_string()), MAX_CAUSE_BYTES)
    }

    /// `outcome` tells whether there was anything to do.
    pub(crate) fn acted(&mut self, action: &Action, outcome: Result<bool, Fault>, now: Instant) {
        self.acted = true;
        self.repaired(action, &outcome, now);
        let id = action.id();
        let Err(fault) = outcome else { return self.succeeded(action, now) };
        let verb = match action {
            Action::Create(_) => "create",
            Action::Start(_) => "start",
            Action::Stop(_) => "stop",
            Action::Remove(_) => "remove",
            Action::Mend(..) => "mend",
        };
        let reason = format!("can't {verb} {}: {}", pod(id), self.cause(&fault));
        if fault.is_lack_of_room() {
            self.disturbed_until = Some(now + AFTERMATH);
        }
        match (&fault, action) {
            (_, Action::Mend(..)) => {}
            (Fault::NoImage, Action::Create(instance) | Action::Start(instance)) => {
                self.fetches.entry(instance.image()).or_default();
            }
            // A podman that died midway, or a power cut, can leave a container without its files.
            (Fault::Release(_), Action::Start(_)) if !self.track_mut(id).is_pristine => {
                self.track_mut(id).must_recreate = true;
                self.events.push((
                    Level::Info,
                    "container-recreated",
                    format!("{reason}; it is made anew"),
                ));
            }
            (Fault::Release(_), Action::Create(instance) | Action::Start(instance)) => {
                self.track_mut(id).failed(Trouble::Crash(reason.clone()), now);
                self.track_mut(id).is_due = false;
                if !self.condemn(id, &reason) && self.track_mut(id).failures.is_power_of_two() {
                    self.doubt(instance);
                }
            }
            _ => self.track_mut(id).failed(Trouble::Obstacle((code_of(&fault), reason)), now),
        }
        if let Action::Start(instance) = action {
            let (words, failures) = (fault.to_string(), self.track_mut(id).failures);
            if words.contains("already allocated") && is_rung(failures) {
                self.give_up_slots(instance);
            } else if words.contains("input/output error") && is_rung(failures) {
                self.doubt(instance);
            }
        }
        if matches!(fault, Fault::Down(_)) {
            self.lose_runtime(&fault);
        }
    }

    fn succeeded(&mut self, action: &Action, now: Instant) {
        action.apply(&mut self.found);
        if matches!(action, Action::Create(_) | Action::Remove(_)) {
            self.details.remove(action.id());
        }
        let resolver = self.host().resolver.clone().unwrap_or_default();
        let track = self.track_mut(action.id());
        track.is_pristine |= matches!(action, Action::Create(_));
        match action {
            // The obstacle that led to a new container is over only once that has started.
            Action::Create(_) if track.is_being_recreated => track.is_being_recreated = false,
            Action::Create(_) => track.succeeded(),
            Action::Mend(..) => {}
            Action::Stop(_) => drop(track.stopped(now)),
            Action::Remove(_) => {
                track.stopped(now);
                track.known = Default::default();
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
                (track.known.resolver, track.known.is_resolver_sure) = (resolver, true);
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

    /// Whether a pull that failed so may have used a metered link.
    pub(super) fn has_cost_bytes(&self, image: &ImageRef, fault: &Fault) -> bool {
        self.is_metered
            && (!image.is_local() || image.delivered_id().is_some())
            && !matches!(fault, Fault::Down(_) | Fault::NoRegistry(_))
    }

    /// `outcome` tells whether the image had to be pulled.
    pub(crate) fn fetched(&mut self, image: &ImageRef, outcome: Result<bool, Fault>, now: Instant) {
        let costs = outcome.as_ref().is_err_and(|fault| self.has_cost_bytes(image, fault));
        let outcome = outcome.map_err(|fault| {
            (code_of(&fault), format!("can't pull {}: {}", image.brief(), self.cause(&fault)))
        });
        let Some(fetch) = self.fetches.get_mut(image) else { return };
        match outcome {
            Ok(pulled) => {
                self.fetches.remove(image);
                self.events
                    .extend(pulled.then(|| (Level::Info, "image-pulled", image.to_string())));
            }
            Err(problem) => fetch.failed(problem, costs, now),
        }
    }

    pub(crate) fn awaits_registry(&mut self, image: &ImageRef, is_waiting: bool) {
        self.fetches.get_mut(image).into_iter().for_each(|fetch| fetch.is_waiting = is_waiting);
    }

    pub(crate) fn checked(&mut self, id: &InstanceId, run: u32, checkup: Checkup, now: Instant) {
        let current =
            self.tracks.get_mut(id).filter(|track| track.run == run && track.up_since.is_some());
        let Some(track) = current else { return };
        if let Checkup::Unhealthy(cause) = &checkup {
            (track.ending, track.ended_at) =
                (Some((Ending::Unhealthy(cause.clone()), now)), Some(now));
            track.never_worked = track.checkup == Checkup::Starting;
        }
        track.checkup = checkup;
    }

    pub(crate) fn located(&mut self, id: &InstanceId, run: u32, port: u16, address: SocketAddr) {
        if let Some(track) = self.tracks.get_mut(id).filter(|track| track.run == run) {
            track.addresses.insert(port, address);
        }
    }

    /// Says how it died, unless it ended as it should.
    pub(crate) fn examined(
        &mut self,
        id: &InstanceId,
        remains: &ExitInfo,
        now: Instant,
    ) -> Option<String> {
        let (ending, _) = self.track_mut(id).ending.take()?;
        let restart = self.instance(id).map(|one| one.shape.container.restart).unwrap_or_default();
        let memory = self.instance(id).and_then(|one| one.shape.container.memory);
        let what = match &ending {
            Ending::Exited(0) if restart != Restart::Always => {
                self.finish(id, 0);
                return None;
            }
            Ending::Exited(0) => "exited with code 0 (a job needs restart = \"on-failure\")".into(),
            Ending::Exited(_) if remains.out_of_memory => "ran out of memory".into(),
            // podman 4.3 doesn't always learn of the kernel's kill.
            Ending::Exited(137) if memory.is_some() => {
                "was killed (code 137); its memory limit may be too low".into()
            }
            Ending::Exited(..0) => "ended, and podman's monitor of it had died".into(),
            Ending::Exited(code) => format!("exited with code {code}"),
            Ending::Unhealthy(cause) => format!("is unhealthy: {cause}"),
        };
        self.died(id, ending, &what, &remains.last_output, now);
        Some(format!("{} {what}", pod(id)))
    }

    fn died(&mut self, id: &InstanceId, ending: Ending, what: &str, output: &str, now: Instant) {
        let restart = self.instance(id).map(|one| one.shape.container.restart).unwrap_or_default();
        let reason = match text::last_words(&self.progress.redact(output.into()), MAX_OUTPUT_BYTES)
        {
            none if none.is_empty() => format!("{} {what}", pod(id)),
            output => format!("{} {what}; last output: {output}", pod(id)),
        };
        let track = self.track_mut(id);
        track.crashed(reason.clone(), now);
        track.must_restart = track.up_since.is_some();
        track.failed_checks += u32::from(track.must_restart);
        let crashes = track.crashes;
        // One that runs for minutes between its crashes, or only fails its check, gets there too.
        let is_suspicious = is_rung(track.restarts + 1)
            || (track.must_restart && track.failed_checks.is_power_of_two());
        let last_code = match ending {
            Ending::Exited(code) => Some(code).filter(|code| is_final(restart, *code)),
            Ending::Unhealthy(_) => None,
        };
        let is_excused = last_code.is_none()
            && (self.is_disturbed(id, now) || matches!(ending, Ending::Exited(..0)));
        last_code.into_iter().for_each(|code| self.finish(id, code));
        if !is_excused && self.condemn(id, &reason) {
            return;
        }
        let is_wanted = self.progress.wanted_id() == self.progress.active.as_ref();
        if !is_excused
            && is_wanted
            && self.suspect(id).is_none()
            && self.progress.late_crash.is_none()
        {
            let cause = format!("{} {what}", pod(id));
            self.progress.late_crash =
                Some(text::shorten(&cause, MAX_LATE_CRASH_BYTES).into_owned());
            self.changed();
        }
        // A crash loop is reported ever more rarely.
        if crashes.is_power_of_two() {
            self.events.push((Level::Warning, "container-crashed", reason));
        }
        let Some(instance) = self.instance(id).cloned().filter(|_| last_code.is_none()) else {
            return;
        };
        if is_rung(crashes.saturating_add(1)) {
            self.track_mut(id).must_recreate = true;
            self.events.push((
                Level::Info,
                "container-recreated",
                format!("{} keeps crashing, and is made anew", pod(id)),
            ));
        }
        if is_rung(crashes) || is_suspicious {
            self.doubt(&instance);
        }
        // A repair that waits for it to stop has its chance now.
        if let Some(doubt) =
            self.doubts.get_mut(&instance.image()).filter(|doubt| doubt.retry.costly_failures == 0)
        {
            doubt.retry.rests_until = None;
        }
    }

    pub(super) fn finish(&mut self, id: &InstanceId, code: i32) {
        // A run that goes well is no news, and may come every minute.
        if self.is_scheduled(id) {
            if code == 0 {
                self.track_mut(id).forgive();
            }
        } else if self.progress.finished.insert(id.to_string(), code) != Some(code) {
            self.touch();
            self.events.extend(
                (code == 0)
                    .then(|| (Level::Info, "job-done", format!("{} exited with code 0", pod(id)))),
            );
        }
    }
}
