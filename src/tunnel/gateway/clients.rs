//! Lets two more certificates through the handshake: one that `fleetctl` made on a machine whose clock
//! was ahead, and the gateway's own, which another hub shows.

use crate::net::certificate::{self, Attribute};
use crate::sys::clock;
use rustls::client::danger::HandshakeSignatureValid;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{DigitallySignedStruct, DistinguishedName, Error, SignatureScheme};
use std::sync::Arc;

#[derive(Debug)]
pub(super) struct Clients {
    pub usual: Arc<dyn ClientCertVerifier>,
    pub gateway: Option<CertificateDer<'static>>,
}

impl ClientCertVerifier for Clients {
    fn verify_client_cert(
        &self,
        own: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        if Some(own) == self.gateway.as_ref() {
            return Ok(ClientCertVerified::assertion());
        }
        // Only ours have a generation. Another issuer may mean its start.
        let is_ours = !certificate::subject(own, Attribute::Qualifier).is_empty();
        let start = certificate::not_before(own).filter(|_| is_ours).map(clock::since_epoch);
        let then = start.map_or(now, |start| now.max(UnixTime::since_unix_epoch(start)));
        self.usual.verify_client_cert(own, intermediates, then)
    }

    fn client_auth_mandatory(&self) -> bool {
        self.usual.client_auth_mandatory()
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        self.usual.root_hint_subjects()
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        own: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.usual.verify_tls12_signature(message, own, signed)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        own: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.usual.verify_tls13_signature(message, own, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.usual.supported_verify_schemes()
    }
}
