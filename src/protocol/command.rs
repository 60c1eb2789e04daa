//! Commands to one device. Each opens with a nonce from the device, which is good once and for a
//! few seconds of its monotonic clock. So none can be replayed or run late, whatever any clock says.

use serde::{Deserialize, Serialize};
use std::time::Duration;

pub const MAX_BYTES: usize = 64 * 1024;
/// The longest that a nonce lasts.
pub const MAX_WAIT: Duration = Duration::from_mins(1);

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
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Command {
    Ping,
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
}
