//! Connects to the gateway, as a device, as an operator or for plain HTTPS. It is always verified.

use super::socket::{Socket, TLS_BUFFER};
use super::wire;
use crate::config::tunnel::{Access, Keys};
use crate::net::address::HttpsUrl;
use crate::net::redial::{Outcome, PATIENCE};
use crate::net::tls::TlsFault;
use crate::net::{http_client, proxy};
use crate::protocol::enroll;
use crate::sys::text;
use bytes::Bytes;
use hyper::header::HOST;
use hyper::http::request::Builder;
use hyper::{Request, StatusCode};
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use std::io;
use std::sync::Arc;
use std::time::Duration;
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout, timeout_at};
use tokio_rustls::TlsConnector;

/// From the DNS lookup to the gateway's first word, unless the caller has more patience.
const DEADLINE: Duration = Duration::from_secs(20);
const MAX_GREETING_BYTES: usize = 1024;
const MAX_PAGE_BYTES: usize = 64 << 20;
const CHECK_GATEWAY: &str =
    "check the URL, that `fleetctl serve --gateway` is running, and any firewall or proxy between";

pub(super) type Link = tokio_rustls::client::TlsStream<Socket>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    Files,
    Unreachable,
    /// It answered, and then hung up or could not serve.
    Dropped,
    Tls,
    /// By the gateway's clock, this side's certificate has ended.
    Expired,
    Rejected,
}

#[derive(Debug, Clone, thiserror::Error)]
#[error("{cause}; {fix}")]
pub struct DialError {
    pub fault: Fault,
    pub cause: String,
    pub fix: &'static str,
}

impl DialError {
    pub fn outcome(&self) -> Outcome {
        match self.fault {
            Fault::Files | Fault::Unreachable => Outcome::Unanswered,
            Fault::Dropped | Fault::Tls | Fault::Expired => Outcome::Failed,
            Fault::Rejected => Outcome::Rejected,
        }
    }

    /// As for NATS, a slow failure tells of silence or of a swamped server.
    pub(crate) fn outcome_after(&self, span: Duration) -> Outcome {
        match self.fault {
            Fault::Unreachable if span >= PATIENCE => Outcome::Silent,
            Fault::Dropped if span >= PATIENCE => Outcome::Swamped,
            _ => self.outcome(),
        }
    }

    pub(super) fn unreachable(url: &HttpsUrl, cause: impl std::fmt::Display) -> Self {
        Self { fault: Fault::Unreachable, cause: format!("{url}: {cause}"), fix: CHECK_GATEWAY }
    }

    pub(super) fn files(cause: impl ToString) -> Self {
        let fix = "put a PEM file with a certificate and its key there, readable by this user";
        Self { fault: Fault::Files, cause: cause.to_string(), fix }
    }

    fn explain(url: &HttpsUrl, error: &io::Error) -> Self {
        let tls = error.get_ref().and_then(|inner| inner.downcast_ref());
        match TlsFault::find(error) {
            _ if matches!(
                tls,
                Some(rustls::Error::AlertReceived(rustls::AlertDescription::NoApplicationProtocol))
            ) =>
            {
                Self::foreign(url)
            }
            Some(TlsFault { cause, fix }) => {
                let expired = matches!(
                    tls,
                    Some(rustls::Error::AlertReceived(
                        rustls::AlertDescription::CertificateExpired
                    ))
                );
                Self {
                    fault: if expired { Fault::Expired } else { Fault::Tls },
                    cause: format!("{url}: {cause}"),
                    fix,
                }
            }
            None if error.kind() == io::ErrorKind::UnexpectedEof => {
                Self { fault: Fault::Dropped, ..Self::unreachable(url, "it closed the connection") }
            }
            None => Self::unreachable(url, text::chain(error)),
        }
    }

    fn foreign(url: &HttpsUrl) -> Self {
        let fix =
            "only `fleetctl serve --gateway` will do, and nothing in front of it may end the TLS";
        Self { fault: Fault::Tls, cause: format!("{url}: this is not a fleet gateway"), fix }
    }
}

pub fn load(access: &Access) -> Result<Keys, DialError> {
    access.load().map_err(DialError::files)
}

/// Connects, and does `work`. Only a gateway that has taken the connection gets all of `patience`.
async fn in_time<T, F: Future<Output = io::Result<T>>>(
    url: &HttpsUrl,
    patience: Duration,
    work: impl FnOnce(TcpStream) -> F,
) -> Result<T, DialError> {
    let deadline = Instant::now() + patience.max(DEADLINE);
    let late = || DialError::unreachable(url, "no answer in time");
    let explain = |error| DialError::explain(url, &error);
    let socket =
        timeout(DEADLINE, proxy::connect(url)).await.map_err(|_| late())?.map_err(explain)?;
    let outcome = timeout_at(deadline, work(socket)).await;
    outcome.map_err(|_| DialError { fault: Fault::Dropped, ..late() })?.map_err(explain)
}

async fn handshake(
    url: &HttpsUrl,
    socket: TcpStream,
    tls: &ClientConfig,
    protocol: &[u8],
) -> io::Result<Link> {
    let mut config = tls.clone();
    config.alpn_protocols = vec![protocol.into()];
    let name = ServerName::try_from(url.0.host.clone()).map_err(io::Error::other)?;
    let mut link = TlsConnector::from(Arc::new(config)).connect(name, Socket::new(socket)).await?;
    link.get_mut().1.set_buffer_limit(TLS_BUFFER);
    Ok(link)
}

pub(super) async fn read_greeting(link: &mut Link) -> io::Result<String> {
    let mut greeting = Vec::new();
    while greeting.len() < MAX_GREETING_BYTES && greeting.last() != Some(&b'\n') {
        greeting.push(link.read_u8().await?);
    }
    Ok(String::from_utf8_lossy(&greeting).trim_end().to_owned())
}

/// A connection that the gateway has let in. In TLS 1.3, only the first read tells whether it has.
pub(super) async fn enter(
    url: &HttpsUrl,
    keys: &Keys,
    protocol: &[u8],
    patience: Duration,
) -> Result<Link, DialError> {
    let greeted = in_time(url, patience, |socket| async {
        let mut link = handshake(url, socket, &keys.tls, protocol).await?;
        if link.get_ref().1.alpn_protocol().is_none() {
            return Ok(None);
        }
        Ok(Some((read_greeting(&mut link).await?, link)))
    });
    let (greeting, link) = greeted.await?.ok_or_else(|| DialError::foreign(url))?;
    match greeting.as_str() {
        wire::WELCOME => Ok(link),
        reason => {
            let cause = format!("{url} refuses this certificate: {}", text::escape(reason));
            Err(DialError {
                fault: Fault::Rejected,
                cause,
                fix: "use one that was issued for this purpose and is neither denied nor revoked",
            })
        }
    }
}

/// The status and body of a page of the gateway's.
pub async fn get(
    url: &HttpsUrl,
    keys: &Keys,
    path: &str,
) -> Result<(StatusCode, Vec<u8>), DialError> {
    ask(url, &keys.tls, Request::get(path), Vec::new(), MAX_PAGE_BYTES, DEADLINE).await
}

/// The body of the hub's answer to an enrolment or a renewal.
pub async fn post(
    url: &HttpsUrl,
    tls: &ClientConfig,
    path: &str,
    body: Vec<u8>,
) -> Result<Vec<u8>, DialError> {
    post_within(url, tls, path, body, DEADLINE).await
}

pub(crate) async fn post_within(
    url: &HttpsUrl,
    tls: &ClientConfig,
    path: &str,
    body: Vec<u8>,
    patience: Duration,
) -> Result<Vec<u8>, DialError> {
    let (status, answer) =
        ask(url, tls, Request::post(path), body, enroll::MAX_BYTES, patience).await?;
    let reason =
        text::escape(&text::shorten(String::from_utf8_lossy(&answer).trim(), 400)).into_owned();
    match status {
        StatusCode::OK => Ok(answer),
        _ if status.is_server_error() => {
            let cause = format!("{url}: {reason}");
            Err(DialError { fault: Fault::Dropped, cause, fix: "see the hub's log" })
        }
        _ => Err(DialError {
            fault: Fault::Rejected,
            cause: format!("{url} refuses: {reason}"),
            fix: "this needs the fleet's operator",
        }),
    }
}

async fn ask(
    url: &HttpsUrl,
    tls: &ClientConfig,
    request: Builder,
    body: Vec<u8>,
    limit: usize,
    patience: Duration,
) -> Result<(StatusCode, Vec<u8>), DialError> {
    in_time(url, patience, |socket| async {
        let request = request
            .header(HOST, url.0.to_string())
            .body(Bytes::from(body))
            .map_err(io::Error::other)?;
        let reply =
            http_client::send(handshake(url, socket, tls, wire::HTTPS).await?, request).await?;
        Ok((reply.status, reply.whole(limit).await?))
    })
    .await
}
