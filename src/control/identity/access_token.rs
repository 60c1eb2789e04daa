//! Checks an OIDC provider's access token against its keys and the fleet's settings. Pure.

use crate::net::nats::oidc;
use crate::protocol::names::DeviceId;
use crate::sys::text::quote;
use data_encoding::BASE64URL_NOPAD;
use ring::signature::{self, RsaPublicKeyComponents, UnparsedPublicKey};
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// For a hub whose clock is a little behind the provider's.
const LEEWAY_S: u64 = 60;

/// What a token must say.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Rules {
    /// As the provider spells it.
    pub issuer: String,
    pub audience: String,
    pub id_claim: String,
    /// The claim's value starts with it, and the rest is the device's id.
    pub id_prefix: String,
    pub role_claim: String,
    pub role: String,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub(crate) enum Unverified {
    #[error("it is no JWT")]
    Malformed,
    #[error("the provider has no key {0}")]
    UnknownKey(String),
    #[error("its signature is not the provider's")]
    Forged,
}

fn decode(text: &str) -> Option<Vec<u8>> {
    BASE64URL_NOPAD.decode(text.as_bytes()).ok()
}

/// Only algorithms with a public key are known here, and each only with its own kind of key.
fn holds(key: &Value, algorithm: &str, signed: &[u8], signature: &[u8]) -> Option<()> {
    let part = |name: &str| decode(key[name].as_str()?);
    let rsa = |kind| {
        let mut n = part("n")?;
        n.drain(..n.iter().take_while(|byte| **byte == 0).count());
        RsaPublicKeyComponents { n, e: part("e")? }.verify(kind, signed, signature).ok()
    };
    let plain = |kind, bytes| UnparsedPublicKey::new(kind, bytes).verify(signed, signature).ok();
    let point = || Some([vec![4], part("x")?, part("y")?].concat());
    if key["use"] == "enc" || key["alg"].as_str().is_some_and(|own| own != algorithm) {
        return None;
    }
    match (key["kty"].as_str()?, algorithm) {
        ("RSA", "RS256") => rsa(&signature::RSA_PKCS1_2048_8192_SHA256),
        ("RSA", "RS384") => rsa(&signature::RSA_PKCS1_2048_8192_SHA384),
        ("RSA", "RS512") => rsa(&signature::RSA_PKCS1_2048_8192_SHA512),
        ("RSA", "PS256") => rsa(&signature::RSA_PSS_2048_8192_SHA256),
        ("EC", "ES256") => plain(
            &signature::ECDSA_P256_SHA256_FIXED as &dyn signature::VerificationAlgorithm,
            point()?,
        ),
        ("EC", "ES384") => plain(&signature::ECDSA_P384_SHA384_FIXED, point()?),
        ("OKP", "EdDSA" | "Ed25519") => plain(&signature::ED25519, part("x")?),
        _ => None,
    }
}

/// The token's claims, if one of `keys` signed them.
pub(crate) fn verify(token: &str, keys: &[Value]) -> Result<Value, Unverified> {
    let parts = || {
        let (signed, signature) = token.rsplit_once('.')?;
        let header: Value = serde_json::from_slice(&decode(signed.split_once('.')?.0)?).ok()?;
        Some((signed, decode(signature)?, header, oidc::claims(token).filter(Value::is_object)?))
    };
    let (signed, signature, header, claims) = parts().ok_or(Unverified::Malformed)?;
    let mut named =
        keys.iter().filter(|key| header["kid"].is_null() || key["kid"] == header["kid"]).peekable();
    if named.peek().is_none() {
        return Err(Unverified::UnknownKey(quote(header["kid"].as_str().unwrap_or_default())));
    }
    let algorithm = header["alg"].as_str().unwrap_or_default();
    let is_sound = named.any(|key| holds(key, algorithm, signed.as_bytes(), &signature).is_some());
    is_sound.then_some(claims).ok_or(Unverified::Forged)
}

/// By its name, or else by a path with dots, such as `realm_access.roles`.
fn claim<'a>(claims: &'a Value, name: &str) -> &'a Value {
    claims.get(name).unwrap_or_else(|| name.split('.').fold(claims, |value, key| &value[key]))
}

/// Of a text with spaces between them, of a list, or of a table's keys.
fn words(value: &Value) -> Vec<&str> {
    match value {
        Value::String(text) => text.split(' ').collect(),
        Value::Array(all) => all.iter().filter_map(Value::as_str).collect(),
        Value::Object(all) => all.keys().map(String::as_str).collect(),
        _ => Vec::new(),
    }
}

impl Rules {
    /// The device that verified claims are for, and when they end. `now` is in Unix seconds.
    pub(crate) fn judge(&self, claims: &Value, now: u64) -> Result<(DeviceId, u64), String> {
        let Self { issuer, audience, id_claim, id_prefix, role_claim, role } = self;
        let time = |name: &str| claims[name].as_f64().map(|seconds| seconds as u64);
        let shown = |value| quote(&words(value).join(" "));
        let end = time("exp").ok_or("it has no expiry")?;
        let roles = claim(claims, role_claim);
        let audiences =
            claims["aud"].as_str().map_or_else(|| words(&claims["aud"]), |one| vec![one]);
        if claims["iss"] != **issuer {
            return Err(format!("its issuer is {}, not {issuer}", shown(&claims["iss"])));
        } else if end <= now {
            return Err("it has expired, by the hub's clock".into());
        } else if time("nbf") > Some(now + LEEWAY_S) {
            return Err("it is not valid yet, by the hub's clock".into());
        } else if !audiences.contains(&audience.as_str()) {
            return Err(format!("its audience is {}, not {audience}", shown(&claims["aud"])));
        } else if !words(roles).contains(&role.as_str()) {
            return Err(format!(
                "it lacks the role {role}: its claim {role_claim} has {}",
                shown(roles)
            ));
        }
        let named = claim(claims, id_claim)
            .as_str()
            .ok_or(format!("it lacks the claim {id_claim}, for the device's id"))?;
        let id = named.strip_prefix(id_prefix).ok_or_else(|| {
            format!("its {id_claim}, {}, doesn't start with {id_prefix}", quote(named))
        })?;
        Ok((id.parse()?, end))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use ring::rand::SystemRandom;
    use ring::signature::{Ed25519KeyPair, KeyPair};
    use serde_json::json;

    #[test]
    fn only_the_providers_own_signature_passes() {
        let pkcs8 = Ed25519KeyPair::generate_pkcs8(&SystemRandom::new()).unwrap();
        let key = Ed25519KeyPair::from_pkcs8(pkcs8.as_ref()).unwrap();
        let encode = |bytes: &[u8]| BASE64URL_NOPAD.encode(bytes);
        let keys = [json!({ "kty": "OKP", "kid": "k", "x": encode(key.public_key().as_ref()) })];
        let token = |header: Value| {
            let signed = format!("{}.{}", encode(header.to_string().as_bytes()), encode(b"{}"));
            format!("{signed}.{}", encode(key.sign(signed.as_bytes()).as_ref()))
        };
        let sound = token(json!({ "alg": "EdDSA", "kid": "k" }));
        assert_eq!(verify(&sound, &keys), Ok(json!({})));
        let altered = sound.replace(".e30.", &format!(".{}.", encode(b"{ }")));
        assert_eq!(verify(&altered, &keys), Err(Unverified::Forged));
        for algorithm in ["none", "HS256", "RS256", "ES256"] {
            assert_eq!(verify(&token(json!({ "alg": algorithm })), &keys), Err(Unverified::Forged));
        }
        let other = token(json!({ "alg": "EdDSA", "kid": "new" }));
        assert_eq!(verify(&other, &keys), Err(Unverified::UnknownKey("\"new\"".into())));
        assert_eq!(verify("opaque", &keys), Err(Unverified::Malformed));
    }

    #[test]
    fn each_wrong_claim_is_named() {
        let [issuer, audience, id_claim, id_prefix, role_claim, role] =
            ["https://i", "fleet", "azp", "device-", "realm.roles", "device"].map(Into::into);
        let rules = Rules { issuer, audience, id_claim, id_prefix, role_claim, role };
        let judge = |change: Value| {
            let mut claims = json!({ "iss": "https://i", "aud": ["x", "fleet"], "exp": 2000, "azp": "device-a", "realm": { "roles": ["device"] } });
            json_patch::merge(&mut claims, &change);
            rules.judge(&claims, 1000)
        };
        for sound in [
            json!({}),
            json!({ "aud": "fleet", "nbf": 1030 }),
            json!({ "realm.roles": { "device": {} } }),
        ] {
            assert_eq!(judge(sound), Ok(("a".parse().unwrap(), 2000)));
        }
        for (change, words) in [
            (json!({ "iss": "https://other" }), "its issuer"),
            (json!({ "exp": 1000 }), "has expired"),
            (json!({ "exp": null }), "no expiry"),
            (json!({ "nbf": 1100 }), "not valid yet"),
            (json!({ "aud": "x fleet" }), "its audience"),
            (json!({ "realm": { "roles": ["devices"] } }), "lacks the role device"),
            (json!({ "azp": null }), "lacks the claim azp"),
            (json!({ "azp": "admin" }), "doesn't start with"),
            (json!({ "azp": "device-a.>" }), "not a valid device id"),
        ] {
            let refusal = judge(change).unwrap_err();
            assert!(refusal.contains(words), "{refusal}");
        }
    }
}
