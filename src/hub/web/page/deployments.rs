//! Deployments and their rollouts, for the page.

use crate::control::rollout::driver::RolloutDriver;
use crate::control::rollout::subject::RolloutSubject;
use crate::control::state::health::{self, Verdict};
use crate::control::state::status::{self, DeploymentStatus, Phase};
use crate::control::state::view::Device;
use crate::hub::cache::Board;
use crate::hub::discovery::catalogue::Catalogue;
use crate::protocol::names::{DeploymentName, DeviceId};
use crate::sys::clock;
use serde_json::{Value, json};

/// How many devices in trouble each list names.
const TROUBLED: usize = 10;

/// Devices counted by phase and state, with the worst few that are in trouble.
fn tally(devices: &[(DeviceId, DeploymentStatus)]) -> Value {
    let counts = status::tally(devices.iter().map(|(_, status)| status))
        .into_iter()
        .map(|(phase, state, count)| json!({ "phase": phase, "state": state, "count": count }));
    let mut troubled =
        Vec::from_iter(devices.iter().filter(|(_, one)| one.phase <= Phase::Struggling));
    troubled.sort_by_key(|(_, one)| one.phase);
    let unnamed = troubled.len().saturating_sub(TROUBLED);
    let troubled = troubled
        .into_iter()
        .take(TROUBLED)
        .map(|(id, one)| json!({ "id": id, "state": one.state.to_string(), "reason": one.reason }));
    let download =
        status::downloads(devices.iter().map(|(_, status)| status)).map(|sum| sum.to_string());
    json!({ "download": download, "counts": Value::from_iter(counts), "troubled": Value::from_iter(troubled), "unnamed": unnamed })
}

fn waves(board: &Board, subject: &RolloutSubject) -> Option<Value> {
    let fleet = board.snapshot();
    let course = subject.progress(fleet).filter(|course| course.is_under_way());
    let report = RolloutDriver::glance(fleet, subject, board.is_driven(Some(course?)))?;
    let waves = report.waves.iter().map(
        |wave| json!({ "wave": wave.wave, "begun": wave.has_begun, "tally": tally(&wave.devices) }),
    );
    Some(Value::from_iter(waves))
}

fn deployment(
    board: &Board,
    catalogue: &Catalogue,
    name: &DeploymentName,
    devices: &[&Device],
) -> Value {
    let fleet = board.snapshot().among(devices);
    let entry = fleet.plan.entry(name);
    let statuses = status::statuses(fleet, name);
    let statuses: Vec<_> = statuses.map(|(member, status)| (member.id().clone(), status)).collect();
    let outline = entry.and_then(|entry| board.reading.planned.outline(entry));
    let images = outline.into_iter().flat_map(|outline| &outline.images);
    let services = catalogue.declared.get(name).into_iter().flatten();
    let services = services.map(|(name, (_, count))| json!({ "name": name, "instances": count }));
    let halt = board.reading.stored.halts.get(name).map(|halt| {
        json!({ "reason": halt.reason, "version": halt.spec.short(), "at": clock::unix_millis(halt.at) })
    });
    json!({
        "name": name,
        "selector": entry.map(|entry| &entry.selector),
        "version": entry.map(|entry| entry.spec.short()),
        "problems": board.deployment_verdict(fleet, name).0,
        "images": Value::from_iter(images.map(|image| image.brief())),
        "services": Value::from_iter(services),
        "tally": tally(&statuses),
        "waves": waves(board, &RolloutSubject::Deployment(name.clone())),
        "halt": halt,
    })
}

fn upgrade(board: &Board, verdict: &Verdict) -> Option<Value> {
    let order = board.fleet.upgrades.orders.last()?;
    let reason = order.halted.as_ref().filter(|_| verdict.has(health::HALTED));
    Some(json!({
        "name": "fleet-agent",
        "selector": order.selector,
        "version": order.version,
        "problems": verdict.0,
        "images": [],
        "services": [],
        "tally": null,
        "waves": waves(board, &RolloutSubject::Agent),
        "halt": reason.map(|reason| json!({ "reason": reason, "version": order.version })),
    }))
}

/// With `only_moving`, those whose rollout is unfinished or has failed. The agent's upgrade counts as one.
pub(super) fn list(board: &Board, catalogue: &Catalogue, only_moving: bool) -> Value {
    let mut rollouts = board.rollouts();
    rollouts.retain(|(_, verdict)| !verdict.has(health::UNDONE));
    if only_moving && rollouts.is_empty() {
        return json!([]);
    }
    let all = board.snapshot().by_deployment(|name| {
        !only_moving || rollouts.iter().any(|(moving, _)| *moving == Some(name))
    });
    let agent = rollouts.iter().find(|(name, _)| name.is_none());
    let upgrade = agent.and_then(|(_, verdict)| upgrade(board, verdict));
    all.iter()
        .map(|(name, devices)| deployment(board, catalogue, name, devices))
        .chain(upgrade)
        .collect()
}
