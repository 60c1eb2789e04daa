//! `fleetctl apply` and `fleetctl diff`.

use crate::cli::flags::rollout::RolloutFlags;
use crate::cli::flags::wait::WaitFlags;
use crate::cli::ui::confirm::Consent;
use crate::cli::ui::failure::Exit;
use crate::cli::ui::receipt::Receipt;
use crate::cli::ui::terminal::Terminal;
use crate::cli::ui::{changes, outcome, output};
use crate::config::document::Problems;
use crate::control::deployment::delivery::{DeliveryOptions, ImageSource, PLATFORMS};
use crate::control::deployment::owners::Owner;
use crate::control::deployment::resolve::Pinning;
use crate::control::manifest::{self, ComposeOptions, Manifest, Options};
use crate::control::ops;
use crate::control::ops::deploy::{Applied, ChangeOptions};
use crate::control::ops::owned::{Request, Synced};
use crate::control::rollout::propose::RolloutOptions;
use crate::control::store::target::Target;
use crate::protocol::names::DeploymentName;
use crate::protocol::selector::Selector;
use crate::sys::text;
use anyhow::{Context, Result, bail, ensure};
use std::path::{Path, PathBuf};

/// The exit codes of `kubectl diff`.
const DIFFERS: u8 = 1;
const TROUBLE: u8 = 2;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A manifest, a Compose file, a folder, or - for standard input. May be repeated
    #[arg(short = 'f', long = "file", alias = "filename", value_name = "PATH", required = true)]
    files: Vec<PathBuf>,
    /// Read the folders inside a folder too
    #[arg(short = 'R', long, conflicts_with = "overrides")]
    recursive: bool,
    /// Apply as this owner: unchanged files then write nothing and retry nothing
    #[arg(long, value_name = "NAME")]
    owner: Option<Owner>,
    /// Delete the owner's deployments that these files don't have
    #[arg(long, requires = "owner")]
    prune: bool,
    /// Print the outcome as JSON, and all else on standard error
    #[arg(short, long, value_name = "FORMAT", value_parser = ["json"])]
    output: Option<String>,
    /// The deployment's name, in place of the file's
    #[arg(long)]
    name: Option<DeploymentName>,
    /// Which devices run it, in place of the file's selector; '*' is all
    #[arg(short = 'l', long)]
    selector: Option<Selector>,
    /// Lay this Compose file over the one that -f names. May be repeated
    #[arg(long = "override", value_name = "FILE")]
    overrides: Vec<PathBuf>,
    /// Build the Compose file's images here, for the selected devices, and send them through the fleet
    #[arg(long)]
    build: bool,
    #[command(flatten)]
    change: ChangeFlags,
}

/// The flags of every command that makes a new version.
#[derive(Debug, clap::Args)]
pub struct ChangeFlags {
    /// Show the difference, and which devices would gain, lose or refuse it; change nothing
    #[arg(long, conflicts_with = "wait")]
    dry_run: bool,
    /// Leave image tags as they are, without asking registries for their digests
    #[arg(long)]
    no_pin: bool,
    /// Ask this registry over plain HTTP, or without checking its certificate
    #[arg(long, value_name = "HOST[:PORT]")]
    insecure_registry: Vec<String>,
    /// How images reach devices, in place of the file's `delivery`
    #[arg(long, value_name = "WAY", value_parser = ["registry", "fleet"])]
    delivery: Option<String>,
    /// Deliver images from this OCI or Docker archive, or with `podman` from this machine's. May be repeated
    #[arg(long, value_name = "FILE|podman")]
    images_from: Vec<PathBuf>,
    /// Deliver images for this platform too, beside the selected devices'. May be repeated
    #[arg(long, value_parser = PLATFORMS, value_delimiter = ',')]
    platform: Vec<String>,
    /// Have devices pull the images, and swap nothing until the next apply or `rollout resume`
    #[arg(long, conflicts_with = "now")]
    stage: bool,
    /// Don't wait for devices' update windows
    #[arg(long)]
    now: bool,
    #[command(flatten)]
    wait: WaitFlags,
    #[command(flatten)]
    consent: Consent,
    #[command(flatten)]
    rollout: RolloutFlags,
}

impl ChangeFlags {
    pub fn options(&self) -> Result<ChangeOptions> {
        let source = |path: &PathBuf| match path.as_os_str() == "podman" {
            true => ImageSource::Podman,
            false => ImageSource::Archive(path.clone()),
        };
        Ok(ChangeOptions {
            delivery: DeliveryOptions {
                through_fleet: self.delivery.as_ref().map(|way| way == "fleet"),
                platforms: self.platform.clone(),
                sources: self.images_from.iter().map(source).collect(),
            },
            rollout: RolloutOptions { stage: self.stage, now: self.now, ..self.rollout.options()? },
            pinning: Pinning {
                off: self.no_pin,
                insecure: self.insecure_registry.clone(),
                spared: Vec::new(),
            },
            dry_run: self.dry_run,
        })
    }

    pub fn terminal(&self) -> Terminal {
        Terminal::new(self.consent)
    }

    pub async fn finish(&self, applied: Applied, terminal: &mut Terminal) -> Result<()> {
        match self.dry_run {
            true => changes::show_dry_run(&applied.into(), true),
            false => finish(applied, &self.wait, terminal).await,
        }
    }
}

impl Args {
    async fn send(&self, target: &Target, terminal: &mut Terminal) -> Result<Synced> {
        let manifests = read(self, self.recursive)?;
        let options = self.change.options()?;
        Ok(match self.owner.clone() {
            Some(owner) => {
                let is_shallow =
                    self.prune && !self.recursive && self.files.iter().all(|one| one.is_dir());
                let deeper =
                    is_shallow.then(|| read(self, true).ok()).flatten().unwrap_or_default();
                let unread = deeper.into_iter().map(|one| one.deployment.name).collect();
                let request =
                    Request { owner, manifests, prune: self.prune, unread, resource: None };
                ops::owned::apply(target, request, &options, terminal).await?
            }
            None => ops::deploy::apply(target, manifests, &options, terminal).await?.into(),
        })
    }

    /// With `-o json`, it prints the receipt whether `work` fails or not.
    async fn with_receipt<T>(
        &self,
        work: impl AsyncFnOnce(&mut Receipt) -> Result<T>,
    ) -> Result<T> {
        let mut receipt = Receipt::default();
        if self.output.is_none() {
            return work(&mut receipt).await;
        }
        output::keep_for_json();
        let done = work(&mut receipt).await;
        let printed = output::json(&receipt.to_json(self.change.dry_run, done.as_ref().err()));
        done.and_then(|done| printed.map(|()| done))
    }
}

pub(crate) async fn run(target: Result<Target>, args: Args) -> Result<()> {
    let ChangeFlags { dry_run, wait, .. } = &args.change;
    let work = async |receipt: &mut Receipt| {
        let terminal = &mut args.change.terminal();
        let synced = args.send(&target?, terminal).await?;
        *receipt = Receipt::of(&synced);
        if *dry_run {
            return changes::show_dry_run(&synced, true);
        }
        changes::show(&synced)?;
        let outcome = wait.follow(synced.applied.pending, terminal).await?;
        receipt.add(&outcome);
        outcome::conclude(outcome)?;
        let held =
            Vec::from_iter(synced.kept.iter().filter(|one| changes::why_held(one).is_some()));
        let names = output::join(held.iter().map(|one| &one.name));
        ensure!(
            held.is_empty() || !wait.waits(),
            "the fleet does not run the files' version of {names}"
        );
        Ok(())
    };
    args.with_receipt(work).await
}

pub(crate) async fn diff(target: Result<Target>, mut args: Args) -> Result<()> {
    args.change.dry_run = true;
    let work = async |receipt: &mut Receipt| {
        let synced = args.send(&target?, &mut args.change.terminal()).await?;
        *receipt = Receipt::of(&synced);
        changes::show_dry_run(&synced, false).map(|()| changes::differs(&synced))
    };
    match args.with_receipt(work).await {
        Ok(false) => Ok(()),
        Ok(true) => Err(Exit(DIFFERS, None).into()),
        Err(error) => Err(Exit(TROUBLE, Some(error)).into()),
    }
}

/// Says what was applied, and follows it to the devices.
pub(crate) async fn finish(
    applied: Applied,
    wait: &WaitFlags,
    terminal: &mut Terminal,
) -> Result<()> {
    let synced = Synced::from(applied);
    changes::show(&synced)?;
    wait.finish(synced.applied.pending, terminal).await
}

fn read(args: &Args, is_recursive: bool) -> Result<Vec<Manifest>> {
    let environment = std::env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
    let options = Options {
        name: args.name.clone(),
        selector: args.selector.clone(),
        environment: environment.collect(),
    };
    if !args.overrides.is_empty() && args.files.len() > 1 {
        bail!("--override suits one Compose file, but -f names {}", args.files.len());
    }
    let compose = ComposeOptions {
        overrides: args.overrides.clone(),
        build: args.build,
        ..Default::default()
    };
    let mut manifests = Vec::new();
    let mut problems = Vec::new();
    for path in &args.files {
        let read = if path == Path::new("-") {
            let source = text::read_from(std::io::stdin()).context("standard input")?;
            manifest::parse_with(Path::new("<stdin>"), &source, &options, &compose)
                .map(|one| vec![one])
        } else if is_recursive {
            manifest::load_tree(path, &options, &compose)
        } else {
            manifest::load_with(path, &options, &compose)
        };
        match read {
            Ok(more) => manifests.extend(more),
            Err(Problems(more)) => problems.extend(more),
        }
    }
    if !problems.is_empty() {
        return Err(Problems(problems).into());
    } else if args.name.is_some() && manifests.len() > 1 {
        bail!("--name suits one deployment, but these files hold {}", manifests.len());
    } else if args.build && manifests.iter().all(|one| one.recipes.is_empty()) {
        output::note("note: --build has nothing to do, since no service has `build`");
    }
    Ok(manifests)
}
