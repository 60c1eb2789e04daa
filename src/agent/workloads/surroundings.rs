//! Looks at the host for all workers: when the kernel says that it has changed, and when one asks.

use super::Shared;
use crate::agent::runtime::Runtime;
use crate::agent::runtime::facts::{HostFacts, Needs};
use crate::net::backoff::jitter;
use crate::protocol::names::DeploymentName;
use std::convert::Infallible;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::{Mutex, watch};
use tokio::time::{Instant, sleep, timeout};
use vecmap::{VecMap, VecSet};

/// Changes come in bursts, and half of a firewall's reload would look like a fault.
const SETTLE: Duration = Duration::from_secs(1);
/// For what rings no alarm: the legacy iptables, or a file that is mounted over.
const BACKSTOP: Duration = Duration::from_mins(1);
const LOOKUP: Duration = Duration::from_secs(5);

/// The host as it was at one time.
#[derive(Debug, PartialEq)]
pub(super) struct Sight {
    pub facts: HostFacts,
    pub needs: Needs,
    /// When the look began.
    pub at: Instant,
}

#[derive(Default)]
pub(super) struct Surroundings {
    needs: watch::Sender<VecMap<DeploymentName, Needs>>,
    pub sight: watch::Sender<Option<Arc<Sight>>>,
    /// Where the fleet's servers were found to be. Locked during a look.
    servers: Mutex<VecSet<Ipv4Addr>>,
}

impl Surroundings {
    pub(super) fn need(&self, name: &DeploymentName, needs: Option<Needs>) {
        self.needs.send_if_modified(|all| match needs {
            Some(needs) => all.insert(name.clone(), needs.clone()) != Some(needs),
            None => all.remove(name).is_some(),
        });
    }
}

impl<R: Runtime> Shared<R> {
    fn server_names(&self) -> Vec<String> {
        let config = self.config.borrow();
        let gateway = config.tunnel.iter().map(|tunnel| tunnel.access.url.0.host.clone());
        config.nats.urls.iter().map(|url| url.place().host).chain(gateway).collect()
    }

    /// Afterwards the sight is newer than this call.
    pub(super) async fn look(&self) {
        let (asked, own) = (Instant::now(), &self.surroundings);
        let servers = own.servers.lock().await;
        if own.sight.borrow().as_ref().is_some_and(|sight| sight.at > asked) {
            return;
        }
        let mut needs = Needs { servers: servers.clone(), ..Needs::default() };
        needs
            .servers
            .extend(self.server_names().iter().filter_map(|name| name.parse::<Ipv4Addr>().ok()));
        for one in own.needs.borrow().values() {
            needs.devices.extend(one.devices.iter().cloned());
            needs.servers.extend(one.servers.iter().copied());
            needs.controllers |= one.controllers;
            needs.firewall |= one.firewall;
        }
        let at = Instant::now();
        let facts = self.runtime.look(&needs).await;
        own.sight.send_replace(Some(Arc::new(Sight { facts, needs, at })));
    }

    /// A bridge may be what keeps the device from them.
    async fn find_servers(&self) {
        for name in self.server_names() {
            let found = timeout(LOOKUP, tokio::net::lookup_host((name, 0))).await;
            for address in found.into_iter().flatten().flatten() {
                if let IpAddr::V4(address) = address.ip()
                    && address.is_private()
                {
                    self.surroundings.servers.lock().await.insert(address);
                }
            }
        }
    }

    pub(super) async fn follow_host(&self) -> Infallible {
        let mut needs = self.surroundings.needs.subscribe();
        loop {
            let _ = needs.wait_for(|all| !all.is_empty()).await;
            tokio::select! {
                () = self.runtime.host_changed() => sleep(SETTLE).await,
                _ = needs.changed() => sleep(SETTLE).await,
                () = sleep(jitter(BACKSTOP)) => {
                    if self.status.state().server.is_none() {
                        self.find_servers().await;
                    }
                }
            }
            self.look().await;
        }
    }
}
