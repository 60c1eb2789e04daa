//! `fleetctl init`.

use crate::cli::flags::connection::{ConnectionFlags, file};
use crate::cli::ui::output;
use crate::control::context::Contexts;
use crate::control::identity::init::OFFLINE;
use crate::control::identity::server::{Addition, ROUTE_OFFSET};
use crate::control::ops;
use crate::control::ops::provision::init::{InitRequest, Initialised};
use crate::control::store::target::Target;
use crate::net::address::HostPort;
use crate::protocol::names::ContextName;
use anyhow::{Context as _, Result, bail, ensure};
use std::path::{Path, PathBuf};

const NODES: u16 = 3;
const NATS_PORT: u16 = 4222;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A folder for the fleet's keys. Nothing in it is ever overwritten. Given again, its NATS gets today's settings
    #[arg(value_name = "DIR", value_parser = file())]
    folder: PathBuf,
    /// The name or address by which devices reach the hub and NATS. Repeat it for further ones
    #[arg(long, value_name = "NAME", required = true, value_parser = parse_host)]
    host: Vec<String>,
    /// The port on which they reach the hub [default: 8443]
    #[arg(long, value_name = "PORT", value_parser = clap::value_parser!(u16).range(1..))]
    gateway_port: Option<u16>,
    /// The port on which they reach NATS [default: 4222]
    #[arg(long, value_name = "PORT", value_parser = clap::value_parser!(u16).range(1..))]
    nats_port: Option<u16>,
    /// Configure three NATS nodes: on these hosts, or on the three of --host, or to try it out all on the one
    #[arg(long, value_name = "A,B,C", num_args = 0..=1, value_delimiter = ',', value_parser = parse_host)]
    cluster: Option<Vec<String>>,
    /// Where NATS will have its files, if you copy them elsewhere [default: DIR]
    #[arg(long, value_name = "DIR", value_parser = file())]
    nats_dir: Option<PathBuf>,
    /// The saved context's name [default: the folder's]
    #[arg(long)]
    name: Option<ContextName>,
}

fn parse_host(given: &str) -> Result<String, String> {
    let bare = given.trim_matches(['[', ']']);
    let valid = rustls::pki_types::ServerName::try_from(bare).is_ok();
    valid
        .then(|| bare.to_ascii_lowercase())
        .ok_or("give a DNS name or an IP address, with no scheme or port".into())
}

impl Args {
    fn says_where_nats_is(&self) -> bool {
        self.nats_port.is_some() || self.cluster.is_some() || self.nats_dir.is_some()
    }

    fn nodes(&self) -> Result<Vec<HostPort>> {
        let port = self.nats_port.unwrap_or(NATS_PORT);
        let at = |host: &String, port| HostPort { host: host.clone(), port };
        let Some(named) = &self.cluster else { return Ok(vec![at(&self.host[0], port)]) };
        ensure!(
            port.checked_add(ROUTE_OFFSET + NODES).is_some(),
            "a cluster's nodes also use the port {ROUTE_OFFSET} above --nats-port; choose a lower one"
        );
        match &(if named.is_empty() { &self.host } else { named })[..] {
            [one] => Ok((port..port + NODES).map(|port| at(one, port)).collect()),
            three @ [a, b, c] if a != b && b != c && a != c => {
                Ok(three.iter().map(|host| at(host, port)).collect())
            }
            _ => bail!("a cluster has three different hosts; write --cluster A,B,C"),
        }
    }
}

pub(crate) async fn run(flags: &ConnectionFlags, args: Args) -> Result<()> {
    let folder = &args.folder;
    let own_name = folder
        .canonicalize()
        .unwrap_or(folder.clone())
        .file_name()
        .and_then(|name| name.to_str()?.parse().ok());
    let name = args
        .name
        .clone()
        .or(own_name)
        .context("the folder's name can't name a context; pass --name")?;
    let nodes = args.nodes()?;
    let given =
        flags.fresh_target(format!("nats://{}", nodes[0]).parse().map_err(anyhow::Error::msg)?)?;
    // A server or a login, given now or before, means that the fleet has a NATS of its own.
    let own_nats = |saved: Option<&Target>| match saved {
        _ if args.says_where_nats_is() => Ok(None),
        Some(saved) if !flags.names_server() => flags.over(saved.clone()).map(Some),
        _ => Ok((flags.names_server() || flags.names_login()?).then_some(given)),
    };
    let request = InitRequest {
        folder: folder.clone(),
        name: name.clone(),
        fleet: flags.fleet(),
        hosts: args.host.clone(),
        gateway_port: args.gateway_port,
        nodes,
        are_nodes_given: args.nats_port.is_some() || args.cluster.is_some(),
        server_home: args.nats_dir.clone().unwrap_or(folder.clone()),
    };
    if args.host[0].ends_with(".local") {
        output::note(
            "warning: the agent asks DNS and /etc/hosts but not mDNS, so it may not find a .local name; an IP address works",
        );
    }
    let Initialised { made, server_configs, gateway_port, outdated, existing } =
        ops::provision::init::init(&Contexts::locate()?, request, own_nats)?;
    let servers: String = server_configs
        .iter()
        .map(|file| format!("  nats-server -c {}\n", file.display()))
        .collect();
    let made = match made.len() {
        0 => "nothing new".into(),
        1..=4 => made.join(", "),
        count => format!("{count} files of keys and configs"),
    };
    output::print(format_args!(
        "{}: made {made}
context {name} saved and in use

Keep the folder safe. Only adding and revoking operators and signing keys needs {OFFLINE}/, so move that off this machine. Next:

{servers}  fleetctl serve --gateway :{gateway_port}
  fleetctl install USER@HOST    # or: fleetctl device add ID --out DIR",
        folder.display(),
    ))?;
    for (file, Addition { purpose, place, lines, .. }) in outdated {
        output::print(format_args!(
            "So that {purpose}, put these lines {place} of {}, and restart NATS:\n{lines}",
            file.display()
        ))?;
    }
    match existing {
        Some(target) => renew(&target, folder).await,
        None => Ok(()),
    }
}

async fn renew(target: &Target, folder: &Path) -> Result<()> {
    let renewed = match ops::provision::init::renew(target, folder).await {
        // The folder is whole all the same, and the server may never have been started.
        Err(error) if error.store_error().is_some() => {
            output::note(format_args!(
                "note: NATS was not brought up to date, so run this again once it can be: {error}"
            ));
            return Ok(());
        }
        renewed => renewed?,
    };
    renewed.warning.iter().for_each(|words| output::note(format_args!("warning: {words}")));
    let rights =
        renewed.accounts.iter().map(|account| format!("new rights for {}", account.name()));
    let limit = renewed.had_limit.then(|| "room for all its devices".into());
    match Vec::from_iter(rights.chain(limit)).join(", ") {
        none if none.is_empty() => {
            output::print("The running NATS has today's rights and streams already.")
        }
        news => output::print(format_args!("The running NATS got {news}.")),
    }
}
