//! The hub's connection to the bucket, and its copy of the revocations. That copy is saved, so a
//! hub that restarts while NATS is down still shuts out whom it did before.

use crate::control::error::StoreError;
use crate::control::identity::init::hub_target;
use crate::control::identity::keyring::Keyring;
use crate::control::identity::register::{read_local, write_local};
use crate::control::identity::revocation::{self, Revoked};
use crate::control::store::bucket::Bucket;
use crate::control::store::target::Target;
use crate::net::backoff::Backoff;
use crate::protocol::keys;
use crate::sys::text;
use anyhow::Result;
use futures_util::StreamExt;
use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

const SAVED: &str = "revoked-seen.json";
/// An empty file, made at the first connection.
const FOLLOWED: &str = "nats-followed";
const RETRY: Backoff = Backoff { first: Duration::from_millis(250), cap: Duration::from_secs(2) };
/// The server announces each write only once, so the list is also read this often.
const RECHECK: Duration = Duration::from_secs(5);

pub(super) struct Revocations {
    /// None for a hub that is only a gateway.
    pub target: Option<Target>,
    /// Whether the NATS is the one that `init` configured.
    pub is_fleets_own: bool,
    pub revoked: watch::Sender<Revoked>,
    bucket: watch::Sender<Option<Arc<Bucket>>>,
    saved: PathBuf,
    has_connected: AtomicBool,
}

impl Revocations {
    pub(super) fn open(folder: &Path, state: &Path) -> Result<Self> {
        let target = hub_target(folder)?;
        let keyring = target
            .as_ref()
            .map(|target| Keyring::behind(folder, &target.nats.credentials))
            .transpose()?;
        let saved = state.join(SAVED);
        let revoked = read_local(&saved).unwrap_or_else(|error| {
            tracing::warn!("{}; going by what NATS says", text::chain(error.as_ref()));
            Revoked::default()
        });
        Ok(Self {
            target,
            is_fleets_own: keyring.flatten().is_some(),
            revoked: watch::Sender::new(revoked),
            bucket: watch::Sender::new(None),
            saved,
            has_connected: AtomicBool::new(false),
        })
    }

    pub(super) fn bucket(&self) -> Option<Arc<Bucket>> {
        self.bucket.borrow().clone()
    }

    /// Whether this hub has had a connection to NATS, in this run or an earlier one.
    pub(super) fn was_followed(&self) -> bool {
        self.has_connected.load(Ordering::Relaxed) || self.saved.with_file_name(FOLLOWED).exists()
    }

    pub(super) fn learn(&self, more: &Revoked) {
        let is_news = self.revoked.send_if_modified(|known| {
            let before = known.clone();
            known.merge(more);
            *known != before
        });
        if is_news && let Err(error) = write_local(&self.saved, &*self.revoked.borrow()) {
            tracing::warn!(
                "can't save the revocations: {}; pass --state-dir",
                text::chain(error.as_ref())
            );
        }
    }

    /// Gives the revocations as of now. A wiped server gets back those that it lost.
    pub(super) async fn refresh(&self, bucket: &Bucket) -> Result<Revoked, StoreError> {
        let mut revoked = self.revoked.borrow().clone();
        revoked.exchange(bucket).await?;
        self.learn(&revoked);
        Ok(revoked)
    }

    pub(super) async fn follow(&self) {
        let Some(target) = &self.target else { return };
        let mut failures = 0u32;
        let mut said = String::new();
        loop {
            let Err(error) = self.follow_until_lost(target).await;
            if self.bucket.send_replace(None).is_some() {
                failures = 0;
                said = String::new();
            }
            if said != error.to_string() {
                said = error.to_string();
                tracing::warn!(
                    "{said}; until NATS is back, no device can enrol and no new revocation is seen"
                );
            }
            sleep(RETRY.delay(failures)).await;
            failures = failures.saturating_add(1);
        }
    }

    async fn follow_until_lost(&self, target: &Target) -> Result<Infallible, StoreError> {
        let bucket = Arc::new(Bucket::open(target).await?);
        let news =
            bucket.client().subscribe(keys::republished(&target.fleet, revocation::KEY)).await;
        let mut news = news.map_err(|_| StoreError::Disconnected)?;
        self.refresh(&bucket).await?;
        tracing::info!("connected to NATS");
        self.has_connected.store(true, Ordering::Relaxed);
        // Without it, only a restart during an outage is wrongly ready.
        let _ = std::fs::File::create(self.saved.with_file_name(FOLLOWED));
        self.bucket.send_replace(Some(bucket.clone()));
        loop {
            let _ = bucket.unless_broken(timeout(RECHECK, news.next())).await?;
            self.refresh(&bucket).await?;
        }
    }
}
