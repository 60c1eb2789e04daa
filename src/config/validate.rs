//! The merged document into a [`Config`].

use super::document::{Field, Table};
use super::tunnel::{self, Tunnel};
use super::{Config, DEFAULT_STATE_DIR, Window, endpoint, enroll, hardware_id};
use crate::protocol::labels::{self, Labels, MAX_LABELS};
use crate::protocol::names::DeviceId;
use crate::protocol::permission::Permission;
use crate::protocol::signature::PublicKey;
use crate::sys::gather::Gather;
use crate::sys::text;
use std::path::{Path, PathBuf};
use std::time::Duration;

const SECTIONS: &[&str] =
    &["agent", "credentials", "nats", "labels", "health", "runtime", "tunnel", "trust", "enroll"];

const METERED_HEARTBEAT: Duration = Duration::from_mins(10);

/// Moves the default state folder, for the user unit.
const STATE_VARIABLE: &str = "FLEET_AGENT_STATE_DIR";

/// The keys of each section that has fixed ones.
const KEYS: &[(&str, &[&str])] = &[
    (
        "agent",
        &[
            "device_id",
            "fleet",
            "runtime_enabled",
            "heartbeat_interval",
            "metered",
            "download_limit",
            "state_dir",
            "allow",
            "advertise_address",
        ],
    ),
    ("health", &["listen"]),
    ("runtime", &["socket", "update_window", "trust_clock"]),
    ("tunnel", tunnel::KEYS),
    ("trust", &["root_keys"]),
    ("enroll", enroll::KEYS),
];

pub(super) fn config(root: &Table<'_>, open_files: bool) -> Option<Config> {
    root.refuse_unknown_in(SECTIONS, &[KEYS, &endpoint::KEYS].concat());
    let agent = root.section("agent");
    let device_id = device_id(&agent);
    let labels = labels(&root.section("labels"), device_id.as_ref());
    let nats = endpoint::read(root, open_files);
    let fleet = agent.get("fleet").and_then(|field| field.parse());
    let runtime_enabled = agent.get("runtime_enabled").and_then(|field| field.boolean());
    let intervals = Duration::from_millis(100)..=Duration::from_hours(24);
    let interval = agent.get("heartbeat_interval").and_then(|field| field.duration(intervals));
    let metered = agent.get("metered").and_then(|field| field.boolean()).unwrap_or_default();
    let download_limit = agent.get("download_limit").and_then(|field| field.parse());
    let state_dir = state_dir(&agent);
    let advertise_address = agent.get("advertise_address").and_then(|field| field.parse());
    let allow = agent.get("allow").map(|field| field.list()).unwrap_or_default();
    let allow = allow.iter().filter_map(|word| word.parse::<Permission>()).gather();
    let health_listen = root.section("health").get("listen").and_then(|field| field.parse());
    let runtime = root.section("runtime");
    let runtime_socket = runtime.get("socket").and_then(|field| socket(&field));
    let update_window =
        runtime.get("update_window").map(|field| windows(&field)).unwrap_or_default();
    let trust_clock =
        runtime.get("trust_clock").and_then(|field| field.boolean()).unwrap_or_default();
    let tunnel =
        root.get("tunnel").and_then(|field| Tunnel::read(&field.map(), metered, open_files));
    let root_keys =
        root.section("trust").get("root_keys").map(|field| root_keys(&field)).unwrap_or_default();

    let defaults = Config::new(device_id?, nats?);
    Some(Config {
        fleet: fleet.unwrap_or(defaults.fleet),
        runtime_enabled: runtime_enabled.unwrap_or(defaults.runtime_enabled),
        heartbeat_interval: interval
            .or(metered.then_some(METERED_HEARTBEAT))
            .unwrap_or(defaults.heartbeat_interval),
        metered,
        download_limit,
        state_dir,
        advertise_address,
        allow,
        labels,
        health_listen,
        runtime_socket,
        update_window,
        trust_clock,
        tunnel,
        root_keys,
        ..defaults
    })
}

pub(super) fn state_dir(agent: &Table<'_>) -> PathBuf {
    let given = agent.get("state_dir").and_then(|field| field.path());
    let moved = || std::path::absolute(std::env::var_os(STATE_VARIABLE)?).ok();
    given.or_else(moved).unwrap_or(DEFAULT_STATE_DIR.into())
}

/// An empty list is nearly always a template's unset variable, and would turn the checks off.
pub(super) fn root_keys(field: &Field<'_>) -> Vec<PublicKey> {
    let items = field.list();
    if items.is_empty() {
        field.fail::<()>("give a key, or remove this to obey whoever can write to NATS");
    }
    items.iter().filter_map(Field::parse).collect()
}

/// An empty list could be meant as "never" or as "always".
fn windows(field: &Field<'_>) -> Vec<Window> {
    let items = field.list();
    if items.is_empty() {
        field.fail::<()>("give a window, or remove this to take updates at any time");
    }
    items.iter().filter_map(Field::parse).collect()
}

/// A path, or the URL that podman prints for one.
fn socket(field: &Field<'_>) -> Option<PathBuf> {
    match field.text()?.trim().split_once("://") {
        Some(("unix", path)) if path.starts_with('/') => Some(path.into()),
        Some(_) => field.fail("only a local socket will do, such as \"/run/podman/podman.sock\""),
        None => field.path(),
    }
}

pub(super) fn device_id(agent: &Table<'_>) -> Option<DeviceId> {
    match agent.get("device_id") {
        Some(field) => field.parse(),
        None => hardware_id::derive(Path::new("/")).or_else(|| {
            agent.fail(
                "agent.device_id is missing, and this machine has no board serial, network card \
                 or machine-id to make one from; add device_id = \"…\" under [agent]",
            )
        }),
    }
}

fn labels(table: &Table<'_>, device_id: Option<&DeviceId>) -> Labels {
    if table.entries().count() > MAX_LABELS {
        return table.fail(format_args!("more than {MAX_LABELS} labels")).unwrap_or_default();
    }
    let labels = table.entries().filter_map(|(key, field)| {
        let value = field.text()?;
        field.check(labels::check_key(key).and_then(|()| labels::check_value(value)))?;
        if key == labels::DEVICE_ID && device_id.is_some_and(|id| id.as_str() != value) {
            let value = text::quote(value);
            return field.fail(format_args!("{value} is not this device's id; remove the label"));
        }
        Some((key.to_owned(), value.to_owned()))
    });
    labels.gather()
}
