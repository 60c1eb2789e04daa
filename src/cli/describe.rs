//! `fleetctl describe`.

use super::output::{self, Table};
use super::{devices, events};
use crate::control::events::EventLog;
use crate::control::view::Device;
use crate::control::watch::FleetWatch;
use crate::control::{Error, Target};
use crate::protocol::device_info::DeviceInfo;
use crate::protocol::names::DeviceId;
use crate::sys::{clock, text};
use anyhow::Result;
use std::fmt::{Display, Write};
use std::time::{Duration, SystemTime};

const LATEST_EVENTS: usize = 10;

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
        let lines = table.render();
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
    match EventLog::load(target, Some(id), LATEST_EVENTS).await {
        Err(Error::NoJetStream) => sheet.field("Events", "not kept without JetStream"),
        loaded => {
            let mut table = events::table();
            loaded?.1.iter().for_each(|event| table.row(events::row(event)));
            sheet.table("Events", table);
        }
    }
    sheet.print()
}

fn status(sheet: &mut Sheet, device: &Device, now: SystemTime) {
    let info = &device.info;
    sheet.field("Device", &info.device_id);
    sheet.field("Status", device.liveness(now).as_str());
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
