//! The bucket as one file: every key, with its exact bytes and headers.

use super::check::Check;
use crate::control::error::{ErrorKind, OpResult, Remedy, StoreError};
use crate::control::identity::register;
use crate::control::identity::revocation::{self, Revoked};
use crate::control::identity::tokens::{self, JoinToken};
use crate::control::ops::gc::{self, roster::EXPECTED};
use crate::control::store::bucket::{Bucket, SignedScopes, for_each, is_signed};
use crate::control::store::value::StoredValue;
use crate::protocol::delta;
use crate::protocol::enroll::TokenId;
use crate::protocol::keys::Key;
use crate::protocol::names::FleetName;
use crate::protocol::scope::{self, Grant, Scopes};
use crate::protocol::signature::Trust;
use crate::protocol::stored::{Blob, Stored};
use crate::sys::text;
use async_nats::{HeaderMap, HeaderName, HeaderValue};
use data_encoding::HEXLOWER;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::time::UNIX_EPOCH;

pub(super) const VERSION: u32 = 1;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Backup {
    v: u32,
    pub fleet: FleetName,
    /// Of `keys` as compact JSON.
    sha256: String,
    pub keys: BTreeMap<String, Item>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Item {
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) headers: Vec<(String, String)>,
    pub(super) value: Blob,
}

impl Stored for Backup {
    /// The bucket of 100,000 devices at its fullest, in Base64.
    const MAX_BYTES: usize = 1536 << 20;
}

/// Keys that say who belongs to the fleet are merged, so that an old backup can't undo a revocation.
fn is_merged(key: &str) -> bool {
    key == revocation::KEY
        || key == scope::KEY
        || Key::parse(key) == Some(Key::Trust)
        || register::member_of(key).is_some()
        || tokens::id_of(key).is_some()
}

/// Whether the hub, `fleetctl` or a device would put the key back on a wiped server by themselves.
pub(super) fn is_hollow(key: &str) -> bool {
    (is_merged(key) && tokens::id_of(key).is_none())
        || key.starts_with(EXPECTED)
        || key.starts_with("options.")
        || key.starts_with("identity.oidc.")
}

impl Item {
    pub(super) async fn read(bucket: &Bucket, key: &str) -> Result<Option<Self>, StoreError> {
        Ok(bucket.read(key).await?.map(|mut found| {
            // It tells of one write, and is no part of the value.
            found.headers.retain(|(name, _)| name != delta::HEADER);
            Self { headers: found.headers, value: Blob(found.bytes) }
        }))
    }

    async fn restore(&self, bucket: &Bucket, key: &str) -> Result<(), StoreError> {
        let bytes = &self.value.0;
        let damaged = |cause| StoreError::Stored(key.into(), cause);
        if key == revocation::KEY {
            return Revoked::decode(bytes).map_err(damaged)?.exchange(bucket).await;
        } else if let Some(principal) = register::member_of(key) {
            return register::merge(bucket, &principal, &Stored::decode(bytes).map_err(damaged)?)
                .await
                .map(drop);
        } else if tokens::id_of(key).is_some() {
            // A restored token is revoked, since nobody knows how often it was used after the backup.
            let terms = JoinToken { revoked: true, ..JoinToken::decode(bytes).map_err(damaged)? };
            return bucket.replace(key, &terms.encode().map_err(damaged)?, 0).await.map(drop);
        } else if key == scope::KEY {
            return self.restore_scopes(bucket).await;
        } else if let Some((name, inner)) = scope::split(key) {
            // Its deployer may have been revoked since, and the name given to another.
            let signature = self.headers.first().map(|(_, value)| value.as_str());
            let is_theirs = |grant: &Grant| {
                !is_signed(inner) || grant.verify(&bucket.fleet, inner, signature, bytes).is_ok()
            };
            if !bucket
                .scopes()
                .await?
                .of(&name)
                .is_some_and(|grant| grant.deploys && is_theirs(grant))
            {
                return Ok(());
            }
        } else if Key::parse(key) == Some(Key::Trust) {
            let stored = bucket.get_leniently::<Trust>(key).await?.unwrap_or_default();
            if stored.generation >= Trust::decode(bytes).map_err(damaged)?.generation {
                return Ok(());
            }
        }
        bucket.write(key, bytes, self.header_map().unwrap_or_default()).await
    }

    async fn restore_scopes(&self, bucket: &Bucket) -> Result<(), StoreError> {
        let value = StoredValue {
            sequence: 0,
            time: UNIX_EPOCH,
            headers: self.headers.clone(),
            bytes: self.value.0.clone(),
        };
        let ours =
            value.charter().and_then(|sealed| SignedScopes::open(sealed, &bucket.fleet, None));
        match (ours, bucket.stored_scopes().await?) {
            (Some(ours), (Some(stored), _))
                if stored.scopes.generation >= ours.scopes.generation =>
            {
                bucket.create_deployer_streams(&stored.scopes).await
            }
            (Some(ours), (_, sequence)) => bucket.put_scopes(&ours, sequence).await.map(drop),
            (None, _) => Ok(()),
        }
    }

    pub(super) fn check(&self, key: &str, check: &mut Check) -> Result<(), String> {
        check.add(key, &self.value.0)?;
        self.header_map()
            .map(drop)
            .ok_or_else(|| format!("{key} has a header that can't be written"))
    }

    fn header_map(&self) -> Option<HeaderMap> {
        let mut headers = HeaderMap::new();
        for (name, value) in &self.headers {
            headers.append(name.parse::<HeaderName>().ok()?, value.parse::<HeaderValue>().ok()?);
        }
        Some(headers)
    }
}

/// The SHA-256 of `keys` as compact JSON, taken one key at a time.
pub(super) struct Checksum {
    context: ring::digest::Context,
    is_empty: bool,
}

impl Checksum {
    pub(super) fn new() -> Self {
        let mut context = ring::digest::Context::new(&ring::digest::SHA256);
        context.update(b"{");
        Self { context, is_empty: true }
    }

    pub(super) fn add(&mut self, key: &str, item: &Item) {
        let json = serde_json::to_vec(&BTreeMap::from([(key, item)])).unwrap_or_default();
        if !std::mem::take(&mut self.is_empty) {
            self.context.update(b",");
        }
        self.context.update(&json[1..json.len() - 1]);
    }

    pub(super) fn finish(mut self) -> String {
        self.context.update(b"}");
        HEXLOWER.encode(self.context.finish().as_ref())
    }
}

fn checksum(keys: &BTreeMap<String, Item>) -> String {
    let mut checksum = Checksum::new();
    keys.iter().for_each(|(key, item)| checksum.add(key, item));
    checksum.finish()
}

impl Backup {
    /// The whole bucket in memory, which may not be consistent if someone is writing to it.
    pub(super) async fn of(bucket: &Bucket) -> Result<Self, StoreError> {
        let names = bucket.all_keys().await?.into_iter().filter(|key| !gc::is_transient(key));
        let items = for_each(names, |key| async move {
            Ok(Item::read(bucket, &key).await?.map(|item| (key, item)))
        });
        let keys = items.await?.into_iter().flatten().collect();
        Ok(Self { v: VERSION, fleet: bucket.fleet.clone(), sha256: checksum(&keys), keys })
    }

    /// Whether it holds nothing but the keys that come back to a wiped server by themselves.
    pub fn is_hollow(&self) -> bool {
        self.keys.keys().all(|key| is_hollow(key))
    }

    pub fn read(bytes: &[u8]) -> Result<Self, String> {
        let json = text::refuse_nul(text::decode(bytes)).map_err(|cause| cause.to_string())?;
        let backup =
            Self::decode(json.as_bytes()).map_err(|cause| format!("the backup {cause}"))?;
        if backup.sha256 != checksum(&backup.keys) {
            return Err("the backup is damaged: its checksum does not match".into());
        }
        backup.check().map_err(|flaw| format!("the backup is not whole: {flaw}"))?;
        Ok(backup)
    }

    pub(super) fn check(&self) -> Result<(), String> {
        let mut check = Check::default();
        self.keys.iter().try_for_each(|(key, item)| item.check(key, &mut check))?;
        check.finish()
    }

    /// Those who have a plan in it.
    pub(super) fn deployers(&self) -> Vec<Grant> {
        let list = self.keys.get(scope::KEY).and_then(|item| Scopes::decode(&item.value.0).ok());
        let mut grants = list.unwrap_or_default().grants;
        grants.retain(|grant| self.keys.contains_key(&scope::key(&grant.name, Key::Plan)));
        grants
    }

    /// The tokens that could still admit a device at `now`.
    pub(super) fn valid_tokens(&self, now: u64) -> impl Iterator<Item = TokenId> {
        let is_valid = move |item: &Item| {
            JoinToken::decode(&item.value.0).is_ok_and(|token| token.spent(now).is_none())
        };
        self.keys
            .iter()
            .filter_map(move |(key, item)| tokens::id_of(key).filter(|_| is_valid(item)))
    }

    /// The keys that the bucket has with another value.
    pub(crate) async fn differences(&self, bucket: &Bucket) -> OpResult<Vec<String>> {
        if self.fleet != bucket.fleet {
            let error =
                ErrorKind::Invalid.because(format!("the backup is of fleet {}", self.fleet));
            return Err(error.with(Remedy::UseFleet(self.fleet.clone())));
        }
        let replaced = self.keys.iter().filter(|(key, _)| !is_merged(key));
        let differing = for_each(replaced, |(key, ours)| async move {
            Ok(Item::read(bucket, key)
                .await?
                .is_some_and(|theirs| theirs != *ours)
                .then(|| key.clone()))
        });
        Ok(differing.await?.into_iter().flatten().collect())
    }

    /// Writes values before whatever points at them. Records come before the plan, since their
    /// labels decide what it selects.
    pub async fn restore(&self, bucket: &Bucket) -> Result<(), StoreError> {
        let round = |key: &str| match Key::parse(scope::split(key).map_or(key, |(_, inner)| inner))
        {
            Some(Key::Plan | Key::Upgrades) => 3,
            Some(Key::Device(_)) => 2,
            // It says which deployers have a stream.
            _ if key == scope::KEY => 0,
            _ => 1,
        };
        for current in 0..4 {
            bucket.announce().await?;
            let items = self.keys.iter().filter(|(key, _)| round(key) == current);
            for_each(items, |(key, item)| item.restore(bucket, key)).await?;
        }
        Ok(())
    }
}
