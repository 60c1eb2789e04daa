//! `fleetctl init` and `fleetctl device add`.

use super::connection::{Flags, file};
use super::output;
use crate::config::tunnel::{self, Access};
use crate::control::authority::{Authority, CA, CA_KEY, GATEWAY, OPERATOR};
use crate::control::bundle::{Bundle, CONFIG, IDENTITY, Wishes};
use crate::control::context::{Context, ContextError, Contexts};
use crate::control::package::Packages;
use crate::control::records;
use crate::net::address::{HostPort, HttpsUrl};
use crate::net::nats::{Credentials, Endpoint, NatsUrl};
use crate::protocol::names::{ContextName, DeviceId, PortName};
use crate::protocol::permission::Permission;
use crate::sys::secret::Secret;
use anyhow::{Context as _, Error, Result, anyhow, bail};
use std::net::IpAddr;
use std::path::PathBuf;

#[derive(Debug, clap::Args)]
pub struct InitArgs {
    /// A folder for the fleet's keys. Nothing in it is ever overwritten
    #[arg(value_name = "DIR", value_parser = file())]
    folder: PathBuf,
    /// The name or address by which devices reach the gateway. Repeat it for further ones
    #[arg(long, value_name = "NAME", required = true, value_parser = parse_host)]
    host: Vec<String>,
    /// The port on which they reach it
    #[arg(long, value_name = "PORT", default_value_t = 8443, value_parser = clap::value_parser!(u16).range(1..))]
    gateway_port: u16,
    /// The saved context's name [default: the folder's]
    #[arg(long)]
    name: Option<ContextName>,
}

#[derive(Debug, clap::Subcommand)]
pub enum Device {
    /// Write a device's identity and config into a folder, to be copied to it
    Add(AddArgs),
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
}

impl DeviceArgs {
    pub fn wishes(&self) -> Result<Wishes> {
        let urls = self.nats_url.as_ref().map(|urls| NatsUrl::parse_list(urls.expose()));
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
        let host = url.address().host().trim_matches(['[', ']']);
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
    if has_login(&context.target.nats) && !has_login(&bundle.config.nats) {
        output::note(
            "note: the device doesn't get your NATS login; give it its own, as [credentials] in a --config-fragment",
        );
    }
}

fn parse_host(given: &str) -> Result<String, String> {
    let bare = given.trim_matches(['[', ']']);
    let valid = rustls::pki_types::ServerName::try_from(bare).is_ok();
    valid
        .then(|| bare.to_ascii_lowercase())
        .ok_or("give a DNS name or an IP address, with no scheme or port".into())
}

pub fn parse_label(given: &str) -> Result<(String, String), String> {
    let (key, value) = records::parse_label(given)?;
    Ok((key, value.ok_or("write it like site=paris")?))
}

pub fn init(
    flags: &Flags,
    InitArgs { folder, host: hosts, gateway_port, name }: InitArgs,
) -> Result<()> {
    let own_name = folder
        .canonicalize()
        .unwrap_or(folder.clone())
        .file_name()
        .and_then(|name| name.to_str()?.parse().ok());
    let name = name.or(own_name).context("the folder's name can't name a context; pass --name")?;
    let (contexts, place) = (Contexts::locate()?, |port| HostPort { host: hosts[0].clone(), port });
    let target = match contexts.load(&name) {
        Err(ContextError::Unknown(_)) => {
            flags.fresh_target(place(4222).to_string().parse().map_err(Error::msg)?)?
        }
        Ok(old) if old.authority.as_ref().is_some_and(|other| *other != folder) => {
            bail!("the context {name} belongs to another folder; pass --name")
        }
        Ok(old) if flags.names_server() => flags.fresh_target(old.target.nats.urls[0].clone())?,
        old => flags.over(old?.target)?,
    };
    let made = Authority::init(&folder, &hosts)?;
    let gateway = Access {
        url: HttpsUrl(place(gateway_port)),
        identity: folder.join(OPERATOR),
        ca: Some(folder.join(CA)),
    };
    contexts.save(
        &name,
        &Context { target, gateway: Some(gateway), authority: Some(folder.clone()) },
    )?;
    let made = if made.is_empty() { "nothing new".into() } else { made.join(", ") };
    output::print(format_args!(
        "{}: made {made}
context {name} saved and in use

{CA_KEY} can issue any identity, so keep it safe. The gateway needs only {GATEWAY} and {CA}. Next:

  fleetctl serve --gateway :{gateway_port}
  fleetctl device add ID --out DIR --target ssh=127.0.0.1:22",
        folder.display()
    ))
}

pub fn add(flags: &Flags, AddArgs { id, out, device }: AddArgs) -> Result<()> {
    let (context, wishes) = (flags.context()?, device.wishes()?);
    let gateway = context.gateway.as_ref().filter(|_| context.authority.is_some());
    let gateway = gateway.context("this context has no authority; run `fleetctl init` first")?;
    let bundle = Bundle::new(&context, Some(&id), &wishes)?;
    bundle.write(&out)?;
    note_missing_login(&context, &bundle);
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
