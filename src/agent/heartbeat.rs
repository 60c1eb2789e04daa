//! Samples the device, and publishes DeviceInfo and queued events when they are due.

use super::host::{Host, Sample};
use super::link::Connection;
use super::{LiveConfig, Status};
use crate::config::Config;
use crate::net::backoff::jitter;
use crate::net::budget::Budget;
use crate::protocol::condition::HostCode;
use crate::protocol::device_info::{DeviceInfo, Extras, RunState};
use crate::protocol::event::Level;
use crate::protocol::subjects::{self, Report};
use crate::protocol::workload::{Pod, PodState, Verdict, WorkloadState, WorkloadStatus};
use crate::protocol::{FORMAT, MAX_REPORT_BYTES};
use crate::sys::random;
use crate::sys::task;
use async_nats::{Client, Subscriber};
use futures_util::StreamExt;
use serde::Serialize;
use std::time::Duration;
use tokio::time::{Instant, sleep_until, timeout};

/// Heartbeats outside the schedule come from a budget: a few at once, then one a second.
const EXTRA_EVERY: Duration = Duration::from_secs(1);
const EXTRA_BURST: u32 = 3;
/// One change tends to bring others, and a single heartbeat can tell them all.
const GATHER: Duration = Duration::from_millis(50);

/// A workload that is merely on its way passes through several states, which nobody is waiting for.
const PROGRESS_WAIT: Duration = Duration::from_secs(3);
/// The longest between two looks at the hardware, however slow the heartbeat.
const MAX_SAMPLE_GAP: Duration = Duration::from_mins(1);

/// The longest that a stuffed connection may hold up the loop, or the goodbye.
const SEND_DEADLINE: Duration = Duration::from_secs(2);

pub(super) struct Heartbeat<H> {
    config: LiveConfig,
    host: H,
    status: Status,
    connection: Connection,
    instance: String,
    sample: Sample,
    sample_due: Instant,
    /// The last one published on this connection.
    sent: Option<Body>,
    /// Since when such progress has gone untold.
    untold_since: Option<Instant>,
}

#[derive(Serialize)]
struct Body {
    #[serde(flatten)]
    info: DeviceInfo,
    #[serde(flatten)]
    extras: Extras,
}

impl Body {
    /// Whether all that is new since `sent` is that workloads are on their way, while the same pods run.
    fn is_mere_progress(&self, sent: &Self) -> bool {
        use WorkloadState::{Pending, Pulling, Starting};
        let (old, new) = (&sent.info.workloads, &self.info.workloads);
        let is_on_its_way = |one: &WorkloadStatus| {
            let before = old.iter().find(|other| other.name == one.name);
            before == Some(one)
                || (matches!(one.state, Pending | Pulling | Starting)
                    && one.verdict != Verdict::Failed
                    && running(Some(one)).eq(running(before)))
        };
        let rest = DeviceInfo {
            workloads: old.clone(),
            plan_generation: sent.info.plan_generation,
            ..self.info.clone()
        };
        old != new
            && new.iter().all(is_on_its_way)
            && old.iter().all(|one| new.iter().any(|other| other.name == one.name))
            && !rest.differs_from(&sent.info)
            && self.extras == sent.extras
    }
}

fn running(workload: Option<&WorkloadStatus>) -> impl Iterator<Item = &Pod> {
    workload.into_iter().flat_map(|one| &one.pods).filter(|pod| pod.state == PodState::Running)
}

impl<H: Host> Heartbeat<H> {
    pub(super) fn new(config: LiveConfig, host: H, status: Status, connection: Connection) -> Self {
        let instance = random::instance();
        Self {
            config,
            host,
            status,
            connection,
            instance,
            sample: Sample::default(),
            sample_due: Instant::now(),
            sent: None,
            untold_since: None,
        }
    }

    pub(super) async fn run(mut self, stop: impl Future<Output = ()>) {
        tokio::select! {
            () = self.beat_for_ever() => {}
            () = stop => {}
        }
        self.status.event(Level::Info, "agent-stopped", "asked to stop".into());
        self.publish(RunState::Stopping).await;
    }

    async fn beat_for_ever(&mut self) {
        let mut changes = self.status.changes();
        let mut roll_calls: Option<Subscriber> = None;
        let mut extras = Budget::new(EXTRA_EVERY * (EXTRA_BURST - 1), Instant::now());
        let mut due = Instant::now();
        let mut changed: Option<Instant> = None;
        let note = |changed: Option<Instant>| changed.or(Some(Instant::now()));
        loop {
            let wake = due.min(self.sample_due);
            self.status.pulse(wake);
            tokio::select! {
                biased;
                () = sleep_until(wake) => {
                    self.take_sample();
                    changed = note(changed);
                    if Instant::now() >= due {
                        self.sent = None;
                        due = self.next_due();
                        self.publish(RunState::Running).await;
                    }
                }
                Ok(()) = self.connection.changed() => {
                    roll_calls = self.subscribe().await;
                    if roll_calls.is_some() {
                        self.take_sample();
                        self.sent = None;
                        due = self.next_due();
                        self.publish(RunState::Running).await;
                    }
                }
                () = task::until(changed.map(|at| extras.ready_at().max(at + GATHER))) => {
                    changed = None;
                    if self.publish(RunState::Running).await {
                        extras.spend(EXTRA_EVERY, Instant::now());
                        due = self.next_due();
                    }
                }
                () = task::until(self.untold_since.map(|at| at + PROGRESS_WAIT)), if changed.is_none() => {
                    changed = note(changed);
                }
                Ok(()) = self.config.changed() => changed = note(changed),
                Ok(()) = changes.changed() => changed = note(changed),
                Some(_) = async { roll_calls.as_mut()?.next().await }, if changed.is_none() => {
                    self.sent = None;
                    changed = note(changed);
                }
            }
        }
    }

    fn next_due(&self) -> Instant {
        Instant::now() + jitter(self.config.borrow().heartbeat_interval)
    }

    fn client(&self) -> Option<Client> {
        self.connection.borrow().clone()
    }

    async fn subscribe(&self) -> Option<Subscriber> {
        let subject = subjects::roll_call(&self.config.borrow().fleet);
        timeout(SEND_DEADLINE, self.client()?.subscribe(subject)).await.ok()?.ok()
    }

    fn take_sample(&mut self) {
        self.sample = self.host.sample();
        self.status.judge_expiries();
        // Later than any jittered heartbeat, which takes its own sample: one wake-up serves both.
        let gap = self.config.borrow().heartbeat_interval.min(MAX_SAMPLE_GAP);
        self.sample_due = Instant::now() + gap.mul_f32(1.2);
        for (code, problem) in self.sample.conditions.drain(..) {
            self.status.set(code, problem);
        }
    }

    /// Sends the queued events, and DeviceInfo if it is news. Tells whether it was.
    async fn publish(&mut self, state: RunState) -> bool {
        let untold_since = self.untold_since.take().unwrap_or_else(Instant::now);
        let Some(client) = self.client() else { return false };
        let config = self.config.borrow().clone();
        let body = self.body(&config, state);
        // Or each change would draw a heartbeat from every device of the fleet.
        if let Some(sent) = &mut self.sent
            && body.info.plan_generation == self.status.state().passed_over
        {
            sent.info.plan_generation = body.info.plan_generation;
        }
        let is_news = match &self.sent {
            Some(sent) if untold_since.elapsed() < PROGRESS_WAIT && body.is_mere_progress(sent) => {
                self.untold_since = Some(untold_since);
                false
            }
            Some(sent) => sent.info.differs_from(&body.info) || sent.extras != body.extras,
            None => true,
        };
        let sending = async {
            if is_news {
                send(&client, &config, Report::Info, &body).await?;
                self.status.counters().heartbeats.inc();
                self.sent = Some(body);
            }
            while let Some(event) = self.status.take_event() {
                send(&client, &config, Report::Event, &event).await?;
            }
            if state == RunState::Stopping {
                client.flush().await?;
            }
            Ok::<(), async_nats::Error>(())
        };
        // The link notices a dead connection by itself, and the next heartbeat repairs any loss.
        if let Ok(Err(error)) = timeout(SEND_DEADLINE, sending).await {
            tracing::debug!("heartbeat not sent: {error}");
        }
        is_news
    }

    fn body(&self, config: &Config, state: RunState) -> Body {
        let status = self.status.state();
        let mut info = DeviceInfo {
            v: FORMAT,
            device_id: config.device_id.clone(),
            labels: status.record.relabel(config.all_labels()),
            agent_version: crate::sys::version().into(),
            instance: self.instance.clone(),
            interval_s: config.heartbeat_interval.as_secs_f64().ceil() as u32,
            state,
            inventory: self.sample.inventory.clone(),
            usage: self.sample.usage.clone(),
            advertise_address: config.advertise_address.clone(),
            allow: config.allow.iter().map(ToString::to_string).collect(),
            no_runtime: !config.takes_deployments(),
            cordon: status.record.cordon,
            plan_generation: status.plan_generation,
            workloads: status.workloads.values().cloned().collect(),
            upgrade: status.upgrade.clone(),
            conditions: status.wire_conditions(),
        };
        let cut = info.shrink().map(|lacking| format!("the heartbeat has no room for {lacking}"));
        let extras = status.extras(&info.workloads);
        drop(status);
        self.status.set_host(HostCode::ReportCut, "this device", cut);
        info.conditions = self.status.state().wire_conditions();
        let mut body = Body { info, extras };
        if !body.extras.schedules.is_empty()
            && serde_json::to_vec(&body).is_ok_and(|it| it.len() > MAX_REPORT_BYTES)
        {
            body.extras.schedules.clear();
        }
        body
    }
}

async fn send(
    client: &Client,
    config: &Config,
    report: Report,
    body: &impl Serialize,
) -> Result<(), async_nats::Error> {
    let subject = report.subject(&config.fleet, &config.device_id);
    Ok(client.publish(subject, serde_json::to_vec(body)?.into()).await?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::{Value, json};

    fn body(state: &str, pod: &str, more: Value) -> Body {
        let workload = json!({ "name": "web", "gen": 1, "state": state, "verdict": "pending", "pods": [{ "name": "web", "state": pod }] });
        let mut info = json!({ "device_id": "a", "instance": "1", "interval_s": 30, "state": "running", "workloads": [workload] });
        info.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        Body { info: serde_json::from_value(info).unwrap(), extras: Extras::default() }
    }

    #[test]
    fn only_progress_that_changes_no_route_may_wait() {
        let sent = body("running", "running", json!({}));
        for (state, pod, more, may_wait) in [
            ("pulling", "running", json!({ "plan_generation": 2 }), true),
            ("starting", "waiting", json!({}), false),
            ("retrying", "running", json!({}), false),
            ("running", "running", json!({ "plan_generation": 2 }), false),
            ("pulling", "running", json!({ "state": "stopping" }), false),
            ("pulling", "running", json!({ "workloads": [] }), false),
        ] {
            assert_eq!(
                body(state, pod, more.clone()).is_mere_progress(&sent),
                may_wait,
                "{state} {pod} {more}"
            );
        }
        assert!(body("starting", "starting", json!({})).is_mere_progress(&body(
            "starting",
            "waiting",
            json!({})
        )));
    }
}
