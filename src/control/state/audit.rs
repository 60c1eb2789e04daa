//! Makes rows of the audit trail's entries: it checks who signed each, joins what many devices say of
//! one change, and finds the gaps. Pure.

use crate::control::store::audit::used_up;
use crate::control::store::stream_reader::StoredMessage;
use crate::protocol::audit::{self, AuditEntry};
use crate::protocol::names::{DeviceId, FleetName};
use crate::protocol::signature::{PublicKey, Statement};
use crate::protocol::stored::Forged;
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime};

/// By the subject, which NATS lets only its own writer and admins use.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Writer {
    Operator(String),
    Device(String),
    Hub,
    /// For a gap in the stream itself.
    Server,
}

impl Writer {
    fn of(fleet: &FleetName, subject: &str) -> Self {
        let name = subject.strip_prefix(&audit::subject(fleet, "")).unwrap_or(subject);
        match name.split_once('.') {
            Some(("operator", name)) => Self::Operator(name.into()),
            Some(("hub", _)) => Self::Hub,
            _ => Self::Device(name.into()),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Signature {
    Valid,
    /// Its writer has no key: a device that logs in by a password or by OIDC, or an operator without one.
    None,
    Invalid,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Row {
    /// When the server stored it, less the time that it had waited.
    pub time: SystemTime,
    pub stored: SystemTime,
    pub writer: Writer,
    pub entry: AuditEntry,
    pub signature: Signature,
    /// The key by which its signature holds, whoever's that is.
    key: Option<PublicKey>,
}

#[derive(Default)]
pub(crate) struct Filter {
    pub operator: Option<DeviceId>,
    pub device: Option<DeviceId>,
    pub deployment: Option<String>,
}

impl Filter {
    /// All but the operator, who may yet turn out to be another.
    fn may_keep(&self, entry: &AuditEntry) -> bool {
        self.device.as_ref().is_none_or(|id| entry.devices.iter().any(|one| one == id.as_str()))
            && self.deployment.as_ref().is_none_or(|name| *name == entry.deployment)
    }
}

/// The entries of one reading, in the order of the stream.
pub(crate) struct Reading {
    fleet: FleetName,
    filter: Filter,
    rows: Vec<Row>,
    gaps: Vec<Row>,
    last_sequence: Option<u64>,
    /// Whether it has the stream from its very first entry.
    is_whole: bool,
    /// By writer and run: each entry's number, and when that was stored.
    counts: BTreeMap<(Writer, String), BTreeMap<u64, SystemTime>>,
}

fn entries(count: u64, fate: &str) -> String {
    format!("{count} {} {fate}", if count == 1 { "entry" } else { "entries" })
}

fn gap(writer: Writer, time: SystemTime, detail: &str) -> Row {
    let mut entry = AuditEntry::new("gap", detail).ending("missing");
    if let Writer::Device(id) = &writer {
        (entry.devices, entry.device_count) = (vec![id.clone()], 1);
    }
    Row { time, stored: time, writer, entry, signature: Signature::None, key: None }
}

impl Reading {
    pub(crate) fn new(fleet: &FleetName, filter: Filter) -> Self {
        let (rows, gaps, counts) = Default::default();
        Self {
            fleet: fleet.clone(),
            filter,
            rows,
            gaps,
            last_sequence: None,
            is_whole: false,
            counts,
        }
    }

    pub(crate) fn add(&mut self, message: &StoredMessage) {
        let StoredMessage { subject, body, time: stored, sequence, signature } = message;
        self.is_whole |= *sequence == 1;
        if let Some(last) =
            self.last_sequence.replace(*sequence).filter(|last| last + 1 < *sequence)
        {
            self.gaps.push(gap(
                Writer::Server,
                *stored,
                &entries(sequence - last - 1, "erased on the server"),
            ));
        }
        let unreadable = |_| AuditEntry::new("unreadable", "");
        let mut entry = serde_json::from_slice(body).unwrap_or_else(unreadable);
        let writer = Writer::of(&self.fleet, subject);
        match &writer {
            Writer::Operator(name) => {
                entry.operator = name.trim_start_matches('-').into();
                // An operator could otherwise put an entry out of sight, in the past.
                entry.age_ms = 0;
            }
            Writer::Device(id) => (entry.devices, entry.device_count) = (vec![id.clone()], 1),
            Writer::Hub | Writer::Server => {}
        }
        let is_operators = matches!(writer, Writer::Operator(_));
        if !is_operators && entry.n > 0 {
            let numbers = self.counts.entry((writer.clone(), entry.run.clone())).or_default();
            // It was sent again, because its receipt was lost.
            if numbers.insert(entry.n, *stored).is_some() {
                return;
            }
        }
        // An operator's entry may name the author of a change, or a key that has gone since.
        if !is_operators && !self.filter.may_keep(&entry) {
            return;
        }
        let statement = Statement { fleet: &self.fleet, place: subject, body };
        let (key, signature) = match statement.verify(signature.as_deref(), &|_| true) {
            Ok(key) => (Some(key), Signature::Invalid),
            Err(Forged::Unsigned) => (None, Signature::None),
            Err(_) => (None, Signature::Invalid),
        };
        let time = stored.checked_sub(Duration::from_millis(entry.age_ms)).unwrap_or(*stored);
        self.rows.push(Row { time, stored: *stored, writer, entry, signature, key });
    }

    /// No later entry of that writer's is stored, so no count would show that any is missing.
    pub(crate) fn add_full(&mut self, subject: &str, now: SystemTime) {
        let share = subject.strip_prefix(&audit::subject(&self.fleet, "")).unwrap_or(subject);
        self.gaps.push(gap(Writer::of(&self.fleet, subject), now, &used_up(share)));
    }

    /// Those whose logins are needed to check them.
    pub(crate) fn signing_writers(&self) -> BTreeSet<&Writer> {
        let signed = self.rows.iter().filter(|row| row.key.is_some()).map(|row| &row.writer);
        signed.filter(|writer| !matches!(writer, Writer::Operator(_))).collect()
    }

    /// It goes from the latest entry back, since an admin's may tell of keys that were valid until then.
    fn check(&mut self, mut keys: BTreeSet<(Writer, PublicKey)>, scoped: &mut BTreeSet<PublicKey>) {
        for row in self.rows.iter_mut().rev() {
            let Some(key) =
                row.key.clone().filter(|key| keys.contains(&(row.writer.clone(), key.clone())))
            else {
                continue;
            };
            row.signature = Signature::Valid;
            if matches!(row.writer, Writer::Operator(_)) && !scoped.contains(&key) {
                for (gone, holder) in &row.entry.withdrawn {
                    scoped.extend((row.entry.action != KEY_WITHDRAWN).then(|| gone.clone()));
                    keys.insert((Writer::Operator(holder.to_string()), gone.clone()));
                }
            }
        }
    }

    /// `keys` are each writer's of today, and `scoped` those of them that are scoped operators'.
    pub(crate) fn finish(
        mut self,
        keys: BTreeSet<(Writer, PublicKey)>,
        mut scoped: BTreeSet<PublicKey>,
    ) -> Vec<Row> {
        self.check(keys, &mut scoped);
        let mut authors = BTreeMap::new();
        let mut joined = BTreeMap::new();
        let mut rows: Vec<Row> = Vec::new();
        for row in self.rows.iter().filter(|row| row.signature == Signature::Valid) {
            let is_admin = row.key.as_ref().is_some_and(|key| !scoped.contains(key));
            if matches!(row.writer, Writer::Operator(_)) && is_admin && row.entry.change > 0 {
                let change = (row.entry.deployment.clone(), row.entry.change);
                authors.entry(change).or_insert(row.entry.operator.clone());
            }
        }
        for mut row in self.rows {
            let AuditEntry { deployment, change, operator, action, detail, result, .. } =
                &mut row.entry;
            if matches!(row.writer, Writer::Device(_)) && *change > 0 {
                // A device that was away knows only who signed the plan last.
                if let Some(author) = authors.get(&(deployment.clone(), *change)) {
                    operator.clone_from(author);
                }
                let same =
                    [&*deployment, &*operator, &*action, &*detail, &*result].map(String::clone);
                let at = *joined.entry((same, *change, row.signature)).or_insert(rows.len());
                if let Some(first) = rows.get_mut(at) {
                    first.entry.devices.append(&mut row.entry.devices);
                    continue;
                }
            }
            rows.push(row);
        }
        for at in joined.into_values() {
            let entry = &mut rows[at].entry;
            entry.devices.sort();
            entry.devices.dedup();
            entry.device_count = entry.devices.len();
        }
        let Filter { operator, device, .. } = &self.filter;
        rows.retain(|row| {
            self.filter.may_keep(&row.entry)
                && operator.as_ref().is_none_or(|name| name.as_str() == row.entry.operator)
        });
        for ((writer, _), numbers) in self.counts {
            if matches!((&writer, device), (Writer::Device(id), Some(only)) if id != only.as_str())
            {
                continue;
            }
            let mut last = self.is_whole.then_some(0);
            for (number, time) in numbers {
                if let Some(last) = last.replace(number).filter(|last| last + 1 < number) {
                    let fate = if last == 0 {
                        "never stored, or from before the trail began"
                    } else {
                        "never stored"
                    };
                    self.gaps.push(gap(writer.clone(), time, &entries(number - last - 1, fate)));
                }
            }
        }
        rows.append(&mut self.gaps);
        rows.sort_by_key(|row| row.time);
        rows
    }
}

/// The action of an entry that withdraws an admin's key.
pub(crate) const KEY_WITHDRAWN: &str = "key withdraw";

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::{Value, json};

    fn read(entries: &[(u64, &str, Value)]) -> Vec<String> {
        let mut reading = Reading::new(&FleetName::default(), Filter::default());
        for (sequence, writer, entry) in entries {
            reading.add(&StoredMessage {
                subject: audit::subject(&FleetName::default(), writer),
                body: entry.to_string().into(),
                time: SystemTime::UNIX_EPOCH + Duration::from_secs(*sequence),
                sequence: *sequence,
                signature: None,
            });
        }
        let line = |row: Row| {
            format!("{} {} {}", row.entry.action, row.entry.devices.join(","), row.entry.detail)
        };
        reading.finish(BTreeSet::new(), BTreeSet::new()).into_iter().map(line).collect()
    }

    #[test]
    fn what_was_erased_or_never_stored_is_a_gap_and_what_has_aged_out_is_none() {
        let nth = |n: u64| json!({ "action": "logs", "run": "r", "n": n });
        assert_eq!(
            read(&[(7, "a", nth(5)), (8, "a", nth(6)), (9, "a", nth(6))]),
            ["logs a ", "logs a "]
        );
        assert_eq!(
            read(&[(1, "a", nth(2))]),
            ["logs a ", "gap a 1 entry never stored, or from before the trail began"]
        );
        assert_eq!(
            read(&[(7, "a", nth(5)), (10, "b", nth(5))])[2],
            "gap  2 entries erased on the server"
        );
    }

    #[test]
    fn devices_are_joined_by_change_and_speak_only_for_themselves() {
        let ran = |change: u64| json!({ "action": "run", "deployment": "web", "change": change, "devices": ["x"] });
        assert_eq!(
            read(&[(1, "b", ran(5)), (2, "a", ran(5)), (3, "a", ran(6))]),
            ["run a,b ", "run a "]
        );
        assert_eq!(read(&[(1, "a", json!("nonsense"))]), ["unreadable a "]);
    }
}
