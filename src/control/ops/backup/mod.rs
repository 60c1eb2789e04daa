//! Taking a backup of the bucket, and restoring one.

pub(crate) mod file;

use super::notice::{Notice, Notices};
use super::observer::cancelled;
use crate::control::context::Context;
use crate::control::error::{ErrorKind, OpError, OpResult};
use crate::control::identity::{revocation, signer};
use crate::control::store::bucket::Bucket;
use crate::control::store::target::Target;
use file::Backup;

/// Readings of a bucket that is being written to.
const ATTEMPTS: u32 = 3;

/// Fails rather than give a backup that could not be restored.
pub(crate) async fn read_whole(bucket: &Bucket) -> OpResult<Backup> {
    let mut attempt = 1;
    loop {
        let backup = Backup::of(bucket).await?;
        match backup.check() {
            Ok(()) => return Ok(backup),
            Err(flaw) if attempt == ATTEMPTS => {
                let cause = format!(
                    "the fleet's state is not whole: {flaw}; apply or set that again first"
                );
                return Err(ErrorKind::Failed.because(cause));
            }
            Err(_) => attempt += 1,
        }
    }
}

/// Fails for an empty fleet, so that a nightly job can't replace a good backup with that of a wiped
/// server.
pub(crate) async fn take(target: &Target) -> OpResult<Backup> {
    let backup = read_whole(&Bucket::open(target).await?).await?;
    if backup.is_hollow() {
        let cause = format!("fleet {} has nothing stored, so no backup was written", target.fleet);
        return Err(ErrorKind::NotFound.because(cause));
    }
    Ok(backup)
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
    let replaced = backup.differences(&bucket).await?;
    if !replaced.is_empty() {
        approve(&replaced).map_err(cancelled)?;
    }
    backup.restore(&bucket).await?;
    if target.signing_key.is_some() {
        // The backup's list of keys may name one that has been withdrawn since.
        bucket.offer_trust(signer::own(&bucket).await?).await?;
        let unsigned = signer::audit(&bucket).await?.iter().filter(|one| one.by.is_err()).count();
        if unsigned > 0 {
            notices.send(Notice::RestoredUnsigned(unsigned))?;
        }
    }
    match &context.authority {
        Some(folder) => revocation::spread(target, &bucket, folder).await.map_err(|error| {
            OpError::from(error).context("restored, but NATS may lack some revocations")
        }),
        None if backup.keys.contains_key(revocation::KEY) => {
            notices.send(Notice::RevocationsNotRestored)
        }
        None => Ok(()),
    }
}
