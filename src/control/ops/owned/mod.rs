//! Making the fleet match what one owner asks for. Input that has not changed writes nothing, so a
//! pipeline or a controller can ask again and again.

mod estate;

pub(crate) use estate::{Kept, Pruned, secret_prefix};

use super::deploy::{self, Applied, Change, ChangeOptions};
use super::lookup;
use super::observer::Observer;
use super::wait::Pending;
use crate::control::deployment::delivery::Shipment;
use crate::control::deployment::owners::{self, Claim, Input, Owner, Owners, Standing};
use crate::control::deployment::preview::{Effect, Preview};
use crate::control::deployment::stake::Stake;
use crate::control::deployment::{change, secrets};
use crate::control::error::{ErrorKind, OpError, OpResult, Remedy};
use crate::control::manifest::{self, Manifest};
use crate::control::state::live::LiveFleet;
use crate::control::store::bucket::{OWNERS, for_each};
use crate::control::store::target::Target;
use crate::protocol::names::{ContainerName, DeploymentName, SecretName};
use crate::protocol::spec::ImageRef;
use crate::protocol::stored::Blob;
use estate::Estate;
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

/// Whether its images come from this machine, and so can change while its file does not.
fn has_local_images(manifest: &Manifest, options: &ChangeOptions) -> bool {
    let mut containers = manifest.deployment.spec.containers.values();
    options.delivery.through_fleet.unwrap_or(manifest.through_fleet)
        && (!options.delivery.sources.is_empty() || containers.any(|one| one.image.is_local()))
}

/// One owner's change, as it is worked out.
struct Draft<'a> {
    estate: Estate,
    owner: &'a Owner,
    options: &'a ChangeOptions,
    /// Of the manifests that are due.
    inputs: BTreeMap<DeploymentName, Input>,
    kept: Vec<Kept>,
    adopted: Vec<DeploymentName>,
}

impl Draft<'_> {
    async fn keeps(&self, name: &DeploymentName, input: &Input) -> OpResult<Option<Kept>> {
        let standing = self.estate.standing(name, self.owner, input, self.options).await?;
        Ok(self.estate.keep(name, standing))
    }

    /// Gives the manifests that are due, and fails if one is not the owner's to apply.
    async fn sort(
        &mut self,
        manifests: Vec<Manifest>,
        resource: Option<&Resource>,
    ) -> OpResult<Vec<Manifest>> {
        let secrets = match resource.filter(|one| !one.secrets.is_empty()) {
            Some(one) => {
                secrets_digest(&one.secrets, &owners::salt(&self.estate.fleet.bucket).await?)
            }
            None => String::new(),
        };
        let is_newcomer = resource.is_some_and(|one| !one.was_applied);
        let mut due = Vec::new();
        for manifest in manifests {
            let name = manifest.deployment.name.clone();
            let input = Input {
                manifest: manifest_digest(&manifest, self.options),
                secrets: secrets.clone(),
            };
            let standing = self.estate.standing(&name, self.owner, &input, self.options).await?;
            match &standing {
                Standing::Taken(None) if resource.is_none() => self.adopted.push(name.clone()),
                Standing::Taken(by) => {
                    let error = taken(&name, by.as_ref());
                    return Err(error.with(Remedy::HandOver(name, self.owner.to_string())));
                }
                _ if is_newcomer && self.estate.is_anothers_orphan(&name, self.owner) => {
                    return Err(taken(&name, None));
                }
                _ => {}
            }
            match self.estate.keep(&name, standing) {
                Some(same) if !has_local_images(&manifest, self.options) => self.kept.push(same),
                _ => {
                    self.inputs.insert(name, input);
                    due.push(manifest);
                }
            }
        }
        Ok(due)
    }

    /// Claims each, and gives those that change the plan.
    async fn claim(&mut self, previews: Vec<Preview>, stake: &mut Stake) -> OpResult<Vec<Preview>> {
        let mut changes = Vec::new();
        for mut preview in previews {
            let name = preview.new.name.clone();
            let input = self.inputs.remove(&name).unwrap_or_default();
            let version = change::next_version(&self.estate.fleet.plan, &preview);
            let mut claim = Claim::new(self.owner, input, &version);
            // Other input may come to the same version, which is then not tried again either.
            let old = self.estate.owners.claims.get(&name);
            if let Some(old) = old.filter(|old| old.has_same_result(&claim))
                && let Some(same) = self.keeps(&name, &old.input).await?
            {
                claim = old.clone().with_input(claim.input);
                self.kept.push(same);
            } else {
                if preview.effect == Effect::Retried {
                    preview.effect = Effect::Unchanged;
                }
                changes.push(preview);
            }
            stake.claim(name, claim);
        }
        Ok(changes)
    }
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
    let mut fleet = deploy::connect(target, &manifests, options, observer).await?;
    fleet.uses_local_logins = resource.is_none();
    let estate = Estate::read(fleet).await?;
    let pruned =
        if prune { estate.unwanted(&owner, &manifests, &unread).await? } else { Vec::new() };
    let mut stake = Stake::new(estate.owners.clone(), pruned.iter().map(|one| one.name.clone()));
    let mut draft = Draft {
        estate,
        owner: &owner,
        options,
        inputs: BTreeMap::new(),
        kept: Vec::new(),
        adopted: Vec::new(),
    };

    let mut due = draft.sort(manifests, resource.as_ref()).await?;
    if let Some(Resource { secrets, pins, .. }) = resource.as_ref().filter(|_| !due.is_empty()) {
        secrets::supply(&mut draft.estate.fleet, secrets).await?;
        for (name, one) in due.iter_mut().flat_map(|one| &mut one.deployment.spec.containers) {
            one.image = pins.get(name).unwrap_or(&one.image).clone();
        }
    }
    let (previews, shipment) = match due.is_empty() {
        true => Default::default(),
        false => deploy::preview(&mut draft.estate.fleet, due, options, observer).await?,
    };
    let previews = draft.claim(previews, &mut stake).await?;

    let Draft { mut estate, kept, adopted, .. } = draft;
    let writes = !previews.is_empty() || !stake.is_empty();
    let mut deployments = Vec::new();
    if writes {
        let change = Change { previews, shipment, cause: "apply", stake: Some(stake) };
        deployments = deploy::write(&mut estate.fleet, change, options, observer).await?;
    }
    if let Some(resource) = resource.filter(|_| writes) {
        estate.drop_secrets(&owner, |name| resource.secrets.contains_key(name)).await?;
    }

    let fleet = estate.fleet;
    let names = (deployments.iter().map(|one| &one.preview.new.name))
        .chain(kept.iter().filter(|one| one.is_awaited(&fleet)).map(|one| &one.name))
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
            Change { previews: Vec::new(), shipment: Shipment::default(), cause: "", stake };
        deploy::write(&mut estate.fleet, change, &ChangeOptions::default(), observer).await?;
    }
    estate.drop_secrets(owner, |_| false).await?;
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
