//! Keeps containers in step with the host: which repair is due, and how often one may be tried.

use super::{AFTERMATH, Workload};
use crate::agent::runtime::facts::{self, HostFacts, Mend, Needs, Setup};
use crate::agent::runtime::{ContainerState, Fault, Instance, InstanceId};
use crate::agent::workloads::drift::{Case, Drift, Kind, Known, Remedy};
use crate::agent::workloads::planner::Action;
use crate::agent::workloads::surroundings::Sight;
use crate::agent::workloads::track::Repair;
use crate::protocol::event::Level;
use crate::protocol::permission::Permission;
use crate::protocol::spec::{Network, Restart};
use crate::sys::gather::Gather;
use std::collections::BTreeSet;
use std::mem::take;
use std::net::Ipv4Addr;
use std::sync::Arc;
use tokio::time::Instant;

/// Stands for DNS settings that differ between containers, or may be any.
const MIXED: &str = "mixed";

impl Workload {
    pub(crate) fn needs(&self) -> Needs {
        let containers = || self.running.iter().chain(&self.staged).map(|one| &one.shape.container);
        let registry = |image: &str| image.split(':').next()?.parse::<Ipv4Addr>().ok();
        Needs {
            devices: containers().flat_map(facts::device_paths).map(Into::into).gather(),
            controllers: containers().any(|one| facts::controllers(one).next().is_some()),
            firewall: self
                .details
                .values()
                .any(|one| one.links.values().any(|link| link.address.is_some())),
            servers: containers()
                .filter(|one| one.image.delivered_id().is_none())
                .filter_map(|one| registry(one.image.registry()))
                .gather(),
        }
    }

    pub(crate) fn host(&self) -> &HostFacts {
        static UNKNOWN: std::sync::LazyLock<HostFacts> =
            std::sync::LazyLock::new(HostFacts::default);
        self.sight.as_ref().map_or(&UNKNOWN, |sight| &sight.facts)
    }

    pub(crate) fn see_host(&mut self, sight: &Arc<Sight>) {
        let (old, new) = (self.host(), &sight.facts);
        let is_replugged = |path: &String| old.nodes.get(path) != new.nodes.get(path);
        // What failed for lack of these need not wait out its backoff.
        if self.sight.is_some()
            && ((&old.resolver, &old.addresses) != (&new.resolver, &new.addresses)
                || self.needs().devices.iter().any(is_replugged))
        {
            self.tracks.values_mut().for_each(|track| track.rests_until = None);
            let doubted = self.doubts.values_mut().map(|doubt| &mut doubt.retry);
            for fetch in
                self.fetches.values_mut().chain(doubted).filter(|one| one.costly_failures == 0)
            {
                fetch.rests_until = None;
            }
        }
        // It may have been anything between two looks, as when DHCP empties it for a moment.
        if let Some(old) =
            self.sight.as_ref().filter(|old| old.facts.resolver_file != sight.facts.resolver_file)
        {
            for track in self
                .tracks
                .values_mut()
                .filter(|track| track.known.is_resolver_sure && track.up_since > Some(old.at))
            {
                track.known.resolver = MIXED.into();
            }
        }
        self.sight = Some(sight.clone());
    }

    /// Whether a decision needs more of the host than has been seen. A crash is judged by the host as it is after.
    pub(super) fn must_look(&self) -> bool {
        let Some(sight) = self.sight.as_ref().filter(|sight| Some(sight.at) >= self.first_seen_at)
        else {
            return true;
        };
        let needs = self.needs();
        let has_ended = |one: &Instance| {
            let matters =
                self.suspect(&one.id).is_some() || !one.shape.container.devices.is_empty();
            matters
                && self
                    .tracks
                    .get(&one.id)
                    .is_some_and(|track| track.ending.is_some() && track.ended_at > Some(sight.at))
        };
        !needs.devices.is_subset(&sight.needs.devices)
            || !needs.servers.is_subset(&sight.needs.servers)
            || (needs.controllers && !sight.needs.controllers)
            || self.running.iter().any(has_ended)
    }

    pub(crate) fn setup(&self, instance: &Instance) -> Setup {
        let may_join_any = self.allow.contains(&Permission::HostNetwork);
        Setup { may_join_any, ..Setup::of(instance, self.host(), self.slots(instance)) }
    }

    pub(super) fn diagnose(&mut self) {
        self.note_settings();
        let (given, unknown) = (self.given_addresses(), Known::default());
        let diagnose = |instance: &Instance| {
            let (id, track) = (&instance.id, self.tracks.get(&instance.id));
            let case = Case {
                instance,
                container: self.found.iter().find(|one| one.id == *id).zip(self.details.get(id)),
                host: self.host(),
                slots: self.slots(instance),
                given: &given,
                may_join_any: self.allow.contains(&Permission::HostNetwork),
                known: track.map_or(&unknown, |track| &track.known),
                has_fresh_rules: track.is_some_and(|track| {
                    track.connected_at.is_some()
                        && track.connected_at < self.sight.as_ref().map(|sight| sight.at)
                }),
                has_just_ended: track.is_some_and(|track| track.ending.is_some()),
            };
            let mut drifts = case.diagnose();
            // A bridge is made anew only once all its containers have left it.
            for drift in drifts.iter_mut().filter(|drift| drift.kind == Kind::Detached) {
                if self
                    .repair(id, drift)
                    .zip(self.seen_at)
                    .is_some_and(|(repair, now)| repair.setback(now).is_some())
                {
                    drift.remedy = Remedy::Recreate;
                }
            }
            for drift in drifts
                .iter_mut()
                .filter(|drift| drift.remedy == Remedy::Recreate && self.is_on_only_run(id))
            {
                drift.remedy = Remedy::Wait;
            }
            // What is not to start now needs nothing of the host.
            if self.finished(id).is_some() {
                drifts.retain(|drift| drift.remedy == Remedy::Vacate);
            } else if !self.runs(id) {
                drifts.retain(|drift| !matches!(drift.remedy, Remedy::Mend(_)));
            }
            (id.clone(), drifts)
        };
        let all = self.running.iter().chain(&self.staged).filter(|_| !self.is_drained());
        self.drifts = all.map(diagnose).gather();
    }

    /// Remembers what running containers have, for as long as they run: the DNS settings across a
    /// restart of the agent, and the device nodes of one without a label.
    fn note_settings(&mut self) {
        let mut resolvers = BTreeSet::new();
        for instance in self.running.clone() {
            let nodes = Setup::of(&instance, self.host(), Default::default()).nodes;
            if let Some(track) =
                self.tracks.get_mut(&instance.id).filter(|track| track.up_since.is_some())
            {
                resolvers.insert(track.known.resolver.clone());
                for (path, nodes) in nodes.into_iter().filter(|(_, nodes)| !nodes.is_empty()) {
                    track.known.setup.nodes.entry(path).or_insert(nodes);
                }
            }
        }
        let common = resolvers
            .pop_first()
            .map(|first| if resolvers.is_empty() { first } else { MIXED.into() });
        if let Some(common) = common.filter(|common| *common != self.progress.resolver) {
            self.progress.resolver = common;
            self.touch();
        }
    }

    pub(super) fn repair(&self, id: &InstanceId, drift: &Drift) -> Option<&Repair> {
        self.tracks.get(id)?.repairs.get(&drift.kind)
    }

    pub(super) fn repair_timers(&self) -> impl Iterator<Item = Instant> {
        let all =
            self.drifts.iter().flat_map(|(id, drifts)| drifts.iter().map(move |drift| (id, drift)));
        all.filter_map(|(id, drift)| Some(self.repair(id, drift)?.rests_until))
    }

    /// The first that is not backing off. For a container that is down, it is the first of all.
    pub(super) fn due_drift(&self, id: &InstanceId) -> Option<&Drift> {
        let is_due = |drift: &&Drift| {
            self.repair(id, drift).is_none_or(|repair| !self.is_future(Some(repair.rests_until)))
        };
        let is_up = self.life(id) == Some(ContainerState::Running);
        let mut drifts = self.drifts.get(id)?.iter();
        match is_up {
            true => drifts.filter(|drift| drift.remedy != Remedy::Wait).find(is_due),
            false => drifts.find(|drift| drift.kind != Kind::Resolver),
        }
    }

    /// Whether that repair must wait. A container that is down then stays down.
    pub(super) fn is_repair_resting(&self, id: &InstanceId) -> bool {
        let repair = self.due_drift(id).and_then(|drift| self.repair(id, drift));
        repair.is_some_and(|repair| self.is_future(Some(repair.rests_until)))
    }

    /// Takes the outcome of an action if it was a repair. `outcome` tells whether there was anything to mend.
    pub(super) fn repaired(
        &mut self,
        action: &Action,
        outcome: &Result<bool, Fault>,
        now: Instant,
    ) {
        let id = action.id();
        let is_only_run = self.is_on_only_run(id);
        let has_clashed = self.due_drift(id).is_some_and(|drift| drift.kind == Kind::Clash);
        if is_only_run && has_clashed && outcome.is_ok() {
            // The device's own network comes first, and the job counts as stopped by a signal.
            self.finish(id, 143);
        }
        let is_its_remedy = |drift: &&Drift| match (&drift.remedy, action) {
            (Remedy::Mend(_), Action::Mend(..)) => true,
            (remedy, Action::Remove(_)) => matches!(remedy, Remedy::Recreate | Remedy::Vacate),
            _ => false,
        };
        let Some(drift) = self.due_drift(id).filter(is_its_remedy).cloned() else { return };
        // One that has a next rung has not failed yet.
        let has_next_rung =
            matches!(drift.remedy, Remedy::Mend(Mend::Reconnect(_))) && !is_only_run;
        let error =
            outcome.as_ref().err().filter(|_| !has_next_rung).map(|fault| self.cause(fault));
        let resolver = self.host().resolver.clone().unwrap_or_default();
        if drift.kind.is_fault() && *outcome != Ok(false) {
            self.disturbed_until = Some(now + AFTERMATH);
        }
        if drift.kind == Kind::Detached && !take(&mut self.track_mut(id).known.has_lost_bridge) {
            self.note_lost_bridges(id);
        }
        let track = self.track_mut(id);
        let repair = track.repairs.entry(drift.kind).or_insert(Repair::new(now));
        repair.note(error, now);
        let is_futile = repair.is_futile();
        // An earlier agent kept no record, so they may well be the host's.
        let is_resolver_unknown = !track.known.is_resolver_sure && track.known.resolver.is_empty();
        match (&drift.remedy, outcome) {
            (_, Err(Fault::Down(_))) => {}
            (Remedy::Mend(Mend::Reconnect(slots)), Ok(_)) => {
                (track.connected_at, track.known.has_checked_flows) = (Some(now), false);
                if track.up_since.is_none() {
                    track.known.setup.slots = slots.clone();
                }
                self.details.remove(id);
            }
            // The next rungs. podman 5 can't take down a network whose chains are gone.
            (Remedy::Mend(Mend::Reconnect(_)), Err(_)) => track.must_recreate = !is_only_run,
            (Remedy::Mend(Mend::Resolver), Err(_)) if !is_resolver_unknown => {
                track.must_restart = is_futile && !is_only_run
            }
            (Remedy::Mend(Mend::Resolver), _) => track.known.resolver = resolver,
            (Remedy::Mend(Mend::Flows), Ok(_)) => track.known.has_checked_flows = true,
            (Remedy::Mend(Mend::Leftovers), Ok(_)) => {
                (track.connected_at, track.known.has_checked_flows) = (Some(now), false)
            }
            (Remedy::Mend(Mend::Isolate), Ok(_)) => track.connected_at = Some(now),
            (Remedy::Recreate | Remedy::Vacate, Ok(_)) => track.rests_until = None,
            _ => {}
        }
        let track = self.track_mut(id);
        let done = match outcome {
            Ok(false) => return,
            Err(_) if track.must_recreate => "is made anew",
            Err(_) if track.must_restart => "is restarted",
            Err(_) => return,
            Ok(true) if matches!(action, Action::Remove(_)) => "is made anew",
            Ok(true) => "is mended without a restart",
        };
        let message = format!("{} {}, and {done}", super::outcomes::pod(id), drift.words);
        self.events.extend(drift.kind.event().map(|reason| (Level::Info, reason, message)));
    }

    /// Once `mended` has its bridges back, nothing shows that its siblings are not on them.
    fn note_lost_bridges(&mut self, mended: &InstanceId) {
        let Some((own, sight)) = self.details.get(mended).zip(self.sight.as_ref()) else { return };
        for (id, other) in self.details.iter().filter(|(id, _)| *id != mended) {
            let is_lost = |(name, link)| own.links.contains_key(name) && sight.facts.has_lost(link);
            if let Some(track) = self.tracks.get_mut(id) {
                track.known.has_lost_bridge |= other.links.iter().any(is_lost);
            }
        }
    }

    /// Whether this container's failure now may be the host's doing, to it or to what it depends on.
    pub(super) fn is_disturbed(&self, id: &InstanceId, now: Instant) -> bool {
        let needs = |name| {
            self.instance(id).is_some_and(|one| one.shape.container.depends_on.contains_key(name))
        };
        let near =
            self.running.iter().filter(|other| other.id == *id || needs(&other.id.container));
        let mut drifts = near.filter_map(|one| self.drifts.get(&one.id)).flatten();
        // These show as a drift only while the container runs.
        let is_cut_off = |network: &Network| {
            self.host().has_lost_name_server
                || (self.host().has_stopped_forwarding && !network.internal)
        };
        self.disturbed_until > Some(now)
            || drifts.any(|drift| drift.kind.is_fault())
            || self.instance(id).is_some_and(|one| one.shape.networks.values().any(is_cut_off))
    }

    /// Whether it runs, and is a job that must not run twice.
    fn is_on_only_run(&self, id: &InstanceId) -> bool {
        self.life(id) == Some(ContainerState::Running)
            && self.instance(id).is_some_and(|one| one.shape.container.restart == Restart::Never)
    }
}
