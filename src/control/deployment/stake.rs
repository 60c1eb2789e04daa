//! Writes an owner's change: its claims first, and then the plan.

use super::change::{self, Committed};
use super::owners::{self, Claim, Claims, Owners};
use super::preview::Preview;
use crate::control::error::{ErrorKind, OpError, OpResult, StoreError};
use crate::control::rollout::propose::RolloutOptions;
use crate::control::state::live::LiveFleet;
use crate::control::state::snapshot::FleetSnapshot;
use crate::protocol::names::DeploymentName;
use crate::protocol::plan::{Entry, Plan};

/// What an owner claims and gives up with one change.
pub(crate) struct Stake {
    /// As they were when the change was worked out.
    seen: Owners,
    claims: Claims,
    pub pruned: Vec<DeploymentName>,
}

impl Stake {
    pub(crate) fn new(seen: Owners, pruned: impl IntoIterator<Item = DeploymentName>) -> Self {
        Self { seen, claims: Claims::new(), pruned: pruned.into_iter().collect() }
    }

    pub(crate) fn claim(&mut self, name: DeploymentName, claim: Claim) {
        if self.seen.claims.get(&name) != Some(&claim) {
            self.claims.insert(name, Some(claim));
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.claims.is_empty() && self.pruned.is_empty()
    }

    /// All or none. It fails if anyone has changed or claimed one of these deployments meanwhile.
    pub(crate) async fn apply(
        &self,
        fleet: &mut LiveFleet,
        previews: &[Preview],
        options: &RolloutOptions,
        cause: &str,
    ) -> OpResult<Committed> {
        let read = fleet.plan.clone();
        let mut planned = read.clone();
        change::enter(&mut planned, fleet.snapshot(), previews, options)?;
        let names = Vec::from_iter(previews.iter().map(|one| &one.new.name).chain(&self.pruned));
        let all = names.iter().copied().chain(self.claims.keys());
        let old =
            Claims::from_iter(all.map(|name| (name.clone(), self.seen.claims.get(name).cloned())));
        let mut new = old.clone();
        new.extend(self.claims.clone());
        for (name, claim) in &mut new {
            let slot = read.deployments.get(name);
            claim
                .iter_mut()
                .filter(|_| planned.deployments.get(name) != slot)
                .for_each(|one| one.precede(slot));
        }
        owners::exchange(&fleet.bucket, &old, &new).await?;

        let prune = |plan: &mut Plan, fleet: FleetSnapshot<'_>| {
            let since = |plan: &Plan, name| plan.entry(name).map(Entry::since);
            match names.iter().find(|name| since(plan, name) != since(&read, name)) {
                Some(name) => Err(ErrorKind::Conflict
                    .because(format!("someone else has just changed {name}; try again"))),
                None => change::bury(plan, fleet, &self.pruned),
            }
        };
        let committed = change::apply_after(fleet, previews, options, cause, prune).await;
        // After a lost connection the plan may have been written. The claims let the next run tell.
        let is_refused = |error: &OpError| !error.store_error().is_some_and(StoreError::is_passing);
        if committed.as_ref().is_err_and(is_refused)
            && let Ok(stored) = fleet.bucket.plan().await
        {
            // A twin of this run may have written the same, and then the claim is its own.
            let has_landed = |name| {
                new[name]
                    .as_ref()
                    .zip(stored.entry(name))
                    .is_some_and(|(claim, entry)| claim.is_for(entry))
            };
            let back = old.iter().filter(|(name, _)| !has_landed(*name));
            let back = back.map(|(name, claim)| (name.clone(), claim.clone())).collect();
            drop(owners::exchange(&fleet.bucket, &new, &back).await);
        }
        committed
    }
}
