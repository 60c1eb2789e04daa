//! An operator's signing key, and the changes to whose keys devices trust.

use crate::control::authority::ADMIN;
use crate::control::bucket::{Bucket, Revision, for_each, unix_millis};
use crate::protocol::FORMAT;
use crate::protocol::keys::Key;
use crate::protocol::names::{DeviceId, FleetName};
use crate::protocol::signature::{Forged, PublicKey, Statement, Trust};
use crate::protocol::stored::{Stored, next_generation};
use crate::sys::text;
use anyhow::{Context, Error, Result, ensure};
use nkeys::KeyPair;
use serde::{Deserialize, Serialize};
use std::path::Path;

pub const SIGNING_KEY: &str = "signing.key";
pub const ROOT_KEY: &str = "offline/root.nk";

/// The `trust` record with its signature.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Charter {
    pub body: String,
    pub signature: String,
}

/// It has the list of keys that it was made under, so that its holder can publish that to a new or
/// wiped server without the root.
#[derive(Serialize, Deserialize)]
struct File {
    v: u32,
    fleet: FleetName,
    seed: String,
    root: PublicKey,
    trust: Charter,
}

#[derive(Clone)]
pub struct Signer {
    pub fleet: FleetName,
    pub key: KeyPair,
    pub root: PublicKey,
    pub charter: Charter,
    pub trust: Trust,
}

pub fn public(key: &KeyPair) -> Result<PublicKey> {
    key.public_key().parse().map_err(Error::msg)
}

impl Signer {
    pub fn first(fleet: &FleetName, root: &KeyPair) -> Result<Self> {
        let key = KeyPair::new_account();
        let keys = [(public(&key)?, ADMIN.parse().map_err(Error::msg)?)].into();
        Self::chartered(fleet, key, root, Trust { keys, ..Trust::default() })
    }

    /// With `trust` as the next version of that record.
    fn chartered(
        fleet: &FleetName,
        key: KeyPair,
        root: &KeyPair,
        mut trust: Trust,
    ) -> Result<Self> {
        (trust.v, trust.generation) = (FORMAT, next_generation(trust.generation, unix_millis()));
        let body = trust.encode()?;
        let signature =
            Statement { fleet, place: &Key::Trust.to_string(), body: &body }.sign(root)?;
        Ok(Self {
            fleet: fleet.clone(),
            key,
            root: public(root)?,
            charter: Charter { body: String::from_utf8(body)?, signature },
            trust,
        })
    }

    pub fn read(path: &Path) -> Result<Self> {
        let content = text::read(path).with_context(|| path.display().to_string())?;
        let parse = || {
            // The parser's message could quote the seed.
            let File { fleet, seed, root, trust: charter, .. } =
                serde_json::from_str(&content).ok()?;
            let mut signer = Self {
                fleet,
                key: KeyPair::from_seed(&seed).ok()?,
                root,
                charter: charter.clone(),
                trust: Trust::default(),
            };
            signer.learn(charter).then_some(signer)
        };
        parse().with_context(|| {
            format!("{}: it is damaged, or no signing key of fleetctl's", path.display())
        })
    }

    pub fn file(&self) -> Result<String> {
        let file = File {
            v: FORMAT,
            fleet: self.fleet.clone(),
            seed: self.key.seed()?,
            root: self.root.clone(),
            trust: self.charter.clone(),
        };
        Ok(serde_json::to_string_pretty(&file)? + "\n")
    }

    /// Takes in a record that the root has signed, unless it has a later one. Tells whether it did.
    pub fn learn(&mut self, charter: Charter) -> bool {
        let statement = Statement {
            fleet: &self.fleet,
            place: &Key::Trust.to_string(),
            body: charter.body.as_bytes(),
        };
        let is_sound = statement.verify(Some(&charter.signature), &|key| *key == self.root).is_ok();
        let trust = Trust::decode(statement.body)
            .ok()
            .filter(|trust| is_sound && trust.generation >= self.trust.generation);
        trust.map(|trust| (self.trust, self.charter) = (trust, charter)).is_some()
    }

    pub fn holder(&self) -> Option<&DeviceId> {
        self.trust.keys.get(&public(&self.key).ok()?)
    }

    pub fn sign(&self, place: &str, body: &[u8]) -> Result<String> {
        ensure!(self.holder().is_some(), "this signing key has been withdrawn; ask for a new one");
        Ok(Statement { fleet: &self.fleet, place, body }.sign(&self.key)?)
    }

    pub fn verify(&self, key: &Key, value: &Revision) -> Result<PublicKey, Forged> {
        let statement =
            Statement { fleet: &self.fleet, place: &key.to_string(), body: &value.bytes };
        let key = statement.verify(value.signature(), &|key| self.trust.keys.contains_key(key))?;
        self.trust.check_generations(&value.bytes).map(|()| key)
    }
}

/// A stored value, and who signed it.
pub struct Signed {
    pub key: Key,
    pub value: Revision,
    pub by: Result<PublicKey, Forged>,
}

pub async fn own(bucket: &Bucket) -> Result<&Signer> {
    bucket.signer().await?.context(
        "this needs a signing key; use a context from `fleetctl init`, or pass --signing-key",
    )
}

/// Every value that needs a signature, with the plan last.
pub async fn audit(bucket: &Bucket) -> Result<Vec<Signed>> {
    let signer = own(bucket).await?;
    let mut keys: Vec<Key> = bucket
        .keys(">")
        .await?
        .iter()
        .filter_map(|key| Key::parse(key))
        .filter(Key::is_signed)
        .collect();
    keys.sort_by(|a, b| b.cmp(a));
    let values = for_each(keys, |key| async move {
        Ok(bucket.read(&key).await?.map(|value| Signed {
            by: signer.verify(&key, &value),
            key,
            value,
        }))
    });
    Ok(values.await?.into_iter().flatten().collect())
}

/// Signs these very bytes with the bucket's own key. One that was changed meanwhile is left alone.
pub async fn sign_again(bucket: &Bucket, values: &[Signed]) -> Result<()> {
    bucket.announce().await?;
    for_each(values, |one| bucket.replace(&one.key, &one.value.bytes, one.value.sequence)).await?;
    Ok(())
}

/// Publishes the next `trust` record, and gives `key` as a signer under it.
async fn amend(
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
    loop {
        let stored = bucket.read(Key::Trust).await?;
        stored.iter().filter_map(Revision::charter).for_each(|charter| _ = current.learn(charter));
        let mut trust = current.trust.clone();
        change(&mut trust);
        let next = Signer::chartered(&current.fleet, key.clone(), root, trust)?;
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
pub async fn withdraw(
    bucket: &Bucket,
    root: &KeyPair,
    keys: &[PublicKey],
    vouched: &[Signed],
) -> Result<()> {
    let signer = own(bucket).await?;
    ensure!(
        !keys.contains(&public(&signer.key)?),
        "that is the key in use; add another, and withdraw this one with that"
    );
    ensure!(public(root)? == signer.root, "that is not this fleet's root key");
    sign_again(bucket, vouched).await?;
    amend(bucket, root, signer.key.clone(), |trust| trust.keys.retain(|key, _| !keys.contains(key)))
        .await
        .map(drop)
}
