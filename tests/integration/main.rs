//! The real binaries against real servers. One test binary, since each costs a link.
#![allow(clippy::unwrap_used, clippy::expect_used)]

mod harness;

mod apply;
mod audit;
mod automation;
mod backup;
mod by_oidc;
mod chaos;
mod compose;
mod config;
mod confinement;
mod console;
mod containers;
mod cordon;
mod credentials;
mod delivery;
mod dev;
mod discovery;
mod doctor;
mod editing;
mod enrolment;
mod fleetctl;
mod gateway;
mod healing;
mod health;
mod heartbeats;
mod identity;
mod images;
mod in_kubernetes;
mod layering;
mod library;
mod link;
mod metered;
mod outages;
mod owners;
mod page;
mod plan;
mod records;
mod render;
mod renewal;
mod roles;
mod rollback;
mod rollouts;
mod signatures;
mod streams;
mod tls;
mod traefik;
mod tunnel;
mod units;
mod upgrades;
mod whole_device;
mod windows;
mod workloads;

pub const AGENT: &str = env!("CARGO_BIN_EXE_fleet-agent");
pub const FLEETCTL: &str = env!("CARGO_BIN_EXE_fleetctl");
