//! The promises to users of the last release, whose commit `scripts/released.sh` names.
//! `make test-compat` runs these, and `make test-api` only those of `api`.
#![allow(clippy::unwrap_used, clippy::expect_used)]

#[allow(dead_code, unused_imports, reason = "the integration tests use the rest")]
#[path = "../integration/harness/mod.rs"]
mod harness;
mod json;
mod shop;

mod api;
mod arguments;
mod bucket;
mod clocks;
mod device_state;
mod formats;
mod init;
mod ledger;
mod mixed;
mod output;
mod scopes;

pub const AGENT: &str = env!("CARGO_BIN_EXE_fleet-agent");
pub const FLEETCTL: &str = env!("CARGO_BIN_EXE_fleetctl");

#[derive(Clone, Copy)]
struct Build {
    agent: &'static str,
    fleetctl: &'static str,
}

const NEW: Build = Build { agent: AGENT, fleetctl: FLEETCTL };
const OLD: Build = Build {
    agent: concat!(env!("CARGO_TARGET_TMPDIR"), "/../compat/debug/fleet-agent"),
    fleetctl: concat!(env!("CARGO_TARGET_TMPDIR"), "/../compat/debug/fleetctl"),
};

const TARGET: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/..");
const RELEASED_SOURCE: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/../compat/source");
