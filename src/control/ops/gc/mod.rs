//! Reclaims what the fleet no longer needs: a little after each change, and all of it on demand.

mod images;
pub(crate) mod roster;
mod tombstones;
pub(crate) mod values;

use super::observer::{Event, Observer, notify};
use crate::control::deployment::tombstones::BIRTHS;
use crate::control::error::{OpError, OpResult, Remedy, StoreError};
use crate::control::identity::tokens;
use crate::control::provision::options;
use crate::control::state::capacity::{self, Gauge};
use crate::control::state::live::LiveFleet;
use crate::control::store::bucket::{Bucket, FENCE, for_each};
use crate::control::store::target::Target;
use crate::protocol::keys::Key;
use crate::protocol::scope;
use crate::protocol::stored::Unreadable;
use crate::sys::clock;
use serde::Serialize;
use std::time::{Duration, SystemTime};
use values::Grace;

/// Written after each full round, so that changes know when the next is due.
const LAST_ROUND: &str = "reclaimed";
const ROUND_EVERY: Duration = Duration::from_hours(1);
/// How long an expired token and a deleted device's settings stay.
pub(crate) const KEPT_FOR: Duration = Duration::from_hours(30 * 24);

/// Whether a key only serves the running fleet, and so has no place in a backup.
pub(crate) fn is_transient(key: &str) -> bool {
    [LAST_ROUND, FENCE].contains(&key)
        || key.starts_with(BIRTHS)
        || matches!(Key::parse(key), Some(Key::Head | Key::Driver(_)))
}

/// One thing that was looked at.
#[derive(Debug, Serialize)]
pub(crate) struct Finding {
    /// A noun, such as `tombstone`.
    pub kind: &'static str,
    pub name: String,
    /// Why it stays. None if it goes.
    pub kept: Option<String>,
}

/// One round over a fleet.
struct Round {
    /// By the server's clock.
    now: SystemTime,
    dry_run: bool,
    findings: Vec<Finding>,
}

impl Round {
    fn new(now: SystemTime, dry_run: bool) -> Self {
        Self { now, dry_run, findings: Vec::new() }
    }

    fn note(&mut self, kind: &'static str, name: impl ToString, kept: Option<String>) {
        self.findings.push(Finding { kind, name: name.to_string(), kept });
    }

    /// What is dated far ahead is from before the server's clock was put back.
    fn is_older(&self, time: SystemTime, age: Duration) -> bool {
        time + age <= self.now || time > self.now + age.max(ROUND_EVERY)
    }

    async fn discard(&self, bucket: &Bucket, keys: Vec<String>) -> Result<(), StoreError> {
        for_each(keys.into_iter().filter(|_| !self.dry_run), |key| bucket.discard(key))
            .await
            .map(drop)
    }

    async fn run(&mut self, fleet: &mut LiveFleet, grace: Grace) -> OpResult<()> {
        let is_admin = fleet.bucket.grant.is_none();
        if !self.dry_run {
            fleet.bucket.grow_with_fleet().await;
        }
        // Values go first, since they free the room that a write of the plan may need.
        values::collect(self, &fleet.bucket, grace, true).await?;
        if is_admin {
            tombstones::collect(self, fleet, matches!(grace, Grace::Least)).await?;
            roster::collect(self, fleet).await?;
            self.collect_tokens(&fleet.bucket).await?;
        } else {
            tombstones::collect_own(self, fleet).await?;
        }
        tombstones::collect_remains(self, fleet).await?;
        if !self.dry_run {
            match fleet.bucket.write(LAST_ROUND, b"", Default::default()).await {
                Err(error) if !error.is_full() => return Err(error.into()),
                _ => {}
            }
        }
        Ok(())
    }

    async fn collect_tokens(&mut self, bucket: &Bucket) -> Result<(), StoreError> {
        let long_ago = clock::unix_millis(self.now - KEPT_FOR);
        let mut spent = Vec::new();
        for (id, token) in tokens::list(bucket).await? {
            let is_kept = token.expires > long_ago;
            spent.extend((!is_kept).then(|| tokens::key(&id)));
            // Otherwise a device that it has enrolled may need them for a new card.
            spent.extend((!is_kept && token.used == 0).then(|| options::token_key(&id)));
            self.note(
                "join token",
                id,
                is_kept.then(|| "each stays until 30 days after it expires".into()),
            );
        }
        self.discard(bucket, spent).await
    }
}

pub(crate) struct Collected {
    pub findings: Vec<Finding>,
    pub gauges: Vec<Gauge>,
}

/// Reclaims all that can go, and tells of the rest too.
pub(crate) async fn collect(target: &Target, dry_run: bool) -> OpResult<Collected> {
    let mut fleet = LiveFleet::take(target).await?;
    fleet.bucket.require_writer()?;
    let mut round = Round::new(fleet.watch.now(), dry_run);
    // First, since the rest may write the plan, and a build that is older than that counts as passed over.
    images::collect(&mut round, &fleet.bucket, Grace::Least).await?;
    round.run(&mut fleet, Grace::Least).await?;
    for key in fleet.bucket.keys(">").await? {
        let kind = match key.split('.').next().unwrap_or_default() {
            "identity" => {
                Some(("identity record", "revoking needs it, and it keeps the name taken"))
            }
            "options" => {
                Some(("set-up record", "`token create --replace` gives a new card the same"))
            }
            "deleted" | "expected" | "owners" | "revoked" | "token" => None,
            _ if key == scope::KEY || is_transient(&key) || Key::parse(&key).is_some() => None,
            _ => Some(("other key", "this version of fleetctl doesn't know it")),
        };
        kind.into_iter().for_each(|(kind, why)| round.note(kind, &key, Some(why.into())));
    }
    Ok(Collected {
        findings: round.findings,
        gauges: capacity::all(&fleet.bucket, &fleet.plan).await?,
    })
}

/// `fleet` must have all the devices. The change itself has been made, so a failure here is only an event.
pub(crate) async fn after_change(
    fleet: &mut LiveFleet,
    observer: &mut impl Observer,
) -> OpResult<()> {
    if let Some(words) = fleet.bucket.server_warning() {
        notify(observer, Event::UnsafeServer(&words))?;
    }
    match tidy(fleet).await {
        Ok(gauges) => gauges
            .iter()
            .filter_map(Gauge::warning)
            .try_for_each(|words| notify(observer, Event::NearlyFull(&words))),
        Err(error) => notify(observer, Event::GcFailed(&error.into())),
    }
}

async fn tidy(fleet: &mut LiveFleet) -> OpResult<Vec<Gauge>> {
    let mut round = Round::new(fleet.watch.now(), false);
    let gauges = [capacity::of_plan(&fleet.plan), capacity::of_bucket(&fleet.bucket).await?];
    let is_tight = gauges.iter().any(|gauge| gauge.usage.is_nearly_full());
    let last = fleet.bucket.read(LAST_ROUND).await?;
    if is_tight || last.is_none_or(|last| round.is_older(last.time, ROUND_EVERY)) {
        round.run(fleet, if is_tight { Grace::Least } else { Grace::Usual(values::GRACE) }).await?;
        if fleet.bucket.grant.is_none() {
            images::collect(&mut round, &fleet.bucket, Grace::Usual(values::GRACE)).await?;
        }
        return Ok(capacity::all(&fleet.bucket, &fleet.plan).await?);
    }
    values::collect(&mut round, &fleet.bucket, Grace::Usual(values::GRACE), false).await?;
    tombstones::collect_batch(&mut round, fleet).await?;
    Ok(Vec::new())
}

/// Lets a write that found the plan or the bucket full be tried once more, after a round of gc.
#[derive(Default)]
pub(super) struct Room {
    was_made: bool,
}

impl Room {
    /// Gives `error` back, unless another try may now succeed.
    pub(super) async fn make(&mut self, error: OpError, target: &Target) -> OpResult<()> {
        let is_plan_full = matches!(
            error.store_error(),
            Some(StoreError::Stored(key, Unreadable::TooLarge(_))) if Key::parse(key) == Some(Key::Plan)
        );
        if !is_plan_full && !error.store_error().is_some_and(StoreError::is_full) {
            return Err(error);
        } else if std::mem::replace(&mut self.was_made, true) {
            return Err(if is_plan_full { error.with(Remedy::SeeGc) } else { error });
        }
        let mut fleet = LiveFleet::take(target).await?;
        Round::new(fleet.watch.now(), false).run(&mut fleet, Grace::Least).await
    }
}
