//! What the plan asks of this device for one deployment.

use super::Release;
use crate::protocol::names::DeploymentName;
use crate::protocol::spec::SpecHash;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::sync::Arc;

/// A deployment without an order stays as it is.
pub type Orders = BTreeMap<DeploymentName, Order>;

#[derive(Debug, Clone, PartialEq)]
pub struct Order {
    pub stamp: Stamp,
    pub command: Command,
}

/// The generations that an order was worked out from.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    pub entry: u64,
    pub record: u64,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Command {
    Run {
        release: Arc<Release>,
        attempt: u32,
    },
    Remove,
    /// The plan wants a version that can't be run, so what runs stays.
    Hold(Hold),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Hold {
    pub spec: SpecHash,
    /// Otherwise, something is yet to arrive.
    pub refused: bool,
    pub reason: String,
}

impl Order {
    /// Orders go backwards only if the device has lost its copy of the plan and the server is
    /// behind. Labels that were lost that way must not deselect the device.
    pub fn is_older_than(&self, last: Stamp) -> bool {
        let new_version = self.stamp.entry > last.entry && self.command != Command::Remove;
        self.stamp.entry < last.entry || (self.stamp.record < last.record && !new_version)
    }
}
