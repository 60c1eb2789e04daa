//! What the operator has set on one device.

use super::keys::Key;
use super::labels::{DEVICE_ID, Labels};
use super::names::{DeviceId, VariableName};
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
}

impl Default for DeviceRecord {
    fn default() -> Self {
        let (labels, vars, secrets) = Default::default();
        Self { v: FORMAT, generation: 0, labels, vars, secrets }
    }
}

impl Stored for DeviceRecord {
    const MAX_BYTES: usize = 32 * 1024;
}

impl DeviceRecord {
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
