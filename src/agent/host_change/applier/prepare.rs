//! Works out both ends of a change. It touches nothing.

use super::ledger::{Change, Ledger, Step, Version};
use super::{files, units};
use crate::agent::host_change::client::Setback;
use crate::agent::host_change::handover::Request;
use crate::config::{Config, Source};
use crate::protocol::spec::Host;
use crate::protocol::spec::host::{Confirm, Unit, reserved};
use crate::sys::kernel::boot_id;
use std::path::{Path, PathBuf};

/// Puts real paths and numbers in place of links and names, so that two spellings are one file.
fn resolve(host: &mut Host, config: &Config, source: &Source) -> Result<(), String> {
    let tunnel = config.tunnel.iter().map(|tunnel| tunnel.access.identity.as_path());
    let mut ours = source.watched();
    ours.extend(
        config.nats.files().chain(tunnel).chain([config.state_dir.as_path()]).map(PathBuf::from),
    );
    let ours = Vec::from_iter(
        ours.iter().flat_map(|path| [path.canonicalize().ok(), Some(path.clone())]).flatten(),
    );
    for (given, file) in std::mem::take(&mut host.files) {
        let path = files::real_path(&given)?;
        let is_ours = ours.iter().any(|own| Path::new(&path).starts_with(own));
        if let Some(words) = reserved(&path).or(is_ours.then_some("is the agent's own")) {
            return Err(format!("{path} {words}"));
        }
        for named in
            host.units.values_mut().flat_map(|unit| &mut unit.files).filter(|it| **it == given)
        {
            named.clone_from(&path);
        }
        let file = files::as_read(file).map_err(|cause| format!("{given}: {cause}"))?;
        if host.files.insert(path.clone(), file).is_some() {
            return Err(format!("{path} is given twice, by way of a link"));
        }
    }
    for unit in host.units.values_mut() {
        let enabled = *unit.enabled.get_or_insert(true);
        unit.running.get_or_insert(enabled);
    }
    Ok(())
}

fn check_owners(ledger: &Ledger, new: &Version) -> Result<(), String> {
    for Version { name, host, .. } in ledger.in_place().filter(|other| other.name != new.name) {
        if let Some(path) = new.host.shared_file(host) {
            return Err(format!("{path} belongs to the deployment {name}; a file has one owner"));
        }
        for (unit, ours) in &new.host.units {
            if host
                .units
                .get(unit)
                .is_some_and(|it| (it.enabled, it.running) != (ours.enabled, ours.running))
            {
                return Err(format!("the deployment {name} wants {unit} in another state"));
            }
        }
    }
    Ok(())
}

/// The files and units that `goal` names, as they are now.
fn snapshot(goal: &Host) -> Result<Host, String> {
    let mut now = Host { confirm_within: goal.confirm_within, ..Host::default() };
    for path in goal.files.keys() {
        now.files.insert(path.clone(), files::read(path)?);
    }
    for (name, unit) in &goal.units {
        now.units
            .insert(name.clone(), Unit { files: unit.files.clone(), ..units::look(name)?.unit });
    }
    Ok(now)
}

fn begin(to: Version, before: Host, after: Host) -> Change {
    let (step, failure) = (Step::Writing, String::new());
    Change {
        to,
        good: None,
        is_reversal: false,
        drift: None,
        before,
        after,
        step,
        boot: boot_id(),
        cuts: 0,
        failure,
    }
}

pub(super) fn change(
    ledger: &mut Ledger,
    request: &Request,
    mut to: Version,
    config: &Config,
    source: &Source,
) -> Result<Change, Setback> {
    let refused = |cause| (cause, true);
    resolve(&mut to.host, config, source)
        .and_then(|()| check_owners(ledger, &to))
        .map_err(refused)?;
    let old = ledger.in_place().find(|one| one.name == to.name).cloned().unwrap_or_default().host;
    let mut after = to.host.clone();
    // The earlier `run` has been run here. A halt must not have each device upgrade and reboot once more.
    let previous = ledger.report.of(&to.name).and_then(|it| it.previous.as_ref());
    let is_reversal = to.digest.is_empty() || (request.is_rollback && previous == Some(&to.digest));
    if is_reversal {
        (after.confirm, after.confirm_within) = (old.confirm, old.confirm_within);
        (after.run, after.undo, after.check) = (None, None, None);
        after.reboot = old.reboots_at_removal();
    }
    if after.confirm == Confirm::Connection && !request.is_online {
        return Err(("a change to the host begins only while NATS can be reached".into(), false));
    }
    for path in old.files.keys().filter(|path| !to.host.files.contains_key(*path)) {
        after
            .files
            .insert(path.clone(), ledger.originals.files.get(path).cloned().unwrap_or_default());
    }
    for (name, unit) in old.units.iter().filter(|(name, _)| !to.host.units.contains_key(*name)) {
        let others =
            ledger.in_place().filter(|other| other.name != to.name).map(|other| &other.host);
        let left = others.chain([&ledger.originals]).find_map(|host| host.units.get(name));
        after.units.insert(
            name.clone(),
            Unit { files: unit.files.clone(), ..left.cloned().unwrap_or_default() },
        );
    }
    let mut before = snapshot(&after).map_err(refused)?;
    // A `run` that is dropped is undone, and undoing that is running it again.
    if after.run.is_none() && old.undo.is_some() {
        (after.run, after.undo, after.env) = (old.undo, old.run, old.env);
    }
    (before.run, before.env) = (after.undo.take(), after.env.clone());

    for (path, file) in &before.files {
        let original = ledger.strays.files.remove(path).unwrap_or(file.clone());
        ledger.originals.files.entry(path.clone()).or_insert(original);
        for folder in files::missing_folders(path) {
            ledger.folders.extend((!ledger.folders.contains(&folder)).then_some(folder));
        }
    }
    for (name, unit) in &before.units {
        ledger.originals.units.entry(name.clone()).or_insert(unit.clone());
    }
    Ok(Change { good: request.good.clone(), is_reversal, ..begin(to, before, after) })
}

/// The mending of the first deployment that has drifted. It is a change like any, since somebody may have
/// edited a file to get the device back on its network. One that was undone is not tried again.
pub(super) fn mend(ledger: &mut Ledger, is_online: bool) -> Option<Change> {
    for version in Vec::from_iter(ledger.in_place().cloned()) {
        let after =
            Host { run: None, check: None, undo: None, reboot: false, ..version.host.clone() };
        let standing = ledger.report.each.iter_mut().find(|one| one.name == version.name)?;
        let before = match snapshot(&after) {
            Ok(before) => before,
            Err(cause) => {
                standing.drift = Some(("the host".into(), cause));
                continue;
            }
        };
        let units = after.units.iter().filter(|(name, unit)| {
            before.units.get(*name).is_some_and(|now| units::differs(now, unit))
        });
        let drifted = files::changed(&before, &after).chain(units.map(|(name, _)| name.as_str()));
        let drift = drifted.collect::<Vec<_>>().join(", ");
        standing.drift.take_if(|(known, _)| *known != drift);
        if !drift.is_empty()
            && standing.drift.is_none()
            && (is_online || after.confirm == Confirm::Check)
        {
            return Some(Change { drift: Some(drift), ..begin(version, before, after) });
        }
    }
    None
}
