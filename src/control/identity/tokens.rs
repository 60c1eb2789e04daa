//! Join tokens in the bucket, and spending one on a device.

pub use crate::control::released::tokens::*;

use super::accounts::Account;
use super::register::{Holder, Identities, OidcDevice, Principal};
use super::revocation::Revoked;
use crate::control::error::StoreError;
use crate::control::store::bucket::{Bucket, for_each};
use crate::protocol::FORMAT;
use crate::protocol::enroll::{Application, KEYS_REVOKED, TokenId};
use crate::protocol::labels::Labels;
use crate::protocol::names::DeviceId;
use crate::protocol::stored::Stored;
use crate::sys::{clock, digest};
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;

const PREFIX: &str = "token.";

/// A token's terms. The bucket has only a hash of its secret.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct JoinToken {
    pub v: u32,
    pub sha256: String,
    /// The holder of the signing key that it was made with.
    pub by: Option<DeviceId>,
    pub uses: u32,
    pub used: u32,
    /// In Unix milliseconds, by the server's clock.
    pub expires: u64,
    pub revoked: bool,
    pub labels: Labels,
    /// The NATS URLs that enrolled devices get. If there are none, they get the hub's.
    pub nats_urls: Vec<String>,
    /// The one id that it is good for.
    pub replace: Option<DeviceId>,
    /// Applications that have taken a use, and may not be in the register yet.
    pub pending: BTreeSet<String>,
}

impl Stored for JoinToken {
    const MAX_BYTES: usize = 256 * 1024;
}

pub fn key(id: &TokenId) -> String {
    format!("{PREFIX}{id}")
}

pub fn id_of(key: &str) -> Option<TokenId> {
    key.strip_prefix(PREFIX)?.parse().ok()
}

fn refused<T>(reason: impl Into<String>) -> Result<T, StoreError> {
    Err(StoreError::Refused(reason.into()))
}

impl JoinToken {
    /// Why it can't be used, in a word or two.
    pub fn spent(&self, now: u64) -> Option<&'static str> {
        let reasons = [
            (self.revoked, "revoked"),
            (self.used >= self.uses, "used up"),
            (now >= self.expires, "expired"),
        ];
        reasons.into_iter().find_map(|(holds, reason)| holds.then_some(reason))
    }

    /// How many uses are complete, with their devices in the register.
    fn settled(&self) -> usize {
        (self.used as usize).saturating_sub(self.pending.len())
    }
}

pub async fn create(
    bucket: &Bucket,
    id: &TokenId,
    secret: &str,
    terms: JoinToken,
) -> Result<(), StoreError> {
    let terms = JoinToken { v: FORMAT, sha256: digest::sha256(secret.as_bytes()), ..terms };
    let created = bucket.update(key(id), |stored: &mut JoinToken| match stored.v {
        0 => {
            stored.clone_from(&terms);
            Ok(())
        }
        _ => refused("that token's id is taken; try again"),
    });
    created.await
}

pub async fn list(bucket: &Bucket) -> Result<Vec<(TokenId, JoinToken)>, StoreError> {
    let ids = bucket.keys(&format!("{PREFIX}*")).await?;
    let all = for_each(ids.iter().filter_map(|key| id_of(key)), |id| async move {
        Ok(bucket.get_leniently(key(&id)).await?.map(|terms| (id, terms)))
    });
    Ok(all.await?.into_iter().flatten().collect())
}

pub async fn revoke(bucket: &Bucket, id: &TokenId) -> Result<(), StoreError> {
    let revoked = bucket.update(key(id), |terms: &mut JoinToken| match terms.v {
        0 => refused(format!("there is no token {id}; `fleetctl token list` shows them")),
        _ => {
            terms.revoked = true;
            Ok(())
        }
    });
    revoked.await
}

async fn is_in_use(bucket: &Bucket, id: &DeviceId) -> Result<bool, StoreError> {
    Ok(bucket.has_heard_from(id).await? || bucket.read(OidcDevice::key(id)).await?.is_some())
}

/// Registers the applicant, or finds that it was before. [`StoreError::Refused`] is for the
/// applicant to read.
///
/// Each step is a compare-and-swap, and the use is taken first, under a mark that a second try finds.
/// So hubs may race or die at any point: no token admits too many, and no retry pays twice.
pub async fn redeem(
    bucket: &Bucket,
    revoked: &Revoked,
    application: &Application,
    with_login: bool,
) -> Result<(Holder, JoinToken), StoreError> {
    let Application { token, secret, device_id: id, tls_key, nats_key, .. } = application;
    // Hashes are compared, so the time that it takes tells nothing of the secret.
    let terms = bucket.get_leniently::<JoinToken>(key(token)).await?;
    let Some(terms) = terms.filter(|terms| terms.sha256 == digest::sha256(secret.as_bytes()))
    else {
        return refused("the token is not known");
    };
    let principal = Principal::device(id);
    let mark = digest::short(&[format!("{id} {nats_key} ").as_bytes(), &tls_key.0].concat(), 32);
    let own = |all: &Identities| {
        all.holders
            .iter()
            .find(|holder| holder.enrolled.as_ref().is_some_and(|(_, theirs)| *theirs == mark))
            .cloned()
    };
    let taken = || {
        format!(
            "the id {id} is taken; `fleetctl token create --replace {id}` is for a device's new card"
        )
    };
    let replaces = terms.replace.as_ref() == Some(id);
    let is_free = |all: &Identities| match replaces {
        true => revoked.valid(&principal, all).next().is_none(),
        false => all.holders.is_empty() && revoked.through(&principal).is_none(),
    };
    let known = bucket.get::<Identities>(principal.key()).await?.unwrap_or_default();
    match (own(&known), &terms.replace) {
        (Some(holder), _) if revoked.covers(&principal, holder.generation) => {
            return refused(KEYS_REVOKED);
        }
        (Some(holder), _) => return Ok((holder, terms)),
        (None, Some(other)) if !replaces => {
            return refused(format!(
                "the token is only for the device {other}; set agent.device_id"
            ));
        }
        // A device on a shared password, or one that logs in by OIDC, has no holder.
        (None, _) if !is_free(&known) || (!replaces && is_in_use(bucket, id).await?) => {
            return refused(taken());
        }
        (None, _) => {}
    }
    // An overlapping try may have entered it and taken the mark away, since the register was read.
    let mut settled = terms.settled();
    let now = clock::unix_millis(bucket.now().await?);
    loop {
        let paid = bucket.update(key(token), |terms: &mut JoinToken| match terms.spent(now) {
            _ if terms.pending.contains(&mark) && !terms.revoked => Ok(true),
            _ if std::mem::replace(&mut settled, terms.settled()) != settled => Ok(false),
            Some(reason) => refused(format!("the token is {reason}")),
            None => {
                terms.used += 1;
                terms.pending.insert(mark.clone());
                Ok(true)
            }
        });
        if paid.await? {
            break;
        }
        if let Some(holder) = bucket.get(principal.key()).await?.as_ref().and_then(own) {
            return Ok((holder, terms));
        }
    }
    let login = with_login.then(|| (Account::Devices, nats_key.to_string()));
    let new = Holder {
        generation: revoked.next_generation(&principal),
        login,
        enrolled: Some((token.clone(), mark.clone())),
    };
    let entered = bucket.update(principal.key(), |all: &mut Identities| {
        if own(all).is_none() && is_free(all) {
            all.holders.insert(new.clone());
        }
        Ok(own(all))
    });
    let holder = entered.await?;
    let settled = bucket.update(key(token), |terms: &mut JoinToken| {
        if terms.pending.remove(&mark) && holder.is_none() {
            terms.used = terms.used.saturating_sub(1);
        }
        Ok(())
    });
    settled.await?;
    holder.map_or_else(|| refused(taken()), |holder| Ok((holder, terms)))
}
