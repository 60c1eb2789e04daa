//! The hub's listeners for services that are reached through the tunnel: one for each on each device.

use super::forward::{Forward, lead};
use crate::net::http;
use crate::protocol::names::{DeviceId, TargetName};
use crate::sys::digest;
use crate::sys::task::Task;
use crate::tunnel::gateway::Gateway;
use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;
use tokio::net::{TcpListener, TcpSocket};
use tokio::time::Instant;

/// Below those that the kernel hands out. A port comes from a hash, so it is the same after a restart,
/// and a proxy that has not heard of that yet doesn't reach another service.
const PORTS: Range<u16> = 10_000..20_000;
const TRIES: u16 = 64;
/// For a proxy to poll and see that an instance is gone. Connections that are still open then are cut.
const LINGER: Duration = Duration::from_mins(2);

struct Listener {
    address: SocketAddr,
    released: Option<Instant>,
    _task: Task,
}

pub(crate) struct Listeners {
    gateway: Arc<Gateway>,
    host: IpAddr,
    open: BTreeMap<(DeviceId, TargetName), Listener>,
}

fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true).and_then(|()| socket.bind(address))?;
    http::tune_for_visitors(socket.listen(1)?)
}

impl Listeners {
    /// Fails if `host` is not an address of this machine.
    pub(crate) fn new(gateway: Arc<Gateway>, host: IpAddr) -> io::Result<Self> {
        listen((host, 0).into()).map(|_| Self { gateway, host, open: BTreeMap::new() })
    }

    pub(crate) fn has_tunnel(&self, device: &DeviceId) -> bool {
        self.gateway.has_tunnel(device)
    }

    /// Each then closes after a while, unless it is claimed again.
    pub(crate) fn release_all(&mut self) {
        let now = Instant::now();
        self.open
            .values_mut()
            .for_each(|listener| listener.released = listener.released.or(Some(now)));
    }

    pub(crate) fn claim(&mut self, device: &DeviceId, target: TargetName) -> Option<SocketAddr> {
        let key = (device.clone(), target);
        if !self.open.contains_key(&key) {
            let made = self.make(&key).inspect_err(|error| {
                tracing::warn!("can't listen for {}/{}: {error}", key.0, key.1)
            });
            self.open.insert(key.clone(), made.ok()?);
        }
        let listener = self.open.get_mut(&key)?;
        listener.released = None;
        Some(listener.address)
    }

    fn make(&self, (device, target): &(DeviceId, TargetName)) -> io::Result<Listener> {
        let port = |attempt| {
            let hash = u32::from_str_radix(
                &digest::short(format!("{device}/{target}/{attempt}").as_bytes(), 8),
                16,
            )
            .unwrap_or(0);
            PORTS.start + (hash % PORTS.len() as u32) as u16
        };
        let fixed = (0..TRIES).find_map(|attempt| listen((self.host, port(attempt)).into()).ok());
        let listener = fixed.map_or_else(|| listen((self.host, 0).into()), Ok)?;
        let address = listener.local_addr()?;
        let forward =
            Forward { listen: address.into(), device: device.clone(), target: target.clone() };
        Ok(Listener {
            address,
            released: None,
            _task: Task::spawn(lead(listener, self.gateway.clone(), forward)),
        })
    }

    pub(crate) fn close_idle(&mut self) {
        self.open
            .retain(|_, listener| listener.released.is_none_or(|since| since.elapsed() < LINGER));
    }
}
