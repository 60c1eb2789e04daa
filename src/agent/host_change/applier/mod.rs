//! The privileged half of a change to the host. It writes down both the old state and the new before
//! it touches anything. So wherever it is killed or loses power, it goes on to one of the two.

mod files;
mod ledger;
mod prepare;
mod scripts;
mod steps;
mod units;
mod verify;

use super::handover::{FOLDER, REQUEST, Request};
use crate::agent::privileged::read_plain;
use crate::agent::systemd;
use crate::config::Source;
use ledger::{Change, Ledger, Step};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// The plan, a spec and a few dozen secrets, each escaped once more.
const MAX_REQUEST_BYTES: usize = 16 << 20;

/// Goes on with a change that was cut short, or else answers the agent's request.
pub(in crate::agent) fn apply(source: &Source) -> io::Result<()> {
    std::fs::create_dir_all(FOLDER)?;
    let mut ledger = Ledger::load();
    let is_resumed = ledger.change.is_some();
    if !is_resumed && let Ok(about) = std::fs::symlink_metadata(REQUEST) {
        ledger.clear_up();
        ledger.reader = about.uid();
        let answered = answer(source, &mut ledger);
        systemd::take_request(REQUEST);
        answered?;
    }
    steps::carry_on(&mut ledger, is_resumed)?;
    ledger.save()
}

fn answer(source: &Source, ledger: &mut Ledger) -> io::Result<()> {
    let bytes = read_plain(Path::new(REQUEST), MAX_REQUEST_BYTES).unwrap_or_default();
    let request: Request = serde_json::from_slice(&bytes).unwrap_or_default();
    if request.name.is_empty() {
        ledger.change =
            verify::config(source).ok().and_then(|_| prepare::mend(ledger, request.is_online));
    } else {
        let outcome = verify::version(source, &request, ledger).and_then(|(config, version)| {
            prepare::change(ledger, &request, version, &config, source)
        });
        ledger.report.refusal = outcome.as_ref().err().cloned();
        ledger.change = outcome.ok();
    }
    ledger.save()
}

/// Early in a boot, before any service reads them, finishes writing the files that a power cut has left
/// half old and half new. [`apply`] does the rest later.
pub(in crate::agent) fn settle_at_boot() -> io::Result<()> {
    match Ledger::load().change.filter(|change| change.boot != crate::sys::kernel::boot_id()) {
        Some(
            Change { step: Step::Writing, after: goal, .. }
            | Change { step: Step::Undoing, before: goal, .. },
        ) => files::put_all(&goal).map_err(io::Error::other),
        _ => Ok(()),
    }
}
