//! What one operator's connection has done at each target, for the annex to judge and to record.

use super::{Annex, Peer};
use crate::protocol::names::{DeviceId, TargetName};
use crate::sys::task::lock;
use crate::tunnel::wire::Refusal;
use hyper::StatusCode;
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

const MAX_TARGETS: usize = 1024;

/// An operator's streams to one target over one connection.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Stay {
    pub operator: Peer,
    pub is_scoped: bool,
    pub from: SocketAddr,
    pub device: DeviceId,
    pub target: TargetName,
    /// That have been admitted.
    pub streams: u64,
    pub to_device: u64,
    pub from_device: u64,
    /// Why the latest stream that the device didn't take was refused.
    pub refusal: Option<String>,
}

/// The annex is told of them when the connection and its last stream have let go of this.
pub(super) struct Stays {
    annex: Arc<dyn Annex>,
    operator: Peer,
    is_scoped: bool,
    from: SocketAddr,
    all: Mutex<BTreeMap<(DeviceId, TargetName), Stay>>,
}

impl Stays {
    pub(super) fn new(
        annex: Arc<dyn Annex>,
        operator: Peer,
        is_scoped: bool,
        from: SocketAddr,
    ) -> Self {
        Self { annex, operator, is_scoped, from, all: Mutex::default() }
    }

    pub(super) async fn admit(
        &self,
        device: &DeviceId,
        target: &TargetName,
    ) -> Result<(), Refusal> {
        let key = (device.clone(), target.clone());
        let known = lock(&self.all).get(&key).cloned();
        if known.is_none() && lock(&self.all).len() >= MAX_TARGETS {
            let reason = format_args!("one connection may lead to {MAX_TARGETS} targets");
            return Err(Refusal::new(StatusCode::TOO_MANY_REQUESTS, reason));
        }
        let stay = known.unwrap_or_else(|| Stay {
            operator: self.operator.clone(),
            is_scoped: self.is_scoped,
            from: self.from,
            device: device.clone(),
            target: target.clone(),
            streams: 0,
            to_device: 0,
            from_device: 0,
            refusal: None,
        });
        let verdict = self.annex.admit(&stay).await;
        verdict.map_err(|reason| Refusal::new(StatusCode::FORBIDDEN, reason))?;
        lock(&self.all).entry(key).or_insert(stay).streams += 1;
        Ok(())
    }

    pub(super) fn amend(
        &self,
        device: &DeviceId,
        target: &TargetName,
        change: impl FnOnce(&mut Stay),
    ) {
        lock(&self.all).get_mut(&(device.clone(), target.clone())).map(change);
    }
}

impl Drop for Stays {
    fn drop(&mut self) {
        lock(&self.all).values().for_each(|stay| self.annex.conclude(stay));
    }
}
