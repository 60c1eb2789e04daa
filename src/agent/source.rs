//! Reads the fleet's bucket the cheap way: a plain subscription to its writes, and direct gets.
//! A JetStream consumer for each device would cost the server far more.

use crate::agent::trust::Guard;
use crate::protocol::keys::{self, Key};
use crate::protocol::names::{DeviceId, FleetName};
use async_nats::{Client, Message, Request, RequestErrorKind, StatusCode, Subscriber};
use std::time::Duration;

/// Enough for the largest spec on a 2G link.
pub(super) const DEADLINE: Duration = Duration::from_mins(2);
/// For values of a few bytes.
pub(super) const SHORT_DEADLINE: Duration = Duration::from_secs(20);

pub(super) const UNSERVED: &str = "the plan can't be read: this server has no JetStream with the fleet's bucket, as on a leaf node that denies $JS.API.>";

pub(super) enum Answer {
    /// With the holder of the key that signed it, where that is checked.
    Value(Vec<u8>, Option<DeviceId>),
    Absent,
    /// Its signature doesn't hold.
    Forged(String),
    /// There is no bucket, or no permission. About a bucket that it doesn't have, nats-server 2.9
    /// says nothing at all, and later ones say only that nobody listens.
    Silence,
    /// No JetStream can be reached from this server, or only that of a leaf node's own domain.
    Unserved,
}

#[derive(Clone)]
pub(super) struct Source {
    pub client: Client,
    pub fleet: FleetName,
    pub guard: Guard,
}

impl Source {
    pub(super) async fn subscribe(&self, key: &Key) -> Option<Subscriber> {
        self.client.subscribe(keys::republished(&self.fleet, key)).await.ok()
    }

    /// What a message holds, if it is sound as the value of `key`. Its own subject proves nothing:
    /// another device can steer one of the server's answers here.
    pub(super) fn open(&self, key: &Key, message: Message) -> Answer {
        let checked = match key {
            Key::Trust => self.guard.learn(&message).map(|()| None),
            _ if key.is_signed() => {
                self.guard.admit(&key.to_string(), &message).map_err(|cause| cause.to_string())
            }
            _ => Ok(None),
        };
        checked.map_or_else(Answer::Forged, |signer| Answer::Value(message.payload.into(), signer))
    }

    pub(super) async fn get(&self, key: &Key) -> Answer {
        self.ask(key).await.map_or_else(|answer| answer, |message| self.open(key, message))
    }

    /// The server's message, unchecked, or the answer that stands for there being none.
    pub(super) async fn ask(&self, key: &Key) -> Result<Message, Answer> {
        let deadline = if matches!(key, Key::Head | Key::Trust | Key::Device(_)) {
            SHORT_DEADLINE
        } else {
            DEADLINE
        };
        request(&self.client, &self.fleet, key, deadline).await
    }
}

pub(super) async fn request(
    client: &Client,
    fleet: &FleetName,
    key: &Key,
    deadline: Duration,
) -> Result<Message, Answer> {
    direct_get(client, keys::direct_get(fleet, key), deadline).await
}

pub(super) async fn direct_get(
    client: &Client,
    subject: String,
    deadline: Duration,
) -> Result<Message, Answer> {
    let request = Request::new().timeout(Some(deadline));
    let (reply, server) = (client.send_request(subject, request).await, client.server_info());
    match reply {
        Ok(message) if message.status.is_none_or(|status| status == StatusCode::OK) => Ok(message),
        Ok(message) if message.status == Some(StatusCode::NOT_FOUND) => Err(Answer::Absent),
        Err(error) if error.kind() == RequestErrorKind::NoResponders && !server.jetstream => {
            Err(Answer::Unserved)
        }
        _ if server.domain.is_some() => Err(Answer::Unserved),
        _ => Err(Answer::Silence),
    }
}

impl Answer {
    pub(super) fn signer(&self) -> Option<DeviceId> {
        if let Self::Value(_, signer) = self { signer.clone() } else { None }
    }

    /// The value, or what to say after its key.
    pub(super) fn required(self) -> Result<Vec<u8>, String> {
        match self {
            Self::Value(bytes, _) => Ok(bytes),
            Self::Forged(cause) => Err(cause),
            Self::Absent => Err("is not on the server; apply or set it again".into()),
            Self::Silence | Self::Unserved => {
                Err("can't be read: the server does not answer for it".into())
            }
        }
    }
}
