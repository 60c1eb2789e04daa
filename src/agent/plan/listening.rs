//! When the follower listens to the server, and when it asks.

use super::Follower;
use super::notices::{Feeds, Gap, Need};
use crate::agent::link::Connection;
use crate::agent::parcel::Imports;
use crate::agent::source::{Answer, Source};
use crate::net::backoff::{Backoff, jitter};
use crate::protocol::keys::Key;
use async_nats::Subscriber;
use futures_util::StreamExt;
use std::collections::BTreeSet;
use std::convert::Infallible;
use std::time::Duration;
use tokio::time::Instant;

/// The server tells of each write at most once, so it is asked again after this many heartbeats.
const RECHECK_BEATS: u32 = 20;
const REPLICA_LAG: Duration = Duration::from_secs(2);
const FIRST_RETRY: Duration = Duration::from_millis(500);
/// Longer than a request for the record can take, which it would otherwise interrupt for ever.
const RETRY_SAVE: Duration = Duration::from_secs(30);

impl Follower {
    pub(in crate::agent) async fn run(
        mut self,
        mut connection: Connection,
        mut imports: Imports,
    ) -> Infallible {
        loop {
            let (fleet, guard) = (self.config().fleet.clone(), self.guard.clone());
            let (mut config, roots) = (self.config.clone(), self.config().root_keys.clone());
            let source = connection.borrow_and_update().clone().map(|client| Source {
                client,
                fleet,
                guard,
            });
            tokio::select! {
                never = self.follow(source.as_ref(), &mut imports) => return never,
                Ok(()) = connection.changed() => {}
                Ok(()) = async { config.wait_for(|new| new.root_keys != roots).await.map(drop) } => {}
            }
        }
    }

    async fn follow(&mut self, source: Option<&Source>, imports: &mut Imports) -> Infallible {
        let (mut trusts, mut records, mut plans) = (None, None, None);
        if let Some(source) = source {
            if self.guard.is_on() {
                trusts = source.subscribe(&Key::Trust).await;
            }
            records = source.subscribe(&self.record_key()).await;
        }
        let (mut config, record_key) = (self.config.clone(), self.record_key());
        let (mut due, mut retries, mut again) = (Instant::now(), 0u32, BTreeSet::new());
        // Until the record has been read on this connection, a plan would be judged by old labels.
        let (mut caught_up, mut pushed) = (false, None);
        let mut feeds = Feeds::default();
        // Something has come that calls for a reading, although no head may have changed.
        let mut is_stale = false;
        // Until a new deployer's plan is read, the fleet's may have what that one has replaced.
        let mut awaits_deployers = false;
        let (mut denial, mut has_heard_notice) = (self.status.notices_denied(), false);
        let mut gap = None;
        // The last notice changed nothing here.
        let mut is_settled = false;
        loop {
            if !std::mem::take(&mut is_settled) {
                if let Some(source) = source.filter(|_| self.has_runtime()) {
                    if feeds.keep_to(source, &self.followed()).await {
                        (due, is_stale, awaits_deployers) = (Instant::now(), true, true);
                    }
                    // Without notices, only the whole plan tells of a change at once.
                    if (self.expects_notices || has_heard_notice) && !*denial.borrow_and_update() {
                        plans = None;
                    } else if plans.is_none() {
                        plans = source.subscribe(&Key::Plan).await;
                        (due, is_stale) = (Instant::now(), is_stale || caught_up);
                    }
                }
                if let Some(plan) = pushed.take_if(|_| caught_up) {
                    self.take_plan(plan);
                    again = self.specs.failed();
                }
                if !awaits_deployers {
                    self.settle(source, std::mem::take(&mut again)).await;
                }
                due = due.min(Instant::now() + self.pause(retries));
            }
            let must_read = !caught_up || is_stale || self.is_troubled();
            let unsaved = self.unsaved;
            // A request may go unanswered for long, so news interrupts it.
            tokio::select! {
                // A record comes before a plan that was written after it.
                biased;
                Some(trust) = next(source, &Key::Trust, &mut trusts) => {
                    // What was refused may be sound by the new keys, and the scopes may be new.
                    if matches!(trust, Answer::Value(..)) {
                        (due, is_stale) = (Instant::now(), true);
                    }
                    self.take_trust(trust);
                }
                Some(record) = next(source, &record_key, &mut records) => {
                    self.take_record(record);
                    retries = 0;
                }
                Some((source, plan)) = async { source.zip(plans.as_mut()?.next().await) } => {
                    let plan = self.open_plan(source, Ok(plan));
                    (pushed, retries, self.has_heard_of_plan) = (Some(plan), 0, true);
                    caught_up &= self.known.record.is_some();
                    if !caught_up {
                        due = Instant::now();
                    }
                }
                // They wait for a reading, or on a slow link each would begin it anew.
                (grant, notice) = feeds.next(), if caught_up && !is_stale && gap.is_none() => {
                    let need = source.map(|source| self.take_notice(source, grant.as_ref(), &notice));
                    has_heard_notice |= grant.is_none();
                    is_settled = need == Some(Need::Nothing) && plans.is_none();
                    if let Some(Need::Reading(found)) = need {
                        feeds.skip_waiting(&grant);
                        (due, gap) = (Instant::now(), Some(found));
                    }
                    if !is_settled {
                        (again, retries, self.has_heard_of_plan) = (self.specs.failed(), 0, true);
                    }
                }
                Ok(()) = denial.changed() => {}
                Ok(()) = imports.changed() => {
                    self.take_import(imports.borrow().clone());
                    again = self.specs.failed();
                }
                Ok(()) = config.changed() => {
                    if caught_up && self.known.record.is_some() {
                        self.announce_reading();
                    }
                }
                () = tokio::time::sleep(RETRY_SAVE), if unsaved => {}
                answered = self.recheck(source, due, must_read, gap.as_ref()) => {
                    // A plan that no notice told of may mean that they have ceased.
                    has_heard_notice &= gap.take().is_some() || !answered;
                    if answered {
                        (again, pushed) = (self.specs.failed(), None);
                    }
                    (caught_up, is_stale, awaits_deployers) = (true, false, false);
                    retries = if self.is_troubled() { retries.saturating_add(1) } else { 0 };
                    due = Instant::now() + self.pause(retries);
                }
            }
        }
    }

    fn is_troubled(&self) -> bool {
        self.incomplete
            || !self.plan_problems.is_empty()
            || !self.record_problems.is_empty()
            || !self.deployer_problems.is_empty()
            || self.trust_problem.is_some()
    }

    /// Until the server is asked again.
    fn pause(&self, retries: u32) -> Duration {
        let period =
            (self.config().heartbeat_interval * RECHECK_BEATS).min(Duration::from_hours(1));
        match self.is_troubled() {
            true => Backoff { first: FIRST_RETRY, cap: period }.delay(retries),
            false => jitter(period),
        }
    }

    /// At `due`, reads the record and the plan if need be. Tells whether the server gave the plan.
    async fn recheck(
        &mut self,
        source: Option<&Source>,
        due: Instant,
        must_read: bool,
        gap: Option<&Gap>,
    ) -> bool {
        let Some(source) = source else { return std::future::pending().await };
        tokio::time::sleep_until(due).await;
        if let Some(gap) = gap.filter(|_| !must_read) {
            return self.close(source, gap).await;
        } else if self.is_troubled() || (must_read && self.positions.is_empty()) {
            self.positions.clear();
            return self.read(source).await;
        }
        // A head changes just before a write, so a new one calls for two readings: the first may
        // come between the two.
        let (heads, others) = self.read_heads(source).await;
        let is_same = self.head.0.as_ref() == Some(&heads);
        if is_same && self.head.1 && !must_read {
            return false;
        }
        others.iter().for_each(|grant| self.move_to(grant.as_ref(), None));
        let answered = self.read(source).await;
        self.head = (Some(heads), is_same);
        answered
    }

    async fn read(&mut self, source: &Source) -> bool {
        let trust = if self.guard.is_on() { source.get(&Key::Trust).await } else { Answer::Absent };
        self.take_trust(trust);
        let keys =
            (self.config().root_keys.clone(), self.guard.held().map(|held| held.generation()));
        if std::mem::replace(&mut self.checked_by, keys) != self.checked_by {
            self.positions.clear();
        }
        self.read_scopes(source).await;
        let record = source.get(&self.record_key()).await;
        let answered = !matches!(record, Answer::Silence | Answer::Unserved);
        self.take_record(record);
        answered && self.has_runtime() && self.read_plans(source).await
    }

    /// Every device of the fleet may be asking at this moment, so it asks for nothing but the plan.
    async fn close(&mut self, source: &Source, gap: &Gap) -> bool {
        let answered = self.read_plans(source).await;
        let is_cluster = source.client.server_info().cluster.is_some();
        if !is_cluster || !self.is_level(gap.of.as_ref(), gap.mark.as_bytes()) {
            return answered;
        }
        // Any node may answer, and this one was behind.
        tokio::time::sleep(REPLICA_LAG).await;
        self.move_to(gap.of.as_ref(), None);
        self.read_plans(source).await
    }

    async fn read_plans(&mut self, source: &Source) -> bool {
        let is_read = self.position(None).is_none();
        if is_read {
            let plan = source.ask(&Key::Plan).await;
            let plan = self.open_plan(source, plan);
            let answered = !matches!(plan, Answer::Silence | Answer::Unserved);
            self.take_plan(plan);
            if !answered {
                return false;
            }
        }
        self.read_deployers(source).await;
        is_read
    }
}

async fn next(
    source: Option<&Source>,
    key: &Key,
    subscription: &mut Option<Subscriber>,
) -> Option<Answer> {
    Some(source?.open(key, subscription.as_mut()?.next().await?))
}
