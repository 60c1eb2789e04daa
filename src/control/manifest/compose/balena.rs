//! balena's `io.balena.features.*` labels, which stand for mounts of the host.

use super::Project;
use crate::config::document::Field;
use crate::control::manifest::fields;
use crate::control::manifest::folders::Feature;
use crate::protocol::names::ContainerName;

const PREFIXES: [&str; 2] = ["io.balena.", "io.resin."];
const FEATURES: [(&str, &[&str]); 6] = [
    ("dbus", &["/run/dbus:/host/run/dbus"]),
    ("firmware", &["/lib/firmware:/lib/firmware"]),
    (
        "journal-logs",
        &[
            "/var/log/journal:/var/log/journal:ro",
            "/run/log/journal:/run/log/journal:ro",
            "/etc/machine-id:/etc/machine-id:ro",
        ],
    ),
    ("kernel-modules", &["/lib/modules:/lib/modules"]),
    ("procfs", &["/proc:/proc"]),
    ("sysfs", &["/sys:/sys"]),
];

fn advice(label: &str) -> &'static str {
    match label {
        "features.balena-socket" => "mount /run/podman/podman.sock instead",
        "features.supervisor-api" | "features.balena-api" => "there is no balena API",
        "features.gpu" => "write gpus: all instead",
        "update.strategy" | "update.handover-timeout" => "an update downloads, and then replaces",
        _ => "it has no counterpart",
    }
}

pub(super) fn read(project: &mut Project<'_, '_>, container: &ContainerName, labels: &Field<'_>) {
    for (label, value, at) in fields::pairs(labels, &['=']) {
        let Some(own) = PREFIXES.iter().find_map(|prefix| label.strip_prefix(prefix)) else {
            continue;
        };
        let value = value.unwrap_or_default().to_lowercase();
        match own.strip_prefix("features.").map(|name| FEATURES.iter().find(|one| one.0 == name)) {
            Some(_) if !matches!(value.as_str(), "1" | "true" | "on") => {}
            Some(Some((_, mounts))) => project.folders.features.push(Feature {
                container: container.clone(),
                mounts: mounts.iter().filter_map(|mount| mount.parse().ok()).collect(),
                place: at.node.place.clone(),
                label,
            }),
            _ => project.note(&at, format!("{label} does nothing here; {}", advice(own))),
        }
    }
}
