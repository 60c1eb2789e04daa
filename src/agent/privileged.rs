//! What the root units check before they act on the agent's word, since it may be in other hands.

use super::trust;
use crate::config::{Config, Source};
use crate::protocol::keys::Key;
use crate::protocol::names::FleetName;
use crate::protocol::permission::Permission;
use crate::protocol::signature::{PublicKey, Statement, Trust};
use crate::protocol::stored::Stored;
use crate::sys::text;
use rustix::fs::{Mode, OFlags};
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::io;
use std::path::Path;

/// A value of the bucket, exactly as the server gave it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Signed {
    pub body: String,
    pub signature: Option<String>,
}

impl Signed {
    pub(super) fn of(message: &async_nats::Message) -> Self {
        Self {
            body: String::from_utf8_lossy(&message.payload).into(),
            signature: trust::header(message).map(Into::into),
        }
    }

    fn signer(
        &self,
        fleet: &FleetName,
        key: &Key,
        trusts: &dyn Fn(&PublicKey) -> bool,
    ) -> Result<PublicKey, String> {
        let statement = Statement { fleet, place: &key.to_string(), body: self.body.as_bytes() };
        statement
            .verify(self.signature.as_deref(), trusts)
            .map_err(|cause| format!("{key} {cause}"))
    }

    fn decode<T: Stored>(&self, key: &Key) -> Result<T, String> {
        T::decode(self.body.as_bytes()).map_err(|cause| format!("{key} {cause}"))
    }

    /// The list of signing keys, with the one of `roots` that signed it.
    pub(super) fn open_trust(
        &self,
        fleet: &FleetName,
        roots: &[PublicKey],
    ) -> Result<(Trust, PublicKey), String> {
        let root = self.signer(fleet, &Key::Trust, &|key| roots.contains(key))?;
        Ok((self.decode(&Key::Trust)?, root))
    }

    /// The value of `key`, if a key of `trust` signed it.
    pub(super) fn open<T: Stored>(
        &self,
        fleet: &FleetName,
        key: &Key,
        trust: &Trust,
    ) -> Result<T, String> {
        self.signer(fleet, key, &|signer| trust.keys.contains_key(signer))?;
        trust.check_generations(self.body.as_bytes()).map_err(|cause| format!("{key} {cause}"))?;
        self.decode(key)
    }
}

/// The config and its own root keys, if it allows `what`, which is called `noun`.
pub(super) fn allowing(
    source: &Source,
    what: Permission,
    noun: &str,
) -> Result<(Config, Vec<PublicKey>), String> {
    // Its mistakes could quote a file that the agent has linked to, and can't read itself.
    const BAD_CONFIG: &str = "the config has a mistake; see `fleet-agent check`";
    let config = source.load().map_err(|_| BAD_CONFIG)?;
    let roots = source.pinned_roots().map_err(|_| BAD_CONFIG)?;
    if !config.allow.contains(&what) {
        return Err(what.refusal());
    } else if roots.is_empty() {
        return Err(format!(
            "{noun} must be signed, and {} has neither [trust] root_keys nor an [enroll] token",
            source.path().display()
        ));
    }
    Ok((config, roots))
}

pub(super) fn advance(highest: &mut u64, generation: u64, key: &Key) -> Result<(), String> {
    if generation < *highest {
        return Err(format!("{key} is older than one that this device has seen"));
    }
    *highest = generation;
    Ok(())
}

/// Safe for root to call on a path that another user controls, which could be a pipe or a device.
pub(super) fn read_plain(path: &Path, limit: usize) -> io::Result<Vec<u8>> {
    let flags =
        OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
    if !file.metadata()?.is_file() {
        return Err(io::Error::other("not a plain file"));
    }
    text::read_limited(file, limit as u64)
}
