//! The real binaries against real servers. One test binary, since each costs a link.
#![allow(clippy::unwrap_used, clippy::expect_used)]

mod harness;

mod config;
mod credentials;
mod dev;
mod doctor;
mod fleetctl;
mod health;
mod heartbeats;
mod layering;
mod link;
mod tls;

pub const AGENT: &str = env!("CARGO_BIN_EXE_fleet-agent");
pub const FLEETCTL: &str = env!("CARGO_BIN_EXE_fleetctl");
