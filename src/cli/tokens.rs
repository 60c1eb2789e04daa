//! `fleetctl token`.

use super::confirm::Consent;
use super::connection::Flags;
use super::output::{self, Format, Table};
use super::provision::{DeviceArgs, authority};
use super::revoke;
use crate::config::enroll::Enroll;
use crate::control::bucket::{Bucket, unix_millis};
use crate::control::bundle::{self, Bundle, CONFIG, Origin};
use crate::control::context::Context;
use crate::control::identity::register::{Ledger, Member};
use crate::control::identity::revocation::{self, Revoked};
use crate::control::identity::signer;
use crate::control::identity::tokens::{self, Terms};
use crate::control::view::Liveness;
use crate::control::watch::FleetWatch;
use crate::net::pem::Pem;
use crate::protocol::enroll::{PIN_DIGITS, Token, TokenId};
use crate::protocol::labels::MAX_LABELS;
use crate::protocol::names::DeviceId;
use crate::sys::{clock, digest, random, text};
use anyhow::{Context as _, Error, Result, ensure};
use serde_json::json;
use std::path::PathBuf;
use std::time::{Duration, UNIX_EPOCH};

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
        #[arg(value_name = "ID", value_parser = |given: &str| given.split('.').next().unwrap_or_default().parse::<TokenId>())]
        id: TokenId,
    },
}

#[derive(Debug, clap::Args)]
pub struct CreateArgs {
    /// How many devices it admits
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    uses: u32,
    /// How long it lasts
    #[arg(long, value_name = "DURATION", default_value = "24h", value_parser = text::duration)]
    ttl: Duration,
    /// For the new card of this device. Its present identity is revoked now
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

pub async fn run(flags: &Flags, command: Command) -> Result<()> {
    let context = flags.context()?;
    let bucket = Bucket::open(&context.target).await?;
    match command {
        Command::Create(args) => create(&context, &bucket, *args).await,
        Command::List { output } => list(&bucket, output).await,
        Command::Revoke { id } => {
            tokens::revoke(&bucket, &id).await?;
            output::print(format_args!("token {id} revoked"))
        }
    }
}

async fn mint(context: &Context, bucket: &Bucket) -> Result<Enroll> {
    let gateway = context
        .gateway
        .as_ref()
        .context("a token needs a context that has a hub; `fleetctl init` makes one")?;
    let authorities =
        Pem::read(gateway.ca.as_ref().unwrap_or(&gateway.identity))?.certificates()?;
    let token = Token {
        id: random::token::<4>()?.parse().map_err(Error::msg)?,
        secret: random::token::<16>()?.into(),
        pin: digest::short(
            authorities.last().context("the context has no authority's certificate")?,
            PIN_DIGITS,
        ),
        root: signer::own(bucket).await?.root.clone(),
    };
    Ok(Enroll { url: gateway.url.clone(), token })
}

async fn create(context: &Context, bucket: &Bucket, args: CreateArgs) -> Result<()> {
    let (mut wishes, enroll) = (args.device.wishes(context)?, mint(context, bucket).await?);
    let is_for_config = !(wishes.allow.is_empty()
        && wishes.targets.is_empty()
        && wishes.fragments.is_empty()
        && wishes.nats_urls.iter().all(|url| url.login().is_none()));
    ensure!(
        !is_for_config || args.out.is_some(),
        "--allow, --target, --config-fragment and logins go into the device's config, not the token; add --out DIR"
    );
    ensure!(wishes.labels.len() <= MAX_LABELS, "a device has at most {MAX_LABELS} labels");
    let terms = Terms {
        by: signer::own(bucket).await?.holder().cloned(),
        uses: args.uses,
        expires: unix_millis().saturating_add(args.ttl.as_millis().try_into().unwrap_or(u64::MAX)),
        labels: std::mem::take(&mut wishes.labels),
        nats_urls: wishes.nats_urls.iter().map(ToString::to_string).collect(),
        replace: args.replace.clone(),
        ..Terms::default()
    };
    args.out.iter().try_for_each(|folder| bundle::check_vacant(folder))?;
    let bundle = Bundle::new(
        context,
        Origin::Enrolled(&enroll, args.replace.as_ref()),
        &wishes,
        &Revoked::default(),
    )?;
    if let Some(folder) = &context.authority {
        Ledger::at(folder).publish_missing(bucket).await?;
    }
    if let Some(id) = &args.replace {
        let (folder, watch) =
            (authority(context)?, FleetWatch::load(&context.target, Some(id)).await?);
        let online =
            watch.view.device(id).filter(|device| device.liveness(watch.now()) == Liveness::Online);
        args.consent.require(
            online.map(|_| format!("{id} is online, and this shuts it out now.")).as_slice(),
        )?;
        match revocation::revoke(&context.target, bucket, folder, &Member::device(id)).await? {
            0 => revoke::warn_of_login(id),
            _ => output::note(format_args!("the earlier identity of {id} is revoked")),
        }
    }
    let Enroll { url, token } = &enroll;
    tokens::create(bucket, &token.id, token.secret.expose(), terms).await?;
    output::print(token.expose())?;
    let good = format!(
        "It admits {} within {}.",
        output::count(args.uses as usize, "device"),
        output::span(args.ttl)
    );
    match &args.out {
        Some(folder) => {
            bundle::put(&bundle.files, folder)?;
            output::note(format_args!(
                "{good} {} has it; copy that folder's files to /etc/fleet-agent.",
                folder.join(CONFIG).display()
            ));
        }
        None => output::note(format_args!(
            "{good} On a device: fleet-agent enroll --url {url} --token-file FILE"
        )),
    }
    Ok(())
}

async fn list(bucket: &Bucket, format: Format) -> Result<()> {
    let (all, now) = (tokens::list(bucket).await?, unix_millis());
    let expires = |terms: &Terms| clock::rfc3339(UNIX_EPOCH + Duration::from_millis(terms.expires));
    let status = |terms: &Terms| terms.spent(now).unwrap_or("valid");
    if format == Format::Json {
        let one = |(id, terms): &(TokenId, Terms)| json!({ "id": id, "status": status(terms), "used": terms.used, "uses": terms.uses, "expires": expires(terms), "by": terms.by, "replace": terms.replace, "labels": terms.labels });
        return output::json(&all.iter().map(one).collect::<Vec<_>>());
    }
    let mut table = Table::new(&["TOKEN", "STATUS", "USED", "EXPIRES", "BY", "REPLACES", "LABELS"]);
    for (id, terms) in &all {
        let labels = output::join(terms.labels.iter().map(|(key, value)| format!("{key}={value}")));
        table.row([
            id.to_string(),
            status(terms).into(),
            format!("{}/{}", terms.used, terms.uses),
            expires(terms),
            output::join(&terms.by),
            output::join(&terms.replace),
            labels,
        ]);
    }
    table.print_or("No tokens. `fleetctl token create` makes one.")
}
