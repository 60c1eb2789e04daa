//! `fleetctl operator`.

use super::confirm::Consent;
use super::connection::Flags;
use super::keys::{self, RootArgs};
use super::output::{self, Format, Table};
use super::provision::authority;
use super::revoke;
use crate::control::bucket::{Bucket, unix_millis};
use crate::control::bundle;
use crate::control::context::Context;
use crate::control::identity::accounts::Account;
use crate::control::identity::register::{self, Identities, Ledger, Member};
use crate::control::identity::revocation::{self, Revoked};
use crate::control::identity::{issue, tokens};
use crate::protocol::names::DeviceId;
use crate::sys::clock;
use crate::tunnel::gateway::Role;
use anyhow::{Context as _, Result, ensure};
use serde_json::json;
use std::path::PathBuf;
use std::time::{Duration, UNIX_EPOCH};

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

pub async fn run(flags: &Flags, command: Command) -> Result<()> {
    let context = flags.context()?;
    match command {
        Command::List { output } => list(&context, output).await,
        Command::Add { name, read_only, out, root } => {
            let (folder, out) = (authority(&context)?, out.unwrap_or(name.as_str().into()));
            bundle::check_vacant(&out)?;
            let (root, bucket) = (
                (!read_only).then(|| root.read(&context)).transpose()?,
                Bucket::open(&context.target).await?,
            );
            bundle::put(
                &issue::operator(&context, folder, &bucket, &name, root.as_ref()).await?,
                &out,
            )?;
            if !read_only {
                keys::refresh_own(&context).await;
            }
            output::print(format_args!(
                "operator {name}: wrote {}. Give them that folder, to run:\n\n  fleetctl context import FOLDER",
                out.display()
            ))
        }
        Command::Revoke { name, root, consent } => {
            let own = context.target.nats.credentials.claims();
            ensure!(
                own.is_none_or(|claims| claims["name"] != name.as_str()),
                "that is you; add another operator, and revoke this one with their credentials"
            );
            let bucket = revoke::member(&context, &Member::operator(&name)).await?;
            for (id, terms) in tokens::list(&bucket).await? {
                if terms.by.as_ref() == Some(&name) && terms.spent(unix_millis()).is_none() {
                    tokens::revoke(&bucket, &id).await?;
                    output::print(format_args!("token {id} revoked"))?;
                }
            }
            let all = bucket.signer().await?.into_iter().flat_map(|own| &own.trust.keys);
            let theirs: Vec<_> =
                all.filter(|(_, holder)| **holder == name).map(|(key, _)| key.clone()).collect();
            if theirs.is_empty() {
                return Ok(());
            }
            let withdrawn = async {
                keys::withdraw(&context, &bucket, &theirs, &root.read(&context)?, consent).await
            };
            withdrawn.await.with_context(|| format!("devices still trust the signing key of {name}, until `fleetctl key withdraw {name}`"))
        }
    }
}

async fn list(context: &Context, format: Format) -> Result<()> {
    let bucket = Bucket::open(&context.target).await?;
    if let Some(folder) = &context.authority {
        Ledger::at(folder).publish_missing(&bucket).await?;
    }
    let revoked: Revoked = bucket.get(revocation::KEY).await?.unwrap_or_default();
    let (mut table, mut rows) =
        (Table::new(&["OPERATOR", "STATUS", "ACCESS", "ISSUED"]), Vec::new());
    for member in
        register::members(&bucket).await?.iter().filter(|member| member.role == Role::Operator)
    {
        let all: Identities = bucket.get(member.key()).await?.unwrap_or_default();
        let Some(newest) = all.holders.last() else { continue };
        let status = if revoked.covers(member, newest.generation) { "revoked" } else { "valid" };
        let access =
            if matches!(newest.login, Some((Account::Viewers, _))) { "read-only" } else { "full" };
        let issued = clock::rfc3339(UNIX_EPOCH + Duration::from_millis(newest.generation));
        rows.push(
            json!({ "name": member.name, "status": status, "access": access, "issued": issued }),
        );
        table.row([member.name.to_string(), status.into(), access.into(), issued]);
    }
    if format == Format::Json {
        output::json(&rows)
    } else {
        table.print_or("No operators. `fleetctl operator add NAME` makes one.")
    }
}
