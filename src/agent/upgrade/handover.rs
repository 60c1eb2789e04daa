//! The files through which the agent and the installer talk. An old installer watches a new agent,
//! and the other way round, so these may gain fields but never change.

use crate::agent::privileged::Signed;
use crate::agent::store::{seal, unseal};
use crate::protocol::names::FleetName;
use crate::protocol::signature::PublicKey;
use crate::protocol::upgrade::{UpgradeState, UpgradeStatus};
use crate::sys::{atomic, text};
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::io;
use std::path::Path;

/// The agent's, in memory. systemd empties their folder whenever the agent stops.
pub(super) const REQUEST: &str = "/run/fleet-agent/upgrade-request";
/// Says that this run of the agent is connected to NATS, and could be upgraded again.
pub(super) const CONFIRMED: &str = "/run/fleet-agent/upgrade-confirmed";

const LEDGER: &str = "/var/lib/fleet-agent-upgrade/ledger.json";
/// A link to the last good program, for as long as another is in its place unproven.
pub(super) const RESCUE: &str = "/var/lib/fleet-agent-upgrade/rescue";

/// A release that takes the device down with it looks like a power cut, so tries are counted.
pub(super) const MAX_TRIES: u32 = 3;

#[derive(Serialize, Deserialize)]
pub(super) struct Request {
    /// To be installed, or undone if it is halted.
    pub order: u64,
    pub trust: Signed,
    pub upgrades: Signed,
}

/// What the installer remembers. Only root can write it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Ledger {
    /// The root key that these are under, and its fleet. The fleet's name may come from the agent's own
    /// state, so the first one is held to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub owner: Option<(PublicKey, FleetName)>,
    /// The highest generations seen, so that neither a withdrawn key nor a halted order comes back.
    pub trust: u64,
    pub upgrades: u64,
    pub last: Option<Attempt>,
    /// The order that put today's agent in place, and the version that it replaced.
    pub installed: Option<(u64, String)>,
    /// Why the last request came to nothing.
    pub refusal: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Attempt {
    pub order: u64,
    pub undo: bool,
    pub from: String,
    pub to: String,
    pub tries: u32,
    pub outcome: Outcome,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Outcome {
    /// Under way, or cut short.
    Begun,
    Passed,
    Failed(String),
}

pub(super) fn is_on_trial() -> bool {
    Path::new(RESCUE).exists()
}

impl Ledger {
    pub(super) fn load() -> Self {
        let bytes =
            File::open(LEDGER).and_then(|file| text::read_limited(file, text::MAX_FILE_BYTES));
        bytes.ok().and_then(|bytes| unseal(&bytes).ok()).unwrap_or_default()
    }

    pub(super) fn save(&self) -> io::Result<()> {
        atomic::write(Path::new(LEDGER), &seal(self)?, 0o644)
    }

    /// What came of the last attempt, unless someone has since installed another version than `running`.
    pub(super) fn status(&self, running: &str) -> Option<UpgradeStatus> {
        let last = self.last.as_ref()?;
        (running == if last.outcome == Outcome::Passed { &last.to } else { &last.from })
            .then(|| last.status())
    }

    /// Which try this would be, or none if the matter is closed.
    pub(super) fn next_try(&self, order: u64, undo: bool) -> Option<u32> {
        match &self.last {
            Some(last) if (last.order, last.undo) == (order, undo) => {
                (last.outcome == Outcome::Begun && last.tries < MAX_TRIES).then_some(last.tries + 1)
            }
            _ if undo => self.installed.as_ref().is_some_and(|(by, _)| *by == order).then_some(1),
            _ => self.installed.as_ref().is_none_or(|(by, _)| *by < order).then_some(1),
        }
    }
}

impl Attempt {
    /// Once it is over.
    pub(super) fn status(&self) -> UpgradeStatus {
        let Self { order, from, to, tries, .. } = self;
        let (state, reason) = match &self.outcome {
            Outcome::Passed if self.undo => (UpgradeState::Undone, None),
            Outcome::Passed => (UpgradeState::Done, None),
            Outcome::Failed(cause) => (UpgradeState::RolledBack, Some(cause.clone())),
            Outcome::Begun => (
                UpgradeState::RolledBack,
                Some(format!("was cut short, on {tries} of {MAX_TRIES} tries")),
            ),
        };
        UpgradeStatus {
            order: *order,
            state,
            reason: reason.map(|cause| format!("{to} {cause}; {from} runs")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ledger_of_the_first_format_still_loads_whole() {
        let golden = include_bytes!("../../../tests/fixtures/upgrade-ledger-v1.json");
        let ledger: Ledger = unseal(golden).unwrap();
        assert_eq!(
            ledger.last.as_ref().unwrap().status().reason.unwrap(),
            "1.2.0 exited; 1.1.0 runs"
        );
        assert_eq!(seal(&ledger).unwrap(), golden);
    }
}
