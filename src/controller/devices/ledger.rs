//! The `Device` resources as they should be and as they are, and which to write next. Pure.

use serde_json::{Value, json};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

/// Labels, spec and status.
type Content = [Value; 3];

fn digest(text: &str) -> u64 {
    let mut hasher = DefaultHasher::new();
    text.hash(&mut hasher);
    hasher.finish()
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Found {
    digest: u64,
    is_ours: bool,
}

impl Found {
    pub(super) fn new(content: &Content, is_ours: bool) -> Self {
        Self { digest: digest(&json!(content).to_string()), is_ours }
    }
}

/// With the content as JSON.
#[derive(Debug, PartialEq)]
pub(super) enum Write {
    Create(Arc<str>),
    Update(Arc<str>),
    Delete,
    /// The name is another fleet's.
    Taken,
}

#[derive(Default)]
struct Row {
    wanted: Option<Arc<str>>,
    labels: u64,
    found: Option<Found>,
    /// What the server made of `wanted`. A webhook or an older definition may alter it.
    accepted: Option<Found>,
    is_queued: bool,
}

#[derive(Default)]
pub(super) struct Ledger {
    rows: BTreeMap<String, Row>,
    queue: VecDeque<String>,
    /// Changed by someone else, or by us as the watch tells it late.
    seen: BTreeSet<String>,
    is_listed: bool,
    /// Whether the fleet is being followed.
    pub is_current: bool,
    /// Every device of the fleet is wanted, so any other resource can go.
    is_whole: bool,
}

impl Row {
    fn write(&self, is_whole: bool) -> Option<Write> {
        match (self.wanted.clone(), self.found) {
            (Some(content), None) => Some(Write::Create(content)),
            (Some(_), Some(found)) if !found.is_ours => Some(Write::Taken),
            (Some(content), Some(found)) => (found.digest != digest(&content)
                && self.accepted != Some(found))
            .then_some(Write::Update(content)),
            (None, found) => found.filter(|found| found.is_ours && is_whole).map(|_| Write::Delete),
        }
    }
}

impl Ledger {
    /// Tells whether that is news. New labels go ahead of whatever else waits.
    pub(super) fn want(&mut self, name: String, content: &Content) -> bool {
        let text = json!(content).to_string();
        let row = self.rows.entry(name.clone()).or_default();
        if row.wanted.as_deref() == Some(&text) {
            return false;
        }
        let labels = digest(&content[0].to_string());
        let was_known = row.wanted.replace(text.into()).is_some();
        row.accepted = None;
        if std::mem::replace(&mut row.labels, labels) != labels && was_known {
            self.queue.push_front(name);
        } else {
            self.enqueue(name);
        }
        true
    }

    pub(super) fn forget(&mut self, name: &str) {
        self.rows.get_mut(name).into_iter().for_each(|row| row.wanted = None);
        self.enqueue(name.into());
    }

    pub(super) fn set_whole(&mut self, is_whole: bool) {
        if !std::mem::replace(&mut self.is_whole, is_whole) && is_whole {
            self.enqueue_all();
        }
    }

    pub(super) fn begin_list(&mut self) {
        self.is_listed = false;
        self.rows.values_mut().for_each(|row| row.found = None);
    }

    pub(super) fn end_list(&mut self) {
        self.is_listed = true;
        self.enqueue_all();
    }

    pub(super) fn see(&mut self, name: String, found: Option<Found>) {
        self.rows.entry(name.clone()).or_default().found = found;
        self.seen.insert(name);
    }

    /// Called only now and then, so that two writers who disagree don't flood the server.
    pub(super) fn enqueue_seen(&mut self) {
        std::mem::take(&mut self.seen).into_iter().for_each(|name| self.enqueue(name));
    }

    pub(super) fn wrote(&mut self, name: String, write: &Write, found: Option<Found>) {
        if let (Some(row), Write::Create(sent) | Write::Update(sent)) =
            (self.rows.get_mut(&name), write)
        {
            row.accepted = found.filter(|_| row.wanted.as_ref() == Some(sent));
        }
        self.see(name.clone(), found);
        self.enqueue(name);
    }

    fn enqueue_all(&mut self) {
        Vec::from_iter(self.rows.keys().cloned()).into_iter().for_each(|name| self.enqueue(name));
    }

    pub(super) fn enqueue(&mut self, name: String) {
        let Some(row) = self.rows.get_mut(&name) else { return };
        if row.wanted.is_none() && row.found.is_none() {
            self.rows.remove(&name);
        } else if row.write(self.is_whole).is_some() && !std::mem::replace(&mut row.is_queued, true)
        {
            self.queue.push_back(name);
        }
    }

    pub(super) fn behind(&self) -> usize {
        self.queue.len()
    }

    /// Nothing is written until it is known what the server has.
    pub(super) fn next(&mut self) -> Option<(String, Write)> {
        while self.is_listed && self.is_current {
            let name = self.queue.pop_front()?;
            let Some(row) = self.rows.get_mut(&name) else { continue };
            row.is_queued = false;
            if let Some(write) = row.write(self.is_whole) {
                return Some((name, write));
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn content(site: &str, state: &str) -> Content {
        [json!({ "site": site }), json!({}), json!(state)]
    }

    fn listed(found: &[(&str, bool)]) -> Ledger {
        let mut ledger = Ledger { is_current: true, ..Ledger::default() };
        for (name, is_ours) in found {
            ledger.see((*name).into(), Some(Found::new(&content("paris", "online"), *is_ours)));
        }
        ledger.end_list();
        ledger
    }

    #[test]
    fn only_a_difference_is_written_and_a_label_goes_first() {
        let mut ledger = listed(&[("a", true), ("b", true)]);
        ["a", "b"]
            .iter()
            .for_each(|name| _ = ledger.want((*name).into(), &content("paris", "online")));
        assert_eq!(ledger.next(), None);
        ledger.want("a".into(), &content("paris", "offline"));
        ledger.want("b".into(), &content("oslo", "online"));
        assert_eq!(
            Vec::from_iter(std::iter::from_fn(|| ledger.next()).map(|one| one.0)),
            ["b", "a"]
        );
    }

    #[test]
    fn what_the_server_alters_is_not_written_again_and_again() {
        let mut ledger = listed(&[]);
        ledger.want("a".into(), &content("paris", "online"));
        let (name, write) = ledger.next().unwrap();
        ledger.wrote(name, &write, Some(Found::new(&content("paris", "pruned"), true)));
        assert_eq!(ledger.next(), None);
        ledger.see("a".into(), Some(Found::new(&content("edited", "pruned"), true)));
        assert_eq!(ledger.next(), None);
        ledger.enqueue_seen();
        assert!(matches!(ledger.next(), Some((_, Write::Update(_)))));
    }

    #[test]
    fn a_resource_goes_only_once_the_whole_fleet_is_known_and_never_another_fleets() {
        let mut ledger = listed(&[("ours", true), ("theirs", false)]);
        assert_eq!(ledger.next(), None);
        ledger.set_whole(true);
        assert_eq!((ledger.next(), ledger.next()), (Some(("ours".into(), Write::Delete)), None));
        ledger.want("theirs".into(), &content("oslo", "online"));
        assert_eq!(ledger.next(), Some(("theirs".into(), Write::Taken)));
    }
}
