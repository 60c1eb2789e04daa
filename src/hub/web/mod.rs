//! The hub's HTTP listener: Nomad's API for Traefik, Prometheus' discovery and metrics, and the page.
//! Nothing on it changes the fleet.

mod assets;
mod guard;
mod nomad;
mod page;
pub mod prometheus;

pub use guard::Guard;

use super::lookout::Lookout;
use crate::net::http::{self, Response};
use bytes::Bytes;
use flate2::Compression;
use flate2::write::GzEncoder;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::header::{ACCEPT_ENCODING, CONTENT_ENCODING, CONTENT_TYPE, HeaderName, HeaderValue};
use hyper::http::request::Parts;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use serde::Serialize;
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::io::Write;
use std::sync::Arc;
use std::time::Duration;
use tokio::net::TcpListener;
use tokio::task::JoinSet;

const MAX_CONNECTIONS: usize = 1024;
/// For a request's head, and so also for a connection that is idle.
const HEAD_DEADLINE: Duration = Duration::from_secs(30);
const COMPRESS_FROM: usize = 8 * 1024;

/// No markup from text, no inline code, nothing from elsewhere.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";
const HEADERS: [(&str, &str); 5] = [
    ("content-security-policy", POLICY),
    ("x-content-type-options", "nosniff"),
    ("referrer-policy", "no-referrer"),
    ("cross-origin-resource-policy", "same-origin"),
    ("cache-control", "no-store"),
];

type Body = UnsyncBoxBody<Bytes, Infallible>;
type Query = BTreeMap<String, String>;
/// A response, or why there is none.
type Answer = Result<Response, (StatusCode, String)>;

pub struct Web {
    pub lookout: Arc<Lookout>,
    pub guard: Guard,
    /// `/healthz`, `/readyz` and `/metrics`, as the health endpoint has them.
    pub health: Box<dyn Fn(&str) -> Response + Send + Sync>,
}

fn typed(kind: &'static str, body: impl Into<Bytes>) -> Response {
    let mut response = http::text(StatusCode::OK, body);
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(kind));
    response
}

fn json(value: &impl Serialize) -> Response {
    typed("application/json", serde_json::to_vec(value).unwrap_or_default())
}

fn not_loaded(cause: String) -> (StatusCode, String) {
    (StatusCode::SERVICE_UNAVAILABLE, cause)
}

async fn compressed(request: &Parts, response: Response) -> Response {
    let (mut head, body) = response.into_parts();
    let Ok(plain) = body.collect().await.map(|all| all.to_bytes());
    let accepted = request
        .headers
        .get(ACCEPT_ENCODING)
        .and_then(|value| value.to_str().ok())
        .unwrap_or_default();
    let encoder = (plain.len() >= COMPRESS_FROM
        && accepted.split(',').any(|one| one.trim() == "gzip"))
    .then(|| GzEncoder::new(Vec::new(), Compression::fast()));
    let packed = encoder
        .and_then(|mut encoder| encoder.write_all(&plain).and_then(|()| encoder.finish()).ok());
    head.headers
        .extend(packed.is_some().then_some((CONTENT_ENCODING, HeaderValue::from_static("gzip"))));
    Response::from_parts(head, Full::new(packed.map_or(plain, Bytes::from)))
}

impl Web {
    pub async fn serve(self, listener: TcpListener) -> Infallible {
        let (web, mut connections) = (Arc::new(self), JoinSet::new());
        loop {
            let (socket, _) = http::accept(&listener).await;
            while connections.try_join_next().is_some() {}
            // A watching Traefik never dials again, so the newcomer gives way, not the oldest.
            if connections.len() == MAX_CONNECTIONS {
                continue;
            }
            let web = web.clone();
            connections.spawn(async move {
                let service = service_fn(|request: hyper::Request<_>| {
                    let (web, (request, _)) = (web.clone(), request.into_parts());
                    async move { Ok::<_, Infallible>(web.answer(&request).await) }
                });
                let mut builder = http1::Builder::new();
                builder
                    .timer(TokioTimer::new())
                    .header_read_timeout(HEAD_DEADLINE)
                    .max_buf_size(64 * 1024);
                let _ = builder.serve_connection(TokioIo::new(socket), service).await;
            });
        }
    }

    async fn answer(&self, request: &Parts) -> hyper::Response<Body> {
        let (path, asset) = (request.uri.path(), assets::find(request.uri.path()));
        let query: Query =
            form_urlencoded::parse(request.uri.query().unwrap_or_default().as_bytes())
                .into_owned()
                .collect();
        let admitted = self
            .guard
            .admit(&request.headers, asset.is_some())
            .map_err(|(status, reason)| (status, reason.into()));
        let answer = admitted.and_then(|()| match (asset, path.split('/').nth(1)) {
            _ if ![Method::GET, Method::HEAD].contains(&request.method) => {
                Err((StatusCode::METHOD_NOT_ALLOWED, "only GET and HEAD".into()))
            }
            (Some(asset), _) => Ok(asset),
            (_, Some("v1")) => nomad::answer(&self.lookout, path, &query),
            (_, Some("api")) => page::answer(&self.lookout, path, &query),
            _ if path == prometheus::DISCOVERY => prometheus::discover(&self.lookout, &query),
            _ => Ok((self.health)(path)),
        });
        let mut response = match answer {
            Ok(head) if path == nomad::STREAM => head.map(|_| nomad::changes(&self.lookout)),
            Ok(response) => compressed(request, response).await.map(BodyExt::boxed_unsync),
            Err((status, reason)) => http::text(status, reason + "\n").map(BodyExt::boxed_unsync),
        };
        response.headers_mut().extend(
            HEADERS.map(|(name, value)| {
                (HeaderName::from_static(name), HeaderValue::from_static(value))
            }),
        );
        response
    }
}
