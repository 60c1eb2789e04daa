//! What is asked of a delivery, and what it tells and carries on its way.

use super::origin::Build;
use super::workshop::Workshop;
use crate::control::error::OpResult;
use crate::protocol::upgrade::BlobHash;
use anyhow::Result;
use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

/// How a change's images reach the devices.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct DeliveryOptions {
    /// In place of each manifest's `delivery`.
    pub through_fleet: Option<bool>,
    /// Beside those of the selected devices, such as `arm64` or `arm/v7`.
    pub platforms: Vec<String>,
    /// Where images are looked for before their registries are asked.
    pub sources: Vec<ImageSource>,
}

impl DeliveryOptions {
    pub(super) fn is_plain(&self) -> bool {
        self.platforms.is_empty() && self.sources.is_empty()
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum ImageSource {
    /// This machine's.
    Podman,
    /// An OCI archive.
    Archive(PathBuf),
}

impl fmt::Display for ImageSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Podman => f.write_str("this machine's podman"),
            Self::Archive(path) => path.display().fmt(f),
        }
    }
}

/// How far one step with an image is, in bytes. The last word on a step has `done` equal to `total`.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Shipping<'a> {
    pub what: &'a str,
    /// Such as `storing`.
    pub step: &'a str,
    pub done: u64,
    pub total: u64,
}

/// The builds whose origins are open.
#[derive(Default)]
pub(crate) struct Shipment {
    pub(super) builds: BTreeMap<BlobHash, Arc<Build>>,
}

pub(super) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await?
}

/// Waits for `work`, which counts its way through `step` in the workshop, and tells of that meanwhile.
pub(super) async fn watch<R>(
    workshop: &Workshop,
    tell: &mut impl FnMut(Shipping<'_>) -> OpResult<()>,
    step: Shipping<'_>,
    work: impl Future<Output = OpResult<R>>,
) -> OpResult<R> {
    const TELL_EVERY: Duration = Duration::from_millis(200);
    let mut work = std::pin::pin!(work);
    workshop.done.store(0, Ordering::Relaxed);
    loop {
        let outcome = tokio::time::timeout(TELL_EVERY, &mut work).await.ok().transpose()?;
        // The last part of the work is not counted.
        let counted = workshop.done.load(Ordering::Relaxed).min(step.total.saturating_sub(1));
        tell(Shipping { done: if outcome.is_some() { step.total } else { counted }, ..step })?;
        if let Some(outcome) = outcome {
            return Ok(outcome);
        }
    }
}
