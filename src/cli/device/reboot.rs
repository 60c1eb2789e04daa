//! `fleetctl reboot`.

use crate::cli::flags::job::JobFlags;
use crate::cli::ui::confirm::Consent;
use crate::cli::ui::failure::Exit;
use crate::cli::ui::{jobs, output};
use crate::control::ops::remote::{Ending, Job, Outcome, Scope, Task};
use crate::control::store::target::Target;
use crate::protocol::names::DeviceId;
use crate::protocol::permission::Permission;
use crate::protocol::selector::Selector;
use anyhow::{Result, bail};
use std::collections::BTreeSet;
use std::time::Duration;

/// The longest that an update lock can hold.
const WEEK: Duration = Duration::from_hours(7 * 24);

#[derive(Debug, clap::Args)]
pub struct Args {
    #[arg(required_unless_present = "selector")]
    id: Option<DeviceId>,
    /// Every device with these labels, a few at a time. Each must come back before another takes its place
    #[arg(short = 'l', long, conflicts_with = "id")]
    selector: Option<Selector>,
    /// Don't wait for update locks
    #[arg(long)]
    now: bool,
    #[command(flatten)]
    consent: Consent,
    #[command(flatten)]
    job: JobFlags,
}

pub(crate) async fn run(target: &Target, args: Args) -> Result<()> {
    let task = Task::Reboot { now: args.now, waits: args.id.is_none() };
    let Some(id) = args.id else {
        let job =
            Job::prepare(target, &Scope::Matching(args.selector.unwrap_or_default()), task).await?;
        let closed = BTreeSet::from_iter(job.lacking(Permission::Reboot));
        let open = Vec::from_iter(job.online().iter().filter(|id| !closed.contains(id)));
        let losses =
            (!open.is_empty()).then(|| format!("This reboots {}.", output::devices(&open)));
        args.consent.require_or(losses.as_slice(), "nothing was rebooted")?;
        let pace = args.job.pace(5, Duration::from_mins(10));
        let has_succeeded = jobs::run(&job, pace, args.job.output, "rebooted").await?;
        return if has_succeeded { Ok(()) } else { Err(Exit(1, None).into()) };
    };
    let job = Job::prepare(target, &Scope::Device(id), task).await?;
    let waits = |id: &DeviceId, wait: &str| {
        output::note(format_args!("{id}: deferred: {wait}; pass --now to skip the wait"))
    };
    let ended = |Outcome { device, ending, .. }| match ending {
        Ending::Failed(cause) | Ending::TimedOut(cause) => bail!("{device}: {cause}"),
        Ending::Exited(_) => output::print(format_args!("{device} is rebooting")),
        _ => bail!("{device}: the request is withdrawn"),
    };
    Ok(job.run(args.job.pace(1, WEEK), jobs::interruption()?, waits, ended).await?)
}
