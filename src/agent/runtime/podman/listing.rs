//! Which containers there are, and when that changes.
//!
//! podman's event stream keeps its service in memory, and podman misses an end if the container's
//! monitor, conmon, has died. So the agent holds a pidfd of each container's first process, which
//! needs no privilege. Events serve only where those processes can't be seen.

use super::api::{self, Error};
use super::naming::{self, Listed};
use super::{Podman, networks};
use crate::agent::runtime::facts::{Details, Observed};
use crate::agent::runtime::{ContainerState, Fault, ObservedContainer};
use crate::protocol::labels::Labels;
use crate::protocol::names::DeploymentName;
use crate::sys::alarm::Alarm;
use crate::sys::gather::Gather;
use crate::sys::task::{self, Task};
use bytes::Bytes;
use hyper::Method;
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, getpid, pidfd_open};
use serde_json::Value;
use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::sync::watch;
use tokio::time::timeout;
use vecmap::VecMap;

/// The events that can call for an action. Health checks make many others.
const TURNS: [&str; 6] = ["start", "died", "stop", "remove", "pause", "unpause"];
/// Events have no keepalive, so after this long without one, anything may have changed.
const SILENCE: Duration = Duration::from_mins(1);
/// How often to make sure that podman could be woken.
const KNOCK_EVERY: Duration = Duration::from_secs(30);
/// What podman 5 itself gives a container whose end it missed.
const UNKNOWN_EXIT: i32 = -1;

/// By podman's name for the network.
type Addresses = VecMap<String, Ipv4Addr>;

pub(super) struct Entry {
    pub found: ObservedContainer,
    pub listed: Listed,
    is_orphaned: bool,
}

struct Process {
    end: Arc<Alarm>,
    addresses: Option<Addresses>,
    _watching: Task,
}

#[derive(Default)]
pub(super) struct Processes {
    each: Mutex<VecMap<i32, Process>>,
    ended: watch::Sender<BTreeSet<DeploymentName>>,
}

impl Processes {
    /// Tells whether it may still run, and if so tells of its end.
    fn watch(&self, pid: i32, deployment: &DeploymentName) -> bool {
        let mut each = task::lock(&self.each);
        if let Some(known) = each.get(&pid) {
            return !known.end.has_rung();
        }
        let opened = Pid::from_raw(pid.max(0)).ok_or(Errno::SRCH);
        let end = match opened.and_then(|pid| pidfd_open(pid, PidfdFlags::empty())).map(Alarm::new)
        {
            Ok(Ok(end)) if end.has_rung() => return false,
            Ok(Ok(end)) => Arc::new(end),
            // The id is nobody's, or by now a thread's.
            Err(Errno::SRCH | Errno::INVAL | Errno::NOENT) => return false,
            _ => return true,
        };
        let (alarm, ended, deployment) = (end.clone(), self.ended.clone(), deployment.clone());
        let _watching = Task::spawn(async move {
            alarm.rung().await;
            ended.send_modify(|names| names.extend([deployment]));
        });
        each.insert(pid, Process { end, addresses: None, _watching });
        true
    }

    pub(super) fn forget_addresses(&self) {
        task::lock(&self.each).values_mut().for_each(|process| process.addresses = None);
    }
}

/// Of a container as podman describes it.
pub(super) fn addresses(about: &Value) -> Addresses {
    let networks = about["NetworkSettings"]["Networks"].as_object().into_iter().flatten();
    let address = |network: &Value| network["IPAddress"].as_str()?.parse().ok();
    networks.filter_map(|(name, network)| Some((name.clone(), address(network)?))).gather()
}

impl Podman {
    pub(super) async fn sees_processes(&self) -> bool {
        self.api.peer().await.shares_processes && pidfd_open(getpid(), PidfdFlags::empty()).is_ok()
    }

    /// What podman says, unless the processes say otherwise.
    pub(super) async fn listing(
        &self,
        deployment: Option<&DeploymentName>,
    ) -> Result<Vec<Entry>, Fault> {
        let path = format!("containers/json?all=true&{}", self.owner.filter(deployment));
        let listed: Vec<Listed> = self.api.get(&path).await?;
        let entry = |listed| {
            Some(Entry { found: self.owner.recognise(&listed)?, listed, is_orphaned: false })
        };
        let mut entries: Vec<Entry> = listed.into_iter().filter_map(entry).collect();
        entries.sort_unstable_by(|a, b| a.found.id.cmp(&b.found.id));
        task::lock(&self.processes.each).retain(|_, process| !process._watching.has_ended());
        if self.sees_processes().await {
            for entry in entries.iter_mut().filter(|one| one.listed.has_process()) {
                if !self.processes.watch(entry.listed.pid, &entry.found.id.deployment) {
                    self.explain_end(entry).await;
                }
            }
        }
        Ok(entries)
    }

    /// For one that podman takes to be up, and whose process is gone.
    async fn explain_end(&self, entry: &mut Entry) {
        let (id, pid) = (entry.found.id.clone(), entry.listed.pid);
        let state = async || self.inspect(&id).await.unwrap_or_default()["State"].take();
        entry.found.life = ContainerState::Changing;
        let before = state().await;
        // A live monitor is about to note the end, and its own is then the time to ask again.
        let monitor = before["ConmonPid"].as_i64().filter(|_| before["Pid"] == pid);
        if monitor.is_some_and(|monitor| self.processes.watch(monitor as i32, &id.deployment)) {
            return;
        }
        let after = state().await;
        if monitor.is_some() && after["Pid"] == pid {
            (entry.found.life, entry.is_orphaned) = (ContainerState::Exited(UNKNOWN_EXIT), true);
        } else if after["Pid"] == 0 {
            entry.found.life =
                ContainerState::Exited(after["ExitCode"].as_i64().unwrap_or(0) as i32);
        }
    }

    async fn addresses_of(&self, Entry { found, listed, .. }: &Entry) -> Result<Addresses, Fault> {
        let each = || task::lock(&self.processes.each);
        if found.life != ContainerState::Running || listed.networks.iter().all(Vec::is_empty) {
            return Ok(Addresses::new());
        } else if let Some(known) = each().get(&listed.pid).and_then(|one| one.addresses.clone()) {
            return Ok(known);
        }
        let read = match self.inspect(&found.id).await {
            // It has just been removed.
            Err(Fault::Passing(_)) => return Ok(Addresses::new()),
            about => addresses(&about?),
        };
        each().entry(listed.pid).and_modify(|process| process.addresses = Some(read.clone()));
        Ok(read)
    }

    pub(super) async fn with_details(
        &self,
        deployment: &DeploymentName,
    ) -> Result<Vec<Observed>, Fault> {
        let (entries, mut all) = (self.listing(Some(deployment)).await?, Vec::new());
        let mut described: Vec<Value> = Vec::new();
        if entries.iter().any(|one| one.listed.networks.iter().any(|names| !names.is_empty())) {
            let is_shared = |one: &Entry| {
                let mut names = one.listed.networks.iter().flatten();
                names.any(|name| one.listed.shared_network(name).is_some())
            };
            let own = (!entries.iter().any(is_shared)).then(|| self.owner.filter(Some(deployment)));
            let path = format!("networks/json?{}", own.unwrap_or_default());
            described = self.api.get::<Option<_>>(&path).await?.unwrap_or_default();
        }
        for entry in entries {
            let addresses = self.addresses_of(&entry).await?;
            let link = |name: &String| {
                let network = described.iter().find(|one| one["name"] == **name)?;
                let mut link = networks::link(name, network, addresses.get(name).copied());
                let shared = entry.listed.shared_network(name);
                link.is_foreign = shared.is_some() && networks::is_foreign(&self.owner, network);
                Some((shared.or(self.owner.network_in_spec(deployment, name))?, link))
            };
            let links = entry.listed.networks.iter().flatten().filter_map(link).gather();
            let details = Details {
                setup: entry.listed.setup(),
                links,
                addresses: addresses.into_values().collect(),
                is_orphaned: entry.is_orphaned,
            };
            all.push(Observed { found: entry.found, details: Some(details) });
        }
        Ok(all)
    }

    /// A process is watched from the first listing that has it.
    pub(super) async fn follow_processes(
        &self,
        changed: impl Fn(Option<DeploymentName>),
    ) -> Result<(), Fault> {
        let mut ends = self.processes.ended.subscribe();
        changed(None);
        while self.api.is_listened_to() {
            loop {
                self.processes.ended.send_if_modified(|names| {
                    std::mem::take(names).into_iter().for_each(|name| changed(Some(name)));
                    false
                });
                if timeout(KNOCK_EVERY, ends.changed()).await.is_err() {
                    break;
                }
            }
        }
        Ok(())
    }

    pub(super) async fn follow_events(
        &self,
        changed: impl Fn(Option<DeploymentName>),
    ) -> Result<(), Fault> {
        let request = api::request(Method::GET, &format!("events?{}", self.owner.filter(None)));
        let mut events = self.api.open(request, Bytes::new()).await?;
        changed(None);
        loop {
            let Ok(line) = timeout(SILENCE, events.line()).await else {
                changed(None);
                continue;
            };
            let Some(line) = line.map_err(Error::from)? else { return Ok(()) };
            let mut event: Value = serde_json::from_slice(&line).unwrap_or_default();
            let attributes = event.pointer_mut("/Actor/Attributes").map(Value::take);
            let labels: Labels =
                serde_json::from_value(attributes.unwrap_or_default()).unwrap_or_default();
            // podman takes an event that has any one of the labels asked for.
            let ours =
                self.owner.labels(None).iter().all(|(name, value)| labels.get(name) == Some(value));
            if ours && TURNS.iter().any(|turn| event["Action"] == *turn) {
                changed(naming::label(&labels, "deployment"));
            }
        }
    }
}
