//! The catalogue as Prometheus' HTTP service discovery, and the fleet as metrics.

use super::{Answer, Query, json, not_loaded};
use crate::control::view::Liveness;
use crate::hub::catalogue::Instance;
use crate::hub::lookout::{Board, Lookout, plain};
use crate::net::address::HostPort;
use crate::protocol::labels::Labels;
use crate::protocol::rollout::State;
use crate::sys::clock;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;
use serde_json::{Value, json};

pub const DISCOVERY: &str = "/sd";

/// `service` and `tag` narrow it.
pub fn discover(lookout: &Lookout, query: &Query) -> Answer {
    let catalogue =
        lookout.catalogue.borrow().clone().ok_or_else(|| not_loaded(lookout.why_not_loaded()))?;
    let services = catalogue
        .services
        .iter()
        .filter(|(name, _)| query.get("service").is_none_or(|wanted| wanted == name.as_str()));
    let all = services.flat_map(|(name, instances)| instances.iter().map(move |one| (name, one)));
    let wanted = all.filter(|(_, one)| query.get("tag").is_none_or(|tag| one.tags.contains(tag)));
    let groups = lookout.read(|board| {
        let group = |(service, one): (_, &Instance)| {
            let own = [
                ("name", lookout.fleet.to_string()),
                ("service", ToString::to_string(service)),
                ("deployment", one.deployment.to_string()),
                ("device", one.device.to_string()),
                ("canary", one.is_canary.to_string()),
                ("tags", format!(",{},", one.tags.join(","))),
            ];
            let of_device = board.census.watch.view.device(&one.device).into_iter().flat_map(|device| &device.info.labels);
            let of_device = of_device.map(|(key, value)| (format!("__meta_fleet_label_{}", key.replace(|c: char| !c.is_ascii_alphanumeric(), "_")), value.clone()));
            let labels: Labels = own.into_iter().map(|(name, value)| (format!("__meta_fleet_{name}"), value)).chain(of_device).collect();
            json!({ "targets": [HostPort { host: one.address.clone(), port: one.port }.to_string()], "labels": labels })
        };
        Value::from_iter(wanted.map(group))
    });
    Ok(json(&groups.map_err(not_loaded)?))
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

pub fn register(lookout: &Lookout, registry: &mut Registry) {
    let is_current = lookout.read(|board| {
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
        lookout.catalogue.borrow().iter().flat_map(|catalogue| &catalogue.declared)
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
        let (Some(device), Some((liveness, ..))) = (board.census.watch.view.device(id), row.basis)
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
                .filter(|one| board.census.plan.entry(&one.name).is_some());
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
    let (planned, agent) = (
        board.planned(),
        board.planned().upgrades.orders.last().map(|order| ("fleet-agent", &order.course)),
    );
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
