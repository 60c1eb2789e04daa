//! The plan: a small index of what runs where. Each device works out its own share.

pub use super::released::plan::*;

use super::keys::Key;
use super::labels::Labels;
use super::names::{DeploymentName, DeviceId, SecretName};
use super::rollout::{Policy, RolloutProgress, State};
use super::selector::Selector;
use super::spec::SpecHash;
use super::stored::Stored;
use super::{FORMAT, is_default};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;
use std::collections::BTreeMap;

/// The name of a tombstone that stands for all that have been dropped from the plan. It is one of
/// the deployments because version 0.1 refuses a plan with a new field.
pub(crate) const RECLAIMED: &str = "fleet-agent-reclaimed";

/// The plan's generation when tombstones were last dropped from it, or 0. Whatever is as old as that,
/// and was not in the plan then, has been deleted.
pub(crate) fn horizon(slots: &BTreeMap<DeploymentName, Slot>) -> u64 {
    match RECLAIMED.parse().ok().and_then(|name: DeploymentName| slots.get(&name)) {
        Some(Slot::Deleted(tombstone)) => tombstone.generation,
        _ => 0,
    }
}

/// Secrets by name, each with the version that is meant.
pub type SecretVersions = BTreeMap<SecretName, u64>;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Plan {
    pub v: u32,
    pub generation: u64,
    pub deployments: BTreeMap<DeploymentName, Slot>,
    /// The current version of each fleet-wide secret. Devices go by their entries instead.
    #[serde(default, skip_serializing_if = "is_default")]
    pub secrets: SecretVersions,
}

impl Default for Plan {
    fn default() -> Self {
        Self { v: FORMAT, generation: 0, deployments: BTreeMap::new(), secrets: BTreeMap::new() }
    }
}

impl Stored for Plan {
    const MAX_BYTES: usize = 256 * 1024;
}

/// What the plan says of one name. One that can't be read spoils none of the others.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(untagged, try_from = "Box<RawValue>")]
pub enum Slot {
    Live(Entry),
    Deleted(Tombstone),
    /// Damaged, or written by a newer version. Writers pass it on untouched.
    Foreign(Value),
}

/// A bit of [`Entry::attempt`], since a new field would make older programs pass over the entry.
const UNDO: u32 = 1 << 31;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Entry {
    pub generation: u64,
    pub selector: Selector,
    pub spec: SpecHash,
    /// The secrets that the spec uses. Version 0 is one with no fleet-wide value.
    #[serde(default, skip_serializing_if = "is_default")]
    pub secrets: SecretVersions,
    /// Raised to make devices try again a version that failed there.
    pub attempt: u32,
    /// The generation at which this version was applied, if that was an earlier one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub since: u64,
    /// Update windows don't hold this version.
    #[serde(default, skip_serializing_if = "is_default")]
    pub now: bool,
    /// Changed to have every container made anew.
    #[serde(default, skip_serializing_if = "is_default")]
    pub restarted: u64,
    /// For its changes to come.
    #[serde(default, skip_serializing_if = "is_default")]
    pub policy: Policy,
    /// While there is one, the rest of the entry is its candidate.
    #[serde(default, skip_serializing_if = "is_default")]
    pub rollout: Option<Box<Rollout>>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rollout {
    pub course: RolloutProgress,
    /// For the devices that it has not reached. A first deployment has none.
    #[serde(default, skip_serializing_if = "is_default")]
    pub stable: Option<Entry>,
    /// Those devices pull the candidate's images meanwhile.
    #[serde(default, skip_serializing_if = "is_default")]
    pub stage: bool,
}

/// What an entry asks of one device.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Assignment<'a> {
    /// The entry's own version.
    Latest,
    Stable(&'a Entry),
    /// Nothing yet. Whatever the device has stays.
    Unreached,
    Outside,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tombstone {
    pub generation: u64,
    deleted: bool,
}

impl TryFrom<Box<RawValue>> for Slot {
    type Error = serde_json::Error;

    fn try_from(raw: Box<RawValue>) -> serde_json::Result<Self> {
        let text = raw.get().as_bytes();
        let known = || match serde_json::from_slice(text) {
            Ok(entry) => Some(Self::Live(entry)),
            Err(_) => serde_json::from_slice(text)
                .ok()
                .filter(|one: &Tombstone| one.deleted)
                .map(Self::Deleted),
        };
        // A list of the right values would pass for a struct.
        let known = text.starts_with(b"{").then(known).flatten();
        known.map_or_else(|| serde_json::from_slice(text).map(Self::Foreign), Ok)
    }
}

impl Entry {
    /// A version that is not in a plan yet.
    pub fn new(selector: Selector, spec: SpecHash, secrets: SecretVersions) -> Self {
        let (generation, attempt, since, now, restarted, policy, rollout) = Default::default();
        Self {
            generation,
            selector,
            spec,
            secrets,
            attempt,
            since,
            now,
            restarted,
            policy,
            rollout,
        }
    }

    pub fn since(&self) -> u64 {
        if self.since == 0 { self.generation } else { self.since }
    }

    /// Whether `rollout undo` has put it back. An agent that knows no such mark takes it for any attempt.
    pub(crate) fn is_undo(&self) -> bool {
        self.attempt & UNDO != 0
    }

    #[cfg(feature = "operator")]
    pub(crate) fn mark_as_undo(&mut self) {
        self.attempt |= UNDO;
    }

    #[cfg(feature = "operator")]
    pub(crate) fn attempts(&self) -> u32 {
        self.attempt & !UNDO
    }

    /// Whether the two put the same containers on the same devices.
    pub fn is_same_version(&self, other: &Self) -> bool {
        (&self.selector, &self.spec, &self.secrets, self.restarted)
            == (&other.selector, &other.spec, &other.secrets, other.restarted)
    }

    pub fn course(&self) -> Option<&RolloutProgress> {
        self.rollout.as_ref().map(|rollout| &rollout.course)
    }

    pub fn stable(&self) -> Option<&Self> {
        self.rollout.as_ref()?.stable.as_ref()
    }

    /// Whether a stable version has devices that no wave has taken yet.
    pub fn is_in_early_wave(&self) -> bool {
        let is_early = |course: &RolloutProgress| {
            course.gates.last().is_some_and(|gate| gate.wave + 1 < course.policy.waves.len())
        };
        self.stable().is_some() && self.course().is_some_and(is_early)
    }

    /// This one, and any stable one.
    pub fn versions(&self) -> impl Iterator<Item = &Self> {
        [self].into_iter().chain(self.stable())
    }

    /// Whether a device with these labels has, or is to have, one of the versions.
    pub fn concerns(&self, labels: &Labels) -> bool {
        self.versions().any(|version| version.selector.matches(labels))
    }

    /// A device that only the stable version selects keeps that until the rollout is done.
    pub fn side(
        &self,
        name: &DeploymentName,
        device: &DeviceId,
        labels: &Labels,
    ) -> Assignment<'_> {
        let selected = self.selector.matches(labels);
        let reaches = |course: &RolloutProgress| {
            course.state != State::Halted && course.gate(name.as_str(), device, labels).is_some()
        };
        if selected && self.course().is_none_or(reaches) {
            return Assignment::Latest;
        }
        match self.stable() {
            Some(stable) if stable.selector.matches(labels) => Assignment::Stable(stable),
            None if selected => Assignment::Unreached,
            _ => Assignment::Outside,
        }
    }

    /// Whether a device that the rollout has not reached is to pull the candidate's images.
    pub fn stages_on(&self, labels: &Labels) -> bool {
        self.rollout.as_ref().is_some_and(|rollout| rollout.stage) && self.selector.matches(labels)
    }

    /// A new secret leaves the generation alone, or it would revive an entry from an old backup.
    /// Its version is a generation of its own.
    pub fn revision(&self) -> u64 {
        self.secrets.values().copied().fold(self.generation, u64::max)
    }
}

impl Slot {
    pub fn deleted(generation: u64) -> Self {
        Self::Deleted(Tombstone { generation, deleted: true })
    }

    pub fn generation(&self) -> u64 {
        match self {
            Self::Live(Entry { generation, .. }) | Self::Deleted(Tombstone { generation, .. }) => {
                *generation
            }
            Self::Foreign(value) => value.get("generation").and_then(Value::as_u64).unwrap_or(0),
        }
    }

    /// Tells one change from another: unlike the generation, it stays through a rollout's steps.
    pub(crate) fn change(&self) -> u64 {
        let of = |entry: &Entry| entry.secrets.values().copied().fold(entry.since(), u64::max);
        self.live().map_or(self.generation(), of)
    }

    /// What devices report having acted on.
    pub fn revision(&self) -> u64 {
        self.live().map_or(self.generation(), Entry::revision)
    }

    pub fn live(&self) -> Option<&Entry> {
        match self {
            Self::Live(entry) => Some(entry),
            _ => None,
        }
    }
}

impl Plan {
    pub fn entry(&self, name: &DeploymentName) -> Option<&Entry> {
        self.deployments.get(name)?.live()
    }

    pub fn entries(&self) -> impl Iterator<Item = (&DeploymentName, &Entry)> {
        self.deployments.iter().filter_map(|(name, slot)| Some((name, slot.live()?)))
    }

    /// Whether [`Plan::references`] may be missing some.
    pub fn has_foreign(&self) -> bool {
        self.deployments.values().any(|slot| matches!(slot, Slot::Foreign(_)))
    }

    /// Every key that the plan points at.
    pub fn references(&self) -> impl Iterator<Item = Key> {
        let versions = || self.entries().flat_map(|(_, entry)| entry.versions());
        let secrets = versions().flat_map(|entry| &entry.secrets).chain(&self.secrets);
        let secrets = secrets
            .filter(|(_, version)| **version > 0)
            .map(|(name, version)| Key::Secret(None, name.clone(), *version));
        versions().map(|entry| Key::Spec(entry.spec.clone())).chain(secrets)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::mangle;
    use serde_json::json;

    #[test]
    fn only_a_plain_tombstone_deletes_and_unknown_entries_are_passed_on() {
        let written = json!({ "v": 1, "generation": 9, "deployments": {
            "a": { "generation": 1, "selector": "*", "spec": "0".repeat(32), "attempt": 1 },
            "b": { "generation": 2, "deleted": true },
            "c": { "generation": 3, "deleted": false },
            "d": { "generation": 4, "deleted": true, "after": "noon" },
            "e": null,
            "f": [6, true],
        }});
        let plan = Plan::decode(written.to_string().as_bytes()).unwrap();
        let slots: Vec<&Slot> = plan.deployments.values().collect();
        use Slot::*;
        assert!(matches!(
            slots[..],
            [Live(_), Deleted(_), Foreign(_), Foreign(_), Foreign(_), Foreign(_)]
        ));
        assert_eq!(serde_json::to_value(&plan).unwrap(), written);
    }

    #[test]
    fn a_damaged_plan_is_refused_or_passed_on_whole() {
        let plan = json!({ "v": 1, "generation": 9, "deployments": {
        "a": { "generation": 1, "selector": "site in (a,b)", "spec": "0".repeat(32), "attempt": 1 },
        "b": { "generation": 2, "deleted": true },
        }});
        mangle::check(
            &[&plan.to_string()],
            |given| Plan::decode(given.as_bytes()),
            |_, read| {
                read.ok().is_none_or(|plan| Plan::decode(&plan.encode().unwrap()) == Ok(plan))
            },
        );
    }
}
