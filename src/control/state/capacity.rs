//! How full each store on the server is.

use crate::control::error::StoreError;
use crate::control::store::bucket::{Bucket, Usage};
use crate::protocol::plan::Plan;
use crate::protocol::stored::Stored;
use crate::protocol::subjects::Report;

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Gauge {
    pub store: &'static str,
    pub usage: Usage,
    /// What happens when it is full, and how to prevent that.
    pub advice: &'static str,
}

impl Gauge {
    /// From four fifths on.
    pub(crate) fn warning(&self) -> Option<String> {
        let Self { store, usage, advice } = self;
        let limit = usage.limit.filter(|_| usage.is_nearly_full())?;
        Some(format!("the {store} store is {}% full; {advice}", usage.bytes * 100 / limit))
    }
}

pub(crate) fn of_plan(plan: &Plan) -> Gauge {
    let bytes = serde_json::to_vec(plan).map_or(0, |bytes| bytes.len());
    let advice = "once it is, no deployment can be added, and `fleetctl gc` says which devices keep deleted ones in it";
    let usage = Usage { bytes: bytes as u64, limit: Some(Plan::MAX_BYTES as u64) };
    Gauge { store: "plan", usage, advice }
}

pub(crate) async fn of_bucket(bucket: &Bucket) -> Result<Gauge, StoreError> {
    let advice = "once it is, nothing can be applied, and `fleetctl gc` says what it holds";
    Ok(Gauge { store: "bucket", usage: bucket.usage(None).await?, advice })
}

/// The plan's and the bucket's, and those that no change to a deployment affects.
pub(crate) async fn all(bucket: &Bucket, plan: &Plan) -> Result<Vec<Gauge>, StoreError> {
    let mut all = vec![of_plan(plan), of_bucket(bucket).await?];
    for (report, store, advice) in [
        (
            Report::Info,
            "heartbeat",
            "once it is, offline devices are forgotten, so raise its stream's max_bytes",
        ),
        (Report::Event, "event", "once it is, the oldest go before their 7 days are over"),
    ] {
        all.push(Gauge { store, usage: bucket.usage(Some(report)).await?, advice });
    }
    // A read-only login from before there were images may not ask.
    if !bucket.is_read_only() {
        all.extend(bucket.images_usage().await?.map(|usage| Gauge {
            store: "image",
            usage,
            advice: "",
        }));
    }
    let revoked = bucket.read("revoked").await?.map_or(0, |found| found.bytes.len());
    let usage = Usage { bytes: revoked as u64, limit: Some(MAX_REVOKED_BYTES as u64) };
    let advice =
        "a revocation is kept for good, so once it is, only a new fleet can shut more devices out";
    all.push(Gauge { store: "revocation", usage, advice });
    Ok(all)
}

/// Under NATS' usual limit for a message, in the bucket and as an account's JWT.
pub(crate) const MAX_REVOKED_BYTES: usize = 700 * 1024;
