//! Which fleet an operation is for.

use crate::net::nats::Endpoint;
use crate::protocol::names::{DeviceId, FleetName};
use std::path::PathBuf;

/// Marks a login that can't ask the bucket's leader, and so reads by direct gets.
pub const READ_ONLY_TAG: &str = "read-only";

/// Follow it in a scoped operator's login.
pub(crate) const DEPLOYER_TAG: &str = "deployer";
pub(crate) const SUPPORT_TAG: &str = "support";

/// What a login is, by its own word. NATS and the devices don't take that word.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Rights {
    Admin,
    Viewer,
    /// Version 0.1 made it, with a list of rights that can't grow.
    EarlyViewer,
    Support(DeviceId),
    Deployer(DeviceId),
}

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

    /// The operator's name in the login.
    pub(crate) fn operator(&self) -> Option<DeviceId> {
        self.nats.credentials.claims()?["name"].as_str()?.parse().ok()
    }

    pub(crate) fn rights(&self) -> Rights {
        let claims = self.nats.credentials.claims().unwrap_or_default();
        match (claims["nats"]["tags"][1].as_str(), self.operator()) {
            _ if !self.is_read_only() => Rights::Admin,
            (Some(DEPLOYER_TAG), Some(name)) => Rights::Deployer(name),
            (Some(SUPPORT_TAG), Some(name)) => Rights::Support(name),
            _ if claims["nats"]["pub"]["allow"].is_array() => Rights::EarlyViewer,
            _ => Rights::Viewer,
        }
    }

    pub fn is_read_only(&self) -> bool {
        self.nats
            .credentials
            .claims()
            .is_some_and(|claims| claims["nats"]["tags"][0] == READ_ONLY_TAG)
    }
}
