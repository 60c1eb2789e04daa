//! The files through which the agent and the applier talk. One may be upgraded while the other runs,
//! so these may gain fields but never change.

use crate::agent::privileged::Signed;
use serde::{Deserialize, Serialize};

/// The agent's, in memory.
pub(super) const REQUEST: &str = "/run/fleet-agent/host-request";
/// Has [`Pending::nonce`] once the agent has done what the applier waits for. While an update lock holds
/// up a reboot, the agent keeps writing it with [`HELD`].
pub(super) const CONFIRMED: &str = "/run/fleet-agent/host-confirmed";
pub(super) const HELD: &str = "held";
/// Root's.
pub(super) const FOLDER: &str = "/var/lib/fleet-agent-host";
/// Only the agent may read it, since it quotes what scripts have printed.
pub(super) const REPORT: &str = "/var/lib/fleet-agent-host/report.json";

/// The applier takes it away once the report has the answer.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Request {
    /// The deployment. With none, it asks for drift to be mended.
    pub name: String,
    /// Of the `[host]` that it is to have.
    pub digest: String,
    /// Of the one to go back to if its containers fail. That will then be in no plan.
    pub good: Option<String>,
    /// It is for that one.
    pub is_back: bool,
    /// It is for an earlier version than the one in place.
    pub is_rollback: bool,
    pub is_online: bool,
    /// By key, all that leads from the root key to that `[host]`.
    pub values: Vec<(String, Signed)>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(in crate::agent) struct Report {
    /// The deployments that have anything on the host.
    pub each: Vec<Standing>,
    pub pending: Option<Pending>,
    /// Some files are still to be put back, which each request tries.
    pub has_strays: bool,
    /// Why the last request came to nothing, and whether that takes an operator to mend.
    pub refusal: Option<(String, bool)>,
    /// The latest few.
    pub notes: Vec<Note>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(in crate::agent) struct Standing {
    pub name: String,
    pub digest: String,
    pub reboots_at_removal: bool,
    /// The digest before, unless it was reached by going back.
    pub previous: Option<String>,
    /// What differs and could not be put back, and why not.
    pub drift: Option<(String, String)>,
}

/// The change that is under way.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(in crate::agent) struct Pending {
    pub name: String,
    /// Empty for the mending of drift.
    pub doing: String,
    /// It waits for the device's update locks, and else for a new connection.
    pub will_reboot: bool,
    /// While it waits.
    pub nonce: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(in crate::agent) struct Note {
    /// Counts from 1.
    pub number: u64,
    pub name: String,
    /// Of the `[host]` that the change was to.
    pub digest: String,
    pub outcome: Outcome,
    pub words: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(in crate::agent) enum Outcome {
    Changed,
    Undone,
    Interrupted,
    Mended,
}

impl Report {
    pub(super) fn load() -> Self {
        let bytes = std::fs::read(REPORT).unwrap_or_default();
        serde_json::from_slice(&bytes).unwrap_or_default()
    }

    pub(in crate::agent) fn of(&self, name: &str) -> Option<&Standing> {
        self.each.iter().find(|one| one.name == name)
    }

    /// Empty if the deployment has nothing on the host.
    pub(in crate::agent) fn digest(&self, name: &str) -> &str {
        self.of(name).map_or("", |one| &one.digest)
    }

    pub(in crate::agent) fn next_number(&self) -> u64 {
        self.notes.last().map_or(1, |note| note.number + 1)
    }
}
