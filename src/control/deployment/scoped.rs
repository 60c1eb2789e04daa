//! Fits a deployer's manifests to their scope, and hands their deployments over when they go.

use super::preview::Preview;
use crate::control::error::{ErrorKind, OpError, OpResult};
use crate::control::manifest::Deployment;
use crate::control::rollout::history;
use crate::control::rollout::propose::rewrite;
use crate::control::state::live::LiveFleet;
use crate::control::state::snapshot::ignores_scopes;
use crate::control::store::bucket::{Bucket, Plans};
use crate::protocol::keys::Key;
use crate::protocol::names::{DeploymentName, DeviceId, SecretName};
use crate::protocol::plan::{Entry, Plan, SecretVersions, Slot};
use crate::protocol::scope::SECRET_MARK;
use crate::sys::text;

fn forbidden(cause: String) -> OpError {
    ErrorKind::Forbidden.because(cause)
}

/// What a secret that this operator names is called in the fleet: a deployer's `db` is `NAME--db`.
pub(crate) fn secret_name(bucket: &Bucket, name: &SecretName) -> OpResult<SecretName> {
    match bucket.grant.as_ref().filter(|grant| grant.deploys && !grant.owns_secret(name)) {
        None => Ok(name.clone()),
        Some(grant) => format!("{}{SECRET_MARK}{name}", grant.name)
            .parse()
            .map_err(|cause| ErrorKind::Invalid.because(cause)),
    }
}

/// Adds the scope's requirements to the selector, and gives secrets their whole names. It fails if
/// devices would refuse the result, or if the selector was meant for more devices than the scope has.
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
        return Err(forbidden(
            grant.refusal(format_args!("{name} selects {devices} outside the scope")),
        ));
    }
    *selector = selector.within(&grant.selector);
    for container in spec.containers.values_mut() {
        for secret in container.secrets.values_mut().chain(&mut container.registry_secret) {
            let own = secret_name(&fleet.bucket, secret)?;
            if fleet.plan.secrets.contains_key(secret) && !fleet.plan.secrets.contains_key(&own) {
                return Err(forbidden(grant.refusal(format_args!(
                    "the fleet's secret {secret} is outside the scope, and `fleetctl secret set {secret}` sets one of your own"
                ))));
            }
            *secret = own;
        }
    }
    grant.check_spec(spec).map_err(forbidden)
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
pub(crate) struct Legacy {
    pub slots: Vec<(DeploymentName, Slot)>,
    pub secrets: SecretVersions,
}

impl Legacy {
    pub(crate) fn of(plans: &Plans, deployer: &DeviceId) -> Self {
        let names = plans.deployers.iter().filter(|(_, author)| *author == deployer);
        let slots = names.map(|(name, _)| (name.clone(), plans.whole.deployments[name].clone()));
        let own = plans.scoped.iter().filter(|one| one.grant.name == *deployer);
        let secrets = own.flat_map(|one| one.plan.secrets.clone());
        let secrets =
            secrets.filter(|(name, version)| plans.fleets.secrets.get(name) < Some(version));
        Self { slots: slots.collect(), secrets: secrets.collect() }
    }

    /// Signs it all into the fleet's plan. No device has anything to do about that.
    pub(crate) async fn adopt(&self, fleet: &LiveFleet) -> OpResult<()> {
        let bucket = &fleet.bucket;
        let deployments = self.slots.iter().cloned().collect();
        let theirs = Plan { deployments, secrets: self.secrets.clone(), ..Plan::default() };
        bucket.take_over(theirs.references().collect()).await?;
        for (name, _) in theirs.entries() {
            history::update(bucket, name, |_| {}).await?;
        }
        let adopted = bucket.try_update(Key::Plan, |plan: &mut Plan| {
            for (name, slot) in &self.slots {
                // An admin has changed it meanwhile.
                if plan.deployments.get(name).map(Slot::revision) > Some(slot.revision()) {
                    continue;
                }
                plan.generation = plan.generation.max(slot.revision());
                rewrite(plan, fleet.snapshot(), name, |generation| {
                    Ok(slot.live().map_or(Slot::deleted(generation), |entry| {
                        Slot::Live(Entry { generation, since: entry.since(), ..entry.clone() })
                    }))
                })?;
            }
            for (name, version) in &self.secrets {
                let latest = plan.secrets.entry(name.clone()).or_default();
                *latest = (*latest).max(*version);
            }
            Ok(())
        });
        adopted.await
    }
}
