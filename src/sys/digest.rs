//! Names for content.

use data_encoding::HEXLOWER;
use ring::digest::{SHA256, digest};

/// The SHA-256 of `bytes`, as 64 hexadecimal digits.
pub fn sha256(bytes: &[u8]) -> String {
    HEXLOWER.encode(digest(&SHA256, bytes).as_ref())
}

/// The first `digits` of [`sha256`].
pub fn short(bytes: &[u8], digits: usize) -> String {
    let mut hex = sha256(bytes);
    hex.truncate(digits);
    hex
}
