//! The observer for commands that a person runs: it prints events, asks about risks, and stops a wait
//! at Ctrl-C.

use super::confirm::Consent;
use super::outcome;
use super::output::{self, Throttle};
use super::shipping::ShippingDisplay;
use super::waves::WaveDisplay;
use crate::control::ops::{Event, Observer, Risk};
use crate::control::state::settle::DeploymentProgress;
use crate::protocol::names::DeploymentName;
use crate::protocol::stored::Unreadable;
use crate::sys::signals::Signals;
use anyhow::Result;
use std::fmt::Display;
use std::future::pending;

#[derive(Default)]
pub struct Terminal {
    consent: Consent,
    /// While rollouts are followed.
    waves: Option<WaveDisplay>,
    shipping: ShippingDisplay,
    progress: Throttle<DeploymentName>,
    /// Caught only once a wait begins. Until then, Ctrl-C ends the process as usual.
    signals: Option<Signals>,
}

impl Terminal {
    pub fn new(consent: Consent) -> Self {
        Self { consent, ..Self::default() }
    }

    fn note(&self, line: impl Display) {
        match &self.waves {
            Some(display) => display.note(line),
            None => output::note(line),
        }
    }

    fn show_progress(&mut self, progress: &DeploymentProgress) -> Result<()> {
        let line = match progress.devices.is_empty() {
            true => "on no device".into(),
            false => outcome::tally(progress.devices.values()),
        };
        if self.progress.is_due(progress.name.clone(), &line, progress.is_settled()) {
            output::print(format_args!("{}: {line}", progress.name))?;
        }
        Ok(())
    }
}

/// A sentence that asks for consent.
pub(crate) fn describe(risk: &Risk) -> String {
    match risk {
        Risk::Deselects(name, ids) => format!("This removes {name} from {}.", output::devices(ids)),
        Risk::Deletes(name, ids) => format!(
            "This removes {name} from {}. Its volumes stay until `fleetctl delete volumes {name}`.",
            output::devices(ids)
        ),
        Risk::Retries(name, count) => format!(
            "This version of {name} was rolled back on {count} of the devices, and scaling makes them try it again; `fleetctl rollout undo {name}` first avoids that."
        ),
    }
}

impl Observer for Terminal {
    fn notify(&mut self, event: Event<'_>) -> Result<()> {
        let note = match event {
            Event::Rollouts(reports) => {
                return self.waves.get_or_insert_with(WaveDisplay::new).show(reports, false);
            }
            Event::RolloutsLeft(reports) => {
                return self.waves.take().unwrap_or_else(WaveDisplay::new).show(reports, true);
            }
            Event::Shipping(step) => return self.shipping.show(step),
            Event::RolledOut(report) => return outcome::show_rolled_out(report),
            Event::Progress(progress) => return self.show_progress(progress),
            Event::PlanDamaged(cause @ Unreadable::Forged(_)) => {
                format!("warning: the plan {cause}. Otherwise restore a backup, or add --discard")
            }
            Event::PlanDamaged(cause) => format!(
                "warning: the plan {cause}; devices keep what they run. Restore a backup, or apply each deployment again"
            ),
            Event::HistoryNotWritten(error) => {
                format!("note: the history was not brought up to date: {error}")
            }
            Event::GcFailed(error) => format!("note: old specs were not cleared away: {error}"),
            Event::NearlyFull(words) | Event::UnsafeServer(words) | Event::Foreseen(words) => {
                format!("warning: {words}")
            }
            Event::Noted(note) => format!("note: {note}"),
            Event::Owned(name, owner) => format!(
                "note: {name} belongs to {owner}, whose next apply undoes this; change it there, or `fleetctl set owner {name} --none`"
            ),
            Event::Building(line) => line.into(),
            Event::AutoscalerStaysOn(name) => format!(
                "note: an autoscaler goes on from there, within its bounds; `fleetctl autoscale {name} --off` ends it"
            ),
            Event::UnknownDevice(id, meant) => {
                let hint =
                    meant.map(|meant| format!(" (did you mean {meant}?)")).unwrap_or_default();
                format!("note: no device {id} has reported yet{hint}; this applies once it does")
            }
            Event::SkippedOffline(ids) => {
                format!("note: nothing was sent to those offline: {}", output::devices(ids))
            }
            Event::ConnectionLost(error) => format!("note: {error}; trying again"),
            Event::ConnectionBack => "note: connected again".into(),
        };
        self.note(note);
        Ok(())
    }

    fn approve(&mut self, risks: &[Risk]) -> Result<()> {
        self.consent.require(&risks.iter().map(describe).collect::<Vec<_>>())
    }

    async fn interrupted(&mut self) {
        if self.signals.is_none() {
            self.signals = Signals::catch().ok();
        }
        match &mut self.signals {
            Some(signals) => drop(signals.next().await),
            None => pending().await,
        }
    }
}
