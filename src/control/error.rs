//! What can go wrong on the operator's side.

use crate::net::nats::{ConnectError, Fault};
use crate::protocol::names::{DeploymentName, DeviceId, FleetName};
use crate::protocol::stored::Unreadable;
use crate::sys::text;
use std::fmt;

/// JetStream's error numbers.
pub(crate) mod code {
    const NO_PEERS: u64 = 10005;
    pub(crate) const UNAVAILABLE: u64 = 10008;
    pub(crate) const NO_MESSAGE: u64 = 10037;
    pub(crate) const NO_ROOM_FOR_STREAM: u64 = 10047;
    pub(crate) const TOO_LARGE: u64 = 10054;
    pub(crate) const NAME_IN_USE: u64 = 10058;
    pub(crate) const STREAM_NOT_FOUND: u64 = 10059;
    pub(crate) const SUBJECTS_OVERLAP: u64 = 10065;
    pub(crate) const STORE_FAILED: u64 = 10077;
    pub(crate) const NEEDS_MAX_BYTES: u64 = 10113;
    pub(crate) const NOT_ENABLED: [u64; 2] = [10039, 10076];
    /// The key has changed since it was read. Newer servers have a second number for it.
    pub(crate) const CHANGED: [u64; 2] = [10071, 10164];
    pub(super) const LEADERLESS: [u64; 3] = [UNAVAILABLE, 10009, 10118];
    /// Of the account, of the server, and of the server for a new stream.
    const NO_STORAGE: [u64; 3] = [10002, 10023, NO_ROOM_FOR_STREAM];

    pub(super) fn is_no_storage(code: u64, description: &str) -> bool {
        NO_STORAGE.contains(&code) || description.contains("insufficient storage")
    }

    /// Only these words tell a full stream from a failing disk.
    pub(crate) const FULL: &str = "maximum bytes exceeded";

    pub(super) fn explain(code: u64, description: &str) -> String {
        let advice = match code {
            STORE_FAILED if description.contains(FULL) => {
                return "the fleet's bucket is full; `fleetctl gc` frees what it can and lists the rest, and deleting a deployment or a secret always works".into();
            }
            _ if code == TOO_LARGE || CHANGED.contains(&code) => return description.into(),
            _ if LEADERLESS.contains(&code) => {
                "; check that most of the cluster's nodes are up and reach each other"
            }
            _ if is_no_storage(code, description) => {
                "; a fleet reserves at least 512 MiB of the server's store, and needs room for heartbeats beside that, so free its disk or raise `max_file_store` in its `jetstream` block"
            }
            NO_PEERS => {
                "; a new stream needs every node of the cluster, so check that all are up, and if they run nats-server 2.10, restart them one by one"
            }
            _ => "",
        };
        format!("JetStream refused: {description} (error {code}){advice}")
    }
}

/// What can go wrong between the operator and NATS.
#[derive(Debug, Clone, thiserror::Error)]
pub enum StoreError {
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
    #[error("{}", code::explain(*code, description))]
    Api { code: u64, description: String },
    #[error("NATS gave an answer that makes no sense: {0}")]
    Malformed(String),
    #[error("{0} {1}")]
    Stored(String, Unreadable),
    /// The credentials or the signing key don't allow what was asked.
    #[error("{0}")]
    Refused(String),
}

impl StoreError {
    /// Whether it says only that NATS can't be reached, or is not ready, just now.
    pub fn is_passing(&self) -> bool {
        matches!(self, Self::Connect(_) | Self::Disconnected | Self::Timeout | Self::NoJetStream)
            || code::LEADERLESS.iter().any(|code| self.is_api(*code))
    }

    pub(crate) fn full() -> Self {
        Self::Api { code: code::STORE_FAILED, description: code::FULL.into() }
    }

    /// Whether the bucket is full.
    pub(crate) fn is_full(&self) -> bool {
        matches!(self, Self::Api { code: code::STORE_FAILED, description } if description.contains(code::FULL))
    }

    /// Whether the server or the account is.
    pub(crate) fn is_out_of_storage(&self) -> bool {
        matches!(self, Self::Api { code, description } if code::is_no_storage(*code, description))
    }

    pub(crate) fn is_lost_race(&self) -> bool {
        code::CHANGED.iter().any(|code| self.is_api(*code))
    }

    /// Trying again would not help.
    pub(crate) fn is_rejected_login(&self) -> bool {
        matches!(self, Self::Connect(ConnectError { fault: Fault::AuthRejected, .. }))
    }

    fn kind(&self) -> ErrorKind {
        match self {
            Self::Denied(_) | Self::Refused(_) => ErrorKind::Forbidden,
            _ if self.is_rejected_login() => ErrorKind::Forbidden,
            Self::Connect(ConnectError { fault: Fault::Files, .. }) => ErrorKind::Invalid,
            Self::Stored(..) | Self::Api { code: code::TOO_LARGE, .. } => ErrorKind::Failed,
            _ if self.is_lost_race() => ErrorKind::Conflict,
            _ => ErrorKind::Unavailable,
        }
    }

    /// Whether this is JetStream's error number `wanted`.
    pub fn is_api(&self, wanted: u64) -> bool {
        matches!(self, Self::Api { code, .. } if *code == wanted)
    }
}

/// Why an operation failed, in terms that a program can act on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The request is wrong, and will stay so.
    Invalid,
    /// The fleet's state doesn't allow it now, or someone else's change came first.
    Conflict,
    /// It names a device, deployment, secret or version that the fleet doesn't have.
    NotFound,
    /// The credentials or the signing key don't allow it.
    Forbidden,
    /// NATS, a registry or a device can't be reached, or can't serve just now.
    Unavailable,
    /// A device failed, or a stored value is damaged. Someone must look.
    Failed,
    /// What was waited for did not happen in time.
    TimedOut,
    /// The caller declined it, or stopped it.
    Cancelled,
}

impl ErrorKind {
    /// Whether the same request may succeed later.
    pub fn is_retryable(self) -> bool {
        matches!(self, Self::Conflict | Self::Unavailable | Self::TimedOut)
    }

    pub(crate) fn because(self, cause: impl fmt::Display) -> OpError {
        self.caused_by(anyhow::Error::msg(cause.to_string()))
    }

    pub(crate) fn caused_by(self, cause: impl Into<anyhow::Error>) -> OpError {
        OpError { kind: self, cause: cause.into(), remedy: None }
    }
}

/// The next step after an error. Each front has its own words for it, such as a flag's name.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Remedy {
    /// Of this deployment's rollout, or else of the agent's upgrade.
    ResumeOrSupersede(Option<DeploymentName>),
    SeeRolloutStatus(Option<DeploymentName>),
    ReleaseStaged,
    FinishOrUndo(DeploymentName),
    ChooseOtherWaves,
    ApplySuperseding,
    SeeHistory(DeploymentName),
    NameRevision(DeploymentName),
    DeleteDeploymentFirst(DeploymentName),
    ListDeployments,
    ListDevices,
    /// The ids may be of devices that are still to come.
    TakeNewDevices,
    ListSecrets,
    ListTokens,
    ListKeys,
    SeeGc,
    ExtendToken,
    SendUpgrade,
    UseFleet(FleetName),
    InitFirst,
    InitAgain,
    ReadFolders,
    /// The deployment, and its owner to be.
    HandOver(DeploymentName, String),
    RunWhereInitRan,
    NameContext,
    GiveFolder,
    GiveNatsUrl,
    GiveDeviceId,
    GiveOtherDeviceId,
    Reconfigure(DeviceId),
    ReadDiagnosis,
    WithdrawKey(DeviceId),
    RevokeAgain(DeviceId),
}

/// The failure of an operation.
#[derive(Debug)]
pub struct OpError {
    kind: ErrorKind,
    cause: anyhow::Error,
    remedy: Option<Remedy>,
}

pub(crate) type OpResult<T> = Result<T, OpError>;

impl OpError {
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub(crate) fn remedy(&self) -> Option<&Remedy> {
        self.remedy.as_ref()
    }

    pub(crate) fn with(self, remedy: Remedy) -> Self {
        Self { remedy: Some(remedy), ..self }
    }

    /// Puts `words` before the message.
    pub(crate) fn context(self, words: impl fmt::Display) -> Self {
        Self { cause: self.cause.context(words.to_string()), ..self }
    }

    pub(crate) fn into_cause(self) -> anyhow::Error {
        self.cause
    }

    pub(crate) fn cause(&self) -> &anyhow::Error {
        &self.cause
    }

    pub(crate) fn store_error(&self) -> Option<&StoreError> {
        self.cause.downcast_ref()
    }
}

impl fmt::Display for OpError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&text::chain(self.cause.as_ref()))
    }
}

/// Its message has all its causes, so it names no source.
impl std::error::Error for OpError {}

impl From<StoreError> for OpError {
    fn from(error: StoreError) -> Self {
        error.kind().caused_by(error)
    }
}

/// The code that reads files and keys has untyped errors. Unless one wraps a typed error, the input
/// is at fault.
impl From<anyhow::Error> for OpError {
    fn from(error: anyhow::Error) -> Self {
        let kind =
            error.downcast_ref().map(StoreError::kind).or(error.downcast_ref().map(Self::kind));
        kind.unwrap_or(ErrorKind::Invalid).caused_by(error)
    }
}

impl From<OpError> for StoreError {
    fn from(error: OpError) -> Self {
        error.store_error().cloned().unwrap_or_else(|| Self::Refused(error.to_string()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stream_that_finds_no_peers_names_the_nodes_or_else_their_disks() {
        let advice =
            |cause| code::explain(10005, &format!("no suitable peers for placement{cause}"));
        assert!(advice("").contains("restart them one by one"));
        assert!(advice(", insufficient storage").contains("max_file_store"));
    }

    #[test]
    fn an_outage_is_worth_retrying_however_it_is_wrapped_and_a_refusal_is_not() {
        let wrapped = anyhow::Error::from(StoreError::Timeout).context("can't revoke");
        let error = OpError::from(wrapped).context("restored");
        assert_eq!(error.kind(), ErrorKind::Unavailable);
        assert!(error.to_string().starts_with("restored: can't revoke: NATS did not answer"));
        assert_eq!(error.to_string(), format!("{:#}", anyhow::Error::from(error)));
        for refusal in [StoreError::Denied("no".into()), StoreError::Refused("no".into())] {
            assert_eq!(OpError::from(refusal).kind(), ErrorKind::Forbidden);
        }
        assert!(!OpError::from(anyhow::anyhow!("no such file")).kind().is_retryable());
    }
}
