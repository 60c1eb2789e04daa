//! Requests to JetStream's JSON API.
//!
//! The client's own JetStream layer reads a stored message's headers as if the server had sent
//! them, and waits out its timeout when permission is denied, so these few calls are made directly.

use crate::control::error::StoreError;
use crate::net::nats::Notice;
use crate::protocol::stored::Blob;
use async_nats::{Client, Message, Request, RequestErrorKind};
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::Value;
use std::time::SystemTime;

pub(crate) const STREAM_NOT_FOUND: u64 = 10059;
pub(crate) const NO_MESSAGE: u64 = 10037;
const NAME_IN_USE: u64 = 10058;
const SUBJECTS_OVERLAP: u64 = 10065;
const NOT_ENABLED: [u64; 2] = [10039, 10076];

#[derive(Deserialize)]
struct Outcome {
    error: Option<ApiError>,
}

#[derive(Deserialize)]
struct ApiError {
    #[serde(default)]
    err_code: u64,
    #[serde(default)]
    description: String,
}

#[derive(Debug, Deserialize)]
pub(crate) struct StreamInfo {
    /// Tells a stream from an earlier one of the same name.
    pub created: String,
    pub state: StreamState,
}

#[derive(Debug, Deserialize)]
pub(crate) struct StreamState {
    pub last_seq: u64,
}

/// The answer to `STREAM.MSG.GET`.
#[derive(Deserialize)]
pub(crate) struct Got {
    pub message: Encoded,
}

/// A stored message, with its headers and body in Base64.
#[derive(Deserialize)]
pub(crate) struct Encoded {
    pub subject: String,
    pub seq: u64,
    pub time: String,
    pub hdrs: Option<Blob>,
    #[serde(default)]
    pub data: Blob,
}

pub(crate) const API: &str = "$JS.API";
/// Where read-only operators import it. Under its own name, the server would answer first that
/// their account has no JetStream.
pub(crate) const VIEW_API: &str = "view.JS.API";

/// Makes a stream. One that exists keeps its settings.
pub(crate) async fn create_stream(
    client: &Client,
    api: &str,
    config: &Value,
) -> Result<(), StoreError> {
    let operation = format!("STREAM.CREATE.{}", config["name"].as_str().unwrap_or_default());
    let create = || {
        let (subject, request) = prepare(api, &operation, config);
        send::<IgnoredAny>(client, subject, request)
    };
    let answer = match create().await {
        // A 2.9 server says this of the same stream too, if another client made it just then.
        Err(error) if error.is_api(SUBJECTS_OVERLAP) => create().await,
        answer => answer,
    };
    match answer {
        Err(error) if !error.is_api(NAME_IN_USE) => Err(error),
        _ => Ok(()),
    }
}

/// The subject and the request for an operation. A null body is sent as none.
pub(crate) fn prepare(api: &str, operation: &str, body: &Value) -> (String, Request) {
    let payload = if body.is_null() { String::new() } else { body.to_string() };
    (format!("{api}.{operation}"), Request::new().payload(payload.into()))
}

pub(crate) async fn send<T: DeserializeOwned>(
    client: &Client,
    subject: String,
    request: Request,
) -> Result<T, StoreError> {
    let answer = client.send_request(subject, request).await.map_err(|error| match error.kind() {
        RequestErrorKind::NoResponders => StoreError::NoJetStream,
        RequestErrorKind::TimedOut => StoreError::Timeout,
        _ => StoreError::Disconnected,
    });
    decode(&answer?)
}

/// The body of an answer, or the error in it.
fn decode<T: DeserializeOwned>(answer: &Message) -> Result<T, StoreError> {
    let malformed = |error: serde_json::Error| StoreError::Malformed(error.to_string());
    match serde_json::from_slice::<Outcome>(&answer.payload).map_err(malformed)?.error {
        Some(error) if NOT_ENABLED.contains(&error.err_code) => Err(StoreError::NoJetStream),
        Some(error) => {
            Err(StoreError::Api { code: error.err_code, description: error.description })
        }
        None => serde_json::from_slice(&answer.payload).map_err(malformed),
    }
}

/// A time from the server, which gives them in UTC.
pub(crate) fn time(text: &str) -> Result<SystemTime, StoreError> {
    humantime::parse_rfc3339(text)
        .map_err(|error| StoreError::Malformed(format!("{text}: {error}")))
}

impl From<Notice> for StoreError {
    fn from(notice: Notice) -> Self {
        match notice {
            Notice::Denied(words) => Self::Denied(words),
            Notice::Ended => Self::Disconnected,
        }
    }
}
