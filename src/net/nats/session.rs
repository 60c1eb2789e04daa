//! One connection, from its handshake to its end.
//!
//! `async-nats` would reconnect by itself, but with the files that it read at first, without
//! saying why attempts fail, and replaying what was queued meanwhile. So a session never outlives
//! its socket, and its owner opens the next one.

use super::{ConnectError, Credentials, Endpoint, Fault, NatsUrl, relay};
use crate::net::tls::Watch;
use crate::sys::task::Task;
use async_nats::connection::State;
use async_nats::{Client, Event, ServerError};
use rustls::pki_types::ServerName;
use std::io;
use std::time::{Duration, SystemTime};
use tokio::sync::mpsc;

/// How a client presents itself and how patient it is.
#[derive(Debug, Clone)]
pub struct Dial {
    /// Shown in the server's monitoring.
    pub name: String,
    pub inbox_prefix: String,
    /// For each address of a server.
    pub timeout: Duration,
    /// A link that stays silent for three of these is given up.
    pub ping_interval: Duration,
    /// Messages that may wait in one subscription.
    pub backlog: usize,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Notice {
    /// The server refused a publish or a subscription, in its own words.
    Denied(String),
    Ended,
}

pub struct Session {
    pub client: Client,
    pub url: NatsUrl,
    /// The end of the server's certificate.
    pub expires: Option<SystemTime>,
    notices: mpsc::Receiver<Notice>,
    _relay: Option<Task>,
}

impl Session {
    pub async fn open(
        endpoint: &Endpoint,
        url: &NatsUrl,
        dial: &Dial,
    ) -> Result<Self, ConnectError> {
        let Credentials::Oidc(oidc) = &endpoint.credentials else {
            return Self::log_in(endpoint, url, dial).await;
        };
        // While the provider is down, the last token serves to its end.
        oidc.renew().await.or_else(|error| oidc.token().map(drop).ok_or(error))?;
        Box::pin(Self::log_in(endpoint, url, dial)).await.map_err(|error| match error.fault {
            Fault::AuthRejected => {
                oidc.doubt();
                ConnectError { fix: "`fleet-agent doctor` asks the hub why", ..error }
            }
            // The server waits for the hub's answer for longer than this waits for the server.
            Fault::Dropped => ConnectError {
                fix: "check that a hub is up, since one must approve each login by OIDC",
                ..error
            },
            _ => error,
        })
    }

    async fn log_in(endpoint: &Endpoint, url: &NatsUrl, dial: &Dial) -> Result<Self, ConnectError> {
        let credentials = match &endpoint.credentials {
            Credentials::None => url.login().unwrap_or(&Credentials::None),
            configured => configured,
        };
        let (mut watch, mut address, mut _relay) = (Watch::default(), url.address().clone(), None);
        if let Some(hub) = url.hub() {
            let name = ServerName::try_from(hub.0.host.clone())
                .map_err(|error| ConnectError::of_relay(url, &io::Error::other(error)))?;
            let opening =
                relay::open(&hub, name.clone(), endpoint.tls.load().map_err(ConnectError::files)?);
            let opened = tokio::time::timeout(dial.timeout * 2, Box::pin(opening))
                .await
                .map_err(|_| ConnectError::timed_out(url))?;
            let (local, task) = opened.map_err(|error| ConnectError::of_relay(url, &error))?;
            address = format!("tls://{local}")
                .parse()
                .map_err(|error| ConnectError::of_relay(url, &error))?;
            (watch.name, _relay) = (Some(name), Some(task));
        }
        let (sender, notices) = mpsc::channel(16);
        let mut options = credentials
            .load()
            .map_err(ConnectError::files)?
            .tls_client_config(endpoint.tls.load_with(watch.clone()).map_err(ConnectError::files)?)
            .name(&dial.name)
            .custom_inbox_prefix(&dial.inbox_prefix)
            .connection_timeout(dial.timeout)
            .ping_interval(dial.ping_interval)
            .subscription_capacity(dial.backlog)
            .client_capacity(64)
            .read_buffer_capacity(4096)
            // A cluster advertises its private addresses, which a device behind NAT can't reach.
            .ignore_discovered_servers()
            .max_reconnects(1)
            .event_callback(move |event| {
                // A full queue loses nothing that matters: the channel closing also means the end.
                if let Some(notice) = notice_of(event) {
                    let _ = sender.try_send(notice);
                }
                std::future::ready(())
            });
        if !url.demands_tls() && endpoint.tls.paths().next().is_none() {
            options = options.tls_optional();
        }
        // The client's own timeout leaves out the DNS lookup.
        let client = tokio::time::timeout(dial.timeout * 3, options.connect(address))
            .await
            .map_err(|_| ConnectError::timed_out(url))
            .and_then(|opened| opened.map_err(|error| ConnectError::classify(url, &error)))
            .map_err(|error| match url.hub().is_some() || watch.expires.get().is_some() {
                true => error.after_handshake(),
                false => error,
            })?;
        // The client insists on one attempt to reconnect. Port 0 makes that fail on the spot.
        let dead_end = client.set_server_pool("nats://127.0.0.1:0");
        match tokio::time::timeout(dial.timeout, dead_end).await {
            Ok(Ok(())) => Ok(Self {
                client,
                url: url.clone(),
                expires: watch.expires.get().copied(),
                notices,
                _relay,
            }),
            _ => Err(ConnectError::timed_out(url)),
        }
    }

    pub fn is_open(&self) -> bool {
        self.client.connection_state() == State::Connected
    }

    /// The next thing that the server or the client has to say. Safe to cancel.
    pub async fn notice(&mut self) -> Notice {
        self.notices.recv().await.unwrap_or(Notice::Ended)
    }
}

fn notice_of(event: Event) -> Option<Notice> {
    match event {
        Event::Disconnected | Event::Closed => Some(Notice::Ended),
        Event::ServerError(ServerError::Other(words))
            if words.starts_with("Permissions Violation") =>
        {
            Some(Notice::Denied(words))
        }
        _ => None,
    }
}
