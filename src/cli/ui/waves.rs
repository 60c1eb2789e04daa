//! Rollouts as they go: a bar for each wave on a terminal, and a line for each change in a log.

use super::outcome;
use super::output::{self, Throttle};
use crate::control::rollout::report::{RolloutReport, WaveStatus};
use crate::control::state::status::Phase;
use crate::protocol::rollout::State;
use crate::sys::text;
use anyhow::Result;
use indicatif::{MultiProgress, ProgressBar, ProgressDrawTarget, ProgressStyle};
use std::collections::BTreeMap;

pub(crate) struct WaveDisplay {
    /// Hidden unless standard output is a terminal that can be redrawn.
    screen: MultiProgress,
    /// By rollout and wave.
    bars: BTreeMap<(usize, usize), ProgressBar>,
    printed: Throttle<(usize, usize)>,
}

fn title(report: &RolloutReport, index: usize) -> String {
    format!(
        "{} wave {}/{} ({})",
        report.subject,
        index + 1,
        report.waves.len(),
        report.waves[index].wave
    )
}

fn is_settled(wave: &WaveStatus) -> bool {
    wave.devices
        .iter()
        .all(|(_, status)| matches!(status.phase, Phase::Done | Phase::Failed | Phase::Offline))
}

/// The counts, and the reason of the device that is worst off.
fn summary(report: &RolloutReport, wave: &WaveStatus) -> String {
    let troubled = wave
        .devices
        .iter()
        .filter(|(_, status)| status.reason.is_some() && status.phase != Phase::Working);
    let worst = troubled.min_by_key(|(_, status)| status.phase);
    let reason = worst.and_then(|(id, status)| {
        Some(format!("; {id}: {}", text::shorten(status.reason.as_ref()?, 200)))
    });
    match (wave.has_begun, outcome::tally(wave.devices.iter().map(|(_, status)| status))) {
        (false, _) if report.state == State::Running => "not begun".into(),
        (false, _) => format!("not begun; {}", report.state.as_str()),
        (true, none) if none.is_empty() => "no further device".into(),
        (true, counts) => counts + &reason.unwrap_or_default(),
    }
}

impl WaveDisplay {
    pub(crate) fn new() -> Self {
        Self {
            screen: MultiProgress::with_draw_target(ProgressDrawTarget::stdout()),
            bars: BTreeMap::new(),
            printed: Throttle::default(),
        }
    }

    pub(crate) fn note(&self, line: impl std::fmt::Display) {
        self.screen.suspend(|| output::note(line));
    }

    /// With `is_last`, nothing is held back.
    pub(crate) fn show(&mut self, reports: &[&RolloutReport], is_last: bool) -> Result<()> {
        for (place, report) in reports.iter().enumerate() {
            let is_waiting = matches!(report.state, State::Paused | State::Staged);
            let next = report.waves.iter().position(|wave| !wave.has_begun).filter(|_| is_waiting);
            for (index, wave) in report.waves.iter().enumerate() {
                let summary = summary(report, wave);
                if !self.screen.is_hidden() {
                    self.draw((place, index), report, summary)?;
                } else if (wave.has_begun || Some(index) == next)
                    && self.printed.is_due((place, index), &summary, is_last || is_settled(wave))
                {
                    output::print(format_args!(
                        "{}: {}",
                        title(report, index),
                        text::escape(&summary)
                    ))?;
                }
            }
        }
        Ok(())
    }

    fn draw(
        &mut self,
        (place, index): (usize, usize),
        report: &RolloutReport,
        summary: String,
    ) -> Result<()> {
        let wave = &report.waves[index];
        let count =
            |phase| wave.devices.iter().filter(|(_, status)| status.phase == phase).count() as u64;
        let colour = match (count(Phase::Failed), is_settled(wave)) {
            (0, true) => "green",
            (0, false) => "cyan",
            _ => "red",
        };
        let width =
            (0..report.waves.len()).map(|other| title(report, other).len()).max().unwrap_or(0);
        let style = ProgressStyle::with_template(&format!(
            "{{prefix:{width}}} [{{bar:20.{colour}}}] {{wide_msg}}"
        ))?;
        let bar = self
            .bars
            .entry((place, index))
            .or_insert_with(|| self.screen.add(ProgressBar::new(1).with_style(style.clone())));
        bar.set_style(style.progress_chars("=> "));
        bar.set_prefix(title(report, index));
        bar.set_length((wave.devices.len() as u64 - count(Phase::Offline)).max(1));
        bar.set_position(count(Phase::Done) + count(Phase::Failed));
        bar.set_message(text::escape(&summary).into_owned());
        Ok(())
    }
}

impl Drop for WaveDisplay {
    fn drop(&mut self) {
        self.bars.values().for_each(ProgressBar::abandon);
        if !self.bars.is_empty() {
            // The cursor is left on the last bar.
            let _ = output::print("");
        }
    }
}
