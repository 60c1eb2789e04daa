//! How a rollout stands, wave by wave.

use super::subject::RolloutSubject;
use crate::control::state::status::{DeploymentStatus, Phase};
use crate::protocol::names::DeviceId;
use crate::protocol::rollout::{State, Wave};
use crate::sys::text;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    Done,
    Halted,
    /// Someone halted it, replaced it or deleted its deployment.
    Taken,
}

/// One wave of a rollout, and the devices that it has let in.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct WaveStatus {
    pub wave: Wave,
    pub has_begun: bool,
    pub devices: Vec<(DeviceId, DeploymentStatus)>,
}

/// How a rollout stands.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct RolloutReport {
    pub subject: RolloutSubject,
    pub id: u64,
    pub state: State,
    pub max_failures: u32,
    pub waves: Vec<WaveStatus>,
    /// Devices whose wave has not begun.
    pub unreached: usize,
    pub is_driven: bool,
    pub ending: Option<Ending>,
}

impl RolloutReport {
    pub fn in_phase(&self, phase: Phase) -> impl Iterator<Item = (&DeviceId, &DeploymentStatus)> {
        let all = self.waves.iter().flat_map(|wave| &wave.devices);
        all.map(|(id, status)| (id, status)).filter(move |(_, status)| status.phase == phase)
    }

    /// The reason for a halt, as the history keeps it.
    pub(super) fn first_failure(&self) -> String {
        let mut failures = self.in_phase(Phase::Failed);
        let Some((id, status)) = failures.next() else { return String::new() };
        let first = text::shorten(&format!("{id} {status}"), 600).into_owned();
        let begun = self.waves.iter().filter(|wave| wave.has_begun).count();
        let wave = format!("in wave {begun}/{}", self.waves.len());
        match failures.count() {
            0 => format!("{first} ({wave})"),
            more => format!("{first}, and {more} more ({wave})"),
        }
    }
}
