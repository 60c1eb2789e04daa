//! `fleetctl key`.

use super::confirm::Consent;
use super::connection::Flags;
use super::output::{self, Format, Table};
use crate::control::bucket::{Bucket, for_each};
use crate::control::context::Context;
use crate::control::identity::keyring::read_key;
use crate::control::identity::signer::{self, ROOT_KEY, Signed, Signer};
use crate::protocol::names::DeviceId;
use crate::protocol::signature::PublicKey;
use crate::sys::{atomic, text};
use anyhow::{Context as _, Result, ensure};
use nkeys::KeyPair;
use serde_json::json;
use std::path::PathBuf;

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// List the root key, and the signing keys that devices trust
    #[command(alias = "ls")]
    List {
        #[arg(short, long, value_name = "FORMAT", default_value = "table")]
        output: Format,
    },
    /// Make a signing key, and have devices trust it
    Add {
        /// Whose it is
        name: DeviceId,
        /// Where to write it
        #[arg(long, value_name = "FILE")]
        out: PathBuf,
        #[command(flatten)]
        root: RootArgs,
    },
    /// Have devices stop trusting a key, and sign with yours what it signed
    #[command(alias = "revoke")]
    Withdraw {
        /// The key's first 10 letters or more, or its holder's name for all of theirs
        key: String,
        #[command(flatten)]
        root: RootArgs,
        #[command(flatten)]
        consent: Consent,
    },
    /// Sign the stored plan, records and secrets that have no valid signature
    Adopt {
        /// Erase them instead. Devices keep what they run
        #[arg(long)]
        discard: bool,
        #[command(flatten)]
        consent: Consent,
    },
}

#[derive(Debug, clap::Args)]
pub struct RootArgs {
    /// The fleet's root key [default: offline/root.nk in the folder from `fleetctl init`]
    #[arg(long, value_name = "FILE")]
    root_key: Option<PathBuf>,
}

impl RootArgs {
    pub fn read(&self, context: &Context) -> Result<KeyPair> {
        let usual = context
            .authority
            .as_ref()
            .map(|folder| folder.join(ROOT_KEY))
            .filter(|path| path.exists());
        read_key(&self.root_key.clone().or(usual).with_context(|| format!("changing the signing keys needs the root key; pass --root-key with the fleet's {ROOT_KEY}"))?)
    }
}

fn named(values: &[Signed]) -> String {
    let keys: Vec<String> = values.iter().rev().map(|one| one.key.to_string()).collect();
    format!("{} ({})", output::count(keys.len(), "value"), text::shorten(&keys.join(", "), 400))
}

/// Gives the operator's own file the latest list of keys, which is what it offers a wiped server.
pub async fn refresh_own(context: &Context) {
    let Some(path) = &context.target.signing_key else { return };
    let saved = async {
        let latest = signer::own(&Bucket::open(&context.target).await?).await?.file()?;
        Ok::<_, anyhow::Error>(atomic::write(path, latest.as_bytes(), atomic::PRIVATE)?)
    };
    if let Err(error) = saved.await {
        output::note(format_args!(
            "note: {} doesn't have the new list of keys: {error}",
            path.display()
        ));
    }
}

pub async fn withdraw(
    context: &Context,
    bucket: &Bucket,
    keys: &[PublicKey],
    root: &KeyPair,
    consent: Consent,
) -> Result<()> {
    let mut theirs = signer::audit(bucket).await?;
    theirs.retain(|one| one.by.as_ref().is_ok_and(|by| keys.contains(by)));
    let vouched = (!theirs.is_empty()).then(|| {
        format!(
            "Your key will sign {} as it stands. If the other key was stolen, look at that first.",
            named(&theirs)
        )
    });
    consent.require(vouched.as_slice())?;
    signer::withdraw(bucket, root, keys, &theirs).await?;
    let mut late = signer::audit(&Bucket::open(&context.target).await?).await?;
    late.retain(|one| one.by.is_err());
    if !late.is_empty() {
        output::note(format_args!(
            "warning: devices refuse {}, which no trusted key has signed; see `fleetctl key adopt`",
            named(&late)
        ));
    }
    refresh_own(context).await;
    output::print(format_args!("key {} withdrawn", output::join(keys.iter().map(PublicKey::short))))
}

fn list(signer: &Signer, format: Format) -> Result<()> {
    if format == Format::Json {
        return output::json(
            &json!({ "root": signer.root, "keys": signer.trust.keys, "yours": signer.key.public_key() }),
        );
    }
    let mut table = Table::new(&["KEY", "HOLDER", "NOTE"]);
    table.row([signer.root.to_string(), String::new(), "the root, for [trust] root_keys".into()]);
    for (key, holder) in &signer.trust.keys {
        table.row([
            key.to_string(),
            holder.to_string(),
            if key.as_str() == signer.key.public_key() { "in use here" } else { "" }.into(),
        ]);
    }
    table.print()
}

async fn adopt(bucket: &Bucket, discard: bool, consent: Consent) -> Result<()> {
    let mut values = signer::audit(bucket).await?;
    values.retain(|one| one.by.is_err());
    if values.is_empty() {
        return output::print("everything is signed already");
    } else if discard {
        consent.require(&[format!("This erases {}.", named(&values))])?;
        for_each(&values, |one| bucket.erase(&one.value)).await?;
    } else {
        consent.require(&[format!(
            "Devices will obey {} as the server has them. `fleetctl backup` shows what they hold.",
            named(&values)
        )])?;
        signer::sign_again(bucket, &values).await?;
    }
    output::print(format_args!(
        "{} {}",
        output::count(values.len(), "value"),
        if discard { "erased" } else { "signed" }
    ))
}

pub async fn run(flags: &Flags, command: Command) -> Result<()> {
    let context = flags.context()?;
    let bucket = Bucket::open(&context.target).await?;
    match command {
        Command::List { output } => list(signer::own(&bucket).await?, output),
        Command::Adopt { discard, consent } => adopt(&bucket, discard, consent).await,
        Command::Add { name, out, root } => {
            ensure!(!out.exists(), "{} exists; keys are never overwritten", out.display());
            let new = signer::add(&bucket, &root.read(&context)?, &name).await?;
            atomic::write(&out, new.file()?.as_bytes(), atomic::PRIVATE)
                .with_context(|| out.display().to_string())?;
            refresh_own(&context).await;
            output::print(format_args!(
                "key {} added for {name}; use it with --signing-key {}",
                signer::public(&new.key)?.short(),
                out.display()
            ))
        }
        Command::Withdraw { key: given, root, consent } => {
            let own = signer::own(&bucket).await?;
            let meant = own.trust.keys.iter().filter(|(key, holder)| {
                holder.as_str() == given || (given.len() >= 10 && key.as_str().starts_with(&given))
            });
            let keys: Vec<PublicKey> = meant.map(|(key, _)| key.clone()).collect();
            ensure!(
                !keys.is_empty(),
                "no signing key is {}; `fleetctl key list` shows them",
                text::quote(&given)
            );
            withdraw(&context, &bucket, &keys, &root.read(&context)?, consent).await
        }
    }
}
