//! Shows how far an image is, on standard error: as a bar on a terminal, and in a log as a line for each
//! step.

use super::output;
use crate::control::ops::Shipping;
use crate::sys::text;
use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};
use std::time::{Duration, Instant};

const LINE_EVERY: Duration = Duration::from_secs(10);
/// A smaller step is over at once, and gets no line.
const NOTABLE_BYTES: u64 = 1 << 20;

#[derive(Default)]
pub(super) struct ShippingDisplay(Option<(ProgressBar, Instant)>);

impl ShippingDisplay {
    pub(super) fn show(
        &mut self,
        Shipping { what, step, done, total }: Shipping<'_>,
    ) -> Result<()> {
        let (bar, last_line) =
            self.0.get_or_insert_with(|| (ProgressBar::new(total), Instant::now()));
        let line = format!("{what}: {step}, {}", output::progress(done, total));
        if done == total {
            self.0.take().into_iter().for_each(|(bar, _)| bar.finish_and_clear());
            if total >= NOTABLE_BYTES {
                output::note(format_args!("{what}: {step}, {}", output::bytes(total)));
            }
        } else if !bar.is_hidden() {
            bar.set_style(
                ProgressStyle::with_template("[{bar:20}] {wide_msg}")?.progress_chars("=> "),
            );
            bar.set_message(text::escape(&line).into_owned());
            bar.set_position(done);
        } else if last_line.elapsed() > LINE_EVERY {
            *last_line = Instant::now();
            output::note(line);
        }
        Ok(())
    }
}
