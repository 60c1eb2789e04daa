//! The hub's HTTP listener: Nomad's API for Traefik, Prometheus' discovery and metrics, and the page.
//! Nothing on it changes the fleet.

mod assets;
mod guard;
pub(super) mod health;
mod nomad;
mod page;
mod prometheus;

pub(super) use guard::Guard;

use super::cache::FleetCache;
use crate::net::http;
use crate::sys::task::{Task, lock};
use axum::Router;
use axum::extract::{Request, State};
use axum::http::{HeaderName, HeaderValue, Method, StatusCode, Uri};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use futures_util::TryFutureExt;
use health::HealthPages;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use tokio::net::TcpListener;
use tower_http::CompressionLevel;
use tower_http::compression::CompressionLayer;
use tower_http::compression::predicate::SizeAbove;

const MAX_CONNECTIONS: usize = 1024;
/// How long a request's head may take. It also closes an idle connection.
const HEAD_DEADLINE: Duration = Duration::from_secs(30);
const WATCHED: &str = "/v1/event/stream";
const COMPRESS_FROM: u64 = 8 * 1024;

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

/// A query. Of a name that comes twice, the last value counts.
type Params = BTreeMap<String, String>;

/// Why a request gets no answer.
struct Refusal(StatusCode, String);

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        (self.0, self.1 + "\n").into_response()
    }
}

fn not_loaded(cause: String) -> Refusal {
    Refusal(StatusCode::SERVICE_UNAVAILABLE, cause)
}

fn not_found(words: &str) -> Refusal {
    Refusal(StatusCode::NOT_FOUND, words.into())
}

pub(super) fn routes(cache: Arc<FleetCache>, guard: Guard, health: HealthPages) -> Router {
    let compression = CompressionLayer::new()
        .quality(CompressionLevel::Fastest)
        .compress_when(SizeAbove::new(COMPRESS_FROM));
    assets::routes()
        .nest("/v1", nomad::routes())
        .nest("/api", page::routes())
        .route("/sd", get(prometheus::discover))
        .fallback(move |uri: Uri| std::future::ready(health.answer(uri.path())))
        .layer(compression)
        // Compression would hold its lines back.
        .route(WATCHED, get(nomad::changes))
        .layer(middleware::from_fn_with_state(Arc::new(guard), admit))
        .with_state(cache)
}

async fn admit(State(guard): State<Arc<Guard>>, request: Request, next: Next) -> Response {
    let mut response = match guard.admit(request.headers(), assets::has(request.uri().path())) {
        Err((status, reason)) => Refusal(status, reason.into()).into_response(),
        Ok(()) if [Method::GET, Method::HEAD].contains(request.method()) => next.run(request).await,
        Ok(()) => {
            Refusal(StatusCode::METHOD_NOT_ALLOWED, "only GET and HEAD".into()).into_response()
        }
    };
    for (name, value) in HEADERS {
        response
            .headers_mut()
            .insert(HeaderName::from_static(name), HeaderValue::from_static(value));
    }
    response
}

/// `axum::serve` has no limit on connections, and no deadline for a request's head.
pub(super) async fn serve(listener: TcpListener, routes: Router) -> Infallible {
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(HEAD_DEADLINE).max_buf_size(64 * 1024);
    // Each with its claim to stay. The least gives way to a newcomer.
    let mut connections: Vec<(Arc<Mutex<Claim>>, Task)> = Vec::new();
    loop {
        let (socket, _) = http::accept(&listener).await;
        connections.retain(|(_, task)| !task.has_ended());
        if connections.len() == MAX_CONNECTIONS {
            let least = (0..MAX_CONNECTIONS).min_by_key(|index| *lock(&connections[*index].0));
            connections.swap_remove(least.unwrap_or(0));
        }
        let claim = Arc::new(Mutex::new(Claim::Used(Instant::now())));
        let routes = TowerToHyperService::new(routes.clone());
        let own = claim.clone();
        let service = service_fn(move |request: hyper::Request<Incoming>| {
            let is_watching = request.uri().path() == WATCHED;
            let own = own.clone();
            routes.call(request).inspect_ok(move |response| match response.status() {
                StatusCode::OK if is_watching => {
                    *lock(&own) = Claim::Watches(Reverse(Instant::now()))
                }
                StatusCode::OK => *lock(&own) = Claim::Used(Instant::now()),
                _ => {}
            })
        });
        let serving = builder.serve_connection(TokioIo::new(socket), service);
        connections.push((claim, Task::spawn(async { _ = serving.await })));
        // A burst of arrivals must not push out connections that never had their turn.
        tokio::task::yield_now().await;
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Claim {
    Used(Instant),
    /// A watching Traefik never dials again, so of these the latest gives way.
    Watches(Reverse<Instant>),
}
