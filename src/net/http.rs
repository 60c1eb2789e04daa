//! A small HTTP/1 server for health and metrics, with bounds on what a client can hold.

use bytes::Bytes;
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::header::{CONTENT_TYPE, HeaderValue, X_CONTENT_TYPE_OPTIONS};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, StatusCode};
use hyper_util::rt::TokioIo;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;
use std::collections::VecDeque;
use std::convert::Infallible;
use std::fmt;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::str::FromStr;
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};

use crate::sys::{task::Task, text};

const MAX_CONNECTIONS: usize = 64;
const CONNECTION_DEADLINE: Duration = Duration::from_secs(10);

pub type Response = hyper::Response<Full<Bytes>>;

/// `IP:PORT`, `localhost:PORT`, or `:PORT` for all interfaces.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ListenAddr {
    host: Option<IpAddr>,
    port: u16,
}

impl FromStr for ListenAddr {
    type Err = String;

    fn from_str(given: &str) -> Result<Self, String> {
        let parsed = match given.rsplit_once(':').unwrap_or(("", given)) {
            ("", port) => port.parse().ok().map(|port| Self { host: None, port }),
            ("localhost", port) => {
                port.parse().ok().map(|port| Self { host: Some(Ipv4Addr::LOCALHOST.into()), port })
            }
            _ => given.parse::<SocketAddr>().ok().map(Self::from),
        };
        parsed.ok_or_else(|| {
            format!(
                "{} is not an address to listen on; write \"127.0.0.1:7777\", or \":7777\" for all interfaces",
                text::quote(given)
            )
        })
    }
}

impl From<SocketAddr> for ListenAddr {
    fn from(address: SocketAddr) -> Self {
        Self { host: Some(address.ip()), port: address.port() }
    }
}

impl fmt::Display for ListenAddr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host {
            Some(host) => SocketAddr::new(host, self.port).fmt(f),
            None => write!(f, ":{}", self.port),
        }
    }
}

impl ListenAddr {
    pub fn is_loopback(self) -> bool {
        self.host.is_some_and(|host| host.is_loopback())
    }

    pub async fn bind(self) -> io::Result<TcpListener> {
        if let Some(host) = self.host {
            return TcpListener::bind((host, self.port)).await;
        }
        // `[::]` takes IPv4 as well, but some kernels have no IPv6.
        match TcpListener::bind((Ipv6Addr::UNSPECIFIED, self.port)).await {
            Err(error) if error.kind() != io::ErrorKind::AddrInUse => {
                TcpListener::bind((Ipv4Addr::UNSPECIFIED, self.port)).await
            }
            bound => bound,
        }
    }
}

/// A listener whose connections send small writes at once, and notice a peer that has vanished.
#[cfg(feature = "operator")]
pub async fn listen_for_visitors(address: ListenAddr) -> io::Result<TcpListener> {
    tune_for_visitors(address.bind().await?)
}

#[cfg(feature = "operator")]
pub fn tune_for_visitors(listener: TcpListener) -> io::Result<TcpListener> {
    // Accepted sockets inherit these, which saves each some system calls.
    let options = socket2::SockRef::from(&listener);
    options.set_tcp_nodelay(true)?;
    options.set_tcp_keepalive(&socket2::TcpKeepalive::new().with_time(Duration::from_mins(5)))?;
    options.listen(4096)?;
    Ok(listener)
}

/// The next connection. Failures, such as running out of descriptors, pass: wait and go on.
pub async fn accept(listener: &TcpListener) -> (TcpStream, SocketAddr) {
    loop {
        match listener.accept().await {
            Ok(accepted) => return accepted,
            Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
        }
    }
}

/// Gives each connection a task of its own. Dropping this ends them all.
#[cfg(feature = "operator")]
pub(crate) async fn for_each_visitor<F: Future<Output: Send> + Send + 'static>(
    listener: TcpListener,
    serve: impl Fn(TcpStream, SocketAddr) -> F,
) {
    let mut visitors = tokio::task::JoinSet::new();
    loop {
        let (socket, from) = accept(&listener).await;
        while visitors.try_join_next().is_some() {}
        visitors.spawn(serve(socket, from));
    }
}

/// A plain-text response.
pub fn text(status: StatusCode, body: impl Into<Bytes>) -> Response {
    let mut response = Response::new(Full::new(body.into()));
    *response.status_mut() = status;
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
    headers.insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

/// A response in Prometheus' text format, with a gauge that would show a leak.
pub fn metrics(mut registry: Registry) -> Response {
    let tasks = tokio::runtime::Handle::current().metrics().num_alive_tasks();
    registry.register("tasks", "Tasks alive in the process", ConstGauge::new(tasks as i64));
    let mut body = String::new();
    if prometheus_client::encoding::prometheus_text::encode(&mut body, &registry).is_err() {
        return text(StatusCode::INTERNAL_SERVER_ERROR, "can't encode the metrics\n");
    }
    let mut response = text(StatusCode::OK, body);
    let format = HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8");
    response.headers_mut().insert(CONTENT_TYPE, format);
    response
}

/// Answers one request on `socket`. The deadline is the caller's.
pub async fn answer_one<S, F>(socket: S, answer: impl Fn(Request<Incoming>) -> F)
where
    S: AsyncRead + AsyncWrite + Unpin,
    F: Future<Output = Response>,
{
    let service = service_fn(|request| {
        let answering = answer(request);
        async { Ok::<_, Infallible>(answering.await) }
    });
    let mut builder = http1::Builder::new();
    builder.keep_alive(false).half_close(true).max_buf_size(16 * 1024);
    let _ = builder.serve_connection(TokioIo::new(socket), service).await;
}

/// Answers GET and HEAD by path, one request a connection, for ever.
pub async fn serve<F>(listener: TcpListener, answer: F) -> Infallible
where
    F: Fn(&str) -> Response + Clone + Send + Sync + 'static,
{
    let mut connections = VecDeque::new();
    loop {
        let (stream, _) = accept(&listener).await;
        let answer = answer.clone();
        // The oldest makes room, so that idle clients can't lock a liveness probe out.
        if connections.len() == MAX_CONNECTIONS {
            connections.pop_front();
        }
        connections.push_back(Task::spawn(async move {
            let connection = answer_one(stream, |request| {
                std::future::ready(match *request.method() {
                    Method::GET | Method::HEAD => answer(request.uri().path()),
                    _ => text(StatusCode::METHOD_NOT_ALLOWED, "only GET and HEAD\n"),
                })
            });
            let _ = tokio::time::timeout(CONNECTION_DEADLINE, connection).await;
        }));
        // A burst of arrivals must not push out connections that never had their turn.
        tokio::task::yield_now().await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::mangle;

    #[test]
    fn addresses_as_people_write_them() {
        let shown = |given: &str| given.parse::<ListenAddr>().map(|address| address.to_string());
        assert_eq!(shown(":7777").unwrap(), ":7777");
        assert_eq!(shown("7777").unwrap(), ":7777");
        assert_eq!(shown("localhost:80").unwrap(), "127.0.0.1:80");
        assert_eq!(shown("[::1]:80").unwrap(), "[::1]:80");
        for bad in ["", ":", ":70000", "127.0.0.1", "::1", "example.com:80"] {
            assert!(shown(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn whatever_parses_reads_back_the_same() {
        mangle::check_round_trip::<ListenAddr>(&[":7777", "localhost:80", "[::1]:80"]);
    }
}
