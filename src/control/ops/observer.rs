//! How an operation reports its progress, and asks for consent.

use crate::config::document::Problem;
use crate::control::deployment::delivery::Shipping;
use crate::control::error::{ErrorKind, OpError, OpResult, StoreError};
use crate::control::rollout::report::RolloutReport;
use crate::control::state::settle::DeploymentProgress;
use crate::protocol::names::{DeploymentName, DeviceId};
use crate::protocol::stored::Unreadable;
use anyhow::bail;
use std::future::pending;

/// Something that happened during an operation.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// The stored plan can't be read, so the operation goes on as if it were empty.
    PlanDamaged(&'a Unreadable),
    /// The change was made, but is missing from the deployment's history.
    HistoryNotWritten(&'a StoreError),
    /// The change was made, but what it replaced is still stored.
    GcFailed(&'a StoreError),
    /// Something that the fleet stores is near its bound. It says what, and what to do.
    NearlyFull(&'a str),
    /// The change may not last, for the fault of the server's that this names.
    UnsafeServer(&'a str),
    /// Some device can't carry out the change that is about to be made. It says which, and why.
    Foreseen(&'a str),
    /// Something in a file will not work quite as its author may expect.
    Noted(&'a Problem),
    /// The deployment has this owner, whose next apply undoes the change.
    Owned(&'a DeploymentName, &'a str),
    /// A line from the program that builds an image.
    Building(&'a str),
    /// The deployment was scaled by hand, and its autoscaler will go on from there.
    AutoscalerStaysOn(&'a DeploymentName),
    /// The change is kept for a device that has never reported. With the most similar id that has.
    UnknownDevice(&'a DeviceId, Option<&'a str>),
    /// A command was not sent to these devices, since they are offline.
    SkippedOffline(&'a [DeviceId]),
    /// NATS can't be reached, and the operation is waiting for it.
    ConnectionLost(&'a StoreError),
    ConnectionBack,
    /// How far an image is on its way to the server, or into an export. It comes several times a second.
    Shipping(Shipping<'a>),
    /// How the rollouts stand. It comes several times a second.
    Rollouts(&'a [&'a RolloutReport]),
    /// How they stand when the operation stops following them.
    RolloutsLeft(&'a [&'a RolloutReport]),
    /// A rollout has got to its end.
    RolledOut(&'a RolloutReport),
    /// How a change without a rollout stands. It comes several times a second.
    Progress(&'a DeploymentProgress),
}

/// Something that a change would undo or endanger.
#[derive(Debug)]
#[non_exhaustive]
pub enum Risk {
    /// The deployment would no longer select these devices, which would remove it.
    Deselects(DeploymentName, Vec<DeviceId>),
    /// The deployment would be deleted from these devices.
    Deletes(DeploymentName, Vec<DeviceId>),
    /// This many devices have rolled the version back, and would try it again.
    Retries(DeploymentName, usize),
}

/// The caller's side of an operation. An error from it ends the operation as [`ErrorKind::Cancelled`].
///
/// `()` is an observer that ignores every event, and declines every risk.
pub trait Observer {
    fn notify(&mut self, _event: Event<'_>) -> anyhow::Result<()> {
        Ok(())
    }

    /// Asked before anything is written, and only if there are risks.
    fn approve(&mut self, risks: &[Risk]) -> anyhow::Result<()> {
        bail!("nothing was changed, since this needs approval: {risks:?}")
    }

    /// Completes when the caller wants a wait to stop. It is called anew for each pause, so it must
    /// be safe to cancel.
    fn interrupted(&mut self) -> impl Future<Output = ()> + Send {
        pending()
    }
}

impl Observer for () {}

/// For the failure of a caller's callback.
pub(super) fn cancelled(error: anyhow::Error) -> OpError {
    ErrorKind::Cancelled.caused_by(error)
}

pub(super) fn notify(observer: &mut impl Observer, event: Event<'_>) -> OpResult<()> {
    observer.notify(event).map_err(cancelled)
}

pub(super) fn approve(observer: &mut impl Observer, risks: &[Risk]) -> OpResult<()> {
    if risks.is_empty() { Ok(()) } else { observer.approve(risks).map_err(cancelled) }
}
