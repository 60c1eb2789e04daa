//! Follows the plan and this device's record, and turns them into orders. Only a valid, newer
//! word changes an order: anything else raises a condition.

mod deployers;
mod imported;
pub(crate) mod known;
mod listening;
mod notices;
mod share;

pub(super) use imported::foresee;

use super::parcel::Import;
use super::source::{Answer, Source, UNSERVED};
use super::store::Documents;
use super::trust::{Guard, Held};
use super::workloads::{self, Orders, Release};
use super::{LiveConfig, Status};
use crate::config::Config;
use crate::protocol::condition::Code;
use crate::protocol::delta;
use crate::protocol::keys::Key;
use crate::protocol::labels::Labels;
use crate::protocol::names::{DeploymentName, DeviceId};
use crate::protocol::plan::Plan;
use crate::protocol::record::DeviceRecord;
use crate::protocol::signature::PublicKey;
use crate::protocol::stored::Stored;
use futures_util::future::join_all;
use known::{Known, Merged};
use notices::Position;
use share::SpecCache;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use tokio::sync::watch;

pub(super) const DOCUMENT: &str = "plan";
pub(super) const TRUST_DOCUMENT: &str = "trust";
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

    fn config(&self) -> Arc<Config> {
        self.config.borrow().clone()
    }

    fn record_key(&self) -> Key {
        Key::Device(self.config().device_id.clone())
    }

    fn has_runtime(&self) -> bool {
        self.documents.is_some()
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
