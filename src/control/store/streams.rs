//! The settings of a fleet's streams.

use crate::protocol::names::FleetName;
use crate::protocol::subjects::Report;
use crate::protocol::{MAX_REPORT_BYTES, delivery, keys};
use serde_json::{Value, json};
use std::time::Duration;

/// JetStream reserves this much storage for the bucket, and as much for the events.
pub(super) const MAX_STREAM_BYTES: u64 = 256 << 20;

pub(crate) const EVENTS_PER_DEVICE: u32 = 200;
pub(crate) const EVENTS_KEPT_FOR: Duration = Duration::from_hours(7 * 24);

/// In the order in which they are made.
pub(super) fn all(fleet: &FleetName, replicas: u8) -> [Value; 3] {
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
        reports(Report::Event, EVENTS_PER_DEVICE, EVENTS_KEPT_FOR, MAX_STREAM_BYTES as i64),
        // Each device's share is bounded. A limit on the whole would evict those that are offline.
        reports(Report::Info, 4, Duration::ZERO, -1),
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
