//! Changes to which signing keys devices trust.

pub use crate::control::released::signer::*;
pub use crate::control::store::signer::{Signer, public};

use crate::control::error::StoreError;
use crate::control::state::live::LiveFleet;
use crate::control::store::bucket::{Bucket, OWNERS, for_each, is_signed};
use crate::control::store::target::Target;
use crate::control::store::value::StoredValue;
use crate::protocol::keys::Key;
use crate::protocol::names::DeviceId;
use crate::protocol::signature::{PublicKey, Trust};
use crate::protocol::stored::Forged;
use anyhow::{Context, Result, ensure};
use nkeys::KeyPair;
use std::cmp::Reverse;

pub const SIGNING_KEY: &str = "signing.key";
pub const ROOT_KEY: &str = "offline/root.nk";

/// A stored value, and who signed it.
pub(crate) struct Audited {
    pub key: String,
    pub value: StoredValue,
    pub by: Result<PublicKey, Forged>,
}

pub async fn own(bucket: &Bucket) -> Result<&Signer> {
    let cause =
        "this needs a signing key; use a context from `fleetctl init`, or pass --signing-key";
    Ok(bucket.signer().await?.ok_or(StoreError::Refused(cause.into()))?)
}

/// Every value that needs a signature, with the plan last.
pub(crate) async fn audit_all(bucket: &Bucket) -> Result<Vec<Audited>> {
    let signer = own(bucket).await?;
    let mut keys = bucket.keys(">").await?;
    keys.retain(|key| is_signed(key));
    keys.sort_by_cached_key(|key| (key != OWNERS, Reverse(Key::parse(key))));
    let values = for_each(keys, |key| async move {
        let value = bucket.read(&key).await?;
        Ok(value.map(|value| Audited { by: signer.verify_at(&key, &value), key, value }))
    });
    Ok(values.await?.into_iter().flatten().collect())
}

/// Signs these very bytes with the bucket's own key. One that was changed meanwhile is left alone.
pub(crate) async fn vouch_for(bucket: &Bucket, values: &[Audited]) -> Result<()> {
    bucket.announce().await?;
    for_each(values, |one| bucket.replace(&one.key, &one.value.bytes, one.value.sequence)).await?;
    Ok(())
}

/// Publishes the next `trust` record, and gives `key` as a signer under it.
pub(super) async fn amend(
    bucket: &Bucket,
    root: &KeyPair,
    key: KeyPair,
    change: impl Fn(&mut Trust),
) -> Result<Signer> {
    let mut current = match own(bucket).await {
        Ok(own) => own.clone(),
        // With the root and the server's list, a lost signing key can be replaced.
        Err(error) => {
            let charter =
                bucket.read(Key::Trust).await?.and_then(|found| found.charter()).context(error)?;
            let mut blank = Signer {
                fleet: bucket.fleet.clone(),
                key: key.clone(),
                root: public(root)?,
                charter: charter.clone(),
                trust: Trust::default(),
            };
            ensure!(blank.learn(charter), "that root key did not sign the server's list of keys");
            blank
        }
    };
    ensure!(public(root)? == current.root, "that is not this fleet's root key");
    let fleet = LiveFleet::take(&Target { signing_key: None, ..bucket.target().clone() }).await?;
    loop {
        let stored = bucket.read(Key::Trust).await?;
        if let Some(trust) = stored.as_ref().and_then(StoredValue::charter) {
            current.learn(trust);
        }
        let mut trust = current.trust.clone();
        change(&mut trust);
        trust.generation = fleet.snapshot().next_for_list(trust.generation);
        let next = Signer::under(&current.fleet, key.clone(), root, trust)?;
        if bucket.put_trust(&next.charter, stored.map_or(0, |found| found.sequence)).await? {
            return Ok(next);
        }
    }
}

pub async fn add(bucket: &Bucket, root: &KeyPair, holder: &DeviceId) -> Result<Signer> {
    let key = KeyPair::new_account();
    let new = public(&key)?;
    amend(bucket, root, key, |trust| drop(trust.keys.insert(new.clone(), holder.clone()))).await
}

/// Signs `vouched` again before the keys go, so that no device is left without a plan. What they
/// have signed since is left to be refused, as nobody has looked at it.
pub(crate) async fn withdraw_keys(
    bucket: &Bucket,
    root: &KeyPair,
    keys: &[PublicKey],
    vouched: &[Audited],
) -> Result<()> {
    let signer = own(bucket).await?;
    ensure!(
        !keys.contains(&public(&signer.key)?),
        "that is the key in use; add another, and withdraw this one with that"
    );
    ensure!(public(root)? == signer.root, "that is not this fleet's root key");
    vouch_for(bucket, vouched).await?;
    amend(bucket, root, signer.key.clone(), |trust| trust.keys.retain(|key, _| !keys.contains(key)))
        .await
        .map(drop)
}
