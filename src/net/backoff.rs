//! How long to wait before trying again. Arithmetic only: callers own the timers.

use std::time::Duration;

/// Delays that double from `first` up to `cap`.
#[derive(Debug, Clone, Copy)]
pub struct Backoff {
    pub first: Duration,
    pub cap: Duration,
}

impl Backoff {
    /// The longest wait after `failures` earlier failures in a row.
    pub fn ceiling(self, failures: u32) -> Duration {
        self.first.saturating_mul(2u32.saturating_pow(failures)).min(self.cap)
    }

    /// A wait in the upper half of the ceiling, so that devices cut off together return apart.
    pub fn delay(self, failures: u32) -> Duration {
        self.ceiling(failures).mul_f64(0.5 + fastrand::f64() / 2.0)
    }
}

/// `period`, give or take a tenth.
pub fn jitter(period: Duration) -> Duration {
    period.mul_f64(0.9 + fastrand::f64() / 5.0)
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    const POLICY: Backoff =
        Backoff { first: Duration::from_millis(500), cap: Duration::from_secs(30) };

    #[test]
    fn ceilings_double_up_to_the_cap() {
        let seconds = [0, 1, 2, 5, 6, u32::MAX].map(|n| POLICY.ceiling(n).as_secs_f64());
        assert_eq!(seconds, [0.5, 1.0, 2.0, 16.0, 30.0, 30.0]);
    }

    #[test]
    fn waits_are_spread() {
        let waits: std::collections::BTreeSet<_> = (0..50).map(|_| POLICY.delay(9)).collect();
        assert!(waits.len() > 40);
    }

    proptest! {
        #[test]
        fn a_wait_is_in_the_upper_half_of_its_ceiling(failures in 0u32..200) {
            let ceiling = POLICY.ceiling(failures);
            prop_assert!((ceiling / 2..=ceiling).contains(&POLICY.delay(failures)));
        }
    }
}
