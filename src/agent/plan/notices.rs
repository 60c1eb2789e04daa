//! Keeps up with plans by their deltas, and tells when one has to be read whole.

use super::Follower;
use super::deployers;
use super::known::REMNANT;
use crate::agent::source::{Answer, Source};
use crate::protocol::delta::{self, Delta};
use crate::protocol::keys::{self, Key};
use crate::protocol::plan::{Plan, Slot, horizon};
use crate::protocol::scope::{self, Grant, ScopedPlan, rank};
use crate::protocol::stored::Stored;
use async_nats::header::NATS_EXPECTED_LAST_SUBJECT_SEQUENCE;
use async_nats::{Message, Subscriber};
use futures_util::{FutureExt, StreamExt};
use std::future::poll_fn;
use std::task::Poll;

/// The notices of one connection: the fleet's, and those of each deployer that is followed.
#[derive(Default)]
pub(super) struct Feeds(Vec<(Option<Grant>, Subscriber)>);

impl Feeds {
    /// Tells whether any deployer is new.
    pub(super) async fn keep_to(&mut self, source: &Source, followed: &[Grant]) -> bool {
        self.0.retain(|(grant, _)| grant.as_ref().is_none_or(|grant| followed.contains(grant)));
        let mut has_new = false;
        for grant in [None].into_iter().chain(followed.iter().map(Some)) {
            if self.0.iter().all(|(known, _)| known.as_ref() != grant) {
                let subject = match grant {
                    Some(one) => keys::republished(&source.fleet, scope::key(&one.name, Key::Plan)),
                    None => delta::notices(&source.fleet),
                };
                let subscribed = source.client.subscribe(subject).await;
                has_new |= grant.is_some() && subscribed.is_ok();
                self.0.extend(subscribed.map(|notices| (grant.cloned(), notices)));
            }
        }
        has_new
    }

    pub(super) async fn next(&mut self) -> (Option<Grant>, Message) {
        poll_fn(|context| {
            for (grant, notices) in &mut self.0 {
                if let Poll::Ready(Some(message)) = notices.poll_next_unpin(context) {
                    return Poll::Ready((grant.clone(), message));
                }
            }
            Poll::Pending
        })
        .await
    }

    /// Drops the notices that wait, of a plan that is about to be read anyway.
    pub(super) fn skip_waiting(&mut self, of: &Option<Grant>) {
        for (_, notices) in self.0.iter_mut().filter(|(grant, _)| grant == of) {
            while let Some(Some(_)) = notices.next().now_or_never() {}
        }
    }
}

/// The stored plan that the device is level with: the fleet's, or a deployer's. A reading reads the plans
/// that have none.
pub(super) struct Position {
    deployer: Option<Grant>,
    mark: String,
    generation: u64,
}

impl Position {
    pub(super) fn is_among(&self, followed: &[Grant]) -> bool {
        self.deployer.as_ref().is_none_or(|grant| followed.contains(grant))
    }
}

/// What a notice calls for.
#[derive(PartialEq)]
pub(super) enum Need {
    Nothing,
    Orders,
    Reading(Gap),
}

/// A plan that has to be read whole, with the mark that it had.
#[derive(PartialEq)]
pub(super) struct Gap {
    pub of: Option<Grant>,
    pub mark: String,
}

/// Whether the plan's writer saw to it that notices are sent. A restore by version 0.1 brings the
/// header back, but is no conditional write.
fn promises_notices(plan: &Message) -> bool {
    plan.headers.as_ref().is_some_and(|all| {
        all.get(delta::HEADER).is_some() && all.get(NATS_EXPECTED_LAST_SUBJECT_SEQUENCE).is_some()
    })
}

impl Follower {
    pub(super) fn position(&self, of: Option<&Grant>) -> Option<&Position> {
        self.positions.iter().find(|one| one.deployer.as_ref() == of)
    }

    /// With the mark and the generation of a plan that has been taken in, or with none.
    pub(super) fn move_to(&mut self, of: Option<&Grant>, plan: Option<(String, u64)>) {
        let deployer = of.cloned();
        self.positions.retain(|one| one.deployer != deployer);
        self.positions.extend(plan.map(|(mark, generation)| Position {
            deployer,
            mark,
            generation,
        }));
    }

    /// Whether `mark` is that of the plan at hand.
    pub(super) fn is_level(&self, of: Option<&Grant>, mark: &[u8]) -> bool {
        self.position(of).is_some_and(|one| one.mark.as_bytes() == mark)
    }

    /// Checks a plan that was pushed or asked for.
    pub(super) fn open_plan(&mut self, source: &Source, plan: Result<Message, Answer>) -> Answer {
        let is_promised = plan.as_ref().is_ok_and(promises_notices);
        let answer = plan.map_or_else(|answer| answer, |message| source.open(&Key::Plan, message));
        self.expects_notices = is_promised && matches!(answer, Answer::Value(..));
        answer
    }

    /// The heads in a row, without the marks of the plans at hand, and whose plans are not.
    pub(super) async fn read_heads(&self, source: &Source) -> (Vec<u8>, Vec<Option<Grant>>) {
        let (mut heads, mut others) = (Vec::new(), Vec::new());
        for grant in [None].into_iter().chain(self.followed().into_iter().map(Some)) {
            let head = match &grant {
                None => source.ask(&Key::Head).await,
                Some(grant) => deployers::ask(source, grant, &Key::Head).await,
            };
            let head = head.map(|message| message.payload).unwrap_or_default();
            let (start, mark) = delta::split_head(&head);
            let is_level = !self.has_runtime() || self.is_level(grant.as_ref(), mark);
            heads.extend(if is_level { start } else { &head });
            others.extend((!is_level).then_some(grant));
        }
        (heads, others)
    }

    pub(super) fn take_notice(
        &mut self,
        source: &Source,
        of: Option<&Grant>,
        notice: &Message,
    ) -> Need {
        self.follow_delta(source, of, notice).unwrap_or_else(|| {
            let mark = self.position(of).map(|one| one.mark.clone()).unwrap_or_default();
            self.move_to(of, None);
            Need::Reading(Gap { of: of.cloned(), mark })
        })
    }

    /// None if the notice has no sound delta, or one before it was missed.
    fn follow_delta(
        &mut self,
        source: &Source,
        of: Option<&Grant>,
        notice: &Message,
    ) -> Option<Need> {
        let delta = Delta::parse(notice.headers.as_ref()?.get(delta::HEADER)?.as_str())?;
        if self.is_level(of, delta.to.as_bytes()) {
            return Some(Need::Nothing);
        }
        let (key, signature) = (delta.key(), delta.signature.as_deref());
        let (part, signer) = match of {
            Some(grant) => {
                grant.verify(&source.fleet, &key, signature, &delta.body).ok()?;
                (ScopedPlan::decode(grant, &delta.body, self.scoped_limit()).ok()?.plan, None)
            }
            None => {
                let signer = self.guard.admit_signed(&key, signature, &delta.body).ok()?;
                (Plan::decode(&delta.body).ok()?, signer)
            }
        };
        let (position, generation) = (self.position(of)?, part.generation);
        if position.mark != delta.from {
            // It was on its way while a later plan was read.
            return (generation < position.generation).then_some(Need::Nothing);
        }
        let need = match of {
            Some(grant) => {
                let mut held = self.known.scoped.iter();
                let mut whole =
                    held.find(|one| one.grant == *grant && one.plan.generation != REMNANT)?.clone();
                whole.plan.generation = generation;
                whole.plan.deployments.extend(part.deployments);
                self.unsaved |= self.known.merge_scoped(whole, &self.holdings());
                Need::Orders
            }
            // Only the whole plan tells whether what was amiss with it still is.
            None if !self.plan_problems.is_empty() => return None,
            None if self.is_none_of_ours(&part) => {
                self.known.pass_over(part);
                self.status.pass_over(self.known.generation);
                Need::Nothing
            }
            None => {
                let names = Vec::from_iter(part.deployments.keys().cloned());
                let merged = self.merge(part, signer);
                if !merged.foreign.is_empty()
                    || merged.behind.iter().any(|name| names.contains(name))
                {
                    return None;
                }
                Need::Orders
            }
        };
        self.move_to(of, Some((delta.to, generation)));
        Some(need)
    }

    /// Whether the change is only for other devices. It is then not worth a write to the card: after a
    /// restart, the device is as one that was offline at the time. A tombstone has to be saved, since
    /// the plan drops it once all devices have told of it.
    fn is_none_of_ours(&self, part: &Plan) -> bool {
        let labels = self.labels();
        let is_for_others = |slot: &Slot| slot.live().is_some_and(|entry| !entry.concerns(&labels));
        part.deployments.iter().all(|(name, new)| {
            is_for_others(new)
                && self
                    .known
                    .slots
                    .get(name)
                    .map_or(new.generation() > horizon(&self.known.slots), |old| {
                        is_for_others(old) && rank(old) <= rank(new)
                    })
                && self.known.scoped.iter().all(|one| !one.plan.deployments.contains_key(name))
                && !self.status.state().workloads.contains_key(name)
        })
    }
}
