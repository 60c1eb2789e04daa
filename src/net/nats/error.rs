//! Why a connection failed, as a kind to act on and words to show.

use super::NatsUrl;
use super::oidc::NoToken;
use crate::net::redial::{Outcome, PATIENCE};
use crate::net::tls::TlsFault;
use crate::sys::text;
use async_nats::ConnectErrorKind as Kind;
use std::error::Error;
use std::time::Duration;

/// Ordered by how far the attempt got.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    /// A credentials or TLS file can't be used.
    Files,
    Unreachable,
    /// After a TLS handshake, with the server or with the hub in front of it.
    Dropped,
    Tls,
    AuthRejected,
}

#[derive(Debug, Clone, thiserror::Error)]
#[error("{cause}; {fix}")]
pub struct ConnectError {
    pub fault: Fault,
    pub cause: String,
    pub fix: &'static str,
}

const CHECK_SERVER: &str = "check the URL, that nats-server is running, and any firewall between";

impl From<NoToken> for ConnectError {
    fn from(lack: NoToken) -> Self {
        let (fault, cause, fix) = match lack {
            NoToken::Files(cause) => return Self::files(cause),
            NoToken::Refused(cause, fix) => (Fault::AuthRejected, cause, fix),
            NoToken::Unreachable(cause) => (
                Fault::Unreachable,
                format!("no token from the provider: {cause}"),
                "check oidc_issuer_url, that the provider is up, and oidc_ca if no public authority has certified it",
            ),
        };
        Self { fault, cause: text::escape(&text::shorten(&cause, 400)).into_owned(), fix }
    }
}

impl ConnectError {
    /// Of a dial that failed so after `span`.
    pub fn outcome(&self, span: Duration) -> Outcome {
        match self.fault {
            Fault::Unreachable if span >= PATIENCE => Outcome::Silent,
            Fault::Dropped if span >= PATIENCE => Outcome::Swamped,
            Fault::Files | Fault::Unreachable => Outcome::Unanswered,
            Fault::Dropped | Fault::Tls => Outcome::Failed,
            Fault::AuthRejected => Outcome::Rejected,
        }
    }

    pub(super) fn after_handshake(self) -> Self {
        Self { fault: self.fault.max(Fault::Dropped), ..self }
    }

    pub(super) fn files(cause: impl ToString) -> Self {
        let fix = "put a valid file there, readable by this user";
        Self { fault: Fault::Files, cause: cause.to_string(), fix }
    }

    pub(super) fn timed_out(url: &NatsUrl) -> Self {
        Self::at(url, Fault::Unreachable, "no answer from a NATS server in time", CHECK_SERVER)
    }

    pub(super) fn of_relay(url: &NatsUrl, error: &std::io::Error) -> Self {
        let fix =
            "check the URL, that `fleetctl serve` is running, and any firewall or proxy between";
        match TlsFault::find(error) {
            Some(tls) => Self::at(url, Fault::Tls, &tls.cause, tls.fix),
            None => Self::at(url, Fault::Unreachable, &text::chain(error), fix),
        }
    }

    fn at(url: &NatsUrl, fault: Fault, cause: &str, fix: &'static str) -> Self {
        // Part of the cause can be the server's own text.
        Self { fault, cause: format!("{url}: {}", text::escape(&text::shorten(cause, 300))), fix }
    }

    pub(super) fn classify(url: &NatsUrl, error: &async_nats::ConnectError) -> Self {
        if let Some(tls) = TlsFault::find(error) {
            return Self::at(url, Fault::Tls, &tls.cause, tls.fix);
        }
        let cause = error.source().map_or_else(|| error.to_string(), text::chain);
        let lapsed = ["authentication expired", "authentication revoked"];
        let rejected = lapsed.iter().any(|words| cause.to_lowercase().contains(words));
        match error.kind() {
            kind if rejected || kind == Kind::AuthorizationViolation => Self::at(
                url,
                Fault::AuthRejected,
                "the server rejected the credentials",
                "check them against the server's configuration, and that they were not revoked",
            ),
            _ if cause.to_lowercase().contains("maximum control line") => Self::at(
                url,
                Fault::AuthRejected,
                "the login is longer than the server takes",
                "make the login anew, or raise max_control_line in the server's configuration",
            ),
            Kind::TimedOut => Self::timed_out(url),
            Kind::Dns => Self::at(
                url,
                Fault::Unreachable,
                &cause,
                "check the host name and this machine's DNS settings",
            ),
            Kind::Tls if cause.contains("does not offer it") => Self::at(
                url,
                Fault::Tls,
                "the server does not offer TLS",
                "turn TLS on in the server, or use nats:// with no TLS settings",
            ),
            Kind::Tls => Self::at(url, Fault::Tls, &cause, "check the TLS settings on both sides"),
            _ => Self::at(url, Fault::Unreachable, &cause, CHECK_SERVER),
        }
    }

    /// One error for a round of attempts: every cause, with the kind of the one that got furthest.
    pub(crate) fn combine(failures: impl Iterator<Item = Self>) -> Self {
        let mut combined = Self { fault: Fault::Files, cause: String::new(), fix: CHECK_SERVER };
        let mut causes = Vec::new();
        for failure in failures {
            if failure.fault >= combined.fault {
                (combined.fault, combined.fix) = (failure.fault, failure.fix);
            }
            causes.push(failure.cause);
        }
        causes.dedup();
        combined.cause = causes.join("; ");
        combined
    }
}
