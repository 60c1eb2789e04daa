//! `fleetctl describe deployment` and `describe pod`.

use super::deployments;
use crate::cli::ui::output::{self, Format, Table};
use crate::cli::ui::sheet::Sheet;
use crate::cli::ui::terminal::Terminal;
use crate::cli::ui::{outcome, tables};
use crate::control::ops::describe::{DeploymentDetails, DeviceStatus, WorkloadDetails};
use crate::control::store::target::Target;
use crate::control::{manifest, ops};
use crate::protocol::command::Pods;
use crate::protocol::names::{DeploymentName, DeviceId};
use anyhow::Result;

/// Of a deployment's devices.
const SHOWN_DEVICES: usize = 50;

/// One deployment on one device.
pub(crate) async fn pods(target: &Target, id: &DeviceId, wanted: &Pods) -> Result<()> {
    let name = &wanted.deployment;
    let WorkloadDetails { device, now, explanation, events } =
        ops::describe::workload(target, id, name).await?;
    let mut sheet = Sheet::default();
    sheet.field("Deployment", name);
    sheet.field(
        "Device",
        format_args!("{id}, {}", tables::device_status(device.liveness(now), device.info.cordon)),
    );
    sheet.field("State", explanation.word());
    sheet.field("Why", explanation.reason.unwrap_or_default());
    if let Some(one) = device.info.workloads.iter().find(|one| one.name == *name) {
        let runs = one.running.as_ref().map(|other| format!(" (runs {other})"));
        sheet.field("Spec", format_args!("{}{}", one.spec, runs.unwrap_or_default()));
        sheet.field("Verdict", one.verdict);
    }
    let mut table = tables::pods(Format::Table);
    for pod in tables::pods_of(&device, device.liveness(now)).filter(|pod| pod.is_among(wanted)) {
        table.row(pod.row());
    }
    sheet.table("Pods", table);
    tables::latest_events(&mut sheet, &events);
    sheet.print()
}

pub(crate) async fn deployment(target: &Target, name: &DeploymentName) -> Result<()> {
    let DeploymentDetails { summary, owner, devices, not_selected, events } =
        ops::describe::deployment(target, name, &mut Terminal::default()).await?;
    let mut sheet = Sheet::default();
    sheet.field("Deployment", name);
    sheet.field("Selector", deployments::selector(&summary));
    if let Some(owner) = owner {
        sheet.field("Owner", owner);
    }
    if let Some(entry) = summary.entry() {
        sheet.field("Spec", format_args!("{}, attempt {}", entry.spec.short(), entry.attempts()));
        if let Some(rollout) = deployments::rollout(&summary) {
            let stable =
                entry.stable().map(|one| format!("; the stable spec is {}", one.spec.short()));
            sheet.field("Rollout", rollout + &stable.unwrap_or_default());
        }
        sheet.field("Secrets", output::join(entry.secrets.keys()));
    }
    sheet.field("Health", summary.verdict.health().as_str());
    if summary.verdict.troubles().next().is_some() {
        sheet.list(
            "Problems",
            summary.verdict.troubles().map(|one| format!("{}: {}", one.code, one.message)),
        );
    }
    sheet.field("Status", outcome::tally(devices.iter().map(|one| &one.status)));
    let mut table = Table::new(&["DEVICE", "STATE", "RUNS", "REASON"]);
    for DeviceStatus { device, status, runs } in devices.iter().take(SHOWN_DEVICES) {
        table.row([
            device.to_string(),
            status.state.to_string(),
            runs.clone().unwrap_or_default(),
            status.reason.clone().unwrap_or_default(),
        ]);
    }
    sheet.table("Devices", table);
    if devices.len() > SHOWN_DEVICES {
        sheet.field("Not shown", output::count(devices.len() - SHOWN_DEVICES, "device"));
    }
    if not_selected > 0 {
        let others = output::count(not_selected, "device");
        sheet.field("Not selected", format_args!("{others}; `--device ID` says why"));
    }
    tables::latest_events(&mut sheet, &events);
    let manifest = summary.version.as_ref().map(manifest::render).unwrap_or_default();
    sheet.block("Manifest", manifest.trim_end());
    sheet.print()
}
