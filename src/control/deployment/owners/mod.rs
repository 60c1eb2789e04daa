//! Who applies each deployment: a pipeline, or a resource in Kubernetes. Version 0.1 refuses a plan
//! with a new field, so the claims are a signed value of their own.
//!
//! A claim is written just before the plan, and says what the plan had then. A later reader can thus
//! tell a write that was cut short from one that has been taken back.

use crate::control::error::{ErrorKind, OpResult, StoreError};
use crate::control::rollout::history::{self, BY_HAND, History, Outcome, Revision, UNDO};
use crate::control::state::snapshot::FleetSnapshot;
use crate::control::store::bucket::{Bucket, OWNERS};
use crate::protocol::FORMAT;
use crate::protocol::names::DeploymentName;
use crate::protocol::plan::{Entry, Plan, Slot};
use crate::protocol::rollout::State;
use crate::protocol::spec::SpecHash;
use crate::protocol::stored::Stored;
use crate::sys::{digest, random, text};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

const MAX_OWNER: usize = 200;
/// Starts the names of the secrets that come with a resource.
pub(crate) const SUPPLIED: &str = "k8s-";
const SALT: &str = "owners.salt";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Owner(String);

impl Owner {
    pub(crate) fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for Owner {
    type Err = String;

    fn from_str(given: &str) -> Result<Self, String> {
        let is_plain = given.chars().all(|c| c.is_ascii_alphanumeric() || "-_./:@".contains(c));
        if is_plain && (1..=MAX_OWNER).contains(&given.len()) {
            return Ok(Self(given.into()));
        }
        Err(format!(
            "{} is not a valid owner; use 1 to {MAX_OWNER} letters, digits and -_./:@",
            text::quote(given)
        ))
    }
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Digests of what an owner asks for.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Input {
    /// The manifest as it was read, before its tags were pinned.
    pub manifest: String,
    /// The values of the secrets that come with it.
    pub secrets: String,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Claim {
    pub owner: Owner,
    pub input: Input,
    /// What the input came to.
    pub spec: SpecHash,
    /// A digest of that with its selector, its waves and the secrets that came with it.
    version: String,
    /// The slot's generation before the write that goes with this claim, if one does.
    after: Option<u64>,
    /// When the version was applied that a halt would bring back.
    replaced: Option<u64>,
    /// The rollout that the write was to take the place of.
    #[serde(skip_serializing_if = "Option::is_none")]
    superseded: Option<u64>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Owners {
    v: u32,
    pub claims: BTreeMap<DeploymentName, Claim>,
}

impl Default for Owners {
    fn default() -> Self {
        Self { v: FORMAT, claims: BTreeMap::new() }
    }
}

impl Stored for Owners {
    const MAX_BYTES: usize = 768 * 1024;
}

pub(crate) fn fingerprint(value: &Value) -> String {
    digest::short(value.to_string().as_bytes(), 24)
}

/// A fleet's shared secrets change without their users' owners.
fn version(Entry { selector, spec, policy, secrets, .. }: &Entry) -> String {
    let supplied = secrets.iter().filter(|(name, _)| name.as_str().starts_with(SUPPLIED));
    fingerprint(&json!([selector, spec, policy, Vec::from_iter(supplied)]))
}

impl Claim {
    pub(crate) fn new(owner: &Owner, input: Input, entry: &Entry) -> Self {
        Self {
            owner: owner.clone(),
            input,
            spec: entry.spec.clone(),
            version: version(entry),
            after: None,
            replaced: None,
            superseded: None,
        }
    }

    pub(crate) fn with_input(self, input: Input) -> Self {
        Self { input, ..self }
    }

    /// Notes that a write of the plan follows, which replaces `slot`.
    pub(super) fn precede(&mut self, slot: Option<&Slot>) {
        let entry = slot.and_then(Slot::live);
        self.after = Some(slot.map_or(0, Slot::generation));
        self.replaced = entry.and_then(history::proven).map(Entry::since);
        self.superseded =
            entry.and_then(Entry::course).filter(|one| one.is_under_way()).map(|one| one.id);
    }

    pub(crate) fn is_for(&self, entry: &Entry) -> bool {
        version(entry) == self.version
    }

    pub(crate) fn has_same_result(&self, other: &Self) -> bool {
        (&self.version, &self.input.secrets) == (&other.version, &other.input.secrets)
    }

    /// Version 0.1 leaves a claim behind when it deletes a deployment, and the name may then be used
    /// for another. That one has a history of its own, which knows nothing of the claim's versions.
    pub(crate) fn holds(&self, entry: &Entry, history: &History) -> bool {
        let is_known = |one: &Entry| self.is_for(one) || Some(one.since()) == self.replaced;
        is_known(entry)
            || Some(entry.generation) == self.after
            || history.may_be_trimmed()
            || history.revisions.iter().any(|one| is_known(&one.entry))
    }

    /// Why `entry` is not this claim's version, if that was taken back.
    fn withdrawal(&self, entry: &Entry, history: &History) -> Option<Standing> {
        let is_later = |one: &&Revision| Some(one.entry.since()) > self.after;
        let mut is_recorded = false;
        for one in history.revisions.iter().rev().filter(is_later) {
            is_recorded = self.is_for(&one.entry);
            match &one.outcome {
                Outcome::Halted(reason) if is_recorded => return Some(Standing::halted(reason)),
                _ if is_recorded => break,
                _ if one.cause.starts_with(UNDO) => return Some(Standing::Undone),
                _ => {}
            }
        }
        let has_ended = |one: &Revision| {
            Some(one.entry.since()) == self.superseded && one.outcome != Outcome::Begun
        };
        if history.revisions.iter().any(has_ended) {
            // So the write that was to replace it never came.
            None
        } else if Some(entry.since()) == self.replaced {
            Some(Standing::Halted(String::new()))
        } else {
            // The history is written after the plan, and an undo always sets `now`.
            let may_lag = entry.now && history.find(entry).is_none();
            let may_have_forgotten = !is_recorded && history.may_be_trimmed();
            (may_lag || may_have_forgotten).then_some(Standing::Undone)
        }
    }
}

/// How a deployment stands with what an owner asks for.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Standing {
    /// The input is new, or the plan lacks it.
    Due,
    /// The input is the same, but the deployment has been changed by hand.
    Drifted,
    Current,
    /// Its rollout failed, for this reason if that is known.
    Halted(String),
    /// An operator has taken it back.
    Undone,
    /// The name is another owner's, or else was applied by hand.
    Taken(Option<Owner>),
}

impl Standing {
    fn halted(reason: &str) -> Self {
        if reason == BY_HAND { Self::Undone } else { Self::Halted(reason.into()) }
    }
}

impl Owners {
    pub(crate) async fn read(bucket: &Bucket) -> Result<Self, StoreError> {
        Ok(bucket.get(OWNERS).await?.unwrap_or_default())
    }

    /// What [`Self::standing`] needs of a deployment's history, which is usually nothing.
    pub(crate) async fn history(
        &self,
        bucket: &Bucket,
        plan: &Plan,
        name: &DeploymentName,
    ) -> Result<History, StoreError> {
        match self.claims.get(name).zip(plan.entry(name)) {
            Some((claim, entry)) if !claim.is_for(entry) || entry.since != 0 => {
                history::read(bucket, name).await
            }
            _ => Ok(History::default()),
        }
    }

    /// The claim on a deployment that is in the plan.
    pub(crate) fn claim(
        &self,
        plan: &Plan,
        name: &DeploymentName,
        history: &History,
    ) -> Option<&Claim> {
        let entry = plan.entry(name)?;
        self.claims.get(name).filter(|claim| claim.holds(entry, history))
    }

    /// Pure.
    pub(crate) fn standing(
        &self,
        plan: &Plan,
        name: &DeploymentName,
        history: &History,
        owner: &Owner,
        input: &Input,
    ) -> Standing {
        let Some(entry) = plan.entry(name) else {
            return match plan.deployments.get(name) {
                Some(Slot::Foreign(_)) => Standing::Taken(None),
                _ => Standing::Due,
            };
        };
        let claim = match self.claim(plan, name, history) {
            Some(claim) if claim.owner == *owner => claim,
            other => return Standing::Taken(other.map(|claim| claim.owner.clone())),
        };
        if claim.input.manifest != input.manifest || claim.after == Some(entry.generation) {
            return Standing::Due;
        }
        let state = entry.course().map(|course| course.state);
        let standing = match state {
            _ if !claim.is_for(entry) => {
                claim.withdrawal(entry, history).unwrap_or(Standing::Drifted)
            }
            Some(State::Halted) => Standing::halted(history.last_halt(entry).unwrap_or_default()),
            _ => Standing::Current,
        };
        // A new secret may be what a halted version lacked, but must not overrule an operator.
        let is_held_by_hand = match standing {
            Standing::Undone => entry.spec != claim.spec || state.is_some(),
            Standing::Current => state == Some(State::Paused),
            _ => false,
        };
        if claim.input.secrets == input.secrets || is_held_by_hand {
            standing
        } else {
            Standing::Due
        }
    }
}

pub(crate) async fn of(
    bucket: &Bucket,
    plan: &Plan,
    name: &DeploymentName,
) -> Result<Option<Owner>, StoreError> {
    let owners = Owners::read(bucket).await?;
    let history = owners.history(bucket, plan, name).await?;
    Ok(owners.claim(plan, name, &history).map(|claim| claim.owner.clone()))
}

/// Goes into each digest of secrets, which read-only operators see. They can't read this, and so can't
/// guess a value. The first caller makes it.
pub(crate) async fn salt(bucket: &Bucket) -> OpResult<Vec<u8>> {
    loop {
        if let Some(stored) = bucket.read(SALT).await? {
            return Ok(stored.bytes);
        }
        let new = random::token::<16>().map_err(|error| ErrorKind::Failed.caused_by(error))?;
        bucket.replace(SALT, new.as_bytes(), 0).await?;
    }
}

/// Whether devices run a deployment that the plan has no word of, as after the server was wiped.
pub(crate) fn is_orphan(fleet: FleetSnapshot<'_>, name: &DeploymentName) -> bool {
    !fleet.plan.deployments.contains_key(name) && fleet.holders(name).next().is_some()
}

/// A claim for each name, or none.
pub(crate) type Claims = BTreeMap<DeploymentName, Option<Claim>>;

/// Stores `new`, unless the claims on those names are no longer as in `old`.
pub(crate) async fn exchange(bucket: &Bucket, old: &Claims, new: &Claims) -> OpResult<()> {
    let change = |owners: &mut Owners| {
        for (name, claim) in new {
            let stored = match claim {
                Some(claim) => owners.claims.insert(name.clone(), claim.clone()),
                None => owners.claims.remove(name),
            };
            if stored != *claim && Some(&stored) != old.get(name) {
                let cause = format!("someone else has just claimed {name}; try again");
                return Err(ErrorKind::Conflict.because(cause));
            }
        }
        Ok(())
    };
    bucket.try_update(OWNERS, change).await
}

/// Drops the claims on what `plan` has deleted. One that was made since the deletion stays.
pub(super) async fn release_deleted(bucket: &Bucket, plan: &Plan) -> Result<(), StoreError> {
    let change = |owners: &mut Owners| {
        owners.claims.retain(|name, claim| match plan.deployments.get(name) {
            Some(Slot::Deleted(tombstone)) => claim.after >= Some(tombstone.generation),
            _ => true,
        });
        Ok(())
    };
    bucket.update(OWNERS, change).await
}

#[cfg(test)]
mod tests;
