//! Making the fleet match what one owner asks for. Input that has not changed writes nothing, so a
//! pipeline or a controller can ask again and again.

use super::deploy::{self, Applied, ChangeOptions};
use super::lookup;
use super::observer::Observer;
use super::wait::Pending;
use crate::control::deployment::change;
use crate::control::deployment::owners::{self, Claim, Input, Owner, Owners, SUPPLIED, Standing};
use crate::control::deployment::preview::Effect;
use crate::control::deployment::secrets;
use crate::control::deployment::stake::Stake;
use crate::control::error::{ErrorKind, OpError, OpResult, Remedy, StoreError};
use crate::control::manifest::{self, Deployment, Manifest};
use crate::control::rollout::history::History;
use crate::control::state::live::LiveFleet;
use crate::control::store::bucket::{OWNERS, for_each};
use crate::control::store::target::Target;
use crate::protocol::keys::Key;
use crate::protocol::names::{ContainerName, DeploymentName, DeviceId, SecretName};
use crate::protocol::rollout::State;
use crate::protocol::spec::{ImageRef, SpecHash};
use crate::protocol::stored::Blob;
use crate::sys::digest;
use serde_json::json;
use std::collections::BTreeMap;

pub(crate) type Secrets = BTreeMap<SecretName, Blob>;
pub(crate) type Pins = BTreeMap<ContainerName, ImageRef>;

pub(crate) struct Request {
    pub owner: Owner,
    pub manifests: Vec<Manifest>,
    /// The owner's other deployments are deleted.
    pub prune: bool,
    /// Those whose files are in folders that were not read. To prune one is a mistake.
    pub unread: Vec<DeploymentName>,
    /// Set for a resource in Kubernetes. That adopts nothing, and uses no login of this machine's.
    pub resource: Option<Resource>,
}

#[derive(Default)]
pub(crate) struct Resource {
    /// Each name starts with the owner's [`secret_prefix`].
    pub secrets: Secrets,
    /// What its tags stood for when it was first applied.
    pub pins: Pins,
    /// Then what devices run under its name is its own, even if the server has forgotten that.
    pub was_applied: bool,
}

/// A deployment whose input has not changed.
pub(crate) struct Kept {
    pub name: DeploymentName,
    pub standing: Standing,
    pub is_paused: bool,
    /// The one in the plan.
    pub spec: SpecHash,
    pub devices: Vec<DeviceId>,
}

pub(crate) struct Pruned {
    pub name: DeploymentName,
    pub old: Option<Deployment>,
    pub devices: Vec<DeviceId>,
}

/// What an owner's change did, or in a dry run would do.
pub(crate) struct Synced {
    pub applied: Applied,
    pub kept: Vec<Kept>,
    pub pruned: Vec<Pruned>,
    /// Those that had been applied by hand.
    pub adopted: Vec<DeploymentName>,
}

impl From<Applied> for Synced {
    fn from(applied: Applied) -> Self {
        Self { applied, kept: Vec::new(), pruned: Vec::new(), adopted: Vec::new() }
    }
}

pub(crate) fn secret_prefix(owner: &Owner) -> String {
    format!("{SUPPLIED}{}-", digest::short(owner.as_str().as_bytes(), 16))
}

pub(crate) fn manifest_digest(manifest: &Manifest, options: &ChangeOptions) -> String {
    owners::fingerprint(&json!([
        manifest::to_json(&manifest.deployment),
        options.delivery.through_fleet.unwrap_or(manifest.through_fleet),
        options.delivery.platforms,
        options.pinning.off,
    ]))
}

pub(crate) fn secrets_digest(secrets: &Secrets, salt: &[u8]) -> String {
    if secrets.is_empty() { String::new() } else { owners::fingerprint(&json!([salt, secrets])) }
}

pub(crate) fn taken(name: &DeploymentName, by: Option<&Owner>) -> OpError {
    ErrorKind::Conflict.because(match by {
        Some(other) => format!("the deployment {name} belongs to {other}"),
        None => format!("the deployment {name} exists, and has no owner"),
    })
}

/// The fleet with its claims. Nothing is decided on a plan that can't be read.
struct Estate {
    fleet: LiveFleet,
    owners: Owners,
}

impl Estate {
    async fn read(fleet: LiveFleet) -> OpResult<Self> {
        if let Some(cause) = &fleet.damage {
            return Err(StoreError::Stored(Key::Plan.to_string(), cause.clone()).into());
        }
        let owners = Owners::read(&fleet.bucket).await.map_err(|error| match error {
            StoreError::Denied(_) if fleet.bucket.is_read_only() => ErrorKind::Forbidden
                .because("this fleet's read-only operators can't see owners yet")
                .with(Remedy::InitAgain),
            error => error.into(),
        })?;
        Ok(Self { fleet, owners })
    }

    async fn history(&self, name: &DeploymentName) -> Result<History, StoreError> {
        self.owners.history(&self.fleet.bucket, &self.fleet.plan, name).await
    }

    async fn standing(
        &self,
        name: &DeploymentName,
        owner: &Owner,
        input: &Input,
        options: &ChangeOptions,
    ) -> OpResult<Standing> {
        let Self { fleet, owners } = self;
        let standing = owners.standing(&fleet.plan, name, &self.history(name).await?, owner, input);
        let is_due = fleet.plan.entry(name).is_some_and(|entry| {
            let is_staged = entry.course().is_some_and(|course| course.state == State::Staged);
            (is_staged && !options.rollout.stage) || fleet.snapshot().is_behind_devices(name, entry)
        });
        Ok(if standing == Standing::Current && is_due { Standing::Due } else { standing })
    }

    /// Those of the plan that are the owner's.
    async fn of(&self, owner: &Owner) -> OpResult<Vec<DeploymentName>> {
        let claimed = self.owners.claims.iter().filter(|(_, claim)| claim.owner == *owner);
        let held = for_each(claimed, |(name, _)| async move {
            let claim = self.owners.claim(&self.fleet.plan, name, &self.history(name).await?);
            Ok(claim.map(|_| name.clone()))
        });
        Ok(held.await?.into_iter().flatten().collect())
    }

    /// None if the deployment is to be applied.
    fn keep(&self, name: &DeploymentName, standing: Standing) -> Option<Kept> {
        let entry = self.fleet.plan.entry(name)?;
        let selected = self.fleet.snapshot().selected(&entry.selector);
        matches!(standing, Standing::Current | Standing::Halted(_) | Standing::Undone).then(|| {
            Kept {
                name: name.clone(),
                standing,
                is_paused: entry.course().is_some_and(|course| course.state == State::Paused),
                spec: entry.spec.clone(),
                devices: selected.map(|one| one.id().clone()).collect(),
            }
        })
    }

    fn is_anothers_orphan(&self, name: &DeploymentName, owner: &Owner) -> bool {
        self.owners.claims.get(name).is_none_or(|claim| claim.owner != *owner)
            && owners::is_orphan(self.fleet.snapshot(), name)
    }

    async fn prune(&self, name: DeploymentName) -> OpResult<Pruned> {
        Ok(Pruned {
            old: change::current(&self.fleet, &name).await?,
            devices: self.fleet.snapshot().holders(&name).map(|one| one.id().clone()).collect(),
            name,
        })
    }

    /// Erases the secrets that came with the owner's earlier versions, unless one still uses them.
    async fn drop_secrets(&self, owner: &Owner, wanted: &Secrets) -> OpResult<()> {
        let LiveFleet { bucket, plan, .. } = &self.fleet;
        let prefix = secret_prefix(owner);
        for name in plan.secrets.keys().filter(|name| name.as_str().starts_with(&prefix)) {
            if !wanted.contains_key(name) && secrets::users(plan, name).next().is_none() {
                secrets::delete(bucket, None, name).await?;
            }
        }
        Ok(())
    }
}

/// Whether its images come from this machine, and so can change while its file does not.
fn has_local_images(manifest: &Manifest, options: &ChangeOptions) -> bool {
    let mut containers = manifest.deployment.spec.containers.values();
    options.delivery.through_fleet.unwrap_or(manifest.through_fleet)
        && (!options.delivery.sources.is_empty() || containers.any(|one| one.image.is_local()))
}

/// Changes and prunes in one write of the plan. A version that has failed is not tried again, and one
/// that was halted or undone stays so, until its input changes.
pub(crate) async fn apply(
    target: &Target,
    request: Request,
    options: &ChangeOptions,
    observer: &mut impl Observer,
) -> OpResult<Synced> {
    let Request { owner, mut manifests, prune, unread, resource } = request;
    deploy::prepare(&mut manifests, options)?;
    let mut estate =
        Estate::read(deploy::connect(target, &manifests, options, observer).await?).await?;
    let is_resource = resource.is_some();
    let Resource { secrets: supplied, pins, was_applied } = resource.unwrap_or_default();
    estate.fleet.uses_local_logins = !is_resource;
    let salt =
        if supplied.is_empty() { Vec::new() } else { owners::salt(&estate.fleet.bucket).await? };
    let secrets = secrets_digest(&supplied, &salt);

    let mut pruned = Vec::new();
    for name in if prune { estate.of(&owner).await? } else { Vec::new() } {
        if manifests.iter().all(|one| one.deployment.name != name) {
            if unread.contains(&name) {
                let cause = format!("{name} would be pruned, though a folder inside has its file");
                return Err(ErrorKind::Invalid.because(cause).with(Remedy::ReadFolders));
            }
            pruned.push(estate.prune(name).await?);
        }
    }

    let mut due = Vec::new();
    let mut inputs = BTreeMap::new();
    let mut kept = Vec::new();
    let mut adopted = Vec::new();
    for mut manifest in manifests {
        let name = manifest.deployment.name.clone();
        let input =
            Input { manifest: manifest_digest(&manifest, options), secrets: secrets.clone() };
        let standing = estate.standing(&name, &owner, &input, options).await?;
        match &standing {
            Standing::Taken(None) if !is_resource => adopted.push(name.clone()),
            Standing::Taken(by) => {
                return Err(
                    taken(&name, by.as_ref()).with(Remedy::HandOver(name, owner.to_string()))
                );
            }
            _ if is_resource && !was_applied && estate.is_anothers_orphan(&name, &owner) => {
                return Err(taken(&name, None));
            }
            _ => {}
        }
        match estate.keep(&name, standing) {
            Some(same) if !has_local_images(&manifest, options) => kept.push(same),
            _ => {
                for (container, one) in &mut manifest.deployment.spec.containers {
                    one.image = pins.get(container).unwrap_or(&one.image).clone();
                }
                inputs.insert(name, input);
                due.push(manifest);
            }
        }
    }

    let mut stake = Stake::new(estate.owners.clone(), pruned.iter().map(|one| one.name.clone()));
    let mut previews = Vec::new();
    let mut shipment = Default::default();
    if !due.is_empty() {
        secrets::supply(&mut estate.fleet, &supplied).await?;
        (previews, shipment) = deploy::preview(&mut estate.fleet, due, options, observer).await?;
    }
    let mut changes = Vec::new();
    for mut preview in previews {
        let name = preview.new.name.clone();
        let input = inputs.remove(&name).unwrap_or_default();
        let claim = Claim::new(&owner, input, &change::next_version(&estate.fleet.plan, &preview));
        // Other input may come to the same version, which is then no more to be tried again.
        if let Some(old) = estate.owners.claims.get(&name).filter(|old| old.has_same_result(&claim))
            && let Some(same) =
                estate.keep(&name, estate.standing(&name, &owner, &old.input, options).await?)
        {
            let mut renewed = old.clone();
            renewed.input = claim.input;
            stake.claim(name, renewed);
            kept.push(same);
            continue;
        } else if preview.effect == Effect::Retried {
            preview.effect = Effect::Unchanged;
        }
        stake.claim(name, claim);
        changes.push(preview);
    }

    let writes = !changes.is_empty() || !stake.is_empty();
    let mut deployments = Vec::new();
    if writes {
        let change =
            deploy::Change { previews: changes, shipment, cause: "apply", stake: Some(stake) };
        deployments = deploy::write(&mut estate.fleet, change, options, observer).await?;
    }
    if writes && is_resource {
        estate.drop_secrets(&owner, &supplied).await?;
    }

    let fleet = estate.fleet;
    // A site that is closed, or not yet open, must not fail every later change.
    let is_online = |id| fleet.watch.online(id).is_some();
    let current = kept.iter().filter(|one| {
        one.standing == Standing::Current && !one.is_paused && one.devices.iter().any(is_online)
    });
    let names = (deployments.iter().map(|one| &one.preview.new.name))
        .chain(current.map(|one| &one.name))
        .chain(pruned.iter().map(|one| &one.name));
    let names = Vec::from_iter(names.filter(|_| !options.dry_run).cloned());
    let probation = for_each(&names, |name| fleet.probation(name)).await?.into_iter().max();
    let pending = Pending::deployments(fleet, names, probation.unwrap_or_default());
    let applied = Applied { deployments, pending: pending.with_gc(writes && !options.dry_run) };
    Ok(Synced { applied, kept, pruned, adopted })
}

/// Deletes a resource's deployment and its secrets, and tells whether there was one. A deployment
/// that is not its own stays.
pub(crate) async fn remove(
    target: &Target,
    name: &DeploymentName,
    owner: &Owner,
    was_applied: bool,
    observer: &mut impl Observer,
) -> OpResult<bool> {
    let mut estate = Estate::read(LiveFleet::take(target).await?).await?;
    let is_forgotten = was_applied && !estate.fleet.plan.deployments.contains_key(name);
    let is_own = is_forgotten || estate.of(owner).await?.contains(name);
    if is_own {
        let stake = Some(Stake::new(estate.owners.clone(), [name.clone()]));
        let change =
            deploy::Change { previews: Vec::new(), shipment: Default::default(), cause: "", stake };
        deploy::write(&mut estate.fleet, change, &ChangeOptions::default(), observer).await?;
    }
    estate.drop_secrets(owner, &Secrets::new()).await?;
    Ok(is_own)
}

/// Gives a deployment to an owner, or to nobody. Whatever that applies next counts as changed input.
pub(crate) async fn hand_over(
    target: &Target,
    name: &DeploymentName,
    owner: Option<&Owner>,
    observer: &mut impl Observer,
) -> OpResult<()> {
    let fleet = lookup::fleet_with(target, name, observer).await?;
    let entry = change::planned(&fleet.plan, name)?;
    // A damaged list is mended by this.
    let old: Owners = fleet.bucket.get_leniently(OWNERS).await?.unwrap_or_default();
    let history = old.history(&fleet.bucket, &fleet.plan, name).await?;
    if owner.is_some() && old.claim(&fleet.plan, name, &history).map(|one| &one.owner) == owner {
        return Ok(());
    }
    let [old, new] =
        [old.claims.get(name).cloned(), owner.map(|one| Claim::new(one, Input::default(), entry))]
            .map(|claim| [(name.clone(), claim)].into());
    owners::exchange(&fleet.bucket, &old, &new).await
}
