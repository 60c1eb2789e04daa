//! Operators' credentials.

use super::keys::{self, Withdrawal};
use super::revoke;
use crate::control::context::Context;
use crate::control::error::{ErrorKind, OpResult, Remedy};
use crate::control::identity::accounts::Account;
use crate::control::identity::register::{self, Identities, LocalRegister, Principal};
use crate::control::identity::revocation::{self, Revoked};
use crate::control::identity::tokens;
use crate::control::ops::lookup;
use crate::control::ops::notice::{Notice, Notices};
use crate::control::provision::{bundle, issue};
use crate::control::store::bucket::Bucket;
use crate::protocol::names::DeviceId;
use crate::tunnel::gateway::Role;
use nkeys::KeyPair;
use std::path::Path;

/// Writes an operator's credentials into the folder `out`. `root` is asked for the root key, and
/// gives none for a read-only operator.
pub(crate) async fn add(
    context: &Context,
    name: &DeviceId,
    out: &Path,
    root: impl FnOnce() -> anyhow::Result<Option<KeyPair>>,
    notices: Notices,
) -> OpResult<()> {
    let folder = lookup::authority(context)?;
    bundle::check_vacant(out)?;
    let root = root()?;
    let bucket = Bucket::open(&context.target).await?;
    let files = issue::operator(context, folder, &bucket, name, root.as_ref()).await?;
    bundle::put(&files, out).map_err(|error| ErrorKind::Invalid.caused_by(error))?;
    if root.is_some() {
        keys::refresh_own(&context.target, notices).await?;
    }
    Ok(())
}

/// Shuts an operator out, and ends their join tokens and signing keys.
pub(crate) async fn revoke(
    context: &Context,
    name: &DeviceId,
    withdrawal: &Withdrawal<'_>,
) -> OpResult<()> {
    if context.target.nats.credentials.claims().is_some_and(|own| own["name"] == name.as_str()) {
        let cause = "that is you; add another operator, and revoke this one with their credentials";
        return Err(ErrorKind::Invalid.because(cause));
    }
    let bucket = revoke::principal(context, &Principal::operator(name), withdrawal.notices).await?;
    for (id, token) in tokens::list(&bucket).await? {
        if token.by.as_ref() == Some(name) && !token.revoked && token.used < token.uses {
            tokens::revoke(&bucket, &id).await?;
            withdrawal.notices.send(Notice::TokenRevoked(&id))?;
        }
    }
    let trusted = bucket.signer().await?.into_iter().flat_map(|own| &own.trust.keys);
    let theirs: Vec<_> =
        trusted.filter(|(_, holder)| *holder == name).map(|(key, _)| key.clone()).collect();
    if theirs.is_empty() {
        return Ok(());
    }
    keys::withdraw_all(&context.target, &bucket, &theirs, withdrawal).await.map_err(|error| {
        error
            .context(format!("devices still trust the signing key of {name}"))
            .with(Remedy::WithdrawKey(name.clone()))
    })
}

/// An operator's latest identity.
pub(crate) struct OperatorSummary {
    pub name: DeviceId,
    pub is_revoked: bool,
    pub is_read_only: bool,
    /// In Unix milliseconds, by the issuer's clock.
    pub issued: u64,
}

pub(crate) async fn list(context: &Context) -> OpResult<Vec<OperatorSummary>> {
    let bucket = Bucket::open(&context.target).await?;
    if let Some(folder) = &context.authority {
        LocalRegister::at(folder).publish_missing(&bucket).await?;
    }
    let revoked: Revoked = bucket.get(revocation::KEY).await?.unwrap_or_default();
    let mut operators = Vec::new();
    for principal in register::members(&bucket).await? {
        if principal.role != Role::Operator {
            continue;
        }
        let all: Identities = bucket.get(principal.key()).await?.unwrap_or_default();
        operators.extend(all.holders.last().map(|newest| OperatorSummary {
            is_revoked: revoked.covers(&principal, newest.generation),
            is_read_only: matches!(newest.login, Some((Account::Viewers, _))),
            issued: newest.generation,
            name: principal.name,
        }));
    }
    Ok(operators)
}
