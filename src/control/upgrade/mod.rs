//! Sends a release of the agent to the server, and orders devices to take it.

mod pack;

pub use pack::Shipment;

use super::Error;
use super::bucket::{Bucket, for_each, unix_millis};
use super::census::{Census, Member};
use super::outlook::{Outlook, Phase};
use super::rollout;
use crate::protocol::keys::Key;
use crate::protocol::labels::ARCH;
use crate::protocol::names::DeviceId;
use crate::protocol::permission::Permission;
use crate::protocol::rollout::{Course, State};
use crate::protocol::stored::{Stored, next_generation};
use crate::protocol::upgrade::{Release, SUBJECT, Upgrade, UpgradeState, Upgrades};
use std::collections::BTreeSet;

/// Earlier ones reach no more devices.
const KEPT_ORDERS: usize = 8;
/// Few enough that each is acknowledged in time on a slow link.
const CHUNKS_AT_ONCE: usize = 4;

/// Why a device that the selector picks takes no part.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Excuse {
    Current,
    Newer,
    NotAllowed,
    Paused,
    NoPackage(String),
}

pub fn excuse(member: &Member<'_>, order: &Upgrade) -> Option<Excuse> {
    let info = &member.device.info;
    if info.upgrade.as_ref().is_some_and(|status| status.order == order.course.id) {
        None
    } else if info.agent_version == order.version {
        Some(Excuse::Current)
    } else if order.spares(&info.agent_version) {
        Some(Excuse::Newer)
    } else if !member.allows(Permission::Upgrade) {
        Some(Excuse::NotAllowed)
    } else if member.cordon.paused {
        Some(Excuse::Paused)
    } else {
        let is_32_bit = info.labels.get(ARCH).is_some_and(|arch| arch == "arm" || arch == "386");
        order
            .release(&info.inventory.arch, is_32_bit)
            .is_none()
            .then(|| Excuse::NoPackage(info.inventory.arch.clone()))
    }
}

/// One in `reached` stays a member on the new version, even if that says nothing of the order.
pub fn members<'a>(
    census: &'a Census,
    order: &Upgrade,
    reached: &BTreeSet<DeviceId>,
) -> Vec<Member<'a>> {
    let takes_part = |member: &Member<'_>| {
        excuse(member, order)
            .is_none_or(|excuse| excuse == Excuse::Current && reached.contains(member.id()))
    };
    census
        .members()
        .filter(|member| order.selector.matches(&member.labels) && takes_part(member))
        .collect()
}

/// What a device's last heartbeat says of the order `id`.
pub(super) fn reported(member: &Member<'_>, id: u64) -> Outlook {
    let info = &member.device.info;
    let Some(status) = info.upgrade.as_ref().filter(|status| status.order == id) else {
        let cause = info
            .conditions
            .iter()
            .find(|one| one.code == "upgrade-invalid")
            .map(|one| one.message.clone());
        return Outlook::new(
            if cause.is_some() { Phase::Struggling } else { Phase::Working },
            "waiting",
            cause,
        );
    };
    let phase = match status.state {
        UpgradeState::Done => Phase::Done,
        UpgradeState::RolledBack | UpgradeState::Refused => Phase::Failed,
        UpgradeState::Retrying => Phase::Struggling,
        _ => Phase::Working,
    };
    Outlook::new(phase, status.state.to_string(), status.reason.clone())
}

/// Adds `order` to `upgrades`, with its first wave open. One that it supersedes is halted.
pub fn enter(
    upgrades: &mut Upgrades,
    census: &Census,
    mut order: Upgrade,
    supersede: bool,
) -> Result<(), Error> {
    if let Some(running) = upgrades.orders.last_mut().filter(|last| last.course.is_under_way()) {
        if !supersede {
            return Err(Error::Refused(format!(
                "the upgrade to {} is under way; finish it with `fleetctl rollout resume --agent`, or replace it with --supersede",
                running.version
            )));
        }
        (running.course.state, running.halted) = (State::Halted, Some("superseded".into()));
    }
    upgrades.generation = next_generation(upgrades.generation, unix_millis());
    order.course = Course { id: upgrades.generation, gates: Vec::new(), ..order.course };
    let members = members(census, &order, &BTreeSet::new());
    rollout::begin(&mut order.course, SUBJECT, &members, upgrades.generation, census)?;
    upgrades.orders.push(order);
    while upgrades.orders.len() > KEPT_ORDERS {
        // Neither failures nor repeats may push out what offline devices are still to get.
        let (all, is_done) =
            (&upgrades.orders, |order: &Upgrade| order.course.state == State::Done);
        let is_spent = |index: &usize| {
            !is_done(&all[*index])
                || all[index + 1..]
                    .iter()
                    .any(|later| is_done(later) && later.selector == all[*index].selector)
        };
        let oldest = (0..KEPT_ORDERS - 1).find(is_spent).unwrap_or(0);
        upgrades.orders.remove(oldest);
    }
    Ok(())
}

/// Writes the parts, and then the order. Brings the census's upgrades up to date.
pub async fn send(
    census: &mut Census,
    shipment: &Shipment,
    order: &Upgrade,
    supersede: bool,
) -> Result<(), Error> {
    let (bucket, blobs) = (&census.bucket, Vec::from_iter(&shipment.blobs));
    for some in blobs.chunks(CHUNKS_AT_ONCE) {
        for_each(some, |(hash, bytes)| async {
            bucket.put(&Key::Blob((*hash).clone()), bytes).await
        })
        .await?;
    }
    let written = bucket.update(&Key::Upgrades, |upgrades: &mut Upgrades| {
        enter(upgrades, census, order.clone(), supersede).map(|()| upgrades.clone())
    });
    census.upgrades = written.await?;
    Ok(())
}

/// Those that a device may still fetch.
pub(super) fn releases(upgrades: &Upgrades) -> Vec<Key> {
    let in_force = upgrades.orders.iter().filter(|order| order.course.state != State::Halted);
    in_force.flat_map(|order| order.releases.values().cloned().map(Key::Blob)).collect()
}

/// Those releases, and their chunks.
pub(super) async fn references(bucket: &Bucket) -> Result<Vec<Key>, Error> {
    let releases = releases(&bucket.get(Key::Upgrades).await?.unwrap_or_default());
    let found = for_each(&releases, |key| bucket.read(key)).await?;
    let chunks = found
        .iter()
        .flatten()
        .flat_map(|found| Release::decode(&found.bytes))
        .flat_map(|release| release.chunks);
    Ok(chunks.map(Key::Blob).chain(releases).collect())
}
