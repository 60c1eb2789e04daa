//! Reclaims what a deleted deployment leaves on the server: its tombstone, birth and history.

use super::{KEPT_FOR, Round, roster, values};
use crate::control::deployment::tombstones::{self, BIRTHS, Birth, birth_key};
use crate::control::error::{OpResult, StoreError};
use crate::control::state::live::LiveFleet;
use crate::control::store::bucket::for_each;
use crate::protocol::keys::Key;
use crate::protocol::names::DeploymentName;
use crate::protocol::plan::{Plan, Slot};
use crate::sys::clock;
use std::time::Duration;

/// Dropping any makes every device read the whole plan, so tombstones go this many at a time. As many of
/// the latest stay for an hour, for devices that a wiped server has yet to hear from.
const BATCH: usize = 32;
const RECENT: Duration = Duration::from_hours(1);

type Spent = Vec<(DeploymentName, u64)>;

/// The tombstones that no device needs, of all but the `spared` latest.
async fn judge(round: &mut Round, fleet: &LiveFleet, spared: usize) -> Result<Spent, StoreError> {
    let mut all = tombstones::all(&fleet.plan);
    all.truncate(all.len().saturating_sub(spared));
    if all.is_empty() {
        return Ok(Spent::new());
    }
    let plans = fleet.bucket.plans().await?;
    for (name, _) in all.extract_if(.., |(name, _)| plans.is_contested(name)) {
        round.note("tombstone", name, Some("a deployer's plan has the name".into()));
    }
    let expected = &roster::expected(&fleet.bucket).await?;
    let judged = for_each(all, |(name, generation)| async move {
        let holder =
            |birth| tombstones::holder(fleet.snapshot(), expected, name, generation, birth);
        let holder = match holder(Birth::default()) {
            Some(_) => {
                holder(fleet.bucket.get_leniently(birth_key(name)).await?.unwrap_or_default())
            }
            None => None,
        };
        Ok((name, generation, holder))
    });
    let mut spent = Spent::new();
    for (name, generation, holder) in judged.await? {
        let why = holder.map(|id| {
            format!(
                "the device {id} may still hold it; bring that online and uncordoned, or delete it"
            )
        });
        spent.extend(why.is_none().then(|| (name.clone(), generation)));
        round.note("tombstone", name, why);
    }
    Ok(spent)
}

async fn reclaim(round: &Round, fleet: &mut LiveFleet, spent: Spent) -> OpResult<()> {
    if !round.dry_run && !spent.is_empty() {
        tombstones::reclaim(fleet, &spent).await?;
        let gone = spent.iter().filter(|(name, _)| !fleet.plan.deployments.contains_key(name));
        round.discard(&fleet.bucket, gone.map(|(name, _)| birth_key(name)).collect()).await?;
    }
    Ok(())
}

pub(super) async fn collect(
    round: &mut Round,
    fleet: &mut LiveFleet,
    with_latest: bool,
) -> OpResult<()> {
    let lately = clock::unix_millis(round.now - RECENT);
    let recent =
        tombstones::all(&fleet.plan).iter().filter(|(_, generation)| *generation > lately).count();
    let spent = judge(round, fleet, if with_latest { 0 } else { recent.min(BATCH) }).await?;
    reclaim(round, fleet, spent).await
}

/// A deployer's own. No device tells which of their plans it has seen, so each stays for a month too.
pub(super) async fn collect_own(round: &mut Round, fleet: &mut LiveFleet) -> OpResult<()> {
    let plans = fleet.bucket.plans().await?;
    let own: Plan = fleet.bucket.get_leniently(Key::Plan).await?.unwrap_or_default();
    let long_ago = clock::unix_millis(round.now - KEPT_FOR);
    let mut spent = Spent::new();
    for (name, generation) in tombstones::all(&own) {
        let mut others = plans.scoped.iter().map(|one| &one.plan).chain([&plans.fleets]);
        let is_needed = others
            .any(|plan| plan.entry(name).is_some_and(|one| one.generation < generation))
            || fleet.snapshot().members().any(|one| one.workload(name).is_some());
        spent.extend((generation < long_ago && !is_needed).then(|| (name.clone(), generation)));
    }
    reclaim(round, fleet, spent).await
}

pub(super) async fn collect_batch(round: &mut Round, fleet: &mut LiveFleet) -> OpResult<()> {
    if fleet.bucket.grant.is_some() || tombstones::all(&fleet.plan).len() < 2 * BATCH {
        return Ok(());
    }
    let spent = judge(round, fleet, BATCH).await?;
    if spent.len() < BATCH { Ok(()) } else { reclaim(round, fleet, spent).await }
}

/// The births and histories that an interrupted change, or a restore, has left behind.
pub(super) async fn collect_remains(
    round: &mut Round,
    fleet: &LiveFleet,
) -> Result<(), StoreError> {
    // Without a plan, any of them may be wanted again.
    if fleet.plan.generation == 0 && fleet.bucket.grant.is_none() {
        return Ok(());
    }
    for (kind, prefix) in [("birth record", BIRTHS), ("history record", "history.")] {
        for key in fleet.bucket.keys(&format!("{prefix}*")).await? {
            let name = key[prefix.len()..].parse::<DeploymentName>().ok();
            let is_used = |name: &DeploymentName| match fleet.plan.deployments.get(name) {
                Some(Slot::Deleted(_)) => prefix == BIRTHS,
                slot => slot.is_some(),
            };
            if name.as_ref().is_some_and(|name| !is_used(name))
                && let Some(found) = fleet.bucket.read(&key).await?
                && round.is_older(found.time, values::GRACE)
            {
                round.note(kind, &key[prefix.len()..], None);
                if !round.dry_run {
                    fleet.bucket.erase(&found).await?;
                }
            }
        }
    }
    Ok(())
}
