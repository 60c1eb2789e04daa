//! A manifest as JSON, which is what a patch applies to.

use super::{Deployment, Manifest, Options, native};
use crate::config::document::{self, Node, Place, Problems};
use serde_json::{Value, json};
use std::path::Path;

pub fn to_json(Deployment { name, selector, spec, policy }: &Deployment) -> Value {
    let mut manifest = json!(spec);
    if spec.is_delivered() {
        manifest["delivery"] = json!("fleet");
        for (name, one) in &spec.containers {
            manifest["containers"][name.as_str()]["image"] = json!(one.image.to_string());
        }
    }
    manifest["name"] = json!(name);
    manifest["selector"] = json!(selector);
    if !policy.waves.is_empty() {
        manifest["rollout"] = json!(policy);
    }
    if let Value::Object(keys) = &mut manifest {
        keys.remove("v");
    }
    manifest
}

fn node(value: &Value, place: &Place) -> Node {
    let value = match value {
        Value::Null => document::Value::Null,
        Value::String(text) => document::Value::Scalar(text.clone()),
        Value::Array(items) => {
            document::Value::List(items.iter().map(|item| node(item, place)).collect())
        }
        Value::Object(keys) => document::Value::Table(
            keys.iter().map(|(key, value)| (key.clone(), node(value, place))).collect(),
        ),
        other => document::Value::Scalar(other.to_string()),
    };
    Node { value, place: place.clone() }
}

/// Checked as a file would be. `origin` names it in messages. It reads no file of this machine,
/// since the JSON may come from a program.
pub fn from_json(manifest: &Value, origin: &str) -> Result<Manifest, Problems> {
    let place = Place::whole(Path::new(origin));
    let containers = manifest["containers"].as_object().into_iter().flat_map(|all| all.values());
    let tables = containers.flat_map(|one| [&one["files"], &one["advanced"]["seeds"]]);
    let mut files =
        tables.chain([&manifest["host"]["files"]]).filter_map(Value::as_object).flatten();
    if let Some((path, _)) =
        files.find(|(_, file)| !file.is_object() || file.get("source").is_some())
    {
        return Err(place
            .problem(format!("give the content of {path} as {{\"text\": \"…\"}}"))
            .into());
    }
    native::read(node(manifest, &place), None, &Options::default())
}
