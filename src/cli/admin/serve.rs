//! `fleetctl serve`.

use crate::cli::flags::connection::ConnectionFlags;
use crate::cli::flags::words;
use crate::config::tunnel::parse_ping_interval;
use crate::control::identity::init::hub_target;
use crate::hub::{self, Forward, GateSettings, Hub, MoreSettings, Settings, WebSettings};
use crate::net::address::HostPort;
use crate::net::http::ListenAddr;
use crate::sys::signals::{Signal, Signals};
use crate::sys::{logging, text};
use anyhow::{Context, Result};
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Take devices' tunnels and operators here, such as :8443 for all interfaces
    #[arg(long, value_name = "ADDR", required_unless_present = "http")]
    gateway: Option<ListenAddr>,
    /// Serve the web page, and discovery for Traefik and Prometheus, here. Beyond loopback it needs a token
    #[arg(long, value_name = "ADDR", value_parser = words::local_address, num_args = 0..=1, default_missing_value = "4646")]
    http: Option<ListenAddr>,
    /// Holds the token that --http asks for; or set FLEETCTL_HTTP_TOKEN
    #[arg(long, value_name = "FILE", requires = "http")]
    http_token_file: Option<PathBuf>,
    /// The address of this machine at which proxies reach services through the tunnel, with no login
    #[arg(long, value_name = "IP", default_value = "127.0.0.1", value_parser = parse_service_host, requires_all = ["http", "gateway"])]
    service_addr: IpAddr,
    /// The folder with gateway.pem, ca.pem and, for enrolling and renewing, more [default: the saved context's]
    #[arg(long, value_name = "DIR")]
    dir: Option<PathBuf>,
    /// Where to keep the revocations and the OIDC provider's keys that it has seen [default: that folder]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// A listener that leads to a device's target, with no login. May be repeated
    #[arg(long, value_name = "ADDR=ID/TARGET", value_parser = parse_forward, requires = "gateway")]
    forward: Vec<Forward>,
    /// The gateway of another hub of this fleet, or a name for all of them. May be repeated
    #[arg(long, value_name = "HOST:PORT", requires = "gateway")]
    peer_hub: Vec<HostPort>,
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
    Ok(Forward {
        listen: words::local_address(listen)?,
        device: device.parse()?,
        target: target.parse()?,
    })
}

fn parse_service_host(given: &str) -> Result<IpAddr, &'static str> {
    given
        .parse()
        .ok()
        .filter(|ip: &IpAddr| !ip.is_unspecified())
        .ok_or("give one IP address, since proxies are told to dial it")
}

impl Args {
    fn gate(&self, flags: &ConnectionFlags, listen: ListenAddr) -> Result<GateSettings> {
        let folder = match &self.dir {
            Some(folder) => folder.clone(),
            None => flags
                .saved()?
                .and_then(|saved| saved.authority)
                .context("pass --dir with the folder that `fleetctl init` made")?,
        };
        let state = self.state_dir.clone().unwrap_or(folder.clone());
        let ping_interval = self.ping_interval.unwrap_or(hub::PING_INTERVAL);
        Ok(GateSettings { listen, folder, state, forwards: self.forward.clone(), ping_interval })
    }

    fn web(&self, flags: &ConnectionFlags, listen: ListenAddr) -> Result<WebSettings> {
        let token = match &self.http_token_file {
            Some(path) => Some(text::read(path).with_context(|| path.display().to_string())?),
            None => std::env::var("FLEETCTL_HTTP_TOKEN").ok(),
        };
        let own = self.dir.as_deref().map(hub_target).transpose()?.flatten();
        let target = own.map_or_else(|| flags.target(), Ok);
        Ok(WebSettings {
            listen,
            token: token.map(|token| token.trim().to_owned().into()),
            target,
            service_host: self.service_addr,
        })
    }
}

pub(crate) async fn run(flags: &ConnectionFlags, args: Args) -> Result<()> {
    let settings = Settings {
        gate: args.gateway.map(|listen| args.gate(flags, listen)).transpose()?,
        web: args.http.map(|listen| args.web(flags, listen)).transpose()?,
        health: args.debug_addr,
    };
    let mut signals = Signals::catch()?;
    logging::init(args.log_format);
    let more = MoreSettings { token_file: args.http_token_file, peer_hubs: args.peer_hub };
    let hub = Hub::start_with(settings, more).await?;
    let _ = sd_notify::notify(&[sd_notify::NotifyState::Ready]);
    // The hub reloads its files by itself, so SIGHUP has nothing to do.
    while signals.next().await != Signal::Stop {}
    tokio::select! {
        () = hub.stop() => {}
        _ = signals.next() => {}
    }
    Ok(())
}
