//! Fits a deployer's manifests to their scope, and hands their deployments over when they go.

use super::preview::Preview;
use crate::control::error::{ErrorKind, OpError, OpResult};
use crate::control::manifest::Deployment;
use crate::control::rollout::history;
use crate::control::rollout::propose::rewrite;
use crate::control::state::live::LiveFleet;
use crate::control::state::snapshot::{FleetSnapshot, ignores_scopes};
use crate::control::store::bucket::Plans;
use crate::control::store::target::{Rights, Target};
use crate::protocol::keys::Key;
use crate::protocol::names::{DeploymentName, SecretName};
use crate::protocol::plan::{Entry, Plan, SecretVersions, Slot};
use crate::protocol::scope::{Grant, SECRET_MARK};
use crate::protocol::spec::Spec;
use crate::sys::text;

fn forbidden(cause: String) -> OpError {
    ErrorKind::Forbidden.because(cause)
}

/// What a secret that this operator names is called in the fleet: a deployer's `db` is `NAME--db`.
pub(crate) fn secret_name(target: &Target, name: &SecretName) -> OpResult<SecretName> {
    match target.rights() {
        Rights::Deployer(own) if !name.as_str().contains(SECRET_MARK) => {
            format!("{own}{SECRET_MARK}{name}")
                .parse()
                .map_err(|cause| ErrorKind::Invalid.because(cause))
        }
        _ => Ok(name.clone()),
    }
}

/// Gives the secrets of a deployer's manifest their whole names. Those that are `kept` stay as they
/// are, since an edit of an admin's version must not swap one secret for another.
pub(crate) fn name_secrets(
    fleet: &LiveFleet,
    spec: &mut Spec,
    kept: &SecretVersions,
) -> OpResult<()> {
    let Some(grant) = fleet.bucket.grant.as_ref().filter(|grant| grant.deploys) else {
        return Ok(());
    };
    for secret in spec.secret_names().filter(|secret| !kept.contains_key(*secret)) {
        let own = secret_name(fleet.bucket.target(), secret)?;
        if fleet.plan.secrets.contains_key(secret) && !fleet.plan.secrets.contains_key(&own) {
            return Err(forbidden(grant.refusal(format_args!(
                    "the fleet's secret {secret} is outside the scope, and `fleetctl secret set {secret}` sets your own, {own}"
                ))));
        }
        *secret = own;
    }
    Ok(())
}

/// Adds the scope's requirements to the selector. It fails if devices would refuse the deployment, or
/// if the selector was meant for more devices than the scope has.
pub(crate) fn confine(fleet: &LiveFleet, deployment: &mut Deployment) -> OpResult<()> {
    let Some(grant) = fleet.bucket.grant.as_ref().filter(|grant| grant.deploys) else {
        return Ok(());
    };
    let Deployment { name, selector, spec, .. } = deployment;
    grant
        .check_slot(name, fleet.plan.deployments.get(name), &Slot::deleted(0))
        .map_err(forbidden)?;
    let outside =
        fleet.snapshot().selected(selector).filter(|one| !grant.selector.matches(&one.labels));
    let outside = Vec::from_iter(outside.map(|one| one.id()));
    if !outside.is_empty() {
        let devices = text::counted(&outside, "device");
        return Err(forbidden(grant.refusal(format_args!(
            "{name} selects {devices} outside the scope, so put {} in its selector",
            grant.selector
        ))));
    }
    *selector = selector.within(&grant.selector);
    grant.check_spec(spec).map_err(|cause| forbidden(format!("{name}: {cause}")))
}

/// Fails if a deployer's change would replace or delete a deployment that has a `[host]`. Devices would
/// keep that, and wait for an admin.
pub(super) async fn spare_hosts(
    fleet: &LiveFleet,
    change: impl Fn(&mut Plan, &LiveFleet) -> OpResult<()>,
) -> OpResult<()> {
    let Some(grant) = &fleet.bucket.grant else { return Ok(()) };
    let mut changed = fleet.plan.clone();
    // The write finds any other fault, in the plan as it is by then.
    let _ = change(&mut changed, fleet);
    for (name, entry) in
        fleet.plan.entries().filter(|(name, entry)| changed.entry(name) != Some(entry))
    {
        for version in entry.versions() {
            if fleet.bucket.spec(&version.spec).await?.is_some_and(|spec| spec.host.is_some()) {
                return Err(forbidden(
                    grant.refusal(format_args!("{name} has a [host], which needs the role admin")),
                ));
            }
        }
    }
    Ok(())
}

/// Counts the devices that would ignore a deployer among those that refuse.
pub(super) fn note_ignoring(fleet: &LiveFleet, preview: &mut Preview) {
    let Preview { gain, keep, refuse, .. } = preview;
    for ids in [gain, keep].into_iter().filter(|_| fleet.bucket.grant.is_some()) {
        ids.retain(|id| {
            let reason = fleet.watch.view.device(id).and_then(ignores_scopes);
            reason.map(|reason| refuse.entry(reason).or_default().push(id.clone())).is_none()
        });
    }
}

/// What only a deployer's stream has, of all that is within their scope.
#[derive(Default)]
pub(crate) struct Legacy {
    pub slots: Vec<(DeploymentName, Slot)>,
    pub secrets: SecretVersions,
    /// Names that are also in use outside the scope. Signed by an admin, their slots would remove that.
    pub contested: Vec<DeploymentName>,
}

impl Legacy {
    pub(crate) fn of(fleet: FleetSnapshot<'_>, plans: &Plans, grant: &Grant) -> Self {
        let mut legacy = Self::default();
        let (own, others): (Vec<_>, Vec<_>) =
            plans.scoped.iter().partition(|one| one.grant.key == grant.key);
        for (name, _) in plans.deployers.iter().filter(|(_, author)| **author == grant.name) {
            let slot = &plans.whole.deployments[name];
            let mut holders = fleet.members().filter(|one| one.has(name)).peekable();
            let is_held = holders.peek().is_some();
            let entries = Vec::from_iter(others.iter().filter_map(|one| one.plan.entry(name)));
            if holders.any(|one| !grant.selector.matches(&one.device.info.labels))
                || entries.iter().any(|entry| entry.generation > slot.generation())
            {
                legacy.contested.push(name.clone());
            } else if slot.live().is_some()
                || is_held
                || !entries.is_empty()
                || plans.fleets.entry(name).is_some()
            {
                legacy.slots.push((name.clone(), slot.clone()));
            }
        }
        legacy.secrets.extend(own.iter().flat_map(|one| one.plan.secrets.clone()));
        legacy.secrets.retain(|name, version| plans.fleets.secrets.get(name) < Some(version));
        legacy
    }

    /// Signs it all into the fleet's plan. No device has anything to do about that.
    pub(crate) async fn adopt(&self, fleet: &LiveFleet) -> OpResult<()> {
        let bucket = &fleet.bucket;
        let (mut slots, mut secrets) = (Vec::new(), SecretVersions::new());
        for (name, version) in &self.secrets {
            let is_there = bucket.take_over(&Key::Secret(None, name.clone(), *version)).await?;
            secrets.extend(is_there.then(|| (name.clone(), *version)));
        }
        for (name, slot) in &self.slots {
            slots.push((name, bucket.take_over_slot(name, slot.clone()).await?));
            if slot.live().is_some() {
                history::update(bucket, name, false, |_| {}).await?;
            }
        }
        let adopted = bucket.try_update(Key::Plan, |plan: &mut Plan| {
            for (name, slot) in &slots {
                // An admin has changed it meanwhile.
                if plan.deployments.get(*name).map(Slot::revision) > Some(slot.revision()) {
                    continue;
                }
                plan.generation = plan.generation.max(slot.revision());
                rewrite(plan, fleet.snapshot(), name, |generation| {
                    Ok(slot.live().map_or(Slot::deleted(generation), |entry| {
                        Slot::Live(Entry { generation, since: entry.since(), ..entry.clone() })
                    }))
                })?;
            }
            for (name, version) in &secrets {
                let latest = plan.secrets.entry(name.clone()).or_default();
                *latest = (*latest).max(*version);
            }
            Ok(())
        });
        adopted.await
    }
}
