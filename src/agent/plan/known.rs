//! The newest word that this device has had on each deployment and on itself. Pure.
//!
//! Nothing is ever lowered, and a tombstone is forgotten only for the plan's horizon, which stands in
//! for it. So a replay, a lagging replica, a wiped server or an old backup can neither remove,
//! downgrade nor bring back anything.

use crate::protocol::labels::Labels;
use crate::protocol::names::{DeploymentName, DeviceId};
use crate::protocol::plan::{Plan, Slot, horizon};
use crate::protocol::record::DeviceRecord;
use crate::protocol::scope::{Grant, ScopedPlan, overlay, rank};
use serde::{Deserialize, Serialize};
use std::borrow::Cow;
use std::collections::BTreeMap;

/// More than the server's record can hold.
const KEPT_REMOVALS: usize = 2000;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Known {
    pub generation: u64,
    pub slots: BTreeMap<DeploymentName, Slot>,
    /// None until it has been read, or found not to exist. No plan is acted on before.
    pub record: Option<DeviceRecord>,
    /// Apart from `slots`, since version 0.1 would take them for an admin's.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub scoped: Vec<ScopedPlan>,
    /// Whose key signed the plan that brought each slot's latest change, where that matters here.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub signers: Vec<(DeploymentName, u64, DeviceId)>,
}

/// How a plan compared with what was known.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Merged {
    pub changed: bool,
    /// Entries that this version can't read.
    pub foreign: Vec<DeploymentName>,
    /// Deployments of which the plan knows less than the device, where that matters here.
    pub behind: Vec<DeploymentName>,
}

/// The generation of a deployer's plan that holds only what the server no longer has. No operator can see
/// such a slot, so any change to the fleet's overrules it.
pub(super) const REMNANT: u64 = 0;

type Slots = BTreeMap<DeploymentName, Slot>;

/// Whether forgetting a deployer's slot would leave a workload without a word, or bring an older back.
fn matters(slots: &Slots, name: &DeploymentName, holds: &dyn Fn(&DeploymentName) -> bool) -> bool {
    holds(name) || slots.get(name).and_then(Slot::live).is_some()
}

impl Known {
    /// `holds` tells whether anything of a deployment is still on the device.
    pub(crate) fn merge_plan(
        &mut self,
        plan: Plan,
        labels: &Labels,
        holds: &dyn Fn(&DeploymentName) -> bool,
    ) -> Merged {
        let selects = |slot: &Slot| slot.live().is_some_and(|entry| entry.concerns(labels));
        let is_behind = |(name, ours): &(&DeploymentName, &Slot)| match plan.deployments.get(*name)
        {
            Some(Slot::Foreign(_)) => false,
            Some(theirs) => {
                theirs.generation() < ours.generation() && (selects(ours) || selects(theirs))
            }
            None => selects(ours),
        };
        let behind = self.slots.iter().filter(is_behind).map(|(name, _)| name.clone()).collect();
        let mut merged = Merged { behind, ..Merged::default() };
        self.generation = self.generation.max(plan.generation);
        // First, since the tombstone that overrules a deployer's slot may be forgotten below.
        merged.changed |= self.drop_overruled();
        let known_horizon = horizon(&self.slots);
        let new_horizon = horizon(&plan.deployments);
        self.slots.retain(|name, slot| {
            let is_spent = new_horizon > 0
                && slot.generation() <= new_horizon
                && !plan.deployments.contains_key(name)
                && !selects(slot)
                && !holds(name);
            merged.changed |= is_spent;
            !is_spent
        });
        for (name, slot) in plan.deployments {
            let is_gone = matches!(self.slots.get(&name), None | Some(Slot::Deleted(_)));
            if matches!(slot, Slot::Foreign(_)) {
                // Its name is noted, or a newer agent would take the entry for a deleted one.
                if !self.slots.contains_key(&name) {
                    self.slots.insert(name.clone(), Slot::Foreign(serde_json::Value::Null));
                    merged.changed = true;
                }
                merged.foreign.push(name);
            } else if is_gone && slot.live().is_some() && slot.generation() <= known_horizon {
                if selects(&slot) && !merged.behind.contains(&name) {
                    merged.behind.push(name);
                }
            } else if self.slots.get(&name).is_none_or(|ours| ours.generation() < slot.generation())
            {
                for one in self.scoped.iter_mut().filter(|one| one.plan.generation == REMNANT) {
                    // A first word of the name may be older than what the deployer did since.
                    if self.slots.contains_key(&name) {
                        one.plan.deployments.remove(&name);
                    }
                }
                self.slots.insert(name, slot);
                merged.changed = true;
            } else if let (Some(Slot::Live(ours)), Slot::Live(theirs)) =
                (self.slots.get_mut(&name), slot)
                && ours.generation == theirs.generation
            {
                for (secret, version) in &mut ours.secrets {
                    let newest = theirs.secrets.get(secret).copied().unwrap_or(0).max(*version);
                    merged.changed |= std::mem::replace(version, newest) != newest;
                }
            }
        }
        merged
    }

    /// Takes in later entries that are for other devices.
    pub(super) fn pass_over(&mut self, part: Plan) {
        self.generation = self.generation.max(part.generation);
        self.slots.extend(part.deployments);
    }

    /// The slots with the deployers' laid over them, and whose each of theirs is.
    pub(crate) fn overlaid(&self) -> (Cow<'_, Slots>, Vec<(&DeploymentName, &Grant)>) {
        let mut slots = Cow::Borrowed(&self.slots);
        let authors = match self.scoped.is_empty() {
            true => Vec::new(),
            false => overlay(slots.to_mut(), &self.scoped),
        };
        (slots, authors)
    }

    /// Takes in a deployer's plan, unless it has a later one, and tells whether it did. As with the
    /// fleet's, what the new one merely lacks stays while it matters.
    pub(crate) fn merge_scoped(
        &mut self,
        new: ScopedPlan,
        holds: &dyn Fn(&DeploymentName) -> bool,
    ) -> bool {
        let is_theirs = |old: &ScopedPlan| old.grant.key == new.grant.key;
        if self
            .scoped
            .iter()
            .any(|old| is_theirs(old) && old.plan.generation >= new.plan.generation)
        {
            return false;
        }
        let mut remnant = ScopedPlan { grant: new.grant.clone(), plan: Plan::default() };
        while let Some(at) = self.scoped.iter().position(is_theirs) {
            for (name, old) in self.scoped.remove(at).plan.deployments {
                let known = new.plan.deployments.get(&name).map(rank);
                let known = known.max(remnant.plan.deployments.get(&name).map(rank));
                if known < Some(rank(&old)) && matters(&self.slots, &name, holds) {
                    remnant.plan.deployments.insert(name, old);
                }
            }
        }
        self.scoped.extend([remnant, new]);
        self.drop_overruled();
        true
    }

    /// Makes remnants of the plans of the deployers who are no longer `followed`. Of one who is no longer
    /// `listed` either, the fleet's plan has all that is to count. Tells whether any slot went.
    pub(crate) fn drop_unfollowed(
        &mut self,
        followed: &[Grant],
        listed: &[Grant],
        holds: &dyn Fn(&DeploymentName) -> bool,
    ) -> bool {
        let mut has_dropped = false;
        for ScopedPlan { grant, plan } in
            self.scoped.iter_mut().filter(|one| !followed.contains(&one.grant))
        {
            plan.generation = REMNANT;
            plan.deployments.retain(|name, _| {
                let stays = if listed.contains(grant) {
                    matters(&self.slots, name, holds)
                } else {
                    holds(name)
                };
                has_dropped |= !stays;
                stays
            });
        }
        self.drop_overruled() || has_dropped
    }

    fn drop_overruled(&mut self) -> bool {
        let mut has_dropped = false;
        for one in &mut self.scoped {
            one.plan.deployments.retain(|name, slot| {
                let stays = self.slots.get(name).map(rank) < Some(rank(slot));
                has_dropped |= !stays;
                stays
            });
        }
        self.scoped
            .retain(|one| one.plan.generation != REMNANT || !one.plan.deployments.is_empty());
        has_dropped
    }

    /// Notes `signer` for each change that is new here.
    pub(crate) fn note_signer(
        &mut self,
        signer: &DeviceId,
        matters: &dyn Fn(&DeploymentName, &Slot) -> bool,
    ) {
        let slots = &self.slots;
        self.signers.retain(|(name, change, _)| slots.get(name).map(Slot::change) == Some(*change));
        for (name, slot) in slots {
            if matters(name, slot) && self.signers.iter().all(|(noted, ..)| noted != name) {
                self.signers.push((name.clone(), slot.change(), signer.clone()));
            }
        }
    }

    /// Tells whether anything changed, and gives the settings of which `record` knows less.
    pub(crate) fn merge_record(&mut self, record: &DeviceRecord) -> (bool, Vec<String>) {
        let before = self.record.clone();
        let own = self.record.get_or_insert_default();
        let behind = own.merge(record);
        own.forget_removals(KEPT_REMOVALS);
        (self.record != before, behind)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use serde_json::{Value, json};

    fn plan(entries: &[(u8, u64)]) -> Plan {
        let slot = |generation: u64| match generation % 3 {
            0 => json!({ "generation": generation, "deleted": true }),
            _ => {
                json!({ "generation": generation, "selector": "*", "spec": "0".repeat(32), "attempt": 1 })
            }
        };
        let slots: Value = entries
            .iter()
            .map(|(name, generation)| (format!("d{name}"), slot(*generation)))
            .collect();
        serde_json::from_value(json!({ "v": 1, "generation": 1, "deployments": slots })).unwrap()
    }

    #[test]
    fn an_older_plan_changes_nothing_and_is_behind_where_it_matters() {
        let mut known = Known::default();
        known.merge_plan(plan(&[(0, 5), (1, 5), (2, 6), (3, 6)]), &Labels::new(), &|_| false);
        let merged = known.merge_plan(plan(&[(0, 3), (2, 4)]), &Labels::new(), &|_| false);
        assert!(!merged.changed);
        assert_eq!(merged.behind, ["d0", "d1", "d2"].map(|name| name.parse().unwrap()));
    }

    proptest! {
        #[test]
        fn the_order_in_which_plans_arrive_makes_no_difference(
            plans in prop::collection::vec(prop::collection::vec((0..3u8, 1..9u64), 0..4), 0..6),
        ) {
            let (mut forwards, mut backwards) = (Known::default(), Known::default());
            for (first, last) in plans.iter().zip(plans.iter().rev()) {
                forwards.merge_plan(plan(first), &Labels::new(), &|_| false);
                backwards.merge_plan(plan(last), &Labels::new(), &|_| false);
            }
            prop_assert_eq!(forwards, backwards);
        }
    }

    #[test]
    fn a_plan_saved_in_the_first_format_still_loads_whole() {
        use crate::agent::store::{seal, unseal};
        let golden = include_bytes!("../../../tests/fixtures/state-v1/plan.json");
        let known: Known = unseal(golden).unwrap();
        assert!(known.slots.values().all(|slot| slot.live().is_some()));
        assert_eq!(seal(&known).unwrap(), golden);
    }
}
