//! `fleetctl ping`.

use super::{devices, output};
use crate::control::bucket::Bucket;
use crate::control::view::Liveness;
use crate::control::watch::FleetWatch;
use crate::control::{Target, command};
use crate::protocol::command::{Command, Reply};
use crate::protocol::names::DeviceId;
use crate::sys::text;
use anyhow::{Result, bail, ensure};
use std::time::{Duration, Instant};

#[derive(Debug, clap::Args)]
pub struct Args {
    id: DeviceId,
    /// How long to wait for each of its two answers, up to a minute
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = text::duration)]
    timeout: Duration,
}

pub async fn run(target: &Target, Args { id, timeout }: Args) -> Result<()> {
    ensure!(!target.is_read_only(), "these credentials are read-only, and can't send commands");
    let watch = FleetWatch::load(target, Some(&id)).await?;
    let Some(device) = watch.view.device(&id) else {
        return Err(devices::unknown(target, &id).await);
    };
    match device.liveness(watch.now()) {
        Liveness::Online => {}
        other => bail!(
            "{id} is {}, last heard {} ago; nothing was sent",
            other.as_str(),
            output::age(device.last_seen, watch.now())
        ),
    }
    let bucket = Bucket::open(target).await?;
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
