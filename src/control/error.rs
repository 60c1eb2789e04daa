use crate::net::nats::ConnectError;
use crate::protocol::stored::Unreadable;

/// What can go wrong between the operator and NATS.
#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Connect(#[from] ConnectError),
    #[error("the connection to NATS was lost")]
    Disconnected,
    #[error("NATS did not answer in time; check the link, and in a cluster that most nodes are up")]
    Timeout,
    #[error("{0}; use credentials that are allowed that subject")]
    Denied(String),
    #[error(
        "this needs JetStream, which is off for this server or account; start nats-server with -js"
    )]
    NoJetStream,
    #[error("JetStream refused: {description} (error {code})")]
    Api { code: u64, description: String },
    #[error("NATS gave an answer that makes no sense: {0}")]
    Malformed(String),
    #[error("{0} {1}")]
    Stored(String, Unreadable),
    /// What was asked can't be done, and why.
    #[error("{0}")]
    Refused(String),
}

impl Error {
    /// Whether it says only that NATS can't be reached, or is not ready, just now.
    pub fn is_passing(&self) -> bool {
        const UNAVAILABLE: u64 = 10008;
        matches!(self, Self::Connect(_) | Self::Disconnected | Self::Timeout | Self::NoJetStream)
            || self.is_api(UNAVAILABLE)
    }

    /// Whether this is JetStream's error number `wanted`.
    pub fn is_api(&self, wanted: u64) -> bool {
        matches!(self, Self::Api { code, .. } if *code == wanted)
    }
}
