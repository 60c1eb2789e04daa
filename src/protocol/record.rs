//! What the operator has set on one device.

use super::keys::Key;
use super::labels::{DEVICE_ID, Labels};
use super::names::{DeviceId, SecretName, VariableName};
use super::plan::SecretVersions;
use super::stored::Stored;
use super::{FORMAT, is_default};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

pub const MAX_VARIABLE_BYTES: usize = 4096;

pub type Variables = BTreeMap<VariableName, String>;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DeviceRecord {
    pub v: u32,
    pub generation: u64,
    /// Laid over the device's own. A null takes one away.
    #[serde(default, skip_serializing_if = "is_default")]
    pub labels: BTreeMap<String, Option<String>>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub vars: Variables,
    /// Each takes the place of a fleet-wide secret of its name.
    #[serde(default, skip_serializing_if = "is_default")]
    pub secrets: SecretVersions,
    #[serde(default, skip_serializing_if = "is_default")]
    pub cordon: Cordon,
    /// The generation at which each of those was last set or removed. A write to a record that
    /// the server had lost, or had from a backup, thus changes nothing but what it names.
    #[serde(default, skip_serializing_if = "is_default")]
    pub changed: BTreeMap<String, u64>,
}

/// What an operator has told a device to stop doing.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Cordon {
    /// Its containers are stopped.
    pub drained: bool,
    /// It takes no change to what it runs.
    pub paused: bool,
}

impl Cordon {
    pub fn words(self) -> impl Iterator<Item = &'static str> {
        [self.drained.then_some("drained"), self.paused.then_some("paused")].into_iter().flatten()
    }
}

/// One change to a record. `None` removes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Setting {
    Label(String, Option<String>),
    Variable(VariableName, Option<String>),
    Secret(SecretName, Option<u64>),
    Drained(bool),
    Paused(bool),
}

impl Setting {
    pub(crate) fn key(&self) -> String {
        match self {
            Self::Label(key, _) => format!("label.{key}"),
            Self::Variable(name, _) => format!("var.{name}"),
            Self::Secret(name, _) => format!("secret.{name}"),
            Self::Drained(_) => "cordon.drained".into(),
            Self::Paused(_) => "cordon.paused".into(),
        }
    }
}

/// Tells whether that changed anything.
fn put<K: Ord, V: PartialEq + Clone>(map: &mut BTreeMap<K, V>, key: K, value: Option<V>) -> bool {
    let old = match value.clone() {
        Some(value) => map.insert(key, value),
        None => map.remove(&key),
    };
    old != value
}

impl Default for DeviceRecord {
    fn default() -> Self {
        let (labels, vars, secrets, cordon, changed) = Default::default();
        Self { v: FORMAT, generation: 0, labels, vars, secrets, cordon, changed }
    }
}

impl Stored for DeviceRecord {
    const MAX_BYTES: usize = 32 * 1024;
}

impl DeviceRecord {
    /// Tells whether the value was another.
    pub fn set(&mut self, setting: Setting, generation: u64) -> bool {
        self.changed.insert(setting.key(), generation);
        self.generation = self.generation.max(generation);
        match setting {
            Setting::Label(key, value) => put(&mut self.labels, key, Some(value)),
            Setting::Variable(name, value) => put(&mut self.vars, name, value),
            Setting::Secret(name, version) => put(&mut self.secrets, name, version),
            Setting::Drained(on) => std::mem::replace(&mut self.cordon.drained, on) != on,
            Setting::Paused(on) => std::mem::replace(&mut self.cordon.paused, on) != on,
        }
    }

    fn setting(&self, key: &str) -> Option<Setting> {
        Some(match key.split_once('.')? {
            ("label", key) => Setting::Label(key.into(), self.labels.get(key)?.clone()),
            ("var", name) => {
                Setting::Variable(name.parse().ok()?, self.vars.get(&name.parse().ok()?).cloned())
            }
            ("secret", name) => {
                Setting::Secret(name.parse().ok()?, self.secrets.get(&name.parse().ok()?).copied())
            }
            ("cordon", "drained") => Setting::Drained(self.cordon.drained),
            ("cordon", "paused") => Setting::Paused(self.cordon.paused),
            _ => return None,
        })
    }

    /// Takes in what `other` has that is newer, and gives the settings of which it knows less.
    pub fn merge(&mut self, other: &Self) -> Vec<String> {
        for (key, generation) in &other.changed {
            if let Some(setting) =
                other.setting(key).filter(|_| self.changed.get(key) < Some(generation))
            {
                self.set(setting, *generation);
            }
        }
        let behind = self
            .changed
            .iter()
            .filter(|(key, generation)| other.changed.get(*key) < Some(generation));
        // That a removed one is missing there makes no difference.
        behind
            .filter(|(key, _)| self.setting(key) != other.setting(key))
            .map(|(key, _)| key.clone())
            .collect()
    }

    /// Forgets when variables and secrets were removed, but for the latest `kept` of them.
    pub(crate) fn forget_removals(&mut self, kept: usize) {
        let is_removed = |key: &str| {
            matches!(self.setting(key), Some(Setting::Variable(_, None) | Setting::Secret(_, None)))
        };
        let mut removed: Vec<(u64, String)> = (self.changed.iter())
            .filter(|(key, _)| is_removed(key))
            .map(|(key, generation)| (*generation, key.clone()))
            .collect();
        while removed.len() > kept
            && let Some(oldest) = (0..removed.len()).min_by_key(|at| removed[*at].0)
        {
            self.changed.remove(&removed.swap_remove(oldest).1);
        }
    }

    pub fn cordoned_at(&self) -> u64 {
        let generation = |setting: Setting| self.changed.get(&setting.key()).copied().unwrap_or(0);
        generation(Setting::Drained(true)).max(generation(Setting::Paused(true)))
    }

    /// The labels that selectors see on a device whose own are `labels`.
    pub fn relabel(&self, mut labels: Labels) -> Labels {
        for (key, value) in self.labels.iter().filter(|(key, _)| *key != DEVICE_ID) {
            match value {
                Some(value) => labels.insert(key.clone(), value.clone()),
                None => labels.remove(key),
            };
        }
        labels
    }

    /// Every key that the record of `device` points at.
    pub fn references(&self, device: &DeviceId) -> impl Iterator<Item = Key> {
        let secrets = self.secrets.iter();
        secrets.map(|(name, version)| Key::Secret(Some(device.clone()), name.clone(), *version))
    }
}
