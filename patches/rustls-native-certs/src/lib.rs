//! `async-nats` 0.53 reads all of the system's certificates for each TLS connection, even when it is
//! given a whole TLS configuration and so discards them. One file there that is damaged, or only
//! root's to read, then fails the connection. `net::system_roots` reads them when they are needed.

#[derive(Default)]
pub struct CertificateResult {
    pub certs: Vec<rustls_pki_types::CertificateDer<'static>>,
    pub errors: Vec<std::io::Error>,
}

pub fn load_native_certs() -> CertificateResult {
    CertificateResult::default()
}
