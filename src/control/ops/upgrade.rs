//! Sending devices a new release of the agent.

use super::observer::{Observer, cancelled};
use super::wait::Pending;
use super::{gc, lookup};
use crate::control::error::{ErrorKind, OpError, OpResult};
use crate::control::identity::signer;
use crate::control::rollout::propose::RolloutOptions;
use crate::control::rollout::subject::RolloutSubject;
use crate::control::state::live::LiveFleet;
use crate::control::state::upgrade::{self, SkipReason};
use crate::control::store::audit;
use crate::control::store::target::Target;
use crate::control::upgrade::order;
use crate::control::upgrade::pack::PackedRelease;
use crate::protocol::audit::AuditEntry;
use crate::protocol::names::DeviceId;
use crate::protocol::rollout::{Policy, RolloutProgress, State, Wave};
use crate::protocol::selector::Selector;
use crate::protocol::spec::Span;
use crate::protocol::upgrade::{SUBJECT, Upgrade};
use std::collections::{BTreeMap, BTreeSet};

const DEFAULT_WAVES: [Wave; 3] = [Wave::Count(1), Wave::Share(Wave::WHOLE / 10), Wave::ALL];

pub(crate) struct UpgradeRequest {
    pub release: PackedRelease,
    pub selector: Selector,
    /// The previous agent comes back unless the new one reaches NATS within this long.
    pub connect_within: Span,
    /// And unless it then stays up for this long.
    pub probation: Span,
    /// Devices that have a later version take it too.
    pub downgrade: bool,
    pub rollout: RolloutOptions,
    pub dry_run: bool,
}

impl UpgradeRequest {
    fn order(&self) -> Upgrade {
        let policy =
            self.rollout.policy(&Policy { waves: DEFAULT_WAVES.into(), ..Policy::default() });
        let releases =
            self.release.releases.iter().map(|(arch, (hash, _))| (arch.clone(), hash.clone()));
        Upgrade {
            version: self.release.version.clone(),
            selector: self.selector.clone(),
            releases: releases.collect(),
            connect_within: self.connect_within,
            probation: self.probation,
            downgrade: self.downgrade,
            halted: None,
            course: RolloutProgress { id: 0, state: State::Staged, policy, gates: Vec::new() },
        }
    }
}

/// The selected devices, by why they are left out. Those under `None` take the upgrade.
pub(crate) type Audience = BTreeMap<Option<SkipReason>, Vec<DeviceId>>;

pub(crate) enum Sent {
    /// Every device that could take it has that version already.
    Nothing,
    DryRun {
        first_wave: Vec<DeviceId>,
    },
    /// In a dry run.
    WouldBeRefused(OpError),
    AllAtOnce,
    InWaves(Box<Pending>),
}

/// `show` is told who takes part before the upload, which may be long.
pub(crate) async fn send(
    target: &Target,
    request: &UpgradeRequest,
    show: impl FnOnce(&Audience) -> anyhow::Result<()>,
    observer: &mut impl Observer,
) -> OpResult<Sent> {
    let mut fleet = LiveFleet::take(target).await?;
    if fleet.bucket.grant.is_some() {
        fleet.bucket.require_writer()?;
    }
    signer::own(&fleet.bucket)
        .await
        .map_err(|error| OpError::from(error).context("devices never take an unsigned upgrade"))?;
    RolloutSubject::Agent.reload(&mut fleet).await?;
    let order = request.order();
    let supersede = request.rollout.supersede;
    let snapshot = fleet.snapshot();
    let mut audience = Audience::new();
    for member in snapshot.matching(&order.selector) {
        audience
            .entry(upgrade::skip_reason(&member, &order))
            .or_default()
            .push(member.id().clone());
    }
    show(&audience).map_err(cancelled)?;
    let is_under_way =
        RolloutSubject::Agent.progress(snapshot).is_some_and(RolloutProgress::is_under_way);
    match audience.keys().next() {
        None => return Err(lookup::no_match(&order.selector)),
        Some(Some(SkipReason::Current)) if !(supersede && is_under_way) => {
            return Ok(Sent::Nothing);
        }
        Some(None | Some(SkipReason::Current)) => {}
        Some(_) => return Err(ErrorKind::Invalid.because("no device can take this upgrade")),
    }
    // An order that would be refused is refused before the upload.
    let mut foreseen = fleet.upgrades.clone();
    if let Err(error) = order::enter(&mut foreseen, snapshot, order.clone(), supersede) {
        let is_passing = request.dry_run && error.kind() == ErrorKind::Conflict;
        return if is_passing { Ok(Sent::WouldBeRefused(error)) } else { Err(error) };
    }
    if request.dry_run
        && let Some(order) = foreseen.orders.last()
    {
        let members = upgrade::members(snapshot, order, &BTreeSet::new());
        let first = members
            .iter()
            .filter(|one| order.course.gate(SUBJECT, one.id(), &one.labels).is_some());
        return Ok(Sent::DryRun { first_wave: first.map(|one| one.id().clone()).collect() });
    }
    let mut room = gc::Room::default();
    while let Err(error) = order::send(&mut fleet, &request.release, &order, supersede).await {
        room.make(error, target).await?;
    }
    let entry = AuditEntry::new("upgrade", &format!("to {} on {}", order.version, order.selector));
    audit::record(&fleet.bucket, [entry.on(audience.get(&None).into_iter().flatten())]).await;
    gc::after_change(&mut fleet, observer).await?;
    let pending = Pending::if_under_way(fleet, RolloutSubject::Agent);
    Ok(pending.map_or(Sent::AllAtOnce, |pending| Sent::InWaves(pending.into())))
}
