//! Applying, editing, restarting and deleting deployments. Each writes the plan once, and returns a
//! [`Pending`] for [`super::wait`] to follow.

use super::gc::Room;
use super::lookup;
use super::observer::{Event, Observer, Risk, approve, notify};
use super::wait::Pending;
use crate::config::document::Problems;
use crate::control::deployment::change::{self, Committed};
use crate::control::deployment::delivery::{
    self, Cost, DeliveryOptions, Shipment, Shipped, Shipping,
};
use crate::control::deployment::edit::Edit;
use crate::control::deployment::foresee;
use crate::control::deployment::preview::Preview;
use crate::control::deployment::resolve::{self, Pinning};
use crate::control::error::{ErrorKind, OpError, OpResult, StoreError};
use crate::control::manifest::{self, Manifest};
use crate::control::rollout::propose::{RolloutOptions, resumes};
use crate::control::state::live::LiveFleet;
use crate::control::state::snapshot::FleetSnapshot;
use crate::control::store::bucket::for_each;
use crate::control::store::target::Target;
use crate::protocol::keys::Key;
use crate::protocol::names::{DeploymentName, DeviceId};
use crate::protocol::plan::{Assignment, Entry};
use crate::protocol::rollout::State;
use std::time::Duration;

/// How a new version is made and sent.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct ChangeOptions {
    pub rollout: RolloutOptions,
    pub pinning: Pinning,
    pub delivery: DeliveryOptions,
    /// Work out what would happen, and change nothing.
    pub dry_run: bool,
}

/// What a change did, or in a dry run would do.
#[non_exhaustive]
pub struct Applied {
    pub deployments: Vec<Changed>,
    pub pending: Pending,
}

/// One deployment's part of a change.
#[derive(Debug)]
#[non_exhaustive]
pub struct Changed {
    pub preview: Preview,
    /// Devices only pull its images, until its rollout is resumed.
    pub is_staged: bool,
    /// The devices that try it first, if it goes in waves.
    pub first_wave: Option<Vec<DeviceId>>,
    /// Its rollout was under way already, and is taken up again.
    pub is_resumed: bool,
    /// Why some devices will fail to run it.
    pub warnings: Vec<String>,
    /// What devices have to download, if the fleet delivers its images.
    pub costs: Vec<Cost>,
    /// Why the fleet's state would refuse it just now. Only a dry run has this, in place of an error.
    pub refusal: Option<OpError>,
}

impl Changed {
    /// As it stands before the change is made.
    fn new(
        fleet: FleetSnapshot<'_>,
        preview: Preview,
        options: &RolloutOptions,
        warnings: Vec<String>,
    ) -> Self {
        let is_resumed = resumes(
            fleet.plan,
            &preview.new.name,
            &change::next_version(fleet.plan, &preview),
            options,
        );
        Self {
            preview,
            is_staged: false,
            first_wave: None,
            is_resumed,
            warnings,
            costs: Vec::new(),
            refusal: None,
        }
    }

    /// Once it is in the plan.
    fn note_rollout(&mut self, fleet: FleetSnapshot<'_>) {
        let name = &self.preview.new.name;
        let entry = fleet.plan.entry(name).filter(|_| self.refusal.is_none());
        let rollout = entry.and_then(Entry::course);
        self.first_wave = rollout.filter(|rollout| rollout.is_under_way()).map(|_| {
            let reached = fleet.members().filter(|one| one.side(name, entry) == Assignment::Latest);
            reached.map(|member| member.id().clone()).collect()
        });
        self.is_staged = rollout.is_some_and(|rollout| rollout.state == State::Staged);
    }
}

/// Pins the manifests' images, and makes each manifest its deployment's next version.
///
/// Waves in `options` become each deployment's own from now on. An empty list of waves is for this
/// change alone.
pub async fn apply(
    target: &Target,
    mut manifests: Vec<Manifest>,
    options: &ChangeOptions,
    observer: &mut impl Observer,
) -> Result<Applied, OpError> {
    manifest::check_distinct(&manifests)
        .map_err(|problem| ErrorKind::Invalid.caused_by(Problems::from(problem)))?;
    if !options.rollout.waves.as_ref().is_some_and(Vec::is_empty) {
        for Manifest { deployment, .. } in &mut manifests {
            deployment.policy = options.rollout.policy(&deployment.policy);
        }
    }
    let fleet = lookup::fleet(target, observer).await;
    for manifest in &mut manifests {
        if let Ok(fleet) = &fleet {
            change::follow(fleet, manifest).await?;
        }
        manifest.notes.iter().try_for_each(|note| notify(observer, Event::Noted(note)))?;
    }
    let mut fleet = fleet.map_err(|error| match error.store_error() {
        Some(StoreError::Connect(_)) if options.dry_run => {
            error.context("the files are valid, but a dry run compares them with the fleet")
        }
        _ => error,
    })?;
    let tell = |line: &str| notify(observer, Event::Building(line));
    let shipment =
        delivery::pin(&fleet, &mut manifests, &options.delivery, &options.pinning, tell).await?;
    resolve::resolve(&fleet, &mut manifests, &options.pinning).await?;
    delivery::adopt_checks(&fleet, &mut manifests, &shipment, &options.pinning).await;
    let mut previews = Vec::new();
    for manifest in manifests {
        previews.push(change::preview(&mut fleet, manifest.deployment).await?);
    }
    enact(fleet, previews, shipment, options, "apply", observer).await
}

/// Makes a new version from the one in the plan, by scaling it, patching it or changing its images.
pub async fn edit(
    target: &Target,
    name: &DeploymentName,
    edit: &Edit,
    options: &ChangeOptions,
    observer: &mut impl Observer,
) -> Result<Applied, OpError> {
    let mut fleet = lookup::fleet_with(target, name, observer).await?;
    // What is staged keeps an edit from being made, but not from being shown.
    let asked = &options.rollout;
    let lenient = RolloutOptions { supersede: asked.supersede || options.dry_run, ..asked.clone() };
    let (preview, mut rollout, shipment) =
        edit.prepare(&mut fleet, name, lenient, &options.pinning, &options.delivery).await?;
    rollout.supersede = asked.supersede;
    let has_autoscaler = preview.new.spec.containers.values().any(|one| one.scaler().is_some());
    if matches!(edit, Edit::Scale(..)) && has_autoscaler {
        notify(observer, Event::AutoscalerStaysOn(name))?;
    }
    let retries = edit.retries(fleet.snapshot(), name);
    if retries > 0 && !options.dry_run {
        approve(observer, &[Risk::Retries(name.clone(), retries)])?;
    }
    let options = ChangeOptions { rollout, ..options.clone() };
    enact(fleet, vec![preview], shipment, &options, &edit.cause(), observer).await
}

/// Asks if anything would be lost, and writes the plan. `cause` is for the history.
pub(super) async fn enact(
    mut fleet: LiveFleet,
    previews: Vec<Preview>,
    shipment: Shipment,
    options: &ChangeOptions,
    cause: &str,
    observer: &mut impl Observer,
) -> OpResult<Applied> {
    let mut warnings = foresee::warnings(&fleet, &previews, &options.pinning).await?;
    if !options.dry_run {
        warnings.iter().flatten().try_for_each(|words| notify(observer, Event::Foreseen(words)))?;
        let losing = previews.iter().filter(|one| !one.lose.is_empty());
        let risks: Vec<_> =
            losing.map(|one| Risk::Deselects(one.new.name.clone(), one.lose.clone())).collect();
        approve(observer, &risks)?;
    }
    let tell = |step: Shipping<'_>| notify(observer, Event::Shipping(step));
    let how = (&options.pinning, options.dry_run);
    let shipped = delivery::ship(&fleet, &previews, shipment, how, tell).await?;
    let mut costs = Vec::new();
    for (Shipped { costs: own, warnings: more }, warnings) in shipped.into_iter().zip(&mut warnings)
    {
        more.iter()
            .filter(|_| !options.dry_run)
            .try_for_each(|words| notify(observer, Event::Foreseen(words)))?;
        warnings.extend(more);
        costs.push(own);
    }
    let probation = previews.iter().map(|one| one.new.spec.probation()).max().unwrap_or_default();
    let mut names = Vec::new();
    let mut refusals = Vec::new();
    let before = fleet.plan.clone();
    if options.dry_run {
        for preview in &previews {
            let mut plan = fleet.plan.clone();
            match change::enter(
                &mut plan,
                fleet.snapshot(),
                std::slice::from_ref(preview),
                &options.rollout,
            ) {
                Err(error) if error.kind() != ErrorKind::Conflict => return Err(error),
                entered => refusals.push(entered.map(|()| fleet.plan = plan).err()),
            }
        }
    } else {
        let mut room = Room::default();
        loop {
            match change::apply(&mut fleet, &previews, &options.rollout, cause).await {
                Ok(committed) => break note_history(committed, observer)?,
                Err(error) => room.make(error, fleet.bucket.target()).await?,
            }
        }
        names.extend(previews.iter().map(|one| one.new.name.clone()));
    }
    let mut refusals = refusals.into_iter();
    let deployments =
        previews.into_iter().zip(warnings).zip(costs).map(|((preview, warnings), costs)| {
            let earlier = FleetSnapshot { plan: &before, ..fleet.snapshot() };
            let mut changed = Changed::new(earlier, preview, &options.rollout, warnings);
            changed.costs = costs;
            changed.refusal = refusals.next().flatten();
            changed.note_rollout(fleet.snapshot());
            changed
        });
    let deployments = deployments.collect();
    let pending = Pending::deployments(fleet, names, probation).with_gc(!options.dry_run);
    Ok(Applied { deployments, pending })
}

pub(super) fn note_history(committed: Committed, observer: &mut impl Observer) -> OpResult<()> {
    committed
        .history_error
        .map_or(Ok(()), |error| notify(observer, Event::HistoryNotWritten(&error)))
}

/// Has devices make every container of a deployment anew, through its waves.
pub async fn restart(
    target: &Target,
    name: &DeploymentName,
    options: &RolloutOptions,
    observer: &mut impl Observer,
) -> Result<Pending, OpError> {
    let mut fleet = lookup::fleet_with(target, name, observer).await?;
    let probation = fleet.probation(name).await?;
    let names = vec![name.clone()];
    let mut room = Room::default();
    loop {
        match change::restart(&mut fleet, &names, options).await {
            Ok(committed) => break note_history(committed, observer)?,
            Err(error) => room.make(error, target).await?,
        }
    }
    Ok(Pending::deployments(fleet, names, probation).with_gc(true))
}

/// Removes deployments from every device. Their volumes stay.
pub async fn delete(
    target: &Target,
    names: &[DeploymentName],
    observer: &mut impl Observer,
) -> Result<Pending, OpError> {
    let mut fleet = lookup::fleet(target, observer).await?;
    let mut risks = Vec::new();
    for name in names {
        lookup::require_deployment(&fleet, name)?;
        let holders: Vec<_> = fleet.snapshot().holders(name).map(|one| one.id().clone()).collect();
        if !holders.is_empty() {
            risks.push(Risk::Deletes(name.clone(), holders));
        }
    }
    approve(observer, &risks)?;
    let mut room = Room::default();
    loop {
        match change::delete(&mut fleet, names).await {
            Ok(committed) => break note_history(committed, observer)?,
            Err(error) if error.store_error().is_some_and(StoreError::is_full) => {
                // Their histories would go anyway, and going first makes room for the tombstones.
                for_each(names, |name| fleet.bucket.discard(Key::History(name.clone()))).await?;
                room.make(error, target).await?;
            }
            Err(error) => room.make(error, target).await?,
        }
    }
    Ok(Pending::deployments(fleet, names.into(), Duration::ZERO).with_gc(true))
}
