//! The operator's end: streams to devices' targets, by way of the gateway.

use super::backlog::Backlog;
use super::carry::{self, Lane, Local, Source, Traffic};
use super::chunk::Chunk;
use super::dial::{self, DialError};
use super::gateway::{Listing, TUNNELS};
use super::wire::{self, Refusal, tuned};
use crate::config::tunnel::{Access, PING_INTERVAL};
use crate::net::redial::PATIENCE;
use crate::protocol::names::{DeviceId, TargetName};
use crate::sys::task::Task;
use h2::client::SendRequest;
use h2::{RecvStream, SendStream};
use hyper::http::{Request, StatusCode};
use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::task::{Context, Poll};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::{Mutex, oneshot};
use tokio::time::timeout;

pub use carry::Break;

const BACKLOG_BYTES: usize = 128 << 20;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Dial(#[from] DialError),
    #[error(transparent)]
    Stream(#[from] Break),
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        Self::Stream(refusal.into())
    }
}

/// Dials when it is first needed, and again whenever the connection has ended.
pub struct Operator {
    access: Access,
    connection: Mutex<Option<Connection>>,
    lane: Lane,
}

struct Connection {
    requests: SendRequest<Chunk>,
    driver: Task,
    /// Gets a value if the connection ends in good order, with the gateway having read it all.
    closed: oneshot::Receiver<()>,
}

impl Operator {
    pub fn new(access: Access) -> Self {
        Self {
            access,
            connection: Mutex::default(),
            lane: Lane::new(Arc::new(Backlog::new(BACKLOG_BYTES))),
        }
    }

    pub async fn tunnels(&self) -> Result<Vec<Listing>, Error> {
        let (status, body) =
            dial::get(&self.access.url, &dial::load(&self.access)?, TUNNELS).await?;
        let words =
            || crate::sys::text::shorten(String::from_utf8_lossy(&body).trim(), 200).into_owned();
        let listed = serde_json::from_slice(&body).ok().filter(|_| status.is_success());
        Ok(listed.ok_or_else(|| {
            Refusal::new(status, format_args!("the gateway answered {status}: {}", words()))
        })?)
    }

    async fn requests(&self) -> Result<SendRequest<Chunk>, DialError> {
        let mut current = self.connection.lock().await;
        if let Some(connection) =
            current.as_ref().filter(|connection| !connection.driver.has_ended())
        {
            return Ok(connection.requests.clone());
        }
        let link =
            dial::enter(&self.access.url, &dial::load(&self.access)?, wire::OPERATOR, PATIENCE)
                .await?;
        let (hearing, (closing, closed)) = (link.get_ref().0.hearing(), oneshot::channel());
        let handshake = tuned!(h2::client::Builder::new()).enable_push(false).handshake(link);
        let (requests, mut connection) =
            handshake.await.map_err(|error| DialError::unreachable(&self.access.url, error))?;
        let driver = Task::spawn(async move {
            let pings = connection.ping_pong();
            tokio::select! {
                outcome = connection => if outcome.is_ok() {
                    let _ = closing.send(());
                },
                () = hearing.silenced(pings, || PING_INTERVAL) => {}
            }
        });
        Ok(current.insert(Connection { requests, driver, closed }).requests.clone())
    }

    async fn ask(
        &self,
        device: &DeviceId,
        target: &TargetName,
        probe: bool,
    ) -> Result<(SendStream<Chunk>, impl Future<Output = Result<RecvStream, Refusal>>), Error> {
        let request = Request::connect(target.as_str()).header(wire::WHOSE, device.as_str());
        let request = if probe { request.header(wire::PROBE, "1") } else { request };
        let request =
            request.body(()).map_err(|error| Refusal::new(StatusCode::BAD_REQUEST, error))?;
        let (response, send) =
            self.requests().await?.send_request(request, probe).map_err(Break::from)?;
        Ok((send, async {
            let response =
                timeout(2 * wire::OPEN_DEADLINE, response).await.ok().and_then(Result::ok);
            Refusal::unless_ok(response.ok_or_else(|| {
                Refusal::new(StatusCode::BAD_GATEWAY, "the gateway did not answer")
            })?)
        }))
    }

    /// Checks that the device is connected and has the target, without connecting to that.
    pub async fn probe(&self, device: &DeviceId, target: &TargetName) -> Result<(), Error> {
        Ok(self.ask(device, target, true).await?.1.await.map(drop)?)
    }

    pub async fn forward(
        &self,
        socket: TcpStream,
        device: &DeviceId,
        target: &TargetName,
    ) -> Result<(), Error> {
        let socket = Local::new(socket);
        let ((send, answer), unseen) = (self.ask(device, target, false).await?, Traffic::default());
        Ok(socket.carry(send, answer, &self.lane, [&unseen; 2]).await?)
    }

    /// Succeeds once the output is over and the gateway has all of the input. With `endless`, as for
    /// a terminal, the input counts as over when the output is.
    pub async fn pipe(
        self,
        input: impl AsyncRead + Send + Unpin,
        endless: bool,
        output: impl AsyncWrite + Unpin,
        device: &DeviceId,
        target: &TargetName,
    ) -> Result<(), Error> {
        let ((send, answer), unseen) = (self.ask(device, target, false).await?, Traffic::default());
        let down = async {
            carry::download(answer.await?, output, &self.lane.backlog, [&unseen.received; 2]).await
        };
        let (finished, ended) = oneshot::channel();
        let up = carry::upload(
            Piped { input, ended: endless.then_some(ended) },
            send,
            &self.lane,
            [&unseen.sent; 2],
        );
        carry::both_ways(up, async { down.await.map(|()| drop(finished)) }).await?;
        let Connection { requests, driver: _driver, closed } =
            self.connection.into_inner().ok_or(Break::Remote)?;
        // With no handle left, the connection sends what it still holds, and closes. A slow link may
        // take its time, since the driver gives up on a silent one.
        drop(requests);
        Ok(closed.await.map_err(|_| Break::Remote)?)
    }
}

struct Piped<R> {
    input: R,
    /// Closes when the output has ended.
    ended: Option<oneshot::Receiver<Infallible>>,
}

impl<R: AsyncRead + Send + Unpin> Source for Piped<R> {
    fn poll_readable(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    async fn read(&mut self, buffer: &mut Vec<u8>) -> io::Result<Option<usize>> {
        tokio::select! {
            read = self.input.read_buf(buffer) => read.map(Some),
            Some(_) = async { Some(self.ended.as_mut()?.await) } => Ok(Some(0)),
        }
    }

    fn broken(&self) -> impl Future<Output = ()> + Send {
        std::future::pending()
    }
}
