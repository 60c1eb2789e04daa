//! Listing what the fleet has. Nothing here changes it.

use super::gc::roster;
use super::lookup;
use super::observer::{Observer, cancelled};
use super::wait::Outage;
use crate::control::deployment::change;
use crate::control::error::{OpResult, StoreError};
use crate::control::manifest::Deployment;
use crate::control::rollout::{history, lease};
use crate::control::state::events::{DatedEvent, EventLog};
use crate::control::state::health::{self, RolloutFacts, Verdict};
use crate::control::state::live::LiveFleet;
use crate::control::state::news::DeviceNews;
use crate::control::state::sieve;
use crate::control::state::snapshot::{FleetSnapshot, Member};
use crate::control::state::status::{self, DeploymentStatus, Phase};
use crate::control::state::view::{Device, Liveness};
use crate::control::state::watch::FleetWatch;
use crate::control::store::bucket::for_each;
use crate::control::store::target::Target;
use crate::protocol::names::{ContainerName, DeploymentName, DeviceId, PortName};
use crate::protocol::plan::{Entry, Plan, Slot};
use crate::protocol::record::DeviceRecord;
use crate::protocol::rollout::State;
use crate::protocol::selector::Selector;
use crate::protocol::spec::{Container, Service};
use crate::protocol::upgrade::Upgrades;
use crate::protocol::workload::PodState;
use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::time::{Duration, SystemTime};
use tokio::time::{Instant, MissedTickBehavior};

/// Devices, with as much of the bucket as this server and login give.
pub(crate) enum DeviceList {
    Whole(Box<LiveFleet>),
    ReportsOnly(FleetWatch, Box<(Plan, Upgrades, BTreeMap<DeviceId, DeviceRecord>)>),
}

impl From<FleetWatch> for DeviceList {
    fn from(watch: FleetWatch) -> Self {
        Self::ReportsOnly(watch, Box::default())
    }
}

impl DeviceList {
    pub(crate) fn watch(&self) -> &FleetWatch {
        match self {
            Self::Whole(fleet) => &fleet.watch,
            Self::ReportsOnly(watch, _) => watch,
        }
    }

    pub(crate) fn snapshot(&self) -> FleetSnapshot<'_> {
        match self {
            Self::Whole(fleet) => fleet.snapshot(),
            Self::ReportsOnly(watch, nothing) => {
                let (plan, upgrades, records) = &**nothing;
                FleetSnapshot {
                    view: &watch.view,
                    now: watch.now(),
                    plan,
                    is_plan_known: false,
                    ceiling: 0,
                    upgrades,
                    records,
                    among: None,
                }
            }
        }
    }

    /// The devices of a restored backup that have not reported since.
    pub(crate) async fn unheard(&self) -> OpResult<Vec<DeviceId>> {
        let Self::Whole(fleet) = self else { return Ok(Vec::new()) };
        let mut ids = roster::expected_ids(&fleet.bucket).await?;
        ids.retain(|id| !fleet.watch.has_heard_from(id));
        Ok(ids)
    }
}

/// Every device, or one. That one need not have reported.
pub(crate) async fn devices(target: &Target, only: Option<&DeviceId>) -> OpResult<DeviceList> {
    list(target, only, LiveFleet::of(target, only).await).await
}

/// As [`devices`], but it may lack those that `wanted` doesn't match just now.
pub(crate) async fn devices_among(
    target: &Target,
    only: Option<&DeviceId>,
    wanted: Option<&Selector>,
) -> OpResult<DeviceList> {
    match wanted.filter(|_| only.is_none()) {
        Some(wanted) => list(target, None, sieve::load(target, wanted).await).await,
        None => devices(target, only).await,
    }
}

async fn list(
    target: &Target,
    only: Option<&DeviceId>,
    fleet: Result<LiveFleet, StoreError>,
) -> OpResult<DeviceList> {
    use StoreError::{Denied, NoJetStream, Refused, Stored};
    match fleet {
        Err(NoJetStream | Denied(_) | Refused(_) | Stored(..)) => {
            Ok(FleetWatch::load(target, only).await?.into())
        }
        fleet => Ok(DeviceList::Whole(Box::new(fleet?))),
    }
}

/// Fails, naming a similar id, unless the device has reported.
pub(crate) async fn require_device<'a>(
    target: &Target,
    watch: &'a FleetWatch,
    id: &DeviceId,
) -> OpResult<&'a Device> {
    match watch.view.device(id) {
        Some(device) => Ok(device),
        None => Err(lookup::unknown_device(target, id).await),
    }
}

/// Gives `show` the matching devices, and then each again whenever it changes. It outlasts a loss
/// of NATS.
pub(crate) async fn watch_devices(
    mut list: DeviceList,
    selector: &Selector,
    mut show: impl FnMut(&[(Member<'_>, Verdict)], SystemTime) -> anyhow::Result<()>,
    observer: &mut impl Observer,
) -> OpResult<Infallible> {
    let mut news = DeviceNews::default();
    let mut second = tokio::time::interval(Duration::from_secs(1));
    second.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut reports_lost = None;
    let mut bucket_lost = None;
    let mut outage = Outage::default();
    loop {
        let watch = match &mut list {
            DeviceList::Whole(fleet) => &mut fleet.watch,
            DeviceList::ReportsOnly(watch, _) => watch,
        };
        let heard = tokio::select! {
            biased;
            _ = second.tick() => None,
            update = watch.next() => update.into_item(&mut reports_lost),
        };
        if let DeviceList::Whole(fleet) = &mut list
            && reports_lost.is_none()
            && heard.is_none()
        {
            let began = Instant::now();
            bucket_lost = fleet.follow().await.err();
            // Heartbeats have queued up meanwhile, so silence says nothing yet.
            if bucket_lost.is_none() && began.elapsed() > second.period() {
                second.reset();
                continue;
            }
        }
        let lost = reports_lost.as_ref().or(bucket_lost.as_ref());
        outage.update(lost, observer)?;
        // While NATS is out of reach, silence says nothing about the devices.
        if lost.is_some() {
            continue;
        }
        let fleet = list.snapshot();
        let members: Vec<_> = match &heard {
            Some(id) => fleet.find(id).into_iter().collect(),
            None => fleet.members().collect(),
        };
        let changed =
            members.into_iter().filter(|one| selector.matches(&one.labels)).filter_map(|member| {
                let verdict = health::of_device(fleet, &member);
                news.is_news(&member, &verdict).then_some((member, verdict))
            });
        show(&changed.collect::<Vec<_>>(), fleet.now).map_err(cancelled)?;
    }
}

pub(crate) struct EventQuery<'a> {
    pub device: Option<&'a DeviceId>,
    pub deployment: Option<&'a DeploymentName>,
    /// How many of the latest.
    pub limit: usize,
}

impl EventQuery<'_> {
    fn wants(&self, dated: &DatedEvent) -> bool {
        self.deployment.is_none() || dated.event.deployment.as_ref() == self.deployment
    }

    async fn load(&self, target: &Target) -> OpResult<(EventLog, Vec<DatedEvent>)> {
        Ok(EventLog::load(target, self.device, self.limit, |one| self.wants(one)).await?)
    }
}

/// The oldest first.
pub(crate) async fn events(target: &Target, query: &EventQuery<'_>) -> OpResult<Vec<DatedEvent>> {
    Ok(query.load(target).await?.1)
}

/// Gives `show` the stored events, and then each new one. It outlasts a loss of NATS.
pub(crate) async fn watch_events(
    target: &Target,
    query: &EventQuery<'_>,
    mut show: impl FnMut(&[DatedEvent]) -> anyhow::Result<()>,
    observer: &mut impl Observer,
) -> OpResult<Infallible> {
    let (mut log, stored) = query.load(target).await?;
    show(&stored).map_err(cancelled)?;
    let mut lost = None;
    let mut outage = Outage::default();
    loop {
        let event = log.next().await.into_item(&mut lost).filter(|one| query.wants(one));
        outage.update(lost.as_ref(), observer)?;
        show(event.as_slice()).map_err(cancelled)?;
    }
}

/// One deployment, as the plan and the devices have it.
pub struct DeploymentSummary {
    pub name: DeploymentName,
    /// None if only devices have it.
    pub slot: Option<Slot>,
    /// Its current version, if that was asked for and its spec can be read.
    pub version: Option<Deployment>,
    /// Its rollout is running, and nobody is driving it.
    pub needs_driver: bool,
    pub statuses: Vec<DeploymentStatus>,
    pub(crate) verdict: Verdict,
}

impl DeploymentSummary {
    pub(super) async fn load(
        fleet: &LiveFleet,
        snapshot: FleetSnapshot<'_>,
        name: &DeploymentName,
        with_spec: bool,
    ) -> Result<Self, StoreError> {
        let needs_driver = match fleet.plan.entry(name).and_then(Entry::course) {
            Some(rollout) if rollout.state == State::Running => {
                !lease::is_held(fleet, rollout.id).await?
            }
            _ => false,
        };
        let halt = match fleet.plan.entry(name) {
            Some(entry) => history::failure(&fleet.bucket, name, entry).await?,
            None => None,
        };
        let facts = RolloutFacts {
            is_driven: !needs_driver,
            halt: halt.as_ref().map(|halt| &*halt.reason),
        };
        Ok(Self {
            verdict: health::of_deployment(snapshot, name, facts),
            name: name.clone(),
            slot: fleet.plan.deployments.get(name).cloned(),
            version: if with_spec { change::current(fleet, name).await? } else { None },
            needs_driver,
            statuses: status::statuses(snapshot, name).map(|(_, status)| status).collect(),
        })
    }

    pub fn entry(&self) -> Option<&Entry> {
        self.slot.as_ref()?.live()
    }

    /// How many devices serve some version of it.
    pub fn ready(&self) -> usize {
        self.statuses.iter().filter(|status| status.serving).count()
    }

    /// How many devices have passed its current version.
    pub fn up_to_date(&self) -> usize {
        self.statuses.iter().filter(|status| status.phase == Phase::Done).count()
    }
}

fn names<'a>(
    fleet: &'a LiveFleet,
    only: Option<&'a DeploymentName>,
) -> OpResult<BTreeSet<&'a DeploymentName>> {
    match only {
        Some(name) => lookup::require_deployment(fleet, name).map(|()| [name].into()),
        None => Ok(fleet.snapshot().deployments()),
    }
}

async fn summaries(
    fleet: &LiveFleet,
    only: Option<&DeploymentName>,
    with_specs: bool,
) -> OpResult<Vec<DeploymentSummary>> {
    let snapshot = fleet.snapshot();
    let devices = snapshot.by_deployment(|name| only.is_none_or(|only| only == name));
    let summary = |name| {
        let own = snapshot.among(devices.get(name).map_or(&[], Vec::as_slice));
        DeploymentSummary::load(fleet, own, name, with_specs)
    };
    Ok(for_each(names(fleet, only)?, summary).await?)
}

/// Every deployment, or one. Specs can be large, so they are fetched only `with_specs`.
pub(crate) async fn deployments(
    target: &Target,
    only: Option<&DeploymentName>,
    with_specs: bool,
    observer: &mut impl Observer,
) -> OpResult<Vec<DeploymentSummary>> {
    summaries(&lookup::fleet(target, observer).await?, only, with_specs).await
}

/// One container of a deployment, and its copies on the online devices that have the deployment.
pub struct ContainerSummary {
    pub deployment: DeploymentName,
    pub name: ContainerName,
    pub container: Container,
    pub services: BTreeMap<PortName, Service>,
    /// How many copies each device has.
    pub copies: Vec<usize>,
    /// How many of all the copies are running.
    pub ready: usize,
}

fn containers_of<'a>(
    fleet: FleetSnapshot<'_>,
    deployments: impl Iterator<Item = &'a Deployment> + Clone,
) -> Vec<ContainerSummary> {
    let names = BTreeSet::from_iter(deployments.clone().map(|one| &one.name));
    let (mut all, devices) = (Vec::new(), fleet.by_deployment(|name| names.contains(name)));
    for Deployment { name: deployment, spec, .. } in deployments {
        let workloads: Vec<_> = fleet
            .among(devices.get(deployment).map_or(&[], Vec::as_slice))
            .members()
            .filter(|one| one.liveness == Liveness::Online && !one.device.info.has_lost_runtime())
            .filter_map(|member| member.workload(deployment))
            .collect();
        for (name, container) in &spec.containers {
            let copies =
                || workloads.iter().map(|one| one.pods.iter().filter(|pod| pod.name == *name));
            let mut services = spec.services.clone();
            services.retain(|_, service| service.container.as_ref() == Some(name));
            all.push(ContainerSummary {
                deployment: deployment.clone(),
                name: name.clone(),
                container: container.clone(),
                services,
                copies: copies().map(Iterator::count).collect(),
                ready: copies().flatten().filter(|pod| pod.state == PodState::Running).count(),
            });
        }
    }
    all
}

/// The containers of every deployment, or of one.
pub(crate) async fn containers(
    target: &Target,
    only: Option<&DeploymentName>,
    observer: &mut impl Observer,
) -> OpResult<Vec<ContainerSummary>> {
    let fleet = lookup::fleet(target, observer).await?;
    let versions = for_each(names(&fleet, only)?, |name| change::current(&fleet, name)).await?;
    Ok(containers_of(fleet.snapshot(), versions.iter().flatten()))
}

/// Everything that can be listed, from one reading of the fleet.
pub struct Overview {
    pub fleet: LiveFleet,
    pub deployments: Vec<DeploymentSummary>,
    pub containers: Vec<ContainerSummary>,
    pub events: Vec<DatedEvent>,
}

/// With the latest `event_limit` events.
pub(crate) async fn overview(target: &Target, event_limit: usize) -> OpResult<Overview> {
    let fleet = LiveFleet::take(target).await?;
    let deployments = summaries(&fleet, None, true).await?;
    let containers =
        containers_of(fleet.snapshot(), deployments.iter().flat_map(|one| &one.version));
    let events =
        events(target, &EventQuery { device: None, deployment: None, limit: event_limit }).await?;
    Ok(Overview { fleet, deployments, containers, events })
}
