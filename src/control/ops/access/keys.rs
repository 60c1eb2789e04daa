//! The signing keys that devices trust.

use crate::control::error::{ErrorKind, OpResult, Remedy};
use crate::control::identity::signer::{self, Audited};
use crate::control::ops::notice::{Notice, Notices};
use crate::control::ops::observer::cancelled;
use crate::control::state::audit::KEY_WITHDRAWN;
use crate::control::store::audit;
use crate::control::store::bucket::{Bucket, for_each};
use crate::control::store::signer::{Signer, public};
use crate::control::store::target::Target;
use crate::protocol::audit::AuditEntry;
use crate::protocol::names::DeviceId;
use crate::protocol::signature::PublicKey;
use crate::sys::{atomic, text};
use nkeys::KeyPair;
use std::path::Path;

/// The shortest start of a key that may stand for it.
const MIN_PREFIX: usize = 10;

/// The operator's own key, with the root and the list of trusted keys.
pub(crate) async fn list(target: &Target) -> OpResult<Signer> {
    Ok(signer::own(&Bucket::open(target).await?).await?.clone())
}

/// Makes a key for `holder`, has devices trust it, and writes it to `file`.
pub(crate) async fn add(
    target: &Target,
    root: &KeyPair,
    holder: &DeviceId,
    file: &Path,
    notices: Notices,
) -> OpResult<PublicKey> {
    if file.exists() {
        return Err(ErrorKind::Invalid
            .because(format!("{} exists; keys are never overwritten", file.display())));
    }
    let bucket = Bucket::open(target).await?;
    let new = signer::add(&bucket, root, holder).await?;
    atomic::write(file, new.file()?.as_bytes(), atomic::PRIVATE)
        .map_err(|error| ErrorKind::Invalid.caused_by(error).context(file.display()))?;
    // Whoever has lost their key has none to sign the entry with but the new one.
    let signing_key = target.signing_key.clone().filter(|own| own.exists()).or(Some(file.into()));
    let signing = Bucket::open(&Target { signing_key, ..target.clone() }).await?;
    audit::record(&signing, [AuditEntry::new("key add", holder.as_str())]).await;
    refresh_own(target, notices).await?;
    Ok(public(&new.key)?)
}

/// Gives the operator's own file the latest list of keys, which is what it offers a wiped server.
pub(super) async fn refresh_own(target: &Target, notices: Notices) -> OpResult<()> {
    let Some(path) = &target.signing_key else { return Ok(()) };
    let saved = async {
        let latest = list(target).await?.file()?;
        anyhow::Ok(atomic::write(path, latest.as_bytes(), atomic::PRIVATE)?)
    };
    saved.await.or_else(|error| notices.send(Notice::KeyFileStale(path, &error)))
}

/// What withdrawing keys needs of the caller. Each is called only if it comes to that.
pub(crate) struct Withdrawal<'a> {
    pub root: &'a dyn Fn() -> anyhow::Result<KeyPair>,
    /// Shown the values that the keys have signed, which the operator's own key then signs as they are.
    pub approve: &'a dyn Fn(&[Audited]) -> anyhow::Result<()>,
    pub notices: Notices,
}

/// `given` is the start of a key, or a holder's name for all of theirs.
pub(crate) async fn withdraw(
    target: &Target,
    given: &str,
    withdrawal: &Withdrawal<'_>,
) -> OpResult<()> {
    let bucket = Bucket::open(target).await?;
    bucket.require_writer()?;
    if let Some(grant) = bucket.scopes().await?.grants.iter().find(|one| one.name.as_str() == given)
    {
        let cause = format!("{given} is a scoped operator, whose key goes with their scope");
        return Err(ErrorKind::Invalid
            .because(format!("{cause}; `fleetctl operator revoke {}` ends both", grant.name)));
    }
    let meant = signer::own(&bucket).await?.trust.keys.iter().filter(|(key, holder)| {
        holder.as_str() == given || (given.len() >= MIN_PREFIX && key.as_str().starts_with(given))
    });
    let keys: Vec<PublicKey> = meant.map(|(key, _)| key.clone()).collect();
    if keys.is_empty() {
        let cause = format!("no signing key is {}", text::quote(given));
        return Err(ErrorKind::NotFound.because(cause).with(Remedy::ListKeys));
    }
    withdraw_all(target, &bucket, &keys, withdrawal).await
}

pub(super) async fn withdraw_all(
    target: &Target,
    bucket: &Bucket,
    keys: &[PublicKey],
    withdrawal: &Withdrawal<'_>,
) -> OpResult<()> {
    let root = (withdrawal.root)()?;
    let mut theirs = signer::audit_all(bucket).await?;
    theirs.retain(|one| one.by.as_ref().is_ok_and(|by| keys.contains(by)));
    if !theirs.is_empty() {
        (withdrawal.approve)(&theirs).map_err(cancelled)?;
    }
    signer::withdraw_keys(bucket, &root, keys, &theirs).await?;
    let mut withdrawn = Vec::from_iter(signer::own(bucket).await?.trust.keys.clone());
    withdrawn.retain(|(key, _)| keys.contains(key));
    let holders = Vec::from_iter(withdrawn.iter().map(|(_, holder)| holder.as_str())).join(", ");
    audit::record(bucket, [AuditEntry { withdrawn, ..AuditEntry::new(KEY_WITHDRAWN, &holders) }])
        .await;
    // `Bucket::signer` keeps the list of keys that it first read, so the new list takes a new bucket.
    let late = unsigned(&Bucket::open(target).await?).await?;
    if !late.is_empty() {
        withdrawal.notices.send(Notice::Unsigned(&late))?;
    }
    refresh_own(target, withdrawal.notices).await?;
    withdrawal.notices.send(Notice::KeysWithdrawn(keys))
}

async fn unsigned(bucket: &Bucket) -> OpResult<Vec<Audited>> {
    let mut values = signer::audit_all(bucket).await?;
    values.retain(|one| one.by.is_err());
    Ok(values)
}

/// Signs the stored values that have no valid signature, or with `discard` erases them. `approve`
/// is shown them first. Gives how many there were.
pub(crate) async fn adopt(
    target: &Target,
    discard: bool,
    approve: impl FnOnce(&[Audited]) -> anyhow::Result<()>,
) -> OpResult<usize> {
    let bucket = Bucket::open(target).await?;
    bucket.require_writer()?;
    let values = unsigned(&bucket).await?;
    if values.is_empty() {
        return Ok(0);
    }
    approve(&values).map_err(cancelled)?;
    if discard {
        for_each(&values, |one| bucket.erase(&one.value)).await?;
    } else {
        signer::vouch_for(&bucket, &values).await?;
    }
    let action = if discard { "key adopt --discard" } else { "key adopt" };
    let keys = Vec::from_iter(values.iter().map(|one| one.key.as_str())).join(", ");
    audit::record(&bucket, [AuditEntry::new(action, &keys)]).await;
    Ok(values.len())
}
