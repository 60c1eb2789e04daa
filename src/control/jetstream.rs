//! Requests to JetStream's JSON API.
//!
//! The client's own JetStream layer reads a stored message's headers as if the server had sent
//! them, and waits out its timeout when permission is denied, so these few calls are made directly.

use super::Error;
use crate::net::nats::{Notice, Session};
use async_nats::{Message, Request, RequestErrorKind};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use std::time::SystemTime;

pub const STREAM_NOT_FOUND: u64 = 10059;
pub const NO_MESSAGE: u64 = 10037;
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
pub struct StreamInfo {
    /// Tells a stream from an earlier one of the same name.
    pub created: String,
    pub state: StreamState,
}

#[derive(Debug, Deserialize)]
pub struct StreamState {
    pub last_seq: u64,
}

/// Calls `$JS.API.{operation}`. A null body is sent as none.
pub async fn call<T: DeserializeOwned>(
    session: &mut Session,
    operation: &str,
    body: serde_json::Value,
) -> Result<T, Error> {
    let payload = if body.is_null() { String::new() } else { body.to_string() };
    let subject = format!("$JS.API.{operation}");
    decode(&request(session, subject, Request::new().payload(payload.into())).await?)
}

/// A request that fails as soon as the server refuses it or the connection ends.
pub async fn request(
    session: &mut Session,
    subject: String,
    request: Request,
) -> Result<Message, Error> {
    let client = session.client.clone();
    tokio::select! {
        answer = client.send_request(subject, request) => answer.map_err(|error| match error.kind() {
            RequestErrorKind::NoResponders => Error::NoJetStream,
            RequestErrorKind::TimedOut => Error::Timeout,
            _ => Error::Disconnected,
        }),
        notice = session.notice() => Err(notice.into()),
    }
}

/// The body of an answer, or the error in it.
pub fn decode<T: DeserializeOwned>(answer: &Message) -> Result<T, Error> {
    let malformed = |error: serde_json::Error| Error::Malformed(error.to_string());
    match serde_json::from_slice::<Outcome>(&answer.payload).map_err(malformed)?.error {
        Some(error) if NOT_ENABLED.contains(&error.err_code) => Err(Error::NoJetStream),
        Some(error) => Err(Error::Api { code: error.err_code, description: error.description }),
        None => serde_json::from_slice(&answer.payload).map_err(malformed),
    }
}

/// A time from the server, which gives them in UTC.
pub fn time(text: &str) -> Result<SystemTime, Error> {
    humantime::parse_rfc3339(text).map_err(|error| Error::Malformed(format!("{text}: {error}")))
}

impl From<Notice> for Error {
    fn from(notice: Notice) -> Self {
        match notice {
            Notice::Denied(words) => Self::Denied(words),
            Notice::Ended => Self::Disconnected,
        }
    }
}
