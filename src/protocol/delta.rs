//! What one write changed in a plan, so that a device need not read the rest again.
//!
//! A delta travels in a header of the write itself, so the two can't disagree. The server passes each
//! write's headers on without its body, as a *notice*, whoever wrote it.

use super::names::FleetName;
use crate::sys::digest;
use data_encoding::BASE64;

pub(crate) const HEADER: &str = "Plan-Delta";
/// The header of a write whose change can't be told in brief.
#[cfg(feature = "operator")]
pub(crate) const WHOLE: &str = "whole";
/// How much of `head` changes with all but the plan. The rest is the plan's [`mark`].
const HEAD_START: usize = 8;

/// Where the notices of the fleet's plan go.
pub(crate) fn notices(fleet: &FleetName) -> String {
    format!("fleet.{fleet}.down.notice")
}

/// Tells one stored plan from another.
pub(crate) fn mark(plan: &[u8]) -> String {
    digest::short(plan, 12)
}

/// The part of `head` that stands for all but the plan, and the plan's mark. Version 0.1 writes no mark.
pub(crate) fn split_head(head: &[u8]) -> (&[u8], &[u8]) {
    head.split_at(head.len().min(HEAD_START))
}

#[derive(Debug, PartialEq)]
pub(crate) struct Delta {
    /// The marks of the plan before and after.
    pub from: String,
    pub to: String,
    /// A plan that has only the slots that changed.
    pub body: Vec<u8>,
    pub signature: Option<String>,
}

impl Delta {
    pub(crate) fn parse(header: &str) -> Option<Self> {
        let mut words = header.splitn(4, ' ');
        Some(Self {
            from: words.next()?.into(),
            to: words.next()?.into(),
            body: BASE64.decode(words.next()?.as_bytes()).ok()?,
            signature: words.next().map(Into::into),
        })
    }

    /// It is signed as a key of this name would be.
    pub(crate) fn key(&self) -> String {
        format!("delta.{}.{}", self.from, self.to)
    }
}

#[cfg(feature = "operator")]
impl Delta {
    /// Version 0.1 gets the header along with the plan.
    const MAX_BYTES: usize = 8 * 1024;

    /// Of two stored plans, unsigned. None if a slot was dropped, or much has changed.
    pub(crate) fn between(before: &[u8], after: &[u8]) -> Option<Self> {
        use super::plan::{Plan, horizon};
        use super::stored::Stored;
        let (old, mut new) = (Plan::decode(before).ok()?, Plan::decode(after).ok()?);
        let is_all_there = old.deployments.keys().all(|name| new.deployments.contains_key(name));
        if !is_all_there || horizon(&old.deployments) != horizon(&new.deployments) {
            return None;
        }
        new.deployments.retain(|name, slot| old.deployments.get(name) != Some(slot));
        new.secrets.clear();
        let body = new.encode().ok().filter(|body| body.len() <= Self::MAX_BYTES)?;
        Some(Self { from: mark(before), to: mark(after), body, signature: None })
    }

    /// In Base64, no selector can pass for one of the headers that the server looks for.
    pub(crate) fn header(&self) -> String {
        let words = [self.from.clone(), self.to.clone(), BASE64.encode(&self.body)];
        Vec::from_iter(words.into_iter().chain(self.signature.clone())).join(" ")
    }
}

#[cfg(all(test, feature = "operator"))]
mod tests {
    use super::*;
    use crate::protocol::plan::RECLAIMED;
    use serde_json::{Value, json};

    fn plan(generation: u64, deployments: Value) -> Vec<u8> {
        json!({ "v": 1, "generation": generation, "deployments": deployments }).to_string().into()
    }

    fn entry(generation: u64) -> Value {
        json!({ "generation": generation, "selector": "*", "spec": "a".repeat(32), "attempt": 0 })
    }

    #[test]
    fn a_delta_has_only_what_changed_and_survives_its_header() {
        let before = plan(2, json!({ "a": entry(1), "b": entry(2) }));
        let after = plan(3, json!({ "a": entry(1), "b": entry(3), "c": { "later": true } }));
        let mut delta = Delta::between(&before, &after).unwrap();
        let told: Value = serde_json::from_slice(&delta.body).unwrap();
        assert_eq!(told["deployments"], json!({ "b": entry(3), "c": { "later": true } }));
        assert_eq!((&delta.from, &delta.to), (&mark(&before), &mark(&after)));
        for signature in [None, Some("KEY SIGNATURE".into())] {
            delta.signature = signature;
            assert_eq!(Delta::parse(&delta.header()).as_ref(), Some(&delta));
        }
        assert_eq!(Delta::parse(WHOLE), None);
    }

    #[test]
    fn what_a_delta_cannot_tell_is_read_whole() {
        let deleted = |generation| json!({ "generation": generation, "deleted": true });
        let before = plan(2, json!({ "a": entry(1), RECLAIMED: deleted(1) }));
        let many = (0..100).map(|index| (format!("n{index}"), entry(3)));
        let many = many.chain([("a".into(), entry(1)), (RECLAIMED.into(), deleted(1))]);
        for deployments in [
            json!({ RECLAIMED: deleted(1) }),
            json!({ "a": entry(1), RECLAIMED: deleted(2) }),
            many.collect(),
        ] {
            assert_eq!(Delta::between(&before, &plan(3, deployments)), None);
        }
        assert_eq!(Delta::between(b"damaged", &before), None);
    }
}
