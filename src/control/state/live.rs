//! Fetches the plan and the devices' reports, and keeps them at hand for snapshots.

use super::generation;
use super::records::{Head, RecordCache};
use super::snapshot::{FleetSnapshot, Member};
use super::view::Liveness;
use super::watch::FleetWatch;
use crate::control::error::StoreError;
use crate::control::store::bucket::Bucket;
use crate::control::store::target::Target;
use crate::protocol::names::{DeploymentName, DeviceId};
use crate::protocol::plan::Plan;
use crate::protocol::stored::Unreadable;
use crate::protocol::upgrade::Upgrades;
use std::collections::BTreeSet;
use std::time::Duration;

/// A fleet that has been read, with the connections to change it and to follow it further.
pub struct LiveFleet {
    pub bucket: Bucket,
    pub watch: FleetWatch,
    pub plan: Plan,
    /// Why the stored plan could not be read. `plan` is then empty, or the last that could.
    pub damage: Option<Unreadable>,
    /// Empty unless something has loaded them.
    pub upgrades: Upgrades,
    pub(crate) records: RecordCache,
    /// Whether registries are asked with this machine's logins, where a container names no secret.
    pub(crate) uses_local_logins: bool,
    /// The devices whose records are needed even while they are online.
    pinned: BTreeSet<DeviceId>,
    head: Head,
    ceiling: u64,
}

impl LiveFleet {
    /// Reads the whole fleet.
    pub async fn take(target: &Target) -> Result<Self, StoreError> {
        Self::of(target, None).await
    }

    /// Reads the plan, and the reports of one device or else of all.
    pub async fn of(target: &Target, device: Option<&DeviceId>) -> Result<Self, StoreError> {
        Self::with(target, FleetWatch::load(target, device)).await
    }

    /// Reads the plan while `reports` loads.
    pub(crate) async fn with(
        target: &Target,
        reports: impl Future<Output = Result<FleetWatch, StoreError>>,
    ) -> Result<Self, StoreError> {
        let stored = async {
            let bucket = Bucket::open(target).await?;
            let plan = bucket.plan().await;
            Ok((bucket, plan))
        };
        let ((bucket, plan), watch) = tokio::try_join!(stored, reports)?;
        let (plan, damage) = match plan {
            Err(StoreError::Stored(_, cause)) if !matches!(cause, Unreadable::Newer(_)) => {
                (Plan::default(), Some(cause))
            }
            plan => (plan?, None),
        };
        let mut ceiling = generation::ceiling(bucket.signer().await?.map(|signer| &signer.trust));
        if bucket.grant.is_some() {
            let limit = bucket.scopes().await?.limit(plan.generation);
            ceiling = ceiling.min(limit - generation::YEAR);
        }
        let mut fleet = Self {
            bucket,
            watch,
            plan,
            damage,
            upgrades: Upgrades::default(),
            records: RecordCache::default(),
            uses_local_logins: true,
            pinned: BTreeSet::new(),
            head: Head::default(),
            ceiling,
        };
        fleet.records.add(&fleet.bucket, &fleet.away()).await?;
        Ok(fleet)
    }

    /// The devices whose records are needed. An online device's heartbeat has its record's labels already.
    pub(crate) fn away(&self) -> BTreeSet<DeviceId> {
        let now = self.watch.now();
        let away = self.watch.view.devices().filter(|one| one.liveness(now) != Liveness::Online);
        away.map(|one| &one.info.device_id).chain(&self.pinned).cloned().collect()
    }

    /// Catches up with the records. Whatever runs for long calls this about once a second.
    pub(crate) async fn follow_records(&mut self) -> Result<(), StoreError> {
        let is_news = self.head.is_news(&self.bucket).await?;
        self.records.follow(&self.bucket, &self.away(), is_news).await
    }

    /// The same with the plan, and over a new connection if the last was lost.
    pub(crate) async fn follow(&mut self) -> Result<(), StoreError> {
        let followed = match self.reload_plan().await {
            Err(StoreError::Stored(_, cause)) => {
                self.damage = Some(cause);
                self.follow_records().await
            }
            Ok(()) => self.follow_records().await,
            error => error,
        };
        if followed.as_ref().is_err_and(StoreError::is_passing) {
            // The next call tries again.
            drop(self.bucket.reopen().await);
        }
        followed
    }

    pub(crate) fn snapshot(&self) -> FleetSnapshot<'_> {
        FleetSnapshot {
            view: &self.watch.view,
            now: self.watch.now(),
            plan: &self.plan,
            is_plan_known: self.damage.is_none(),
            ceiling: self.ceiling,
            upgrades: &self.upgrades,
            records: &self.records.by_id,
            among: None,
        }
    }

    pub async fn reload_plan(&mut self) -> Result<(), StoreError> {
        self.plan = self.bucket.plan().await?;
        self.damage = None;
        Ok(())
    }

    pub async fn load_records(
        &mut self,
        wanted: impl Fn(&Member<'_>) -> bool,
    ) -> Result<(), StoreError> {
        let members = self.snapshot().members().filter(wanted);
        let wanted: BTreeSet<DeviceId> = members.map(|member| member.id().clone()).collect();
        self.pinned.extend(wanted.iter().cloned());
        self.records.add(&self.bucket, &wanted).await
    }

    /// The probation of a deployment's current version, or zero if its spec can't be read.
    pub(crate) async fn probation(&self, name: &DeploymentName) -> Result<Duration, StoreError> {
        let Some(entry) = self.plan.entry(name) else { return Ok(Duration::ZERO) };
        Ok(self.bucket.spec(&entry.spec).await?.map(|spec| spec.probation()).unwrap_or_default())
    }

    /// How long its `[host]` may keep a device at work or off the air: to run and to confirm, and to come back
    /// from each boot or from the undoing. Zero if it has none.
    pub(crate) async fn host_time(&self, name: &DeploymentName) -> Result<Duration, StoreError> {
        const BOOT: Duration = Duration::from_mins(3);
        let Some(entry) = self.plan.entry(name) else { return Ok(Duration::ZERO) };
        let host = self.bucket.spec(&entry.spec).await?.and_then(|spec| spec.host);
        Ok(host.map_or(Duration::ZERO, |host| {
            host.confirm_within() * 2 + BOOT * if host.reboot { 2 } else { 1 }
        }))
    }
}
