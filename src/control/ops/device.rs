//! Changing what is set on devices: drains and pauses, labels and variables; and forgetting devices.

use super::lookup;
use super::observer::{Observer, cancelled};
use crate::control::error::{ErrorKind, OpError, OpResult};
use crate::control::state::live::LiveFleet;
use crate::control::state::snapshot::FleetSnapshot;
use crate::control::state::wait::{Condition, DeviceCondition};
use crate::control::state::watch::FleetWatch;
use crate::control::store::bucket::{Bucket, for_each};
use crate::control::store::connection::Connection;
use crate::control::store::records::{self, LabelChanges};
use crate::control::store::stream_reader::Update;
use crate::control::store::target::Target;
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
    records::edit_all(&fleet.bucket, &devices, settings).await?;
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
    Ok(Relabelling::new(fleet.snapshot(), devices.resolve(fleet.snapshot(), observer)?, changes))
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
    let impact =
        Relabelling::new(fleet.snapshot(), devices.resolve(fleet.snapshot(), observer)?, changes);
    approve(&impact).map_err(cancelled)?;
    let settings = changes.iter().map(|(key, value)| Setting::Label(key.clone(), value.clone()));
    let changed = write(&fleet.bucket, &impact.devices, settings.collect()).await?;
    stored(&changed).map_err(cancelled)?;
    let _ =
        tokio::time::timeout(ECHO_WAIT, echoed(&mut fleet.watch, impact.devices, changes)).await;
    Ok(())
}

async fn write(
    bucket: &Bucket,
    devices: &[DeviceId],
    settings: Vec<Setting>,
) -> OpResult<Vec<DeviceId>> {
    Ok(records::edit_all(bucket, devices, &settings).await?.into_iter().cloned().collect())
}

/// Waits for online devices to report their new labels, since the next command goes by heartbeats.
async fn echoed(watch: &mut FleetWatch, ids: Vec<DeviceId>, changes: &LabelChanges) {
    let lags = |watch: &FleetWatch, id: &DeviceId| {
        watch.online(id).is_some_and(|device| {
            changes.iter().any(|(key, value)| device.info.labels.get(key) != value.as_ref())
        })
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

/// Sets variables, and removes those without a value. Gives the devices on which that changed anything.
pub(crate) async fn set_variables(
    target: &Target,
    devices: Devices,
    values: Vec<(VariableName, Option<String>)>,
    observer: &mut impl Observer,
) -> OpResult<Vec<DeviceId>> {
    let fleet = LiveFleet::take(target).await?;
    let devices = devices.resolve(fleet.snapshot(), observer)?;
    let settings = values.into_iter().map(|(name, value)| Setting::Variable(name, value));
    write(&fleet.bucket, &devices, settings.collect()).await
}

/// The variables of one device, or of those that match `selector`, or else of all.
pub(crate) async fn variables(
    target: &Target,
    only: Option<&DeviceId>,
    selector: Option<&Selector>,
) -> OpResult<Vec<(DeviceId, VariableName, String)>> {
    let fleet = &LiveFleet::take(target).await?;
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
    let mut unknown = Vec::new();
    for id in ids {
        if connection.forget(id).await? {
            forgotten(id, watch.online(id).is_some()).map_err(cancelled)?;
        } else {
            unknown.push(id.as_str());
        }
    }
    if unknown.is_empty() {
        return Ok(());
    }
    Err(ErrorKind::NotFound.because(format!(
        "fleet {} has no device {}",
        target.fleet,
        unknown.join(",")
    )))
}
