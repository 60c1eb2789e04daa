//! The plan: a small index of what runs where. Each device works out its own share.

use super::keys::Key;
use super::names::{DeploymentName, SecretName};
use super::selector::Selector;
use super::spec::SpecHash;
use super::stored::Stored;
use super::{FORMAT, is_default};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::collections::BTreeMap;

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
#[serde(untagged, from = "Value")]
pub enum Slot {
    Live(Entry),
    Deleted(Tombstone),
    /// Damaged, or written by a newer version. Writers pass it on untouched.
    Foreign(Value),
}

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
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tombstone {
    pub generation: u64,
    deleted: bool,
}

impl From<Value> for Slot {
    fn from(value: Value) -> Self {
        let read = match value.get("deleted") {
            Some(Value::Bool(true)) => Tombstone::deserialize(&value).map(Self::Deleted),
            _ => Entry::deserialize(&value).map(Self::Live),
        };
        read.unwrap_or(Self::Foreign(value))
    }
}

impl Entry {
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
        let secrets = self.entries().flat_map(|(_, entry)| &entry.secrets).chain(&self.secrets);
        let secrets = secrets
            .filter(|(_, version)| **version > 0)
            .map(|(name, version)| Key::Secret(None, name.clone(), *version));
        self.entries().map(|(_, entry)| Key::Spec(entry.spec.clone())).chain(secrets)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn only_a_plain_tombstone_deletes_and_unknown_entries_are_passed_on() {
        let written = json!({ "v": 1, "generation": 9, "deployments": {
            "a": { "generation": 1, "selector": "*", "spec": "0".repeat(32), "attempt": 1 },
            "b": { "generation": 2, "deleted": true },
            "c": { "generation": 3, "deleted": false },
            "d": { "generation": 4, "deleted": true, "after": "noon" },
            "e": null,
        }});
        let plan = Plan::decode(written.to_string().as_bytes()).unwrap();
        let slots: Vec<&Slot> = plan.deployments.values().collect();
        use Slot::*;
        assert!(matches!(slots[..], [Live(_), Deleted(_), Foreign(_), Foreign(_), Foreign(_)]));
        assert_eq!(serde_json::to_value(&plan).unwrap(), written);
    }
}
