//! Follows the plan and this device's record, and turns them into orders. Only a valid, newer
//! word changes an order: anything else raises a condition.

mod deployers;
mod imported;
pub(crate) mod known;
mod notices;
mod share;

pub(super) use imported::foresee;

use super::link::Connection;
use super::parcel::{Import, Imports};
use super::source::{Answer, Source, UNSERVED};
use super::store::Documents;
use super::trust::{Guard, Held};
use super::workloads::{self, Orders, Release};
use super::{LiveConfig, Status};
use crate::config::Config;
use crate::net::backoff::{Backoff, jitter};
use crate::protocol::condition::Code;
use crate::protocol::delta;
use crate::protocol::keys::Key;
use crate::protocol::labels::Labels;
use crate::protocol::names::{DeploymentName, DeviceId};
use crate::protocol::plan::Plan;
use crate::protocol::record::DeviceRecord;
use crate::protocol::signature::PublicKey;
use crate::protocol::stored::Stored;
use async_nats::Subscriber;
use futures_util::StreamExt;
use futures_util::future::join_all;
use known::{Known, Merged};
use notices::{Feeds, Need, Position};
use share::SpecCache;
use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;
use tokio::sync::watch;
use tokio::time::Instant;

pub(super) const DOCUMENT: &str = "plan";
pub(super) const TRUST_DOCUMENT: &str = "trust";
/// The server repeats each write at most once, so it is asked again after this many heartbeats.
const RECHECK_BEATS: u32 = 20;
const FIRST_RETRY: Duration = Duration::from_millis(500);
/// Longer than a request for the record can take, which it would otherwise interrupt for ever.
const RETRY_SAVE: Duration = Duration::from_secs(30);
const FETCHES_AT_ONCE: usize = 8;

const SILENCE: &str = "the server has lost this fleet's bucket, or may not serve it to this device, so the plan can't be read; what runs stays";

/// Sent whenever the bucket, or the device's labels, may have changed: the labels, or none
/// while the device is paused or its record unread.
pub(super) type Readings = watch::Receiver<Option<Labels>>;

type Problems = Vec<(Code, String)>;

pub(super) struct Follower {
    config: LiveConfig,
    status: Status,
    guard: Guard,
    /// As it is on disk.
    saved_trust: Option<Held>,
    orders: watch::Sender<Orders>,
    readings: watch::Sender<Option<Labels>>,
    /// None on a device without a runtime, which follows only its record and saves nothing.
    documents: Option<Arc<Documents>>,
    known: Known,
    unsaved: bool,
    specs: SpecCache,
    /// The file that stands in for the server, while there is one.
    import: Option<Arc<Import>>,
    plan_problems: Problems,
    record_problems: Problems,
    deployer_problems: Problems,
    trust_problem: Option<(Code, String)>,
    /// Whether the server had a list of scoped operators, at that generation of `trust`.
    has_scopes: bool,
    scopes_read_at: u64,
    incomplete: bool,
    /// One has been pushed, so there is a bucket.
    has_heard_of_plan: bool,
    /// The heads as last read, and whether everything has been read again since they first were so.
    head: (Option<Vec<u8>>, bool),
    positions: Vec<Position>,
    /// The root keys, and the generation of the signing keys, by which those plans were checked.
    checked_by: (Vec<PublicKey>, Option<u64>),
    /// Whether the last plan that came whole promised them.
    expects_notices: bool,
}

impl Follower {
    pub(super) fn new(
        config: LiveConfig,
        status: Status,
        guard: Guard,
        orders: watch::Sender<Orders>,
        documents: Option<Arc<Documents>>,
        held: &[Arc<Release>],
    ) -> Self {
        let known =
            documents.as_ref().and_then(|documents| documents.load(DOCUMENT)).unwrap_or_default();
        let mut specs = SpecCache::default();
        held.iter().for_each(|release| specs.stock(release));
        let (plan_problems, record_problems, head) = Default::default();
        let (unsaved, incomplete) = (false, false);
        let mut follower = Self {
            config,
            status,
            saved_trust: guard.held(),
            guard,
            trust_problem: None,
            deployer_problems: Vec::new(),
            has_scopes: false,
            scopes_read_at: 0,
            orders,
            readings: watch::Sender::default(),
            documents,
            known,
            unsaved,
            specs,
            import: None,
            plan_problems,
            record_problems,
            incomplete,
            has_heard_of_plan: false,
            head,
            positions: Vec::new(),
            checked_by: Default::default(),
            expects_notices: false,
        };
        follower.issue();
        follower
    }

    pub(super) fn readings(&self) -> Readings {
        self.readings.subscribe()
    }

    fn labels(&self) -> Labels {
        self.known.record.clone().unwrap_or_default().relabel(self.config().all_labels())
    }

    fn announce_reading(&self) {
        let is_free = self.known.record.as_ref().is_some_and(|record| !record.cordon.paused);
        self.readings.send_replace(is_free.then(|| self.labels()));
    }

    pub(super) async fn run(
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

    fn config(&self) -> Arc<Config> {
        self.config.borrow().clone()
    }

    fn record_key(&self) -> Key {
        Key::Device(self.config().device_id.clone())
    }

    fn has_runtime(&self) -> bool {
        self.documents.is_some()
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
        let mut is_settled = false;
        loop {
            if !std::mem::take(&mut is_settled) {
                if let Some(source) = source.filter(|_| self.has_runtime()) {
                    if feeds.keep_to(source, &self.followed()).await {
                        (due, is_stale, awaits_deployers) = (Instant::now(), true, true);
                    }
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
                (grant, notice) = feeds.next(), if caught_up && !is_stale => {
                    let need = source.map(|source| self.take_notice(source, grant.as_ref(), &notice));
                    if need == Some(Need::Reading) {
                        feeds.skip_waiting(&grant);
                        (due, is_stale) = (Instant::now(), true);
                    }
                    has_heard_notice |= grant.is_none();
                    is_settled = need == Some(Need::Nothing) && plans.is_none();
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
                answered = self.recheck(source, due, must_read) => {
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
    async fn recheck(&mut self, source: Option<&Source>, due: Instant, must_read: bool) -> bool {
        let Some(source) = source else { return std::future::pending().await };
        tokio::time::sleep_until(due).await;
        if self.is_troubled() || (must_read && self.positions.is_empty()) {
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
        if !answered || !self.has_runtime() {
            return false;
        }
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

    /// The guard has taken in a sound one already. An absent one matters only once something is signed.
    fn take_trust(&mut self, answer: Answer) {
        self.trust_problem = match answer {
            Answer::Forged(cause) => Some(forged("the list of signing keys", &cause)),
            _ => None,
        };
    }

    fn take_record(&mut self, answer: Answer) {
        let signer = answer.signer();
        let record = match answer {
            // A fleet that only reports need never have a bucket.
            Answer::Silence | Answer::Unserved
                if !self.has_runtime() && self.known == Known::default() =>
            {
                return self.record_problems.clear();
            }
            // Nor has any fleet before its first `apply`.
            Answer::Silence if self.known == Known::default() && !self.has_heard_of_plan => {
                return self.record_problems.clear();
            }
            Answer::Unserved => Err((Code::PlanUnreadable, UNSERVED.into())),
            Answer::Silence => Err((Code::PlanUnreadable, SILENCE.into())),
            Answer::Forged(cause) => Err(forged("this device's record", &cause)),
            Answer::Absent => Ok(DeviceRecord::default()),
            Answer::Value(bytes, _) => DeviceRecord::decode(&bytes).map_err(|cause| {
                (
                    Code::PlanInvalid,
                    format!("this device's record {cause}; keeping the last good one"),
                )
            }),
        };
        self.record_problems.clear();
        let record = match record {
            Ok(record) => record,
            Err(problem) => return self.record_problems.push(problem),
        };
        // At a first reading there is no telling what is new.
        if let Some(own) = &self.known.record {
            let new = record.changed.iter().filter(|(key, at)| own.changed.get(*key) < Some(at));
            let keys = new.map(|(key, _)| key.as_str()).collect::<Vec<_>>().join(", ");
            if !keys.is_empty() {
                self.status.audit().note_settings(&keys, signer);
            }
        }
        let (changed, behind) = self.known.merge_record(&record);
        self.announce_reading();
        // That there is no record is worth saving only along with a plan.
        self.unsaved |= changed && (record.generation > 0 || !self.known.slots.is_empty());
        if !behind.is_empty() {
            let message = format!(
                "the server has lost some of this device's settings, which stay; set again: {}",
                behind.join(", ")
            );
            self.record_problems.push((Code::PlanBehind, message));
        }
    }

    /// Tells whether anything of a deployment is on the device. A worker that has yet to report has a document.
    fn holdings(&self) -> impl Fn(&DeploymentName) -> bool + use<> {
        let saved = self.documents.as_ref().map(|documents| documents.names()).unwrap_or_default();
        let status = self.status.clone();
        move |name| {
            saved.contains(&workloads::document(name))
                || status.state().workloads.contains_key(name)
        }
    }

    /// It raises no condition: that a file is behind says nothing of the server.
    fn take_import(&mut self, import: Option<Arc<Import>>) {
        if let Some(import) = &import {
            let (config, holds) = (self.config(), self.holdings());
            self.unsaved |= imported::merge(&mut self.known, &import.word, &config, &holds).changed;
        }
        self.import = import;
    }

    fn merge(&mut self, plan: Plan, signer: Option<DeviceId>) -> Merged {
        let (labels, holds) = (self.labels(), self.holdings());
        let merged = self.known.merge_plan(plan, &labels, &holds);
        self.unsaved |= merged.changed;
        if let Some(signer) = signer.filter(|_| merged.changed) {
            self.known.note_signer(&signer, &|name, slot| {
                holds(name) || slot.live().is_some_and(|entry| entry.concerns(&labels))
            });
        }
        merged
    }

    fn take_plan(&mut self, answer: Answer) {
        let signer = answer.signer();
        let mark =
            if let Answer::Value(bytes, _) = &answer { Some(delta::mark(bytes)) } else { None };
        let plan = match answer {
            Answer::Absent => Ok(Plan::default()),
            Answer::Forged(cause) => Err(forged("the plan", &cause)),
            Answer::Unserved => Err((Code::PlanUnreadable, UNSERVED.into())),
            Answer::Silence => Err((Code::PlanUnreadable, SILENCE.into())),
            Answer::Value(bytes, _) => Plan::decode(&bytes).map_err(|cause| {
                (Code::PlanInvalid, format!("the plan {cause}; keeping the last good one"))
            }),
        };
        self.move_to(None, mark.zip(plan.as_ref().ok().map(|plan| plan.generation)));
        let merged = match plan {
            Ok(plan) => self.merge(plan, signer),
            Err(problem) => return self.plan_problems = vec![problem],
        };
        let list = |names: &[DeploymentName]| {
            names.iter().map(DeploymentName::as_str).collect::<Vec<_>>().join(", ")
        };
        self.plan_problems.clear();
        if !merged.foreign.is_empty() {
            let message = format!(
                "the entry is damaged or needs a newer agent, so nothing changes for: {}",
                list(&merged.foreign)
            );
            self.plan_problems.push((Code::PlanInvalid, message));
        }
        if !merged.behind.is_empty() {
            let message = format!(
                "the server's plan is missing or older than this device's; apply or delete: {}",
                list(&merged.behind)
            );
            self.plan_problems.push((Code::PlanBehind, message));
        }
    }

    /// Fetches what the orders lack, and `again`; then saves.
    async fn settle(&mut self, source: Option<&Source>, mut again: BTreeSet<Key>) {
        loop {
            again.extend(self.issue());
            let wanted = again.len();
            if let Some(import) = &self.import {
                again.retain(|key| match imported::value(&import.parcel, key, &self.guard) {
                    Err(_) if source.is_some() => true,
                    found => {
                        self.specs.put(key.clone(), found);
                        false
                    }
                });
            }
            if again.len() < wanted {
                continue;
            }
            let Some(source) = source.filter(|_| !again.is_empty()) else { break };
            let keys: Vec<Key> =
                std::iter::from_fn(|| again.pop_first()).take(FETCHES_AT_ONCE).collect();
            let followed = self.followed();
            let answers =
                join_all(keys.iter().map(|key| deployers::fetch(source, &followed, key))).await;
            keys.into_iter()
                .zip(answers)
                .for_each(|(key, answer)| self.specs.put(key, answer.required()));
        }
        let held = self.guard.held();
        if let Some(documents) =
            self.documents.as_ref().filter(|_| held.is_some() && held != self.saved_trust)
            && documents.save(TRUST_DOCUMENT, &held).await
        {
            self.saved_trust = held;
        }
        if self.unsaved {
            self.unsaved = match &self.documents {
                Some(documents) => !documents.save(DOCUMENT, &self.known).await,
                None => false,
            };
        }
        self.import
            .iter()
            .for_each(|import| import.is_taken.store(!self.unsaved, Ordering::Relaxed));
    }

    /// Publishes the orders and conditions as they stand, and gives the keys still to fetch.
    fn issue(&mut self) -> BTreeSet<Key> {
        let share = self.specs.share(&self.known, &self.config());
        self.incomplete = share.incomplete;
        self.status.audit().note_authors(share.authors);
        self.status.set_unchecked(!self.guard.is_on());
        self.orders.send_if_modified(|orders| std::mem::replace(orders, share.orders) != *orders);
        self.status.hold(
            self.guard.held().map_or(0, |held| held.generation().max(held.scopes.generation)),
        );
        self.status.set_plan(self.known.generation, self.known.record.as_ref());
        for code in
            [Code::PlanInvalid, Code::PlanBehind, Code::PlanUnreadable, Code::SignatureInvalid]
        {
            let first = self
                .trust_problem
                .iter()
                .chain(&self.plan_problems)
                .chain(&self.record_problems)
                .chain(&self.deployer_problems)
                .find(|(kind, _)| *kind == code);
            self.status.set(code, first.map(|(_, message)| message.clone()));
        }
        share.wanted
    }
}

fn forged(what: &str, cause: &str) -> (Code, String) {
    (Code::SignatureInvalid, format!("{what} {cause}; keeping the last good one"))
}

async fn next(
    source: Option<&Source>,
    key: &Key,
    subscription: &mut Option<Subscriber>,
) -> Option<Answer> {
    Some(source?.open(key, subscription.as_mut()?.next().await?))
}
