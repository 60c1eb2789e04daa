//! Keeps a NATS connection up for ever, and says why when there is none.

use super::{LiveConfig, Status};
use crate::config::{Config, Stamp};
use crate::net::expiry;
use crate::net::nats::{ConnectError, Credentials, Dial, Fault, Notice, Session};
use crate::net::redial::{Outcome, PATIENCE, Redial};
use crate::protocol::audit;
use crate::protocol::condition::Code;
use crate::protocol::delta;
use crate::protocol::event::Level;
use crate::protocol::subjects::{self, Report};
use crate::sys::task::until;
use async_nats::Client;
use std::convert::Infallible;
use std::time::Duration;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};

/// The longest between pings, which also keep a NAT's mapping alive.
const PING_EVERY: Duration = Duration::from_mins(1);
/// A server pings every two minutes by default, and whatever it sends puts off the device's own.
const METERED_PING_EVERY: Duration = Duration::from_mins(4);

/// The client, while there is a connection. Each connection has a new one, so nothing that was
/// queued for an old connection is ever sent.
pub(super) type Connection = watch::Receiver<Option<Client>>;

pub(super) fn dial(config: &Config) -> Dial {
    let longest = if config.metered { METERED_PING_EVERY } else { PING_EVERY };
    Dial {
        name: format!("{}{}", subjects::AGENT_NAME, config.device_id),
        inbox_prefix: subjects::inbox(&config.device_id),
        timeout: PATIENCE,
        ping_interval: config.heartbeat_interval.clamp(Duration::from_secs(1), longest),
        backlog: 64,
    }
}

pub(super) async fn keep_up(
    mut live: LiveConfig,
    status: Status,
    online: watch::Sender<Option<Client>>,
) -> Infallible {
    loop {
        let config = live.borrow_and_update().clone();
        let link = Link { config: &config, status: &status, online: &online };
        tokio::select! {
            never = link.reconnect_for_ever() => match never {},
            () = other_settings(&mut live, &config) => link.go_offline(),
            () = status.must_redial() => link.go_offline(),
        }
    }
}

async fn other_settings(live: &mut LiveConfig, old: &Config) {
    let differs = |new: &std::sync::Arc<Config>| {
        new.nats != old.nats
            || (new.heartbeat_interval, new.metered) != (old.heartbeat_interval, old.metered)
    };
    if live.wait_for(differs).await.is_err() {
        std::future::pending().await
    }
}

struct Link<'a> {
    config: &'a Config,
    status: &'a Status,
    online: &'a watch::Sender<Option<Client>>,
}

impl Link<'_> {
    async fn reconnect_for_ever(&self) -> Infallible {
        let mut redial = Redial::new(self.config.metered);
        // How the dial of each URL ended in the last round.
        let mut last = Vec::new();
        let files: Vec<_> = self.config.nats.files().collect();
        loop {
            let (stamp, tls) = (Stamp::of(&files), &self.config.nats.tls);
            self.status.set_expiries(&[
                ("nats-ca", tls.ca.as_deref().and_then(expiry::of_authorities)),
                ("nats-client", tls.cert.as_deref().and_then(expiry::of_chain)),
            ]);
            // One server's answer must not make the wait for a silent one long.
            let patience = |index| {
                if last.get(index) == Some(&Outcome::Silent) { PATIENCE } else { redial.patience() }
            };
            let tried = self.config.nats.try_each(&dial(self.config), &patience).await;
            last.clear();
            let outcome = match tried {
                Ok(mut session) => {
                    let started = Instant::now();
                    while let Some(next) = self.hold(session).await {
                        session = next;
                    }
                    Outcome::Lasted(started.elapsed())
                }
                Err(failures) => {
                    self.status.counters().connect_failures.inc();
                    last.extend(failures.iter().map(|(_, outcome)| *outcome));
                    self.report(Some(&ConnectError::combine(
                        failures.into_iter().map(|(error, _)| error),
                    )));
                    Outcome::of_round(&last)
                }
            };
            let delay = redial.delay(outcome);
            tracing::debug!("next NATS attempt in {delay:.1?}");
            tokio::select! {
                () = sleep(delay) => {}
                () = stamp.outdated(&files) => redial = Redial::new(self.config.metered),
            }
        }
    }

    /// The server ends a connection along with its token, so the next is made while it lasts. With
    /// any other login this never resolves.
    async fn successor(&self) -> Session {
        let Credentials::Oidc(oidc) = &self.config.nats.credentials else {
            return std::future::pending().await;
        };
        until(oidc.renew_at()).await;
        let (mut redial, mut told) = (Redial::new(self.config.metered), String::new());
        loop {
            let began = Instant::now();
            let renewed = async {
                oidc.renew().await?;
                self.config.nats.connect(&dial(self.config)).await
            };
            let error = match renewed.await {
                Ok(session) => return session,
                Err(error) => error,
            };
            if told != error.cause {
                self.status.event(Level::Warning, "token-not-renewed", error.to_string());
                told.clone_from(&error.cause);
            }
            sleep(redial.delay(error.outcome(began.elapsed()))).await;
        }
    }

    /// Offers the connection to the other parts until it ends, or until there is one to follow it.
    async fn hold(&self, mut session: Session) -> Option<Session> {
        tracing::info!("connected to {}", session.url);
        self.status.counters().connects.inc();
        self.report(None);
        self.status.set_expiries(&[("nats-server", session.expires)]);
        self.status.set_server(Some(session.url.to_string()));
        self.status.set_notices_denied(false);
        self.online.send_replace(Some(session.client.clone()));

        // The server never confirms a publish, so a refusal is over when it stops being repeated.
        let heartbeats = Report::Info.subject(&self.config.fleet, &self.config.device_id);
        let patience = self.config.heartbeat_interval * 2 + Duration::from_secs(1);
        let mut denied_until = None;
        let mut successor = Box::pin(self.successor());
        loop {
            tokio::select! {
                next = &mut successor => return Some(next),
                notice = session.notice() => match notice {
                    Notice::Ended => break,
                    Notice::Denied(words) if words.contains(&format!("\"{heartbeats}\"")) => {
                        denied_until = Some(Instant::now() + patience);
                        self.status.set(Code::NatsPermissionDenied, Some(denial(&words)));
                    }
                    Notice::Denied(words) => self.note_other_denial(&words),
                },
                () = sleep_until(denied_until.unwrap_or_else(Instant::now)), if denied_until.is_some() => {
                    denied_until = None;
                    self.status.set(Code::NatsPermissionDenied, None);
                }
            }
        }
        let lost = format!("{}: the connection was lost; reconnecting", session.url);
        self.status.set(Code::NatsUnreachable, Some(lost));
        self.go_offline();
        None
    }

    /// Keeps the first: reporting each one would publish an event, which may be refused in turn.
    fn note_other_denial(&self, words: &str) {
        // A fleet from version 0.1 lacks these rights until `init` is run again, and works without them.
        if words.contains(&delta::notices(&self.config.fleet)) {
            self.status.set_notices_denied(true);
        } else if words.contains(&audit::subject(&self.config.fleet, &self.config.device_id)) {
            tracing::debug!("{words}");
        } else if !self.status.state().conditions.contains_key(&Code::NatsPermissionLimited) {
            self.status.set(Code::NatsPermissionLimited, Some(denial(words)));
        }
    }

    fn go_offline(&self) {
        self.online.send_replace(None);
        self.status.set_server(None);
        self.status.set(Code::NatsPermissionDenied, None);
        self.status.set(Code::NatsPermissionLimited, None);
    }

    /// Raises the one condition that explains `error`, and clears the others.
    fn report(&self, error: Option<&ConnectError>) {
        let current = error.map(|error| match error.fault {
            Fault::Files => Code::CredentialsUnreadable,
            Fault::Unreachable | Fault::Dropped => Code::NatsUnreachable,
            Fault::Tls => Code::NatsTlsFailed,
            Fault::AuthRejected => Code::NatsAuthRejected,
        });
        for code in [
            Code::CredentialsUnreadable,
            Code::NatsUnreachable,
            Code::NatsTlsFailed,
            Code::NatsAuthRejected,
        ] {
            self.status.set(code, error.filter(|_| current == Some(code)).map(ToString::to_string));
        }
    }
}

fn denial(words: &str) -> String {
    format!("{words}; allow that subject for this user on the server")
}
