//! The tunnel as a part of the agent: its settings and targets go in, and conditions come out.

use super::{LiveConfig, Status};
use crate::config::tunnel::{Keys, Tunnel};
use crate::net::certificate::{self, Attribute};
use crate::protocol::condition::Code;
use crate::protocol::event::Level;
use crate::protocol::names::DeviceId;
use crate::protocol::permission::Permission;
use crate::sys::gather::Gather;
use crate::tunnel::device::{Client, News, Target, Targets};
use crate::tunnel::dial::{DialError, Fault};
use tokio::sync::watch;

const CODES: [Code; 4] = [
    Code::TunnelIdentityUnreadable,
    Code::TunnelUnreachable,
    Code::TunnelTlsFailed,
    Code::TunnelRejected,
];

fn code_of(fault: Fault) -> Code {
    match fault {
        Fault::Files => Code::TunnelIdentityUnreadable,
        Fault::Unreachable | Fault::Dropped => Code::TunnelUnreachable,
        Fault::Tls | Fault::Expired => Code::TunnelTlsFailed,
        Fault::Rejected => Code::TunnelRejected,
    }
}

pub(super) fn own_targets(tunnel: &Tunnel) -> Targets {
    Targets(
        tunnel
            .targets
            .iter()
            .map(|(name, place)| (name.to_string(), Target::Host(place.clone())))
            .gather(),
    )
}

/// The name that the gateway knows a certificate's holder by.
pub(super) fn name(keys: &Keys) -> String {
    certificate::subject(&keys.certificate, Attribute::CommonName).concat()
}

fn report(status: &Status, error: Option<&DialError>) {
    for code in CODES {
        status
            .set(code, error.filter(|error| code_of(error.fault) == code).map(ToString::to_string));
    }
}

/// Runs until `stop` is true and the visitors have finished.
pub(super) async fn run(
    tunnel: &Tunnel,
    id: Option<&DeviceId>,
    targets: watch::Receiver<Targets>,
    status: &Status,
    stop: watch::Receiver<bool>,
) {
    crate::sys::limits::allow_many_files();
    let (access, meters) = (tunnel.access.clone(), status.counters().tunnel.clone());
    let tell = |news: News<'_>| match news {
        News::Keys(keys) => status.set_expiries(&[
            ("device", certificate::not_after(&keys.certificate)),
            ("gateway-ca", keys.authority_expires),
        ]),
        News::Up(keys, expires) => {
            let name = name(keys);
            tracing::info!("tunnel to {} up, as {name}", tunnel.access.url);
            if let Some(id) = id.filter(|id| id.as_str() != name) {
                let message = format!(
                    "the gateway knows this device as {name}, not {id}; issue it a certificate of its own"
                );
                status.event(Level::Warning, "tunnel-misnamed", message);
            }
            status.set_expiries(&[("gateway", expires)]);
            report(status, None);
            status.set_tunnel(Some(true));
        }
        News::Down(error) => {
            report(status, Some(error));
            status.set_tunnel(Some(false));
        }
    };
    status.set_tunnel(Some(false));
    let Tunnel { ping_interval, metered, .. } = *tunnel;
    Client { access, ping_interval, metered, targets, meters }.run(tell, stop).await;
}

/// Follows the config: a change of targets keeps the connection, and any other makes a new one.
pub(super) async fn keep_up(mut live: LiveConfig, status: Status, mut stop: watch::Receiver<bool>) {
    let link = |tunnel: &Option<Tunnel>| {
        tunnel.as_ref().map(|tunnel| (tunnel.access.clone(), tunnel.ping_interval, tunnel.metered))
    };
    loop {
        let config = live.borrow_and_update().clone();
        report(&status, None);
        status.set_tunnel(None);
        status.set_expiries(&["device", "gateway", "gateway-ca"].map(|name| (name, None)));
        let (offer, targets) = watch::channel(Targets::default());
        let following =
            async {
                let mut services = status.services();
                loop {
                    let now = live.borrow_and_update().clone();
                    if link(&now.tunnel) != link(&config.tunnel) {
                        return;
                    }
                    let mut targets = now.tunnel.as_ref().map(own_targets).unwrap_or_default();
                    let allowed = now.allow.contains(&Permission::TunnelServices);
                    for (deployment, ports) in services.borrow_and_update().iter() {
                        let target = |copies: &Vec<_>| {
                            if allowed { Target::Copies(copies.clone()) } else { Target::Withheld }
                        };
                        targets.0.extend(ports.iter().map(|(name, copies)| {
                            (format!("{deployment}.{name}"), target(copies))
                        }));
                    }
                    offer.send_replace(targets);
                    tokio::select! {
                        Ok(()) = live.changed() => {}
                        Ok(()) = services.changed() => {}
                    }
                }
            };
        let running = async {
            match &config.tunnel {
                Some(tunnel) => {
                    Box::pin(run(tunnel, Some(&config.device_id), targets, &status, stop.clone()))
                        .await
                }
                None => drop(stop.wait_for(|stop| *stop).await),
            }
        };
        tokio::select! {
            biased;
            () = following => {}
            () = running => return,
        }
    }
}
