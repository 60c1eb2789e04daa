//! Names for bytes that travel apart from what vouches for them.

use super::names::checked_name;
use crate::sys::digest;

checked_name!(
    /// Names a release, an image, or a part of either, by its bytes.
    BlobHash,
    |given: &str| is_hex(given, 64).then_some(()).ok_or_else(|| "not a SHA-256".to_owned())
);

impl BlobHash {
    pub fn of(bytes: &[u8]) -> Self {
        Self(digest::sha256(bytes))
    }
}

pub(super) fn is_hex(given: &str, digits: usize) -> bool {
    given.len() == digits && given.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}
