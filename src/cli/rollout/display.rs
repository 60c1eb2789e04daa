//! Rollouts as they go: a bar for each wave on a terminal, and a line for each change in a log.

use crate::cli::{output, progress};
use crate::control::outlook::Phase;
use crate::control::rollout::{Report, WaveReport};
use crate::protocol::rollout::State;
use crate::sys::text;
use anyhow::Result;
use indicatif::{MultiProgress, ProgressBar, ProgressDrawTarget, ProgressStyle};
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

/// Counts change all the time in a large fleet, and a log needs only some of them.
const PRINT_EVERY: Duration = Duration::from_secs(1);

pub struct Display {
    /// Hidden unless standard output is a terminal that can be redrawn.
    screen: MultiProgress,
    bars: BTreeMap<(usize, usize), ProgressBar>,
    printed: BTreeMap<(usize, usize), (String, Instant)>,
}

fn title(report: &Report, index: usize) -> String {
    format!(
        "{} wave {}/{} ({})",
        report.subject,
        index + 1,
        report.waves.len(),
        report.waves[index].wave
    )
}

fn is_settled(wave: &WaveReport) -> bool {
    wave.devices
        .iter()
        .all(|(_, outlook)| matches!(outlook.phase, Phase::Done | Phase::Failed | Phase::Offline))
}

/// The counts, and the reason of the device that is worst off.
fn summary(report: &Report, wave: &WaveReport) -> String {
    let troubled = wave
        .devices
        .iter()
        .filter(|(_, outlook)| outlook.reason.is_some() && outlook.phase != Phase::Working);
    let worst = troubled.min_by_key(|(_, outlook)| outlook.phase);
    let reason = worst.and_then(|(id, outlook)| {
        Some(format!("; {id}: {}", text::shorten(outlook.reason.as_ref()?, 200)))
    });
    match (wave.has_begun, progress::tally(wave.devices.iter().map(|(_, outlook)| outlook))) {
        (false, _) if report.state == State::Running => "not begun".into(),
        (false, _) => format!("not begun; {}", report.state.as_str()),
        (true, none) if none.is_empty() => "no further device".into(),
        (true, counts) => counts + &reason.unwrap_or_default(),
    }
}

impl Display {
    pub fn new() -> Self {
        Self {
            screen: MultiProgress::with_draw_target(ProgressDrawTarget::stdout()),
            bars: BTreeMap::new(),
            printed: BTreeMap::new(),
        }
    }

    pub fn note(&self, line: impl std::fmt::Display) {
        self.screen.suspend(|| output::note(line));
    }

    /// `place` tells rollouts apart. With `is_last`, nothing is held back.
    pub fn show(&mut self, place: usize, report: &Report, is_last: bool) -> Result<()> {
        let next = report.waves.iter().position(|wave| !wave.has_begun);
        for (index, wave) in report.waves.iter().enumerate() {
            let summary = summary(report, wave);
            if !self.screen.is_hidden() {
                self.draw((place, index), report, summary)?;
            } else if wave.has_begun
                || (Some(index) == next && matches!(report.state, State::Paused | State::Staged))
            {
                let is_due = |(shown, at): &(String, Instant)| {
                    *shown != summary && (is_last || is_settled(wave) || at.elapsed() > PRINT_EVERY)
                };
                if self.printed.get(&(place, index)).is_none_or(is_due) {
                    output::print(format_args!(
                        "{}: {}",
                        title(report, index),
                        text::escape(&summary)
                    ))?;
                    self.printed.insert((place, index), (summary, Instant::now()));
                }
            }
        }
        Ok(())
    }

    fn draw(
        &mut self,
        (place, index): (usize, usize),
        report: &Report,
        summary: String,
    ) -> Result<()> {
        let wave = &report.waves[index];
        let count = |phase| {
            wave.devices.iter().filter(|(_, outlook)| outlook.phase == phase).count() as u64
        };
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

impl Drop for Display {
    fn drop(&mut self) {
        self.bars.values().for_each(ProgressBar::abandon);
        if !self.bars.is_empty() {
            // The cursor is left on the last bar.
            let _ = output::print("");
        }
    }
}
