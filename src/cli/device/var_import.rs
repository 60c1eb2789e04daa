//! `fleetctl var import`.

use crate::cli::ui::output;
use crate::cli::ui::terminal::Terminal;
use crate::control::ops::variables::{self, Imported};
use crate::control::spreadsheet;
use crate::control::store::target::Target;
use crate::sys::text::{self, quote};
use anyhow::{Context, Result, ensure};
use std::path::PathBuf;

#[derive(Debug, clap::Args)]
#[command(
    after_help = "The first row is `device` and the variables' names. An empty cell leaves its variable as it is.\nWhat `var list -o csv` prints is read too."
)]
pub struct Args {
    /// A CSV file, or - for standard input
    file: PathBuf,
    /// Show each value that would change; change nothing
    #[arg(long)]
    dry_run: bool,
    /// Also take ids that have never reported, which are otherwise taken for mistakes
    #[arg(long)]
    new_devices: bool,
}

pub(super) async fn run(target: &Target, args: &Args) -> Result<()> {
    let kind = args.file.extension().unwrap_or_default().to_ascii_lowercase();
    ensure!(
        !["xlsx", "xls", "ods"].iter().any(|it| kind == *it),
        "save {} as \"CSV UTF-8\" first",
        args.file.display()
    );
    let source = if args.file.as_os_str() == "-" {
        text::read_from(std::io::stdin())
    } else {
        text::read(&args.file)
    };
    let values = spreadsheet::variables(
        &args.file,
        &source.with_context(|| args.file.display().to_string())?,
    )?;
    let options = variables::ImportOptions { dry_run: args.dry_run, new_devices: args.new_devices };
    let changes = variables::import(target, values, options, &mut Terminal::default()).await?;
    for Imported { device, name, old, new } in changes.iter().filter(|_| args.dry_run) {
        let old = old.as_ref().map(|old| format!(", was {}", quote(old))).unwrap_or_default();
        output::print(format_args!("{device}: {name} = {}{old}", quote(new)))?;
    }
    let mut devices = Vec::from_iter(changes.iter().map(|one| &one.device));
    devices.dedup();
    let (count, devices) = (output::count(changes.len(), "variable"), output::devices(&devices));
    output::print(match args.dry_run {
        _ if changes.is_empty() => "the devices have these values already".into(),
        true => format!("{count} would change on {devices} (dry run)"),
        false => format!("{count} changed on {devices}"),
    })
}
