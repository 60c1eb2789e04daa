//! `fleetctl serve`.

use super::connection::Flags;
use super::tunnels::parse_local;
use crate::config::tunnel::parse_ping_interval;
use crate::hub::{self, Forward, Hub, Settings};
use crate::net::http::ListenAddr;
use crate::sys::logging;
use crate::sys::signals::{Signal, Signals};
use anyhow::{Context, Result};
use std::path::PathBuf;
use std::time::Duration;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Take devices' tunnels and operators here, such as :8443 for all interfaces
    #[arg(long, value_name = "ADDR")]
    gateway: ListenAddr,
    /// The folder with gateway.pem, ca.pem and, for enrolling and renewing, more [default: the saved context's]
    #[arg(long, value_name = "DIR")]
    dir: Option<PathBuf>,
    /// Where to keep the revocations that it has seen [default: that folder]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// A listener that leads to a device's target, with no login. May be repeated
    #[arg(long, value_name = "ADDR=ID/TARGET", value_parser = parse_forward)]
    forward: Vec<Forward>,
    /// Serve /healthz, /readyz and /metrics here
    #[arg(long, value_name = "ADDR")]
    debug_addr: Option<ListenAddr>,
    /// Ping after this much silence, and drop the tunnel after as much again [default: 45s]
    #[arg(long, value_name = "DURATION", value_parser = parse_ping_interval)]
    ping_interval: Option<Duration>,
    /// How log lines look
    #[arg(long, value_name = "FORMAT", default_value = "auto")]
    log_format: logging::Format,
}

fn parse_forward(given: &str) -> Result<Forward, String> {
    let parts =
        given.split_once('=').and_then(|(listen, rest)| Some((listen, rest.split_once('/')?)));
    let (listen, (device, target)) = parts.ok_or("write it like 127.0.0.1:2222=till-07/ssh")?;
    Ok(Forward { listen: parse_local(listen)?, device: device.parse()?, target: target.parse()? })
}

pub async fn run(flags: &Flags, args: Args) -> Result<()> {
    let folder = match args.dir {
        Some(folder) => folder,
        None => flags
            .saved()?
            .and_then(|saved| saved.authority)
            .context("pass --dir with the folder that `fleetctl init` made")?,
    };
    let mut signals = Signals::catch()?;
    logging::init(args.log_format);
    let ping_interval = args.ping_interval.unwrap_or(hub::PING_INTERVAL);
    let hub = Hub::start(Settings {
        gateway: args.gateway,
        state: args.state_dir.unwrap_or(folder.clone()),
        folder,
        forwards: args.forward,
        health: args.debug_addr,
        ping_interval,
    })
    .await?;
    let _ = sd_notify::notify(&[sd_notify::NotifyState::Ready]);
    // Its files are followed anyway, so a hangup asks for nothing.
    while signals.next().await != Signal::Stop {}
    tokio::select! {
        () = hub.stop() => {}
        _ = signals.next() => {}
    }
    Ok(())
}
