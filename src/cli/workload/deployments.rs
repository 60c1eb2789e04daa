//! `fleetctl get deployments` and `fleetctl delete deployment`.

use crate::cli::flags::wait::WaitFlags;
use crate::cli::ui::confirm::Consent;
use crate::cli::ui::outcome;
use crate::cli::ui::output::{self, Format, Table};
use crate::cli::ui::terminal::Terminal;
use crate::control::ops::query::DeploymentSummary;
use crate::control::state::{health, status};
use crate::control::store::target::Target;
use crate::control::{manifest, ops};
use crate::protocol::names::DeploymentName;
use crate::protocol::plan::{Entry, Slot};
use crate::protocol::rollout::State;
use anyhow::{Context, Result};
use serde_json::{Value, json};
use std::collections::BTreeMap;

#[derive(Debug, clap::Args)]
pub struct GetArgs {
    /// Only this deployment
    name: Option<DeploymentName>,
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: Listing,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Listing {
    Table,
    Wide,
    Json,
    Csv,
    /// The manifest, which applies again unchanged
    Toml,
}

#[derive(Debug, clap::Args)]
pub struct DeleteArgs {
    #[arg(required = true, value_name = "NAME")]
    names: Vec<DeploymentName>,
    #[command(flatten)]
    wait: WaitFlags,
    #[command(flatten)]
    consent: Consent,
}

/// The selector, or what stands in for it if only devices have the deployment.
pub(crate) fn selector(one: &DeploymentSummary) -> String {
    match &one.slot {
        Some(Slot::Live(entry)) => entry.selector.to_string(),
        Some(Slot::Deleted(_)) => "(deleted)".into(),
        Some(Slot::Foreign(_)) => "(unreadable)".into(),
        None => "(not in the plan)".into(),
    }
}

/// Its rollout in brief, such as `wave 1/3, no driver`.
pub(crate) fn rollout(one: &DeploymentSummary) -> Option<String> {
    let rollout = one.entry()?.course()?;
    let begun = rollout.gates.last().map_or(0, |gate| gate.wave + 1);
    let wave = format!("wave {begun}/{}", rollout.policy.waves.len());
    Some(match rollout.state {
        State::Staged | State::Done => rollout.state.as_str().into(),
        State::Running if one.needs_driver => format!("{wave}, no driver"),
        State::Running => wave,
        state => format!("{wave}, {}", state.as_str()),
    })
}

pub(crate) async fn get(target: &Target, GetArgs { name, output }: GetArgs) -> Result<()> {
    let with_specs = output != Listing::Table;
    let all = ops::query::deployments(target, name.as_ref(), with_specs, &mut Terminal::default())
        .await?;
    match output {
        Listing::Toml => {
            let name = name.context("a manifest holds one deployment; name it")?;
            let version = all.first().and_then(|one| one.version.as_ref());
            let version = version.with_context(|| format!("the server has no spec of {name}"))?;
            output::print(manifest::render(version).trim_end())
        }
        Listing::Json => output::json(&all.iter().map(as_json).collect::<Vec<_>>()),
        Listing::Table => show(target, &all, Format::Table),
        Listing::Wide => show(target, &all, Format::Wide),
        Listing::Csv => show(target, &all, Format::Csv),
    }
}

fn show(target: &Target, all: &[DeploymentSummary], format: Format) -> Result<()> {
    const COLUMNS: [&str; 7] =
        ["NAME", "READY", "UP-TO-DATE", "STATUS", "SPEC", "SELECTOR", "IMAGES"];
    let mut table = Table::listing(format, if format.is_wide() { &COLUMNS } else { &COLUMNS[..6] });
    for one in all {
        let tally = outcome::tally(&one.statuses);
        let containers = one.version.iter().flat_map(|version| version.spec.containers.values());
        table.row([
            one.name.to_string(),
            format!("{}/{}", one.ready(), one.statuses.len()),
            one.up_to_date().to_string(),
            rollout(one).map(|rollout| format!("{rollout}: {tally}")).unwrap_or(tally),
            one.entry().map(|entry| entry.spec.short().into()).unwrap_or_default(),
            selector(one),
            output::join(containers.map(|container| container.image.brief())),
        ]);
    }
    table.print_or(format_args!(
        "No deployments in fleet {}. `fleetctl apply -f FILE` makes one.",
        target.fleet
    ))?;
    let has_halted = |one: &&DeploymentSummary| one.verdict.has(health::HALTED);
    for DeploymentSummary { name, .. } in all.iter().filter(has_halted) {
        output::note(format_args!(
            "note: the last rollout of {name} was halted; `fleetctl rollout history {name}` says why"
        ));
    }
    for DeploymentSummary { name, .. } in all.iter().filter(|one| one.needs_driver) {
        output::note(format_args!(
            "note: the rollout of {name} waits for someone to run `fleetctl rollout resume {name}`"
        ));
    }
    Ok(())
}

pub(crate) fn as_json(one: &DeploymentSummary) -> Value {
    let entry = one.entry();
    let mut states = BTreeMap::<String, usize>::new();
    for (_, state, count) in status::tally(&one.statuses) {
        *states.entry(state).or_default() += count;
    }
    json!({
        "name": one.name,
        "in_plan": entry.is_some(),
        "selector": entry.map(|entry| &entry.selector),
        "generation": entry.map(|entry| entry.generation),
        "attempt": entry.map(|entry| entry.attempts()),
        "spec_hash": entry.map(|entry| &entry.spec),
        "spec": one.version.as_ref().map(|version| &version.spec),
        "rollout": rollout(one),
        "stable_spec_hash": entry.and_then(Entry::stable).map(|stable| &stable.spec),
        "devices": one.statuses.len(),
        "ready": one.ready(),
        "up_to_date": one.up_to_date(),
        "states": states,
        "health": one.verdict.health(),
        "problems": Vec::from_iter(one.verdict.troubles()),
    })
}

pub(crate) async fn delete(target: &Target, args: DeleteArgs) -> Result<()> {
    let terminal = &mut Terminal::new(args.consent);
    let pending = ops::deploy::delete(target, &args.names, terminal).await?;
    for name in &args.names {
        output::print(format_args!("deployment {name} deleted"))?;
    }
    args.wait.finish(pending, terminal).await
}
