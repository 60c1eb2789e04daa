//! Sends one command to one device, signed over the nonce that the device gives for it.

use super::bucket::Bucket;
use crate::protocol::command::{Command, MAX_WAIT, Reply, Request};
use crate::protocol::names::DeviceId;
use crate::protocol::{FORMAT, subjects};
use crate::sys::random;
use anyhow::{Context, Result, bail};
use futures_util::StreamExt;
use std::time::Duration;
use tokio::time::{Instant, timeout_at};

/// Once this has given up, the device won't start the command either.
pub async fn send(
    bucket: &Bucket,
    device: &DeviceId,
    command: Command,
    patience: Duration,
) -> Result<Reply> {
    let (patience, session) = (patience.min(MAX_WAIT), random::token::<12>()?);
    let (subject, client) = (subjects::command(&bucket.fleet, device, &session), bucket.client());
    let mut replies = client.subscribe(subjects::reply(&bucket.fleet, device, &session)).await?;
    let mut ask = async |request: Request| {
        let body = serde_json::to_vec(&request)?;
        client
            .publish_with_headers(
                subject.clone(),
                bucket.signed(&subject, &body).await?,
                body.into(),
            )
            .await?;
        let answer =
            bucket.unless_broken(timeout_at(Instant::now() + patience, replies.next())).await?;
        let answer = answer.ok().flatten().with_context(|| {
            format!("{device} did not answer in {}", humantime::format_duration(patience))
        })?;
        match serde_json::from_slice(&answer.payload)
            .with_context(|| format!("the answer of {device} makes no sense"))?
        {
            Reply::Refused(reason) => bail!("{device} refused: {reason}"),
            reply => Ok(reply),
        }
    };
    // The nonce is made before the second wait begins, so it ends before that does.
    match ask(Request::Open { v: FORMAT, within_ms: patience.as_millis() as u64 }).await? {
        Reply::Nonce(nonce) => ask(Request::Run { v: FORMAT, nonce, command }).await,
        _ => bail!("{device} answered out of turn"),
    }
}
