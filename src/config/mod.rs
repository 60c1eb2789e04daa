//! The agent's config file, in three steps: `files` parses and merges, `validate` makes a
//! [`Config`], and `render` writes one out again.

pub mod document;
pub mod endpoint;
pub mod enroll;
mod files;
mod hardware_id;
mod rate;
mod render;
#[cfg(test)]
mod tests;
pub mod tunnel;
mod validate;
mod window;
mod writer;

pub use files::{Source, Stamp};
pub use rate::Rate;
pub use window::Window;
pub use writer::TomlWriter;

use crate::net::http::ListenAddr;
use crate::net::nats::Endpoint;
use crate::protocol::labels::{self, Labels};
use crate::protocol::names::{DeviceId, FleetName, HostName};
use crate::protocol::permission::Permission;
use crate::protocol::signature::PublicKey;
use crate::sys::gather::Gather;
use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

pub const DEFAULT_PATH: &str = "/etc/fleet-agent/config.toml";
const DEFAULT_STATE_DIR: &str = "/var/lib/fleet-agent";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Config {
    pub device_id: DeviceId,
    pub fleet: FleetName,
    pub runtime_enabled: bool,
    pub heartbeat_interval: Duration,
    /// Bytes cost money, so dials and pulls are rationed.
    pub metered: bool,
    /// For images and upgrades that come through the fleet.
    pub download_limit: Option<Rate>,
    /// Where proxies reach this device, unless that is its first address.
    pub advertise_address: Option<HostName>,
    pub state_dir: PathBuf,
    pub allow: BTreeSet<Permission>,
    /// Those in the file. See [`Config::all_labels`].
    pub labels: Labels,
    pub nats: Endpoint,
    pub health_listen: Option<ListenAddr>,
    /// podman's API socket, unless the agent is to look for it.
    pub runtime_socket: Option<PathBuf>,
    /// With none, updates come at any time.
    pub update_window: Vec<Window>,
    /// For a device that has a good clock and no NTP.
    pub trust_clock: bool,
    pub tunnel: Option<tunnel::Tunnel>,
    /// With none, the device obeys whoever can write to NATS.
    pub root_keys: Vec<PublicKey>,
    /// Until the device has enrolled, `fleet`, `nats` and `tunnel` are only stand-ins.
    pub enroll: Option<enroll::Enroll>,
}

impl Config {
    /// The defaults for everything that has one.
    pub fn new(device_id: DeviceId, nats: Endpoint) -> Self {
        Self {
            device_id,
            fleet: FleetName::default(),
            runtime_enabled: true,
            heartbeat_interval: Duration::from_secs(30),
            metered: false,
            download_limit: None,
            advertise_address: None,
            state_dir: DEFAULT_STATE_DIR.into(),
            allow: BTreeSet::new(),
            labels: Labels::new(),
            nats,
            health_listen: None,
            runtime_socket: None,
            update_window: Vec::new(),
            trust_clock: false,
            tunnel: None,
            root_keys: Vec::new(),
            enroll: None,
        }
    }

    /// Without a runtime, those are the ones that have only a `[host]`.
    pub(crate) fn takes_deployments(&self) -> bool {
        self.runtime_enabled || self.allow.contains(&Permission::Host)
    }

    /// This device's part of the state folder. A copied card that takes another id starts afresh.
    pub fn own_state_dir(&self) -> PathBuf {
        self.state_dir.join(format!("{}.{}", self.fleet, self.device_id))
    }

    /// The built-in labels, overlaid with the file's.
    pub fn all_labels(&self) -> Labels {
        let built_in = [
            (labels::ARCH, labels::native_arch()),
            (labels::OS, std::env::consts::OS),
            (labels::DEVICE_ID, self.device_id.as_str()),
        ];
        let mut all: Labels =
            built_in.into_iter().map(|(key, value)| (key.into(), value.into())).gather();
        all.extend(self.labels.clone());
        all
    }
}
