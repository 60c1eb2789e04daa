//! A history is stored in parts: the admins' in the bucket, and each deployer's in their stream.

use super::{History, KEPT};
use crate::control::error::StoreError;
use crate::control::store::bucket::{Bucket, for_each};
use crate::control::store::value::StoredValue;
use crate::protocol::keys::Key;
use crate::protocol::names::DeploymentName;
use crate::protocol::plan::Slot;
use crate::protocol::scope;
use std::time::SystemTime;

/// A deployment's history as admins and deployers have written it between them.
pub(super) struct Combined {
    pub whole: History,
    /// The admins' part.
    fleets: History,
    /// When any part was last written.
    pub written: Option<SystemTime>,
}

impl Combined {
    /// Of a deployer's part, only the revisions within their scope count, and only in their own name. None
    /// does where the admins' last is outside that scope, since `rollout undo` would sign it.
    pub(super) async fn read(
        bucket: &Bucket,
        name: &DeploymentName,
        fleets: Option<(History, StoredValue)>,
    ) -> Result<Self, StoreError> {
        let mut written = fleets.as_ref().map(|(_, stored)| stored.time);
        let fleets = fleets.map(|(history, _)| history).unwrap_or_default();
        let mut whole = fleets.clone();
        let scopes = bucket.scopes().await?;
        for grant in Vec::from_iter(scopes.deployers().filter(|one| {
            one.deployments.matches(name.as_str())
                && fleets.revisions.last().is_none_or(|last| one.encloses(&last.entry))
        })) {
            let key = scope::key(&grant.name, Key::History(name.clone()));
            let Some((theirs, stored)) = leniently(bucket.get_at::<History>(key).await)? else {
                continue;
            };
            written = written.max(Some(stored.time));
            for mut revision in theirs.revisions.into_iter().take(KEPT) {
                // Those from before the admins' first are of a deployment that was deleted.
                let is_current = fleets
                    .revisions
                    .first()
                    .is_none_or(|first| first.entry.since() <= revision.entry.since());
                if is_current
                    && bucket.admits(grant, name, &Slot::Live(revision.entry.clone())).await?
                {
                    revision.by.take_if(|by| *by != grant.name);
                    whole.take_in(revision);
                }
            }
        }
        whole.trim();
        Ok(Self { whole, fleets, written })
    }
}

type Found = Result<Option<(History, StoredValue)>, StoreError>;

pub(super) fn leniently(found: Found) -> Found {
    match found {
        Err(StoreError::Stored(..)) => Ok(None),
        found => found,
    }
}

pub(super) async fn fleets_part(bucket: &Bucket, name: &DeploymentName) -> Found {
    bucket.get_at(Key::History(name.clone()).to_string()).await
}

pub async fn read(bucket: &Bucket, name: &DeploymentName) -> Result<History, StoreError> {
    Ok(Combined::read(bucket, name, fleets_part(bucket, name).await?).await?.whole)
}

/// Changes the whole, and stores it as this operator's part. A deployment that `is_new` has no past of others'.
pub(crate) async fn update(
    bucket: &Bucket,
    name: &DeploymentName,
    is_new: bool,
    change: impl Fn(&mut History),
) -> Result<(), StoreError> {
    let has_deployers = bucket.scopes().await?.deployers().next().is_some();
    let known = match has_deployers && !(is_new && bucket.grant.is_none()) {
        true => {
            Some(Combined::read(bucket, name, leniently(fleets_part(bucket, name).await)?).await?)
        }
        false => None,
    };
    let updated = bucket.update(Key::History(name.clone()), |own: &mut History| {
        if let Some(known) = &known {
            // A deployer's part counts only as far as it was let into the whole.
            if bucket.grant.is_some() {
                *own = History::default();
            }
            known.whole.revisions.iter().for_each(|revision| own.take_in(revision.clone()));
            own.trim();
        }
        change(own);
        if let (Some(known), Some(_)) = (&known, &bucket.grant) {
            own.revisions.retain(|revision| !known.fleets.revisions.contains(revision));
        }
        Ok(Vec::from_iter(own.references()))
    });
    let specs = updated.await?;
    for_each(specs.iter().filter(|_| has_deployers), |spec| bucket.take_over(spec)).await.map(drop)
}
