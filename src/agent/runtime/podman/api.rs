//! Requests to podman's libpod API, one connection each.

use crate::agent::runtime::Fault;
use crate::net::http_client::{self, Body, Reply};
use crate::sys::{kernel, text};
use bytes::Bytes;
use hyper::header::{CONTENT_TYPE, HOST};
use hyper::http::request::Builder;
use hyper::{Method, Request, StatusCode};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::de::DeserializeOwned;
use serde_json::Value;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::Duration;
use tokio::net::UnixStream;
use tokio::net::unix::UCred;
use tokio::sync::{Semaphore, mpsc};

const SYSTEM_SOCKET: &str = "/run/podman/podman.sock";
/// The system's podman again, through the socket unit that comes with the agent's package.
const PACKAGED_SOCKET: &str = "/run/fleet-agent-podman.sock";
const MAX_ANSWER_BYTES: usize = 16 << 20;
/// For reading.
pub(super) const QUICK: Duration = Duration::from_secs(15);
/// For making and removing things, which can mean copying a volume's files on a slow card.
pub(super) const SLOW: Duration = Duration::from_mins(5);

/// Each takes podman's locks, so more would only make all of them late.
const READS_AT_ONCE: usize = 4;

pub(super) struct Api {
    candidates: Vec<PathBuf>,
    /// The first that answered. Falling back on another podman later would run everything twice.
    chosen: OnceLock<Peer>,
    reads: Semaphore,
}

/// The podman at the other end.
#[derive(Debug, Clone, Default)]
pub(super) struct Peer {
    pub socket: PathBuf,
    pub is_rootless: bool,
    /// Its processes have the same ids here.
    pub shares_processes: bool,
    /// So has its network. An agent in a container sees another host than podman's.
    pub shares_host: bool,
}

impl Peer {
    /// The process that made the socket is 0 if it can't be seen from here, and under systemd it is 1.
    fn of(socket: &Path, maker: UCred) -> Self {
        let pid = maker.pid().unwrap_or(0).to_string();
        let depth = |process: &str| {
            let status = kernel::read_value(format!("/proc/{process}/status"))?;
            Some(status.lines().find(|line| line.starts_with("NSpid"))?.split_whitespace().count())
        };
        let shares_processes =
            pid == "1" || depth(&pid).is_some_and(|theirs| Some(theirs) == depth("self"));
        // A socket is listed in its maker's network. podman's first thread may be left in a container's.
        let is_listed = || {
            let (real, all) = (socket.canonicalize().ok()?, kernel::read_value("/proc/net/unix")?);
            let name = real.file_name()?.to_str()?;
            Some(all.lines().any(|line| line.rsplit(['/', ' ']).next() == Some(name)))
        };
        let shares_host = shares_processes && (pid == "1" || is_listed() == Some(true));
        Self { socket: socket.into(), is_rootless: maker.uid() != 0, shares_processes, shares_host }
    }
}

/// An older one answers the same requests in other words.
pub(super) fn check_version(version: &str) -> Result<(), Error> {
    match version.split('.').next().and_then(|major| major.parse::<u32>().ok()) {
        Some(..4) => Err(Error::Down(format!(
            "podman {} is too old; install 4.3 or later",
            text::shorten(version, 40)
        ))),
        _ => Ok(()),
    }
}

#[derive(Debug)]
pub enum Error {
    Down(String),
    Refused(StatusCode, String),
}

impl Error {
    pub fn is(&self, wanted: StatusCode) -> bool {
        matches!(self, Self::Refused(status, _) if *status == wanted)
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        match error {
            Error::Down(cause) => Self::Down(cause),
            Error::Refused(_, cause) => Self::Passing(cause),
        }
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::Down(format!("podman broke off: {}", text::chain(&error)))
    }
}

/// Takes one status for success, and tells whether it was another success.
pub(super) fn unless<T>(status: StatusCode, outcome: Result<T, Error>) -> Result<bool, Error> {
    match outcome {
        Err(error) if error.is(status) => Ok(false),
        outcome => outcome.map(|_| true),
    }
}

/// Text as one part of a path or a query.
pub(super) fn encode(part: impl ToString) -> String {
    utf8_percent_encode(&part.to_string(), NON_ALPHANUMERIC).to_string()
}

/// A path that starts with `/` is of Docker's API, which podman has too.
pub(super) fn request(method: Method, path: &str) -> Builder {
    let dialect = if path.starts_with('/') { "" } else { "/libpod/" };
    let request = Request::builder().method(method).uri(format!("/v4.0.0{dialect}{path}"));
    request.header(HOST, "podman").header(CONTENT_TYPE, "application/json")
}

pub(super) async fn within<T>(
    limit: Duration,
    work: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    let late = |_| Error::Down("podman does not answer; restart it, and check the disk".into());
    tokio::time::timeout(limit, work).await.map_err(late)?
}

/// The user's own podman before the system's.
fn usual_sockets() -> Vec<PathBuf> {
    let user = rustix::process::geteuid();
    let session = std::env::var_os("XDG_RUNTIME_DIR").filter(|folder| !folder.is_empty());
    let session =
        session.map_or_else(|| format!("/run/user/{}", user.as_raw()).into(), PathBuf::from);
    let own = (!user.is_root()).then(|| session.join("podman/podman.sock"));
    own.into_iter().chain([PACKAGED_SOCKET, SYSTEM_SOCKET].map(PathBuf::from)).collect()
}

impl Api {
    pub(super) fn new(socket: Option<&Path>) -> Self {
        let candidates = socket.map_or_else(usual_sockets, |socket| vec![socket.into()]);
        Self { candidates, chosen: OnceLock::new(), reads: Semaphore::new(READS_AT_ONCE) }
    }

    /// Known once any request has been made.
    pub(super) fn chosen(&self) -> Option<&Peer> {
        self.chosen.get()
    }

    /// The same, for which it connects if it never has.
    pub(super) async fn peer(&self) -> Peer {
        if self.chosen().is_none() {
            // The next request reports a failure.
            let _ = self.connect().await;
        }
        self.chosen().cloned().unwrap_or_default()
    }

    /// Wakes nothing: the kernel refuses a datagram socket in other words if a listener is there.
    pub(super) fn is_listened_to(&self) -> bool {
        let knock =
            |peer: &Peer| std::os::unix::net::UnixDatagram::unbound()?.connect(&peer.socket);
        let refusal = self.chosen().and_then(|peer| knock(peer).err()?.raw_os_error());
        refusal == Some(rustix::io::Errno::PROTOTYPE.raw_os_error())
    }

    async fn connect(&self) -> Result<UnixStream, Error> {
        let chosen = self.chosen().map(|peer| std::slice::from_ref(&peer.socket));
        let (mut causes, mut fix) =
            (Vec::new(), "install podman and enable podman.socket, or set runtime_enabled = false");
        for socket in chosen.unwrap_or(&self.candidates) {
            match UnixStream::connect(socket).await {
                Ok(stream) => {
                    let maker = stream.peer_cred()?;
                    self.chosen.get_or_init(|| Peer::of(socket, maker));
                    return Ok(stream);
                }
                Err(error) => {
                    if error.kind() == ErrorKind::PermissionDenied {
                        fix = "let the agent's user open that socket";
                    }
                    causes.push(format!("{}: {error}", socket.display()));
                }
            }
        }
        Err(Error::Down(format!("can't reach podman at {}; {fix}", causes.join(" or "))))
    }

    /// An answer to be read as it comes. The deadline is the caller's.
    pub(super) async fn open(&self, request: Builder, body: Bytes) -> Result<Reply, Error> {
        let request = request.body(body).map_err(io::Error::other)?;
        let again = (request.method() == Method::GET).then(|| request.clone());
        let reply = match (http_client::send(self.connect().await?, request).await, again) {
            // A podman that is falling asleep drops a connection that it has just taken.
            (Err(_), Some(request)) => http_client::send(self.connect().await?, request).await?,
            (reply, _) => reply?,
        };
        Self::successful(reply).await
    }

    /// Sends a body as it is made. The deadline is the caller's.
    pub(super) async fn upload(
        &self,
        method: Method,
        path: &str,
        tar: mpsc::Receiver<Bytes>,
    ) -> Result<(), Error> {
        let request = request(method, path).body(Body::Pieces(tar));
        let reply =
            http_client::send_body(self.connect().await?, request.map_err(io::Error::other)?);
        Self::successful(reply.await?).await.map(drop)
    }

    async fn successful(reply: Reply) -> Result<Reply, Error> {
        reply.header("libpod-api-version").map_or(Ok(()), check_version)?;
        let status = reply.status;
        if status.is_success()
            || matches!(status, StatusCode::NOT_MODIFIED | StatusCode::SWITCHING_PROTOCOLS)
        {
            return Ok(reply);
        }
        let body: Value =
            serde_json::from_slice(&reply.whole(MAX_ANSWER_BYTES).await?).unwrap_or_default();
        let words = body["message"].as_str().or(body["error"].as_str());
        Err(Error::Refused(
            status,
            words.map_or_else(|| format!("podman answered {status}"), Into::into),
        ))
    }

    /// A null body is sent as none.
    pub(super) async fn call(
        &self,
        method: Method,
        path: &str,
        body: Value,
        limit: Duration,
    ) -> Result<Vec<u8>, Error> {
        let body = if body.is_null() { Bytes::new() } else { body.to_string().into() };
        within(limit, async {
            Ok(self.open(request(method, path), body).await?.whole(MAX_ANSWER_BYTES).await?)
        })
        .await
    }

    pub(super) async fn read(&self, path: &str) -> Result<Vec<u8>, Error> {
        let _turn = self.reads.acquire().await;
        self.call(Method::GET, path, Value::Null, QUICK).await
    }

    pub(super) async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T, Error> {
        serde_json::from_slice(&self.read(path).await?)
            .map_err(|error| Error::Down(format!("podman's answer makes no sense: {error}")))
    }

    /// What is gone already counts as removed.
    pub(super) async fn delete(&self, path: &str, limit: Duration) -> Result<(), Error> {
        unless(StatusCode::NOT_FOUND, self.call(Method::DELETE, path, Value::Null, limit).await)
            .map(drop)
    }
}
