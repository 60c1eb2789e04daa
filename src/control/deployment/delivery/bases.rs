//! The older images that a deployment's devices may hold, which patches start from.

use super::origin::Build;
use super::pin::Search;
use super::work::blocking;
use crate::control::deployment::preview::Preview;
use crate::control::deployment::resolve::Pinning;
use crate::control::error::OpResult;
use crate::control::rollout::history;
use crate::control::state::live::LiveFleet;
use crate::control::state::snapshot::Member;
use crate::protocol::delivery::{Catalogue, Holding};
use crate::protocol::names::{ContainerName, DeploymentName};
use crate::protocol::spec::{Container, ImageRef, Spec, SpecHash};
use crate::protocol::upgrade::BlobHash;
use anyhow::{Context, Result};
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

/// Each costs a patch for every layer that differs.
const MOST_VERSIONS: usize = 6;

/// Where the layers of a build can be read.
#[derive(Clone)]
pub(super) enum Supply {
    Stored(Arc<Catalogue>),
    Origin(Arc<Build>),
}

#[derive(Clone)]
pub(super) struct Base {
    pub holding: Holding,
    pub supply: Supply,
}

/// The versions that the devices run, the most common first, and those that they may yet get.
pub(super) struct Versions<'a> {
    fleet: &'a LiveFleet,
    name: &'a DeploymentName,
    pinning: &'a Pinning,
    specs: Vec<(SpecHash, Spec)>,
    read: BTreeMap<(ImageRef, String), Option<Base>>,
    /// Of images that could not be read.
    pub warnings: Vec<String>,
}

/// The start of the hashes of the specs whose images a device has.
fn held_specs<'a>(member: &Member<'a>, name: &DeploymentName) -> Option<&'a str> {
    let workload = member.workload(name)?;
    workload.running.as_deref().or((!workload.pods.is_empty()).then_some(&workload.spec))
}

impl<'a> Versions<'a> {
    pub(super) async fn of(
        fleet: &'a LiveFleet,
        preview: &'a Preview,
        pinning: &'a Pinning,
    ) -> OpResult<Self> {
        let name = &preview.new.name;
        let mut devices = BTreeMap::<&str, usize>::new();
        for member in fleet.snapshot().selected(&preview.new.selector) {
            held_specs(&member, name)
                .into_iter()
                .for_each(|spec| *devices.entry(spec).or_default() += 1);
        }
        let planned = fleet.plan.entry(name).into_iter().flat_map(|entry| entry.versions());
        let mut hashes = Vec::from_iter(planned.map(|entry| entry.spec.clone()));
        let past = history::read(&fleet.bucket, name).await.unwrap_or_default().revisions;
        for hash in past.into_iter().rev().map(|revision| revision.entry.spec) {
            if devices.contains_key(hash.short()) && !hashes.contains(&hash) {
                hashes.push(hash);
            }
        }
        hashes.sort_by_key(|hash| Reverse(devices.get(hash.short())));
        let mut specs = Vec::new();
        for hash in hashes.into_iter().take(MOST_VERSIONS) {
            specs.extend(fleet.bucket.spec(&hash).await?.map(|spec| (hash, spec)));
        }
        Ok(Self { fleet, name, pinning, specs, read: BTreeMap::new(), warnings: Vec::new() })
    }

    async fn find(&self, old: &Container, platform: &str) -> Result<Option<Base>> {
        if let Some((_, id)) = old.image.builds().iter().find(|(own, _)| own == platform) {
            let catalogue =
                self.fleet.bucket.catalogue(id).await?.context("it is no longer stored")?;
            let layers = catalogue.layers.iter().map(|layer| layer.hash.clone()).collect();
            let holding = Holding { id: id.clone(), layers };
            return Ok(Some(Base { holding, supply: Supply::Stored(catalogue.into()) }));
        } else if old.image.is_local() || !old.image.builds().is_empty() {
            return Ok(None);
        }
        let search =
            Search::registry(self.fleet, old, self.pinning, [platform.into()].into()).await?;
        Ok(blocking(move || search.run()).await?.builds.pop().map(|(_, build)| {
            let layers = build.layers.iter().map(|(hash, ..)| hash.clone()).collect();
            Base {
                holding: Holding { id: build.id.clone(), layers },
                supply: Supply::Origin(build.into()),
            }
        }))
    }

    async fn base(&mut self, old: &Container, platform: &str) -> Option<Base> {
        let key = (old.image.clone(), platform.to_owned());
        if !self.read.contains_key(&key) {
            let found = self.find(old, platform).await.unwrap_or_else(|cause| {
                self.warnings.push(format!("no patch from {}: {cause:#}", old.image.brief()));
                None
            });
            self.read.insert(key.clone(), found);
        }
        self.read[&key].clone()
    }

    /// What the container had in each version, under its name or from its repository.
    pub(super) async fn bases(
        &mut self,
        name: &ContainerName,
        image: &ImageRef,
        (platform, id): (&str, &BlobHash),
    ) -> Vec<Base> {
        let forebears = Vec::from_iter(self.specs.iter().filter_map(|(_, spec)| {
            let kin = spec.containers.values().find(|old| old.image.place() == image.place());
            spec.containers.get(name).or(kin).cloned()
        }));
        let mut bases = Vec::new();
        for old in forebears
            .into_iter()
            .filter(|old| old.image.builds().iter().all(|(_, other)| other != id))
        {
            bases.extend(self.base(&old, platform).await);
        }
        bases
    }

    /// The images that a device has of this deployment. Only those that [`Self::bases`] has read have layers.
    pub(super) fn holdings(&self, member: &Member<'_>) -> Vec<Holding> {
        let held = held_specs(member, self.name);
        let spec = self.specs.iter().filter(|(hash, _)| Some(hash.short()) == held);
        let images = spec.flat_map(|(_, spec)| spec.containers.values());
        let holding = |old: &Container| {
            let platform = member.platform()?;
            let read =
                self.read.get(&(old.image.clone(), platform.into())).and_then(Option::as_ref);
            let unread = || {
                Some(Holding {
                    id: old.image.on_device(platform).ok()?.delivered_id()?,
                    layers: Vec::new(),
                })
            };
            read.map(|base| base.holding.clone()).or_else(unread)
        };
        images.filter_map(holding).collect()
    }
}
