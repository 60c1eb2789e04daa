//! One image on its way: its catalogue is read, a route is chosen, the packs are downloaded, and podman
//! loads it. Whatever outdates the route has it chosen again.

use super::assembly;
use super::courier::{Courier, Turn};
use super::download::{Spell, Window, is_quick};
use super::meter::Meter;
use super::route::{MEGABYTE, Route};
use super::setback::Setback;
use crate::agent::link::Connection;
use crate::agent::parcel::Imports;
use crate::agent::runtime::{Fault, Runtime};
use crate::protocol::condition::HostCode;
use crate::protocol::delivery::{Catalogue, Holding, Pack, Way};
use crate::protocol::event::Level;
use crate::protocol::names::DeploymentName;
use crate::protocol::spec::ImageRef;
use crate::protocol::upgrade::BlobHash;
use crate::sys::task::{blocking, lock};
use async_nats::Client;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::Instant;

/// How long a pack that was of no use is not fetched again.
const SHUNNED_FOR: Duration = Duration::from_hours(1);

struct Errand<'a, R> {
    courier: &'a Courier,
    runtime: &'a R,
    image: &'a ImageRef,
    id: &'a BlobHash,
    deployment: &'a DeploymentName,
    connection: Connection,
    imports: Imports,
    meter: Meter<'a>,
    window: Window,
    began: Instant,
    /// It goes on from packs that were there.
    is_resumed: bool,
    has_met_rot: bool,
    catalogue: Option<Arc<Catalogue>>,
    /// With [`Turn::changes`] as it was.
    route: Option<(Route, u64)>,
}

/// Gives the runtime the build `id` as `image`. A lost link is waited out.
pub(in crate::agent) async fn deliver<R: Runtime>(
    courier: &Courier,
    runtime: &R,
    (image, id): (&ImageRef, &BlobHash),
    deployment: &DeploymentName,
) -> Result<(), Fault> {
    let mut errand = Errand {
        courier,
        runtime,
        image,
        id,
        deployment,
        connection: courier.connection.clone(),
        imports: courier.imports.clone(),
        meter: Meter::new(&courier.status, deployment, id),
        window: Window::default(),
        began: Instant::now(),
        is_resumed: false,
        has_met_rot: false,
        catalogue: None,
        route: None,
    };
    loop {
        match errand.advance().await {
            Ok(false) => {}
            Ok(true) => break,
            Err(setback) => errand.overcome(setback).await?,
        }
    }
    errand.raise(None);
    Ok(())
}

impl<R: Runtime> Errand<'_, R> {
    /// Waits for the link. Gives none if a file comes first, which may make the link needless.
    async fn online(&mut self) -> Option<Client> {
        let connection = &mut self.connection;
        tokio::select! {
            biased;
            Ok(()) = self.imports.changed() => {
                (self.catalogue, self.route) = (None, None);
                None
            }
            Some(client) = async { connection.wait_for(Option::is_some).await.ok()?.clone() } => Some(client),
            else => std::future::pending().await,
        }
    }

    /// Does the next thing, and tells whether the image is there.
    async fn advance(&mut self) -> Result<bool, Setback> {
        let courier = self.courier;
        let must_download = self.route.as_ref().is_some_and(|(route, _)| route.bytes_to_go() > 0);
        let client = if must_download { self.online().await } else { None };
        let mut turn = courier.turn.lock().await;
        let route = self.route.as_mut().filter(|(_, as_of)| *as_of == turn.changes);
        let (Some((route, _)), Some(catalogue)) = (route, self.catalogue.clone()) else {
            let held = self.runtime.holdings().await?;
            if held.iter().any(|one| one.id == *self.id) {
                return Ok(self.runtime.name_image(self.id, self.image).await.map(|()| true)?);
            } else if let Some(catalogue) = self.catalogue.clone() {
                self.plan(catalogue, held, &mut turn).await?;
            } else {
                drop(turn);
                self.catalogue = self.read_catalogue().await?.map(Arc::new);
            }
            return Ok(false);
        };
        let next = route.0.iter_mut().find(|step| !step.lacking.is_empty());
        if let (Some(step), Some(client)) = (next, &client)
            && let Some(file) = &step.file
        {
            let (fleet, meter) = (courier.config.borrow().fleet.clone(), &mut self.meter);
            let spell = Spell {
                client,
                fleet: &fleet,
                pace: &courier.pace,
                folder: &courier.folder,
                window: &mut self.window,
                began: self.began,
                arrived: &mut |bytes| meter.add(bytes),
            };
            let cut = async { drop(self.connection.changed().await) };
            return spell.run(file, &mut step.lacking, cut).await.map(|()| false);
        }
        self.meter.finish();
        let is_dear = self.is_resumed || !is_quick(self.began);
        let loaded =
            assembly::load(self.runtime, &courier.folder, self.image, &catalogue, route).await;
        if let Err(Setback::Fault(Fault::Passing(cause))) = &loaded
            && let Some(step) = route
                .0
                .iter()
                .find(|step| step.way == Way::Held && cause.contains(step.layer.hash.as_str()))
            && turn
                .shunned
                .insert(step.layer.hash.clone(), (Instant::now(), cause.clone()))
                .is_none()
        {
            self.route = None;
            return Ok(false);
        }
        loaded?;
        // Until podman's copy is safe, a power cut would otherwise cost the download again.
        if is_dear {
            self.runtime.flush().await?;
        }
        turn.changes += 1;
        route.packs().iter().for_each(|pack| courier.folder.remove(pack));
        Ok(true)
    }

    /// None if it is to be tried again.
    async fn read_catalogue(&mut self) -> Result<Option<Catalogue>, Setback> {
        self.imports.mark_unchanged();
        if let Some(imported) = self.courier.imported(self.id) {
            return Ok(Some(imported));
        } else if self.image.is_pinned() {
            return Err(Fault::NoRegistry("the file that held it is gone".into()).into());
        }
        let Some(client) = self.online().await else { return Ok(None) };
        tokio::select! {
            catalogue = self.courier.catalogue(&client, self.id) => catalogue.map(Some),
            Ok(()) = self.connection.changed() => Ok(None),
        }
    }

    async fn plan(
        &mut self,
        catalogue: Arc<Catalogue>,
        mut held: Vec<Holding>,
        turn: &mut Turn,
    ) -> Result<(), Setback> {
        turn.shunned.retain(|_, (since, _)| since.elapsed() < SHUNNED_FOR);
        let mut shunned = Vec::from_iter(turn.shunned.keys().cloned());
        // A registry's manifest names layers by hashes that podman may not know them by.
        held.retain(|_| catalogue.manifests.is_empty());
        held.iter_mut().for_each(|one| one.layers.retain(|hash| !shunned.contains(hash)));
        lock(&self.courier.claims).remove(self.id);
        let (mut route, mut shortage) = self.route_without(&catalogue, &held, &shunned).await?;
        // A patch needs more room than its layer. Where bytes cost money, room has to be made instead.
        if shortage.is_some() && !self.courier.config.borrow().metered {
            let patches = catalogue.layers.iter().flat_map(|layer| &layer.patches);
            shunned.extend(patches.map(|patch| patch.pack.hash.clone()));
            if let (whole, None) = self.route_without(&catalogue, &held, &shunned).await? {
                (route, shortage) = (whole, None);
            }
        }
        let packs = route.packs();
        lock(&self.courier.claims).insert(self.id.clone(), packs.clone());
        if let Some((pack, (_, cause))) =
            packs.iter().find_map(|pack| Some((pack, turn.shunned.get(&pack.hash)?)))
        {
            return Err(Setback::Lacking(pack.clone(), cause.clone()));
        } else if self.image.is_pinned() && route.bytes_to_go() > 0 {
            return Err(
                Fault::Passing("the imported file is damaged; import it again".into()).into()
            );
        }
        if let Some((needed, free)) = shortage {
            let (needed, free) = (needed.div_ceil(MEGABYTE), free / MEGABYTE);
            let cause = format!(
                "no space left: it needs {needed} MB while it is loaded, and {free} MB are free"
            );
            return Err(Fault::Passing(cause).into());
        }
        let (total, to_go) = (packs.iter().map(Pack::wire_bytes).sum(), route.bytes_to_go());
        self.is_resumed |= to_go < total;
        self.meter.start(total, to_go);
        self.route = Some((route, turn.changes));
        Ok(())
    }

    /// With the bytes that it needs and those that are free, if it doesn't fit.
    async fn route_without(
        &self,
        catalogue: &Arc<Catalogue>,
        held: &[Holding],
        shunned: &[BlobHash],
    ) -> Result<(Route, Option<(u64, u64)>), Setback> {
        let (folder, import) = (&self.courier.folder, self.imports.borrow().clone());
        let (own, catalogue, held, shunned) =
            (folder.clone(), catalogue.clone(), held.to_vec(), shunned.to_vec());
        let route = blocking(move || {
            Route::cheapest(
                &catalogue,
                &held,
                &shunned,
                (&own, import.as_ref().map(|one| &one.parcel)),
            )
        });
        let route = route.await.map_err(|error| Setback::unwritable(folder, &error))?;
        let shortage = route.shortage(folder.free_bytes(), self.runtime.free_bytes().await);
        Ok((route, shortage))
    }

    fn raise(&self, cause: Option<&str>) {
        let problem = cause.map(|cause| format!("{}: {cause}", self.image.brief()));
        self.courier.status.set_host(HostCode::DownloadFailed, &self.image.to_string(), problem);
    }

    /// Fails unless there is another way to try at once.
    async fn overcome(&mut self, setback: Setback) -> Result<(), Fault> {
        let is_whole = |pack: &Pack| {
            self.catalogue.iter().flat_map(|one| &one.layers).any(|layer| layer.whole == *pack)
        };
        let (pack, cause) = match setback {
            // The question may have been lost with the link.
            Setback::Silence if self.connection.has_changed().unwrap_or(false) => return Ok(()),
            // The next route finds what the disk has damaged.
            Setback::Rotten if !std::mem::replace(&mut self.has_met_rot, true) => {
                self.route = None;
                return Ok(());
            }
            Setback::Unusable(pack, cause) if is_whole(&pack) => {
                (pack, format!("a layer is refused: {cause}"))
            }
            Setback::Lacking(pack, cause) | Setback::Unusable(pack, cause) if !is_whole(&pack) => {
                let cause = format!("a patch failed, so the whole layer is fetched: {cause}");
                self.courier.status.workload_event(
                    self.deployment,
                    Level::Warning,
                    "patch-failed",
                    &cause,
                );
                (pack, cause)
            }
            // What has arrived is kept, so the next try costs one chunk.
            _ => {
                if let Setback::Unknown(cause) | Setback::Lacking(_, cause) = &setback {
                    self.raise(Some(cause));
                }
                return Err(setback.into_fault());
            }
        };
        self.raise(Some(&cause));
        let mut turn = self.courier.turn.lock().await;
        turn.changes += 1;
        self.courier.folder.remove(&pack);
        turn.shunned.insert(pack.hash, (Instant::now(), cause));
        Ok(())
    }
}
