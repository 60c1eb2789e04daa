//! `fleetctl upgrade`.

use super::rollout::{Flags, drive};
use super::{deployments, output};
use crate::control::Target;
use crate::control::census::Census;
use crate::control::identity::signer;
use crate::control::package::Packages;
use crate::control::rollout::Subject;
use crate::control::upgrade::{self, Excuse, Shipment};
use crate::protocol::rollout::{Course, Policy, State, Wave};
use crate::protocol::selector::Selector;
use crate::protocol::spec::Span;
use crate::protocol::upgrade::{SUBJECT, Upgrade};
use crate::sys::text;
use anyhow::{Context, Result, bail, ensure};
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

const DEFAULT_WAVES: [Wave; 3] = [Wave::Count(1), Wave::Share(Wave::WHOLE / 10), Wave::ALL];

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
    rollout: Flags,
}

pub async fn run(target: &Target, args: Args) -> Result<()> {
    ensure!(
        args.connect_within.0 >= Duration::from_secs(1),
        "--connect-within must be at least 1s"
    );
    let (manner, shipment) =
        (args.rollout.manner()?, Shipment::pack(&Packages::find(&args.packages)?)?);
    let mut census = Census::take(target).await?;
    signer::own(&census.bucket).await.context("devices never take an unsigned upgrade")?;
    Subject::Agent.reload(&mut census).await?;
    let policy = manner.policy(&Policy { waves: DEFAULT_WAVES.into(), ..Policy::default() });
    let order = Upgrade {
        version: shipment.version.clone(),
        selector: args.selector,
        releases: shipment
            .releases
            .iter()
            .map(|(arch, (hash, _))| (arch.clone(), hash.clone()))
            .collect(),
        connect_within: args.connect_within,
        probation: args.probation,
        downgrade: args.downgrade,
        halted: None,
        course: Course { id: 0, state: State::Staged, policy, gates: Vec::new() },
    };
    let sizes = shipment
        .releases
        .iter()
        .map(|(arch, (_, size))| format!("{arch} {}", output::bytes(*size as u64)));
    output::print(format_args!(
        "fleet-agent {}: {}",
        order.version,
        sizes.collect::<Vec<_>>().join(", ")
    ))?;
    let replaces =
        manner.supersede && Subject::Agent.course(&census).is_some_and(Course::is_under_way);
    if !show_takers(&census, &order)? && !replaces {
        return Ok(());
    }
    // Before the upload, which may be long.
    let mut foreseen = census.upgrades.clone();
    upgrade::enter(&mut foreseen, &census, order.clone(), manner.supersede)?;
    if let Some(order) = foreseen.orders.last().filter(|_| args.dry_run) {
        let members = upgrade::members(&census, order, &Default::default());
        let first = members
            .iter()
            .filter(|member| order.course.gate(SUBJECT, member.id(), &member.labels).is_some());
        return output::print(format_args!(
            "the first wave would be {} (dry run)",
            output::devices(&Vec::from_iter(first.map(|member| member.id())))
        ));
    }
    upgrade::send(&mut census, &shipment, &order, manner.supersede).await?;
    deployments::sweep(&census.bucket).await;
    if !Subject::Agent.course(&census).is_some_and(Course::is_under_way) {
        return output::print(
            "sent to every device at once; `fleetctl get devices -o wide` shows their versions",
        );
    }
    drive::run(&mut census, &[Subject::Agent], true, args.timeout).await
}

/// Tells whether any device is to take it, and fails if none can of those that should.
fn show_takers(census: &Census, order: &Upgrade) -> Result<bool> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for member in census.members().filter(|member| order.selector.matches(&member.labels)) {
        groups.entry(upgrade::excuse(&member, order)).or_default().push(member.id());
    }
    for (excuse, ids) in &groups {
        let devices = output::devices(ids);
        match excuse {
            None => output::print(format_args!("to be upgraded: {devices}"))?,
            Some(Excuse::Current) => {
                output::print(format_args!("on that version already: {devices}"))?
            }
            Some(Excuse::Newer) => output::note(format_args!(
                "note: left on a later version, without --downgrade: {devices}"
            )),
            Some(Excuse::NotAllowed) => output::note(format_args!(
                "note: left out, without \"upgrade\" in `allow` under [agent]: {devices}"
            )),
            Some(Excuse::Paused) => {
                output::note(format_args!("note: left out while paused: {devices}"))
            }
            Some(Excuse::NoPackage(machine)) => output::note(format_args!(
                "note: left out, with no package for {machine}: {devices}"
            )),
        }
    }
    match Vec::from_iter(groups.keys())[..] {
        [] => bail!("no device matches {}", order.selector),
        [None, ..] => Ok(true),
        [Some(Excuse::Current), ..] => Ok(false),
        _ => bail!("no device can take this upgrade"),
    }
}
