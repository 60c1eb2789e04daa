//! `fleetctl backup` and `fleetctl restore`.

use crate::cli::ui::confirm::Consent;
use crate::cli::ui::{notices, output};
use crate::control::context::Context as Saved;
use crate::control::ops;
use crate::control::ops::backup::file::Backup;
use crate::control::store::target::Target;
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

pub(crate) async fn backup(target: &Target, BackupArgs { file }: BackupArgs) -> Result<()> {
    let backup = ops::backup::take(target).await?;
    if file == Path::new("-") {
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

pub(crate) async fn restore(
    context: &Saved,
    RestoreArgs { file, consent }: RestoreArgs,
) -> Result<()> {
    let limit = Backup::MAX_BYTES as u64;
    let bytes = match file == Path::new("-") {
        true => text::read_limited(io::stdin(), limit),
        false => File::open(&file).and_then(|file| text::read_limited(file, limit)),
    };
    let backup =
        bytes.map_err(Error::from).and_then(|bytes| Backup::read(&bytes).map_err(Error::msg));
    let backup = backup.with_context(|| file.display().to_string())?;
    let approve = |replaced: &[String]| {
        let count = output::count(replaced.len(), "key");
        let keys = text::shorten(&replaced.join(", "), 200).into_owned();
        consent.require(&[format!("This replaces {count} on the server ({keys}). Devices keep any newer version that they have.")])
    };
    ops::backup::restore(context, &backup, approve, notices::PRINT).await?;
    output::print(format_args!(
        "{} restored to fleet {}",
        output::count(backup.keys.len(), "key"),
        context.target.fleet
    ))
}
