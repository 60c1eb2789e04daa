//! The list of scoped operators, and where their keys are.
//!
//! A deployer has a stream of their own. In their hands, `plan` or `spec.HASH` means the key in that
//! stream, so all that changes a deployment works for them as it does for an admin. A *whole* key says
//! which is meant: `scoped.NAME.plan` is a deployer's, and `plan` the fleet's.

use super::Bucket;
use super::signing::{TRUST_LASTS, headers};
use crate::control::error::StoreError;
use crate::control::error::code::STREAM_NOT_FOUND;
use crate::control::store::streams;
use crate::control::store::target::Rights;
use crate::control::store::value::{SignedTrust, StoredValue};
use crate::protocol::keys::{self, Key};
use crate::protocol::names::{DeviceId, FleetName};
use crate::protocol::scope::{self, Grant, Scopes, split};
use crate::protocol::signature::{PublicKey, Statement};
use crate::protocol::stored::Stored;
use serde::de::IgnoredAny;
use serde_json::Value;
use std::fmt::Display;
use std::sync::Arc;
use tokio::time::Instant;

/// The kinds of key that a deployer has their own of.
const OWN_KINDS: [&str; 10] =
    ["plan", "head", "spec", "secret", "history", "driver", "blob", "owners", "born", "reclaimed"];

pub(super) fn stream_lost() -> StoreError {
    StoreError::Refused(
        "NATS has lost your stream; ask an admin to run `fleetctl init` again".into(),
    )
}

/// The list as it is stored, with the root's signature.
#[derive(Clone)]
pub(crate) struct SignedScopes {
    pub scopes: Scopes,
    pub sealed: SignedTrust,
}

impl SignedScopes {
    /// Without `root`, the signature is not checked.
    pub(crate) fn open(
        sealed: SignedTrust,
        fleet: &FleetName,
        root: Option<&PublicKey>,
    ) -> Option<Self> {
        let statement = Statement { fleet, place: scope::KEY, body: sealed.body.as_bytes() };
        statement
            .verify(Some(&sealed.signature), &|key| root.is_none_or(|root| key == root))
            .ok()?;
        Some(Self { scopes: Scopes::decode(statement.body).ok()?, sealed })
    }
}

impl Bucket {
    /// The whole key that `key` stands for with this login.
    pub(super) fn locate(&self, key: impl Display) -> String {
        let key = key.to_string();
        let kind = key.split('.').next().unwrap_or_default();
        match &self.rights {
            Rights::Deployer(name) if OWN_KINDS.contains(&kind) && key != scope::KEY => {
                scope::key(name, key)
            }
            _ => key,
        }
    }

    /// Whether a whole key is in this login's own stream.
    pub(super) fn is_own(&self, key: &str) -> bool {
        matches!((&self.rights, split(key)), (Rights::Deployer(own), Some((name, _))) if *own == name)
    }

    pub(super) fn stream_of(&self, key: &str) -> String {
        split(key)
            .map_or_else(|| keys::stream(&self.fleet), |(name, _)| scope::stream(&self.fleet, name))
    }

    pub(super) fn subject_of(&self, key: &str) -> String {
        match split(key) {
            Some(_) => scope::subject(&self.fleet, key),
            None => keys::subject(&self.fleet, key),
        }
    }

    /// Each whole key that `key` may have: the fleet's, and then each deployer's.
    pub(crate) async fn places(&self, key: impl Display) -> Result<Vec<String>, StoreError> {
        let scopes = self.scopes().await?;
        let theirs = scopes.deployers().map(|grant| scope::key(&grant.name, &key));
        Ok([key.to_string()].into_iter().chain(theirs).collect())
    }

    /// The stored list if it is sound, and its sequence.
    pub(crate) async fn stored_scopes(&self) -> Result<(Option<SignedScopes>, u64), StoreError> {
        let Some(found) = self.read_at(scope::KEY).await? else { return Ok((None, 0)) };
        let root = self.signer().await?.map(|signer| &signer.root);
        let sealed = StoredValue::charter(&found);
        Ok((
            sealed.and_then(|sealed| SignedScopes::open(sealed, &self.fleet, root)),
            found.sequence,
        ))
    }

    /// As of a second ago at most. It is empty for a login that may not read deployers' plans.
    pub(crate) async fn scopes(&self) -> Result<Arc<Scopes>, StoreError> {
        let mut cached = self.scopes.lock().await;
        match &*cached {
            _ if self.rights == Rights::EarlyViewer => Ok(Arc::default()),
            Some((scopes, at)) if at.elapsed() < TRUST_LASTS => Ok(scopes.clone()),
            _ => {
                let stored = self.stored_scopes().await?.0.map(|signed| signed.scopes);
                Ok(cached.insert((Arc::new(stored.unwrap_or_default()), Instant::now())).0.clone())
            }
        }
    }

    /// Writes only if the list is still at `sequence`, and tells whether it was. Its deployers get
    /// their streams first, since NATS 2.9 doesn't answer a device about one that is missing.
    pub(crate) async fn put_scopes(
        &self,
        list: &SignedScopes,
        sequence: u64,
    ) -> Result<bool, StoreError> {
        self.create_deployer_streams(&list.scopes).await?;
        self.announce_once().await?;
        let SignedTrust { body, signature } = &list.sealed;
        let written = self
            .swap(scope::KEY, body.as_bytes(), headers(Some(signature.clone())), sequence)
            .await;
        *self.scopes.lock().await = None;
        written
    }

    pub(crate) async fn create_deployer_streams(&self, scopes: &Scopes) -> Result<(), StoreError> {
        for grant in scopes.deployers() {
            let config = streams::deployer(&self.fleet, &grant.name, self.target().replicas);
            self.connection.create_stream(&config).await?;
        }
        Ok(())
    }

    pub(crate) async fn delete_deployer_stream(&self, name: &DeviceId) -> Result<(), StoreError> {
        let at = scope::key(name, Key::Plan);
        match self.call::<IgnoredAny>("STREAM.DELETE", &at, Value::Null).await {
            Err(error) if !error.is_api(STREAM_NOT_FOUND) => Err(error),
            _ => Ok(()),
        }
    }

    /// The fleet's keys, and of the deployers' those that mean anything.
    pub(crate) async fn all_keys(&self) -> Result<Vec<String>, StoreError> {
        let mut all = self.keys(">").await?;
        // Version 0.1 restores deployers' keys into the fleet's stream, where nothing reads them.
        all.retain(|key| !key.starts_with(scope::PREFIX));
        for grant in self.scopes().await?.deployers() {
            let means = |inner: &str| match Key::parse(inner) {
                Some(
                    key @ (Key::Plan | Key::Spec(_) | Key::Secret(None, ..) | Key::History(_)),
                ) => key.to_string() == inner,
                _ => ["owners", "owners.salt"].contains(&inner),
            };
            for part in scope::PARTS {
                let theirs = self.keys(&scope::key(&grant.name, part)).await?.into_iter();
                all.extend(theirs.filter(|key| split(key).is_some_and(|(_, inner)| means(inner))));
            }
        }
        Ok(all)
    }

    pub(super) async fn find_grant(&self) -> Result<Option<Grant>, StoreError> {
        let (Rights::Support(name) | Rights::Deployer(name)) = &self.rights else {
            return Ok(None);
        };
        match self.scopes().await?.of(name) {
            Some(grant) => Ok(Some(grant.clone())),
            None => Err(StoreError::Refused(format!(
                "the fleet lists no scope for {name}; if NATS has lost its data, ask an admin to run `fleetctl init` again"
            ))),
        }
    }

    /// For a scoped operator.
    pub(super) fn needs_admin(&self) -> StoreError {
        let words = "this needs the role admin";
        StoreError::Refused(self.grant.as_ref().map_or(words.into(), |grant| grant.refusal(words)))
    }

    /// Fails for all but an admin or a deployer.
    pub(crate) fn require_deployer(&self) -> Result<(), StoreError> {
        match (&self.rights, &self.grant) {
            (Rights::Deployer(_), _) => Ok(()),
            (_, Some(grant)) => {
                Err(StoreError::Refused(grant.refusal("this needs the role deployer")))
            }
            _ => self.require_writer(),
        }
    }
}
