//! Remembers what a device or a join token was set up with, so that a new card can get the same.
//!
//! A config made from it grants permissions, so it counts only with a trusted signature.

use super::bundle::DeviceOptions;
use crate::control::error::StoreError;
use crate::control::store::bucket::Bucket;
use crate::protocol::FORMAT;
use crate::protocol::enroll::TokenId;
use crate::protocol::labels::Labels;
use crate::protocol::names::DeviceId;
use crate::protocol::signature::Statement;
use crate::protocol::stored::Stored;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::time::Duration;

/// It has no logins, and only the number of the config fragments, which may hold some.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct SavedOptions {
    pub v: u32,
    pub labels: Labels,
    pub allow: Vec<String>,
    pub targets: BTreeMap<String, String>,
    pub nats_urls: Vec<String>,
    pub fragments: usize,
}

impl Stored for SavedOptions {
    const MAX_BYTES: usize = 64 * 1024;
}

impl SavedOptions {
    pub(crate) fn of(options: &DeviceOptions) -> Self {
        Self {
            v: FORMAT,
            labels: options.labels.clone(),
            allow: options.allow.iter().map(ToString::to_string).collect(),
            targets: options
                .targets
                .iter()
                .map(|(name, place)| (name.to_string(), place.to_string()))
                .collect(),
            nats_urls: options.nats_urls.iter().map(ToString::to_string).collect(),
            fragments: options.fragments.len(),
        }
    }

    /// Fills in what `options` leaves open.
    pub(crate) fn fill(&self, options: &mut DeviceOptions) {
        for (key, value) in &self.labels {
            options.labels.entry(key.clone()).or_insert(value.clone());
        }
        for (name, place) in self
            .targets
            .iter()
            .filter_map(|(name, place)| name.parse().ok().zip(place.parse().ok()))
        {
            options.targets.entry(name).or_insert(place);
        }
        if options.allow.is_empty() {
            options.allow = self.allow.iter().filter_map(|word| word.parse().ok()).collect();
        }
        if options.nats_urls.is_empty() {
            options.nats_urls = self.nats_urls.iter().filter_map(|url| url.parse().ok()).collect();
        }
    }

    pub(crate) async fn save(&self, bucket: &Bucket, key: &str) -> Result<(), StoreError> {
        let bytes = self.encode().map_err(|cause| StoreError::Stored(key.into(), cause))?;
        bucket.write(key, &bytes, bucket.signed(key, &bytes).await?).await
    }

    /// None unless a key that is trusted today has signed it.
    pub(crate) async fn load(bucket: &Bucket, key: &str) -> Result<Option<Self>, StoreError> {
        let (Some(found), Some(signer)) =
            (bucket.read(key).await?, bucket.latest_signer(Duration::ZERO).await?)
        else {
            return Ok(None);
        };
        let statement = Statement { fleet: &bucket.fleet, place: key, body: &found.bytes };
        let signed =
            statement.verify(found.signature(), &|key| signer.trust.keys.contains_key(key));
        Ok(signed.ok().and_then(|_| Self::decode(&found.bytes).ok()))
    }
}

pub(crate) fn device_key(id: &DeviceId) -> String {
    format!("options.device.{id}")
}

pub(crate) fn token_key(id: &TokenId) -> String {
    format!("options.token.{id}")
}
