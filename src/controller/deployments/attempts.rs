//! Spaces out the tries at one change, and says what came of the last.

use super::status::{Finding, Stage};
use crate::control::deployment::owners::Input;
use crate::control::deployment::registry::OR_NO_PIN;
use crate::control::ops::{ErrorKind, Event, Observer, OpError, Risk};
use crate::controller::api::message;
use crate::net::backoff::Backoff;
use anyhow::Result;
use std::time::Duration;
use tokio::time::Instant;

pub(super) const RETRY: Backoff =
    Backoff { first: Duration::from_secs(2), cap: Duration::from_mins(1) };

struct Attempt {
    input: Input,
    finding: Finding,
    earlier: u32,
    next: Instant,
}

/// A change that works and doesn't last is no quicker to be made again than one that fails.
#[derive(Default)]
pub(super) struct Attempts(Option<Attempt>);

pub(super) fn applying() -> Finding {
    Finding::new(Stage::Reconciling, "applying", "it is being put into the fleet's plan")
}

fn failure(error: &OpError) -> Finding {
    let (stage, code) = match error.kind() {
        ErrorKind::Invalid => (Stage::Stalled, "invalid"),
        ErrorKind::Conflict => (Stage::Reconciling, "conflict"),
        kind if kind.is_retryable() => (Stage::Reconciling, "retrying"),
        _ => (Stage::Stalled, "apply-failed"),
    };
    Finding::new(stage, code, error.to_string().replace('\n', "; ").replace(OR_NO_PIN, ""))
}

impl Attempts {
    fn last(&self, input: &Input) -> Option<&Attempt> {
        self.0.as_ref().filter(|one| one.input == *input)
    }

    pub(super) fn has_tried(&self, input: &Input) -> bool {
        self.last(input).is_some()
    }

    /// What came of the last try, until it is time for the next.
    pub(super) fn pausing(&self, input: &Input) -> Option<Finding> {
        self.last(input).filter(|one| Instant::now() < one.next).map(|one| one.finding.clone())
    }

    pub(super) fn note(&mut self, input: Input, error: Option<&OpError>) -> Finding {
        let finding = error.map_or_else(applying, failure);
        let earlier = self.last(&input).map_or(0, |one| one.earlier + 1);
        let next = Instant::now() + RETRY.delay(earlier);
        self.0 = Some(Attempt { input, finding: finding.clone(), earlier, next });
        finding
    }
}

/// Collects notes. Whoever wrote the resource has approved of what follows from it.
pub(super) struct Notes(pub Vec<String>);

impl Observer for Notes {
    fn notify(&mut self, event: Event<'_>) -> Result<()> {
        match event {
            Event::Noted(note) => self.0.push(message(&note.to_string())),
            Event::Foreseen(words) => self.0.push(message(words)),
            Event::NearlyFull(words) | Event::UnsafeServer(words) => tracing::warn!("{words}"),
            _ => {}
        }
        Ok(())
    }

    fn approve(&mut self, _risks: &[Risk]) -> Result<()> {
        Ok(())
    }
}
