//! The fleet's events, stored and live.

use crate::control::error::StoreError;
use crate::control::store::connection::Connection;
use crate::control::store::stream_reader::{StoredMessage, StreamEntry, StreamReader, Update};
use crate::control::store::streams;
use crate::control::store::target::Target;
use crate::protocol::event::Event;
use crate::protocol::names::DeviceId;
use crate::protocol::subjects::{self, Report};
use crate::sys::clock;
use serde_json::{Value, json};
use std::time::{Duration, SystemTime};

const TAIL: u64 = 20_000;

#[derive(Debug, Clone)]
pub struct DatedEvent {
    pub device: DeviceId,
    /// By the server's clock.
    pub time: SystemTime,
    pub event: Event,
}

impl DatedEvent {
    pub fn json(&self) -> Value {
        let Self { device, time, event } = self;
        json!({
            "time": clock::rfc3339_millis(*time),
            "device_id": device,
            "level": event.level,
            "reason": event.reason,
            "deployment": event.deployment,
            "message": event.message,
        })
    }
}

pub struct EventLog {
    reader: StreamReader,
    /// The server's time, while stored events are being read.
    now: Option<SystemTime>,
    is_live: bool,
    /// Of the last event whose date could be true.
    last_date: Option<SystemTime>,
    has_skipped: bool,
    /// When the first that was read was stored. No event before it has a later date.
    first_stored: Option<SystemTime>,
}

impl EventLog {
    /// From the oldest that is stored.
    pub fn open(target: &Target, device: Option<&DeviceId>) -> Self {
        Self::of(StreamReader::open(target, Report::Event, device))
    }

    fn of(reader: StreamReader) -> Self {
        Self {
            reader,
            now: None,
            is_live: false,
            last_date: None,
            has_skipped: false,
            first_stored: None,
        }
    }

    /// The log, and its `limit` latest `wanted` events with the oldest first.
    pub async fn load(
        target: &Target,
        device: Option<&DeviceId>,
        limit: usize,
        wanted: impl Fn(&DatedEvent) -> bool,
    ) -> Result<(Self, Vec<DatedEvent>), StoreError> {
        // A large fleet has millions, and the latest are nearly always among the last that were stored.
        if device.is_none() {
            let count = (limit as u64).saturating_add(TAIL);
            let (log, events) = Self::of(StreamReader::of_last_events(target, count))
                .latest(limit, &wanted)
                .await?;
            if !log.has_skipped
                || (events.len() == limit && events.first().map(|one| one.time) >= log.first_stored)
            {
                return Ok((log, events));
            }
        }
        Self::open(target, device).latest(limit, &wanted).await
    }

    async fn latest(
        mut self,
        limit: usize,
        wanted: impl Fn(&DatedEvent) -> bool,
    ) -> Result<(Self, Vec<DatedEvent>), StoreError> {
        let mut events = Vec::new();
        let trim = |events: &mut Vec<DatedEvent>| {
            events.sort_by_key(|event| event.time);
            events.drain(..events.len().saturating_sub(limit));
        };
        loop {
            match self.next().await {
                Update::Item(event) => events.extend(Some(event).filter(&wanted)),
                Update::CaughtUp => break,
                Update::Lost(error) => return Err(error),
            }
            if events.len() > limit.saturating_mul(2) {
                trim(&mut events);
            }
        }
        trim(&mut events);
        Ok((self, events))
    }

    /// Passes over whatever isn't an event. Safe to cancel.
    pub async fn next(&mut self) -> Update<DatedEvent> {
        loop {
            match self.reader.next().await {
                Update::Item(StreamEntry::Message(message)) => {
                    self.first_stored.get_or_insert(message.time);
                    if let Some(event) = date(&message) {
                        return Update::Item(self.redate(event));
                    }
                }
                Update::Item(StreamEntry::Now(now)) => self.now = Some(now),
                Update::Item(StreamEntry::Skipped) => self.has_skipped = true,
                Update::Item(_) => {}
                Update::CaughtUp => {
                    self.is_live = true;
                    return Update::CaughtUp;
                }
                Update::Lost(error) => return Update::Lost(error),
            }
        }
    }

    /// One that was stored while the server's clock was ahead would pass for the latest until then.
    fn redate(&mut self, mut dated: DatedEvent) -> DatedEvent {
        match self.now.filter(|now| !self.is_live && dated.time > *now + Duration::from_hours(1)) {
            Some(now) => {
                dated.time = self.last_date.unwrap_or(now - KEPT_FOR / 2);
                dated.event.message += " (its time is not known: the server's clock was ahead)";
            }
            None => self.last_date = Some(dated.time),
        }
        dated
    }
}

pub(crate) const KEPT_FOR: Duration = streams::EVENTS_KEPT_FOR;
pub(crate) const PER_DEVICE: usize = streams::EVENTS_PER_DEVICE as usize;

/// Stores events that a device could not send itself. `now` is by the server's clock.
pub(crate) async fn record(
    target: &Target,
    events: Vec<DatedEvent>,
    now: SystemTime,
) -> Result<(), StoreError> {
    let connection = Connection::connect(target).await?;
    let client = connection.client();
    for DatedEvent { device, time, event } in events {
        let age_ms = now.duration_since(time).unwrap_or_default().as_millis() as u64;
        let body = json!(Event { age_ms, ..event }).to_string();
        let sent = client.publish(Report::Event.subject(&target.fleet, &device), body.into());
        sent.await.map_err(|_| StoreError::Disconnected)?;
    }
    client.flush().await.map_err(|_| StoreError::Disconnected)
}

fn date(message: &StoredMessage) -> Option<DatedEvent> {
    let event: Event = serde_json::from_slice(&message.body).ok()?;
    let time = message.time.checked_sub(Duration::from_millis(event.age_ms))?;
    Some(DatedEvent { device: subjects::sender(&message.subject)?, time, event })
}
