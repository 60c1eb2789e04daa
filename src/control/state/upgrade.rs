//! Which devices take part in an upgrade of the agent, and how far each has got. Pure.

use super::snapshot::{FleetSnapshot, Member};
use super::status::{DeploymentState, DeploymentStatus, Phase};
use crate::protocol::condition::Code;
use crate::protocol::labels::ARCH;
use crate::protocol::names::DeviceId;
use crate::protocol::permission::Permission;
use crate::protocol::upgrade::{Upgrade, UpgradeState};
use std::collections::BTreeSet;

/// Why a device that the selector picks takes no part.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum SkipReason {
    Current,
    Newer,
    NotAllowed,
    Paused,
    NoPackage(String),
}

pub fn skip_reason(member: &Member<'_>, order: &Upgrade) -> Option<SkipReason> {
    let info = &member.device.info;
    if info.upgrade.as_ref().is_some_and(|status| status.order == order.course.id) {
        None
    } else if info.agent_version == order.version {
        Some(SkipReason::Current)
    } else if order.spares(&info.agent_version) {
        Some(SkipReason::Newer)
    } else if !member.allows(Permission::Upgrade) {
        Some(SkipReason::NotAllowed)
    } else if member.cordon.paused {
        Some(SkipReason::Paused)
    } else {
        let is_32_bit = info.labels.get(ARCH).is_some_and(|arch| arch == "arm" || arch == "386");
        order
            .release(&info.inventory.arch, is_32_bit)
            .is_none()
            .then(|| SkipReason::NoPackage(info.inventory.arch.clone()))
    }
}

/// The devices that take part. One in `reached` still does once it runs the new version, even if
/// that version says nothing of the order.
pub(crate) fn members<'a>(
    fleet: FleetSnapshot<'a>,
    order: &Upgrade,
    reached: &BTreeSet<DeviceId>,
) -> Vec<Member<'a>> {
    let takes_part = |member: &Member<'_>| match skip_reason(member, order) {
        None => true,
        Some(SkipReason::Current) => reached.contains(member.id()),
        Some(_) => false,
    };
    fleet.matching(&order.selector).filter(takes_part).collect()
}

/// What a device's last heartbeat says of the order `id`.
pub(crate) fn reported(member: &Member<'_>, id: u64) -> DeploymentStatus {
    let info = &member.device.info;
    let Some(status) = info.upgrade.as_ref().filter(|status| status.order == id) else {
        let obstacle =
            info.conditions.iter().find(|one| one.known_code() == Some(Code::UpgradeInvalid));
        return DeploymentStatus::waiting(obstacle.map(|one| one.message.clone()));
    };
    let phase = match status.state {
        UpgradeState::Done => Phase::Done,
        UpgradeState::RolledBack | UpgradeState::Refused => Phase::Failed,
        UpgradeState::Retrying => Phase::Struggling,
        _ => Phase::Working,
    };
    DeploymentStatus::new(phase, DeploymentState::Upgrade(status.state))
        .because(status.reason.clone())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::control::state::fixture::TestFleet;
    use serde_json::json;

    #[test]
    fn a_device_is_left_out_for_the_first_reason_that_holds() {
        let order: Upgrade = serde_json::from_value(json!({
            "version": "2.0.0",
            "selector": "*",
            "releases": { "arm64": "0".repeat(64) },
            "connect_within": "5m",
            "probation": "1m",
            "course": { "id": 7, "state": "running", "policy": {}, "gates": [] },
        }))
        .unwrap();
        let able = json!({ "agent_version": "1.0.0", "allow": ["upgrade"], "inventory": { "arch": "aarch64" } });
        for (patch, expected) in [
            (json!({}), None),
            (json!({ "agent_version": "2.0.0", "allow": [] }), Some(SkipReason::Current)),
            (json!({ "agent_version": "10.0.0" }), Some(SkipReason::Newer)),
            (json!({ "allow": [] }), Some(SkipReason::NotAllowed)),
            (json!({ "cordon": { "paused": true } }), Some(SkipReason::Paused)),
            (json!({ "cordon": { "drained": true } }), None),
            (
                json!({ "inventory": { "arch": "x86_64" } }),
                Some(SkipReason::NoPackage("x86_64".into())),
            ),
        ] {
            let mut beat = able.clone();
            json_patch::merge(&mut beat, &patch);
            let mut fleet = TestFleet::new();
            let member = fleet.hear("a", beat).snapshot().members().next().unwrap();
            assert_eq!(skip_reason(&member, &order), expected, "{patch}");
        }
    }
}
