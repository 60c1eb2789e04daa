//! Signs what is written to the bucket, and checks what is read, since an operator is no safer from
//! a hostile server than a device.

use super::Bucket;
use crate::control::error::StoreError;
use crate::control::store::signer::Signer;
use crate::control::store::target::Rights;
use crate::control::store::value::SignedTrust;
use crate::control::store::value::StoredValue;
use crate::protocol::keys::Key;
use crate::protocol::names::DeviceId;
use crate::protocol::scope;
use crate::protocol::signature::{HEADER, Statement};
use crate::protocol::stored::{Forged, Stored, Unreadable};
use crate::sys::text;
use async_nats::HeaderMap;
use std::time::Duration;
use tokio::time::Instant;

pub(super) const TRUST_LASTS: Duration = Duration::from_secs(1);
const UNSIGNED: &str = "this fleet's devices take only what is signed; use a context that has a signing key, or pass --signing-key";

/// The key that says who applies each deployment. Devices don't read it.
pub(crate) const OWNERS: &str = "owners";

pub(crate) fn is_signed(key: &str) -> bool {
    key == OWNERS || Key::parse(key).is_some_and(|key| key.is_signed())
}

fn refusal(error: anyhow::Error) -> StoreError {
    StoreError::Refused(text::chain(error.as_ref()))
}

pub(super) fn headers(signature: Option<String>) -> HeaderMap {
    let mut headers = HeaderMap::new();
    if let Some(signature) = signature {
        headers.insert(HEADER, signature);
    }
    headers
}

impl Bucket {
    /// The operator's key. It trusts the list of keys in its own file or the server's, whichever is
    /// later.
    pub async fn signer(&self) -> Result<Option<&Signer>, StoreError> {
        let loaded = self.signer.get_or_try_init(async || {
            let Some(path) = &self.target().signing_key else { return Ok(None) };
            let mut signer = Signer::read(path).map_err(refusal)?;
            if signer.fleet != self.fleet {
                return Err(StoreError::Refused(format!(
                    "{} is for the fleet {}, not {}",
                    path.display(),
                    signer.fleet,
                    self.fleet
                )));
            }
            if let Some(trust) = self.read(Key::Trust).await?.and_then(|stored| stored.charter()) {
                signer.learn(trust);
            }
            Ok(Some(signer))
        });
        Ok(loaded.await?.as_ref())
    }

    /// The operator's name, by their key or else by their login.
    pub(crate) async fn author(&self) -> Result<Option<DeviceId>, StoreError> {
        let holder = self.signer().await?.and_then(Signer::holder).cloned();
        Ok(holder.or_else(|| self.target().operator()))
    }

    /// As [`Self::signer`], with the list of keys read again if it is older than `max_age`. A caller
    /// that runs for long thus follows keys that are added or withdrawn.
    pub(crate) async fn latest_signer(
        &self,
        max_age: Duration,
    ) -> Result<Option<Signer>, StoreError> {
        let Some(first) = self.signer().await? else { return Ok(None) };
        let mut latest = self.latest_signer.lock().await;
        let (signer, read_at) = latest.get_or_insert_with(|| (first.clone(), Instant::now()));
        if read_at.elapsed() >= max_age {
            if let Some(trust) = self.read(Key::Trust).await?.and_then(|stored| stored.charter()) {
                signer.learn(trust);
            }
            *read_at = Instant::now();
        }
        Ok(Some(signer.clone()))
    }

    pub(super) async fn open_value<T: Stored>(
        &self,
        key: &str,
        found: &StoredValue,
    ) -> Result<Result<T, Unreadable>, StoreError> {
        let value = T::decode(&found.bytes);
        if let Some((name, inner)) = scope::split(key).filter(|(_, inner)| is_signed(inner)) {
            let scopes = self.scopes().await?;
            let grant = scopes.of(&name).ok_or(Forged::Unsigned);
            let checked = grant
                .and_then(|one| one.verify(&self.fleet, inner, found.signature(), &found.bytes));
            // Whatever a deployer writes, it is no reason for another operator to stop.
            return Ok(checked.map_err(|cause| Unreadable::Damaged(cause.to_string())).and(value));
        }
        if !is_signed(key) || value.is_err() {
            return Ok(value);
        }
        let verify =
            |signer: Option<Signer>| signer.map(|signer| signer.verify_at(key, found)).transpose();
        let mut checked = verify(self.latest_signer(TRUST_LASTS).await?);
        // Its key may have been added just now.
        if matches!(checked, Err(Forged::Stranger(_) | Forged::Ahead)) {
            checked = verify(self.latest_signer(Duration::ZERO).await?);
        }
        Ok(checked.map_err(Unreadable::Forged).and(value))
    }

    pub(super) async fn headers_for(
        &self,
        key: &str,
        bytes: &[u8],
    ) -> Result<HeaderMap, StoreError> {
        if is_signed(scope::split(key).map_or(key, |(_, inner)| inner)) {
            self.duly_signed(key, bytes).await
        } else {
            Ok(HeaderMap::new())
        }
    }

    /// As [`Self::signed`], but fails without a key if devices would refuse it.
    pub(crate) async fn duly_signed(
        &self,
        key: &str,
        bytes: &[u8],
    ) -> Result<HeaderMap, StoreError> {
        if self.target().signing_key.is_none() && self.read(Key::Trust).await?.is_some() {
            return Err(StoreError::Refused(UNSIGNED.into()));
        }
        self.signed(key, bytes).await
    }

    /// The signature for `body` at `place`, if there is a key to make one.
    pub async fn signed(&self, place: &str, body: &[u8]) -> Result<HeaderMap, StoreError> {
        let Some(signer) = self.latest_signer(TRUST_LASTS).await? else {
            return Ok(HeaderMap::new());
        };
        if let Rights::Support(_) | Rights::Deployer(_) = self.rights {
            let signature = Statement { fleet: &self.fleet, place, body }.sign(&signer.key);
            return Ok(headers(Some(signature.map_err(|error| refusal(error.into()))?)));
        }
        let signature = signer.sign(place, body).map_err(refusal)?;
        self.trust_offered.get_or_try_init(|| self.offer_trust(&signer)).await?;
        Ok(headers(Some(signature)))
    }

    /// Publishes the signer's list of keys, unless the server has that or a later one.
    pub async fn offer_trust(&self, signer: &Signer) -> Result<(), StoreError> {
        let stored = self.read(Key::Trust).await?;
        if !stored
            .as_ref()
            .and_then(StoredValue::charter)
            .is_some_and(|charter| signer.clone().learn(charter))
        {
            self.put_trust(&signer.charter, stored.map_or(0, |found| found.sequence)).await?;
        }
        Ok(())
    }

    /// Writes only if the record is still at `sequence`, and tells whether it was.
    pub async fn put_trust(
        &self,
        charter: &SignedTrust,
        sequence: u64,
    ) -> Result<bool, StoreError> {
        self.announce_once().await?;
        self.swap(
            &Key::Trust.to_string(),
            charter.body.as_bytes(),
            headers(Some(charter.signature.clone())),
            sequence,
        )
        .await
    }
}
