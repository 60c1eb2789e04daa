//! Making the Kubernetes objects that run an agent, or a tunnel alone, in a Pod.

use crate::config::Config;
use crate::config::tunnel::Tunnel;
use crate::control::error::{ErrorKind, OpResult};
use crate::control::ops::notice::{Notice, Notices};
use crate::control::provision::kubernetes::{self, Placement};
use crate::net::nats::Credentials;
use crate::protocol::labels::MAX_LABELS;
use crate::protocol::names::DeviceId;
use crate::tunnel::gateway::{Peer, Role};
use anyhow::{Error, bail};
use serde_json::Value;

/// The files that `config` names go into a Secret, so they are checked first.
pub(crate) fn agent(
    config: Config,
    placement: &Placement,
    notices: Notices,
) -> OpResult<Vec<Value>> {
    config.nats.credentials.load().map_err(Error::from)?;
    config.nats.tls.load().map_err(Error::from)?;
    if config.labels.len() > MAX_LABELS {
        return Err(ErrorKind::Invalid.because(format!("a device has at most {MAX_LABELS} labels")));
    } else if config.nats.credentials != Credentials::None {
        notices.send(Notice::LoginInSecret)?;
    }
    Ok(kubernetes::pod(config, placement).map_err(Error::from)?)
}

/// `id` defaults to the name in the tunnel's certificate. With an `existing_secret` and an `id`, no
/// certificate is read.
pub(crate) fn tunnel(
    id: Option<DeviceId>,
    settings: &Tunnel,
    existing_secret: Option<&str>,
    placement: &Placement,
) -> OpResult<Vec<Value>> {
    let id = match id {
        Some(id) if existing_secret.is_some() => id,
        id => id.unwrap_or(certified_device(settings)?),
    };
    Ok(kubernetes::tunnel(&id, settings, existing_secret, placement).map_err(Error::from)?)
}

fn certified_device(settings: &Tunnel) -> anyhow::Result<DeviceId> {
    match Peer::of(&settings.access.load()?.certificate).map_err(Error::msg)? {
        Peer { role: Role::Device, name, .. } => Ok(name),
        other => bail!("that is the identity of {other}; `fleetctl device add` issues a device's"),
    }
}
