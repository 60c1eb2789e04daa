//! The fleet as the hub shows it. A heartbeat costs work for that device alone.

use super::planned::{Planned, Reading};
use super::row::{self, Row};
use crate::control::census::Census;
use crate::control::events::DatedEvent;
use crate::control::view::Liveness;
use crate::hub::catalogue::{self, Catalogue};
use crate::hub::inlets::Inlets;
use crate::net::redial::RETURN_TIME;
use crate::protocol::names::DeviceId;
use crate::sys::text;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

const EVENTS: usize = 500;
/// A longer message is cut, since each device's last few are kept.
const EVENT_BYTES: usize = 1000;
/// The bucket is read each second. After this long the server may have hung, which heartbeats can't tell.
const DOUBT_AFTER: Duration = Duration::from_millis(2500);
/// A loss after this long is a new one. Otherwise a flapping link would keep dead devices listed for ever.
const STEADY_AFTER: Duration = Duration::from_secs(10);
const RECENT: Duration = Duration::from_mins(10);
/// For each device, between two looks at them all, so that those cost the same in any fleet.
const SWEEP_PAUSE: Duration = Duration::from_micros(100);

pub struct Board {
    pub census: Census,
    pub reading: Reading,
    pub rows: BTreeMap<DeviceId, Row>,
    /// Rises with each change of a row.
    pub version: u64,
    /// Changes when a row goes, so that readers start afresh.
    pub epoch: u32,
    pub events: VecDeque<DatedEvent>,
    pub is_cut_off: bool,
    /// When NATS was lost, and until when devices that were online then count as online still.
    hold: Option<(SystemTime, SystemTime)>,
    inlets: Option<Inlets>,
    has_moved: bool,
    swept: Instant,
}

impl Board {
    pub fn new(census: Census, reading: Reading, inlets: Option<Inlets>) -> Self {
        // If most devices fell silent a short while ago, the server may itself have just come back.
        let now = census.watch.now();
        let with = |liveness| census.members().filter(move |member| member.liveness == liveness);
        let lost = with(Liveness::Offline).map(|member| member.device.last_seen).max();
        let is_silent = with(Liveness::Offline).count() > with(Liveness::Online).count();
        let hold = lost
            .filter(|lost| is_silent && *lost + RECENT > now)
            .map(|lost| (lost, now + RETURN_TIME));
        let (rows, version, events) = Default::default();
        let mut board = Self {
            census,
            reading,
            rows,
            version,
            epoch: fastrand::u32(..),
            events,
            is_cut_off: false,
            hold,
            inlets,
            has_moved: true,
            swept: Instant::now(),
        };
        board.adopt_plan();
        board
    }

    pub fn planned(&self) -> &Planned {
        &self.reading.planned
    }

    pub fn is_driven(&self, rollout: u64) -> bool {
        self.reading.leases.get(&rollout).is_some_and(|end| *end > self.census.watch.now())
    }

    fn adopt_plan(&mut self) {
        (self.census.plan, self.census.upgrades) =
            (self.planned().plan.clone(), self.planned().upgrades.clone());
        self.has_moved = true;
        for id in Vec::from_iter(self.census.members().map(|member| member.id().clone())) {
            self.hear(&id);
        }
    }

    /// Liveness, but for a silence that may be the server's; whether it has a tunnel; and whether its id is duplicated.
    fn basis(&self, id: &DeviceId, now: SystemTime) -> Option<(Liveness, bool, bool)> {
        let (device, as_of) =
            (self.census.watch.view.device(id)?, self.hold.map_or(now, |(lost, _)| lost));
        Some((
            device.liveness(as_of),
            self.inlets.as_ref().is_some_and(|inlets| inlets.reach(id)),
            device.is_duplicated(now),
        ))
    }

    pub fn hear(&mut self, id: &DeviceId) {
        let (Some(member), Some(basis)) =
            (self.census.find(id), self.basis(id, self.census.watch.now()))
        else {
            return;
        };
        let (liveness, has_tunnel, is_duplicated) = basis;
        let places = if liveness == Liveness::Online {
            catalogue::places(&member, &self.reading.planned, has_tunnel)
        } else {
            Vec::new()
        };
        let row = self.rows.entry(id.clone()).or_default();
        self.has_moved |= row.places != places;
        self.version += 1;
        (row.version, row.basis, row.places) = (self.version, Some(basis), places);
        row.judge(member.device, liveness, is_duplicated);
        row.sample(member.device);
    }

    pub fn note(&mut self, mut dated: DatedEvent) {
        let event = &mut dated.event;
        (event.reason, event.message) =
            (row::plain(&event.reason).into(), text::shorten(&event.message, EVENT_BYTES).into());
        if let Some(row) = self.rows.get_mut(&dated.device) {
            row.note(dated.clone());
        }
        row::push(&mut self.events, dated, EVENTS);
    }

    /// Takes in the passing of time, and the bucket's latest.
    pub fn tick(&mut self, reading: Reading, has_lost_feed: bool) {
        let (now, silence) = (self.census.watch.now(), reading.at.elapsed());
        self.is_cut_off = has_lost_feed || silence > DOUBT_AFTER;
        let has_broken = reading.breaks != self.reading.breaks;
        self.hold = match self.hold {
            hold if self.is_cut_off || has_broken => {
                let same = hold.filter(|(_, until)| now + RETURN_TIME < *until + STEADY_AFTER);
                Some((same.map_or(now - silence, |(lost, _)| lost), now + RETURN_TIME))
            }
            hold => hold.filter(|(_, until)| now < *until),
        };
        let earlier = std::mem::replace(&mut self.reading, reading);
        if !Arc::ptr_eq(&earlier.planned, &self.reading.planned) {
            self.adopt_plan();
        }
        if !Arc::ptr_eq(&earlier.reporters, &self.reading.reporters) && self.hold.is_none() {
            let reporters = &self.reading.reporters;
            self.census.watch.view.retain(|device| {
                device.liveness(now) == Liveness::Online
                    || reporters.contains(device.info.device_id.as_str())
            });
        }
        if self.swept.elapsed() >= SWEEP_PAUSE * self.rows.len() as u32 {
            self.sweep(now);
        }
    }

    /// Catches up with the devices that changed without a heartbeat.
    fn sweep(&mut self, now: SystemTime) {
        self.swept = Instant::now();
        let stale = self
            .rows
            .iter()
            .filter(|(id, row)| row.basis != self.basis(id, now))
            .map(|(id, _)| id.clone());
        for id in Vec::from_iter(stale) {
            match self.census.watch.view.device(&id) {
                Some(_) => self.hear(&id),
                // The server may have been wiped, and the device be on its way back.
                None if self.hold.is_some() => {}
                None => {
                    (_, self.epoch, self.has_moved) =
                        (self.rows.remove(&id), self.epoch.wrapping_add(1), true)
                }
            }
        }
    }

    /// The catalogue, if it may have changed since the last.
    pub fn catalogue(&mut self) -> Option<Catalogue> {
        let Self { rows, reading, inlets, has_moved, .. } = self;
        inlets.iter_mut().for_each(Inlets::close_idle);
        std::mem::take(has_moved).then(|| {
            inlets.iter_mut().for_each(Inlets::release_all);
            let places =
                rows.iter().flat_map(|(id, row)| row.places.iter().map(move |place| (id, place)));
            Catalogue::assemble(&reading.planned, places, |device, target| {
                inlets.as_mut()?.claim(device, target)
            })
        })
    }
}
