//! Containers that a schedule starts. Between two runs, one counts as a job that is done.

use super::outcomes::pod;
use super::{Job, Workload};
use crate::agent::runtime::{ContainerState, Instance, InstanceId};
use crate::agent::workloads::track::Trouble;
use crate::agent::workloads::wall_clock::NextRun;
use crate::protocol::command::Pods;
use crate::protocol::device_info::Timetable;
use crate::protocol::event::Level;
use crate::protocol::workload::PodState;
use std::time::Duration;
use tokio::time::Instant;

/// How late a run may start, when something holds it up.
const GRACE: Duration = Duration::from_mins(5);

impl Workload {
    fn scheduled(&self) -> impl Iterator<Item = &Instance> {
        self.running.iter().filter(|one| one.shape.container.schedule.is_some())
    }

    pub(super) fn is_scheduled(&self, id: &InstanceId) -> bool {
        self.instance(id).is_some_and(|one| one.shape.container.schedule.is_some())
    }

    pub(super) fn has_schedule(&self) -> bool {
        self.scheduled().next().is_some()
    }

    pub(super) fn is_between_runs(&self, id: &InstanceId) -> bool {
        self.life(id).is_some_and(ContainerState::is_at_rest)
            && !self.tracks.get(id).is_some_and(|track| track.is_due)
    }

    /// In Unix seconds. podman remembers it, and how that run ended, so no run costs the agent a write.
    fn last_start(&self, id: &InstanceId) -> Option<i64> {
        self.found.iter().find(|one| one.id == *id).map(|one| one.started_at).filter(|at| *at > 0)
    }

    pub(super) fn schedule_jobs(&self) -> impl Iterator<Item = Job> {
        self.scheduled().filter(|_| self.seen_at.is_some()).filter_map(|Instance { id, shape }| {
            let (schedule, last) =
                (shape.container.schedule.clone()?, self.last_start(id).unwrap_or(0) / 60);
            Some(Job::Schedule { id: id.clone(), schedule, last })
        })
    }

    pub(crate) fn saw_schedule(
        &mut self,
        id: &InstanceId,
        next: NextRun,
        is_due: bool,
        now: Instant,
    ) {
        let is_up = self.life(id).is_some_and(|life| !life.is_at_rest());
        let can_start = !is_up && !self.is_cut_off();
        let track = self.track_mut(id);
        track.next_run = Some(next);
        if is_due && can_start {
            (track.is_due, track.due_until, track.rests_until) = (true, Some(now + GRACE), None);
        } else if is_due {
            track.skips += 1;
            if track.skips.is_power_of_two() {
                let cause =
                    if is_up { "its last one has not ended" } else { "podman does not answer" };
                self.events.push((
                    Level::Warning,
                    "job-skipped",
                    format!("{} skips a run, since {cause}", pod(id)),
                ));
            }
        }
    }

    /// Gives up the runs that could not start in time.
    pub(super) fn skip_late_runs(&mut self, now: Instant) {
        for (id, track) in &mut self.tracks {
            if track.due_until.take_if(|until| *until <= now).is_some()
                && std::mem::take(&mut track.is_due)
            {
                let cause =
                    track.obstacle().map_or("it could not start in time", |(_, words)| words);
                let words = format!("{} skips a run: {cause}", pod(id));
                track.trouble = Some(Trouble::Crash(words.clone()));
                self.events.push((Level::Warning, "job-skipped", words));
            }
        }
    }

    /// Why a schedule starts nothing.
    pub(super) fn schedule_wait(&self) -> Option<String> {
        self.scheduled().find_map(|one| {
            let cause = self.tracks.get(&one.id)?.next_run.as_ref()?.as_ref().err()?;
            Some(format!("the schedule of {} waits, since {cause}", pod(&one.id)))
        })
    }

    /// None unless it has a schedule, and is between two runs.
    pub(super) fn last_result(&self, id: &InstanceId) -> Option<PodState> {
        let has_crashed = self.tracks.get(id).is_some_and(|track| track.has_crashed());
        (self.is_scheduled(id) && self.is_between_runs(id)).then(|| match self.life(id) {
            _ if self.is_drained() => PodState::Stopped,
            Some(ContainerState::Exited(0)) if !has_crashed => PodState::Done,
            Some(ContainerState::Created) if !has_crashed => PodState::Waiting,
            _ => PodState::Failed,
        })
    }

    pub(crate) fn timetables(&self) -> Vec<Timetable> {
        let timetable = |Instance { id, .. }: &Instance| {
            let next = self.tracks.get(id)?.next_run.as_ref()?.as_ref().ok();
            Some(Timetable {
                pod: Pods::one(&id.deployment, &id.container, id.replica).to_string(),
                last: self.last_start(id).map(|at| at as u32),
                exit: if let Some(ContainerState::Exited(code)) = self.life(id) {
                    Some(code)
                } else {
                    None
                },
                next: next.map(|minute| (minute * 60) as u32),
            })
        };
        self.scheduled().filter(|_| !self.is_drained()).filter_map(timetable).collect()
    }
}
