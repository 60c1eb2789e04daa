//! Whether a swap or a change to the host waits for update locks.

use super::Workload;
use crate::agent::runtime::{ContainerState, Instance};
use crate::agent::workloads::locks::{Holder, Reach};

impl Workload {
    pub(crate) fn holders(&self) -> Vec<Holder> {
        let holder = |Instance { id, shape }: &Instance| {
            let is_down = self.life(id).is_none_or(ContainerState::is_at_rest);
            let max_wait = shape.container.update_lock.as_ref()?.max_wait();
            Some(Holder { id: id.clone(), max_wait, is_up: !is_down || self.seen_at.is_none() })
        };
        self.running.iter().filter_map(holder).collect()
    }

    fn own_locks(&self) -> Option<Reach> {
        let ids = Vec::from_iter(self.holders().into_iter().map(|one| one.id));
        (!ids.is_empty()).then_some(Reach::These(ids))
    }

    /// The locks that its next step needs. Going back from a failure is the mending of a crash, and needs
    /// none but for a reboot.
    pub(crate) fn wanted_locks(&self) -> Option<Reach> {
        let taken = self
            .locks
            .as_ref()
            .filter(|(_, outcome)| outcome.is_ok())
            .map(|(reach, _)| reach.clone());
        match (self.pending_change(), self.host_step()) {
            _ if self.incoming().is_some() && self.is_for_now() => None,
            // Not before, or no program on the device could take its lock for as long as `run` takes.
            (Some(pending), _) if pending.will_reboot => Some(Reach::Device),
            (Some(_), _) => taken,
            (_, Some(step)) if step.is_ahead => self.own_locks(),
            _ if !self.is_mending()
                && self.stops_one()
                && self.is_cleared()
                && !self.awaits_host() =>
            {
                self.own_locks()
            }
            // A container that stays must not begin its work while a sibling is being swapped.
            _ => taken.filter(|_| !self.is_idle || self.lingering().is_some()),
        }
    }

    /// Takes what came of [`Self::wanted_locks`].
    pub(crate) fn set_locks(&mut self, locks: Option<(Reach, Result<(), String>)>) {
        self.locks = locks;
    }

    pub(super) fn lacks_locks(&self) -> bool {
        self.wanted_locks().is_some_and(|reach| self.locks != Some((reach, Ok(()))))
    }

    /// While the applier asks whether it may reboot: its nonce if it may.
    pub(crate) fn reboot_answer(&self) -> Option<Option<&str>> {
        let nonce = self.pending_change().filter(|it| it.will_reboot)?.nonce.as_deref()?;
        Some(Some(nonce).filter(|_| !self.lacks_locks()))
    }

    pub(super) fn lock_wait(&self) -> Option<String> {
        self.locks.as_ref()?.1.clone().err()
    }
}
