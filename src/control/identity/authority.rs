//! A fleet's certificate authority, in the folder that `fleetctl init` makes.

use crate::control::store::signer::ADMIN;
use crate::control::store::value::unix_millis;
use crate::net::certificate::{self, Attribute};
use crate::net::pem::{Pem, PemError};
use crate::sys::{atomic, text};
use crate::tunnel::gateway::{Role, SCOPED_MARK};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, DnValue,
    ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose, PublicKeyData,
    SignatureAlgorithm,
};
use rustls::pki_types::ServerName;
use rustls::server::ParsedCertificate;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

pub const CA: &str = "ca.pem";
pub const CA_KEY: &str = "ca.key";
pub const GATEWAY: &str = "gateway.pem";
pub const OPERATOR: &str = "operator.pem";

const YEAR: Duration = Duration::from_hours(24 * 365);
const CA_LIFETIME: u32 = 30;
const LIFETIME: u32 = 10;
/// In years, as the others are. A device's is shorter, since it renews by itself.
const DEVICE_LIFETIME: u32 = 3;
/// A client's certificate starts this much early, for a gateway whose clock is a little behind.
const SKEW: Duration = Duration::from_hours(1);
const P256_BYTES: usize = 65;
const P384_BYTES: usize = 97;
pub const PUBLIC: u32 = 0o644;

#[derive(Debug, thiserror::Error)]
pub enum AuthorityError {
    #[error("{}: {cause}", path.display())]
    File { path: PathBuf, cause: io::Error },
    #[error(transparent)]
    Pem(#[from] PemError),
    #[error("can't make a certificate: {0}")]
    Certificate(#[from] rcgen::Error),
}

pub fn at(path: &Path) -> impl FnOnce(io::Error) -> AuthorityError {
    |cause| AuthorityError::File { path: path.to_owned(), cause }
}

pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    pub certificate: String,
}

/// By default a certificate starts in 1975, so that it is valid however far behind a device's clock is.
fn params(name: &str, years: u32) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    params.not_after = (SystemTime::now() + YEAR * years).into();
    params
}

/// P-256, which a Pi Zero handles several times faster than rcgen's default.
fn new_key() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}

fn ca_params(name: &str) -> CertificateParams {
    let mut params = params(name, CA_LIFETIME);
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    params
}

/// Makes whichever of a folder's files are missing. It replaces none.
pub struct Filler<'a> {
    pub folder: &'a Path,
    pub made: Vec<String>,
}

impl<'a> Filler<'a> {
    pub fn new(folder: &'a Path) -> Result<Self, AuthorityError> {
        atomic::private_folder(folder).map_err(at(folder))?;
        Ok(Self { folder, made: Vec::new() })
    }

    pub fn ensure<E: From<AuthorityError>>(
        &mut self,
        name: &str,
        mode: u32,
        make: impl FnOnce() -> Result<String, E>,
    ) -> Result<(), E> {
        let path = self.folder.join(name);
        if !path.try_exists().map_err(at(&path))? {
            let content = make()?;
            let parent = atomic::private_folder(path.parent().unwrap_or(self.folder));
            parent
                .and_then(|()| atomic::write(&path, content.as_bytes(), mode))
                .map_err(at(&path))?;
            self.made.push(name.into());
        }
        Ok(())
    }
}

/// A certificate with its key, which is its own authority and serves at both ends of a connection.
pub fn self_signed(name: &str, hosts: &[String]) -> Result<String, AuthorityError> {
    let mut params = params(name, CA_LIFETIME);
    let key = new_key()?;
    params.subject_alt_names = CertificateParams::new(hosts)?.subject_alt_names;
    params.extended_key_usages =
        vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
    Ok(params.self_signed(&key)?.pem() + &key.serialize_pem())
}

/// A device's public key, as an uncompressed point.
pub struct Point<'a>(pub &'a [u8]);

impl PublicKeyData for Point<'_> {
    fn der_bytes(&self) -> &[u8] {
        self.0
    }

    fn algorithm(&self) -> &'static SignatureAlgorithm {
        match self.0.len() {
            P256_BYTES => &rcgen::PKCS_ECDSA_P256_SHA256,
            _ => &rcgen::PKCS_ECDSA_P384_SHA384,
        }
    }
}

impl Point<'_> {
    pub fn is_known(&self) -> bool {
        [P256_BYTES, P384_BYTES].contains(&self.0.len()) && self.0[0] == 4
    }
}

/// Whom a client's certificate names.
pub struct CertificateSubject<'a> {
    pub role: Role,
    pub name: &'a str,
    pub generation: u64,
}

impl Authority {
    pub fn init(filler: &mut Filler<'_>, hosts: &[String]) -> Result<(), AuthorityError> {
        let folder = filler.folder;
        // A certificate without its key means that the key is kept elsewhere, not that one is needed.
        if !folder.join(CA).exists() {
            filler.ensure(CA_KEY, atomic::PRIVATE, || {
                Ok::<_, AuthorityError>(new_key()?.serialize_pem())
            })?;
        }
        filler.ensure(CA, PUBLIC, || {
            let name = format!("fleet authority {:08x}", fastrand::u32(..));
            Ok::<_, AuthorityError>(ca_params(&name).self_signed(&read_key(folder)?)?.pem())
        })?;
        filler.ensure(GATEWAY, atomic::PRIVATE, || {
            Self::open(folder)?.issue_server("fleet gateway", hosts)
        })?;
        filler.ensure(OPERATOR, atomic::PRIVATE, || {
            Self::open(folder)?.issue(&CertificateSubject {
                role: Role::Operator,
                name: ADMIN,
                generation: unix_millis(),
            })
        })?;
        Ok(check_hosts(&folder.join(GATEWAY), hosts)?)
    }

    pub fn open(folder: &Path) -> Result<Self, AuthorityError> {
        let path = folder.join(CA);
        let key = read_key(folder)?;
        let file = Pem::read(&path)?;
        let own = crate::net::tls::identity(&file, &Pem::read(&folder.join(CA_KEY))?)?;
        let name = own
            .cert
            .iter()
            .take(1)
            .flat_map(|one| certificate::subject(one, Attribute::CommonName))
            .collect::<String>();
        let certificate = text::read(&path).map_err(at(&path))?;
        Ok(Self { issuer: Issuer::new(ca_params(&name), key), certificate })
    }

    /// A PEM file's text: the certificate, its new key, and the authority.
    pub fn issue(&self, subject: &CertificateSubject<'_>) -> Result<String, AuthorityError> {
        self.with_new_key(|key| self.certify(subject, key))
    }

    /// As [`Self::issue`], for a scoped operator.
    pub(crate) fn issue_scoped(
        &self,
        name: &str,
        generation: u64,
    ) -> Result<String, AuthorityError> {
        let name = &format!("{SCOPED_MARK}{name}");
        self.issue(&CertificateSubject { role: Role::Operator, name, generation })
    }

    /// The certificate alone, for a key that its holder made.
    pub fn certify(
        &self,
        subject: &CertificateSubject<'_>,
        key: &impl PublicKeyData,
    ) -> Result<String, AuthorityError> {
        let mut params = params(
            subject.name,
            if subject.role == Role::Device { DEVICE_LIFETIME } else { LIFETIME },
        );
        params.distinguished_name.push(DnType::OrganizationalUnitName, subject.role.unit());
        let generation = DnValue::PrintableString(subject.generation.to_string().try_into()?);
        params
            .distinguished_name
            .push(DnType::CustomDnType(vec![2, 5, 4, Attribute::Qualifier as u64]), generation);
        params.not_before = (SystemTime::now() - SKEW).into();
        self.sign(params, ExtendedKeyUsagePurpose::ClientAuth, key)
    }

    pub fn issue_server(&self, name: &str, hosts: &[String]) -> Result<String, AuthorityError> {
        let mut params = params(name, LIFETIME);
        params.subject_alt_names = CertificateParams::new(hosts)?.subject_alt_names;
        self.with_new_key(|key| self.sign(params, ExtendedKeyUsagePurpose::ServerAuth, key))
    }

    fn with_new_key(
        &self,
        certify: impl FnOnce(&KeyPair) -> Result<String, AuthorityError>,
    ) -> Result<String, AuthorityError> {
        let key = new_key()?;
        Ok([certify(&key)?, key.serialize_pem(), self.certificate.clone()].concat())
    }

    /// For one purpose only, so that no device can pose as the gateway.
    fn sign(
        &self,
        mut params: CertificateParams,
        purpose: ExtendedKeyUsagePurpose,
        key: &impl PublicKeyData,
    ) -> Result<String, AuthorityError> {
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![purpose];
        params.use_authority_key_identifier_extension = true;
        // The default serial number comes from the key, so a renewal would repeat it.
        params.serial_number = Some(fastrand::u64(..).into());
        Ok(params.signed_by(key, &self.issuer)?.pem())
    }
}

fn read_key(folder: &Path) -> Result<KeyPair, AuthorityError> {
    let file = Pem::read(&folder.join(CA_KEY))?;
    Ok(KeyPair::try_from(&file.key()?).map_err(|error| file.error(error))?)
}

pub fn check_hosts(path: &Path, hosts: &[String]) -> Result<(), PemError> {
    let file = Pem::read(path)?;
    let own = crate::net::tls::identity(&file, &file)?;
    let parsed = own
        .end_entity_cert()
        .and_then(ParsedCertificate::try_from)
        .map_err(|error| file.error(error))?;
    let covers = |host: &&String| {
        ServerName::try_from(host.as_str())
            .is_ok_and(|name| rustls::client::verify_server_name(&parsed, &name).is_ok())
    };
    match hosts.iter().find(|host| !covers(host)) {
        Some(host) => Err(file.error(format_args!(
            "it was not issued for {host}; move it away, and run init again with every --host"
        ))),
        None => Ok(()),
    }
}
