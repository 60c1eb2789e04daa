//! Picks the generation of a write: above all that is stored or that devices hold, and no lower than
//! the server's time in milliseconds. An operator's clock has no say. Pure.

use super::snapshot::FleetSnapshot;
use super::view::Device;
use crate::protocol::names::{DeploymentName, DeviceId};
use crate::protocol::plan::Entry;
use crate::protocol::signature::Trust;
pub(crate) use crate::protocol::stored::YEAR;
use crate::protocol::stored::next_generation;
use crate::sys::clock;

/// The start of 2026. A server that says an earlier time has none.
const EARLIEST: u64 = 1_767_225_600_000;
/// How far ahead a single device can take the fleet.
const LONE_LEAD: u64 = 10 * YEAR;

/// Devices refuse what is a century past the list of keys. The year that this leaves is 30 billion writes.
pub(crate) fn ceiling(trust: Option<&Trust>) -> u64 {
    trust.map_or(EARLIEST + 999 * YEAR, |trust| trust.generation.saturating_add(99 * YEAR))
}

impl FleetSnapshot<'_> {
    pub(crate) fn clock(self) -> u64 {
        clock::unix_millis(self.now).max(EARLIEST).min(self.ceiling)
    }

    /// The highest generation that devices claim, as far as it can be believed. One that is years
    /// ahead needs most devices behind it, so that a liar can't use the numbers up. The limit for a
    /// lone one moves on with time, and so stays above whatever a liar has made us write.
    fn believed(self, claim: impl Fn(&Device) -> u64) -> u64 {
        let mut claims: Vec<u64> = self.view.devices().map(claim).collect();
        // Writes go on from the ceiling, one at a time.
        claims.retain(|claim| *claim <= self.ceiling.saturating_add(YEAR / 2));
        let limit = self.clock() + LONE_LEAD;
        let lone = claims.iter().copied().filter(|claim| *claim <= limit).max().unwrap_or(0);
        let minority = self.view.devices().count() / 2;
        match minority < claims.len() {
            true => lone.max(*claims.select_nth_unstable_by(minority, |a, b| b.cmp(a)).1),
            false => lone,
        }
    }

    /// The highest generation of a deployment on any device. After the server was wiped or
    /// restored, devices ignore a write that doesn't exceed it.
    pub(crate) fn generation_on_devices(self, name: &DeploymentName) -> u64 {
        self.believed(|device| {
            let workload = device.info.workloads.iter().find(|one| one.name == *name);
            workload.map_or(0, |one| one.generation)
        })
    }

    /// Whether some device has a later version than `entry`, as after a restore of an old backup.
    pub(crate) fn is_behind_devices(self, name: &DeploymentName, entry: &Entry) -> bool {
        self.generation_on_devices(name) > entry.revision()
    }

    /// For an entry, a tombstone or a secret. A device's plan is as new as any tombstone that it holds.
    pub(crate) fn next_for_plan(self, stored: u64) -> u64 {
        next_generation(
            stored.max(self.believed(|device| device.info.plan_generation)),
            self.clock(),
        )
    }

    /// For the list of keys, or of upgrades.
    pub(crate) fn next_for_list(self, stored: u64) -> u64 {
        next_generation(
            stored.max(self.believed(|device| device.extras.held.unwrap_or(0))),
            self.clock(),
        )
    }

    /// The least for a device's record. A device that lies here harms only itself.
    pub(crate) fn next_for_record(self, id: &DeviceId) -> u64 {
        let held = self.view.device(id).and_then(|device| device.extras.held);
        let held = held.filter(|held| *held <= self.ceiling.saturating_add(YEAR / 2));
        next_generation(held.unwrap_or(0), self.clock())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::control::state::fixture::TestFleet;
    use serde_json::json;

    fn next(claims: &[u64]) -> u64 {
        let mut fleet = TestFleet::new();
        for (id, claim) in claims.iter().enumerate() {
            fleet.hear(&format!("d{id}"), json!({ "plan_generation": claim }));
        }
        let ceiling = ceiling(Some(&Trust { generation: EARLIEST, ..Trust::default() }));
        FleetSnapshot { ceiling, ..fleet.snapshot() }.next_for_plan(10)
    }

    #[test]
    fn a_write_rises_above_any_device_but_only_most_devices_can_take_it_far_ahead() {
        let [near, far, beyond] = [1, 70, 100].map(|years| EARLIEST + years * YEAR);
        assert_eq!(next(&[]), EARLIEST, "the server says 1970");
        assert_eq!(next(&[0, 0, near]), near + 1);
        assert_eq!(next(&[near, near, far]), near + 1);
        assert_eq!(next(&[near, far]), near + 1);
        assert_eq!(next(&[0, far, far]), far + 1);
        assert_eq!(next(&[beyond, u64::MAX, near]), near + 1);
        assert_eq!(next(&[u64::MAX]), EARLIEST);
    }
}
