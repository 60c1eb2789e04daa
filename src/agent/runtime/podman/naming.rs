//! The names and labels of all that the agent makes in podman. They hold the fleet and the
//! device, so agents can share one podman. Existing containers and volumes depend on them.

use super::api::encode;
use crate::agent::runtime::facts::Setup;
use crate::agent::runtime::{ContainerState, Instance, InstanceId, ObservedContainer};
use crate::protocol::labels::Labels;
use crate::protocol::names::{DeploymentName, DeviceId, FleetName, NetworkName};
use crate::protocol::spec::{Network, Port, Source, Transport};
use crate::sys::digest;
use crate::sys::gather::Gather;
use serde::Deserialize;
use serde_json::json;
use std::net::IpAddr;
use std::str::FromStr;
use std::time::Duration;

const PREFIX: &str = "fleet-agent.";

pub(super) struct Owner {
    pub fleet: FleetName,
    pub device: DeviceId,
}

/// A container as podman lists it.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct Listed {
    #[serde(default)]
    pub pid: i32,
    #[serde(default)]
    pub image: String,
    pub networks: Option<Vec<String>>,
    names: Vec<String>,
    state: String,
    #[serde(default)]
    exit_code: i32,
    #[serde(default)]
    started_at: i64,
    labels: Option<Labels>,
    ports: Option<Vec<Published>>,
}

#[derive(Deserialize, Default)]
#[serde(default)]
struct Published {
    host_ip: String,
    host_port: u16,
    container_port: u16,
    range: u16,
    protocol: String,
}

impl Listed {
    /// One that an earlier agent made has none.
    pub(super) fn setup(&self) -> Setup {
        let label = self.labels.as_ref().and_then(|labels| label::<String>(labels, "setup"));
        label.and_then(|json| serde_json::from_slice(json.as_bytes()).ok()).unwrap_or_default()
    }

    /// The spec's name for a network that deployments share.
    pub(super) fn shared_network(&self, name: &str) -> Option<NetworkName> {
        label(self.labels.as_ref()?, &format!("network.{name}"))
    }

    /// Whether podman takes its process to be there.
    pub(super) fn has_process(&self) -> bool {
        self.pid > 0 && matches!(self.state.as_str(), "running" | "stopping" | "paused")
    }
}

pub(super) fn label<T: FromStr>(labels: &Labels, name: &str) -> Option<T> {
    labels.get(&format!("{PREFIX}{name}"))?.parse().ok()
}

impl Owner {
    fn name(&self, rest: std::fmt::Arguments<'_>) -> String {
        format!("{}.{}.{rest}", self.fleet, self.device)
    }

    pub(super) fn container(&self, id: &InstanceId) -> String {
        self.name(format_args!("{}.{id}", id.deployment))
    }

    /// By its [`InstanceId`] as text.
    pub(super) fn sibling(&self, deployment: &DeploymentName, id: &str) -> String {
        self.name(format_args!("{deployment}.{id}"))
    }

    /// podman can't alter a network, so one with other settings has another name, unless it is shared.
    pub(super) fn network(
        &self,
        deployment: &DeploymentName,
        name: &NetworkName,
        network: &Network,
    ) -> String {
        if let Some(shared) = network.shared_name() {
            return shared.into();
        }
        let settings = match *network == Network::default() {
            true => String::new(),
            false => format!(".{}", digest::short(json!(network).to_string().as_bytes(), 8)),
        };
        self.name(format_args!("{deployment}.{name}{settings}"))
    }

    /// The other way round.
    pub(super) fn network_in_spec(
        &self,
        deployment: &DeploymentName,
        name: &str,
    ) -> Option<NetworkName> {
        name.strip_prefix(&self.volume_prefix(deployment))?.split('.').next()?.parse().ok()
    }

    /// No name that leads up to it has a dot, so it starts no other deployment's volume.
    pub(super) fn volume_prefix(&self, deployment: &DeploymentName) -> String {
        self.name(format_args!("{deployment}."))
    }

    /// The volume behind a mount at `target`, unless it is a host path.
    pub(super) fn volume(&self, id: &InstanceId, source: &Source, target: &str) -> Option<String> {
        let InstanceId { deployment, container, replica, .. } = id;
        Some(match source {
            Source::Host(_) => return None,
            Source::Existing(name) => name.clone(),
            Source::Volume(name) => self.name(format_args!("{deployment}.{name}")),
            Source::Shared(name) => self.name(format_args!("_shared.{name}")),
            Source::Unnamed => {
                let path = digest::short(target.as_bytes(), 8);
                self.name(format_args!("{deployment}.{container}.{replica}.{path}"))
            }
        })
    }

    /// The labels of all that is ours, or all of one deployment.
    pub(super) fn labels(&self, deployment: Option<&DeploymentName>) -> Labels {
        let own = [("fleet", self.fleet.as_str()), ("device", self.device.as_str())];
        let all = own.into_iter().chain(deployment.map(|name| ("deployment", name.as_str())));
        all.map(|(name, value)| (format!("{PREFIX}{name}"), value.into())).gather()
    }

    /// A query for what has [`Owner::labels`].
    pub(super) fn filter(&self, deployment: Option<&DeploymentName>) -> String {
        let labels =
            self.labels(deployment).into_iter().map(|(name, value)| format!("{name}={value}"));
        format!("filters={}", encode(json!({ "label": labels.collect::<Vec<_>>() })))
    }

    /// They say enough to stop the container properly when its spec is long gone.
    pub(super) fn container_labels(
        &self,
        Instance { id, shape }: &Instance,
        setup: &Setup,
    ) -> Labels {
        let mut labels = shape.container.labels.clone();
        labels.extend(self.labels(Some(&id.deployment)));
        let own = [
            ("container", id.container.to_string()),
            ("replica", id.replica.to_string()),
            ("hash", id.hash.clone()),
            ("depth", shape.depth.to_string()),
            ("stop-timeout", shape.container.stop_timeout().as_secs().to_string()),
            ("setup", json!(setup).to_string()),
        ];
        labels.extend(own.map(|(name, value)| (format!("{PREFIX}{name}"), value)));
        for (in_spec, network) in &shape.networks {
            if let Some(name) = network.shared_name() {
                labels.insert(format!("{PREFIX}network.{name}"), in_spec.to_string());
            }
        }
        labels
    }

    /// The name must be ours as well: an image committed from our container passes the labels on.
    pub(super) fn recognise(&self, listed: &Listed) -> Option<ObservedContainer> {
        let labels = listed.labels.as_ref()?;
        let id = InstanceId {
            deployment: label(labels, "deployment")?,
            container: label(labels, "container")?,
            replica: label(labels, "replica")?,
            hash: label(labels, "hash")
                .filter(|hash: &String| hash.chars().all(|c| c.is_ascii_hexdigit()))?,
        };
        let life = match listed.state.as_str() {
            "created" | "configured" | "initialized" => ContainerState::Created,
            "running" => ContainerState::Running,
            "exited" | "stopped" => ContainerState::Exited(listed.exit_code),
            "paused" => ContainerState::Paused,
            _ => ContainerState::Changing,
        };
        let mut ports: Vec<Port> = listed.ports.iter().flatten().map(Published::port).collect();
        // They go into the heartbeat, which nobody could read with a port that is none.
        ports.retain(|port| port.to_string().parse::<Port>().is_ok());
        ports.sort();
        listed.names.contains(&self.container(&id)).then(|| ObservedContainer {
            id,
            life,
            started_at: listed.started_at,
            depth: label(labels, "depth").unwrap_or(0),
            stop_timeout: Duration::from_secs(
                label::<u16>(labels, "stop-timeout").unwrap_or(10).into(),
            ),
            ports,
        })
    }
}

impl Published {
    fn port(&self) -> Port {
        Port {
            ip: self.host_ip.parse().ok().filter(|ip: &IpAddr| !ip.is_unspecified()),
            host: Some(self.host_port).filter(|port| *port > 0),
            container: self.container_port,
            count: self.range.max(1),
            transport: if self.protocol == "udp" { Transport::Udp } else { Transport::Tcp },
        }
    }
}
