//! The last rung of repair: checking an image, and fetching it again.
//!
//! podman fetches a layer only if no image has it. So each image with the damaged layer must go
//! first, and that is done only if all of them can be had just then and nothing that works uses one.

use super::{Pull, Shared, Work};
use crate::agent::runtime::{Fault, ObservedContainer, Runtime};
use crate::protocol::condition::HostCode;
use crate::protocol::event::Level;
use crate::protocol::login::Login;
use crate::protocol::spec::ImageRef;
use crate::protocol::workload::{PodState, WorkloadState};
use crate::sys::{task, text};
use std::time::Duration;
use tokio::time::Instant;
use vecmap::VecMap;

/// A check writes the whole image to the card, so a repair that has to wait doesn't repeat it.
const TRUSTED_FOR: Duration = Duration::from_hours(1);
const MAX_DAMAGE_BYTES: usize = 200;

#[derive(Clone, PartialEq)]
pub(super) enum Finding {
    Sound,
    Damaged(String),
    Replaced,
}

/// The last word on each image that was checked, and its time.
pub(super) type Findings = VecMap<ImageRef, (Finding, Instant)>;

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Healing {
    Sound,
    Unchecked(String),
    Mended,
    /// Nothing was downloaded.
    Waiting(String),
    Failed(Fault),
    /// It came again, and is still damaged.
    Futile(String),
}

impl Healing {
    /// Why `image` is still damaged, if it is.
    pub(crate) fn obstacle(&self, image: &ImageRef, detail: &str) -> Option<String> {
        let cause = match self {
            Self::Waiting(cause) | Self::Futile(cause) => cause.clone(),
            Self::Failed(fault) => {
                format!(
                    "can't be fetched now: {}",
                    text::ending(&fault.to_string(), MAX_DAMAGE_BYTES)
                )
            }
            Self::Sound | Self::Unchecked(_) | Self::Mended => return None,
        };
        Some(format!("{} is damaged{detail}, and {cause}", image.brief()))
    }
}

impl From<Fault> for Healing {
    fn from(fault: Fault) -> Self {
        Self::Failed(fault)
    }
}

impl<R: Runtime> Shared<R> {
    /// For a failure at `since`, which another deployment's repair may have mended by now.
    pub(crate) async fn heal(&self, how: &Pull<'_>, since: Instant) -> Healing {
        let (image, deployment) = (how.instance.image(), &how.instance.id.deployment);
        let findings = &mut *self.images.findings.lock().await;
        let raise =
            |problem| self.status.set_host(HostCode::ImageDamaged, &image.to_string(), problem);
        let is_replaced = findings
            .get(&image)
            .is_some_and(|(finding, at)| *finding == Finding::Replaced && *at > since);
        let (damage, repair) = match is_replaced {
            true => (None, self.fetch_replaced(findings, how).await),
            false => match self.finding(findings, &image, false).await {
                Ok(Some(damage)) => (Some(damage), self.replace(findings, how).await),
                // Someone else has removed it, or a repair that was cut short, and it is fetched as any other is.
                Err(Fault::NoImage) => (None, Ok(())),
                Err(fault @ Fault::Down(_)) => return fault.into(),
                outcome => {
                    findings.remove(&image);
                    raise(None);
                    return outcome.map_or_else(
                        |fault| Healing::Unchecked(fault.to_string()),
                        |_| Healing::Sound,
                    );
                }
            },
        };
        let outcome = repair.err().unwrap_or(Healing::Mended);
        let detail = damage.as_ref().map(|damage| format!(" ({damage})")).unwrap_or_default();
        if outcome == Healing::Mended && damage.is_some() {
            findings.insert(image.clone(), (Finding::Replaced, Instant::now()));
            let message =
                format!("{} was damaged{detail}, and has been fetched again", image.brief());
            self.status.workload_event(deployment, Level::Warning, "image-repaired", &message);
        }
        raise(outcome.obstacle(&image, &detail));
        outcome
    }

    async fn finding(
        &self,
        findings: &mut Findings,
        image: &ImageRef,
        is_kin: bool,
    ) -> Result<Option<String>, Fault> {
        let is_mending =
            findings.values().any(|(finding, _)| matches!(finding, Finding::Damaged(_)));
        match findings.get(image).filter(|(_, at)| is_mending && at.elapsed() < TRUSTED_FOR) {
            Some((Finding::Damaged(damage), _)) => return Ok(Some(damage.clone())),
            Some((Finding::Sound, _)) if is_kin => return Ok(None),
            _ => {}
        }
        // The check must not be what fills the card.
        let size = self.runtime.stored_image(image).await.map_or(0, |stored| stored.bytes);
        if self.runtime.free_bytes().await.is_some_and(|free| free < size * 2) {
            return Err(Fault::Passing("that takes twice its size in free space".into()));
        }
        let damage =
            self.runtime.damage(image).await?.map(|words| text::ending(&words, MAX_DAMAGE_BYTES));
        findings.insert(
            image.clone(),
            (damage.clone().map_or(Finding::Sound, Finding::Damaged), Instant::now()),
        );
        Ok(damage)
    }

    /// The agent's images that are damaged too and may have the same layer, and `image` itself.
    async fn all_damaged(&self, findings: &mut Findings, image: &ImageRef) -> Vec<ImageRef> {
        let mut own = self.images.pulled.lock().await.clone();
        own.extend(
            task::lock(&self.images.kept).values().flat_map(|kept| kept.needed.keys().cloned()),
        );
        let (base, mut damaged) = (self.runtime.stored_image(image).await, vec![image.clone()]);
        for other in own.into_iter().filter(|other| other != image) {
            let is_kin = match (&base, self.runtime.stored_image(&other).await) {
                (_, Err(Fault::NoImage)) => false,
                (Ok(ours), Ok(theirs)) => ours.base == theirs.base,
                _ => true,
            };
            if is_kin
                && self.finding(findings, &other, true).await.is_ok_and(|damage| damage.is_some())
            {
                // A tag would keep the image when its digest is removed.
                damaged.insert(if other.is_pinned() { damaged.len() } else { 0 }, other);
            }
        }
        damaged
    }

    /// Its own, or for a spare one that of another from its registry.
    fn login(&self, image: &ImageRef) -> Option<Login> {
        let kept = task::lock(&self.images.kept);
        let all = || kept.values().flat_map(|kept| &kept.needed);
        let sibling = || {
            all().find(|(other, _)| {
                other.registry() == image.registry() && other.repository() == image.repository()
            })
        };
        all().find(|(other, _)| *other == image).or_else(sibling)?.1.clone()
    }

    /// Running, unless it has crashed and is not ready again.
    fn works(&self, found: &ObservedContainer) -> bool {
        let state = self.status.state();
        let workload = state.workloads.get(&found.id.deployment);
        let mut pods = workload.into_iter().flat_map(|workload| &workload.pods);
        let pod =
            pods.find(|pod| (&pod.name, pod.replica) == (&found.id.container, found.id.replica));
        let has_crashed = workload.is_some_and(|one| {
            matches!(one.state, WorkloadState::Degraded | WorkloadState::Retrying)
        });
        let is_failing = has_crashed
            && pod.is_some_and(|pod| pod.restarts > 0 && pod.state != PodState::Running);
        !found.life.is_at_rest() && !is_failing
    }

    async fn idle_containers(
        &self,
        images: &[ImageRef],
    ) -> Result<Vec<ObservedContainer>, Healing> {
        let mut all = Vec::new();
        for image in images {
            all.extend(self.runtime.containers_of(image).await?);
        }
        match all.iter().find(|one| self.works(one)) {
            Some(ObservedContainer { id, .. }) => Err(Healing::Waiting(format!(
                "can't be replaced while {}/{} runs on the same layer",
                id.deployment, id.container
            ))),
            None => Ok(all),
        }
    }

    async fn replace(&self, findings: &mut Findings, how: &Pull<'_>) -> Result<(), Healing> {
        let image = how.instance.image();
        let damaged = self.all_damaged(findings, &image).await;
        if let Some(local) =
            damaged.iter().find(|one| one.is_local() && one.delivered_id().is_none())
        {
            return Err(Healing::Waiting(format!(
                "no registry has {local}; remove it and load it again"
            )));
        }
        self.idle_containers(&damaged).await?;
        // With all its layers here, this asks the registry for no more than an image's description.
        for one in &damaged {
            match self.courier.id_of(one) {
                // A spare one is not fetched again, so it needn't be stored any more.
                Some(id) if self.images.is_needed(one) => self.courier.confirm(&id).await?,
                Some(_) => {}
                None => self.runtime.pull(one, self.login(one).as_ref(), how.limit).await?,
            }
        }
        // Whoever misses one meanwhile waits for it. One that is busy already is being waited for.
        let _busy: Vec<_> =
            damaged.iter().filter_map(|one| self.images.try_occupy(one, Work::Replace)).collect();
        for container in self.idle_containers(&damaged).await? {
            self.runtime.remove(&container).await?;
        }
        for one in &damaged {
            let removed = self.runtime.remove_image(one).await;
            removed.map_err(|fault| Healing::Waiting(format!("can't be removed: {fault}")))?;
        }
        for one in &damaged {
            findings.insert(one.clone(), (Finding::Replaced, Instant::now()));
            if *one != image {
                self.status.set_host(HostCode::ImageDamaged, &one.to_string(), None);
            }
        }
        self.fetch_replaced(findings, how).await?;
        if self.finding(findings, &image, false).await.is_ok_and(|damage| damage.is_some()) {
            self.adopt_orphans(how).await;
            return Err(Healing::Futile(
                "fetching it did not help: another image holds that layer, or the card is failing"
                    .into(),
            ));
        }
        Ok(())
    }

    /// Those that a repair has removed, and that are still needed.
    async fn fetch_replaced(&self, findings: &Findings, how: &Pull<'_>) -> Result<(), Healing> {
        let replaced = findings.iter().filter(|(one, (finding, _))| {
            *finding == Finding::Replaced && self.images.is_needed(one)
        });
        let replaced: Vec<_> = replaced.map(|(one, _)| one).collect();
        for one in &replaced {
            if !self.runtime.has_image(one).await? {
                self.pull(one, self.login(one).as_ref(), how).await?;
            }
        }
        self.runtime.flush().await?;
        self.note_pulls(|all| {
            all.retain(|one, boot| *boot != self.boot || !replaced.contains(&one))
        })
        .await;
        Ok(())
    }

    /// The layers of a pull that was cut off belong to no image, and podman removes neither them nor
    /// those beneath. Finishing that pull lets the next repair remove them all.
    async fn adopt_orphans(&self, how: &Pull<'_>) {
        let unsynced = task::lock(&self.images.unsynced).clone();
        for (one, _) in unsynced.iter().filter(|(_, boot)| **boot != self.boot) {
            let can_come = match self.courier.id_of(one) {
                Some(id) => self.courier.confirm(&id).await.is_ok(),
                None => true,
            };
            if can_come
                && self.runtime.has_image(one).await == Ok(false)
                && self.pull(one, self.login(one).as_ref(), how).await.is_ok()
            {
                self.note_pulled(one).await;
            }
        }
    }
}
