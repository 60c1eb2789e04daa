//! One deployment on this device, as a pure state machine: orders, listings and outcomes go in,
//! with the time, and what to do next comes out.
//!
//! Every decision is made as of the last listing, so a timer that runs out calls for a new one.

mod addresses;
mod conditions;
mod deferral;
mod doubts;
mod handling;
mod host;
mod jobs;
mod locking;
mod outcomes;
#[cfg(test)]
mod repair_tests;
mod repairs;
mod report;
mod schedule;
#[cfg(test)]
mod tests;
mod versions;
mod waits;

pub(super) use jobs::Job;

use super::drift::{Drift, Remedy};
use super::locks::Reach;
use super::order::{Command, Hold, Order, Timing};
use super::planner::{self, Action, Goal, Standing};
use super::ports::Claims;
use super::progress::{Progress, Wanted};
use super::surroundings::Sight;
use super::track::{Checkup, Ending, Track};
use crate::agent::runtime::facts::{Details, Observed};
use crate::agent::runtime::{ContainerState, Fault, Instance, InstanceId, ObservedContainer};
use crate::protocol::event::Level;
use crate::protocol::names::{DeploymentName, NetworkName};
use crate::protocol::permission::Permission;
use crate::protocol::spec::{ImageRef, Port, Restart, SpecHash};
use deferral::Window;
use doubts::Doubt;
use jobs::Fetch;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;
use tokio::time::Instant;
use vecmap::VecMap;

/// After a repair or a full disk, a crash may still be the host's doing.
const AFTERMATH: Duration = Duration::from_secs(15);

/// What the shell is to do now, before it asks again.
#[derive(Debug, PartialEq)]
pub(super) enum Step {
    Act(Vec<Action>),
    /// Find out how this one ended.
    Examine(InstanceId),
    List,
    /// Look at the host.
    Look,
    /// Clear away all but what these need.
    Tidy(Vec<Instance>),
    /// Until something happens, or this time to list again.
    Wait(Option<Instant>),
    /// Nothing is left of the deployment.
    End,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Saved {
    Yes,
    NotYet,
    Failed,
}

pub(super) struct Workload {
    name: DeploymentName,
    pub progress: Progress,
    pub saved: Saved,
    is_metered: bool,
    allow: BTreeSet<Permission>,
    hold: Option<Hold>,
    /// Of the active release, and of the one that is to replace it.
    running: Vec<Instance>,
    staged: Vec<Instance>,
    /// Of the one whose images are pulled ahead, or why they can't be.
    ahead: Vec<Instance>,
    ahead_hold: Option<Hold>,
    timing: Timing,
    window: Window,
    host: host::HostSide,
    /// Those that it last asked for, and what is in the way.
    locks: Option<(Reach, Result<(), String>)>,
    /// A drain has ended, and nothing has started since.
    is_resuming: bool,

    /// A swap's wait for its ports and its turn.
    claims: Arc<Claims>,
    listeners: Option<(Vec<Port>, Option<Port>)>,
    pub has_turn: bool,
    /// The spec that was swapped out, while containers of it are up.
    outgoing: Option<SpecHash>,
    /// A swap or a failure that has yet to come true, and so to be told of.
    is_start_untold: bool,
    is_failure_untold: bool,

    found: Vec<ObservedContainer>,
    details: VecMap<InstanceId, Details>,
    sight: Option<Arc<Sight>>,
    drifts: VecMap<InstanceId, Vec<Drift>>,
    disturbed_until: Option<Instant>,
    /// Those that something else was found to hold.
    lost_slots: Vec<(NetworkName, u32)>,
    /// The last step was a wait.
    is_idle: bool,
    /// Nothing tells of a stopped container's removal, so nothing is done on a listing from before a wait.
    has_waited: bool,
    must_list: bool,
    seen_at: Option<Instant>,
    /// When the runtime first answered, or came back. A look at the host from before may be a blind one.
    first_seen_at: Option<Instant>,
    /// Something was done since the listing.
    acted: bool,
    outage: Option<String>,
    boot: String,
    same_boot: bool,
    /// A new order has come, so a job that failed before it runs again.
    reordered: bool,

    tracks: BTreeMap<InstanceId, Track>,
    fetches: BTreeMap<ImageRef, Fetch>,
    doubts: VecMap<ImageRef, Doubt>,
    is_checking: bool,
    /// Since when every container has been ready.
    ready_since: Option<Instant>,
    untidy: bool,
    events: Vec<(Level, &'static str, String)>,
}

impl Workload {
    pub(super) fn new(
        name: DeploymentName,
        progress: Progress,
        allow: BTreeSet<Permission>,
        boot: String,
    ) -> Self {
        let mut workload = Self {
            same_boot: progress.boot == boot,
            is_failure_untold: progress.unconfirmed.is_some(),
            untidy: progress.wanted != Wanted::Unknown,
            name,
            progress,
            saved: Saved::Yes,
            is_metered: false,
            allow,
            hold: None,
            running: Vec::new(),
            staged: Vec::new(),
            ahead: Vec::new(),
            ahead_hold: None,
            timing: Timing::default(),
            window: Window::None,
            host: Default::default(),
            locks: None,
            is_resuming: false,
            claims: Arc::default(),
            listeners: None,
            has_turn: false,
            outgoing: None,
            is_start_untold: false,
            found: Vec::new(),
            details: VecMap::new(),
            sight: None,
            drifts: VecMap::new(),
            disturbed_until: None,
            lost_slots: Vec::new(),
            is_idle: false,
            has_waited: false,
            must_list: false,
            doubts: VecMap::new(),
            is_checking: false,
            seen_at: None,
            first_seen_at: None,
            acted: false,
            reordered: false,
            outage: None,
            boot,
            tracks: BTreeMap::new(),
            fetches: BTreeMap::new(),
            ready_since: None,
            events: Vec::new(),
        };
        workload.retarget();
        let failed =
            workload.instances(workload.progress.failure.as_ref().map(|failure| &failure.release));
        match failed.iter().find(|one| Some(one.image()) == workload.progress.unconfirmed) {
            Some(instance) => workload.doubt(instance),
            None => workload.progress.unconfirmed = None,
        }
        workload
    }

    pub(super) fn order(&mut self, order: &Order) {
        if order.is_older_than(self.progress.stamp) {
            return;
        }
        // Saved with the next change that matters.
        self.progress.stamp = order.stamp;
        self.hold = None;
        match &order.command {
            Command::Hold(hold) => self.hold = Some(hold.clone()),
            Command::Keep => {
                // A first version whose `[host]` has begun is here already.
                if (self.progress.active.is_some() || !self.is_on_host()) && self.progress.stay() {
                    self.changed();
                }
            }
            Command::Run { release, attempt, timing } => {
                self.timing = *timing;
                if self.progress.active.as_ref() == Some(&release.id) {
                    self.progress.placed = timing.since;
                }
                let is_first = self.progress.releases.is_empty() && self.found.is_empty();
                self.progress.is_host_only =
                    release.spec.containers.is_empty() && (self.progress.is_host_only || is_first);
                if self.progress.want(release, *attempt) {
                    self.tracks.values_mut().for_each(Track::forgive);
                    self.fetches.values_mut().for_each(|fetch| *fetch = Fetch::default());
                    self.doubts.values_mut().for_each(|doubt| doubt.retry = Fetch::default());
                    self.reordered = true;
                    self.progress.late_crash = None;
                    (self.progress.host_failure, self.host.rests_until) = (None, None);
                    self.must_list |= self.has_host();
                    self.changed();
                }
            }
            Command::Remove if self.progress.wanted == Wanted::Nothing => {}
            Command::Remove => {
                self.progress = Progress {
                    stamp: order.stamp,
                    wanted: Wanted::Nothing,
                    cordon: self.progress.cordon,
                    cordoned_at: self.progress.cordoned_at,
                    host_heard: self.progress.host_heard,
                    is_host_only: self.progress.is_host_only,
                    ..Progress::default()
                };
                self.changed();
            }
        }
        let (release, hold) = order
            .stage
            .as_ref()
            .map(|stage| (stage.as_ref().ok(), stage.as_ref().err()))
            .unwrap_or_default();
        self.ahead_hold = hold.cloned();
        if self.progress.look_ahead(release) {
            self.changed();
        }
    }

    pub(super) fn set_metered(&mut self, is_metered: bool) {
        if std::mem::replace(&mut self.is_metered, is_metered) && !is_metered {
            self.fetches.values_mut().for_each(|fetch| *fetch = Fetch::default());
        }
    }

    pub(super) fn set_allow(&mut self, allow: &BTreeSet<Permission>) {
        if self.allow != *allow {
            self.allow = allow.clone();
            self.retarget();
        }
    }

    pub(super) fn observe(&mut self, listing: Result<Vec<Observed>, Fault>, now: Instant) {
        self.host.rests_until.take_if(|until| *until <= now);
        self.skip_late_runs(now);
        let all = match listing {
            Ok(all) => all,
            Err(_) if self.progress.is_host_only => Vec::new(),
            Err(fault) => return self.lose_runtime(&fault),
        };
        (self.found, self.details) = Default::default();
        for Observed { found, details } in all {
            self.details.extend(details.map(|details| (found.id.clone(), details)));
            self.found.push(found);
        }
        (self.has_waited, self.must_list) = (false, false);
        let watched = self.outage.take().is_none();
        self.first_seen_at = self.first_seen_at.filter(|_| watched).or(Some(now));
        (self.seen_at, self.acted) = (Some(now), false);
        for instance in self.running.clone() {
            let (life, container) = (self.life(&instance.id), &instance.shape.container);
            let started_at =
                self.found.iter().find(|one| one.id == instance.id).map_or(0, |one| one.started_at);
            let reordered = self.reordered;
            let unseen = self.same_boot
                && self.finished(&instance.id).is_none()
                && container.schedule.is_none();
            let resolver = self.progress.resolver.clone();
            let track = self.track_mut(&instance.id);
            if track.run == 0 {
                track.known.resolver = resolver;
            }
            track.see(life, container.stop_timeout(), watched, now);
            track.see_start(started_at, now);
            // A job that ended while the agent was not running.
            if let Some(ContainerState::Exited(code)) = life
                && (track.run == 0 && unseen)
                && is_final(container.restart, code)
                && (code == 0 || !reordered)
            {
                track.run = 1;
                track.ending = Some((Ending::Exited(code), now));
            }
        }
        let (running, staged, found) = (&self.running, &self.staged, &self.found);
        self.tracks.retain(|id, _| {
            running.iter().chain(staged).any(|one| one.id == *id)
                || found.iter().any(|one| one.id == *id)
        });
    }

    fn lose_runtime(&mut self, fault: &Fault) {
        (self.outage, self.ready_since) = (Some(fault.to_string()), None);
        self.tracks.values_mut().for_each(|track| track.is_pristine = false);
    }

    pub(super) fn is_cut_off(&self) -> bool {
        self.outage.is_some()
    }

    pub(super) fn step(&mut self, now: Instant) -> Step {
        let step = self.next_step(now);
        self.is_idle = matches!(step, Step::Wait(_));
        self.has_waited |= self.is_idle;
        self.is_checking = self.check().is_some();
        step
    }

    fn next_step(&mut self, now: Instant) -> Step {
        if self.is_cut_off() {
            return Step::Wait(None);
        }
        let Some(seen_at) = self.seen_at.filter(|_| !self.must_list) else { return Step::List };
        if !self.progress.is_host_only && self.must_look() {
            return Step::Look;
        }
        self.assign_slots();
        self.diagnose();
        let due = |track: &Track| track.ending.as_ref().is_some_and(|(_, due)| *due <= seen_at);
        if let Some(instance) =
            self.running.iter().find(|one| self.tracks.get(&one.id).is_some_and(due))
        {
            return Step::Examine(instance.id.clone());
        }
        self.judge(seen_at, now);
        let is_drained = self.is_drained();
        if self.is_cleared() && !self.awaits_host() && self.wait().is_none() {
            if self.has_waited {
                return Step::List;
            }
            self.swap();
            // Old containers may have changed unseen while they were only staged.
            self.running.clone().iter().for_each(|one| self.adopt(&one.id, now));
            self.diagnose();
        }
        self.announce();
        let known = self.progress.active.is_some() || self.progress.wanted == Wanted::Nothing;
        let stage = if self.stages_by_creating() { &self.staged[..] } else { &[] };
        let goal = Goal { run: known.then_some(&self.running), stage };
        let actions = match is_drained {
            true => planner::drain(&self.found, &|id| self.standing(id)),
            false => planner::plan(goal, &self.found, &|id| self.standing(id)),
        };
        if !actions.is_empty() && !self.has_waited {
            return Step::Act(actions);
        } else if self.acted || !actions.is_empty() {
            return Step::List;
        }
        self.judge(seen_at, now);
        let settled = self.found.iter().all(|one| self.instance(&one.id).is_some());
        if settled && (known || self.is_absent()) && std::mem::take(&mut self.untidy) {
            return Step::Tidy([&self.running[..], &self.staged].concat());
        } else if self.is_absent() {
            return Step::End;
        }
        let doubted = self.doubts.values().map(|doubt| &doubt.retry);
        let fetches = self.fetches.values().chain(doubted).filter_map(|fetch| fetch.rests_until);
        let timers = self
            .tracks
            .values()
            .flat_map(Track::timers)
            .chain(fetches)
            .chain(self.repair_timers())
            .chain(self.host.rests_until)
            .chain(self.probation_ends());
        Step::Wait(timers.filter(|at| *at > seen_at).min())
    }

    /// Whether nothing of the deployment is here, or asked for.
    fn is_absent(&self) -> bool {
        self.found.is_empty()
            && self.progress.wanted_id().is_none()
            && self.hold.is_none()
            && !self.has_ahead()
            && !self.is_on_host()
    }

    fn has_ahead(&self) -> bool {
        self.progress.ahead.is_some() || self.ahead_hold.is_some()
    }

    fn adopt(&mut self, id: &InstanceId, now: Instant) {
        if self.life(id) == Some(ContainerState::Running) && self.track_mut(id).up_since.is_none() {
            self.track_mut(id).started(now);
        }
    }

    pub(super) fn take_events(&mut self) -> Vec<(Level, &'static str, String)> {
        std::mem::take(&mut self.events)
    }

    fn is_future(&self, time: Option<Instant>) -> bool {
        time > self.seen_at
    }

    fn instance(&self, id: &InstanceId) -> Option<&Instance> {
        self.running.iter().chain(&self.staged).find(|instance| instance.id == *id)
    }

    fn life(&self, id: &InstanceId) -> Option<ContainerState> {
        self.found.iter().find(|one| one.id == *id).map(|one| one.life)
    }

    fn track_mut(&mut self, id: &InstanceId) -> &mut Track {
        self.tracks.entry(id.clone()).or_default()
    }

    fn finished(&self, id: &InstanceId) -> Option<i32> {
        if self.is_scheduled(id) {
            return self.is_between_runs(id).then_some(0);
        }
        let code = *self.progress.finished.get(&id.to_string())?;
        // A later release may want the same container to keep running.
        self.instance(id)
            .is_some_and(|one| is_final(one.shape.container.restart, code))
            .then_some(code)
    }

    fn standing(&self, id: &InstanceId) -> Standing {
        let is_down = self.life(id).is_none_or(ContainerState::is_at_rest);
        let instance = self.instance(id);
        let lacks_image =
            is_down && instance.is_some_and(|one| self.fetches.contains_key(&one.image()));
        let new = Track::default();
        let track = self.tracks.get(id).unwrap_or(&new);
        let remedy = self.due_drift(id).map(|drift| drift.remedy.clone());
        // What is obsolete waits for no verdict, what is unhealthy stops before it backs off, and a
        // repair has a backoff of its own.
        let is_urgent =
            (track.must_restart || remedy == Some(Remedy::KeepDown)) && track.obstacle().is_none();
        let rests = match remedy {
            None | Some(Remedy::KeepDown) => self.is_future(track.rests_until) && !is_urgent,
            Some(_) if track.must_recreate || track.must_restart => {
                self.is_future(track.rests_until) && track.obstacle().is_some()
            }
            Some(_) => self.is_repair_resting(id),
        };
        let waits = lacks_image
            || self.is_passed_over(id)
            || instance.is_some_and(|one| self.must_yield(one).is_some());
        Standing {
            finished: self.finished(id),
            resting: (waits && remedy != Some(Remedy::Vacate))
                || rests
                || (track.ending.is_some() && instance.is_some()),
            remedy,
            healthy: matches!(track.checkup, Checkup::Healthy | Checkup::Failing),
            must_restart: track.must_restart,
            must_recreate: track.must_recreate,
        }
    }

    /// Up and healthy, or a job that has succeeded.
    fn is_ready(&self, Instance { id, shape }: &Instance) -> bool {
        let ending = self.tracks.get(id).and_then(|track| track.ending.as_ref());
        let succeeding = matches!(ending, Some((Ending::Exited(0), _)))
            && shape.container.restart != Restart::Always;
        let healthy = shape.container.health.is_none() || self.standing(id).healthy;
        self.finished(id) == Some(0)
            || (shape.container.schedule.is_some() && self.life(id).is_some())
            || succeeding
            || (self.life(id) == Some(ContainerState::Running) && healthy)
    }

    fn touch(&mut self) {
        if self.saved == Saved::Yes {
            self.saved = Saved::NotYet;
        }
    }
}

/// Whether a container stays down after this exit.
fn is_final(restart: Restart, code: i32) -> bool {
    restart == Restart::Never || (restart == Restart::OnFailure && code == 0)
}
