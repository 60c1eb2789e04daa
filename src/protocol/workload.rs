//! How a deployment is doing on one device, as DeviceInfo tells it.

use super::is_default;
use super::names::{ContainerName, DeploymentName};
use super::spec::Port;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct WorkloadStatus {
    pub name: DeploymentName,
    /// The start of the hash of the spec that the plan asks for.
    #[serde(default, skip_serializing_if = "is_default")]
    pub spec: String,
    /// The same for the spec that runs, if that is another.
    #[serde(default, skip_serializing_if = "is_default")]
    pub running: Option<String>,
    /// Of the plan's entry that all this is about.
    #[serde(rename = "gen")]
    pub generation: u64,
    pub state: WorkloadState,
    pub verdict: Verdict,
    #[serde(default, skip_serializing_if = "is_default")]
    pub reason: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub pods: Vec<Pod>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub staged: Option<Staging>,
}

impl WorkloadStatus {
    /// Whether the wanted version has passed, and works.
    pub(crate) fn is_well(&self) -> bool {
        matches!(self.state, WorkloadState::Running | WorkloadState::Done)
            && self.verdict == Verdict::Passed
    }
}

/// A version whose images are pulled ahead of its wave.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Staging {
    pub state: WorkloadState,
    #[serde(default, skip_serializing_if = "is_default")]
    pub reason: Option<String>,
}

/// One copy of one container.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pod {
    pub name: ContainerName,
    /// From 0.
    #[serde(default, skip_serializing_if = "is_default")]
    pub replica: u32,
    pub state: PodState,
    /// Since the agent started.
    #[serde(default, skip_serializing_if = "is_default")]
    pub restarts: u32,
    /// As bound, so automatic ones have their numbers.
    #[serde(default, skip_serializing_if = "is_default")]
    pub ports: Vec<Port>,
}

/// Defines words that travel. One from a newer agent reads as `unknown`.
macro_rules! words {
    ($(#[$doc:meta])* $name:ident { $($(#[$about:meta])* $variant:ident = $text:literal,)* }) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        pub enum $name {
            $($(#[$about])* #[serde(rename = $text)] $variant,)*
            #[serde(other, rename = "unknown")]
            Unknown,
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(match self { $(Self::$variant => $text,)* Self::Unknown => "unknown" })
            }
        }
    };
}

pub(super) use words;

words!(WorkloadState {
    Running = "running",
    /// Every container is a job that has exited 0.
    Done = "done",
    /// The spec or a secret has not arrived.
    Pending = "pending",
    Pulling = "pulling",
    Starting = "starting",
    /// The images are here, and no container is to start yet.
    Staged = "staged",
    /// The new version is ready, and waits for the device's update window.
    Deferred = "deferred",
    /// Held up by something that is not the release's fault.
    Retrying = "retrying",
    /// A container is crashing or unhealthy.
    Degraded = "degraded",
    RolledBack = "rolled-back",
    Refused = "refused",
    Removing = "removing",
    Drained = "drained",
    /// The containers are ours, but what they should be is not known.
    Unmanaged = "unmanaged",
});

words!(
    /// On the version that the plan asks for.
    Verdict {
        Pending = "pending",
        Probation = "probation",
        Passed = "passed",
        Failed = "failed",
    }
);

words!(PodState {
    /// Up, and healthy if it has a check.
    Running = "running",
    /// Not started yet.
    Waiting = "waiting",
    /// Up, but has not passed its check yet.
    Starting = "starting",
    Unhealthy = "unhealthy",
    /// Crashed, and waiting to start again.
    Backoff = "backoff",
    Done = "done",
    Failed = "failed",
    Paused = "paused",
    /// By a drain.
    Stopped = "stopped",
});
