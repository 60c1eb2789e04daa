//! The flags of every command that provisions a device.

use crate::config::tunnel;
use crate::control::context::Context;
use crate::control::provision::bundle::DeviceOptions;
use crate::control::provision::package::Packages;
use crate::control::store::records;
use crate::net::address::HostPort;
use crate::net::nats::NatsUrl;
use crate::protocol::names::PortName;
use crate::protocol::permission::Permission;
use crate::sys::secret::Secret;
use anyhow::{Context as _, Result, anyhow};
use std::path::PathBuf;

#[derive(Debug, clap::Args)]
pub(crate) struct DeviceArgs {
    /// A label of the device. May be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_label)]
    label: Vec<(String, String)>,
    /// A port that operators may reach through the tunnel, such as ssh=127.0.0.1:22. May be repeated
    #[arg(long, value_name = "NAME=HOST:PORT", value_parser = tunnel::parse_target)]
    target: Vec<(PortName, HostPort)>,
    /// Words for [agent] allow, with commas between
    #[arg(long, value_name = "WORD", value_delimiter = ',')]
    allow: Vec<Permission>,
    /// A TOML file for config.d, such as one with [credentials]. May be repeated
    #[arg(long, value_name = "FILE")]
    config_fragment: Vec<PathBuf>,
    /// NATS as the device reaches it, with commas between several URLs [default: as you do]
    #[arg(long, value_name = "URL")]
    nats_url: Option<Secret>,
    /// Have it reach NATS through the hub's port, and any HTTPS_PROXY
    #[arg(long, conflicts_with = "nats_url")]
    via_hub: bool,
}

impl DeviceArgs {
    pub(crate) fn options(&self, context: &Context) -> Result<DeviceOptions> {
        let hub = || {
            context
                .gateway
                .as_ref()
                .map(|hub| format!("hub://{}", hub.url.0))
                .context("--via-hub needs a context that has a hub")
        };
        let urls = self
            .via_hub
            .then(hub)
            .transpose()?
            .or(self.nats_url.as_ref().map(|urls| urls.expose().into()));
        let urls = urls.map(|urls| NatsUrl::parse_list(&urls));
        Ok(DeviceOptions {
            nats_urls: urls
                .transpose()
                .map_err(|cause| anyhow!("--nats-url: {cause}"))?
                .unwrap_or_default(),
            labels: self.label.iter().cloned().collect(),
            allow: self.allow.clone(),
            targets: self.target.iter().cloned().collect(),
            fragments: self.config_fragment.clone(),
        })
    }
}

#[derive(Debug, clap::Args)]
pub(crate) struct PackageArgs {
    /// A fleet-agent .deb or .tar.gz, or a folder of them. May be repeated [default: . and target/dist]
    #[arg(long, value_name = "PATH", env = "FLEETCTL_PACKAGES")]
    package: Vec<PathBuf>,
}

impl PackageArgs {
    pub(crate) fn find(&self) -> Result<Packages> {
        Packages::find(&self.package)
    }

    pub(crate) fn are_named(&self) -> bool {
        !self.package.is_empty()
    }
}

pub(crate) fn parse_label(given: &str) -> Result<(String, String), String> {
    let (key, value) = records::parse_label(given)?;
    Ok((key, value.ok_or("write it like site=paris")?))
}
