//! The newest word that this device has had on each deployment and on itself. Pure.
//!
//! Nothing is ever forgotten or lowered, so a replay, a lagging replica, a wiped server or an old
//! backup can neither remove nor downgrade anything.

use crate::protocol::labels::Labels;
use crate::protocol::names::DeploymentName;
use crate::protocol::plan::{Plan, Slot};
use crate::protocol::record::DeviceRecord;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Known {
    pub generation: u64,
    pub slots: BTreeMap<DeploymentName, Slot>,
    /// None until it has been read, or found not to exist. No plan is acted on before.
    pub record: Option<DeviceRecord>,
}

/// How a plan compared with what was known.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Merged {
    pub changed: bool,
    /// Entries that this version can't read.
    pub foreign: Vec<DeploymentName>,
    /// Deployments of which the plan knows less than the device, where that matters here.
    pub behind: Vec<DeploymentName>,
}

impl Known {
    pub(super) fn merge_plan(&mut self, plan: Plan, labels: &Labels) -> Merged {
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
        for (name, slot) in plan.deployments {
            if matches!(slot, Slot::Foreign(_)) {
                merged.foreign.push(name);
            } else if self.slots.get(&name).is_none_or(|ours| ours.generation() < slot.generation())
            {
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

    /// Tells whether anything changed, and gives the settings of which `record` knows less.
    pub(super) fn merge_record(&mut self, record: &DeviceRecord) -> (bool, Vec<String>) {
        let before = self.record.clone();
        let behind = self.record.get_or_insert_default().merge(record);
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
        known.merge_plan(plan(&[(0, 5), (1, 5), (2, 6), (3, 6)]), &Labels::new());
        let merged = known.merge_plan(plan(&[(0, 3), (2, 4)]), &Labels::new());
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
                forwards.merge_plan(plan(first), &Labels::new());
                backwards.merge_plan(plan(last), &Labels::new());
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
