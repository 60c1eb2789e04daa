//! The keys of a fleet's bucket, and the subjects that lead to them.

use super::names::{DeploymentName, DeviceId, FleetName, SecretName};
use super::spec::SpecHash;
use super::upgrade::BlobHash;
use std::fmt;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Key {
    Plan,
    /// A few bytes that change before each write of the plan or a record, so that a device can
    /// ask cheaply whether it has missed one.
    Head,
    Spec(SpecHash),
    Device(DeviceId),
    /// One version of a secret, for the fleet or for one device.
    Secret(Option<DeviceId>, SecretName, u64),
    Trust,
    Upgrades,
    /// A release of the agent, or a chunk of one.
    Blob(BlobHash),
    /// A deployment's past versions. Devices don't read it.
    History(DeploymentName),
    /// Written again and again while someone drives the rollout of this id.
    Driver(u64),
}

pub fn stream(fleet: &FleetName) -> String {
    format!("KV_fleet_{fleet}")
}

/// Where a key, or a wildcard of keys, is written.
pub fn subject(fleet: &FleetName, key: impl fmt::Display) -> String {
    format!("$KV.fleet_{fleet}.{key}")
}

/// Where the server repeats each write.
pub fn republished(fleet: &FleetName, key: impl fmt::Display) -> String {
    format!("fleet.{fleet}.down.state.{key}")
}

/// Where a device asks for a key's value.
pub fn direct_get(fleet: &FleetName, key: impl fmt::Display) -> String {
    format!("$JS.API.DIRECT.GET.{}.{}", stream(fleet), subject(fleet, key))
}

impl Key {
    /// Whether a signing key signs it. A root signs `trust`, and a spec or blob is vouched for by its hash.
    pub fn is_signed(&self) -> bool {
        matches!(
            self,
            Self::Plan | Self::Device(_) | Self::Secret(..) | Self::Upgrades | Self::History(_)
        )
    }

    pub fn parse(key: &str) -> Option<Self> {
        let secret = |device, name: &str, version: &str| {
            Some(Self::Secret(device, name.parse().ok()?, version.parse().ok()?))
        };
        match key.split('.').collect::<Vec<_>>()[..] {
            ["plan"] => Some(Self::Plan),
            ["trust"] => Some(Self::Trust),
            ["upgrades"] => Some(Self::Upgrades),
            ["blob", hash] => hash.parse().ok().map(Self::Blob),
            ["history", name] => name.parse().ok().map(Self::History),
            ["driver", id] => id.parse().ok().map(Self::Driver),
            ["head"] => Some(Self::Head),
            ["spec", hash] => hash.parse().ok().map(Self::Spec),
            ["device", id] => id.parse().ok().map(Self::Device),
            ["secret", "fleet", name, version] => secret(None, name, version),
            ["secret", "device", id, name, version] => {
                secret(Some(id.parse().ok()?), name, version)
            }
            _ => None,
        }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Plan => f.write_str("plan"),
            Self::Trust => f.write_str("trust"),
            Self::Upgrades => f.write_str("upgrades"),
            Self::Blob(hash) => write!(f, "blob.{hash}"),
            Self::History(name) => write!(f, "history.{name}"),
            Self::Driver(id) => write!(f, "driver.{id}"),
            Self::Head => f.write_str("head"),
            Self::Spec(hash) => write!(f, "spec.{hash}"),
            Self::Device(id) => write!(f, "device.{id}"),
            Self::Secret(None, name, version) => write!(f, "secret.fleet.{name}.{version}"),
            Self::Secret(Some(id), name, version) => {
                write!(f, "secret.device.{id}.{name}.{version}")
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::mangle;

    #[test]
    fn keys_read_back_as_written() {
        let spec = format!("spec.{}", "a".repeat(32));
        for key in [
            "plan",
            "head",
            "trust",
            "upgrades",
            "history.web",
            "driver.7",
            &format!("blob.{}", "a".repeat(64)),
            &spec,
            "device.a",
            "secret.fleet.db.7",
            "secret.device.a.db.7",
        ] {
            assert_eq!(Key::parse(key).unwrap().to_string(), key);
        }
        assert_eq!(Key::parse("device.a.b"), None);
    }

    #[test]
    fn whatever_parses_reads_back_the_same() {
        let parse = |given: &str| Key::parse(given).ok_or("no key");
        mangle::check_word(&["driver.7", "secret.device.a.db.7"], parse, |key| {
            parse(&key.to_string()) == Ok(key)
        });
    }
}
