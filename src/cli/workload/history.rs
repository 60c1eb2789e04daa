//! `fleetctl rollout history`.

use crate::cli::ui::output::{self, Format, Table};
use crate::cli::ui::terminal::Terminal;
use crate::control::ops::rollout::{PastVersion, Standing};
use crate::control::rollout::history::Revision;
use crate::control::store::target::Target;
use crate::control::{manifest, ops};
use crate::protocol::names::DeploymentName;
use anyhow::{Context, Result};
use serde_json::json;

/// One word, and any reason.
fn status(standing: &Standing) -> (&'static str, Option<&str>) {
    match standing {
        Standing::Current => ("current", None),
        Standing::Rolling(state) => (state.as_str(), None),
        Standing::Stable => ("stable", None),
        Standing::Halted(reason) => ("halted", Some(&**reason).filter(|reason| !reason.is_empty())),
        Standing::Superseded => ("superseded", None),
        Standing::Replaced => ("replaced", None),
    }
}

/// Lists a deployment's versions, or prints the manifest of revision `number`.
pub(crate) async fn versions(
    target: &Target,
    name: &DeploymentName,
    number: Option<u32>,
    format: Format,
) -> Result<()> {
    let versions = ops::rollout::versions(target, name, &mut Terminal::default()).await?;
    if let Some(number) = number {
        let version = versions.iter().find(|one| one.revision.number == number);
        let version = version.with_context(|| format!("{name} has no revision {number}"))?;
        let deployment = version.deployment.as_ref().context("its spec is gone from the server")?;
        return output::print(manifest::render(deployment).trim_end());
    }
    let mut table =
        Table::listing(format, &["REVISION", "APPLIED", "BY", "CAUSE", "SPEC", "IMAGES", "STATUS"]);
    let mut objects = Vec::new();
    for PastVersion { revision, standing, deployment } in &versions {
        let Revision { number, entry, cause, by, .. } = revision;
        let (status, reason) = status(standing);
        let applied = output::timestamp(entry.since());
        let containers = deployment.iter().flat_map(|one| one.spec.containers.values());
        let images: Vec<_> = containers.map(|one| one.image.with_builds(Vec::new())).collect();
        objects.push(json!({
            "revision": number,
            "applied": applied,
            "by": by,
            "cause": cause,
            "spec_hash": entry.spec,
            "selector": entry.selector,
            "images": images,
            "status": status,
            "reason": reason,
        }));
        table.row([
            number.to_string(),
            applied,
            output::join(by),
            cause.clone(),
            entry.spec.short().into(),
            output::join(images.iter().map(|image| image.brief())),
            output::with_reason(status, reason),
        ]);
    }
    match format {
        Format::Json => output::json(&objects),
        _ => table.print_or(format_args!("{name} has no history yet.")),
    }
}

pub(crate) async fn upgrades(target: &Target, format: Format) -> Result<()> {
    let mut table =
        Table::listing(format, &["VERSION", "SENT", "ARCHITECTURES", "SELECTOR", "STATUS"]);
    let mut objects = Vec::new();
    for order in ops::rollout::upgrades(target).await? {
        let sent = output::timestamp(order.course.id);
        let architectures = Vec::from_iter(order.releases.keys());
        objects.push(json!({
            "version": order.version,
            "sent": sent,
            "architectures": architectures,
            "status": order.course.state,
            "reason": order.halted,
            "selector": order.selector,
        }));
        table.row([
            order.version.clone(),
            sent,
            output::join(architectures),
            order.selector.to_string(),
            output::with_reason(order.course.state.as_str(), order.halted.as_deref()),
        ]);
    }
    if format == Format::Json { output::json(&objects) } else { table.print() }
}
