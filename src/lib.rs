//! The `fleet-agent` and `fleetctl` binaries as a library. `docs/architecture.md` has the code map.

// Whatever another crate can reach must keep working for good, so `pub` is kept for just that.
#![warn(unreachable_pub)]

pub mod agent;
#[cfg(feature = "operator")]
pub mod cli;
pub mod config;
#[cfg(feature = "operator")]
pub mod control;
#[cfg(feature = "operator")]
mod controller;
#[cfg(feature = "operator")]
pub mod hub;
pub mod net;
pub mod protocol;
pub mod sys;
pub mod tunnel;
