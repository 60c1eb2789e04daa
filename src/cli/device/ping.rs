//! `fleetctl ping`.

use crate::cli::ui::output;
use crate::control::ops;
use crate::control::ops::remote::Pong;
use crate::control::store::target::Target;
use crate::protocol::names::DeviceId;
use crate::sys::text;
use anyhow::Result;
use std::time::Duration;

#[derive(Debug, clap::Args)]
pub struct Args {
    id: DeviceId,
    /// How long to wait for each of its two answers, up to a minute
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = text::duration)]
    timeout: Duration,
}

pub(crate) async fn run(target: &Target, Args { id, timeout }: Args) -> Result<()> {
    let Pong { round_trip, agent_version, signer } =
        ops::remote::ping(target, &id, timeout).await?;
    let checked =
        signer.map_or("it checks no signatures".into(), |name| format!("signed by {name}"));
    let millis = round_trip.as_millis();
    output::print(format_args!(
        "{id} answered in {millis} ms: fleet-agent {agent_version}, {checked}"
    ))
}
