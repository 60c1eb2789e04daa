//! The hub's copy of the stored events, so that the page can search them all, and the outages that it
//! adds to them. Pure. Times are Unix milliseconds, by the server's clock.

use super::row::plain;
use crate::control::state::events::{DatedEvent, KEPT_FOR, PER_DEVICE};
use crate::control::state::health::Problem;
use crate::protocol::FORMAT;
use crate::protocol::event::{Event, Level};
use crate::protocol::names::{DeploymentName, DeviceId};
use crate::sys::{clock, text};
use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, HashSet};
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

const MESSAGE_BYTES: usize = 1000;
/// For all the events and their different texts together.
const MAX_BYTES: usize = 64 << 20;
const EVENT_BYTES: usize = size_of::<(Position, Arc<Text>)>();
const OFFLINE: &str = "device-offline";
const ONLINE: &str = "device-online";
/// An event is dated anew when it is stored, but within this.
const ECHO_MILLIS: u64 = 4000;

/// Most devices say the same things, so each is kept once.
#[derive(Debug, PartialEq, Eq, Hash)]
struct Text {
    is_warning: bool,
    reason: Box<str>,
    deployment: Option<DeploymentName>,
    message: Box<str>,
}

impl Text {
    fn bytes(&self) -> usize {
        128 + self.reason.len() + self.message.len()
    }
}

/// An event's time, and a serial number. No two events have the same.
pub(crate) type Position = (u64, u64);

#[derive(Default)]
struct DeviceHistory {
    /// The oldest first.
    events: Vec<(Position, Arc<Text>)>,
    /// When its latest outage began or ended, and whether that lasts.
    outage: Option<(u64, bool)>,
}

#[derive(Default)]
pub(crate) struct History {
    devices: BTreeMap<DeviceId, DeviceHistory>,
    texts: HashSet<Arc<Text>>,
    bytes: usize,
    serial: u64,
    /// Events before this were dropped for lack of room.
    floor: u64,
}

#[derive(Default)]
pub(crate) struct Filter {
    pub device: Option<DeviceId>,
    pub deployment: Option<DeploymentName>,
    pub only_warnings: bool,
    pub before: Option<Position>,
}

pub(crate) struct Page {
    /// The latest first.
    pub events: Vec<DatedEvent>,
    /// On all pages.
    pub matching: usize,
    /// What the next page is `before`, if there is one.
    pub next: Option<Position>,
    /// Events before this time may be missing, although they are not yet old.
    pub cut_before: Option<u64>,
}

impl History {
    /// Takes in an event from the server.
    pub(crate) fn add(&mut self, dated: DatedEvent) {
        self.insert(dated, true);
    }

    fn insert(&mut self, DatedEvent { device, time, event }: DatedEvent, is_stored: bool) {
        let time = clock::unix_millis(time);
        let own = self.devices.entry(device).or_default();
        if [OFFLINE, ONLINE].contains(&&*event.reason) {
            let is_out = event.reason == OFFLINE;
            // Ours comes back from the server, and another hub may write it too.
            let is_echo = |((at, _), text): &(Position, Arc<Text>)| {
                *text.reason == event.reason && at.abs_diff(time) < ECHO_MILLIS
            };
            if own.outage.is_some_and(|(_, was_out)| was_out == is_out)
                || (is_stored && own.events.iter().any(is_echo))
            {
                return;
            }
            own.outage = Some((time, is_out));
        }
        let text = Text {
            is_warning: event.level == Level::Warning,
            reason: plain(&event.reason).into(),
            deployment: event.deployment,
            message: text::shorten(&event.message, MESSAGE_BYTES).into(),
        };
        let text = self.texts.get(&text).cloned().unwrap_or_else(|| {
            self.bytes += text.bytes();
            let text = Arc::new(text);
            self.texts.insert(text.clone());
            text
        });
        self.serial += 1;
        if own.events.len() == PER_DEVICE {
            own.events.remove(0);
        } else {
            self.bytes += EVENT_BYTES;
        }
        let place = own.events.partition_point(|((earlier, _), _)| *earlier <= time);
        own.events.insert(place, ((time, self.serial), text));
        if self.bytes > MAX_BYTES {
            self.make_room();
        }
    }

    fn make_room(&mut self) {
        self.drop_through((0, 0));
        while self.bytes > MAX_BYTES / 4 * 3 {
            let all = self.devices.values().flat_map(|own| &own.events);
            let mut positions = Vec::from_iter(all.map(|(position, _)| *position));
            let quarter = positions.len() / 4;
            let last = *positions.select_nth_unstable(quarter).1;
            self.floor = last.0;
            self.drop_through(last);
        }
    }

    fn drop_through(&mut self, last: Position) {
        for own in self.devices.values_mut() {
            own.events.retain(|(at, _)| *at > last);
            own.events.shrink_to_fit();
        }
        self.texts.retain(|text| Arc::strong_count(text) > 1);
        let events: usize = self.devices.values().map(|own| own.events.len()).sum();
        self.bytes =
            events * EVENT_BYTES + self.texts.iter().map(|text| text.bytes()).sum::<usize>();
    }

    /// Drops what the server has dropped for its age.
    pub(crate) fn expire(&mut self, now: SystemTime, is_known: impl Fn(&DeviceId) -> bool) {
        let oldest = clock::unix_millis(now - KEPT_FOR);
        self.drop_through((oldest, 0));
        self.devices.retain(|id, own| !own.events.is_empty() || is_known(id));
        self.floor = if self.floor > oldest { self.floor } else { 0 };
    }

    pub(crate) fn forget(&mut self, id: &DeviceId) {
        self.devices.remove(id);
    }

    /// The event to store, if an outage has begun or ended. `absence` says why the device is away.
    pub(crate) fn note_presence(
        &mut self,
        id: &DeviceId,
        last_seen: SystemTime,
        absence: Option<&str>,
    ) -> Option<DatedEvent> {
        let outage = self.devices.get(id).and_then(|own| own.outage);
        let (level, reason, message) = match (absence, outage.filter(|(_, lasts)| *lasts)) {
            (Some(why), None) => (Level::Warning, OFFLINE, why.to_owned()),
            (None, Some((began, _))) => {
                let lasted =
                    Duration::from_millis(clock::unix_millis(last_seen).saturating_sub(began));
                (Level::Info, ONLINE, format!("it is back after {}", text::span(lasted)))
            }
            _ => return None,
        };
        let event =
            Event { v: FORMAT, level, reason: reason.into(), message, deployment: None, age_ms: 0 };
        let dated = DatedEvent { device: id.clone(), time: last_seen, event };
        self.insert(dated.clone(), false);
        Some(dated)
    }

    /// When the device last said that this problem began.
    pub(crate) fn onset(&self, id: &DeviceId, problem: &Problem) -> Option<u64> {
        let mut latest = self.devices.get(id)?.events.iter().rev();
        let found = latest.find(|(_, text)| {
            text.is_warning
                && *text.reason == problem.code
                && (text.deployment.is_none() || text.deployment == problem.deployment)
        });
        found.map(|((time, _), _)| *time)
    }

    pub(crate) fn page(&self, filter: &Filter, size: usize) -> Page {
        let mut page = Page {
            events: Vec::new(),
            matching: 0,
            next: None,
            cut_before: (self.floor > 0).then_some(self.floor),
        };
        let mut latest = BinaryHeap::new();
        let is_wanted = |id: &DeviceId| filter.device.as_ref().is_none_or(|wanted| wanted == id);
        for (id, own) in self.devices.iter().filter(|(id, _)| is_wanted(id)) {
            if own.events.len() == PER_DEVICE {
                page.cut_before = page.cut_before.max(Some(own.events[0].0.0));
            }
            for (index, (position, text)) in own.events.iter().enumerate().rev() {
                if (filter.only_warnings && !text.is_warning)
                    || (filter.deployment.is_some() && filter.deployment != text.deployment)
                {
                    continue;
                }
                page.matching += 1;
                let is_late = latest.len() <= size
                    || latest.peek().is_some_and(|Reverse((least, _, _))| position > least);
                if is_late && filter.before.is_none_or(|before| *position < before) {
                    latest.push(Reverse((*position, id, index)));
                    if latest.len() > size + 1 {
                        latest.pop();
                    }
                }
            }
        }
        let latest = latest.into_sorted_vec();
        for Reverse((position, id, index)) in latest.iter().take(size) {
            let text = &self.devices[*id].events[*index].1;
            let event = Event {
                v: FORMAT,
                level: if text.is_warning { Level::Warning } else { Level::Info },
                reason: text.reason.to_string(),
                message: text.message.to_string(),
                deployment: text.deployment.clone(),
                age_ms: 0,
            };
            let time = UNIX_EPOCH + Duration::from_millis(position.0);
            page.events.push(DatedEvent { device: (*id).clone(), time, event });
            page.next = (latest.len() > size).then_some(*position);
        }
        page
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    fn at(second: usize) -> SystemTime {
        UNIX_EPOCH + Duration::from_secs(second as u64 + 1)
    }

    fn dated(device: &str, second: usize, level: &str, message: &str) -> DatedEvent {
        let event = json!({ "level": level, "reason": "test", "message": message });
        let event = serde_json::from_value(event).unwrap();
        DatedEvent { device: device.parse().unwrap(), time: at(second), event }
    }

    #[test]
    fn pages_hold_each_matching_event_once_even_of_the_same_instant() {
        let mut history = History::default();
        for number in 0..90 {
            let level = if number % 2 == 0 { "warning" } else { "info" };
            history.add(dated(
                &format!("d{}", number % 7),
                number / 10,
                level,
                &number.to_string(),
            ));
        }
        let mut filter = Filter { only_warnings: true, ..Filter::default() };
        let mut seen = Vec::new();
        loop {
            let page = history.page(&filter, 9);
            assert_eq!((page.matching, page.events.len(), page.cut_before), (45, 9, None));
            seen.extend(page.events.iter().map(|one| one.event.message.parse::<u32>().unwrap()));
            filter.before = page.next;
            if page.next.is_none() {
                break;
            }
        }
        assert_eq!(seen, Vec::from_iter((0..45).rev().map(|half| half * 2)));
    }

    #[test]
    fn it_is_bounded_and_says_from_when_it_is_whole() {
        let mut history = History::default();
        (0..300).for_each(|second| history.add(dated("a", second, "info", "")));
        let page = history.page(&Filter::default(), 1);
        assert_eq!((page.matching, page.cut_before), (PER_DEVICE, Some(101_000)));
        for number in 0..70_000 {
            history.add(dated(
                &format!("d{}", number % 1000),
                number,
                "info",
                &format!("{number:999}"),
            ));
        }
        let page = history.page(&Filter::default(), 1);
        assert!(history.bytes <= MAX_BYTES && page.cut_before > Some(1_000_000));
        assert_eq!(page.events[0].time, at(69_999));
        history.expire(at(70_000) + KEPT_FOR, |_| false);
        assert_eq!((history.bytes, history.devices.len()), (0, 0));
    }

    #[test]
    fn an_outage_is_listed_once_however_often_it_is_seen() {
        let (mut history, id) = (History::default(), "a".parse().unwrap());
        assert!(history.note_presence(&id, at(0), None).is_none());
        let began = history.note_presence(&id, at(0), Some("silent")).unwrap();
        assert!(history.note_presence(&id, at(0), Some("silent")).is_none());
        let ended = history.note_presence(&id, at(600), None).unwrap();
        assert_eq!(ended.event.message, "it is back after 10m");
        history.add(began);
        history.add(ended);
        assert_eq!(history.page(&Filter::default(), 9).matching, 2);
    }
}
