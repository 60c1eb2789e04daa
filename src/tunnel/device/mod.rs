//! The device's end: keeps a connection to the gateway up for ever.

mod session;
mod targets;

pub use targets::{Target, Targets};

use super::dial::{self, DialError, Fault};
use super::{Traffic, wire};
use crate::config::Stamp;
use crate::config::tunnel::{Access, Keys};
use crate::net::backoff::Backoff;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use session::stopped;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

const RETRY: Backoff = Backoff { first: Duration::from_millis(500), cap: Duration::from_secs(30) };
const RETRY_REJECTED: Backoff =
    Backoff { first: Duration::from_secs(2), cap: Duration::from_mins(5) };
/// A connection that ends sooner counts as a failure, so a flapping link backs off too.
const STABLE_AFTER: Duration = Duration::from_secs(10);

#[derive(Debug, Default)]
pub struct Meters {
    pub connects: Counter,
    pub connect_failures: Counter,
    pub streams: Counter,
    pub refused: Counter,
    pub open: Gauge,
    pub traffic: Traffic,
}

pub struct Client {
    pub access: Access,
    pub ping_interval: Duration,
    pub targets: watch::Receiver<Targets>,
    pub meters: Arc<Meters>,
}

impl Client {
    /// Runs until `stop` is true and the visitors have finished. `tell` hears of each connection
    /// made, with the keys that made it, and of each failure.
    pub async fn run(
        &self,
        tell: impl Fn(Result<&Keys, &DialError>),
        mut stop: watch::Receiver<bool>,
    ) {
        let (url, files) = (&self.access.url, self.access.files().collect::<Vec<_>>());
        let mut failures = 0u32;
        loop {
            let stamp = Stamp::of(&files);
            let entering = async {
                let keys = dial::load(&self.access)?;
                dial::enter(url, &keys, wire::DEVICE).await.inspect(|_| tell(Ok(&keys)))
            };
            let entered = tokio::select! {
                entered = Box::pin(entering) => entered,
                () = stopped(&mut stop) => return,
            };
            let error = match entered {
                Ok(link) => {
                    self.meters.connects.inc();
                    let (since, targets, meters) =
                        (Instant::now(), self.targets.clone(), self.meters.clone());
                    let cause = Box::pin(session::serve(
                        link,
                        self.ping_interval,
                        targets,
                        meters,
                        stop.clone(),
                    ))
                    .await;
                    failures *= u32::from(since.elapsed() < STABLE_AFTER);
                    DialError { fix: "reconnecting", ..DialError::unreachable(url, cause) }
                }
                Err(error) => {
                    self.meters.connect_failures.inc();
                    error
                }
            };
            if *stop.borrow() {
                return;
            }
            tell(Err(&error));
            let delay =
                if error.fault == Fault::Rejected { RETRY_REJECTED } else { RETRY }.delay(failures);
            failures = failures.saturating_add(1);
            tokio::select! {
                () = sleep(delay) => {}
                () = stamp.outdated(&files) => failures = 0,
                () = stopped(&mut stop) => return,
            }
        }
    }
}
