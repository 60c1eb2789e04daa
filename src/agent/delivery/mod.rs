//! Brings an image through the fleet, by the way that leaves least to download.

mod archive;
mod assembly;
mod download;
mod meter;
mod packs;
mod pieces;

use super::link::Connection;
use super::pace::Pace;
use super::runtime::{Fault, Runtime};
use super::source::{self, Answer};
use super::{LiveConfig, Status};
use crate::protocol::condition::HostCode;
use crate::protocol::delivery::{self, Catalogue, Holding, Pack, Way, build_key};
use crate::protocol::event::Level;
use crate::protocol::names::DeploymentName;
use crate::protocol::spec::ImageRef;
use crate::protocol::upgrade::BlobHash;
use crate::sys::task::blocking;
use assembly::Step;
use async_nats::Client;
use download::{Spell, Window};
use meter::Meter;
use packs::{Folder, PackFile};
use std::collections::VecDeque;
use std::io;
use std::time::Duration;
use tokio::sync::Mutex;
use tokio::time::Instant;
use vecmap::VecMap;

/// How long a pack that arrived whole, and was of no use, is not fetched again.
const SHUNNED_FOR: Duration = Duration::from_hours(1);
const CATALOGUE_DEADLINE: Duration = Duration::from_mins(1);
const MEGABYTE: u64 = 1_000_000;

pub(super) struct Courier {
    config: LiveConfig,
    status: Status,
    connection: Connection,
    pace: Pace,
    folder: Folder,
    /// Images take turns, so that memory is bounded, and a layer that two share comes once.
    turn: Mutex<Turn>,
}

#[derive(Default)]
struct Turn {
    /// Rises whenever packs are removed or an image is loaded, which outdates every route.
    changes: u64,
    /// Packs, and layers that podman lists and can't find. Each with the cause.
    shunned: VecMap<BlobHash, (Instant, String)>,
}

enum Setback {
    Fault(Fault),
    /// The server does not answer.
    Silence,
    /// The server can't give all of this pack.
    Lacking(Pack, String),
    /// It is all here, and doesn't make its layer.
    Unusable(Pack, String),
}

impl From<Fault> for Setback {
    fn from(fault: Fault) -> Self {
        Self::Fault(fault)
    }
}

impl Setback {
    fn unwritable(folder: &Folder, error: &io::Error) -> Self {
        let cause = match error.kind() {
            io::ErrorKind::StorageFull => "no space left".into(),
            _ => error.to_string(),
        };
        Fault::Passing(format!("can't write in {}: {cause}", folder.0.display())).into()
    }
}

/// How each layer is had, and the chunks that its pack lacks.
struct Route {
    steps: Vec<Step>,
    lacking: Vec<VecDeque<u64>>,
    /// As [`Turn::changes`] was.
    as_of: u64,
}

impl Route {
    fn packs(&self) -> Vec<Pack> {
        self.steps.iter().filter_map(|step| Some(step.file.as_ref()?.pack.clone())).collect()
    }

    fn bytes_to_go(&self) -> u64 {
        let packs = self.steps.iter().map(|step| step.file.as_ref().map(|file| &file.pack));
        let chunks = packs.zip(&self.lacking).flat_map(|(pack, numbers)| {
            numbers.iter().filter_map(move |number| Some(pack?.chunk_bytes(*number) as u64))
        });
        chunks.sum()
    }

    /// Beside the packs, at the worst moment: podman has the archive thrice, and the layers unpacked.
    fn bytes_to_load(&self) -> u64 {
        let each = self.steps.iter().map(|Step { layer, way, .. }| match way {
            Way::Held => 0,
            Way::Patch(_) => 4 * layer.bytes,
            Way::Whole => 3 * layer.whole.bytes + layer.bytes,
        });
        each.sum()
    }
}

/// One image on its way.
struct Errand<'a, R> {
    courier: &'a Courier,
    runtime: &'a R,
    image: &'a ImageRef,
    id: &'a BlobHash,
    deployment: &'a DeploymentName,
    connection: Connection,
    meter: Meter<'a>,
    window: Window,
    catalogue: Option<Catalogue>,
    route: Option<Route>,
}

impl Courier {
    pub(super) fn new(
        config: LiveConfig,
        status: Status,
        connection: Connection,
        pace: Pace,
    ) -> Self {
        let folder = Folder(config.borrow().own_state_dir().join("images"));
        Self { config, status, connection, pace, folder, turn: Mutex::default() }
    }

    /// Gives the runtime the build `id` as `image`. A lost link is waited out.
    pub(super) async fn deliver<R: Runtime>(
        &self,
        runtime: &R,
        image: &ImageRef,
        id: &BlobHash,
        deployment: &DeploymentName,
    ) -> Result<(), Fault> {
        let mut errand = Errand {
            courier: self,
            runtime,
            image,
            id,
            deployment,
            connection: self.connection.clone(),
            meter: Meter::new(&self.status, deployment, id),
            window: Window::default(),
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
        self.status.set_host(HostCode::DownloadFailed, &image.to_string(), None);
        Ok(())
    }

    /// Fails unless the build could be fetched just now.
    pub(super) async fn confirm(&self, id: &BlobHash) -> Result<(), Fault> {
        let client = self.connection.borrow().clone();
        let client = client.ok_or_else(|| Fault::NoRegistry("the device is offline".into()))?;
        self.catalogue(&client, id).await.map(drop).map_err(|setback| match setback {
            Setback::Fault(fault) => fault,
            _ => silence(),
        })
    }

    async fn catalogue(&self, client: &Client, id: &BlobHash) -> Result<Catalogue, Setback> {
        let subject = delivery::direct_get(&self.config.borrow().fleet, build_key(id));
        let cause = match source::direct_get(client, subject, CATALOGUE_DEADLINE).await {
            Ok(message) => match Catalogue::unpack(id, &message.payload) {
                Ok(catalogue) => return Ok(catalogue),
                Err(cause) => format!("its catalogue on the server {cause}"),
            },
            Err(Answer::Absent) => "it is not on the server".into(),
            Err(_) => return Err(Setback::Silence),
        };
        Err(Fault::NoRegistry(format!("{cause}; {APPLY_AGAIN}")).into())
    }

    /// Removes what downloads have left. For when none is wanted any more.
    pub(super) async fn clear(&self) {
        if let Ok(mut turn) = self.turn.try_lock()
            && self.folder.0.exists()
        {
            turn.changes += 1;
            let Folder(folder) = self.folder.clone();
            let _ = blocking(move || std::fs::remove_dir_all(folder)).await;
        }
    }
}

const APPLY_AGAIN: &str = "apply the deployment again";

fn silence() -> Fault {
    Fault::NoRegistry(format!(
        "the server does not answer for images; {APPLY_AGAIN}, and if an older fleetctl set the fleet up, run `fleetctl init` again"
    ))
}

impl<R: Runtime> Errand<'_, R> {
    async fn online(&mut self) -> Client {
        let client =
            self.connection.wait_for(Option::is_some).await.ok().and_then(|one| one.clone());
        match client {
            Some(client) => client,
            None => std::future::pending().await,
        }
    }

    /// Does the next thing, and tells whether the image is there.
    async fn advance(&mut self) -> Result<bool, Setback> {
        let courier = self.courier;
        let must_download = self.route.as_ref().is_some_and(|route| route.bytes_to_go() > 0);
        let client = if must_download { Some(self.online().await) } else { None };
        let mut turn = courier.turn.lock().await;
        let Some(route) = self.route.as_mut().filter(|route| route.as_of == turn.changes) else {
            let held = self.runtime.holdings().await?;
            if held.iter().any(|one| one.id == *self.id) {
                self.runtime.name_image(self.id, self.image).await?;
                return Ok(true);
            } else if self.catalogue.is_some() {
                self.plan(held, &mut turn).await?;
            } else {
                drop(turn);
                self.catalogue = self.read_catalogue().await?;
            }
            return Ok(false);
        };
        let files = route.steps.iter().map(|step| step.file.as_ref());
        let next = files.zip(&mut route.lacking).find(|(_, lacking)| !lacking.is_empty());
        if let (Some((Some(file), lacking)), Some(client)) = (next, &client) {
            let (fleet, meter) = (courier.config.borrow().fleet.clone(), &mut self.meter);
            let spell = Spell {
                client,
                fleet: &fleet,
                pace: &courier.pace,
                folder: &courier.folder,
                window: &mut self.window,
                arrived: &mut |bytes| meter.add(bytes),
            };
            spell.run(file, lacking, async { drop(self.connection.changed().await) }).await?;
            return Ok(false);
        }
        self.meter.finish();
        let config = self.catalogue.as_ref().map_or("", |catalogue| &catalogue.config);
        let (folder, packs) = (courier.folder.clone(), route.packs());
        let loaded = assembly::load(self.runtime, &folder, self.image, config, &route.steps).await;
        if let Err(Setback::Fault(Fault::Passing(cause))) = &loaded
            && let Some(Step { layer, .. }) = (route.steps.iter())
                .find(|step| step.way == Way::Held && cause.contains(step.layer.hash.as_str()))
            && turn.shunned.insert(layer.hash.clone(), (Instant::now(), cause.clone())).is_none()
        {
            self.route = None;
            return Ok(false);
        }
        loaded?;
        // Until podman's copy is safe, a power cut would otherwise cost the download again.
        self.runtime.flush().await?;
        turn.changes += 1;
        let _ = blocking(move || Ok(packs.iter().for_each(|pack| folder.remove(pack)))).await;
        Ok(true)
    }

    /// None if the link was cut meanwhile.
    async fn read_catalogue(&mut self) -> Result<Option<Catalogue>, Setback> {
        let client = self.online().await;
        tokio::select! {
            catalogue = self.courier.catalogue(&client, self.id) => catalogue.map(Some),
            Ok(()) = self.connection.changed() => Ok(None),
        }
    }

    async fn plan(&mut self, mut held: Vec<Holding>, turn: &mut Turn) -> Result<(), Setback> {
        turn.shunned.retain(|_, (since, _)| since.elapsed() < SHUNNED_FOR);
        held.iter_mut().for_each(|one| one.layers.retain(|hash| !turn.shunned.contains_key(hash)));
        let (folder, mut steps) = (&self.courier.folder, Vec::<Step>::new());
        let cost = |pack: &Pack| {
            (!turn.shunned.contains_key(&pack.hash)).then(|| folder.bytes_to_go(pack))
        };
        for layer in self.catalogue.iter().flat_map(|catalogue| &catalogue.layers) {
            let is_repeat = steps.iter().any(|step| step.layer.hash == layer.hash);
            let way = if is_repeat { Way::Held } else { layer.cheapest(&held, &cost) };
            if let Some((_, cause)) = layer.pack(&way).and_then(|pack| turn.shunned.get(&pack.hash))
            {
                return Err(self.fail(cause).into());
            }
            steps.push(Step { layer: layer.clone(), way, file: None });
        }
        let (own, as_of) = (folder.clone(), turn.changes);
        let route = blocking(move || {
            for step in &mut steps {
                step.file = step.layer.pack(&step.way).map(|pack| own.open(pack)).transpose()?;
            }
            let lacking = steps
                .iter()
                .map(|step| step.file.as_ref().map(PackFile::lacking).unwrap_or_default());
            Ok(Route { lacking: lacking.collect(), steps, as_of })
        });
        let mut route = route.await.map_err(|error| Setback::unwritable(folder, &error))?;
        if self.shortage(&route).await.is_some() {
            // What other downloads have gathered goes first.
            turn.changes += 1;
            route.as_of = turn.changes;
            folder.keep_only(&route.packs());
            if let Some((needed, free)) = self.shortage(&route).await {
                let (needed, free) = (needed.div_ceil(MEGABYTE), free / MEGABYTE);
                let cause = format!(
                    "no space left: it needs {needed} MB while it is loaded, and {free} MB are free"
                );
                return Err(Fault::Passing(cause).into());
            }
        }
        self.meter.start(route.packs().iter().map(Pack::wire_bytes).sum(), route.bytes_to_go());
        self.route = Some(route);
        Ok(())
    }

    /// The bytes that are needed and those that are free, if the disk would fill up.
    async fn shortage(&self, route: &Route) -> Option<(u64, u64)> {
        let scratch = route.steps.iter().map(|step| match &step.way {
            Way::Patch(patch) => patch.scratch,
            _ => 0,
        });
        let (scratch, to_go) = (scratch.max().unwrap_or(0), route.bytes_to_go());
        let (here, there) = (self.courier.folder.free_bytes(), self.runtime.free_bytes().await);
        // Two folders with as much room are taken to share it.
        let is_shared =
            here.zip(there).is_some_and(|(here, there)| here.abs_diff(there) < 10 * MEGABYTE);
        let needs = [
            (to_go + scratch, here),
            (route.bytes_to_load() + if is_shared { to_go } else { 0 }, there),
        ];
        needs
            .into_iter()
            .rev()
            .find_map(|(needed, free)| Some((needed, free.filter(|free| *free < needed)?)))
    }

    fn raise(&self, cause: &str) {
        let problem = Some(format!("{}: {cause}", self.image.brief()));
        self.courier.status.set_host(HostCode::DownloadFailed, &self.image.to_string(), problem);
    }

    fn fail(&self, cause: &str) -> Fault {
        self.raise(cause);
        Fault::Passing(format!("{cause}; {APPLY_AGAIN}"))
    }

    /// Fails unless there is another way to try at once.
    async fn overcome(&mut self, setback: Setback) -> Result<(), Fault> {
        let is_patch = |pack: &Pack| {
            let mut layers = self.catalogue.iter().flat_map(|catalogue| &catalogue.layers);
            layers.all(|layer| layer.whole != *pack)
        };
        let (pack, cause) = match setback {
            Setback::Fault(Fault::NoRegistry(cause)) => {
                self.raise(cause.split(';').next().unwrap_or_default());
                return Err(Fault::NoRegistry(cause));
            }
            Setback::Fault(fault) => return Err(fault),
            // The question may have been lost with the link.
            Setback::Silence if self.connection.has_changed().unwrap_or(false) => return Ok(()),
            Setback::Silence => return Err(silence()),
            // What has arrived is kept, and the next try costs one chunk.
            Setback::Lacking(pack, cause) if !is_patch(&pack) => return Err(self.fail(&cause)),
            Setback::Lacking(pack, cause) | Setback::Unusable(pack, cause) => (pack, cause),
        };
        let cause = match is_patch(&pack) {
            true => format!("a patch failed, so the whole layer is fetched: {cause}"),
            false => format!("a layer is refused: {cause}"),
        };
        self.raise(&cause);
        if is_patch(&pack) {
            self.courier.status.workload_event(
                self.deployment,
                Level::Warning,
                "patch-failed",
                &cause,
            );
        }
        let mut turn = self.courier.turn.lock().await;
        turn.changes += 1;
        self.courier.folder.remove(&pack);
        turn.shunned.insert(pack.hash, (Instant::now(), cause));
        Ok(())
    }
}
