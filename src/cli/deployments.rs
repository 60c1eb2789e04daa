//! `fleetctl get deployments` and `fleetctl delete deployment`.

use super::confirm::Consent;
use super::output::{self, Table};
use super::{progress, resources, rollout};
use crate::control::bucket::{Bucket, for_each};
use crate::control::census::Census;
use crate::control::deploy::{self, Deployment};
use crate::control::outlook::{self, Outlook, Phase};
use crate::control::{Error, Target, manifest, sweep};
use crate::protocol::names::DeploymentName;
use crate::protocol::plan::{Entry, Slot};
use crate::protocol::stored::Unreadable;
use crate::sys::text;
use anyhow::{Context, Result, anyhow};
use serde_json::{Value, json};
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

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
    /// The manifest, which applies again unchanged
    Toml,
}

/// A deployment, with its spec if that was loaded, its rollout in brief, and its devices.
type Listed<'a> = (&'a DeploymentName, Option<&'a Deployment>, Option<String>, Vec<Outlook>);

async fn list<'a>(
    census: &'a Census,
    names: BTreeSet<&'a DeploymentName>,
    specs: &'a [Deployment],
) -> Result<Vec<Listed<'a>>, Error> {
    let listed = for_each(names, |name| async move {
        let rollout = match census.plan.entry(name).and_then(Entry::course) {
            Some(course) => Some(rollout::brief(census, course).await?),
            None => None,
        };
        let outlooks = outlook::survey(census, name).map(|(_, outlook)| outlook).collect();
        Ok((name, specs.iter().find(|one| one.name == *name), rollout, outlooks))
    });
    listed.await
}

#[derive(Debug, clap::Args)]
pub struct DeleteArgs {
    #[arg(required = true, value_name = "NAME")]
    names: Vec<DeploymentName>,
    #[command(flatten)]
    wait: progress::Args,
    #[command(flatten)]
    consent: Consent,
}

pub fn warn_of_damage(census: &Census) {
    if let Some(cause @ Unreadable::Forged(_)) = &census.damage {
        output::note(format_args!(
            "warning: the plan {cause}. Otherwise restore a backup, or add --discard"
        ));
    } else if let Some(cause) = &census.damage {
        output::note(format_args!(
            "warning: the plan {cause}; devices keep what they run. Restore a backup, or apply each deployment again"
        ));
    }
}

/// kubectl's words for one.
pub const KINDS: [&str; 3] = ["deployment", "deployments", "deploy"];

pub fn without_kind(given: &str) -> &str {
    given.split_once('/').filter(|(kind, _)| KINDS.contains(kind)).map_or(given, |(_, name)| name)
}

/// Takes `deployment/NAME` too.
pub fn name(given: &str) -> Result<DeploymentName, String> {
    without_kind(given).parse()
}

/// Fails unless the fleet has the deployment.
pub async fn census_with(target: &Target, name: &DeploymentName) -> Result<Census> {
    let census = Census::take(target).await?;
    warn_of_damage(&census);
    require(&census, name).map(|()| census)
}

/// The change itself was made, so this is only a remark.
pub fn note_lost_history(cause: Option<Error>) {
    cause.inspect(|error| {
        output::note(format_args!("note: the history was not brought up to date: {error}"))
    });
}

/// Tidying is no part of the command's outcome, so its failure is only a remark.
pub async fn sweep(bucket: &Bucket) {
    if let Err(error) = sweep::sweep(bucket, sweep::GRACE).await {
        output::note(format_args!("note: old specs were not cleared away: {error}"));
    }
}

/// Fails for a name that neither the plan nor any device has.
pub fn require(census: &Census, name: &DeploymentName) -> Result<()> {
    let known = census.deployments();
    if known.contains(name) || matches!(census.plan.deployments.get(name), Some(Slot::Foreign(_))) {
        return Ok(());
    }
    let hint = match text::closest(name.as_str(), known.iter().map(|name| name.as_str())) {
        Some(meant) => format!("did you mean {meant}?"),
        None => "`fleetctl get deployments` lists them".into(),
    };
    Err(anyhow!("fleet {} has no deployment {name}; {hint}", census.bucket.fleet))
}

/// What stands in for the selector of a deployment that only devices have.
pub fn absence(census: &Census, name: &DeploymentName) -> &'static str {
    match census.plan.deployments.get(name) {
        Some(Slot::Deleted(_)) => "(deleted)",
        Some(Slot::Foreign(_)) => "(unreadable)",
        _ => "(not in the plan)",
    }
}

pub async fn get(target: &Target, args: GetArgs) -> Result<()> {
    let census = &Census::take(target).await?;
    warn_of_damage(census);
    args.name.iter().try_for_each(|name| require(census, name))?;
    let specs = match args.output {
        Listing::Table => Vec::new(),
        _ => resources::load(census, args.name.as_ref()).await?,
    };
    if args.output == Listing::Toml {
        let name = args.name.context("a manifest holds one deployment; name it")?;
        let one = specs.first().with_context(|| format!("the server has no spec of {name}"))?;
        return output::print(manifest::render(one).trim_end());
    }
    let listed = list(
        census,
        args.name.as_ref().map_or_else(|| census.deployments(), |name| [name].into()),
        &specs,
    )
    .await?;
    if args.output == Listing::Json {
        return output::json(&listed.iter().map(|one| as_json(census, one)).collect::<Vec<_>>());
    }
    const COLUMNS: [&str; 7] =
        ["NAME", "READY", "UP-TO-DATE", "STATUS", "SPEC", "SELECTOR", "IMAGES"];
    let mut table = Table::new(&COLUMNS[..if args.output == Listing::Wide { 7 } else { 6 }]);
    for (name, current, rollout, outlooks) in &listed {
        let entry = census.plan.entry(name);
        table.row([
            name.to_string(),
            format!("{}/{}", ready(outlooks), outlooks.len()),
            up_to_date(outlooks).to_string(),
            rollout.iter().map(|rollout| format!("{rollout}: ")).collect::<String>()
                + &progress::tally(outlooks),
            entry.map(|entry| entry.spec.short().into()).unwrap_or_default(),
            entry.map_or_else(|| absence(census, name).into(), |entry| entry.selector.to_string()),
            output::join(
                current
                    .iter()
                    .flat_map(|one| one.spec.containers.values())
                    .map(|one| one.image.brief()),
            ),
        ]);
    }
    table.print_or(format_args!(
        "No deployments in fleet {}. `fleetctl apply -f FILE` makes one.",
        target.fleet
    ))?;
    for (name, ..) in listed.iter().filter(|(.., rollout, _)| {
        rollout.as_ref().is_some_and(|one| one.ends_with(rollout::NO_DRIVER))
    }) {
        output::note(format_args!(
            "note: the rollout of {name} waits for someone to run `fleetctl rollout resume {name}`"
        ));
    }
    Ok(())
}

fn ready(outlooks: &[Outlook]) -> usize {
    outlooks.iter().filter(|outlook| outlook.serving).count()
}

fn up_to_date(outlooks: &[Outlook]) -> usize {
    outlooks.iter().filter(|outlook| outlook.phase == Phase::Done).count()
}

pub async fn all_as_json(census: &Census, specs: &[Deployment]) -> Result<Value> {
    Ok(list(census, census.deployments(), specs)
        .await?
        .iter()
        .map(|one| as_json(census, one))
        .collect())
}

fn as_json(census: &Census, (name, current, rollout, outlooks): &Listed<'_>) -> Value {
    let (entry, mut states) = (census.plan.entry(name), BTreeMap::<&str, u32>::new());
    outlooks.iter().for_each(|outlook| *states.entry(&outlook.state).or_default() += 1);
    json!({
        "name": name,
        "in_plan": entry.is_some(),
        "selector": entry.map(|entry| &entry.selector),
        "generation": entry.map(|entry| entry.generation),
        "attempt": entry.map(|entry| entry.attempt),
        "spec_hash": entry.map(|entry| &entry.spec),
        "spec": current.map(|current| &current.spec),
        "rollout": rollout,
        "stable_spec_hash": entry.and_then(Entry::stable).map(|stable| &stable.spec),
        "devices": outlooks.len(),
        "ready": ready(outlooks),
        "up_to_date": up_to_date(outlooks),
        "states": states,
    })
}

pub async fn delete(target: &Target, args: DeleteArgs) -> Result<()> {
    let mut census = Census::take(target).await?;
    warn_of_damage(&census);
    let mut losses = Vec::new();
    for name in &args.names {
        require(&census, name)?;
        let holders: Vec<_> = deploy::holders(&census, name).map(|member| member.id()).collect();
        if !holders.is_empty() {
            losses.push(format!(
                "This removes {name} from {}. Its volumes stay until `fleetctl delete volumes {name}`.",
                output::devices(&holders)
            ));
        }
    }
    args.consent.require(&losses)?;
    note_lost_history(deploy::delete(&mut census, &args.names).await?);
    args.names
        .iter()
        .try_for_each(|name| output::print(format_args!("deployment {name} deleted")))?;
    sweep(&census.bucket).await;
    args.wait.run(&mut census, &args.names, Duration::ZERO).await
}
