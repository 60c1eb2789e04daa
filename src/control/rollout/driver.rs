//! Follows rollouts to their ends, and drives them if asked to. It goes on after a loss of NATS.

use super::judge::{self, Deadlines, Judge};
use super::lease;
use super::report::{Ending, RolloutReport, WaveStatus};
use super::step::{self, Step};
use super::subject::RolloutSubject;
use super::waves::{self, Queue};
use crate::control::error::{OpResult, StoreError};
use crate::control::state::live::LiveFleet;
use crate::control::state::snapshot::{FleetSnapshot, Member};
use crate::control::state::status::{DeploymentStatus, Phase};
use crate::control::state::view::Liveness;
use crate::net::redial::RETURN_TIME;
use crate::protocol::names::DeviceId;
use crate::protocol::rollout::{RolloutProgress, State, Wave};
use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};
use tokio::time::Instant;

const LOOK_EVERY: Duration = Duration::from_millis(200);
const READ_EVERY: Duration = Duration::from_secs(1);
/// A turn this long means that this process or NATS was held up, and that heartbeats may be unread.
const STALL: Duration = Duration::from_millis(1500);
const CATCH_UP: Duration = Duration::from_millis(500);
/// For a pull or a download, on top of the probation.
const DEFAULT_DEADLINE: Duration = Duration::from_mins(15);

#[derive(Clone)]
pub(crate) struct RolloutDriver {
    drives: bool,
    judge: Judge,
    reached: BTreeSet<DeviceId>,
    deadline: Duration,
    lease_due: Instant,
    /// How long a `[host]` may keep a device off the air.
    blackout: Duration,
    pub report: RolloutReport,
}

impl RolloutDriver {
    /// None if the subject has no rollout.
    pub(crate) async fn new(
        fleet: &mut LiveFleet,
        subject: &RolloutSubject,
        drives: bool,
    ) -> Result<Option<Self>, StoreError> {
        if let RolloutSubject::Deployment(name) = subject
            && fleet.plan.entry(name).is_some_and(|entry| {
                entry.stable().is_some_and(|stable| stable.secrets != entry.secrets)
            })
        {
            fleet.load_records(|_| true).await?;
        }
        let Some(course) = subject.progress(fleet.snapshot()) else { return Ok(None) };
        let probation = match (subject, fleet.upgrades.orders.last()) {
            (RolloutSubject::Deployment(name), _) => fleet.probation(name).await?,
            (RolloutSubject::Agent, Some(order)) => order.probation.0 + order.connect_within.0,
            (RolloutSubject::Agent, None) => Duration::ZERO,
        };
        let blackout = match subject {
            RolloutSubject::Deployment(name) => fleet.host_time(name).await?,
            RolloutSubject::Agent => Duration::ZERO,
        };
        let deadline =
            course.policy.deadline.map_or(probation + blackout + DEFAULT_DEADLINE, |span| span.0);
        let is_driven =
            drives || (course.is_under_way() && lease::is_held(fleet, course.id).await?);
        let watcher = Self::watcher(fleet.snapshot(), subject, course, is_driven, deadline);
        Ok(Some(Self { drives, blackout, ..watcher }))
    }

    pub(super) fn watcher(
        fleet: FleetSnapshot<'_>,
        subject: &RolloutSubject,
        course: &RolloutProgress,
        is_driven: bool,
        deadline: Duration,
    ) -> Self {
        let report = RolloutReport {
            subject: subject.clone(),
            id: course.id,
            state: course.state,
            max_failures: course.policy.max_failures,
            waves: Vec::new(),
            unreached: 0,
            is_driven,
            ending: None,
        };
        let mut driver = Self {
            drives: false,
            judge: Judge::default(),
            reached: BTreeSet::new(),
            deadline,
            blackout: Duration::ZERO,
            lease_due: Instant::now(),
            report,
        };
        driver.look(fleet, SystemTime::UNIX_EPOCH);
        driver
    }

    /// How the subject's rollout stands now. One look can't tell that a device is too slow.
    pub(crate) fn glance(
        fleet: FleetSnapshot<'_>,
        subject: &RolloutSubject,
        is_driven: bool,
    ) -> Option<RolloutReport> {
        Some(
            Self::watcher(fleet, subject, subject.progress(fleet)?, is_driven, Duration::MAX)
                .report,
        )
    }

    /// Brings the report up to date, and gives the step that it calls for.
    pub(super) fn look(
        &mut self,
        fleet: FleetSnapshot<'_>,
        heard_since: SystemTime,
    ) -> Option<Step> {
        let Self { report, judge, reached, .. } = self;
        let subject = &report.subject;
        let Some(course) = subject.progress(fleet).filter(|course| course.id == report.id) else {
            report.ending = Some(if subject.has_finished(fleet, report.id) {
                Ending::Done
            } else {
                Ending::Taken
            });
            return None;
        };
        report.ending = match course.state {
            State::Done => Some(Ending::Done),
            State::Halted => Some(Ending::Taken),
            _ => None,
        };
        if report.ending.is_some() && !report.waves.is_empty() {
            return None;
        }
        report.state = course.state;
        report.max_failures = course.policy.max_failures;
        report.unreached = 0;
        report.waves = blank_waves(course);
        let deadlines = Deadlines {
            now: fleet.now,
            heard_since,
            blackout: subject.blackout(fleet) + self.blackout,
            deadline: self.deadline,
        };
        let members = subject.members(fleet, reached);
        let mut phases = Vec::new();
        for member in &members {
            let gate = course.gate(subject.salt(), member.id(), &member.labels);
            let Some((gate, wave)) =
                gate.and_then(|gate| Some((gate, report.waves.get_mut(gate.wave)?)))
            else {
                report.unreached += 1;
                continue;
            };
            let status = match waves::cordoned(subject.salt(), member) {
                Some(state) => DeploymentStatus::new(Phase::Offline, state),
                None => judge.weigh(
                    member.device,
                    gate,
                    subject.reported(fleet, member, gate),
                    &deadlines,
                ),
            };
            if !reached.contains(member.id()) {
                reached.insert(member.id().clone());
            }
            phases.push((gate.wave, status.phase));
            wave.devices.push((member.id().clone(), status));
        }
        let is_back = |member: &Member<'_>| {
            member.liveness == Liveness::Online
                && member.device.last_seen + RETURN_TIME >= heard_since
        };
        match judge::next_step(course, &phases, || Queue::of(subject.salt(), course, &members))? {
            _ if !course.is_under_way() => None,
            Step::Halt(_) => Some(Step::Halt(report.first_failure())),
            // Until each has been heard since an outage, it is not known who can be in a wave.
            _ if deadlines.now < heard_since && !members.iter().all(is_back) => None,
            step => Some(step),
        }
    }

    async fn advance(&mut self, fleet: &mut LiveFleet, heard_since: SystemTime) -> OpResult<()> {
        let step = self.look(fleet.snapshot(), heard_since);
        let id = self.report.id;
        if self.report.ending.is_some() {
            return Ok(());
        } else if self.lease_due <= Instant::now() {
            match self.drives {
                true => lease::renew(&fleet.bucket, id).await?,
                false => self.report.is_driven = lease::is_held(fleet, id).await?,
            }
            self.lease_due = Instant::now() + lease::RENEW_EVERY;
        }
        if let Some(step) = step.filter(|_| self.drives) {
            step::take(fleet, &self.report.subject, id, &step).await?;
            // Another driver may have written the halt first, but for the same failures.
            if matches!(step, Step::Halt(_)) && self.report.subject.is_halted(fleet.snapshot(), id)
            {
                self.report.state = State::Halted;
                self.report.ending = Some(Ending::Halted);
            }
        }
        Ok(())
    }
}

fn blank_waves(course: &RolloutProgress) -> Vec<WaveStatus> {
    let waves =
        if course.policy.waves.is_empty() { &[Wave::ALL][..] } else { &course.policy.waves };
    let begun = course.gates.last().map_or(0, |gate| gate.wave + 1);
    waves
        .iter()
        .enumerate()
        .map(|(index, wave)| WaveStatus {
            wave: wave.clone(),
            has_begun: index < begun,
            devices: Vec::new(),
        })
        .collect()
}

/// Paces drivers of one kind of subject, and carries them through a loss of NATS.
pub(crate) struct Pacer {
    /// Before this, a device's silence may have been the server's.
    heard_since: SystemTime,
    listened_at: Instant,
    read_due: Instant,
    reports_lost: Option<StoreError>,
    bucket_lost: Option<StoreError>,
    /// The bucket's count, as last seen.
    retries: u64,
}

impl Pacer {
    pub(crate) fn new(fleet: &LiveFleet) -> Self {
        Self {
            heard_since: fleet.watch.now(),
            listened_at: Instant::now(),
            read_due: Instant::now() + READ_EVERY,
            reports_lost: None,
            bucket_lost: None,
            retries: fleet.bucket.retries(),
        }
    }

    /// Devices get time to return before their silence counts.
    pub(crate) fn after_outage(fleet: &LiveFleet) -> Self {
        Self { heard_since: fleet.watch.now() + RETURN_TIME, ..Self::new(fleet) }
    }

    /// Why NATS can't be reached, while that lasts.
    pub(crate) fn outage(&self) -> Option<&StoreError> {
        self.reports_lost.as_ref().or(self.bucket_lost.as_ref())
    }

    /// Lets each driver look at the fleet, and take a step.
    pub(crate) async fn advance(
        &mut self,
        fleet: &mut LiveFleet,
        drivers: &mut [RolloutDriver],
    ) -> OpResult<()> {
        let is_read_due = self.read_due <= Instant::now();
        if self.reports_lost.is_none() && (is_read_due || self.bucket_lost.is_none()) {
            self.bucket_lost = match self.advance_all(fleet, drivers, is_read_due).await {
                Ok(()) => None,
                Err(error) => {
                    Some(error.store_error().filter(|one| one.is_passing()).cloned().ok_or(error)?)
                }
            };
        }
        if is_read_due {
            self.read_due = Instant::now() + READ_EVERY;
        }
        Ok(())
    }

    async fn advance_all(
        &mut self,
        fleet: &mut LiveFleet,
        drivers: &mut [RolloutDriver],
        is_read_due: bool,
    ) -> OpResult<()> {
        if self.bucket_lost.is_some() {
            fleet.bucket.reopen().await?;
        }
        if is_read_due && let Some(driver) = drivers.first() {
            driver.report.subject.reload(fleet).await?;
            fleet.follow_records().await?;
        }
        for driver in drivers {
            // A cluster has lost a node, whose devices need time to find another.
            if std::mem::replace(&mut self.retries, fleet.bucket.retries()) != self.retries {
                self.heard_since = fleet.watch.now() + RETURN_TIME;
            }
            if self.listened_at.elapsed() > STALL {
                self.listen_for(fleet, CATCH_UP).await;
            }
            if driver.report.ending.is_none() && self.reports_lost.is_none() {
                driver.advance(fleet, self.heard_since).await?;
            }
        }
        Ok(())
    }

    /// Takes in heartbeats until it is time for the next look.
    pub(crate) async fn listen(&mut self, fleet: &mut LiveFleet) {
        self.listen_for(fleet, LOOK_EVERY).await;
    }

    async fn listen_for(&mut self, fleet: &mut LiveFleet, span: Duration) {
        self.listened_at = Instant::now();
        if self.outage().is_some() {
            self.heard_since = fleet.watch.now() + RETURN_TIME;
        }
        fleet.watch.follow_for(span, |update| update.note_loss(&mut self.reports_lost)).await;
    }
}
