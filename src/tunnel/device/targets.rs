//! The only places that a visitor can reach on a device.

use crate::net::address::{self, HostPort};
use crate::sys::text;
use crate::tunnel::wire::Refusal;
use futures_util::future::join_all;
use hyper::StatusCode;
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;
use tokio::net::TcpStream;

const CONNECT_DEADLINE: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Target {
    Host(HostPort),
    /// The copies of a container that are ready.
    Copies(Vec<SocketAddr>),
    /// A deployment offers it, but the device's config doesn't allow that.
    Withheld,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Targets(pub BTreeMap<String, Target>);

impl Targets {
    pub fn names(&self) -> Vec<String> {
        self.0
            .iter()
            .filter(|(_, target)| **target != Target::Withheld)
            .map(|(name, _)| name.clone())
            .collect()
    }

    pub fn find(&self, name: &str) -> Result<Target, Refusal> {
        match self.0.get(name) {
            Some(Target::Withheld) => {
                let fix = "add \"tunnel-services\" to `allow` under [agent] in its config";
                Err(Refusal::new(
                    StatusCode::FORBIDDEN,
                    format_args!("the device does not allow {name}; {fix}"),
                ))
            }
            Some(target) => Ok(target.clone()),
            None => {
                let known = match self.names().join(", ") {
                    none if none.is_empty() => {
                        "it has none; add one under [tunnel.targets] or with --target".into()
                    }
                    names => format!("it has {names}"),
                };
                Err(Refusal::new(
                    StatusCode::NOT_FOUND,
                    format_args!("the device has no target {}; {known}", text::quote(name)),
                ))
            }
        }
    }

    /// Fails unless every one takes a connection.
    pub async fn try_all(&self) -> Result<(), Refusal> {
        let tries = self
            .names()
            .into_iter()
            .map(async |name| self.find(&name)?.connect(&name).await.map(drop));
        let failures: Vec<String> = join_all(tries)
            .await
            .into_iter()
            .filter_map(|outcome| Some(outcome.err()?.reason))
            .collect();
        if failures.is_empty() {
            Ok(())
        } else {
            Err(Refusal::new(StatusCode::SERVICE_UNAVAILABLE, failures.join("; ")))
        }
    }
}

impl Target {
    pub async fn connect(mut self, name: &str) -> Result<TcpStream, Refusal> {
        let connecting = async {
            match &mut self {
                Self::Host(place) => {
                    place.connect().await.map_err(|error| format!("{place}: {error}"))
                }
                Self::Copies(addresses) if !addresses.is_empty() => {
                    fastrand::shuffle(addresses);
                    address::connect_any(addresses).await.map_err(|error| error.to_string())
                }
                _ => Err("its container is not ready".into()),
            }
        };
        match tokio::time::timeout(CONNECT_DEADLINE, connecting).await {
            Ok(Ok(socket)) => Ok(socket),
            Ok(Err(cause)) => Err(Refusal::new(
                StatusCode::BAD_GATEWAY,
                format_args!("the target {name} takes no connection ({cause})"),
            )),
            Err(_) => Err(Refusal::new(
                StatusCode::GATEWAY_TIMEOUT,
                format_args!("the target {name} does not answer"),
            )),
        }
    }
}
