//! A container's limits and `advanced` settings, as parts of podman's request to create it. Pure.

use super::naming::Owner;
use crate::agent::runtime::Instance;
use crate::agent::runtime::facts::Setup;
use crate::protocol::spec::advanced::{self, Advanced};
use serde_json::{Value, json};

const CPU_PERIOD_MICROS: u64 = 100_000;

/// Those that podman takes as they are, with its names for them.
const PLAIN: [(&str, &str); 5] = [
    ("oom_score_adj", "oom_score_adj"),
    ("annotations", "annotations"),
    ("cgroup_parent", "cgroup_parent"),
    ("dns_search", "dns_search"),
    ("dns_opt", "dns_option"),
];
const NAMESPACES: [(&str, &str); 5] = [
    ("network_mode", "netns"),
    ("pid", "pidns"),
    ("ipc", "ipcns"),
    ("uts", "utsns"),
    ("cgroup", "cgroupns"),
];
/// Limits by device, with podman's names for the table and for the number.
const BY_DEVICE: [(&str, &str, &str); 5] = [
    ("weight_device", "weightDevice", "weight"),
    ("device_read_bps", "throttleReadBpsDevice", "rate"),
    ("device_write_bps", "throttleWriteBpsDevice", "rate"),
    ("device_read_iops", "throttleReadIOPSDevice", "rate"),
    ("device_write_iops", "throttleWriteIOPSDevice", "rate"),
];

fn push(list: &mut Value, item: Value) {
    match list {
        Value::Array(items) => items.push(item),
        _ => *list = Value::Array(vec![item]),
    }
}

pub(super) fn add(body: &mut Value, owner: &Owner, instance: &Instance, setup: &Setup) {
    let one = &instance.shape.container;
    limits(body, instance, setup);
    for (key, theirs) in PLAIN.into_iter().filter(|(key, _)| one.advanced.has(key)) {
        body[theirs] = one.advanced.get(key).clone();
    }
    for (key, theirs) in NAMESPACES {
        if let Some(sibling) = one.joined(key) {
            let name = owner.sibling(&instance.id.deployment, sibling);
            body[theirs] = json!({ "nsmode": "container", "value": name });
        } else if let Some(mode) = one.advanced.text(key) {
            body[theirs] = json!({ "nsmode": mode });
        }
    }
    security(body, &one.advanced);
}

fn security(body: &mut Value, given: &Advanced) {
    for name in given.list("cdi_devices") {
        push(&mut body["devices"], json!({ "path": name }));
    }
    for (kind, [major, minor], access) in
        given.list("device_cgroup_rules").filter_map(advanced::device_rule)
    {
        let rule = json!({ "allow": true, "type": kind, "major": major, "minor": minor, "access": access });
        push(&mut body["device_cgroup_rule"], rule);
    }
    for (kind, value) in given.list("security_opt").filter_map(|option| option.split_once('=')) {
        match kind {
            "apparmor" => body["apparmor_profile"] = value.into(),
            "seccomp" => body["seccomp_profile_path"] = value.into(),
            "label" => push(&mut body["selinux_opts"], value.into()),
            _ => push(&mut body["unmask"], "ALL".into()),
        }
    }
}

/// Without those whose cgroup controller is off.
fn limits(body: &mut Value, instance: &Instance, setup: &Setup) {
    let one = &instance.shape.container;
    let given = |key| one.advanced.get(key).clone();
    let period = one.advanced.get("cpu_period").as_u64();
    let period = period.or(one.cpus.map(|_| CPU_PERIOD_MICROS));
    let quota =
        one.cpus.zip(period).map(|(cpus, period)| u64::from(cpus.thousandths) * period / 1000);
    for (controller, group, name, value) in [
        ("memory", "memory", "limit", one.memory.map(|size| size.0).into()),
        ("memory", "memory", "reservation", given("mem_reservation")),
        ("memory", "memory", "swap", given("memswap_limit")),
        ("cpu", "cpu", "quota", quota.map_or(given("cpu_quota"), Into::into)),
        ("cpu", "cpu", "period", period.into()),
        ("cpu", "cpu", "shares", given("cpu_shares")),
        ("cpuset", "cpu", "cpus", given("cpuset")),
        ("pids", "pids", "limit", one.pids.into()),
        ("io", "blockIO", "weight", given("blkio_weight")),
    ] {
        if !value.is_null() && !setup.unlimited.contains(controller) {
            body["resource_limits"][group][name] = value;
        }
    }
    for (key, table, name) in BY_DEVICE.into_iter().filter(|_| !setup.unlimited.contains("io")) {
        for (path, count) in one.advanced.table(key) {
            body[table][path][name] = count.as_str().and_then(|n| n.parse::<u64>().ok()).into();
        }
    }
}
