//! The fleet as the hub shows it. A heartbeat costs work for that device alone.

use super::bucket_reader::Reading;
use super::row::{self, Basis, Row};
use crate::control::state::events::DatedEvent;
use crate::control::state::live::LiveFleet;
use crate::control::state::view::Liveness;
use crate::hub::discovery::catalogue::{self, Catalogue};
use crate::hub::discovery::planned::Planned;
use crate::hub::gateway::listeners::Listeners;
use crate::net::redial::RETURN_TIME;
use crate::protocol::names::DeviceId;
use crate::sys::text;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

const EVENTS: usize = 500;
/// A longer message is cut, since each device's last few are kept.
const EVENT_BYTES: usize = 1000;
/// The bucket is read each second. After this long the server may have hung, which heartbeats can't
/// tell.
const DOUBT_AFTER: Duration = Duration::from_millis(2500);
/// A loss after this long is a new one. Otherwise a flapping link would keep dead devices listed
/// for ever.
const STEADY_AFTER: Duration = Duration::from_secs(10);
const RECENT: Duration = Duration::from_mins(10);
/// The pause between two looks at every device is this much for each, so that they take the same share
/// of the CPU in any fleet.
const REFRESH_PAUSE: Duration = Duration::from_micros(100);

pub(crate) struct Board {
    pub fleet: LiveFleet,
    pub reading: Reading,
    pub rows: BTreeMap<DeviceId, Row>,
    /// Rises with each change of a row.
    pub version: u64,
    /// Changes when a row goes, so that readers start afresh.
    pub epoch: u32,
    pub events: VecDeque<DatedEvent>,
    pub is_cut_off: bool,
    /// The time at which NATS was lost, and the time until which the devices that were online then
    /// still count as online.
    hold: Option<(SystemTime, SystemTime)>,
    listeners: Option<Listeners>,
    has_moved: bool,
    refreshed: Instant,
}

impl Board {
    pub(crate) fn new(fleet: LiveFleet, reading: Reading, listeners: Option<Listeners>) -> Self {
        // If most devices fell silent a short while ago, the server may itself have just come back.
        let now = fleet.watch.now();
        let with =
            |liveness| fleet.snapshot().members().filter(move |member| member.liveness == liveness);
        let lost = with(Liveness::Offline).map(|member| member.device.last_seen).max();
        let is_silent = with(Liveness::Offline).count() > with(Liveness::Online).count();
        let hold = lost
            .filter(|lost| is_silent && *lost + RECENT > now)
            .map(|lost| (lost, now + RETURN_TIME));

        let mut board = Self {
            fleet,
            reading,
            rows: BTreeMap::new(),
            version: 0,
            epoch: fastrand::u32(..),
            events: VecDeque::new(),
            is_cut_off: false,
            hold,
            listeners,
            has_moved: true,
            refreshed: Instant::now(),
        };
        board.adopt_plan();
        board
    }

    pub(crate) fn planned(&self) -> &Planned {
        &self.reading.planned
    }

    pub(crate) fn is_driven(&self, rollout: u64) -> bool {
        self.reading.leases.get(&rollout).is_some_and(|end| *end > self.fleet.watch.now())
    }

    fn adopt_plan(&mut self) {
        self.fleet.plan = self.planned().plan.clone();
        self.fleet.upgrades = self.planned().upgrades.clone();
        self.has_moved = true;
        for id in Vec::from_iter(self.fleet.snapshot().members().map(|member| member.id().clone()))
        {
            self.hear(&id);
        }
    }

    fn basis(&self, id: &DeviceId, now: SystemTime) -> Option<Basis> {
        let device = self.fleet.watch.view.device(id)?;
        Some(Basis {
            liveness: device.liveness(self.hold.map_or(now, |(lost, _)| lost)),
            has_tunnel: self.listeners.as_ref().is_some_and(|all| all.has_tunnel(id)),
            is_duplicated: device.is_duplicated(now),
        })
    }

    /// Works out one device's row again.
    pub(crate) fn hear(&mut self, id: &DeviceId) {
        let (Some(member), Some(basis)) =
            (self.fleet.snapshot().find(id), self.basis(id, self.fleet.watch.now()))
        else {
            return;
        };
        let Basis { liveness, has_tunnel, is_duplicated } = basis;
        let places = if liveness == Liveness::Online {
            catalogue::places(&member, &self.reading.planned, has_tunnel)
        } else {
            Vec::new()
        };
        let row = self.rows.entry(id.clone()).or_default();
        self.has_moved |= row.places != places;
        self.version += 1;
        row.version = self.version;
        row.basis = Some(basis);
        row.places = places;
        row.judge(member.device, liveness, is_duplicated);
        row.sample(member.device);
    }

    pub(crate) fn note(&mut self, mut dated: DatedEvent) {
        let event = &mut dated.event;
        event.reason = row::plain(&event.reason).into();
        event.message = text::shorten(&event.message, EVENT_BYTES).into();
        if let Some(row) = self.rows.get_mut(&dated.device) {
            row.note(dated.clone());
        }
        row::push(&mut self.events, dated, EVENTS);
    }

    /// Takes in the latest reading of the bucket, and updates what has changed with time.
    pub(crate) fn tick(&mut self, reading: Reading, has_lost_reports: bool) {
        let now = self.fleet.watch.now();
        let silence = reading.at.elapsed();
        self.is_cut_off = has_lost_reports || silence > DOUBT_AFTER;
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
            self.fleet.watch.view.retain(|device| {
                device.liveness(now) == Liveness::Online
                    || reporters.contains(device.info.device_id.as_str())
            });
        }
        if self.refreshed.elapsed() >= REFRESH_PAUSE * self.rows.len() as u32 {
            self.refresh_all(now);
        }
    }

    /// Catches up with the devices that changed without a heartbeat.
    fn refresh_all(&mut self, now: SystemTime) {
        self.refreshed = Instant::now();
        let stale = self
            .rows
            .iter()
            .filter(|(id, row)| row.basis != self.basis(id, now))
            .map(|(id, _)| id.clone());
        for id in Vec::from_iter(stale) {
            match self.fleet.watch.view.device(&id) {
                Some(_) => self.hear(&id),
                // The server may have been wiped, and the device be on its way back.
                None if self.hold.is_some() => {}
                None => {
                    self.rows.remove(&id);
                    self.epoch = self.epoch.wrapping_add(1);
                    self.has_moved = true;
                }
            }
        }
    }

    /// The catalogue, if it may have changed since the last.
    pub(crate) fn catalogue(&mut self) -> Option<Catalogue> {
        let Self { rows, reading, listeners, has_moved, .. } = self;
        listeners.iter_mut().for_each(Listeners::close_idle);
        std::mem::take(has_moved).then(|| {
            listeners.iter_mut().for_each(Listeners::release_all);
            let places =
                rows.iter().flat_map(|(id, row)| row.places.iter().map(move |place| (id, place)));
            Catalogue::assemble(&reading.planned, places, |device, target| {
                listeners.as_mut()?.claim(device, target)
            })
        })
    }
}
