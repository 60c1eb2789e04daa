//! Says what a change did to each deployment, or in a dry run would do.

use super::{failure, output};
use crate::control::deployment::delivery::Cost;
use crate::control::deployment::owners::Standing;
use crate::control::deployment::preview::{Effect, Preview};
use crate::control::manifest::{self, Deployment};
use crate::control::ops::deploy::Changed;
use crate::control::ops::owned::{Kept, Pruned, Synced};
use anyhow::Result;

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

pub(super) fn kept_word(kept: &Kept) -> &'static str {
    match kept.standing {
        Standing::Halted(_) => "halted",
        Standing::Undone => "undone",
        _ if kept.is_paused => "paused",
        _ => "unchanged",
    }
}

/// Why a deployment is not the version that its file has.
pub(crate) fn why_held(kept: &Kept) -> Option<String> {
    let what = match &kept.standing {
        Standing::Halted(reason) if reason.is_empty() => "its rollout was halted".into(),
        Standing::Halted(reason) => format!("its rollout was halted: {reason}"),
        Standing::Undone => "it was undone by hand".into(),
        _ => {
            let Kept { name, is_paused, .. } = kept;
            return is_paused.then(|| {
                format!("the rollout of {name} is paused; `fleetctl rollout resume {name}` goes on")
            });
        }
    };
    Some(format!(
        "this version of {} is not tried again, since {what}; change its file, or apply it without --owner",
        kept.name
    ))
}

fn warn_of_held(kept: &[Kept]) {
    kept.iter().filter_map(why_held).for_each(|why| output::note(format_args!("warning: {why}")));
}

pub(crate) fn show(Synced { applied, kept, pruned, adopted }: &Synced) -> Result<()> {
    applied.deployments.iter().try_for_each(show_applied)?;
    for one @ Kept { name, spec, devices, .. } in kept {
        let devices = output::count(devices.len(), "device");
        output::print(format_args!(
            "deployment {name} {}: spec {}, {devices}",
            kept_word(one),
            spec.short()
        ))?;
    }
    for name in adopted {
        output::print(format_args!("deployment {name} adopted"))?;
    }
    for Pruned { name, devices, .. } in pruned {
        let devices = output::count(devices.len(), "device");
        output::print(format_args!("deployment {name} pruned: {devices}"))?;
    }
    warn_of_held(kept);
    Ok(())
}

/// To try a version again is no difference.
fn is_different(changed: &Changed) -> bool {
    matches!(changed.preview.effect, Effect::Created | Effect::Updated)
}

pub(crate) fn differs(Synced { applied, pruned, adopted, .. }: &Synced) -> bool {
    applied.deployments.iter().any(is_different) || !pruned.is_empty() || !adopted.is_empty()
}

/// With `is_whole`, also the deployments that would stay as they are.
pub(crate) fn show_dry_run(synced: &Synced, is_whole: bool) -> Result<()> {
    let Synced { applied, kept, pruned, adopted } = synced;
    for changed in applied.deployments.iter().filter(|one| is_whole || is_different(one)) {
        show_changed(changed)?;
    }
    for one in kept.iter().filter(|_| is_whole) {
        output::print(format_args!("deployment {} {} (dry run)", one.name, kept_word(one)))?;
    }
    for name in adopted {
        output::print(format_args!("deployment {name} adopted (dry run)"))?;
    }
    for Pruned { name, old, devices } in pruned {
        output::print(format_args!("deployment {name} pruned (dry run)"))?;
        show_lines(old.as_ref(), None)?;
        if !devices.is_empty() {
            output::print(format_args!("{} would lose {name}", output::devices(devices)))?;
        }
    }
    warn_of_held(kept);
    Ok(())
}

fn show_lines(old: Option<&Deployment>, new: Option<&Deployment>) -> Result<()> {
    let [old, new] = [old, new].map(|one| one.map(manifest::render).unwrap_or_default());
    if old == new {
        return Ok(());
    }
    let lines = similar::TextDiff::from_lines(&old, &new);
    output::print(lines.unified_diff().header("current", "new").to_string().trim_end())
}

fn show_changed(changed: &Changed) -> Result<()> {
    let Changed { preview, first_wave, is_resumed, refusal, .. } = changed;
    let name = &preview.new.name;
    output::print(format_args!("deployment {name} {} (dry run)", effect(preview)))?;
    show_lines(preview.old.as_ref(), Some(&preview.new))?;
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
