//! The gateway's requests for enrolling a device and renewing its certificate.

use super::recorder::Recorder;
use super::revocations::Revocations;
use super::stays;
use crate::control::error::{ErrorKind, OpResult};
use crate::control::ops::access::enroll;
use crate::net::address::HostPort;
use crate::net::http;
use crate::protocol::audit::AuditEntry;
use crate::protocol::enroll::{Application, ENROLL};
use crate::tunnel::gateway::{Annex, LivePolicy, Stay};
use bytes::Bytes;
use futures_util::future::BoxFuture;
use hyper::StatusCode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::registry::Registry;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

#[derive(Default)]
pub(super) struct Meters {
    enrolled: Counter,
    renewed: Counter,
    refused: Counter,
}

pub(super) struct Enrolment {
    pub folder: PathBuf,
    pub revocations: Arc<Revocations>,
    pub policy: LivePolicy,
    pub recorder: Arc<Recorder>,
    pub meters: Meters,
}

impl Enrolment {
    async fn enroll(&self, body: &[u8], from: SocketAddr) -> OpResult<String> {
        let application: Application = serde_json::from_slice(body).map_err(|_| {
            ErrorKind::Forbidden.because("the request is damaged, or needs a newer hub")
        })?;
        let connect = async {
            let cut_off = || ErrorKind::Unavailable.because("the hub has no connection to NATS");
            let bucket = self.revocations.bucket().ok_or_else(cut_off)?;
            let revoked = self.revocations.refresh(&bucket).await;
            Ok((bucket, revoked.map_err(|error| ErrorKind::Unavailable.caused_by(error))?))
        };
        let target = self.revocations.target.as_ref();
        let admission =
            enroll::enroll(&self.folder, target, &self.policy, &application, connect).await?;
        let Application { device_id, token, .. } = &application;
        tracing::info!(device = %device_id, token = %token, address = %from, "enrolled");
        self.meters.enrolled.inc();
        let entry = AuditEntry::new("enrol", &format!("by the token {token}, from {}", from.ip()));
        self.recorder.record(device_id, entry.ending("ok"));
        serde_json::to_string(&admission).map_err(|error| ErrorKind::Failed.caused_by(error))
    }

    fn renew(&self, body: &[u8], from: SocketAddr) -> OpResult<String> {
        let (device, certificate) = enroll::renew(&self.folder, &self.policy, &body.into())?;
        tracing::info!(device = %device, address = %from, "renewed");
        self.meters.renewed.inc();
        Ok(certificate)
    }

    pub(super) fn register_metrics(&self, registry: &mut Registry) {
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

impl Annex for Enrolment {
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
                Err(error) if error.kind() == ErrorKind::Forbidden => {
                    let reason = error.to_string();
                    tracing::info!(address = %from, path, reason, "refused");
                    http::text(StatusCode::FORBIDDEN, reason + "\n")
                }
                Err(error) => {
                    tracing::warn!(address = %from, path, "can't answer: {error}");
                    http::text(
                        StatusCode::SERVICE_UNAVAILABLE,
                        "the hub can't certify anything now\n",
                    )
                }
            }
        })
    }

    fn admit<'a>(&'a self, stay: &'a Stay) -> BoxFuture<'a, Result<(), String>> {
        Box::pin(async {
            stays::admit(self.revocations.bucket().as_deref(), &self.recorder, stay).await
        })
    }

    fn conclude(&self, stay: &Stay) {
        stays::conclude(&self.recorder, stay);
    }

    /// Only a NATS that `init` configured, which is fit to face the network.
    fn relay_to(&self) -> Vec<HostPort> {
        let target = self.revocations.target.iter().filter(|_| self.revocations.is_fleets_own);
        target.flat_map(|target| &target.nats.urls).map(|url| url.place()).collect()
    }
}
