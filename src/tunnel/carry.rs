//! Carries bytes between a local connection and an HTTP/2 stream, each way on its own, so that a
//! half-close passes through. An idle stream holds no buffer.

use super::backlog::Backlog;
use super::chunk::{self, Chunk};
use super::wire::{MAX_FRAME, Refusal};
use bytes::{Buf, Bytes};
use h2::{RecvStream, SendStream};
use prometheus_client::metrics::counter::Counter;
use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;
use tokio::io::{AsyncReadExt, AsyncWrite, Interest};
use tokio::net::TcpStream;
use tokio::net::tcp::ReadHalf;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, timeout};

const SMALLEST_READ: usize = 2048;
/// A frame can't be interrupted, so on a slow link a larger one would delay the other streams.
/// With its header it fills one TLS record.
const SLOW_READ: usize = 16 * 1024 - 9;
/// A link is fast while it takes each frame within this.
const FAST: Duration = Duration::from_millis(2);
/// What all of a connection's streams may have read and not yet sent.
const UNSENT_BYTES: usize = 1 << 20;
/// After one way has broken, how long the other gets to deliver what it already has.
const LAST_WORDS: Duration = Duration::from_secs(3);

/// Bytes into the tunnel and out of it.
#[derive(Debug, Clone, Default)]
pub struct Traffic {
    pub sent: Counter,
    pub received: Counter,
}

/// What the streams of one connection share.
#[derive(Clone)]
pub(super) struct Lane {
    unsent: Arc<Semaphore>,
    pub backlog: Arc<Backlog>,
}

impl Lane {
    pub(super) fn new(backlog: Arc<Backlog>) -> Self {
        Self { unsent: Arc::new(Semaphore::new(UNSENT_BYTES)), backlog }
    }
}

/// Why a stream ended before both sides had finished.
#[derive(Debug, thiserror::Error)]
#[cfg_attr(not(feature = "operator"), expect(unreachable_pub, reason = "`operator` exports it"))]
pub enum Break {
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("the local connection broke: {0}")]
    Local(#[from] io::Error),
    #[error("the far end reset the connection, or the tunnel was lost")]
    Remote,
    #[error("its reader stalled while memory was short")]
    Stalled,
}

impl From<h2::Error> for Break {
    fn from(_: h2::Error) -> Self {
        Self::Remote
    }
}

/// The reading side of a local connection.
pub(super) trait Source {
    /// Ready when a read is worth a buffer.
    fn poll_readable(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>>;
    /// Fills at most the buffer's capacity. `None` if there was nothing to read after all.
    fn read(
        &mut self,
        buffer: &mut Vec<u8>,
    ) -> impl Future<Output = io::Result<Option<usize>>> + Send;
    /// Resolves if it breaks while nobody reads.
    fn broken(&self) -> impl Future<Output = ()> + Send;
}

impl Source for ReadHalf<'_> {
    fn poll_readable(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.as_ref().poll_read_ready(cx)
    }

    async fn read(&mut self, buffer: &mut Vec<u8>) -> io::Result<Option<usize>> {
        // Unlike `try_read`, this learns from a short read that there is no more.
        poll_fn(|cx| match pin!(self.read_buf(buffer)).poll(cx) {
            Poll::Ready(read) => Poll::Ready(read.map(Some)),
            Poll::Pending => Poll::Ready(Ok(None)),
        })
        .await
    }

    async fn broken(&self) {
        let _ = self.ready(Interest::ERROR).await;
    }
}

/// A local connection that ends with a reset unless it is carried to its end, even if this process
/// is killed. So a transfer that was cut off, or never began, can't pass for a whole one.
pub(super) struct Local(TcpStream);

impl Local {
    pub(super) fn new(socket: TcpStream) -> Self {
        // This fails only for a socket that is broken already.
        let _ = socket.set_zero_linger();
        Self(socket)
    }

    /// `answer` may still be on its way: what the socket has to say needn't wait for it.
    pub(super) async fn carry(
        mut self,
        send: SendStream<Chunk>,
        answer: impl Future<Output = Result<RecvStream, Refusal>>,
        lane: &Lane,
        traffic: [&Traffic; 2],
    ) -> Result<(), Break> {
        let (source, sink) = self.0.split();
        let down = async {
            download(answer.await?, sink, &lane.backlog, traffic.map(|one| &one.received)).await
        };
        both_ways(upload(source, send, lane, traffic.map(|one| &one.sent)), down).await?;
        Ok(socket2::SockRef::from(&self.0).set_linger(None)?)
    }
}

pub(super) async fn both_ways(
    up: impl Future<Output = Result<(), Break>>,
    down: impl Future<Output = Result<(), Break>>,
) -> Result<(), Break> {
    let (mut up, mut down) = (pin!(up), pin!(down));
    let (rest, outcome) = tokio::select! {
        biased;
        outcome = &mut down => match outcome {
            Ok(()) => return up.await,
            // A service may answer and close without reading all of its request.
            Err(Break::Local(_)) => (Box::pin(timeout(LAST_WORDS, up)).await, outcome),
            Err(_) => return outcome,
        },
        outcome = &mut up => match outcome {
            Ok(()) => return down.await,
            Err(Break::Remote) => (Box::pin(timeout(LAST_WORDS, down)).await, outcome),
            Err(_) => return outcome,
        },
    };
    match rest {
        Ok(Err(refused @ Break::Refused(_))) => Err(refused),
        _ => outcome,
    }
}

/// How much the stream takes now, once that is anything. What it is given and doesn't use is missing from
/// the connection's window, so that enough idle streams would stop all the others.
pub(super) fn poll_room(
    send: &mut SendStream<Chunk>,
    wanted: usize,
    cx: &mut Context<'_>,
) -> Poll<Result<usize, Break>> {
    send.reserve_capacity(wanted.clamp(1, MAX_FRAME as usize));
    while send.capacity() == 0 {
        ready!(send.poll_capacity(cx)).ok_or(Break::Remote)??;
    }
    Poll::Ready(Ok(send.capacity()))
}

pub(super) async fn upload(
    mut source: impl Source,
    mut send: SendStream<Chunk>,
    lane: &Lane,
    counters: [&Counter; 2],
) -> Result<(), Break> {
    let (mut size, mut last_read, unsent) = (SMALLEST_READ, Instant::now(), Arc::new(()));
    let outcome = async {
        let mut has_much_room = false;
        loop {
            poll_fn(|cx| match send.poll_reset(cx) {
                Poll::Ready(_) => Poll::Ready(Err(Break::Remote)),
                Poll::Pending => {
                    let readable = source.poll_readable(cx);
                    if readable.is_pending() && std::mem::take(&mut has_much_room) {
                        send.reserve_capacity(0);
                    }
                    readable.map_err(Break::Local)
                }
            })
            .await?;
            let room = match poll_fn(|cx| Poll::Ready(poll_room(&mut send, size, cx))).await {
                Poll::Ready(room) => room?,
                Poll::Pending => Box::pin(wait_for_room(&mut send, size, source.broken())).await?,
            };
            has_much_room = size > SMALLEST_READ;
            let wanted = size.min(room);
            let permit = lane
                .unsent
                .clone()
                .acquire_many_owned(wanted as u32)
                .await
                .map_err(|_| Break::Remote)?;
            let mut chunk = Chunk::with_capacity(wanted);
            let length = match source.read(&mut chunk.bytes).await? {
                None => continue,
                Some(0) => return Ok(send.send_data(Chunk::default(), true)?),
                Some(length) => length,
            };
            chunk.held = Some((Some(permit), unsent.clone()));
            send.send_data(chunk, false)?;
            counters.iter().for_each(|counter| _ = counter.inc_by(length as u64));
            let now = Instant::now();
            let largest = if now - std::mem::replace(&mut last_read, now) < FAST {
                chunk::LARGEST
            } else {
                SLOW_READ
            };
            size = (if length == wanted { size * 2 } else { length * 2 })
                .clamp(SMALLEST_READ, largest);
        }
    };
    let outcome = outcome.await;
    if matches!(outcome, Err(Break::Local(_))) {
        // A reset would overtake what was read before the break.
        Box::pin(drained(&unsent)).await;
        send.send_reset(h2::Reason::CONNECT_ERROR);
    }
    outcome
}

async fn wait_for_room(
    send: &mut SendStream<Chunk>,
    wanted: usize,
    broken: impl Future<Output = ()>,
) -> Result<usize, Break> {
    let give_up = async {
        broken.await;
        sleep(LAST_WORDS).await;
    };
    tokio::select! {
        room = poll_fn(|cx| poll_room(send, wanted, cx)) => room,
        () = give_up => Err(Break::Local(io::ErrorKind::ConnectionReset.into())),
    }
}

/// Waits for `h2` to write the chunks that carry this mark.
pub(super) async fn drained(chunks: &Arc<()>) {
    let deadline = Instant::now() + LAST_WORDS;
    while Arc::strong_count(chunks) > 1 && Instant::now() < deadline {
        sleep(Duration::from_millis(2)).await;
    }
}

/// What has arrived and is not written yet.
#[derive(Default)]
struct Queue {
    blocks: VecDeque<Bytes>,
    /// Small pieces are copied together: each would keep one of `h2`'s large buffers alive.
    tail: Vec<u8>,
    bytes: usize,
}

impl Queue {
    fn push(&mut self, piece: Bytes) {
        let is_large = piece.len() >= SLOW_READ;
        if is_large || self.tail.len() >= SLOW_READ {
            self.seal();
        }
        self.bytes += piece.len();
        if is_large { self.blocks.push_back(piece) } else { self.tail.extend_from_slice(&piece) }
    }

    fn seal(&mut self) {
        if !self.tail.is_empty() {
            self.blocks.push_back(std::mem::take(&mut self.tail).into_boxed_slice().into());
        }
    }

    fn front(&self) -> &[u8] {
        self.blocks.front().map_or(&self.tail, |block| block)
    }

    fn advance(&mut self, count: usize) {
        if self.blocks.is_empty() {
            self.seal();
        }
        self.bytes -= count;
        self.blocks.front_mut().into_iter().for_each(|block| block.advance(count));
        self.blocks.pop_front_if(|block| block.is_empty());
    }
}

/// Takes from the stream even while the sink is blocked, so that the backlog is ours to count.
pub(super) async fn download(
    mut recv: RecvStream,
    mut sink: impl AsyncWrite + Unpin,
    backlog: &Backlog,
    counters: [&Counter; 2],
) -> Result<(), Break> {
    let (mut queue, mut claim) = (Queue::default(), backlog.claim());
    // Whether it ended well, once it has.
    let (mut ended, mut patience) = (None, None);
    poll_fn(|cx| {
        let mut written = 0;
        let mut write =
            |bytes: &[u8], cx: &mut Context<'_>| match Pin::new(&mut sink).poll_write(cx, bytes)? {
                Poll::Ready(count) => {
                    written += count;
                    io::Result::Ok(count)
                }
                Poll::Pending => Ok(0),
            };
        while queue.bytes > 0
            && let count @ 1.. = write(queue.front(), cx)?
        {
            queue.advance(count);
        }
        while ended.is_none()
            && let Poll::Ready(next) = recv.poll_data(cx)
        {
            match next {
                Some(Ok(mut piece)) => {
                    while queue.bytes == 0
                        && !piece.is_empty()
                        && let count @ 1.. = write(&piece, cx)?
                    {
                        piece.advance(count);
                    }
                    queue.push(piece);
                }
                end => ended = Some(end.is_none()),
            }
        }
        claim.hold(queue.bytes, written > 0, cx.waker()).map_err(|_| Break::Stalled)?;
        if written > 0 {
            counters.iter().for_each(|counter| _ = counter.inc_by(written as u64));
            // This fails only after a reset, which `poll_data` tells of.
            let _ = recv.flow_control().release_capacity(claim.releasable(written));
        }
        match ended {
            Some(true) if queue.bytes == 0 => {
                Pin::new(&mut sink).poll_shutdown(cx).map_err(Break::Local)
            }
            Some(false) => {
                if queue.bytes > 0 || Pin::new(&mut sink).poll_flush(cx).is_pending() {
                    ready!(
                        patience
                            .get_or_insert_with(|| Box::pin(sleep(LAST_WORDS)))
                            .as_mut()
                            .poll(cx)
                    );
                }
                Poll::Ready(Err(Break::Remote))
            }
            _ => {
                ready!(Pin::new(&mut sink).poll_flush(cx))?;
                Poll::Pending
            }
        }
    })
    .await
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #[test]
        fn the_queue_gives_back_what_it_took(steps in prop::collection::vec((any::<bool>(), 0..40_000usize), 0..30)) {
            let (mut queue, mut model) = (Queue::default(), VecDeque::<u8>::new());
            for (is_push, size) in steps {
                if is_push {
                    let piece: Vec<u8> = (0..size).map(|_| fastrand::u8(..)).collect();
                    model.extend(&piece);
                    queue.push(piece.into());
                } else {
                    let count = size.min(queue.front().len());
                    prop_assert!(queue.front()[..count].iter().copied().eq(model.drain(..count)));
                    queue.advance(count);
                }
                prop_assert_eq!((queue.bytes, queue.front().is_empty()), (model.len(), model.is_empty()));
            }
        }
    }
}
