//! The one verdict on whether a device or a deployment is well, and why not. Every listing, `wait`,
//! the metrics and the page go by it. Pure.

use super::snapshot::{FleetSnapshot, Member};
use super::status::{self, DeploymentState, DeploymentStatus, Phase};
use super::view::Liveness;
use crate::protocol::condition::{Code, HostCode};
use crate::protocol::names::DeploymentName;
use crate::protocol::rollout::State;
use crate::protocol::upgrade::UpgradeState;
use crate::protocol::workload::WorkloadState;
use serde::Serialize;
use std::time::Duration;

/// No device can report it: only its heartbeats show it.
pub(crate) const DUPLICATE_ID: &str = "duplicate-id";
pub(crate) const HALTED: &str = "rollout-halted";
pub(crate) const UNDONE: &str = "rollout-undone";
/// A device that said goodbye this recently may only be restarting.
const RESTART_TIME: Duration = Duration::from_secs(10);

/// The worst first.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Health {
    Failing,
    Offline,
    Warning,
    Unknown,
    Updating,
    /// Drained, paused or staged, and so by someone's choice.
    Resting,
    #[default]
    Fine,
}

impl Health {
    pub(crate) const ALL: [Self; 7] = [
        Self::Failing,
        Self::Offline,
        Self::Warning,
        Self::Unknown,
        Self::Updating,
        Self::Resting,
        Self::Fine,
    ];

    /// Whether it is known that nothing is wrong.
    pub(crate) fn is_well(self) -> bool {
        self >= Self::Updating
    }

    pub(crate) fn as_str(self) -> &'static str {
        ["failing", "offline", "warning", "unknown", "updating", "resting", "fine"][self as usize]
    }
}

/// One reason why something is not simply fine.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub(crate) struct Problem {
    pub health: Health,
    /// A stable word, which is the same on every device that has the problem.
    pub code: String,
    pub deployment: Option<DeploymentName>,
    pub message: String,
}

impl Problem {
    pub(crate) fn new(health: Health, code: &str, message: &str) -> Self {
        Self { health, code: code.into(), deployment: None, message: message.into() }
    }

    /// The message, after the deployment that it is about.
    pub(crate) fn text(&self) -> String {
        match &self.deployment {
            Some(name) => format!("{name}: {}", self.message),
            None => self.message.clone(),
        }
    }
}

/// Problems, the worst first.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Verdict(pub Vec<Problem>);

impl Verdict {
    fn of(mut problems: Vec<Problem>) -> Self {
        problems.sort();
        problems.dedup();
        Self(problems)
    }

    pub(crate) fn health(&self) -> Health {
        self.0.first().map(|worst| worst.health).unwrap_or_default()
    }

    /// Those that keep it from being well.
    pub(crate) fn troubles(&self) -> impl Iterator<Item = &Problem> {
        self.0.iter().filter(|one| !one.health.is_well())
    }

    pub(crate) fn has(&self, code: &str) -> bool {
        self.0.iter().any(|one| one.code == code)
    }
}

/// What a silent device last said counts for nothing.
pub(crate) fn of_device(fleet: FleetSnapshot<'_>, member: &Member<'_>) -> Verdict {
    let device = member.device;
    let absence = match member.liveness {
        Liveness::Online => return Verdict::of(problems(fleet, member)),
        Liveness::Offline => Problem::new(Health::Offline, "offline", "its heartbeats have ceased"),
        Liveness::Stopped
            if (device.last_seen..device.last_seen + RESTART_TIME).contains(&fleet.now) =>
        {
            Problem::new(
                Health::Unknown,
                "stopped",
                "its agent has just stopped, and may be restarting",
            )
        }
        Liveness::Stopped => Problem::new(Health::Offline, "stopped", "its agent was stopped"),
    };
    Verdict(vec![absence])
}

fn problems(fleet: FleetSnapshot<'_>, member: &Member<'_>) -> Vec<Problem> {
    let device = member.device;
    let info = &device.info;
    let planned = fleet.plan.entries().filter(|(_, entry)| entry.concerns(&member.labels));
    let planned = planned.map(|(name, _)| name).filter(|name| member.workload(name).is_none());
    // A heartbeat that omits workloads is one problem, not one for each.
    let awaited = planned.filter(|_| device.extras.omitted == 0);
    let names = info.workloads.iter().map(|one| &one.name).chain(awaited);
    let mut all: Vec<Problem> = names.filter_map(|name| of_workload(fleet, member, name)).collect();
    for condition in &info.conditions {
        let is_failing = condition.code == HostCode::WorkloadFailing.as_str();
        let is_grave = is_failing || condition.known_code().is_some_and(Code::fails_readiness);
        if !(is_failing && all.iter().any(|one| one.code == condition.code)) {
            let health = if is_grave { Health::Failing } else { Health::Warning };
            all.push(Problem::new(health, &condition.code, &condition.message));
        }
    }
    if device.extras.omitted > 0 && device.extras.held.is_none() {
        let message = "the heartbeat lists only 100 deployments; upgrade the agent";
        all.push(Problem::new(Health::Warning, HostCode::ReportCut.as_str(), message));
    }
    if device.is_duplicated(fleet.now) {
        let message = "two running agents use this id; give each its own";
        all.push(Problem::new(Health::Warning, DUPLICATE_ID, message));
    }
    all.extend(info.upgrade.iter().filter_map(|upgrade| {
        let health = match upgrade.state {
            UpgradeState::Done | UpgradeState::Undone => return None,
            UpgradeState::Downloading | UpgradeState::Installing | UpgradeState::Probation => {
                Health::Updating
            }
            _ => Health::Warning,
        };
        let code = format!("upgrade-{}", upgrade.state);
        Some(Problem::new(health, &code, upgrade.reason.as_deref().unwrap_or_default()))
    }));
    all.extend(member.cordon.words().map(|word| Problem::new(Health::Resting, word, "")));
    all
}

/// What is amiss with one deployment on an online device.
pub(crate) fn of_workload(
    fleet: FleetSnapshot<'_>,
    member: &Member<'_>,
    name: &DeploymentName,
) -> Option<Problem> {
    let own =
        member.workload(name).map(|workload| match member.device.is_between_crashes(workload) {
            true if workload.state == WorkloadState::Running => DeploymentStatus::new(
                Phase::Struggling,
                DeploymentState::Workload(WorkloadState::Degraded),
            )
            .because("it is up just now, but keeps crashing".to_owned()),
            _ => status::of_workload(workload),
        });
    let planned = status::of(member, name, fleet.plan.deployments.get(name))
        .filter(|_| fleet.is_plan_known && !has_later_plan(fleet, member));
    // A device that waits for its wave, or is paused, may be failing all the same.
    let (health, status) = planned
        .into_iter()
        .chain(own)
        .filter_map(|one| Some((weigh(&one)?, one)))
        .min_by_key(|(health, _)| *health)?;
    let code = match status.state {
        DeploymentState::Workload(WorkloadState::Degraded) => {
            HostCode::WorkloadFailing.as_str().into()
        }
        state => format!("workload-{state}"),
    };
    Some(Problem {
        health,
        code,
        deployment: Some(name.clone()),
        message: status.reason.unwrap_or_default(),
    })
}

/// Whether the plan has changed since we read it. A device that finds the stored one old says so.
fn has_later_plan(fleet: FleetSnapshot<'_>, member: &Member<'_>) -> bool {
    let info = &member.device.info;
    info.plan_generation > fleet.plan.generation
        && !info.conditions.iter().any(|one| one.known_code() == Some(Code::PlanBehind))
}

fn weigh(status: &DeploymentStatus) -> Option<Health> {
    use DeploymentState::{Ahead, Orphaned, Workload};
    Some(match (&status.state, status.phase) {
        (Workload(WorkloadState::Drained | WorkloadState::Staged), _) => return None,
        (Workload(WorkloadState::Unknown), _) => Health::Unknown,
        (Ahead | Orphaned, _) => Health::Warning,
        (Workload(WorkloadState::Degraded), _) | (_, Phase::Failed) => Health::Failing,
        // The spec is on its way.
        (Workload(WorkloadState::Pending | WorkloadState::Deferred), _) => Health::Updating,
        (_, Phase::Struggling) => Health::Warning,
        (_, Phase::Working) => Health::Updating,
        (_, Phase::Done | Phase::Held | Phase::Offline) => return None,
    })
}

/// What only the bucket tells of a rollout.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct RolloutFacts<'a> {
    pub is_driven: bool,
    /// Why the last one was halted, unless that was by hand or something has been applied since.
    pub halt: Option<&'a str>,
}

/// For a deployment's rollout in `state`, or for the agent's.
pub(crate) fn of_rollout(state: Option<State>, facts: RolloutFacts<'_>) -> Verdict {
    let problem = match (state, facts.halt) {
        (Some(State::Running), _) if facts.is_driven => {
            Problem::new(Health::Updating, "rolling-out", "")
        }
        (Some(State::Running), _) => Problem::new(
            Health::Warning,
            "rollout-undriven",
            "nobody drives its rollout to the next wave",
        ),
        (Some(State::Paused), _) => Problem::new(Health::Resting, "rollout-paused", ""),
        (Some(State::Staged), _) => Problem::new(Health::Resting, "staged", ""),
        (_, Some(reason)) => Problem::new(Health::Failing, HALTED, reason),
        (Some(State::Halted), None) => Problem::new(Health::Resting, UNDONE, ""),
        (Some(State::Done) | None, None) => return Verdict::default(),
    };
    Verdict(vec![problem])
}

/// Its rollout's problem, and each kind that it has on online devices, with the first such device.
pub(crate) fn of_deployment(
    fleet: FleetSnapshot<'_>,
    name: &DeploymentName,
    facts: RolloutFacts<'_>,
) -> Verdict {
    let state = fleet.plan.entry(name).and_then(|entry| Some(entry.course()?.state));
    let Verdict(mut all) = of_rollout(state, facts);
    let mut has_away = false;
    let mut has_online = false;
    for (member, _) in status::statuses(fleet, name) {
        let is_online = member.liveness == Liveness::Online;
        has_away |= !is_online;
        has_online |= is_online;
        if let Some(problem) = of_workload(fleet, &member, name).filter(|_| is_online)
            && !all.iter().any(|one| (one.health, &one.code) == (problem.health, &problem.code))
        {
            let message = format!("{}: {}", member.id(), problem.message);
            all.push(Problem::new(
                problem.health,
                &problem.code,
                message.trim_end_matches([':', ' ']),
            ));
        }
    }
    if has_away && !has_online {
        all.push(Problem::new(Health::Unknown, "unreachable", "none of its devices is online"));
    } else if !has_online {
        all.push(Problem::new(Health::Resting, "no-devices", "it selects no device"));
    }
    Verdict::of(all)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::control::state::fixture::{TestFleet, web};
    use serde_json::{Value, json};

    fn words(verdict: &Verdict) -> String {
        let codes = Vec::from_iter(verdict.0.iter().map(|one| &*one.code));
        format!("{}: {}", verdict.health().as_str(), codes.join(" "))
    }

    fn device(fleet: &TestFleet) -> String {
        words(&of_device(fleet.snapshot(), &fleet.snapshot().members().next().unwrap()))
    }

    fn report(state: &str, verdict: &str, more: Value) -> Value {
        let mut beat = TestFleet::new().report(state, verdict, json!({}));
        json_patch::merge(&mut beat, &more);
        beat
    }

    #[test]
    fn the_worst_problem_gives_the_health_and_comes_first() {
        let codes = |all: &[&str]| json!({ "conditions": Value::from_iter(all.iter().map(|code| json!({ "code": code }))) });
        let paused = json!({ "cordon": { "paused": true } });
        for (beat, expected) in [
            (report("running", "passed", json!({})), "fine: "),
            (report("running", "probation", json!({})), "updating: workload-on-probation"),
            (json!({}), "updating: workload-waiting"),
            (report("rolled-back", "failed", json!({})), "failing: workload-rolled-back"),
            (report("unknown", "passed", json!({})), "unknown: workload-unknown"),
            (
                report("drained", "passed", json!({ "cordon": { "drained": true } })),
                "resting: drained",
            ),
            (
                report("degraded", "passed", codes(&["workload-failing"])),
                "failing: workload-failing",
            ),
            (report("degraded", "passed", paused), "failing: workload-failing paused"),
            (
                report("running", "passed", codes(&["disk-low", "tunnel-rejected"])),
                "failing: tunnel-rejected disk-low",
            ),
        ] {
            assert_eq!(device(TestFleet::new().hear("a", beat)), expected);
        }
    }

    #[test]
    fn what_a_silent_device_last_said_counts_for_nothing_and_a_stop_is_trouble_once_it_lasts() {
        let mut fleet = TestFleet::new();
        assert_eq!(
            device(fleet.hear_state("a", "degraded", "failed").fall_silent()),
            "offline: offline"
        );
        assert_eq!(device(fleet.hear("a", json!({ "state": "stopping" }))), "unknown: stopped");
        assert_eq!(device(fleet.fall_silent()), "offline: stopped");
        let verdict = of_deployment(fleet.snapshot(), &web(), RolloutFacts::default());
        assert_eq!(words(&verdict), "unknown: unreachable");
    }

    #[test]
    fn an_old_agents_crash_loop_is_failing_between_its_crashes_too() {
        let mut fleet = TestFleet::new();
        let pods = |state| json!({ "pods": [{ "name": "web", "state": state, "restarts": 2 }] });
        fleet.hear("a", fleet.report("degraded", "passed", pods("backoff")));
        let up = fleet.report("running", "passed", pods("running"));
        assert_eq!(device(fleet.hear("a", up.clone())), "failing: workload-failing");
        assert_eq!(device(fleet.fall_silent().hear("a", up)), "fine: ");
    }

    #[test]
    fn a_deployment_is_as_well_as_its_worst_online_device_and_its_last_rollout() {
        let mut fleet = TestFleet::new();
        fleet
            .hear_state("off", "degraded", "passed")
            .fall_silent()
            .hear_state("a", "running", "passed");
        let verdict = |fleet: &TestFleet, halt| {
            words(&of_deployment(fleet.snapshot(), &web(), RolloutFacts { halt, is_driven: false }))
        };
        assert_eq!(verdict(&fleet, None), "fine: ");
        assert_eq!(verdict(&fleet, Some("it crashed")), "failing: rollout-halted");
        fleet.hear_state("b", "degraded", "passed").hear_state("c", "degraded", "passed");
        assert_eq!(verdict(&fleet, None), "failing: workload-failing");
        fleet.plan.deployments.clear();
        assert_eq!(device(&fleet), "warning: workload-orphaned");
    }
}
