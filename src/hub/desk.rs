//! Enrols devices and renews their certificates. It holds the authority's key and the key that signs
//! devices' NATS logins, and none that signs a plan.

use super::register::Register;
use crate::control::Error;
use crate::control::authority::{Authority, CA, Point, Subject};
use crate::control::identity::accounts::Account;
use crate::control::identity::keyring::Keyring;
use crate::control::identity::tokens;
use crate::net::address::HostPort;
use crate::net::pem::Pem;
use crate::net::{certificate, http, tls};
use crate::protocol::FORMAT;
use crate::protocol::enroll::{Admission, Application, ENROLL};
use crate::sys::{clock, text};
use crate::tunnel::gateway::{Annex, LivePolicy, Peer, Role};
use anyhow::{Context, anyhow};
use bytes::Bytes;
use futures_util::future::BoxFuture;
use hyper::StatusCode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::registry::Registry;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::WebPkiClientVerifier;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

/// What a caller gets in place of a certificate.
enum Failure {
    Refused(String),
    /// The hub's own trouble, whose details are for its log.
    Unable(anyhow::Error),
}

impl<E: Into<anyhow::Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        match error.into().downcast() {
            Ok(Error::Refused(reason)) => Self::Refused(reason),
            Ok(other) => Self::Unable(other.into()),
            Err(other) => Self::Unable(other),
        }
    }
}

fn refused(reason: impl ToString) -> Failure {
    Failure::Refused(reason.to_string())
}

#[derive(Default)]
pub struct Meters {
    enrolled: Counter,
    renewed: Counter,
    refused: Counter,
}

pub struct Desk {
    pub folder: PathBuf,
    pub register: Arc<Register>,
    pub policy: LivePolicy,
    pub meters: Meters,
}

impl Desk {
    async fn enroll(&self, body: &[u8], from: SocketAddr) -> Result<String, Failure> {
        let application: Application = serde_json::from_slice(body)
            .map_err(|_| refused("the request is damaged, or needs a newer hub"))?;
        let (id, key) = (&application.device_id, Point(&application.tls_key.0));
        if application.v != FORMAT
            || !key.is_known()
            || !application.nats_key.as_str().starts_with('U')
        {
            return Err(refused("the request has keys of the wrong kind, or needs a newer hub"));
        }
        self.policy.borrow().admit(&Peer::newest(Role::Device, id.clone())).map_err(refused)?;
        // All that could fail here is tried before a use of the token is spent.
        let target = self
            .register
            .target
            .as_ref()
            .context("enrolling needs hub.toml in the hub's folder")?;
        let (authority, keyring) = (
            Authority::open(&self.folder)?,
            Keyring::behind(&self.folder, &target.nats.credentials)?,
        );
        let login = keyring.map(|keyring| {
            keyring.login(Account::Devices, id.as_str(), application.nats_key.as_str())
        });
        let nats_jwt = login.transpose()?;
        let bucket =
            self.register.bucket().ok_or_else(|| anyhow!("the hub has no connection to NATS"))?;
        let (holder, terms) = tokens::redeem(
            &bucket,
            &self.register.refresh(&bucket).await?,
            &application,
            nats_jwt.is_some(),
        )
        .await?;
        let certificate = authority.certify(
            &Subject { role: Role::Device, name: id.as_str(), generation: holder.generation },
            &key,
        )?;
        let nats_urls = match terms.nats_urls.is_empty() {
            true => target.nats.urls.iter().map(ToString::to_string).collect(),
            false => terms.nats_urls,
        };
        tracing::info!(device = %id, token = %application.token, address = %from, "enrolled");
        self.meters.enrolled.inc();
        let admission = Admission {
            v: FORMAT,
            fleet: target.fleet.clone(),
            certificate,
            ca: authority.certificate,
            nats_jwt,
            nats_urls,
            labels: terms.labels,
        };
        Ok(serde_json::to_string(&admission)?)
    }

    /// Anyone may ask, since the answer is of use only to the holder of the key.
    fn renew(&self, body: &[u8], from: SocketAddr) -> Result<String, Failure> {
        let old = CertificateDer::from(body);
        let peer = Peer::of(&old).map_err(|_| refused("that is no device's certificate"))?;
        let roots = tls::roots(&Pem::read(&self.folder.join(CA))?)?;
        let verifier =
            WebPkiClientVerifier::builder_with_provider(roots.into(), tls::provider()).build()?;
        // As of its first day, so that one that ended in a drawer will do.
        let then = UnixTime::since_unix_epoch(clock::since_epoch(peer.issued));
        verifier
            .verify_client_cert(&old, &[], then)
            .map_err(|_| refused("that certificate is not from this fleet's authority"))?;
        self.policy.borrow().admit(&peer).map_err(refused)?;
        let key = certificate::public_key(&old)
            .filter(|key| peer.role == Role::Device && Point(key).is_known());
        let key = key.ok_or_else(|| {
            refused("only a device's certificate with a P-256 or P-384 key is renewed")
        })?;
        let subject =
            Subject { role: peer.role, name: peer.name.as_str(), generation: peer.generation };
        let new = Authority::open(&self.folder)?.certify(&subject, &Point(&key))?;
        tracing::info!(device = %peer.name, address = %from, "renewed");
        self.meters.renewed.inc();
        Ok(new)
    }

    pub fn register_metrics(&self, registry: &mut Registry) {
        registry.register(
            "enrolments",
            "Devices' keys certified by a token, retries included",
            self.meters.enrolled.clone(),
        );
        registry.register("renewals", "Certificates renewed", self.meters.renewed.clone());
        registry.register(
            "applications_failed",
            "Enrolments and renewals refused or failed",
            self.meters.refused.clone(),
        );
    }
}

impl Annex for Desk {
    fn post<'a>(
        &'a self,
        path: &'a str,
        body: Bytes,
        from: SocketAddr,
    ) -> BoxFuture<'a, http::Response> {
        Box::pin(async move {
            let outcome = if path == ENROLL {
                self.enroll(&body, from).await
            } else {
                self.renew(&body, from)
            };
            match outcome.inspect_err(|_| _ = self.meters.refused.inc()) {
                Ok(answer) => http::text(StatusCode::OK, answer),
                Err(Failure::Refused(reason)) => {
                    tracing::info!(address = %from, path, reason, "refused");
                    http::text(StatusCode::FORBIDDEN, reason + "\n")
                }
                Err(Failure::Unable(error)) => {
                    tracing::warn!(address = %from, path, "can't answer: {}", text::chain(error.as_ref()));
                    http::text(
                        StatusCode::SERVICE_UNAVAILABLE,
                        "the hub can't certify anything now\n",
                    )
                }
            }
        })
    }

    /// Only a NATS that `init` configured, which is fit to face the network.
    fn relay_to(&self) -> Vec<HostPort> {
        let target = self.register.target.iter().filter(|_| self.register.is_fleets_own);
        target.flat_map(|target| &target.nats.urls).map(|url| url.place()).collect()
    }
}
