//! The identities that have been issued, which is what revoking needs to know, and what keeps a
//! token from taking an id. It holds public keys only.

pub use crate::control::released::register::*;

use super::accounts::Account;
use crate::control::error::StoreError;
use crate::control::store::bucket::{Bucket, for_each};
use crate::protocol::FORMAT;
use crate::protocol::enroll::TokenId;
use crate::protocol::names::DeviceId;
use crate::protocol::stored::Stored;
use crate::sys::{atomic, text};
use crate::tunnel::gateway::Role;
use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::fmt;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Principal {
    pub role: Role,
    pub name: DeviceId,
}

impl Principal {
    pub fn device(name: &DeviceId) -> Self {
        Self { role: Role::Device, name: name.clone() }
    }

    pub fn operator(name: &DeviceId) -> Self {
        Self { role: Role::Operator, name: name.clone() }
    }

    pub fn parse(text: &str) -> Option<Self> {
        let (role, name) = text.split_once('.')?;
        let role =
            [Role::Device, Role::Operator].into_iter().find(|known| known.to_string() == role)?;
        Some(Self { role, name: name.parse().ok()? })
    }

    pub fn key(&self) -> String {
        format!("{PREFIX}{self}")
    }
}

impl fmt::Display for Principal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.role, self.name)
    }
}

const PREFIX: &str = "identity.";

/// One identity that was issued under a name.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Holder {
    /// Also in its certificate.
    pub generation: u64,
    /// Its account, and its user's public key.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub login: Option<(Account, String)>,
    /// The token that it came by, and a hash of what it asked for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub enrolled: Option<(TokenId, String)>,
}

impl Holder {
    pub fn new(generation: u64) -> Self {
        Self { generation, login: None, enrolled: None }
    }

    pub fn with_login(self, account: Account, user: String) -> Self {
        Self { login: Some((account, user)), ..self }
    }
}

/// It only grows, so any two copies can be merged.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Identities {
    v: u32,
    pub holders: BTreeSet<Holder>,
}

impl Default for Identities {
    fn default() -> Self {
        Self { v: FORMAT, holders: BTreeSet::new() }
    }
}

impl Stored for Identities {
    const MAX_BYTES: usize = 256 * 1024;
}

/// A device that has logged in by OIDC, or that an operator has let do so. It has no [`Holder`]: its
/// provider issued its identity.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct OidcDevice {
    pub v: u32,
    /// The revocation that it was let in again after.
    pub readmitted: Option<u64>,
}

impl OidcDevice {
    pub(crate) fn key(id: &DeviceId) -> String {
        format!("{PREFIX}oidc.{id}")
    }
}

impl Stored for OidcDevice {
    const MAX_BYTES: usize = 1024;
}

/// The folder's own copy of what it has issued. It lets `device add` work before there is a server, and
/// outlives a wiped one.
pub struct LocalRegister(PathBuf);

impl LocalRegister {
    pub fn at(folder: &Path) -> Self {
        Self(folder.join("issued"))
    }

    pub fn read(&self, principal: &Principal) -> Result<Identities> {
        read_local(&self.0.join(principal.to_string()))
    }

    pub fn note(&self, principal: &Principal, holder: Holder) -> Result<()> {
        let mut all = self.read(principal)?;
        all.holders.insert(holder);
        write_local(&self.0.join(principal.to_string()), &all)
    }

    fn members(&self) -> Vec<Principal> {
        let entries = std::fs::read_dir(&self.0).into_iter().flatten().flatten();
        entries.filter_map(|entry| Principal::parse(entry.file_name().to_str()?)).collect()
    }

    /// Gives all that the server and the folder know of `principal` between them, and tells the server.
    pub async fn publish(&self, bucket: &Bucket, principal: &Principal) -> Result<Identities> {
        Ok(merge(bucket, principal, &self.read(principal)?).await?)
    }

    /// Tells the server of every name that it doesn't have.
    pub async fn publish_missing(&self, bucket: &Bucket) -> Result<()> {
        let known: BTreeSet<Principal> = members(bucket).await?.into_iter().collect();
        let missing = self.members().into_iter().filter(|principal| !known.contains(principal));
        let missing = missing
            .map(|principal| Ok((self.read(&principal)?, principal)))
            .collect::<Result<Vec<_>>>()?;
        for_each(&missing, |(own, principal)| merge(bucket, principal, own)).await?;
        Ok(())
    }
}

pub async fn merge(
    bucket: &Bucket,
    principal: &Principal,
    more: &Identities,
) -> Result<Identities, StoreError> {
    let merged = bucket.update(principal.key(), |all: &mut Identities| {
        all.holders.extend(more.holders.iter().cloned());
        Ok(all.clone())
    });
    merged.await
}

pub async fn members(bucket: &Bucket) -> Result<Vec<Principal>, StoreError> {
    let keys = bucket.keys(&format!("{PREFIX}>")).await?;
    Ok(keys.iter().filter_map(|key| member_of(key)).collect())
}

pub fn member_of(key: &str) -> Option<Principal> {
    Principal::parse(key.strip_prefix(PREFIX)?)
}

/// A missing file is an empty value.
pub fn read_local<T: Stored + Default>(path: &Path) -> Result<T> {
    let read =
        std::fs::File::open(path).and_then(|file| text::read_limited(file, T::MAX_BYTES as u64));
    match read {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(T::default()),
        read => T::decode(&read.with_context(|| path.display().to_string())?)
            .map_err(|cause| anyhow::anyhow!("{} {cause}", path.display())),
    }
}

pub fn write_local(path: &Path, value: &impl Stored) -> Result<()> {
    let bytes = value.encode().map_err(|cause| anyhow::anyhow!("{} {cause}", path.display()))?;
    let written = atomic::private_folder(path.parent().unwrap_or(path))
        .and_then(|()| atomic::write(path, &bytes, atomic::PRIVATE));
    written.with_context(|| path.display().to_string())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::mangle;

    #[test]
    fn whatever_parses_reads_back_the_same() {
        let parse = |given: &str| Principal::parse(given).ok_or("no member");
        mangle::check_word(&["device.a", "operator.b"], parse, |one| {
            parse(&one.to_string()) == Ok(one)
        });
    }
}
