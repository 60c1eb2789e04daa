//! The tunnel alone, under the arguments of Altinity's cloud-connect: no config file and no NATS.

use super::{Failure, notify};
use crate::agent::{Status, health, tunnel};
use crate::config::tunnel as settings;
use crate::config::tunnel::{Access, Tunnel};
use crate::net::address::{HostPort, HttpsUrl};
use crate::net::http::ListenAddr;
use crate::protocol::names::PortName;
use crate::sys::gather::Gather;
use crate::sys::pages;
use crate::sys::signals::{Signal, Signals};
use crate::sys::task::Task;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

const PULSE: Duration = Duration::from_secs(30);

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "The tunnel alone, without a config file or NATS")]
#[group(id = "alone", multiple = true, requires = "url", conflicts_with = "config")]
pub(super) struct Args {
    /// The gateway, such as https://hub.example.com:8443
    #[arg(short, long)]
    url: Option<HttpsUrl>,
    /// The device's certificate and key, and perhaps the CA [default: /etc/cloud-connect/cloud-connect.pem]
    #[arg(short, long, value_name = "PEM", alias = "input")]
    identity: Option<PathBuf>,
    /// Trust only this authority, rather than the PEM's or the system's
    #[arg(long, value_name = "FILE")]
    ca_crt: Option<PathBuf>,
    /// A port that operators may reach. May be repeated
    #[arg(long, value_name = "NAME=HOST:PORT", value_parser = settings::parse_target)]
    target: Vec<(PortName, HostPort)>,
    /// Ping after this much silence, and redial after as much again [default: 30s]
    #[arg(long, value_name = "DURATION", value_parser = settings::parse_ping_interval)]
    ping_interval: Option<Duration>,
}

impl Args {
    pub(super) fn tunnel(&self) -> Option<Tunnel> {
        let identity =
            self.identity.clone().unwrap_or("/etc/cloud-connect/cloud-connect.pem".into());
        Some(Tunnel {
            access: Access { url: self.url.clone()?, identity, ca: self.ca_crt.clone() },
            ping_interval: self.ping_interval.unwrap_or(settings::PING_INTERVAL),
            metered: false,
            targets: self.target.iter().cloned().gather(),
        })
    }
}

pub(super) async fn until_stopped(
    settings: Tunnel,
    debug_addr: Option<ListenAddr>,
) -> Result<ExitCode, Failure> {
    let (mut signals, status) = (Signals::catch()?, Status::default());
    status.do_without_nats();
    status.set_tunnel(Some(false));
    let _systemd = notify::start(status.clone());
    let _shedding = Task::spawn(pages::keep_shedding());
    let _health = debug_addr.map(|address| Task::spawn(health::serve(address, status.clone())));
    let ((stopping, stop), (_targets, targets)) =
        (watch::channel(false), watch::channel(tunnel::own_targets(&settings)));
    let supervising = async {
        loop {
            let due = Instant::now() + PULSE;
            status.pulse(due);
            status.judge_expiries();
            tokio::select! {
                () = sleep_until(due) => {}
                signal = signals.next() => if signal == Signal::Stop {
                    notify::stopping();
                    // The second time, visitors are not waited for.
                    if stopping.send_replace(true) {
                        return;
                    }
                }
            }
        }
    };
    tokio::select! {
        () = tunnel::run(&settings, None, targets, &status, stop) => {}
        () = supervising => {}
    }
    Ok(ExitCode::SUCCESS)
}
