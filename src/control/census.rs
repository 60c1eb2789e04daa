//! The plan and the devices side by side, for telling what a change would do and what has come of it.

use super::bucket::{Bucket, for_each};
use super::view::{Device, Liveness};
use super::watch::FleetWatch;
use super::{Error, Target};
use crate::protocol::keys::Key;
use crate::protocol::labels::Labels;
use crate::protocol::names::{DeploymentName, DeviceId, SecretName};
use crate::protocol::permission::Permission;
use crate::protocol::plan::{Entry, Plan, SecretVersions, Side};
use crate::protocol::record::{Cordon, DeviceRecord};
use crate::protocol::selector::Selector;
use crate::protocol::spec::{Spec, Surroundings};
use crate::protocol::stored::Unreadable;
use crate::protocol::upgrade::Upgrades;
use crate::protocol::workload::{WorkloadState, WorkloadStatus};
use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

/// The year 3000. A device's claim to a later generation is not followed, or one heartbeat could
/// use up all the numbers.
const LATEST_GENERATION: u64 = 32_503_680_000_000;

pub struct Census {
    pub bucket: Bucket,
    pub watch: FleetWatch,
    pub plan: Plan,
    /// Why the stored plan could not be read. `plan` is empty then.
    pub damage: Option<Unreadable>,
    /// Empty unless something has loaded them.
    pub upgrades: Upgrades,
    /// Only those that have been loaded.
    records: BTreeMap<DeviceId, DeviceRecord>,
}

/// One device, with what the operator has set on it.
pub struct Member<'a> {
    pub device: &'a Device,
    pub liveness: Liveness,
    /// As they are, or will be once the device has read its record.
    pub labels: Cow<'a, Labels>,
    pub cordon: Cordon,
    record: Option<&'a DeviceRecord>,
}

impl Census {
    pub async fn take(target: &Target) -> Result<Self, Error> {
        Self::of(target, None).await
    }

    /// Of the whole fleet, or of one device.
    pub async fn of(target: &Target, device: Option<&DeviceId>) -> Result<Self, Error> {
        let stored = async {
            let bucket = Bucket::open(target).await?;
            let plan = bucket.get(&Key::Plan).await;
            Ok((bucket, plan))
        };
        let ((bucket, plan), watch) = tokio::try_join!(stored, FleetWatch::load(target, device))?;
        let (plan, damage) = match plan {
            Err(Error::Stored(_, cause)) if !matches!(cause, Unreadable::Newer(_)) => {
                (None, Some(cause))
            }
            plan => (plan?, None),
        };
        let mut census = Self {
            bucket,
            watch,
            plan: plan.unwrap_or_default(),
            damage,
            upgrades: Upgrades::default(),
            records: BTreeMap::new(),
        };
        // An online device's heartbeat has its record's labels already.
        census.load_records(|member| member.liveness != Liveness::Online).await?;
        Ok(census)
    }

    pub async fn reload_plan(&mut self) -> Result<(), Error> {
        self.plan = self.bucket.get(&Key::Plan).await?.unwrap_or_default();
        Ok(())
    }

    pub async fn load_records(
        &mut self,
        wanted: impl Fn(&Member<'_>) -> bool,
    ) -> Result<(), Error> {
        let wanted = self.members().filter(|member| member.record.is_none() && wanted(member));
        let wanted: BTreeSet<DeviceId> = wanted.map(|member| member.id().clone()).collect();
        if wanted.is_empty() {
            return Ok(());
        }
        let stored = self.bucket.keys("device.*").await?;
        let stored = stored.iter().filter_map(|key| key.strip_prefix("device.")?.parse().ok());
        let bucket = &self.bucket;
        let records = for_each(
            Vec::from_iter(stored.filter(|id| wanted.contains(id))),
            |id: DeviceId| async move {
                let record = bucket.get_leniently(&Key::Device(id.clone())).await?;
                Ok(record.map(|record| (id, record)))
            },
        );
        self.records.extend(records.await?.into_iter().flatten());
        Ok(())
    }

    pub fn member<'a>(&'a self, device: &'a Device) -> Member<'a> {
        let (record, labels) = (self.records.get(&device.info.device_id), &device.info.labels);
        let liveness = device.liveness(self.watch.now());
        // An online device's heartbeat is newer than a record that was loaded once.
        let unread = record.filter(|_| liveness != Liveness::Online);
        let cordon = unread.map_or(device.info.cordon, |record| record.cordon);
        let labels = unread
            .map_or(Cow::Borrowed(labels), |record| Cow::Owned(record.relabel(labels.clone())));
        Member { device, liveness, labels, cordon, record }
    }

    pub fn find(&self, id: &DeviceId) -> Option<Member<'_>> {
        self.watch.view.device(id).map(|device| self.member(device))
    }

    pub fn members(&self) -> impl Iterator<Item = Member<'_>> {
        self.watch.view.devices().map(|device| self.member(device))
    }

    /// Those that `selector` picks and that can run containers.
    pub fn selected<'a>(&'a self, selector: &'a Selector) -> impl Iterator<Item = Member<'a>> {
        self.members().filter(|member| member.is_selected(selector))
    }

    /// The highest generation of a deployment on any device. After the server was wiped or
    /// restored, a write must exceed it to be heard.
    pub fn generation_on_devices(&self, name: &DeploymentName) -> u64 {
        let generations =
            self.members().filter_map(|member| Some(member.workload(name)?.generation));
        generations.filter(|generation| *generation < LATEST_GENERATION).max().unwrap_or(0)
    }

    /// The deployments of the plan, and those that only devices have.
    pub fn deployments(&self) -> BTreeSet<&DeploymentName> {
        let reported = self.watch.view.devices().flat_map(|device| &device.info.workloads);
        self.plan
            .entries()
            .map(|(name, _)| name)
            .chain(reported.map(|workload| &workload.name))
            .collect()
    }
}

impl<'a> Member<'a> {
    pub fn id(&self) -> &'a DeviceId {
        &self.device.info.device_id
    }

    pub fn is_selected(&self, selector: &Selector) -> bool {
        !self.device.info.no_runtime && selector.matches(&self.labels)
    }

    pub fn side<'e>(&self, name: &DeploymentName, entry: Option<&'e Entry>) -> Side<'e> {
        let entry = entry.filter(|_| !self.device.info.no_runtime);
        entry.map_or(Side::Outside, |entry| entry.side(name, self.id(), &self.labels))
    }

    /// Why it starts no new version of any deployment, if an operator has seen to that.
    pub fn cordon_word(&self) -> Option<&'static str> {
        self.cordon.words().next()
    }

    /// Whether it would take a new version now.
    pub fn can_run(&self) -> bool {
        self.liveness == Liveness::Online && self.cordon_word().is_none()
    }

    pub fn has_own_secret(&self, name: &SecretName) -> bool {
        self.record.is_some_and(|record| record.secrets.contains_key(name))
    }

    pub fn allows(&self, permission: Permission) -> bool {
        self.device.info.allow.iter().any(|word| word == permission.word())
    }

    pub fn workload(&self, name: &DeploymentName) -> Option<&'a WorkloadStatus> {
        self.device.info.workloads.iter().find(|workload| workload.name == *name)
    }

    /// Whether its last heartbeat had the deployment, other than as one that it turned down or is removing.
    pub fn has(&self, name: &DeploymentName) -> bool {
        self.workload(name).is_some_and(|workload| match workload.state {
            WorkloadState::Removing => false,
            WorkloadState::Refused | WorkloadState::Staged => !workload.pods.is_empty(),
            _ => true,
        })
    }

    /// Why it would refuse `spec`. Its record must have been loaded if the spec needs one.
    pub fn refusal(&self, spec: &Spec, secrets: &SecretVersions) -> Option<String> {
        let none = DeviceRecord::default();
        let device = Surroundings {
            id: self.id(),
            labels: &self.labels,
            record: self.record.unwrap_or(&none),
        };
        let version = &self.device.info.agent_version;
        let is_old =
            semver::Version::parse(version).is_ok_and(|one| (one.major, one.minor) < (0, 2));
        if is_old && spec.networks.values().any(|network| network.isolated) {
            return Some(format!(
                "its agent, {version}, is too old for `isolated`; upgrade it to 0.2.0"
            ));
        }
        let allowed = spec.check_allowed(|needed| self.allows(needed));
        allowed
            .and_then(|()| spec.values(&device))
            .and_then(|_| spec.secret_keys(&device, secrets))
            .err()
    }
}
