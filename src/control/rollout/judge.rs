//! Counts a device that is silent or slow for too long as failed, and picks a rollout's next step.
//! Pure.

use super::step::Step;
use super::waves::Queue;
use crate::control::state::status::{DeploymentState, DeploymentStatus, Phase};
use crate::control::state::view::{Device, Liveness};
use crate::protocol::names::DeviceId;
use crate::protocol::rollout::{Gate, RolloutProgress, State};
use std::collections::BTreeMap;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// How long a device may keep retrying. Its old version may be down meanwhile.
const PATIENCE: Duration = Duration::from_mins(2);

/// The times that a device is judged by, all on the server's clock.
pub(super) struct Deadlines {
    pub now: SystemTime,
    /// Before this, silence may have been the server's.
    pub heard_since: SystemTime,
    /// How much longer than usual a device may be silent.
    pub blackout: Duration,
    /// How long a device may work on the change.
    pub deadline: Duration,
}

#[derive(Clone, Default)]
pub(super) struct Judge {
    busy_since: BTreeMap<DeviceId, SystemTime>,
    struggling_since: BTreeMap<DeviceId, SystemTime>,
    /// The most that each has been seen to have downloaded.
    downloaded: BTreeMap<DeviceId, u64>,
}

/// How long `holds` has been true of the device, without a break.
fn unbroken(
    since: &mut BTreeMap<DeviceId, SystemTime>,
    id: &DeviceId,
    holds: bool,
    now: SystemTime,
) -> Duration {
    if !holds {
        since.remove(id);
        return Duration::ZERO;
    }
    now.duration_since(*since.entry(id.clone()).or_insert(now)).unwrap_or_default()
}

impl Judge {
    /// `reported` is from the last heartbeat of a device that `gate` let in.
    pub(super) fn weigh(
        &mut self,
        device: &Device,
        gate: &Gate,
        reported: DeploymentStatus,
        deadlines: &Deadlines,
    ) -> DeploymentStatus {
        let id = &device.info.device_id;
        let liveness = device.liveness(deadlines.now);
        // A report from before an outage may be stale, so both times start afresh after one.
        let is_busy = liveness == Liveness::Online
            && deadlines.now >= deadlines.heard_since
            && matches!(reported.phase, Phase::Working | Phase::Struggling);
        // The deadline is for a device that is stuck, and not for one on a slow link.
        if let Some(download) = reported.download
            && self.downloaded.get(id) < Some(&download.done)
        {
            self.downloaded.insert(id.clone(), download.done);
            self.busy_since.remove(id);
        }
        let busy = unbroken(&mut self.busy_since, id, is_busy, deadlines.now);
        let struggling = unbroken(
            &mut self.struggling_since,
            id,
            is_busy && reported.phase == Phase::Struggling,
            deadlines.now,
        );
        let opened = UNIX_EPOCH + Duration::from_millis(gate.opened.min(u64::MAX >> 16));
        let left = device.last_seen
            + if liveness == Liveness::Stopped { Duration::ZERO } else { device.silence_limit() };
        let given_up = device.last_seen.max(deadlines.heard_since)
            + device.silence_limit()
            + deadlines.blackout;
        match (liveness, reported.phase) {
            (_, Phase::Failed) => reported,
            (Liveness::Online, _) if struggling > PATIENCE => {
                DeploymentStatus { phase: Phase::Failed, ..reported }
            }
            (Liveness::Online, _) if busy > deadlines.deadline => {
                let state = DeploymentState::Overdue(Box::new(reported.state), deadlines.deadline);
                DeploymentStatus { phase: Phase::Failed, state, ..reported }
            }
            // A device that has passed, and then says goodbye, was switched off.
            (Liveness::Online, _) | (Liveness::Stopped, Phase::Done) => reported,
            (_, phase)
                if left < opened
                    || ((liveness, phase) == (Liveness::Stopped, Phase::Held)
                        && deadlines.now > given_up) =>
            {
                DeploymentStatus::new(Phase::Offline, DeploymentState::Away(liveness))
            }
            _ if deadlines.now <= given_up => {
                DeploymentStatus::new(Phase::Working, DeploymentState::Silent)
            }
            _ => DeploymentStatus::new(Phase::Failed, DeploymentState::WentSilent)
                .because(format!("it was last heard {}", reported.state)),
        }
    }
}

/// `phases` are those of all the devices that the rollout has reached, by wave.
pub(super) fn next_step(
    course: &RolloutProgress,
    phases: &[(usize, Phase)],
    queue: impl Fn() -> Queue,
) -> Option<Step> {
    let wave = course.gates.last()?.wave;
    let gates = course.gates.len();
    let count = |from, wanted| {
        phases.iter().filter(|(own, phase)| *own >= from && *phase == wanted).count()
    };
    let is_pending = |(_, phase): &(usize, Phase)| {
        !matches!(phase, Phase::Done | Phase::Failed | Phase::Offline)
    };
    if count(0, Phase::Failed) > course.policy.max_failures as usize {
        return Some(Step::Halt(String::new()));
    } else if course.state != State::Running || phases.iter().any(is_pending) {
        return None;
    }
    // At least one device of a wave must pass before the next wave starts.
    let failed = count(wave, Phase::Failed);
    let is_proven = count(0, Phase::Done) > 0;
    if count(wave, Phase::Done) == 0 && (failed > 0 || !is_proven) {
        let is_ranked = course.gates.last()?.through.is_some();
        match queue().widen(wave, failed) {
            Some(gate) if is_ranked && (failed > 0 || phases.is_empty()) => {
                return Some(Step::Open(gates, gate));
            }
            None if is_proven => {}
            _ => return (failed > 0).then(|| Step::Halt(String::new())),
        }
    }
    Some(match course.policy.waves.get(wave + 1) {
        Some(next) => Step::Open(gates, queue().gate(wave + 1, next)),
        None => Step::Finish(gates),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::control::state::view::FleetView;
    use crate::protocol::rollout::Policy;
    use Phase::*;

    fn at(second: u64) -> SystemTime {
        UNIX_EPOCH + Duration::from_secs(second)
    }

    /// The gate opened at 1000, and the device may be silent for 32 s.
    fn weigh(
        judge: &mut Judge,
        (state, seen): (&str, u64),
        reported: Phase,
        heard_since: u64,
        now: u64,
    ) -> Phase {
        let mut view = FleetView::default();
        let beat =
            format!(r#"{{"device_id":"d","instance":"a","interval_s":10,"state":"{state}"}}"#);
        view.apply("fleet.f.up.info.d", beat.as_bytes(), at(seen));
        let deadlines = Deadlines {
            now: at(now),
            heard_since: at(heard_since),
            blackout: Duration::ZERO,
            deadline: Duration::from_secs(900),
        };
        let gate = Gate { opened: 1_000_000, ..Gate::default() };
        judge
            .weigh(
                view.devices().next().unwrap(),
                &gate,
                DeploymentStatus::new(reported, DeploymentState::Waiting),
                &deadlines,
            )
            .phase
    }

    #[test]
    fn silence_is_a_failure_only_if_it_began_in_the_wave_and_the_server_was_there() {
        for (last, reported, heard_since, expected) in [
            (("running", 900), Working, 0, Offline),
            (("stopping", 999), Working, 0, Offline),
            (("running", 990), Working, 0, Failed),
            (("running", 1050), Done, 0, Failed),
            (("running", 1050), Done, 1090, Working),
            (("stopping", 1050), Working, 0, Failed),
            (("stopping", 1090), Working, 0, Working),
            (("stopping", 1050), Done, 0, Done),
            (("stopping", 1050), Held, 0, Offline),
            (("stopping", 1090), Held, 0, Working),
        ] {
            assert_eq!(
                weigh(&mut Judge::default(), last, reported, heard_since, 1100),
                expected,
                "{last:?} {reported:?}"
            );
        }
    }

    #[test]
    fn an_outage_does_not_count_as_time_spent_retrying() {
        for (heard_since, expected) in [(0, Failed), (1245, Struggling)] {
            let judge = &mut Judge::default();
            weigh(judge, ("running", 1010), Struggling, 0, 1010);
            assert_eq!(weigh(judge, ("running", 1190), Struggling, heard_since, 1200), expected);
        }
    }

    /// The next step in the second of three waves, with one failure tolerated and a device left to
    /// reach.
    fn step(wave: &str, phases: &[(usize, Phase)]) -> String {
        let waves = ["1", wave, "100%"].map(|wave| wave.parse().unwrap());
        let queue = || Queue(vec![(1, true), (2, true), (3, false)]);
        let gates = vec![Gate::default(), queue().gate(1, &waves[1])];
        let policy = Policy { waves: waves.into(), max_failures: 1, deadline: None };
        match next_step(
            &RolloutProgress { id: 1, state: State::Running, policy, gates },
            phases,
            queue,
        ) {
            Some(Step::Open(_, gate)) => format!("wave {}", gate.wave),
            other => format!("{other:?}"),
        }
    }

    #[test]
    fn a_wave_whose_devices_all_failed_is_widened_or_halted_and_one_that_nobody_has_tried_waits() {
        assert_eq!(step("2", &[(0, Done), (1, Done), (1, Failed)]), "wave 2");
        assert_eq!(step("2", &[(0, Done), (1, Offline)]), "wave 2");
        assert_eq!(step("2", &[(0, Done), (1, Failed)]), "wave 1");
        assert!(step("a=b", &[(0, Done), (1, Failed)]).contains("Halt"));
        assert_eq!(step("2", &[(0, Offline), (1, Offline)]), "None");
        assert_eq!(step("2", &[(0, Done), (1, Held)]), "None");
    }

    #[test]
    fn retrying_and_working_have_deadlines_but_waiting_for_a_window_has_none() {
        let judge = &mut Judge::default();
        let history = [
            (Held, 1000),
            (Held, 9000),
            (Struggling, 9001),
            (Struggling, 9122),
            (Working, 9123),
            (Working, 9902),
        ];
        let phases =
            history.map(|(reported, now)| weigh(judge, ("running", now), reported, 0, now));
        assert_eq!(phases, [Held, Held, Struggling, Failed, Working, Failed]);
    }
}
