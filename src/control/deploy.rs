//! Putting deployments into the plan and taking them out, and foretelling what that does.

use super::Error;
use super::bucket::{for_each, unix_millis};
use super::census::{Census, Member};
use crate::protocol::keys::Key;
use crate::protocol::names::{DeploymentName, DeviceId};
use crate::protocol::plan::{Entry, Plan, SecretVersions, Slot};
use crate::protocol::selector::Selector;
use crate::protocol::spec::{Spec, SpecHash};
use crate::protocol::stored::{Stored, next_generation};
use crate::protocol::workload::Verdict;
use std::collections::BTreeMap;

#[derive(Debug, Clone, PartialEq)]
pub struct Deployment {
    pub name: DeploymentName,
    pub selector: Selector,
    pub spec: Spec,
}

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
    /// Absent too if its spec can't be read.
    pub old: Option<Deployment>,
    pub gain: Vec<DeviceId>,
    pub keep: Vec<DeviceId>,
    pub lose: Vec<DeviceId>,
    /// By reason.
    pub refuse: BTreeMap<String, Vec<DeviceId>>,
    /// Devices that it selects, but that run no containers.
    pub no_runtime: usize,
    bytes: Vec<u8>,
    old_selector: Option<Selector>,
}

fn secret_versions(spec: &Spec, plan: &Plan) -> SecretVersions {
    let version = |name| plan.secrets.get(name).copied().unwrap_or(0);
    spec.secrets().into_iter().map(|name| (name.clone(), version(name))).collect()
}

/// The deployment as the plan has it, unless its spec is missing or damaged.
pub async fn current(census: &Census, name: &DeploymentName) -> Result<Option<Deployment>, Error> {
    let Some(entry) = census.plan.entry(name) else { return Ok(None) };
    let stored = census.bucket.read(Key::Spec(entry.spec.clone())).await?;
    let stored = stored.filter(|found| SpecHash::of(&found.bytes) == entry.spec);
    let spec = stored.and_then(|found| Spec::decode(&found.bytes).ok());
    Ok(spec.map(|spec| Deployment { name: name.clone(), selector: entry.selector.clone(), spec }))
}

/// The devices that have a deployment, or would once they are back.
pub fn holders<'a>(
    census: &'a Census,
    name: &'a DeploymentName,
) -> impl Iterator<Item = Member<'a>> {
    let entry = census.plan.entry(name);
    census.members().filter(move |member| match member.workload(name) {
        Some(_) => member.has(name),
        None => entry.is_some_and(|entry| member.is_selected(&entry.selector)),
    })
}

pub async fn preview(census: &mut Census, new: Deployment) -> Result<Preview, Error> {
    let Deployment { name, selector, spec } = &new;
    let bytes = spec.encode().map_err(|cause| {
        Error::Refused(format!("the spec of {name} {cause}; carry fewer files"))
    })?;
    let (hash, secrets) = (SpecHash::of(&bytes), secret_versions(spec, &census.plan));
    let needs_variables =
        spec.fill(|name| (!name.starts_with("var.")).then(|| "/dev/x".into())).is_err();
    if needs_variables || secrets.values().any(|version| *version == 0) {
        census.load_records(|member| member.is_selected(selector)).await?;
    }
    let (old, entry) = (current(census, name).await?, census.plan.entry(name));
    let has_passed = |member: Member<'_>, entry: &Entry| {
        member
            .workload(name)
            .is_some_and(|one| one.generation == entry.revision() && one.verdict == Verdict::Passed)
    };
    let effect = match entry {
        None => Effect::Created,
        Some(entry) if old.as_ref() != Some(&new) || entry.secrets != secrets => Effect::Updated,
        Some(entry) if census.generation_on_devices(name) > entry.revision() => Effect::Updated,
        Some(entry) if census.selected(selector).all(|member| has_passed(member, entry)) => {
            Effect::Unchanged
        }
        Some(_) => Effect::Retried,
    };
    let (mut gain, mut keep, mut refuse) = (Vec::new(), Vec::new(), BTreeMap::<_, Vec<_>>::new());
    for member in census.selected(selector) {
        let list = match member.refusal(spec, &secrets) {
            Some(reason) => refuse.entry(reason).or_default(),
            None if member.has(name) => &mut keep,
            None => &mut gain,
        };
        list.push(member.id().clone());
    }
    let lose = holders(census, name)
        .filter(|member| !member.is_selected(selector) && effect != Effect::Unchanged);
    let lose = lose.map(|member| member.id().clone()).collect();
    let idle = census
        .members()
        .filter(|member| member.device.info.no_runtime && selector.matches(&member.labels));
    let (no_runtime, old_selector) = (idle.count(), entry.map(|entry| entry.selector.clone()));
    Ok(Preview {
        new,
        hash,
        effect,
        old,
        gain,
        keep,
        lose,
        refuse,
        no_runtime,
        bytes,
        old_selector,
    })
}

/// Makes `slot` the plan's word on `name`, with a generation that no device has seen.
fn place(plan: &mut Plan, census: &Census, name: &DeploymentName, slot: impl FnOnce(u64) -> Slot) {
    let previous = plan.deployments.get(name).map_or(0, Slot::revision);
    let previous = previous.max(plan.generation).max(census.generation_on_devices(name));
    plan.generation = next_generation(previous, unix_millis());
    plan.deployments.insert(name.clone(), slot(plan.generation));
}

/// Applies all in one write, and brings the census's plan up to date.
pub async fn apply(census: &mut Census, previews: &[Preview]) -> Result<(), Error> {
    let changes: Vec<&Preview> =
        previews.iter().filter(|preview| preview.effect != Effect::Unchanged).collect();
    // Even one that is there: the new revision is what keeps a sweep from taking it.
    let bucket = &census.bucket;
    for_each(&changes, |one| async { bucket.put(&Key::Spec(one.hash.clone()), &one.bytes).await })
        .await?;
    let written = bucket.update(&Key::Plan, |plan: &mut Plan| {
        for Preview { new: Deployment { name, selector, spec }, hash, old_selector, .. } in &changes
        {
            let current = plan.entry(name);
            if current.is_some_and(|entry| {
                Some(&entry.selector) != old_selector.as_ref() && entry.selector != *selector
            }) {
                return Err(Error::Refused(format!(
                    "someone else has just changed where {name} runs; look, and apply again"
                )));
            }
            let attempt = current.map_or(1, |entry| entry.attempt.wrapping_add(1));
            let (selector, secrets, spec) =
                (selector.clone(), secret_versions(spec, plan), hash.clone());
            place(plan, census, name, |generation| {
                Slot::Live(Entry { generation, selector, spec, secrets, attempt })
            });
        }
        Ok(plan.clone())
    });
    census.plan = written.await?;
    Ok(())
}

/// Leaves tombstones, and brings the census's plan up to date.
pub async fn delete(census: &mut Census, names: &[DeploymentName]) -> Result<(), Error> {
    let written = census.bucket.update(&Key::Plan, |plan: &mut Plan| {
        names.iter().for_each(|name| place(plan, census, name, Slot::deleted));
        Ok(plan.clone())
    });
    census.plan = written.await?;
    Ok(())
}
