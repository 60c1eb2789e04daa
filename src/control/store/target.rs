//! Which fleet an operation is for.

use crate::net::nats::Endpoint;
use crate::protocol::names::FleetName;
use std::path::PathBuf;

/// Marks a login that can't ask the bucket's leader, and so reads by direct gets.
pub const READ_ONLY_TAG: &str = "read-only";

/// Which fleet, on which servers.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Target {
    pub nats: Endpoint,
    pub fleet: FleetName,
    pub signing_key: Option<PathBuf>,
    /// How many nodes of a cluster hold each stream. It counts only when the streams are made.
    pub replicas: u8,
}

impl Target {
    pub fn new(nats: Endpoint, fleet: FleetName) -> Self {
        Self { nats, fleet, signing_key: None, replicas: 1 }
    }

    pub fn is_read_only(&self) -> bool {
        self.nats
            .credentials
            .claims()
            .is_some_and(|claims| claims["nats"]["tags"][0] == READ_ONLY_TAG)
    }
}
