//! What `make dist` built, as users get it: under a real systemd, under emulation and in a Pod.
//! `make test-all` runs these one at a time.
#![allow(clippy::unwrap_used, clippy::expect_used)]

#[allow(dead_code, unused_imports, reason = "the integration tests use the rest")]
#[path = "../integration/harness/mod.rs"]
mod harness;
mod machine;

mod cross;
mod image;
mod install;
mod packages;
mod upgrade;

pub const AGENT: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/../cross/bin/amd64/fleet-agent");
pub const FLEETCTL: &str = env!("CARGO_BIN_EXE_fleetctl");

const TARGET: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/..");
const DIST: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/../dist");
const VERSION: &str = env!("CARGO_PKG_VERSION");

/// A file of `make dist`, such as `dist("fleetctl", "arm64.deb")`.
fn dist(program: &str, kind: &str) -> String {
    let path = format!("{DIST}/{program}_{VERSION}_{kind}");
    assert!(std::fs::exists(&path).unwrap(), "{path} is missing; run `make dist`");
    path
}

/// The same agent, as version 99.0.0. The Makefile makes these.
const NEWER: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/../dist-newer");
