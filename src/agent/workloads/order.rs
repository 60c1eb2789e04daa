//! What the plan asks of this device for one deployment.

use super::Release;
use crate::protocol::names::DeploymentName;
use crate::protocol::record::Cordon;
use crate::protocol::spec::SpecHash;
use crate::protocol::workload::WorkloadState;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::sync::Arc;

#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Orders {
    /// A deployment without an order stays as it is. A paused device has none.
    pub each: BTreeMap<DeploymentName, Order>,
    /// With its generation. None until the device's record is known.
    pub cordon: Option<(u64, Cordon)>,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Order {
    pub stamp: Stamp,
    pub command: Command,
    /// A version whose images are to be pulled ahead, or why that can't be done.
    pub stage: Option<Result<Arc<Release>, Hold>>,
}

/// What decides whether an update window holds a version.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Timing {
    /// When it was applied. Going to one that was applied earlier is a rollback.
    pub since: u64,
    pub now: bool,
    pub is_undo: bool,
}

/// The generations that an order was worked out from.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Stamp {
    pub entry: u64,
    pub record: u64,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Command {
    Run {
        release: Arc<Release>,
        attempt: u32,
        timing: Timing,
    },
    /// Whatever is here stays, if anything is.
    Keep,
    Remove,
    /// The plan wants a version that can't be run, so what runs stays.
    Hold(Hold),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Hold {
    pub spec: SpecHash,
    /// Otherwise, something is yet to arrive.
    pub refused: bool,
    pub reason: String,
}

impl Hold {
    pub(crate) fn report(&self) -> (WorkloadState, Option<String>) {
        (
            if self.refused { WorkloadState::Refused } else { WorkloadState::Pending },
            Some(self.reason.clone()),
        )
    }
}

impl Order {
    /// Whether there is work in it for a device that has nothing of the deployment.
    pub(crate) fn brings_work(&self) -> bool {
        self.stage.is_some() || !matches!(self.command, Command::Keep | Command::Remove)
    }

    /// Orders go backwards only if the device has lost its copy of the plan and the server is
    /// behind. Labels that were lost that way must not deselect the device.
    pub(crate) fn is_older_than(&self, last: Stamp) -> bool {
        let new_version = self.stamp.entry > last.entry && self.command != Command::Remove;
        self.stamp.entry < last.entry || (self.stamp.record < last.record && !new_version)
    }
}
