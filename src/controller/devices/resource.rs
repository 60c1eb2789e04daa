//! A device as a `Device` resource. It has nothing that changes with each heartbeat. Pure.

use crate::control::state::health::{self, Health, Problem};
use crate::control::state::snapshot::{FleetSnapshot, Member};
use crate::control::state::view::Liveness;
use crate::controller::api::{camel, message};
use crate::protocol::labels::{self, Labels};
use crate::protocol::names::{DeviceId, FleetName};
use crate::protocol::workload::{PodState, WorkloadState, WorkloadStatus};
use crate::sys::{clock, text};
use serde_json::{Value, json};

const MAX_CONDITIONS: usize = 16;

/// Kubernetes takes no capital and no `_`. An id that has some gets a dot, which no id has, and a
/// number with a bit for each such place. So no two ids share a name.
pub(super) fn name(id: &DeviceId) -> String {
    let plain = id.as_str().to_ascii_lowercase().replace('_', "-");
    let pairs = plain.bytes().zip(id.as_str().bytes());
    match pairs.rev().fold(0u64, |bits, (ours, theirs)| bits << 1 | u64::from(ours != theirs)) {
        0 => plain,
        bits => format!("{plain}.{bits:x}"),
    }
}

fn condition(kind: &str, holds: bool, reason: &str, words: &str) -> Value {
    let status = if holds { "True" } else { "False" };
    json!({ "type": kind, "status": status, "reason": camel(reason), "message": message(words) })
}

fn workload(one: &WorkloadStatus) -> Value {
    let ready =
        one.pods.iter().filter(|pod| matches!(pod.state, PodState::Running | PodState::Done));
    json!({
        "name": one.name,
        "state": one.state,
        "verdict": one.verdict,
        "spec": message(one.running.as_ref().unwrap_or(&one.spec)),
        "ready": format!("{}/{}", ready.count(), one.pods.len()),
        "message": message(one.reason.as_deref().unwrap_or_default()),
    })
}

/// `Ready`, and one for each kind of trouble. `refused` are the labels that were left out.
fn conditions(troubles: &[&Problem], refused: &Labels) -> Vec<Value> {
    let mut all = vec![match troubles.first() {
        Some(worst) => condition("Ready", false, &worst.code, &worst.text()),
        None => condition("Ready", true, "well", ""),
    }];
    if !refused.is_empty() {
        let keys = Vec::from_iter(refused.keys().map(|key| text::quote(key))).join(", ");
        let words = format!("Kubernetes can't hold these labels: {keys}");
        all.push(condition("LabelsOmitted", true, "invalid", &words));
    }
    for one in troubles.iter().filter(|one| one.health != Health::Offline).take(MAX_CONDITIONS) {
        let kind = camel(&one.code);
        if !kind.is_empty() && all.iter().all(|other| other["type"] != kind) {
            all.push(condition(&kind, true, one.health.as_str(), &one.text()));
        }
    }
    all
}

/// Its labels, its spec and its status.
pub(super) fn content(fleet: FleetSnapshot<'_>, of: &FleetName, member: &Member<'_>) -> [Value; 3] {
    let info = &member.device.info;
    let (labels, refused): (Labels, Labels) =
        member.labels.clone().into_owned().into_iter().partition(|(key, value)| {
            labels::check_key(key).and(labels::check_value(value)).is_ok()
        });
    let verdict = health::of_device(fleet, member);
    let hardware = &info.inventory;
    let is_up =
        |one: &&WorkloadStatus| matches!(one.state, WorkloadState::Running | WorkloadState::Done);
    let is_online = member.liveness == Liveness::Online;
    let running = if is_online {
        info.workloads.iter().filter(is_up).count().to_string()
    } else {
        "?".into()
    };
    let mut status = json!({
        "state": member.liveness,
        "health": verdict.health(),
        "drained": member.cordon.drained,
        "paused": member.cordon.paused,
        "agentVersion": message(&info.agent_version),
        "conditions": conditions(&Vec::from_iter(verdict.troubles()), &refused),
        "hardware": {
            "hostname": message(&hardware.hostname),
            "os": message(&hardware.os),
            "kernel": message(&hardware.kernel),
            "arch": message(&hardware.arch),
            "model": message(hardware.model.as_deref().unwrap_or_default()),
            "cpus": hardware.cpus.to_string(),
            "memory": format!("{}Mi", hardware.memory_mib),
            "disk": format!("{}Mi", hardware.disk_mib),
            "addresses": hardware.addresses,
        },
        "running": format!("{running}/{}", info.workloads.len()),
        "workloads": Vec::from_iter(info.workloads.iter().map(workload)),
    });
    if !is_online {
        status["lastSeen"] = clock::rfc3339(member.device.last_seen).into();
    }
    [json!(labels), json!({ "id": member.id(), "fleet": of }), status]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::control::provision::kubernetes::is_label;
    use crate::control::state::fixture::TestFleet;
    use proptest::prelude::*;

    fn of(fleet: &TestFleet) -> [Value; 3] {
        content(
            fleet.snapshot(),
            &FleetName::default(),
            &fleet.snapshot().members().next().unwrap(),
        )
    }

    proptest! {
        #[test]
        fn each_id_has_a_valid_name_of_its_own(a in "[aA1]([aA_-]{0,61}[aA1])?", flip: prop::sample::Index) {
            let mut b = a.clone().into_bytes();
            let letter = flip.get_mut(&mut b);
            *letter = match *letter { b'a' => b'A', b'-' => b'_', b'_' => b'-', _ => b'a' };
            let [a, b] = [a, String::from_utf8(b).unwrap()].map(|id| name(&id.parse().unwrap()));
            prop_assert!(a.split('.').all(is_label) && a != b, "{} {}", a, b);
        }
    }

    #[test]
    fn usage_and_time_change_nothing_until_the_device_is_offline() {
        let mut fleet = TestFleet::new();
        let before = of(fleet.hear("a", json!({ "usage": { "uptime_s": 1 } })));
        fleet.fall_silent();
        assert!(of(&fleet)[2]["lastSeen"].is_string());
        let beat = json!({ "usage": { "uptime_s": 9, "cpu_percent": 3.5 }, "plan_generation": 10 });
        assert_eq!(of(fleet.hear("a", beat)), before);
    }

    #[test]
    fn a_label_that_kubernetes_would_refuse_is_reported_and_a_device_cannot_call_itself_ready() {
        let beat = json!({
            "labels": { "site": "paris", "a b": "c", "city": "zürich" },
            "conditions": [{ "code": "ready", "message": "\u{1b}[2J" }],
        });
        let [labels, _, status] = of(TestFleet::new().hear("a", beat));
        assert_eq!(labels, json!({ "site": "paris" }));
        let [ready, omitted] = &status["conditions"].as_array().unwrap()[..] else {
            panic!("{status}")
        };
        assert_eq!(ready["status"], "False");
        assert!(!ready["message"].as_str().unwrap().contains('\u{1b}'));
        assert_eq!(omitted["message"], r#"Kubernetes can't hold these labels: "a b", "city""#);
    }
}
