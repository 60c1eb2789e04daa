//! `agent::Status` hands out two types that have no public path. No generated claim can name them,
//! but users reach their fields and methods all the same.
#![expect(dead_code, reason = "these only have to compile")]

use fleet_agent::agent::Status;
use fleet_agent::net::expiry::Expiries;
use fleet_agent::protocol::condition::{Code, Condition};
use fleet_agent::protocol::names::DeploymentName;
use fleet_agent::protocol::record::DeviceRecord;
use fleet_agent::protocol::upgrade::UpgradeStatus;
use fleet_agent::protocol::workload::WorkloadStatus;
use fleet_agent::tunnel::device::Meters;
use prometheus_client::metrics::counter::Counter;
use std::collections::BTreeMap;
use std::sync::Arc;
use tokio::sync::watch;

fn counters(status: &Status) {
    let counters = status.counters();
    let _: &Counter = &counters.heartbeats;
    let _: &Counter = &counters.connects;
    let _: &Counter = &counters.connect_failures;
    let _: &Counter = &counters.events_dropped;
    let _: &Arc<Meters> = &counters.tunnel;
}

fn state(status: &Status) {
    let changes: watch::Receiver<_> = status.changes();
    for state in [status.state(), changes.borrow()] {
        let _: &Option<String> = &state.server;
        let _: Option<bool> = state.tunnel;
        let _: bool = state.without_nats;
        let _: &BTreeMap<Code, String> = &state.conditions;
        let _: &Expiries = &state.expiries;
        let _: u64 = state.plan_generation;
        let _: &DeviceRecord = &state.record;
        let _: &BTreeMap<DeploymentName, WorkloadStatus> = &state.workloads;
        let _: &Option<UpgradeStatus> = &state.upgrade;
        let _: Vec<String> = state.failures();
        let _: Vec<String> = state.warnings();
        let _: Vec<Condition> = state.wire_conditions();
    }
}
