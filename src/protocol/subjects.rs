//! Every NATS subject and stream name of a fleet.

use super::names::{DeviceId, FleetName};

/// What a device reports upwards. Each kind has a subject per device and a stream.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Report {
    Info,
    Event,
}

impl Report {
    pub fn subject(self, fleet: &FleetName, device: &DeviceId) -> String {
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
pub fn inbox(device: &DeviceId) -> String {
    format!("_INBOX.{device}")
}
