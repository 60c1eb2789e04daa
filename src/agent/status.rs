//! What the agent's parts say about themselves, for the heartbeat, the health endpoint and systemd.

use super::outbox::Outbox;
use crate::config::Config;
use crate::net::expiry::Expiries;
use crate::protocol::FORMAT;
use crate::protocol::audit::AuditEntry;
use crate::protocol::command::Pods;
use crate::protocol::condition::{Code, Condition, HostCode};
use crate::protocol::delivery::Download;
use crate::protocol::device_info::{Extras, Timetable};
use crate::protocol::event::{Event, Level};
use crate::protocol::labels::Labels;
use crate::protocol::names::{DeploymentName, PortName};
use crate::protocol::record::DeviceRecord;
use crate::protocol::upgrade::{BlobHash, UpgradeStatus};
use crate::protocol::workload::WorkloadStatus;
use crate::sys::text;
use crate::tunnel::device::Meters;
use prometheus_client::metrics::counter::Counter;
use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};
use tokio::sync::{Notify, watch};
use tokio::time::Instant;
use vecmap::VecMap;

/// Events kept while offline. The oldest make room.
const MAX_EVENTS: usize = 64;
const MAX_CRASHES: usize = 16;
const MAX_DOWNLOADS: usize = 8;
const MAX_CONDITION_BYTES: usize = 1024;
const MAX_EVENT_BYTES: usize = 4096;

/// How far past its due time the main loop may run before the agent counts as wedged.
const OVERDUE: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Status(Arc<Shared>);

struct Shared {
    state: watch::Sender<State>,
    next_pulse: watch::Sender<Option<Instant>>,
    counters: Counters,
    services: watch::Sender<BTreeMap<DeploymentName, Services>>,
    state_folder: Notify,
    redial: Notify,
    notices_denied: watch::Sender<bool>,
    audit: Outbox,
}

/// The ports that a deployment offers to the tunnel, each with its copies that are ready.
pub(super) type Services = BTreeMap<PortName, Vec<SocketAddr>>;

#[derive(Default)]
pub struct Counters {
    pub heartbeats: Counter,
    pub connects: Counter,
    pub connect_failures: Counter,
    pub events_dropped: Counter,
    pub tunnel: Arc<Meters>,
}

#[derive(Default)]
pub struct State {
    /// The NATS server's URL, while connected.
    pub server: Option<String>,
    /// Whether the tunnel is up, if there is to be one.
    pub tunnel: Option<bool>,
    /// The agent runs only the tunnel.
    pub without_nats: bool,
    pub conditions: BTreeMap<Code, String>,
    pub expiries: Expiries,
    pub plan_generation: u64,
    /// The last that came of a change for other devices, which is no reason for a heartbeat.
    pub(super) passed_over: u64,
    pub record: DeviceRecord,
    pub workloads: BTreeMap<DeploymentName, WorkloadStatus>,
    pub upgrade: Option<UpgradeStatus>,
    /// The highest generation that was seen of the keys, the scopes and the upgrades.
    held: u64,
    is_unchecked: bool,
    /// Whether `record` has been read, or found not to exist.
    knows_record: bool,
    late_crashes: VecMap<DeploymentName, String>,
    timetables: VecMap<DeploymentName, Vec<Timetable>>,
    /// By deployment and build.
    downloads: VecMap<(DeploymentName, BlobHash), Download>,
    events: VecDeque<(Instant, Event)>,
    /// Since the queue was last emptied.
    dropped_events: u64,
    /// By the deployment or image that each is about.
    host_conditions: VecMap<(HostCode, String), String>,
}

impl State {
    /// Why the agent isn't ready, a line a reason.
    pub fn failures(&self) -> Vec<String> {
        let failures = self.lines(true);
        let waiting = [
            (self.server.is_none() && !self.without_nats).then_some(Code::NatsUnreachable),
            (self.tunnel == Some(false)).then_some(Code::TunnelUnreachable),
        ];
        let waiting = waiting
            .into_iter()
            .flatten()
            .map(|code| format!("{}: not connected yet", code.as_str()));
        if failures.is_empty() { waiting.collect() } else { failures }
    }

    pub fn warnings(&self) -> Vec<String> {
        let line = |one: Condition| format!("{}: {}", one.code, text::escape(&one.message));
        self.lines(false).into_iter().chain(self.host_conditions().map(line)).collect()
    }

    /// One for each code, however many deployments raise it.
    pub(crate) fn host_conditions(&self) -> impl Iterator<Item = Condition> {
        HostCode::ALL.iter().filter_map(|code| {
            let own = self.host_conditions.iter().filter(|((other, _), _)| other == code);
            let all = own.map(|(_, message)| message.as_str()).collect::<Vec<_>>().join(" | ");
            let message = text::shorten(&all, MAX_CONDITION_BYTES).into_owned();
            (!message.is_empty()).then(|| Condition { code: code.as_str().into(), message })
        })
    }

    fn lines(&self, failing: bool) -> Vec<String> {
        let chosen = self.conditions.iter().filter(|(code, _)| code.fails_readiness() == failing);
        chosen
            .map(|(code, message)| format!("{}: {}", code.as_str(), text::escape(message)))
            .collect()
    }

    /// For a heartbeat that lists `listed`.
    pub(super) fn extras(&self, listed: &[WorkloadStatus]) -> Extras {
        let mut crashed = BTreeMap::new();
        // A rollout asks about the latest, and those are last.
        for (name, cause) in self.late_crashes.iter().rev().take(MAX_CRASHES) {
            crashed.insert(name.clone(), cause.clone());
        }
        let held = Some(self.held.max(self.record.generation));
        let mut downloads = BTreeMap::<_, Download>::new();
        for ((name, _), download) in self.downloads.iter().take(MAX_DOWNLOADS) {
            let sum = downloads.entry(name.clone()).or_default();
            *sum = sum.plus(*download);
        }
        let omitted = self.workloads.len() - listed.len();
        let schedules = self.timetables.values().flatten().cloned().collect();
        Extras { held, crashed, downloads, omitted, schedules, unchecked: self.is_unchecked }
    }

    pub fn wire_conditions(&self) -> Vec<Condition> {
        let wire = |(code, message): (&Code, &String)| Condition {
            code: code.as_str().into(),
            message: message.clone(),
        };
        self.conditions.iter().map(wire).chain(self.host_conditions()).collect()
    }
}

impl Default for Status {
    fn default() -> Self {
        Self(Arc::new(Shared {
            state: watch::Sender::default(),
            next_pulse: watch::Sender::new(Some(Instant::now())),
            counters: Counters::default(),
            services: watch::Sender::default(),
            state_folder: Notify::new(),
            redial: Notify::new(),
            notices_denied: watch::Sender::default(),
            audit: Outbox::default(),
        }))
    }
}

impl Status {
    pub fn state(&self) -> watch::Ref<'_, State> {
        self.0.state.borrow()
    }

    /// Wakes when the state changes or an event is queued.
    pub fn changes(&self) -> watch::Receiver<State> {
        self.0.state.subscribe()
    }

    pub fn counters(&self) -> &Counters {
        &self.0.counters
    }

    /// Raises a condition with a message, or clears it. Only a change is logged and reported, so
    /// a message must not hold anything that varies while the problem stays the same.
    pub fn set(&self, code: Code, problem: Option<String>) {
        let problem =
            problem.map(|message| text::shorten(&message, MAX_CONDITION_BYTES).into_owned());
        if self.state().conditions.get(&code) == problem.as_ref() {
            return;
        }
        let Some(message) = problem else {
            self.0.state.send_modify(|state| drop(state.conditions.remove(&code)));
            return self.event(Level::Info, code.as_str(), "cleared".into());
        };
        self.0.state.send_modify(|state| drop(state.conditions.insert(code, message.clone())));
        self.event(Level::Warning, code.as_str(), message);
    }

    /// The same for one that several deployments or images can raise. Only its coming and going are events.
    pub(crate) fn set_host(&self, code: HostCode, about: &str, problem: Option<String>) {
        let key = (code, about.to_owned());
        let before = self.state().host_conditions.get(&key).cloned();
        if before == problem {
            return;
        }
        self.0.state.send_modify(|state| {
            match problem.clone() {
                Some(message) => state.host_conditions.insert(key, message),
                None => state.host_conditions.remove(&key),
            };
        });
        match (before, problem) {
            (None, Some(message)) => self.event(Level::Warning, code.as_str(), message),
            (_, None) => self.event(Level::Info, code.as_str(), format!("cleared for {about}")),
            _ => {}
        }
    }

    pub(crate) fn retain_host(&self, code: HostCode, stays: &dyn Fn(&str) -> bool) {
        let all: Vec<_> = self.state().host_conditions.keys().cloned().collect();
        for (_, about) in all.iter().filter(|(other, about)| *other == code && !stays(about)) {
            self.set_host(code, about, None);
        }
    }

    pub fn set_server(&self, server: Option<String>) {
        self.0.state.send_modify(|state| state.server = server);
    }

    pub fn set_tunnel(&self, up: Option<bool>) {
        self.0.state.send_if_modified(|state| std::mem::replace(&mut state.tunnel, up) != up);
    }

    pub fn set_expiries(&self, ends: &[(&'static str, Option<SystemTime>)]) {
        self.0.state.send_if_modified(|state| {
            ends.iter().for_each(|(name, end)| state.expiries.set(name, *end));
            false
        });
        self.judge_expiries();
    }

    pub fn judge_expiries(&self) {
        let warning = self.state().expiries.warning(SystemTime::now());
        self.set(Code::CertificateExpiring, warning);
    }

    /// For the one part that watches the state folder, so that no other needs to.
    pub(super) fn stir_state_folder(&self) {
        self.0.state_folder.notify_one();
    }

    pub(super) async fn state_folder_changed(&self) {
        self.0.state_folder.notified().await
    }

    /// Has the link drop its connection, or its wait, and dial now.
    pub(super) fn redial(&self) {
        self.0.redial.notify_waiters();
    }

    pub(super) async fn must_redial(&self) {
        self.0.redial.notified().await
    }

    pub(super) fn has_schedule(&self, pod: &Pods) -> bool {
        self.state().timetables.values().flatten().any(|one| one.pod == pod.to_string())
    }

    pub(super) fn set_timetables(&self, name: &DeploymentName, all: Vec<Timetable>) {
        self.0.state.send_if_modified(|state| match all.is_empty() {
            true => state.timetables.remove(name).is_some(),
            false => state.timetables.insert(name.clone(), all.clone()) != Some(all),
        });
    }

    pub fn do_without_nats(&self) {
        self.0.state.send_modify(|state| state.without_nats = true);
    }

    pub fn services(&self) -> watch::Receiver<BTreeMap<DeploymentName, Services>> {
        self.0.services.subscribe()
    }

    pub fn set_services(&self, name: &DeploymentName, services: Services) {
        self.0.services.send_if_modified(|all| match services.is_empty() {
            true => all.remove(name).is_some(),
            false => all.insert(name.clone(), services.clone()) != Some(services),
        });
    }

    pub fn set_plan(&self, generation: u64, record: Option<&DeviceRecord>) {
        let is_known = record.is_some();
        let record = record.cloned().unwrap_or_default();
        self.0.state.send_if_modified(|state| {
            state.knows_record = is_known;
            let changed = (state.plan_generation, &state.record) != (generation, &record);
            (state.plan_generation, state.record) = (generation, record);
            changed
        });
    }

    pub(super) fn pass_over(&self, generation: u64) {
        self.0.state.send_modify(|state| {
            (state.plan_generation, state.passed_over) = (generation, generation)
        });
    }

    /// Whether the server keeps the plan's notices from this connection.
    pub(super) fn notices_denied(&self) -> watch::Receiver<bool> {
        self.0.notices_denied.subscribe()
    }

    pub(super) fn set_notices_denied(&self, is_so: bool) {
        self.0.notices_denied.send_replace(is_so);
    }

    pub fn set_workload(&self, name: &DeploymentName, status: Option<WorkloadStatus>) {
        self.0.state.send_modify(|state| {
            match status {
                Some(status) => state.workloads.insert(name.clone(), status),
                None => state.workloads.remove(name),
            };
        });
    }

    pub(super) fn hold(&self, generation: u64) {
        self.0.state.send_if_modified(|state| {
            let is_higher = generation > state.held;
            state.held = state.held.max(generation);
            is_higher
        });
    }

    pub(super) fn set_unchecked(&self, is_so: bool) {
        self.0
            .state
            .send_if_modified(|state| std::mem::replace(&mut state.is_unchecked, is_so) != is_so);
    }

    /// The device's labels, once it knows whether an operator has changed them.
    pub(super) fn labels(&self, config: &Config) -> Option<Labels> {
        let state = self.state();
        state.knows_record.then(|| state.record.relabel(config.all_labels()))
    }

    pub(super) fn audit(&self) -> &Outbox {
        &self.0.audit
    }

    pub(super) fn set_late_crash(&self, name: &DeploymentName, cause: Option<&String>) {
        if self.state().late_crashes.get(name) != cause {
            self.0.state.send_modify(|state| {
                state.late_crashes.remove(name);
                state.late_crashes.extend(cause.map(|cause| (name.clone(), cause.clone())));
            });
        }
    }

    pub(super) fn set_download(
        &self,
        key: &(DeploymentName, BlobHash),
        download: Option<Download>,
    ) {
        self.0.state.send_if_modified(|state| {
            download
                != match download {
                    Some(download) => state.downloads.insert(key.clone(), download),
                    None => state.downloads.remove(key),
                }
        });
    }

    pub fn set_upgrade(&self, upgrade: Option<UpgradeStatus>) {
        self.0.state.send_if_modified(|state| {
            std::mem::replace(&mut state.upgrade, upgrade) != state.upgrade
        });
    }

    /// Drops what an earlier agent in this process said about its workloads.
    pub fn forget_workloads(&self) {
        self.0.state.send_modify(|state| {
            state.workloads.clear();
            state.host_conditions.clear();
            state.late_crashes.clear();
            state.timetables.clear();
        });
        self.0.services.send_replace(BTreeMap::new());
        for code in [Code::RuntimeUnavailable, Code::StateUnreadable, Code::StateUnwritable] {
            self.set(code, None);
        }
    }

    /// Logs something that happened, and queues it for the operator.
    pub fn event(&self, level: Level, reason: &str, message: String) {
        self.queue(None, level, reason, &message);
    }

    pub fn workload_event(&self, name: &DeploymentName, level: Level, reason: &str, message: &str) {
        self.queue(Some(name.clone()), level, reason, message);
    }

    fn queue(&self, deployment: Option<DeploymentName>, level: Level, reason: &str, message: &str) {
        let message = text::shorten(message, MAX_EVENT_BYTES).into_owned();
        let event =
            Event { v: FORMAT, level, reason: reason.into(), message, deployment, age_ms: 0 };
        match level {
            Level::Info => tracing::info!("{reason}: {}", event.text()),
            Level::Warning => tracing::warn!("{reason}: {}", event.text()),
        }
        if self.state().without_nats {
            return;
        }
        if let Some(state) = reason.strip_prefix("upgrade-") {
            self.audit().record(AuditEntry::new("upgrade", &event.message).ending(state));
        }
        self.0.state.send_modify(|state| {
            if state.events.len() == MAX_EVENTS {
                state.events.pop_front();
                state.dropped_events += 1;
                self.counters().events_dropped.inc();
            }
            state.events.push_back((Instant::now(), event));
        });
    }

    /// The oldest queued event, with its age. After the last comes one that tells of any that were dropped.
    pub fn take_event(&self) -> Option<Event> {
        let mut oldest = None;
        let mut dropped = 0;
        self.0.state.send_if_modified(|state| {
            oldest = state.events.pop_front();
            dropped = if oldest.is_some() { std::mem::take(&mut state.dropped_events) } else { 0 };
            false
        });
        if dropped > 0 {
            let message =
                format!("{dropped} events were lost while offline; the agent's log has them");
            self.event(Level::Warning, "events-dropped", message);
        }
        let (queued, event) = oldest?;
        Some(Event { age_ms: queued.elapsed().as_millis() as u64, ..event })
    }

    /// The main loop's promise to come round again by `due`.
    pub fn pulse(&self, due: Instant) {
        self.0.next_pulse.send_replace(Some(due));
    }

    /// No loop runs, so none can be wedged, until the next pulse.
    pub fn rest(&self) {
        self.0.next_pulse.send_replace(None);
    }

    pub fn is_wedged(&self) -> bool {
        self.0.next_pulse.borrow().is_some_and(|due| due.elapsed() > OVERDUE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn the_newest_events_wait_with_their_age() {
        let status = Status::default();
        (0..100).for_each(|n| status.event(Level::Info, "n", n.to_string()));
        tokio::time::advance(Duration::from_secs(7)).await;
        let events: Vec<Event> = std::iter::from_fn(|| status.take_event()).collect();
        assert_eq!((events.len(), events[0].message.as_str(), events[0].age_ms), (65, "36", 7000));
        assert!(events[64].message.starts_with("36 events were lost"));
        assert_eq!(status.counters().events_dropped.get(), 36);
    }

    #[tokio::test]
    async fn a_standing_condition_is_reported_once() {
        let status = Status::default();
        for problem in [None, Some("low"), Some("low"), None, None] {
            status.set(Code::DiskLow, problem.map(String::from));
        }
        let messages: Vec<_> =
            std::iter::from_fn(|| status.take_event()).map(|e| e.message).collect();
        assert_eq!(messages, ["low", "cleared"]);
    }
}
