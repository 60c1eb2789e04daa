//! A budget for bytes that have arrived for readers who aren't reading. HTTP/2's windows would let
//! each of them hold megabytes, so past the budget the one stalled longest is dropped.

use crate::sys::task::lock;
use std::collections::BTreeMap;
use std::sync::Mutex;
use std::task::Waker;

pub struct Backlog {
    limit: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    total: usize,
    turns: u64,
    /// In the order of their last progress.
    stalled: BTreeMap<u64, (usize, Waker)>,
}

/// One stream's part in the backlog.
pub struct Claim<'a> {
    backlog: &'a Backlog,
    turn: Option<u64>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Evicted;

impl Backlog {
    pub fn new(limit: usize) -> Self {
        Self { limit, state: Mutex::default() }
    }

    pub fn claim(&self) -> Claim<'_> {
        Claim { backlog: self, turn: None }
    }

    #[cfg(feature = "operator")]
    pub fn bytes(&self) -> usize {
        lock(&self.state).total
    }
}

impl Claim<'_> {
    /// Says how much this stream holds now. `waker` is woken if another's call evicts it.
    pub fn hold(&mut self, bytes: usize, progressed: bool, waker: &Waker) -> Result<(), Evicted> {
        if bytes == 0 && self.turn.is_none() {
            return Ok(());
        }
        let mut state = lock(&self.backlog.state);
        if let Some(turn) = self.turn {
            state.total -= state.stalled.remove(&turn).ok_or(Evicted)?.0;
        }
        state.turns += 1;
        self.turn = (bytes > 0).then(|| self.turn.filter(|_| !progressed).unwrap_or(state.turns));
        state.stalled.extend(self.turn.map(|turn| (turn, (bytes, waker.clone()))));
        state.total += bytes;
        while state.total > self.backlog.limit
            && let Some((_, (bytes, waker))) = state.stalled.pop_first()
        {
            state.total -= bytes;
            waker.wake();
        }
        Ok(())
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        let _ = self.hold(0, false, Waker::noop());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn past_the_budget_the_one_without_progress_for_longest_goes() {
        let (backlog, waker) = (Backlog::new(100), Waker::noop());
        let [mut slow, mut stalled, mut new] = [(); 3].map(|()| backlog.claim());
        slow.hold(40, false, waker).unwrap();
        stalled.hold(30, false, waker).unwrap();
        slow.hold(39, true, waker).unwrap();
        stalled.hold(40, false, waker).unwrap();
        new.hold(30, false, waker).unwrap();
        assert_eq!(stalled.hold(40, false, waker), Err(Evicted));
        assert_eq!(slow.hold(39, false, waker), Ok(()));
        drop((slow, stalled, new));
        assert_eq!(lock(&backlog.state).total, 0);
    }
}
