//! `fleetctl apply`.

use super::confirm::Consent;
use super::{deployments, output, progress, rollout};
use crate::config::document::Problems;
use crate::control::census::Census;
use crate::control::deploy::{self, Effect, Preview};
use crate::control::manifest::{self, Manifest, Options};
use crate::control::resolve::{self, Pinning};
use crate::control::rollout::Manner;
use crate::control::{Error, Target};
use crate::protocol::names::DeploymentName;
use crate::protocol::rollout::State;
use crate::protocol::selector::Selector;
use crate::sys::text::{self, MAX_FILE_BYTES};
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
    /// Have devices pull the images, and swap nothing until the next apply or `rollout resume`
    #[arg(long, conflicts_with = "now")]
    stage: bool,
    /// Don't wait for devices' update windows
    #[arg(long)]
    now: bool,
    #[command(flatten)]
    wait: progress::Args,
    #[command(flatten)]
    consent: Consent,
    #[command(flatten)]
    rollout: rollout::Flags,
}

impl ChangeFlags {
    pub fn pinning(&self) -> Pinning {
        Pinning { off: self.no_pin, insecure: self.insecure_registry.clone(), spared: Vec::new() }
    }

    pub fn manner(&self) -> Result<Manner> {
        Ok(Manner { stage: self.stage, now: self.now, ..self.rollout.manner()? })
    }

    pub async fn carry_out(
        &self,
        census: &mut Census,
        previews: Vec<Preview>,
        manner: &Manner,
        cause: &str,
    ) -> Result<()> {
        if !self.dry_run {
            return enact(census, previews, manner, cause, self.consent, &self.wait).await;
        }
        let plan = deploy::foresee(census, &previews, manner)?;
        previews.iter().try_for_each(|one| {
            show_dry_run(one).and_then(|()| rollout::show_first_wave(census, &plan, &one.new.name))
        })
    }
}

pub async fn run(target: &Target, args: Args) -> Result<()> {
    let mut manifests = read(&args)?;
    let manner = args.change.manner()?;
    // Waves from flags are the deployment's own from now on, as a selector is.
    for Manifest { deployment, .. } in
        manifests.iter_mut().filter(|_| !args.change.rollout.no_waves)
    {
        deployment.policy = manner.policy(&deployment.policy);
    }
    manifests
        .iter()
        .flat_map(|one| &one.notes)
        .for_each(|note| output::note(format_args!("note: {note}")));
    let mut census = match Census::take(target).await {
        Err(error @ Error::Connect(_)) if args.change.dry_run => {
            return Err(error)
                .context("the files are valid, but a dry run compares them with the fleet");
        }
        census => census?,
    };
    deployments::warn_of_damage(&census);
    resolve::resolve(&census, &mut manifests, &args.change.pinning()).await?;
    let mut previews = Vec::new();
    for manifest in manifests {
        previews.push(deploy::preview(&mut census, manifest.deployment).await?);
    }
    args.change.carry_out(&mut census, previews, &manner, "apply").await
}

/// Asks if anything would be lost, writes the plan, and sees the change through.
pub async fn enact(
    census: &mut Census,
    previews: Vec<Preview>,
    manner: &Manner,
    cause: &str,
    consent: Consent,
    wait: &progress::Args,
) -> Result<()> {
    let losses = previews.iter().filter(|one| !one.lose.is_empty());
    let losses = losses
        .map(|one| format!("This removes {} from {}.", one.new.name, output::devices(&one.lose)));
    consent.require(&losses.collect::<Vec<_>>())?;
    deployments::note_lost_history(deploy::apply(census, &previews, manner, cause).await?);
    previews.iter().try_for_each(|one| show_applied(census, one))?;
    let longest = previews.iter().map(|one| one.new.spec.probation()).max().unwrap_or_default();
    let names: Vec<_> = previews.into_iter().map(|one| one.new.name).collect();
    deployments::sweep(&census.bucket).await;
    wait.see_through(census, names, longest).await
}

fn read(args: &Args) -> Result<Vec<Manifest>> {
    let environment = std::env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
    let options = Options {
        name: args.name.clone(),
        selector: args.selector.clone(),
        environment: environment.collect(),
    };
    let (mut manifests, mut problems) = (Vec::new(), Vec::new());
    for path in &args.files {
        let read = if path == Path::new("-") {
            let bytes =
                text::read_limited(std::io::stdin(), MAX_FILE_BYTES).context("standard input")?;
            manifest::parse(Path::new("<stdin>"), &text::decode(&bytes), &options)
                .map(|one| vec![one])
        } else {
            manifest::load(path, &options)
        };
        read.map_or_else(|Problems(more)| problems.extend(more), |more| manifests.extend(more));
    }
    if !problems.is_empty() {
        return Err(Problems(problems).into());
    } else if args.name.is_some() && manifests.len() > 1 {
        bail!("--name suits one deployment, but these files hold {}", manifests.len());
    }
    manifest::check_distinct(&manifests).map_err(Problems::from)?;
    Ok(manifests)
}

pub fn effect(preview: &Preview) -> &'static str {
    match preview.effect {
        Effect::Created => "created",
        Effect::Updated => "updated",
        Effect::Retried => "unchanged, and to be tried again where it has not passed",
        Effect::Unchanged => "unchanged",
    }
}

pub fn remarks(preview: &Preview) -> Vec<String> {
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

fn show_applied(census: &Census, preview: &Preview) -> Result<()> {
    let devices = output::count(preview.gain.len() + preview.keep.len(), "device");
    let name = &preview.new.name;
    let is_staged = census
        .plan
        .entry(name)
        .and_then(|entry| entry.course())
        .is_some_and(|course| course.state == State::Staged);
    let effect = if is_staged { "staged" } else { effect(preview) };
    output::print(format_args!(
        "deployment {name} {effect}: spec {}, {devices}",
        preview.hash.short()
    ))?;
    if is_staged {
        output::note(format_args!("note: `fleetctl rollout resume {name}` releases it"));
    }
    remarks(preview).iter().for_each(|remark| output::note(format_args!("note: {remark}")));
    Ok(())
}

fn show_dry_run(preview: &Preview) -> Result<()> {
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
    remarks(preview).iter().try_for_each(output::print)
}
