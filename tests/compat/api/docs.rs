//! A crate's rustdoc JSON, and the paths by which a user can name what it mentions.

use serde_json::Value;

/// rustdoc gives another crate's item by where it is defined, which is often a private module. Most
/// are exported at their crate's root. For the rest, the first prefix that fits gives the module.
const EXPORTED_AT: &[(&str, &str)] = &[
    ("clap_builder", "clap"),
    ("futures_core::future", "futures_util::future"),
    ("http", "hyper"),
    ("hyper::body", "hyper::body"),
    ("nkeys::error", "nkeys::error"),
    ("prometheus_client::metrics::counter", "prometheus_client::metrics::counter"),
    ("prometheus_client::metrics::gauge", "prometheus_client::metrics::gauge"),
    ("prometheus_client::registry", "prometheus_client::registry"),
    ("rustls::crypto::signer", "rustls::sign"),
    ("rustls::crypto", "rustls::crypto"),
    ("rustls_pki_types", "rustls::pki_types"),
    ("serde_core::de", "serde::de"),
    ("serde_core", "serde"),
    ("serde_json::raw", "serde_json::value"),
    ("tokio::io", "tokio::io"),
    ("tokio::net", "tokio::net"),
    ("tokio::sync::mpsc", "tokio::sync::mpsc"),
    ("tokio::sync::watch", "tokio::sync::watch"),
    ("tokio::time", "tokio::time"),
];

pub struct Docs {
    json: Value,
    /// Each public path, under the crate's name `api`, with its item's id. An item may have several.
    pub paths: Vec<(String, Value)>,
}

impl Docs {
    pub fn new(json: Value) -> Self {
        let mut docs = Self { json, paths: Vec::new() };
        docs.paths = docs.paths_under("api", &docs.json["root"]);
        docs
    }

    fn paths_under(&self, prefix: &str, module: &Value) -> Vec<(String, Value)> {
        let mut paths = Vec::new();
        for child in self.items(&self.item(module)["inner"]["module"]["items"]) {
            let export = child["inner"].get("use").unwrap_or(child);
            assert_ne!(export["is_glob"], true, "{prefix} has a glob export, which is not handled");
            let path = format!("{prefix}::{}", text(&export["name"]));
            paths.extend(self.paths_under(&path, &export["id"]));
            paths.push((path, export["id"].clone()));
        }
        paths
    }

    /// Null for a private item, or another crate's.
    pub fn item(&self, id: &Value) -> &Value {
        &self.json["index"][id.to_string()]
    }

    pub fn items<'a>(&'a self, ids: &'a Value) -> impl Iterator<Item = &'a Value> {
        list(ids).iter().map(|id| self.item(id))
    }

    /// The crate's `impl` blocks and auto traits, without what follows from a blanket `impl`.
    pub fn impls(&self) -> impl Iterator<Item = &Value> {
        let items = self.json["index"].as_object().unwrap().values();
        let own = items.filter(|item| item["crate_id"] == 0);
        own.filter_map(|item| item["inner"].get("impl")).filter(|it| it["blanket_impl"].is_null())
    }

    /// None for an item of the crate that has no public path.
    pub fn path_of(&self, id: &Value) -> Option<String> {
        let summary = &self.json["paths"][id.to_string()];
        if summary.is_null() || summary["crate_id"] == 0 {
            return self.paths.iter().find(|(_, its)| its == id).map(|(path, _)| path.clone());
        }
        let parts = Vec::from_iter(list(&summary["path"]).iter().map(text));
        let name = parts.last().unwrap();
        if ["core", "alloc", "std"].contains(&parts[0]) {
            return Some(format!("std::{}::{name}", parts[1]));
        }
        let defined = parts.join("::");
        let moved = EXPORTED_AT.iter().find(|(at, _)| defined.starts_with(&format!("{at}::")));
        Some(format!("{}::{name}", moved.map_or(parts[0], |(_, module)| module)))
    }
}

/// The variant and content of one of rustdoc's enums.
pub fn variant(value: &Value) -> (&str, &Value) {
    match value.as_object().and_then(|object| object.iter().next()) {
        Some((name, content)) => (name, content),
        None => (text(value), &Value::Null),
    }
}

pub fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

#[track_caller]
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("rustdoc's format has changed: {value} is not text"))
}
