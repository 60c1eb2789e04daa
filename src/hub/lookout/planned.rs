//! What the bucket says, as the hub keeps it. Like a device, it lets no entry go but for a later one,
//! so a wiped server takes no service out of the catalogue.

use crate::control::bucket::{Bucket, for_each};
use crate::control::rollout::lease;
use crate::control::{Error, Target, history};
use crate::net::backoff::Backoff;
use crate::protocol::keys::Key;
use crate::protocol::names::DeploymentName;
use crate::protocol::names::PortName;
use crate::protocol::plan::{Entry, Plan, Slot};
use crate::protocol::spec::{ImageRef, NetworkMode, Service, Spec, SpecHash};
use crate::protocol::stored::Stored;
use crate::protocol::upgrade::Upgrades;
use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, SystemTime};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

/// Reading `head` this often also shows soon that the server has hung.
const POLL: Duration = Duration::from_secs(1);
/// All is read again this often, in case a change of `head` was missed.
const REREAD: Duration = Duration::from_secs(30);
/// Of each deployment.
const EARLIER_VERSIONS: usize = 4;
const RETRY: Backoff = Backoff { first: Duration::from_millis(250), cap: Duration::from_secs(2) };

/// What the hub needs of a spec, which may be half a megabyte.
#[derive(Debug, PartialEq)]
pub struct Outline {
    /// Each with whether its container is on the host's network.
    pub services: BTreeMap<PortName, (Service, bool)>,
    pub images: Vec<ImageRef>,
}

impl From<Spec> for Outline {
    fn from(spec: Spec) -> Self {
        let on_host = |service: &Service| {
            service
                .container
                .as_ref()
                .and_then(|name| spec.containers.get(name))
                .is_some_and(|one| one.network == NetworkMode::Host)
        };
        let services = spec
            .services
            .iter()
            .map(|(name, service)| (name.clone(), (service.clone(), on_host(service))))
            .collect();
        Self { services, images: spec.containers.into_values().map(|one| one.image).collect() }
    }
}

/// A version that has left the plan. Devices that are pulling, paused or rolled back still run it.
#[derive(Debug, Clone, PartialEq)]
pub struct Earlier {
    pub spec: SpecHash,
    pub outline: Arc<Outline>,
    /// Whether it left as the candidate of an early wave.
    pub is_rejected: bool,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Planned {
    pub plan: Plan,
    pub outlines: BTreeMap<SpecHash, Arc<Outline>>,
    /// The latest first.
    pub earlier: BTreeMap<DeploymentName, Vec<Earlier>>,
    pub upgrades: Upgrades,
    /// Why a deployment's last rollout was halted.
    pub halts: BTreeMap<DeploymentName, String>,
}

#[derive(Clone)]
pub struct Reading {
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

impl Planned {
    pub fn outline(&self, version: &Entry) -> Option<&Outline> {
        self.outlines.get(&version.spec).map(Arc::as_ref)
    }

    /// The slots of `plan` that are no older than ours, and the specs that they need.
    fn later(&self, plan: Plan) -> (Vec<(DeploymentName, Slot)>, BTreeSet<SpecHash>) {
        let is_later = |(name, slot): &(DeploymentName, Slot)| {
            !matches!(slot, Slot::Foreign(_))
                && self
                    .plan
                    .deployments
                    .get(name)
                    .is_none_or(|known| known.revision() <= slot.revision())
        };
        let later: Vec<_> = plan.deployments.into_iter().filter(is_later).collect();
        let versions = later.iter().filter_map(|(_, slot)| slot.live()).flat_map(Entry::versions);
        let missing = versions
            .map(|version| version.spec.clone())
            .filter(|hash| !self.outlines.contains_key(hash))
            .collect();
        (later, missing)
    }

    fn take(&mut self, later: Vec<(DeploymentName, Slot)>) {
        for (name, slot) in later {
            // Devices keep what they run if they can't get a spec.
            if slot.live().is_none_or(|entry| self.outline(entry).is_some())
                || self.plan.entry(&name).is_none()
            {
                self.remember(&name, slot.live());
                self.plan.deployments.insert(name, slot);
            }
        }
        let used: BTreeSet<_> = self
            .plan
            .entries()
            .flat_map(|(_, entry)| entry.versions())
            .map(|version| version.spec.clone())
            .collect();
        self.outlines.retain(|hash, _| used.contains(hash));
    }

    fn remember(&mut self, name: &DeploymentName, new: Option<&Entry>) {
        let (Some(old), Some(new)) = (self.plan.entry(name), new) else {
            self.earlier.remove(name);
            return;
        };
        let has_left = |spec: &SpecHash| new.versions().all(|version| version.spec != *spec);
        let left = old.versions().filter_map(|version| {
            Some(Earlier {
                spec: version.spec.clone(),
                outline: self.outlines.get(&version.spec)?.clone(),
                is_rejected: version.spec == old.spec && old.is_in_early_wave(),
            })
        });
        let all = left.chain(self.earlier.remove(name).unwrap_or_default());
        let kept = all.filter(|one| has_left(&one.spec)).take(EARLIER_VERSIONS).collect();
        self.earlier.insert(name.clone(), kept);
    }

    /// Those that a rollout has touched since they were applied.
    fn rolled_out(&self) -> Vec<(DeploymentName, Entry)> {
        self.plan
            .entries()
            .filter(|(_, entry)| entry.since != 0)
            .map(|(name, entry)| (name.clone(), entry.clone()))
            .collect()
    }

    fn under_way(&self) -> Vec<u64> {
        let courses = self
            .plan
            .entries()
            .filter_map(|(_, entry)| entry.course())
            .chain(self.upgrades.orders.last().map(|order| &order.course));
        courses.filter(|course| course.is_under_way()).map(|course| course.id).collect()
    }

    async fn update(&mut self, bucket: &Bucket, is_first: bool) -> Result<(), Error> {
        let plan = match bucket.get::<Plan>(Key::Plan).await {
            // At the start that would be an empty catalogue.
            Err(Error::Stored(..)) if !is_first => None,
            read => read?,
        };
        let (later, missing) = self.later(plan.unwrap_or_default());
        let found = for_each(missing, |hash| async move {
            let sound = bucket
                .read(Key::Spec(hash.clone()))
                .await?
                .filter(|found| SpecHash::of(&found.bytes) == hash);
            Ok(sound
                .and_then(|found| Spec::decode(&found.bytes).ok())
                .map(|spec| (hash, Arc::new(Outline::from(spec)))))
        });
        self.outlines.extend(found.await?.into_iter().flatten());
        self.take(later);
        let halts = for_each(self.rolled_out(), |(name, entry)| async move {
            let history = history::read(bucket, &name).await.unwrap_or_default();
            Ok(history.last_halt(&entry).map(|reason| (name, reason.to_owned())))
        });
        self.halts = halts.await?.into_iter().flatten().collect();
        self.upgrades = bucket.get_leniently(Key::Upgrades).await?.unwrap_or_default();
        Ok(())
    }
}

/// Tells `report` why reading fails, or none once it works again.
pub async fn follow(
    target: Target,
    readings: watch::Sender<Option<Reading>>,
    report: impl Fn(Option<String>),
) -> Infallible {
    let (mut planned, mut failures) = (Planned::default(), 0u32);
    loop {
        let before = readings.borrow().as_ref().map(|reading| reading.at);
        let Err(error) = hold(&target, &mut planned, &readings, &report).await;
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

async fn hold(
    target: &Target,
    planned: &mut Planned,
    readings: &watch::Sender<Option<Reading>>,
    report: &impl Fn(Option<String>),
) -> Result<Infallible, Error> {
    let bucket = Bucket::open(target).await?;
    let (mut heads, mut reread_at, mut reporters) = ([None, None], Instant::now(), Arc::default());
    loop {
        let (at, head) =
            (Instant::now(), Some(bucket.read(Key::Head).await?.map(|head| head.bytes)));
        readings.send_modify(|last| last.iter_mut().for_each(|last| last.at = Instant::now()));
        let last = readings.borrow().as_ref().map(|reading| reading.planned.clone());
        // `head` changes just before a write, so one reading may come too early.
        let is_news = heads.iter().any(|earlier| *earlier != head) || reread_at <= at;
        if is_news {
            planned.update(&bucket, last.is_none()).await?;
        }
        if reread_at <= at {
            (reporters, reread_at) =
                (Arc::new(bucket.reporters().await?.into_iter().collect()), at + REREAD);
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
