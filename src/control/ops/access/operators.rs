//! Operators' credentials.

use super::keys::{self, Withdrawal};
use super::revoke;
use crate::control::context::Context;
use crate::control::deployment::scoped::Legacy;
use crate::control::error::{ErrorKind, OpResult, Remedy};
use crate::control::identity::accounts::Account;
use crate::control::identity::register::{self, Identities, LocalRegister, Principal};
use crate::control::identity::revocation::{self, Revoked};
use crate::control::identity::scopes;
use crate::control::identity::tokens;
use crate::control::ops::lookup;
use crate::control::ops::notice::{Notice, Notices};
use crate::control::ops::observer::cancelled;
use crate::control::provision::issue::ScopeOptions;
use crate::control::provision::{bundle, issue};
use crate::control::state::live::LiveFleet;
use crate::control::store::audit;
use crate::control::store::bucket::Bucket;
use crate::control::store::target::{Rights, Target};
use crate::protocol::audit::AuditEntry;
use crate::protocol::names::DeviceId;
use crate::protocol::scope::{Grant, SECRET_MARK};
use crate::protocol::signature::PublicKey;
use crate::tunnel::gateway::Role;
use nkeys::KeyPair;
use std::path::Path;

/// What a new operator may do.
pub(crate) enum Access {
    Viewer,
    Scoped(ScopeOptions),
    Admin,
}

/// Writes an operator's credentials into the folder `out`. `root` is asked for the root key, unless
/// they are a viewer.
pub(crate) async fn add(
    context: &Context,
    name: &DeviceId,
    access: Access,
    out: &Path,
    root: impl FnOnce() -> anyhow::Result<KeyPair>,
    notices: Notices,
) -> OpResult<()> {
    let folder = lookup::authority(context).await?;
    bundle::check_vacant(out)?;
    if matches!(&access, Access::Scoped(scope) if scope.deploys)
        && name.as_str().contains(SECRET_MARK)
    {
        let cause = format!(
            "a deployer's name can't have {SECRET_MARK}, which ends it in their secrets' names"
        );
        return Err(ErrorKind::Invalid.because(cause));
    }
    let root = (!matches!(access, Access::Viewer)).then(root).transpose()?;
    let bucket = Bucket::open(&context.target).await?;
    let (files, detail) = match (access, &root) {
        (Access::Scoped(scope), Some(root)) => {
            let others = bucket.scopes().await?;
            let (files, grant) =
                issue::scoped_operator(context, folder, &bucket, (name, scope), root).await?;
            for other in others.deployers().filter(|_| grant.deploys) {
                if other.deployments.may_overlap(&grant.deployments) {
                    notices.send(Notice::SharedNames(name, &other.name))?;
                }
            }
            let plan = bucket.plan_leniently().await?;
            let inherited = Vec::from_iter(
                plan.secrets.into_keys().filter(|one| grant.deploys && grant.owns_secret(one)),
            );
            if !inherited.is_empty() {
                notices.send(Notice::InheritedSecrets(name, &inherited))?;
            }
            (files, describe(&grant))
        }
        _ => {
            let files = issue::operator(context, folder, &bucket, name, root.as_ref()).await?;
            (
                files,
                format!("{name} has the role {}", if root.is_some() { "admin" } else { "viewer" }),
            )
        }
    };
    audit::record(&bucket, [AuditEntry::new("operator add", &detail)]).await;
    bundle::put(&files, out).map_err(|error| ErrorKind::Invalid.caused_by(error))?;
    // They have no folder from which to learn the logins that sign audit entries.
    LocalRegister::at(folder).publish_missing(&bucket).await?;
    if root.is_some() {
        keys::refresh_own(&context.target, notices).await?;
    }
    Ok(())
}

fn describe(grant: &Grant) -> String {
    match grant.allow.join(",") {
        none if none.is_empty() => grant.to_string(),
        words => format!("{grant}, and may use {words}"),
    }
}

/// Signs a revoked deployer's deployments anew, as far as they are within the scope, and ends the grant.
async fn end_grant(
    context: &Context,
    grant: &Grant,
    withdrawal: &Withdrawal<'_>,
    approve: impl FnOnce(&Legacy) -> anyhow::Result<bool>,
) -> OpResult<()> {
    let root = (withdrawal.root)()?;
    let fleet = LiveFleet::take(&context.target).await?;
    let legacy = Legacy::of(fleet.snapshot(), &fleet.bucket.plans().await?, grant);
    if approve(&legacy).map_err(cancelled)? {
        legacy.adopt(&fleet).await?;
    }
    scopes::remove(&fleet.bucket, lookup::authority(context).await?, &root, grant).await?;
    let withdrawn = vec![(grant.key.clone(), grant.name.clone())];
    let entry = AuditEntry { withdrawn, ..AuditEntry::new("scope end", grant.name.as_str()) };
    audit::record(&fleet.bucket, [entry]).await;
    keys::refresh_own(&context.target, withdrawal.notices).await?;
    withdrawal.notices.send(Notice::KeysWithdrawn(std::slice::from_ref(&grant.key)))
}

/// Shuts an operator out, and ends their join tokens and signing keys. `approve` is shown what a
/// deployer leaves behind, and tells whether the caller's key is to sign that.
pub(crate) async fn revoke(
    context: &Context,
    name: &DeviceId,
    withdrawal: &Withdrawal<'_>,
    approve: impl FnOnce(&Legacy) -> anyhow::Result<bool>,
) -> OpResult<()> {
    lookup::authority(context).await?;
    if context.target.operator().as_ref() == Some(name) {
        let cause = "that is you; add another operator, and revoke this one with their credentials";
        return Err(ErrorKind::Invalid.because(cause));
    }
    let bucket = revoke::principal(context, &Principal::operator(name), withdrawal.notices).await?;
    let unfinished = || {
        format!("{name} is shut out of NATS and the hub, but devices still trust their signing key")
    };
    if let Some(grant) = bucket.scopes().await?.of(name) {
        let ended = end_grant(context, grant, withdrawal, approve).await;
        ended
            .map_err(|error| error.context(unfinished()).with(Remedy::RevokeAgain(name.clone())))?;
    }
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
    keys::withdraw_all(&context.target, &bucket, &theirs, withdrawal)
        .await
        .map_err(|error| error.context(unfinished()).with(Remedy::WithdrawKey(name.clone())))
}

/// An operator's latest identity.
pub(crate) struct OperatorSummary {
    pub name: DeviceId,
    pub is_revoked: bool,
    pub is_read_only: bool,
    /// Whether they have, or had, a scope.
    pub is_scoped: bool,
    pub grant: Option<Grant>,
    /// In Unix milliseconds, by the issuer's clock.
    pub issued: u64,
}

pub(crate) async fn list(context: &Context) -> OpResult<Vec<OperatorSummary>> {
    let bucket = Bucket::open(&context.target).await?;
    if let Some(folder) = &context.authority {
        LocalRegister::at(folder).publish_missing(&bucket).await?;
    }
    let revoked: Revoked = bucket.get(revocation::KEY).await?.unwrap_or_default();
    let scopes = bucket.scopes().await?;
    let mut operators = Vec::new();
    for principal in register::members(&bucket).await? {
        if principal.role != Role::Operator {
            continue;
        }
        let all: Identities = bucket.get(principal.key()).await?.unwrap_or_default();
        operators.extend(all.holders.last().map(|newest| OperatorSummary {
            is_revoked: revoked.covers(&principal, newest.generation),
            is_read_only: matches!(newest.login, Some((Account::Viewers, _))),
            is_scoped: newest.login.is_none() && scopes.generation > newest.generation,
            grant: scopes.of(&principal.name).cloned(),
            issued: newest.generation,
            name: principal.name,
        }));
    }
    Ok(operators)
}

/// The operator that a context logs in as.
pub(crate) struct Whoami {
    /// None where neither the login nor a signing key has one.
    pub name: Option<DeviceId>,
    pub role: &'static str,
    pub grant: Option<Grant>,
    /// Their signing key, and whether devices take it.
    pub key: Option<(PublicKey, bool)>,
}

pub(crate) async fn whoami(target: &Target) -> OpResult<Whoami> {
    let bucket = Bucket::open(target).await?;
    let role = match (&bucket.grant, &bucket.rights) {
        (Some(grant), _) => grant.role(),
        (None, Rights::Admin) => "admin",
        (None, _) => "viewer",
    };
    let mut key = None;
    if let Some(signer) = bucket.signer().await? {
        let own = crate::control::store::signer::public(&signer.key)?;
        let is_granted = bucket.grant.as_ref().is_some_and(|grant| grant.key == own);
        key = Some((own, is_granted || signer.holder().is_some()));
    }
    Ok(Whoami { name: bucket.author().await?, role, grant: bucket.grant.clone(), key })
}
