//! The tree of commands. A command with several flags declares them beside its code.

use super::{connection, context, dev, devices, events};
use crate::protocol::names::DeviceId;
use clap::{Parser, Subcommand};

/// Looks after a fleet of devices that run fleet-agent.
#[derive(Debug, Parser)]
#[command(name = "fleetctl", version)]
pub struct Args {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub connection: connection::Flags,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// List things
    #[command(subcommand)]
    Get(Get),
    /// Show all that is known of one thing
    #[command(subcommand)]
    Describe(Describe),
    /// Remove things
    #[command(subcommand)]
    Delete(Delete),
    /// Save and switch between connections
    #[command(subcommand)]
    Context(context::Command),
    /// Run a private server and a few agents on this machine, until Ctrl-C
    Dev(dev::Args),
    /// Print a shell's completion script
    #[command(alias = "completion")]
    Completions { shell: clap_complete::Shell },
}

#[derive(Debug, Subcommand)]
pub enum Get {
    /// Devices, and whether they are online
    #[command(aliases = ["device", "nodes", "node"])]
    Devices(devices::GetArgs),
    /// What happened on devices
    #[command(alias = "event")]
    Events(events::GetArgs),
}

#[derive(Debug, Subcommand)]
pub enum Describe {
    /// A device's labels, hardware, conditions and latest events
    #[command(aliases = ["devices", "node"])]
    Device { id: DeviceId },
}

#[derive(Debug, Subcommand)]
pub enum Delete {
    /// Forget devices. One that is still running returns with its next heartbeat
    #[command(aliases = ["devices", "node"])]
    Device {
        #[arg(required = true, value_name = "ID")]
        ids: Vec<DeviceId>,
    },
}
