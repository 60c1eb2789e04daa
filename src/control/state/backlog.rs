//! The stored heartbeats on their way into a [`FleetView`]. Pure.
//!
//! The server has four of each device, and nearly always they are of one run of its agent. Then only the
//! last counts, with the time of the first. So a glance at each is enough until all have come.

use super::view::FleetView;
use crate::control::store::stream_reader::StoredMessage;
use crate::protocol::device_info::RunState;
use serde::Deserialize;
use std::collections::HashMap;
use std::time::SystemTime;

#[derive(Deserialize)]
struct Glance<'a> {
    instance: &'a str,
    state: RunState,
    /// What version 0.1 doesn't say has to be worked out from all its heartbeats.
    held: Option<u64>,
}

/// Heartbeats in a row from one run of an agent.
struct Run {
    instance: Box<str>,
    first_seen: SystemTime,
    last_seen: SystemTime,
    last: Vec<u8>,
}

#[derive(Default)]
pub(super) struct Backlog {
    /// By subject.
    runs: HashMap<String, Run>,
    has_lost_some: bool,
}

impl Backlog {
    pub(super) fn take(&mut self, view: &mut FleetView, message: StoredMessage) {
        let StoredMessage { subject, body, time, .. } = message;
        let glance = serde_json::from_slice::<Glance<'_>>(&body).ok();
        let glance = glance.filter(|one| one.state == RunState::Running && one.held.is_some());
        match (self.runs.get_mut(&subject), &glance) {
            (Some(run), Some(glance)) if *run.instance == *glance.instance => {
                run.last_seen = time;
                run.last.clear();
                run.last.reserve_exact(body.len());
                return run.last.extend_from_slice(&body);
            }
            _ => {
                self.has_lost_some |=
                    self.runs.remove(&subject).is_some_and(|run| !run.enter(view, &subject))
            }
        }
        match glance {
            Some(Glance { instance, .. }) => {
                let (instance, last) = (instance.into(), body.to_vec());
                self.runs
                    .insert(subject, Run { instance, first_seen: time, last_seen: time, last });
            }
            None => drop(view.apply(&subject, &body, time)),
        }
    }

    /// Tells whether the view is right. It isn't if a last heartbeat turned out to be garbage, since the one
    /// before it would have counted then.
    pub(super) fn finish(self, view: &mut FleetView) -> bool {
        !self.has_lost_some && self.runs.into_iter().all(|(subject, run)| run.enter(view, &subject))
    }
}

impl Run {
    fn enter(self, view: &mut FleetView, subject: &str) -> bool {
        view.apply_run(subject, &self.last, self.first_seen, self.last_seen).is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use serde_json::json;
    use std::time::{Duration, UNIX_EPOCH};

    proptest! {
        /// Clones, restarts, goodbyes, released agents and garbage, in any order.
        #[test]
        fn it_sees_what_a_reader_of_every_heartbeat_sees(
            beats in prop::collection::vec((0..3u8, 0..3u8, 0..12u8, 0..2u8, 1..40u64), 0..24),

        ) {
            let (mut every, mut lazy, mut backlog) = (FleetView::default(), FleetView::default(), Backlog::default());
            let mut time = UNIX_EPOCH;
            for (device, instance, kind, site, gap) in beats {
                time += Duration::from_secs(gap);
                let body = json!({
                    "device_id": format!("d{device}"), "instance": instance.to_string(), "interval_s": 30,
                    "state": if kind == 0 { "stopping" } else { "running" }, "held": (kind != 1).then_some(0),
                    "labels": { "site": site.to_string() }, "usage": { "uptime_s": gap },
                });
                let body = if kind == 2 { "garbage".into() } else { body.to_string() };
                let subject = format!("fleet.f.up.info.d{device}");
                every.apply(&subject, body.as_bytes(), time);
                backlog.take(&mut lazy, StoredMessage { subject, body: body.into(), time, sequence: 0, signature: None });
            }
            prop_assert!(backlog.finish(&mut lazy));
            prop_assert_eq!(format!("{every:?}"), format!("{lazy:?}"));
        }
    }
}
