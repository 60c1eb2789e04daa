//! A value as the bucket holds it.

use crate::protocol::signature::HEADER;
use crate::sys::clock;
use serde::{Deserialize, Serialize};
use std::time::SystemTime;

/// A key's current value.
#[derive(Debug, Clone)]
pub struct StoredValue {
    pub sequence: u64,
    /// By the server's clock.
    pub time: SystemTime,
    pub headers: Vec<(String, String)>,
    pub bytes: Vec<u8>,
}

/// The `trust` record, which lists the signing keys, with the root's signature.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SignedTrust {
    pub body: String,
    pub signature: String,
}

impl StoredValue {
    pub fn signature(&self) -> Option<&str> {
        self.header(HEADER)
    }

    pub(crate) fn header(&self, wanted: &str) -> Option<&str> {
        self.headers.iter().find(|(name, _)| name == wanted).map(|(_, value)| value.as_str())
    }

    pub fn charter(&self) -> Option<SignedTrust> {
        Some(SignedTrust {
            body: String::from_utf8(self.bytes.clone()).ok()?,
            signature: self.signature()?.into(),
        })
    }
}

/// This machine's clock, for what is made before there is a server to ask.
pub fn unix_millis() -> u64 {
    clock::unix_millis(SystemTime::now())
}
