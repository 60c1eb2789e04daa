//! `fleetctl key`.

use crate::cli::flags::connection::ConnectionFlags;
use crate::cli::flags::words;
use crate::cli::ui::confirm::Consent;
use crate::cli::ui::notices;
use crate::cli::ui::output::{self, Format, Table};
use crate::control::context::Context;
use crate::control::identity::keyring::read_key;
use crate::control::identity::signer::{Audited, ROOT_KEY};
use crate::control::ops::access::keys::{self, Withdrawal};
use crate::control::store::signer::Signer;
use crate::control::store::target::Target;
use crate::protocol::names::DeviceId;
use anyhow::{Result, bail};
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
        #[arg(value_parser = words::operator)]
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
        let usual = context.authority.as_ref().map(|folder| folder.join(ROOT_KEY));
        let Some(path) = self.root_key.clone().or(usual.filter(|path| path.exists())) else {
            bail!(
                "changing the signing keys or the scopes needs the root key; pass --root-key with the fleet's {ROOT_KEY}"
            );
        };
        read_key(&path)
    }
}

/// Asks before the operator's key signs what a withdrawn one had signed.
pub(crate) fn approve_signing(consent: Consent, values: &[Audited]) -> Result<()> {
    let values = notices::values(values);
    let warning = format!(
        "Your key will sign {values} as it stands. If the other key was stolen, look at that first."
    );
    consent.require_or(&[warning], "the key stays")
}

fn list(signer: &Signer, format: Format) -> Result<()> {
    if format == Format::Json {
        return output::json(
            &json!({ "root": signer.root, "keys": signer.trust.keys, "yours": signer.key.public_key() }),
        );
    }
    let mut table = Table::listing(format, &["KEY", "HOLDER", "NOTE"]);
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

async fn adopt(target: &Target, discard: bool, consent: Consent) -> Result<()> {
    let approve = |values: &[Audited]| {
        let values = notices::values(values);
        consent.require(&[match discard {
            true => format!("This erases {values}."),
            false => format!("Devices will obey {values} as the server has them. `fleetctl backup` shows what they hold."),
        }])
    };
    let done = if discard { "erased" } else { "signed" };
    match keys::adopt(target, discard, approve).await? {
        0 => output::print("everything is signed already"),
        count => output::print(format_args!("{} {done}", output::count(count, "value"))),
    }
}

pub(crate) async fn run(flags: &ConnectionFlags, command: Command) -> Result<()> {
    let context = flags.context()?;
    let target = &context.target;
    match command {
        Command::List { output } => list(&keys::list(target).await?, output),
        Command::Adopt { discard, consent } => adopt(target, discard, consent).await,
        Command::Add { name, out, root } => {
            let key = keys::add(target, &root.read(&context)?, &name, &out, notices::PRINT).await?;
            output::print(format_args!(
                "key {} added for {name}; use it with --signing-key {}",
                key.short(),
                out.display()
            ))
        }
        Command::Withdraw { key, root, consent } => {
            let withdrawal = Withdrawal {
                root: &|| root.read(&context),
                approve: &|values| approve_signing(consent, values),
                notices: notices::PRINT,
            };
            Ok(keys::withdraw(target, &key, &withdrawal).await?)
        }
    }
}
