//! The catalogue as Prometheus' HTTP service discovery, and the fleet as metrics.

use super::{Params, Refusal, not_loaded};
use crate::control::state::view::Liveness;
use crate::hub::cache::{Basis, Board, FleetCache, plain};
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
    for (key, value) in board
        .fleet
        .watch
        .view
        .device(&one.device)
        .into_iter()
        .flat_map(|device| &device.info.labels)
    {
        let key = key.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        labels.insert(format!("__meta_fleet_label_{key}"), value.clone());
    }
    let target = HostPort { host: one.address.clone(), port: one.port };
    json!({ "targets": [target.to_string()], "labels": labels })
}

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
        !board.is_cut_off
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
    [Liveness::Online, Liveness::Offline, Liveness::Stopped]
        .into_iter()
        .for_each(|status| totals([status.as_str()], 0));
    for (id, row) in &board.rows {
        let (Some(device), Some(Basis { liveness, .. })) =
            (board.fleet.watch.view.device(id), row.basis)
        else {
            continue;
        };
        totals([liveness.as_str()], 1);
        up([id.as_str()], (liveness == Liveness::Online).into());
        seen([id.as_str()], clock::since_epoch(device.last_seen).as_secs() as i64);
        if liveness == Liveness::Online {
            // A device could make up any number of series.
            device
                .info
                .conditions
                .iter()
                .take(16)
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
    let planned = board.planned();
    let agent = board.planned().upgrades.orders.last().map(|order| ("fleet-agent", &order.course));
    for (name, course) in planned
        .plan
        .entries()
        .filter_map(|(name, entry)| Some((name.as_str(), entry.course()?)))
        .chain(agent)
    {
        match course.state {
            State::Done => {}
            State::Running if !board.is_driven(course.id) => rollouts([name, "undriven"], 1),
            state => rollouts([name, state.as_str()], 1),
        }
    }
    let returned = planned
        .halts
        .keys()
        .filter(|name| planned.plan.entry(name).is_some_and(|entry| entry.rollout.is_none()));
    returned.for_each(|name| rollouts([name.as_str(), State::Halted.as_str()], 1));
}
