//! The privileged half of an upgrade. It is killed, or loses power, at any step without harm: while
//! an unproven program is in place, a link names the last good one, and systemd runs that to go back.

mod files;
mod trial;
mod verify;

use super::handover::{self, Attempt, Ledger, Outcome, REQUEST, RESCUE};
use crate::agent::privileged::read_plain;
use crate::agent::systemd;
use crate::config::Source;
use crate::sys::{self, text};
use files::Installation;
use std::path::Path;
use std::{fs, io};
use verify::Warrant;

const MAX_REQUEST_BYTES: usize = 512 * 1024;

/// Clears up after an interrupted run, or else answers the agent's request.
pub(crate) fn install(source: &Source) -> io::Result<()> {
    let mut ledger = Ledger::load();
    if handover::is_on_trial() {
        tracing::warn!("an upgrade was cut short");
        return conclude(&Installation::rescued_by(&fs::read_link(RESCUE)?)?, &ledger);
    }
    let request = match read_plain(Path::new(REQUEST), MAX_REQUEST_BYTES) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        read => read.unwrap_or_default(),
    };
    let before = ledger.clone();
    let prepared = prepare(source, &request, &mut ledger);
    if let Err(cause) = &prepared {
        tracing::warn!("no upgrade: {cause}");
        ledger.refusal = Some(text::shorten(cause, 400).into());
        // On a full disk the agent is left to find that nothing came of it.
        let _ = (ledger != before).then(|| ledger.save());
    }
    // The agent takes this as the sign to read the ledger.
    systemd::take_request(REQUEST);
    let Ok(Some((installation, warrant))) = prepared else { return Ok(()) };

    tracing::info!("trying {}", warrant.version);
    let swapped = installation.swap().and_then(|()| trial::restart());
    let verdict = swapped
        .map_err(|error| format!("could not be installed: {error}"))
        .and_then(|()| trial::watch(&warrant));
    if let Err(error) = record(&mut ledger, verdict) {
        tracing::warn!("can't save the outcome: {error}");
        // Only a pass that is on disk counts.
        ledger = Ledger::load();
    }
    conclude(&installation, &ledger)
}

/// Shows the installer before this one that this one could take its place: it checks the request on
/// standard input, and changes nothing.
pub(crate) fn rehearse(source: &Source) -> io::Result<()> {
    let request = text::read_limited(io::stdin(), MAX_REQUEST_BYTES as u64)?;
    Installation::own()?;
    verify::order(source, &request, &mut Ledger::load()).map(drop).map_err(io::Error::other)
}

/// Does all that leaves the running agent alone. Gives none if the release has failed already.
fn prepare(
    source: &Source,
    request: &[u8],
    ledger: &mut Ledger,
) -> Result<Option<(Installation, Warrant)>, String> {
    let trouble = |error: io::Error| format!("can't install: {error}");
    let installation = Installation::own().map_err(trouble)?;
    let (warrant, files) = verify::request(source, request, ledger, &installation)?;
    installation.stage(&files).map_err(trouble)?;
    let Warrant { order, undo, tries, .. } = warrant;
    let (from, to) = (sys::version().into(), warrant.version.clone());
    (ledger.last, ledger.refusal) =
        (Some(Attempt { order, undo, from, to, tries, outcome: Outcome::Begun }), None);
    ledger.save().map_err(trouble)?;
    if let Err(cause) =
        trial::introduce(&installation.new_program(), &warrant.version, source, request)
    {
        installation.discard();
        return record(ledger, Err(cause)).map(|()| None).map_err(trouble);
    }
    trial::watch_at_boot(true).and_then(|()| installation.arm()).map_err(trouble)?;
    Ok(Some((installation, warrant)))
}

fn record(ledger: &mut Ledger, verdict: Result<(), String>) -> io::Result<()> {
    if let Some(last) = &mut ledger.last {
        match verdict {
            Ok(()) => {
                tracing::info!("{} has passed", last.to);
                (last.outcome, ledger.installed) =
                    (Outcome::Passed, (!last.undo).then(|| (last.order, last.from.clone())));
            }
            Err(cause) => {
                tracing::warn!("{} {cause}", last.to);
                last.outcome = Outcome::Failed(text::shorten(&cause, 400).into());
            }
        }
    }
    ledger.save()
}

/// Keeps the new agent if the ledger says that it passed, and otherwise goes back. If this fails,
/// systemd runs it again.
fn conclude(installation: &Installation, ledger: &Ledger) -> io::Result<()> {
    if ledger.last.as_ref().is_some_and(|last| last.outcome == Outcome::Passed) {
        installation.commit()?;
    } else {
        tracing::warn!("going back to {}", sys::version());
        installation.restore()?;
        trial::restart()?;
    }
    installation.disarm()?;
    trial::watch_at_boot(false)
}
