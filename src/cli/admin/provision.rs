//! `fleetctl device add` and `device revoke`.

use crate::cli::flags::connection::ConnectionFlags;
use crate::cli::flags::device::DeviceArgs;
use crate::cli::ui::{notices, output};
use crate::control::context::Context;
use crate::control::ops;
use crate::control::provision::bundle::{CONFIG, IDENTITY};
use crate::protocol::names::DeviceId;
use anyhow::Result;
use std::path::PathBuf;

#[derive(Debug, clap::Subcommand)]
pub enum Device {
    /// Write a device's identity and config into a folder, to be copied to it
    Add(AddArgs),
    /// Shut a device out of NATS and the hub for good. Its workloads keep running
    Revoke { id: DeviceId },
}

#[derive(Debug, clap::Args)]
pub struct AddArgs {
    id: DeviceId,
    /// Where to write them
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    #[command(flatten)]
    device: DeviceArgs,
}

pub(crate) async fn run(flags: &ConnectionFlags, command: Device) -> Result<()> {
    let context = flags.context()?;
    match command {
        Device::Add(args) => add(&context, args).await,
        Device::Revoke { id } => {
            Ok(ops::access::revoke::device(&context, &id, notices::PRINT).await?)
        }
    }
}

async fn add(context: &Context, AddArgs { id, out, device }: AddArgs) -> Result<()> {
    let options = device.options(context)?;
    let hub = ops::provision::device::add(context, &id, &options, &out, notices::PRINT).await?;
    let targets: String =
        options.targets.iter().map(|(name, place)| format!(" --target {name}={place}")).collect();
    output::print(format_args!(
        "device {id}: wrote {}. Copy it to the device, and in it run one of:

  fleet-agent --config {CONFIG}
  fleet-agent -u {hub} -i {IDENTITY}{targets}    # the tunnel alone",
        out.display()
    ))
}
