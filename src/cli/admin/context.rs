//! `fleetctl context`.

use crate::cli::flags::connection::{ConnectionFlags, file};
use crate::cli::flags::gateway::GatewayFlags;
use crate::cli::ui::output::{self, Table};
use crate::control::context::{self, Context, Contexts};
use crate::control::ops;
use crate::protocol::names::ContextName;
use crate::sys::secret::Secrets;
use anyhow::Result;
use std::path::PathBuf;

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Save this command's connection flags, and use them from now on
    Save {
        #[arg(default_value = "default")]
        name: ContextName,
        #[command(flatten)]
        gateway: GatewayFlags,
    },
    /// Save the context in a folder from `fleetctl operator add`, and use it. The folder must stay
    Import {
        #[arg(value_name = "DIR", value_parser = file())]
        folder: PathBuf,
        /// [default: the fleet's name if it has one, or else the folder's]
        #[arg(long)]
        name: Option<ContextName>,
    },
    /// Switch to a saved context
    Use { name: ContextName },
    /// List the saved contexts
    List,
    /// Print the connection that commands would use, without secrets
    Show,
    /// Remove a saved context
    Delete { name: ContextName },
}

pub(crate) fn run(command: Command, flags: &ConnectionFlags) -> Result<()> {
    match command {
        Command::Save { name, gateway } => {
            let contexts = Contexts::locate()?;
            let target = flags.target()?;
            // A context keeps its own gateway, and takes the current one's only along with its server.
            let inherited = if flags.names_server() { None } else { flags.saved()? };
            let old = contexts.load(&name).ok().filter(|own| own.gateway.is_some()).or(inherited);
            let (saved, authority) =
                old.map(|old| (old.gateway, old.authority)).unwrap_or_default();
            let gateway = gateway.over(saved)?;
            ops::context::save(&contexts, &name, &Context { target, gateway, authority })?;
            output::print(format_args!("context {name} saved and in use"))
        }
        Command::Import { folder, name } => {
            let name = ops::context::import(&Contexts::locate()?, &folder, name)?;
            output::print(format_args!("context {name} saved and in use"))
        }
        Command::Use { name } => {
            Contexts::locate()?.select(&name)?;
            output::print(format_args!("context {name} in use"))
        }
        Command::List => list(&Contexts::locate()?),
        Command::Show => {
            output::print(context::render(&flags.context()?, Secrets::Hidden).trim_end())
        }
        Command::Delete { name } => {
            Contexts::locate()?.delete(&name)?;
            output::print(format_args!("context {name} deleted"))
        }
    }
}

fn list(contexts: &Contexts) -> Result<()> {
    let current = contexts.current()?;
    let mut table = Table::new(&["CURRENT", "NAME", "FLEET", "SERVER"]);
    for name in contexts.names()? {
        let mark = if current.as_ref() == Some(&name) { "*" } else { " " };
        let (fleet, server) = match contexts.load(&name) {
            Ok(Context { target, .. }) => {
                (target.fleet.to_string(), output::join(&target.nats.urls))
            }
            Err(error) => (String::new(), error.to_string()),
        };
        table.row([mark.into(), name.to_string(), fleet, server]);
    }
    table.print_or("No contexts. `fleetctl context save --server URL` makes one.")
}
