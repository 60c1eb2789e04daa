//! The images that this agent pulled, which are the only ones that it prunes.
//!
//! podman lists a layer as whole before its files are on disk. So a pull is noted before it begins,
//! and nothing starts from that image until it has been synced, or after a power cut, checked.

mod heal;

pub(super) use heal::Healing;

use super::Shared;
use crate::agent::delivery;
use crate::agent::runtime::{Fault, Instance, Runtime};
use crate::agent::store::Documents;
use crate::protocol::condition::HostCode;
use crate::protocol::event::Level;
use crate::protocol::login::Login;
use crate::protocol::names::DeploymentName;
use crate::protocol::spec::ImageRef;
use crate::sys::task;
use std::collections::BTreeSet;
use std::time::Duration;
use tokio::sync::{Mutex, Semaphore, watch};
use tokio::time::Instant;
use vecmap::VecMap;

const PULLED: &str = "images";
const UNSYNCED: &str = "pulls";
const PULLS_AT_ONCE: usize = 3;
/// After that a pull may be a stalled one, and holds up no other.
const PULL_TURN: Duration = Duration::from_secs(20);
const MEGABYTE: u64 = 1_000_000;

/// What one deployment keeps from being pruned.
#[derive(Default)]
pub(super) struct Kept {
    /// Of the wanted, the active and the last good version.
    pub needed: VecMap<ImageRef, Option<Login>>,
    /// These go when the card is full.
    pub spare: BTreeSet<ImageRef>,
}

pub(super) struct Images {
    pulled: Mutex<BTreeSet<ImageRef>>,
    /// Each with the boot in which its pull began.
    unsynced: std::sync::Mutex<VecMap<ImageRef, String>>,
    kept: std::sync::Mutex<VecMap<DeploymentName, Kept>>,
    /// Held while one is checked or mended.
    findings: Mutex<heal::Findings>,
    /// One task at a time may work on an image.
    busy: watch::Sender<VecMap<ImageRef, Work>>,
    pulls: Semaphore,
}

/// How a fetch is to be made.
pub(super) struct Pull<'a> {
    pub instance: &'a Instance,
    pub limit: Duration,
    /// Told whether the registry keeps it waiting.
    pub is_waiting: &'a (dyn Fn(bool) + Sync),
}

#[derive(PartialEq)]
enum Work {
    Fetch,
    Replace,
}

/// Marks an image as busy until it is dropped.
struct Busy<'a>(&'a Images, ImageRef);

impl Drop for Busy<'_> {
    fn drop(&mut self) {
        self.0.busy.send_modify(|all| all.retain(|image, _| *image != self.1));
    }
}

impl Images {
    fn try_occupy(&self, image: &ImageRef, work: Work) -> Option<Busy<'_>> {
        self.busy
            .send_if_modified(|all| {
                !all.contains_key(image) && all.insert(image.clone(), work).is_none()
            })
            .then(|| Busy(self, image.clone()))
    }

    async fn occupy(&self, image: &ImageRef) -> Busy<'_> {
        let mut changes = self.busy.subscribe();
        loop {
            if let Some(busy) = self.try_occupy(image, Work::Fetch) {
                return busy;
            }
            let _ = changes.changed().await;
        }
    }

    pub(super) fn load(documents: &Documents) -> Self {
        Self {
            pulled: Mutex::new(documents.load(PULLED).unwrap_or_default()),
            unsynced: documents.load::<VecMap<_, _>>(UNSYNCED).unwrap_or_default().into(),
            kept: Default::default(),
            findings: Mutex::default(),
            busy: Default::default(),
            pulls: Semaphore::new(PULLS_AT_ONCE),
        }
    }

    pub(super) fn keep(&self, deployment: &DeploymentName, kept: Option<Kept>) {
        let mut all = task::lock(&self.kept);
        match kept {
            Some(kept) => all.insert(deployment.clone(), kept),
            None => all.remove(deployment),
        };
    }

    /// Whether no container may be made or started from it yet. podman won't remove an image that a
    /// container uses, so a crash loop could otherwise keep a repair from ever succeeding.
    pub(super) fn is_withheld(&self, image: &ImageRef) -> bool {
        self.is_unsynced(image) || self.busy.borrow().get(image) == Some(&Work::Replace)
    }

    fn is_unsynced(&self, image: &ImageRef) -> bool {
        task::lock(&self.unsynced).contains_key(image)
    }

    fn is_needed(&self, image: &ImageRef) -> bool {
        task::lock(&self.kept).values().any(|kept| kept.needed.contains_key(image))
    }

    fn is_kept(&self, image: &ImageRef) -> bool {
        self.is_needed(image)
            || task::lock(&self.kept).values().any(|kept| kept.spare.contains(image))
    }
}

impl<R: Runtime> Shared<R> {
    async fn note_pulls(&self, change: impl FnOnce(&mut VecMap<ImageRef, String>)) {
        let changed = {
            let mut unsynced = task::lock(&self.images.unsynced);
            let before = unsynced.clone();
            change(&mut unsynced);
            (*unsynced != before).then(|| unsynced.clone())
        };
        // On a card that takes no write, the repair ladder is left to find any damage.
        if let Some(unsynced) = changed {
            self.documents.save(UNSYNCED, &unsynced).await;
        }
    }

    async fn note_pulled(&self, image: &ImageRef) {
        let mut pulled = self.images.pulled.lock().await;
        if pulled.insert(image.clone()) {
            self.documents.save(PULLED, &*pulled).await;
        }
    }

    /// Leaves the image noted as unsynced.
    async fn pull(
        &self,
        image: &ImageRef,
        login: Option<&Login>,
        how: &Pull<'_>,
    ) -> Result<(), Fault> {
        if !image.is_local() || image.delivered_id().is_some() {
            self.note_pulls(|all| _ = all.entry(image.clone()).or_insert(self.boot.clone())).await;
        }
        let deployment = &how.instance.id.deployment;
        let pull = || async {
            let from_registry = || async {
                let work =
                    Box::pin(self.runtime.pull_telling(image, login, how.limit, how.is_waiting));
                task::holding(&mut self.images.pulls.acquire().await.ok(), PULL_TURN, work).await
            };
            tokio::select! {
                biased;
                () = self.courier.until_brings(image) => {}
                pulled = from_registry() => return pulled,
            }
            let id = self.courier.id_of(image).ok_or(Fault::NoImage)?;
            match Box::pin(delivery::deliver(
                &self.courier,
                &self.runtime,
                (image, &id),
                deployment,
            ))
            .await
            {
                // A damaged file must not stand between a device and its registry.
                Err(fault) if image.is_pinned() && !fault.is_lack_of_room() => {
                    from_registry().await.or(Err(fault))
                }
                delivered => delivered,
            }
        };
        match pull().await {
            Err(fault) if fault.is_lack_of_room() && self.make_room(deployment).await => {
                pull().await?
            }
            outcome => outcome?,
        }
        match self.runtime.has_image(image).await? {
            true => Ok(()),
            false => Err(Fault::Passing("podman pulled it, but can't find it by that name".into())),
        }
    }

    /// Tells whether it had to pull.
    pub(super) async fn fetch(&self, how: &Pull<'_>) -> Result<bool, Fault> {
        let image = how.instance.image();
        let _busy = self.images.occupy(&image).await;
        let is_delivered = self.courier.id_of(&image).is_some();
        let must_pull = !self.runtime.has_image(&image).await?;
        if must_pull {
            match self.pull(&image, how.instance.shape.login.as_ref(), how).await {
                Err(fault) if fault.is_lack_of_room() && !is_delivered => {
                    return Err(self.shortage(&image).await);
                }
                outcome => outcome?,
            }
        } else if !self.images.is_unsynced(&image) {
            return Ok(false);
        }
        // Noted only now: if the pull had failed, an image of that name could be someone else's.
        if must_pull || image.is_pinned() || is_delivered {
            self.note_pulled(&image).await;
        }
        // A pull that was cut off may have left empty layers, which any later one takes as they are.
        if task::lock(&self.images.unsynced).values().any(|boot| *boot != self.boot) {
            match self.heal(how, Instant::now()).await {
                Healing::Sound | Healing::Unchecked(_) | Healing::Mended => {}
                Healing::Failed(fault) => return Err(fault),
                Healing::Waiting(cause) | Healing::Futile(cause) => {
                    return Err(Fault::Passing(cause));
                }
            }
        }
        self.runtime.flush().await?;
        self.note_pulls(|all| all.retain(|other, _| *other != image && self.images.is_kept(other)))
            .await;
        Ok(must_pull)
    }

    /// podman can't tell an image's size before it has it, so its predecessor's stands in. A layer is
    /// on the card twice for a while, once as it came.
    async fn shortage(&self, image: &ImageRef) -> Fault {
        let (pulled, mut size) = (self.images.pulled.lock().await.clone(), 0);
        for other in pulled.iter().filter(|other| other.repository() == image.repository()) {
            size =
                size.max(self.runtime.stored_image(other).await.map_or(0, |stored| stored.bytes));
        }
        let figures = self.runtime.free_bytes().await.map(|free| {
            match (size * 2).saturating_sub(free).div_ceil(MEGABYTE) {
                0 => format!(": it needs more than the {} MB that are free", free / MEGABYTE),
                lacking => format!(": {} MB are free, and going by the version before, up to {lacking} MB are lacking", free / MEGABYTE),
            }
        });
        Fault::Passing(format!(
            "no space left, and no image to spare{}",
            figures.unwrap_or_default()
        ))
    }

    /// Gives up old downloads, or else the spare images, and tells whether there were any.
    pub(super) async fn make_room(&self, deployment: &DeploymentName) -> bool {
        if self.tidy_downloads().await {
            return true;
        }
        let removed = self.remove_images(|image| self.images.is_needed(image)).await;
        for image in &removed {
            self.status.workload_event(
                deployment,
                Level::Info,
                "image-removed",
                &format!("{image}, to make room"),
            );
        }
        !removed.is_empty()
    }

    pub(super) async fn prune(&self) {
        self.remove_images(|image| self.images.is_kept(image)).await;
        if let Ok(mut findings) = self.images.findings.try_lock() {
            findings.retain(|image, _| self.images.is_kept(image));
        }
        let is_needed = |name: &str| name.parse().is_ok_and(|image| self.images.is_needed(&image));
        self.status.retain_host(HostCode::ImageDamaged, &is_needed);
        self.status.retain_host(HostCode::DownloadFailed, &is_needed);
        self.tidy_downloads().await;
    }

    /// Removes what has come of images that are not wanted any more, and tells whether there was any.
    async fn tidy_downloads(&self) -> bool {
        let pulled = self.images.pulled.lock().await.clone();
        let kept = task::lock(&self.images.kept);
        let needed = kept.values().flat_map(|kept| kept.needed.keys());
        let awaited =
            needed.filter(|image| !pulled.contains(image) || self.images.is_unsynced(image));
        self.courier.tidy(&Vec::from_iter(awaited.filter_map(|image| self.courier.id_of(image))))
    }

    async fn remove_images(&self, stays: impl Fn(&ImageRef) -> bool) -> Vec<ImageRef> {
        let (all, mut removed) = (self.images.pulled.lock().await.clone(), Vec::new());
        for image in all {
            if !stays(&image) && self.runtime.remove_image(&image).await.is_ok() {
                let mut pulled = self.images.pulled.lock().await;
                pulled.remove(&image);
                self.documents.save(PULLED, &*pulled).await;
                removed.push(image);
            }
        }
        removed
    }
}
