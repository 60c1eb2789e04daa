//! TLS for clients whose clock may be wrong.

use super::certificate;
use super::pem::{Pem, PemError};
use crate::sys::{clock, digest};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{Resumption, verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{self, CryptoProvider, WebPkiSupportedAlgorithms};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{AlertDescription, CertificateError, ClientConfig, DigitallySignedStruct};
use rustls::{RootCertStore, SignatureScheme};
use std::error::Error;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// The one cryptography provider of both binaries; `docs/architecture.md` gives the reasons.
#[expect(deprecated, reason = "ring lacks post-quantum key exchange, which we trade for size")]
pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(crypto::ring::default_provider())
}

/// Where a client's TLS material lives. Read afresh for each connection.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct TlsFiles {
    /// The only authorities to trust. Without it, the system's.
    pub ca: Option<PathBuf>,
    pub cert: Option<PathBuf>,
    /// Defaults to the certificate's file.
    pub key: Option<PathBuf>,
}

#[derive(Debug, thiserror::Error)]
pub enum TlsSetupError {
    #[error(transparent)]
    File(#[from] PemError),
    #[error(transparent)]
    Rustls(#[from] rustls::Error),
}

impl TlsFiles {
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        [&self.ca, &self.cert, &self.key].into_iter().filter_map(Option::as_deref)
    }

    pub fn load(&self) -> Result<ClientConfig, TlsSetupError> {
        self.load_with(Watch::default())
    }

    pub fn load_with(&self, watch: Watch) -> Result<ClientConfig, TlsSetupError> {
        let roots = self.ca.as_deref().map(|path| roots(&Pem::read(path)?)).transpose()?;
        let identity = match &self.cert {
            Some(path) => {
                let certificates = Pem::read(path)?;
                let key = self.key.as_deref().map(Pem::read).transpose()?;
                Some(identity(&certificates, key.as_ref().unwrap_or(&certificates))?)
            }
            None => None,
        };
        Ok(client_config(roots.map_or(Anchors::System, Anchors::These), identity, watch)?)
    }
}

/// Every certificate of `file` as an authority.
pub fn roots(file: &Pem) -> Result<RootCertStore, PemError> {
    let mut roots = RootCertStore::empty();
    for certificate in file.certificates()? {
        roots.add(certificate).map_err(|error| file.error(error))?;
    }
    Ok(roots)
}

/// A key with its certificate first, wherever in the file that one stood.
pub fn identity(certificates: &Pem, key: &Pem) -> Result<CertifiedKey, PemError> {
    let signer = provider().key_provider.load_private_key(key.key()?).map_err(|e| key.error(e))?;
    let mut chain = certificates.certificates()?;
    let own = chain
        .iter()
        .position(|one| CertifiedKey::new(vec![one.clone()], signer.clone()).keys_match().is_ok())
        .ok_or_else(|| {
            certificates.error("no X.509 v3 certificate here matches the private key")
        })?;
    chain[..=own].rotate_right(1);
    Ok(CertifiedKey::new(chain, signer))
}

/// Whose word a client takes for a server.
#[derive(Debug)]
pub enum Anchors {
    System,
    These(RootCertStore),
    /// The authority, among those that the server sends, whose SHA-256 starts so.
    Pinned(String),
}

/// More that the owner of a connection may ask of its verifier.
#[derive(Debug, Clone, Default)]
pub struct Watch {
    /// The name to expect, where the socket leads to a relay.
    pub name: Option<ServerName<'static>>,
    /// Gets the end of the server's certificate.
    pub expires: Arc<OnceLock<SystemTime>>,
}

pub fn client_config(
    anchors: Anchors,
    identity: Option<CertifiedKey>,
    watch: Watch,
) -> Result<ClientConfig, rustls::Error> {
    config_by_clock(anchors, identity, watch, true)
}

/// Unless it `trusts_clock`, a server's certificate need only have been valid at some time since this
/// program was built. That is for servers whose certificates last weeks, as public ones do.
pub(crate) fn config_by_clock(
    anchors: Anchors,
    identity: Option<CertifiedKey>,
    watch: Watch,
    trusts_clock: bool,
) -> Result<ClientConfig, rustls::Error> {
    let provider = provider();
    let issued = identity.as_ref().and_then(|own| certificate::not_before(own.cert.first()?));
    let verifier = FlooredVerifier {
        anchors,
        watch,
        trusts_clock,
        floor: issued.unwrap_or(UNIX_EPOCH).max(clock::built_at()),
        algorithms: provider.signature_verification_algorithms,
    };
    let builder = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));
    let mut config = match identity {
        Some(own) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(own))),
        None => builder.with_no_client_auth(),
    };
    // Each connection has its own config, so a session cache would only take memory.
    config.resumption = Resumption::disabled();
    Ok(config)
}

/// The standard checks, made at a time no earlier than one that has surely passed.
#[derive(Debug)]
struct FlooredVerifier {
    anchors: Anchors,
    watch: Watch,
    trusts_clock: bool,
    floor: SystemTime,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for FlooredVerifier {
    fn verify_server_cert(
        &self,
        end_entity: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        // The system's authorities are loaded for this one check, so an idle device holds none.
        let mut found = RootCertStore::empty();
        let roots = match &self.anchors {
            Anchors::These(roots) => roots,
            Anchors::System => {
                found.add_parsable_certificates(super::system_roots::load());
                &found
            }
            Anchors::Pinned(pin) => {
                let pinned = intermediates.iter().find(|one| digest::sha256(one).starts_with(pin));
                found
                    .add(pinned.ok_or(CertificateError::ApplicationVerificationFailure)?.clone())?;
                &found
            }
        };
        let certificate = ParsedCertificate::try_from(end_entity)?;
        let unix = |time| UnixTime::since_unix_epoch(clock::since_epoch(time));
        let now =
            certificate::not_before(end_entity).filter(|_| !self.trusts_clock).map_or(now, unix);
        verify_server_cert_signed_by_trust_anchor(
            &certificate,
            roots,
            intermediates,
            now.max(unix(self.floor)),
            self.algorithms.all,
        )?;
        verify_server_name(&certificate, self.watch.name.as_ref().unwrap_or(name))?;
        let _ = certificate::not_after(end_entity).map(|end| self.watch.expires.set(end));
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

/// A failed handshake in words that stay the same from one attempt to the next.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TlsFault {
    pub cause: String,
    pub fix: &'static str,
}

impl TlsFault {
    /// The TLS failure behind `error`, if it is one.
    pub fn find(error: &(dyn Error + 'static)) -> Option<Self> {
        std::iter::successors(Some(error), |&error| error.source())
            .find_map(|error| match error.downcast_ref::<io::Error>() {
                // `io::Error::source` skips the error that it wraps.
                Some(io) => io.get_ref()?.downcast_ref::<rustls::Error>(),
                None => error.downcast_ref(),
            })
            .map(Self::explain)
    }

    fn explain(error: &rustls::Error) -> Self {
        use AlertDescription as Alert;
        use rustls::Error::{AlertReceived, InvalidCertificate, InvalidMessage};
        let date =
            |time: &UnixTime| clock::rfc3339(UNIX_EPOCH + Duration::from_secs(time.as_secs()));
        let (cause, fix) = match error {
            InvalidCertificate(CertificateError::NotValidYetContext { not_before, .. }) => {
                let start = date(not_before);
                (
                    format!(
                        "this machine's clock is before {start}, when the server's certificate starts"
                    ),
                    "set the clock, or let NTP through",
                )
            }
            InvalidCertificate(CertificateError::ExpiredContext { not_after, .. }) => (
                format!(
                    "by this machine's clock, the server's certificate expired at {}",
                    date(not_after)
                ),
                "renew the certificate, or set the clock if it is ahead",
            ),
            InvalidCertificate(
                CertificateError::UnknownIssuer | CertificateError::BadSignature,
            ) => (
                "the server's certificate is not from a trusted authority".into(),
                "give the CA certificate that signed it",
            ),
            // Only a join token's pin fails in this way.
            InvalidCertificate(CertificateError::ApplicationVerificationFailure) => (
                "the server's certificate is not from a trusted authority".into(),
                "the token is for another hub, and was not sent",
            ),
            InvalidCertificate(name @ CertificateError::NotValidForNameContext { .. }) => {
                (name.to_string(), "connect by a name that the certificate lists")
            }
            AlertReceived(
                alert @ (Alert::BadCertificate
                | Alert::CertificateRequired
                | Alert::CertificateExpired
                | Alert::CertificateUnknown
                | Alert::DecryptError
                | Alert::UnknownCA),
            ) => (
                format!("the server wants a valid client certificate ({alert:?})"),
                "give a current certificate and key from the authority that the server trusts",
            ),
            InvalidMessage(_) => {
                ("the server does not speak TLS".into(), "check the URL's scheme and port")
            }
            other => (other.to_string(), "check the server's TLS settings"),
        };
        Self { cause, fix }
    }
}
