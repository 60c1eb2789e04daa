//! What a workload has going on in the background, and how a download backs off.

use super::Workload;
use crate::agent::host_change::Ask;
use crate::agent::runtime::{Instance, InstanceId};
use crate::agent::workloads::track::{Problem, RETRY};
use crate::net::backoff::Backoff;
use crate::protocol::names::DeploymentName;
use crate::protocol::spec::{ImageRef, Port, Schedule};
use std::time::Duration;
use tokio::time::Instant;

/// The least time that a container has to pass its first health check on probation, and the
/// time that it has after, when a slow boot is likelier than a bad release.
const FIRST_CHECK_ON_PROBATION: Duration = Duration::from_secs(10);
const FIRST_CHECK: Duration = Duration::from_mins(5);
/// Doubles at each failure, so that a link of any speed gets there in the end.
const FIRST_PULL_LIMIT: Duration = Duration::from_mins(30);
/// A layer that breaks off is downloaded again from its start.
const METERED_PULLS: Backoff =
    Backoff { first: Duration::from_mins(2), cap: Duration::from_hours(24) };
/// Before that applies. A rollout gives up on a device that waits for minutes.
const QUICK_RETRIES: u32 = 2;

/// What goes on in the background for as long as it is asked for.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Job {
    /// Gets this instance's image.
    Fetch {
        instance: Instance,
        limit: Duration,
    },
    /// Checks this instance's image, and fetches it again if it is damaged.
    Heal {
        instance: Instance,
        since: Instant,
        limit: Duration,
    },
    /// Gets what a new version has made onto the disk, such as a new volume's first files.
    Flush,
    /// Tells whether a process of the host has one of these.
    WatchPorts(Vec<Port>),
    /// Tells when it is this deployment's turn to swap.
    AwaitTurn,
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
    /// Has the locks tried again.
    WatchLocks,
    /// Tells when a run is due. `last` is the minute in which the latest began.
    Schedule {
        id: InstanceId,
        schedule: Schedule,
        last: i64,
    },
    ChangeHost(DeploymentName, Ask),
    /// Tells when a container should have another number of these copies.
    Scale(Vec<Instance>),
}

impl Job {
    pub(crate) fn image(&self) -> Option<ImageRef> {
        match self {
            Self::Fetch { instance, .. } => Some(instance.image()),
            _ => None,
        }
    }

    /// Whether `other`, which is under way, makes this one needless.
    pub(crate) fn is_served_by(&self, other: &Self) -> bool {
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
            (
                Self::Schedule { id, schedule, .. },
                Self::Schedule { id: theirs, schedule: same, .. },
            ) => (id, schedule) == (theirs, same),
            _ => self == other,
        }
    }
}

/// An image that is needed and has not arrived.
#[derive(Debug, Default)]
pub(super) struct Fetch {
    failures: u32,
    /// Those that spent bytes on a metered link.
    pub costly_failures: u32,
    pub rests_until: Option<Instant>,
    pub problem: Option<Problem>,
    /// For the registry's first answer.
    pub is_waiting: bool,
}

impl Fetch {
    pub(super) fn limit(&self) -> Duration {
        FIRST_PULL_LIMIT * (1 << self.failures.min(6))
    }

    pub(super) fn failed(&mut self, problem: Problem, costs: bool, now: Instant) {
        let delay = match self.costly_failures.checked_sub(QUICK_RETRIES) {
            Some(failures) if costs => METERED_PULLS.delay(failures),
            _ => RETRY.delay(self.failures),
        };
        (self.rests_until, self.problem, self.is_waiting) =
            (Some(now + delay), Some(problem), false);
        self.failures = self.failures.saturating_add(1);
        self.costly_failures = self.costly_failures.saturating_add(costs.into());
    }
}

impl Workload {
    /// For when a file has come, which may hold what they lack.
    pub(crate) fn hurry_fetches(&mut self) {
        self.fetches.values_mut().for_each(|fetch| fetch.rests_until = None);
    }

    /// One fetch for each release, so that a stalled update holds up no recovery.
    pub(crate) fn jobs(&self) -> Vec<Job> {
        if self.is_drained() {
            return self.check().into_iter().collect();
        }
        let fetch = |instances: &[Instance]| {
            instances.iter().find_map(|instance| {
                let fetch = self.fetches.get(&instance.image())?;
                let due = !self.is_cut_off() && !self.is_future(fetch.rests_until);
                due.then(|| Job::Fetch { instance: instance.clone(), limit: fetch.limit() })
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
            .chain(self.check())
            .chain(self.wait_job())
            .chain(self.lacks_locks().then_some(Job::WatchLocks))
            .chain(self.host_job())
            .chain(self.schedule_jobs())
            .chain(self.ready_since.map(|_| Job::Flush))
            .chain(self.scalings())
            .chain(probes)
            .chain(locates)
            .collect()
    }
}
