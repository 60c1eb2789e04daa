//! Follows rollouts to their ends, and drives them if asked to. It outlasts the loss of NATS.

use super::gates::{self, Queue};
use super::judge::{self, Judge, Terms};
use super::lease;
use super::subject::{Step, Subject};
use crate::control::census::{Census, Member};
use crate::control::outlook::{Outlook, Phase};
use crate::control::view::Liveness;
use crate::control::{Error, deploy};
use crate::net::redial::RETURN_TIME;
use crate::protocol::names::DeviceId;
use crate::protocol::rollout::{Course, State, Wave};
use crate::sys::text;
use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};
use tokio::time::Instant;

const LOOK_EVERY: Duration = Duration::from_millis(200);
const READ_EVERY: Duration = Duration::from_secs(1);
/// For a pull or a download, on top of the probation.
const DEFAULT_DEADLINE: Duration = Duration::from_mins(15);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    Done,
    Halted,
    /// Someone halted it, replaced it or deleted its deployment.
    Taken,
}

#[derive(Debug, Clone, PartialEq)]
pub struct WaveReport {
    pub wave: Wave,
    pub has_begun: bool,
    pub devices: Vec<(DeviceId, Outlook)>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Report {
    pub subject: Subject,
    pub id: u64,
    pub state: State,
    pub max_failures: u32,
    pub waves: Vec<WaveReport>,
    /// Devices whose wave has not begun.
    pub unreached: usize,
    pub is_driven: bool,
    pub ending: Option<Ending>,
}

impl Report {
    pub fn in_phase(&self, phase: Phase) -> impl Iterator<Item = &(DeviceId, Outlook)> {
        self.waves
            .iter()
            .flat_map(|wave| &wave.devices)
            .filter(move |(_, outlook)| outlook.phase == phase)
    }

    /// For the history.
    fn first_failure(&self) -> String {
        let mut failures = self.in_phase(Phase::Failed);
        let Some((id, Outlook { state, reason, .. })) = failures.next() else {
            return String::new();
        };
        let first = format!(
            "{id} {state}{}",
            reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default()
        );
        let others = Some(failures.count())
            .filter(|count| *count > 0)
            .map(|count| format!(", and {count} more"));
        format!("{}{}", text::shorten(&first, 600), others.unwrap_or_default())
    }
}

pub struct Follower {
    drives: bool,
    judge: Judge,
    reached: BTreeSet<DeviceId>,
    deadline: Duration,
    lease_due: Instant,
    pub report: Report,
}

impl Follower {
    /// For the subject's course in the census, if it has one.
    pub async fn new(
        census: &mut Census,
        subject: &Subject,
        drives: bool,
    ) -> Result<Option<Self>, Error> {
        if let Subject::Deployment(name) = subject
            && census.plan.entry(name).is_some_and(|entry| {
                entry.stable().is_some_and(|stable| stable.secrets != entry.secrets)
            })
        {
            census.load_records(|_| true).await?;
        }
        let Some(course) = subject.course(census) else { return Ok(None) };
        let probation = match subject {
            Subject::Deployment(name) => {
                deploy::current(census, name).await?.map(|one| one.spec.probation())
            }
            Subject::Agent => census
                .upgrades
                .orders
                .last()
                .map(|order| order.probation.0 + order.connect_within.0),
        };
        let deadline = course
            .policy
            .deadline
            .map_or(probation.unwrap_or_default() + DEFAULT_DEADLINE, |span| span.0);
        let is_driven =
            drives || (course.is_under_way() && lease::is_held(census, course.id).await?);
        Ok(Some(Self { drives, ..Self::onlooker(census, subject, course, is_driven, deadline) }))
    }

    fn onlooker(
        census: &Census,
        subject: &Subject,
        course: &Course,
        is_driven: bool,
        deadline: Duration,
    ) -> Self {
        let (id, state, max_failures) = (course.id, course.state, course.policy.max_failures);
        let report = Report {
            subject: subject.clone(),
            id,
            state,
            max_failures,
            waves: Vec::new(),
            unreached: 0,
            is_driven,
            ending: None,
        };
        let mut follower = Self {
            drives: false,
            judge: Judge::default(),
            reached: BTreeSet::new(),
            deadline,
            lease_due: Instant::now(),
            report,
        };
        follower.look(census, SystemTime::UNIX_EPOCH);
        follower
    }

    /// How the subject's course stands in the census. Without a past, it holds no slowness against a device.
    pub fn glance(census: &Census, subject: &Subject, is_driven: bool) -> Option<Report> {
        Some(
            Self::onlooker(census, subject, subject.course(census)?, is_driven, Duration::MAX)
                .report,
        )
    }

    /// Brings the report up to date, and gives the step that it calls for.
    fn look(&mut self, census: &Census, heard_since: SystemTime) -> Option<Step> {
        let Self { report, judge, reached, .. } = self;
        let subject = &report.subject;
        let Some(course) = subject.course(census).filter(|course| course.id == report.id) else {
            report.ending = Some(if subject.has_finished(census, report.id) {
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
        (report.state, report.max_failures, report.unreached) =
            (course.state, course.policy.max_failures, 0);
        report.waves = blank_waves(course);
        let terms = Terms {
            now: census.watch.now(),
            heard_since,
            blackout: subject.blackout(census),
            deadline: self.deadline,
        };
        let (members, mut phases) = (subject.members(census, reached), Vec::new());
        for member in &members {
            let gate = course.gate(subject.salt(), member.id(), &member.labels);
            let Some((gate, wave)) =
                gate.and_then(|gate| Some((gate, report.waves.get_mut(gate.wave)?)))
            else {
                report.unreached += 1;
                continue;
            };
            let outlook = match gates::sidelined(subject.salt(), member) {
                Some(word) => Outlook::new(Phase::Offline, word, None),
                None => {
                    judge.weigh(member.device, gate, subject.reported(census, member, gate), &terms)
                }
            };
            if !reached.contains(member.id()) {
                reached.insert(member.id().clone());
            }
            phases.push((gate.wave, outlook.phase));
            wave.devices.push((member.id().clone(), outlook));
        }
        let is_back = |member: &Member<'_>| {
            member.liveness == Liveness::Online
                && member.device.last_seen + RETURN_TIME >= heard_since
        };
        match judge::next_step(course, &phases, || Queue::of(subject.salt(), course, &members))? {
            _ if !course.is_under_way() => None,
            Step::Halt(_) => Some(Step::Halt(report.first_failure())),
            // Until each has been heard since an outage, it is not known who can be in a wave.
            _ if terms.now < heard_since && !members.iter().all(is_back) => None,
            step => Some(step),
        }
    }

    async fn advance(&mut self, census: &mut Census, heard_since: SystemTime) -> Result<(), Error> {
        let (step, id) = (self.look(census, heard_since), self.report.id);
        if self.report.ending.is_some() {
            return Ok(());
        } else if self.lease_due <= Instant::now() {
            match self.drives {
                true => lease::renew(&census.bucket, id).await?,
                false => self.report.is_driven = lease::is_held(census, id).await?,
            }
            self.lease_due = Instant::now() + lease::RENEW_EVERY;
        }
        if let Some(step) = step.filter(|_| self.drives) {
            self.report.subject.step(census, id, &step).await?;
            // Whichever driver's write it was, the reasons are these.
            if matches!(step, Step::Halt(_)) && self.report.subject.is_halted(census, id) {
                (self.report.state, self.report.ending) = (State::Halted, Some(Ending::Halted));
            }
        }
        Ok(())
    }
}

fn blank_waves(course: &Course) -> Vec<WaveReport> {
    let waves =
        if course.policy.waves.is_empty() { &[Wave::ALL][..] } else { &course.policy.waves };
    let begun = course.gates.last().map_or(0, |gate| gate.wave + 1);
    waves
        .iter()
        .enumerate()
        .map(|(index, wave)| WaveReport {
            wave: wave.clone(),
            has_begun: index < begun,
            devices: Vec::new(),
        })
        .collect()
}

async fn advance_all(
    census: &mut Census,
    followers: &mut [Follower],
    heard_since: SystemTime,
    read: bool,
) -> Result<(), Error> {
    // All are of one kind.
    if let Some(follower) = followers.first().filter(|_| read) {
        follower.report.subject.reload(census).await?;
    }
    for follower in followers.iter_mut().filter(|one| one.report.ending.is_none()) {
        follower.advance(census, heard_since).await?;
    }
    Ok(())
}

/// Goes on until every rollout has ended, or `show` gives false. That is called several times a
/// second, with the reason for any outage.
pub async fn follow<E: From<Error>>(
    census: &mut Census,
    followers: &mut [Follower],
    mut show: impl FnMut(&[Follower], Option<&Error>) -> Result<bool, E>,
) -> Result<(), E> {
    let (mut heard_since, mut read_due) = (census.watch.now(), Instant::now() + READ_EVERY);
    let (mut feed_lost, mut bucket_lost): (Option<Error>, Option<Error>) = (None, None);
    loop {
        let read = read_due <= Instant::now();
        if feed_lost.is_none() && (read || bucket_lost.is_none()) {
            let work = async {
                if bucket_lost.is_some() {
                    census.bucket.reopen().await?;
                }
                advance_all(census, followers, heard_since, read).await
            };
            bucket_lost = match work.await {
                Err(error) if !error.is_passing() => return Err(error.into()),
                outcome => outcome.err(),
            };
        }
        if read {
            read_due = Instant::now() + READ_EVERY;
        }
        let outage = feed_lost.as_ref().or(bucket_lost.as_ref());
        if !show(followers, outage)? || followers.iter().all(|one| one.report.ending.is_some()) {
            return Ok(());
        } else if outage.is_some() {
            heard_since = census.watch.now() + RETURN_TIME;
        }
        census.watch.follow_for(LOOK_EVERY, |update| update.note_loss(&mut feed_lost)).await;
    }
}
