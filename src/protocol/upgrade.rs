//! Orders to replace the agent itself, and the releases that they name.

pub use super::hash::BlobHash;

use super::labels::Labels;
use super::names::{DeviceId, checked_name};
use super::rollout::{RolloutProgress, State};
use super::selector::Selector;
use super::spec::Span;
use super::stored::Stored;
use super::workload::words;
use super::{FORMAT, is_default};
use serde::{Deserialize, Serialize};
use std::cmp::Ordering;
use std::collections::BTreeMap;

/// What ranks devices for an upgrade. No deployment has this name.
pub const SUBJECT: &str = "fleet-agent.upgrade";
/// A break in the link costs at most one chunk.
pub const CHUNK_BYTES: usize = 128 * 1024;
pub const MAX_RELEASE_BYTES: usize = 64 << 20;
pub const PROGRAM: &str = "bin/fleet-agent";
const UNITS: &str = "lib/systemd/system/";

checked_name!(
    /// The program or one of its units, under `/usr` or `/usr/local`. An upgrade writes nothing else.
    ReleasePath,
    |given: &str| {
        let unit = given.strip_prefix(UNITS).and_then(|name| name.strip_prefix("fleet-agent"));
        let is_plain = |rest: &str| rest.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-.".contains(&byte));
        (given == PROGRAM || unit.is_some_and(is_plain)).then_some(()).ok_or_else(|| "not a file of the agent's".to_owned())
    }
);

/// The latest orders, oldest first. An earlier one still reaches a device that no later one does.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Upgrades {
    pub v: u32,
    pub generation: u64,
    pub orders: Vec<Upgrade>,
}

impl Default for Upgrades {
    fn default() -> Self {
        Self { v: FORMAT, generation: 0, orders: Vec::new() }
    }
}

impl Stored for Upgrades {
    const MAX_BYTES: usize = 64 * 1024;
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Upgrade {
    pub version: String,
    pub selector: Selector,
    /// By architecture.
    pub releases: BTreeMap<String, BlobHash>,
    /// For the new agent to reach NATS in.
    pub connect_within: Span,
    /// For it to stay up after that.
    pub probation: Span,
    /// Devices that have a later version take it too.
    #[serde(default, skip_serializing_if = "is_default")]
    pub downgrade: bool,
    pub course: RolloutProgress,
    /// Why, if it was.
    #[serde(default, skip_serializing_if = "is_default")]
    pub halted: Option<String>,
}

/// The files for one architecture, end to end, in chunks that are each compressed with DEFLATE.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Release {
    pub v: u32,
    /// With their sizes.
    pub files: Vec<(ReleasePath, usize)>,
    pub chunks: Vec<BlobHash>,
}

impl Stored for Release {
    const MAX_BYTES: usize = 64 * 1024;
}

pub type Files = BTreeMap<ReleasePath, Vec<u8>>;

impl Release {
    /// `chunk` gives one whose hash it has checked.
    pub fn assemble(
        &self,
        chunk: &dyn Fn(&BlobHash) -> Result<Vec<u8>, String>,
    ) -> Result<Files, String> {
        const DAMAGED: &str = "the release is damaged";
        let mut all = Vec::new();
        for hash in self.chunks.iter().take(MAX_RELEASE_BYTES / CHUNK_BYTES) {
            let inflated =
                miniz_oxide::inflate::decompress_to_vec_with_limit(&chunk(hash)?, CHUNK_BYTES);
            all.extend(inflated.map_err(|_| DAMAGED)?);
        }
        let (mut files, mut rest) = (Files::new(), &all[..]);
        for (path, size) in &self.files {
            files.insert(path.clone(), rest.split_off(..*size).ok_or(DAMAGED)?.into());
        }
        let is_whole = rest.is_empty() && files.keys().any(|path| path.as_str() == PROGRAM);
        is_whole.then_some(files).ok_or(DAMAGED.into())
    }
}

impl Upgrades {
    pub fn order(&self, id: u64) -> Option<&Upgrade> {
        self.orders.iter().find(|order| order.course.id == id)
    }

    /// The latest order in force that has reached the device.
    pub fn reaching(&self, device: &DeviceId, labels: &Labels) -> Option<&Upgrade> {
        self.orders.iter().rev().find(|Upgrade { selector, course, .. }| {
            course.state != State::Halted
                && selector.matches(labels)
                && course.gate(SUBJECT, device, labels).is_some()
        })
    }
}

impl Upgrade {
    pub fn release(&self, machine: &str, is_32_bit: bool) -> Option<&BlobHash> {
        arches(machine, is_32_bit).iter().find_map(|arch| self.releases.get(*arch))
    }

    /// Whether a device that runs `version` is to be left on it.
    pub fn spares(&self, version: &str) -> bool {
        version == self.version
            || (!self.downgrade && compare(version, &self.version) == Some(Ordering::Greater))
    }
}

fn compare(a: &str, b: &str) -> Option<Ordering> {
    Some(a.parse::<semver::Version>().ok()?.cmp_precedence(&b.parse().ok()?))
}

/// The builds that run on `uname -m`, the best first. It goes by the system's word size, since
/// the unit allows only native system calls, and a 32-bit Raspberry Pi OS boots a 64-bit kernel.
pub fn arches(machine: &str, is_32_bit: bool) -> &'static [&'static str] {
    match (machine, is_32_bit) {
        ("x86_64", false) => &["amd64"],
        ("aarch64", false) => &["arm64"],
        ("aarch64" | "armv8l" | "armv7l", _) => &["armv7", "armv6"],
        ("armv6l", _) => &["armv6"],
        _ => &[],
    }
}

/// What has come of an order on one device, as DeviceInfo tells it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct UpgradeStatus {
    pub order: u64,
    pub state: UpgradeState,
    #[serde(default, skip_serializing_if = "is_default")]
    pub reason: Option<String>,
}

words!(UpgradeState {
    Downloading = "downloading",
    /// Held up by something that is not the release's fault.
    Retrying = "retrying",
    Installing = "installing",
    Probation = "on-probation",
    Done = "done",
    /// The new agent failed, and the previous one runs.
    RolledBack = "rolled-back",
    Refused = "refused",
    /// The order was halted after it had passed here, and the previous agent runs again.
    Undone = "undone",
});

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_release_can_name_no_file_but_the_agents_own() {
        for own in [PROGRAM, "lib/systemd/system/fleet-agent-podman.socket"] {
            assert!(own.parse::<ReleasePath>().is_ok());
        }
        for other in [
            "bin/sh",
            "/bin/fleet-agent",
            "lib/systemd/system/ssh.service",
            "lib/systemd/system/fleet-agent/../ssh.service",
        ] {
            assert!(other.parse::<ReleasePath>().is_err(), "{other}");
        }
    }
}
