//! Who may ask. On loopback that is any program on this machine, but no page of another site; elsewhere
//! it takes the token.

use crate::hub::files::Files;
use crate::net::http::ListenAddr;
use crate::sys::secret::Secret;
use crate::sys::task::Task;
use crate::sys::{digest, text};
use anyhow::{Context, Result, ensure};
use hyper::header::{AUTHORIZATION, HOST};
use hyper::http::uri::Authority;
use hyper::{HeaderMap, StatusCode};
use std::path::PathBuf;
use tokio::sync::watch;

const MIN_TOKEN_BYTES: usize = 16;

pub(crate) struct Guard {
    /// The token's hash. How long a comparison of hashes takes tells nothing of the token.
    token: Option<watch::Receiver<String>>,
}

fn hash(token: &str) -> Result<String> {
    ensure!(
        token.len() >= MIN_TOKEN_BYTES && token.bytes().all(|byte| byte.is_ascii_graphic()),
        "the HTTP token needs {MIN_TOKEN_BYTES} or more ASCII characters, and no spaces; `openssl rand -hex 16` makes one"
    );
    Ok(digest::sha256(token.as_bytes()))
}

impl Guard {
    pub(crate) fn new(address: ListenAddr, token: Option<&Secret>) -> Result<Self> {
        ensure!(
            token.is_some() || address.is_loopback(),
            "{address} is not loopback, so --http needs a token; pass --http-token-file"
        );
        let hash = token.map(|token| hash(token.expose())).transpose()?;
        Ok(Self { token: hash.map(|hash| watch::channel(hash).1) })
    }

    /// From now on the token is whatever that file holds.
    pub(crate) fn follow(&mut self, path: PathBuf, files: &Files) -> Result<Task> {
        let (token, reloads) = files.follow(vec![path], |paths| {
            let token = text::read(paths[0]).map_err(anyhow::Error::from);
            token
                .and_then(|token| hash(token.trim()))
                .with_context(|| paths[0].display().to_string())
        })?;
        self.token = Some(token);
        Ok(reloads)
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
            || given
                .is_some_and(|given| digest::sha256(given.trim().as_bytes()) == *expected.borrow())
        {
            true => Ok(()),
            false => Err((
                StatusCode::UNAUTHORIZED,
                "give the token as X-Nomad-Token, or as a Bearer token",
            )),
        }
    }
}
