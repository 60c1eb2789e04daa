//! Certificates and keys from PEM files.

use crate::sys::text;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use std::path::{Path, PathBuf};

#[derive(Debug, thiserror::Error)]
#[error("{}: {cause}", path.display())]
pub struct PemError {
    path: PathBuf,
    cause: String,
}

/// One file's blocks, in any order. Read once, so the file may be a pipe.
pub struct Pem {
    path: PathBuf,
    text: String,
}

impl Pem {
    pub fn read(path: &Path) -> Result<Self, PemError> {
        let path = path.to_owned();
        match text::read(&path) {
            // Blocks pasted from YAML or a web page come indented.
            Ok(text) => {
                Ok(Self { path, text: text.lines().flat_map(|line| [line.trim(), "\n"]).collect() })
            }
            Err(error) => Err(PemError { path, cause: error.to_string() }),
        }
    }

    /// At least one certificate.
    pub fn certificates(&self) -> Result<Vec<CertificateDer<'static>>, PemError> {
        match CertificateDer::pem_slice_iter(self.text.as_bytes()).collect::<Result<Vec<_>, _>>() {
            Ok(found) if found.is_empty() => Err(self.error("no BEGIN CERTIFICATE block")),
            Ok(found) => Ok(found),
            // The parser's own message can quote a line of the file, which may hold a key.
            Err(_) => Err(self.error("a PEM block is damaged or cut short")),
        }
    }

    /// A PKCS#1, PKCS#8 or SEC1 key.
    pub fn key(&self) -> Result<PrivateKeyDer<'static>, PemError> {
        if self.text.contains("ENCRYPTED") {
            return Err(self.error("the key has a passphrase; remove it with `openssl pkey`"));
        }
        PrivateKeyDer::from_pem_slice(self.text.as_bytes())
            .map_err(|_| self.error("no whole PRIVATE KEY block"))
    }

    pub fn error(&self, cause: impl ToString) -> PemError {
        PemError { path: self.path.clone(), cause: cause.to_string() }
    }
}
