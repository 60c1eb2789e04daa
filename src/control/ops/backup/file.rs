//! The bucket as one file: every key, with its exact bytes and headers.

use crate::control::error::{ErrorKind, OpResult, Remedy, StoreError};
use crate::control::identity::register;
use crate::control::identity::revocation::{self, Revoked};
use crate::control::identity::tokens::{self, JoinToken};
use crate::control::store::bucket::{Bucket, for_each};
use crate::control::upgrade::order;
use crate::protocol::keys::Key;
use crate::protocol::names::FleetName;
use crate::protocol::plan::Plan;
use crate::protocol::record::DeviceRecord;
use crate::protocol::signature::Trust;
use crate::protocol::spec::{Spec, SpecHash};
use crate::protocol::stored::{Blob, SecretValue, Stored, Unreadable};
use crate::protocol::upgrade::{BlobHash, Release};
use crate::sys::{digest, text};
use async_nats::{HeaderMap, HeaderName, HeaderValue};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

const VERSION: u32 = 1;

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
    headers: Vec<(String, String)>,
    value: Blob,
}

impl Stored for Backup {
    /// Room for a full bucket in Base64.
    const MAX_BYTES: usize = 512 << 20;
}

/// Keys that say who belongs to the fleet are merged, so that an old backup can't undo a revocation.
fn is_merged(key: &str) -> bool {
    key == revocation::KEY
        || Key::parse(key) == Some(Key::Trust)
        || register::member_of(key).is_some()
        || tokens::id_of(key).is_some()
}

impl Item {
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
        } else if Key::parse(key) == Some(Key::Trust) {
            let stored = bucket.get_leniently::<Trust>(key).await?.unwrap_or_default();
            if stored.generation >= Trust::decode(bytes).map_err(damaged)?.generation {
                return Ok(());
            }
        }
        bucket.write(key, bytes, self.header_map().unwrap_or_default()).await
    }

    fn header_map(&self) -> Option<HeaderMap> {
        let mut headers = HeaderMap::new();
        for (name, value) in &self.headers {
            headers.append(name.parse::<HeaderName>().ok()?, value.parse::<HeaderValue>().ok()?);
        }
        Some(headers)
    }
}

fn checksum(keys: &BTreeMap<String, Item>) -> String {
    digest::sha256(&serde_json::to_vec(keys).unwrap_or_default())
}

async fn read_all(bucket: &Bucket) -> Result<BTreeMap<String, Item>, StoreError> {
    let keys = bucket
        .keys(">")
        .await?
        .into_iter()
        .filter(|key| !matches!(Key::parse(key), Some(Key::Head | Key::Driver(_))));
    let items = for_each(keys, |key| async move {
        Ok(bucket
            .read(&key)
            .await?
            .map(|found| (key, Item { headers: found.headers, value: Blob(found.bytes) })))
    });
    Ok(items.await?.into_iter().flatten().collect())
}

impl Backup {
    /// The bucket as it is, which may not be whole if someone is writing to it.
    pub(super) async fn of(bucket: &Bucket) -> Result<Self, StoreError> {
        let keys = read_all(bucket).await?;
        Ok(Self { v: VERSION, fleet: bucket.fleet.clone(), sha256: checksum(&keys), keys })
    }

    /// Whether it holds nothing but the keys that the hub and `fleetctl` put back on a wiped server
    /// by themselves.
    pub fn is_hollow(&self) -> bool {
        self.keys.keys().all(|key| is_merged(key) && tokens::id_of(key).is_none())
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

    fn decoded<T: Stored>(&self, key: &Key) -> Result<T, String> {
        let item = self.keys.get(&key.to_string()).ok_or_else(|| format!("{key} is missing"))?;
        T::decode(&item.value.0).map_err(|cause: Unreadable| format!("{key} {cause}"))
    }

    /// Every value that another points at is there, and is what it should be.
    pub(super) fn check(&self) -> Result<(), String> {
        let mut references = Vec::new();
        for (name, item) in &self.keys {
            let plain = |token: &str| {
                !token.is_empty()
                    && token.chars().all(|c| c.is_ascii_alphanumeric() || "-_/=".contains(c))
            };
            if !name.split('.').all(plain) || item.header_map().is_none() {
                return Err(format!("{} is not a key that can be written", text::quote(name)));
            }
            match &Key::parse(name) {
                Some(key @ Key::Plan) => references.extend(self.decoded::<Plan>(key)?.references()),
                Some(key @ Key::Device(id)) => {
                    references.extend(self.decoded::<DeviceRecord>(key)?.references(id))
                }
                Some(key @ Key::Upgrades) => {
                    for release in order::releases(&self.decoded(key)?) {
                        references.extend(
                            self.decoded::<Release>(&release)?.chunks.into_iter().map(Key::Blob),
                        );
                        references.push(release);
                    }
                }
                _ => {}
            }
        }
        references.iter().try_for_each(|key| match key {
            Key::Spec(hash) => {
                self.decoded::<Spec>(key)?;
                let sound = self
                    .keys
                    .get(&key.to_string())
                    .is_some_and(|item| SpecHash::of(&item.value.0) == *hash);
                if sound { Ok(()) } else { Err(format!("{key} does not match its hash")) }
            }
            Key::Blob(hash) => {
                let sound = self
                    .keys
                    .get(&key.to_string())
                    .is_some_and(|item| BlobHash::of(&item.value.0) == *hash);
                if sound {
                    Ok(())
                } else {
                    Err(format!("{key} is missing, or does not match its hash"))
                }
            }
            _ => self.decoded::<SecretValue>(key).map(drop),
        })
    }

    /// The keys that the bucket has with another value.
    pub(crate) async fn differences(&self, bucket: &Bucket) -> OpResult<Vec<String>> {
        if self.fleet != bucket.fleet {
            let error =
                ErrorKind::Invalid.because(format!("the backup is of fleet {}", self.fleet));
            return Err(error.with(Remedy::UseFleet(self.fleet.clone())));
        }
        let present = read_all(bucket).await?.into_iter();
        Ok(present
            .filter(|(key, item)| {
                !is_merged(key) && self.keys.get(key).is_some_and(|ours| ours != item)
            })
            .map(|(key, _)| key)
            .collect())
    }

    /// Writes values before whatever points at them. Records come before the plan, since their
    /// labels decide what it selects.
    pub async fn restore(&self, bucket: &Bucket) -> Result<(), StoreError> {
        let round = |key: &str| match Key::parse(key) {
            Some(Key::Plan | Key::Upgrades) => 2,
            Some(Key::Device(_)) => 1,
            _ => 0,
        };
        for current in 0..3 {
            bucket.announce().await?;
            let items = self.keys.iter().filter(|(key, _)| round(key) == current);
            for_each(items, |(key, item)| item.restore(bucket, key)).await?;
        }
        Ok(())
    }
}
