//! The demo's gateway, and a tunnel for each of its devices.

use super::process::Processes;
use crate::config::Config;
use crate::config::tunnel::{Access, PING_INTERVAL, Tunnel};
use crate::control::authority::{Authority, OPERATOR};
use crate::control::bundle::IDENTITY;
use crate::control::context::Context as Saved;
use crate::net::address::HostPort;
use crate::protocol::permission::Permission;
use crate::sys::atomic;
use crate::tunnel::gateway::Role;
use crate::tunnel::operator::Operator;
use anyhow::{Context, Error, Result};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::Path;
use std::time::Duration;

fn free_address() -> Result<SocketAddr> {
    Ok(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?)
}

pub async fn start_gateway(keys: &Path, processes: &mut Processes) -> Result<Access> {
    Authority::init(keys, &[Ipv4Addr::LOCALHOST.to_string()])?;
    let address = free_address()?.to_string();
    processes.start(
        "gateway",
        "fleetctl",
        &["serve", "--gateway", &address, "--dir", &keys.to_string_lossy()],
    )?;
    while tokio::net::TcpStream::connect(&address).await.is_err() {
        processes.check()?;
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    Ok(Access {
        url: address.parse().map_err(Error::msg)?,
        identity: keys.join(OPERATOR),
        ca: None,
    })
}

/// The agent's own health endpoint is a target that every machine can offer.
pub fn equip(config: &mut Config, context: &Saved, home: &Path) -> Result<()> {
    let (gateway, keys) = context
        .gateway
        .as_ref()
        .zip(context.authority.as_ref())
        .context("the demo has no gateway")?;
    let (identity, health) = (home.join(IDENTITY), free_address()?);
    atomic::write(
        &identity,
        Authority::open(keys)?.issue(Role::Device, &config.device_id)?.as_bytes(),
        atomic::PRIVATE,
    )?;
    let target = (
        "health".parse().map_err(Error::msg)?,
        HostPort { host: health.ip().to_string(), port: health.port() },
    );
    config.tunnel = Some(Tunnel {
        access: Access { identity, ..gateway.clone() },
        ping_interval: PING_INTERVAL,
        targets: [target].into(),
    });
    config.health_listen = Some(health.into());
    config.allow.insert(Permission::TunnelServices);
    Ok(())
}

pub async fn wait_for(context: &Saved, devices: usize) -> Result<()> {
    let operator = Operator::new(context.gateway.clone().context("the demo has no gateway")?);
    while operator.tunnels().await?.len() < devices {
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    Ok(())
}
