//! Plain HTTPS on the gateway's port. Each page says which certificate it needs.

use super::Gateway;
use super::peer::{Peer, Role};
use crate::net::http::{self, Response};
use crate::protocol::enroll::{self, ENROLL, RENEW};
use crate::protocol::names::DeviceId;
use crate::tunnel::wire::{self, Refusal};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::http::request::Parts;
use hyper::{Method, Request, StatusCode};
use std::net::SocketAddr;

pub const TUNNELS: &str = "/tunnels";

impl Gateway {
    pub(super) async fn page(
        &self,
        request: Request<Incoming>,
        peer: Result<&Peer, &Refusal>,
        from: SocketAddr,
    ) -> Response {
        let (Parts { method, uri, .. }, body) = request.into_parts();
        if method == Method::POST && [ENROLL, RENEW].contains(&uri.path()) {
            return match Limited::new(body, enroll::MAX_BYTES).collect().await {
                Ok(body) => self.annex.post(uri.path(), body.to_bytes(), from).await,
                Err(_) => http::text(
                    StatusCode::PAYLOAD_TOO_LARGE,
                    "the body is cut short, or over 64 KiB\n",
                ),
            };
        } else if ![Method::GET, Method::HEAD].contains(&method) {
            return http::text(StatusCode::METHOD_NOT_ALLOWED, "only GET and HEAD\n");
        }
        let page = async {
            // A script that joins a URL with a trailing slash to the path sends two.
            match uri
                .path()
                .strip_prefix('/')
                .filter(|rest| rest.starts_with('/'))
                .unwrap_or(uri.path())
            {
                "/statuscheck" => {
                    self.statuscheck(uri.query().unwrap_or_default(), peer.map_err(Refusal::clone)?)
                        .await
                }
                TUNNELS => self.tunnels(peer.map_err(Refusal::clone)?).await,
                _ => Err(Refusal::new(StatusCode::NOT_FOUND, "try /statuscheck or /tunnels")),
            }
        };
        page.await.unwrap_or_else(|Refusal { status, reason }| http::text(status, reason + "\n"))
    }

    /// A device asks about itself. An operator names one.
    async fn statuscheck(&self, query: &str, peer: &Peer) -> Result<Response, Refusal> {
        let mut parameters =
            query.split('&').map(|pair| pair.split_once('=').unwrap_or((pair, "")));
        let named = parameters
            .clone()
            .find(|(name, _)| *name == "device")
            .map(|(_, id)| id.parse::<DeviceId>());
        let device = match (peer.role, named) {
            (Role::Device, None) => peer.name.clone(),
            (Role::Device, Some(_)) => {
                return Err(Refusal::new(
                    StatusCode::FORBIDDEN,
                    "a device can ask only about itself",
                ));
            }
            (Role::Operator, Some(Ok(device))) => device,
            (Role::Operator, _) => {
                return Err(Refusal::new(StatusCode::BAD_REQUEST, "add device=ID to the query"));
            }
        };
        let route = self.route(&device)?;
        if !parameters.any(|(name, _)| name == "connected") {
            let unready = |refusal| Refusal { status: StatusCode::SERVICE_UNAVAILABLE, ..refusal };
            route.get(wire::READY).await.map(drop).map_err(unready)?;
        }
        Ok(http::text(StatusCode::OK, "OK"))
    }

    async fn tunnels(&self, peer: &Peer) -> Result<Response, Refusal> {
        if peer.role != Role::Operator {
            return Err(Refusal::new(
                StatusCode::FORBIDDEN,
                "this needs an operator's certificate",
            ));
        }
        let mut page = http::text(
            StatusCode::OK,
            serde_json::to_vec(&self.peer_hubs.list_with(self.sessions.list()).await)
                .unwrap_or_default(),
        );
        page.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        Ok(page)
    }
}
