//! Reads the bucket for the cache, once a second, and goes on after a loss of NATS.

use crate::control::error::StoreError;
use crate::control::rollout::history::{self, Halt};
use crate::control::rollout::lease;
use crate::control::state::capacity::{self, Gauge};
use crate::control::state::records::{Head, RecordCache};
use crate::control::store::bucket::{Bucket, for_each};
use crate::control::store::target::Target;
use crate::hub::discovery::planned::{Outline, Planned};
use crate::net::backoff::Backoff;
use crate::protocol::keys::Key;
use crate::protocol::names::{DeploymentName, DeviceId};
use crate::protocol::plan::Plan;
use crate::protocol::record::DeviceRecord;
use crate::protocol::upgrade::Upgrades;
use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, SystemTime};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

/// How often `head` is read. That also shows soon if the server has hung.
const POLL: Duration = Duration::from_secs(1);
/// All is read again this often, in case a change of `head` was missed.
const REREAD: Duration = Duration::from_secs(30);
const RETRY: Backoff = Backoff { first: Duration::from_millis(250), cap: Duration::from_secs(2) };

/// What `fleetctl` would read too, and so what verdicts go by.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Stored {
    pub plan: Plan,
    pub upgrades: Upgrades,
    pub halts: BTreeMap<DeploymentName, Halt>,
}

#[derive(Clone)]
pub(crate) struct Reading {
    pub stored: Arc<Stored>,
    /// Why the stored plan can't be read. `stored` then has the last that could.
    pub damage: Option<String>,
    pub planned: Arc<Planned>,
    pub records: Arc<BTreeMap<DeviceId, DeviceRecord>>,
    /// When each rollout's driver counts as gone, by the server's clock.
    pub leases: BTreeMap<u64, SystemTime>,
    /// The devices that have not been deleted.
    pub reporters: Arc<BTreeSet<String>>,
    pub gauges: Vec<Gauge>,
    /// When the server last answered.
    pub at: Instant,
    /// How often the connection has broken. However short that was, devices need time to return.
    pub breaks: u64,
}

impl Reading {
    /// Whether no device's row can differ between the two.
    pub(super) fn has_same_contents(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.stored, &other.stored)
            && Arc::ptr_eq(&self.planned, &other.planned)
            && Arc::ptr_eq(&self.records, &other.records)
            && self.damage == other.damage
    }

    async fn update(
        &mut self,
        bucket: &Bucket,
        plan: Plan,
        reported: &BTreeSet<DeploymentName>,
    ) -> Result<(), StoreError> {
        let mut planned = Planned::clone(&self.planned);
        planned.reclaim(&plan, reported);
        let (later, missing) = planned.later(plan.clone());
        let found = for_each(missing, |hash| async move {
            Ok(bucket.spec(&hash).await?.map(|spec| (hash, Arc::new(Outline::from(spec)))))
        });
        planned.outlines.extend(found.await?.into_iter().flatten());
        planned.take(later);
        let entries = Vec::from_iter(plan.entries().map(|(name, one)| (name.clone(), one.clone())));
        let halts = for_each(entries, |(name, entry)| async move {
            Ok(history::failure(bucket, &name, &entry).await?.map(|halt| (name, halt)))
        });
        let halts = halts.await?.into_iter().flatten().collect();
        let upgrades = bucket.get_leniently(Key::Upgrades).await?.unwrap_or_default();
        replace(&mut self.stored, Stored { plan, upgrades, halts });
        replace(&mut self.planned, planned);
        Ok(())
    }
}

fn replace<T: PartialEq>(shared: &mut Arc<T>, new: T) {
    if **shared != new {
        *shared = Arc::new(new);
    }
}

/// What the heartbeats say that the reader needs to know.
#[derive(Default)]
pub(crate) struct Wanted {
    pub records: BTreeSet<DeviceId>,
    /// Those that devices have, and the stored plan doesn't.
    pub deployments: BTreeSet<DeploymentName>,
}

pub(super) struct Reader {
    pub target: Target,
    pub readings: watch::Sender<Option<Reading>>,
    pub wanted: watch::Receiver<Arc<Wanted>>,
}

impl Reader {
    /// Tells `report` why reading fails, or none once it works again.
    pub(super) async fn follow(&self, report: impl Fn(Option<String>)) -> Infallible {
        let answered = || self.readings.borrow().as_ref().map(|reading| reading.at);
        let mut failures = 0u32;
        loop {
            let before = answered();
            let Err(error) = self.read_until_lost(&report).await;
            report(Some(error.to_string()));
            self.readings.send_modify(|last| last.iter_mut().for_each(|last| last.breaks += 1));
            failures = if answered() == before { failures.saturating_add(1) } else { 0 };
            sleep(RETRY.delay(failures)).await;
        }
    }

    async fn read_until_lost(
        &self,
        report: &impl Fn(Option<String>),
    ) -> Result<Infallible, StoreError> {
        let bucket = Bucket::open(&self.target).await?;
        let mut head = Head::default();
        let mut records = RecordCache::default();
        let mut reread_at = Instant::now();
        loop {
            let is_due = reread_at <= Instant::now();
            if is_due {
                reread_at = Instant::now() + REREAD;
            }
            let is_news = head.is_news(&bucket).await? || is_due;
            let reading = tokio::select! {
                reading = self.read(&bucket, &mut records, is_news, is_due) => reading?,
                Err(error) = self.keep_in_touch(&bucket) => return Err(error),
            };
            report(reading.damage.clone());
            self.readings.send_replace(Some(reading));
            bucket.unless_broken(sleep(POLL)).await?;
        }
    }

    /// So that a long reading isn't taken for a lost server.
    async fn keep_in_touch(&self, bucket: &Bucket) -> Result<Infallible, StoreError> {
        loop {
            sleep(POLL / 2).await;
            bucket.read(Key::Head).await?;
            self.readings
                .send_modify(|last| last.iter_mut().for_each(|last| last.at = Instant::now()));
        }
    }

    async fn read(
        &self,
        bucket: &Bucket,
        records: &mut RecordCache,
        is_news: bool,
        is_due: bool,
    ) -> Result<Reading, StoreError> {
        let wanted = self.wanted.borrow().clone();
        let last = self.readings.borrow().clone();
        let is_first = last.is_none();
        let mut reading = last.unwrap_or_else(|| Reading {
            stored: Arc::default(),
            damage: None,
            planned: Arc::default(),
            records: Arc::default(),
            leases: BTreeMap::new(),
            reporters: Arc::default(),
            gauges: Vec::new(),
            at: Instant::now(),
            breaks: 0,
        });
        if is_news || reading.damage.is_some() {
            reading.damage = match bucket.plan().await {
                // At the start it is an error, or the catalogue would be empty.
                Err(error @ StoreError::Stored(..)) if !is_first => Some(error.to_string()),
                plan => {
                    reading.update(bucket, plan?, &wanted.deployments).await?;
                    None
                }
            };
        }
        if is_due {
            reading.reporters = Arc::new(bucket.reporters().await?.into_iter().collect());
            reading.gauges = capacity::all(bucket, &reading.stored.plan).await?;
            if reading.gauges.iter().any(|gauge| gauge.usage.is_nearly_full()) {
                bucket.grow_with_fleet().await;
            }
        }
        records.follow(bucket, &wanted.records, is_news).await?;
        reading.records = records.by_id.clone();
        let Stored { plan, upgrades, .. } = &*reading.stored;
        let courses = plan.entries().filter_map(|(_, entry)| entry.course());
        let courses = courses.chain(upgrades.orders.last().map(|order| &order.course));
        let mut leases = BTreeMap::new();
        for id in Vec::from_iter(courses.filter(|one| one.is_under_way()).map(|one| one.id)) {
            leases.extend(lease::ends(bucket, id).await?.map(|end| (id, end)));
        }
        Ok(Reading { leases, at: Instant::now(), ..reading })
    }
}
