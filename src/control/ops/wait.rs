//! Waiting: for a change to reach the devices, and for devices or deployments to be in some state.

use super::observer::{Event, Observer, notify};
use super::{gc, lookup};
use crate::control::error::Remedy;
use crate::control::error::{ErrorKind, OpError, OpResult, StoreError};
use crate::control::rollout::driver::{Pacer, RolloutDriver};
use crate::control::rollout::history;
use crate::control::rollout::lease;
use crate::control::rollout::report::{Ending, RolloutReport};
use crate::control::rollout::subject::RolloutSubject;
use crate::control::state::live::LiveFleet;
use crate::control::state::settle::DeploymentProgress;
use crate::control::state::status::{self, DeploymentState, DeploymentStatus, Phase};
use crate::control::state::watch::listening_after;
use crate::control::store::target::Target;
use crate::protocol::names::DeploymentName;
use crate::protocol::plan::Entry;
use crate::protocol::rollout::RolloutProgress;
use crate::protocol::spec::SpecHash;
use crate::sys::text;
use std::time::Duration;
use tokio::time::Instant;

pub use crate::control::state::wait::{Condition, DeploymentCondition, DeviceCondition};

/// On top of the probation, unless a timeout is given.
const DEFAULT_TIMEOUT: Duration = Duration::from_mins(15);
const LONGEST_TIMEOUT: Duration = Duration::from_hours(24 * 365);
const LOOK_EVERY: Duration = Duration::from_millis(100);
const READ_EVERY: Duration = Duration::from_secs(1);
/// How long a halt waits to see devices back on the stable version.
const RETURN_WAIT: Duration = Duration::from_secs(30);

/// A change that is stored, and that devices have yet to carry out.
#[must_use = "a rollout stays in its first wave until `drive` or `settle` moves it on"]
pub struct Pending {
    fleet: LiveFleet,
    rollouts: Vec<RolloutSubject>,
    /// Otherwise the rollouts are only watched.
    drives: bool,
    /// The deployments that have no rollout under way.
    others: Vec<DeploymentName>,
    probation: Duration,
    /// The change replaced stored values. Erasing them waits until the caller has heard of the change.
    needs_gc: bool,
}

impl Pending {
    pub(super) fn with_gc(self, needs_gc: bool) -> Self {
        Self { needs_gc, ..self }
    }

    /// Erases what the change made unused, for a caller that drives its rollouts by other means.
    pub(crate) async fn tidy(mut self, observer: &mut impl Observer) -> OpResult<()> {
        if self.needs_gc { gc::after_change(&mut self.fleet, observer).await } else { Ok(()) }
    }

    pub(super) fn deployments(
        fleet: LiveFleet,
        names: Vec<DeploymentName>,
        probation: Duration,
    ) -> Self {
        let is_rolling = |name: &DeploymentName| {
            fleet
                .plan
                .entry(name)
                .and_then(Entry::course)
                .is_some_and(RolloutProgress::is_under_way)
        };
        let (rolling, others): (Vec<_>, _) = names.into_iter().partition(is_rolling);
        let rollouts = rolling.into_iter().map(RolloutSubject::Deployment).collect();
        Self { fleet, rollouts, drives: true, others, probation, needs_gc: false }
    }

    pub(super) fn rollout(fleet: LiveFleet, subject: RolloutSubject, drives: bool) -> Self {
        Self {
            fleet,
            rollouts: vec![subject],
            drives,
            others: Vec::new(),
            probation: Duration::ZERO,
            needs_gc: false,
        }
    }

    /// None if the subject has no rollout under way.
    pub(super) fn if_under_way(fleet: LiveFleet, subject: RolloutSubject) -> Option<Self> {
        let rollout = subject.progress(fleet.snapshot());
        rollout
            .is_some_and(RolloutProgress::is_under_way)
            .then(|| Self::rollout(fleet, subject, true))
    }
}

/// What came of a change by the time that the wait ended.
#[derive(Debug, Default)]
#[must_use = "devices may have failed"]
#[non_exhaustive]
pub struct Outcome {
    /// The rollouts that did not get to their end.
    pub unfinished: Vec<UnfinishedRollout>,
    pub(crate) finished: Vec<RolloutReport>,
    /// The deployments without a rollout. They are waited for only once every rollout is done.
    pub deployments: Vec<DeploymentProgress>,
}

impl Outcome {
    /// Whether every rollout is done, and every online device has taken the change or holds it
    /// back as it was told to.
    pub fn is_success(&self) -> bool {
        let has_worked =
            |one: &DeploymentProgress| !one.runs_nowhere() && one.unfinished().next().is_none();
        self.unfinished.is_empty() && self.deployments.iter().all(has_worked)
    }
}

/// A rollout that was halted, paused or replaced, or is still going.
#[derive(Debug)]
#[non_exhaustive]
pub struct UnfinishedRollout {
    pub report: RolloutReport,
    /// Set if this wait saw it halt.
    pub aftermath: Option<Aftermath>,
    /// Whether this wait only watched it.
    pub(crate) was_watched: bool,
}

/// What devices do after a halt.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Aftermath {
    /// Those that took the upgrade go back to their previous agent.
    PreviousAgent,
    /// There is no stable version, so they keep what they have.
    NoStableVersion,
    /// They are going back to this spec.
    Returning(SpecHash),
    /// Those that are online are back on this spec.
    Returned(SpecHash),
}

/// Erases what the change made unused, and drives any rollouts through their waves.
///
/// Without a timeout, it goes on until they end. It outlasts a loss of NATS.
pub async fn drive(
    mut pending: Pending,
    timeout: Option<Duration>,
    observer: &mut impl Observer,
) -> Result<Outcome, OpError> {
    follow_rollouts(&mut pending, timeout, observer).await
}

/// As [`drive`], and then waits until every online device has taken the rest of the change, or has
/// failed to. Without a timeout, that part may take the probation and 15 minutes.
pub async fn settle(
    mut pending: Pending,
    timeout: Option<Duration>,
    observer: &mut impl Observer,
) -> Result<Outcome, OpError> {
    let mut outcome = follow_rollouts(&mut pending, timeout, observer).await?;
    if outcome.unfinished.is_empty() {
        outcome.deployments = follow_deployments(pending, timeout, observer).await?;
    }
    Ok(outcome)
}

/// Waits until `condition` holds. It fails early if waiting would not help.
pub async fn until(
    target: &Target,
    condition: &Condition,
    timeout: Duration,
) -> Result<(), OpError> {
    reach(LiveFleet::take(target).await?, condition, timeout).await
}

async fn reach(mut fleet: LiveFleet, condition: &Condition, timeout: Duration) -> OpResult<()> {
    condition.wait(&mut fleet, timeout).await?;
    let Condition::Deployments(names, DeploymentCondition::Ready) = condition else {
        return Ok(());
    };
    for (name, entry) in names.iter().filter_map(|name| Some((name, fleet.plan.entry(name)?))) {
        if let Some(halt) = history::failure(&fleet.bucket, name, entry).await? {
            let cause =
                format!("the last rollout of {name} was halted: {}", text::escape(&halt.reason));
            return Err(ErrorKind::Failed.because(cause).with(Remedy::SeeHistory(name.clone())));
        }
    }
    Ok(())
}

/// Waits until a deployment is ready, or else every deployment that has a device to run on.
pub(crate) async fn until_ready(
    target: &Target,
    name: Option<DeploymentName>,
    timeout: Duration,
) -> OpResult<()> {
    let fleet = LiveFleet::take(target).await?;
    let names = match name {
        Some(name) => lookup::require_deployment(&fleet, &name).map(|()| vec![name])?,
        None => {
            let can_run =
                |entry: &Entry| fleet.snapshot().selected(&entry.selector).any(|one| one.can_run());
            let runnable = fleet.plan.entries().filter(|(_, entry)| can_run(entry));
            runnable.map(|(name, _)| name.clone()).collect()
        }
    };
    reach(fleet, &Condition::Deployments(names, DeploymentCondition::Ready), timeout).await
}

/// Tells the observer, once each, that NATS was lost and that it is back.
#[derive(Default)]
pub(crate) struct Outage {
    is_on: bool,
}

impl Outage {
    pub(crate) fn update(
        &mut self,
        cause: Option<&StoreError>,
        observer: &mut impl Observer,
    ) -> OpResult<()> {
        if let Some(error) = cause.filter(|error| error.is_rejected_login()) {
            return Err(error.clone().into());
        }
        match (std::mem::replace(&mut self.is_on, cause.is_some()), cause) {
            (false, Some(error)) => notify(observer, Event::ConnectionLost(error)),
            (true, None) => notify(observer, Event::ConnectionBack),
            _ => Ok(()),
        }
    }
}

fn reports(drivers: &[RolloutDriver]) -> Vec<&RolloutReport> {
    drivers.iter().map(|driver| &driver.report).collect()
}

async fn follow_rollouts(
    pending: &mut Pending,
    timeout: Option<Duration>,
    observer: &mut impl Observer,
) -> OpResult<Outcome> {
    let Pending { fleet, rollouts, drives, needs_gc, .. } = pending;
    if *needs_gc {
        gc::after_change(fleet, observer).await?;
    }
    fleet.watch.refresh().await;
    let mut drivers = Vec::new();
    for subject in rollouts {
        drivers.extend(RolloutDriver::new(fleet, subject, *drives).await?);
    }
    if drivers.is_empty() {
        return Ok(Outcome::default());
    }
    let started = Instant::now();
    let mut pacer = Pacer::new(fleet);
    let mut outage = Outage::default();
    while let Some(advanced) =
        unless_interrupted(observer, pacer.advance(fleet, &mut drivers)).await
    {
        advanced?;
        outage.update(pacer.outage(), observer)?;
        notify(observer, Event::Rollouts(&reports(&drivers)))?;
        // A watcher stops when nobody drives.
        let is_moving =
            drivers.iter().any(|one| one.report.ending.is_none() && one.report.is_driven);
        let has_time = timeout.is_none_or(|timeout| started.elapsed() < timeout);
        if !is_moving
            || !has_time
            || unless_interrupted(observer, pacer.listen(fleet)).await.is_none()
        {
            break;
        }
    }
    notify(observer, Event::RolloutsLeft(&reports(&drivers)))?;
    let mut outcome = Outcome::default();
    for RolloutDriver { report, .. } in drivers {
        let mut aftermath = None;
        match report.ending {
            Some(Ending::Done) => {
                notify(observer, Event::RolledOut(&report))?;
                outcome.finished.push(report);
                continue;
            }
            Some(Ending::Halted) => {
                aftermath = unless_interrupted(observer, after_halt(fleet, &report.subject)).await;
                aftermath.as_ref().ok_or_else(|| ErrorKind::Cancelled.because("interrupted"))?;
            }
            // If this fails, the lease lapses by itself.
            None if *drives && pacer.outage().is_none() => {
                drop(lease::end(&fleet.bucket, report.id).await)
            }
            _ => {}
        }
        outcome.unfinished.push(UnfinishedRollout { report, aftermath, was_watched: !*drives });
    }
    Ok(outcome)
}

async fn unless_interrupted<T>(
    observer: &mut impl Observer,
    work: impl Future<Output = T>,
) -> Option<T> {
    tokio::select! {
        biased;
        () = observer.interrupted() => None,
        done = work => Some(done),
    }
}

/// Waits a little for a halt to take effect.
pub(super) async fn after_halt(fleet: &mut LiveFleet, subject: &RolloutSubject) -> Aftermath {
    let Some(name) = subject.deployment() else { return Aftermath::PreviousAgent };
    let Some(stable) = fleet.plan.entry(name).filter(|entry| entry.rollout.is_none()) else {
        return Aftermath::NoStableVersion;
    };
    let spec = stable.spec.clone();
    let is_returning = |status: DeploymentStatus| {
        status.phase == Phase::Working
            && !(status.serving && status.state == DeploymentState::OnProbation)
    };
    let deadline = Instant::now() + RETURN_WAIT;
    while status::statuses(fleet.snapshot(), name).any(|(_, status)| is_returning(status)) {
        if Instant::now() >= deadline {
            return Aftermath::Returning(spec);
        }
        fleet.watch.follow_for(LOOK_EVERY, drop).await;
    }
    Aftermath::Returned(spec)
}

async fn follow_deployments(
    pending: Pending,
    asked: Option<Duration>,
    observer: &mut impl Observer,
) -> OpResult<Vec<DeploymentProgress>> {
    let Pending { mut fleet, others, probation, .. } = pending;
    let mut all: Vec<_> = others.into_iter().map(DeploymentProgress::new).collect();
    let mut usual = probation + DEFAULT_TIMEOUT;
    for progress in &mut all {
        progress.blackout = fleet.host_time(&progress.name).await?;
        usual += progress.blackout;
    }
    let timeout = asked.unwrap_or(usual).min(LONGEST_TIMEOUT);
    let (mut deadline, mut downloaded) = (Instant::now() + timeout, None);
    let mut lost = None;
    let mut outage = Outage::default();
    let mut read_at = Instant::now();
    loop {
        let began = Instant::now();
        outage.update(lost.as_ref(), observer)?;
        if lost.is_none() && read_at.elapsed() > READ_EVERY {
            // Records only refine what is said of offline devices, so the wait goes on without them.
            let _ = tokio::time::timeout(READ_EVERY, fleet.follow_records()).await;
            read_at = Instant::now();
        }
        // While NATS is out of reach, silence says nothing about the devices.
        if lost.is_none() {
            for progress in &mut all {
                progress.update(fleet.snapshot(), began.into_std());
                notify(observer, Event::Progress(progress))?;
            }
        }
        // Unless the caller has set a limit, the time starts anew whenever a download gets on.
        let downloads = status::downloads(all.iter().flat_map(|one| one.devices.values()));
        if std::mem::replace(&mut downloaded, downloads) != downloads && asked.is_none() {
            deadline = began + timeout;
        }
        if all.iter().all(DeploymentProgress::is_settled) || Instant::now() >= deadline {
            return Ok(all);
        }
        let pause = listening_after(began, LOOK_EVERY);
        let listening = fleet.watch.follow_for(pause, |update| update.note_loss(&mut lost));
        if unless_interrupted(observer, listening).await.is_none() {
            return Err(ErrorKind::Cancelled.because("stopped waiting; devices carry on"));
        }
    }
}
