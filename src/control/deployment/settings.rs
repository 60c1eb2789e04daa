//! Writes devices' labels, variables, secrets and cordons, at generations that the devices take.

use crate::control::error::{ErrorKind, OpError, OpResult};
use crate::control::state::generation::YEAR;
use crate::control::state::live::LiveFleet;
use crate::control::state::view::Device;
use crate::control::store::audit;
use crate::control::store::bucket::try_each;
use crate::control::store::records::{self, Recipient};
use crate::protocol::audit::AuditEntry;
use crate::protocol::condition::Code;
use crate::protocol::names::DeviceId;
use crate::protocol::record::Setting;
use futures_util::future::join_all;
use std::time::Duration;
use tokio::time::Instant;

/// An agent of version 0.1 doesn't say which generation it holds, only that it has ignored a write.
/// That is then made again, each time further ahead: past a wrong zone, a wrong year, and anything.
const LEAPS: [u64; 3] = [YEAR / 100, 2 * YEAR, 99 * YEAR];
/// A device tells of a change within a second.
const ANSWER_WAIT: Duration = Duration::from_secs(2);
const LOOK_EVERY: Duration = Duration::from_millis(50);
const AT_ONCE: usize = 32;

#[derive(Default)]
pub(crate) struct Written {
    /// The devices on which any value changed.
    pub changed: Vec<DeviceId>,
    /// Those whose records have little room left.
    pub nearly_full: Vec<DeviceId>,
}

pub(crate) async fn write(
    fleet: &mut LiveFleet,
    devices: &[DeviceId],
    settings: &[Setting],
) -> OpResult<Written> {
    let written = write_ahead(fleet, devices, settings, 0).await?;
    let entry = (!written.changed.is_empty()).then(|| audit_entry(settings).on(&written.changed));
    audit::record(&fleet.bucket, entry).await;
    let is_old =
        |id: &&DeviceId| fleet.watch.online(id).is_some_and(|one| one.extras.held.is_none());
    let mut doubtful: Vec<DeviceId> = devices.iter().filter(is_old).cloned().collect();
    for leap in LEAPS {
        let deadline = Instant::now() + ANSWER_WAIT;
        while !doubtful.is_empty() && Instant::now() < deadline {
            fleet.watch.follow_for(LOOK_EVERY, drop).await;
            doubtful.retain(|id| fleet.watch.online(id).is_some_and(|one| !shows(one, settings)));
        }
        doubtful.retain(|id| fleet.watch.online(id).is_some_and(|one| has_ignored(one, settings)));
        write_ahead(fleet, &doubtful, settings, leap).await?;
    }
    Ok(written)
}

/// A variable's value is left out too, since it may be what should have been a secret.
fn audit_entry(settings: &[Setting]) -> AuditEntry {
    let words = settings.iter().map(|setting| match setting {
        Setting::Label(key, Some(value)) => ("label", format!("{key}={value}")),
        Setting::Label(key, None) => ("label", format!("{key}-")),
        Setting::Variable(name, Some(_)) => ("var set", name.to_string()),
        Setting::Variable(name, None) => ("var unset", name.to_string()),
        Setting::Secret(name, Some(_)) => ("secret set", name.to_string()),
        Setting::Secret(name, None) => ("secret delete", name.to_string()),
        Setting::Drained(true) => ("drain", String::new()),
        Setting::Paused(true) => ("pause", String::new()),
        Setting::Drained(false) | Setting::Paused(false) => ("uncordon", String::new()),
    });
    let (actions, details): (Vec<_>, Vec<_>) = words.unzip();
    AuditEntry::new(actions.first().unwrap_or(&""), details.join(" ").trim())
}

fn recipient(fleet: &LiveFleet, id: &DeviceId, leap: u64) -> Recipient {
    let snapshot = fleet.snapshot();
    let floor = snapshot.next_for_record(id).max((snapshot.clock() + leap).min(snapshot.ceiling));
    let has_read_record = fleet.watch.online(id).is_some_and(|one| one.info.conditions.is_empty());
    Recipient { floor, has_read_record }
}

/// Writes settings of its own to each device, and gives those whose records have little room left. At a
/// failure it gives how many of them it has tried, and has no write under way.
pub(crate) async fn write_each(
    fleet: &LiveFleet,
    all: &[(DeviceId, Vec<Setting>)],
    mut must_stop: impl FnMut() -> bool,
) -> Result<Vec<DeviceId>, (usize, OpError)> {
    let (mut nearly_full, mut tried) = (Vec::new(), 0);
    for some in all.chunks(AT_ONCE) {
        if must_stop() {
            return Err((tried, ErrorKind::Cancelled.because("it was interrupted")));
        }
        tried += some.len();
        let edits = some
            .iter()
            .map(|(id, own)| records::edit(&fleet.bucket, id, own, recipient(fleet, id, 0)));
        for ((id, _), edit) in some.iter().zip(join_all(edits).await) {
            nearly_full
                .extend(edit.map_err(|error| (tried, error))?.is_nearly_full.then(|| id.clone()));
        }
    }
    Ok(nearly_full)
}

pub(crate) fn nearly_full(id: &DeviceId) -> String {
    format!(
        "the record of {id} is near its limit of 32 KiB; unset variables, or keep long values in secrets"
    )
}

async fn write_ahead(
    fleet: &LiveFleet,
    devices: &[DeviceId],
    settings: &[Setting],
    leap: u64,
) -> OpResult<Written> {
    let edits = try_each(devices, |id| {
        records::edit(&fleet.bucket, id, settings, recipient(fleet, id, leap))
    });
    let mut written = Written::default();
    for (id, edit) in devices.iter().zip(edits.await?) {
        written.changed.extend(edit.has_changed.then(|| id.clone()));
        written.nearly_full.extend(edit.is_nearly_full.then(|| id.clone()));
    }
    Ok(written)
}

/// Whether the heartbeat has the value. It tells nothing of variables and secrets.
fn echo(device: &Device, setting: &Setting) -> Option<bool> {
    let info = &device.info;
    match setting {
        Setting::Label(key, value) => Some(info.labels.get(key) == value.as_ref()),
        Setting::Drained(on) => Some(info.cordon.drained == *on),
        Setting::Paused(on) => Some(info.cordon.paused == *on),
        Setting::Variable(..) | Setting::Secret(..) => None,
    }
}

pub(crate) fn shows(device: &Device, settings: &[Setting]) -> bool {
    settings.iter().all(|setting| echo(device, setting) == Some(true))
}

/// `plan-behind` names the settings only if the plan itself is not behind too.
fn has_ignored(device: &Device, settings: &[Setting]) -> bool {
    let mut behind =
        device.info.conditions.iter().filter(|one| one.known_code() == Some(Code::PlanBehind));
    behind.any(|condition| {
        settings.iter().any(|setting| {
            echo(device, setting).map_or(condition.lists(&setting.key()), |has| !has)
        })
    })
}
