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
use std::collections::BTreeSet;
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
    let is_stdout = file == Path::new("-");
    if is_stdout && io::stdout().is_terminal() {
        bail!("a backup holds the secrets; send it to a file or a pipe");
    }
    // Renaming over a device or a link would replace that rather than write to it.
    let path = file.canonicalize().or_else(|_| std::path::absolute(&file))?;
    let is_plain = !is_stdout && (path.is_file() || !path.exists());
    let folder = path.parent().filter(|_| is_plain).map_or_else(std::env::temp_dir, Into::into);
    let backup = ops::backup::take(target, &folder).await?;
    let keys = output::count(backup.count, "key");
    let mut text = backup.into_reader();
    if is_stdout {
        return io::copy(&mut text, &mut io::stdout()).map(drop).context("standard output");
    }
    let mut fill = |out: &mut File| io::copy(&mut text, out).map(drop);
    let written = match is_plain {
        true => atomic::write_with(&path, atomic::PRIVATE, &mut fill),
        false => File::create(&path).and_then(|mut out| fill(&mut out)),
    };
    written.with_context(|| file.display().to_string())?;
    output::note(format_args!(
        "{keys} of fleet {} saved in {}, secrets included",
        target.fleet,
        file.display()
    ));
    if ops::images::are_stored(target).await.unwrap_or(false) {
        output::note("note: it holds no image; after a restore, `apply` stores those again");
    }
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
    let builds = ops::images::list(&context.target).await.map(|images| images.builds);
    let lacking = builds.iter().flatten().filter(|one| one.catalogue.is_none());
    for name in BTreeSet::from_iter(lacking.flat_map(|one| &one.users.current)) {
        output::note(format_args!(
            "note: the server lacks the images of {name}; apply it again to store them"
        ));
    }
    output::print(format_args!(
        "{} restored to fleet {}",
        output::count(backup.keys.len(), "key"),
        context.target.fleet
    ))
}
