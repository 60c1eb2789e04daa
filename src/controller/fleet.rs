//! Follows the fleet, drives the rollouts of the resources' deployments, and tells the other parts what
//! it sees. After a loss of NATS it reads everything afresh.

use super::Settings;
use super::devices::Mirror;
use super::vitals::Vitals;
use crate::control::deployment::owners::{self, Owners};
use crate::control::error::OpResult;
use crate::control::ops::owned::Pins;
use crate::control::rollout::driver::{Pacer, RolloutDriver};
use crate::control::rollout::history::{BY_HAND, History};
use crate::control::rollout::subject::RolloutSubject;
use crate::control::state::health::{self, RolloutFacts, Verdict};
use crate::control::state::live::LiveFleet;
use crate::control::state::snapshot::FleetSnapshot;
use crate::control::state::status::{self, Phase};
use crate::net::redial::RETURN_TIME;
use crate::protocol::names::DeploymentName;
use crate::protocol::plan::{Entry, Plan};
use crate::protocol::rollout::{RolloutProgress, State};
use crate::protocol::spec::SpecHash;
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::watch;
use tokio::task::yield_now;
use tokio::time::{Instant, sleep};

const READ_EVERY: Duration = Duration::from_millis(500);
const RETRY: Duration = Duration::from_secs(1);
/// A history is written after the plan, so it is read for a while after each change.
const HISTORY_LAG: Duration = Duration::from_secs(3);
/// Only asking shows that a device was deleted.
const ROLL_CALL_EVERY: Duration = Duration::from_secs(10);
/// Judging every deployment is followed by a rest this many times as long.
const REST: u32 = 5;

/// How a deployment is doing.
#[derive(Debug, Clone, Default)]
pub(super) struct Progress {
    pub verdict: Verdict,
    pub devices: BTreeMap<Phase, usize>,
    /// Devices have a later version than the plan, as after a restore.
    pub is_behind: bool,
}

/// The fleet, as far as resources need it.
#[derive(Clone)]
pub(super) struct Reading {
    /// It has every write that ended before this.
    pub began: Instant,
    pub plan: Arc<Plan>,
    pub owners: Arc<Owners>,
    pub salt: Vec<u8>,
    pub histories: Arc<BTreeMap<DeploymentName, History>>,
    /// Of the specs that resources came to.
    pub images: Arc<BTreeMap<SpecHash, Pins>>,
    pub progress: Arc<BTreeMap<DeploymentName, Progress>>,
}

/// None until the fleet has been read once. An error says why it can't be.
pub(super) type Latest = Result<Option<Reading>, String>;

pub(super) struct Follower<'a> {
    pub settings: &'a Settings,
    pub vitals: &'a Vitals,
    pub mirror: &'a Mirror<'a>,
    pub readings: watch::Sender<Latest>,
}

fn judge(fleet: FleetSnapshot<'_>, name: &DeploymentName, history: Option<&History>) -> Progress {
    let halt = history.zip(fleet.plan.entry(name)).and_then(|(all, entry)| all.last_halt(entry));
    let facts = RolloutFacts { is_driven: true, halt: halt.filter(|reason| *reason != BY_HAND) };
    let mut devices = BTreeMap::new();
    status::statuses(fleet, name).for_each(|(_, one)| *devices.entry(one.phase).or_default() += 1);
    let is_behind =
        fleet.plan.entry(name).is_some_and(|entry| fleet.is_behind_devices(name, entry));
    Progress { verdict: health::of_deployment(fleet, name, facts), devices, is_behind }
}

impl Follower<'_> {
    pub(super) async fn run(&self) -> Infallible {
        let mut was_lost = false;
        loop {
            let Err(error) = self.follow(was_lost).await;
            self.vitals.report("NATS", Some(format!("can't read the fleet: {error}")));
            self.readings.send_modify(|latest| *latest = Err(error.to_string()));
            self.mirror.suspend();
            was_lost = true;
            sleep(RETRY).await;
        }
    }

    /// The deployments in the plan that resources have claimed.
    fn own<'r>(&self, reading: &'r Reading) -> Vec<(&'r DeploymentName, &'r Entry)> {
        let prefix = self.settings.owner_prefix();
        let is_own = |(name, _): &(&DeploymentName, &Entry)| {
            reading
                .owners
                .claims
                .get(name)
                .is_some_and(|one| one.owner.as_str().starts_with(&prefix))
        };
        reading.plan.entries().filter(is_own).collect()
    }

    async fn follow(&self, was_lost: bool) -> OpResult<Infallible> {
        let mut fleet = LiveFleet::take(&self.settings.target).await?;
        let returned_by = fleet.watch.now() + if was_lost { RETURN_TIME } else { Duration::ZERO };
        // The last leader may have stopped because NATS did.
        let mut pacer = Pacer::after_outage(&fleet);
        let mut drivers = Vec::new();
        let mut reading = Reading {
            began: Instant::now(),
            plan: Arc::default(),
            owners: Arc::default(),
            salt: Vec::new(),
            histories: Arc::default(),
            images: Arc::default(),
            progress: Arc::default(),
        };
        let mut changed_at = None;
        let mut roll_call_at = Instant::now() + ROLL_CALL_EVERY;
        let mut judge_at = Instant::now();
        let mut has_news = true;
        let mut read_at = Instant::now();
        loop {
            let is_due = read_at <= Instant::now();
            let mut has_changed = false;
            if is_due {
                read_at = Instant::now() + READ_EVERY;
                has_changed = self.read(&mut fleet, &mut reading).await?;
                changed_at = changed_at.filter(|_| !has_changed);
                if changed_at.get_or_insert_with(Instant::now).elapsed() < HISTORY_LAG {
                    has_changed |= self.read_details(&fleet, &mut reading).await?;
                }
            }
            if roll_call_at <= Instant::now() {
                forget_deleted(&mut fleet).await?;
                roll_call_at = Instant::now() + ROLL_CALL_EVERY;
            }
            has_news |= self.mirror.reflect(fleet.snapshot(), has_changed, returned_by).await;
            if is_due && (has_changed || (has_news && judge_at <= Instant::now())) {
                let began = Instant::now();
                reading.progress = Arc::new(self.judge_all(&fleet, &reading).await);
                judge_at = began + began.elapsed() * REST;
                has_news = false;
            }
            if is_due {
                self.readings.send_modify(|latest| *latest = Ok(Some(reading.clone())));
                self.vitals.report("NATS", None);
                self.enlist(&mut fleet, &reading, &mut drivers).await?;
            }
            // One that can't take its step, as in a full plan, must not hold up the rest.
            let mut fault = None;
            for driver in &mut drivers {
                if let Err(error) = pacer.advance(&mut fleet, std::slice::from_mut(driver)).await {
                    fault = Some(format!(
                        "can't drive the rollout of {}: {error}",
                        driver.report.subject
                    ));
                }
            }
            self.vitals.report("rollouts", fault);
            pacer.listen(&mut fleet).await;
            if let Some(error) = pacer.outage() {
                return Err(error.clone().into());
            }
        }
    }

    /// Tells whether the plan or the claims have changed. Claims are written first, and so read last.
    async fn read(&self, fleet: &mut LiveFleet, reading: &mut Reading) -> OpResult<bool> {
        reading.began = Instant::now();
        fleet.reload_plan().await?;
        let owners = Owners::read(&fleet.bucket).await?;
        fleet.follow_records().await?;
        let has_changed = fleet.plan != *reading.plan || owners != *reading.owners;
        if has_changed {
            reading.plan = Arc::new(fleet.plan.clone());
            reading.owners = Arc::new(owners);
        }
        Ok(has_changed)
    }

    /// Tells whether a history has changed.
    async fn read_details(&self, fleet: &LiveFleet, reading: &mut Reading) -> OpResult<bool> {
        let mut histories = BTreeMap::new();
        let mut images = BTreeMap::new();
        for (name, _) in self.own(reading) {
            let history = reading.owners.history(&fleet.bucket, &reading.plan, name).await;
            // One that is damaged must not hold up the other resources.
            let history = history.or_else(|error| {
                if error.is_passing() { Err(error) } else { Ok(History::default()) }
            })?;
            histories.insert(name.clone(), history);
            let Some(hash) = reading.owners.claims.get(name).map(|claim| &claim.spec) else {
                continue;
            };
            if let Some(known) = reading.images.get(hash) {
                images.insert(hash.clone(), known.clone());
            } else if let Some(spec) = fleet.bucket.spec(hash).await? {
                let pins = spec
                    .containers
                    .into_iter()
                    .map(|(name, one)| (name, one.image.with_builds(Default::default())));
                images.insert(hash.clone(), pins.collect());
            }
        }
        reading.images = Arc::new(images);
        reading.salt = owners::salt(&fleet.bucket).await?;
        let before = std::mem::replace(&mut reading.histories, Arc::new(histories));
        Ok(before != reading.histories)
    }

    async fn judge_all(
        &self,
        fleet: &LiveFleet,
        reading: &Reading,
    ) -> BTreeMap<DeploymentName, Progress> {
        let mut all = BTreeMap::new();
        for (name, _) in self.own(reading) {
            all.insert(name.clone(), judge(fleet.snapshot(), name, reading.histories.get(name)));
            yield_now().await;
        }
        all
    }

    /// Leaves a driver for each rollout that is running.
    async fn enlist(
        &self,
        fleet: &mut LiveFleet,
        reading: &Reading,
        drivers: &mut Vec<RolloutDriver>,
    ) -> OpResult<()> {
        let mut old = std::mem::take(drivers);
        for (name, entry) in self.own(reading) {
            let is_running = |course: &&RolloutProgress| course.state == State::Running;
            let Some(course) = entry.course().filter(is_running) else { continue };
            let history = reading.histories.get(name).cloned().unwrap_or_default();
            if reading.owners.claim(&reading.plan, name, &history).is_none() {
                continue;
            }
            drivers.extend(match old.iter().position(|one| one.report.id == course.id) {
                Some(at) => Some(old.swap_remove(at)),
                None => {
                    RolloutDriver::new(fleet, &RolloutSubject::Deployment(name.clone()), true)
                        .await?
                }
            });
        }
        Ok(())
    }
}

async fn forget_deleted(fleet: &mut LiveFleet) -> OpResult<()> {
    let asked = fleet.watch.now();
    let known = fleet.bucket.reporters().await?;
    fleet.watch.view.retain(|device| {
        let id = device.info.device_id.as_str();
        device.last_seen >= asked || known.binary_search_by(|one| one.as_str().cmp(id)).is_ok()
    });
    Ok(())
}
