//! When a device dials again: its NATS server, its gateway, or the hub that enrols it.

use super::backoff::{Backoff, jitter};
use super::budget::Budget;
use std::time::Duration;
use tokio::time::Instant;

const USUAL: Backoff = Backoff { first: Duration::from_millis(500), cap: Duration::from_secs(30) };
/// A server that said no will say no again, so a revoked fleet must not hammer it.
const REJECTED: Backoff = Backoff { first: Duration::from_secs(2), cap: Duration::from_mins(5) };
/// Logins that a server begins and can't finish keep it too busy to finish any, until fewer come.
const SWAMPED: Backoff = Backoff { first: USUAL.cap, cap: REJECTED.cap };
/// How long a dial waits for one address: briefly where there may be nothing, and longer for a
/// server that is there, since after a restart the whole fleet is in its queue.
pub const PATIENCE: Duration = Duration::from_secs(15);
const LONG_PATIENCE: Duration = Duration::from_secs(45);
/// How long devices may take to be back once their server is: the longest usual wait, and a dial.
/// One that is metered, or that was rejected or found the server swamped, can take longer.
pub const RETURN_TIME: Duration = USUAL.cap.saturating_add(PATIENCE);
/// A connection that ends sooner counts as a failure, so a flapping link backs off too.
const STABLE_AFTER: Duration = Duration::from_secs(10);

/// On a metered link, how far apart handshakes are in the long run, and how many may come at once.
const HANDSHAKE_EVERY: Duration = Duration::from_mins(30);
const HANDSHAKE_BURST: u32 = 5;
/// The same for a dial that finds no server, which costs a few packets.
const UNANSWERED_EVERY: Duration = Duration::from_mins(2);
const UNANSWERED_BURST: u32 = 60;

/// How a dial ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    /// With a connection that was up for this long.
    Lasted(Duration),
    /// Refused, or without a route.
    Unanswered,
    /// With no sign of a server in all of [`PATIENCE`].
    Silent,
    /// In the handshake, or just after it.
    Failed,
    /// With the server's certificate seen, but no login in all of [`PATIENCE`].
    Swamped,
    Rejected,
}

impl Outcome {
    /// Of a round of failed dials: that of the server which got furthest.
    pub(crate) fn of_round(each: &[Self]) -> Self {
        let furthest = [Self::Rejected, Self::Swamped, Self::Failed, Self::Unanswered];
        furthest.into_iter().find(|outcome| each.contains(outcome)).unwrap_or(Self::Silent)
    }
}

pub struct Redial {
    failures: u32,
    rejections: u32,
    swampings: u32,
    patience: Duration,
    /// For handshakes and for unanswered dials, so that a long outage leaves some of the first.
    budgets: Option<[Budget; 2]>,
}

impl Redial {
    pub fn new(metered: bool) -> Self {
        // Half of one less, so that jitter can't change how many fit.
        let handshakes = HANDSHAKE_EVERY * HANDSHAKE_BURST - HANDSHAKE_EVERY / 2;
        let credits = [handshakes, UNANSWERED_EVERY * UNANSWERED_BURST];
        let budgets = metered.then(|| credits.map(|credit| Budget::new(credit, Instant::now())));
        Self { failures: 0, rejections: 0, swampings: 0, patience: PATIENCE, budgets }
    }

    /// How long the next dial should wait for each address.
    pub fn patience(&self) -> Duration {
        self.patience
    }

    /// How long to wait before the next dial.
    pub fn delay(&mut self, outcome: Outcome) -> Duration {
        let lasted = if let Outcome::Lasted(span) = outcome { span } else { Duration::ZERO };
        if lasted > STABLE_AFTER {
            (self.failures, self.rejections, self.swampings) = (0, 0, 0);
        }
        // A connection may have ended because its server fell silent.
        let may_be_gone = matches!(outcome, Outcome::Lasted(_) | Outcome::Silent);
        self.patience = if may_be_gone { PATIENCE } else { LONG_PATIENCE };
        let (policy, count) = match outcome {
            Outcome::Rejected => (REJECTED, &mut self.rejections),
            Outcome::Swamped => (SWAMPED, &mut self.swampings),
            _ => (USUAL, &mut self.failures),
        };
        let (usual, now) = (policy.delay(*count), Instant::now());
        *count = count.saturating_add(1);
        let Some([handshakes, unanswered]) = &mut self.budgets else { return usual };
        let shook_hands = !matches!(outcome, Outcome::Unanswered | Outcome::Silent);
        let (budget, cost) = match shook_hands {
            true => (handshakes, HANDSHAKE_EVERY),
            false => (unanswered, UNANSWERED_EVERY),
        };
        budget.spend(jitter(cost), now - lasted);
        let saving = budget.ready_at().saturating_duration_since(now);
        if saving > usual && shook_hands {
            tracing::info!(
                "the link is metered, so the next dial is in {} min",
                saving.as_secs().div_ceil(60)
            );
        }
        usual.max(saving)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The waits of a day in which every dial ends so.
    async fn day(metered: bool, outcome: Outcome) -> Vec<Duration> {
        let (mut redial, end) = (Redial::new(metered), Instant::now() + Duration::from_hours(24));
        let mut waits = Vec::new();
        while Instant::now() < end {
            if let Outcome::Lasted(span) = outcome {
                tokio::time::advance(span).await;
            }
            tokio::time::advance(*waits.push_mut(redial.delay(outcome))).await;
        }
        waits
    }

    #[test]
    fn a_silent_url_does_not_make_a_quick_failure_beside_it_count_as_a_swamped_server() {
        use Outcome::{Failed, Silent, Swamped};
        assert_eq!(Outcome::of_round(&[Silent, Failed]), Failed);
        assert_eq!(Outcome::of_round(&[Silent, Silent]), Silent);
        assert_eq!(Outcome::of_round(&[Failed, Swamped]), Swamped);
    }

    #[tokio::test(start_paused = true)]
    async fn a_rejected_device_ends_up_waiting_minutes() {
        assert!(day(false, Outcome::Rejected).await[8] >= Duration::from_secs(150));
    }

    #[tokio::test(start_paused = true)]
    async fn a_swamped_server_gets_ever_fewer_dials_until_one_lasts() {
        let mut redial = Redial::new(false);
        let waits = [(); 6].map(|()| redial.delay(Outcome::Swamped));
        assert!(waits[0] <= USUAL.cap && waits[5] >= Duration::from_secs(150), "{waits:?}");
        redial.delay(Outcome::Lasted(Duration::from_mins(1)));
        assert!(redial.delay(Outcome::Swamped) <= USUAL.cap);
    }

    #[tokio::test(start_paused = true)]
    async fn only_a_server_that_has_answered_is_waited_for_at_length() {
        let mut redial = Redial::new(false);
        assert_eq!(redial.patience(), PATIENCE);
        for (outcome, patience) in [
            (Outcome::Unanswered, LONG_PATIENCE),
            (Outcome::Silent, PATIENCE),
            (Outcome::Swamped, LONG_PATIENCE),
            (Outcome::Lasted(Duration::from_mins(1)), PATIENCE),
        ] {
            redial.delay(outcome);
            assert_eq!(redial.patience(), patience, "{outcome:?}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_metered_link_bounds_a_days_dials_however_they_end() {
        let flapping = Outcome::Lasted(Duration::from_secs(15));
        assert!(day(false, flapping).await.len() > 5000);
        for outcome in [flapping, Outcome::Failed, Outcome::Swamped, Outcome::Rejected] {
            assert!((45..=60).contains(&day(true, outcome).await.len()), "{outcome:?}");
        }
        for outcome in [Outcome::Unanswered, Outcome::Silent] {
            assert!((700..=850).contains(&day(true, outcome).await.len()), "{outcome:?}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_long_outage_leaves_a_metered_link_its_handshakes() {
        let mut redial = Redial::new(true);
        for _ in 0..200 {
            tokio::time::advance(redial.delay(Outcome::Unanswered)).await;
        }
        assert!(redial.delay(Outcome::Lasted(Duration::from_secs(20))) <= USUAL.first);
    }

    #[tokio::test(start_paused = true)]
    async fn a_metered_link_that_drops_now_and_then_is_redialled_at_once() {
        let waits = day(true, Outcome::Lasted(Duration::from_mins(40))).await;
        assert!(waits.iter().all(|wait| *wait <= USUAL.first));
    }
}
