//! Bytes on their way into the tunnel.

use super::wire::MAX_FRAME;
use bytes::Buf;
use std::cell::RefCell;
use std::sync::Arc;
use tokio::sync::OwnedSemaphorePermit;

/// A frame of this, sealed, just fills two of loopback's segments.
pub(super) const LARGEST: usize = MAX_FRAME as usize - 1024;
/// As many as one stream can have in hand.
const MAX_SPARES: usize = 3;

thread_local! {
    /// Freed, these go back to the kernel, and a fast stream then spends its time in page faults.
    static SPARES: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) };
}

#[derive(Default)]
pub(super) struct Chunk {
    pub bytes: Vec<u8>,
    sent: usize,
    /// Let go once `h2` has written it: its share of the connection's budget, and its stream's mark.
    pub held: Option<(Option<OwnedSemaphorePermit>, Arc<()>)>,
}

impl Chunk {
    pub(super) fn with_capacity(capacity: usize) -> Self {
        let spare = if capacity == LARGEST { SPARES.with_borrow_mut(Vec::pop) } else { None };
        spare.unwrap_or_else(|| Vec::with_capacity(capacity)).into()
    }
}

impl From<Vec<u8>> for Chunk {
    fn from(bytes: Vec<u8>) -> Self {
        Self { bytes, sent: 0, held: None }
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        if self.bytes.capacity() == LARGEST {
            self.bytes.clear();
            // This fails only while the thread is ending.
            let _ = SPARES.try_with(|spares| {
                if spares.borrow().len() < MAX_SPARES {
                    spares.borrow_mut().push(std::mem::take(&mut self.bytes));
                }
            });
        }
    }
}

impl Buf for Chunk {
    fn remaining(&self) -> usize {
        self.bytes.len() - self.sent
    }

    fn chunk(&self) -> &[u8] {
        &self.bytes[self.sent..]
    }

    fn advance(&mut self, count: usize) {
        self.sent += count;
    }
}
