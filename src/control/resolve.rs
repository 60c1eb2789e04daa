//! Checks manifests against the fleet's secrets, and pins their images.

use super::census::Census;
use super::manifest::Manifest;
use super::{registry, secrets};
use crate::config::document::{Problem, Problems};
use crate::protocol::login::Login;
use crate::protocol::spec::{Container, ImageRef};
use anyhow::{Result, bail};
use std::collections::BTreeMap;

#[derive(Debug, Clone, Default)]
pub struct Pinning {
    pub off: bool,
    /// Registries to ask over plain HTTP, or without checking their certificates.
    pub insecure: Vec<String>,
    /// Tags that stay as they are.
    pub spared: Vec<ImageRef>,
}

pub async fn resolve(census: &Census, manifests: &mut [Manifest], pinning: &Pinning) -> Result<()> {
    let mut problems = Vec::new();
    for manifest in manifests {
        problems.extend(missing_secrets(census, manifest).await?);
        if !pinning.off && problems.is_empty() {
            problems.extend(pin(census, manifest, pinning).await?);
        }
    }
    if problems.is_empty() { Ok(()) } else { Err(Problems(problems).into()) }
}

async fn missing_secrets(census: &Census, manifest: &Manifest) -> Result<Vec<Problem>> {
    let mut problems = Vec::new();
    for (container, one) in &manifest.deployment.spec.containers {
        let used = one.secrets.values().map(|name| ("secrets", name));
        for (key, name) in
            used.chain(one.registry_secret.iter().map(|name| ("registry_secret", name)))
        {
            if !secrets::exists(&census.bucket, &census.plan, name).await? {
                let message =
                    format!("there is no secret {name}; run `fleetctl secret set {name}` first");
                problems.push(manifest.place_of(container, key).problem(message));
            }
        }
    }
    Ok(problems)
}

async fn pin(census: &Census, manifest: &mut Manifest, pinning: &Pinning) -> Result<Vec<Problem>> {
    let containers = manifest.deployment.spec.containers.clone().into_iter();
    let loose: Vec<_> = containers
        .filter(|(_, one)| {
            !one.image.is_pinned() && !one.image.is_local() && !pinning.spared.contains(&one.image)
        })
        .collect();
    // Each tag is asked for once, so containers that share one get the same bytes.
    let mut asked = BTreeMap::new();
    for (_, one) in &loose {
        if !asked.contains_key(&one.image) {
            let (image, login) = (one.image.clone(), login(census, one).await?);
            let insecure = pinning.insecure.iter().any(|host| host == image.registry());
            let answer = tokio::task::spawn_blocking(move || {
                registry::pin(&image, login.as_ref(), insecure)
            });
            asked.insert(&one.image, answer);
        }
    }
    let mut problems = Vec::new();
    for (image, answer) in asked {
        let answer = answer.await?;
        for (name, _) in loose.iter().filter(|(_, one)| one.image == *image) {
            match &answer {
                Ok(pinned) => drop(
                    manifest
                        .deployment
                        .spec
                        .containers
                        .entry(name.clone())
                        .and_modify(|one| one.image = pinned.clone()),
                ),
                Err(cause) => problems.push(
                    manifest.place_of(name, "image").problem(format!("can't pin {image}: {cause}")),
                ),
            }
        }
    }
    Ok(problems)
}

/// The login that devices will use. If each has its own, the operator's stands in.
async fn login(census: &Census, container: &Container) -> Result<Option<Login>> {
    let registry = container.image.registry();
    let Some(name) = &container.registry_secret else { return Ok(registry::local_login(registry)) };
    match secrets::value(&census.bucket, None, name).await? {
        Some(value) => Login::parse(&value.0, registry)
            .map(Some)
            .or_else(|cause| bail!("the secret {name} {cause}")),
        None => Ok(registry::local_login(registry)),
    }
}
