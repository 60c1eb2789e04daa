//! Puts deployments into the plan, and takes them out.

use super::owners;
use super::preview::{self, Effect, Preview, secret_versions};
use super::{scoped, tombstones};
use crate::config::document::Problems;
use crate::control::error::{ErrorKind, OpResult, Remedy, StoreError};
use crate::control::manifest::{Deployment, Manifest};
use crate::control::rollout::history;
use crate::control::rollout::propose::{RolloutOptions, propose, resumes, rewrite};
use crate::control::state::live::LiveFleet;
use crate::control::state::snapshot::{FleetSnapshot, Member};
use crate::control::store::bucket::for_each;
use crate::control::store::{audit, kept_logs};
use crate::protocol::audit::AuditEntry;
use crate::protocol::keys::Key;
use crate::protocol::names::DeploymentName;
use crate::protocol::plan::RECLAIMED;
use crate::protocol::plan::{Entry, Plan, Slot};
use crate::protocol::rollout::State;
use std::sync::atomic::{AtomicBool, Ordering};

/// The deployment as the plan has it, unless its spec is missing or damaged.
pub async fn current(
    fleet: &LiveFleet,
    name: &DeploymentName,
) -> Result<Option<Deployment>, StoreError> {
    let Some(entry) = fleet.plan.entry(name) else { return Ok(None) };
    version(fleet, name, entry).await
}

/// The deployment as `entry` has it, unless its spec is missing or damaged.
pub async fn version(
    fleet: &LiveFleet,
    name: &DeploymentName,
    entry: &Entry,
) -> Result<Option<Deployment>, StoreError> {
    Ok(fleet.bucket.spec(&entry.spec).await?.map(|spec| Deployment {
        name: name.clone(),
        selector: entry.selector.clone(),
        spec,
        policy: entry.policy.clone(),
    }))
}

/// Fits a Compose file's folders to the version that runs, and to the selected devices' agents.
pub(crate) async fn follow(fleet: &LiveFleet, manifest: &mut Manifest) -> OpResult<()> {
    if !manifest.is_compose() {
        return Ok(());
    }
    let Deployment { name, selector, .. } = &manifest.deployment;
    let current = current(fleet, name).await?.map(|one| one.spec);
    let has_old_agents = fleet.snapshot().selected(selector).any(|one| one.has_first_agent());
    let followed = manifest.follow(current.as_ref(), has_old_agents);
    followed.map_err(|problem| ErrorKind::Invalid.caused_by(Problems::from(problem)))
}

/// Fetches what it takes to tell what applying `new` would do.
pub(crate) async fn preview(fleet: &mut LiveFleet, mut new: Deployment) -> OpResult<Preview> {
    scoped::confine(fleet, &mut new)?;
    if new.name.as_str() == RECLAIMED {
        return Err(ErrorKind::Invalid.because(format!("the name {RECLAIMED} is reserved")));
    } else if preview::needs_records(&new.spec, &fleet.plan) {
        fleet.load_records(|member| member.is_selected(&new.selector)).await?;
    }
    let old = current(fleet, &new.name).await?;
    let mut preview = Preview::new(fleet.snapshot(), new, old)?;
    scoped::note_ignoring(fleet, &mut preview);
    Ok(preview)
}

/// A change that is in the plan.
#[must_use]
pub(crate) struct Committed {
    /// Why the histories could not be brought up to date. The next change mends them.
    pub history_error: Option<StoreError>,
}

/// Changes the plan in one write, and brings `fleet.plan` up to date. Each deployment that got a new
/// generation then gets a line in its history, with `cause`.
pub(crate) async fn commit(
    fleet: &mut LiveFleet,
    cause: &str,
    change: impl Fn(&mut Plan, &LiveFleet) -> OpResult<()>,
) -> OpResult<Committed> {
    // A build or a question may have taken minutes, and a first wave is picked from those who are online.
    fleet.watch.refresh().await;
    scoped::spare_hosts(fleet, &change).await?;
    let mut tried = (Plan::default(), Plan::default());
    let written = fleet.bucket.update_plan(|plan| {
        if !has_landed(&tried.0, &tried.1, plan) {
            let before = plan.clone();
            change(plan, fleet)?;
            tried = (before, plan.clone());
        }
        Ok(())
    });
    let (stored, ()) = written.await?;
    fleet.plan = stored;
    fleet.damage = None;
    let (before, own) = tried;
    audit::record(&fleet.bucket, audit_entries(fleet.snapshot(), &before, &own, cause)).await;
    let changed = own.deployments.iter().filter(|(name, slot)| {
        before.deployments.get(*name).map(Slot::generation) != Some(slot.generation())
    });
    let deletes = changed.clone().any(|(_, slot)| slot.live().is_none());
    let recorded = for_each(changed, |(name, slot)| async {
        match slot.live() {
            Some(after) => {
                history::record(&fleet.bucket, name, before.entry(name), after, cause).await
            }
            None => fleet.bucket.remove(&Key::History(name.clone())).await,
        }
    });
    let mut history_error = recorded.await.err();
    if deletes {
        history_error = history_error.or(owners::release_deleted(&fleet.bucket, &own).await.err());
    }
    Ok(Committed { history_error })
}

/// One for each deployment that was changed, or else for the secret that none uses.
fn audit_entries(
    fleet: FleetSnapshot<'_>,
    before: &Plan,
    after: &Plan,
    cause: &str,
) -> Vec<AuditEntry> {
    let changed =
        after.deployments.iter().filter(|(name, slot)| before.deployments.get(*name) != Some(slot));
    let entries = changed.map(|(name, slot)| {
        let (action, detail) = match slot.live() {
            Some(entry) => {
                let state = entry.course().map(|course| format!(", {}", course.state.as_str()));
                (
                    cause,
                    format!(
                        "spec {} on {}{}",
                        entry.spec.short(),
                        entry.selector,
                        state.unwrap_or_default()
                    ),
                )
            }
            None => ("delete", String::new()),
        };
        let selects =
            |one: &Member<'_>| slot.live().is_some_and(|new| one.is_selected(&new.selector));
        let devices = fleet.members().filter(|one| one.has(name) || selects(one));
        let entry = AuditEntry::new(action, &detail).on(devices.map(|one| one.id()));
        AuditEntry { deployment: name.to_string(), change: slot.change(), ..entry }
    });
    let mut entries = Vec::from_iter(entries);
    if entries.is_empty() && before.secrets != after.secrets {
        entries.push(AuditEntry::new(cause, ""));
    }
    entries
}

/// Whether `stored` has what a try to turn `before` into `after` wrote. A write whose answer was lost
/// may have been stored, and then been followed by another writer's.
fn has_landed(before: &Plan, after: &Plan, stored: &Plan) -> bool {
    let written =
        after.deployments.iter().filter(|(name, slot)| before.deployments.get(*name) != Some(slot));
    let mut written = written.peekable();
    written.peek().is_some()
        && written.all(|(name, slot)| stored.deployments.get(name) == Some(slot))
}

fn changes(previews: &[Preview]) -> impl Iterator<Item = &Preview> {
    previews.iter().filter(|preview| preview.effect != Effect::Unchanged)
}

pub(crate) fn next_version(plan: &Plan, preview: &Preview) -> Entry {
    let Deployment { name, selector, spec, policy } = &preview.new;
    // If a restart's rollout was abandoned, the next version doesn't carry that restart on.
    let restarted = plan.entry(name).map_or(0, |entry| entry.stable().unwrap_or(entry).restarted);
    let version = Entry::new(selector.clone(), preview.hash.clone(), secret_versions(spec, plan));
    Entry { restarted, policy: policy.clone(), ..version }
}

/// Enters the previewed versions in `plan`, unless someone has changed what they were based on. Pure.
pub(crate) fn enter(
    plan: &mut Plan,
    fleet: FleetSnapshot<'_>,
    previews: &[Preview],
    options: &RolloutOptions,
) -> OpResult<()> {
    for preview in changes(previews) {
        let Deployment { name, selector, .. } = &preview.new;
        let current = plan.entry(name);
        let was_moved = current.is_some_and(|entry| {
            Some(&entry.selector) != preview.old_selector.as_ref() && entry.selector != *selector
        });
        if was_moved {
            let cause =
                format!("someone else has just changed where {name} runs; look, and apply again");
            return Err(ErrorKind::Conflict.because(cause));
        } else if preview.amends.is_some() && preview.amends != current.map(|one| one.generation) {
            let cause = format!("someone else has just changed {name}; try again");
            return Err(ErrorKind::Conflict.because(cause));
        }
        propose(plan, fleet, name, next_version(plan, preview), options)?;
        if preview.is_undo
            && let Some(Slot::Live(entry)) = plan.deployments.get_mut(name)
        {
            entry.mark_as_undo();
        }
    }
    Ok(())
}

/// Stores the specs, and then enters them all in the plan in one write.
pub(crate) async fn apply(
    fleet: &mut LiveFleet,
    previews: &[Preview],
    options: &RolloutOptions,
    cause: &str,
) -> OpResult<Committed> {
    apply_after(fleet, previews, options, cause, |_, _| Ok(())).await
}

/// As [`apply`], with a further change that goes first in the same write.
pub(super) async fn apply_after(
    fleet: &mut LiveFleet,
    previews: &[Preview],
    options: &RolloutOptions,
    cause: &str,
    first: impl Fn(&mut Plan, FleetSnapshot<'_>) -> OpResult<()>,
) -> OpResult<Committed> {
    fleet.bucket.require_deployer()?;
    let bytes = changes(previews).map(|one| one.bytes.len()).sum();
    // A way back needs no new spec, and must not depend on room for one.
    let is_stored = |one: &Preview| fleet.bucket.read(Key::Spec(one.hash.clone()));
    if bytes > 0
        && let Err(error) = fleet.bucket.require_room(bytes).await
        && for_each(changes(previews), is_stored).await?.iter().any(Option::is_none)
    {
        return Err(error.into());
    }
    let new = changes(previews)
        .map(|one| &one.new.name)
        .filter(|name| !fleet.plan.deployments.contains_key(*name));
    for_each(new, |name| tombstones::note_birth(fleet, name)).await?;
    if fleet.bucket.grant.is_none() && previews.iter().any(|one| one.new.spec.keep_logs.is_some()) {
        kept_logs::make_stream(fleet.bucket.target()).await?;
    }
    store_specs(fleet, previews).await?;
    let read = fleet.plan.clone();
    let was_overtaken = AtomicBool::new(false);
    let change = |plan: &mut Plan, fleet: &LiveFleet| {
        was_overtaken.store(*plan != read, Ordering::Relaxed);
        first(plan, fleet.snapshot())?;
        enter(plan, fleet.snapshot(), previews, options)
    };
    let mut committed = commit(fleet, cause, change).await?;
    // Gc may erase a spec that is older than a plan which doesn't use it.
    if was_overtaken.into_inner() {
        store_specs(fleet, previews).await?;
    }
    for Preview { new, .. } in previews.iter().filter(|one| one.effect != Effect::Updated) {
        if let Some(entry) =
            read.entry(&new.name).filter(|entry| entry.since != 0).and(fleet.plan.entry(&new.name))
        {
            let noted = history::reaffirm(&fleet.bucket, &new.name, entry, cause).await;
            committed.history_error = committed.history_error.or(noted.err());
        }
    }
    Ok(committed)
}

/// One that is there already is written again too, which keeps gc from erasing it meanwhile.
async fn store_specs(fleet: &LiveFleet, previews: &[Preview]) -> Result<(), StoreError> {
    let stored = for_each(changes(previews), |one| async {
        fleet.bucket.put(&Key::Spec(one.hash.clone()), &one.bytes).await
    });
    stored.await.map(drop)
}

/// Has devices make every container of these deployments anew.
pub(crate) async fn restart(
    fleet: &mut LiveFleet,
    names: &[DeploymentName],
    options: &RolloutOptions,
) -> OpResult<Committed> {
    let change = |plan: &mut Plan, fleet: &LiveFleet| {
        for name in names {
            let entry = amendable(plan, fleet.snapshot(), name, options)?;
            // A restart that is under way is taken up again.
            let is_restarting =
                entry.stable().is_some_and(|stable| stable.restarted != entry.restarted);
            if is_restarting && resumes(plan, name, &entry, options) {
                continue;
            }
            let restarted = fleet.snapshot().next_for_plan(entry.restarted.max(plan.generation));
            propose(plan, fleet.snapshot(), name, Entry { restarted, ..entry }, options)?;
        }
        Ok(())
    };
    commit(fleet, "restart", change).await
}

pub(crate) fn planned<'a>(plan: &'a Plan, name: &DeploymentName) -> OpResult<&'a Entry> {
    plan.entry(name)
        .ok_or_else(|| ErrorKind::NotFound.because(format!("the plan has no deployment {name}")))
}

/// The entry, for a change that keeps its spec. Such a change must not release a version that is
/// only staged or was halted, or bring back one from an old backup.
pub(crate) fn amendable(
    plan: &Plan,
    fleet: FleetSnapshot<'_>,
    name: &DeploymentName,
    options: &RolloutOptions,
) -> OpResult<Entry> {
    let entry = planned(plan, name)?;
    let conflict = |cause: String| ErrorKind::Conflict.because(cause);
    match entry.course().map(|rollout| rollout.state) {
        _ if fleet.is_behind_devices(name, entry) => Err(conflict(format!(
            "devices have a later version of {name} than the plan; apply it first"
        ))),
        Some(State::Staged) if !options.supersede => {
            Err(conflict(format!("a version of {name} is staged")).with(Remedy::ReleaseStaged))
        }
        Some(State::Halted) => Err(conflict(format!(
            "the first rollout of {name} was halted; apply a version, or delete it"
        ))),
        _ => Ok(entry.clone()),
    }
}

/// Replaces each with a tombstone, which is what tells devices to remove it. Pure.
pub(super) fn bury(
    plan: &mut Plan,
    fleet: FleetSnapshot<'_>,
    names: &[DeploymentName],
) -> OpResult<()> {
    names
        .iter()
        .try_for_each(|name| rewrite(plan, fleet, name, |generation| Ok(Slot::deleted(generation))))
}

pub(crate) async fn delete(fleet: &mut LiveFleet, names: &[DeploymentName]) -> OpResult<Committed> {
    commit(fleet, "", |plan, fleet| bury(plan, fleet.snapshot(), names)).await
}
