//! How one hub knows another: by a certificate that is its own. So no name has to be in that.

use crate::net::pem::Pem;
use crate::net::tls;
use crate::tunnel::wire;
use rustls::client::Resumption;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::sign::SingleCertAndKey;
use rustls::{
    AlertDescription, CertificateError, ClientConfig, DigitallySignedStruct, Error, SignatureScheme,
};
use std::io;
use std::path::Path;
use std::sync::Arc;

#[derive(Clone)]
pub(crate) struct HubIdentity {
    certificate: CertificateDer<'static>,
    pub(super) tls: Arc<ClientConfig>,
}

impl HubIdentity {
    /// From the gateway's PEM file.
    pub(crate) fn read(path: &Path) -> Result<Self, tls::TlsSetupError> {
        let file = Pem::read(path)?;
        let own = tls::identity(&file, &file)?;
        let certificate = own.end_entity_cert()?.clone().into_owned();
        let verifier =
            Pinned(certificate.clone(), tls::provider().signature_verification_algorithms);
        let mut config = ClientConfig::builder_with_provider(tls::provider())
            .with_safe_default_protocol_versions()?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier))
            .with_client_cert_resolver(Arc::new(SingleCertAndKey::from(own)));
        config.alpn_protocols = vec![wire::HUB.into()];
        config.resumption = Resumption::disabled();
        Ok(Self { certificate, tls: Arc::new(config) })
    }

    pub(super) fn is(&self, shown: &CertificateDer<'_>) -> bool {
        *shown == self.certificate
    }
}

/// Puts a failed handshake in an operator's words.
pub(super) fn explain(error: io::Error) -> io::Error {
    match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(Error::InvalidCertificate(_)) => {
            io::Error::other("it has another certificate; give every hub the same gateway.pem")
        }
        Some(Error::AlertReceived(AlertDescription::NoApplicationProtocol)) => {
            io::Error::other("it is too old to work with other hubs, or is no gateway")
        }
        Some(Error::AlertReceived(_)) => io::Error::other("it runs without --peer-hub"),
        _ => error,
    }
}

#[derive(Debug)]
struct Pinned(CertificateDer<'static>, WebPkiSupportedAlgorithms);

impl ServerCertVerifier for Pinned {
    fn verify_server_cert(
        &self,
        shown: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        (*shown == self.0)
            .then(ServerCertVerified::assertion)
            .ok_or(CertificateError::UnknownIssuer.into())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.1)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.1)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.1.supported_schemes()
    }
}
