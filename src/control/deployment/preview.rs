//! Works out what applying a deployment would do. Pure.

use crate::control::error::{ErrorKind, OpResult};
use crate::control::manifest::Deployment;
use crate::control::state::snapshot::{FleetSnapshot, Member};
use crate::protocol::names::DeviceId;
use crate::protocol::plan::{Plan, SecretVersions};
use crate::protocol::selector::Selector;
use crate::protocol::spec::{Spec, SpecHash};
use crate::protocol::stored::Stored;
use crate::protocol::workload::Verdict;
use std::collections::BTreeMap;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Effect {
    Created,
    Updated,
    /// The same as before, but devices where it has not passed are to try it again.
    Retried,
    Unchanged,
}

/// What applying one deployment would do.
#[derive(Debug)]
pub struct Preview {
    pub new: Deployment,
    pub hash: SpecHash,
    pub effect: Effect,
    /// The version in the plan, unless there is none or its spec can't be read.
    pub old: Option<Deployment>,
    pub gain: Vec<DeviceId>,
    pub keep: Vec<DeviceId>,
    pub lose: Vec<DeviceId>,
    /// The devices that would refuse it, by their reason.
    pub refuse: BTreeMap<String, Vec<DeviceId>>,
    /// Devices that it selects, but that run no containers.
    pub no_runtime: usize,
    /// For an edit, the generation that was edited. The write fails if the plan has moved on.
    pub amends: Option<u64>,
    /// Devices are to take it as a rollback, though it is a new revision.
    pub(crate) is_undo: bool,
    pub(super) bytes: Vec<u8>,
    pub(super) old_selector: Option<Selector>,
}

/// The current version of each secret that `spec` uses, or 0 if the fleet has none.
pub(crate) fn secret_versions(spec: &Spec, plan: &Plan) -> SecretVersions {
    let version = |name| plan.secrets.get(name).copied().unwrap_or(0);
    spec.secrets().into_iter().map(|name| (name.clone(), version(name))).collect()
}

/// Whether a device's own variables or secrets decide if it can run `spec`.
pub(crate) fn needs_records(spec: &Spec, plan: &Plan) -> bool {
    let has_variables =
        spec.fill(|name| (!name.starts_with("var.")).then(|| "/dev/x".into())).is_err();
    has_variables || secret_versions(spec, plan).values().any(|version| *version == 0)
}

fn effect(fleet: FleetSnapshot<'_>, new: &Deployment, old: Option<&Deployment>) -> Effect {
    let name = &new.name;
    let Some(entry) = fleet.plan.entry(name) else { return Effect::Created };
    // The end of a rollout is a new generation, but no new version.
    let since = entry.secrets.values().copied().fold(entry.since(), u64::max);
    let has_passed = |member: Member<'_>| {
        member.workload(name).is_some_and(|one| {
            one.generation >= since
                && one.spec == entry.spec.short()
                && one.verdict == Verdict::Passed
        })
    };
    if entry.rollout.is_some()
        || old != Some(new)
        || entry.secrets != secret_versions(&new.spec, fleet.plan)
        || fleet.is_behind_devices(name, entry)
    {
        Effect::Updated
    } else if fleet.selected(&new.selector).all(has_passed) {
        Effect::Unchanged
    } else {
        Effect::Retried
    }
}

impl Preview {
    /// The selected devices' records must have been loaded if [`needs_records`] says so.
    pub(super) fn new(
        fleet: FleetSnapshot<'_>,
        new: Deployment,
        old: Option<Deployment>,
    ) -> OpResult<Self> {
        let Deployment { name, selector, spec, .. } = &new;
        let bytes = spec.encode().map_err(|cause| {
            ErrorKind::Invalid.because(format!("the spec of {name} {cause}; carry fewer files"))
        })?;
        let effect = effect(fleet, &new, old.as_ref());
        let secrets = secret_versions(spec, fleet.plan);
        let mut gain = Vec::new();
        let mut keep = Vec::new();
        let mut refuse = BTreeMap::<_, Vec<_>>::new();
        for member in fleet.selected(selector) {
            let list = match member.refusal(spec, &secrets) {
                Some(reason) => refuse.entry(reason).or_default(),
                None if member.has(name) => &mut keep,
                None => &mut gain,
            };
            list.push(member.id().clone());
        }
        let lose = fleet
            .holders(name)
            .filter(|member| !member.is_selected(selector) && effect != Effect::Unchanged)
            .map(|member| member.id().clone())
            .collect();
        Ok(Self {
            hash: SpecHash::of(&bytes),
            effect,
            old,
            gain,
            keep,
            lose,
            refuse,
            no_runtime: fleet.matching(selector).filter(|one| one.device.info.no_runtime).count(),
            amends: None,
            bytes,
            is_undo: false,
            old_selector: fleet.plan.entry(name).map(|entry| entry.selector.clone()),
            new,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::control::manifest;
    use crate::control::state::fixture::{TestFleet, web};
    use crate::protocol::plan::{Entry, Slot};
    use serde_json::json;

    fn deployment(selector: &str, container: &str) -> Deployment {
        let source = format!(
            "name = 'web'\nselector = '{selector}'\n[containers.web]\nimage = 'a'\n{container}"
        );
        manifest::parse("web.toml".as_ref(), &source, &Default::default()).unwrap().deployment
    }

    #[test]
    fn the_same_version_is_tried_again_only_where_it_has_not_passed() {
        let same = deployment("site=paris", "");
        let mut fleet = TestFleet::new();
        let entry = Entry {
            generation: 10,
            spec: SpecHash::of(&same.spec.encode().unwrap()),
            ..fleet.entry().clone()
        };
        fleet.plan.deployments.insert(web(), Slot::Live(entry));
        let of = |fleet: &TestFleet, new| effect(fleet.snapshot(), new, Some(&same));
        assert_eq!(of(fleet.hear_state("a", "running", "passed"), &same), Effect::Unchanged);
        assert_eq!(of(fleet.hear_state("b", "rolled-back", "failed"), &same), Effect::Retried);
        let other = deployment("site=paris", "replicas = 2");
        assert_eq!(of(&fleet, &other), Effect::Updated);
        fleet.hear("b", fleet.report("running", "passed", json!({ "gen": 11 })));
        assert_eq!(of(&fleet, &same), Effect::Updated, "the plan is from a backup");
    }

    #[test]
    fn devices_are_sorted_into_those_that_gain_lose_and_refuse() {
        let mut fleet = TestFleet::new();
        fleet.hear("off", json!({})).fall_silent().hear_state("has", "running", "passed");
        fleet.hear("able", json!({ "labels": { "site": "oslo" }, "allow": ["privileged"] }));
        fleet.hear("unable", json!({ "labels": { "site": "oslo" } }));
        let new = deployment("site=oslo", "privileged = true");
        let preview = Preview::new(fleet.snapshot(), new, None).unwrap();
        assert_eq!(json!([preview.gain, preview.lose]), json!([["able"], ["has", "off"]]));
        assert_eq!(json!(Vec::from_iter(preview.refuse.values())), json!([["unable"]]));
    }
}
