//! Devices and their events, for the page.

use crate::control::state::capacity::Gauge;
use crate::control::state::events::DatedEvent;
use crate::control::state::explain::explain;
use crate::control::state::health::{self, Health, Verdict};
use crate::control::state::view::Liveness;
use crate::hub::cache::{Board, Filter, Noted, Page, Row, memory_percent};
use crate::protocol::labels::Labels;
use crate::protocol::names::DeviceId;
use crate::sys::clock;
use serde::Serialize;
use serde_json::{Value, json};
use std::borrow::Cow;
use std::collections::BTreeSet;

const EVENTS: usize = 100;
const DEVICE_EVENTS: usize = 20;

#[derive(Serialize)]
struct Line<'a> {
    id: &'a DeviceId,
    health: Health,
    problems: &'a [Noted],
    labels: Cow<'a, Labels>,
    /// Otherwise the figures are old.
    is_online: bool,
    seen: Option<u64>,
    cpu: Option<u8>,
    memory: Option<u8>,
    temperature: Option<f32>,
    agent: Option<&'a str>,
}

/// After a wipe of the server, there is no heartbeat for a while.
fn line<'a>(board: &'a Board, id: &'a DeviceId, row: &'a Row) -> Line<'a> {
    let member = board.snapshot().find(id);
    let device = member.as_ref().map(|member| member.device);
    Line {
        id,
        health: row.health(),
        problems: &row.problems,
        labels: member.map(|member| member.labels).unwrap_or_default(),
        is_online: row.basis.is_some_and(|basis| basis.liveness == Some(Liveness::Online)),
        seen: device.map(|one| clock::unix_millis(one.last_seen)),
        cpu: device.and_then(|one| Some(one.info.usage.cpu_percent?.round() as u8)),
        memory: device.and_then(memory_percent),
        temperature: device.and_then(|one| one.info.usage.temperature_c),
        agent: device.map(|one| &*one.info.agent_version),
    }
}

#[derive(Serialize)]
pub(super) struct Changes<'a> {
    fleet: &'a str,
    epoch: u32,
    version: u64,
    now: u64,
    is_cut_off: bool,
    /// Why the hub is not following the fleet.
    doubt: Option<String>,
    /// The codes of the rollouts that are not well, each with its health.
    rollouts: Vec<(Health, String)>,
    /// Of stores that are nearly full.
    warnings: Vec<String>,
    devices: Vec<Line<'a>>,
}

/// With the devices that have changed since `version`.
pub(super) fn changes(board: &Board, version: u64) -> Changes<'_> {
    let changed = board.rows.iter().filter(|(_, row)| row.version > version);
    let rollouts = board.rollouts().into_iter().flat_map(|(_, Verdict(problems))| problems);
    Changes {
        fleet: board.fleet.bucket.fleet.as_str(),
        epoch: board.epoch,
        version: board.version,
        now: clock::unix_millis(board.fleet.watch.now()),
        is_cut_off: board.is_cut_off,
        doubt: board.doubt(),
        rollouts: rollouts
            .filter(|one| !one.health.is_well())
            .map(|one| (one.health, one.code))
            .collect(),
        warnings: board.reading.gauges.iter().filter_map(Gauge::warning).collect(),
        devices: changed.map(|(id, row)| line(board, id, row)).collect(),
    }
}

pub(super) fn detail(board: &Board, id: &DeviceId) -> Option<Value> {
    let fleet = board.snapshot();
    let member = fleet.find(id)?;
    let row = board.rows.get(id)?;
    let planned = fleet.plan.entries().map(|(name, _)| name);
    let names: BTreeSet<_> =
        planned.chain(member.device.info.workloads.iter().map(|one| &one.name)).collect();
    let deployments = names.into_iter().map(|name| {
        let why = explain(fleet, &member, name);
        let health = match health::of_workload(fleet, &member, name) {
            _ if why.state.is_some() && member.liveness != Liveness::Online => Health::Offline,
            Some(problem) => problem.health,
            None if why.state.is_none() || !member.can_run() => Health::Resting,
            None if board.is_cut_off => Health::Unknown,
            None => Health::Fine,
        };
        json!({ "name": name, "health": health, "state": why.word(), "reason": why.reason })
    });
    let own = Filter { device: Some(id.clone()), ..Filter::default() };
    Some(json!({
        "line": line(board, id, row),
        "info": member.info(),
        "problems": board.verdict(id).0,
        "deployments": Value::from_iter(deployments),
        "samples": row.samples,
        "history": page(board, board.history.page(&own, DEVICE_EVENTS)),
    }))
}

pub(super) fn events(board: &Board, filter: &Filter) -> Value {
    page(board, board.history.page(filter, EVENTS))
}

fn page(board: &Board, page: Page) -> Value {
    json!({
        "events": Value::from_iter(page.events.iter().map(DatedEvent::json)),
        "matching": page.matching,
        "next": page.next.map(|(time, serial)| format!("{time}-{serial}")),
        "cut_before": page.cut_before,
        "is_loaded": board.has_events,
    })
}
