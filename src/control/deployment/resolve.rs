//! Checks manifests against the fleet's secrets, and pins their images.

use super::{registry, secrets};
use crate::config::document::{Problem, Problems};
use crate::control::error::{ErrorKind, OpResult};
use crate::control::manifest::Manifest;
use crate::control::state::live::LiveFleet;
use crate::protocol::login::Login;
use crate::protocol::spec::{Container, ImageRef};
use anyhow::{Result, bail};
use std::collections::BTreeMap;
use tokio::task::spawn_blocking;

#[derive(Debug, Clone, Default)]
pub struct Pinning {
    pub off: bool,
    /// Registries to ask over plain HTTP, or without checking their certificates.
    pub insecure: Vec<String>,
    /// Tags that stay as they are.
    pub spared: Vec<ImageRef>,
}

impl Pinning {
    pub(super) fn is_insecure(&self, image: &ImageRef) -> bool {
        self.insecure.iter().any(|host| host == image.registry())
    }
}

/// Reports every problem at once, each with its file and line.
pub(crate) async fn resolve(
    fleet: &LiveFleet,
    manifests: &mut [Manifest],
    pinning: &Pinning,
) -> OpResult<()> {
    let mut problems = Vec::new();
    for manifest in manifests {
        problems.extend(missing_secrets(fleet, manifest).await?);
        if !pinning.off && !manifest.deployment.spec.is_delivered() && problems.is_empty() {
            problems.extend(pin(fleet, manifest, pinning).await?);
        }
    }
    let Some(&(kind, _)) = problems.first() else { return Ok(()) };
    Err(kind.caused_by(Problems(problems.into_iter().map(|(_, problem)| problem).collect())))
}

async fn missing_secrets(
    fleet: &LiveFleet,
    manifest: &Manifest,
) -> OpResult<Vec<(ErrorKind, Problem)>> {
    let mut problems = Vec::new();
    for (container, one) in &manifest.deployment.spec.containers {
        let used = one.secrets.values().map(|name| ("secrets", name));
        for (key, name) in
            used.chain(one.registry_secret.iter().map(|name| ("registry_secret", name)))
        {
            if !secrets::exists(&fleet.bucket, &fleet.plan, name).await? {
                let message =
                    format!("there is no secret {name}; run `fleetctl secret set {name}` first");
                problems.push((
                    ErrorKind::NotFound,
                    manifest.place_of(container, key).problem(message),
                ));
            }
        }
    }
    Ok(problems)
}

async fn pin(
    fleet: &LiveFleet,
    manifest: &mut Manifest,
    pinning: &Pinning,
) -> OpResult<Vec<(ErrorKind, Problem)>> {
    let mut loose = manifest.deployment.spec.containers.clone();
    loose.retain(|_, one| {
        !one.image.is_pinned() && !one.image.is_local() && !pinning.spared.contains(&one.image)
    });
    // Each tag is asked for once, so containers that share one get the same bytes.
    let mut asked = BTreeMap::new();
    for one in loose.values() {
        if !asked.contains_key(&one.image) {
            let image = one.image.clone();
            let login = login(fleet, one).await?;
            let insecure = pinning.is_insecure(&image);
            asked.insert(
                &one.image,
                spawn_blocking(move || registry::pin(&image, login.as_ref(), insecure)),
            );
        }
    }
    let mut answers = BTreeMap::new();
    for (image, answer) in asked {
        answers.insert(image, answer.await.map_err(|error| ErrorKind::Failed.caused_by(error))?);
    }
    let mut problems = Vec::new();
    for (name, Container { image, .. }) in &loose {
        match &answers[image] {
            Ok(pinned) => {
                let containers = &mut manifest.deployment.spec.containers;
                containers.entry(name.clone()).and_modify(|one| one.image = pinned.clone());
            }
            Err(cause) => {
                let place = manifest.place_of(name, "image");
                problems.push((cause.kind(), place.problem(format!("can't pin {image}: {cause}"))));
            }
        }
    }
    Ok(problems)
}

/// The login that devices will use. If each has its own, or the operator may not read it, the operator's
/// stands in.
pub(super) async fn login(fleet: &LiveFleet, container: &Container) -> Result<Option<Login>> {
    let place = container.image.place();
    if let Some(name) =
        container.registry_secret.as_ref().filter(|_| fleet.bucket.require_deployer().is_ok())
        && let Some(value) = secrets::value(&fleet.bucket, None, name).await?
    {
        return Login::parse(&value.0, &place)
            .map(Some)
            .or_else(|cause| bail!("the secret {name} {cause}"));
    } else if !fleet.uses_local_logins {
        return Ok(None);
    }
    Ok(registry::logins::find(container.image.registry(), &place).await)
}
