//! The ways to log in to NATS. Files are read at each connect, so rotating one needs no restart.

use crate::sys::{secret::Secret, text};
use async_nats::{Auth, AuthError, ConnectOptions};
use nkeys::KeyPair;
use std::path::{Path, PathBuf};

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum SecretSource {
    Inline(Secret),
    File(PathBuf),
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum Credentials {
    #[default]
    None,
    Password {
        user: String,
        password: SecretSource,
    },
    Token(SecretSource),
    Nkey(SecretSource),
    /// A `.creds` file: a user JWT and its seed.
    Creds(PathBuf),
}

#[derive(Debug, thiserror::Error)]
#[error("{origin}: {cause}")]
pub struct CredentialsError {
    origin: String,
    cause: String,
}

impl SecretSource {
    fn read(&self) -> Result<String, CredentialsError> {
        let path = match self {
            Self::Inline(secret) => return Ok(secret.expose().to_owned()),
            Self::File(path) => path,
        };
        let content = text::read(path).map_err(|error| self.error(error))?;
        // Editors add line ends. Spaces can be part of a password.
        match content.trim_matches('\n') {
            "" => Err(self.error("the file is empty")),
            secret => Ok(secret.to_owned()),
        }
    }

    fn error(&self, cause: impl ToString) -> CredentialsError {
        let origin = match self {
            Self::Inline(_) => "the given seed".to_owned(),
            Self::File(path) => path.display().to_string(),
        };
        CredentialsError { origin, cause: cause.to_string() }
    }

    fn user_key(&self, content: &str) -> Result<KeyPair, CredentialsError> {
        word_starting(content, "SU")
            .and_then(|seed| KeyPair::from_seed(seed).ok())
            .ok_or_else(|| self.error("no valid user seed (58 characters that start with SU)"))
    }
}

/// Finds the payload in a `.nk` or `.creds` file, whatever decoration and spacing surround it.
fn word_starting<'a>(content: &'a str, prefix: &str) -> Option<&'a str> {
    content.split_whitespace().find(|word| word.starts_with(prefix))
}

impl Credentials {
    pub fn file(&self) -> Option<&Path> {
        match self {
            Self::Password { password: SecretSource::File(path), .. }
            | Self::Token(SecretSource::File(path))
            | Self::Nkey(SecretSource::File(path))
            | Self::Creds(path) => Some(path),
            _ => None,
        }
    }

    /// The claims of its user JWT, unverified.
    #[cfg(feature = "operator")]
    pub fn claims(&self) -> Option<serde_json::Value> {
        let Self::Creds(path) = self else { return None };
        let content = text::read(path).ok()?;
        let claims = word_starting(&content, "eyJ")?.split('.').nth(1)?;
        serde_json::from_slice(&data_encoding::BASE64URL_NOPAD.decode(claims.as_bytes()).ok()?).ok()
    }

    /// Reads whatever files are involved, and gives client options that log in with them.
    pub fn load(&self) -> Result<ConnectOptions, CredentialsError> {
        let mut auth = Auth::new();
        let mut signer = None;
        match self {
            Self::None => {}
            Self::Password { user, password } => {
                auth.username = Some(user.clone());
                auth.password = Some(password.read()?);
            }
            Self::Token(source) => auth.token = Some(source.read()?.trim().to_owned()),
            Self::Nkey(source) => {
                let key = source.user_key(&source.read()?)?;
                auth.nkey = Some(key.public_key());
                signer = Some(key);
            }
            Self::Creds(path) => {
                let source = SecretSource::File(path.clone());
                let content = source.read()?;
                let jwt =
                    word_starting(&content, "eyJ").ok_or_else(|| source.error("no user JWT"))?;
                auth.jwt = Some(jwt.to_owned());
                signer = Some(source.user_key(&content)?);
            }
        }
        // The client's own `.creds` reader would link a regular-expression engine into the agent.
        Ok(ConnectOptions::with_auth_callback(move |nonce| {
            let mut auth = auth.clone();
            let signed = signer.as_ref().map(|key| key.sign(&nonce)).transpose();
            std::future::ready(signed.map_err(AuthError::new).map(|signature| {
                auth.signature = signature;
                auth
            }))
        }))
    }
}
