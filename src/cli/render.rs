//! `fleetctl render`: files for other tools, on standard output.

use super::connection::{Flags, file};
use super::output;
use super::provision::{
    DeviceArgs, PackageArgs, check_reachable, issue, note_missing_login, parse_label,
};
use crate::config::Config;
use crate::config::enroll::Enroll;
use crate::config::tunnel::{self, Access, PING_INTERVAL, Tunnel};
use crate::control::bundle::{Bundle, Origin};
use crate::control::cloud_init;
use crate::control::identity::revocation::Revoked;
use crate::control::kubernetes::{self, Placement};
use crate::net::address::{HostPort, HttpsUrl};
use crate::net::nats::{Credentials, NatsUrl};
use crate::protocol::labels::{self, MAX_LABELS};
use crate::protocol::names::{DeviceId, PortName};
use crate::protocol::signature::PublicKey;
use crate::protocol::spec::ImageRef;
use crate::sys::secret::Secret;
use crate::sys::text;
use crate::tunnel::gateway::{Peer, Role};
use anyhow::{Context as _, Error, Result, anyhow, bail};
use serde_json::{Value, json};
use std::path::PathBuf;

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Kubernetes manifests for an agent that reports from a Pod. Its login is what the connection flags give
    Pod(PodArgs),
    /// Kubernetes manifests for the tunnel alone
    Tunnel(TunnelArgs),
    /// User data that installs and configures the agent at a machine's first boot
    CloudInit(Box<CloudInitArgs>),
}

#[derive(Debug, clap::Args)]
pub struct CloudInitArgs {
    /// Without one, it suits any number of machines, which take their ids from their hardware
    #[arg(long, value_name = "ID")]
    device_id: Option<DeviceId>,
    /// A file with a join token. Each machine then makes its own keys, and the user data holds none
    #[arg(long, value_name = "FILE")]
    join_token_file: Option<PathBuf>,
    /// The http:// or https:// folder from which the machine fetches its package
    #[arg(long, value_name = "URL", value_parser = parse_package_url)]
    package_url: String,
    #[command(flatten)]
    packages: PackageArgs,
    #[command(flatten)]
    device: DeviceArgs,
}

#[derive(Debug, clap::Args)]
pub struct PodArgs {
    #[arg(long, value_name = "ID")]
    device_id: DeviceId,
    /// NATS as the Pod reaches it, with commas between several URLs
    #[arg(long, value_name = "URL")]
    nats_url: Secret,
    /// Obey only what is signed under this root key, as `fleetctl key list` shows it. May be repeated
    #[arg(long, value_name = "KEY")]
    trust_root: Vec<PublicKey>,
    /// A label of the device. May be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_label)]
    label: Vec<(String, String)>,
    #[command(flatten)]
    pod: PlacementArgs,
}

#[derive(Debug, clap::Args)]
pub struct TunnelArgs {
    /// The gateway
    #[arg(short, long)]
    url: HttpsUrl,
    /// The device's PEM file, to go into a Secret
    #[arg(short, long, value_name = "PEM", value_parser = file(), required_unless_present = "existing_secret")]
    identity: Option<PathBuf>,
    /// The authority, if the PEM doesn't hold it
    #[arg(long, value_name = "FILE", value_parser = file())]
    ca_crt: Option<PathBuf>,
    /// A Secret that has the PEM already, under the key cloud-connect.pem
    #[arg(long, value_name = "NAME", value_parser = parse_secret_name, conflicts_with_all = ["identity", "ca_crt"], requires = "device_id")]
    existing_secret: Option<String>,
    /// Names the objects [default: the PEM's subject]
    #[arg(long, value_name = "ID")]
    device_id: Option<DeviceId>,
    /// A port that operators may reach. May be repeated
    #[arg(long, value_name = "NAME=HOST:PORT", value_parser = tunnel::parse_target)]
    target: Vec<(PortName, HostPort)>,
    #[command(flatten)]
    pod: PlacementArgs,
}

#[derive(Debug, clap::Args)]
struct PlacementArgs {
    /// An image whose entrypoint is fleet-agent
    #[arg(long, value_parser = |given: &str| given.parse::<ImageRef>().map(|_| given.to_owned()))]
    image: String,
    /// [default: whichever kubectl uses]
    #[arg(short, long, value_parser = parse_namespace)]
    namespace: Option<String>,
    #[arg(long, value_name = "POLICY", default_value = "IfNotPresent", value_parser = ["IfNotPresent", "Always", "Never"])]
    pull_policy: String,
    /// The agent's RUST_LOG
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    log_level: String,
    /// A taint that the Pod tolerates, or * for all. May be repeated
    #[arg(long, value_name = "KEY[=VALUE][:EFFECT]", value_parser = parse_toleration)]
    toleration: Vec<Value>,
}

impl From<PlacementArgs> for Placement {
    fn from(
        PlacementArgs { image, namespace, pull_policy, log_level, toleration }: PlacementArgs,
    ) -> Self {
        Self { namespace, image, pull_policy, log_level, tolerations: toleration }
    }
}

const NAME_RULE: &str = "use up to 63 lower-case letters, digits and -";

fn parse_namespace(given: &str) -> Result<String, &'static str> {
    kubernetes::is_label(given).then(|| given.into()).ok_or(NAME_RULE)
}

fn parse_secret_name(given: &str) -> Result<String, &'static str> {
    given.split('.').all(kubernetes::is_label).then(|| given.into()).ok_or(NAME_RULE)
}

fn parse_package_url(given: &str) -> Result<String, &'static str> {
    let uri = given.parse::<hyper::Uri>().ok().filter(|uri| uri.query().is_none());
    let plain = given.chars().all(|c| c.is_ascii_graphic() && !r#""\#{}"#.contains(c));
    let is_web = uri.is_some_and(|uri| matches!(uri.scheme_str(), Some("http" | "https")));
    (plain && is_web)
        .then(|| given.into())
        .ok_or("write it like https://example.com/releases/1.2.3")
}

fn parse_toleration(given: &str) -> Result<Value, String> {
    const EFFECTS: [&str; 3] = ["NoSchedule", "PreferNoSchedule", "NoExecute"];
    let (taint, effect) =
        given.split_once(':').map_or((given, None), |(taint, effect)| (taint, Some(effect)));
    let mut toleration = match taint.split_once('=') {
        None if taint == "*" => json!({ "operator": "Exists" }),
        None => labels::check_key(taint).map(|()| json!({ "key": taint, "operator": "Exists" }))?,
        Some((key, value)) => {
            labels::check_key(key).and(labels::check_value(value))?;
            json!({ "key": key, "operator": "Equal", "value": value })
        }
    };
    match effect {
        Some(effect) if !EFFECTS.contains(&effect) => {
            return Err(crate::sys::text::not_one_of(effect, &EFFECTS));
        }
        Some(effect) => toleration["effect"] = effect.into(),
        None => {}
    }
    Ok(toleration)
}

pub async fn run(flags: &Flags, command: Command) -> Result<()> {
    let objects = match command {
        Command::Pod(args) => pod(flags, args)?,
        Command::Tunnel(args) => tunnel_alone(args)?,
        Command::CloudInit(args) => return first_boot(flags, *args).await,
    };
    let documents: Result<Vec<String>, _> = objects.iter().map(serde_saphyr::to_string).collect();
    output::print(documents?.join("---\n").trim_end_matches('\n'))
}

async fn first_boot(flags: &Flags, args: CloudInitArgs) -> Result<()> {
    let context = flags.context()?;
    let (wishes, packages) = (args.device.wishes(&context)?, args.packages.find()?);
    check_reachable(&context, &wishes)?;
    let bundle = match (&args.join_token_file, &args.device_id) {
        (Some(path), id) => {
            let token = text::read(path)
                .map_err(Error::from)
                .and_then(|token| token.parse().map_err(Error::msg));
            let url = context
                .gateway
                .as_ref()
                .context("a join token needs a context that has a hub")?
                .url
                .clone();
            let enroll = Enroll { url, token: token.with_context(|| path.display().to_string())? };
            Bundle::new(
                &context,
                Origin::Enrolled(&enroll, id.as_ref()),
                &wishes,
                &Revoked::default(),
            )?
        }
        (None, Some(id)) => issue(&context, id, &wishes).await?,
        (None, None) => Bundle::new(&context, Origin::Shared, &wishes, &Revoked::default())
            .inspect(|bundle| note_missing_login(&context, bundle))?,
    };
    let data = cloud_init::user_data(&bundle, &packages, &args.package_url)?;
    output::print(format_args!(
        "#cloud-config\n{}",
        serde_saphyr::to_string(&data)?.trim_end_matches('\n')
    ))
}

fn pod(flags: &Flags, args: PodArgs) -> Result<Vec<Value>> {
    let urls = NatsUrl::parse_list(args.nats_url.expose())
        .map_err(|cause| anyhow!("--nats-url: {cause}"))?;
    let target = flags.target_at(urls)?;
    target.nats.credentials.load()?;
    target.nats.tls.load()?;
    if args.label.len() > MAX_LABELS {
        bail!("a device has at most {MAX_LABELS} labels");
    } else if target.nats.credentials != Credentials::None {
        output::note(
            "note: the Secret holds the login from the flags or the NATS_* variables; make sure that it is the device's",
        );
    }
    let config = Config {
        fleet: target.fleet,
        root_keys: args.trust_root,
        labels: args.label.into_iter().collect(),
        ..Config::new(args.device_id, target.nats)
    };
    Ok(kubernetes::pod(config, &args.pod.into())?)
}

fn tunnel_alone(args: TunnelArgs) -> Result<Vec<Value>> {
    let access =
        Access { url: args.url, identity: args.identity.unwrap_or_default(), ca: args.ca_crt };
    let id = match args.device_id.clone().filter(|_| args.existing_secret.is_some()) {
        Some(id) => id,
        None => match Peer::of(&access.load()?.certificate).map_err(Error::msg)? {
            Peer { role: Role::Device, name, .. } => args.device_id.unwrap_or(name),
            other => {
                bail!("that is the identity of {other}; `fleetctl device add` issues a device's")
            }
        },
    };
    let settings = Tunnel {
        access,
        ping_interval: PING_INTERVAL,
        metered: false,
        targets: args.target.into_iter().collect(),
    };
    Ok(kubernetes::tunnel(&id, &settings, args.existing_secret.as_deref(), &args.pod.into())?)
}
