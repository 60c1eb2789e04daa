//! Checks, one key at a time, that every value which another points at is there and is sound.

use crate::control::upgrade::order;
use crate::protocol::keys::Key;
use crate::protocol::plan::Plan;
use crate::protocol::record::DeviceRecord;
use crate::protocol::spec::{Spec, SpecHash};
use crate::protocol::stored::{SecretValue, Stored};
use crate::protocol::upgrade::{BlobHash, Release};
use crate::sys::text;
use std::collections::BTreeMap;

#[derive(Default)]
pub(super) struct Check {
    wanted: Vec<Key>,
    wanted_releases: Vec<Key>,
    /// The values that others may point at, each with what is wrong with it.
    found: BTreeMap<Key, Result<(), String>>,
    chunks: BTreeMap<Key, Vec<BlobHash>>,
}

fn decoded<T: Stored>(key: &Key, bytes: &[u8]) -> Result<T, String> {
    T::decode(bytes).map_err(|cause| format!("{key} {cause}"))
}

impl Check {
    pub(super) fn add(&mut self, name: &str, bytes: &[u8]) -> Result<(), String> {
        let plain = |token: &str| {
            !token.is_empty()
                && token.chars().all(|c| c.is_ascii_alphanumeric() || "-_/=".contains(c))
        };
        if !name.split('.').all(plain) {
            return Err(format!("{} is not a key that can be written", text::quote(name)));
        }
        let Some(key) = Key::parse(name) else { return Ok(()) };
        let matches =
            |does: bool| does.then_some(()).ok_or_else(|| format!("{key} does not match its hash"));
        match &key {
            Key::Plan => self.wanted.extend(decoded::<Plan>(&key, bytes)?.references()),
            Key::Device(id) => {
                self.wanted.extend(decoded::<DeviceRecord>(&key, bytes)?.references(id))
            }
            Key::Upgrades => self.wanted_releases = order::releases(&decoded(&key, bytes)?),
            Key::Spec(hash) => {
                let state = decoded::<Spec>(&key, bytes).and(matches(SpecHash::of(bytes) == *hash));
                self.found.insert(key, state);
            }
            Key::Blob(hash) => {
                let state = matches(BlobHash::of(bytes) == *hash);
                self.chunks.extend(
                    Release::decode(bytes).ok().map(|release| (key.clone(), release.chunks)),
                );
                self.found.insert(key, state);
            }
            Key::Secret(..) => {
                let state = decoded::<SecretValue>(&key, bytes).map(drop);
                self.found.insert(key, state);
            }
            _ => {}
        }
        Ok(())
    }

    pub(super) fn finish(mut self) -> Result<(), String> {
        for release in self.wanted_releases {
            let chunks = self
                .chunks
                .get(&release)
                .ok_or_else(|| format!("{release} is missing, or is no release"))?;
            self.wanted.extend(chunks.iter().cloned().map(Key::Blob).chain([release]));
        }
        self.wanted.iter().try_for_each(|key| {
            self.found.get(key).cloned().unwrap_or_else(|| Err(format!("{key} is missing")))
        })
    }
}
