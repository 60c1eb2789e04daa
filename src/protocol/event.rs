//! Things that happened on a device. The subject names the device, and the server adds the time.

use super::device_info::first_format;
use super::names::DeploymentName;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Event {
    #[serde(default = "first_format")]
    pub v: u32,
    pub level: Level,
    /// A stable word, such as `agent-started` or a condition's code.
    pub reason: String,
    pub message: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deployment: Option<DeploymentName>,
    /// How long the event waited on the device, by its monotonic clock.
    #[serde(default)]
    pub age_ms: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Info,
    Warning,
}

impl Event {
    /// The message, after the deployment that it is about.
    pub fn text(&self) -> String {
        match &self.deployment {
            Some(name) => format!("{name}: {}", self.message),
            None => self.message.clone(),
        }
    }
}

impl Level {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Info => "info",
            Self::Warning => "warning",
        }
    }
}
