//! Records in the fleet's audit trail what this device was told to do, and by whom.

use super::link::Connection;
use super::outbox::Outbox;
use super::{LiveConfig, Status};
use crate::net::backoff::Backoff;
use crate::protocol::audit::{self, AuditEntry};
use crate::sys::random;
use async_nats::Client;
use std::convert::Infallible;
use std::time::Duration;
use tokio::time::sleep;

/// A fleet from version 0.1 takes no entry until `init` has been run again.
const RETRY: Backoff = Backoff { first: Duration::from_secs(1), cap: Duration::from_hours(1) };

/// Tells whether the server has stored them all.
async fn send(outbox: &Outbox, config: &LiveConfig, client: &Client, run: &str) -> bool {
    let config = config.borrow().clone();
    while let Some(mut entry) = outbox.oldest() {
        entry.run = run.into();
        let subject = audit::subject(&config.fleet, &config.device_id);
        let key = config.nats.credentials.key();
        let (headers, body) = entry.seal(&config.fleet, &subject, key.as_ref());
        let receipt = client.request_with_headers(subject, headers, body.into()).await;
        if !receipt.is_ok_and(|receipt| receipt.payload.starts_with(b"{\"stream\"")) {
            return false;
        }
        outbox.forget(&entry);
    }
    true
}

pub(super) async fn run(
    config: LiveConfig,
    status: Status,
    mut connection: Connection,
) -> Infallible {
    let (outbox, run) = (status.audit(), random::instance());
    let mut failures = 0;
    loop {
        let client = connection.borrow_and_update().clone();
        failures = match client {
            Some(client) if !send(outbox, &config, &client, &run).await => failures + 1,
            _ => 0,
        };
        tokio::select! {
            () = outbox.news.notified() => {}
            Ok(()) = connection.changed() => {}
            () = sleep(RETRY.delay(failures)), if failures > 0 => {}
        }
    }
}

/// A command's last entry, which is recorded however the command ends.
pub(super) struct Ending {
    status: Status,
    entry: Option<AuditEntry>,
    result: String,
}

impl Ending {
    pub(super) fn new(status: Status, entry: Option<AuditEntry>) -> Self {
        Self { status, entry, result: "broken off".into() }
    }

    pub(super) fn set(&mut self, outcome: &Result<i32, String>) {
        self.result = match outcome {
            Ok(0) => "ok".into(),
            Ok(code) => format!("exit {code}"),
            Err(cause) => format!("failed: {cause}"),
        };
    }
}

impl Drop for Ending {
    fn drop(&mut self) {
        if let Some(entry) = self.entry.take() {
            self.status.audit().record(entry.ending(&self.result));
        }
    }
}
