//! Puts an image's own `HEALTHCHECK` into the spec, for a container that asks for it. A device can read
//! it too, but podman shows none in an OCI image, and each delivered image is one.

use super::pin::{PLATFORMS, Search};
use super::work::{Shipment, blocking};
use crate::control::deployment::resolve::Pinning;
use crate::control::manifest::{Manifest, shell};
use crate::control::state::live::LiveFleet;
use crate::protocol::spec::advanced::texts;
use crate::protocol::spec::{Container, Health, Span};
use serde_json::Value;
use std::time::Duration;

const SHORTEST: Duration = Duration::from_millis(100);
const LONGEST: Duration = Duration::from_hours(24);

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
        ["CMD-SHELL", line] => shell(line),
        _ => Vec::new(),
    };
    if health.exec.is_empty() {
        return false;
    }
    let span = |key, seconds| {
        let theirs = check[key].as_u64().filter(|nanos| *nanos > 0).map(Duration::from_nanos);
        theirs.unwrap_or(Duration::from_secs(seconds)).min(LONGEST)
    };
    for (ours, key) in [(&mut health.interval, "Interval"), (&mut health.timeout, "Timeout")] {
        ours.get_or_insert(Span(span(key, 30).max(SHORTEST)));
    }
    let retries = check["Retries"].as_u64().and_then(|count| count.try_into().ok());
    health.retries = health.retries.or(retries.filter(|count| *count > 0));
    // Docker gives a starting container its retries on top of the start period.
    let start =
        span("StartPeriod", 0) + health.interval().saturating_mul(health.retries()).min(LONGEST);
    health.start_period = Some(Span(start.max(Span::or(health.start_period, 0))));
    true
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn the_files_timings_win_over_the_images() {
        let second = 1_000_000_000u64;
        let check = json!({ "Test": ["CMD", "a"], "Interval": 2 * second, "Timeout": second, "StartPeriod": 600 * second, "Retries": 9 });
        let mut health = Health { timeout: "7s".parse().ok(), ..Health::default() };
        assert!(!adopt(&mut health, &json!({ "Test": ["NONE"] })));
        assert!(adopt(&mut health, &check));
        let expected = json!({ "exec": ["a"], "interval": "2s", "timeout": "7s", "retries": 9, "start_period": "10m 18s" });
        assert_eq!(json!(health), expected);
    }
}
