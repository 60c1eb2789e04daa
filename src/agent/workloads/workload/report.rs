//! A workload's state, as the heartbeat tells it.

use super::waits::Wait;
use super::{Saved, Workload};
use crate::agent::log_keeper::Runs;
use crate::agent::runtime::{ContainerState, Instance, InstanceId};
use crate::agent::status::Services;
use crate::agent::workloads::progress::Wanted;
use crate::agent::workloads::track::{Checkup, Track, Trouble};
use crate::protocol::names::ContainerName;
use crate::protocol::spec::Dependency;
use crate::protocol::workload::{Pod, PodState, Staging, Verdict, WorkloadState, WorkloadStatus};

impl Workload {
    /// None while there is no sign that the deployment has anything to do with this device.
    pub(crate) fn status(&self) -> Option<WorkloadStatus> {
        let progress = &self.progress;
        if self.is_absent() && !self.is_cut_off() {
            return None;
        }
        let hash = |id| progress.release(id).map(|release| &release.hash);
        let spec = self.hold.as_ref().map(|hold| &hold.spec).or(hash(progress.wanted_id()));
        let (state, reason) = self.state();
        Some(WorkloadStatus {
            name: self.name.clone(),
            spec: spec.map(|hash| hash.short().into()).unwrap_or_default(),
            running: (self.outgoing.as_ref().or(hash(progress.active.as_ref())))
                .filter(|hash| Some(*hash) != spec)
                .map(|hash| hash.short().into()),
            generation: progress.stamp.entry,
            state,
            verdict: self.verdict(),
            reason,
            pods: self
                .running
                .iter()
                .filter(|_| self.seen_at.is_some())
                .map(|one| self.pod(one))
                .collect(),
            staged: self.staging(),
        })
    }

    fn staging(&self) -> Option<Staging> {
        use WorkloadState::*;
        let (state, reason) = match &self.ahead_hold {
            _ if !self.has_ahead() => return None,
            Some(hold) => hold.report(),
            None if !self.is_fetching(&self.ahead) => (Staged, None),
            None => self
                .outage
                .clone()
                .or(self.pull_problem(&self.ahead))
                .map_or((Pulling, None), |problem| (Retrying, Some(problem))),
        };
        Some(Staging { state, reason })
    }

    fn is_fetching(&self, instances: &[Instance]) -> bool {
        instances.iter().any(|one| self.fetches.contains_key(&one.image()))
    }

    fn pull_problem(&self, instances: &[Instance]) -> Option<String> {
        instances
            .iter()
            .find_map(|one| Some(self.fetches.get(&one.image())?.problem.as_ref()?.1.clone()))
    }

    fn slow_registry(&self) -> Option<String> {
        let (image, _) = self.fetches.iter().find(|(_, fetch)| fetch.is_waiting)?;
        Some(format!(
            "waiting for {}, which is silent or keeps saying 429 Too Many Requests",
            image.registry()
        ))
    }

    /// What keeps the version in place from working, and is the host's to mend.
    pub(super) fn hindrance(&self) -> Option<String> {
        self.unmended(&self.running).find(|(kind, _)| kind.is_fault()).map(|(_, words)| words)
    }

    fn stopping(&self) -> Option<String> {
        let old = self.lingering()?;
        let timeout = humantime::format_duration(old.stop_timeout);
        Some(format!("waiting up to {timeout} for the old {} to stop", old.id.container))
    }

    /// Between a failure and the time that the last good version is up again.
    fn on_the_way_back(&self, failure: &str) -> (WorkloadState, Option<String>) {
        let good = self.progress.good.as_ref().map(|id| self.label(id)).unwrap_or_default();
        let is_in_place = self.progress.active == self.progress.good;
        let (state, doing) = match (self.obstacle(), self.crash().filter(|_| is_in_place)) {
            (Some(obstacle), _) if self.is_cut_off() => (WorkloadState::Unknown, obstacle),
            (Some(obstacle), _) => (WorkloadState::Retrying, obstacle),
            (None, Some(crash)) => (WorkloadState::Degraded, format!("back on {good}, {crash}")),
            _ if self.is_back() => (
                WorkloadState::Starting,
                format!("{good} runs, and the new image is being checked"),
            ),
            _ => (
                WorkloadState::Starting,
                self.stopping()
                    .into_iter()
                    .fold(format!("going back to {good}"), |way, wait| format!("{way}, {wait}")),
            ),
        };
        (state, Some(format!("{doing}; the new version failed: {failure}")))
    }

    pub(crate) fn runs(&self, id: &InstanceId) -> bool {
        self.running.iter().any(|one| one.id == *id)
    }

    /// The containers that have a log, if the deployment has `keep_logs`.
    pub(crate) fn kept_logs(&self) -> Vec<(InstanceId, Runs)> {
        let active = self.progress.release(self.progress.active.as_ref());
        let Some(kept) = active.and_then(|it| it.spec.keep_logs.as_ref()) else {
            return Vec::new();
        };
        let runs = |Instance { id, .. }: &Instance| {
            let count = self.tracks.get(id).map_or(0, |track| track.run);
            let has_run =
                count > 0 || self.found.iter().any(|one| one.id == *id && one.started_at > 0);
            let is_up = self.life(id) == Some(ContainerState::Running);
            has_run
                .then(|| (id.clone(), Runs { count, is_up, bytes_a_second: kept.bytes_a_second() }))
        };
        self.running.iter().filter_map(runs).collect()
    }

    pub(crate) fn services(&self) -> Services {
        let mut services = Services::new();
        for instance in &self.running {
            let track = self.tracks.get(&instance.id).filter(|track| {
                track.up_since.is_some() && self.is_ready(instance) && !self.is_drained()
            });
            for (name, port) in &instance.shape.container.tunnel {
                services
                    .entry(name.clone())
                    .or_default()
                    .extend(track.and_then(|track| track.addresses.get(port)));
            }
        }
        services
    }

    fn verdict(&self) -> Verdict {
        let progress = &self.progress;
        match progress.wanted_id() {
            _ if self.hold.is_some() => Verdict::Pending,
            _ if self.has_failed_removal() => Verdict::Failed,
            _ if progress.wanted_failure().is_some() => match progress.unconfirmed {
                Some(_) => Verdict::Pending,
                None => Verdict::Failed,
            },
            Some(id) if Some(id) == progress.active.as_ref() => {
                if progress.is_on_probation() {
                    Verdict::Probation
                } else {
                    Verdict::Passed
                }
            }
            _ => Verdict::Pending,
        }
    }

    fn state(&self) -> (WorkloadState, Option<String>) {
        use WorkloadState::*;
        let progress = &self.progress;
        let failure = progress.wanted_failure().map(String::from);
        let refusal = self.refusal(progress.wanted_id()).or_else(|| {
            self.refusal(progress.active.as_ref()).filter(|_| self.incoming().is_none())
        });
        let has_only_images = progress.wanted_id().is_none() && self.found.is_empty();
        match (&self.hold, &progress.wanted) {
            _ if self.is_drained() => (Drained, self.undrained()),
            (Some(hold), _) => hold.report(),
            _ if has_only_images && let Some(Staging { state, reason }) = self.staging() => {
                (state, reason)
            }
            (_, wanted)
                if refusal.is_none()
                    && let Some((state, reason)) = self.host_state() =>
            {
                match state {
                    Starting if *wanted == Wanted::Nothing && reason.is_none() => (Removing, None),
                    _ => (state, reason),
                }
            }
            (_, Wanted::Nothing) => (Removing, self.obstacle()),
            (_, Wanted::Unknown) => (
                Unmanaged,
                Some(
                    "left as found, since neither the saved state nor the plan mentions it".into(),
                ),
            ),
            _ if refusal.is_some() => (Refused, refusal),
            _ if let Some(failure) = failure.as_ref().filter(|_| progress.good.is_some()) => {
                let is_over =
                    (self.is_back() || self.seen_at.is_none()) && progress.unconfirmed.is_none();
                match is_over && !self.is_cut_off() && self.hindrance().is_none() {
                    true => (RolledBack, Some(failure.clone())),
                    false => self.on_the_way_back(failure),
                }
            }
            _ if self.is_cut_off() && self.verdict() == Verdict::Passed => {
                (Unknown, self.obstacle())
            }
            _ if !self.is_cut_off()
                && self.running.iter().all(|one| self.is_ready(one))
                && self.hindrance().is_some() =>
            {
                (Degraded, self.hindrance())
            }
            _ if self.obstacle().is_some() => (Retrying, self.obstacle()),
            _ if self.is_fetching(&self.running) || self.is_fetching(&self.staged) => {
                (Pulling, self.slow_registry())
            }
            _ if self.deferral().is_some() => (Deferred, self.deferral()),
            _ if self.seen_at.is_none() => (Unknown, None),
            _ if failure.is_some() => (Degraded, self.crash().or(failure)),
            _ if self.incoming().is_some() && progress.cordon.paused => {
                (Deferred, Some("the device is paused".into()))
            }
            _ if self.stopping().is_some() => (Starting, self.stopping()),
            _ if self.wait() == Some(Wait::Turn) => (
                Starting,
                Some("waiting for other deployments' updates; the old version runs".into()),
            ),
            _ if self.incoming().is_some() => (Starting, None),
            _ if !self.running.is_empty()
                && !self.has_schedule()
                && self.running.iter().all(|one| self.finished(&one.id) == Some(0)) =>
            {
                (Done, None)
            }
            _ if let Some((_, crash)) = self.crash_loops().next() => {
                (Degraded, Some(crash.clone()))
            }
            _ if self.running.iter().all(|one| self.is_ready(one)) => {
                (Running, self.schedule_wait())
            }
            _ => self.crash().map_or((Starting, self.awaited()), |crash| (Degraded, Some(crash))),
        }
    }

    fn undrained(&self) -> Option<String> {
        let up = self
            .found
            .iter()
            .find(|one| matches!(one.life, ContainerState::Running | ContainerState::Changing));
        self.outage.clone().or(up.map(|one| {
            self.obstacle().unwrap_or_else(|| format!("{} is stopping", one.id.container))
        }))
    }

    /// What stands in the way that is not the release's fault.
    pub(super) fn obstacle(&self) -> Option<String> {
        let unsaved = self.saved == Saved::Failed
            && self.incoming().is_some()
            && self.progress.active.is_some();
        let in_track = self.tracks.values().find_map(|track| Some(track.obstacle()?.1.clone()));
        (self.outage.clone().or_else(|| self.hindrance()).or_else(|| self.damage()).or(in_track))
            .or_else(|| self.unmended(&self.staged).next().map(|(_, words)| words))
            .or_else(|| self.port_problem())
            .or_else(|| self.pull_problem(&self.running).or(self.pull_problem(&self.staged)))
            .or_else(|| unsaved.then(|| "the update waits until the state can be saved".into()))
    }

    /// Names a wait that has no deadline.
    fn awaited(&self) -> Option<String> {
        self.running.iter().find_map(|Instance { id, shape }| {
            let unfinished = |(job, until): &(&ContainerName, &Dependency)| {
                let mut copies = self.running.iter().filter(|other| other.id.container == **job);
                **until == Dependency::Completed
                    && copies.any(|copy| self.finished(&copy.id).is_none())
            };
            match (self.life(id), shape.container.depends_on.iter().find(unfinished)) {
                (Some(ContainerState::Paused), _) => {
                    Some(format!("{} is paused in podman", id.container))
                }
                (_, job) => {
                    job.map(|(job, _)| format!("{} waits for {job} to complete", id.container))
                }
            }
        })
    }

    /// The containers that keep crashing, even if they are up just now, each with its last crash.
    pub(super) fn crash_loops(&self) -> impl Iterator<Item = (&Instance, &String)> {
        let services = self
            .running
            .iter()
            .filter(|one| self.finished(&one.id).is_none() && !self.is_scheduled(&one.id));
        services.filter_map(|one| Some((one, self.tracks.get(&one.id)?.crash_loop(self.seen_at)?)))
    }

    fn crash(&self) -> Option<String> {
        self.running.iter().filter(|one| !self.is_ready(one)).find_map(|one| {
            match (
                self.tracks.get(&one.id).and_then(|track| track.trouble.as_ref()),
                self.finished(&one.id),
            ) {
                (Some(Trouble::Crash(reason)), _) => Some(reason.clone()),
                (_, code) => {
                    code.map(|code| format!("{} exited with code {code}", one.id.container))
                }
            }
        })
    }

    fn pod(&self, instance: &Instance) -> Pod {
        let id = &instance.id;
        let (track, found) = (self.tracks.get(id), self.found.iter().find(|one| one.id == *id));
        let unhealthy = track.is_some_and(|track| matches!(track.checkup, Checkup::Unhealthy(_)));
        let crashed = track.is_some_and(Track::has_crashed);
        let state = match (self.finished(id), self.life(id)) {
            _ if let Some(result) = self.last_result(id) => result,
            (Some(0), _) => PodState::Done,
            (Some(_), _) => PodState::Failed,
            (_, Some(ContainerState::Running)) if self.is_ready(instance) => PodState::Running,
            (_, Some(ContainerState::Running)) if unhealthy => PodState::Unhealthy,
            (_, Some(ContainerState::Running)) => PodState::Starting,
            (_, Some(ContainerState::Paused)) => PodState::Paused,
            _ if self.is_drained() => PodState::Stopped,
            _ if crashed => PodState::Backoff,
            _ => PodState::Waiting,
        };
        Pod {
            name: id.container.clone(),
            replica: id.replica,
            state,
            restarts: track.filter(|_| !self.is_scheduled(id)).map_or(0, |track| track.restarts),
            ports: found
                .filter(|one| one.life == ContainerState::Running)
                .map(|one| one.ports.clone())
                .unwrap_or_default(),
        }
    }
}
