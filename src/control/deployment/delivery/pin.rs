//! Reads the images of a manifest that the fleet is to deliver, and names their builds in its spec.

use super::origin::{Archive, Build, Origin};
use super::work::{DeliveryOptions, ImageSource, Shipment, blocking};
use crate::config::document::Problems;
use crate::control::deployment::registry::{self, PinError, Repository};
use crate::control::deployment::resolve::{self, Pinning};
use crate::control::error::{ErrorKind, OpResult};
use crate::control::manifest::Manifest;
use crate::control::state::live::LiveFleet;
use crate::protocol::login::Login;
use crate::protocol::spec::{Builds, ImageRef, Spec};
use crate::protocol::stored::Stored;
use anyhow::{Context, Result, bail};
use serde_json::{Value, json};
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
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
    /// The change needs no other image, so an archive's name for it doesn't matter.
    pub is_only: bool,
    /// For podman to save it to.
    pub spool: PathBuf,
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
    fn locate(&self) -> Result<(ImageRef, Origin, Vec<Value>, Option<ImageSource>)> {
        let Self { image, login, is_insecure, .. } = self;
        for source in self.sources.iter().chain(image.is_local().then_some(&ImageSource::Podman)) {
            let (archive, is_only) = match source {
                ImageSource::Podman => (Archive::of_podman(image, &self.spool)?, true),
                ImageSource::Archive(path) => (
                    Some(Archive::open(path).with_context(|| path.display().to_string())?),
                    self.is_only,
                ),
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
        let entry = json!({ "digest": name.to_string().rsplit('@').next() });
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

/// Gives the builds that it found, for [`super::ship`] to read their layers from.
pub(crate) async fn pin(
    fleet: &LiveFleet,
    manifests: &mut [Manifest],
    options: &DeliveryOptions,
    pinning: &Pinning,
) -> OpResult<Shipment> {
    let is_delivered = |one: &Manifest| options.through_fleet.unwrap_or(one.through_fleet);
    let mut manifests = Vec::from_iter(manifests.iter_mut().filter(|one| is_delivered(one)));
    if manifests.is_empty() && !options.is_plain() {
        return Err(
            ErrorKind::Invalid.because("--platform and --images-from need --delivery fleet")
        );
    }
    let kept = |image: &ImageRef| {
        let delivered = pinning.spared.iter().filter(|one| !one.builds().is_empty());
        delivered
            .into_iter()
            .find(|one| one.with_builds(Builds::new()) == *image && options.is_plain())
    };
    let images = manifests.iter().flat_map(|one| one.deployment.spec.containers.values());
    let is_only = BTreeSet::from_iter(images.map(|one| &one.image)).len() == 1;
    let (mut shipment, mut unused) = (Shipment::default(), options.sources.clone());
    for manifest in &mut manifests {
        let selected = fleet.snapshot().selected(&manifest.deployment.selector);
        let mut platforms =
            BTreeSet::from_iter(selected.filter_map(|member| member.platform().map(String::from)));
        platforms.extend(options.platforms.iter().cloned());
        if platforms.is_empty() {
            platforms.extend(PLATFORMS.map(String::from));
        }
        let mut pinned = BTreeMap::new();
        for (name, one) in manifest.deployment.spec.containers.clone() {
            if pinned.contains_key(&one.image) {
                continue;
            } else if let Some(same) = kept(&one.image) {
                pinned.insert(one.image, same.clone());
                continue;
            }
            let search = Search {
                image: one.image.clone(),
                login: resolve::login(fleet, &one).await?,
                is_insecure: pinning.is_insecure(&one.image),
                sources: options.sources.clone(),
                is_only,
                spool: shipment.workshop()?.new_path(),
                platforms: platforms.clone(),
            };
            let found = blocking(move || search.run()).await.and_then(|found| {
                let has = |platform: &&String| found.builds.iter().any(|(own, _)| own == *platform);
                let lacking = options.platforms.iter().find(|one| !has(one)).cloned();
                match lacking.or(found
                    .builds
                    .is_empty()
                    .then(|| Vec::from_iter(platforms.clone()).join(", ")))
                {
                    Some(lacking) => bail!(
                        "it has no build for {lacking}, only for {}",
                        found.offered.join(", ")
                    ),
                    None => Ok(found),
                }
            });
            let Found { name, builds, source, .. } = found.map_err(|cause| {
                let kind = cause.downcast_ref().map_or(ErrorKind::Invalid, PinError::kind);
                let words = format!("can't read {}: {cause:#}", one.image);
                let words = words.replace(", or apply with --no-pin", "");
                kind.caused_by(Problems::from(manifest.place_of(&name, "image").problem(words)))
            })?;
            unused.retain(|other| Some(other) != source.as_ref());
            let ids = builds.iter().map(|(platform, build)| (platform.clone(), build.id.clone()));
            pinned.insert(one.image, name.with_builds(ids.collect()));
            shipment
                .builds
                .extend(builds.into_iter().map(|(_, one)| (one.id.clone(), Arc::new(one))));
        }
        let spec = &mut manifest.deployment.spec;
        spec.containers.values_mut().for_each(|one| one.image = pinned[&one.image].clone());
        spec.v = Spec::NEWEST;
    }
    match unused.first() {
        None => Ok(shipment),
        Some(source) => {
            Err(ErrorKind::NotFound.because(format!("{source} has none of these images by name")))
        }
    }
}
