//! `fleetctl operator`.

use super::keys::{RootArgs, approve_signing};
use crate::cli::flags::connection::ConnectionFlags;
use crate::cli::ui::confirm::Consent;
use crate::cli::ui::notices;
use crate::cli::ui::output::{self, Format, Table};
use crate::control::ops::access::keys::Withdrawal;
use crate::control::ops::access::operators::{self, OperatorSummary};
use crate::protocol::names::DeviceId;
use anyhow::Result;
use serde_json::json;
use std::path::PathBuf;

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Write a colleague's or a dashboard's own credentials into a folder
    Add {
        name: DeviceId,
        /// It sees the fleet, but can't change it, read a secret or open a tunnel
        #[arg(long)]
        read_only: bool,
        /// Where to write them [default: NAME]
        #[arg(long, value_name = "DIR")]
        out: Option<PathBuf>,
        #[command(flatten)]
        root: RootArgs,
    },
    /// List the operators
    #[command(alias = "ls")]
    List {
        #[arg(short, long, value_name = "FORMAT", default_value = "table")]
        output: Format,
    },
    /// Shut an operator out of NATS and the hub, and end their signing keys and tokens
    Revoke {
        name: DeviceId,
        #[command(flatten)]
        root: RootArgs,
        #[command(flatten)]
        consent: Consent,
    },
}

pub(crate) async fn run(flags: &ConnectionFlags, command: Command) -> Result<()> {
    let context = flags.context()?;
    match command {
        Command::List { output } => list(&operators::list(&context).await?, output),
        Command::Add { name, read_only, out, root } => {
            let out = out.unwrap_or(name.as_str().into());
            let root = || (!read_only).then(|| root.read(&context)).transpose();
            operators::add(&context, &name, &out, root, notices::PRINT).await?;
            output::print(format_args!(
                "operator {name}: wrote {}. Give them that folder, to run:\n\n  fleetctl context import FOLDER",
                out.display()
            ))
        }
        Command::Revoke { name, root, consent } => {
            let withdrawal = Withdrawal {
                root: &|| root.read(&context),
                approve: &|values| approve_signing(consent, values),
                notices: notices::PRINT,
            };
            Ok(operators::revoke(&context, &name, &withdrawal).await?)
        }
    }
}

fn list(all: &[OperatorSummary], format: Format) -> Result<()> {
    let mut table = Table::new(&["OPERATOR", "STATUS", "ACCESS", "ISSUED"]);
    let mut objects = Vec::new();
    for one in all {
        let status = if one.is_revoked { "revoked" } else { "valid" };
        let access = if one.is_read_only { "read-only" } else { "full" };
        let issued = output::timestamp(one.issued);
        objects.push(
            json!({ "name": one.name, "status": status, "access": access, "issued": issued }),
        );
        table.row([one.name.to_string(), status.into(), access.into(), issued]);
    }
    match format {
        Format::Json => output::json(&objects),
        _ => table.print_or("No operators. `fleetctl operator add NAME` makes one."),
    }
}
