//! Puts an image's own `HEALTHCHECK` into the spec, for a container that asks for it. A device can read
//! it too, but podman shows none in an OCI image, and each delivered image is one.

use super::pin::{PLATFORMS, Search};
use super::work::{Shipment, blocking};
use crate::control::deployment::resolve::Pinning;
use crate::control::manifest::Manifest;
use crate::control::state::live::LiveFleet;
use crate::protocol::spec::advanced::texts;
use crate::protocol::spec::{Container, Health, Span};
use serde_json::Value;
use std::time::Duration;

/// An image that can't be read here is left to the device.
pub(crate) async fn adopt_checks(
    fleet: &LiveFleet,
    manifests: &mut [Manifest],
    shipment: &Shipment,
    pinning: &Pinning,
) {
    let all = manifests.iter_mut().flat_map(|one| one.deployment.spec.containers.values_mut());
    for one in all.filter(|one| one.advanced.has("image_health")) {
        let config = config(fleet, one, shipment, pinning).await.unwrap_or_default();
        let config: Value = serde_json::from_str(&config).unwrap_or_default();
        if one.health.as_mut().is_some_and(|health| adopt(health, &config["config"]["Healthcheck"]))
        {
            one.advanced.0.remove("image_health");
        }
    }
}

async fn config(
    fleet: &LiveFleet,
    one: &Container,
    shipment: &Shipment,
    pinning: &Pinning,
) -> Option<String> {
    if let Some(build) = one.image.builds().iter().find_map(|(_, id)| shipment.builds.get(id)) {
        return Some(build.config.clone());
    } else if pinning.off || one.image.is_local() {
        return None;
    }
    let search =
        Search::registry(fleet, one, pinning, PLATFORMS.map(String::from).into()).await.ok()?;
    let (_, build) = blocking(move || search.run()).await.ok()?.builds.into_iter().next()?;
    Some(build.config)
}

/// Tells whether there was a check.
fn adopt(health: &mut Health, check: &Value) -> bool {
    health.exec = match Vec::from_iter(texts(&check["Test"]))[..] {
        ["CMD", ref command @ ..] => command.iter().map(|word| (*word).into()).collect(),
        ["CMD-SHELL", line] => ["/bin/sh", "-c", line].map(String::from).into(),
        _ => Vec::new(),
    };
    for (ours, key) in [(&mut health.start_period, "StartPeriod"), (&mut health.timeout, "Timeout")]
    {
        let theirs =
            Duration::from_nanos(check[key].as_u64().unwrap_or(0)).min(Duration::from_hours(24));
        if theirs > Span::or(*ours, 0) {
            *ours = Some(Span(theirs));
        }
    }
    !health.exec.is_empty()
}
