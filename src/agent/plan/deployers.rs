//! Follows the plans of the deployers whose scope has this device.

use super::{Follower, forged};
use crate::agent::source::{Answer, DEADLINE, SHORT_DEADLINE, Source, direct_get};
use crate::agent::trust::header;
use crate::protocol::condition::Code;
use crate::protocol::delta;
use crate::protocol::keys::{self, Key};
use crate::protocol::scope::{self, Grant, ScopedPlan};
use crate::protocol::spec::SpecHash;
use async_nats::Message;

pub(super) async fn ask(source: &Source, grant: &Grant, key: &Key) -> Result<Message, Answer> {
    let deadline = if *key == Key::Head { SHORT_DEADLINE } else { DEADLINE };
    direct_get(&source.client, grant.direct_get(&source.fleet, key), deadline).await
}

/// A spec or a secret, from the bucket or else from a deployer who may have it.
pub(super) async fn fetch(source: &Source, followed: &[Grant], key: &Key) -> Answer {
    let answer = source.get(key).await;
    for grant in followed.iter().filter(|_| matches!(answer, Answer::Absent)) {
        let may_have = match key {
            Key::Secret(None, name, _) => grant.owns_secret(name),
            other => matches!(other, Key::Spec(_)),
        };
        if may_have && let Ok(found) = ask(source, grant, key).await {
            let is_sound = match key {
                Key::Spec(hash) => SpecHash::of(&found.payload) == *hash,
                _ => verify(source, grant, key, &found).is_ok(),
            };
            if is_sound {
                return Answer::Value(found.payload.into(), None);
            }
        }
    }
    answer
}

fn verify(source: &Source, grant: &Grant, key: &Key, message: &Message) -> Result<(), String> {
    let verified = grant.verify(&source.fleet, &key.to_string(), header(message), &message.payload);
    verified.map_err(|cause| cause.to_string())
}

impl Follower {
    /// None while the server lacks the list, since it then lacks their streams too.
    pub(super) fn followed(&self) -> Vec<Grant> {
        let is_due = self.has_runtime() && self.has_scopes && self.known.record.is_some();
        let Some(held) = self.guard.held().filter(|_| is_due) else { return Vec::new() };
        let labels = self.labels();
        held.scopes.deployers().filter(|one| one.selector.matches(&labels)).cloned().collect()
    }

    /// The list changes only along with `trust`, so a fleet that has none is asked for it once.
    pub(super) async fn read_scopes(&mut self, source: &Source) {
        let Some(held) = self.guard.held() else { return };
        if held.scopes.grants.is_empty() && self.scopes_read_at == held.generation() {
            return;
        }
        let subject = keys::direct_get(&source.fleet, scope::KEY);
        let learnt = match direct_get(&source.client, subject, SHORT_DEADLINE).await {
            Ok(message) => self.guard.learn_scopes(&message).map(|()| true),
            Err(Answer::Absent) => Ok(false),
            Err(_) => return,
        };
        match learnt {
            Ok(is_there) => (self.has_scopes, self.scopes_read_at) = (is_there, held.generation()),
            Err(cause) => self.trust_problem = Some(forged("the list of scopes", &cause)),
        }
    }

    pub(super) async fn read_deployers(&mut self, source: &Source) {
        let followed = self.followed();
        if let Some(held) = self.guard.held().filter(|_| self.has_scopes) {
            self.unsaved |=
                self.known.drop_unfollowed(&followed, &held.scopes.grants, &self.holdings());
        }
        self.deployer_problems.clear();
        self.positions.retain(|one| one.is_among(&followed));
        for grant in &followed {
            if self.position(Some(grant)).is_some() {
                continue;
            }
            match ask(source, grant, &Key::Plan).await {
                Ok(message) => self.take_scoped(source, grant, &message),
                Err(Answer::Absent) => {}
                Err(_) => self.deployer_problems.push((
                    Code::PlanUnreadable,
                    format!("the plan of {} can't be read; run `fleetctl init` again", grant.name),
                )),
            }
        }
    }

    pub(super) fn scoped_limit(&self) -> u64 {
        self.guard.held().map_or(0, |held| held.scopes.limit(self.known.generation))
    }

    fn take_scoped(&mut self, source: &Source, grant: &Grant, message: &Message) {
        let plan = verify(source, grant, &Key::Plan, message).and_then(|()| {
            ScopedPlan::decode(grant, &message.payload, self.scoped_limit())
                .map_err(|cause| cause.to_string())
        });
        let position =
            plan.as_ref().map(|one| (delta::mark(&message.payload), one.plan.generation));
        self.move_to(Some(grant), position.ok());
        // No condition: it would be laid at the door of every other deployment that waits.
        match plan {
            Ok(plan) => self.unsaved |= self.known.merge_scoped(plan, &self.holdings()),
            Err(cause) => tracing::warn!("the plan of {} {cause}, and is ignored", grant.name),
        }
    }
}
