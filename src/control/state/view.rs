//! The fleet as its heartbeats describe it. Pure: messages and the server's time go in.

use crate::control::store::stream_reader::StoredMessage;
use crate::protocol::delivery::Download;
use crate::protocol::device_info::{DeviceInfo, Extras, RunState};
use crate::protocol::names::{DeploymentName, DeviceId};
use crate::protocol::workload::{Pod, PodState, Verdict, WorkloadStatus};
use crate::protocol::{MAX_REPORT_BYTES, subjects};
use serde::Serialize;
use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

/// Instances remembered for each device.
const MAX_INSTANCES: usize = 4;
/// How long after a crash a crash loop counts as over.
const CALM: Duration = Duration::from_secs(30);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Liveness {
    Online,
    Offline,
    Stopped,
}

impl Liveness {
    /// Of a device whose last heartbeat said that it was running.
    pub(super) fn of_running(interval_s: u32, last_seen: SystemTime, now: SystemTime) -> Self {
        // If that is ahead, the server's clock has been put back since. A live device soon says otherwise.
        let silence = now.duration_since(last_seen).unwrap_or_else(|ahead| ahead.duration());
        if silence > silence_limit(interval_s) { Self::Offline } else { Self::Online }
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Online => "online",
            Self::Offline => "offline",
            Self::Stopped => "stopped",
        }
    }
}

#[derive(Debug, Default)]
pub struct FleetView {
    devices: BTreeMap<DeviceId, Device>,
    ignored: u64,
}

#[derive(Debug, Clone)]
pub struct Device {
    pub info: DeviceInfo,
    /// By the server's clock.
    pub last_seen: SystemTime,
    pub(crate) extras: Extras,
    /// When an agent of version 0.1 last had each spec in backoff. Between crashes it says `running`.
    backoffs: BTreeMap<String, SystemTime>,
    /// Those that have not said goodbye, the most recently heard last.
    instances: Vec<Instance>,
}

#[derive(Debug, Clone)]
struct Instance {
    id: String,
    first_seen: SystemTime,
    last_seen: SystemTime,
    live_until: SystemTime,
}

impl Instance {
    fn new(info: &DeviceInfo, first_seen: SystemTime, last_seen: SystemTime) -> Self {
        let live_until = last_seen + silence_limit(info.interval_s);
        Self { id: info.instance.clone(), first_seen, last_seen, live_until }
    }
}

/// Three missed heartbeats, and two seconds for the network.
fn silence_limit(interval_s: u32) -> Duration {
    Duration::from_secs(u64::from(interval_s.clamp(1, 86_400)) * 3 + 2)
}

/// What can be told of an agent of version 0.1, which sends no extras.
fn infer_extras(info: &DeviceInfo, before: Option<&Device>) -> Extras {
    const CUT_AT: usize = 100;
    let has_passed = |one: &&WorkloadStatus| one.verdict == Verdict::Passed && !info.cordon.drained;
    let crash = |now: &WorkloadStatus| {
        let before = before.filter(|before| before.info.instance == info.instance);
        let mut earlier =
            before.into_iter().flat_map(|before| &before.info.workloads).filter(has_passed);
        let earlier = earlier.find(|one| (&one.name, &one.spec) == (&now.name, &now.spec));
        let known = earlier.and_then(|_| before?.extras.crashed.get(&now.name).cloned());
        let crashed = now.pods.iter().find(|pod| {
            let mut earlier = earlier.into_iter().flat_map(|one| &one.pods);
            matches!(pod.state, PodState::Backoff | PodState::Unhealthy | PodState::Failed)
                || earlier.any(|old| {
                    (&old.name, old.replica, old.state)
                        == (&pod.name, pod.replica, PodState::Running)
                        && old.restarts < pod.restarts
                })
        });
        known
            .or(crashed
                .map(|pod| now.reason.clone().unwrap_or(format!("{} was restarted", pod.name))))
    };
    let crashed = info
        .workloads
        .iter()
        .filter(has_passed)
        .filter_map(|one| Some((one.name.clone(), crash(one)?)));
    let is_cut =
        info.workloads.len() == CUT_AT && info.workloads.iter().all(|one| one.pods.is_empty());
    Extras { crashed: crashed.collect(), omitted: is_cut.into(), ..Extras::default() }
}

impl FleetView {
    /// Takes in one message, and gives the device that it was about unless it was garbage.
    pub fn apply(&mut self, subject: &str, body: &[u8], time: SystemTime) -> Option<DeviceId> {
        self.apply_run(subject, body, time, time)
    }

    /// The same for the last of several in a row from one run of an agent, which began at `first_seen`.
    pub(super) fn apply_run(
        &mut self,
        subject: &str,
        body: &[u8],
        first_seen: SystemTime,
        time: SystemTime,
    ) -> Option<DeviceId> {
        let info = (body.len() <= MAX_REPORT_BYTES)
            .then(|| serde_json::from_slice::<DeviceInfo>(body).ok())
            .flatten()
            // NATS lets a device publish only on its own subject, so the subject says who sent it.
            .filter(|info| subjects::sender(subject).as_ref() == Some(&info.device_id));
        let Some(mut info) = info else {
            self.ignored += 1;
            return None;
        };
        // Most of these have one item and room for four, which adds up in a large fleet.
        info.workloads.shrink_to_fit();
        info.workloads.iter_mut().for_each(|one| one.pods.shrink_to_fit());
        let id = info.device_id.clone();
        let mut extras: Extras = serde_json::from_slice(body).unwrap_or_default();
        let known = self.devices.get_mut(&id);
        if extras.held.is_none() {
            extras = infer_extras(&info, known.as_deref());
        }
        match known {
            Some(device) => device.hear(info, extras, first_seen, time),
            None => {
                drop(self.devices.insert(id.clone(), Device::new(info, extras, first_seen, time)))
            }
        }
        Some(id)
    }

    /// Forgets the device that these heartbeats are of, if there are any, and takes them in.
    pub(super) fn replace(&mut self, history: &[StoredMessage]) {
        history.first().and_then(|one| self.devices.remove(&subjects::sender(&one.subject)?));
        history.iter().for_each(|one| drop(self.apply(&one.subject, &one.body, one.time)));
    }

    pub fn retain(&mut self, keep: impl Fn(&Device) -> bool) {
        self.devices.retain(|_, device| keep(device));
    }

    /// In order of id.
    pub fn devices(&self) -> impl Iterator<Item = &Device> {
        self.devices.values()
    }

    pub fn device(&self, id: &DeviceId) -> Option<&Device> {
        self.devices.get(id)
    }

    /// How many messages weren't heartbeats.
    pub fn ignored(&self) -> u64 {
        self.ignored
    }
}

impl Device {
    pub(crate) fn download(&self, name: &DeploymentName) -> Option<Download> {
        self.extras.downloads.get(name).copied()
    }

    fn new(info: DeviceInfo, extras: Extras, first_seen: SystemTime, time: SystemTime) -> Self {
        let running =
            (info.state == RunState::Running).then(|| Instance::new(&info, first_seen, time));
        let instances = running.map_or_else(Vec::new, |one| vec![one]);
        let mut device =
            Self { info, extras, last_seen: time, backoffs: BTreeMap::new(), instances };
        device.note_backoffs();
        device
    }

    fn note_backoffs(&mut self) {
        let now = self.last_seen;
        self.backoffs.retain(|_, then| (*then..*then + CALM).contains(&now));
        let is_looping = |pod: &Pod| pod.state == PodState::Backoff && pod.restarts > 0;
        let looping = self.info.workloads.iter().filter(|one| one.pods.iter().any(is_looping));
        let own =
            looping.filter(|one| self.extras.held.is_none() && one.verdict == Verdict::Passed);
        self.backoffs.extend(own.map(|one| (one.spec.clone(), now)));
    }

    /// Whether it runs just now, but keeps crashing, which its agent is too old to say.
    pub(crate) fn is_between_crashes(&self, workload: &WorkloadStatus) -> bool {
        self.backoffs.contains_key(&workload.spec)
    }

    fn hear(&mut self, info: DeviceInfo, extras: Extras, first_seen: SystemTime, time: SystemTime) {
        let known = self.instances.iter().position(|instance| instance.id == info.instance);
        let first_seen = known.map_or(first_seen, |index| self.instances.remove(index).first_seen);
        if info.state == RunState::Running {
            if self.instances.len() == MAX_INSTANCES {
                self.instances.remove(0);
            }
            self.instances.push(Instance::new(&info, first_seen, time));
        } else if self
            .instances
            .iter()
            .any(|other| other.last_seen > first_seen && other.live_until > time)
        {
            // The goodbye of an instance whose successor, or clone, is running.
            return;
        }
        self.info = info;
        self.extras = extras;
        self.last_seen = time;
        self.note_backoffs();
    }

    pub fn silence_limit(&self) -> Duration {
        silence_limit(self.info.interval_s)
    }

    pub fn liveness(&self, now: SystemTime) -> Liveness {
        match self.info.state {
            RunState::Stopping => Liveness::Stopped,
            RunState::Running => Liveness::of_running(self.info.interval_s, self.last_seen, now),
        }
    }

    /// Whether two live instances have spoken in turns. After a restart the old one stays silent.
    pub fn is_duplicated(&self, now: SystemTime) -> bool {
        let live = || self.instances.iter().filter(|instance| instance.live_until >= now);
        let overlap =
            |a: &Instance, b: &Instance| a.first_seen < b.last_seen && b.first_seen < a.last_seen;
        live().any(|a| live().any(|b| a.id != b.id && overlap(a, b)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::mangle;
    use std::time::UNIX_EPOCH;

    const SUBJECT: &str = "fleet.f.up.info.d";

    fn at(second: usize) -> SystemTime {
        UNIX_EPOCH + Duration::from_secs(second as u64)
    }

    fn beat(instance: char) -> Vec<u8> {
        let state = if instance.is_uppercase() { "stopping" } else { "running" };
        let instance = instance.to_ascii_lowercase();
        format!(r#"{{"device_id":"d","instance":"{instance}","interval_s":10,"state":"{state}"}}"#)
            .into()
    }

    /// One heartbeat a second; a capital is that instance's goodbye.
    fn after(history: &str, now: usize) -> (Liveness, bool) {
        let mut view = FleetView::default();
        for (second, instance) in history.chars().enumerate() {
            view.apply(SUBJECT, &beat(instance), at(second)).unwrap();
        }
        let device = view.devices().next().unwrap();
        (device.liveness(at(now)), device.is_duplicated(at(now)))
    }

    #[test]
    fn a_device_is_offline_after_three_silent_intervals() {
        assert_eq!(after("a", 32).0, Liveness::Online);
        assert_eq!(after("a", 33).0, Liveness::Offline);
        assert_eq!(after("aA", 999).0, Liveness::Stopped);
        assert_eq!(after(&"a".repeat(99), 0).0, Liveness::Offline, "heard in the future");
    }

    #[test]
    fn instances_that_take_turns_are_clones() {
        for history in ["aba", "abab", "abba", "abca", "abaaaaaa"] {
            assert_eq!(after(history, 9), (Liveness::Online, true), "{history}");
        }
        assert_eq!(after("abab", 40), (Liveness::Offline, false));
    }

    #[test]
    fn restarts_are_not_clones() {
        for history in ["aabb", "aAbb", "abcd", "abA", "abAb", "ababB"] {
            assert_eq!(after(history, 9), (Liveness::Online, false), "{history}");
        }
        assert_eq!(after("abB", 9), (Liveness::Stopped, false));
    }

    #[test]
    fn a_device_cannot_speak_for_another() {
        let mut view = FleetView::default();
        assert_eq!(view.apply("fleet.f.up.info.other", &beat('a'), at(0)), None);
        assert_eq!((view.devices().count(), view.ignored()), (0, 1));
    }

    #[test]
    fn a_damaged_heartbeat_counts_for_its_own_device_or_for_none() {
        let parse = |given: &str| {
            let mut view = FleetView::default();
            view.apply(SUBJECT, given.as_bytes(), at(0)).map(|_| view).ok_or("ignored")
        };
        mangle::check(&[&String::from_utf8(beat('a')).unwrap()], parse, |_, view| {
            view.iter().flat_map(FleetView::devices).all(|device| {
                device.info.device_id.as_str() == "d"
                    && device.liveness(at(300_000)) != Liveness::Online
            })
        });
    }
}
