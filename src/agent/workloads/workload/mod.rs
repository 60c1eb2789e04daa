//! One deployment on this device, as a pure state machine: orders, listings and outcomes go in,
//! with the time, and what to do next comes out.
//!
//! Every decision is made as of the last listing, so a timer that runs out calls for a new one.

mod deferral;
mod handling;
mod outcomes;
mod report;
#[cfg(test)]
mod tests;
mod versions;

use super::order::{Command, Hold, Order, Timing};
use super::planner::{self, Action, Goal, Standing};
use super::progress::{Progress, Wanted};
use super::track::{Checkup, Ending, Track};
use crate::agent::runtime::{Fault, Found, Instance, InstanceId, Life};
use crate::protocol::event::Level;
use crate::protocol::names::DeploymentName;
use crate::protocol::permission::Permission;
use crate::protocol::spec::{ImageRef, Restart};
use deferral::Window;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;
use tokio::time::Instant;

/// The least time that a container has to pass its first health check on probation, and the
/// time that it has after, when a slow boot is likelier than a bad release.
const FIRST_CHECK_ON_PROBATION: Duration = Duration::from_secs(10);
const FIRST_CHECK: Duration = Duration::from_mins(5);
/// Doubles at each failure, so that a link of any speed gets there in the end.
const FIRST_PULL_LIMIT: Duration = Duration::from_mins(30);

/// What the shell is to do now, before it asks again.
#[derive(Debug, PartialEq)]
pub enum Step {
    Act(Vec<Action>),
    /// Find out how this one ended.
    Examine(InstanceId),
    List,
    /// Clear away all but what these need.
    Tidy(Vec<Instance>),
    /// Until something happens, or this time to list again.
    Wait(Option<Instant>),
    /// Nothing is left of the deployment.
    End,
}

/// What goes on in the background for as long as it is asked for.
#[derive(Debug, Clone, PartialEq)]
pub enum Job {
    /// Gets this instance's image.
    Fetch {
        instance: Instance,
        limit: Duration,
    },
    Probe {
        instance: Instance,
        run: u32,
        allowance: Duration,
    },
    /// Finds where the ports that it offers to the tunnel are.
    Locate {
        instance: Instance,
        run: u32,
    },
    /// Tells when the update window opens and closes.
    WatchWindow,
    /// Tells when a container should have another number of these copies.
    Scale(Vec<Instance>),
}

impl Job {
    pub fn image(&self) -> Option<ImageRef> {
        match self {
            Self::Fetch { instance, .. } => Some(instance.image()),
            _ => None,
        }
    }

    /// Whether `other`, which is under way, makes this one needless.
    pub fn is_served_by(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Fetch { instance: ours, .. }, Self::Fetch { instance: theirs, .. }) => {
                self.image() == other.image() && ours.shape.login == theirs.shape.login
            }
            (
                Self::Probe { instance: ours, run, .. },
                Self::Probe { instance: theirs, run: same, .. },
            ) => {
                (&ours.id, run, &ours.shape.container.health)
                    == (&theirs.id, same, &theirs.shape.container.health)
            }
            (
                Self::Locate { instance: ours, run },
                Self::Locate { instance: theirs, run: same },
            ) => (&ours.id, run) == (&theirs.id, same),
            _ => self == other,
        }
    }
}

/// An image that is needed and has not arrived.
#[derive(Debug, Default)]
struct Fetch {
    failures: u32,
    /// Those that spent bytes on a metered link.
    costly_failures: u32,
    rests_until: Option<Instant>,
    problem: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Saved {
    Yes,
    NotYet,
    Failed,
}

pub struct Workload {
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
    /// A drain has ended, and nothing has started since.
    is_resuming: bool,

    found: Vec<Found>,
    seen_at: Option<Instant>,
    /// Something was done since the listing.
    acted: bool,
    outage: Option<String>,
    boot: String,
    same_boot: bool,
    /// A new order has come, so a job that failed before it runs again.
    reordered: bool,

    tracks: BTreeMap<InstanceId, Track>,
    fetches: BTreeMap<ImageRef, Fetch>,
    /// Since when every container has been ready.
    ready_since: Option<Instant>,
    untidy: bool,
    events: Vec<(Level, &'static str, String)>,
}

impl Workload {
    pub fn new(
        name: DeploymentName,
        progress: Progress,
        allow: BTreeSet<Permission>,
        boot: String,
    ) -> Self {
        let mut workload = Self {
            same_boot: progress.boot == boot,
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
            is_resuming: false,
            found: Vec::new(),
            seen_at: None,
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
        workload
    }

    pub fn order(&mut self, order: &Order) {
        if order.is_older_than(self.progress.stamp) {
            return;
        }
        // Saved with the next change that matters.
        self.progress.stamp = order.stamp;
        self.hold = None;
        match &order.command {
            Command::Hold(hold) => self.hold = Some(hold.clone()),
            Command::Keep => {
                if self.progress.stay() {
                    self.changed();
                }
            }
            Command::Run { release, attempt, timing } => {
                self.timing = *timing;
                if self.progress.active.as_ref() == Some(&release.id) {
                    self.progress.placed = timing.since;
                }
                if self.progress.want(release, *attempt) {
                    self.tracks.values_mut().for_each(Track::forgive);
                    self.fetches.values_mut().for_each(|fetch| *fetch = Fetch::default());
                    self.reordered = true;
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

    pub fn set_metered(&mut self, is_metered: bool) {
        if std::mem::replace(&mut self.is_metered, is_metered) && !is_metered {
            self.fetches.values_mut().for_each(|fetch| *fetch = Fetch::default());
        }
    }

    pub fn set_allow(&mut self, allow: &BTreeSet<Permission>) {
        if self.allow != *allow {
            self.allow = allow.clone();
            self.retarget();
        }
    }

    pub fn observe(&mut self, listing: Result<Vec<Found>, Fault>, now: Instant) {
        self.found = match listing {
            Ok(found) => found,
            Err(fault) => return self.lose_runtime(&fault),
        };
        let watched = self.outage.take().is_none();
        (self.seen_at, self.acted) = (Some(now), false);
        for instance in self.running.clone() {
            let (life, container) = (self.life(&instance.id), &instance.shape.container);
            let started_at =
                self.found.iter().find(|one| one.id == instance.id).map_or(0, |one| one.started_at);
            let reordered = self.reordered;
            let unseen = self.same_boot && self.finished(&instance.id).is_none();
            let track = self.track_mut(&instance.id);
            track.see(life, container.stop_timeout(), watched, now);
            track.see_start(started_at, now);
            // A job that ended while the agent was not running.
            if let Some(Life::Exited(code)) = life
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

    pub fn is_cut_off(&self) -> bool {
        self.outage.is_some()
    }

    pub fn step(&mut self, now: Instant) -> Step {
        if self.is_cut_off() {
            return Step::Wait(None);
        }
        let Some(seen_at) = self.seen_at else { return Step::List };
        let due = |track: &Track| track.ending.as_ref().is_some_and(|(_, due)| *due <= seen_at);
        if let Some(instance) =
            self.running.iter().find(|one| self.tracks.get(&one.id).is_some_and(due))
        {
            return Step::Examine(instance.id.clone());
        }
        self.judge(seen_at, now);
        let is_drained = self.is_drained();
        if !is_drained && self.swap() {
            // Old containers may have changed unseen while they were only staged.
            self.running.clone().iter().for_each(|one| self.adopt(&one.id, now));
        }
        let known = self.progress.active.is_some() || self.progress.wanted == Wanted::Nothing;
        let stage = if self.stages_by_creating() { &self.staged[..] } else { &[] };
        let goal = Goal { run: known.then_some(&self.running), stage };
        let actions = match is_drained {
            true => planner::drain(&self.found, &|id| self.standing(id)),
            false => planner::plan(goal, &self.found, &|id| self.standing(id)),
        };
        if !actions.is_empty() {
            return Step::Act(actions);
        } else if self.acted {
            return Step::List;
        }
        self.judge(seen_at, now);
        let settled = self.found.iter().all(|one| self.instance(&one.id).is_some());
        if settled && (known || self.is_absent()) && std::mem::take(&mut self.untidy) {
            return Step::Tidy([&self.running[..], &self.staged].concat());
        } else if self.is_absent() {
            return Step::End;
        }
        let fetches = self.fetches.values().filter_map(|fetch| fetch.rests_until);
        let timers = self
            .tracks
            .values()
            .flat_map(Track::timers)
            .chain(fetches)
            .chain(self.probation_ends());
        Step::Wait(timers.filter(|at| *at > seen_at).min())
    }

    /// Whether nothing of the deployment is here, or asked for.
    fn is_absent(&self) -> bool {
        self.found.is_empty()
            && self.progress.wanted_id().is_none()
            && self.hold.is_none()
            && !self.has_ahead()
    }

    fn has_ahead(&self) -> bool {
        self.progress.ahead.is_some() || self.ahead_hold.is_some()
    }

    fn adopt(&mut self, id: &InstanceId, now: Instant) {
        if self.life(id) == Some(Life::Running) && self.track_mut(id).up_since.is_none() {
            self.track_mut(id).started(now);
        }
    }

    /// One fetch for each release, so that a stalled update holds up no recovery.
    pub fn jobs(&self) -> Vec<Job> {
        if self.is_drained() {
            return Vec::new();
        }
        let fetch = |instances: &[Instance]| {
            instances.iter().find_map(|instance| {
                let fetch = self.fetches.get(&instance.image())?;
                let limit = FIRST_PULL_LIMIT * (1 << fetch.failures.min(6));
                let due = !self.is_cut_off() && !self.is_future(fetch.rests_until);
                due.then(|| Job::Fetch { instance: instance.clone(), limit })
            })
        };
        let probes = self.running.iter().filter_map(|instance| {
            let track = self.tracks.get(&instance.id).filter(|track| track.up_since.is_some())?;
            let start_period = instance.shape.container.health.as_ref()?.start_period;
            let allowance = match self.probation() {
                Some(probation) => probation.max(FIRST_CHECK_ON_PROBATION),
                None => FIRST_CHECK,
            };
            let allowance = allowance.max(start_period.map(|span| span.0).unwrap_or_default());
            Some(Job::Probe { instance: instance.clone(), run: track.run, allowance })
        });
        let locates =
            self.running.iter().filter(|one| !one.shape.container.tunnel.is_empty()).filter_map(
                |instance| {
                    let track =
                        self.tracks.get(&instance.id).filter(|track| track.up_since.is_some())?;
                    Some(Job::Locate { instance: instance.clone(), run: track.run })
                },
            );
        fetch(&self.running)
            .into_iter()
            .chain(fetch(&self.staged))
            .chain(fetch(&self.ahead))
            .chain(self.awaits_window().then_some(Job::WatchWindow))
            .chain(self.scalings())
            .chain(probes)
            .chain(locates)
            .collect()
    }

    pub fn take_events(&mut self) -> Vec<(Level, &'static str, String)> {
        std::mem::take(&mut self.events)
    }

    fn is_future(&self, time: Option<Instant>) -> bool {
        time > self.seen_at
    }

    fn instance(&self, id: &InstanceId) -> Option<&Instance> {
        self.running.iter().chain(&self.staged).find(|instance| instance.id == *id)
    }

    fn life(&self, id: &InstanceId) -> Option<Life> {
        self.found.iter().find(|one| one.id == *id).map(|one| one.life)
    }

    fn track_mut(&mut self, id: &InstanceId) -> &mut Track {
        self.tracks.entry(id.clone()).or_default()
    }

    fn finished(&self, id: &InstanceId) -> Option<i32> {
        let code = *self.progress.finished.get(&id.to_string())?;
        // A later release may want the same container to keep running.
        self.instance(id)
            .is_some_and(|one| is_final(one.shape.container.restart, code))
            .then_some(code)
    }

    fn standing(&self, id: &InstanceId) -> Standing {
        let image = self.instance(id).map(|instance| instance.image());
        let lacks_image =
            self.life(id).is_none() && image.is_some_and(|image| self.fetches.contains_key(&image));
        let new = Track::default();
        let track = self.tracks.get(id).unwrap_or(&new);
        // What is obsolete waits for no verdict, and what is unhealthy stops before it backs off.
        let obsolete = self.instance(id).is_none();
        let rests =
            self.is_future(track.rests_until) && (!track.must_restart || track.is_obstructed());
        Standing {
            finished: self.finished(id),
            resting: lacks_image
                || self.is_passed_over(id)
                || rests
                || (track.ending.is_some() && !obsolete),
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
            || succeeding
            || (self.life(id) == Some(Life::Running) && healthy)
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
