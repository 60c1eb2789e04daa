//! Where a login's secret is. Files are read at each connect, so rotating one needs no restart.

use crate::sys::{secret::Secret, text};
use nkeys::KeyPair;
use std::path::PathBuf;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum SecretSource {
    Inline(Secret),
    File(PathBuf),
}

#[derive(Debug, thiserror::Error)]
#[error("{origin}: {cause}")]
pub struct CredentialsError {
    origin: String,
    cause: String,
}

impl SecretSource {
    pub(super) fn read(&self) -> Result<String, CredentialsError> {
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

    pub(super) fn error(&self, cause: impl ToString) -> CredentialsError {
        let origin = match self {
            Self::Inline(_) => "the given seed".to_owned(),
            Self::File(path) => path.display().to_string(),
        };
        CredentialsError { origin, cause: cause.to_string() }
    }

    pub(super) fn user_key(&self, content: &str) -> Result<KeyPair, CredentialsError> {
        word_starting(content, "SU")
            .and_then(|seed| KeyPair::from_seed(seed).ok())
            .ok_or_else(|| self.error("no valid user seed (58 characters that start with SU)"))
    }
}

/// Finds the payload in a `.nk` or `.creds` file, whatever decoration and spacing surround it.
pub(super) fn word_starting<'a>(content: &'a str, prefix: &str) -> Option<&'a str> {
    content.split_whitespace().find(|word| word.starts_with(prefix))
}
