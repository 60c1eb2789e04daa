//! Changes to a deployment that is in the plan. Each is a JSON merge patch of its manifest, and is
//! checked as `apply` checks a file.

use super::delivery::{self, DeliveryOptions, Shipment};
use super::preview::Preview;
use super::resolve::{self, Pinning};
use super::{change, scoped};
use crate::control::error::{ErrorKind, OpResult, Remedy};
use crate::control::manifest::{self, Deployment, Manifest};
use crate::control::rollout::propose::RolloutOptions;
use crate::control::state::live::LiveFleet;
use crate::control::state::snapshot::{FleetSnapshot, Member};
use crate::protocol::names::{ContainerName, DeploymentName};
use crate::protocol::rollout::State;
use crate::protocol::spec::ImageRef;
use crate::protocol::spec::{Container, Restart, Source, Spec};
use crate::protocol::workload::WorkloadState;
use crate::sys::text;
use anyhow::{Result, anyhow, bail, ensure};
use serde_json::{Value, json};

#[derive(Debug, Clone)]
pub enum Edit {
    Patch(Value),
    /// A patch of one container's keys.
    Container(Option<ContainerName>, Value),
    Images(Vec<(Option<ContainerName>, String)>),
    Scale(Option<ContainerName>, u32),
    /// With the keys to set, or null to turn it off.
    Autoscale(Option<ContainerName>, Value),
}

fn named<'a>(spec: &'a Spec, name: &ContainerName) -> Result<(&'a ContainerName, &'a Container)> {
    let names: Vec<&str> = spec.containers.keys().map(ContainerName::as_str).collect();
    spec.containers
        .get_key_value(name)
        .ok_or_else(|| anyhow!("no such container: {}", text::not_one_of(name.as_str(), &names)))
}

/// The container that is named, or else the only one.
fn single<'a>(spec: &'a Spec, name: Option<&ContainerName>) -> Result<&'a ContainerName> {
    match (name, &Vec::from_iter(spec.containers.keys())[..]) {
        (Some(name), _) => Ok(named(spec, name)?.0),
        (None, [only]) => Ok(only),
        (None, all) => bail!(
            "name one of its containers: {}",
            all.iter().map(|name| name.as_str()).collect::<Vec<_>>().join(", ")
        ),
    }
}

/// The container that is named, or else all but the jobs. `copies` is how many each is to have at most.
fn scalable<'a>(
    Deployment { name, spec, .. }: &'a Deployment,
    container: Option<&ContainerName>,
    copies: u64,
) -> Result<Vec<&'a ContainerName>> {
    if let Some(container) = container {
        return Ok(vec![named(spec, container)?.0]);
    }
    let has_services = spec.containers.values().any(|one| one.restart == Restart::Always);
    let chosen: Vec<_> = spec
        .containers
        .iter()
        .filter(|(_, one)| one.restart == Restart::Always || !has_services)
        .collect();
    let has_data = |one: &Container| {
        one.volumes.iter().any(|mount| !mount.read_only && mount.source != Source::Unnamed)
    };
    if let Some((container, _)) =
        chosen.iter().find(|(_, one)| copies > 1 && chosen.len() > 1 && has_data(one))
    {
        bail!(
            "copies of {container} would all write to one volume; name the container to scale, as in {name}/{container}"
        );
    }
    Ok(chosen.into_iter().map(|(name, _)| name).collect())
}

impl Edit {
    /// What the deployment's history says of this edit.
    pub fn cause(&self) -> String {
        match self {
            Self::Patch(_) | Self::Container(..) => "patch".into(),
            Self::Images(_) => "set image".into(),
            Self::Scale(_, replicas) => format!("scale to {replicas}"),
            Self::Autoscale(..) => "autoscale".into(),
        }
    }

    /// How many devices have rolled the current version back, and would try it again after this edit.
    pub(crate) fn retries(&self, fleet: FleetSnapshot<'_>, name: &DeploymentName) -> usize {
        let has_rolled_back = |member: &Member<'_>| {
            member.workload(name).is_some_and(|one| one.state == WorkloadState::RolledBack)
        };
        if self.is_scaling() { fleet.members().filter(has_rolled_back).count() } else { 0 }
    }

    fn is_scaling(&self) -> bool {
        matches!(self, Self::Scale(..) | Self::Autoscale(..))
    }

    fn patch(&self, current: &Deployment) -> Result<Value> {
        let all = |names: Vec<&ContainerName>, keys: Value| {
            names.into_iter().map(|name| (name.to_string(), keys.clone())).collect()
        };
        let has_containers = !current.spec.containers.is_empty();
        ensure!(
            has_containers || matches!(self, Self::Patch(_)),
            "{} has only a [host], and no container",
            current.name
        );
        let containers: Value = match self {
            Self::Patch(patch) => {
                ensure!(
                    patch.is_object(),
                    "a merge patch is a JSON object, such as {{\"containers\":{{\"web\":{{\"replicas\":2}}}}}}"
                );
                return Ok(patch.clone());
            }
            Self::Container(name, keys) => {
                all(vec![single(&current.spec, name.as_ref())?], keys.clone())
            }
            Self::Images(images) => {
                let each = images.iter().map(|(name, image)| {
                    Ok((
                        single(&current.spec, name.as_ref())?.to_string(),
                        json!({ "image": image }),
                    ))
                });
                each.collect::<Result<_>>()?
            }
            Self::Scale(name, replicas) => all(
                scalable(current, name.as_ref(), (*replicas).into())?,
                json!({ "replicas": replicas }),
            ),
            Self::Autoscale(name, keys) => all(
                scalable(current, name.as_ref(), keys["max"].as_u64().unwrap_or(0))?,
                json!({ "autoscale": keys }),
            ),
        };
        Ok(json!({ "containers": containers }))
    }

    /// What the edit would do, and `options` as they suit the edit: scaling takes no waves.
    pub(crate) async fn prepare(
        &self,
        fleet: &mut LiveFleet,
        name: &DeploymentName,
        mut options: RolloutOptions,
        pinning: &Pinning,
        delivery: &DeliveryOptions,
    ) -> OpResult<(Preview, RolloutOptions, Shipment)> {
        let entry = change::planned(&fleet.plan, name)?;
        let generation = entry.generation;
        match entry.course().map(|rollout| rollout.state) {
            // Without waves, it would carry the rollout's candidate to every device at once.
            Some(state) if self.is_scaling() => {
                let cause = format!("a rollout of {name} is {}", state.as_str());
                return Err(ErrorKind::Conflict
                    .because(cause)
                    .with(Remedy::FinishOrUndo(name.clone())));
            }
            // An edit may be just what mends it.
            Some(State::Halted) => {}
            _ => drop(change::amendable(&fleet.plan, fleet.snapshot(), name, &options)?),
        }
        let current = change::current(fleet, name).await?.ok_or_else(|| {
            ErrorKind::NotFound
                .because(format!("the spec of {name} is gone from the server; apply it again"))
        })?;
        let mut manifests = [self.apply_to(&current)?];
        scoped::name_secrets(fleet, &mut manifests[0].deployment.spec, &entry.secrets)?;
        scoped::confine(fleet, &mut manifests[0].deployment)?;
        // What was applied unpinned stays so.
        let mut spared =
            Vec::from_iter(current.spec.containers.values().map(|one| one.image.clone()));
        // A delivered image that is named again may have been built again.
        if let Self::Images(named) = self {
            let named =
                Vec::from_iter(named.iter().filter_map(|(_, one)| one.parse::<ImageRef>().ok()));
            spared.retain(|one| {
                one.builds().is_empty() || !named.contains(&one.with_builds(Vec::new()))
            });
        }
        let pinning = &Pinning { spared, ..pinning.clone() };
        let shipment =
            delivery::pin(fleet, &mut manifests, delivery, pinning, |_: &str| Ok(())).await?;
        resolve::resolve(fleet, &mut manifests, pinning).await?;
        if self.is_scaling() {
            options.waves = Some(Vec::new());
        }
        let [manifest] = manifests;
        let mut preview = change::preview(fleet, manifest.deployment).await?;
        preview.amends = Some(generation);
        Ok((preview, options, shipment))
    }

    fn apply_to(&self, current: &Deployment) -> Result<Manifest> {
        let mut document = manifest::to_json(current);
        json_patch::merge(&mut document, &self.patch(current)?);
        let manifest = manifest::from_json(&document, current.name.as_str())?;
        ensure!(
            manifest.deployment.name == current.name,
            "a patch can't rename a deployment; apply it under the new name"
        );
        Ok(manifest)
    }
}
