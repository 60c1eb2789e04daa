//! The device's end: keeps a connection to the gateway up for ever.

pub mod renewal;
mod session;
mod targets;

pub use targets::{Target, Targets};

use super::dial::{self, DialError, Fault};
use super::{Traffic, wire};
use crate::config::Stamp;
use crate::config::tunnel::{Access, Keys};
use crate::net::backoff::jitter;
use crate::net::certificate;
use crate::net::redial::{Outcome, Redial};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use renewal::Identity;
use session::stopped;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, SystemTime};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

const RENEWAL_CHECK: Duration = Duration::from_hours(24);

#[derive(Debug, Default)]
pub struct Meters {
    pub connects: Counter,
    pub connect_failures: Counter,
    pub streams: Counter,
    pub refused: Counter,
    pub open: Gauge,
    pub traffic: Traffic,
}

/// What a client has to tell.
pub enum News<'a> {
    /// These are its keys now.
    Keys(&'a Keys),
    /// With the end of the gateway's certificate.
    Up(&'a Keys, Option<SystemTime>),
    Down(&'a DialError),
}

pub struct Client {
    pub access: Access,
    pub ping_interval: Duration,
    pub metered: bool,
    pub targets: watch::Receiver<Targets>,
    pub meters: Arc<Meters>,
}

async fn keep_fresh(
    identity: &mut Identity<'_>,
    mut keys: Keys,
    tell: &impl Fn(News<'_>),
) -> Infallible {
    loop {
        if renewal::is_due(&keys, SystemTime::now()) {
            match identity.renew(&keys).await {
                Ok(renewed) => keys = renewed,
                // If it stays so, `certificate-expiring` says it in time.
                Err(error) => tracing::debug!("can't renew the certificate: {error}"),
            }
            tell(News::Keys(&keys));
        }
        sleep(jitter(RENEWAL_CHECK)).await;
    }
}

impl Client {
    async fn enter(
        &self,
        identity: &mut Identity<'_>,
        tell: &impl Fn(News<'_>),
        patience: Duration,
    ) -> Result<(dial::Link, Keys), DialError> {
        let (url, mut keys) = (&self.access.url, identity.load()?);
        tell(News::Keys(&keys));
        let link = match dial::enter(url, &keys, wire::DEVICE, patience).await {
            Err(error) if error.fault == Fault::Expired => {
                keys = identity.renew(&keys).await.map_err(|refusal| DialError {
                    cause: format!("{}, and renewing it failed: {}", error.cause, refusal.cause),
                    fix: error.fix,
                    fault: if refusal.fault == Fault::Rejected {
                        Fault::Rejected
                    } else {
                        error.fault
                    },
                })?;
                tell(News::Keys(&keys));
                dial::enter(url, &keys, wire::DEVICE, patience).await?
            }
            entered => entered?,
        };
        let gateway = link
            .get_ref()
            .1
            .peer_certificates()
            .and_then(|chain| certificate::not_after(chain.first()?));
        tell(News::Up(&keys, gateway));
        Ok((link, keys))
    }

    /// Runs until `stop` is true and the visitors have finished.
    pub async fn run(&self, tell: impl Fn(News<'_>), mut stop: watch::Receiver<bool>) {
        let (url, files) = (&self.access.url, self.access.files().collect::<Vec<_>>());
        let (mut redial, mut identity) = (Redial::new(self.metered), Identity::new(&self.access));
        loop {
            let stamp = Stamp::of(&files);
            let dialled = Instant::now();
            let entering = self.enter(&mut identity, &tell, redial.patience());
            let entered = tokio::select! {
                entered = Box::pin(entering) => entered,
                () = stopped(&mut stop) => return,
            };
            let (outcome, error) = match entered {
                Ok((link, keys)) => {
                    self.meters.connects.inc();
                    let (since, serving) =
                        (Instant::now(), Box::pin(session::serve(link, self, stop.clone())));
                    let cause = tokio::select! {
                        cause = serving => cause,
                        never = Box::pin(keep_fresh(&mut identity, keys, &tell)) => match never {},
                    };
                    let error =
                        DialError { fix: "reconnecting", ..DialError::unreachable(url, cause) };
                    (Outcome::Lasted(since.elapsed()), error)
                }
                Err(error) => {
                    self.meters.connect_failures.inc();
                    (error.outcome_after(dialled.elapsed()), error)
                }
            };
            if *stop.borrow() {
                return;
            }
            tell(News::Down(&error));
            tokio::select! {
                () = sleep(redial.delay(outcome)) => {}
                () = stamp.outdated(&files) => redial = Redial::new(self.metered),
                () = stopped(&mut stop) => return,
            }
        }
    }
}
