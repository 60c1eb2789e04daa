//! `--wait` and `--timeout`, for the commands that change deployments.

use crate::cli::ui::outcome;
use crate::cli::ui::terminal::Terminal;
use crate::control::ops::wait::{self, Outcome, Pending};
use crate::sys::text;
use anyhow::Result;
use std::time::Duration;

#[derive(Debug, clap::Args)]
#[group(id = "waiting")]
pub struct WaitFlags {
    /// Wait until every online device has done it, and fail with the reasons of those that can't
    #[arg(long)]
    wait: bool,
    /// Stop waiting after this long [default: the probation and 15m after any download, and for a rollout never]
    #[arg(long, value_name = "DURATION", value_parser = text::duration)]
    timeout: Option<Duration>,
}

impl WaitFlags {
    pub(crate) fn waits(&self) -> bool {
        self.wait || self.timeout.is_some()
    }

    /// Drives the change's rollouts, and waits for the rest of it if asked to.
    pub(crate) async fn follow(
        &self,
        pending: Pending,
        terminal: &mut Terminal,
    ) -> Result<Outcome> {
        Ok(match self.waits() {
            true => wait::settle(pending, self.timeout, terminal).await?,
            false => wait::drive(pending, None, terminal).await?,
        })
    }

    /// The same, and says what came of it.
    pub async fn finish(&self, pending: Pending, terminal: &mut Terminal) -> Result<()> {
        outcome::conclude(self.follow(pending, terminal).await?)
    }
}
