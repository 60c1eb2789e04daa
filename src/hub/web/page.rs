//! What the page asks for. It ships with the page, and is no interface for others.

use super::{Params, Refusal, not_found, not_loaded};
use crate::control::rollout::driver::RolloutDriver;
use crate::control::rollout::subject::RolloutSubject;
use crate::control::state::events::DatedEvent;
use crate::control::state::explain::explain;
use crate::control::state::status::{self, DeploymentStatus, Phase};
use crate::control::state::view::Device;
use crate::hub::cache::{Board, FleetCache, Health, Row, memory_percent};
use crate::hub::discovery::catalogue::Catalogue;
use crate::protocol::labels::Labels;
use crate::protocol::names::{DeploymentName, DeviceId};
use crate::protocol::plan::Entry;
use crate::protocol::selector::Selector;
use crate::sys::clock;
use axum::extract::{Path, Query, State};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use hyper::StatusCode;
use serde::Serialize;
use serde_json::{Value, json};
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::SystemTime;

/// How many devices in trouble each list names.
const TROUBLED: usize = 10;

fn millis(time: SystemTime) -> u64 {
    clock::since_epoch(time).as_millis() as u64
}

#[derive(Serialize)]
struct Line<'a> {
    id: &'a DeviceId,
    health: Health,
    problems: &'a [String],
    labels: &'a Labels,
    seen: u64,
    cpu: Option<u8>,
    memory: Option<u8>,
    temperature: Option<f32>,
    agent: &'a str,
}

fn line<'a>(device: &'a Device, row: &'a Row) -> Line<'a> {
    let info = &device.info;
    let usage = &device.info.usage;
    Line {
        id: &info.device_id,
        health: row.health,
        problems: &row.problems,
        labels: &info.labels,
        seen: millis(device.last_seen),
        cpu: usage.cpu_percent.map(|percent| percent.round() as u8),
        memory: memory_percent(device),
        temperature: usage.temperature_c,
        agent: &info.agent_version,
    }
}

#[derive(Serialize)]
struct Changes<'a> {
    fleet: &'a str,
    epoch: u32,
    version: u64,
    now: u64,
    is_cut_off: bool,
    devices: Vec<Line<'a>>,
}

/// The devices that have changed since the page's `version`, or all if its `epoch` is another.
fn changes<'a>(board: &'a Board, seen: &Params) -> Changes<'a> {
    let number = |name: &str| seen.get(name)?.parse::<u64>().ok();
    let since =
        number("version").filter(|_| number("epoch") == Some(board.epoch.into())).unwrap_or(0);
    let changed = board.rows.iter().filter(|(_, row)| row.version > since);
    Changes {
        fleet: board.fleet.bucket.fleet.as_str(),
        epoch: board.epoch,
        version: board.version,
        now: millis(board.fleet.watch.now()),
        is_cut_off: board.is_cut_off,
        devices: changed
            .filter_map(|(id, row)| Some(line(board.fleet.watch.view.device(id)?, row)))
            .collect(),
    }
}

fn device(board: &Board, id: &str) -> Option<Value> {
    let id = id.parse().ok()?;
    let member = board.fleet.snapshot().find(&id)?;
    let row = board.rows.get(&id)?;
    let planned = board.fleet.plan.entries().map(|(name, _)| name);
    let names: BTreeSet<_> =
        planned.chain(member.device.info.workloads.iter().map(|one| &one.name)).collect();
    let deployments = names.into_iter().map(|name| {
        let why = explain(board.fleet.snapshot(), &member, name);
        json!({ "name": name, "state": why.word(), "reason": why.reason })
    });
    Some(json!({
        "line": line(member.device, row),
        "info": member.device.info,
        "deployments": Value::from_iter(deployments),
        "samples": row.samples,
        "events": events(row.events.iter()),
    }))
}

/// The latest first.
fn events<'a>(all: impl Iterator<Item = &'a DatedEvent>) -> Value {
    let mut all: Vec<_> = all.collect();
    all.sort_by_key(|one| one.time);
    all.into_iter().rev().map(DatedEvent::json).collect()
}

/// Devices counted by phase and state, with the first few that are in trouble.
fn tally(devices: &[(DeviceId, DeploymentStatus)]) -> Value {
    let counts = status::tally(devices.iter().map(|(_, status)| status))
        .into_iter()
        .map(|(phase, state, count)| json!({ "phase": phase, "state": state, "count": count }));
    let troubled =
        devices.iter().filter(|(_, status)| status.phase <= Phase::Struggling).take(TROUBLED).map(
            |(id, one)| json!({ "id": id, "state": one.state.to_string(), "reason": one.reason }),
        );
    json!({ "counts": Value::from_iter(counts), "troubled": Value::from_iter(troubled) })
}

fn rollout(board: &Board, subject: &RolloutSubject) -> Option<Value> {
    let fleet = board.fleet.snapshot();
    let report =
        RolloutDriver::glance(fleet, subject, board.is_driven(subject.progress(fleet)?.id))?;
    let waves = report.waves.iter().map(
        |wave| json!({ "wave": wave.wave, "begun": wave.has_begun, "tally": tally(&wave.devices) }),
    );
    Some(json!({
        "state": report.state,
        "driven": report.is_driven,
        "waves": Value::from_iter(waves),
        "unreached": report.unreached,
    }))
}

fn deployment(board: &Board, catalogue: &Catalogue, name: &DeploymentName, entry: &Entry) -> Value {
    let statuses = status::statuses(board.fleet.snapshot(), name);
    let statuses: Vec<_> = statuses.map(|(member, status)| (member.id().clone(), status)).collect();
    let images = board.planned().outline(entry).into_iter().flat_map(|outline| &outline.images);
    let services = catalogue
        .declared
        .get(name)
        .into_iter()
        .flatten()
        .map(|(name, (_, count))| json!({ "name": name, "instances": count }));
    json!({
        "name": name,
        "selector": entry.selector,
        "version": entry.spec.short(),
        "images": Value::from_iter(images.map(|image| image.brief())),
        "services": Value::from_iter(services),
        "tally": tally(&statuses),
        "rollout": rollout(board, &RolloutSubject::Deployment(name.clone())),
        "halted": board.planned().halts.get(name),
    })
}

/// With `only_moving`, those that have a rollout or were halted. The agent's upgrade counts as one.
fn deployments(board: &Board, catalogue: &Catalogue, only_moving: bool) -> Value {
    let is_wanted = |(name, entry): &(&DeploymentName, &Entry)| {
        !only_moving || entry.rollout.is_some() || board.planned().halts.contains_key(*name)
    };
    let order = board
        .planned()
        .upgrades
        .orders
        .last()
        .filter(|order| order.course.is_under_way() || order.halted.is_some());
    let upgrade = order.map(|order| {
        let rollout = rollout(board, &RolloutSubject::Agent).filter(|_| order.halted.is_none());
        json!({
            "name": "fleet-agent",
            "selector": order.selector,
            "version": order.version,
            "images": [],
            "services": [],
            "tally": null,
            "rollout": rollout,
            "halted": order.halted,
        })
    });
    board
        .fleet
        .plan
        .entries()
        .filter(is_wanted)
        .map(|(name, entry)| deployment(board, catalogue, name, entry))
        .chain(upgrade)
        .collect()
}

type Cache = State<Arc<FleetCache>>;
type Answer<T = Json<Value>> = Result<T, Refusal>;

pub(super) fn routes() -> Router<Arc<FleetCache>> {
    Router::new()
        .route("/devices", get(get_changes))
        .route("/devices/{id}", get(get_device))
        .route("/select", get(get_selection))
        .route("/deployments", get(|cache| get_deployments(cache, false)))
        .route("/rollouts", get(|cache| get_deployments(cache, true)))
        .route("/events", get(get_events))
        .fallback(async || not_found("no such page"))
}

async fn get_changes(State(cache): Cache, Query(seen): Query<Params>) -> Answer<Response> {
    cache.read(|board| Json(changes(board, &seen)).into_response()).map_err(not_loaded)
}

async fn get_device(State(cache): Cache, Path(id): Path<String>) -> Answer {
    let found = cache.read(|board| device(board, &id)).map_err(not_loaded)?;
    found.map(Json).ok_or_else(|| not_found("this fleet has no such device"))
}

async fn get_selection(State(cache): Cache, Query(given): Query<Params>) -> Answer {
    let selector: Selector = given
        .get("selector")
        .map_or("", String::as_str)
        .parse()
        .map_err(|cause| Refusal(StatusCode::BAD_REQUEST, cause))?;
    let ids = |board: &Board| {
        let all = board.fleet.watch.view.devices().map(|device| &device.info);
        all.filter(|info| selector.matches(&info.labels))
            .map(|info| info.device_id.as_str())
            .collect()
    };
    cache.read(ids).map(Json).map_err(not_loaded)
}

async fn get_deployments(State(cache): Cache, only_moving: bool) -> Answer {
    let catalogue = cache.catalogue.borrow().clone().unwrap_or_default();
    cache.read(|board| Json(deployments(board, &catalogue, only_moving))).map_err(not_loaded)
}

async fn get_events(State(cache): Cache) -> Answer {
    cache.read(|board| Json(events(board.events.iter()))).map_err(not_loaded)
}
