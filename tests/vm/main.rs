//! The package on a whole machine in qemu: its own kernel, systemd, cgroup v2, and a disk that loses
//! what was not synced. `make test-vm` runs these one at a time.
#![allow(clippy::unwrap_used, clippy::expect_used)]
#![allow(clippy::print_stdout, reason = "they report what they measure")]

#[allow(dead_code, unused_imports, reason = "the integration tests use the rest")]
#[path = "../integration/harness/mod.rs"]
mod harness;

mod boots;
mod cuts;
mod host;
mod machine;
mod shop;

pub const AGENT: &str = env!("CARGO_BIN_EXE_fleet-agent");
pub const FLEETCTL: &str = env!("CARGO_BIN_EXE_fleetctl");

const TARGET: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/..");

fn setting(name: &str, default: &str) -> String {
    std::env::var(name).ok().filter(|value| !value.is_empty()).unwrap_or(default.into())
}
