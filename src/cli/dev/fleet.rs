//! The demo's servers and agents, set up as `fleetctl init` and `device add` would for a real fleet.

use super::process::Processes;
use crate::config::TomlWriter;
use crate::control::context::Context as Saved;
use crate::control::identity::init::{self, Layout};
use crate::control::provision::bundle::{self, CONFIG, DeviceOptions, File};
use crate::control::provision::issue;
use crate::control::store::bucket::Bucket;
use crate::control::store::connection::Connection;
use crate::net::address::HostPort;
use crate::protocol::names::FleetName;
use crate::protocol::permission::Permission;
use crate::sys::secret::Secrets;
use crate::tunnel::operator::Operator;
use anyhow::{Context, Error, Result};
use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;
use std::time::Duration;
use tokio::time::sleep;

const POLL: Duration = Duration::from_millis(20);

pub(super) fn free_address() -> Result<HostPort> {
    let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port();
    Ok(HostPort { host: Ipv4Addr::LOCALHOST.to_string(), port })
}

pub(super) async fn start_servers(
    fleet: &FleetName,
    keys: &Path,
    page: &HostPort,
    processes: &mut Processes,
) -> Result<Saved> {
    let hub = free_address()?;
    let nats = free_address()?;
    let layout = Layout {
        fleet: fleet.clone(),
        hosts: vec![hub.host.clone()],
        gateway_port: hub.port,
        nodes: vec![nats],
        server_home: keys.into(),
    };
    init::init(keys, &layout, false)?;
    let context = layout.context(keys)?;
    let config = keys.join(layout.server_configs().collect::<String>());
    processes.start("nats-server", "nats-server", &["-c", &config.to_string_lossy()])?;
    let mut fleet = loop {
        processes.check()?;
        match Connection::connect(&context.target).await {
            Ok(fleet) => break fleet,
            Err(_) => sleep(POLL).await,
        }
    };
    fleet.create_streams().await?;
    processes.start(
        "hub",
        "fleetctl",
        &[
            "serve",
            "--gateway",
            &hub.to_string(),
            "--http",
            &page.to_string(),
            "--dir",
            &keys.to_string_lossy(),
        ],
    )?;
    while hub.connect().await.is_err() {
        processes.check()?;
        sleep(POLL).await;
    }
    Ok(context)
}

pub(super) async fn start_agent(
    number: u8,
    context: &Saved,
    bucket: &Bucket,
    socket: Option<&Path>,
    folder: &Path,
    processes: &mut Processes,
) -> Result<()> {
    let id = format!("demo-{number}");
    let health = free_address()?;
    let places = [("paris", "edge"), ("paris", "lab"), ("oslo", "edge")];
    let (site, tier) = places[usize::from(number - 1) % places.len()];
    let options = DeviceOptions {
        labels: [("site".into(), site.into()), ("tier".into(), tier.into())].into(),
        allow: vec![Permission::TunnelServices, Permission::Exec],
        // Its own health endpoint is a target that every machine can offer.
        targets: [("health".parse().map_err(Error::msg)?, health.clone())].into(),
        ..DeviceOptions::default()
    };
    let mut more = TomlWriter::new(Secrets::Hidden);
    more.section("agent");
    more.text("heartbeat_interval", "5s");
    more.text("state_dir", "state");
    more.text("advertise_address", Ipv4Addr::LOCALHOST);
    more.boolean("runtime_enabled", socket.is_some());
    more.section("health");
    more.text("listen", health);
    more.section("runtime");
    if let Some(socket) = socket {
        more.path("socket", socket);
    }
    let (mut bundle, _) =
        issue::device(context, Some(bucket), &id.parse().map_err(Error::msg)?, &options).await?;
    bundle.files.push(File::private("config.d/demo.toml", more.finish()));
    bundle::put(&bundle.files, &folder.join(&id))?;
    processes.start(&id, "fleet-agent", &["--config", &format!("{id}/{CONFIG}")])
}

pub(super) async fn wait_for_tunnels(context: &Saved, devices: usize) -> Result<()> {
    let operator = Operator::new(context.gateway.clone().context("the demo has no gateway")?);
    while operator.tunnels().await?.len() < devices {
        sleep(POLL).await;
    }
    Ok(())
}
