//! Every NATS subject and stream name of a fleet.

use super::names::{DeviceId, FleetName};
use std::fmt::Display;

/// With the device's id, it is the name of an agent's connection.
pub(crate) const AGENT_NAME: &str = "fleet-agent ";
/// NATS doesn't pass on why the hub refuses a token. So `doctor` adds this and a random word to its
/// connection's name, is let in with no right but to listen to that subject, and is told there.
pub(crate) const WHY: &str = "why.";

/// What a device reports upwards. Each kind has a subject per device and a stream.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Report {
    Info,
    Event,
}

impl Report {
    pub fn subject(self, fleet: &FleetName, device: impl Display) -> String {
        format!("{}{device}", self.prefix(fleet))
    }

    /// Matches every device's subject.
    pub fn wildcard(self, fleet: &FleetName) -> String {
        format!("{}*", self.prefix(fleet))
    }

    pub fn stream(self, fleet: &FleetName) -> String {
        match self {
            Self::Info => format!("FLEET_INFO_{fleet}"),
            Self::Event => format!("FLEET_EVENTS_{fleet}"),
        }
    }

    fn prefix(self, fleet: &FleetName) -> String {
        match self {
            Self::Info => format!("fleet.{fleet}.up.info."),
            Self::Event => format!("fleet.{fleet}.up.event."),
        }
    }
}

/// The device that a report's subject names.
pub fn sender(subject: &str) -> Option<DeviceId> {
    subject.rsplit('.').next()?.parse().ok()
}

/// Asks every connected device for a heartbeat now.
pub fn roll_call(fleet: &FleetName) -> String {
    format!("fleet.{fleet}.down.rollcall")
}

/// Where answers to a device's requests go.
pub fn inbox(device: impl Display) -> String {
    format!("_INBOX.{device}")
}

/// Where one command to a device goes. `session` may be a wildcard.
pub fn command(fleet: &FleetName, device: impl Display, session: &str) -> String {
    format!("fleet.{fleet}.down.cmd.{device}.{session}")
}

/// Where the device answers a scoped operator, who may listen to no answers but their own.
pub(crate) fn scoped_reply(reply: &str, operator: impl Display) -> String {
    format!("{reply}.{operator}")
}

/// Where the device answers it.
pub fn reply(fleet: &FleetName, device: impl Display, session: &str) -> String {
    format!("fleet.{fleet}.up.reply.{device}.{session}")
}
