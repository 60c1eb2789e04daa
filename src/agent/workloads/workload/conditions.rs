//! What is wrong with a workload or its host, and the agent can't mend.

use super::Workload;
use crate::agent::runtime::{Instance, facts};
use crate::agent::workloads::drift::{Kind, Remedy};
use crate::protocol::condition::HostCode;
use crate::protocol::workload::PodState;

impl Workload {
    /// What the agent can't mend in these, with words for it.
    pub(super) fn unmended<'a>(
        &'a self,
        instances: &'a [Instance],
    ) -> impl Iterator<Item = (Kind, String)> + 'a {
        instances.iter().flat_map(move |Instance { id, .. }| {
            self.drifts.get(id).into_iter().flatten().filter_map(move |drift| {
                let words = format!("{} {}", super::outcomes::pod(id), drift.words);
                let words = match drift.remedy {
                    Remedy::Wait | Remedy::KeepDown => words,
                    _ => {
                        format!("{words}, and {}", self.repair(id, drift)?.setback(self.seen_at?)?)
                    }
                };
                Some((drift.kind, words))
            })
        })
    }

    /// The conditions that this deployment raises.
    pub(crate) fn conditions(&self) -> Vec<(HostCode, String)> {
        let unmended = self.unmended(&self.running).chain(self.unmended(&self.staged));
        let mut all: Vec<_> = unmended.map(|(kind, words)| (kind.code(), words)).collect();
        let (host, needs) = (self.host(), self.needs());
        for Instance { id, shape } in
            self.running.iter().filter(|one| self.finished(&one.id).is_none())
        {
            for name in
                facts::controllers(&shape.container).filter(|name| host.lacking.contains(*name))
            {
                let words = format!(
                    "{} runs without its {name} limit, since that cgroup controller is off",
                    id.container
                );
                all.push((
                    HostCode::CgroupMissing,
                    match name {
                        "memory" => format!("{words}; {}", HostCode::MEMORY_REMEDY),
                        _ => words,
                    },
                ));
            }
        }
        if let Some(cause) =
            host.blindness.as_ref().filter(|_| needs.firewall || !needs.devices.is_empty())
        {
            all.push((
                HostCode::HelperUnavailable,
                format!("changes to the firewall and to devices go unseen: {cause}"),
            ));
        }
        let looping = self.crash_loops().map(|(one, _)| (one, "keeps crashing"));
        let failed = self.running.iter().filter(|one| {
            self.finished(&one.id).is_some_and(|code| code != 0)
                || self.last_result(&one.id) == Some(PodState::Failed)
        });
        for (one, words) in
            looping.chain(failed.map(|one| (one, "has failed"))).filter(|_| !self.is_drained())
        {
            all.push((
                HostCode::WorkloadFailing,
                format!("{} {words}", super::outcomes::pod(&one.id)),
            ));
        }
        all.extend(self.host_drift().map(|words| (HostCode::HostDrift, words)));
        all.extend(self.schedule_wait().map(|words| (HostCode::ScheduleWaiting, words)));
        all.extend(self.port_problem().map(|words| (HostCode::PortTaken, words)));
        let fetches = self.fetches.values().filter_map(|fetch| fetch.problem.as_ref());
        for (code, words) in
            fetches.chain(self.tracks.values().filter_map(|track| track.obstacle()))
        {
            all.extend(code.map(|code| (code, words.clone())));
        }
        all
    }
}
