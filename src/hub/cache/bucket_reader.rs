//! Reads the bucket for the cache, once a second, and goes on after a loss of NATS.

use crate::control::error::StoreError;
use crate::control::rollout::{history, lease};
use crate::control::store::bucket::{Bucket, for_each};
use crate::control::store::target::Target;
use crate::hub::discovery::planned::{Outline, Planned};
use crate::net::backoff::Backoff;
use crate::protocol::keys::Key;
use crate::protocol::plan::Plan;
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

#[derive(Clone)]
pub(crate) struct Reading {
    pub planned: Arc<Planned>,
    /// When each rollout's driver counts as gone, by the server's clock.
    pub leases: BTreeMap<u64, SystemTime>,
    /// The devices that have not been deleted.
    pub reporters: Arc<BTreeSet<String>>,
    /// When the server last answered.
    pub at: Instant,
    /// How often the connection has broken. However short that was, devices need time to return.
    pub breaks: u64,
}

async fn update(planned: &mut Planned, bucket: &Bucket, is_first: bool) -> Result<(), StoreError> {
    let plan = match bucket.get::<Plan>(Key::Plan).await {
        // A damaged plan changes nothing. At the start it is an error, or the catalogue would be empty.
        Err(StoreError::Stored(..)) if !is_first => None,
        read => read?,
    };
    let (later, missing) = planned.later(plan.unwrap_or_default());
    let found = for_each(missing, |hash| async move {
        Ok(bucket.spec(&hash).await?.map(|spec| (hash, Arc::new(Outline::from(spec)))))
    });
    planned.outlines.extend(found.await?.into_iter().flatten());
    planned.take(later);
    let halts = for_each(planned.rolled_out(), |(name, entry)| async move {
        let history = history::read(bucket, &name).await.unwrap_or_default();
        Ok(history.last_halt(&entry).map(|reason| (name, reason.to_owned())))
    });
    planned.halts = halts.await?.into_iter().flatten().collect();
    planned.upgrades = bucket.get_leniently(Key::Upgrades).await?.unwrap_or_default();
    Ok(())
}

/// Tells `report` why reading fails, or none once it works again.
pub(super) async fn follow(
    target: Target,
    readings: watch::Sender<Option<Reading>>,
    report: impl Fn(Option<String>),
) -> Infallible {
    let mut planned = Planned::default();
    let mut failures = 0u32;
    loop {
        let before = readings.borrow().as_ref().map(|reading| reading.at);
        let Err(error) = read_until_lost(&target, &mut planned, &readings, &report).await;
        report(Some(error.to_string()));
        readings.send_modify(|reading| reading.iter_mut().for_each(|reading| reading.breaks += 1));
        failures = if readings.borrow().as_ref().map(|reading| reading.at) == before {
            failures.saturating_add(1)
        } else {
            0
        };
        sleep(RETRY.delay(failures)).await;
    }
}

async fn read_until_lost(
    target: &Target,
    planned: &mut Planned,
    readings: &watch::Sender<Option<Reading>>,
    report: &impl Fn(Option<String>),
) -> Result<Infallible, StoreError> {
    let bucket = Bucket::open(target).await?;
    let mut heads = [None, None];
    let mut reread_at = Instant::now();
    let mut reporters = Arc::default();
    loop {
        let at = Instant::now();
        let head = Some(bucket.read(Key::Head).await?.map(|head| head.bytes));
        readings.send_modify(|last| last.iter_mut().for_each(|last| last.at = Instant::now()));
        let last = readings.borrow().as_ref().map(|reading| reading.planned.clone());
        // `head` changes just before the write that it announces, so each change is read twice.
        let is_news = heads.iter().any(|earlier| *earlier != head) || reread_at <= at;
        if is_news {
            update(planned, &bucket, last.is_none()).await?;
        }
        if reread_at <= at {
            reporters = Arc::new(bucket.reporters().await?.into_iter().collect());
            reread_at = at + REREAD;
        }
        heads = [heads[1].take(), head];
        let mut leases = BTreeMap::new();
        for id in planned.under_way() {
            leases.extend(lease::ends(&bucket, id).await?.map(|end| (id, end)));
        }
        let planned = last
            .filter(|last| !is_news || **last == *planned)
            .unwrap_or_else(|| Arc::new(planned.clone()));
        let breaks = readings.borrow().as_ref().map_or(0, |reading| reading.breaks);
        readings.send_replace(Some(Reading {
            breaks,
            planned,
            leases,
            reporters: Arc::clone(&reporters),
            at: Instant::now(),
        }));
        report(None);
        bucket.unless_broken(sleep(POLL)).await?;
    }
}
