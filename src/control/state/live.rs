//! Fetches the plan and the devices' reports, and keeps them at hand for snapshots.

use super::snapshot::{FleetSnapshot, Member};
use super::view::Liveness;
use super::watch::FleetWatch;
use crate::control::error::StoreError;
use crate::control::store::bucket::{Bucket, for_each};
use crate::control::store::records;
use crate::control::store::target::Target;
use crate::protocol::keys::Key;
use crate::protocol::names::{DeploymentName, DeviceId};
use crate::protocol::plan::Plan;
use crate::protocol::record::DeviceRecord;
use crate::protocol::stored::Unreadable;
use crate::protocol::upgrade::Upgrades;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

/// A fleet that has been read, with the connections to change it and to follow it further.
pub struct LiveFleet {
    pub bucket: Bucket,
    pub watch: FleetWatch,
    pub plan: Plan,
    /// Why the stored plan could not be read. `plan` is empty then.
    pub damage: Option<Unreadable>,
    /// Empty unless something has loaded them.
    pub upgrades: Upgrades,
    records: BTreeMap<DeviceId, DeviceRecord>,
}

impl LiveFleet {
    /// Reads the whole fleet.
    pub async fn take(target: &Target) -> Result<Self, StoreError> {
        Self::of(target, None).await
    }

    /// Reads the plan, and the reports of one device or else of all.
    pub async fn of(target: &Target, device: Option<&DeviceId>) -> Result<Self, StoreError> {
        let stored = async {
            let bucket = Bucket::open(target).await?;
            let plan = bucket.get(&Key::Plan).await;
            Ok((bucket, plan))
        };
        let ((bucket, plan), watch) = tokio::try_join!(stored, FleetWatch::load(target, device))?;
        let (plan, damage) = match plan {
            Err(StoreError::Stored(_, cause)) if !matches!(cause, Unreadable::Newer(_)) => {
                (None, Some(cause))
            }
            plan => (plan?, None),
        };
        let mut fleet = Self {
            bucket,
            watch,
            plan: plan.unwrap_or_default(),
            damage,
            upgrades: Upgrades::default(),
            records: BTreeMap::new(),
        };
        // An online device's heartbeat has its record's labels already.
        fleet.load_records(|member| member.liveness != Liveness::Online).await?;
        Ok(fleet)
    }

    pub(crate) fn snapshot(&self) -> FleetSnapshot<'_> {
        FleetSnapshot {
            view: &self.watch.view,
            now: self.watch.now(),
            plan: &self.plan,
            upgrades: &self.upgrades,
            records: &self.records,
        }
    }

    pub async fn reload_plan(&mut self) -> Result<(), StoreError> {
        self.plan = self.bucket.get(&Key::Plan).await?.unwrap_or_default();
        Ok(())
    }

    pub async fn load_records(
        &mut self,
        wanted: impl Fn(&Member<'_>) -> bool,
    ) -> Result<(), StoreError> {
        let wanted: BTreeSet<DeviceId> = self
            .snapshot()
            .members()
            .filter(|member| !self.records.contains_key(member.id()) && wanted(member))
            .map(|member| member.id().clone())
            .collect();
        if wanted.is_empty() {
            return Ok(());
        }
        let bucket = &self.bucket;
        let mut stored = records::ids(bucket, None).await?;
        stored.retain(|id| wanted.contains(id));
        let records = for_each(stored, |id| async move {
            let record = bucket.get_leniently(&Key::Device(id.clone())).await?;
            Ok(record.map(|record| (id, record)))
        });
        self.records.extend(records.await?.into_iter().flatten());
        Ok(())
    }

    /// The probation of a deployment's current version, or zero if its spec can't be read.
    pub(crate) async fn probation(&self, name: &DeploymentName) -> Result<Duration, StoreError> {
        let Some(entry) = self.plan.entry(name) else { return Ok(Duration::ZERO) };
        Ok(self.bucket.spec(&entry.spec).await?.map(|spec| spec.probation()).unwrap_or_default())
    }
}
