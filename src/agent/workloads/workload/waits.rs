//! What a swap waits for last: its ports, its locks, and its turn among the device's deployments.

use super::{Job, Workload};
use crate::agent::runtime::{ContainerState, Instance};
use crate::agent::workloads::drift::Kind;
use crate::agent::workloads::ports::{self, Claim, Claims};
use crate::protocol::spec::{NetworkMode, Port};
use std::sync::Arc;

#[derive(Debug, Clone, PartialEq)]
pub(super) enum Wait {
    /// To hear whether a process of the host has one of these, or for it to let go.
    Listeners(Vec<Port>),
    /// For the deployment that has a port.
    Claim(String),
    Locks,
    Turn,
}

impl Workload {
    fn ports_of(instances: &[Instance]) -> Vec<Port> {
        let all = instances.iter().flat_map(|one| &one.shape.container.ports);
        all.copied().filter(|port| port.host.is_some()).collect()
    }

    pub(crate) fn set_claims(&mut self, claims: Arc<Claims>) {
        self.claims = claims;
    }

    pub(crate) fn claim(&self) -> Claim {
        let mut held = Self::ports_of(&self.running);
        held.extend(
            self.found
                .iter()
                .filter(|one| one.life == ContainerState::Running)
                .flat_map(|one| &one.ports),
        );
        // Not while it waits for a port itself, or two that trade theirs would wait for each other.
        if self.progress.is_on_probation()
            && !self.tracks.values().any(|track| track.obstacle().is_some())
        {
            let good = self.progress.release(self.progress.good.as_ref());
            held.extend(
                good.iter()
                    .flat_map(|good| good.spec.containers.values())
                    .flat_map(|one| &one.ports),
            );
        }
        held.retain(|port| port.host.is_some());
        let is_next = self.may_swap() && self.wait_for_listeners().is_none();
        let wanted = if is_next { Self::ports_of(&self.staged) } else { Vec::new() };
        Claim { held, wanted, is_proven: !self.progress.is_on_probation() }
    }

    /// An earlier agent may have left two versions in place with one port. The proven one gets it.
    pub(super) fn must_yield(&self, instance: &Instance) -> Option<String> {
        let mut others = self.claims.iter().filter(|(name, claim)| {
            **name != self.name
                && claim.is_proven
                && claim.wanted.is_empty()
                && self.progress.is_on_probation()
        });
        others.find_map(|(name, claim)| {
            let port = ports::first_clash(&instance.shape.container.ports, &claim.held)?;
            (self.life(&instance.id) != Some(ContainerState::Running))
                .then(|| taken(port, format_args!("the deployment {name}")))
        })
    }

    /// With nothing to lose, the start itself finds out. Whose the old version's own are can't be told on the host's network.
    fn wait_for_listeners(&self) -> Option<Wait> {
        let is_up = |one: &&Instance| self.life(&one.id) == Some(ContainerState::Running);
        let mut up = self.running.iter().filter(is_up).peekable();
        up.peek()?;
        if self.is_going_back() || up.any(|one| one.shape.container.network == NetworkMode::Host) {
            return None;
        }
        let own: Vec<Port> = self
            .found
            .iter()
            .filter(|one| one.life == ContainerState::Running)
            .flat_map(|one| one.ports.clone())
            .collect();
        let mut ports: Vec<Port> = self
            .staged
            .iter()
            .flat_map(|one| self.setup(one).publish(&one.shape.container.ports))
            .collect();
        ports.retain(|port| {
            let mut claimed = self.claims.values().map(|claim| &claim.held).chain([&own]);
            port.host.is_some() && claimed.all(|held| ports::first_clash(&[*port], held).is_none())
        });
        let is_clear = ports.is_empty() || self.listeners.as_ref() == Some(&(ports.clone(), None));
        (!is_clear).then_some(Wait::Listeners(ports))
    }

    fn wait_for_ports(&self) -> Option<Wait> {
        self.wait_for_listeners().or_else(|| {
            let mut claims = (*self.claims).clone();
            claims.insert(self.name.clone(), self.claim());
            let (port, holder) = ports::holder(&self.name, &claims)?;
            Some(Wait::Claim(taken(port, format_args!("the deployment {holder}"))))
        })
    }

    /// Whether only its locks, its `[host]` and its turn stand before the swap.
    pub(super) fn is_cleared(&self) -> bool {
        self.may_swap() && (self.is_going_back() || self.wait_for_ports().is_none())
    }

    pub(super) fn stops_one(&self) -> bool {
        let is_replaced = |old: &&Instance| !self.staged.iter().any(|new| new.id == old.id);
        self.running
            .iter()
            .filter(is_replaced)
            .any(|old| self.life(&old.id) == Some(ContainerState::Running))
    }

    /// For a swap that could be made otherwise. A way back waits for no port and no turn.
    pub(super) fn wait(&self) -> Option<Wait> {
        if !self.may_swap() {
            return None;
        }
        let locks = (!self.is_mending() && self.lacks_locks()).then_some(Wait::Locks);
        if self.is_going_back() {
            return locks;
        }
        let lacks_turn = self.stops_one() && !self.has_turn && !self.awaits_host();
        self.wait_for_ports().or(locks).or(lacks_turn.then_some(Wait::Turn))
    }

    pub(super) fn wait_job(&self) -> Option<Job> {
        match self.wait()? {
            Wait::Listeners(ports) => Some(Job::WatchPorts(ports)),
            Wait::Turn => Some(Job::AwaitTurn),
            Wait::Claim(_) | Wait::Locks => None,
        }
    }

    pub(crate) fn saw_listeners(&mut self, ports: Vec<Port>, taken: Option<Port>) {
        self.listeners = Some((ports, taken));
    }

    pub(crate) fn awaits_port(&self) -> bool {
        self.port_problem().is_some()
    }

    pub(super) fn port_problem(&self) -> Option<String> {
        match (self.wait(), &self.listeners) {
            (Some(Wait::Claim(words)), _) => Some(words),
            (Some(Wait::Listeners(asked)), Some((ports, Some(port)))) if asked == *ports => {
                Some(taken(*port, format_args!("a process of the device")))
            }
            _ => self.running.iter().find_map(|one| self.must_yield(one)),
        }
    }

    /// Whether the incoming version could not start on this host as it is.
    pub(super) fn is_incoming_hindered(&self) -> bool {
        let is_new = |one: &&Instance| !self.runs(&one.id);
        let mut drifts =
            self.staged.iter().filter(is_new).filter_map(|one| self.drifts.get(&one.id)).flatten();
        drifts.any(|drift| matches!(drift.kind, Kind::Clash | Kind::Unplugged))
    }
}

fn taken(port: Port, holder: std::fmt::Arguments<'_>) -> String {
    format!("the host port of {port} is taken by {holder}: address already in use; free the port")
}
