//! Shutting identities out. The list lives in the bucket, in the fleet's folder and on the hub, and
//! NATS has its own part in the accounts. It only grows, so no copy can lift what another has.

use super::accounts::Account;
use super::register::{
    Holder, Identities, LocalRegister, OidcDevice, Principal, read_local, write_local,
};
use super::resolver::Resolver;
use crate::control::error::StoreError;
use crate::control::state::capacity::MAX_REVOKED_BYTES;
use crate::control::store::bucket::Bucket;
use crate::control::store::target::Target;
use crate::control::store::value::unix_millis;
use crate::protocol::FORMAT;
use crate::protocol::stored::{Stored, next_generation};
use crate::tunnel::gateway::Role;
use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

pub const KEY: &str = "revoked";
pub const FILE: &str = "revoked.json";
/// NATS refuses a login issued up to the time given, which is here the year 3000.
pub(super) const FOR_GOOD: u64 = 32_503_680_000;
/// How often to update NATS' accounts while other operators are updating them too.
const ATTEMPTS: u32 = 5;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Revoked {
    v: u32,
    /// By `ROLE.NAME`: every identity up to this generation.
    through: BTreeMap<String, u64>,
    logins: BTreeMap<Account, BTreeSet<String>>,
}

impl Default for Revoked {
    fn default() -> Self {
        Self { v: FORMAT, through: BTreeMap::new(), logins: BTreeMap::new() }
    }
}

impl Stored for Revoked {
    const MAX_BYTES: usize = MAX_REVOKED_BYTES;
}

impl Revoked {
    pub fn through(&self, principal: &Principal) -> Option<u64> {
        self.through.get(&principal.to_string()).copied()
    }

    pub fn covers(&self, principal: &Principal, generation: u64) -> bool {
        Some(generation) <= self.through(principal)
    }

    pub fn valid<'a>(
        &'a self,
        principal: &'a Principal,
        all: &'a Identities,
    ) -> impl Iterator<Item = &'a Holder> {
        all.holders.iter().filter(|holder| !self.covers(principal, holder.generation))
    }

    /// For a new identity of `principal`.
    pub fn next_generation(&self, principal: &Principal) -> u64 {
        next_generation(self.through(principal).unwrap_or(0), unix_millis())
    }

    pub fn merge(&mut self, other: &Self) {
        for (principal, theirs) in &other.through {
            let ours = self.through.entry(principal.clone()).or_default();
            *ours = (*ours).max(*theirs);
        }
        for (account, users) in &other.logins {
            self.logins.entry(*account).or_default().extend(users.iter().cloned());
        }
    }

    fn add(&mut self, principal: &Principal, all: &Identities) {
        let newest =
            all.holders.iter().map(|holder| holder.generation).fold(unix_millis(), u64::max);
        self.through
            .insert(principal.to_string(), newest.max(self.through(principal).unwrap_or(0)));
        for (account, user) in all.holders.iter().filter_map(|holder| holder.login.clone()) {
            self.logins.entry(account).or_default().insert(user);
        }
    }

    /// Tells the server of this copy, and takes in the server's.
    pub async fn exchange(&mut self, bucket: &Bucket) -> Result<(), StoreError> {
        let merged = bucket.update(KEY, |stored: &mut Self| {
            stored.merge(self);
            Ok(stored.clone())
        });
        *self = merged.await?;
        Ok(())
    }
}

/// The folder's list, exchanged with the server's if that can be reached.
pub(crate) async fn known(folder: &Path, bucket: Option<&Bucket>) -> Result<Revoked> {
    let mut revoked: Revoked = read_local(&folder.join(FILE))?;
    if let Some(bucket) = bucket {
        revoked.exchange(bucket).await?;
    }
    Ok(revoked)
}

/// Saves it in the folder alone, where a hub that runs from there sees it without any server.
pub fn revoke_locally(folder: &Path, principal: &Principal, all: &Identities) -> Result<()> {
    let mut revoked: Revoked = read_local(&folder.join(FILE))?;
    revoked.add(principal, all);
    write_local(&folder.join(FILE), &revoked)
}

/// Gives how many NATS logins that ended. It can be run again, and is whole once it has succeeded.
pub async fn revoke(
    target: &Target,
    bucket: &Bucket,
    folder: &Path,
    principal: &Principal,
) -> Result<usize> {
    let all = LocalRegister::at(folder).publish(bucket, principal).await?;
    revoke_locally(folder, principal, &all)?;
    spread(target, bucket, folder).await?;
    let logins = all.holders.iter().filter(|holder| holder.login.is_some()).count();
    let key = OidcDevice::key(&principal.name);
    if principal.role != Role::Device || bucket.read(&key).await?.is_none() {
        return Ok(logins);
    }
    let refused = OidcDevice { v: FORMAT, readmitted: None };
    bucket.write(&key, &refused.encode()?, Default::default()).await?;
    if let Some(resolver) = Resolver::open(target, folder).await? {
        // Twice at least, since a hub may have let it in again just before it heard of this.
        resolver.disconnect(&principal.name).await?;
        for _ in 0..ATTEMPTS {
            if resolver.disconnect(&principal.name).await? == 0 {
                return Ok(logins + 1);
            }
        }
        bail!(
            "a hub keeps letting {} in; check that each has reached NATS, and run this again",
            principal.name
        );
    }
    Ok(logins)
}

/// Brings the folder, the bucket and NATS' accounts up to all that the first two know.
pub async fn spread(target: &Target, bucket: &Bucket, folder: &Path) -> Result<()> {
    let mut revoked = known(folder, Some(bucket)).await?;
    if revoked == Revoked::default() {
        return Ok(());
    }
    write_local(&folder.join(FILE), &revoked)?;
    let Some(resolver) = Resolver::open(target, folder).await? else { return Ok(()) };
    for _ in 0..ATTEMPTS {
        let mut pushed = false;
        for (account, users) in &revoked.logins {
            pushed |= resolver.amend(*account, |claims| add_logins(claims, users)).await?;
        }
        // Another operator's push may have crossed this one. Each saves its list first, so the last
        // to look has both.
        let before = revoked.clone();
        revoked.exchange(bucket).await?;
        if !pushed && revoked == before {
            return Ok(());
        }
    }
    bail!("NATS doesn't keep the revocation; run this again")
}

/// Adds `users` to an account's revocations, and tells whether any was missing.
fn add_logins(claims: &mut Value, users: &BTreeSet<String>) -> bool {
    let listed = &mut claims["nats"]["revocations"];
    let lacked = users.iter().any(|user| listed.get(user).is_none());
    users.iter().for_each(|user| listed[user] = FOR_GOOD.into());
    lacked
}
