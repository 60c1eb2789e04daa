//! Commands to one device. Each opens with a nonce from the device, which is good once and for a
//! few seconds of its monotonic clock. So none can be replayed or run late, whatever any clock says.

use super::is_default;
use super::names::{ContainerName, DeploymentName};
use super::stored::Blob;
use serde::{Deserialize, Serialize};
use std::fmt;
use std::str::FromStr;
use std::time::Duration;

pub const MAX_BYTES: usize = 64 * 1024;
/// The longest that a nonce lasts.
pub const MAX_WAIT: Duration = Duration::from_mins(1);
/// Either side gives a session up once the other has been silent for this long.
pub const IDLE: Duration = Duration::from_secs(30);
/// The most output that a device sends ahead of what has been read.
pub const MAX_UNREAD_BYTES: u64 = 256 * 1024;
/// The most inputs that an operator sends ahead of what has been taken.
pub const MAX_UNTAKEN_INPUTS: u64 = 4;
/// Of one input. With Base64, that is well within [`MAX_BYTES`].
#[cfg(feature = "operator")]
pub(crate) const MAX_INPUT_BYTES: usize = 32 * 1024;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "op", rename_all = "lowercase")]
pub enum Request {
    /// Asks for a nonce that lasts no longer than the operator will wait.
    Open {
        v: u32,
        within_ms: u64,
    },
    Run {
        v: u32,
        nonce: String,
        command: Command,
    },
    /// To a command that is running. Its nonce ties this to that one run.
    Feed {
        v: u32,
        nonce: String,
        feed: Feed,
    },
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Feed {
    /// Bytes of output so far.
    pub read: u64,
    /// Inputs before this feed, so that a lost one is noticed.
    #[serde(skip_serializing_if = "is_default")]
    pub given: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub input: Option<Input>,
    #[serde(skip_serializing_if = "is_default")]
    pub cancel: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Input {
    Data(Blob),
    End,
    Resize(Screen),
}

/// Rows and columns.
pub type Screen = (u16, u16);

/// `DEPLOYMENT[/CONTAINER[/REPLICA]]`. What is left out matches all.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Pods {
    pub deployment: DeploymentName,
    pub container: Option<ContainerName>,
    pub replica: Option<u32>,
}

impl Pods {
    pub(crate) fn one(
        deployment: &DeploymentName,
        container: &ContainerName,
        replica: u32,
    ) -> Self {
        Self {
            deployment: deployment.clone(),
            container: Some(container.clone()),
            replica: Some(replica),
        }
    }

    pub fn covers(&self, container: &ContainerName, replica: u32) -> bool {
        self.container.as_ref().is_none_or(|wanted| wanted == container)
            && self.replica.is_none_or(|wanted| wanted == replica)
    }
}

impl FromStr for Pods {
    type Err = String;

    fn from_str(given: &str) -> Result<Self, String> {
        let mut parts = given.splitn(3, '/');
        let (deployment, container) =
            (parts.next().unwrap_or_default().parse()?, parts.next().map(str::parse).transpose()?);
        let replica = parts.next().map(str::parse).transpose().map_err(
            |_| "write DEPLOYMENT[/CONTAINER[/REPLICA]], with a number from 0 for the replica",
        )?;
        Ok(Self { deployment, container, replica })
    }
}

impl fmt::Display for Pods {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.deployment)?;
        self.container.iter().try_for_each(|container| write!(f, "/{container}"))?;
        self.replica.iter().try_for_each(|replica| write!(f, "/{replica}"))
    }
}

impl TryFrom<String> for Pods {
    type Error = String;

    fn try_from(given: String) -> Result<Self, String> {
        given.parse()
    }
}

impl From<Pods> for String {
    fn from(pods: Pods) -> Self {
        pods.to_string()
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Command {
    Ping,
    /// Without pods, the agent's own.
    Logs(Option<Pods>, LogQuery),
    Exec(Pods, Exec),
    Recreate(Pods),
    /// Gives a JSON line of [`Usage`] for each pod.
    Stats,
    /// Gives a line with the name of each volume of a deployment that is gone.
    Volumes(DeploymentName),
    /// The same, as it removes them.
    #[serde(rename = "remove-volumes")]
    RemoveVolumes(DeploymentName),
    Reboot,
}

/// Makes another command of one that takes the same rights. It travels as `mode` in a `run` of format
/// [`Mode::FORMAT`], which an agent that would ignore the word refuses.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Mode {
    /// Of `logs`: the last lines of the container that died last.
    Previous,
    /// Of `exec`: its input is a tar for the path `argv[0]`, whose one top entry is `argv[1]`.
    CopyIn,
    /// Of `exec`: its output is a tar of the path `argv[0]`.
    CopyOut,
    /// Of `reboot`: no update lock holds it.
    Now,
}

impl Mode {
    pub(crate) const FORMAT: u32 = 2;
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct LogQuery {
    pub follow: bool,
    pub tail: Option<u32>,
    /// Before now, by the clock that stamped the lines.
    pub since_s: Option<u32>,
    pub timestamps: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Exec {
    pub argv: Vec<String>,
    pub stdin: bool,
    pub tty: Option<Screen>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    pub pod: Pods,
    /// Thousandths of a core.
    pub cpu_milli: u32,
    pub memory_bytes: u64,
    pub pids: u32,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Reply {
    Nonce(String),
    Pong {
        agent_version: String,
        /// Whose key signed the command, on a device that checks.
        signer: Option<String>,
    },
    Refused(String),
    Frame(Frame),
}

/// A running command's next message. One with nothing in it says that the device is still there.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Frame {
    /// From 0. NATS may drop a message, and a reader must know.
    pub seq: u64,
    /// Inputs so far.
    #[serde(skip_serializing_if = "is_default")]
    pub taken: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub pieces: Vec<Piece>,
    #[serde(skip_serializing_if = "is_default")]
    pub end: Option<End>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Piece {
    /// `CONTAINER/REPLICA`, for a log.
    #[serde(skip_serializing_if = "is_default")]
    pub pod: String,
    #[serde(skip_serializing_if = "is_default")]
    pub stderr: bool,
    pub data: Blob,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum End {
    Exit(i32),
    Error(String),
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::mangle;

    #[test]
    fn whatever_parses_reads_back_the_same() {
        mangle::check_round_trip::<Pods>(&["shop", "shop/web/2"]);
    }
}
