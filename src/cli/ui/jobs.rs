//! Prints what a command did on each of many devices, and a summary.

use super::output::{self, Format};
use super::printer;
use crate::control::ops::remote::{Ending, Job, Outcome, Pace};
use crate::protocol::names::DeviceId;
use crate::sys::signals::Signals;
use anyhow::Result;
use serde_json::{Value, json};
use std::collections::BTreeMap;

fn status(ending: &Ending) -> &'static str {
    match ending {
        Ending::Exited(0) => "ok",
        Ending::Exited(_) | Ending::Failed(_) => "failed",
        Ending::TimedOut(_) => "timed-out",
        Ending::Offline(_) => "offline",
        Ending::Interrupted => "interrupted",
        Ending::Skipped => "skipped",
    }
}

fn cause(ending: &Ending) -> Option<&str> {
    match ending {
        Ending::Exited(_) | Ending::Interrupted | Ending::Skipped => None,
        Ending::Failed(cause) | Ending::TimedOut(cause) | Ending::Offline(cause) => Some(cause),
    }
}

fn as_json(Outcome { device, ending, output, is_cut, took }: &Outcome) -> Value {
    json!({
        "device_id": device,
        "status": status(ending),
        "exit_code": if let Ending::Exited(code) = ending { Some(code) } else { None },
        "error": cause(ending),
        "stdout": String::from_utf8_lossy(&output[0]),
        "stderr": String::from_utf8_lossy(&output[1]),
        "output_cut": is_cut,
        "seconds": took.as_millis() as f64 / 1000.0,
    })
}

/// Each line has its device's name, so that no device can speak for another, and `grep` keeps it.
fn print(Outcome { device, ending, output, is_cut, .. }: &Outcome, success: &str) -> Result<()> {
    printer::print_lines(device, output)?;
    if *is_cut {
        output::note(format_args!("{device}: the rest of its output is left out"));
    }
    match ending {
        Ending::Exited(0) if success != "ok" => {
            return output::print(format_args!("{device} {success}"));
        }
        Ending::Exited(0) | Ending::Offline(_) | Ending::Interrupted | Ending::Skipped => {}
        Ending::Exited(code) => output::note(format_args!("{device}: exited with code {code}")),
        Ending::Failed(cause) => output::note(format_args!("{device}: {cause}")),
        Ending::TimedOut(cause) => output::note(format_args!("{device}: timed out: {cause}")),
    }
    Ok(())
}

/// Resolves at Ctrl-C or the like, which from now on ends nothing by itself.
pub(crate) fn interruption() -> Result<impl Future<Output = ()>> {
    let mut signals = Signals::catch()?;
    Ok(async move { _ = signals.next().await })
}

/// Tells whether it went well on every device. `success` is the word for that.
pub(crate) async fn run(job: &Job, pace: Pace, format: Format, success: &str) -> Result<bool> {
    let (mut objects, mut by_status) = (BTreeMap::new(), BTreeMap::<_, Vec<DeviceId>>::new());
    let ended = |outcome: Outcome| {
        by_status.entry(status(&outcome.ending)).or_default().push(outcome.device.clone());
        match format {
            Format::Json => drop(objects.insert(outcome.device.clone(), as_json(&outcome))),
            // A reader that has gone must neither stop the job halfway nor pass for its success.
            _ => drop(print(&outcome, success)),
        }
        Ok(())
    };
    let waits = |id: &DeviceId, wait: &str| output::note(format_args!("{id}: deferred: {wait}"));
    job.run(pace, interruption()?, waits, ended).await?;
    if format == Format::Json {
        let _ = output::json(&Vec::from_iter(objects.values()));
    }
    let all: usize = by_status.values().map(Vec::len).sum();
    let good = by_status.remove("ok").unwrap_or_default().len();
    output::note(format_args!("{good} of {} {success}", output::count(all, "device")));
    for (status, ids) in &mut by_status {
        ids.sort();
        output::note(format_args!(
            "{status}: {}",
            Vec::from_iter(ids.iter().map(DeviceId::as_str)).join(" ")
        ));
    }
    Ok(good == all)
}
