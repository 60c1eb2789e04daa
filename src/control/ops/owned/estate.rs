//! What a fleet has of each owner's.

use crate::control::deployment::owners::{self, Input, Owner, Owners, SUPPLIED, Standing};
use crate::control::deployment::{change, secrets};
use crate::control::error::{ErrorKind, OpResult, Remedy, StoreError};
use crate::control::manifest::{Deployment, Manifest};
use crate::control::ops::deploy::ChangeOptions;
use crate::control::rollout::history::History;
use crate::control::state::live::LiveFleet;
use crate::control::store::bucket::for_each;
use crate::protocol::keys::Key;
use crate::protocol::names::{DeploymentName, DeviceId, SecretName};
use crate::protocol::rollout::State;
use crate::protocol::spec::SpecHash;
use crate::sys::digest;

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

impl Kept {
    /// A site that is closed, or not yet open, must not fail every later change.
    pub(super) fn is_awaited(&self, fleet: &LiveFleet) -> bool {
        let is_online = |id| fleet.watch.online(id).is_some();
        self.standing == Standing::Current && !self.is_paused && self.devices.iter().any(is_online)
    }
}

pub(crate) fn secret_prefix(owner: &Owner) -> String {
    format!("{SUPPLIED}{}-", digest::short(owner.as_str().as_bytes(), 16))
}

/// The fleet with its claims. Nothing is decided on a plan that can't be read.
pub(super) struct Estate {
    pub fleet: LiveFleet,
    pub owners: Owners,
}

impl Estate {
    pub(super) async fn read(fleet: LiveFleet) -> OpResult<Self> {
        if let Some(cause) = &fleet.damage {
            return Err(StoreError::Stored(Key::Plan.to_string(), cause.clone()).into());
        }
        let owners = Owners::read(&fleet.bucket).await.map_err(|error| match error {
            StoreError::Denied(_) if fleet.bucket.is_read_only() => ErrorKind::Forbidden
                .because("this read-only login is too old to see owners")
                .with(Remedy::InitAgain),
            error => error.into(),
        })?;
        Ok(Self { fleet, owners })
    }

    async fn history(&self, name: &DeploymentName) -> Result<History, StoreError> {
        self.owners.history(&self.fleet.bucket, &self.fleet.plan, name).await
    }

    pub(super) async fn standing(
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
    pub(super) async fn of(&self, owner: &Owner) -> OpResult<Vec<DeploymentName>> {
        let claimed = self.owners.claims.iter().filter(|(_, claim)| claim.owner == *owner);
        let held = for_each(claimed, |(name, _)| async move {
            let claim = self.owners.claim(&self.fleet.plan, name, &self.history(name).await?);
            Ok(claim.map(|_| name.clone()))
        });
        Ok(held.await?.into_iter().flatten().collect())
    }

    /// None if the deployment is to be applied.
    pub(super) fn keep(&self, name: &DeploymentName, standing: Standing) -> Option<Kept> {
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

    pub(super) fn is_anothers_orphan(&self, name: &DeploymentName, owner: &Owner) -> bool {
        self.owners.claims.get(name).is_none_or(|claim| claim.owner != *owner)
            && owners::is_orphan(self.fleet.snapshot(), name)
    }

    /// The owner's deployments that `manifests` lack. None of them may be among `unread`.
    pub(super) async fn unwanted(
        &self,
        owner: &Owner,
        manifests: &[Manifest],
        unread: &[DeploymentName],
    ) -> OpResult<Vec<Pruned>> {
        let mut all = Vec::new();
        for name in self.of(owner).await? {
            if manifests.iter().any(|one| one.deployment.name == name) {
                continue;
            } else if unread.contains(&name) {
                let cause = format!("{name} would be pruned, though a folder inside has its file");
                return Err(ErrorKind::Invalid.because(cause).with(Remedy::ReadFolders));
            }
            all.push(Pruned {
                old: change::current(&self.fleet, &name).await?,
                devices: self.fleet.snapshot().holders(&name).map(|one| one.id().clone()).collect(),
                name,
            });
        }
        Ok(all)
    }

    /// Erases the secrets that came with the owner's earlier versions, unless one still uses them.
    pub(super) async fn drop_secrets(
        &self,
        owner: &Owner,
        is_wanted: impl Fn(&SecretName) -> bool,
    ) -> OpResult<()> {
        let LiveFleet { bucket, plan, .. } = &self.fleet;
        let prefix = secret_prefix(owner);
        for name in plan.secrets.keys().filter(|name| name.as_str().starts_with(&prefix)) {
            if !is_wanted(name) && secrets::users(plan, name).next().is_none() {
                secrets::delete(bucket, None, name).await?;
            }
        }
        Ok(())
    }
}
