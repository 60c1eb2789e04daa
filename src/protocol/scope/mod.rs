//! What a scoped operator may do. Devices, the hub and `fleetctl` all go by these rules.
//!
//! A root key signs the list of grants. A deployer has a plan, specs and secrets of their own, in a
//! stream of their own, and [`overlay`] lays that plan over the fleet's as far as the grant allows.

mod glob;
#[cfg(test)]
#[cfg(feature = "operator")]
mod tests;

pub(crate) use glob::Glob;

use super::command::Command;
use super::highest::Highest;
use super::labels::Labels;
use super::names::{DeploymentName, DeviceId, FleetName, SecretName};
use super::permission::Permission;
use super::plan::{Entry, Plan, RECLAIMED, Slot};
use super::selector::Selector;
use super::signature::{PublicKey, Statement};
use super::spec::{Source, Spec};
use super::stored::YEAR;
use super::stored::{Forged, Stored, Unreadable};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fmt::{self, Display};

/// The list's key in the bucket. Every login that version 0.1 made may read `spec.*`, so a new agent
/// needs no new right to learn that a fleet has no scoped operators.
pub(crate) const KEY: &str = "spec.scopes";
/// Starts the keys of a deployer's stream: `scoped.NAME.plan`.
pub(crate) const PREFIX: &str = "scoped.";
/// The wildcards whose subjects make up a deployer's stream.
#[cfg(feature = "operator")]
pub(crate) const PARTS: [&str; 2] = [">", "secret.>"];
/// Between a deployer's name and that of a secret, or of anything else that is theirs.
pub(crate) const SECRET_MARK: &str = "--";

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Scopes {
    pub v: u32,
    pub generation: u64,
    pub grants: Vec<Grant>,
}

impl Stored for Scopes {
    const MAX_BYTES: usize = 64 * 1024;
}

impl Scopes {
    /// The highest generation that a deployer may write while the fleet's plan is at `planned`.
    /// Operators believe a single device up to ten years ahead, so an admin can always overrule it. Each
    /// time they do, the plan moves up, and that must stop well short of what devices take for forged.
    pub(crate) fn limit(&self, planned: u64) -> u64 {
        let lead = planned.max(self.generation).saturating_add(9 * YEAR);
        lead.min(self.generation.saturating_add(50 * YEAR))
    }

    pub(crate) fn deployers(&self) -> impl Iterator<Item = &Grant> {
        self.grants.iter().filter(|grant| grant.deploys)
    }

    #[cfg(feature = "operator")]
    pub(crate) fn of(&self, name: &DeviceId) -> Option<&Grant> {
        self.grants.iter().find(|grant| grant.name == *name)
    }
}

/// One scoped operator.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Grant {
    pub name: DeviceId,
    /// Of their identity, as in the register.
    pub generation: u64,
    /// Their signing key. It is never in `trust`.
    pub key: PublicKey,
    /// Their account in NATS.
    pub account: PublicKey,
    /// Whether the role is deployer, rather than support.
    pub deploys: bool,
    pub selector: Selector,
    pub deployments: Glob,
    pub allow: Vec<String>,
}

/// The role and the scope.
impl Display for Grant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, selector, deployments, .. } = self;
        write!(f, "{name} has the role {}, for the deployments {deployments}", self.role())?;
        write!(f, " on the devices {selector}")
    }
}

pub(crate) fn stream(fleet: &FleetName, deployer: impl Display) -> String {
    format!("FLEET_SCOPED_{fleet}_{deployer}")
}

/// Where a key that starts with [`PREFIX`] is written. Secrets are apart from the start: whoever may
/// ask for `scoped.*.plan` can ask for `scoped.>.plan`, which the server takes for every key.
pub(crate) fn subject(fleet: &FleetName, key: &str) -> String {
    let part = if key.split('.').nth(2) == Some("secret") { "secret." } else { "" };
    format!("fleet.{fleet}.{part}{key}")
}

/// What a key of the bucket is called in a deployer's stream.
pub(crate) fn key(deployer: impl Display, inner: impl Display) -> String {
    format!("{PREFIX}{deployer}.{inner}")
}

/// The other way round.
#[cfg(feature = "operator")]
pub(crate) fn split(key: &str) -> Option<(DeviceId, &str)> {
    let (name, inner) = key.strip_prefix(PREFIX)?.split_once('.')?;
    Some((name.parse().ok()?, inner))
}

impl Grant {
    pub(crate) fn role(&self) -> &'static str {
        if self.deploys { "deployer" } else { "support" }
    }

    pub(crate) fn refusal(&self, what: impl Display) -> String {
        format!("{what}; {self}")
    }

    pub(crate) fn direct_get(&self, fleet: &FleetName, inner: impl Display) -> String {
        let subject = subject(fleet, &key(&self.name, inner));
        format!("$JS.API.DIRECT.GET.{}.{subject}", stream(fleet, &self.name))
    }

    /// Checks that this operator signed a value of their stream.
    pub(crate) fn verify(
        &self,
        fleet: &FleetName,
        inner: &str,
        signature: Option<&str>,
        body: &[u8],
    ) -> Result<(), Forged> {
        let statement = Statement { fleet, place: &key(&self.name, inner), body };
        statement.verify(signature, &|key| *key == self.key).map(drop)
    }

    pub(crate) fn owns_secret(&self, name: &SecretName) -> bool {
        let rest = name.as_str().strip_prefix(self.name.as_str());
        rest.is_some_and(|rest| rest.starts_with(SECRET_MARK))
    }

    fn check_name(&self, name: &str) -> Result<(), String> {
        match self.deployments.matches(name) && name != RECLAIMED {
            true => Ok(()),
            false => Err(self.refusal(format_args!("the deployment {name} is outside the scope"))),
        }
    }

    fn check_word(&self, needed: Permission) -> Result<(), String> {
        match self.allow.iter().any(|word| word == needed.word()) {
            true => Ok(()),
            false => Err(self.refusal(format_args!("it needs `--allow {needed}` in the scope"))),
        }
    }

    pub(crate) fn check_secret(&self, name: &SecretName) -> Result<(), String> {
        match self.owns_secret(name) {
            true => Ok(()),
            false => Err(self.refusal(format_args!("the secret {name} is outside the scope"))),
        }
    }

    /// A name that deployments share. `*` says nothing of whose such a name is, unless the scope
    /// has every device too. A name with a dot could be another deployment's own network.
    fn check_shared(&self, kind: &str, name: &str) -> Result<(), String> {
        let is_telling = !self.deployments.is_all() || self.selector == Selector::default();
        let own = format!("{}{SECRET_MARK}", self.name);
        let is_inside = name.starts_with(&own) || (is_telling && self.deployments.matches(name));
        match is_inside && !name.contains('.') {
            true => Ok(()),
            false => Err(self.refusal(format_args!(
                "the {kind} {name} is outside the scope, unlike one whose name starts with {own}"
            ))),
        }
    }

    pub(crate) fn check_spec(&self, spec: &Spec) -> Result<(), String> {
        if spec.host.is_some() {
            return Err(self.refusal("[host] needs the role admin"));
        }
        spec.permissions().into_iter().try_for_each(|needed| self.check_word(needed))?;
        for container in spec.containers.values() {
            // A device has no use for the login of a delivered image, but an admin's `fleetctl` has.
            for name in container.secrets.values().chain(&container.registry_secret) {
                self.check_secret(name)?;
            }
            if !container.tunnel.is_empty() {
                self.check_word(Permission::TunnelServices)?;
            }
            for mount in &container.volumes {
                if let Source::Shared(name) = &mount.source {
                    self.check_shared("shared volume", name)?;
                }
            }
        }
        for name in spec.networks.values().filter_map(|network| network.shared_name()) {
            self.check_shared("shared network", name)?;
        }
        spec.services.keys().try_for_each(|name| self.check_shared("service", name.as_str()))
    }

    pub(crate) fn encloses(&self, entry: &Entry) -> bool {
        // A halt would bring up whatever lies under the stable version, where no check looks.
        let is_flat = entry.stable().is_none_or(|stable| stable.rollout.is_none());
        is_flat && entry.versions().all(|version| version.selector.is_within(&self.selector))
    }

    /// Whether a deployer may put `new` in the place of `old`. Its specs are for [`Self::check_spec`].
    pub(crate) fn check_slot(
        &self,
        name: &DeploymentName,
        old: Option<&Slot>,
        new: &Slot,
    ) -> Result<(), String> {
        self.check_name(name.as_str())?;
        for slot in [old, Some(new)].into_iter().flatten() {
            match slot {
                Slot::Deleted(_) => {}
                Slot::Live(entry) if self.encloses(entry) => {}
                _ => {
                    let cause = format_args!(
                        "{name} reaches beyond the scope, by its selector in the plan"
                    );
                    return Err(self.refusal(cause));
                }
            }
        }
        let versions = new.live().into_iter().flat_map(Entry::versions);
        versions.flat_map(|one| one.secrets.keys()).try_for_each(|name| self.check_secret(name))
    }

    pub(crate) fn check_device(&self, id: &DeviceId, labels: &Labels) -> Result<(), String> {
        match self.selector.matches(labels) {
            true => Ok(()),
            false => Err(self.refusal(format_args!("the device {id} is outside the scope"))),
        }
    }

    pub(crate) fn check_command(&self, command: &Command) -> Result<(), String> {
        let name = match (command, self.deploys) {
            (Command::Ping | Command::Stats, _) | (Command::Logs(None, _), false) => return Ok(()),
            (Command::Reboot, _) => return Err(self.refusal("this needs the role admin")),
            (Command::Logs(Some(pods), _) | Command::Recreate(pods), _) => &pods.deployment,
            (Command::Exec(pods, _), false) => &pods.deployment,
            (Command::Volumes(name), _) | (Command::RemoveVolumes(name), true) => name,
            (_, true) => return Err(self.refusal("this needs the role support")),
            (_, false) => return Err(self.refusal("this needs the role deployer")),
        };
        self.check_name(name.as_str())
    }

    /// A device's own targets belong to no deployment, so only a scope with all of them has those.
    #[cfg(feature = "operator")]
    pub(crate) fn check_target(&self, target: &str) -> Result<(), String> {
        match target.split_once('.') {
            _ if self.deploys => Err(self.refusal("this needs the role support")),
            Some((deployment, _)) => self.check_name(deployment),
            None if self.deployments.is_all() => Ok(()),
            None => Err(self.refusal(format_args!("the target {target} is outside the scope"))),
        }
    }
}

/// A deployer's plan.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct ScopedPlan {
    pub grant: Grant,
    pub plan: Plan,
}

impl ScopedPlan {
    /// `limit` is from [`Scopes::limit`].
    pub(crate) fn decode(grant: &Grant, body: &[u8], limit: u64) -> Result<Self, Unreadable> {
        let plan = Plan::decode(body)?;
        match serde_json::from_slice(body) {
            Ok(Highest(highest)) if highest <= limit => Ok(Self { grant: grant.clone(), plan }),
            _ => Err(Unreadable::Damaged("it has a generation that is years ahead".into())),
        }
    }
}

/// Orders the slots of one name.
pub(crate) fn rank(slot: &Slot) -> (u64, u64) {
    (slot.generation(), slot.revision())
}

/// Puts in the place of each slot the later ones that deployers may put there, the earliest first.
/// Gives whose each slot then is, unless it is the fleet's own.
pub(crate) fn overlay<'a>(
    slots: &mut BTreeMap<DeploymentName, Slot>,
    scoped: &'a [ScopedPlan],
) -> Vec<(&'a DeploymentName, &'a Grant)> {
    let mut authors = Vec::new();
    for name in scoped.iter().flat_map(|one| one.plan.deployments.keys()) {
        let mut author = None;
        loop {
            let old = slots.get(name);
            let later = scoped.iter().filter_map(|ScopedPlan { grant, plan }| {
                let new = plan.deployments.get(name)?;
                let counts = old.map(rank) < Some(rank(new));
                (counts && grant.check_slot(name, old, new).is_ok()).then_some((grant, new))
            });
            let Some((grant, new)) = later.min_by_key(|(_, new)| rank(new)) else { break };
            slots.insert(name.clone(), new.clone());
            author = Some(grant);
        }
        authors.extend(author.map(|grant| (name, grant)));
    }
    authors
}
