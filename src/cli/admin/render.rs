//! `fleetctl render`: files for other tools, on standard output.

use super::controller::{SharedArgs, login};
use crate::cli::flags::connection::{ConnectionFlags, file};
use crate::cli::flags::device::{DeviceArgs, PackageArgs, parse_label};
use crate::cli::flags::words::namespace;
use crate::cli::ui::{notices, output};
use crate::config::Config;
use crate::config::tunnel::{self, Access, PING_INTERVAL, Tunnel};
use crate::control::ops;
use crate::control::ops::provision::device::CloudInitRequest;
use crate::control::provision::kubernetes::{self, Placement};
use crate::net::address::{HostPort, HttpsUrl};
use crate::net::nats::NatsUrl;
use crate::protocol::labels;
use crate::protocol::names::{DeviceId, PortName};
use crate::protocol::signature::PublicKey;
use crate::protocol::spec::ImageRef;
use crate::sys::secret::Secret;
use crate::sys::text;
use anyhow::{Context as _, Error, Result, anyhow};
use serde_json::{Value, json};
use std::path::{Path, PathBuf};

/// As `make dist` names it.
const FLEETCTL_IMAGE: &str = concat!("localhost/fleetctl:", env!("CARGO_PKG_VERSION"));
const CONTROLLER_NAMESPACE: &str = "fleet-system";

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Kubernetes manifests for an agent that reports from a Pod. Its login is what the connection flags give
    Pod(PodArgs),
    /// Kubernetes manifests for the tunnel alone
    Tunnel(TunnelArgs),
    /// The definitions of the Kubernetes resources Device and FleetDeployment
    Crds,
    /// Kubernetes manifests for `fleetctl controller`, with the rights that it needs
    Controller(ControllerArgs),
    /// Kubernetes manifests for the hub
    Hub(HubArgs),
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
    /// An image whose entrypoint is fleet-agent
    #[arg(long, value_parser = parse_image)]
    image: String,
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
    /// An image whose entrypoint is fleet-agent
    #[arg(long, value_parser = parse_image)]
    image: String,
    #[command(flatten)]
    pod: PlacementArgs,
}

#[derive(Debug, clap::Args)]
pub struct ControllerArgs {
    /// The namespace whose FleetDeployments it serves, and whose Secrets it may read [default: its own]
    #[arg(long, value_name = "NS", value_parser = namespace)]
    watch: Option<String>,
    /// Serve every namespace, and so read any Secret
    #[arg(short = 'A', long, conflicts_with = "watch")]
    all_namespaces: bool,
    #[command(flatten)]
    shared: SharedArgs,
    /// An image whose entrypoint is fleetctl
    #[arg(long, value_parser = parse_image, default_value = FLEETCTL_IMAGE)]
    image: String,
    #[command(flatten)]
    pod: PlacementArgs,
}

#[derive(Debug, clap::Args)]
pub struct HubArgs {
    /// The folder that `fleetctl init` made [default: the saved context's]
    #[arg(long, value_name = "DIR", value_parser = file())]
    dir: Option<PathBuf>,
    /// The port that devices dial [default: the saved context's, or 8443]
    #[arg(long)]
    port: Option<u16>,
    /// Of the gateway's Service
    #[arg(long, value_name = "TYPE", default_value = "LoadBalancer", value_parser = ["LoadBalancer", "NodePort", "ClusterIP"])]
    service_type: String,
    /// Give the web page and discovery a Service too, which asks for this token
    #[arg(long, value_name = "FILE", value_parser = file())]
    http_token_file: Option<PathBuf>,
    /// An image whose entrypoint is fleetctl
    #[arg(long, value_parser = parse_image, default_value = FLEETCTL_IMAGE)]
    image: String,
    #[command(flatten)]
    pod: PlacementArgs,
}

#[derive(Debug, clap::Args)]
struct PlacementArgs {
    /// Where it runs [default: whichever kubectl uses, and for the controller fleet-system]
    #[arg(short, long, value_parser = namespace)]
    namespace: Option<String>,
    #[arg(long, value_name = "POLICY", default_value = "IfNotPresent", value_parser = ["IfNotPresent", "Always", "Never"])]
    pull_policy: String,
    /// Its RUST_LOG
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    log_level: String,
    /// A taint that the Pod tolerates, or * for all. May be repeated
    #[arg(long, value_name = "KEY[=VALUE][:EFFECT]", value_parser = parse_toleration)]
    toleration: Vec<Value>,
}

impl PlacementArgs {
    fn with(self, image: String) -> Placement {
        let Self { namespace, pull_policy, log_level, toleration } = self;
        Placement { namespace, image, pull_policy, log_level, tolerations: toleration }
    }
}

fn parse_secret_name(given: &str) -> Result<String, &'static str> {
    given.split('.').try_for_each(|part| namespace(part).map(drop)).map(|()| given.into())
}

fn parse_image(given: &str) -> Result<String, String> {
    given.parse::<ImageRef>().map(|_| given.to_owned())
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
            return Err(text::not_one_of(effect, &EFFECTS));
        }
        Some(effect) => toleration["effect"] = effect.into(),
        None => {}
    }
    Ok(toleration)
}

pub(crate) async fn run(flags: &ConnectionFlags, command: Command) -> Result<()> {
    let objects = match command {
        Command::Pod(args) => pod(flags, args)?,
        Command::Tunnel(args) => tunnel_alone(args)?,
        Command::Crds => return output::print(kubernetes::controller::CRDS.trim_end()),
        Command::Controller(args) => controller(flags, args)?,
        Command::Hub(args) => hub(flags, args)?,
        Command::CloudInit(args) => return first_boot(flags, *args).await,
    };
    let documents: Result<Vec<String>, _> = objects.iter().map(serde_saphyr::to_string).collect();
    output::print(documents?.join("---\n").trim_end_matches('\n'))
}

async fn first_boot(flags: &ConnectionFlags, args: CloudInitArgs) -> Result<()> {
    let context = flags.context()?;
    let read_token = |path: &Path| text::read(path)?.parse().map_err(Error::msg);
    let token =
        args.join_token_file.map(|path| read_token(&path).context(path.display().to_string()));
    let request = CloudInitRequest {
        id: args.device_id,
        device: args.device.options(&context)?,
        packages: args.packages.find()?,
        token: token.transpose()?,
        package_url: args.package_url,
    };
    let data = ops::provision::device::cloud_init(&context, request, notices::PRINT).await?;
    output::print(format_args!(
        "#cloud-config\n{}",
        serde_saphyr::to_string(&data)?.trim_end_matches('\n')
    ))
}

fn pod(flags: &ConnectionFlags, args: PodArgs) -> Result<Vec<Value>> {
    let urls = NatsUrl::parse_list(args.nats_url.expose())
        .map_err(|cause| anyhow!("--nats-url: {cause}"))?;
    let target = flags.target_at(urls)?;
    let config = Config {
        fleet: target.fleet,
        root_keys: args.trust_root,
        labels: args.label.into_iter().collect(),
        ..Config::new(args.device_id, target.nats)
    };
    Ok(ops::provision::pod::agent(config, &args.pod.with(args.image), notices::PRINT)?)
}

fn tunnel_alone(args: TunnelArgs) -> Result<Vec<Value>> {
    let access =
        Access { url: args.url, identity: args.identity.unwrap_or_default(), ca: args.ca_crt };
    let settings = Tunnel {
        access,
        ping_interval: PING_INTERVAL,
        metered: false,
        targets: args.target.into_iter().collect(),
    };
    Ok(ops::provision::pod::tunnel(
        args.device_id,
        &settings,
        args.existing_secret.as_deref(),
        &args.pod.with(args.image),
    )?)
}

/// Like a Pod, it never gets the saved context's login, which may be an administrator's.
fn controller(flags: &ConnectionFlags, mut args: ControllerArgs) -> Result<Vec<Value>> {
    let home = args.pod.namespace.get_or_insert(CONTROLLER_NAMESPACE.into()).clone();
    let folder = args.shared.dir.as_deref();
    let login =
        (folder.is_some() || flags.names_server()).then(|| login(flags, folder)).transpose()?;
    if login.is_some() {
        output::note(
            "note: the Secret holds a login that can change the whole fleet; keep this out of git",
        );
    } else {
        output::note(format_args!(
            "note: without --dir there is no Secret; make it from a folder of `fleetctl operator add`, by `kubectl create secret generic {} -n {home} --from-file FOLDER`",
            kubernetes::controller::NAME
        ));
    }
    let installation = kubernetes::controller::Installation {
        login,
        served: (!args.all_namespaces).then(|| args.watch.unwrap_or(home.clone())),
        home,
        flags: args.shared.to_flags(),
    };
    Ok(kubernetes::controller::objects(installation, &args.pod.with(args.image))?)
}

fn hub(flags: &ConnectionFlags, args: HubArgs) -> Result<Vec<Value>> {
    let saved = flags.saved()?.filter(|saved| args.dir.is_none() || saved.authority == args.dir);
    let (folder, gateway) = saved.map(|saved| (saved.authority, saved.gateway)).unwrap_or_default();
    let folder =
        args.dir.or(folder).context("pass --dir with the folder that `fleetctl init` made")?;
    let installation = kubernetes::hub::Installation {
        folder: &folder,
        port: args.port.or(gateway.map(|access| access.url.0.port)).unwrap_or(8443),
        service_type: &args.service_type,
        http_token: args.http_token_file.as_deref(),
    };
    let objects = kubernetes::hub::objects(&installation, &args.pod.with(args.image))?;
    output::note("note: the Secret holds the keys that enrol devices; keep this out of git");
    Ok(objects)
}
