//! `fleetctl upgrade`.

use crate::cli::flags::rollout::RolloutFlags;
use crate::cli::ui::terminal::Terminal;
use crate::cli::ui::{outcome, output};
use crate::control::ops;
use crate::control::ops::upgrade::{Audience, Sent, UpgradeRequest};
use crate::control::provision::package::Packages;
use crate::control::state::upgrade::SkipReason;
use crate::control::store::target::Target;
use crate::control::upgrade::pack::PackedRelease;
use crate::protocol::selector::Selector;
use crate::protocol::spec::Span;
use crate::sys::text;
use anyhow::{Result, ensure};
use std::path::PathBuf;
use std::time::Duration;

#[derive(Debug, clap::Args)]
#[command(after_help = "The default waves are 1,10%,100%.")]
pub struct Args {
    /// The agent's .deb or .tar.gz for each architecture, or a folder of them; the newest version is sent
    #[arg(required = true, value_name = "PACKAGE")]
    packages: Vec<PathBuf>,
    /// Which devices take it; '*' is all
    #[arg(short = 'l', long)]
    selector: Selector,
    /// The previous agent comes back unless the new one reaches NATS within this long
    #[arg(long, value_name = "DURATION", default_value = "5m")]
    connect_within: Span,
    /// And unless it then stays up for this long
    #[arg(long, value_name = "DURATION", default_value = "60s")]
    probation: Span,
    /// Send it to devices that have a later version too
    #[arg(long)]
    downgrade: bool,
    /// Show which devices would take it; change nothing
    #[arg(long)]
    dry_run: bool,
    /// Stop driving after this long
    #[arg(long, value_name = "DURATION", value_parser = text::duration)]
    timeout: Option<Duration>,
    #[command(flatten)]
    rollout: RolloutFlags,
}

pub(crate) async fn run(target: &Target, args: Args) -> Result<()> {
    ensure!(
        args.connect_within.0 >= Duration::from_secs(1),
        "--connect-within must be at least 1s"
    );
    let request = UpgradeRequest {
        rollout: args.rollout.options()?,
        release: PackedRelease::pack(&Packages::find(&args.packages)?)?,
        selector: args.selector,
        connect_within: args.connect_within,
        probation: args.probation,
        downgrade: args.downgrade,
        dry_run: args.dry_run,
    };
    let terminal = &mut Terminal::default();
    match ops::upgrade::send(
        target,
        &request,
        |audience| show(&request.release, audience),
        terminal,
    )
    .await?
    {
        Sent::Nothing => Ok(()),
        Sent::DryRun { first_wave } => output::print(format_args!(
            "the first wave would be {} (dry run)",
            output::devices(&first_wave)
        )),
        Sent::WouldBeRefused(error) => {
            output::print(crate::cli::ui::failure::would_be_refused(&error))
        }
        Sent::AllAtOnce => output::print(
            "sent to every device at once; `fleetctl get devices -o wide` shows their versions",
        ),
        Sent::InWaves(pending) => {
            outcome::conclude(ops::wait::drive(*pending, args.timeout, terminal).await?)
        }
    }
}

fn show(release: &PackedRelease, audience: &Audience) -> Result<()> {
    let sizes = release
        .releases
        .iter()
        .map(|(arch, (_, size))| format!("{arch} {}", output::bytes(*size as u64)));
    output::print(format_args!(
        "fleet-agent {}: {}",
        release.version,
        sizes.collect::<Vec<_>>().join(", ")
    ))?;
    for (skipped, ids) in audience {
        let devices = output::devices(ids);
        let note = |why: &str| output::note(format_args!("note: left {why}: {devices}"));
        match skipped {
            None => output::print(format_args!("to be upgraded: {devices}"))?,
            Some(SkipReason::Current) => {
                output::print(format_args!("on that version already: {devices}"))?
            }
            Some(SkipReason::Newer) => note("on a later version, without --downgrade"),
            Some(SkipReason::NotAllowed) => {
                note("out, without \"upgrade\" in `allow` under [agent]")
            }
            Some(SkipReason::Paused) => note("out while paused"),
            Some(SkipReason::NoPackage(machine)) => {
                note(&format!("out, with no package for {machine}"))
            }
        }
    }
    Ok(())
}
