//! A deployment's containers, as devices get them. The JSON has the shape of a manifest.
//!
//! Fields at their defaults are left out, so a new field changes no existing hash.

/// As `sparse`, for a table whose keys are the crate's own business.
macro_rules! opaque {
    ($(#[$doc:meta])* $vis:vis $name:ident { $($(#[$about:meta])* $field:ident: $type:ty,)* }) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Default, PartialEq, serde::Serialize, serde::Deserialize)]
        #[serde(default, deny_unknown_fields)]
        $vis struct $name {
            $($(#[$about])*
            #[serde(skip_serializing_if = "crate::protocol::is_default")]
            pub(crate) $field: $type,)*
        }

        #[cfg(feature = "operator")]
        impl $name {
            pub(crate) const KEYS: &[&str] = &[$(stringify!($field)),*];
        }
    };
}

pub(crate) mod advanced;
mod check;
pub(crate) mod host;
mod image;
mod mount;
mod port;
mod schedule;
pub mod template;
mod values;

pub use super::released::spec::*;
pub use advanced::Advanced;
pub use check::{Flaw, MAX_REPLICAS};
pub use host::Host;
#[cfg(feature = "operator")]
pub(crate) use image::Builds;
pub use image::ImageRef;
pub use mount::{DeviceNode, Mount, Source};
pub(crate) use port::MAX_RANGE;
pub use port::{Port, Transport};
pub use schedule::Schedule;
pub use values::{Capability, ContainerPath, Cpus, Limit, Size, Span, Subnet};

use super::hash::is_hex;
use super::names::{ContainerName, NetworkName, PortName, SecretName, checked_name};
use super::stored::{Blob, Stored};
use crate::sys::digest;
use crate::sys::gather::Gather;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

const HASH_DIGITS: usize = 32;
/// The network that a container joins unless it names others.
pub const DEFAULT_NETWORK: &str = "default";

checked_name!(
    /// Names a spec by its bytes.
    SpecHash,
    |given: &str| match is_hex(given, HASH_DIGITS) {
        true => Ok(()),
        false => Err("not the hash of a spec".to_owned()),
    }
);

impl SpecHash {
    pub fn of(encoded: &[u8]) -> Self {
        Self(digest::short(encoded, HASH_DIGITS))
    }

    /// As heartbeats and listings show it.
    pub fn short(&self) -> &str {
        &self.0[..8]
    }
}

/// Defines a table whose keys are all optional, and which refuses any other.
macro_rules! sparse {
    ($(#[$doc:meta])* $name:ident { $($(#[$about:meta])* $field:ident: $type:ty,)* }) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        pub struct $name {
            $($(#[$about])* #[serde(skip_serializing_if = "super::is_default")] pub $field: $type,)*
        }

        impl $name {
            pub const KEYS: &[&str] = &[$(stringify!($field)),*];
        }
    };
}

sparse!(Spec {
    v: u32,
    probation: Option<Span>,
    containers: BTreeMap<ContainerName, Container>,
    networks: BTreeMap<NetworkName, Network>,
    services: BTreeMap<PortName, Service>,
    host: Option<Box<Host>>,
    keep_logs: Option<KeepLogs>,
});

opaque!(
    /// The containers' logs go to the server too.
    pub KeepLogs { rate: Option<Size>, }
);

opaque!(
    /// The container's program can hold up swaps and reboots.
    pub UpdateLock { max_wait: Option<Span>, }
);

impl KeepLogs {
    /// For each copy of a container, in the long run.
    pub(crate) fn bytes_a_second(&self) -> u64 {
        self.rate.map_or(1024, |rate| rate.0)
    }
}

impl UpdateLock {
    /// Where the container has the lock.
    pub(crate) const FOLDER: &str = "/run/fleet";

    pub(crate) fn max_wait(&self) -> Duration {
        Span::or(self.max_wait, 3600)
    }
}

sparse!(
    /// A port that the hub lists for proxies. Devices do nothing with it.
    Service {
        container: Option<ContainerName>,
        port: u16,
        via: Via,
        tags: Vec<String>,
        /// Marks the instances of a rollout's candidate.
        canary: bool,
        /// Theirs, in place of `tags`.
        canary_tags: Vec<String>,
    }
);

impl Service {
    pub fn tags_of_canaries(&self) -> &[String] {
        if self.canary_tags.is_empty() { &self.tags } else { &self.canary_tags }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Via {
    #[default]
    Address,
    /// The container's `tunnel` has the port under the service's name.
    Tunnel,
}

impl Stored for Spec {
    /// Half of what a NATS server takes in one message by default.
    const MAX_BYTES: usize = 512 * 1024;
    /// Only a spec whose images the fleet delivers has it, so that older agents refuse just those.
    const NEWEST: u32 = 2;
}

sparse!(Container {
    image: ImageRef,
    registry_secret: Option<SecretName>,
    entrypoint: Option<Vec<String>>,
    command: Vec<String>,
    workdir: Option<String>,
    user: Option<String>,
    groups: Vec<String>,
    hostname: Option<String>,
    env: BTreeMap<String, String>,
    labels: BTreeMap<String, String>,
    /// By environment variable, or by the path of a file.
    secrets: BTreeMap<String, SecretName>,
    files: BTreeMap<ContainerPath, File>,
    /// Paths that hold nothing but the `files` under them.
    folders: BTreeSet<ContainerPath>,
    ports: Vec<Port>,
    /// Ports that the tunnel may reach.
    tunnel: BTreeMap<PortName, u16>,
    volumes: Vec<Mount>,
    /// `PATH[:OPTIONS]`.
    tmpfs: Vec<String>,
    network: NetworkMode,
    networks: BTreeMap<NetworkName, Attachment>,
    dns: Vec<IpAddr>,
    hosts: BTreeMap<String, String>,
    devices: Vec<DeviceNode>,
    capabilities: BTreeSet<Capability>,
    drop_capabilities: BTreeSet<Capability>,
    privileged: bool,
    no_new_privileges: bool,
    read_only: bool,
    init: bool,
    tty: bool,
    stdin: bool,
    memory: Option<Size>,
    cpus: Option<Cpus>,
    pids: Option<u32>,
    shm_size: Option<Size>,
    ulimits: BTreeMap<String, Limit>,
    sysctls: BTreeMap<String, String>,
    log_size: Option<Size>,
    restart: Restart,
    stop_timeout: Option<Span>,
    stop_signal: Option<u8>,
    replicas: Option<u32>,
    autoscale: Option<Autoscale>,
    depends_on: BTreeMap<ContainerName, Dependency>,
    health: Option<Health>,
    schedule: Option<Schedule>,
    update_lock: Option<UpdateLock>,
    advanced: Advanced,
});

sparse!(
    /// A config file that travels in the spec.
    File {
        text: Option<String>,
        base64: Option<Blob>,
        executable: bool,
        /// Whether `text` has placeholders. Off by default, since many formats use `${…}` too.
        template: bool,
    }
);

sparse!(Network {
    /// No way out of the device.
    internal: bool,
    subnet: Option<Subnet>,
    gateway: Option<IpAddr>,
    /// Other networks' containers and its own reach each other only at published ports.
    isolated: bool,
    advanced: Advanced,
});

sparse!(Attachment {
    aliases: Vec<String>,
    ip: Option<IpAddr>,
});

sparse!(
    /// Each device picks its own number of replicas.
    Autoscale {
        min: u32,
        max: u32,
        /// What each copy should use, of its `cpus` or else of one core.
        cpu_percent: u32,
        interval: Option<Span>,
        /// How long the load must stay low before copies go.
        cooldown: Option<Span>,
    }
);

sparse!(Health {
    /// A path to GET on `port`.
    http: Option<String>,
    port: Option<u16>,
    /// A port to connect to.
    tcp: Option<u16>,
    exec: Vec<String>,
    interval: Option<Span>,
    timeout: Option<Span>,
    retries: Option<u32>,
    start_period: Option<Span>,
});

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum NetworkMode {
    #[default]
    Bridge,
    Host,
    None,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Restart {
    #[default]
    Always,
    OnFailure,
    Never,
}

/// What a container waits for in another.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Dependency {
    Started,
    Healthy,
    Completed,
}

impl Spec {
    /// Reads the one that `hash` names, if it is valid.
    pub(crate) fn checked(hash: &SpecHash, bytes: &[u8]) -> Result<Self, String> {
        if SpecHash::of(bytes) != *hash {
            return Err("does not match its hash; apply the deployment again".into());
        }
        let spec = Self::decode(bytes).map_err(|error| error.to_string())?;
        match spec.flaws().first() {
            Some(flaw) => Err(format!("is not valid: {flaw}")),
            None => Ok(spec),
        }
    }

    pub fn probation(&self) -> Duration {
        Span::or(self.probation, 60)
    }

    /// Whether its images come through the fleet.
    #[cfg(feature = "operator")]
    pub(crate) fn is_delivered(&self) -> bool {
        self.containers.values().any(|one| !one.image.builds().is_empty())
    }

    /// The first word in it that agents before 0.2.0 refuse.
    #[cfg(feature = "operator")]
    pub(crate) fn novelty(&self) -> Option<String> {
        let containers = || self.containers.values();
        let all = containers().map(|one| &one.advanced);
        let mut all = all.chain(self.networks.values().map(|one| &one.advanced));
        let mut addresses = containers().flat_map(|one| one.hosts.values());
        let words = [
            ("[host]", self.host.is_some()),
            ("keep_logs", self.keep_logs.is_some()),
            ("schedule", containers().any(|one| one.schedule.is_some())),
            ("update_lock", containers().any(|one| one.update_lock.is_some())),
        ];
        if self.networks.values().any(|network| network.isolated) {
            Some("isolated".into())
        } else if let Some((word, _)) = words.into_iter().find(|(_, is_used)| *is_used) {
            Some(word.into())
        } else if self.is_delivered() {
            Some("delivery = \"fleet\"".into())
        } else if let Some(one) = containers().find(|one| one.image.is_novel()) {
            Some(one.image.brief())
        } else {
            let gateway = addresses.find(|address| *address == advanced::HOST_GATEWAY);
            gateway.or(all.find_map(|advanced| advanced.0.keys().next())).cloned()
        }
    }

    /// Wherever it names a secret.
    #[cfg(feature = "operator")]
    pub(crate) fn secret_names(&mut self) -> impl Iterator<Item = &mut SecretName> {
        let files = self.host.iter_mut().flat_map(|host| host.files.values_mut());
        let containers = self.containers.values_mut();
        let own =
            containers.flat_map(|one| one.secrets.values_mut().chain(&mut one.registry_secret));
        own.chain(files.filter_map(|file| file.secret.as_mut()))
    }

    /// Isolates each bridge of its own that a container joins.
    #[cfg(feature = "operator")]
    pub(crate) fn isolate(&mut self) {
        for name in self.containers.values().flat_map(|one| one.attachments().into_keys()) {
            let network = self.networks.entry(name).or_default();
            network.isolated = network.is_own_bridge();
        }
    }

    /// How many containers stand in line before each, or none if some wait for each other.
    pub fn depths(&self) -> Option<BTreeMap<&ContainerName, u32>> {
        let mut depths = BTreeMap::new();
        for depth in 0.. {
            let placed = |name| depths.contains_key(name) || !self.containers.contains_key(name);
            let free = self.containers.iter().filter(|(name, container)| {
                !placed(name) && container.depends_on.keys().all(placed)
            });
            let free: Vec<_> = free.map(|(name, _)| (name, depth)).collect();
            if free.is_empty() {
                break;
            }
            depths.extend(free);
        }
        (depths.len() == self.containers.len()).then_some(depths)
    }
}

impl Container {
    pub fn replicas(&self) -> u32 {
        self.replicas.unwrap_or(1)
    }

    /// The secret that a device pulls its image with.
    pub(crate) fn pull_secret(&self) -> Option<&SecretName> {
        self.registry_secret.as_ref().filter(|_| self.image.builds().is_empty())
    }

    /// The most copies that a device may run.
    pub fn most_replicas(&self) -> u32 {
        self.scaler().map_or(self.replicas(), |autoscale| autoscale.max)
    }

    /// A container that is scaled to zero stays so.
    pub fn scaler(&self) -> Option<&Autoscale> {
        self.autoscale.as_ref().filter(|_| self.replicas() > 0)
    }

    pub fn stop_timeout(&self) -> Duration {
        Span::or(self.stop_timeout, 10)
    }

    pub fn log_size(&self) -> u64 {
        self.log_size.map_or(10 << 20, |size| size.0)
    }

    /// The networks that it joins.
    pub fn attachments(&self) -> BTreeMap<NetworkName, Attachment> {
        match self.network {
            NetworkMode::Bridge if self.networks.is_empty() => DEFAULT_NETWORK
                .parse()
                .into_iter()
                .map(|name| (name, Attachment::default()))
                .gather(),
            _ => self.networks.clone(),
        }
    }

    /// The ports that the agent itself connects to.
    pub fn reached_ports(&self) -> BTreeSet<u16> {
        self.health
            .iter()
            .filter_map(|health| health.port.or(health.tcp))
            .chain(self.tunnel.values().copied())
            .gather()
    }
}

impl File {
    pub fn bytes(&self) -> &[u8] {
        let binary = self.base64.as_ref().map(|blob| &blob.0[..]);
        self.text.as_deref().map(str::as_bytes).or(binary).unwrap_or_default()
    }
}

impl Autoscale {
    pub const DEFAULT_CPU_PERCENT: u32 = 80;

    pub fn bound(&self, replicas: u32) -> u32 {
        replicas.min(self.max).max(self.min)
    }

    pub fn interval(&self) -> Duration {
        Span::or(self.interval, 15)
    }

    pub fn cooldown(&self) -> Duration {
        Span::or(self.cooldown, 300)
    }
}

impl Health {
    pub fn interval(&self) -> Duration {
        Span::or(self.interval, 10)
    }

    pub fn timeout(&self) -> Duration {
        Span::or(self.timeout, 5)
    }

    pub fn retries(&self) -> u32 {
        self.retries.unwrap_or(3)
    }
}
