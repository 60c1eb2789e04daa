//! Who may ask. On loopback that is any program on this machine, but no page of another site; elsewhere
//! it takes the token.

use crate::net::http::ListenAddr;
use crate::sys::digest;
use crate::sys::secret::Secret;
use anyhow::{Result, ensure};
use hyper::header::{AUTHORIZATION, HOST};
use hyper::http::uri::Authority;
use hyper::{HeaderMap, StatusCode};

const MIN_TOKEN_BYTES: usize = 16;

pub(crate) struct Guard {
    /// The token's hash. How long a comparison of hashes takes tells nothing of the token.
    token: Option<String>,
}

impl Guard {
    pub(crate) fn new(address: ListenAddr, token: Option<&Secret>) -> Result<Self> {
        ensure!(
            token.is_some() || address.is_loopback(),
            "{address} is not loopback, so --http needs a token; pass --http-token-file"
        );
        let is_sound = |token: &str| {
            token.len() >= MIN_TOKEN_BYTES && token.bytes().all(|byte| byte.is_ascii_graphic())
        };
        ensure!(
            token.is_none_or(|token| is_sound(token.expose())),
            "the HTTP token needs {MIN_TOKEN_BYTES} or more ASCII characters, and no spaces; `openssl rand -hex 16` makes one"
        );
        Ok(Self { token: token.map(|token| digest::sha256(token.expose().as_bytes())) })
    }

    /// The page's own files need no token, since it is the page that asks for one.
    pub(crate) fn admit(
        &self,
        headers: &HeaderMap,
        is_asset: bool,
    ) -> Result<(), (StatusCode, &'static str)> {
        let header = |name: &str| headers.get(name)?.to_str().ok();
        let Some(expected) = &self.token else {
            // A site can point its own name at 127.0.0.1, but can't make the browser send another.
            let authority = header(HOST.as_str()).and_then(|host| host.parse::<Authority>().ok());
            return match authority
                .is_some_and(|authority| crate::protocol::names::is_loopback(authority.host()))
            {
                true => Ok(()),
                false => Err((
                    StatusCode::FORBIDDEN,
                    "without a token, this answers only to localhost; for another name, start it with --http-token-file",
                )),
            };
        };
        let given = header("x-nomad-token")
            .or(header(AUTHORIZATION.as_str()).and_then(|value| value.strip_prefix("Bearer ")));
        match is_asset
            || given.is_some_and(|given| digest::sha256(given.trim().as_bytes()) == *expected)
        {
            true => Ok(()),
            false => Err((
                StatusCode::UNAUTHORIZED,
                "give the token as X-Nomad-Token, or as a Bearer token",
            )),
        }
    }
}
