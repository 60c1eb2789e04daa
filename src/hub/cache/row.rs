//! What the hub keeps of one device besides its heartbeat: its verdict, and its recent figures.

use crate::control::state::health::{Health, Problem, Verdict};
use crate::control::state::view::{Device, Liveness};
use crate::hub::discovery::catalogue::Place;
use crate::protocol::names::DeploymentName;
use crate::sys::clock;
use serde::Serialize;
use std::collections::VecDeque;
use std::time::SystemTime;

/// An hour of samples, at the default heartbeat interval.
const SAMPLES: usize = 120;

/// Unix seconds, the percentages of CPU and memory, and degrees.
#[derive(Debug, Clone, Copy, Serialize)]
pub(crate) struct Sample(u32, Option<u8>, Option<u8>, Option<i16>);

/// What a row is worked out from, besides the heartbeat.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Basis {
    /// None while the hub can't know.
    pub liveness: Option<Liveness>,
    /// It is online, or its silence may be the server's fault.
    pub is_routed_to: bool,
    pub has_tunnel: bool,
    pub is_duplicated: bool,
}

/// A problem without its message, which is the same on every device that has it.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub(crate) struct Noted {
    pub health: Health,
    pub code: String,
    pub deployment: Option<DeploymentName>,
    /// Unix milliseconds, by the server's clock.
    pub since: u64,
    /// Otherwise it was there already when the hub first looked.
    pub is_exact: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Row {
    /// The board's version at its last change.
    pub version: u64,
    pub basis: Option<Basis>,
    /// The worst first.
    pub problems: Vec<Noted>,
    pub places: Vec<Place>,
    pub samples: VecDeque<Sample>,
}

pub(crate) fn memory_percent(device: &Device) -> Option<u8> {
    Some(
        device
            .info
            .usage
            .memory_mib
            .saturating_mul(100)
            .checked_div(device.info.inventory.memory_mib)?
            .min(100) as u8,
    )
}

/// A code that is safe as a label's value. A device can send any text.
pub(crate) fn plain(code: &str) -> &str {
    let is_plain =
        code.len() <= 40 && code.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'-');
    if is_plain { code } else { "unknown" }
}

impl Row {
    pub(crate) fn health(&self) -> Health {
        self.problems.first().map(|worst| worst.health).unwrap_or_default()
    }

    /// `onset` tells when a problem began, if that is known. A new one is otherwise dated `now`.
    pub(crate) fn judge(
        &mut self,
        verdict: &Verdict,
        now: u64,
        onset: impl Fn(&Problem) -> Option<u64>,
    ) {
        let before = std::mem::take(&mut self.problems);
        for problem in &verdict.0 {
            let code = plain(&problem.code);
            let is_same = |one: &&Noted| one.code == code && one.deployment == problem.deployment;
            let (since, is_exact) = match before.iter().find(is_same) {
                Some(old) if old.is_exact => (old.since, true),
                None if self.basis.is_some() && problem.health != Health::Offline => (now, true),
                old => match onset(problem) {
                    Some(time) => (time, true),
                    None => (old.map_or(now, |old| old.since), false),
                },
            };
            if !self.problems.iter().any(|one| is_same(&one)) {
                let (health, deployment) = (problem.health, problem.deployment.clone());
                self.problems.push(Noted {
                    health,
                    code: code.into(),
                    deployment,
                    since,
                    is_exact,
                });
            }
        }
    }

    /// Heartbeats that a change brought forward are left out, so that a busy device has as long a past.
    pub(crate) fn sample(&mut self, device: &Device) {
        let seconds = |time: SystemTime| clock::since_epoch(time).as_secs() as u32;
        let now = seconds(device.last_seen);
        let usage = &device.info.usage;
        if self
            .samples
            .back()
            .is_none_or(|last| now.abs_diff(last.0) >= (device.info.interval_s / 2).max(1))
        {
            let sample = Sample(
                now,
                usage.cpu_percent.map(|percent| percent.round().min(100.0) as u8),
                memory_percent(device),
                usage.temperature_c.map(|celsius| celsius.round() as i16),
            );
            if self.samples.len() == SAMPLES {
                self.samples.pop_front();
            }
            self.samples.reserve_exact(SAMPLES - self.samples.len());
            self.samples.push_back(sample);
        }
    }
}
