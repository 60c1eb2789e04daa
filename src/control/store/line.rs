//! One socket to one server, which never reconnects.

use crate::control::error::StoreError;
use crate::net::nats::{Dial, Endpoint, NatsUrl};
use crate::sys::task::Task;
use async_nats::Client;
use std::time::Duration;
use tokio::sync::watch;

pub(super) struct Line {
    pub client: Client,
    pub url: NatsUrl,
    /// Set once the server has refused something, or gone.
    broken: watch::Receiver<Option<StoreError>>,
    _listener: Task,
}

impl Line {
    pub(super) async fn open(endpoint: &Endpoint) -> Result<Self, StoreError> {
        let dial = Dial {
            name: "fleetctl".into(),
            inbox_prefix: "_INBOX".into(),
            timeout: Duration::from_secs(5),
            ping_interval: Duration::from_secs(10),
            backlog: 65_536,
        };
        // Any request may dial again, so unboxed, a handshake's state would be in every future.
        let mut session = Box::pin(endpoint.connect(&dial)).await?;
        let (client, url) = (session.client.clone(), session.url.clone());
        let (tell, broken) = watch::channel(None);
        let _listener = Task::spawn(async move {
            tell.send_replace(Some(session.notice().await.into()));
            // The session holds the relay of a `hub://` URL.
            std::future::pending().await
        });
        Ok(Self { client, url, broken, _listener })
    }

    /// Goes to another of the endpoint's servers, and back to this one only if none answers.
    pub(super) async fn move_on(&self, endpoint: &Endpoint) -> Result<Self, StoreError> {
        let (same, others): (Vec<_>, Vec<_>) =
            endpoint.urls.iter().cloned().partition(|url| *url == self.url);
        let open = async |urls| Self::open(&Endpoint { urls, ..endpoint.clone() }).await;
        if !others.is_empty()
            && let Ok(line) = open(others).await
        {
            return Ok(line);
        }
        open(same).await
    }

    /// Completes when the server refuses something, or goes.
    pub(super) async fn broken(&self) -> StoreError {
        let mut broken = self.broken.clone();
        let error = broken.wait_for(Option::is_some).await.ok().and_then(|error| error.clone());
        error.unwrap_or(StoreError::Disconnected)
    }

    pub(super) async fn unless_broken<T>(
        &self,
        work: impl Future<Output = T>,
    ) -> Result<T, StoreError> {
        tokio::select! {
            done = work => Ok(done),
            error = self.broken() => Err(error),
        }
    }
}
