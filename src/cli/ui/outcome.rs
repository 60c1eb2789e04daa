//! Says what came of a change: the good news on standard output, and the bad as an error.

use super::failure::rollout_argument;
use super::output;
use crate::control::ops::wait::{Aftermath, Outcome, UnfinishedRollout};
use crate::control::rollout::report::RolloutReport;
use crate::control::state::settle::DeploymentProgress;
use crate::control::state::status::{self, DeploymentState, DeploymentStatus, Phase};
use crate::protocol::names::DeviceId;
use crate::protocol::rollout::State;
use crate::protocol::workload::WorkloadState;
use crate::sys::text;
use anyhow::{Result, ensure};
use std::collections::BTreeMap;
use std::fmt::Display;

const MAX_REASONS: usize = 20;

/// `2 running, 1 pulling`.
pub(crate) fn tally<'a>(statuses: impl IntoIterator<Item = &'a DeploymentStatus>) -> String {
    let statuses = Vec::from_iter(statuses);
    let bytes = status::downloads(statuses.iter().copied()).map(|sum| format!(" ({sum})"));
    let counts =
        status::tally(statuses).into_iter().map(|(_, state, count)| format!("{count} {state}"));
    counts.collect::<Vec<_>>().join(", ") + &bytes.unwrap_or_default()
}

/// A line for each reason, with its devices.
fn reasons<'a>(
    what: &dyn Display,
    devices: impl Iterator<Item = (&'a DeviceId, &'a DeploymentStatus)>,
) -> Vec<String> {
    let mut by_reason: BTreeMap<String, Vec<&DeviceId>> = BTreeMap::new();
    for (id, DeploymentStatus { phase, state, reason, .. }) in devices {
        let state = match phase {
            Phase::Failed => state.to_string(),
            _ => format!("still {state} when time ran out"),
        };
        by_reason.entry(output::with_reason(state, reason.as_deref())).or_default().push(id);
    }
    let lines = by_reason.iter().map(|(reason, ids)| {
        format!("{what} on {}: {}", output::devices(ids), text::escape(reason))
    });
    let rest =
        (by_reason.len() > MAX_REASONS).then(|| "`fleetctl get events` shows the rest".into());
    lines.take(MAX_REASONS).chain(rest).collect()
}

pub(crate) fn show_rolled_out(report: &RolloutReport) -> Result<()> {
    let subject = &report.subject;
    for line in reasons(subject, report.in_phase(Phase::Failed)) {
        output::note(format_args!("warning: {line}"));
    }
    let offline: Vec<_> = report.in_phase(Phase::Offline).map(|(id, _)| id).collect();
    if !offline.is_empty() {
        let devices = output::devices(&offline);
        output::note(format_args!(
            "note: {subject} reaches {devices} when back online or uncordoned"
        ));
    }
    let passed = output::count(report.in_phase(Phase::Done).count(), "device");
    output::print(format_args!("{subject} rolled out to {passed}"))
}

pub(crate) fn aftermath(aftermath: &Aftermath) -> String {
    match aftermath {
        Aftermath::PreviousAgent => "devices that took it go back to their previous agent".into(),
        Aftermath::NoStableVersion => {
            "there is no stable version to go back to, so devices keep what they have".into()
        }
        Aftermath::Returning(spec) => format!("devices are going back to spec {}", spec.short()),
        Aftermath::Returned(spec) => {
            format!("devices that are online are back on spec {}", spec.short())
        }
    }
}

/// Where a rollout stopped, and what to do about it.
fn stopped_at(rollout: &UnfinishedRollout) -> String {
    let report = &rollout.report;
    let subject = &report.subject;
    let argument = rollout_argument(subject.deployment());
    let begun = report.waves.iter().filter(|wave| wave.has_begun).count();
    let wave = format!("wave {begun}/{}", report.waves.len());
    let resume = format!("`fleetctl rollout resume {argument}`");
    match (&rollout.aftermath, report.state) {
        (Some(after), _) => {
            format!("the rollout of {subject} is halted in {wave}; {}", aftermath(after))
        }
        _ if report.ending.is_some() => {
            format!(
                "the rollout of {subject} was halted or replaced; see `fleetctl rollout history {argument}`"
            )
        }
        (_, State::Staged) => format!("{subject} is staged; {resume} releases it"),
        (_, State::Running) if report.is_driven && rollout.was_watched => {
            format!("the rollout of {subject} is still in {wave}")
        }
        (_, State::Paused) => {
            format!("the rollout of {subject} is paused in {wave}; {resume} goes on")
        }
        _ => format!("the rollout of {subject} waits in {wave} with no driver; {resume} goes on"),
    }
}

fn note_delays(progress: &DeploymentProgress) {
    let name = &progress.name;
    let those = |is_wanted: fn(&DeploymentStatus) -> bool| {
        let ids: Vec<_> =
            progress.devices.iter().filter(|(_, one)| is_wanted(one)).map(|(id, _)| id).collect();
        (!ids.is_empty()).then(|| output::devices(&ids))
    };
    if let Some(devices) = those(|one| one.phase == Phase::Offline) {
        output::note(format_args!("note: {name} reaches {devices} when back online"));
    }
    let is_deferred = |one: &DeploymentStatus| {
        one.phase == Phase::Held && one.state == DeploymentState::Workload(WorkloadState::Deferred)
    };
    if let Some(devices) = those(is_deferred) {
        output::note(format_args!("note: {name} waits for an update window or lock on {devices}"));
    }
}

/// Fails, with a line for each reason, unless the change got everywhere that it could.
pub(crate) fn conclude(outcome: Outcome) -> Result<()> {
    let mut failures = Vec::new();
    for rollout in &outcome.unfinished {
        failures.extend(reasons(&rollout.report.subject, rollout.report.in_phase(Phase::Failed)));
        failures.push(stopped_at(rollout));
    }
    for progress in &outcome.deployments {
        note_delays(progress);
        if progress.runs_nowhere() {
            failures
                .push(format!("{} runs nowhere yet: it selects no online device", progress.name));
        }
        failures.extend(reasons(&progress.name, progress.unfinished()));
    }
    ensure!(outcome.is_success(), "{}", failures.join("\n"));
    Ok(())
}
