//! `fleetctl apply`.

use crate::cli::flags::rollout::RolloutFlags;
use crate::cli::flags::wait::WaitFlags;
use crate::cli::ui::confirm::Consent;
use crate::cli::ui::terminal::Terminal;
use crate::cli::ui::{failure, output};
use crate::config::document::Problems;
use crate::control::deployment::delivery::{Cost, DeliveryOptions, ImageSource, PLATFORMS};
use crate::control::deployment::preview::{Effect, Preview};
use crate::control::deployment::resolve::Pinning;
use crate::control::manifest::{self, ComposeOptions, Manifest, Options};
use crate::control::ops;
use crate::control::ops::deploy::{Applied, ChangeOptions, Changed};
use crate::control::rollout::propose::RolloutOptions;
use crate::control::store::target::Target;
use crate::protocol::names::DeploymentName;
use crate::protocol::selector::Selector;
use crate::sys::text;
use anyhow::{Context, Result, bail};
use std::path::{Path, PathBuf};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A manifest, a Compose file, a folder, or - for standard input. May be repeated
    #[arg(short = 'f', long = "file", alias = "filename", value_name = "PATH", required = true)]
    files: Vec<PathBuf>,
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
            true => applied.deployments.iter().try_for_each(show_dry_run),
            false => finish(applied, &self.wait, terminal).await,
        }
    }
}

pub(crate) async fn run(target: &Target, args: Args) -> Result<()> {
    let manifests = read(&args)?;
    let options = args.change.options()?;
    let terminal = &mut args.change.terminal();
    let applied = ops::deploy::apply(target, manifests, &options, terminal).await?;
    args.change.finish(applied, terminal).await
}

/// Says what was applied, and follows it to the devices.
pub(crate) async fn finish(
    applied: Applied,
    wait: &WaitFlags,
    terminal: &mut Terminal,
) -> Result<()> {
    applied.deployments.iter().try_for_each(show_applied)?;
    wait.finish(applied.pending, terminal).await
}

fn read(args: &Args) -> Result<Vec<Manifest>> {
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
    let compose = ComposeOptions { overrides: args.overrides.clone(), build: args.build };
    let mut manifests = Vec::new();
    let mut problems = Vec::new();
    for path in &args.files {
        let read = if path == Path::new("-") {
            let source = text::read_from(std::io::stdin()).context("standard input")?;
            manifest::parse_with(Path::new("<stdin>"), &source, &options, &compose)
                .map(|one| vec![one])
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

pub(crate) fn effect(preview: &Preview) -> &'static str {
    match preview.effect {
        Effect::Created => "created",
        Effect::Updated => "updated",
        Effect::Retried => "unchanged, and to be tried again where it has not passed",
        Effect::Unchanged => "unchanged",
    }
}

/// The foreseen failures too, for a front that has not told of them before the change.
pub(crate) fn remarks(changed: &Changed) -> Vec<String> {
    changed.warnings.iter().cloned().chain(notes(&changed.preview)).collect()
}

fn notes(preview: &Preview) -> Vec<String> {
    let Preview { new, gain, keep, refuse, no_runtime, .. } = preview;
    let refusals = refuse.iter().map(|(reason, ids)| {
        format!("{} would refuse {}: {reason}", output::devices(ids), new.name)
    });
    let idle = (*no_runtime > 0).then(|| {
        format!(
            "{} leaves out {} with runtime_enabled = false",
            new.name,
            output::count(*no_runtime, "device")
        )
    });
    let nobody = (gain.is_empty() && keep.is_empty() && refuse.is_empty())
        .then(|| format!("no device matches {} yet", new.selector));
    refusals.chain(idle).chain(nobody).collect()
}

fn cost(Cost { bytes, whole_bytes, devices }: &Cost, verb: &str) -> String {
    let each = if devices.len() > 1 { " each" } else { "" };
    let line = format!(
        "{} {verb} download up to {}{each}",
        output::devices(devices),
        output::bytes(*bytes)
    );
    if bytes < whole_bytes {
        format!("{line}, for images of {}", output::bytes(*whole_bytes))
    } else {
        line
    }
}

fn show_applied(Changed { preview, is_staged, is_resumed, costs, .. }: &Changed) -> Result<()> {
    let name = &preview.new.name;
    let effect = match (is_staged, is_resumed) {
        (true, _) => "staged",
        (_, true) => "resumed",
        _ => effect(preview),
    };
    let devices = output::count(preview.gain.len() + preview.keep.len(), "device");
    output::print(format_args!(
        "deployment {name} {effect}: spec {}, {devices}",
        preview.hash.short()
    ))?;
    if *is_staged {
        output::note(format_args!("note: `fleetctl rollout resume {name}` releases it"));
    }
    for remark in costs.iter().map(|one| cost(one, "will")).chain(notes(preview)) {
        output::note(format_args!("note: {remark}"));
    }
    Ok(())
}

fn show_dry_run(changed: &Changed) -> Result<()> {
    let Changed { preview, first_wave, is_resumed, refusal, .. } = changed;
    let name = &preview.new.name;
    let [old, new] = [preview.old.as_ref(), Some(&preview.new)]
        .map(|one| one.map(manifest::render).unwrap_or_default());
    output::print(format_args!("deployment {name} {} (dry run)", effect(preview)))?;
    if old != new {
        let diff = similar::TextDiff::from_lines(&old, &new)
            .unified_diff()
            .header("current", "new")
            .to_string();
        output::print(diff.trim_end())?;
    }
    let kept = if preview.effect == Effect::Updated { "update" } else { "keep" };
    for (verb, ids) in [("gain", &preview.gain), (kept, &preview.keep), ("lose", &preview.lose)] {
        if !ids.is_empty() {
            output::print(format_args!("{} would {verb} {name}", output::devices(ids)))?;
        }
    }
    changed.costs.iter().try_for_each(|one| output::print(cost(one, "would")))?;
    if preview.new.spec.is_delivered() && changed.costs.is_empty() && !preview.keep.is_empty() {
        output::print("no device would download a layer")?;
    }
    remarks(changed).iter().try_for_each(output::print)?;
    match first_wave {
        _ if let Some(error) = refusal => output::print(failure::would_be_refused(error)),
        _ if *is_resumed => output::print("its rollout is under way, and would be taken up again"),
        Some(ids) => {
            output::print(format_args!("the first wave would be {}", output::devices(ids)))
        }
        None => Ok(()),
    }
}
