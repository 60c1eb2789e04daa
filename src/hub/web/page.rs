//! What the page asks for. It ships with the page, and is no interface for others.

use super::{Answer, Query, json, not_loaded};
use crate::control::events::DatedEvent;
use crate::control::outlook::{self, Outlook, Phase};
use crate::control::rollout::{Follower, Subject};
use crate::control::view::Device;
use crate::control::why;
use crate::hub::catalogue::Catalogue;
use crate::hub::lookout::{Board, Health, Lookout, Row, memory_percent};
use crate::protocol::labels::Labels;
use crate::protocol::names::{DeploymentName, DeviceId};
use crate::protocol::plan::Entry;
use crate::protocol::selector::Selector;
use crate::sys::clock;
use hyper::StatusCode;
use serde::Serialize;
use serde_json::{Value, json};
use std::collections::{BTreeMap, BTreeSet};
use std::time::SystemTime;

/// Of the devices that something is wrong with, in each list.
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
    let (info, usage) = (&device.info, &device.info.usage);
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

/// The devices that have changed since the `version` of the asker, or all if its `epoch` is another.
fn changes<'a>(board: &'a Board, query: &Query) -> Changes<'a> {
    let number = |name| query.get(name).and_then(|given| given.parse::<u64>().ok());
    let since =
        number("version").filter(|_| number("epoch") == Some(board.epoch.into())).unwrap_or(0);
    let changed = board.rows.iter().filter(|(_, row)| row.version > since);
    Changes {
        fleet: board.census.bucket.fleet.as_str(),
        epoch: board.epoch,
        version: board.version,
        now: millis(board.census.watch.now()),
        is_cut_off: board.is_cut_off,
        devices: changed
            .filter_map(|(id, row)| Some(line(board.census.watch.view.device(id)?, row)))
            .collect(),
    }
}

fn device(board: &Board, id: &str) -> Option<Value> {
    let id = id.parse().ok()?;
    let (member, row) = (board.census.find(&id)?, board.rows.get(&id)?);
    let planned = board.census.plan.entries().map(|(name, _)| name);
    let names: BTreeSet<_> =
        planned.chain(member.device.info.workloads.iter().map(|one| &one.name)).collect();
    let deployments = names.into_iter().map(|name| {
        let (state, reason) = why::explain(&board.census, &member, name);
        json!({ "name": name, "state": state, "reason": reason })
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
fn tally<'a>(devices: impl Iterator<Item = (&'a DeviceId, &'a Outlook)>) -> Value {
    let (mut counts, mut troubled) = (BTreeMap::<_, u32>::new(), Vec::new());
    for (id, outlook) in devices {
        *counts.entry((std::cmp::Reverse(outlook.phase), &outlook.state)).or_default() += 1;
        if outlook.phase <= Phase::Struggling && troubled.len() < TROUBLED {
            troubled.push(json!({ "id": id, "state": outlook.state, "reason": outlook.reason }));
        }
    }
    let counts = counts
        .iter()
        .map(|((phase, state), count)| json!({ "phase": phase.0, "state": state, "count": count }));
    json!({ "counts": Value::from_iter(counts), "troubled": troubled })
}

fn rollout(board: &Board, subject: &Subject) -> Option<Value> {
    let report = Follower::glance(
        &board.census,
        subject,
        board.is_driven(subject.course(&board.census)?.id),
    )?;
    let waves = report.waves.iter().map(|wave| json!({ "wave": wave.wave, "begun": wave.has_begun, "tally": tally(wave.devices.iter().map(|(id, outlook)| (id, outlook))) }));
    Some(
        json!({ "state": report.state, "driven": report.is_driven, "waves": Value::from_iter(waves), "unreached": report.unreached }),
    )
}

fn deployment(board: &Board, catalogue: &Catalogue, name: &DeploymentName, entry: &Entry) -> Value {
    let outlooks: Vec<_> = outlook::survey(&board.census, name)
        .map(|(member, outlook)| (member.id(), outlook))
        .collect();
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
        "images": Value::from_iter(board.planned().outline(entry).into_iter().flat_map(|outline| &outline.images).map(|image| image.brief())),
        "services": Value::from_iter(services),
        "tally": tally(outlooks.iter().map(|(id, outlook)| (*id, outlook))),
        "rollout": rollout(board, &Subject::Deployment(name.clone())),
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
        let rollout = rollout(board, &Subject::Agent).filter(|_| order.halted.is_none());
        json!({ "name": "fleet-agent", "selector": order.selector, "version": order.version, "images": [], "services": [], "tally": null, "rollout": rollout, "halted": order.halted })
    });
    board
        .census
        .plan
        .entries()
        .filter(is_wanted)
        .map(|(name, entry)| deployment(board, catalogue, name, entry))
        .chain(upgrade)
        .collect()
}

pub fn answer(lookout: &Lookout, path: &str, query: &Query) -> Answer {
    let catalogue = lookout.catalogue.borrow().clone().unwrap_or_default();
    let read = |board: &Board| {
        Ok(match path.split('/').skip(2).collect::<Vec<_>>()[..] {
            ["devices"] => json(&changes(board, query)),
            ["devices", id] => json(
                &device(board, id)
                    .ok_or((StatusCode::NOT_FOUND, "this fleet has no such device".into()))?,
            ),
            ["select"] => {
                let selector: Selector = query
                    .get("selector")
                    .map_or("", String::as_str)
                    .parse()
                    .map_err(|cause| (StatusCode::BAD_REQUEST, cause))?;
                let all = board.census.watch.view.devices().map(|device| &device.info);
                json(&Vec::from_iter(
                    all.filter(|info| selector.matches(&info.labels)).map(|info| &info.device_id),
                ))
            }
            ["deployments"] => json(&deployments(board, &catalogue, false)),
            ["rollouts"] => json(&deployments(board, &catalogue, true)),
            ["events"] => json(&events(board.events.iter())),
            _ => return Err((StatusCode::NOT_FOUND, "no such page".into())),
        })
    };
    lookout.read(read).map_err(not_loaded)?
}
