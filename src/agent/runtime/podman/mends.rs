//! Repairs that leave a container running.

use super::api::{Error, SLOW};
use super::{Podman, listing, networks, routes};
use crate::agent::helper::{self, Request};
use crate::agent::runtime::facts::{HostFacts, Slots};
use crate::agent::runtime::{
    ContainerState, Fault, Instance, InstanceId, ObservedContainer, Runtime,
};
use crate::protocol::spec::{NetworkMode, Port, Transport};
use crate::sys::alarm::Alarm;
use hyper::Method;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use std::net::Ipv4Addr;

impl Podman {
    pub(super) async fn ask<T: DeserializeOwned>(
        &self,
        request: Request,
    ) -> Result<(T, Option<Alarm>), Fault> {
        helper::ask(request, self.is_rootless())
            .await
            .map_err(|error| Fault::Passing(error.to_string()))
    }

    pub(super) async fn refresh_resolver(&self, instance: &Instance) -> Result<bool, Fault> {
        let about = self.inspect(&instance.id).await?;
        // It has none if the spec mounts its own.
        let Some(file) = about["ResolvConfPath"].as_str().filter(|file| !file.is_empty()) else {
            return Ok(false);
        };
        let networks = about["NetworkSettings"]["Networks"].as_object().into_iter().flatten();
        let gateways = networks.flat_map(|(_, one)| [&one["Gateway"], &one["IPv6Gateway"]]);
        let gateways = gateways.filter_map(|gateway| gateway.as_str()?.parse().ok()).collect();
        let gateways =
            (instance.shape.container.network == NetworkMode::Bridge).then_some(gateways);
        let own = [("dns_search", "search"), ("dns_opt", "options")].into_iter();
        let own = own.filter(|(key, _)| instance.shape.container.advanced.has(key));
        let own = own.map(|(_, line)| line.into()).collect();
        self.ask::<()>(Request::Resolver { file: file.into(), gateways, own }).await.map(|_| true)
    }

    /// The API has no `podman network reload`, which does the same.
    pub(super) async fn reconnect(
        &self,
        instance: &Instance,
        slots: &Slots,
    ) -> Result<bool, Fault> {
        let container = self.owner.container(&instance.id);
        let about = self.inspect(&instance.id).await?;
        let held = listing::addresses(&about);
        self.processes.forget_addresses();
        for (in_spec, name, _) in networks::of(&self.owner, instance) {
            let link =
                networks::link(&name, &self.api.get(&format!("networks/{name}/json")).await?, None);
            let slot = link
                .subnet
                .zip(slots.get(in_spec))
                .and_then(|(subnet, slot)| networks::address(subnet, *slot));
            let mut body =
                networks::attachment(instance, in_spec, held.get(&name).copied().or(slot));
            body["container"] = container.as_str().into();
            if held.contains_key(&name) {
                body["static_mac"] =
                    about["NetworkSettings"]["Networks"][&name]["MacAddress"].clone();
            }
            let call = async |verb, body: Value| {
                self.api.call(Method::POST, &format!("networks/{name}/{verb}"), body, SLOW).await
            };
            // It complains of the rules that it can't find, or that it is not connected.
            let _ = call("disconnect", json!({ "Container": container, "Force": true })).await;
            if routes::facts(HostFacts::default()).await.has_lost(&link) {
                networks::drop_bridge(&self.api, &name, false).await;
            }
            call("connect", body).await?;
        }
        if !held.is_empty() {
            // The planner has this done again if a published port needs it.
            let _ = self.forget_flows(&[], held.into_values().collect()).await;
        }
        Ok(true)
    }

    pub(super) async fn isolate(&self, instance: &Instance) -> Result<bool, Fault> {
        let mut was_open = false;
        for (_, name, network) in networks::of(&self.owner, instance) {
            if network.isolated && !self.is_rootless() {
                if !self.api.peer().await.shares_host {
                    return Err(Fault::Passing(
                        "an agent in a container can't isolate a network".into(),
                    ));
                }
                let ipv6 = network.subnet.is_some_and(|subnet| subnet.0.addr().is_ipv6());
                was_open |= self
                    .ask::<bool>(Request::Isolate { bridge: networks::bridge(&name), ipv6 })
                    .await?
                    .0;
            }
        }
        Ok(was_open)
    }

    /// Rootless podman passes packets on through a process, and no flow leads to a container.
    async fn forget_flows(&self, ports: &[Port], addresses: Vec<Ipv4Addr>) -> Result<bool, Fault> {
        let peer = self.api.peer().await;
        if peer.is_rootless || !peer.shares_host {
            return Ok(false);
        }
        Ok(self.ask::<usize>(Request::ForgetFlows { ports: ports.into(), addresses }).await?.0 > 0)
    }

    /// Its published ports, and where they are to lead. No ports if it is gone or down.
    async fn published(&self, id: &InstanceId) -> Result<(Vec<Port>, Vec<Ipv4Addr>), Fault> {
        let mut all = self.list(Some(&id.deployment)).await?.into_iter();
        let Some(found) = all.find(|one| one.id == *id && one.life == ContainerState::Running)
        else {
            return Ok(Default::default());
        };
        Ok((found.ports, listing::addresses(&self.inspect(id).await?).into_values().collect()))
    }

    pub(super) async fn drop_leftovers(&self, instance: &Instance) -> Result<bool, Fault> {
        let (ports, addresses) = self.published(&instance.id).await?;
        // It may have gained one since they were read.
        self.processes.forget_addresses();
        Ok(self.ask(Request::DropLeftovers { ports, addresses }).await?.0)
    }

    pub(super) async fn redirect_flows(&self, instance: &Instance) -> Result<bool, Fault> {
        let (ports, addresses) = self.published(&instance.id).await?;
        self.forget_flows(&ports, addresses).await
    }

    /// After a failed start, podman's service holds the container's ports until it next collects its
    /// garbage, which can take minutes. A few dozen requests bring that about.
    pub(super) async fn reclaim_ports(&self, ports: &[Port]) {
        for _ in 0..20 {
            if self.first_taken(ports).is_none() {
                return;
            }
            for _ in 0..5 {
                if let Err(Error::Down(_)) = self.api.read("images/json").await {
                    return;
                }
            }
        }
    }

    /// A start that broke off can leave a container prepared, with `resolv.conf` and `hosts` still
    /// empty. podman 5 would run it so, and prepares it afresh only once it has been stopped.
    pub(super) async fn undo_half_start(&self, id: &InstanceId) -> Result<(), Fault> {
        if self.inspect(id).await.is_ok_and(|about| about["State"]["Status"] == "initialized") {
            let path = self.path(id, "/stop?timeout=0");
            self.api.call(Method::POST, &path, Value::Null, SLOW).await?;
        }
        Ok(())
    }

    /// For whatever takes its ports next, which need not be a container on a bridge.
    pub(super) async fn release_flows(&self, found: &ObservedContainer) {
        if found.life != ContainerState::Created
            && found.ports.iter().any(|port| port.transport == Transport::Udp)
        {
            // The container is down all the same.
            let _ = self.forget_flows(&found.ports, Vec::new()).await;
        }
    }
}
