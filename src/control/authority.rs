//! A fleet's certificate authority, in the folder that `fleetctl init` makes.

use crate::net::certificate::{self, Attribute};
use crate::net::pem::{Pem, PemError};
use crate::protocol::names::DeviceId;
use crate::sys::{atomic, text};
use crate::tunnel::gateway::Role;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose,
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
/// A client's certificate starts this much early, for a gateway whose clock is a little behind.
const SKEW: Duration = Duration::from_hours(1);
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

/// Starts in 1975, so that a device's clock can't be before it, unless told otherwise.
fn params(name: &str, years: u32) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    params.not_after = (SystemTime::now() + YEAR * years).into();
    params
}

fn ca_params(name: &str) -> CertificateParams {
    let mut params = params(name, CA_LIFETIME);
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    params
}

impl Authority {
    /// Makes whichever files are missing, and gives their names. It replaces none.
    pub fn init(folder: &Path, hosts: &[String]) -> Result<Vec<&'static str>, AuthorityError> {
        atomic::private_folder(folder).map_err(at(folder))?;
        let mut made = Vec::new();
        let mut ensure = |name, mode, make: &dyn Fn() -> Result<String, AuthorityError>| {
            let path = folder.join(name);
            if !path.try_exists().map_err(at(&path))? {
                atomic::write(&path, make()?.as_bytes(), mode).map_err(at(&path))?;
                made.push(name);
            }
            Ok::<(), AuthorityError>(())
        };
        // A certificate without its key means that the key is kept elsewhere, not that one is needed.
        if !folder.join(CA).exists() {
            ensure(CA_KEY, atomic::PRIVATE, &|| Ok(KeyPair::generate()?.serialize_pem()))?;
        }
        ensure(CA, PUBLIC, &|| {
            let name = format!("fleet authority {:08x}", fastrand::u32(..));
            Ok(ca_params(&name).self_signed(&read_key(folder)?)?.pem())
        })?;
        ensure(GATEWAY, atomic::PRIVATE, &|| Self::open(folder)?.issue_gateway(hosts))?;
        ensure(OPERATOR, atomic::PRIVATE, &|| {
            Self::open(folder)?.issue_named(Role::Operator, "admin")
        })?;
        check_hosts(&folder.join(GATEWAY), hosts)?;
        Ok(made)
    }

    pub fn open(folder: &Path) -> Result<Self, AuthorityError> {
        let (path, key) = (folder.join(CA), read_key(folder)?);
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
    pub fn issue(&self, role: Role, name: &DeviceId) -> Result<String, AuthorityError> {
        self.issue_named(role, name.as_str())
    }

    fn issue_named(&self, role: Role, name: &str) -> Result<String, AuthorityError> {
        let mut params = params(name, LIFETIME);
        params.distinguished_name.push(DnType::OrganizationalUnitName, role.unit());
        params.not_before = (SystemTime::now() - SKEW).into();
        self.sign(params, ExtendedKeyUsagePurpose::ClientAuth)
    }

    fn issue_gateway(&self, hosts: &[String]) -> Result<String, AuthorityError> {
        let mut params = params("fleet gateway", LIFETIME);
        params.subject_alt_names = CertificateParams::new(hosts)?.subject_alt_names;
        self.sign(params, ExtendedKeyUsagePurpose::ServerAuth)
    }

    /// For one purpose only, so that no device can pose as the gateway.
    fn sign(
        &self,
        mut params: CertificateParams,
        purpose: ExtendedKeyUsagePurpose,
    ) -> Result<String, AuthorityError> {
        (params.key_usages, params.extended_key_usages) =
            (vec![KeyUsagePurpose::DigitalSignature], vec![purpose]);
        params.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate()?;
        Ok([
            params.signed_by(&key, &self.issuer)?.pem(),
            key.serialize_pem(),
            self.certificate.clone(),
        ]
        .concat())
    }
}

fn read_key(folder: &Path) -> Result<KeyPair, AuthorityError> {
    let file = Pem::read(&folder.join(CA_KEY))?;
    Ok(KeyPair::try_from(&file.key()?).map_err(|error| file.error(error))?)
}

fn check_hosts(path: &Path, hosts: &[String]) -> Result<(), PemError> {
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
