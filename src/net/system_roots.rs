//! The authorities that the system trusts. `patches/rustls-native-certs` says why not by that crate.

use crate::sys::text;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use std::fs::{self, File};
use std::path::PathBuf;

const MAX_FILE_BYTES: u64 = 16 << 20;

/// Either variable takes the place of both the usual file and the usual folders.
fn files() -> Vec<PathBuf> {
    let given = |name| std::env::var_os(name).filter(|value| !value.is_empty());
    let (file, folders) = match (given("SSL_CERT_FILE"), given("SSL_CERT_DIR")) {
        (None, None) => {
            let usual = openssl_probe::probe();
            (usual.cert_file, usual.cert_dir)
        }
        (file, folders) => {
            (file.map(PathBuf::from), folders.iter().flat_map(std::env::split_paths).collect())
        }
    };
    let entries = folders.iter().flat_map(fs::read_dir).flatten().flatten();
    file.into_iter().chain(entries.map(|entry| entry.path())).collect()
}

/// What can't be read spoils none of the others.
pub fn load() -> Vec<CertificateDer<'static>> {
    let mut all = Vec::new();
    for path in files().into_iter().filter(|path| path.is_file()) {
        let read = File::open(path).and_then(|file| text::read_limited(file, MAX_FILE_BYTES));
        for one in CertificateDer::pem_slice_iter(&read.unwrap_or_default()).flatten() {
            if !all.contains(&one) {
                all.push(one);
            }
        }
    }
    all
}
