//! The device's side. An [`Agent`] is a plain value with no globals, so a process can run many;
//! `daemon` wraps one in a process.

pub mod daemon;
mod health;
mod heartbeat;
pub mod host;
mod link;
mod status;

pub use status::Status;

use crate::config::Config;
use crate::protocol::event::Level;
use host::Host;
use std::sync::Arc;
use tokio::sync::watch;

/// The config in force. The device id, fleet, state folder and runtime must stay as they were
/// when the agent started; everything else applies as it changes.
pub type LiveConfig = watch::Receiver<Arc<Config>>;

pub struct Agent<H> {
    pub config: LiveConfig,
    pub host: H,
    pub status: Status,
}

impl<H: Host> Agent<H> {
    /// Works until `stop` resolves, then says goodbye.
    pub async fn run(self, stop: impl Future<Output = ()>) {
        let Self { config, host, status } = self;
        let version = env!("CARGO_PKG_VERSION");
        status.event(Level::Info, "agent-started", format!("fleet-agent {version} started"));
        let (online, connection) = watch::channel(None);
        let heartbeat = heartbeat::Heartbeat::new(config.clone(), host, status.clone(), connection);
        tokio::select! {
            never = link::keep_up(config, status, online) => match never {},
            () = heartbeat.run(stop) => {}
        }
    }
}
