//! `fleetctl rollout history`.

use super::Which;
use crate::cli::output::{self, Format, Table};
use crate::control::bucket::for_each;
use crate::control::census::Census;
use crate::control::history::{self, Outcome, Revision};
use crate::control::rollout::Subject;
use crate::control::{Target, deploy, manifest};
use crate::protocol::plan::Entry;
use crate::sys::clock;
use anyhow::{Context, Result};
use serde_json::{Value, json};
use std::time::{Duration, UNIX_EPOCH};

#[derive(Debug, clap::Args)]
#[group(id = "listing")]
pub struct Args {
    #[command(flatten)]
    which: Which,
    /// Print this one's manifest
    #[arg(long, value_name = "N", conflicts_with = "agent")]
    revision: Option<u32>,
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: Format,
}

/// A generation is the time of its writing, by that operator's clock.
fn time(generation: u64) -> String {
    clock::rfc3339(UNIX_EPOCH + Duration::from_millis(generation))
}

/// One word, and any reason.
fn status<'a>(revision: &'a Revision, current: Option<&Entry>) -> (&'static str, &'a str) {
    let is = |entry: &Entry| entry.since() == revision.entry.since();
    match (&revision.outcome, current) {
        (Outcome::Halted(reason), _) => ("halted", reason),
        (_, Some(entry)) if is(entry) => {
            (entry.course().map_or("current", |course| course.state.as_str()), "")
        }
        (_, Some(entry)) if entry.stable().is_some_and(is) => ("stable", ""),
        (Outcome::Begun, _) => ("superseded", ""),
        (Outcome::Applied, _) => ("replaced", ""),
    }
}

pub async fn run(target: &Target, args: Args) -> Result<()> {
    let (census, subject) = &args.which.load(target).await?;
    let Subject::Deployment(name) = subject else { return upgrades(census, args.output) };
    let history = history::read(&census.bucket, name).await?;
    if let Some(number) = args.revision {
        let revision = history
            .revisions
            .iter()
            .find(|one| one.number == number)
            .with_context(|| format!("{name} has no revision {number}"))?;
        let version = deploy::version(census, name, &revision.entry)
            .await?
            .context("its spec is gone from the server")?;
        return output::print(manifest::render(&version).trim_end());
    }
    let versions =
        for_each(&history.revisions, |one| deploy::version(census, name, &one.entry)).await?;
    let (mut table, mut all) = (
        Table::new(&["REVISION", "APPLIED", "BY", "CAUSE", "SPEC", "IMAGES", "STATUS"]),
        Vec::new(),
    );
    for (revision, version) in history.revisions.iter().zip(&versions) {
        let Revision { number, entry, cause, by, .. } = revision;
        let (status, reason) = status(revision, census.plan.entry(name));
        let images: Vec<_> = version
            .iter()
            .flat_map(|one| one.spec.containers.values())
            .map(|one| &one.image)
            .collect();
        table.row([
            number.to_string(),
            time(entry.since()),
            output::join(by),
            cause.clone(),
            entry.spec.short().into(),
            output::join(images.iter().map(|image| image.brief())),
            if reason.is_empty() { status.into() } else { format!("{status}: {reason}") },
        ]);
        all.push(json!({
            "revision": number, "applied": time(entry.since()), "by": by, "cause": cause, "spec_hash": entry.spec,
            "selector": entry.selector, "images": images, "status": status, "reason": Some(reason).filter(|reason| !reason.is_empty()),
        }));
    }
    if args.output == Format::Json {
        output::json(&all)
    } else {
        table.print_or(format_args!("{name} has no history yet."))
    }
}

fn upgrades(census: &Census, format: Format) -> Result<()> {
    let (mut table, mut all) = (
        Table::new(&["VERSION", "SENT", "ARCHITECTURES", "SELECTOR", "STATUS"]),
        Vec::<Value>::new(),
    );
    for order in &census.upgrades.orders {
        let (sent, state, arches) =
            (time(order.course.id), order.course.state, Vec::from_iter(order.releases.keys()));
        all.push(json!({ "version": order.version, "sent": sent, "architectures": arches, "status": state, "reason": order.halted, "selector": order.selector }));
        table.row([
            order.version.clone(),
            sent,
            output::join(arches),
            order.selector.to_string(),
            order
                .halted
                .iter()
                .fold(state.as_str().into(), |state, reason| format!("{state}: {reason}")),
        ]);
    }
    if format == Format::Json { output::json(&all) } else { table.print() }
}
