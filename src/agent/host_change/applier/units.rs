//! Reads and sets the state of systemd's units.

use super::files;
use super::scripts::systemctl;
use crate::protocol::spec::Host;
use crate::protocol::spec::host::Unit;
use std::time::Duration;

const QUICK: Duration = Duration::from_mins(2);

pub(super) struct Found {
    /// `enabled` is none for one that can't be enabled or disabled, such as a static one.
    pub unit: Unit,
    state: String,
    is_well: bool,
    restarts: u64,
}

pub(super) fn look(name: &str) -> Result<Found, String> {
    let wanted = "--property=ActiveState,SubState,UnitFileState,Type,RemainAfterExit,NRestarts";
    let shown = systemctl(&["show", wanted, name], QUICK)?;
    let property = |key: &str| {
        shown.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix('=')).unwrap_or("")
    };
    let state = property("ActiveState");
    // Such a unit has done all that it does, and never stays active.
    let has_run =
        (property("Type"), property("RemainAfterExit"), state) == ("oneshot", "no", "inactive");
    let is_well = has_run || matches!(state, "active" | "reloading");
    let enabled = match property("UnitFileState") {
        "enabled" => Some(true),
        "disabled" | "" => Some(false),
        _ => None,
    };
    let running = (!has_run).then_some(is_well || state == "activating");
    Ok(Found {
        unit: Unit { enabled, running, files: Vec::new() },
        state: format!("{state} ({})", property("SubState")),
        is_well,
        restarts: property("NRestarts").parse().unwrap_or(0),
    })
}

fn is_other(now: Option<bool>, wanted: Option<bool>) -> bool {
    now.zip(wanted).is_some_and(|(now, wanted)| now != wanted)
}

pub(super) fn differs(now: &Unit, wanted: &Unit) -> bool {
    is_other(now.enabled, wanted.enabled) || is_other(now.running, wanted.running)
}

/// Tries each unit, and gives the first failure.
fn for_each(
    goal: &Host,
    work: &dyn Fn(&str, &Unit, Unit) -> Result<(), String>,
) -> Result<(), String> {
    let each = goal.units.iter().map(|(name, wanted)| work(name, wanted, look(name)?.unit));
    Vec::from_iter(each).into_iter().collect()
}

pub(super) fn switch_off(goal: &Host) -> Result<(), String> {
    for_each(goal, &|name, wanted, now| {
        for (verb, now, wanted) in
            [("stop", now.running, wanted.running), ("disable", now.enabled, wanted.enabled)]
        {
            if (now, wanted) == (Some(true), Some(false)) {
                systemctl(&[verb, name], goal.confirm_within().max(QUICK))?;
            }
        }
        Ok(())
    })
}

pub(super) fn reload(goal: &Host) -> Result<(), String> {
    match !goal.units.is_empty() || goal.files.keys().any(|path| path.contains("/systemd/")) {
        true => systemctl(&["daemon-reload"], QUICK).map(drop),
        false => Ok(()),
    }
}

/// `from` has the files as they were before.
pub(super) fn bring_about(goal: &Host, from: &Host) -> Result<(), String> {
    // A script may have installed one, and started it.
    let stopped = switch_off(goal);
    stopped.and(for_each(goal, &|name, wanted, now| {
        if (now.enabled, wanted.enabled) == (Some(false), Some(true)) {
            systemctl(&["enable", name], QUICK)?;
        }
        let is_its = |path| wanted.files.is_empty() || wanted.files.iter().any(|own| own == path);
        if wanted.running != Some(false)
            && (now.running == Some(false) || files::changed(from, goal).any(is_its))
        {
            // A crash loop on bad settings may have used up its starts.
            let _ = systemctl(&["reset-failed", name], QUICK);
            systemctl(&["restart", name], goal.confirm_within().max(QUICK))?;
        }
        Ok(())
    }))
}

/// Fails unless each that should run does. Gives how often systemd has restarted them.
pub(super) fn check(host: &Host) -> Result<u64, String> {
    let each = host.units.iter().filter(|(_, unit)| unit.running == Some(true));
    each.map(|(name, _)| match look(name)? {
        Found { is_well: true, restarts, .. } => Ok(restarts),
        Found { state, .. } => Err(format!("{name} is {state}")),
    })
    .sum()
}
