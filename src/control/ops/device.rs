//! Changing what is set on devices: drains and pauses, labels and variables; and forgetting devices.

use super::gc::{Room, roster};
use super::lookup;
use super::observer::{Event, Observer, cancelled, notify};
use crate::control::deployment::foresee;
use crate::control::deployment::settings;
use crate::control::error::{ErrorKind, OpError, OpResult};
use crate::control::state::live::LiveFleet;
use crate::control::state::snapshot::FleetSnapshot;
use crate::control::state::wait::{Condition, DeviceCondition};
use crate::control::state::watch::FleetWatch;
use crate::control::store::audit;
use crate::control::store::bucket::{Bucket, for_each};
use crate::control::store::connection::Connection;
use crate::control::store::records::{self, LabelChanges};
use crate::control::store::stream_reader::Update;
use crate::control::store::target::Target;
use crate::protocol::audit::AuditEntry;
use crate::protocol::keys::Key;
use crate::protocol::names::{DeploymentName, DeviceId, VariableName};
use crate::protocol::record::{DeviceRecord, Setting};
use crate::protocol::selector::Selector;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

/// How long a change of labels waits for online devices to report them.
const ECHO_WAIT: Duration = Duration::from_secs(3);

/// Which devices an operation is for.
pub(crate) enum Devices {
    Named(Vec<DeviceId>),
    /// Those whose labels match now. There must be one.
    Matching(Selector),
}

impl Devices {
    /// An id that has never reported is allowed, so that a device can be set up before it ships.
    fn resolve(
        self,
        fleet: FleetSnapshot<'_>,
        observer: &mut impl Observer,
    ) -> OpResult<Vec<DeviceId>> {
        match self {
            Self::Matching(selector) => lookup::matching(fleet, &selector),
            Self::Named(ids) => {
                ids.iter().try_for_each(|id| lookup::note_if_unknown(fleet.view, id, observer))?;
                Ok(ids)
            }
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum CordonAction {
    Drain,
    Pause,
    Uncordon,
}

pub(crate) struct Cordoned {
    pub devices: Vec<DeviceId>,
    /// Those of them that do it once they are back online.
    pub offline: Vec<DeviceId>,
}

/// Tells the devices, and waits up to `timeout` for those that are online. `approve_drain` is asked
/// before devices that a selector picked are drained.
pub(crate) async fn cordon(
    target: &Target,
    action: CordonAction,
    devices: Devices,
    timeout: Duration,
    approve_drain: impl FnOnce(&[DeviceId]) -> anyhow::Result<()>,
) -> OpResult<Cordoned> {
    let only = match &devices {
        Devices::Named(ids) if ids.len() == 1 => ids.first(),
        _ => None,
    };
    let mut fleet = LiveFleet::of(target, only).await?;
    let devices = match devices {
        Devices::Named(ids) => match ids.iter().find(|id| fleet.watch.view.device(id).is_none()) {
            Some(id) if action != CordonAction::Uncordon => {
                return Err(lookup::unknown_device(target, id).await);
            }
            _ => ids,
        },
        Devices::Matching(selector) => {
            let ids = lookup::matching(fleet.snapshot(), &selector)?;
            if action == CordonAction::Drain {
                approve_drain(&ids).map_err(cancelled)?;
            }
            ids
        }
    };
    let (settings, wanted): (&[_], _) = match action {
        CordonAction::Drain => (&[Setting::Drained(true)], DeviceCondition::Drained),
        CordonAction::Pause => (&[Setting::Paused(true)], DeviceCondition::Paused),
        CordonAction::Uncordon => {
            (&[Setting::Drained(false), Setting::Paused(false)], DeviceCondition::Uncordoned)
        }
    };
    write(&mut fleet, &devices, settings, &mut ()).await?;
    fleet.watch.refresh().await;
    let (online, offline) =
        devices.iter().cloned().partition(|id| fleet.watch.online(id).is_some());
    if !timeout.is_zero() {
        Condition::Devices(online, wanted).wait(&mut fleet, timeout).await.map_err(|error| {
            OpError::from(error)
                .context("the order stands, but not every device has carried it out")
        })?;
    }
    Ok(Cordoned { devices, offline })
}

/// What a change of labels would do.
#[derive(Default)]
pub(crate) struct Relabelling {
    pub devices: Vec<DeviceId>,
    /// The devices on which each deployment would start.
    pub gains: BTreeMap<DeploymentName, Vec<DeviceId>>,
    /// The devices from which each would be removed.
    pub losses: BTreeMap<DeploymentName, Vec<DeviceId>>,
}

impl Relabelling {
    fn new(fleet: FleetSnapshot<'_>, devices: Vec<DeviceId>, changes: &LabelChanges) -> Self {
        let mut impact = Self::default();
        for member in devices.iter().filter_map(|id| fleet.find(id)) {
            let [gained, lost] = fleet.relabelling(&member, changes);
            for (names, by_name) in [(gained, &mut impact.gains), (lost, &mut impact.losses)] {
                for name in names {
                    by_name.entry(name.clone()).or_default().push(member.id().clone());
                }
            }
        }
        Self { devices, ..impact }
    }
}

pub(crate) async fn preview_labels(
    target: &Target,
    devices: Devices,
    changes: &LabelChanges,
    observer: &mut impl Observer,
) -> OpResult<Relabelling> {
    let fleet = LiveFleet::take(target).await?;
    foresee_labels(&fleet, devices, changes, observer).await
}

async fn foresee_labels(
    fleet: &LiveFleet,
    devices: Devices,
    changes: &LabelChanges,
    observer: &mut impl Observer,
) -> OpResult<Relabelling> {
    let impact =
        Relabelling::new(fleet.snapshot(), devices.resolve(fleet.snapshot(), observer)?, changes);
    for words in foresee::relabelling(fleet, &impact.gains, changes).await? {
        notify(observer, Event::Foreseen(&words))?;
    }
    Ok(impact)
}

/// `stored` gets the devices on which that changed anything, before the wait for them to report it.
pub(crate) async fn label(
    target: &Target,
    devices: Devices,
    changes: &LabelChanges,
    approve: impl FnOnce(&Relabelling) -> anyhow::Result<()>,
    stored: impl FnOnce(&[DeviceId]) -> anyhow::Result<()>,
    observer: &mut impl Observer,
) -> OpResult<()> {
    let mut fleet = LiveFleet::take(target).await?;
    let impact = foresee_labels(&fleet, devices, changes, observer).await?;
    approve(&impact).map_err(cancelled)?;
    let settings = changes.iter().map(|(key, value)| Setting::Label(key.clone(), value.clone()));
    let settings: Vec<_> = settings.collect();
    stored(&write(&mut fleet, &impact.devices, &settings, observer).await?).map_err(cancelled)?;
    let _ =
        tokio::time::timeout(ECHO_WAIT, echoed(&mut fleet.watch, impact.devices, &settings)).await;
    Ok(())
}

/// Gives the devices on which that changed anything.
async fn write(
    fleet: &mut LiveFleet,
    devices: &[DeviceId],
    settings: &[Setting],
    observer: &mut impl Observer,
) -> OpResult<Vec<DeviceId>> {
    let mut room = Room::default();
    let written = loop {
        match settings::write(fleet, devices, settings).await {
            Ok(written) => break written,
            Err(error) => room.make(error, fleet.bucket.target()).await?,
        }
    };
    if let Some(id) = written.nearly_full.first() {
        notify(observer, Event::NearlyFull(&settings::nearly_full(id)))?;
    }
    Ok(written.changed)
}

/// Waits for online devices to report their new labels, since the next command goes by heartbeats.
async fn echoed(watch: &mut FleetWatch, ids: Vec<DeviceId>, labels: &[Setting]) {
    let lags = |watch: &FleetWatch, id: &DeviceId| {
        watch.online(id).is_some_and(|device| !settings::shows(device, labels))
    };
    let mut lagging: BTreeSet<DeviceId> = ids.into_iter().filter(|id| lags(watch, id)).collect();
    while !lagging.is_empty() {
        if let Update::Item(id) = watch.next().await
            && !lags(watch, &id)
        {
            lagging.remove(&id);
        }
    }
}

/// What a change of variables would do.
#[derive(Default)]
pub(crate) struct VariableChange {
    /// Those on which any value would change.
    pub devices: Vec<DeviceId>,
    /// The devices that would lose a value of their own, with that value.
    pub overwritten: BTreeMap<VariableName, Vec<(DeviceId, String)>>,
    /// A selector picked them, and their values differ, so the operator may not know of them.
    pub is_sweeping: bool,
}

/// Sets variables, and removes those without a value. `approve` tells whether to go ahead, and the
/// devices on which that changed anything are given.
pub(crate) async fn set_variables(
    target: &Target,
    devices: Devices,
    values: Vec<(VariableName, Option<String>)>,
    approve: impl FnOnce(&VariableChange) -> anyhow::Result<bool>,
    observer: &mut impl Observer,
) -> OpResult<Option<Vec<DeviceId>>> {
    let mut fleet = LiveFleet::take(target).await?;
    let mut change = VariableChange::default();
    let is_selected = matches!(devices, Devices::Matching(_));
    let devices = devices.resolve(fleet.snapshot(), observer)?;
    fleet.records.add(&fleet.bucket, &devices.iter().cloned().collect()).await?;
    for id in &devices {
        let own = |name| fleet.records.by_id.get(id).and_then(|record| record.vars.get(name));
        let changed: Vec<_> =
            values.iter().filter(|(name, value)| own(name) != value.as_ref()).collect();
        change.devices.extend((!changed.is_empty()).then(|| id.clone()));
        for (name, old) in changed.into_iter().filter_map(|(name, _)| Some((name, own(name)?))) {
            change.overwritten.entry(name.clone()).or_default().push((id.clone(), old.clone()));
        }
    }
    change.is_sweeping = is_selected
        && change.overwritten.values().any(|old| {
            old.len() < devices.len() || old.iter().any(|(_, value)| *value != old[0].1)
        });
    if !approve(&change).map_err(cancelled)? {
        return Ok(None);
    }
    let settings: Vec<_> =
        values.into_iter().map(|(name, value)| Setting::Variable(name, value)).collect();
    write(&mut fleet, &devices, &settings, observer).await.map(Some)
}

/// The variables of one device, or of those that match `selector`, or else of all.
pub(crate) async fn variables(
    target: &Target,
    only: Option<&DeviceId>,
    selector: Option<&Selector>,
) -> OpResult<Vec<(DeviceId, VariableName, String)>> {
    let fleet = &LiveFleet::of(target, only).await?;
    let mut ids = records::ids(&fleet.bucket, only).await?;
    if let Some(selector) = selector {
        ids.retain(|id| fleet.snapshot().find(id).is_some_and(|one| selector.matches(&one.labels)));
    }
    let all = for_each(ids, |id| async {
        let record: DeviceRecord =
            fleet.bucket.get(&Key::Device(id.clone())).await?.unwrap_or_default();
        Ok(record.vars.into_iter().map(move |(name, value)| (id.clone(), name, value)))
    });
    Ok(all.await?.into_iter().flatten().collect())
}

/// Erases devices' heartbeats and events. `forgotten` is told of each, and of whether it is online,
/// since it then returns with its next heartbeat. An unknown id fails only after the others are done.
pub(crate) async fn forget(
    target: &Target,
    ids: &[DeviceId],
    mut forgotten: impl FnMut(&DeviceId, bool) -> anyhow::Result<()>,
) -> OpResult<()> {
    let watch = FleetWatch::load(target, None).await?;
    let mut connection = Connection::connect(target).await?;
    let bucket = Bucket::open(target).await?;
    bucket.require_writer()?;
    let mut unknown = Vec::new();
    for id in ids {
        let was_heard = connection.forget(id).await?;
        if roster::mark_deleted(&bucket, id).await? || was_heard {
            forgotten(id, watch.online(id).is_some()).map_err(cancelled)?;
        } else {
            unknown.push(id.as_str());
        }
    }
    let known = Vec::from_iter(ids.iter().filter(|id| !unknown.contains(&id.as_str())));
    let entry = (!known.is_empty()).then(|| AuditEntry::new("delete device", "").on(known));
    audit::record(&bucket, entry).await;
    if unknown.is_empty() {
        return Ok(());
    }
    Err(ErrorKind::NotFound.because(format!(
        "fleet {} has no device {}",
        target.fleet,
        unknown.join(",")
    )))
}
