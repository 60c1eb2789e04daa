//! The flags of every command that starts a rollout.

use crate::control::rollout::propose::RolloutOptions;
use crate::protocol::rollout::{self, Wave};
use crate::protocol::spec::Span;
use anyhow::{Error, Result};

#[derive(Debug, Clone)]
struct Waves(Vec<Wave>);

/// Splits at the commas that are outside a selector's brackets.
fn waves(given: &str) -> Result<Waves, String> {
    let mut depth = 0;
    let parts = given.split(|c| {
        depth += i32::from(c == '(') - i32::from(c == ')');
        c == ',' && depth == 0
    });
    parts.map(str::parse).collect::<Result<_, _>>().map(Waves)
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Rollout")]
pub struct RolloutFlags {
    /// Selectors, counts and shares, such as ring=lab,10%,100%
    #[arg(long, value_name = "LIST", value_parser = waves)]
    waves: Option<Waves>,
    /// One wave, whose selector may have commas. Repeat it for the next
    #[arg(long, conflicts_with = "waves")]
    wave: Vec<Wave>,
    /// Send this change to every device at once, and halt for nothing
    #[arg(long, conflicts_with_all = ["waves", "wave", "max_failures", "deadline"])]
    no_waves: bool,
    /// Halt once more devices than this have failed [default: 0]
    #[arg(long, value_name = "N")]
    max_failures: Option<u32>,
    /// A device that takes longer has failed [default: the probation and 15m]
    #[arg(long, value_name = "DURATION")]
    deadline: Option<Span>,
    /// Take the place of a rollout that is under way
    #[arg(long)]
    supersede: bool,
}

impl RolloutFlags {
    pub fn options(&self) -> Result<RolloutOptions> {
        let given = self
            .waves
            .clone()
            .map(|Waves(waves)| waves)
            .or((!self.wave.is_empty()).then(|| self.wave.clone()));
        let waves = given
            .map(rollout::complete)
            .transpose()
            .map_err(Error::msg)?
            .or(self.no_waves.then(Vec::new));
        Ok(RolloutOptions {
            waves,
            max_failures: self.max_failures,
            deadline: self.deadline,
            supersede: self.supersede,
            ..RolloutOptions::default()
        })
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_comma_in_brackets_divides_no_waves() {
        let waves = super::waves("site in (a,b), 2,50%").unwrap().0;
        assert_eq!(
            waves.iter().map(ToString::to_string).collect::<Vec<_>>(),
            ["site in (a,b)", "2", "50%"]
        );
    }
}
