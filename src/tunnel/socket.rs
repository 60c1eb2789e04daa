//! The TCP connection under a tunnel: tuned, buffered while busy, watched for silence, and closed
//! without loss.

use super::wire::MAX_FRAME;
use h2::{Ping, PingPong};
use socket2::SockRef;
use std::cell::Cell;
use std::io::{self, IoSlice};
use std::net::Shutdown;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll, ready};
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep_until, timeout};

/// rustls reads 4 KiB at a time, which would be a system call each.
const READ_BYTES: usize = 2 * MAX_FRAME as usize;
/// What may wait unsent in the kernel. Beyond that, a keystroke would queue behind an upload.
const UNSENT_BYTES: u32 = 16 * 1024;
/// Lets rustls seal the largest frame at once. It holds no more than one, since `h2` flushes each.
pub(super) const TLS_BUFFER: Option<usize> = Some(2 * MAX_FRAME as usize);

thread_local! {
    /// Lent to whichever socket has something to read, so that an idle one holds no buffer.
    static SPARE: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

pub(super) struct Socket {
    stream: TcpStream,
    buffer: Vec<u8>,
    taken: usize,
    has_sent_all: bool,
    hearing: Arc<Hearing>,
}

/// When a socket last received anything.
pub(super) struct Hearing {
    start: Instant,
    millis: AtomicU64,
}

impl Socket {
    pub(super) fn new(stream: TcpStream) -> Self {
        let options = SockRef::from(&stream);
        // Each only helps, and a kernel may lack or forbid it. BBR keeps its speed on a lossy link.
        let _ = (options.set_tcp_nodelay(true), options.set_tcp_notsent_lowat(UNSENT_BYTES));
        // On loopback nothing is lost, and its pacing would only cost time.
        if stream.peer_addr().is_ok_and(|peer| !peer.ip().to_canonical().is_loopback()) {
            let _ = options.set_tcp_congestion(b"bbr");
        }
        let hearing = Arc::new(Hearing { start: Instant::now(), millis: AtomicU64::new(0) });
        Self { stream, buffer: Vec::new(), taken: 0, has_sent_all: false, hearing }
    }

    /// Ends the connection if what was sent goes unacknowledged for this long.
    pub(super) fn give_up_after(&self, patience: Duration) {
        let _ = SockRef::from(&self.stream).set_tcp_user_timeout(Some(patience));
    }

    pub(super) fn hearing(&self) -> Arc<Hearing> {
        self.hearing.clone()
    }

    fn poll_fill(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<usize>> {
        ready!(self.stream.poll_read_ready(cx))?;
        let mut buffer = SPARE.take();
        buffer.reserve_exact(READ_BYTES);
        let read = pin!(self.stream.read_buf(&mut buffer)).poll(cx);
        if buffer.is_empty() {
            SPARE.set(buffer);
        } else {
            (self.buffer, self.taken) = (buffer, 0);
            self.hearing.millis.store(self.hearing.start.elapsed().as_millis() as u64, Relaxed);
        }
        read
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        out: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.buffer.is_empty() && ready!(self.poll_fill(cx))? == 0 {
            return Poll::Ready(Ok(()));
        }
        let end = self.buffer.len().min(self.taken + out.remaining());
        out.put_slice(&self.buffer[self.taken..end]);
        self.taken = end;
        if end == self.buffer.len() {
            self.buffer.clear();
            SPARE.set(std::mem::take(&mut self.buffer));
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    /// Ends only when the peer has closed its side too, so the caller needs a deadline. A socket
    /// that is closed sooner answers the peer's next byte with a reset, and that destroys whatever
    /// the peer has not read yet.
    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if !std::mem::replace(&mut self.has_sent_all, true) {
            // This fails only after the connection has ended, and the read tells how it did.
            let _ = SockRef::from(&self.stream).shutdown(Shutdown::Write);
        }
        loop {
            self.buffer.clear();
            if ready!(self.poll_fill(cx))? == 0 {
                return Poll::Ready(Ok(()));
            }
        }
    }
}

impl Hearing {
    fn last(&self) -> Instant {
        self.start + Duration::from_millis(self.millis.load(Relaxed))
    }

    /// [`Self::silenced_despite`] no nudges.
    #[cfg(feature = "operator")]
    pub(super) async fn silenced(&self, pings: Option<PingPong>, interval: impl Fn() -> Duration) {
        self.silenced_despite(0, || {}, pings, interval).await
    }

    /// After each `interval` of silence it calls `nudge`, that many times. After the next it pings, and after
    /// one more it resolves. Any byte counts as an answer, since on a busy link the real one can be far behind.
    pub(super) async fn silenced_despite(
        &self,
        nudges: u32,
        nudge: impl Fn(),
        pings: Option<PingPong>,
        interval: impl Fn() -> Duration,
    ) {
        let Some(mut pings) = pings else { return std::future::pending().await };
        'heard: loop {
            let last = self.last();
            for turn in 0..=nudges {
                sleep_until(last + interval() * (turn + 1)).await;
                if self.last() != last {
                    continue 'heard;
                } else if turn < nudges {
                    nudge();
                }
            }
            let (mut pong, mut last) = (pin!(pings.ping(Ping::opaque())), last);
            loop {
                match timeout(interval(), &mut pong).await {
                    Ok(Ok(_)) => break,
                    // The connection has ended, and its owner is about to learn why.
                    Ok(Err(_)) => return std::future::pending().await,
                    Err(_) if self.last() == last => return,
                    Err(_) => last = self.last(),
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use tokio::io::AsyncWriteExt;
    use tokio::net::TcpListener;

    #[tokio::test]
    async fn the_last_bytes_reach_a_peer_that_talks_while_it_reads() {
        const LENGTH: usize = 1 << 20;
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let near = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let (mut far, _) = listener.accept().await.unwrap();
        let sending = async move {
            let mut socket = Socket::new(near);
            socket.write_all(&vec![0; LENGTH]).await?;
            socket.shutdown().await
        };
        let reading = async move {
            let mut total = 0;
            while let count @ 1.. = far.read(&mut [0; 4096]).await? {
                total += count;
                far.write_all(b"window update").await?;
            }
            Ok(total)
        };
        assert_eq!(tokio::try_join!(sending, reading).unwrap(), ((), LENGTH));
    }
}
