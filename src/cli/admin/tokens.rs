//! `fleetctl token`.

use crate::cli::flags::connection::ConnectionFlags;
use crate::cli::flags::device::DeviceArgs;
use crate::cli::ui::confirm::Consent;
use crate::cli::ui::notices;
use crate::cli::ui::output::{self, Format, Table};
use crate::config::enroll::Enroll;
use crate::control::context::Context;
use crate::control::identity::tokens::JoinToken;
use crate::control::ops::access::tokens::{self, TokenRequest};
use crate::control::provision::bundle::CONFIG;
use crate::protocol::enroll::TokenId;
use crate::protocol::names::DeviceId;
use crate::sys::text;
use anyhow::Result;
use serde_json::json;
use std::path::PathBuf;
use std::time::Duration;

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Print a token by which devices get identities of their own from the hub
    Create(Box<CreateArgs>),
    /// List the tokens, without their secrets
    #[command(alias = "ls")]
    List {
        #[arg(short, long, value_name = "FORMAT", default_value = "table")]
        output: Format,
    },
    /// End a token. Devices that it has enrolled stay
    #[command(alias = "delete")]
    Revoke {
        /// The token's id, or the whole token
        #[arg(value_name = "ID", value_parser = parse_id)]
        id: TokenId,
    },
    /// Make a revoked or expired token good again, as for pre-flashed cards after a restore
    Reinstate {
        /// The token's id, or the whole token
        #[arg(value_name = "ID", value_parser = parse_id)]
        id: TokenId,
        /// How many more devices it admits [default: as many as it had left]
        #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
        uses: Option<u32>,
        /// How long it lasts from now [default: as long as it would have]
        #[arg(long, value_name = "DURATION", value_parser = text::duration)]
        ttl: Option<Duration>,
    },
}

fn parse_id(given: &str) -> Result<TokenId, String> {
    given.split('.').next().unwrap_or_default().parse()
}

#[derive(Debug, clap::Args)]
pub struct CreateArgs {
    /// How many devices it admits
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    uses: u32,
    /// How long it lasts
    #[arg(long, value_name = "DURATION", default_value = "24h", value_parser = text::duration)]
    ttl: Duration,
    /// For the new card of this device, which gets what the old one was set up with. Its present identity is revoked now
    #[arg(long, value_name = "ID", conflicts_with = "uses")]
    replace: Option<DeviceId>,
    /// Also write a config with the token into this folder, for an image's /etc/fleet-agent
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    #[command(flatten)]
    device: DeviceArgs,
    #[command(flatten)]
    consent: Consent,
}

pub(crate) async fn run(flags: &ConnectionFlags, command: Command) -> Result<()> {
    let context = flags.context()?;
    match command {
        Command::Create(args) => create(&context, *args).await,
        Command::List { output } => {
            let (all, now) = tokens::list(&context.target).await?;
            list(&all, now, output)
        }
        Command::Reinstate { id, uses, ttl } => {
            let token = tokens::reinstate(&context.target, &id, uses, ttl).await?;
            let devices = output::count((token.uses - token.used) as usize, "more device");
            output::print(format_args!(
                "token {id} admits {devices} until {}",
                output::timestamp(token.expires)
            ))
        }
        Command::Revoke { id } => {
            tokens::revoke(&context.target, &id).await?;
            output::print(format_args!("token {id} revoked"))
        }
    }
}

async fn create(context: &Context, args: CreateArgs) -> Result<()> {
    let CreateArgs { uses, ttl, replace, out, device, consent } = args;
    let device = device.options(context)?;
    let request = TokenRequest { uses, ttl, replace, device, out: out.clone() };
    let approve =
        |id: &DeviceId| consent.require(&[format!("{id} is online, and this shuts it out now.")]);
    let show = |enroll: &Enroll| output::print(enroll.token.expose());
    let Enroll { url, .. } =
        tokens::create(context, request, approve, show, notices::PRINT).await?;
    let next = match out {
        Some(folder) => format!(
            "{} has it; copy that folder's files to /etc/fleet-agent.",
            folder.join(CONFIG).display()
        ),
        None => format!("On a device: fleet-agent enroll --url {url} --token-file FILE"),
    };
    let devices = output::count(uses as usize, "device");
    output::note(format_args!("It admits {devices} within {}. {next}", text::span(ttl)));
    Ok(())
}

fn list(all: &[(TokenId, JoinToken)], now: u64, format: Format) -> Result<()> {
    let mut table =
        Table::listing(format, &["TOKEN", "STATUS", "USED", "EXPIRES", "BY", "REPLACES", "LABELS"]);
    let mut objects = Vec::new();
    for (id, token) in all {
        let status = token.spent(now).unwrap_or("valid");
        let expires = output::timestamp(token.expires);
        objects.push(json!({
            "id": id,
            "status": status,
            "used": token.used,
            "uses": token.uses,
            "expires": expires,
            "by": token.by,
            "replace": token.replace,
            "labels": token.labels,
        }));
        table.row([
            id.to_string(),
            status.into(),
            format!("{}/{}", token.used, token.uses),
            expires,
            output::join(&token.by),
            output::join(&token.replace),
            output::join(token.labels.iter().map(|(key, value)| format!("{key}={value}"))),
        ]);
    }
    match format {
        Format::Json => output::json(&objects),
        _ => table.print_or("No tokens. `fleetctl token create` makes one."),
    }
}
