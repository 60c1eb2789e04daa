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

pub fn block(label: &str, der: &[u8]) -> String {
    let lines: String =
        der.chunks(48).map(|line| data_encoding::BASE64.encode(line) + "\n").collect();
    format!("-----BEGIN {label}-----\n{lines}-----END {label}-----\n")
}

impl Pem {
    pub fn read(path: &Path) -> Result<Self, PemError> {
        let text = text::read(path)
            .map_err(|error| PemError { path: path.into(), cause: error.to_string() })?;
        Ok(Self::parse(path, &text))
    }

    /// `path` names it in errors.
    pub fn parse(path: &Path, text: &str) -> Self {
        // Blocks pasted from YAML or a web page come indented.
        Self {
            path: path.into(),
            text: text.lines().flat_map(|line| [line.trim(), "\n"]).collect(),
        }
    }

    /// The same file with `new` in the place of `old`.
    pub fn replacing(&self, old: &CertificateDer<'_>, new: &CertificateDer<'_>) -> Self {
        let is_old = |block: &str| {
            CertificateDer::from_pem_slice(block.as_bytes()).is_ok_and(|one| one == *old)
        };
        let blocks = self.text.split_inclusive("-----END CERTIFICATE-----\n").map(|piece| {
            match piece.rfind("-----BEGIN CERTIFICATE").filter(|start| is_old(&piece[*start..])) {
                Some(start) => piece[..start].to_owned() + &block("CERTIFICATE", new),
                None => piece.to_owned(),
            }
        });
        Self { path: self.path.clone(), text: blocks.collect() }
    }

    pub fn text(&self) -> &str {
        &self.text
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::mangle;

    #[test]
    fn a_damaged_file_is_never_quoted() {
        let file = block("CERTIFICATE", b"certificate") + &block("PRIVATE KEY", b"hunter2hunter2");
        let parse = |given: &str| {
            let pem = Pem::parse(Path::new("a.pem"), given);
            pem.certificates().and_then(|all| Ok((all, pem.key()?)))
        };
        mangle::check(&[&file], parse, |_, read| {
            read.map_or_else(|error| !error.cause.contains("aHVud"), |(all, _)| !all.is_empty())
        });
    }
}
