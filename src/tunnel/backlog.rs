//! A budget for bytes that have arrived for readers who are behind. HTTP/2's windows would let each
//! of them hold megabytes.
//!
//! Past the budget, slow readers get smaller windows and stalled ones are dropped. A window that
//! has been granted can't be taken back, so there is a ceiling too, past which one goes regardless.

use super::wire::{CONNECTION_WINDOW, STREAM_WINDOW};
use crate::sys::task::lock;
use std::collections::BTreeMap;
use std::sync::Mutex;
use std::task::Waker;
use std::time::Duration;
use tokio::time::Instant;

const CEILING_IN_BUDGETS: usize = 4;
/// The kernel's own buffer hides a slow reader's progress for many seconds.
const STALLED_AFTER: Duration = Duration::from_secs(30);
/// This leaves a window of 256 KiB, good for 20 Mbit/s at 100 ms.
const SHRINK_BY: usize = STREAM_WINDOW as usize - 256 * 1024;
/// What a stream keeps back is missing from its connection's window too, which must never run out.
const MAX_SHRUNK: usize = CONNECTION_WINDOW as usize / 4 / SHRINK_BY;

pub(super) struct Backlog {
    budget: usize,
    state: Mutex<State>,
}

/// A stream's last progress, and a number to tell it from others.
type Turn = (Instant, u64);

#[derive(Default)]
struct State {
    total: usize,
    turns: u64,
    shrunk: usize,
    behind: BTreeMap<Turn, (usize, Waker)>,
}

/// One stream's part in the backlog.
pub(super) struct Claim<'a> {
    backlog: &'a Backlog,
    turn: Option<Turn>,
    /// How much of its window is yet to be kept back, once it has been behind with the budget spent.
    shrinking: Option<usize>,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Evicted;

impl Backlog {
    pub(super) fn new(budget: usize) -> Self {
        Self { budget, state: Mutex::default() }
    }

    pub(super) fn claim(&self) -> Claim<'_> {
        Claim { backlog: self, turn: None, shrinking: None }
    }

    #[cfg(feature = "operator")]
    pub(super) fn bytes(&self) -> usize {
        lock(&self.state).total
    }
}

impl Claim<'_> {
    /// How much of what was just written the sender may send anew.
    pub(super) fn releasable(&mut self, written: usize) -> usize {
        let Some(left) = &mut self.shrinking else { return written };
        let kept = written.min(*left);
        *left -= kept;
        written - kept
    }

    /// Says how much this stream holds now. `waker` is woken if it is evicted.
    pub(super) fn hold(
        &mut self,
        bytes: usize,
        progressed: bool,
        waker: &Waker,
    ) -> Result<(), Evicted> {
        if bytes == 0 && self.turn.is_none() {
            return Ok(());
        }
        let (mut state, budget, now) =
            (lock(&self.backlog.state), self.backlog.budget, Instant::now());
        if let Some(turn) = self.turn {
            state.total -= state.behind.remove(&turn).ok_or(Evicted)?.0;
        }
        state.turns += 1;
        self.turn =
            (bytes > 0).then(|| self.turn.filter(|_| !progressed).unwrap_or((now, state.turns)));
        state.behind.extend(self.turn.map(|turn| (turn, (bytes, waker.clone()))));
        state.total += bytes;
        if state.total > budget && self.shrinking.is_none() && state.shrunk < MAX_SHRUNK {
            state.shrunk += 1;
            self.shrinking = Some(SHRINK_BY);
        }
        let State { total, behind, .. } = &mut *state;
        while let Some(longest) = behind.first_entry()
            && *total
                > budget
                    * if now - longest.key().0 > STALLED_AFTER { 1 } else { CEILING_IN_BUDGETS }
        {
            let (bytes, waker) = longest.remove();
            *total -= bytes;
            waker.wake();
        }
        Ok(())
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        let _ = self.hold(0, false, Waker::noop());
        if self.shrinking.is_some() {
            lock(&self.backlog.state).shrunk -= 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn past_the_budget_only_the_stalled_go_and_past_the_ceiling_the_longest_behind() {
        let (backlog, waker) = (Backlog::new(100), Waker::noop());
        let [mut slow, mut stalled, mut new] = [(); 3].map(|()| backlog.claim());
        slow.hold(90, false, waker).unwrap();
        assert_eq!(slow.releasable(10), 10);
        stalled.hold(90, false, waker).unwrap();
        tokio::time::advance(STALLED_AFTER).await;
        slow.hold(80, true, waker).unwrap();
        assert_eq!(slow.releasable(SHRINK_BY + 10), 10);
        stalled.hold(90, false, waker).unwrap();

        tokio::time::advance(STALLED_AFTER / 2).await;
        new.hold(300, false, waker).unwrap();
        assert_eq!(
            (stalled.hold(90, false, waker), slow.hold(80, false, waker)),
            (Err(Evicted), Ok(()))
        );
        new.hold(330, false, waker).unwrap();
        assert_eq!(slow.hold(80, false, waker), Err(Evicted));
        drop((slow, stalled, new));
        let state = lock(&backlog.state);
        assert_eq!((state.total, state.shrunk), (0, 0));
    }
}
