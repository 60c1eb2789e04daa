//! Reads the images of a manifest that the fleet is to deliver, and names their builds in its spec.

use super::builder::{self, Tell};
use super::origin::{Archive, Build, Origin};
use super::work::{DeliveryOptions, ImageSource, Shipment, blocking};
use crate::config::document::Problems;
use crate::control::deployment::change;
use crate::control::deployment::registry::{self, PinError, Repository};
use crate::control::deployment::resolve::{self, Pinning};
use crate::control::error::{ErrorKind, OpResult};
use crate::control::manifest::Manifest;
use crate::control::manifest::recipe::Recipe;
use crate::control::state::live::LiveFleet;
use crate::protocol::login::Login;
use crate::protocol::selector::Selector;
use crate::protocol::spec::{Builds, Container, ImageRef, Spec};
use crate::protocol::stored::Stored;
use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::sync::Arc;

/// Those that there is an agent for.
pub(crate) const PLATFORMS: [&str; 4] = ["amd64", "arm64", "arm/v7", "arm/v6"];

/// How to find one image.
pub(super) struct Search {
    pub image: ImageRef,
    pub login: Option<Login>,
    pub is_insecure: bool,
    /// Tried first, in order.
    pub sources: Vec<ImageSource>,
    /// The change needs no other image, so an archive needn't name it.
    pub is_only: bool,
    pub platforms: BTreeSet<String>,
}

pub(super) struct Found {
    /// Pinned, if it is a registry's.
    name: ImageRef,
    pub builds: Vec<(String, Build)>,
    offered: Vec<String>,
    source: Option<ImageSource>,
}

impl Search {
    /// In the container's registry alone.
    pub(super) async fn registry(
        fleet: &LiveFleet,
        container: &Container,
        pinning: &Pinning,
        platforms: BTreeSet<String>,
    ) -> Result<Self> {
        Ok(Self {
            image: container.image.clone(),
            login: resolve::login(fleet, container).await?,
            is_insecure: pinning.is_insecure(&container.image),
            sources: Vec::new(),
            is_only: false,
            platforms,
        })
    }

    fn locate(&self) -> Result<(ImageRef, Origin, Vec<Value>, Option<ImageSource>)> {
        let Self { image, login, is_insecure, .. } = self;
        for source in self.sources.iter().chain(image.is_local().then_some(&ImageSource::Podman)) {
            let (archive, is_only) = match source {
                ImageSource::Podman => (Archive::of_podman(image)?, true),
                ImageSource::Archive(path) => {
                    let archive = File::open(path).map_err(Into::into).and_then(Archive::read);
                    (Some(archive.with_context(|| path.display().to_string())?), self.is_only)
                }
            };
            let Some(archive) = archive else { continue };
            let entries = archive.find(image, is_only)?;
            if !entries.is_empty() {
                return Ok((
                    image.clone(),
                    Origin::Archive(archive),
                    entries,
                    Some(source.clone()),
                ));
            }
        }
        if image.is_local() {
            bail!(
                "this machine's podman doesn't have it; build it, or name an archive with --images-from"
            );
        }
        let name = match image.is_pinned() {
            true => image.clone(),
            false => registry::pin(image, login.as_ref(), *is_insecure)?,
        };
        let entry = json!({ "digest": name.digest().map(|hash| format!("sha256:{hash}")) });
        let repository = Repository::new(name.clone(), login.clone(), *is_insecure);
        Ok((name, Origin::Registry(repository), vec![entry], None))
    }

    pub(super) fn run(self) -> Result<Found> {
        let (name, origin, entries, source) = self.locate()?;
        let (offer, origin, mut builds) = (origin.offer(entries)?, Arc::new(origin), Vec::new());
        for platform in self.platforms {
            builds.extend(offer.build(&origin, &platform)?.map(|build| (platform, build)));
        }
        Ok(Found { name, builds, offered: offer.platforms.names, source })
    }
}

/// Pins the images of one change.
struct Pinner<'a, T> {
    fleet: &'a LiveFleet,
    options: &'a DeliveryOptions,
    pinning: &'a Pinning,
    is_only: bool,
    shipment: Shipment,
    /// The sources that have given no image yet.
    unused: Vec<ImageSource>,
    tell: T,
}

impl<T: Tell> Pinner<'_, T> {
    /// Those of the selected devices, or else all.
    fn platforms(&self, selector: &Selector) -> BTreeSet<String> {
        let own = self.fleet.snapshot().selected(selector).filter_map(|member| member.platform());
        let own = BTreeSet::from_iter(own.map(String::from));
        if own.is_empty() && self.options.platforms.is_empty() {
            PLATFORMS.map(String::from).into()
        } else {
            own
        }
    }

    async fn build(&mut self, recipe: &Recipe, selector: &Selector) -> Result<Found> {
        let own = self.fleet.snapshot().selected(selector).filter_map(|member| member.platform());
        let platforms =
            BTreeSet::from_iter(own.chain(self.options.platforms.iter().map(String::as_str)));
        ensure!(
            !platforms.is_empty(),
            "no device matches {selector} yet; name a processor with --platform"
        );
        let mut found = Found {
            name: recipe.image.clone(),
            builds: Vec::new(),
            offered: Vec::new(),
            source: None,
        };
        for platform in platforms {
            let build = builder::build(recipe, platform, &mut self.tell).await?;
            found.builds.push((platform.into(), build));
        }
        Ok(found)
    }

    async fn image(
        &mut self,
        one: &Container,
        platforms: &BTreeSet<String>,
        planned: &[ImageRef],
    ) -> Result<ImageRef> {
        // An edit keeps the builds of an image that it doesn't touch.
        let mut delivered = self.pinning.spared.iter().filter(|old| !old.builds().is_empty());
        let kept = delivered.find(|old| old.with_builds(Builds::new()) == one.image);
        if let Some(kept) = kept.filter(|_| self.options.is_plain()) {
            return Ok(kept.clone());
        }
        let wanted = platforms.iter().chain(&self.options.platforms).cloned().collect();
        let search = Search {
            sources: self.options.sources.clone(),
            is_only: self.is_only,
            ..Search::registry(self.fleet, one, self.pinning, wanted).await?
        };
        let found = blocking(move || search.run()).await?;
        let Found { builds, offered, source, .. } = &found;
        let lacks = |platform: &&String| builds.iter().all(|(own, _)| own != *platform);
        // Some of the devices' platforms may be lacking, and those devices are then named.
        let suits_none = platforms.iter().all(|one| lacks(&one));
        let required = platforms.iter().filter(|_| suits_none).chain(&self.options.platforms);
        let lacking = Vec::from_iter(required.filter(lacks).cloned()).join(", ");
        ensure!(
            lacking.is_empty(),
            "it has no build for {lacking}, only for {}",
            offered.join(", ")
        );
        self.unused.retain(|other| Some(other) != source.as_ref());
        Ok(self.take(found, planned))
    }

    /// Adds the builds to the shipment, and gives the image with their ids.
    fn take(&mut self, Found { name, builds, .. }: Found, planned: &[ImageRef]) -> ImageRef {
        let ids: Builds =
            builds.iter().map(|(platform, build)| (platform.clone(), build.id.clone())).collect();
        self.shipment
            .builds
            .extend(builds.into_iter().map(|(_, one)| (one.id.clone(), Arc::new(one))));
        // The same image keeps the builds that were sent for other platforms.
        let is_same = |old: &&ImageRef| {
            old.with_builds(Builds::new()) == name
                && ids.iter().all(|one| old.builds().contains(one))
        };
        planned.iter().find(is_same).cloned().unwrap_or_else(|| name.with_builds(ids))
    }

    async fn manifest(&mut self, manifest: &mut Manifest) -> OpResult<()> {
        let platforms = self.platforms(&manifest.deployment.selector);
        let current = change::current(self.fleet, &manifest.deployment.name).await?;
        let planned = Vec::from_iter(
            current.into_iter().flat_map(|old| old.spec.containers).map(|(_, one)| one.image),
        );
        // Each tag is asked for once, so containers that share one get the same bytes.
        let containers = manifest.deployment.spec.containers.clone();
        let distinct = BTreeMap::from_iter(
            containers.iter().rev().map(|(name, one)| (&one.image, (name, one))),
        );
        for (image, (name, one)) in distinct {
            let pinned = match manifest.recipes.iter().find(|recipe| recipe.image == *image) {
                Some(recipe) => {
                    let found = self.build(recipe, &manifest.deployment.selector).await.map_err(
                        |cause| {
                            let words = format!("can't build {name}: {cause:#}");
                            ErrorKind::Invalid
                                .caused_by(Problems::from(recipe.place.problem(words)))
                        },
                    )?;
                    Ok(self.take(found, &planned))
                }
                None => self.image(one, &platforms, &planned).await,
            };
            let pinned = pinned.map_err(|cause| {
                let kind = cause.downcast_ref().map_or(ErrorKind::Invalid, PinError::kind);
                let words =
                    format!("can't read {image}: {cause:#}").replace(registry::OR_NO_PIN, "");
                kind.caused_by(Problems::from(manifest.place_of(name, "image").problem(words)))
            })?;
            let all = manifest.deployment.spec.containers.values_mut();
            all.filter(|other| other.image == *image)
                .for_each(|other| other.image = pinned.clone());
        }
        manifest.deployment.spec.v = Spec::NEWEST;
        Ok(())
    }
}

/// Gives the builds that it found, for [`super::ship`] to read their layers from.
pub(crate) async fn pin(
    fleet: &LiveFleet,
    manifests: &mut [Manifest],
    options: &DeliveryOptions,
    pinning: &Pinning,
    tell: impl Tell,
) -> OpResult<Shipment> {
    if options.through_fleet == Some(false) && manifests.iter().any(|one| !one.recipes.is_empty()) {
        return Err(
            ErrorKind::Invalid.because("what is built goes through the fleet, not a registry")
        );
    }
    let is_delivered = |one: &Manifest| options.through_fleet.unwrap_or(one.through_fleet);
    let manifests = Vec::from_iter(manifests.iter_mut().filter(|one| is_delivered(one)));
    if manifests.is_empty() && !options.is_plain() {
        return Err(
            ErrorKind::Invalid.because("--platform and --images-from need --delivery fleet")
        );
    }
    let images = manifests.iter().flat_map(|one| one.deployment.spec.containers.values());
    let is_only = BTreeSet::from_iter(images.map(|one| &one.image)).len() == 1;
    let (shipment, unused) = (Shipment::default(), options.sources.clone());
    let mut pinner = Pinner { fleet, options, pinning, is_only, shipment, unused, tell };
    for manifest in manifests {
        pinner.manifest(manifest).await?;
    }
    match pinner.unused.first() {
        None => Ok(pinner.shipment),
        Some(source) => Err(ErrorKind::NotFound.because(format!(
            "{source} has none of these images; save them under the names that the manifest has"
        ))),
    }
}
