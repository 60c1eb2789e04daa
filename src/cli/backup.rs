//! `fleetctl backup` and `fleetctl restore`.

use super::confirm::Consent;
use super::output;
use crate::control::Target;
use crate::control::backup::Backup;
use crate::control::bucket::Bucket;
use crate::control::context::Context as Saved;
use crate::control::identity::{revocation, signer};
use crate::protocol::stored::Stored;
use crate::sys::{atomic, text};
use anyhow::{Context, Error, Result, bail};
use std::fs::File;
use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

#[derive(Debug, clap::Args)]
pub struct BackupArgs {
    /// Where to write it, or - for standard output. It holds the secrets
    file: PathBuf,
}

#[derive(Debug, clap::Args)]
pub struct RestoreArgs {
    /// A backup, or - for standard input
    file: PathBuf,
    #[command(flatten)]
    consent: Consent,
}

pub async fn backup(target: &Target, BackupArgs { file }: BackupArgs) -> Result<()> {
    let backup = Backup::take(&Bucket::open(target).await?).await?;
    // A nightly job must not replace a good backup with that of a wiped server.
    if backup.is_hollow() {
        bail!("fleet {} has nothing stored, so no backup was written", target.fleet);
    } else if file == Path::new("-") {
        if io::stdout().is_terminal() {
            bail!("a backup holds the secrets; send it to a file or a pipe");
        }
        return output::json(&backup);
    }
    let bytes = format!("{}\n", serde_json::to_string_pretty(&backup)?);
    // Renaming over a device or a link would replace that rather than write to it.
    let path = file.canonicalize().unwrap_or(file.clone());
    let written = match path.exists() && !path.is_file() {
        true => std::fs::write(&path, bytes),
        false => atomic::write(&path, bytes.as_bytes(), atomic::PRIVATE),
    };
    written.with_context(|| file.display().to_string())?;
    output::note(format_args!(
        "{} of fleet {} saved in {}, secrets included",
        output::count(backup.keys.len(), "key"),
        target.fleet,
        file.display()
    ));
    Ok(())
}

pub async fn restore(context: &Saved, RestoreArgs { file, consent }: RestoreArgs) -> Result<()> {
    let (target, limit) = (&context.target, Backup::MAX_BYTES as u64);
    let bytes = match file == Path::new("-") {
        true => text::read_limited(io::stdin(), limit),
        false => File::open(&file).and_then(|file| text::read_limited(file, limit)),
    };
    let backup =
        bytes.map_err(Error::from).and_then(|bytes| Backup::read(&bytes).map_err(Error::msg));
    let (backup, bucket) =
        (backup.with_context(|| file.display().to_string())?, Bucket::open(target).await?);
    let conflicts = backup.conflicts(&bucket).await?;
    let replaced = (!conflicts.is_empty()).then(|| {
        let keys = text::shorten(&conflicts.join(", "), 200).into_owned();
        format!("This replaces {} on the server ({keys}). Devices keep any newer version that they have.", output::count(conflicts.len(), "key"))
    });
    consent.require(replaced.as_slice())?;
    backup.restore(&bucket).await?;
    if target.signing_key.is_some() {
        // The backup's list of keys may name one that has been withdrawn since.
        bucket.offer_trust(signer::own(&bucket).await?).await?;
        let unsigned = signer::audit(&bucket).await?.iter().filter(|one| one.by.is_err()).count();
        if unsigned > 0 {
            output::note(format_args!(
                "warning: no key of today's has signed {}, which devices refuse until `fleetctl key adopt`",
                output::count(unsigned, "restored value")
            ));
        }
    }
    match &context.authority {
        Some(folder) => revocation::spread(target, &bucket, folder)
            .await
            .context("restored, but NATS may lack some revocations")?,
        None if backup.keys.contains_key(revocation::KEY) => output::note(
            "warning: a wiped NATS gets its revocations back only from a restore on the machine that has the fleet's folder",
        ),
        None => {}
    }
    output::print(format_args!(
        "{} restored to fleet {}",
        output::count(backup.keys.len(), "key"),
        target.fleet
    ))
}
