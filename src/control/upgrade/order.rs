//! Sends a release of the agent to the server, and orders devices to take it.

use super::pack::PackedRelease;
use crate::control::error::{ErrorKind, OpResult, Remedy, StoreError};
use crate::control::rollout::waves;
use crate::control::state::live::LiveFleet;
use crate::control::state::snapshot::FleetSnapshot;
use crate::control::state::upgrade;
use crate::control::store::bucket::{Bucket, for_each};
use crate::protocol::keys::Key;
use crate::protocol::rollout::{RolloutProgress, State};
use crate::protocol::stored::Stored;
use crate::protocol::upgrade::{Release, SUBJECT, Upgrade, Upgrades};
use std::collections::BTreeSet;

/// An order that is dropped from the list reaches no more devices.
const KEPT_ORDERS: usize = 8;
/// Few enough that each upload is acknowledged in time on a slow link.
const CHUNKS_AT_ONCE: usize = 4;

/// Adds `order` to `upgrades`, with its first wave open, unless it is under way already. One that it
/// supersedes is halted.
pub(crate) fn enter(
    upgrades: &mut Upgrades,
    fleet: FleetSnapshot<'_>,
    mut order: Upgrade,
    supersede: bool,
) -> OpResult<()> {
    if let Some(running) = upgrades.orders.last_mut().filter(|last| last.course.is_under_way()) {
        let what = |one: &Upgrade| {
            (one.releases.clone(), one.selector.clone(), one.course.policy.waves.clone())
        };
        if !supersede && what(running) == what(&order) {
            return Ok(());
        } else if !supersede {
            let cause = format!("the upgrade to {} is under way", running.version);
            return Err(ErrorKind::Conflict.because(cause).with(Remedy::ResumeOrSupersede(None)));
        }
        running.course.state = State::Halted;
        running.halted = Some("superseded".into());
    }
    upgrades.generation = fleet.next_for_list(upgrades.generation);
    order.course = RolloutProgress { id: upgrades.generation, gates: Vec::new(), ..order.course };
    let members = upgrade::members(fleet, &order, &BTreeSet::new());
    waves::begin(&mut order.course, SUBJECT, &members, upgrades.generation, fleet)?;
    upgrades.orders.push(order);
    while upgrades.orders.len() > KEPT_ORDERS {
        // Halted and superseded orders are dropped first, since offline devices still need the others.
        let all = &upgrades.orders;
        let is_done = |order: &Upgrade| order.course.state == State::Done;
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

/// Writes the chunks, and then the order. Brings `fleet.upgrades` up to date.
pub(crate) async fn send(
    fleet: &mut LiveFleet,
    packed: &PackedRelease,
    order: &Upgrade,
    supersede: bool,
) -> OpResult<()> {
    let bucket = &fleet.bucket;
    let blobs = Vec::from_iter(&packed.blobs);
    bucket.require_room(blobs.iter().map(|(_, bytes)| bytes.len()).sum()).await?;
    for some in blobs.chunks(CHUNKS_AT_ONCE) {
        for_each(some, |(hash, bytes)| async {
            bucket.put(&Key::Blob((*hash).clone()), bytes).await
        })
        .await?;
    }
    fleet.watch.refresh().await;
    let written = bucket.try_update(&Key::Upgrades, |upgrades: &mut Upgrades| {
        enter(upgrades, fleet.snapshot(), order.clone(), supersede).map(|()| upgrades.clone())
    });
    fleet.upgrades = written.await?;
    Ok(())
}

/// The releases that a device may still fetch.
pub(crate) fn releases(upgrades: &Upgrades) -> Vec<Key> {
    let in_force = upgrades.orders.iter().filter(|order| order.course.state != State::Halted);
    in_force.flat_map(|order| order.releases.values().cloned().map(Key::Blob)).collect()
}

/// Those releases, and their chunks.
pub(crate) async fn references(bucket: &Bucket) -> Result<Vec<Key>, StoreError> {
    let releases = releases(&bucket.get(Key::Upgrades).await?.unwrap_or_default());
    let found = for_each(&releases, |key| bucket.read(key)).await?;
    let chunks = found
        .iter()
        .flatten()
        .flat_map(|found| Release::decode(&found.bytes))
        .flat_map(|release| release.chunks);
    Ok(chunks.map(Key::Blob).chain(releases).collect())
}
