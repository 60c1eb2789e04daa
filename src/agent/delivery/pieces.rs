//! Blocking readers and writers over bytes that come and go in pieces.

use bytes::Bytes;
use std::io::{self, Read, Write};
use tokio::sync::mpsc;

/// Gives the next piece, or none at the end.
type Next = Box<dyn FnMut() -> Option<io::Result<Bytes>> + Send>;

struct Reader(Next, Bytes);

pub(super) fn reader(next: Next) -> Box<dyn Read + Send> {
    Box::new(Reader(next, Bytes::new()))
}

impl Read for Reader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.1.is_empty() {
            let Some(piece) = self.0() else { return Ok(0) };
            self.1 = piece?;
        }
        let piece = self.1.split_to(buffer.len().min(self.1.len()));
        buffer[..piece.len()].copy_from_slice(&piece);
        Ok(piece.len())
    }
}

/// Each write is a piece.
pub(super) struct Writer(pub mpsc::Sender<Bytes>);

impl Write for Writer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let sent = self.0.blocking_send(Bytes::copy_from_slice(bytes));
        sent.map(|()| bytes.len()).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
