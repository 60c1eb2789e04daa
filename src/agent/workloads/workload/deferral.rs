//! Whether a swap waits for the device's update window.

use super::Workload;
use crate::agent::runtime::Instance;
use crate::agent::workloads::autoscale;

/// Crashes in a row after which restarting the old version is no recovery.
const LOOP: u32 = 3;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Window {
    /// The device has none.
    None,
    /// It is watched only while a swap waits for it.
    Unseen,
    Open,
    Closed(String),
}

impl Workload {
    /// To be called before each step, so that a window that was once open doesn't stay so.
    pub(crate) fn set_has_window(&mut self, has_window: bool) {
        if !has_window {
            self.window = Window::None;
        } else if !self.awaits_window() {
            self.window = Window::Unseen;
        }
    }

    /// Takes why the window is closed, or none if it is open.
    pub(crate) fn saw_window(&mut self, closed: Option<String>) {
        if self.window != Window::None {
            self.window = closed.map_or(Window::Open, Window::Closed);
        }
    }

    pub(super) fn awaits_window(&self) -> bool {
        let is_disturbing = || self.interrupts_service() || self.awaits_host();
        self.window != Window::None
            && self.pending_change().is_none()
            && (self.removal_reboots()
                || (self.is_prepared() && !self.is_urgent() && is_disturbing()))
    }

    pub(super) fn is_deferred(&self) -> bool {
        self.window != Window::Open && self.awaits_window()
    }

    pub(super) fn deferral(&self) -> Option<String> {
        match &self.window {
            Window::Closed(reason) if self.awaits_window() => Some(reason.clone()),
            _ => self.lock_wait(),
        }
    }

    /// `--now` is for the version that it came with, not for a secret or variable set after that.
    pub(super) fn is_for_now(&self) -> bool {
        self.timing.now && self.timing.since > self.progress.placed
    }

    pub(super) fn is_rollback(&self) -> bool {
        self.is_going_back()
            || (1..self.progress.placed).contains(&self.timing.since)
            || (self.timing.is_undo && self.timing.since > self.progress.placed)
    }

    fn is_urgent(&self) -> bool {
        self.is_rollback() || self.is_for_now()
    }

    /// Replacing only what keeps crashing, or has finished, disturbs nobody. Fewer replicas are what
    /// the operator asked for, and restart nothing.
    fn interrupts_service(&self) -> bool {
        let has_failed = self
            .progress
            .failure
            .as_ref()
            .is_some_and(|failure| Some(&failure.release) == self.progress.active.as_ref());
        let is_down = |one: &Instance| {
            let is_looping = self.tracks.get(&one.id).is_some_and(|track| track.crashes >= LOOP);
            self.finished(&one.id).is_some() || ((is_looping || has_failed) && !self.is_ready(one))
        };
        let spec = self.progress.release(self.incoming()).map(|release| &release.spec);
        let is_scaled_away = |old: &Instance| {
            spec.and_then(|spec| spec.containers.get(&old.id.container)).is_some_and(|new| {
                autoscale::replicas(&self.progress.scales, &old.id.container, new) <= old.id.replica
            })
        };
        self.running.iter().any(|old| {
            !is_down(old) && !is_scaled_away(old) && !self.staged.iter().any(|new| new.id == old.id)
        })
    }
}
