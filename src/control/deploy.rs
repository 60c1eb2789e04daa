//! Putting deployments into the plan and taking them out, and foretelling what that does.

use super::bucket::{for_each, unix_millis};
use super::census::{Census, Member};
use super::rollout::{self, Manner};
use super::{Error, history};
use crate::protocol::keys::Key;
use crate::protocol::names::{DeploymentName, DeviceId};
use crate::protocol::plan::{Entry, Plan, SecretVersions, Side, Slot};
use crate::protocol::rollout::{Policy, State};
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
    pub policy: Policy,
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
    /// The generation that it was worked out from, if it is an edit of that.
    pub amends: Option<u64>,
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
    version(census, name, entry).await
}

pub async fn version(
    census: &Census,
    name: &DeploymentName,
    entry: &Entry,
) -> Result<Option<Deployment>, Error> {
    let stored = census.bucket.read(Key::Spec(entry.spec.clone())).await?;
    let stored = stored.filter(|found| SpecHash::of(&found.bytes) == entry.spec);
    let spec = stored.and_then(|found| Spec::decode(&found.bytes).ok());
    Ok(spec.map(|spec| Deployment {
        name: name.clone(),
        selector: entry.selector.clone(),
        spec,
        policy: entry.policy.clone(),
    }))
}

/// The devices that have a deployment, or would once they are back.
pub fn holders<'a>(
    census: &'a Census,
    name: &'a DeploymentName,
) -> impl Iterator<Item = Member<'a>> {
    let entry = census.plan.entry(name);
    census.members().filter(move |member| match member.workload(name) {
        Some(_) => member.has(name),
        None => matches!(member.side(name, entry), Side::Latest | Side::Stable(_)),
    })
}

pub async fn preview(census: &mut Census, new: Deployment) -> Result<Preview, Error> {
    let Deployment { name, selector, spec, .. } = &new;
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
    // The end of a rollout is a new generation, but no new version.
    let has_passed = |member: Member<'_>, entry: &Entry| {
        let since = entry.secrets.values().copied().fold(entry.since(), u64::max);
        member.workload(name).is_some_and(|one| {
            one.generation >= since
                && one.spec == entry.spec.short()
                && one.verdict == Verdict::Passed
        })
    };
    let effect = match entry {
        None => Effect::Created,
        Some(entry) if entry.rollout.is_some() => Effect::Updated,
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
        amends: None,
        bytes,
        old_selector,
    })
}

/// Changes the plan in one write, brings the census's copy up to date, and adds to the history of
/// each deployment that `change` gives a new generation. Gives what kept it from doing the last.
pub async fn commit(
    census: &mut Census,
    cause: &str,
    change: impl Fn(&mut Plan, &Census) -> Result<(), Error>,
) -> Result<Option<Error>, Error> {
    let written = census.bucket.update(&Key::Plan, |plan: &mut Plan| {
        let before = plan.clone();
        change(plan, census).map(|()| (before, plan.clone()))
    });
    let (before, after) = written.await?;
    census.plan = after;
    let changed = census.plan.deployments.iter().filter(|(name, slot)| {
        before.deployments.get(*name).map(Slot::generation) != Some(slot.generation())
    });
    let recorded = for_each(changed, |(name, slot)| async {
        match slot.live() {
            Some(after) => {
                history::record(&census.bucket, name, before.entry(name), after, cause).await
            }
            None => census.bucket.remove(&Key::History(name.clone())).await,
        }
    });
    Ok(recorded.await.err())
}

fn changes(previews: &[Preview]) -> impl Iterator<Item = &Preview> {
    previews.iter().filter(|preview| preview.effect != Effect::Unchanged)
}

fn enter(
    plan: &mut Plan,
    census: &Census,
    previews: &[Preview],
    manner: &Manner,
) -> Result<(), Error> {
    for Preview {
        new: Deployment { name, selector, spec, policy },
        hash,
        old_selector,
        amends,
        ..
    } in changes(previews)
    {
        let current = plan.entry(name);
        if current.is_some_and(|entry| {
            Some(&entry.selector) != old_selector.as_ref() && entry.selector != *selector
        }) {
            return Err(Error::Refused(format!(
                "someone else has just changed where {name} runs; look, and apply again"
            )));
        }
        if amends
            .is_some_and(|generation| current.is_none_or(|entry| entry.generation != generation))
        {
            return Err(Error::Refused(format!("someone else has just changed {name}; try again")));
        }
        // A restart that is given up on is not carried on by the next version.
        let restarted = current.map_or(0, |entry| entry.stable().unwrap_or(entry).restarted);
        let version = Entry::new(selector.clone(), hash.clone(), secret_versions(spec, plan));
        rollout::propose(
            plan,
            census,
            name,
            Entry { restarted, policy: policy.clone(), ..version },
            manner,
        )?;
    }
    Ok(())
}

/// The plan as [`apply`] would leave it.
pub fn foresee(census: &Census, previews: &[Preview], manner: &Manner) -> Result<Plan, Error> {
    let mut plan = census.plan.clone();
    enter(&mut plan, census, previews, manner).map(|()| plan)
}

/// Applies all in one write. See [`commit`].
pub async fn apply(
    census: &mut Census,
    previews: &[Preview],
    manner: &Manner,
    cause: &str,
) -> Result<Option<Error>, Error> {
    // Even one that is there: the new revision is what keeps a sweep from taking it.
    let bucket = &census.bucket;
    for_each(changes(previews), |one| async {
        bucket.put(&Key::Spec(one.hash.clone()), &one.bytes).await
    })
    .await?;
    commit(census, cause, |plan, census| enter(plan, census, previews, manner)).await
}

/// Has every container of these deployments made anew. See [`commit`].
pub async fn restart(
    census: &mut Census,
    names: &[DeploymentName],
    manner: &Manner,
) -> Result<Option<Error>, Error> {
    let change = |plan: &mut Plan, census: &Census| {
        names.iter().try_for_each(|name| {
            let entry = amendable(plan, census, name, manner)?;
            let restarted = next_generation(entry.restarted, unix_millis());
            rollout::propose(plan, census, name, Entry { restarted, ..entry }, manner)
        })
    };
    commit(census, "restart", change).await
}

/// The entry, for a change that keeps its spec. Such a change must not set loose a version that is
/// only staged or was halted, or bring back one from an old backup.
pub fn amendable(
    plan: &Plan,
    census: &Census,
    name: &DeploymentName,
    manner: &Manner,
) -> Result<Entry, Error> {
    let refusal = match plan.entry(name) {
        None => format!("the plan has no deployment {name}"),
        Some(entry) if census.generation_on_devices(name) > entry.revision() => {
            format!("devices have a later version of {name} than the plan; apply it first")
        }
        Some(entry)
            if entry.course().is_some_and(|course| course.state == State::Staged)
                && !manner.supersede =>
        {
            format!(
                "a version of {name} is staged; `fleetctl rollout resume` or `undo` it first, or release it along with this by --supersede"
            )
        }
        Some(entry) if entry.course().is_some_and(|course| course.state == State::Halted) => {
            format!("the first rollout of {name} was halted; apply a version, or delete it")
        }
        Some(entry) => return Ok(entry.clone()),
    };
    Err(Error::Refused(refusal))
}

/// Leaves tombstones. See [`commit`].
pub async fn delete(census: &mut Census, names: &[DeploymentName]) -> Result<Option<Error>, Error> {
    let change = |plan: &mut Plan, census: &Census| {
        names.iter().try_for_each(|name| {
            rollout::rewrite(plan, census, name, |generation| Ok(Slot::deleted(generation)))
        })
    };
    commit(census, "", change).await
}
