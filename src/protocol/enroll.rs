//! Join tokens, and what a device and the hub say to each other to certify the device's keys.

use super::hash::is_hex;
use super::labels::Labels;
use super::names::{DeviceId, FleetName};
use super::signature::PublicKey;
use super::stored::Blob;
use crate::sys::secret::Secret;
use serde::{Deserialize, Serialize};
use std::str::FromStr;

pub const ENROLL: &str = "/enroll";
/// Takes a device's certificate in DER, and gives a new one for the same key in PEM.
pub const RENEW: &str = "/renew";
/// The refusal after which a device makes new keys.
pub const KEYS_REVOKED: &str = "these keys were revoked";
pub const MAX_BYTES: usize = 64 * 1024;
/// Of the SHA-256 of the authority's certificate.
pub const PIN_DIGITS: usize = 32;

super::names::checked_name!(
    /// The part of a token that is no secret.
    TokenId,
    |given: &str| is_hex(given, 8).then_some(()).ok_or("a token's id is its first 8 digits, as `fleetctl token list` shows".to_owned())
);

/// `ID.SECRET.PIN.ROOT`. It pins both the authority and the root key, so that neither the network
/// nor the hub can give a new device others.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Token {
    pub id: TokenId,
    pub secret: Secret,
    pub pin: String,
    pub root: PublicKey,
}

impl Token {
    pub fn expose(&self) -> String {
        format!("{}.{}.{}.{}", self.id, self.secret.expose(), self.pin, self.root)
    }
}

impl FromStr for Token {
    type Err = &'static str;

    fn from_str(given: &str) -> Result<Self, Self::Err> {
        // Mail and terminals fold long lines.
        let whole: String = given.split_whitespace().collect();
        let parsed = match whole.split('.').collect::<Vec<_>>()[..] {
            [id, secret, pin, root] if is_hex(secret, 32) && is_hex(pin, PIN_DIGITS) => {
                id.parse().ok().zip(root.parse().ok()).map(|(id, root)| Self {
                    id,
                    secret: secret.to_owned().into(),
                    pin: pin.into(),
                    root,
                })
            }
            _ => None,
        };
        parsed.ok_or(
            "not a whole join token; copy all 131 characters that `fleetctl token create` printed",
        )
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Application {
    pub v: u32,
    pub token: TokenId,
    pub secret: String,
    pub device_id: DeviceId,
    /// An uncompressed point of P-256.
    pub tls_key: Blob,
    pub nats_key: PublicKey,
}

/// Nothing in it is secret, and nothing in it says what the device allows or whom it obeys.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Admission {
    pub v: u32,
    pub fleet: FleetName,
    /// In PEM, as is `ca`.
    pub certificate: String,
    pub ca: String,
    /// Absent where the fleet's NATS has logins of its own.
    pub nats_jwt: Option<String>,
    pub nats_urls: Vec<String>,
    pub labels: Labels,
}

/// The text of a `.creds` file.
pub fn creds_file(jwt: &str, seed: &str) -> String {
    format!(
        "-----BEGIN NATS USER JWT-----\n{jwt}\n------END NATS USER JWT------\n\n\
         -----BEGIN USER NKEY SEED-----\n{seed}\n------END USER NKEY SEED------\n"
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #[test]
        fn a_token_reads_back_folded_but_not_cut(at in 0..131usize, garbage: String) {
            let root = nkeys::KeyPair::new_from_raw(nkeys::KeyPairType::Operator, [7; 32]).unwrap().public_key();
            let text = format!("{}.{}.{}.{root}", "a".repeat(8), "b".repeat(32), "c".repeat(32));
            assert_eq!(format!("{}\r\n {}", &text[..at], &text[at..]).parse::<Token>().unwrap().expose(), text);
            assert!(text[..at].parse::<Token>().is_err() && garbage.parse::<Token>().is_err());
        }
    }
}
