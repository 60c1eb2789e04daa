//! The settings of a fleet's streams.

use crate::protocol::names::{DeviceId, FleetName};
use crate::protocol::subjects::Report;
use crate::protocol::{MAX_REPORT_BYTES, audit, delivery, kept_logs, keys, scope};
use serde_json::{Value, json};
use std::time::Duration;

/// JetStream reserves this much storage for the bucket, and as much for the events, in a fleet of up to
/// [`DEVICES_AT_FIRST`].
pub(super) const MAX_STREAM_BYTES: u64 = 256 << 20;
const DEVICES_AT_FIRST: u64 = 30_000;

pub(crate) const HEARTBEATS_PER_DEVICE: u32 = 4;
pub(crate) const EVENTS_PER_DEVICE: u32 = 200;
pub(crate) const EVENTS_KEPT_FOR: Duration = Duration::from_hours(7 * 24);

const DEPLOYER_BYTES: u64 = 32 << 20;
const LOG_BYTES: u64 = 1 << 30;
const LOG_MESSAGES_PER_DEVICE: u32 = 4096;
const AUDIT_KEPT_FOR: Duration = Duration::from_hours(90 * 24);
const AUDIT_ENTRIES_PER_WRITER: u32 = 20_000;
const MAX_AUDIT_ENTRY_BYTES: u32 = 4096;

/// For the bucket, and for the events. It doubles whenever the fleet does.
pub(super) fn limit_for(devices: u64) -> u64 {
    MAX_STREAM_BYTES * devices.div_ceil(DEVICES_AT_FIRST).next_power_of_two()
}

/// In the order in which they are made.
pub(super) fn all(fleet: &FleetName, replicas: u8) -> [Value; 4] {
    let reports = |report: Report, per_device: u32, max_age: Duration, max_bytes: i64| {
        json!({
            "name": report.stream(fleet),
            "subjects": [report.wildcard(fleet)],
            "storage": "file",
            "num_replicas": replicas,
            "discard": "old",
            "max_msgs_per_subject": per_device,
            "max_age": max_age.as_nanos() as u64,
            "max_bytes": max_bytes,
            "max_msg_size": MAX_REPORT_BYTES,
            // An acknowledgement goes wherever the publisher asks, and a rollup header erases
            // other devices' messages.
            "no_ack": true,
            "allow_rollup_hdrs": false,
        })
    };
    [
        bucket(fleet, replicas),
        audit(fleet, replicas),
        reports(Report::Event, EVENTS_PER_DEVICE, EVENTS_KEPT_FOR, MAX_STREAM_BYTES as i64),
        // Each device's share is bounded. A limit on the whole would evict those that are offline.
        reports(Report::Info, HEARTBEATS_PER_DEVICE, Duration::ZERO, -1),
    ]
}

pub(super) fn bucket(fleet: &FleetName, replicas: u8) -> Value {
    let all = keys::subject(fleet, ">");
    json!({
        "name": keys::stream(fleet),
        "subjects": [all],
        "storage": "file",
        "num_replicas": replicas,
        "max_msgs_per_subject": 1,
        "max_bytes": MAX_STREAM_BYTES,
        // A full bucket refuses a write, rather than forgetting a spec.
        "discard": "new",
        "allow_direct": true,
        "allow_rollup_hdrs": false,
        // NATS 2.9 can't add this later.
        "republish": { "src": all, "dest": keys::republished(fleet, ">") },
    })
}

/// A deployer's own bucket. Filling it, or writing nonsense to it, harms nobody else.
pub(super) fn deployer(fleet: &FleetName, name: &DeviceId, replicas: u8) -> Value {
    let plan = scope::key(name, "plan");
    let mut config = bucket(fleet, replicas);
    config["name"] = scope::stream(fleet, name).into();
    config["subjects"] =
        json!(scope::PARTS.map(|part| scope::subject(fleet, &scope::key(name, part))));
    config["max_bytes"] = DEPLOYER_BYTES.into();
    config["republish"] = json!({ "src": scope::subject(fleet, &plan), "dest": keys::republished(fleet, &plan), "headers_only": true });
    config
}

pub(crate) fn audit_name(fleet: &FleetName) -> String {
    format!("FLEET_AUDIT_{fleet}")
}

/// Only age removes an entry. A writer who has used up their share is refused, and evicts nothing.
pub(super) fn audit(fleet: &FleetName, replicas: u8) -> Value {
    json!({
        "name": audit_name(fleet),
        "subjects": [audit::subject(fleet, ">")],
        "storage": "file",
        "num_replicas": replicas,
        "max_age": AUDIT_KEPT_FOR.as_nanos() as u64,
        "max_msgs_per_subject": AUDIT_ENTRIES_PER_WRITER,
        "max_msg_size": MAX_AUDIT_ENTRY_BYTES,
        "discard": "new",
        "discard_new_per_subject": true,
        "deny_delete": true,
        "deny_purge": true,
        "allow_rollup_hdrs": false,
    })
}

/// Made with the first image.
pub(super) fn images(fleet: &FleetName, replicas: u8, max_bytes: u64) -> Value {
    json!({
        "name": delivery::stream(fleet),
        "subjects": [delivery::subject(fleet, ">")],
        "storage": "file",
        "num_replicas": replicas,
        "max_msgs_per_subject": 1,
        "max_bytes": max_bytes,
        "discard": "new",
        "allow_direct": true,
        "allow_rollup_hdrs": false,
    })
}

/// Made with the first deployment that has `keep_logs`. A device's new lines push out only its own old
/// ones, and a full stream refuses them.
pub(super) fn logs(fleet: &FleetName, replicas: u8) -> Value {
    json!({
        "name": kept_logs::stream(fleet), "subjects": [kept_logs::subject(fleet, "*")], "storage": "file", "num_replicas": replicas,
        "max_age": EVENTS_KEPT_FOR.as_nanos() as u64, "max_msgs_per_subject": LOG_MESSAGES_PER_DEVICE,
        "max_msg_size": kept_logs::MAX_BYTES, "max_bytes": LOG_BYTES, "discard": "new", "allow_rollup_hdrs": false,
    })
}
