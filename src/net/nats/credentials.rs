//! The ways to log in to NATS.

use super::oidc::Oidc;
use super::secret::{CredentialsError, SecretSource, word_starting};
use async_nats::{Auth, AuthError, ConnectOptions};
use nkeys::KeyPair;
use std::path::{Path, PathBuf};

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
    Oidc(Box<Oidc>),
}

impl Credentials {
    pub fn file(&self) -> Option<&Path> {
        match self {
            Self::Password { password: SecretSource::File(path), .. }
            | Self::Token(SecretSource::File(path))
            | Self::Nkey(SecretSource::File(path))
            | Self::Creds(path) => Some(path),
            Self::Oidc(oidc) => oidc.file(),
            _ => None,
        }
    }

    /// The key that it logs in with, if it has one.
    pub(crate) fn key(&self) -> Option<KeyPair> {
        let source = match self {
            Self::Nkey(source) => source.clone(),
            Self::Creds(path) => SecretSource::File(path.clone()),
            _ => return None,
        };
        source.user_key(&source.read().ok()?).ok()
    }

    /// The claims of its user JWT, unverified.
    #[cfg(feature = "operator")]
    pub fn claims(&self) -> Option<serde_json::Value> {
        let Self::Creds(path) = self else { return None };
        let content = crate::sys::text::read(path).ok()?;
        super::oidc::claims(word_starting(&content, "eyJ")?)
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
            Self::Oidc(oidc) => (auth.jwt, auth.token) = (oidc.check_files()?, oidc.token()),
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
