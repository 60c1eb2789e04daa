//! What a device does beyond running containers: its host, jobs, update locks and kept logs.

mod habits;
mod host;
mod jobs;
mod locks;
mod logs;

use crate::harness::*;
use serde_json::{Value, json};

/// Waits until a device's `name` is in `state`, and gives its reason.
#[track_caller]
fn wait_state(site: &Site, id: &str, name: &str, state: &str) -> String {
    let find = |device: &Value| {
        device["workloads"]
            .as_array()?
            .iter()
            .find(|one| one["name"] == name && one["state"] == state)
            .cloned()
    };
    let device =
        site.wait_device(id, &format!("{name} to be {state}"), |device| find(device).is_some());
    find(&device).unwrap()["reason"].as_str().unwrap_or_default().into()
}

#[track_caller]
fn apply(site: &Site, manifest: &str, flags: &[&str]) -> Outcome {
    site.ctl(&[&["apply", "-f", &site.dir.write("app.toml", manifest)], flags].concat())
}
