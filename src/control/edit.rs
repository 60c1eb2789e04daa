//! Changes to a deployment that is in the plan. Each is a JSON merge patch of its manifest, and is
//! checked as `apply` checks a file.

use super::census::Census;
use super::deploy::{self, Deployment, Preview};
use super::manifest;
use super::resolve::{self, Pinning};
use super::rollout::Manner;
use crate::protocol::names::{ContainerName, DeploymentName};
use crate::protocol::rollout::State;
use crate::protocol::spec::{Container, Restart, Source, Spec};
use crate::protocol::workload::WorkloadState;
use crate::sys::text;
use anyhow::{Context, Result, anyhow, bail, ensure};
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
    /// For the history.
    pub fn cause(&self) -> String {
        match self {
            Self::Patch(_) | Self::Container(..) => "patch".into(),
            Self::Images(_) => "set image".into(),
            Self::Scale(_, replicas) => format!("scale to {replicas}"),
            Self::Autoscale(..) => "autoscale".into(),
        }
    }

    /// Why the edit needs the operator's consent, other than for a removal.
    pub fn hazard(&self, census: &Census, name: &DeploymentName) -> Option<String> {
        let rolled_back = census
            .members()
            .filter(|member| {
                member.workload(name).is_some_and(|one| one.state == WorkloadState::RolledBack)
            })
            .count();
        (self.is_scaling() && rolled_back > 0).then(|| {
            format!("This version of {name} was rolled back on {rolled_back} of the devices, and scaling makes them try it again; `fleetctl rollout undo {name}` first avoids that.")
        })
    }

    fn is_scaling(&self) -> bool {
        matches!(self, Self::Scale(..) | Self::Autoscale(..))
    }

    fn patch(&self, current: &Deployment) -> Result<Value> {
        let all = |names: Vec<&ContainerName>, keys: Value| {
            names.into_iter().map(|name| (name.to_string(), keys.clone())).collect()
        };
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

    /// What the edit would do, and `manner` as it suits the edit: scaling takes no waves.
    pub async fn preview(
        &self,
        census: &mut Census,
        name: &DeploymentName,
        mut manner: Manner,
        pinning: &Pinning,
    ) -> Result<(Preview, Manner)> {
        let entry = census
            .plan
            .entry(name)
            .with_context(|| format!("the plan has no deployment {name}"))?;
        match entry.course().map(|course| course.state) {
            // It would carry the candidate to every device at once.
            Some(state) if self.is_scaling() => bail!(
                "a rollout of {name} is {}; finish it or `fleetctl rollout undo {name}` first",
                state.as_str()
            ),
            // An edit may be just what mends it.
            Some(State::Halted) => {}
            _ => drop(deploy::amendable(&census.plan, census, name, &manner)?),
        }
        let current = deploy::current(census, name).await?.with_context(|| {
            format!("the spec of {name} is gone from the server; apply it again")
        })?;
        let (mut document, amends) = (manifest::to_json(&current), Some(entry.generation));
        json_patch::merge(&mut document, &self.patch(&current)?);
        let mut manifests = [manifest::from_json(&document, name.as_str())?];
        ensure!(
            manifests[0].deployment.name == *name,
            "a patch can't rename a deployment; apply it under the new name"
        );
        // What was applied unpinned stays so.
        let spared = current.spec.containers.values().map(|one| one.image.clone()).collect();
        resolve::resolve(census, &mut manifests, &Pinning { spared, ..pinning.clone() }).await?;
        if self.is_scaling() {
            manner.waves = Some(Vec::new());
        }
        let [manifest] = manifests;
        let mut preview = deploy::preview(census, manifest.deployment).await?;
        preview.amends = amends;
        Ok((preview, manner))
    }
}
