//! What changes a workload other than a new version: a cordon, a deleted pod and the autoscaler.

use super::{Job, Workload};
use crate::agent::runtime::{ContainerState, Instance, InstanceId};
use crate::agent::workloads::autoscale::Scale;
use crate::agent::workloads::progress::Wanted;
use crate::protocol::event::Level;
use crate::protocol::record::Cordon;

impl Workload {
    /// One from an earlier `generation` comes of a record that was lost, and lifts nothing.
    pub(crate) fn set_cordon(&mut self, generation: u64, cordon: Cordon) {
        if generation < self.progress.cordoned_at || cordon == self.progress.cordon {
            return;
        }
        self.is_resuming |= self.progress.cordon.drained;
        (self.progress.cordon, self.progress.cordoned_at) = (cordon, generation);
        if cordon.drained {
            // A job that the drain stops has not finished, whatever its exit code.
            (self.progress.boot, self.same_boot, self.ready_since) = (String::new(), false, None);
        }
        self.tracks
            .values_mut()
            .for_each(|track| (track.rests_until, track.is_due) = (None, false));
        self.doubts.values_mut().for_each(|doubt| doubt.retry.rests_until = None);
        self.touch();
    }

    /// A removal goes ahead regardless.
    pub(super) fn is_drained(&self) -> bool {
        self.progress.cordon.drained && self.progress.wanted != Wanted::Nothing
    }

    /// After a drain, a container that is about to be replaced stays down, unless that takes long.
    pub(super) fn is_passed_over(&self, id: &InstanceId) -> bool {
        let is_leaving = self.is_resuming
            && self.incoming().is_some()
            && self.runs(id)
            && !self.staged.iter().any(|new| new.id == *id);
        is_leaving
            && self.life(id) != Some(ContainerState::Running)
            && self.fetches.is_empty()
            && self.obstacle().is_none()
            && !self.is_deferred()
            && !self.progress.cordon.paused
    }

    pub(crate) fn is_deleting(&self, id: &InstanceId) -> bool {
        self.tracks.get(id).is_some_and(|track| track.must_recreate) && !self.is_drained()
    }

    pub(crate) fn has(&self, id: &InstanceId) -> bool {
        self.life(id).is_some()
    }

    /// Has the container removed, and then made anew. That is no crash, and a job runs again.
    pub(crate) fn recreate(&mut self, id: &InstanceId) -> Result<(), &'static str> {
        if self.is_drained() {
            return Err("the device is drained");
        } else if self.life(id).is_none() || !self.runs(id) {
            return Err("it is being replaced already");
        }
        if self.progress.finished.remove(&id.to_string()).is_some() {
            self.touch();
        }
        let track = self.track_mut(id);
        track.forgive();
        (track.must_recreate, track.is_due, track.ending) = (true, true, None);
        Ok(())
    }

    /// A starting copy's use says nothing, and a version on probation should be judged as it is.
    pub(super) fn scalings(&self) -> impl Iterator<Item = Job> {
        let containers = self.running.chunk_by(|a, b| a.id.container == b.id.container);
        let is_due = |copies: &&[Instance]| {
            copies[0].shape.container.scaler().is_some()
                && !self.is_cut_off()
                && self.probation().is_none()
                && copies.iter().all(|one| self.is_ready(one))
        };
        containers.filter(is_due).map(|copies| Job::Scale(copies.into()))
    }

    pub(crate) fn scale(&mut self, copies: &[Instance], to: u32, percent: u32) {
        let Some(Instance { id, shape }) =
            copies.first().filter(|_| self.scalings().any(|job| job == Job::Scale(copies.into())))
        else {
            return;
        };
        self.progress
            .scales
            .insert(id.container.clone(), Scale { from: shape.container.replicas(), to });
        let message = format!(
            "{} goes from {} to {to} replicas, at {percent}% CPU",
            id.container,
            copies.len()
        );
        self.events.push((Level::Info, "workload-scaled", message));
        self.changed();
    }
}
