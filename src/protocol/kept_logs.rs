//! The messages in which a device sends the logs of a deployment with `keep_logs`.
//!
//! A message is lines of text. The first is `1 POD SERIES`, and each other is `NUMBER MILLIS TEXT`.
//! The lines of a series are numbered from 1, so a reader passes over those that were sent twice, and
//! counts those that were dropped. A line without the space and the text was the last to be dropped.

use super::names::FleetName;
use std::fmt::Display;

pub(crate) const MAX_BYTES: usize = 4096;

/// One for each device, so that the stream's limit for a subject is one for a device.
pub(crate) fn subject(fleet: &FleetName, device: impl Display) -> String {
    format!("fleet.{fleet}.up.log.{device}")
}

#[cfg(feature = "operator")]
pub(crate) fn stream(fleet: &FleetName) -> String {
    format!("FLEET_LOGS_{fleet}")
}
