//! The hub's side of enrolling a device, and of renewing its certificate. It needs the authority's
//! key and the key that signs devices' NATS logins, and none that signs a plan.
//!
//! An error of the kind `Forbidden` is for the applicant to read. Any other is the hub's own trouble.

use crate::control::error::{ErrorKind, OpError, OpResult, StoreError};
use crate::control::identity::accounts::Account;
use crate::control::identity::authority::{Authority, CA, CertificateSubject, Point};
use crate::control::identity::keyring::Keyring;
use crate::control::identity::revocation::Revoked;
use crate::control::identity::tokens;
use crate::control::store::bucket::Bucket;
use crate::control::store::target::Target;
use crate::net::pem::Pem;
use crate::net::{certificate, tls};
use crate::protocol::FORMAT;
use crate::protocol::enroll::{Admission, Application};
use crate::protocol::names::DeviceId;
use crate::sys::clock;
use crate::tunnel::gateway::{LivePolicy, Peer, Role};
use anyhow::anyhow;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::ClientCertVerifier;
use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

fn refused(reason: impl Display) -> OpError {
    ErrorKind::Forbidden.because(reason)
}

fn unable(error: impl Into<anyhow::Error>) -> OpError {
    ErrorKind::Unavailable.caused_by(error)
}

/// Spends one use of the application's token, and gives the device its identity. `connect` gives the
/// bucket, and the revocations as of now.
pub(crate) async fn enroll(
    folder: &Path,
    target: Option<&Target>,
    policy: &LivePolicy,
    application: &Application,
    connect: impl Future<Output = OpResult<(Arc<Bucket>, Revoked)>>,
) -> OpResult<Admission> {
    let Application { device_id: id, nats_key, .. } = application;
    let key = Point(&application.tls_key.0);
    if application.v != FORMAT || !key.is_known() || !nats_key.as_str().starts_with('U') {
        return Err(refused("the request has keys of the wrong kind, or needs a newer hub"));
    }
    policy.borrow().admit(&Peer::newest(Role::Device, id.clone())).map_err(refused)?;
    // All that could fail here is tried before a use of the token is spent.
    let target =
        target.ok_or_else(|| unable(anyhow!("enrolling needs hub.toml in the hub's folder")))?;
    let authority = Authority::open(folder).map_err(unable)?;
    let keyring = Keyring::behind(folder, &target.nats.credentials)?;
    let login =
        keyring.map(|keyring| keyring.login(Account::Devices, id.as_str(), nats_key.as_str()));
    let nats_jwt = login.transpose()?;
    let (bucket, revoked) = connect.await?;
    let (holder, token) =
        match tokens::redeem(&bucket, &revoked, application, nats_jwt.is_some()).await {
            Err(StoreError::Refused(reason)) => return Err(refused(reason)),
            redeemed => redeemed.map_err(unable)?,
        };
    let subject =
        CertificateSubject { role: Role::Device, name: id.as_str(), generation: holder.generation };
    let nats_urls = match token.nats_urls.is_empty() {
        true => target.nats.urls.iter().map(ToString::to_string).collect(),
        false => token.nats_urls,
    };
    Ok(Admission {
        v: FORMAT,
        fleet: target.fleet.clone(),
        certificate: authority.certify(&subject, &key).map_err(unable)?,
        ca: authority.certificate,
        nats_jwt,
        nats_urls,
        labels: token.labels,
    })
}

fn verifier(folder: &Path) -> anyhow::Result<Arc<dyn ClientCertVerifier>> {
    let roots = tls::roots(&Pem::read(&folder.join(CA))?)?;
    Ok(WebPkiClientVerifier::builder_with_provider(roots.into(), tls::provider()).build()?)
}

/// Gives the device's id, and a new certificate for the same key. Anyone may ask, since only the
/// holder of that key can use the answer.
pub(crate) fn renew(
    folder: &Path,
    policy: &LivePolicy,
    old: &CertificateDer<'_>,
) -> OpResult<(DeviceId, String)> {
    let peer = Peer::of(old).map_err(|_| refused("that is no device's certificate"))?;
    // It is checked as of its first day, so that a device that sat in a drawer past its end can renew.
    let then = UnixTime::since_unix_epoch(clock::since_epoch(peer.issued));
    verifier(folder)?
        .verify_client_cert(old, &[], then)
        .map_err(|_| refused("that certificate is not from this fleet's authority"))?;
    policy.borrow().admit(&peer).map_err(refused)?;
    let key = certificate::public_key(old)
        .filter(|key| peer.role == Role::Device && Point(key).is_known())
        .ok_or_else(|| {
            refused("only a device's certificate with a P-256 or P-384 key is renewed")
        })?;
    let subject = CertificateSubject {
        role: peer.role,
        name: peer.name.as_str(),
        generation: peer.generation,
    };
    let new =
        Authority::open(folder).and_then(|authority| authority.certify(&subject, &Point(&key)));
    Ok((peer.name, new.map_err(unable)?))
}
