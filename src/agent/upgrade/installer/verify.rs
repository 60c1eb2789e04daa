//! Checks a request from the root key in the config down to the last byte. The agent made the request,
//! and may be in other hands.

use super::files::Installation;
use crate::agent::privileged::{advance, allowing};
use crate::agent::upgrade::chunks::Chunks;
use crate::agent::upgrade::handover::{Ledger, Request};
use crate::agent::upgrade::own_release;
use crate::config::{Config, Source};
use crate::protocol::keys::Key;
use crate::protocol::permission::Permission;
use crate::protocol::rollout::State;
use crate::protocol::stored::Stored;
use crate::protocol::upgrade::{Files, Release, Upgrade, Upgrades};
use crate::sys;
use std::time::Duration;

/// What a sound request asks for.
pub(super) struct Warrant {
    pub order: u64,
    pub undo: bool,
    pub tries: u32,
    pub version: String,
    pub connect_within: Duration,
    pub probation: Duration,
}

/// The order that a request is for, if it is sound.
pub(super) fn order(
    source: &Source,
    request: &[u8],
    ledger: &mut Ledger,
) -> Result<(Config, Upgrade), String> {
    let (config, roots) = allowing(source, Permission::Upgrade, "an upgrade")?;
    let request: Request =
        serde_json::from_slice(request).map_err(|_| "the agent's request is damaged")?;
    let (trust, root) = request.trust.open_trust(&config.fleet, &roots)?;
    match ledger.owner.take().filter(|(known, _)| roots.contains(known)) {
        Some(owner) => ledger.owner = Some(owner),
        // The device has joined another fleet, whose generations are its own.
        None => *ledger = Ledger { owner: Some((root, config.fleet.clone())), ..Ledger::default() },
    }
    if let Some((_, fleet)) = ledger.owner.as_ref().filter(|(_, fleet)| *fleet != config.fleet) {
        return Err(format!(
            "this device has taken upgrades of the fleet {fleet}; if it has moved, remove /var/lib/fleet-agent-upgrade"
        ));
    }
    advance(&mut ledger.trust, trust.generation, &Key::Trust)?;
    let upgrades: Upgrades = request.upgrades.open(&config.fleet, &Key::Upgrades, &trust)?;
    advance(&mut ledger.upgrades, upgrades.generation, &Key::Upgrades)?;

    Ok((config, upgrades.order(request.order).ok_or("there is no such order")?.clone()))
}

pub(super) fn request(
    source: &Source,
    request: &[u8],
    ledger: &mut Ledger,
    installation: &Installation,
) -> Result<(Warrant, Files), String> {
    let (config, order) = order(source, request, ledger)?;
    let (id, undo) = (order.course.id, order.course.state == State::Halted);
    let tries =
        ledger.next_try(id, undo).ok_or("that order has been dealt with, or a later one has")?;
    let (version, files) = match &ledger.installed {
        Some((_, previous)) if undo && order.version == sys::version() => (
            previous,
            installation
                .previous()
                .map_err(|error| format!("the previous agent is gone: {error}"))?,
        ),
        _ if undo || order.spares(sys::version()) => {
            return Err(format!("that order leaves {} alone", sys::version()));
        }
        _ => {
            let chunks = Chunks::of(&config);
            let release = Release::decode(&chunks.read(own_release(&order)?)?)
                .map_err(|cause| format!("the release {cause}"))?;
            (&order.version, release.assemble(&|hash| chunks.read(hash))?)
        }
    };
    let (connect_within, probation) = (order.connect_within.0, order.probation.0);
    Ok((
        Warrant { order: id, undo, tries, version: version.clone(), connect_within, probation },
        files,
    ))
}
