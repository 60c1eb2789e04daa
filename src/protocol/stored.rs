//! What all values in the fleet's bucket share: a format version, a size limit and generations.

use super::FORMAT;
use crate::sys::secret::HIDDEN;
use crate::sys::text;
use data_encoding::BASE64;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::fmt;

/// In generations, which count milliseconds.
pub(crate) const YEAR: u64 = 365 * 86_400_000;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Unreadable {
    #[error("is empty")]
    Empty,
    #[error("is larger than the limit of {0} KiB")]
    TooLarge(usize),
    #[error("needs a newer version of this program ({0})")]
    Newer(String),
    #[error("is damaged ({0})")]
    Damaged(String),
    #[error("{0}; see `fleetctl key adopt`")]
    Forged(Forged),
}

/// Why a signature is refused.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Forged {
    #[error("is not signed")]
    Unsigned,
    #[error("is signed by a key that is not trusted ({0}…)")]
    Stranger(String),
    #[error("was altered, or was signed for another key, device or fleet")]
    Altered,
    #[error("has a generation that is over a century ahead")]
    Ahead,
}

/// A kind of value in the bucket.
pub trait Stored: Serialize + DeserializeOwned {
    const MAX_BYTES: usize;
    /// The highest format version that this program reads.
    const NEWEST: u32 = FORMAT;

    fn encode(&self) -> Result<Vec<u8>, Unreadable> {
        let bytes =
            serde_json::to_vec(self).map_err(|error| Unreadable::Damaged(error.to_string()))?;
        match bytes.len() > Self::MAX_BYTES {
            true => Err(Unreadable::TooLarge(Self::MAX_BYTES / 1024)),
            false => Ok(bytes),
        }
    }

    fn decode(bytes: &[u8]) -> Result<Self, Unreadable> {
        check_envelope(bytes, Self::MAX_BYTES, Self::NEWEST)?;
        serde_json::from_slice(bytes).map_err(explain)
    }
}

fn check_envelope(bytes: &[u8], limit: usize, newest: u32) -> Result<(), Unreadable> {
    #[derive(Deserialize)]
    struct Versioned {
        v: u32,
    }
    if bytes.is_empty() {
        return Err(Unreadable::Empty);
    } else if bytes.len() > limit {
        return Err(Unreadable::TooLarge(limit / 1024));
    }
    match serde_json::from_slice(bytes) {
        Ok(Versioned { v }) if v > newest => Err(Unreadable::Newer(format!("format {v}"))),
        Ok(_) => Ok(()),
        // The parser's message can quote the value, which may be a secret.
        Err(_) => Err(Unreadable::Damaged("not a JSON object with a version".into())),
    }
}

pub(super) fn explain(error: serde_json::Error) -> Unreadable {
    let words = error.to_string();
    match words.split_once(", expected") {
        Some((unknown, _)) if unknown.starts_with("unknown ") => {
            Unreadable::Newer(text::shorten(unknown, 100).into_owned())
        }
        _ => Unreadable::Damaged(text::shorten(&words, 200).into_owned()),
    }
}

/// Rises with every write of a record, even after the server has forgotten the previous one.
pub fn next_generation(previous: u64, unix_millis: u64) -> u64 {
    previous.saturating_add(1).max(unix_millis)
}

/// Bytes that travel as Base64, and stay out of `Debug`.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Blob(pub Vec<u8>);

impl TryFrom<String> for Blob {
    type Error = &'static str;

    fn try_from(given: String) -> Result<Self, &'static str> {
        BASE64.decode(given.as_bytes()).map(Self).map_err(|_| "not valid Base64")
    }
}

impl From<Blob> for String {
    fn from(blob: Blob) -> Self {
        BASE64.encode(&blob.0)
    }
}

impl fmt::Debug for Blob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(HIDDEN)
    }
}

pub const MAX_SECRET_BYTES: usize = 64 * 1024;

/// One version of a secret.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SecretValue {
    pub v: u32,
    pub value: Blob,
}

impl Stored for SecretValue {
    const MAX_BYTES: usize = 2 * MAX_SECRET_BYTES;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_bad_value_is_named_without_being_quoted() {
        let cause = |body: &str| SecretValue::decode(body.as_bytes()).unwrap_err().to_string();
        assert_eq!(cause(""), "is empty");
        assert_eq!(cause("\"hunter2\""), "is damaged (not a JSON object with a version)");
        assert!(!cause(r#"{"v":1,"value":"hunter2"}"#).contains("hunter2"));
        assert!(cause(r#"{"v":2}"#).contains("newer version of this program (format 2)"));
        assert!(cause(r#"{"v":1,"sealed":1}"#).contains("program (unknown field `sealed`)"));
        assert!(cause(&" ".repeat(1 << 20)).contains("limit of 128 KiB"));
    }

    #[test]
    fn generations_rise_whatever_the_clock_says() {
        assert_eq!(next_generation(5, 1000), 1000);
        assert_eq!(next_generation(1000, 5), 1001);
    }
}
