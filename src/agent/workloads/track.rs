//! The recent past of one instance, kept in memory: its run, its health and its backoff.

use super::drift::{Kind, Known};
use super::wall_clock::NextRun;
use crate::agent::runtime::ContainerState;
use crate::net::backoff::Backoff;
use crate::protocol::condition::HostCode;
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;
use tokio::time::Instant;
use vecmap::VecMap;

pub(super) const RETRY: Backoff =
    Backoff { first: Duration::from_secs(1), cap: Duration::from_mins(5) };
/// A run this long forgives the crashes before it.
const STEADY: Duration = Duration::from_mins(2);
/// However short its runs were, a crash loop is over only after a run this long.
const CALM: Duration = Duration::from_secs(10);
/// An exit that may be someone's doing (a shutdown, `podman rm`) waits this long to be judged.
const GRACE: Duration = Duration::from_secs(1);
/// How long past its stop timeout a container may be neither up nor down.
const STUCK: Duration = Duration::from_secs(30);
/// Failures in a row after which the container itself is suspect: an automatic port may be taken.
const RECREATE_EVERY: u32 = 3;
/// For a repair after which the same fault is there again.
const REPAIRS: Backoff = Backoff { first: Duration::from_secs(1), cap: Duration::from_hours(1) };
/// A fault that stays away this long past its backoff was mended.
const MENDED: Duration = Duration::from_secs(30);
/// Repairs in a row after which that is a condition.
const FUTILE: u32 = 3;

/// Words for what stands in the way, with the condition that it raises, if any.
pub(super) type Problem = (Option<HostCode>, String);

/// The attempts at one kind of repair.
#[derive(Debug)]
pub(super) struct Repair {
    tries: u32,
    pub rests_until: Instant,
    error: Option<String>,
}

impl Repair {
    pub(super) fn new(now: Instant) -> Self {
        Self { tries: 0, rests_until: now, error: None }
    }

    pub(super) fn note(&mut self, error: Option<String>, now: Instant) {
        let earlier = if now > self.rests_until + MENDED { 0 } else { self.tries };
        // The first may be followed at once by another.
        let rest = REPAIRS.delay(earlier) * u32::from(earlier > 0 || error.is_some());
        *self = Self { tries: earlier.saturating_add(1), rests_until: now + rest, error };
    }

    pub(super) fn is_futile(&self) -> bool {
        self.tries >= FUTILE
    }

    /// Why the fault is still there, unless it is too early to say.
    pub(super) fn setback(&self, now: Instant) -> Option<String> {
        let failed = self.error.as_ref().map(|error| format!("can't be mended: {error}"));
        let futile = self.is_futile().then(|| "mending that doesn't last".into());
        failed.or(futile).filter(|_| now <= self.rests_until + MENDED)
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(super) enum Checkup {
    /// Has not passed a check in this run.
    #[default]
    Starting,
    Healthy,
    /// Has failed, but fewer times than its retries.
    Failing,
    Unhealthy(String),
}

/// The end of a run, not judged yet.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Ending {
    Exited(i32),
    Unhealthy(String),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Trouble {
    /// The release's own.
    Crash(String),
    /// The device's.
    Obstacle(Problem),
}

#[derive(Debug, Default)]
pub(super) struct Track {
    /// Counts the runs that this agent has seen.
    pub run: u32,
    pub up_since: Option<Instant>,
    pub checkup: Checkup,
    /// Where this run's ports are, of those that the tunnel may reach.
    pub addresses: BTreeMap<u16, SocketAddr>,
    /// As the runtime gave it for this run.
    started_at: Option<i64>,
    /// With the time to judge it.
    pub ending: Option<(Ending, Instant)>,
    pub trouble: Option<Trouble>,
    pub restarts: u32,
    pub crashes: u32,
    /// The runs that ended as unhealthy.
    pub failed_checks: u32,
    pub rests_until: Option<Instant>,
    pub must_restart: bool,
    pub must_recreate: bool,
    pub is_being_recreated: bool,
    /// This agent made the container, and has not lost the runtime since.
    pub is_pristine: bool,
    pub failures: u32,
    pub ended_at: Option<Instant>,
    /// This run never passed its check, however long it was given.
    pub never_worked: bool,
    /// When podman last wrote its rules in the firewall.
    pub connected_at: Option<Instant>,
    pub known: Known,
    pub repairs: VecMap<Kind, Repair>,
    /// Of one with a schedule: whether it is to start, by when, and how many runs it has skipped since it last did.
    pub is_due: bool,
    pub due_until: Option<Instant>,
    pub skips: u32,
    pub next_run: Option<NextRun>,
    stuck_at: Option<Instant>,
    last_run: Duration,
}

impl Track {
    /// Takes in a listing. Unless it was `watched`, a failed run may be the runtime's doing.
    pub(super) fn see(
        &mut self,
        life: Option<ContainerState>,
        stop_timeout: Duration,
        watched: bool,
        now: Instant,
    ) {
        self.stuck_at = (life == Some(ContainerState::Changing))
            .then(|| self.stuck_at.unwrap_or(now + stop_timeout + STUCK));
        self.must_recreate |= self.stuck_at.is_some_and(|at| at <= now);
        match life {
            Some(ContainerState::Running) if self.up_since.is_none() => self.started(now),
            Some(ContainerState::Running | ContainerState::Paused | ContainerState::Changing) => {}
            Some(ContainerState::Exited(code)) => {
                let expected = self.must_restart;
                if self.stopped(now) && !expected && (watched || code == 0) {
                    let grace = if matches!(code, 0 | 137 | 143) { GRACE } else { Duration::ZERO };
                    (self.ending, self.ended_at) =
                        (Some((Ending::Exited(code), now + grace)), Some(now));
                }
            }
            Some(ContainerState::Created) | None => {
                self.stopped(now);
                self.ending = None;
                self.must_recreate &= life.is_some();
            }
        }
    }

    /// Someone may have restarted it between two listings, and then it has another address.
    pub(super) fn see_start(&mut self, started_at: i64, now: Instant) {
        if self.up_since.is_some() && self.started_at.is_some_and(|known| known != started_at) {
            self.started(now);
        }
        self.started_at = Some(started_at);
    }

    pub(super) fn started(&mut self, now: Instant) {
        self.restarts += u32::from(self.run > 0);
        self.run += 1;
        (self.is_due, self.due_until, self.skips) = (false, None, 0);
        (self.addresses, self.started_at) = Default::default();
        (self.up_since, self.checkup, self.ending) = (Some(now), Checkup::Starting, None);
        (self.connected_at, self.never_worked) = (Some(now), false);
        (self.known.has_checked_flows, self.known.has_lost_bridge) = (false, false);
        self.known.setup.nodes.clear();
        self.succeeded();
    }

    /// Tells whether it was up.
    pub(super) fn stopped(&mut self, now: Instant) -> bool {
        self.must_restart = false;
        let Some(since) = self.up_since.take() else { return false };
        self.last_run = now - since;
        if self.last_run >= STEADY && !self.never_worked {
            self.crashes = 0;
        }
        true
    }

    pub(super) fn succeeded(&mut self) {
        self.failures = 0;
        self.trouble.take_if(|trouble| matches!(trouble, Trouble::Obstacle(_)));
    }

    /// The first restart is immediate.
    pub(super) fn crashed(&mut self, reason: String, now: Instant) {
        if self.up_since.is_some_and(|since| now - since >= STEADY) && !self.never_worked {
            self.crashes = 0;
        }
        self.rests_until = self.crashes.checked_sub(1).map(|earlier| now + RETRY.delay(earlier));
        self.crashes = self.crashes.saturating_add(1);
        self.trouble = Some(Trouble::Crash(reason));
    }

    pub(super) fn failed(&mut self, trouble: Trouble, now: Instant) {
        self.rests_until = Some(now + RETRY.delay(self.failures));
        self.failures = self.failures.saturating_add(1);
        self.must_recreate = self.failures.is_multiple_of(RECREATE_EVERY);
        self.trouble = Some(trouble);
    }

    /// When this run will have outlived a crash loop, by lasting twice as long as the run before.
    fn calm_at(&self) -> Option<Instant> {
        Some(self.up_since.filter(|_| self.crashes > 1)? + (self.last_run * 2).clamp(CALM, STEADY))
    }

    /// The last crash, if it has crashed again and again and has not outlived that.
    pub(super) fn crash_loop(&self, now: Option<Instant>) -> Option<&String> {
        let is_looping = match self.up_since {
            Some(_) => self.calm_at() > now,
            None => self.crashes.max(self.failures) > 1,
        };
        match &self.trouble {
            Some(Trouble::Crash(reason)) if is_looping => Some(reason),
            _ => None,
        }
    }

    pub(super) fn has_crashed(&self) -> bool {
        matches!(self.trouble, Some(Trouble::Crash(_)))
    }

    pub(super) fn obstacle(&self) -> Option<&Problem> {
        match &self.trouble {
            Some(Trouble::Obstacle(problem)) => Some(problem),
            _ => None,
        }
    }

    /// A new order gets a fresh chance at once.
    pub(super) fn forgive(&mut self) {
        (self.crashes, self.failures, self.rests_until, self.trouble) = (0, 0, None, None);
    }

    pub(super) fn timers(&self) -> impl Iterator<Item = Instant> {
        [
            self.rests_until,
            self.due_until,
            self.stuck_at,
            self.calm_at(),
            self.ending.as_ref().map(|(_, due)| *due),
        ]
        .into_iter()
        .flatten()
    }
}
