//! `fleetctl device add`, and what all commands that provision a device share.

use super::connection::Flags;
use super::{output, revoke};
use crate::config::tunnel;
use crate::control::bucket::Bucket;
use crate::control::bundle::{self, Bundle, CONFIG, IDENTITY, Wishes};
use crate::control::context::Context;
use crate::control::identity::issue;
use crate::control::identity::register::Member;
use crate::control::package::Packages;
use crate::control::records;
use crate::net::address::HostPort;
use crate::net::nats::{Credentials, Endpoint, NatsUrl};
use crate::protocol::names::{DeviceId, PortName};
use crate::protocol::permission::Permission;
use crate::sys::secret::Secret;
use anyhow::{Context as _, Result, anyhow, bail};
use std::net::IpAddr;
use std::path::{Path, PathBuf};

#[derive(Debug, clap::Subcommand)]
pub enum Device {
    /// Write a device's identity and config into a folder, to be copied to it
    Add(AddArgs),
    /// Shut a device out of NATS and the hub for good. Its workloads keep running
    Revoke { id: DeviceId },
}

#[derive(Debug, clap::Args)]
pub struct AddArgs {
    id: DeviceId,
    /// Where to write them
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    #[command(flatten)]
    device: DeviceArgs,
}

/// What every command that provisions a device takes.
#[derive(Debug, clap::Args)]
pub struct DeviceArgs {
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
    pub fn wishes(&self, context: &Context) -> Result<Wishes> {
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
        Ok(Wishes {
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
pub struct PackageArgs {
    /// A fleet-agent .deb or .tar.gz, or a folder of them. May be repeated [default: . and target/dist]
    #[arg(long, value_name = "PATH", env = "FLEETCTL_PACKAGES")]
    package: Vec<PathBuf>,
}

impl PackageArgs {
    pub fn find(&self) -> Result<Packages> {
        Packages::find(&self.package)
    }

    pub fn are_named(&self) -> bool {
        !self.package.is_empty()
    }
}

/// Fails if another machine would be sent to look for NATS on itself.
pub fn check_reachable(context: &Context, wishes: &Wishes) -> Result<()> {
    let is_local = |url: &NatsUrl| {
        let host = url.place().host;
        host == "localhost"
            || host.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback() || ip.is_unspecified())
    };
    let urls = &context.target.nats.urls;
    if wishes.nats_urls.is_empty() && urls.iter().all(is_local) {
        bail!(
            "you reach NATS at {}, which on the device is the device itself; pass --nats-url",
            urls[0]
        );
    }
    Ok(())
}

pub fn note_missing_login(context: &Context, bundle: &Bundle) {
    let has_login = |nats: &Endpoint| {
        nats.credentials != Credentials::None
            || nats.tls.cert.is_some()
            || nats.urls.iter().any(|url| url.login().is_some())
    };
    if has_login(&context.target.nats)
        && !has_login(&bundle.config.nats)
        && bundle.config.enroll.is_none()
    {
        output::note(
            "note: the device doesn't get your NATS login; give it its own, by its id or a join token, or as [credentials] in a --config-fragment",
        );
    }
}

pub fn parse_label(given: &str) -> Result<(String, String), String> {
    let (key, value) = records::parse_label(given)?;
    Ok((key, value.ok_or("write it like site=paris")?))
}

/// The folder that `fleetctl init` made.
pub fn authority(context: &Context) -> Result<&Path> {
    context.authority.as_deref().context(
        "this context has no authority; this needs the machine on which `fleetctl init` was run",
    )
}

/// A device's bundle, entered in the register. It needs no server.
pub async fn issue(context: &Context, id: &DeviceId, wishes: &Wishes) -> Result<Bundle> {
    let bucket = match context.authority {
        Some(_) => Some(Bucket::open(&context.target).await),
        None => None,
    };
    let (bundle, others) =
        issue::device(context, bucket.as_ref().and_then(|opened| opened.as_ref().ok()), id, wishes)
            .await?;
    if let Some(Err(_)) = bucket {
        output::note(format_args!(
            "note: NATS can't be reached, so until the next `token create`, a join token could take the id {id} too"
        ));
    }
    if others > 0 {
        output::note(format_args!(
            "note: {id} has an earlier identity, which stays valid; `fleetctl device revoke {id}` ends all that it has"
        ));
    }
    note_missing_login(context, &bundle);
    Ok(bundle)
}

pub async fn run(flags: &Flags, command: Device) -> Result<()> {
    match command {
        Device::Add(args) => add(&flags.context()?, args).await,
        Device::Revoke { id } => {
            revoke::member(&flags.context()?, &Member::device(&id)).await.map(drop)
        }
    }
}

async fn add(context: &Context, AddArgs { id, out, device }: AddArgs) -> Result<()> {
    let (wishes, gateway) =
        (device.wishes(context)?, context.gateway.as_ref().filter(|_| context.authority.is_some()));
    let gateway = gateway.context("this context has no authority; run `fleetctl init` first")?;
    bundle::check_vacant(&out)?;
    bundle::put(&issue(context, &id, &wishes).await?.files, &out)?;
    let targets: String =
        wishes.targets.iter().map(|(name, place)| format!(" --target {name}={place}")).collect();
    output::print(format_args!(
        "device {id}: wrote {}. Copy it to the device, and in it run one of:

  fleet-agent --config {CONFIG}
  fleet-agent -u {} -i {IDENTITY}{targets}    # the tunnel alone",
        out.display(),
        gateway.url
    ))
}
