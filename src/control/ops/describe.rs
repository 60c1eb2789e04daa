//! All that is known of one device, of one deployment, or of one deployment on one device.

use super::lookup;
use super::observer::Observer;
use super::query::{self, DeploymentSummary, DeviceList, EventQuery};
use crate::control::deployment::owners::{self, Owner};
use crate::control::error::{OpResult, StoreError};
use crate::control::state::events::DatedEvent;
use crate::control::state::explain::{Explanation, explain};
use crate::control::state::live::LiveFleet;
use crate::control::state::snapshot::{FleetSnapshot, Member};
use crate::control::state::status::{self, DeploymentStatus};
use crate::control::state::view::{Device, Liveness};
use crate::control::store::target::Target;
use crate::protocol::keys::Key;
use crate::protocol::names::{DeploymentName, DeviceId};
use crate::protocol::record::DeviceRecord;
use std::time::SystemTime;

pub(crate) const LATEST_EVENTS: usize = 10;

async fn latest_events(
    target: &Target,
    device: Option<&DeviceId>,
    deployment: Option<&DeploymentName>,
) -> OpResult<Vec<DatedEvent>> {
    query::events(target, &EventQuery { device, deployment, limit: LATEST_EVENTS }).await
}

pub(crate) struct DeviceDetails {
    /// It has the device.
    pub list: DeviceList,
    /// What operators have set on it. None without JetStream, as for `events`.
    pub record: Option<Result<DeviceRecord, StoreError>>,
    /// The deployments that it doesn't run, for a reason that it doesn't report itself.
    pub held_back: Option<Vec<(DeploymentName, Explanation)>>,
    pub events: Option<Vec<DatedEvent>>,
}

pub(crate) async fn device(target: &Target, id: &DeviceId) -> OpResult<DeviceDetails> {
    let list = query::devices(target, Some(id)).await?;
    query::require_device(target, list.watch(), id).await?;
    let mut details = DeviceDetails { list, record: None, held_back: None, events: None };
    if let DeviceList::Whole(fleet) = &details.list {
        details.record =
            Some(fleet.bucket.get(&Key::Device(id.clone())).await.map(Option::unwrap_or_default));
        details.held_back =
            fleet.snapshot().find(id).map(|member| held_back(fleet.snapshot(), &member));
    }
    if !details.list.watch().is_live_only() {
        details.events = Some(latest_events(target, Some(id), None).await?);
    }
    Ok(details)
}

fn held_back(fleet: FleetSnapshot<'_>, member: &Member<'_>) -> Vec<(DeploymentName, Explanation)> {
    let all =
        fleet.deployments().into_iter().map(|name| (name.clone(), explain(fleet, member, name)));
    let is_news = |(name, Explanation { reason, .. }): &(DeploymentName, Explanation)| {
        let own = member.workload(name).and_then(|one| one.reason.as_ref());
        member.liveness == Liveness::Online && reason.is_some() && reason.as_ref() != own
    };
    all.filter(is_news).collect()
}

pub(crate) struct WorkloadDetails {
    pub device: Device,
    /// By the server's clock.
    pub now: SystemTime,
    pub explanation: Explanation,
    pub events: Vec<DatedEvent>,
}

/// One deployment on one device, whether it runs there or not.
pub(crate) async fn workload(
    target: &Target,
    id: &DeviceId,
    name: &DeploymentName,
) -> OpResult<WorkloadDetails> {
    let fleet = LiveFleet::of(target, Some(id)).await?;
    let device = query::require_device(target, &fleet.watch, id).await?;
    if !fleet.plan.deployments.contains_key(name) {
        lookup::require_deployment(&fleet, name)?;
    }
    let snapshot = fleet.snapshot();
    let mut shown = device.clone();
    shown.info = snapshot.member(device).info().into_owned();
    Ok(WorkloadDetails {
        device: shown,
        now: snapshot.now,
        explanation: explain(snapshot, &snapshot.member(device), name),
        events: latest_events(target, Some(id), Some(name)).await?,
    })
}

/// A deployment on one device.
pub(crate) struct DeviceStatus {
    pub device: DeviceId,
    pub status: DeploymentStatus,
    /// The spec that its containers were made from, if it has any.
    pub runs: Option<String>,
}

pub(crate) struct DeploymentDetails {
    pub summary: DeploymentSummary,
    pub owner: Option<Owner>,
    /// The worst off first.
    pub devices: Vec<DeviceStatus>,
    /// How many other devices the fleet has.
    pub not_selected: usize,
    pub events: Vec<DatedEvent>,
}

pub(crate) async fn deployment(
    target: &Target,
    name: &DeploymentName,
    observer: &mut impl Observer,
) -> OpResult<DeploymentDetails> {
    let fleet = lookup::fleet_with(target, name, observer).await?;
    let all = status::statuses(fleet.snapshot(), name).map(|(member, status)| {
        let workload = member.workload(name).filter(|one| !one.pods.is_empty());
        let runs = workload.map(|one| one.running.as_ref().unwrap_or(&one.spec).clone());
        DeviceStatus { device: member.id().clone(), status, runs }
    });
    let mut devices: Vec<_> = all.collect();
    devices.sort_by_key(|one| one.status.phase);
    Ok(DeploymentDetails {
        summary: DeploymentSummary::load(&fleet, fleet.snapshot(), name, true).await?,
        not_selected: fleet.watch.view.devices().count() - devices.len(),
        devices,
        events: latest_events(target, None, Some(name)).await?,
        // Last, since a read-only login that may not ask loses its connection.
        owner: owners::of(&fleet.bucket, &fleet.plan, name).await.unwrap_or_default(),
    })
}
