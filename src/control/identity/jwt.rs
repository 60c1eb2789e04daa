//! NATS' flavour of JWT: Ed25519, with nkeys for issuers and subjects.

use crate::sys::{clock, digest};
use anyhow::{Context, Result, ensure};
use data_encoding::BASE64URL_NOPAD;
use nkeys::KeyPair;
use serde_json::{Value, json};
use std::time::SystemTime;

pub(super) fn claims(name: &str, subject: &str, kind: &str, mut nats: Value) -> Value {
    nats["type"] = kind.into();
    nats["version"] = 2.into();
    json!({ "name": name, "sub": subject, "nats": nats })
}

/// Dates it after any earlier version: between two of one second, a server may keep either.
pub(super) fn sign(mut claims: Value, key: &KeyPair) -> Result<String> {
    let now = clock::since_epoch(SystemTime::now()).as_secs();
    claims["iat"] = now.max(claims["iat"].as_u64().unwrap_or(0) + 1).into();
    claims["iss"] = key.public_key().into();
    claims["jti"] = digest::sha256(claims.to_string().as_bytes()).to_uppercase().into();
    let parts = [json!({ "typ": "JWT", "alg": "ed25519-nkey" }), claims];
    let signed = parts.map(|part| BASE64URL_NOPAD.encode(part.to_string().as_bytes())).join(".");
    Ok(format!("{signed}.{}", BASE64URL_NOPAD.encode(&key.sign(signed.as_bytes())?)))
}

/// The claims about `subject`, provided that `key` signed them.
pub(super) fn open(jwt: &str, subject: &str, key: &KeyPair) -> Result<Value> {
    let (signed, signature) = jwt.trim().rsplit_once('.').context("it is no JWT")?;
    key.verify(signed.as_bytes(), &BASE64URL_NOPAD.decode(signature.as_bytes())?)
        .context("another key signed it")?;
    let (_, claims) = signed.split_once('.').context("it is no JWT")?;
    let claims: Value = serde_json::from_slice(&BASE64URL_NOPAD.decode(claims.as_bytes())?)?;
    ensure!(claims["sub"] == subject, "it is about another account");
    Ok(claims)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::mangle;

    #[test]
    fn no_altered_token_opens() {
        let key = KeyPair::new_operator();
        let jwt = sign(claims("name", "A", "account", json!({})), &key).unwrap();
        mangle::check(
            &[&jwt],
            |given| open(given, "A", &key),
            |given, opened| opened.is_ok() == (given.trim() == jwt),
        );
    }
}
