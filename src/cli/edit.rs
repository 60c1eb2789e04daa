//! `fleetctl scale`, `autoscale`, `patch` and `set image`.

use super::apply::{self, ChangeFlags};
use super::confirm::Consent;
use super::{deployments, output, progress};
use crate::control::Target;
use crate::control::edit::Edit;
use crate::control::resolve::Pinning;
use crate::control::rollout::Manner;
use crate::protocol::names::{ContainerName, DeploymentName};
use crate::protocol::spec::Span;
use crate::sys::text::{self, MAX_FILE_BYTES};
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
    #[arg(long, value_name = "N")]
    // It hides the connection's flag of this name, and clap needs both to be of one type.
    replicas: u8,
    #[command(flatten)]
    wait: progress::Args,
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
    wait: progress::Args,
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
}

/// `NAME[/CONTAINER]`.
pub fn part(given: &str) -> Result<(DeploymentName, Option<ContainerName>)> {
    let (name, container) = deployments::without_kind(given)
        .split_once('/')
        .map_or((deployments::without_kind(given), None), |(name, container)| {
            (name, Some(container))
        });
    Ok((
        name.parse().map_err(Error::msg)?,
        container.map(str::parse).transpose().map_err(Error::msg)?,
    ))
}

/// The same, after kubectl's word `deployment` if that is there.
fn subject(words: &[String]) -> Result<(DeploymentName, Option<ContainerName>)> {
    match words {
        [one] => part(one),
        [kind, one] if deployments::KINDS.contains(&kind.as_str()) => part(one),
        _ => bail!("name one deployment"),
    }
}

async fn resize(
    target: &Target,
    name: &DeploymentName,
    edit: Edit,
    consent: Consent,
    wait: &progress::Args,
) -> Result<()> {
    let mut census = deployments::census_with(target, name).await?;
    let (preview, manner) =
        edit.preview(&mut census, name, Manner::default(), &Pinning::default()).await?;
    if matches!(edit, Edit::Scale(..))
        && preview.new.spec.containers.values().any(|one| one.scaler().is_some())
    {
        output::note(format_args!(
            "note: an autoscaler goes on from there, within its bounds; `fleetctl autoscale {name} --off` ends it"
        ));
    }
    consent.require(edit.hazard(&census, name).as_slice())?;
    apply::enact(&mut census, vec![preview], &manner, &edit.cause(), consent, wait).await
}

pub async fn scale(target: &Target, args: ScaleArgs) -> Result<()> {
    let (name, container) = subject(&args.words)?;
    resize(target, &name, Edit::Scale(container, args.replicas.into()), args.consent, &args.wait)
        .await
}

/// Those that are given, since in a patch a null would remove the key.
pub fn given_keys(mut keys: Value) -> Value {
    if let Value::Object(keys) = &mut keys {
        keys.retain(|_, value| !value.is_null());
    }
    keys
}

pub async fn autoscale(target: &Target, args: AutoscaleArgs) -> Result<()> {
    let AutoscaleArgs { words, min, max, cpu_percent, interval, cooldown, off, wait, consent } =
        args;
    let keys = given_keys(
        json!({ "min": min, "max": max, "cpu_percent": cpu_percent, "interval": interval, "cooldown": cooldown }),
    );
    let (name, container) = subject(&words)?;
    resize(
        target,
        &name,
        Edit::Autoscale(container, if off { Value::Null } else { keys }),
        consent,
        &wait,
    )
    .await
}

async fn change(
    target: &Target,
    name: &DeploymentName,
    edit: Edit,
    flags: &ChangeFlags,
) -> Result<()> {
    let mut census = deployments::census_with(target, name).await?;
    let (preview, manner) =
        edit.preview(&mut census, name, flags.manner()?, &flags.pinning()).await?;
    flags.carry_out(&mut census, vec![preview], &manner, &edit.cause()).await
}

pub async fn patch(target: &Target, args: PatchArgs) -> Result<()> {
    let source = match &args.patch_file {
        Some(path) if path == Path::new("-") => text::decode(
            &text::read_limited(std::io::stdin(), MAX_FILE_BYTES).context("standard input")?,
        ),
        Some(path) => text::read(path).with_context(|| path.display().to_string())?,
        None => args.patch.unwrap_or_default(),
    };
    let patch = serde_json::from_str(&source).context("the patch is not JSON")?;
    match subject(&args.words)? {
        (name, None) => change(target, &name, Edit::Patch(patch), &args.change).await,
        (name, container) => {
            change(target, &name, Edit::Container(container, patch), &args.change).await
        }
    }
}

pub async fn set(target: &Target, Set::Image { words, change: flags }: Set) -> Result<()> {
    let named =
        if words.len() > 2 && deployments::KINDS.contains(&words[0].as_str()) { 2 } else { 1 };
    let (name, container) = subject(&words[..named])?;
    let images = words[named..].iter().map(|word| match word.split_once('=') {
        Some((container, image)) => {
            Ok((Some(container.parse().map_err(Error::msg)?), image.into()))
        }
        None => Ok((container.clone(), word.clone())),
    });
    change(target, &name, Edit::Images(images.collect::<Result<_>>()?), &flags).await
}
