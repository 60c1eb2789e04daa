//! An operator's signing key, and the file that holds it.

use super::value::{SignedTrust, StoredValue, unix_millis};
use crate::protocol::FORMAT;
use crate::protocol::keys::Key;
use crate::protocol::names::{DeviceId, FleetName};
use crate::protocol::signature::{PublicKey, Statement, Trust};
use crate::protocol::stored::{Forged, Stored};
use crate::sys::text;
use anyhow::{Context, Error, Result, ensure};
use nkeys::KeyPair;
use serde::{Deserialize, Serialize};
use std::path::Path;

/// The first operator.
pub const ADMIN: &str = "admin";

/// It has the list of keys that it was made under, so that its holder can publish that to a new or
/// wiped server without the root.
#[derive(Serialize, Deserialize)]
struct File {
    v: u32,
    fleet: FleetName,
    seed: String,
    root: PublicKey,
    trust: SignedTrust,
}

#[derive(Clone)]
pub struct Signer {
    pub fleet: FleetName,
    pub key: KeyPair,
    pub root: PublicKey,
    pub charter: SignedTrust,
    pub trust: Trust,
}

pub fn public(key: &KeyPair) -> Result<PublicKey> {
    key.public_key().parse().map_err(Error::msg)
}

impl Signer {
    pub fn first(fleet: &FleetName, root: &KeyPair) -> Result<Self> {
        let key = KeyPair::new_account();
        let keys = [(public(&key)?, ADMIN.parse().map_err(Error::msg)?)].into();
        Self::under(fleet, key, root, Trust { v: FORMAT, generation: unix_millis(), keys })
    }

    /// Signs `trust` with the root, and gives `key` as a signer under it.
    pub(crate) fn under(
        fleet: &FleetName,
        key: KeyPair,
        root: &KeyPair,
        mut trust: Trust,
    ) -> Result<Self> {
        trust.v = FORMAT;
        let body = trust.encode()?;
        let signature =
            Statement { fleet, place: &Key::Trust.to_string(), body: &body }.sign(root)?;
        Ok(Self {
            fleet: fleet.clone(),
            key,
            root: public(root)?,
            charter: SignedTrust { body: String::from_utf8(body)?, signature },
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
    pub fn learn(&mut self, charter: SignedTrust) -> bool {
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

    pub fn verify(&self, key: &Key, value: &StoredValue) -> Result<PublicKey, Forged> {
        self.verify_at(&key.to_string(), value)
    }

    pub(crate) fn verify_at(&self, place: &str, value: &StoredValue) -> Result<PublicKey, Forged> {
        let statement = Statement { fleet: &self.fleet, place, body: &value.bytes };
        let key = statement.verify(value.signature(), &|key| self.trust.keys.contains_key(key))?;
        self.trust.check_generations(&value.bytes).map(|()| key)
    }
}
