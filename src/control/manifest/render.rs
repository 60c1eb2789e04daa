//! A deployment as a manifest that reads back the same.

use super::Deployment;
use crate::protocol::spec::{Container, Host, Service};
use serde_json::Value;
use std::fmt::Write;
use toml_writer::{ToTomlKey, ToTomlValue};

/// A longer table gets a section, so that a diff shows the one entry that changed.
const MAX_INLINE_BYTES: usize = 70;

pub fn render(deployment: &Deployment) -> String {
    let Deployment { name, selector, policy, .. } = deployment;
    let spec = super::json::to_json(deployment);
    let mut out =
        format!("name = \"{name}\"\nselector = {}\n", selector.to_string().to_toml_value());
    spec.get("probation").into_iter().for_each(|span| line(&mut out, "probation", span));
    spec.get("delivery").into_iter().for_each(|way| line(&mut out, "delivery", way));
    spec.get("keep_logs").into_iter().for_each(|kept| line(&mut out, "keep_logs", kept));
    // A name need not change with its image, so these are what a diff shows.
    for (name, container) in &deployment.spec.containers {
        for (platform, id) in container.image.builds() {
            let _ = writeln!(out, "# {name} on {}: {id:.12}", crate::sys::text::escape(platform));
        }
    }
    if !policy.waves.is_empty() {
        section(&mut out, "rollout", entries(&serde_json::to_value(policy).unwrap_or_default()));
    }
    if let Some(host) = spec.get("host") {
        let known = Host::KEYS.iter().filter_map(|key| Some((*key, host.get(key)?)));
        section(&mut out, "host", known.collect());
    }
    for (name, container) in entries(&spec["containers"]) {
        let path = format!("containers.{}", name.to_toml_key());
        let known = Container::KEYS.iter().filter_map(|key| Some((*key, container.get(key)?)));
        section(&mut out, &path, known.collect());
    }
    for (name, network) in entries(&spec["networks"]) {
        section(&mut out, &format!("networks.{}", name.to_toml_key()), entries(network));
    }
    for (name, service) in entries(&spec["services"]) {
        let known = Service::KEYS.iter().filter_map(|key| Some((*key, service.get(key)?)));
        section(&mut out, &format!("services.{}", name.to_toml_key()), known.collect());
    }
    out
}

fn entries(table: &Value) -> Vec<(&str, &Value)> {
    table.as_object().into_iter().flatten().map(|(key, value)| (key.as_str(), value)).collect()
}

fn section(out: &mut String, path: &str, all: Vec<(&str, &Value)>) {
    let is_long = |value: &Value| value.is_object() && inline(value).len() > MAX_INLINE_BYTES;
    let (long, short): (Vec<_>, Vec<_>) = all.into_iter().partition(|(_, value)| is_long(value));
    if !short.is_empty() || long.is_empty() {
        let _ = writeln!(out, "\n[{path}]");
    }
    short.into_iter().for_each(|(key, value)| line(out, key, value));
    for (key, value) in long {
        section(out, &format!("{path}.{}", key.to_toml_key()), entries(value));
    }
}

fn line(out: &mut String, key: &str, value: &Value) {
    let _ = writeln!(out, "{} = {}", key.to_toml_key(), inline(value));
}

fn inline(value: &Value) -> String {
    match value {
        Value::String(text) => string(text),
        Value::Array(items) => {
            format!("[{}]", items.iter().map(inline).collect::<Vec<_>>().join(", "))
        }
        Value::Object(table) if table.is_empty() => "{}".into(),
        Value::Object(table) => {
            let pairs = table
                .iter()
                .map(|(key, value)| format!("{} = {}", key.to_toml_key(), inline(value)));
            format!("{{ {} }}", pairs.collect::<Vec<_>>().join(", "))
        }
        other => other.to_string(),
    }
}

/// With nothing unprintable but line ends, so that it reaches a terminal or a pipe unchanged.
fn string(text: &str) -> String {
    let quotes = if text.contains('\n') { "\"\"\"" } else { "\"" };
    let mut out = format!("{quotes}{}", if text.contains('\n') { "\n" } else { "" });
    for c in text.chars() {
        let _ = match c {
            '"' | '\\' => write!(out, "\\{c}"),
            '\t' => write!(out, "\\t"),
            '\r' => write!(out, "\\r"),
            _ if c != '\n' && crate::sys::text::is_unprintable(c) => {
                write!(out, "\\u{:04X}", u32::from(c))
            }
            _ => write!(out, "{c}"),
        };
    }
    out + quotes
}
