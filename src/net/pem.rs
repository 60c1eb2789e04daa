//! Certificates and keys from PEM files.

use crate::sys::text;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use std::path::{Path, PathBuf};
use std::time::SystemTime;
use yasna::tags::TAG_UTCTIME;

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

/// When a certificate starts to be valid. A full X.509 parser would cost a device far more bytes.
pub fn not_before(certificate: &CertificateDer<'_>) -> Option<SystemTime> {
    let members = |der: &[u8]| {
        yasna::parse_der(der, |sequence| sequence.collect_sequence_of(|item| item.read_der())).ok()
    };
    // After the version come the serial number, the algorithm, the issuer and the validity.
    let signed = members(members(certificate)?.first()?)?;
    let start = members(signed.get(4)?)?.into_iter().next()?;
    let start = yasna::parse_der(&start, |time| time.read_tagged_der()).ok()?;
    let digits = std::str::from_utf8(start.value()).ok()?;
    let century = match (start.tag() == TAG_UTCTIME, digits < "50") {
        (true, true) => "20",
        (true, false) => "19",
        (false, _) => "",
    };
    let mut time = format!("{century}{digits}");
    if time.len() != "YYYYMMDDhhmmssZ".len() || !time.is_ascii() {
        return None;
    }
    for (at, separator) in [(12, ':'), (10, ':'), (8, 'T'), (6, '-'), (4, '-')] {
        time.insert(at, separator);
    }
    humantime::parse_rfc3339(&time).ok()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::clock;

    #[test]
    fn reads_the_start_of_validity_in_both_of_x509s_time_forms() {
        for year in [1999, 2031, 2051] {
            let mut params = rcgen::CertificateParams::default();
            params.not_before = rcgen::date_time_ymd(year, 2, 3);
            let certificate = params.self_signed(&rcgen::KeyPair::generate().unwrap()).unwrap();
            let start = not_before(certificate.der()).unwrap();
            assert_eq!(clock::rfc3339(start), format!("{year}-02-03T00:00:00Z"));
        }
    }

    proptest::proptest! {
        #[test]
        fn garbage_has_no_validity(bytes: Vec<u8>) {
            proptest::prop_assert_eq!(not_before(&bytes.into()), None);
        }
    }
}
