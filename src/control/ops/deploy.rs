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
use crate::control::deployment::owners::{Owners, Standing};
use crate::control::deployment::preview::{Effect, Preview};
use crate::control::deployment::resolve::{self, Pinning};
use crate::control::deployment::scoped;
use crate::control::deployment::stake::Stake;
use crate::control::error::{ErrorKind, OpError, OpResult, StoreError};
use crate::control::manifest::{self, Manifest};
use crate::control::rollout::propose::{RolloutOptions, resumes};
use crate::control::state::live::LiveFleet;
use crate::control::state::snapshot::FleetSnapshot;
use crate::control::store::bucket::for_each;
use crate::control::store::target::Target;
use crate::protocol::keys::Key;
use crate::protocol::names::{DeploymentName, DeviceId};
use crate::protocol::plan::{Assignment, Entry, Slot};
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
    prepare(&mut manifests, options)?;
    let mut fleet = connect(target, &manifests, options, observer).await?;
    let (previews, shipment) = preview(&mut fleet, manifests, options, observer).await?;
    enact(fleet, previews, shipment, options, "apply", observer).await
}

/// What needs no fleet.
pub(super) fn prepare(manifests: &mut [Manifest], options: &ChangeOptions) -> OpResult<()> {
    manifest::check_distinct(manifests)
        .map_err(|problem| ErrorKind::Invalid.caused_by(Problems::from(problem)))?;
    if !options.rollout.waves.as_ref().is_some_and(Vec::is_empty) {
        for Manifest { deployment, .. } in manifests {
            deployment.policy = options.rollout.policy(&deployment.policy);
        }
    }
    Ok(())
}

fn tell_notes(manifest: &Manifest, observer: &mut impl Observer) -> OpResult<()> {
    manifest.notes.iter().try_for_each(|note| notify(observer, Event::Noted(note)))
}

/// Without a fleet, the files' notes are all that can be told.
pub(super) async fn connect(
    target: &Target,
    manifests: &[Manifest],
    options: &ChangeOptions,
    observer: &mut impl Observer,
) -> OpResult<LiveFleet> {
    lookup::fleet(target, observer).await.or_else(|error| {
        manifests.iter().try_for_each(|one| tell_notes(one, observer))?;
        Err(match error.store_error() {
            Some(StoreError::Connect(_)) if options.dry_run => {
                error.context("the files are valid, but a dry run compares them with the fleet")
            }
            _ => error,
        })
    })
}

/// Fits the manifests to the fleet and pins their images.
pub(super) async fn preview(
    fleet: &mut LiveFleet,
    mut manifests: Vec<Manifest>,
    options: &ChangeOptions,
    observer: &mut impl Observer,
) -> OpResult<(Vec<Preview>, Shipment)> {
    for manifest in &mut manifests {
        scoped::name_secrets(fleet, &mut manifest.deployment.spec, &Default::default())?;
        scoped::confine(fleet, &mut manifest.deployment)?;
        change::follow(fleet, manifest).await?;
        tell_notes(manifest, observer)?;
    }
    let tell = |line: &str| notify(observer, Event::Building(line));
    let shipment =
        delivery::pin(fleet, &mut manifests, &options.delivery, &options.pinning, tell).await?;
    resolve::resolve(fleet, &mut manifests, &options.pinning).await?;
    delivery::adopt_checks(fleet, &mut manifests, &shipment, &options.pinning).await;
    let mut previews = Vec::new();
    for manifest in manifests {
        previews.push(change::preview(fleet, manifest.deployment).await?);
    }
    Ok((previews, shipment))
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

/// One write of the plan.
pub(super) struct Change<'a> {
    pub previews: Vec<Preview>,
    pub shipment: Shipment,
    /// For the history.
    pub cause: &'a str,
    /// Set if an owner makes it.
    pub stake: Option<Stake>,
}

/// Writes a change that is made by hand.
pub(super) async fn enact(
    mut fleet: LiveFleet,
    previews: Vec<Preview>,
    shipment: Shipment,
    options: &ChangeOptions,
    cause: &str,
    observer: &mut impl Observer,
) -> OpResult<Applied> {
    let probation = previews.iter().map(|one| one.new.spec.probation()).max().unwrap_or_default();
    let names = previews.iter().filter(|_| !options.dry_run).map(|one| one.new.name.clone());
    let names = Vec::from_iter(names);
    let change = Change { previews, shipment, cause, stake: None };
    let deployments = write(&mut fleet, change, options, observer).await?;
    if !options.dry_run {
        let changed = deployments.iter().filter(|one| one.preview.effect == Effect::Updated);
        note_owners(&fleet, changed.map(|one| &one.preview.new.name).collect(), observer).await?;
    }
    let pending = Pending::deployments(fleet, names, probation).with_gc(!options.dry_run);
    Ok(Applied { deployments, pending })
}

/// Tells which of these changes by hand an owner is going to undo.
async fn note_owners(
    fleet: &LiveFleet,
    names: Vec<&DeploymentName>,
    observer: &mut impl Observer,
) -> OpResult<()> {
    let Ok(owners) = Owners::read(&fleet.bucket).await else { return Ok(()) };
    for (name, claim) in owners.claims.iter().filter(|(name, _)| names.contains(name)) {
        let history = owners.history(&fleet.bucket, &fleet.plan, name).await.unwrap_or_default();
        if owners.standing(&fleet.plan, name, &history, &claim.owner, &claim.input)
            == Standing::Drifted
        {
            notify(observer, Event::Owned(name, claim.owner.as_str()))?;
        }
    }
    Ok(())
}

/// Asks if anything would be lost, and writes the plan.
pub(super) async fn write(
    fleet: &mut LiveFleet,
    Change { previews, shipment, cause, stake }: Change<'_>,
    options: &ChangeOptions,
    observer: &mut impl Observer,
) -> OpResult<Vec<Changed>> {
    let pruned = stake.as_ref().map_or(&[][..], |stake| &stake.pruned);
    let mut warnings = foresee::warnings(fleet, &previews, pruned, &options.pinning).await?;
    if !options.dry_run {
        warnings.iter().flatten().try_for_each(|words| notify(observer, Event::Foreseen(words)))?;
        let losing = previews.iter().filter(|one| !one.lose.is_empty());
        let risks = losing.map(|one| Risk::Deselects(one.new.name.clone(), one.lose.clone()));
        approve(observer, &Vec::from_iter(risks.chain(deletions(fleet, pruned))))?;
    }
    let tell = |step: Shipping<'_>| notify(observer, Event::Shipping(step));
    let how = (&options.pinning, options.dry_run);
    let shipped = delivery::ship(fleet, &previews, shipment, how, tell).await?;
    let mut costs = Vec::new();
    for (Shipped { costs: own, warnings: more }, warnings) in shipped.into_iter().zip(&mut warnings)
    {
        more.iter()
            .filter(|_| !options.dry_run)
            .try_for_each(|words| notify(observer, Event::Foreseen(words)))?;
        warnings.extend(more);
        costs.push(own);
    }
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
            let written = match &stake {
                Some(stake) => stake.apply(fleet, &previews, &options.rollout, cause).await,
                None => change::apply(fleet, &previews, &options.rollout, cause).await,
            };
            match written {
                Ok(committed) => break note_history(committed, observer)?,
                Err(error) => room.make(error, fleet.bucket.target()).await?,
            }
        }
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
    Ok(deployments.collect())
}

fn deletions(fleet: &LiveFleet, names: &[DeploymentName]) -> Vec<Risk> {
    let risk = |name: &DeploymentName| {
        let holders = Vec::from_iter(fleet.snapshot().holders(name).map(|one| one.id().clone()));
        (!holders.is_empty()).then(|| Risk::Deletes(name.clone(), holders))
    };
    names.iter().filter_map(risk).collect()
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
    names.iter().try_for_each(|name| lookup::require_deployment(&fleet, name))?;
    // Before anyone is asked to agree.
    fleet.bucket.require_deployer()?;
    for (grant, name) in
        fleet.bucket.grant.iter().flat_map(|one| names.iter().map(move |name| (one, name)))
    {
        let verdict = grant.check_slot(name, fleet.plan.deployments.get(name), &Slot::deleted(0));
        verdict.map_err(|cause| ErrorKind::Forbidden.because(cause))?;
    }
    let owners = Owners::read(&fleet.bucket).await.unwrap_or_default();
    for (name, claim) in owners.claims.iter().filter(|(name, _)| names.contains(name)) {
        notify(observer, Event::Owned(name, claim.owner.as_str()))?;
    }
    approve(observer, &deletions(&fleet, names))?;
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
