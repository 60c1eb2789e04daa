//! Asks before a change that removes something.

use super::output;
use anyhow::{Result, bail};
use std::io::{self, IsTerminal, Write};

#[derive(Debug, Clone, Copy, Default, clap::Args)]
pub struct Consent {
    /// Don't ask before removing, replacing or rebooting anything
    #[arg(short, long)]
    yes: bool,
}

impl Consent {
    /// Says what would be lost, and fails unless that is agreed to.
    pub fn require(self, losses: &[String]) -> Result<()> {
        self.require_or(losses, "nothing was changed")
    }

    /// The same where an earlier step has changed something. `outcome` says what a refusal leaves undone.
    pub(crate) fn require_or(self, losses: &[String], outcome: &str) -> Result<()> {
        losses.iter().for_each(output::note);
        if losses.is_empty() || self.yes {
            return Ok(());
        } else if !io::stdin().is_terminal() {
            bail!("{outcome}; pass --yes to go ahead");
        }
        write!(io::stderr(), "Go ahead? [y/N] ")?;
        let mut answer = String::new();
        io::stdin().read_line(&mut answer)?;
        if !["y", "yes"].contains(&answer.trim().to_lowercase().as_str()) {
            bail!("{outcome}");
        }
        Ok(())
    }
}
