//! `fleetctl scale`, `autoscale`, `patch` and `set image`.

use super::apply::{self, ChangeFlags};
use crate::cli::flags::wait::WaitFlags;
use crate::cli::flags::words;
use crate::cli::ui::confirm::Consent;
use crate::cli::ui::output;
use crate::cli::ui::terminal::Terminal;
use crate::control::deployment::edit::Edit;
use crate::control::deployment::owners::Owner;
use crate::control::ops;
use crate::control::ops::deploy::ChangeOptions;
use crate::control::store::target::Target;
use crate::protocol::names::{ContainerName, DeploymentName};
use crate::protocol::spec::Span;
use crate::sys::text;
use anyhow::{Context, Error, Result, bail};
use serde_json::{Value, json};
use std::path::{Path, PathBuf};

#[derive(Debug, clap::Args)]
#[command(override_usage = "fleetctl scale DEPLOYMENT[/CONTAINER] --replicas N")]
pub struct ScaleArgs {
    /// Without a container, all but the jobs
    #[arg(required = true, num_args = 1..=2, value_name = "DEPLOYMENT[/CONTAINER]")]
    words: Vec<String>,
    /// Copies on each device; 0 removes them and keeps their data
    #[arg(long = "replicas", value_name = "N")]
    copies: u32,
    // The global flag of this id, under the one of its names that is free here.
    #[arg(id = "replicas", long = "stream-replicas", hide = true, value_parser = clap::value_parser!(u8).range(1..=5))]
    _streams: Option<u8>,
    #[command(flatten)]
    wait: WaitFlags,
    #[command(flatten)]
    consent: Consent,
}

#[derive(Debug, clap::Args)]
#[command(
    override_usage = "fleetctl autoscale DEPLOYMENT[/CONTAINER] [--min N] --max N [--cpu-percent N]"
)]
pub struct AutoscaleArgs {
    /// Without a container, each but the jobs
    #[arg(required = true, num_args = 1..=2, value_name = "DEPLOYMENT[/CONTAINER]")]
    words: Vec<String>,
    /// The fewest copies on a device [default: as before, or 1]
    #[arg(long, value_name = "N")]
    min: Option<u32>,
    /// The most
    #[arg(long, value_name = "N", required_unless_present_any = ["off", "min", "cpu_percent", "interval", "cooldown"])]
    max: Option<u32>,
    /// What each copy should use, of its `cpus` or else of one core [default: as before, or 80]
    #[arg(long, value_name = "N")]
    cpu_percent: Option<u32>,
    /// Between readings [default: as before, or 15s]
    #[arg(long, value_name = "DURATION")]
    interval: Option<Span>,
    /// How long the load must stay low before copies go [default: as before, or 5m]
    #[arg(long, value_name = "DURATION")]
    cooldown: Option<Span>,
    /// Go back to the manifest's `replicas`
    #[arg(long, conflicts_with_all = ["min", "max", "cpu_percent", "interval", "cooldown"])]
    off: bool,
    #[command(flatten)]
    wait: WaitFlags,
    #[command(flatten)]
    consent: Consent,
}

#[derive(Debug, clap::Args)]
#[command(
    override_usage = "fleetctl patch DEPLOYMENT -p JSON",
    after_help = r#"Example: fleetctl patch web -p '{"containers":{"web":{"env":{"MODE":"fast","OLD":null}}}}'"#
)]
pub struct PatchArgs {
    #[arg(required = true, num_args = 1..=2, value_name = "DEPLOYMENT")]
    words: Vec<String>,
    /// A JSON merge patch of the manifest: null removes a key, and a list is replaced whole
    #[arg(short, long, value_name = "JSON", required_unless_present = "patch_file")]
    patch: Option<String>,
    /// The same from a file, or - for standard input
    #[arg(long, value_name = "PATH", conflicts_with = "patch")]
    patch_file: Option<PathBuf>,
    /// The only kind there is
    #[arg(long = "type", value_parser = ["merge"], hide = true)]
    _kind: Option<String>,
    #[command(flatten)]
    change: ChangeFlags,
}

#[derive(Debug, clap::Subcommand)]
pub enum Set {
    /// Give containers other images
    #[command(override_usage = "fleetctl set image DEPLOYMENT [CONTAINER=]IMAGE...")]
    Image {
        /// The deployment, and then the images. One that has a single container needs no CONTAINER=
        #[arg(required = true, num_args = 2.., value_name = "WORD")]
        words: Vec<String>,
        #[command(flatten)]
        change: ChangeFlags,
    },
    /// Hand a deployment over to a pipeline or a Kubernetes resource. Nothing changes on devices
    Owner {
        deployment: DeploymentName,
        /// As in `apply --owner`, or kubernetes/NAMESPACE/NAME
        #[arg(required_unless_present = "none")]
        owner: Option<Owner>,
        /// Leave it without an owner
        #[arg(long, conflicts_with = "owner")]
        none: bool,
    },
}

/// `NAME[/CONTAINER]`, after kubectl's word `deployment` if that is there.
fn subject(given: &[String]) -> Result<(DeploymentName, Option<ContainerName>)> {
    match given {
        [one] => words::container(one),
        [kind, one] if words::KINDS.contains(&kind.as_str()) => words::container(one),
        _ => bail!("name one deployment"),
    }
}

async fn resize(
    target: &Target,
    name: &DeploymentName,
    edit: Edit,
    consent: Consent,
    wait: &WaitFlags,
) -> Result<()> {
    let terminal = &mut Terminal::new(consent);
    let applied =
        ops::deploy::edit(target, name, &edit, &ChangeOptions::default(), terminal).await?;
    apply::finish(applied, wait, terminal).await
}

pub(crate) async fn scale(target: &Target, args: ScaleArgs) -> Result<()> {
    let (name, container) = subject(&args.words)?;
    let edit = Edit::Scale(container, args.copies);
    resize(target, &name, edit, args.consent, &args.wait).await
}

/// The keys that have a value, since in a patch a null would remove the key.
pub(crate) fn given_keys(mut keys: Value) -> Value {
    if let Value::Object(keys) = &mut keys {
        keys.retain(|_, value| !value.is_null());
    }
    keys
}

pub(crate) async fn autoscale(target: &Target, args: AutoscaleArgs) -> Result<()> {
    let keys = given_keys(json!({
        "min": args.min,
        "max": args.max,
        "cpu_percent": args.cpu_percent,
        "interval": args.interval,
        "cooldown": args.cooldown,
    }));
    let (name, container) = subject(&args.words)?;
    let edit = Edit::Autoscale(container, if args.off { Value::Null } else { keys });
    resize(target, &name, edit, args.consent, &args.wait).await
}

async fn change(
    target: &Target,
    name: &DeploymentName,
    edit: Edit,
    flags: &ChangeFlags,
) -> Result<()> {
    let terminal = &mut flags.terminal();
    let applied = ops::deploy::edit(target, name, &edit, &flags.options()?, terminal).await?;
    flags.finish(applied, terminal).await
}

pub(crate) async fn patch(target: &Target, args: PatchArgs) -> Result<()> {
    let source = match &args.patch_file {
        Some(path) if path == Path::new("-") => {
            text::read_from(std::io::stdin()).context("standard input")?
        }
        Some(path) => text::read(path).with_context(|| path.display().to_string())?,
        None => args.patch.unwrap_or_default(),
    };
    let patch = serde_json::from_str(&source).context("the patch is not JSON")?;
    let (name, container) = subject(&args.words)?;
    let edit = match container {
        None => Edit::Patch(patch),
        container => Edit::Container(container, patch),
    };
    change(target, &name, edit, &args.change).await
}

pub(crate) async fn set(target: &Target, command: Set) -> Result<()> {
    match command {
        Set::Image { words, change } => set_images(target, &words, &change).await,
        Set::Owner { deployment, owner, .. } => {
            ops::owned::hand_over(target, &deployment, owner.as_ref(), &mut Terminal::default())
                .await?;
            let owner = owner.as_ref().map_or("nobody", Owner::as_str);
            output::print(format_args!("deployment {deployment} belongs to {owner}"))
        }
    }
}

async fn set_images(target: &Target, words: &[String], flags: &ChangeFlags) -> Result<()> {
    let named = if words.len() > 2 && words::KINDS.contains(&words[0].as_str()) { 2 } else { 1 };
    let (name, container) = subject(&words[..named])?;
    let images = words[named..].iter().map(|word| match word.split_once('=') {
        Some((container, image)) => {
            Ok((Some(container.parse().map_err(Error::msg)?), image.into()))
        }
        None => Ok((container.clone(), word.clone())),
    });
    change(target, &name, Edit::Images(images.collect::<Result<_>>()?), flags).await
}
