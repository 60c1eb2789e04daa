//! What the orders ask of this device, given what it has done before. Pure.

use super::handover::Ledger;
use crate::protocol::labels::Labels;
use crate::protocol::names::DeviceId;
use crate::protocol::rollout::State;
use crate::protocol::upgrade::{Upgrade, UpgradeStatus, Upgrades};

#[derive(Debug, PartialEq)]
pub(super) enum Decision<'a> {
    Install(&'a Upgrade),
    Undo(&'a Upgrade),
    Rest(Option<UpgradeStatus>),
}

/// `version` is the one that runs. A paused device has no `labels`, and does nothing.
pub(super) fn choose<'a>(
    upgrades: &'a Upgrades,
    ledger: &Ledger,
    device: &DeviceId,
    labels: Option<&Labels>,
    version: &str,
) -> Decision<'a> {
    let Some(labels) = labels else { return Decision::Rest(ledger.status(version)) };
    // Before any later order, so that the way back from that leads to a proven version.
    let must_undo = |order: &&Upgrade| {
        order.course.state == State::Halted
            && order.version == version
            && ledger.next_try(order.course.id, true).is_some()
    };
    if let Some(order) = upgrades.orders.iter().find(must_undo) {
        return Decision::Undo(order);
    }
    let is_due = |order: &&Upgrade| {
        ledger.next_try(order.course.id, false).is_some() && !order.spares(version)
    };
    if let Some(order) = upgrades.reaching(device, labels).filter(is_due) {
        return Decision::Install(order);
    }
    // Heartbeats need not say for ever that all went well.
    let matters = |status: &UpgradeStatus| {
        status.reason.is_some()
            || upgrades.order(status.order).is_some_and(|order| order.course.is_under_way())
    };
    Decision::Rest(ledger.status(version).filter(matters))
}

#[cfg(test)]
mod tests {
    use super::super::handover::{Attempt, Outcome};
    use super::*;
    use serde_json::json;

    /// Each order is its id, which is also its major version, and its state.
    fn decision(orders: &[(u64, &str)], ledger: &Ledger, version: &str) -> String {
        let orders = orders.iter().map(|(id, state)| {
            json!({
                "version": format!("{id}.0.0"), "selector": "*", "releases": {}, "connect_within": "1m", "probation": "1m",
                "course": { "id": id, "policy": {}, "state": state, "gates": [{ "wave": 0, "generation": id, "opened": 0 }] },
            })
        });
        let upgrades = serde_json::from_value(
            json!({ "v": 1, "generation": 1, "orders": Vec::from_iter(orders) }),
        )
        .unwrap();
        match choose(&upgrades, ledger, &"a".parse().unwrap(), Some(&Labels::new()), version) {
            Decision::Install(order) => format!("install {}", order.course.id),
            Decision::Undo(order) => format!("undo {}", order.course.id),
            Decision::Rest(status) => {
                status.map_or("rest".into(), |status| status.state.to_string())
            }
        }
    }

    fn after(tries: u32, outcome: Outcome) -> Ledger {
        let installed = (outcome == Outcome::Passed).then(|| (2, "1.0.0".into()));
        let last = Attempt {
            order: 2,
            undo: false,
            from: "1.0.0".into(),
            to: "2.0.0".into(),
            tries,
            outcome,
        };
        Ledger { last: Some(last), installed, ..Ledger::default() }
    }

    #[test]
    fn a_device_takes_the_latest_order_in_force_and_never_an_older_version() {
        let new = Ledger::default();
        assert_eq!(
            decision(&[(2, "done"), (3, "done"), (4, "halted")], &new, "1.0.0"),
            "install 3"
        );
        assert_eq!(decision(&[(2, "running")], &new, "10.0.0"), "rest");
        assert_eq!(decision(&[(2, "running")], &new, "2.0.0-rc.1"), "install 2");
        assert_eq!(decision(&[(2, "done")], &after(1, Outcome::Passed), "1.5.0"), "rest");
    }

    #[test]
    fn a_failure_is_final_and_an_interruption_is_so_the_third_time() {
        let running = [(2, "running")];
        assert_eq!(
            decision(&running, &after(1, Outcome::Failed("exited".into())), "1.0.0"),
            "rolled-back"
        );
        assert_eq!(
            decision(
                &[(1, "done"), (2, "halted")],
                &after(1, Outcome::Failed("exited".into())),
                "0.1.0"
            ),
            "install 1"
        );
        assert_eq!(decision(&running, &after(2, Outcome::Begun), "1.0.0"), "install 2");
        assert_eq!(decision(&running, &after(3, Outcome::Begun), "1.0.0"), "rolled-back");
    }

    #[test]
    fn a_halted_order_is_undone_before_the_next_is_taken() {
        let orders = [(2, "halted"), (3, "running")];
        assert_eq!(decision(&orders, &after(1, Outcome::Passed), "2.0.0"), "undo 2");
        assert_eq!(decision(&orders, &Ledger::default(), "2.0.0"), "install 3");
    }
}
