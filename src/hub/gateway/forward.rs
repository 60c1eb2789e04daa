//! Listeners of the hub's, and those of them that lead to a device's target.

use crate::net::http::{self, ListenAddr};
use crate::protocol::names::{DeviceId, TargetName};
use crate::tunnel::gateway::Gateway;
use anyhow::{Context, Result};
use std::fmt::Display;
use std::sync::Arc;
use tokio::net::TcpListener;

/// A local listener that leads to a device's target.
#[derive(Debug, Clone)]
pub struct Forward {
    pub listen: ListenAddr,
    pub device: DeviceId,
    pub target: TargetName,
}

pub(crate) async fn listen(address: ListenAddr, what: impl Display) -> Result<TcpListener> {
    let listener = http::listen_for_visitors(address)
        .await
        .with_context(|| format!("can't listen on {address}"))?;
    tracing::info!("{what} on {}", listener.local_addr()?);
    Ok(listener)
}

/// Passes each visitor on through the device's tunnel.
pub(crate) async fn lead(listener: TcpListener, gateway: Arc<Gateway>, forward: Forward) {
    let forward = Arc::new(forward);
    let serve = |socket, from| {
        let gateway = gateway.clone();
        let forward = forward.clone();
        async move { gateway.forward(socket, &from, &forward.device, &forward.target).await }
    };
    http::for_each_visitor(listener, serve).await;
}
