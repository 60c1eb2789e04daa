//! Steering rollouts by hand, and looking at their past.

use super::deploy::{self, Applied, ChangeOptions};
use super::lookup;
use super::observer::Observer;
use super::wait::{self, Aftermath, Pending};
use crate::control::deployment::{change, secrets};
use crate::control::error::{ErrorKind, OpResult, Remedy};
use crate::control::manifest::Deployment;
use crate::control::rollout::driver::RolloutDriver;
use crate::control::rollout::history::{self, History, Outcome, Revision};
use crate::control::rollout::propose::RolloutOptions;
use crate::control::rollout::report::RolloutReport;
use crate::control::rollout::step::{self, Step};
use crate::control::rollout::subject::RolloutSubject;
use crate::control::state::live::LiveFleet;
use crate::control::store::bucket::for_each;
use crate::control::store::target::Target;
use crate::protocol::names::DeploymentName;
use crate::protocol::plan::Entry;
use crate::protocol::rollout::{RolloutProgress, State};
use crate::protocol::upgrade::Upgrade;
use std::time::Duration;

async fn load(
    target: &Target,
    subject: &RolloutSubject,
    observer: &mut impl Observer,
) -> OpResult<LiveFleet> {
    if let Some(name) = subject.deployment() {
        return lookup::fleet_with(target, name, observer).await;
    }
    let mut fleet = LiveFleet::take(target).await?;
    subject.reload(&mut fleet).await?;
    if fleet.upgrades.orders.is_empty() {
        let cause = format!("fleet {} has had no upgrade", target.fleet);
        return Err(ErrorKind::NotFound.because(cause).with(Remedy::SendUpgrade));
    }
    Ok(fleet)
}

/// Fails unless the subject's rollout calls for `step`.
async fn take_step(fleet: &mut LiveFleet, subject: &RolloutSubject, step: Step) -> OpResult<()> {
    let Some(&RolloutProgress { id, state, .. }) = subject.progress(fleet.snapshot()) else {
        return Err(ErrorKind::NotFound.because(format!("no rollout of {subject} is under way")));
    };
    if step::take(fleet, subject, id, &step).await? {
        return Ok(());
    }
    let conflict = |cause: String| ErrorKind::Conflict.because(cause);
    Err(match state {
        State::Halted => conflict(format!(
            "the rollout of {subject} is halted; send a version again to start another"
        )),
        State::Done | State::Staged => {
            conflict(format!("the rollout of {subject} is {}", state.as_str()))
        }
        _ => conflict(format!("someone else has just changed the rollout of {subject}"))
            .with(Remedy::SeeRolloutStatus(subject.deployment().cloned())),
    })
}

/// Keeps a rollout from beginning another wave.
pub(crate) async fn pause(
    target: &Target,
    subject: &RolloutSubject,
    observer: &mut impl Observer,
) -> OpResult<()> {
    let mut fleet = load(target, subject, observer).await?;
    if subject.progress(fleet.snapshot()).is_some_and(|rollout| rollout.state == State::Paused) {
        return Ok(());
    }
    take_step(&mut fleet, subject, Step::Pause).await
}

/// Takes up a rollout that is paused, staged or without a driver. Gives none if it had no waves,
/// and so went to every device at once.
pub(crate) async fn resume(
    target: &Target,
    subject: &RolloutSubject,
    max_failures: Option<u32>,
    now: bool,
    observer: &mut impl Observer,
) -> OpResult<Option<Pending>> {
    let mut fleet = load(target, subject, observer).await?;
    take_step(&mut fleet, subject, Step::Resume { max_failures, now }).await?;
    Ok(Pending::if_under_way(fleet, subject.clone()))
}

pub(crate) enum Undone {
    Halted(Aftermath, Pending),
    WentBack(Applied),
}

/// Halts the rollout. If a deployment has none, or `revision` is given, puts an earlier version back.
pub(crate) async fn undo(
    target: &Target,
    subject: &RolloutSubject,
    revision: Option<u32>,
    observer: &mut impl Observer,
) -> OpResult<Undone> {
    let mut fleet = load(target, subject, observer).await?;
    if let Some(name) = subject.deployment()
        && (revision.is_some() || subject.progress(fleet.snapshot()).is_none())
    {
        return go_back(fleet, name, revision, observer).await.map(Undone::WentBack);
    }
    take_step(&mut fleet, subject, Step::Undo).await?;
    let aftermath = wait::after_halt(&mut fleet, subject).await;
    let names = Vec::from_iter(subject.deployment().cloned());
    Ok(Undone::Halted(aftermath, Pending::deployments(fleet, names, Duration::ZERO)))
}

/// The revision with `number`, or else the one before `current`.
fn earlier<'a>(
    history: &'a History,
    name: &DeploymentName,
    current: &Entry,
    number: Option<u32>,
) -> OpResult<&'a Revision> {
    let refusal = |cause: String| {
        Err(ErrorKind::Invalid.because(cause).with(Remedy::NameRevision(name.clone())))
    };
    let found = match number {
        Some(number) => history.revisions.iter().find(|one| one.number == number),
        None if history.last_halt(current).is_some() => {
            return refusal(format!(
                "the last rollout of {name} was halted, and so is undone already"
            ));
        }
        None if history.changed_only_secrets(current) => {
            return refusal(format!(
                "the last change to {name} was a secret, which only `fleetctl secret set` takes back"
            ));
        }
        None => history.before(current),
    };
    found.ok_or_else(|| {
        ErrorKind::NotFound
            .because(format!("{name} has no such version to go back to"))
            .with(Remedy::SeeHistory(name.clone()))
    })
}

async fn go_back(
    mut fleet: LiveFleet,
    name: &DeploymentName,
    number: Option<u32>,
    observer: &mut impl Observer,
) -> OpResult<Applied> {
    let current = change::planned(&fleet.plan, name)?;
    let history = history::read(&fleet.bucket, name).await?;
    let Revision { number, entry, .. } = earlier(&history, name, current, number)?;
    let Some(mut old) = change::version(&fleet, name, entry).await? else {
        return Err(ErrorKind::NotFound
            .because(format!("the spec of revision {number} is gone from the server")));
    };
    old.policy = current.policy.clone();
    for secret in old.spec.secrets() {
        if !secrets::exists(&fleet.bucket, &fleet.plan, secret).await? {
            let cause =
                format!("revision {number} uses the secret {secret}, which is gone; set it first");
            return Err(ErrorKind::NotFound.because(cause));
        }
    }
    let mut preview = change::preview(&mut fleet, old).await?;
    // A rollback is urgent, so it waits for no wave and no window. Every agent knows `now`, but that
    // would also break update locks, and run an earlier `[host]` again.
    let heeds_undo = |Deployment { spec, .. }: &Deployment| {
        spec.host.is_some() || spec.containers.values().any(|one| one.update_lock.is_some())
    };
    preview.is_undo = preview.old.iter().chain([&preview.new]).any(heeds_undo);
    let rollout = RolloutOptions {
        waves: Some(Vec::new()),
        supersede: true,
        now: !preview.is_undo,
        ..Default::default()
    };
    let options = ChangeOptions { rollout, ..Default::default() };
    deploy::enact(
        fleet,
        vec![preview],
        Default::default(),
        &options,
        &format!("{} {number}", history::UNDO),
        observer,
    )
    .await
}

/// How the latest change stands.
pub(crate) struct Status {
    /// Why the latest rollout was halted, if it was.
    pub halt_reason: Option<String>,
    /// None if the latest change has no rollout.
    pub report: Option<RolloutReport>,
    /// For following the change to its end, without driving it.
    pub pending: Pending,
}

pub(crate) async fn status(
    target: &Target,
    subject: &RolloutSubject,
    observer: &mut impl Observer,
) -> OpResult<Status> {
    let mut fleet = load(target, subject, observer).await?;
    let halt_reason = match subject {
        RolloutSubject::Deployment(name) => {
            let history = history::read(&fleet.bucket, name).await?;
            fleet.plan.entry(name).and_then(|entry| history.last_halt(entry)).map(String::from)
        }
        RolloutSubject::Agent => {
            fleet.upgrades.orders.last().and_then(|order| order.halted.clone())
        }
    };
    let report = RolloutDriver::new(&mut fleet, subject, false).await?.map(|driver| driver.report);
    let pending = match subject.deployment() {
        Some(name) if report.as_ref().is_none_or(|report| report.state == State::Staged) => {
            let probation = fleet.probation(name).await?;
            Pending::deployments(fleet, vec![name.clone()], probation)
        }
        _ => Pending::rollout(fleet, subject.clone(), false),
    };
    Ok(Status { halt_reason, report, pending })
}

/// What has become of a version.
#[derive(Debug, PartialEq)]
pub(crate) enum Standing {
    Current,
    /// It is the candidate of a rollout in this state.
    Rolling(State),
    /// Devices run it until the rollout reaches them.
    Stable,
    Halted(String),
    /// Another version came before its rollout ended.
    Superseded,
    Replaced,
}

impl Standing {
    fn of(revision: &Revision, current: Option<&Entry>) -> Self {
        let is_it = |entry: &Entry| entry.since() == revision.entry.since();
        match (&revision.outcome, current) {
            (Outcome::Halted(reason), _) => Self::Halted(reason.clone()),
            (_, Some(entry)) if is_it(entry) => {
                entry.course().map_or(Self::Current, |rollout| Self::Rolling(rollout.state))
            }
            (_, Some(entry)) if entry.stable().is_some_and(is_it) => Self::Stable,
            (Outcome::Begun, _) => Self::Superseded,
            (Outcome::Applied, _) => Self::Replaced,
        }
    }
}

pub(crate) struct PastVersion {
    pub revision: Revision,
    pub standing: Standing,
    /// None if its spec is gone from the server.
    pub deployment: Option<Deployment>,
}

/// A deployment's latest versions, the oldest first.
pub(crate) async fn versions(
    target: &Target,
    name: &DeploymentName,
    observer: &mut impl Observer,
) -> OpResult<Vec<PastVersion>> {
    let fleet = &lookup::fleet_with(target, name, observer).await?;
    let versions =
        for_each(history::read(&fleet.bucket, name).await?.revisions, |revision| async {
            Ok(PastVersion {
                standing: Standing::of(&revision, fleet.plan.entry(name)),
                deployment: change::version(fleet, name, &revision.entry).await?,
                revision,
            })
        });
    Ok(versions.await?)
}

/// The latest upgrades of the agent, the oldest first.
pub(crate) async fn upgrades(target: &Target) -> OpResult<Vec<Upgrade>> {
    Ok(load(target, &RolloutSubject::Agent, &mut ()).await?.upgrades.orders)
}
