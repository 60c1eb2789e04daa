//! Images that may be damaged. A release that fails goes back at once, but is blamed only when its
//! image has proved sound.

use super::{Fetch, Job, Workload};
use crate::agent::runtime::{Fault, Instance};
use crate::agent::workloads::images::Healing;
use crate::protocol::event::Level;
use crate::protocol::spec::ImageRef;
use tokio::time::Instant;

pub(super) struct Doubt {
    /// For its login.
    instance: Instance,
    /// None for one from before the agent started.
    since: Option<Instant>,
    pub retry: Fetch,
}

impl Workload {
    pub(super) fn doubt(&mut self, instance: &Instance) {
        let new =
            || Doubt { instance: instance.clone(), since: self.seen_at, retry: Fetch::default() };
        self.doubts.entry(instance.image()).or_insert_with(new);
    }

    /// A check holds podman's locks, so it waits for the way back.
    pub(super) fn check(&self) -> Option<Job> {
        let is_free = !self.is_cut_off() && (self.is_idle || self.is_checking);
        let doubt = self
            .doubts
            .values()
            .find(|doubt| is_free && !self.is_future(doubt.retry.rests_until))?;
        let since = doubt.since.or(self.first_seen_at)?;
        Some(Job::Heal { instance: doubt.instance.clone(), limit: doubt.retry.limit(), since })
    }

    pub(crate) fn healed(&mut self, image: &ImageRef, outcome: Healing, now: Instant) {
        self.is_checking = false;
        let was_damaged = self.doubts.get(image).is_some_and(|doubt| doubt.retry.problem.is_some());
        let costs = match &outcome {
            // The check is made again once podman answers.
            Healing::Failed(fault @ Fault::Down(_)) => return self.lose_runtime(fault),
            // Someone has mended it by hand.
            Healing::Sound if was_damaged => return self.settle_doubt(image, Healing::Mended),
            Healing::Failed(fault) => self.has_cost_bytes(image, fault),
            outcome => matches!(outcome, Healing::Futile(_)),
        };
        let Some(words) = outcome.obstacle(image, "") else {
            return self.settle_doubt(image, outcome);
        };
        if let Some(doubt) = self.doubts.get_mut(image) {
            doubt.retry.failed((None, self.progress.redact(words)), costs, now);
        }
    }

    fn settle_doubt(&mut self, image: &ImageRef, outcome: Healing) {
        self.doubts.remove(image);
        if let Healing::Unchecked(cause) = &outcome {
            self.events.push((
                Level::Warning,
                "image-unchecked",
                format!("can't check {}: {cause}", image.brief()),
            ));
        }
        let was_awaited = self.progress.unconfirmed.take_if(|awaited| awaited == image).is_some();
        if outcome == Healing::Mended {
            for instance in self.running.iter().filter(|one| one.image() == *image) {
                self.tracks.entry(instance.id.clone()).or_default().forgive();
            }
            // A job that must not restart has had its one run, and that stands as the failure.
            if was_awaited && self.progress.finished.values().all(|code| *code == 0) {
                self.progress.failure = None;
            }
            self.must_list = true;
        }
        if was_awaited {
            if self.progress.failure.is_some() {
                self.forget_other_jobs();
            }
            self.changed();
        }
    }

    /// Why a damaged image holds the deployment up, if one does.
    pub(super) fn damage(&self) -> Option<String> {
        self.doubts.iter().find_map(|(image, doubt)| {
            let is_down =
                self.running.iter().any(|one| one.image() == *image && !self.is_ready(one));
            let (_, words) = doubt.retry.problem.as_ref()?;
            (is_down || self.progress.unconfirmed.as_ref() == Some(image)).then(|| words.clone())
        })
    }
}
