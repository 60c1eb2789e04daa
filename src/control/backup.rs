//! The bucket as one file: every key, with its exact bytes and headers.

use super::bucket::{Bucket, for_each};
use super::identity::register;
use super::identity::revocation::{self, Revoked};
use super::identity::tokens::{self, Terms};
use super::{Error, upgrade};
use crate::protocol::keys::Key;
use crate::protocol::names::FleetName;
use crate::protocol::plan::Plan;
use crate::protocol::record::DeviceRecord;
use crate::protocol::signature::Trust;
use crate::protocol::spec::{Spec, SpecHash};
use crate::protocol::stored::{Blob, SecretValue, Stored, Unreadable};
use crate::protocol::upgrade::{BlobHash, Release};
use crate::sys::digest;
use async_nats::{HeaderMap, HeaderName, HeaderValue};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

const VERSION: u32 = 1;
/// Readings of a bucket that is being written to.
const ATTEMPTS: u32 = 3;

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

/// Whether the key says who belongs to the fleet, which an old backup must not turn back.
fn is_merged(key: &str) -> bool {
    key == revocation::KEY
        || Key::parse(key) == Some(Key::Trust)
        || register::member_of(key).is_some()
        || tokens::id_of(key).is_some()
}

impl Item {
    async fn restore(&self, bucket: &Bucket, key: &str) -> Result<(), Error> {
        let (bytes, damaged) = (&self.value.0, |cause| Error::Stored(key.into(), cause));
        if key == revocation::KEY {
            return Revoked::decode(bytes).map_err(damaged)?.exchange(bucket).await;
        } else if let Some(member) = register::member_of(key) {
            return register::merge(bucket, &member, &Stored::decode(bytes).map_err(damaged)?)
                .await
                .map(drop);
        } else if tokens::id_of(key).is_some() {
            // How often it was used since is not known.
            let terms = Terms { revoked: true, ..Terms::decode(bytes).map_err(damaged)? };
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

async fn read_all(bucket: &Bucket) -> Result<BTreeMap<String, Item>, Error> {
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
    /// Fails rather than make one that could not be restored.
    pub async fn take(bucket: &Bucket) -> Result<Self, Error> {
        let mut attempt = 1;
        loop {
            let keys = read_all(bucket).await?;
            let backup =
                Self { v: VERSION, fleet: bucket.fleet.clone(), sha256: checksum(&keys), keys };
            match backup.check() {
                Ok(()) => return Ok(backup),
                Err(flaw) if attempt == ATTEMPTS => {
                    return Err(Error::Refused(format!(
                        "the fleet's state is not whole: {flaw}; apply or set that again first"
                    )));
                }
                Err(_) => attempt += 1,
            }
        }
    }

    /// Whether it has only what the hub and `fleetctl` put back on a wiped server by themselves.
    pub fn is_hollow(&self) -> bool {
        self.keys.keys().all(|key| is_merged(key) && tokens::id_of(key).is_none())
    }

    pub fn read(bytes: &[u8]) -> Result<Self, String> {
        let backup = Self::decode(crate::sys::text::decode(bytes).as_bytes())
            .map_err(|cause| format!("the backup {cause}"))?;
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
    fn check(&self) -> Result<(), String> {
        let mut references = Vec::new();
        for (name, item) in &self.keys {
            let plain = |token: &str| {
                !token.is_empty()
                    && token.chars().all(|c| c.is_ascii_alphanumeric() || "-_/=".contains(c))
            };
            if !name.split('.').all(plain) || item.header_map().is_none() {
                return Err(format!(
                    "{} is not a key that can be written",
                    crate::sys::text::quote(name)
                ));
            }
            match &Key::parse(name) {
                Some(key @ Key::Plan) => references.extend(self.decoded::<Plan>(key)?.references()),
                Some(key @ Key::Device(id)) => {
                    references.extend(self.decoded::<DeviceRecord>(key)?.references(id))
                }
                Some(key @ Key::Upgrades) => {
                    for release in upgrade::releases(&self.decoded(key)?) {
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
    pub async fn conflicts(&self, bucket: &Bucket) -> Result<Vec<String>, Error> {
        if self.fleet != bucket.fleet {
            return Err(Error::Refused(format!(
                "the backup is of fleet {0}; restore it with --fleet {0}",
                self.fleet
            )));
        }
        let present = read_all(bucket).await?.into_iter();
        Ok(present
            .filter(|(key, item)| {
                !is_merged(key) && self.keys.get(key).is_some_and(|ours| ours != item)
            })
            .map(|(key, _)| key)
            .collect())
    }

    /// Values before what points at them, and records before the plan that is judged by them.
    pub async fn restore(&self, bucket: &Bucket) -> Result<(), Error> {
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
