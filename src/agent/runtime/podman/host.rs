//! Looks at the host that podman runs on, and keeps an alarm on each fact, so that one is read
//! again only once it may have changed.

use super::api::{Api, SLOW};
use super::routes;
use crate::agent::helper::{self, Firewall, Request, resolver};
use crate::agent::runtime::Fault;
use crate::agent::runtime::facts::{HostFacts, Needs, Route};
use crate::config::Stamp;
use crate::protocol::spec::{Port, Transport};
use crate::sys::alarm::{self, Alarm};
use crate::sys::gather::Gather;
use crate::sys::{digest, task};
use futures_util::future::select_all;
use hyper::Method;
use serde::de::DeserializeOwned;
use serde_json::Value;
use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;
use tokio::sync::{Mutex, OnceCell, watch};
use vecmap::VecSet;

const CONTROLLERS: [&str; 5] = ["memory", "cpu", "cpuset", "pids", "io"];

/// What only a reboot or a new set-up changes. podman takes long to tell it.
struct Fixed {
    storage: PathBuf,
    lacking: BTreeSet<String>,
}

/// An answer of the helper's, which holds until its alarm rings.
struct Held<T> {
    value: T,
    alarm: Option<Arc<Alarm>>,
}

#[derive(Default)]
struct Answers {
    paths: Vec<String>,
    nodes: Option<Held<Vec<VecSet<u64>>>>,
    firewall: Option<Held<Option<Firewall>>>,
    is_name_server_dead: Option<Held<bool>>,
    twinned: Option<Held<Vec<Ipv4Addr>>>,
}

#[derive(Default)]
pub(super) struct Host {
    fixed: OnceCell<Fixed>,
    answers: Mutex<Answers>,
    /// Each holds a thread.
    flushing: Mutex<()>,
    /// Those of the last look.
    alarms: watch::Sender<Vec<Arc<Alarm>>>,
}

/// Asks only if `held` may be out of date, and tells why it could not.
async fn renew<T: DeserializeOwned>(
    held: &mut Option<Held<T>>,
    request: Request,
    rootless: bool,
) -> Option<String> {
    held.take_if(|held| held.alarm.as_ref().is_none_or(|alarm| alarm.has_rung()));
    if held.is_none() {
        match helper::ask(request, rootless).await {
            Ok((value, alarm)) => *held = Some(Held { value, alarm: alarm.map(Arc::new) }),
            Err(error) => return Some(error.to_string()),
        }
    }
    None
}

/// Its alarm goes to `alarms`.
fn read<T: Clone + Default>(held: &Option<Held<T>>, alarms: &mut Vec<Arc<Alarm>>) -> T {
    alarms.extend(held.as_ref().and_then(|held| held.alarm.clone()));
    held.as_ref().map(|held| held.value.clone()).unwrap_or_default()
}

impl Host {
    async fn fixed(&self, api: &Api) -> Option<&Fixed> {
        let read = || async {
            let info = api.call(Method::GET, "info", Value::Null, SLOW).await.map_err(drop)?;
            let info: Value = serde_json::from_slice(&info).map_err(drop)?;
            let present = info["host"]["cgroupControllers"].as_array();
            let has = |name: &str| present.into_iter().flatten().any(|one| one == name);
            let lacks = |name: &&str| !(has(name) || (*name == "io" && has("blkio")));
            Ok::<_, ()>(Fixed {
                storage: info["store"]["graphRoot"].as_str().ok_or(())?.into(),
                lacking: CONTROLLERS.into_iter().filter(lacks).map(Into::into).gather(),
            })
        };
        self.fixed.get_or_try_init(read).await.ok()
    }

    pub(super) async fn look(&self, api: &Api, needs: &Needs) -> HostFacts {
        let (mut facts, peer) = (HostFacts::default(), api.peer().await);
        if needs.controllers {
            facts.lacking =
                self.fixed(api).await.map(|fixed| fixed.lacking.clone()).unwrap_or_default();
        }
        if !peer.shares_host {
            return facts;
        }
        let answers = &mut *self.answers.lock().await;
        let own = [alarm::on_paths(&[resolver::FILE]), routes::alarm()];
        let own = own.into_iter().filter_map(|descriptor| descriptor.and_then(Alarm::new).ok());
        let mut alarms: Vec<_> = own.map(Arc::new).collect();

        facts.resolver_file = Some(Stamp::of([resolver::FILE]));
        let settings = resolver::settings();
        facts.resolver = settings.as_ref().map(|text| digest::short(text.as_bytes(), 8));
        facts = routes::facts(facts).await;
        let name_servers = settings.iter().flat_map(|text| resolver::servers(text));
        let servers =
            needs.servers.iter().map(|server| (IpAddr::V4(*server), "a server of the fleet"));
        for (address, by) in name_servers.map(|server| (server, "a name server")).chain(servers) {
            if let IpAddr::V4(address) = address {
                facts.routes.push(Route { to: address.into(), by: by.into(), is_broad: false });
            }
        }
        if peer.is_rootless {
            // Its bridges are in a network of its own.
            (facts.addresses, facts.bridges, facts.has_stopped_forwarding) = Default::default();
        }

        if !answers.paths.iter().eq(&needs.devices) {
            (answers.paths, answers.nodes) = (needs.devices.iter().cloned().collect(), None);
        }
        if !answers.paths.is_empty() {
            let request = Request::Devices(answers.paths.clone());
            facts.blindness = renew(&mut answers.nodes, request, peer.is_rootless).await;
        }
        facts.nodes = answers.paths.iter().cloned().zip(read(&answers.nodes, &mut alarms)).gather();
        if needs.firewall && !peer.is_rootless {
            let failure = renew(&mut answers.firewall, Request::Firewall, false).await;
            renew(&mut answers.is_name_server_dead, Request::NameServer, false).await;
            renew(&mut answers.twinned, Request::Twins, false).await;
            facts.blindness = facts.blindness.or(failure);
        } else {
            (answers.firewall, answers.is_name_server_dead, answers.twinned) = (None, None, None);
        }
        facts.firewall = read(&answers.firewall, &mut alarms);
        facts.has_lost_name_server = read(&answers.is_name_server_dead, &mut alarms);
        facts.twinned = read(&answers.twinned, &mut alarms);
        self.alarms.send_replace(alarms);
        facts
    }

    pub(super) async fn changed(&self) {
        let mut looks = self.alarms.subscribe();
        loop {
            let alarms = looks.borrow_and_update().clone();
            let rung =
                async { select_all(alarms.iter().map(|alarm| Box::pin(alarm.rung()))).await.0 };
            tokio::select! {
                () = rung, if !alarms.is_empty() => return,
                _ = looks.changed() => {}
            }
        }
    }

    /// None if podman is on another host than the agent sees.
    async fn storage(&self, api: &Api) -> Option<&PathBuf> {
        api.peer().await.shares_host.then_some(())?;
        Some(&self.fixed(api).await?.storage)
    }

    /// podman syncs its lists of layers, but not their files.
    pub(super) async fn flush(&self, api: &Api) -> Result<(), Fault> {
        let storage = self.storage(api).await.cloned();
        let _turn = self.flushing.lock().await;
        let flushed = task::blocking(move || {
            // The folder itself is closed to the sandboxed agent.
            let on_its_disk = storage.and_then(|storage| {
                let disk = storage.metadata().ok()?.dev();
                let opened =
                    storage.ancestors().find_map(|folder| std::fs::File::open(folder).ok());
                opened.filter(|folder| folder.metadata().is_ok_and(|about| about.dev() == disk))
            });
            match on_its_disk {
                Some(folder) => rustix::fs::syncfs(folder)?,
                None => rustix::fs::sync(),
            }
            Ok(())
        });
        flushed.await.map_err(|error| Fault::Passing(format!("can't write it to disk: {error}")))
    }

    pub(super) async fn free_bytes(&self, api: &Api) -> Option<u64> {
        let storage = self.storage(api).await?;
        let disk = storage.ancestors().find_map(|folder| rustix::fs::statvfs(folder).ok())?;
        Some(disk.f_bavail.saturating_mul(disk.f_frsize))
    }
}

/// A line of `/proc/net/tcp` or its like, if that socket listens.
fn listener(line: &str, transport: Transport) -> Option<Port> {
    let [_, local, _, state] = line.split_whitespace().take(4).collect::<Vec<_>>()[..] else {
        return None;
    };
    let (address, port) = local.split_once(':')?;
    let word =
        |at: usize| Some(u32::from_str_radix(address.get(at..at + 8)?, 16).ok()?.to_ne_bytes());
    let bytes = [0, 8, 16, 24].into_iter().map_while(word).flatten().collect::<Vec<u8>>();
    let ip = <[u8; 4]>::try_from(&bytes[..]).map(IpAddr::from);
    let ip = ip.or(<[u8; 16]>::try_from(&bytes[..]).map(IpAddr::from)).ok()?.to_canonical();
    let host = u16::from_str_radix(port, 16).ok();
    let waiting = if transport == Transport::Tcp { "0A" } else { "07" };
    // podman publishes on IPv4, unless it is given another address.
    let is_in_the_way = state == waiting && (ip.is_ipv4() || ip.is_unspecified());
    is_in_the_way.then_some(Port { ip: Some(ip), host, container: 0, count: 1, transport })
}

/// Binding would tell too, but the sandboxed agent may not bind a low port.
pub(super) fn first_taken(ports: &[Port]) -> Option<Port> {
    let tables = [("tcp", Transport::Tcp), ("udp", Transport::Udp)].into_iter();
    let tables =
        tables.filter(|(_, transport)| ports.iter().any(|port| port.transport == *transport));
    tables.flat_map(|table| [(table, ""), (table, "6")]).find_map(|((name, transport), family)| {
        let table = std::fs::read_to_string(format!("/proc/net/{name}{family}")).ok()?;
        let mut listeners = table.lines().filter_map(|line| listener(line, transport));
        listeners.find_map(|taken| ports.iter().copied().find(|port| port.clashes_with(&taken)))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_is_taken_only_on_the_address_and_transport_that_is_listened_to() {
        let socket = std::net::TcpListener::bind("127.0.0.2:0").unwrap();
        let number = socket.local_addr().unwrap().port();
        let is_taken = |form: &str| {
            first_taken(&[form.replace('N', &number.to_string()).parse().unwrap()]).is_some()
        };
        let forms = ["N:80", "127.0.0.2:N:80", "127.0.0.3:N:80", "127.0.0.3:N:80/udp"];
        assert_eq!(forms.map(is_taken), [true, true, false, false]);
    }
}
