//! Lets a few things happen at once, and then only so often.

use std::time::Duration;
use tokio::time::Instant;

/// A token bucket whose tokens are time, kept as the moment at which it is full again.
pub struct Budget {
    credit: Duration,
    full_at: Instant,
}

impl Budget {
    /// Nothing has to wait until more than `credit` has been spent.
    pub fn new(credit: Duration, now: Instant) -> Self {
        Self { credit, full_at: now }
    }

    pub fn ready_at(&self) -> Instant {
        self.full_at.checked_sub(self.credit).unwrap_or(self.full_at)
    }

    pub fn spend(&mut self, cost: Duration, now: Instant) {
        self.full_at = self.full_at.max(now) + cost;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_seconds_of_credit_allow_three_at_once_and_then_one_a_second() {
        let (start, second) = (Instant::now(), Duration::from_secs(1));
        let (mut budget, mut now) = (Budget::new(second * 2, start), start);
        let seconds = [(); 6].map(|()| {
            now = now.max(budget.ready_at());
            budget.spend(second, now);
            (now - start).as_secs()
        });
        assert_eq!(seconds, [0, 0, 0, 1, 2, 3]);
    }
}
