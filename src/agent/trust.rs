//! Whose word this device takes: the signing keys in the newest `trust` record that one of its root
//! keys has signed. No clock is involved.

use super::LiveConfig;
use crate::protocol::is_default;
use crate::protocol::keys::Key;
use crate::protocol::names::DeviceId;
use crate::protocol::scope::{self, Grant, Scopes};
use crate::protocol::signature::{HEADER, PublicKey, Statement, Trust};
use crate::protocol::stored::{Forged, Stored};
use async_nats::Message;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

/// A record that was verified when it came.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Held {
    root: PublicKey,
    trust: Trust,
    /// The scoped operators, by the same root.
    #[serde(default, skip_serializing_if = "is_default")]
    pub scopes: Scopes,
}

impl Held {
    pub(super) fn generation(&self) -> u64 {
        self.trust.generation
    }
}

#[derive(Clone)]
pub(super) struct Guard {
    config: LiveConfig,
    held: watch::Sender<Option<Held>>,
}

pub(super) fn header(message: &Message) -> Option<&str> {
    Some(message.headers.as_ref()?.get(HEADER)?.as_str())
}

impl Guard {
    pub(super) fn new(config: LiveConfig, saved: Option<Held>) -> Self {
        Self { config, held: watch::Sender::new(saved) }
    }

    pub(super) fn is_on(&self) -> bool {
        !self.config.borrow().root_keys.is_empty()
    }

    /// Unless its root has left the config since.
    pub(super) fn held(&self) -> Option<Held> {
        self.held
            .borrow()
            .clone()
            .filter(|held| self.config.borrow().root_keys.contains(&held.root))
    }

    /// Takes in a `trust` record.
    pub(super) fn learn(&self, message: &Message) -> Result<(), String> {
        self.learn_signed(header(message), &message.payload)
    }

    pub(super) fn learn_signed(&self, signature: Option<&str>, body: &[u8]) -> Result<(), String> {
        let config = self.config.borrow().clone();
        let statement = Statement { fleet: &config.fleet, place: &Key::Trust.to_string(), body };
        let root = statement
            .verify(signature, &|key| config.root_keys.contains(key))
            .map_err(|cause| cause.to_string())?;
        let trust = Trust::decode(body).map_err(|cause| cause.to_string())?;
        match self.held().map(|held| held.trust.generation) {
            Some(known) if known > trust.generation => {
                Err("is older than one that this device has seen".into())
            }
            Some(known) if known == trust.generation => Ok(()),
            _ => {
                let scopes = self.held().filter(|old| old.root == root).map(|old| old.scopes);
                self.held.send_replace(Some(Held {
                    root,
                    trust,
                    scopes: scopes.unwrap_or_default(),
                }));
                Ok(())
            }
        }
    }

    /// Takes in a list of scoped operators, unless it has a later one.
    pub(super) fn learn_scopes(&self, message: &Message) -> Result<(), String> {
        let Some(held) = self.held() else { return Ok(()) };
        let fleet = self.config.borrow().fleet.clone();
        let statement = Statement { fleet: &fleet, place: scope::KEY, body: &message.payload };
        statement.verify(header(message), &|key| *key == held.root).map_err(|e| e.to_string())?;
        let scopes = Scopes::decode(statement.body).map_err(|cause| cause.to_string())?;
        if scopes.generation > held.scopes.generation {
            self.held.send_replace(Some(Held { scopes, ..held }));
        }
        Ok(())
    }

    /// As [`Self::admit`], and with the grant if the key is a scoped operator's.
    pub(super) fn admit_command(
        &self,
        place: &str,
        message: &Message,
    ) -> Result<(Option<DeviceId>, Option<Grant>), Forged> {
        match self.admit(place, message) {
            Err(Forged::Stranger(_)) => {}
            admitted => return admitted.map(|holder| (holder, None)),
        }
        let grants = self.held().map(|held| held.scopes.grants).unwrap_or_default();
        let fleet = self.config.borrow().fleet.clone();
        let statement = Statement { fleet: &fleet, place, body: &message.payload };
        let key =
            statement.verify(header(message), &|key| grants.iter().any(|one| one.key == *key))?;
        let grant = grants.into_iter().find(|one| one.key == key);
        Ok((grant.as_ref().map(|one| one.name.clone()), grant))
    }

    /// Gives the holder of the key that signed it, or none where the device checks nothing.
    pub(super) fn admit(&self, place: &str, message: &Message) -> Result<Option<DeviceId>, Forged> {
        self.admit_signed(place, header(message), &message.payload)
    }

    pub(super) fn admit_signed(
        &self,
        place: &str,
        signature: Option<&str>,
        body: &[u8],
    ) -> Result<Option<DeviceId>, Forged> {
        if !self.is_on() {
            return Ok(None);
        }
        let (fleet, mut trust) = (
            self.config.borrow().fleet.clone(),
            self.held().map(|held| held.trust).unwrap_or_default(),
        );
        let statement = Statement { fleet: &fleet, place, body };
        let key = statement.verify(signature, &|key| trust.keys.contains_key(key))?;
        trust.check_generations(statement.body).map(|()| trust.keys.remove(&key))
    }
}
