//! Requests to JetStream's JSON API.
//!
//! The client's own JetStream layer reads a stored message's headers as if the server had sent
//! them, and waits out its timeout when permission is denied, so these few calls are made directly.

use crate::control::error::{StoreError, code};
use crate::net::nats::Notice;
use crate::protocol::stored::Blob;
use async_nats::{Message, RequestError, RequestErrorKind};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use std::time::SystemTime;

#[derive(Deserialize)]
struct Outcome {
    error: Option<ApiError>,
}

#[derive(Deserialize)]
struct ApiError {
    /// As in HTTP.
    #[serde(default)]
    code: u16,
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
    pub config: Value,
}

#[derive(Debug, Deserialize)]
pub(crate) struct StreamState {
    pub last_seq: u64,
    pub messages: u64,
    pub bytes: u64,
    #[serde(default)]
    pub num_subjects: u64,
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

impl Encoded {
    pub(super) fn headers(&self) -> Vec<(String, String)> {
        let block = String::from_utf8_lossy(self.hdrs.as_ref().map_or(&[], |block| &block.0));
        let headers = block.lines().skip(1).filter_map(|line| line.split_once(':'));
        headers.map(|(name, value)| (name.to_owned(), value.trim().to_owned())).collect()
    }
}

pub(crate) const API: &str = "$JS.API";
/// Where read-only operators import it. Under its own name, the server would answer first that
/// their account has no JetStream.
pub(crate) const VIEW_API: &str = "view.JS.API";

pub(super) fn answered(answer: Result<Message, RequestError>) -> Result<Message, StoreError> {
    answer.map_err(|error| match error.kind() {
        RequestErrorKind::NoResponders => StoreError::NoJetStream,
        RequestErrorKind::TimedOut => StoreError::Timeout,
        _ => StoreError::Disconnected,
    })
}

/// The body of an answer, or the error in it.
pub(super) fn decode<T: DeserializeOwned>(answer: Message) -> Result<T, StoreError> {
    let malformed = |error: serde_json::Error| StoreError::Malformed(error.to_string());
    match serde_json::from_slice::<Outcome>(&answer.payload).map_err(malformed)?.error {
        Some(error) if code::NOT_ENABLED.contains(&error.err_code) => Err(StoreError::NoJetStream),
        // A leader that has just been deposed gives no number.
        Some(ApiError { code: 503, err_code: 0, description }) => {
            Err(StoreError::Api { code: code::UNAVAILABLE, description })
        }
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
