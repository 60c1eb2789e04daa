//! The plan and the devices at one moment, as plain data. Every decision is a function of this.

use super::view::{Device, FleetView, Liveness};
use crate::control::store::records::LabelChanges;
use crate::protocol::delivery;
use crate::protocol::device_info::DeviceInfo;
use crate::protocol::labels::{ARCH, Labels};
use crate::protocol::names::{DeploymentName, DeviceId, SecretName};
use crate::protocol::needs::Surroundings;
use crate::protocol::permission::Permission;
use crate::protocol::plan::{Assignment, Entry, Plan, SecretVersions};
use crate::protocol::record::{Cordon, DeviceRecord};
use crate::protocol::selector::Selector;
use crate::protocol::spec::Spec;
use crate::protocol::upgrade::Upgrades;
use crate::protocol::workload::{WorkloadState, WorkloadStatus};
use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::time::SystemTime;

#[derive(Clone, Copy)]
pub(crate) struct FleetSnapshot<'a> {
    pub view: &'a FleetView,
    /// By the server's clock.
    pub now: SystemTime,
    pub plan: &'a Plan,
    /// Otherwise it could not be read, and `plan` says nothing.
    pub is_plan_known: bool,
    /// The highest generation that a write may jump to.
    pub ceiling: u64,
    pub upgrades: &'a Upgrades,
    /// Only those that have been loaded.
    pub records: &'a BTreeMap<DeviceId, DeviceRecord>,
    /// If set, [`Self::members`] has only these.
    pub among: Option<&'a [&'a Device]>,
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

/// Why a device would ignore a scoped operator.
pub(crate) fn ignores_scopes(device: &Device) -> Option<String> {
    let version = &device.info.agent_version;
    match device.extras.held {
        None => Some(format!(
            "its agent, {version}, is too old for a scoped operator; upgrade it to 0.2.0"
        )),
        Some(_) => device.extras.unchecked.then(|| {
            "it has no `root_keys`, and so can't check a scoped operator's signature".into()
        }),
    }
}

impl<'a> FleetSnapshot<'a> {
    pub(crate) fn member(self, device: &'a Device) -> Member<'a> {
        let record = self.records.get(&device.info.device_id);
        let labels = &device.info.labels;
        let liveness = device.liveness(self.now);
        // An online device's heartbeat is newer than our copy of its record.
        let unread = record.filter(|_| liveness != Liveness::Online);
        let cordon = unread.map_or(device.info.cordon, |record| record.cordon);
        let labels = unread
            .map_or(Cow::Borrowed(labels), |record| Cow::Owned(record.relabel(labels.clone())));
        Member { device, liveness, labels, cordon, record }
    }

    pub(crate) fn find(self, id: &DeviceId) -> Option<Member<'a>> {
        self.view.device(id).map(|device| self.member(device))
    }

    pub(crate) fn members(self) -> impl Iterator<Item = Member<'a>> {
        let all = self.among.is_none().then(|| self.view.devices()).into_iter().flatten();
        all.chain(self.among.unwrap_or_default().iter().copied())
            .map(move |device| self.member(device))
    }

    /// Each wanted one of [`Self::deployments`], with the devices that have it or that it may select. One
    /// pass over a large fleet is many times quicker than one for each.
    pub(crate) fn by_deployment(
        self,
        is_wanted: impl Fn(&DeploymentName) -> bool,
    ) -> BTreeMap<&'a DeploymentName, Vec<&'a Device>> {
        let wanted = self.plan.entries().filter(|(name, _)| is_wanted(name));
        let mut planned = Vec::from_iter(wanted.map(|(name, entry)| (name, entry, Vec::new())));
        let mut all = BTreeMap::<_, Vec<_>>::new();
        for member in self.members() {
            let workloads = &member.device.info.workloads;
            for (name, entry, devices) in &mut planned {
                if entry.concerns(&member.labels) || member.workload(name).is_some() {
                    devices.push(member.device);
                }
            }
            for orphan in workloads
                .iter()
                .filter(|one| is_wanted(&one.name) && self.plan.entry(&one.name).is_none())
            {
                all.entry(&orphan.name).or_default().push(member.device);
            }
        }
        all.values_mut().for_each(|devices| devices.dedup_by(|a, b| std::ptr::eq(*a, *b)));
        all.extend(planned.into_iter().map(|(name, _, devices)| (name, devices)));
        all
    }

    pub(crate) fn among(self, devices: &'a [&'a Device]) -> Self {
        Self { among: Some(devices), ..self }
    }

    /// The devices whose labels match `selector`.
    pub(crate) fn matching(self, selector: &Selector) -> impl Iterator<Item = Member<'a>> {
        self.members().filter(|member| selector.matches(&member.labels))
    }

    /// The devices that match `selector` and can run containers.
    pub(crate) fn selected(self, selector: &Selector) -> impl Iterator<Item = Member<'a>> {
        self.members().filter(|member| member.is_selected(selector))
    }

    /// The devices that have a deployment, or will get it once they are back online.
    pub(crate) fn holders(self, name: &DeploymentName) -> impl Iterator<Item = Member<'a>> {
        let entry = self.plan.entry(name);
        self.members().filter(move |member| match member.workload(name) {
            Some(_) => member.has(name),
            None => matches!(member.side(name, entry), Assignment::Latest | Assignment::Stable(_)),
        })
    }

    /// The deployments of the plan, and those that only devices have.
    pub(crate) fn deployments(self) -> BTreeSet<&'a DeploymentName> {
        let planned = self.plan.entries().map(|(name, _)| name);
        let reported = self.view.devices().flat_map(|device| &device.info.workloads);
        planned.chain(reported.map(|workload| &workload.name)).collect()
    }

    /// The deployments that a device would gain, and those that it would lose, if its labels changed.
    pub(crate) fn relabelling(
        self,
        member: &Member<'_>,
        changes: &LabelChanges,
    ) -> [Vec<&'a DeploymentName>; 2] {
        let record = DeviceRecord { labels: changes.clone(), ..DeviceRecord::default() };
        let after = record.relabel(member.labels.clone().into_owned());
        [true, false].map(|gains| {
            let turned = self.plan.entries().filter(|(_, entry)| {
                !member.device.info.no_runtime
                    && entry.selector.matches(&after) == gains
                    && entry.selector.matches(&member.labels) != gains
            });
            turned.map(|(name, _)| name).collect()
        })
    }
}

impl<'a> Member<'a> {
    pub fn id(&self) -> &'a DeviceId {
        &self.device.info.device_id
    }

    /// Its last heartbeat, with the labels and the cordon that it has or will have.
    pub(crate) fn info(&self) -> Cow<'a, DeviceInfo> {
        let info = &self.device.info;
        match (&*self.labels, self.cordon) == (&info.labels, info.cordon) {
            true => Cow::Borrowed(info),
            false => Cow::Owned(DeviceInfo {
                labels: self.labels.clone().into_owned(),
                cordon: self.cordon,
                ..info.clone()
            }),
        }
    }

    pub fn is_selected(&self, selector: &Selector) -> bool {
        !self.device.info.no_runtime && selector.matches(&self.labels)
    }

    pub fn side<'e>(&self, name: &DeploymentName, entry: Option<&'e Entry>) -> Assignment<'e> {
        let entry = entry.filter(|_| !self.device.info.no_runtime);
        entry.map_or(Assignment::Outside, |entry| entry.side(name, self.id(), &self.labels))
    }

    /// `drained` or `paused`, if an operator keeps it from starting new versions.
    pub fn cordon_word(&self) -> Option<&'static str> {
        self.cordon.words().next()
    }

    /// Whether it would take a new version now.
    pub fn can_run(&self) -> bool {
        self.liveness == Liveness::Online && self.cordon_word().is_none()
    }

    /// What its build of a delivered image is filed under.
    pub(crate) fn platform(&self) -> Option<&'a str> {
        let info = &self.device.info;
        Some(delivery::platform(info.labels.get(ARCH)?, &info.inventory.arch))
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

    /// Whether its last heartbeat shows the deployment there. One that it refused or is removing
    /// doesn't count.
    pub fn has(&self, name: &DeploymentName) -> bool {
        self.workload(name).is_some_and(|workload| match workload.state {
            WorkloadState::Removing => false,
            WorkloadState::Refused | WorkloadState::Staged => !workload.pods.is_empty(),
            _ => true,
        })
    }

    /// Whether its agent is from before 0.2.0.
    pub(crate) fn has_first_agent(&self) -> bool {
        let version = semver::Version::parse(&self.device.info.agent_version);
        version.is_ok_and(|one| (one.major, one.minor) < (0, 2))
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
        if self.has_first_agent()
            && let Some(word) = spec.novelty()
        {
            return Some(format!(
                "its agent, {version}, is too old for `{word}`; upgrade it to 0.2.0"
            ));
        }
        let mut images = spec.containers.values().map(|one| &one.image);
        if let Some(own) = self.platform()
            && let Some(image) = images.find(|image| image.on_device(own).is_err())
        {
            return Some(format!("{} has no build for its {own}", image.brief()));
        }
        let allowed = spec.check_allowed(|needed| self.allows(needed));
        allowed
            .and_then(|()| spec.values(&device))
            .and_then(|_| spec.secret_keys(&device, secrets))
            .err()
    }
}
