//! The catalogue as Prometheus' HTTP service discovery, and the fleet as metrics.

use super::{Params, Refusal, not_loaded};
use crate::control::state::health::{self, Health};
use crate::control::state::view::Liveness;
use crate::hub::cache::{Board, FleetCache, plain};
use crate::hub::discovery::catalogue::Instance;
use crate::net::address::HostPort;
use crate::protocol::labels::Labels;
use crate::protocol::names::PortName;
use crate::protocol::rollout::State;
use crate::sys::clock;
use axum::Json;
use axum::extract::{self, Query};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;
use serde_json::{Value, json};
use std::sync::Arc;

/// The parameters `service` and `tag` each narrow the targets.
pub(super) async fn discover(
    extract::State(cache): extract::State<Arc<FleetCache>>,
    Query(filter): Query<Params>,
) -> Result<Json<Value>, Refusal> {
    let catalogue =
        cache.catalogue.borrow().clone().ok_or_else(|| not_loaded(cache.why_not_loaded()))?;
    let wanted = catalogue
        .services
        .iter()
        .filter(|(name, _)| filter.get("service").is_none_or(|wanted| wanted == name.as_str()))
        .flat_map(|(name, instances)| instances.iter().map(move |one| (name, one)))
        .filter(|(_, one)| filter.get("tag").is_none_or(|tag| one.tags.contains(tag)));
    let groups = cache.read(|board| wanted.map(|(name, one)| group(board, name, one)).collect());
    groups.map(Json).map_err(not_loaded)
}

fn group(board: &Board, service: &PortName, one: &Instance) -> Value {
    let own = [
        ("name", board.fleet.bucket.fleet.to_string()),
        ("service", service.to_string()),
        ("deployment", one.deployment.to_string()),
        ("device", one.device.to_string()),
        ("canary", one.is_canary.to_string()),
        ("tags", format!(",{},", one.tags.join(","))),
    ];
    let mut labels = Labels::from(own.map(|(name, value)| (format!("__meta_fleet_{name}"), value)));
    for (key, value) in board.snapshot().find(&one.device).iter().flat_map(|one| one.labels.iter())
    {
        let key = key.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        labels.insert(format!("__meta_fleet_label_{key}"), value.clone());
    }
    let target = HostPort { host: one.address.clone(), port: one.port };
    json!({ "targets": [target.to_string()], "labels": labels })
}

/// A device could make up any number of series.
const PER_DEVICE: usize = 16;
const ORPHANS: usize = 100;

type Gauges<const N: usize> = Family<[(&'static str, String); N], Gauge>;

fn gauges<const N: usize>(
    registry: &mut Registry,
    name: &str,
    help: &str,
    labels: [&'static str; N],
) -> impl Fn([&str; N], i64) + use<N> {
    let family = Gauges::<N>::default();
    registry.register(name, help, family.clone());
    move |values, amount| {
        _ = family
            .get_or_create(&std::array::from_fn(|index| (labels[index], values[index].into())))
            .inc_by(amount)
    }
}

pub(super) fn register(cache: &FleetCache, registry: &mut Registry) {
    let is_current = cache.read(|board| {
        devices(board, registry);
        rollouts(board, registry);
        verdicts(board, registry);
        stores(board, registry);
        board.doubt().is_none()
    });
    registry.register(
        "fleet_current",
        "Whether the hub has read the fleet and is following it",
        ConstGauge::new(i64::from(is_current == Ok(true))),
    );
    let instances = gauges(
        registry,
        "service_instances",
        "Healthy instances in the catalogue",
        ["deployment", "service"],
    );
    for (deployment, services) in
        cache.catalogue.borrow().iter().flat_map(|catalogue| &catalogue.declared)
    {
        services.iter().for_each(|(service, (_, count))| {
            instances([deployment.as_str(), service.as_str()], *count as i64)
        });
    }
}

fn devices(board: &Board, registry: &mut Registry) {
    let totals = gauges(registry, "devices", "Devices, by status", ["status"]);
    let up = gauges(registry, "device_up", "Whether the device is online", ["device"]);
    let seen = gauges(
        registry,
        "device_last_seen_timestamp_seconds",
        "Its last heartbeat, by the clock of NATS",
        ["device"],
    );
    let conditions = gauges(
        registry,
        "device_condition",
        "The conditions of devices that are online",
        ["device", "code"],
    );
    let workloads = gauges(
        registry,
        "workloads",
        "Online devices, by the state of a deployment there",
        ["deployment", "state"],
    );
    const UNKNOWN: &str = "unknown";
    let statuses = [Liveness::Online, Liveness::Offline, Liveness::Stopped].map(Liveness::as_str);
    statuses.into_iter().chain([UNKNOWN]).for_each(|status| totals([status], 0));
    for (id, row) in &board.rows {
        let liveness = row.basis.and_then(|basis| basis.liveness);
        totals([liveness.map_or(UNKNOWN, Liveness::as_str)], 1);
        let Some(device) = board.fleet.watch.view.device(id) else { continue };
        seen([id.as_str()], clock::since_epoch(device.last_seen).as_secs() as i64);
        let Some(liveness) = liveness else { continue };
        up([id.as_str()], (liveness == Liveness::Online).into());
        if liveness == Liveness::Online {
            device
                .info
                .conditions
                .iter()
                .take(PER_DEVICE)
                .for_each(|one| conditions([id.as_str(), plain(&one.code)], 1));
            let planned = device
                .info
                .workloads
                .iter()
                .filter(|one| board.fleet.plan.entry(&one.name).is_some());
            planned.for_each(|one| workloads([one.name.as_str(), &one.state.to_string()], 1));
        }
    }
}

fn rollouts(board: &Board, registry: &mut Registry) {
    let rollouts = gauges(
        registry,
        "rollout",
        "Rollouts that are staged, running, undriven, paused, or halted with nothing applied since",
        ["name", "state"],
    );
    for (name, verdict) in board.rollouts() {
        let course = match name {
            Some(name) => board.fleet.plan.entry(name).and_then(|entry| entry.course()),
            None => board.fleet.upgrades.orders.last().map(|order| &order.course),
        };
        let state = match course.map(|course| course.state) {
            _ if verdict.has(health::UNDONE) => continue,
            Some(State::Running) if !board.is_driven(course) => "undriven",
            Some(state) if !verdict.has(health::HALTED) => state.as_str(),
            _ => State::Halted.as_str(),
        };
        rollouts([name.map_or("fleet-agent", |name| name.as_str()), state], 1);
    }
}

fn verdicts(board: &Board, registry: &mut Registry) {
    let totals = gauges(registry, "devices_by_health", "Devices, by health", ["health"]);
    let problems = gauges(
        registry,
        "device_problem",
        "Why a device is not well",
        ["device", "health", "code", "deployment"],
    );
    let deployments =
        gauges(registry, "deployment_health", "Each deployment's health", ["deployment", "health"]);
    let (mut named, mut orphans) = (board.snapshot().by_deployment(|_| true), 0..ORPHANS);
    named.retain(|name, _| board.fleet.plan.entry(name).is_some() || orphans.next().is_some());
    Health::ALL.iter().for_each(|health| totals([health.as_str()], 0));
    for (id, row) in &board.rows {
        totals([row.health().as_str()], 1);
        let troubles = row.problems.iter().filter(|one| !one.health.is_well());
        for one in troubles.take(PER_DEVICE).filter(|_| !board.is_cut_off) {
            let planned = one.deployment.as_ref().filter(|name| named.contains_key(name));
            let name = planned.map_or("", |name| name.as_str());
            problems([id.as_str(), one.health.as_str(), &one.code, name], 1);
        }
    }
    for (name, devices) in &named {
        let verdict = board.deployment_verdict(board.snapshot().among(devices), name);
        deployments([name.as_str(), verdict.health().as_str()], 1);
    }
}

fn stores(board: &Board, registry: &mut Registry) {
    let used = gauges(registry, "store_bytes", "What each store on the server holds", ["store"]);
    let limits = gauges(registry, "store_limit_bytes", "What it can hold", ["store"]);
    for gauge in &board.reading.gauges {
        used([gauge.store], gauge.usage.bytes as i64);
        gauge.usage.limit.iter().for_each(|limit| limits([gauge.store], *limit as i64));
    }
}
