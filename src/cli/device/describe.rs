//! `fleetctl describe device`.

use crate::cli::ui::output::{self, Format, Table};
use crate::cli::ui::sheet::Sheet;
use crate::cli::ui::tables;
use crate::control::ops;
use crate::control::ops::describe::DeviceDetails;
use crate::control::state::health::{self, Verdict};
use crate::control::state::snapshot::Member;
use crate::control::state::view::{Device, Liveness};
use crate::control::store::target::Target;
use crate::protocol::device_info::DeviceInfo;
use crate::protocol::names::DeviceId;
use crate::protocol::record::DeviceRecord;
use crate::sys::{clock, text};
use anyhow::{Context, Result};
use std::time::{Duration, SystemTime};

pub(crate) async fn run(target: &Target, id: &DeviceId) -> Result<()> {
    let DeviceDetails { list, record, held_back, events } =
        ops::describe::device(target, id).await?;
    let fleet = list.snapshot();
    let member = fleet.find(id).context("the device has gone")?;
    let (device, now) = (member.device, fleet.now);
    let mut sheet = Sheet::default();
    status(&mut sheet, &member, &health::of_device(fleet, &member), now);
    hardware(&mut sheet, &device.info);
    match record {
        Some(Ok(record)) => settings(&mut sheet, &record),
        Some(Err(error)) => sheet.field("Settings", error),
        None => {}
    }
    workloads(&mut sheet, device, now);
    if let Some(held_back) = held_back {
        let mut table = Table::new(&["DEPLOYMENT", "STATE", "WHY"]);
        for (name, why) in held_back {
            table.row([name.to_string(), why.word(), why.reason.unwrap_or_default()]);
        }
        sheet.table("Held back", table);
    }
    match events {
        Some(events) => tables::latest_events(&mut sheet, &events),
        None => sheet.field("Events", "not kept without JetStream"),
    }
    sheet.print()
}

fn status(sheet: &mut Sheet, member: &Member<'_>, verdict: &Verdict, now: SystemTime) {
    let device = member.device;
    let info = &device.info;
    sheet.field("Device", &info.device_id);
    sheet.field("Status", tables::device_status(member.liveness, member.cordon));
    sheet.field("Health", verdict.health().as_str());
    let at = clock::rfc3339(device.last_seen);
    let ago = output::age(device.last_seen, now);
    sheet.field("Last seen", format_args!("{at}, {ago} ago; reports every {}s", info.interval_s));
    if member.liveness == Liveness::Online {
        sheet.list(
            "Conditions",
            verdict.troubles().map(|one| format!("{}: {}", one.code, one.text())),
        );
    } else {
        let last = info
            .conditions
            .iter()
            .map(|one| format!("last heard with {}: {}", one.code, one.message));
        sheet.list(
            "Conditions",
            ["unknown, and all below is as it was last seen".into()].into_iter().chain(last),
        );
    }
    sheet.list("Labels", member.labels.iter().map(|(key, value)| format!("{key}={value}")));
    sheet.list("Allows", info.allow.iter().cloned());
    sheet.field("Agent", format_args!("{}, instance {}", info.agent_version, info.instance));
    if let Some(upgrade) = &info.upgrade {
        sheet.field("Upgrade", output::with_reason(upgrade.state, upgrade.reason.as_deref()));
    }
}

fn hardware(sheet: &mut Sheet, DeviceInfo { inventory, usage, .. }: &DeviceInfo) {
    let of = |used, total| format!("{} used of {}", output::size(used), output::size(total));
    let busy = usage.cpu_percent.map(|percent| format!(", {percent:.0}% busy"));
    sheet.field("Hostname", &inventory.hostname);
    sheet.field("Model", inventory.model.as_deref().unwrap_or_default());
    sheet.field(
        "System",
        format_args!("{}, kernel {}, {}", inventory.os, inventory.kernel, inventory.arch),
    );
    sheet.list("Addresses", inventory.addresses.iter().map(ToString::to_string));
    sheet.field("CPUs", format_args!("{}{}", inventory.cpus, busy.unwrap_or_default()));
    sheet.field("Memory", of(usage.memory_mib, inventory.memory_mib));
    sheet.field("Disk", of(usage.disk_mib, inventory.disk_mib));
    sheet.field("Temperature", usage.temperature_c.map(|c| format!("{c}°C")).unwrap_or_default());
    sheet.field("Uptime", text::span(Duration::from_secs(usage.uptime_s)));
}

/// What the operator has set on a device, beyond the labels that it reports.
fn settings(sheet: &mut Sheet, record: &DeviceRecord) {
    let removed = record.labels.iter().filter(|(_, value)| value.is_none());
    sheet.field("Unlabelled", output::join(removed.map(|(key, _)| key)));
    sheet.list("Variables", record.vars.iter().map(|(name, value)| format!("{name}={value}")));
    sheet.field("Own secrets", output::join(record.secrets.keys()));
}

fn workloads(sheet: &mut Sheet, device: &Device, now: SystemTime) {
    if device.info.no_runtime {
        return sheet.field("Workloads", "none; runtime_enabled is false");
    }
    let mut table = Table::new(&["DEPLOYMENT", "STATE", "VERDICT", "SPEC", "REASON"]);
    for one in &device.info.workloads {
        let spec = one
            .running
            .as_ref()
            .map_or(one.spec.clone(), |other| format!("{} (runs {other})", one.spec));
        table.row([
            one.name.to_string(),
            one.state.to_string(),
            one.verdict.to_string(),
            spec,
            one.reason.clone().unwrap_or_default(),
        ]);
    }
    sheet.table("Workloads", table);
    let mut table = tables::pods(Format::Table);
    tables::pods_of(device, device.liveness(now)).for_each(|pod| table.row(pod.row()));
    sheet.table("Pods", table);
}
