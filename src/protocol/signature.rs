//! Signatures, and the record that says whose count. A signature travels in a header, and covers the
//! fleet, the key or subject, and the body.

pub use super::stored::Forged;

use super::highest::Highest;
use super::names::{DeviceId, FleetName};
use super::stored::Stored;
use data_encoding::BASE64;
use ring::signature::{ED25519, UnparsedPublicKey};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

pub const HEADER: &str = "Fleet-Signature";

super::names::checked_name!(
    /// An Ed25519 public key, written as an nkey.
    PublicKey,
    |given: &str| match nkeys::from_public_key(given) {
        // A seed in its place must not be echoed.
        Ok(_) if !given.starts_with('S') => Ok(()),
        _ => Err("not a public key; `fleetctl key list` shows the root's, of 56 letters and digits".to_owned()),
    }
);

/// Today's signing keys, each with its holder. A root key signs it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Trust {
    pub v: u32,
    pub generation: u64,
    pub keys: BTreeMap<PublicKey, DeviceId>,
}

impl Trust {
    /// Refuses a value that no later one could outrank. The limit rises with each change of keys, so
    /// whoever withdraws a stolen key has room above all that it signed.
    pub fn check_generations(&self, body: &[u8]) -> Result<(), Forged> {
        const CENTURY: u64 = 100 * 365 * 86_400_000;
        // The only large numbers in a signed value are generations.
        let is_near = match serde_json::from_slice(body) {
            Ok(Highest(highest)) => highest <= self.generation.saturating_add(CENTURY),
            // What is no JSON has no generation. But a reader may skip a part that stopped the search.
            Err(_) => serde_json::from_slice::<IgnoredAny>(body).is_err(),
        };
        is_near.then_some(()).ok_or(Forged::Ahead)
    }
}

impl Stored for Trust {
    const MAX_BYTES: usize = 32 * 1024;
}

/// A body, and where it claims to belong.
#[derive(Clone, Copy)]
pub struct Statement<'a> {
    pub fleet: &'a FleetName,
    /// A key of the bucket, or a command's subject. No key starts as a subject does.
    pub place: &'a str,
    pub body: &'a [u8],
}

impl Statement<'_> {
    fn bytes(self) -> Vec<u8> {
        [format!("fleet-signature-1\n{}\n{}\n", self.fleet, self.place).as_bytes(), self.body]
            .concat()
    }

    /// The value for [`HEADER`].
    pub fn sign(self, key: &nkeys::KeyPair) -> Result<String, nkeys::error::Error> {
        Ok(format!("{} {}", key.public_key(), BASE64.encode(&key.sign(&self.bytes())?)))
    }

    /// Gives the key that signed it, if `trusts` that one.
    pub fn verify(
        self,
        header: Option<&str>,
        trusts: &dyn Fn(&PublicKey) -> bool,
    ) -> Result<PublicKey, Forged> {
        let (key, signature) =
            header.ok_or(Forged::Unsigned)?.split_once(' ').ok_or(Forged::Altered)?;
        let key: PublicKey = key.parse().map_err(|_| Forged::Altered)?;
        if !trusts(&key) {
            return Err(Forged::Stranger(key.short().into()));
        }
        let (_, raw) = nkeys::from_public_key(key.as_str()).map_err(|_| Forged::Altered)?;
        let signature = BASE64.decode(signature.as_bytes()).map_err(|_| Forged::Altered)?;
        let verified = UnparsedPublicKey::new(&ED25519, raw).verify(&self.bytes(), &signature);
        verified.map(|()| key).map_err(|_| Forged::Altered)
    }
}

impl PublicKey {
    pub fn short(&self) -> &str {
        &self.as_str()[..10]
    }
}

#[cfg(all(test, feature = "operator"))]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn the_signed_bytes_are_as_documented() {
        let statement = Statement { fleet: &"f".parse().unwrap(), place: "plan", body: b"{}" };
        assert_eq!(statement.bytes(), b"fleet-signature-1\nf\nplan\n{}");
    }

    #[test]
    fn a_generation_that_nothing_could_outrank_has_nowhere_to_hide() {
        let check = |body: String| Trust::default().check_generations(body.as_bytes());
        let deep = format!("{}1{}", r#"{"a":"#.repeat(127), "}".repeat(127));
        for beside in ["1", "1e999", &deep] {
            let body = format!(r#"{{"a":{beside},"generation":{}}}"#, u64::MAX);
            assert_eq!(check(body), Err(Forged::Ahead), "{beside}");
        }
        assert_eq!(check(format!(r#"{{"gates":[[{}]]}}"#, u64::MAX)), Err(Forged::Ahead));
        assert_eq!(check(r#"{"generation":1798100000000}"#.into()), Ok(()));
    }

    #[test]
    fn a_seed_is_no_public_key_and_is_not_echoed() {
        let seed = nkeys::KeyPair::new_operator().seed().unwrap();
        assert!(!seed.parse::<PublicKey>().unwrap_err().contains(&seed[..12]));
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(32))]
        #[test]
        fn a_signature_fits_only_its_own_fleet_place_and_body(body: Vec<u8>, garbage: String) {
            let (key, [fleet, other]) = (nkeys::KeyPair::new_account(), ["a", "b"].map(|name| name.parse().unwrap()));
            let (own, longer) = (Statement { fleet: &fleet, place: "device.a", body: &body }, [&body[..], b" "].concat());
            let header = own.sign(&key).unwrap();
            prop_assert!(own.verify(Some(&header), &|_| true).is_ok());
            prop_assert!(matches!(own.verify(Some(&header), &|_| false), Err(Forged::Stranger(_))));
            prop_assert!(own.verify(Some(&garbage), &|_| true).is_err());
            for moved in [Statement { fleet: &other, ..own }, Statement { place: "device.b", ..own }, Statement { body: &longer, ..own }] {
                prop_assert_eq!(moved.verify(Some(&header), &|_| true), Err(Forged::Altered));
            }
        }
    }
}
