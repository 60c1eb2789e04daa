//! Reading the audit trail, and setting how long it is kept.

use crate::control::context::Context;
use crate::control::error::code::STREAM_NOT_FOUND;
use crate::control::error::{ErrorKind, OpError, OpResult, Remedy, StoreError};
use crate::control::identity::register::{Identities, LocalRegister, Principal};
use crate::control::state::audit::{Filter, Reading, Row, Writer};
use crate::control::store::audit::{self, Retention, Trail};
use crate::control::store::bucket::{Bucket, for_each};
use crate::control::store::stream_reader::{StreamEntry, StreamReader, Update};
use crate::control::store::streams;
use crate::control::store::target::Target;
use crate::protocol::audit::AuditEntry;
use crate::protocol::keys::Key;
use crate::protocol::signature::{PublicKey, Trust};
use std::collections::BTreeSet;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

const HUB: &str = "operator.hub";

#[derive(Debug, Clone, Copy)]
pub(crate) enum Since {
    /// By the server's clock.
    Ago(Duration),
    Time(SystemTime),
}

pub(crate) struct Listing {
    /// Oldest first.
    pub rows: Vec<Row>,
    pub retention: Retention,
    /// When the trail was begun. If it was ever erased as a whole, that was before.
    pub begun: SystemTime,
}

async fn open(target: &Target) -> OpResult<Trail> {
    Trail::open(target).await.map_err(|error| {
        let is_old = matches!(error, StoreError::Denied(_)) || error.is_api(STREAM_NOT_FOUND);
        let error = OpError::from(error).context("can't read the audit trail");
        if is_old && target.is_read_only() { error.with(Remedy::InitAgain) } else { error }
    })
}

/// The keys of the NATS logins that were ever issued to a device or to the hub.
async fn logins(bucket: &Bucket, writer: &Writer) -> Result<Vec<(Writer, PublicKey)>, StoreError> {
    let principal = match writer {
        Writer::Device(id) => Principal::parse(&format!("device.{id}")),
        _ => Principal::parse(HUB),
    };
    let Some(principal) = principal else { return Ok(Vec::new()) };
    let all: Identities = bucket.get_leniently(principal.key()).await?.unwrap_or_default();
    let keys = all.holders.into_iter().filter_map(|holder| holder.login?.1.parse().ok());
    Ok(keys.map(|key| (writer.clone(), key)).collect())
}

pub(crate) async fn list(
    context: &Context,
    filter: Filter,
    since: Option<Since>,
) -> OpResult<Listing> {
    let target = &context.target;
    let bucket = Bucket::open(target).await?;
    let trail = open(target).await?;
    if let Some(folder) = context.authority.as_ref().filter(|_| !bucket.is_read_only()) {
        let register = LocalRegister::at(folder);
        register.publish_missing(&bucket).await?;
        // `init` may have made it a new login.
        if let Some(hub) = Principal::parse(HUB) {
            register.publish(&bucket, &hub).await?;
        }
    }
    let since = match since {
        None => UNIX_EPOCH,
        Some(Since::Time(time)) => time,
        Some(Since::Ago(span)) => bucket.now().await?.checked_sub(span).unwrap_or(UNIX_EPOCH),
    };
    let from = if since > UNIX_EPOCH { trail.place_of(since).await? } else { 1 };
    let mut reading = Reading::new(&target.fleet, filter);
    let mut reader = StreamReader::of_audit(target, from);
    loop {
        match reader.next().await {
            Update::Item(StreamEntry::Message(message)) if message.time >= since => {
                reading.add(&message)
            }
            Update::Item(_) => {}
            Update::CaughtUp => break,
            Update::Lost(error) => return Err(error.into()),
        }
    }
    for (subject, count) in bucket.counts(&streams::audit_name(&target.fleet), ">").await? {
        if count >= trail.retention().entries_per_writer {
            reading.add_full(&subject, bucket.now().await?);
        }
    }
    let known = for_each(reading.signing_writers(), |writer| logins(&bucket, writer)).await?;
    let mut keys = BTreeSet::from_iter(known.into_iter().flatten());
    let trust = match bucket.latest_signer(Duration::ZERO).await? {
        Some(signer) => signer.trust,
        None => bucket.get_leniently::<Trust>(Key::Trust).await?.unwrap_or_default(),
    };
    let scopes = bucket.scopes().await?;
    let granted = scopes.grants.iter().map(|grant| (grant.key.clone(), grant.name.clone()));
    let operators = trust.keys.into_iter().chain(granted);
    keys.extend(operators.map(|(key, name)| (Writer::Operator(name.to_string()), key)));
    let rows = reading.finish(keys, scopes.grants.iter().map(|grant| grant.key.clone()).collect());
    Ok(Listing { rows, retention: trail.retention(), begun: trail.created()? })
}

/// Gives the retention, after setting what is given. `approve` is asked before entries may be lost.
pub(crate) async fn retain(
    target: &Target,
    age: Option<Duration>,
    entries_per_writer: Option<u64>,
    approve: impl FnOnce() -> anyhow::Result<()>,
) -> OpResult<Retention> {
    const LEAST_AGE: Duration = Duration::from_hours(1);
    let mut trail = open(target).await?;
    let old = trail.retention();
    let new = Retention {
        age: age.unwrap_or(old.age),
        entries_per_writer: entries_per_writer.unwrap_or(old.entries_per_writer),
    };
    if new == old {
        return Ok(old);
    } else if !new.age.is_zero() && new.age < LEAST_AGE {
        return Err(ErrorKind::Invalid.because("entries are kept for an hour at least"));
    }
    let bucket = Bucket::open(target).await?;
    bucket.require_writer()?;
    let is_shorter = !new.age.is_zero() && (old.age.is_zero() || new.age < old.age);
    if is_shorter || new.entries_per_writer < old.entries_per_writer {
        approve().map_err(super::observer::cancelled)?;
    }
    // While the larger share is in force, so that this entry finds room.
    let entry = [AuditEntry::new("audit retention", &format!("{new}; before, {old}"))];
    if new.entries_per_writer < old.entries_per_writer {
        audit::record(&bucket, entry).await;
        trail.retain(new).await?;
    } else {
        trail.retain(new).await?;
        audit::record(&bucket, entry).await;
    }
    Ok(trail.retention())
}
