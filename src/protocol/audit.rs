//! An entry of the audit trail. The subject names its writer, and the server adds the time.

use super::command::{Command, Mode};
use super::names::{DeviceId, FleetName};
use super::signature::{HEADER, Statement};
use super::{FORMAT, is_default};
use crate::sys::text;
use async_nats::HeaderMap;
use serde::{Deserialize, Serialize};
use std::fmt::Display;

/// Of `detail`, and of `result`. With JSON's escapes, an entry still fits the stream's limit.
const MAX_TEXT_BYTES: usize = 256;

/// `writer` is a device's id, `operator.NAME`, or `hub.ID` for what the hub did about a device.
pub(crate) fn subject(fleet: &FleetName, writer: impl Display) -> String {
    format!("fleet.{fleet}.up.audit.{writer}")
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct AuditEntry {
    pub v: u32,
    /// Empty if nobody signed what was done.
    pub operator: String,
    pub action: String,
    #[serde(skip_serializing_if = "is_default")]
    pub deployment: String,
    /// With `deployment`, it tells which change to the plan is meant.
    #[serde(skip_serializing_if = "is_default")]
    pub change: u64,
    pub detail: String,
    pub result: String,
    /// A device and the hub count the entries of each of their runs from 1, so that a lost one shows.
    #[serde(skip_serializing_if = "is_default")]
    pub run: String,
    #[serde(skip_serializing_if = "is_default")]
    pub n: u64,
    /// How long it waited to be stored.
    #[serde(skip_serializing_if = "is_default")]
    pub age_ms: u64,
    /// The first few that an operator's change was for.
    #[cfg(feature = "operator")]
    #[serde(skip_serializing_if = "is_default")]
    pub devices: Vec<String>,
    #[cfg(feature = "operator")]
    #[serde(skip_serializing_if = "is_default")]
    pub device_count: usize,
    /// The signing keys that were withdrawn, each with its holder. Earlier entries are checked by them.
    #[cfg(feature = "operator")]
    #[serde(skip_serializing_if = "is_default")]
    pub withdrawn: Vec<(super::signature::PublicKey, DeviceId)>,
}

fn brief(words: &str) -> String {
    text::shorten(&text::escape(words), MAX_TEXT_BYTES).into_owned()
}

impl AuditEntry {
    pub(crate) fn new(action: &str, detail: &str) -> Self {
        Self { v: FORMAT, action: brief(action), detail: brief(detail), ..Self::default() }
    }

    pub(crate) fn by(self, operator: Option<&DeviceId>) -> Self {
        Self { operator: operator.map(ToString::to_string).unwrap_or_default(), ..self }
    }

    pub(crate) fn ending(self, result: &str) -> Self {
        Self { result: brief(result), ..self }
    }

    /// None for a command that neither changes nor reveals anything. Of `exec` it has only the
    /// program, since arguments may hold a password.
    pub(crate) fn of_command(command: &Command, mode: Option<Mode>) -> Option<Self> {
        let (action, deployment, detail) = match command {
            Command::Ping | Command::Stats | Command::Volumes(_) => return None,
            Command::Reboot => ("reboot", None, mode.map(|_| "--now".into()).unwrap_or_default()),
            Command::Logs(None, _) => ("logs", None, "the agent's".into()),
            Command::Logs(Some(pods), _) => ("logs", Some(&pods.deployment), pods.to_string()),
            Command::Recreate(pods) => ("delete pod", Some(&pods.deployment), pods.to_string()),
            Command::RemoveVolumes(name) => ("delete volumes", Some(name), String::new()),
            Command::Exec(pods, exec) if mode.is_some() => {
                let way = if mode == Some(Mode::CopyIn) { "to" } else { "from" };
                let path = exec.argv.first().map_or("", String::as_str);
                ("cp", Some(&pods.deployment), format!("{way} {pods}:{path}"))
            }
            Command::Exec(pods, exec) => {
                let program = exec.argv.first().and_then(|first| first.split([' ', '=']).next());
                ("exec", Some(&pods.deployment), format!("{} in {pods}", program.unwrap_or("")))
            }
        };
        let deployment = deployment.map(ToString::to_string).unwrap_or_default();
        Some(Self { deployment, ..Self::new(action, &detail) })
    }

    /// Its headers and its body, for `subject`.
    pub(crate) fn seal(
        &self,
        fleet: &FleetName,
        subject: &str,
        key: Option<&nkeys::KeyPair>,
    ) -> (HeaderMap, Vec<u8>) {
        let body = serde_json::to_vec(self).unwrap_or_default();
        let statement = Statement { fleet, place: subject, body: &body };
        let mut headers = HeaderMap::new();
        if let Some(Ok(signature)) = key.map(|key| statement.sign(key)) {
            headers.insert(HEADER, signature);
        }
        (headers, body)
    }
}
