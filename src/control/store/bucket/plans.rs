//! The plan as devices follow it: the fleet's own, with the deployers' laid over it. A change is
//! worked out on the whole, and goes into the plan of whoever makes it.

use super::{Bucket, MAX_RACES, contended, for_each};
use crate::control::error::{ErrorKind, OpResult, StoreError};
use crate::control::store::value::StoredValue;
use crate::protocol::keys::Key;
use crate::protocol::names::{DeploymentName, DeviceId};
use crate::protocol::plan::{Entry, Plan, Slot};
use crate::protocol::scope::{self, Grant, ScopedPlan, overlay, rank};
use crate::protocol::spec::SpecHash;
use crate::protocol::stored::SecretValue;
use std::collections::BTreeMap;

/// A reader that runs for long starts its cache afresh at this size.
const MAX_VERDICTS: usize = 10_000;

pub(crate) struct Plans {
    /// The admins'.
    pub fleets: Plan,
    /// Without what is outside each one's scope.
    pub scoped: Vec<ScopedPlan>,
    pub whole: Plan,
    /// The slots of `whole` that are deployers'.
    pub deployers: BTreeMap<DeploymentName, DeviceId>,
}

impl Plans {
    fn new(fleets: Plan, scoped: Vec<ScopedPlan>) -> Self {
        let mut whole = fleets.clone();
        let authors = overlay(&mut whole.deployments, &scoped).into_iter();
        let deployers = authors.map(|(name, grant)| (name.clone(), grant.name.clone())).collect();
        for (name, version) in scoped.iter().flat_map(|one| &one.plan.secrets) {
            let latest = whole.secrets.entry(name.clone()).or_default();
            *latest = (*latest).max(*version);
        }
        Self { fleets, scoped, whole, deployers }
    }

    /// Whether a deployer's plan has the name, so that only the fleet's slot keeps that from counting.
    pub(crate) fn is_contested(&self, name: &DeploymentName) -> bool {
        self.scoped.iter().any(|one| one.plan.deployments.contains_key(name))
    }

    /// Puts into `own` what `after` has changed of the whole, and gives those slots' names. Pure.
    fn enter(
        &self,
        own: &mut Plan,
        after: &mut Plan,
        grant: Option<&Grant>,
    ) -> OpResult<Vec<DeploymentName>> {
        let mut changed = Vec::new();
        for (name, slot) in &mut after.deployments {
            let old = self.whole.deployments.get(name);
            if old == Some(slot) {
                continue;
            } else if let Some(grant) = grant {
                grant
                    .check_slot(name, old, slot)
                    .map_err(|cause| ErrorKind::Forbidden.because(cause))?;
            } else if let Slot::Live(entry) = slot
                && self.deployers.contains_key(name)
                && old.map(Slot::generation) == Some(entry.generation)
            {
                // Devices take no entry that is new to the fleet's plan and older than its horizon.
                after.generation = after.generation.max(entry.revision()) + 1;
                (entry.since, entry.generation) = (entry.since(), after.generation);
            }
            own.deployments.insert(name.clone(), slot.clone());
            changed.push(name.clone());
        }
        for (name, version) in &after.secrets {
            if self.whole.secrets.get(name) != Some(version) {
                own.secrets.insert(name.clone(), *version);
            }
        }
        for name in self.whole.secrets.keys().filter(|name| !after.secrets.contains_key(*name)) {
            let holds = |plan: &Plan| plan.secrets.contains_key(name);
            let holder = match grant {
                Some(_) => holds(&self.fleets).then_some("an admin"),
                None => self
                    .scoped
                    .iter()
                    .find(|one| holds(&one.plan))
                    .map(|one| one.grant.name.as_str()),
            };
            if own.secrets.remove(name).is_none()
                && let Some(holder) = holder
            {
                return Err(ErrorKind::Forbidden
                    .because(format!("{holder} has set {name}, so only they can delete it")));
            }
        }
        Ok(changed)
    }
}

impl Bucket {
    /// Whether the spec is there, and within the scope.
    pub(crate) async fn permits(&self, grant: &Grant, hash: &SpecHash) -> Result<bool, StoreError> {
        let key = (grant.key.clone(), hash.clone());
        if let Some(verdict) = self.verdicts.lock().await.get(&key) {
            return Ok(*verdict);
        }
        let Some(spec) = self.spec(hash).await? else { return Ok(false) };
        let verdict = grant.check_spec(&spec).is_ok();
        let mut verdicts = self.verdicts.lock().await;
        if verdicts.len() >= MAX_VERDICTS {
            verdicts.clear();
        }
        verdicts.insert(key, verdict);
        Ok(verdict)
    }

    /// Whether a deployer may have `slot` at all. No other is shown, so no admin's change can sign one.
    pub(crate) async fn admits(
        &self,
        grant: &Grant,
        name: &DeploymentName,
        slot: &Slot,
    ) -> Result<bool, StoreError> {
        let mut is_within = grant.check_slot(name, None, slot).is_ok();
        for hash in
            Vec::from_iter(slot.live().into_iter().flat_map(Entry::versions).map(|one| &one.spec))
        {
            is_within = is_within && self.permits(grant, hash).await?;
        }
        Ok(is_within)
    }

    async fn scoped_plan(
        &self,
        grant: &Grant,
        limit: u64,
    ) -> Result<Option<ScopedPlan>, StoreError> {
        let found = match self.get_at::<Plan>(scope::key(&grant.name, Key::Plan)).await {
            Err(StoreError::Stored(..)) => None,
            found => found?,
        };
        let decoded =
            found.and_then(|(_, stored)| ScopedPlan::decode(grant, &stored.bytes, limit).ok());
        let Some(mut scoped) = decoded else { return Ok(None) };
        let verdicts =
            for_each(&scoped.plan.deployments, |(name, slot)| self.admits(grant, name, slot));
        let mut verdicts = verdicts.await?.into_iter();
        scoped.plan.deployments.retain(|_, _| verdicts.next() == Some(true));
        scoped.plan.secrets.retain(|name, _| grant.owns_secret(name));
        Ok(Some(scoped))
    }

    async fn plans_over(&self, fleets: Plan) -> Result<Plans, StoreError> {
        let scopes = self.scopes().await?;
        let limit = scopes.limit(fleets.generation);
        let scoped = for_each(scopes.deployers(), |grant| self.scoped_plan(grant, limit)).await?;
        Ok(Plans::new(fleets, scoped.into_iter().flatten().collect()))
    }

    pub(crate) async fn plans(&self) -> Result<Plans, StoreError> {
        let fleets = self.get_at(Key::Plan.to_string()).await?;
        self.plans_over(fleets.map(|(plan, _)| plan).unwrap_or_default()).await
    }

    pub(crate) async fn plan(&self) -> Result<Plan, StoreError> {
        Ok(self.plans().await?.whole)
    }

    /// A damaged plan counts as an empty one.
    pub(crate) async fn plan_leniently(&self) -> Result<Plan, StoreError> {
        match self.plan().await {
            Err(StoreError::Stored(..)) => Ok(Plan::default()),
            read => read,
        }
    }

    /// As [`Self::try_update`], of the whole plan. `change` must not remove a slot.
    pub(crate) async fn update_plan<R>(
        &self,
        mut change: impl FnMut(&mut Plan) -> OpResult<R>,
    ) -> OpResult<(Plan, R)> {
        let key = &Key::Plan.to_string();
        for race in 0..MAX_RACES {
            let (before, stored) = self.read_to_change::<Plan>(key).await?;
            let plans = match &self.grant {
                Some(_) => self.plans().await?,
                None => self.plans_over(before.clone()).await?,
            };
            let mut after = plans.whole.clone();
            let outcome = change(&mut after)?;
            if after == plans.whole {
                return Ok((after, outcome));
            }
            self.require_deployer()?;
            let own = match self.scopes().await?.deployers().next() {
                None if self.grant.is_none() => after.clone(),
                _ => self.own_part(&plans, before, &mut after).await?,
            };
            if self.write_back(key, &own, stored.as_ref(), race).await? {
                return Ok((after, outcome));
            }
        }
        Err(contended(key).into())
    }

    /// This operator's plan with the change in it. What that points at is then in their stream too.
    async fn own_part(&self, plans: &Plans, mut own: Plan, after: &mut Plan) -> OpResult<Plan> {
        for name in plans.enter(&mut own, after, self.grant.as_ref())? {
            let slot = &own.deployments[&name];
            if let Some(grant) = &self.grant {
                for version in Vec::from_iter(slot.live().into_iter().flat_map(Entry::versions)) {
                    let spec = self.spec(&version.spec).await?.unwrap_or_default();
                    grant
                        .check_spec(&spec)
                        .map_err(|cause| ErrorKind::Forbidden.because(cause).context(&name))?;
                }
            }
            let slot = self.take_over_slot(&name, slot.clone()).await?;
            after.deployments.insert(name.clone(), slot.clone());
            own.deployments.insert(name, slot);
        }
        own.generation = match self.grant {
            Some(_) => {
                let fleets = &plans.fleets.deployments;
                own.deployments.retain(|name, slot| fleets.get(name).map(rank) < Some(rank(slot)));
                after.generation.max(own.generation + 1)
            }
            None => after.generation,
        };
        Ok(own)
    }

    /// Copies a spec or a secret that only another's stream has, and tells whether this operator's has it now.
    pub(crate) async fn take_over(&self, key: &Key) -> Result<bool, StoreError> {
        if self.read(key).await?.is_some() {
            return Ok(true);
        }
        let bytes = match key {
            Key::Spec(hash) => self.spec_bytes(hash).await?,
            _ => self.deployers_secret(key).await?.map(|(_, stored)| stored.bytes),
        };
        let Some(bytes) = bytes else { return Ok(false) };
        self.put(key, &bytes).await.map(|()| true)
    }

    /// The same for all that a slot points at. In an admin's, a secret that has no value becomes unset,
    /// or no backup would be whole. A deployer needs no copy of one that an admin has set.
    pub(crate) async fn take_over_slot(
        &self,
        name: &DeploymentName,
        mut slot: Slot,
    ) -> Result<Slot, StoreError> {
        let alone = Plan { deployments: [(name.clone(), slot.clone())].into(), ..Plan::default() };
        for key in Vec::from_iter(alone.references()) {
            if !self.take_over(&key).await?
                && let (Key::Secret(_, secret, lost), Slot::Live(entry), None) =
                    (key, &mut slot, &self.grant)
            {
                let stable = entry.rollout.as_mut().and_then(|rollout| rollout.stable.as_mut());
                for versions in
                    stable.map(|one| &mut one.secrets).into_iter().chain([&mut entry.secrets])
                {
                    versions
                        .entry(secret.clone())
                        .and_modify(|used| *used = if *used == lost { 0 } else { *used });
                }
            }
        }
        Ok(slot)
    }

    /// For an admin, a version of a secret from the stream of the deployer whose name it has.
    pub(crate) async fn deployers_secret(
        &self,
        key: &Key,
    ) -> Result<Option<(SecretValue, StoredValue)>, StoreError> {
        let scopes = self.scopes().await?;
        let owner = scopes
            .deployers()
            .find(|one| matches!(key, Key::Secret(None, name, _) if one.owns_secret(name)));
        let Some(owner) = owner.filter(|_| !self.is_read_only()) else { return Ok(None) };
        match self.get_at(scope::key(&owner.name, key)).await {
            Err(StoreError::Stored(..)) => Ok(None),
            found => found,
        }
    }
}
