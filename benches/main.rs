//! `make bench [FILTER=name]`: measures the release binaries and prints each figure by its goal.
//! `docs/performance.md` describes the methods. A missed goal is printed, not failed.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::print_stdout)]

mod controller;
mod delivery;
#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
#[path = "../tests/integration/harness/mod.rs"]
mod harness;
mod heartbeat;
mod hot_code;
mod large;
mod link;
mod measure;
mod month;
mod scale;
mod simulated;
mod soak;
mod syncing;
mod tunnel;
mod tunnels;
mod workload;

pub const AGENT: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/../bench/fleet-agent");
pub const FLEETCTL: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/../bench/fleetctl");

const SUITES: &[(&str, fn())] = &[
    ("start", heartbeat::start),
    ("idle", heartbeat::idle),
    ("apply", workload::apply),
    ("workload-idle", workload::idle),
    ("crash", workload::crash),
    ("delivery-updates", delivery::updates),
    ("delivery-first", delivery::first),
    ("delivery-far", delivery::far),
    ("delivery-large", delivery::large),
    ("tunnel-loopback", tunnel::loopback),
    ("tunnel-far", tunnel::far),
    ("change-bytes", scale::change_bytes),
    ("scale", scale::scale),
    ("hubs", scale::hubs),
    ("hundred-thousand", large::large),
    ("controller", controller::controller),
    ("syncing", syncing::cost),
    ("soak", soak::soak),
];

fn main() {
    let filters: Vec<String> =
        std::env::args().skip(1).filter(|arg| !arg.starts_with('-')).collect();
    if filters == ["hot-code"] {
        return hot_code::record();
    }
    let is_wanted =
        |name: &str| filters.is_empty() || filters.iter().any(|filter| name.contains(filter));
    let month = is_wanted("month").then(month::begin);
    for (name, suite) in SUITES.iter().filter(|(name, _)| is_wanted(name)) {
        println!("\n{name}");
        suite();
    }
    if let Some(counting) = month {
        println!("\nmonth");
        month::finish(counting);
    }
}
