//! The plan that the hub routes by. Like a device, it gives up an entry only for a later one, so a wiped
//! server takes no service out of the catalogue. Pure.

use crate::protocol::names::{DeploymentName, PortName};
use crate::protocol::plan::{Entry, Plan, Slot, horizon};
use crate::protocol::spec::{ImageRef, NetworkMode, Service, Spec, SpecHash};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

/// How many are kept of each deployment.
const EARLIER_VERSIONS: usize = 4;

/// What the hub needs of a spec, which may be half a megabyte.
#[derive(Debug, PartialEq)]
pub(crate) struct Outline {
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
pub(crate) struct Earlier {
    pub spec: SpecHash,
    pub outline: Arc<Outline>,
    /// Whether it left as the candidate of an early wave.
    pub is_rejected: bool,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Planned {
    pub plan: Plan,
    pub outlines: BTreeMap<SpecHash, Arc<Outline>>,
    /// The latest first.
    pub earlier: BTreeMap<DeploymentName, Vec<Earlier>>,
}

impl Planned {
    pub(crate) fn outline(&self, version: &Entry) -> Option<&Outline> {
        self.outlines.get(&version.spec).map(Arc::as_ref)
    }

    /// Forgets what `plan` has reclaimed, but for the deployments that devices still `report`.
    pub(crate) fn reclaim(&mut self, plan: &Plan, reported: &BTreeSet<DeploymentName>) {
        let horizon = horizon(&plan.deployments);
        self.plan.deployments.retain(|name, slot| {
            slot.generation() > horizon
                || plan.deployments.contains_key(name)
                || reported.contains(name)
        });
        self.earlier.retain(|name, _| self.plan.deployments.contains_key(name));
    }

    /// The slots of `plan` that are no older than ours, and the specs that they need.
    pub(crate) fn later(&self, plan: Plan) -> (Vec<(DeploymentName, Slot)>, BTreeSet<SpecHash>) {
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

    /// Takes in the slots from [`Self::later`], once their specs have been added to `outlines`.
    pub(crate) fn take(&mut self, later: Vec<(DeploymentName, Slot)>) {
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
}
