//! `fleetctl describe`.

use super::output::{self, Format, Table};
use super::{deployments, devices, events, pods, progress, rollout};
use crate::control::census::Census;
use crate::control::events::{DatedEvent, EventLog};
use crate::control::view::{Device, Liveness};
use crate::control::watch::FleetWatch;
use crate::control::{Error, Target};
use crate::control::{deploy, manifest, outlook, why};
use crate::protocol::command::Pods;
use crate::protocol::device_info::DeviceInfo;
use crate::protocol::keys::Key;
use crate::protocol::names::{DeploymentName, DeviceId};
use crate::protocol::record::DeviceRecord;
use crate::sys::{clock, text};
use anyhow::Result;
use std::fmt::{Display, Write};
use std::time::{Duration, SystemTime};

const LATEST_EVENTS: usize = 10;
/// Of a deployment's devices, the worst off first.
const SHOWN_DEVICES: usize = 50;

/// Named values, one under another.
#[derive(Default)]
struct Sheet(String);

impl Sheet {
    /// Left out if empty.
    fn field(&mut self, name: &str, value: impl Display) {
        let value = value.to_string();
        if !value.is_empty() {
            self.list(name, [value]);
        }
    }

    fn list(&mut self, name: &str, values: impl IntoIterator<Item = String>) {
        let mut values = values.into_iter();
        let first = values.next().unwrap_or_else(|| "none".into());
        let _ = writeln!(self.0, "{:<14}{}", format!("{name}:"), text::escape(&first));
        for value in values {
            let _ = writeln!(self.0, "{:<14}{}", "", text::escape(&value));
        }
    }

    fn table(&mut self, name: &str, mut table: Table) {
        self.block(name, &table.render());
    }

    fn block(&mut self, name: &str, lines: &str) {
        if lines.is_empty() {
            return self.list(name, []);
        }
        let _ = writeln!(self.0, "{name}:\n  {}", lines.replace('\n', "\n  "));
    }

    fn print(self) -> Result<()> {
        output::print(self.0.trim_end())
    }
}

pub async fn device(target: &Target, id: &DeviceId) -> Result<()> {
    let watch = FleetWatch::load(target, Some(id)).await?;
    let Some(device) = watch.view.device(id) else {
        return Err(devices::unknown(target, id).await);
    };
    let mut sheet = Sheet::default();
    status(&mut sheet, device, watch.now());
    hardware(&mut sheet, &device.info);
    let census =
        if watch.is_live_only() { None } else { Some(Census::of(target, Some(id)).await?) };
    if let Some(census) = &census {
        settings(&mut sheet, census.bucket.get(&Key::Device(id.clone())).await);
    }
    workloads(&mut sheet, device, watch.now());
    if let Some((census, member)) =
        census.as_ref().and_then(|census| Some((census, census.find(id)?)))
    {
        let mut table = Table::new(&["DEPLOYMENT", "STATE", "WHY"]);
        for name in census.deployments() {
            // The table above has the reasons that the device gives itself.
            let (state, reason) = why::explain(census, &member, name);
            if reason.is_some()
                && member.liveness == Liveness::Online
                && reason != member.workload(name).and_then(|one| one.reason.clone())
            {
                table.row([name.to_string(), state, reason.unwrap_or_default()]);
            }
        }
        sheet.table("Held back", table);
    }
    match EventLog::load(target, Some(id), LATEST_EVENTS, |_| true).await {
        Err(Error::NoJetStream) => sheet.field("Events", "not kept without JetStream"),
        loaded => history(&mut sheet, &loaded?.1),
    }
    sheet.print()
}

/// One deployment on one device.
pub async fn pods(target: &Target, id: &DeviceId, wanted: &Pods) -> Result<()> {
    let (census, name) = (Census::of(target, Some(id)).await?, &wanted.deployment);
    let Some(member) = census.find(id) else { return Err(devices::unknown(target, id).await) };
    if !census.plan.deployments.contains_key(name) {
        deployments::require(&census, name)?;
    }
    let (mut sheet, (state, reason)) = (Sheet::default(), why::explain(&census, &member, name));
    sheet.field("Deployment", name);
    sheet.field(
        "Device",
        format_args!("{id}, {}", devices::status(member.device, census.watch.now())),
    );
    sheet.field("State", state);
    sheet.field("Why", reason.unwrap_or_default());
    if let Some(one) = member.workload(name) {
        sheet.field(
            "Spec",
            one.running
                .iter()
                .fold(one.spec.clone(), |spec, other| format!("{spec} (runs {other})")),
        );
        sheet.field("Verdict", one.verdict);
    }
    let mut table = pods::table(Format::Table);
    pods::of(member.device, member.liveness)
        .filter(|pod| pod.is_among(wanted))
        .for_each(|pod| table.row(pod.row()));
    sheet.table("Pods", table);
    let about = |dated: &DatedEvent| dated.event.deployment.as_ref() == Some(name);
    history(&mut sheet, &EventLog::load(target, Some(id), LATEST_EVENTS, about).await?.1);
    sheet.print()
}

fn status(sheet: &mut Sheet, device: &Device, now: SystemTime) {
    let info = &device.info;
    sheet.field("Device", &info.device_id);
    sheet.field("Status", devices::status(device, now));
    let (at, ago) = (clock::rfc3339(device.last_seen), output::age(device.last_seen, now));
    sheet.field("Last seen", format_args!("{at}, {ago} ago; reports every {}s", info.interval_s));
    let duplicate = device.is_duplicated(now).then(|| {
        format!("{}: two running agents use this id; give each its own", devices::DUPLICATE_ID)
    });
    let conditions = info.conditions.iter().map(|c| format!("{}: {}", c.code, c.message));
    sheet.list("Conditions", duplicate.into_iter().chain(conditions));
    sheet.list("Labels", info.labels.iter().map(|(key, value)| format!("{key}={value}")));
    sheet.list("Allows", info.allow.iter().cloned());
    sheet.field("Agent", format_args!("{}, instance {}", info.agent_version, info.instance));
    if let Some(upgrade) = &info.upgrade {
        sheet.field(
            "Upgrade",
            upgrade
                .reason
                .iter()
                .fold(upgrade.state.to_string(), |state, reason| format!("{state}: {reason}")),
        );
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
    sheet.field("Uptime", output::span(Duration::from_secs(usage.uptime_s)));
}

fn history(sheet: &mut Sheet, all: &[DatedEvent]) {
    let mut table = events::table();
    all.iter().for_each(|event| table.row(events::row(event)));
    sheet.table("Events", table);
}

/// What the operator has set on a device, beyond the labels that it reports.
fn settings(sheet: &mut Sheet, record: Result<Option<DeviceRecord>, Error>) {
    let record = match record {
        Ok(record) => record.unwrap_or_default(),
        Err(error) => return sheet.field("Settings", error),
    };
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
    let mut table = pods::table(Format::Table);
    pods::of(device, device.liveness(now)).for_each(|pod| table.row(pod.row()));
    sheet.table("Pods", table);
}

pub async fn deployment(target: &Target, name: &DeploymentName) -> Result<()> {
    let census = deployments::census_with(target, name).await?;
    let mut sheet = Sheet::default();
    sheet.field("Deployment", name);
    match census.plan.entry(name) {
        Some(entry) => {
            sheet.field("Selector", &entry.selector);
            sheet.field("Spec", format_args!("{}, attempt {}", entry.spec.short(), entry.attempt));
            if let Some(course) = entry.course() {
                let stable = entry
                    .stable()
                    .map(|stable| format!("; the stable spec is {}", stable.spec.short()));
                sheet.field(
                    "Rollout",
                    rollout::brief(&census, course).await? + &stable.unwrap_or_default(),
                );
            }
            sheet.field("Secrets", output::join(entry.secrets.keys()));
        }
        None => sheet.field("Selector", deployments::absence(&census, name)),
    }
    let mut devices: Vec<_> = outlook::survey(&census, name).collect();
    sheet.field("Status", progress::tally(devices.iter().map(|(_, outlook)| outlook)));
    devices.sort_by_key(|(_, outlook)| outlook.phase);
    let mut table = Table::new(&["DEVICE", "STATE", "RUNS", "REASON"]);
    for (member, outlook) in devices.iter().take(SHOWN_DEVICES) {
        let workload = member.workload(name).filter(|one| !one.pods.is_empty());
        let runs = workload.map(|one| one.running.as_ref().unwrap_or(&one.spec).clone());
        table.row([
            member.id().to_string(),
            outlook.state.clone(),
            runs.unwrap_or_default(),
            outlook.reason.clone().unwrap_or_default(),
        ]);
    }
    sheet.table("Devices", table);
    if devices.len() > SHOWN_DEVICES {
        sheet.field("Not shown", output::count(devices.len() - SHOWN_DEVICES, "device"));
    }
    let others = census.members().count() - devices.len();
    if others > 0 {
        sheet.field(
            "Not selected",
            format_args!("{}; `--device ID` says why", output::count(others, "device")),
        );
    }
    let about = |dated: &DatedEvent| dated.event.deployment.as_ref() == Some(name);
    history(&mut sheet, &EventLog::load(target, None, LATEST_EVENTS, about).await?.1);
    let current = deploy::current(&census, name).await?;
    sheet.block("Manifest", current.as_ref().map(manifest::render).unwrap_or_default().trim_end());
    sheet.print()
}
