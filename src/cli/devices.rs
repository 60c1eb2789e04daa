//! `fleetctl get devices` and `fleetctl delete device`.

use super::outage::Outage;
use super::output::{self, Format, Table};
use crate::control::view::{Device, FleetView, Liveness};
use crate::control::watch::FleetWatch;
use crate::control::{Fleet, Target};
use crate::protocol::device_info::DeviceInfo;
use crate::protocol::labels::{ARCH, DEVICE_ID, OS};
use crate::protocol::names::DeviceId;
use crate::protocol::selector::Selector;
use crate::sys::{clock, text};
use anyhow::{Result, anyhow, bail};
use serde::Serialize;
use std::collections::HashMap;
use std::time::{Duration, SystemTime};

/// Shown among a device's conditions, though only a reader of its heartbeats can tell.
pub const DUPLICATE_ID: &str = "duplicate-id";

#[derive(Debug, clap::Args)]
pub struct GetArgs {
    /// Only this device
    id: Option<DeviceId>,
    /// Only devices with these labels, such as 'site=paris,tier in (edge,lab),!retired'
    #[arg(short = 'l', long)]
    selector: Option<Selector>,
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: Format,
    /// Then print a device again whenever it changes. With -o json, one object a line
    #[arg(short, long)]
    watch: bool,
}

#[derive(Serialize)]
struct Listed<'a> {
    #[serde(flatten)]
    info: &'a DeviceInfo,
    status: Liveness,
    last_seen: String,
    duplicate_id: bool,
}

impl<'a> Listed<'a> {
    fn new(device: &'a Device, now: SystemTime) -> Self {
        Self {
            info: &device.info,
            status: device.liveness(now),
            last_seen: clock::rfc3339_millis(device.last_seen),
            duplicate_id: device.is_duplicated(now),
        }
    }
}

pub fn as_json(device: &Device, now: SystemTime) -> serde_json::Value {
    serde_json::json!(Listed::new(device, now))
}

/// `online`, or `online,drained`.
pub fn status(device: &Device, now: SystemTime) -> String {
    output::join([device.liveness(now).as_str()].into_iter().chain(device.info.cordon.words()))
}

pub async fn get(target: &Target, args: GetArgs) -> Result<()> {
    let watch = FleetWatch::load(target, args.id.as_ref()).await?;
    if watch.is_live_only() {
        output::note("note: the server has no JetStream, so only connected devices are listed");
    }
    if watch.view.ignored() > 0 {
        let messages = output::count(watch.view.ignored() as usize, "message");
        output::note(format_args!("note: ignored {messages} that no agent could have sent"));
    }
    let selector = args.selector.unwrap_or_default();
    if args.watch {
        return follow(watch, &selector, args.output).await;
    }
    if let Some(id) = args.id.filter(|id| watch.view.device(id).is_none()) {
        return Err(unknown(target, &id).await);
    }
    let now = watch.now();
    let chosen = watch.view.devices().filter(|device| selector.matches(&device.info.labels));
    if args.output == Format::Json {
        return output::json(&chosen.map(|device| Listed::new(device, now)).collect::<Vec<_>>());
    }
    let mut table = table(args.output);
    chosen.for_each(|device| table.row(row(device, now)));
    table.print_or(match watch.view.devices().count() {
        0 => format!(
            "No devices in fleet {} yet. On a device, `fleet-agent doctor` tells why.",
            target.fleet
        ),
        all => format!("No device matches {selector}; the fleet has {all}."),
    })
}

pub fn table(format: Format) -> Table {
    const COLUMNS: [&str; 13] = [
        "DEVICE",
        "STATUS",
        "SEEN",
        "CPU",
        "MEMORY",
        "DISK",
        "CONDITIONS",
        "LABELS",
        "VERSION",
        "ADDRESS",
        "TEMP",
        "UPTIME",
        "SYSTEM",
    ];
    Table::new(if format == Format::Wide { &COLUMNS } else { &COLUMNS[..8] })
}

pub fn row(device: &Device, now: SystemTime) -> [String; 13] {
    let DeviceInfo { inventory, usage, labels, conditions, .. } = &device.info;
    let duplicate = device.is_duplicated(now).then_some(DUPLICATE_ID);
    let own_labels =
        labels.iter().filter(|(key, _)| ![ARCH, OS, DEVICE_ID].contains(&key.as_str()));
    [
        device.info.device_id.to_string(),
        status(device, now),
        output::age(device.last_seen, now),
        usage.cpu_percent.map(|percent| format!("{percent:.0}%")).unwrap_or_default(),
        output::share(usage.memory_mib, inventory.memory_mib),
        output::share(usage.disk_mib, inventory.disk_mib),
        output::join(duplicate.into_iter().chain(conditions.iter().map(|c| c.code.as_str()))),
        output::join(own_labels.map(|(key, value)| format!("{key}={value}"))),
        device.info.agent_version.clone(),
        output::join(inventory.addresses.first()),
        usage.temperature_c.map(|celsius| format!("{celsius:.0}°C")).unwrap_or_default(),
        output::span(Duration::from_secs(usage.uptime_s)),
        format!("{} {}", inventory.os, inventory.arch).trim().into(),
    ]
}

/// Prints each device when more than its usage has changed, silence included.
async fn follow(mut watch: FleetWatch, selector: &Selector, format: Format) -> Result<()> {
    let mut table = table(format);
    let mut shown: HashMap<DeviceId, (DeviceInfo, Liveness, bool)> = HashMap::new();
    let mut second = tokio::time::interval(Duration::from_secs(1));
    let mut outage = Outage::default();
    loop {
        let heard = tokio::select! {
            biased;
            _ = second.tick() => None,
            update = watch.next() => outage.filter(update),
        };
        // While we are cut off, silence says nothing about the devices.
        if outage.is_on() {
            continue;
        }
        let now = watch.now();
        let devices: Vec<&Device> = match &heard {
            Some(id) => watch.view.device(id).into_iter().collect(),
            None => watch.view.devices().collect(),
        };
        for device in devices.into_iter().filter(|device| selector.matches(&device.info.labels)) {
            let (info, state) = (&device.info, (device.liveness(now), device.is_duplicated(now)));
            // Clones take turns for ever, which is one piece of news.
            let is_news = shown.get(&info.device_id).is_none_or(|(old, liveness, duplicated)| {
                (*liveness, *duplicated) != state
                    || (heard.is_some() && !duplicated && old.differs_from(info))
            });
            if is_news {
                shown.insert(info.device_id.clone(), (info.clone(), state.0, state.1));
                match format {
                    Format::Json => output::json_line(&Listed::new(device, now))?,
                    _ => table.row(row(device, now)),
                }
            }
        }
        table.print()?;
    }
}

pub async fn delete(target: &Target, ids: &[DeviceId]) -> Result<()> {
    let watch = FleetWatch::load(target, None).await?;
    let mut fleet = Fleet::connect(target).await?;
    let mut unknown = Vec::new();
    for id in ids {
        if !fleet.forget(id).await? {
            unknown.push(id);
            continue;
        }
        output::print(format_args!("device {id} deleted"))?;
        if watch
            .view
            .device(id)
            .is_some_and(|device| device.liveness(watch.now()) == Liveness::Online)
        {
            output::note(format_args!("note: {id} is online, and returns with its next heartbeat"));
        }
    }
    if !unknown.is_empty() {
        bail!("fleet {} has no device {}", target.fleet, output::join(unknown));
    }
    Ok(())
}

/// The error for an id that the fleet doesn't have, with the likeliest one that it does.
pub async fn unknown(target: &Target, id: &DeviceId) -> anyhow::Error {
    let all = FleetWatch::load(target, None).await.ok();
    let ids = all.iter().flat_map(|all| all.view.devices()).map(|d| d.info.device_id.as_str());
    let hint = match text::closest(id.as_str(), ids) {
        Some(meant) => format!("did you mean {meant}?"),
        None => "`fleetctl get devices` lists them".into(),
    };
    anyhow!("fleet {} has no device {id}; {hint}", target.fleet)
}

pub fn note_if_unknown(view: &FleetView, id: &DeviceId) {
    if view.device(id).is_none() {
        let meant =
            text::closest(id.as_str(), view.devices().map(|device| device.info.device_id.as_str()));
        let hint = meant.map(|meant| format!(" (did you mean {meant}?)")).unwrap_or_default();
        output::note(format_args!(
            "note: no device {id} has reported yet{hint}; this applies once it does"
        ));
    }
}
