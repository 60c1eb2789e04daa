//! One HTTP/1 request over a socket that the caller has opened. Deadlines are the caller's too.

use crate::sys::task::Task;
use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::{Frame, Incoming, SizeHint};
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::mpsc;

/// The longest line that [`Reply::line`] takes.
const MAX_LINE_BYTES: usize = 256 * 1024;

/// Bounds what an answer that is read slowly holds in memory, and so its headers too.
const BUFFER_BYTES: usize = 32 * 1024;

/// An answer whose body is still to come. Dropping it closes the socket.
pub struct Reply {
    pub status: StatusCode,
    response: Response<Incoming>,
    unread: Vec<u8>,
    _connection: Task,
}

pub async fn send<S>(socket: S, request: Request<Bytes>) -> io::Result<Reply>
where
    S: AsyncRead + AsyncWrite + Send + Unpin + 'static,
{
    send_body(socket, request.map(Body::from)).await
}

/// What a request carries.
pub(crate) enum Body {
    Whole(Option<Bytes>),
    /// An empty piece is the last. Without that one, the request is broken off.
    Pieces(mpsc::Receiver<Bytes>),
}

impl From<Bytes> for Body {
    fn from(bytes: Bytes) -> Self {
        Self::Whole(Some(bytes).filter(|bytes| !bytes.is_empty()))
    }
}

impl hyper::body::Body for Body {
    type Data = Bytes;
    type Error = &'static str;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        match self.get_mut() {
            Self::Whole(bytes) => Poll::Ready(bytes.take().map(Frame::data).map(Ok)),
            Self::Pieces(pieces) => pieces.poll_recv(context).map(|piece| match piece {
                Some(piece) => (!piece.is_empty()).then(|| Ok(Frame::data(piece))),
                None => Some(Err("the request was given up")),
            }),
        }
    }

    fn is_end_stream(&self) -> bool {
        matches!(self, Self::Whole(None))
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Whole(bytes) => SizeHint::with_exact(bytes.as_ref().map_or(0, Bytes::len) as u64),
            Self::Pieces(_) => SizeHint::new(),
        }
    }
}

pub(crate) async fn send_body<S>(socket: S, request: Request<Body>) -> io::Result<Reply>
where
    S: AsyncRead + AsyncWrite + Send + Unpin + 'static,
{
    let handshake = hyper::client::conn::http1::Builder::new()
        .max_buf_size(BUFFER_BYTES)
        .handshake(TokioIo::new(socket));
    let (mut sender, connection) = handshake.await.map_err(io::Error::other)?;
    // Its errors reach the request or the body as well.
    let _connection = Task::spawn(async { drop(connection.with_upgrades().await) });
    let response = sender.send_request(request).await.map_err(io::Error::other)?;
    Ok(Reply { status: response.status(), response, unread: Vec::new(), _connection })
}

impl Reply {
    pub(crate) fn header(&self, name: &str) -> Option<&str> {
        self.response.headers().get(name)?.to_str().ok()
    }

    /// The socket, after a `101 Switching Protocols`.
    pub async fn upgrade(mut self) -> io::Result<impl AsyncRead + AsyncWrite> {
        hyper::upgrade::on(&mut self.response).await.map(TokioIo::new).map_err(io::Error::other)
    }

    /// The next piece of the body, as it arrives.
    pub async fn chunk(&mut self) -> io::Result<Option<Bytes>> {
        while let Some(frame) = self.response.body_mut().frame().await {
            if let Ok(data) = frame.map_err(io::Error::other)?.into_data() {
                return Ok(Some(data));
            }
        }
        Ok(None)
    }

    /// Tells whether there was more.
    async fn read_on(&mut self, limit: usize) -> io::Result<bool> {
        if self.unread.len() > limit {
            return Err(io::Error::other(format!("the answer exceeds {} KiB", limit / 1024)));
        }
        Ok(self.chunk().await?.map(|chunk| self.unread.extend(chunk)).is_some())
    }

    pub async fn whole(mut self, limit: usize) -> io::Result<Vec<u8>> {
        while self.read_on(limit).await? {}
        Ok(self.unread)
    }

    /// The next line, with its end. Safe to cancel.
    pub async fn line(&mut self) -> io::Result<Option<Vec<u8>>> {
        loop {
            if let Some(end) = self.unread.iter().position(|byte| *byte == b'\n') {
                let rest = self.unread.split_off(end + 1);
                return Ok(Some(std::mem::replace(&mut self.unread, rest)));
            }
            if !self.read_on(MAX_LINE_BYTES).await? {
                return Ok(Some(std::mem::take(&mut self.unread)).filter(|rest| !rest.is_empty()));
            }
        }
    }
}
