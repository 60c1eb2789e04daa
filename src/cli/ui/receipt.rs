//! What came of an `apply`, as JSON for a pipeline.

use super::{changes, failure};
use crate::control::deployment::preview::Effect;
use crate::control::ops::Ending;
use crate::control::ops::deploy::Changed;
use crate::control::ops::owned::Synced;
use crate::control::ops::wait::Outcome;
use crate::control::state::status::{DeploymentStatus, Phase};
use crate::protocol::names::{DeploymentName, DeviceId};
use serde::Serialize;
use serde_json::{Value, json};
use std::collections::BTreeMap;

#[derive(Default, Serialize)]
struct Item {
    effect: &'static str,
    spec: Option<String>,
    gain: usize,
    keep: usize,
    lose: usize,
    warnings: Vec<String>,
    rollout: Option<&'static str>,
    /// How many devices were in each state when the wait ended.
    states: BTreeMap<String, usize>,
    failures: Vec<Value>,
}

impl Item {
    fn of(changed: &Changed) -> Self {
        let Changed { preview, is_staged, is_resumed, first_wave, refusal, .. } = changed;
        let effect = match preview.effect {
            _ if *is_staged => "staged",
            _ if *is_resumed => "resumed",
            Effect::Retried => "retried",
            _ => changes::effect(preview),
        };
        let refusal = refusal.as_ref().map(failure::would_be_refused);
        Self {
            effect,
            spec: Some(preview.hash.short().into()),
            gain: preview.gain.len(),
            keep: preview.keep.len(),
            lose: preview.lose.len(),
            warnings: changes::remarks(changed).into_iter().chain(refusal).collect(),
            rollout: first_wave.is_some().then_some("running"),
            ..Self::default()
        }
    }

    fn count<'a>(&mut self, devices: impl Iterator<Item = (&'a DeviceId, &'a DeploymentStatus)>) {
        for (id, DeploymentStatus { phase, state, reason, .. }) in devices {
            *self.states.entry(state.to_string()).or_default() += 1;
            if *phase == Phase::Failed {
                self.failures
                    .push(json!({ "device": id, "state": state.to_string(), "reason": reason }));
            }
        }
    }
}

#[derive(Default)]
pub(crate) struct Receipt(BTreeMap<DeploymentName, Item>);

impl Receipt {
    pub(crate) fn of(Synced { applied, kept, pruned, .. }: &Synced) -> Self {
        let changed =
            applied.deployments.iter().map(|one| (one.preview.new.name.clone(), Item::of(one)));
        let mut items = BTreeMap::from_iter(changed);
        for one in kept {
            let item = Item {
                effect: changes::kept_word(one),
                spec: Some(one.spec.short().into()),
                keep: one.devices.len(),
                warnings: changes::why_held(one).into_iter().collect(),
                ..Item::default()
            };
            items.insert(one.name.clone(), item);
        }
        for one in pruned {
            let item = Item { effect: "pruned", lose: one.devices.len(), ..Item::default() };
            items.insert(one.name.clone(), item);
        }
        Self(items)
    }

    pub(crate) fn add(&mut self, outcome: &Outcome) {
        for report in
            outcome.finished.iter().chain(outcome.unfinished.iter().map(|one| &one.report))
        {
            let Some(item) = report.subject.deployment().and_then(|name| self.0.get_mut(name))
            else {
                continue;
            };
            item.rollout = Some(match report.ending {
                Some(Ending::Done) => "done",
                Some(Ending::Halted) => "halted",
                Some(Ending::Taken) => "replaced",
                None => report.state.as_str(),
            });
            let devices = report.waves.iter().flat_map(|wave| &wave.devices);
            item.count(devices.map(|(id, status)| (id, status)));
        }
        for progress in &outcome.deployments {
            if let Some(item) = self.0.get_mut(&progress.name) {
                item.count(progress.devices.iter());
            }
        }
    }

    pub(crate) fn to_json(&self, dry_run: bool, error: Option<&anyhow::Error>) -> Value {
        let items = self.0.iter().map(|(name, item)| {
            let mut item = json!(item);
            item["name"] = json!(name);
            item
        });
        json!({
            "ok": error.is_none(),
            "error": error.map(failure::message),
            "dry_run": dry_run,
            "deployments": Vec::from_iter(items),
        })
    }
}
