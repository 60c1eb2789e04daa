//! The flags of a command that runs across devices.

use crate::cli::ui::output::{self, Format};
use crate::control::ops::remote::Pace;
use crate::sys::text;
use std::time::Duration;

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "With -l")]
pub(crate) struct JobFlags {
    /// How many devices at once [default: 32 for exec, and 5 for reboot]
    #[arg(long, value_name = "N", requires = "selector", value_parser = clap::value_parser!(u16).range(1..))]
    parallel: Option<u16>,
    /// For each device [default: 1m for exec, and 10m for reboot]
    #[arg(long, value_name = "DURATION", requires = "selector", value_parser = text::duration)]
    timeout: Option<Duration>,
    #[arg(short, long, value_name = "FORMAT", default_value = "table", requires = "selector", value_parser = output::no_listing())]
    pub output: Format,
}

impl JobFlags {
    /// With the command's defaults.
    pub(crate) fn pace(&self, parallel: usize, timeout: Duration) -> Pace {
        const LONGEST: Duration = Duration::from_hours(365 * 24);
        let parallel = self.parallel.map_or(parallel, usize::from);
        Pace { parallel, timeout: self.timeout.unwrap_or(timeout).min(LONGEST) }
    }
}
