//! Finds what a request names, and says what was probably meant if the fleet doesn't have it.

use super::observer::{Event, Observer, notify};
use crate::control::context::Context;
use crate::control::error::{ErrorKind, OpError, OpResult, Remedy};
use crate::control::state::live::LiveFleet;
use crate::control::state::snapshot::FleetSnapshot;
use crate::control::state::view::FleetView;
use crate::control::state::watch::FleetWatch;
use crate::control::store::bucket::Bucket;
use crate::control::store::target::Target;
use crate::protocol::names::{DeploymentName, DeviceId};
use crate::protocol::plan::Slot;
use crate::protocol::selector::Selector;
use crate::sys::text;
use std::path::Path;

/// Reads the whole fleet, and tells of a damaged plan.
pub(super) async fn fleet(target: &Target, observer: &mut impl Observer) -> OpResult<LiveFleet> {
    let fleet = LiveFleet::take(target).await?;
    if let Some(cause) = &fleet.damage {
        notify(observer, Event::PlanDamaged(cause))?;
    }
    Ok(fleet)
}

/// As [`fleet`], but fails unless the fleet has the deployment.
pub(super) async fn fleet_with(
    target: &Target,
    name: &DeploymentName,
    observer: &mut impl Observer,
) -> OpResult<LiveFleet> {
    let fleet = fleet(target, observer).await?;
    require_deployment(&fleet, name)?;
    Ok(fleet)
}

/// Fails for a name that neither the plan nor any device has.
pub(super) fn require_deployment(fleet: &LiveFleet, name: &DeploymentName) -> OpResult<()> {
    let known = fleet.snapshot().deployments();
    if known.contains(name) || matches!(fleet.plan.deployments.get(name), Some(Slot::Foreign(_))) {
        return Ok(());
    }
    let meant = text::closest(name.as_str(), known.iter().map(|name| name.as_str()));
    let cause = format!("fleet {} has no deployment {name}", fleet.bucket.fleet);
    Err(not_found(cause, meant, Remedy::ListDeployments))
}

/// The error for an id that the fleet doesn't have.
pub(super) async fn unknown_device(target: &Target, id: &DeviceId) -> OpError {
    let all = FleetWatch::load(target, None).await.ok();
    let meant = all.as_ref().and_then(|all| closest_device(&all.view, id));
    not_found(format!("fleet {} has no device {id}", target.fleet), meant, Remedy::ListDevices)
}

fn not_found(cause: String, meant: Option<&str>, listing: Remedy) -> OpError {
    match meant {
        Some(meant) => ErrorKind::NotFound.because(format!("{cause}; did you mean {meant}?")),
        None => ErrorKind::NotFound.because(cause).with(listing),
    }
}

fn closest_device<'a>(view: &'a FleetView, id: &DeviceId) -> Option<&'a str> {
    text::closest(id.as_str(), view.devices().map(|device| device.info.device_id.as_str()))
}

/// A device may be set up before it first reports, so an unknown id is no error here.
pub(super) fn note_if_unknown(
    view: &FleetView,
    id: &DeviceId,
    observer: &mut impl Observer,
) -> OpResult<()> {
    match view.device(id) {
        Some(_) => Ok(()),
        None => notify(observer, Event::UnknownDevice(id, closest_device(view, id))),
    }
}

pub(super) fn no_match(selector: &Selector) -> OpError {
    ErrorKind::NotFound.because(format!("no device matches {selector}"))
}

/// The devices whose labels match, of which there must be one.
pub(super) fn matching(fleet: FleetSnapshot<'_>, selector: &Selector) -> OpResult<Vec<DeviceId>> {
    let ids: Vec<_> = fleet.matching(selector).map(|member| member.id().clone()).collect();
    if ids.is_empty() { Err(no_match(selector)) } else { Ok(ids) }
}

/// The folder that holds the fleet's authority.
pub(super) async fn authority(context: &Context) -> OpResult<&Path> {
    if context.target.is_read_only() {
        Bucket::open(&context.target).await?.require_writer()?;
    }
    let missing = || {
        ErrorKind::Forbidden
            .because("this context has no authority, which is the fleet's folder")
            .with(Remedy::RunWhereInitRan)
    };
    context.authority.as_deref().ok_or_else(missing)
}
