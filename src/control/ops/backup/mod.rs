//! Taking a backup of the bucket, and restoring one.

mod check;
pub(crate) mod file;
mod spool;

use super::notice::{Notice, Notices};
use super::observer::cancelled;
use super::provision::init::renew_accounts;
use crate::control::context::Context;
use crate::control::error::{ErrorKind, OpError, OpResult};
use crate::control::identity::tokens;
use crate::control::identity::{revocation, signer};
use crate::control::store::audit;
use crate::control::store::bucket::Bucket;
use crate::control::store::target::Target;
use crate::protocol::audit::AuditEntry;
use crate::sys::clock;
use file::Backup;
use spool::Spool;
use std::path::Path;

/// Readings of a bucket that is being written to.
const ATTEMPTS: u32 = 3;

fn not_whole(flaw: &str) -> OpError {
    ErrorKind::Failed
        .because(format!("the fleet's state is not whole: {flaw}; apply or set that again first"))
}

/// In memory. Fails rather than give a backup that could not be restored.
pub(crate) async fn read_whole(bucket: &Bucket) -> OpResult<Backup> {
    let mut flaw = String::new();
    for _ in 0..ATTEMPTS {
        let backup = Backup::of(bucket).await?;
        match backup.check() {
            Ok(()) => return Ok(backup),
            Err(found) => flaw = found,
        }
    }
    Err(not_whole(&flaw))
}

/// Through a file in `folder`. Fails for an empty fleet, so that a nightly job can't replace a good
/// backup with that of a wiped server.
pub(crate) async fn take(target: &Target, folder: &Path) -> OpResult<Spool> {
    let bucket = Bucket::open(target).await?;
    bucket.require_writer()?;
    let mut flaw = String::new();
    for _ in 0..ATTEMPTS {
        match Spool::fill(&bucket, folder).await? {
            Ok(spool) if spool.is_hollow => {
                let cause =
                    format!("fleet {} has nothing stored, so no backup was written", target.fleet);
                return Err(ErrorKind::NotFound.because(cause));
            }
            Ok(spool) => return Ok(spool),
            Err(found) => flaw = found,
        }
    }
    Err(not_whole(&flaw))
}

/// `approve` is asked first if the server has any of the backup's keys with another value.
pub(crate) async fn restore(
    context: &Context,
    backup: &Backup,
    approve: impl FnOnce(&[String]) -> anyhow::Result<()>,
    notices: Notices,
) -> OpResult<()> {
    let target = &context.target;
    let bucket = Bucket::open(target).await?;
    bucket.require_writer()?;
    let replaced = backup.differences(&bucket).await?;
    if !replaced.is_empty() {
        approve(&replaced).map_err(cancelled)?;
    }
    let mut revoked = Vec::new();
    for id in backup.valid_tokens(clock::unix_millis(bucket.now().await?)) {
        // One that the server still has stays as it is.
        if bucket.read(tokens::key(&id)).await?.is_none() {
            revoked.push(id);
        }
    }
    backup.restore(&bucket).await?;
    audit::record(&bucket, [AuditEntry::new("restore", &format!("{} keys", backup.keys.len()))])
        .await;
    if !revoked.is_empty() {
        notices.send(Notice::TokensNotRestored(&revoked))?;
    }
    if target.signing_key.is_some() {
        // The backup's list of keys may name one that has been withdrawn since.
        bucket.offer_trust(signer::own(&bucket).await?).await?;
        let unsigned =
            signer::audit_all(&bucket).await?.iter().filter(|one| one.by.is_err()).count();
        if unsigned > 0 {
            notices.send(Notice::RestoredUnsigned(unsigned))?;
        }
    }
    match &context.authority {
        Some(folder) => drop(renew_accounts(target, &bucket, folder).await.map_err(|error| {
            OpError::from(error).context("restored, but NATS may lack some revocations")
        })?),
        None if backup.keys.contains_key(revocation::KEY) => {
            notices.send(Notice::RevocationsNotRestored)?
        }
        None => {}
    }
    let listed = bucket.scopes().await?;
    for gone in backup.deployers().iter().filter(|grant| !listed.grants.contains(grant)) {
        notices.send(Notice::DeployerNotRestored(&gone.name))?;
    }
    Ok(())
}
