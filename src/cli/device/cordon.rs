//! `fleetctl drain`, `pause` and `uncordon`.

use crate::cli::ui::confirm::Consent;
use crate::cli::ui::output;
use crate::control::ops;
use crate::control::ops::device::{CordonAction, Cordoned, Devices};
use crate::control::store::target::Target;
use crate::protocol::names::DeviceId;
use crate::protocol::selector::Selector;
use crate::sys::text;
use anyhow::Result;
use std::time::Duration;

#[derive(Debug, clap::Args)]
pub struct Args {
    #[arg(value_name = "ID", required_unless_present = "selector")]
    ids: Vec<DeviceId>,
    /// Every device that has these labels now
    #[arg(short = 'l', long, conflicts_with = "ids")]
    selector: Option<Selector>,
    /// How long to wait for those that are online; 0 doesn't
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = text::duration)]
    timeout: Duration,
    #[command(flatten)]
    consent: Consent,
}

pub(crate) async fn run(target: &Target, action: CordonAction, args: Args) -> Result<()> {
    let devices = args.selector.map_or(Devices::Named(args.ids), Devices::Matching);
    let approve = |ids: &[DeviceId]| {
        args.consent.require(&[format!("This stops every container on {}.", output::devices(ids))])
    };
    let Cordoned { devices, offline } =
        ops::device::cordon(target, action, devices, args.timeout, approve).await?;
    if !offline.is_empty() {
        output::note(format_args!(
            "note: this reaches {} when back online",
            output::devices(&offline)
        ));
    }
    let done = match action {
        CordonAction::Drain => "drained",
        CordonAction::Pause => "paused",
        CordonAction::Uncordon => "uncordoned",
    };
    output::print(format_args!("{done} {}", output::devices(&devices)))
}
