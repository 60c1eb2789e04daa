//! `fleetctl ping`.

use super::output;
use super::remote::Remote;
use crate::control::{Target, command};
use crate::protocol::command::{Command, Reply};
use crate::protocol::names::DeviceId;
use crate::sys::text;
use anyhow::{Result, bail};
use std::time::{Duration, Instant};

#[derive(Debug, clap::Args)]
pub struct Args {
    id: DeviceId,
    /// How long to wait for each of its two answers, up to a minute
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = text::duration)]
    timeout: Duration,
}

pub async fn run(target: &Target, Args { id, timeout }: Args) -> Result<()> {
    let Remote { bucket, .. } = Remote::one(target, &id).await?;
    let started = Instant::now();
    let Reply::Pong { agent_version, signer } =
        command::send(&bucket, &id, Command::Ping, timeout).await?
    else {
        bail!("{id} answered out of turn")
    };
    let checked =
        signer.map_or("it checks no signatures".into(), |name| format!("signed by {name}"));
    output::print(format_args!(
        "{id} answered in {} ms: fleet-agent {agent_version}, {checked}",
        started.elapsed().as_millis()
    ))
}
