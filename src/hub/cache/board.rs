//! The fleet as the hub shows it. A heartbeat costs work for that device alone.

use super::bucket_reader::{Reading, Wanted};
use super::history::History;
use super::row::{Basis, Row};
use crate::control::rollout::history::BY_HAND;
use crate::control::rollout::lease;
use crate::control::state::events::{DatedEvent, KEPT_FOR};
use crate::control::state::health::{self, Health, Problem, RolloutFacts, Verdict};
use crate::control::state::live::LiveFleet;
use crate::control::state::snapshot::FleetSnapshot;
use crate::control::state::view::Liveness;
use crate::hub::discovery::catalogue::{self, Catalogue};
use crate::hub::gateway::listeners::Listeners;
use crate::net::redial::RETURN_TIME;
use crate::protocol::names::{DeploymentName, DeviceId};
use crate::protocol::plan::Entry;
use crate::protocol::rollout::Course;
use crate::sys::clock;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

const EXPIRE_EVERY: Duration = Duration::from_mins(10);
/// The bucket is read each second. After this long the server may have hung, which heartbeats can't
/// tell.
const DOUBT_AFTER: Duration = Duration::from_millis(2500);
/// Far longer than ticks are apart.
const STALL: Duration = Duration::from_secs(1);
/// A loss after this long is a new one. Otherwise a flapping link would keep dead devices listed
/// for ever.
const STEADY_AFTER: Duration = Duration::from_secs(10);
const RECENT: Duration = Duration::from_mins(10);
/// The pause between two looks at every device is this much for each, so that they take the same share
/// of the CPU in any fleet.
const REFRESH_PAUSE: Duration = Duration::from_micros(100);
/// How many rows one tick works out anew, so that a change to a large fleet doesn't hold up the tunnels.
const ROWS_AT_ONCE: usize = 10_000;

pub(crate) struct Board {
    pub fleet: LiveFleet,
    pub reading: Reading,
    pub rows: BTreeMap<DeviceId, Row>,
    /// Rises with each change of a row.
    pub version: u64,
    /// Changes when a row goes, so that readers start afresh.
    pub epoch: u32,
    pub history: History,
    /// Whether `history` has caught up with the server.
    pub has_events: bool,
    /// The events must be read again from the first.
    pub is_history_stale: bool,
    /// The outages that have yet to be stored.
    pub outages: Vec<DatedEvent>,
    pub is_cut_off: bool,
    /// When it was last in touch with NATS.
    heard_at: SystemTime,
    /// The time at which NATS was lost, and the time until which the devices that were online then
    /// are still routed to.
    hold: Option<(SystemTime, SystemTime)>,
    listeners: Option<Listeners>,
    has_moved: bool,
    /// The devices whose rows are to be worked out anew.
    outdated: BTreeSet<DeviceId>,
    updated_last: Option<DeviceId>,
    refreshed: Instant,
    expired: Instant,
    ticked: Instant,
    stalled_until: Instant,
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
            history: History::default(),
            has_events: false,
            is_history_stale: false,
            outages: Vec::new(),
            expired: Instant::now(),
            ticked: Instant::now(),
            stalled_until: Instant::now(),
            is_cut_off: false,
            heard_at: now,
            hold,
            listeners,
            has_moved: true,
            outdated: BTreeSet::new(),
            updated_last: None,
            refreshed: Instant::now(),
        };
        board.adopt_reading();
        board.update_rows(usize::MAX);
        board
    }

    /// While the hub is cut off, as of when that happened.
    pub(crate) fn snapshot(&self) -> FleetSnapshot<'_> {
        let fleet = self.fleet.snapshot();
        FleetSnapshot {
            now: if self.is_cut_off { self.heard_at } else { fleet.now },
            is_plan_known: self.reading.damage.is_none(),
            ..fleet
        }
    }

    /// Why the hub is not following the fleet.
    pub(crate) fn doubt(&self) -> Option<String> {
        match &self.reading.damage {
            _ if self.is_cut_off => Some("the hub has lost NATS".into()),
            Some(cause) => Some(format!("the hub can't read the plan: {cause}")),
            None => None,
        }
    }

    pub(crate) fn is_driven(&self, course: Option<&Course>) -> bool {
        let end = course.and_then(|course| self.reading.leases.get(&course.id));
        end.is_some_and(|end| lease::is_current(*end, self.snapshot().now))
    }

    fn facts(&self, name: &DeploymentName) -> RolloutFacts<'_> {
        RolloutFacts {
            is_driven: self.is_driven(self.fleet.plan.entry(name).and_then(Entry::course)),
            halt: self.reading.stored.halts.get(name).map(|halt| &*halt.reason),
        }
    }

    pub(crate) fn deployment_verdict(
        &self,
        fleet: FleetSnapshot<'_>,
        name: &DeploymentName,
    ) -> Verdict {
        let Verdict(mut problems) = health::of_deployment(fleet, name, self.facts(name));
        problems.extend(self.doubt().map(|why| Problem::new(Health::Unknown, "unknown", &why)));
        problems.sort();
        Verdict(problems)
    }

    /// The verdict on each rollout that is unfinished or has failed. The agent's has no name.
    pub(crate) fn rollouts(&self) -> Vec<(Option<&DeploymentName>, Verdict)> {
        let deployments = self.fleet.plan.entries().map(|(name, entry)| {
            let state = entry.course().map(|course| course.state);
            (Some(name), health::of_rollout(state, self.facts(name)))
        });
        let agent = self.fleet.upgrades.orders.last().map(|order| {
            let facts = RolloutFacts {
                is_driven: self.is_driven(Some(&order.course)),
                halt: order.halted.as_deref().filter(|reason| *reason != BY_HAND),
            };
            (None, health::of_rollout(Some(order.course.state), facts))
        });
        deployments.chain(agent).filter(|(_, verdict)| !verdict.0.is_empty()).collect()
    }

    /// What a hub that is cut off knew to be wrong stays so. The rest is unknown.
    pub(crate) fn verdict(&self, id: &DeviceId) -> Verdict {
        let fleet = self.snapshot();
        let judged = fleet.find(id).map(|member| health::of_device(fleet, &member));
        let is_known = judged.is_some() && !self.is_cut_off;
        let Verdict(mut problems) = judged.unwrap_or_default();
        if !is_known {
            problems.push(Problem::new(Health::Unknown, "unknown", "the hub has no news of it"));
            problems.sort();
        }
        Verdict(problems)
    }

    fn adopt_reading(&mut self) {
        self.fleet.plan = self.reading.stored.plan.clone();
        self.fleet.upgrades = self.reading.stored.upgrades.clone();
        self.fleet.records.by_id = self.reading.records.clone();
        self.has_moved = true;
        self.outdate_all();
    }

    fn outdate_all(&mut self) {
        self.outdated
            .extend(self.fleet.watch.view.devices().map(|device| device.info.device_id.clone()));
    }

    /// Goes on from where it stopped, so that each has its turn however often all are outdated.
    fn update_rows(&mut self, most: usize) {
        let after = self.updated_last.take().map_or(Bound::Unbounded, Bound::Excluded);
        let next = self.outdated.range((after, Bound::Unbounded)).chain(&self.outdated);
        for id in Vec::from_iter(next.take(most.min(self.outdated.len())).cloned()) {
            self.outdated.remove(&id);
            // It may have been deleted meanwhile.
            if self.rows.contains_key(&id) || self.fleet.watch.view.device(&id).is_some() {
                self.hear(&id);
            }
            self.updated_last = Some(id);
        }
    }

    /// The events have all been read, so problems can be dated and outages added.
    pub(crate) fn catch_up(&mut self) {
        self.has_events = true;
        self.outdate_all();
        self.update_rows(ROWS_AT_ONCE);
    }

    fn basis(&self, id: &DeviceId, now: SystemTime) -> Basis {
        let device = self.fleet.watch.view.device(id);
        let is_online = |time| device.is_some_and(|one| one.liveness(time) == Liveness::Online);
        let held = self.hold.zip(device).map(|((lost, _), one)| lost.max(one.last_seen));
        Basis {
            liveness: device.filter(|_| !self.is_cut_off).map(|one| one.liveness(now)),
            is_routed_to: is_online(now) || held.is_some_and(is_online),
            has_tunnel: self.listeners.as_ref().is_some_and(|all| all.has_tunnel(id)),
            is_duplicated: device.is_some_and(|one| one.is_duplicated(now)),
        }
    }

    /// Works out one device's row again.
    pub(crate) fn hear(&mut self, id: &DeviceId) {
        let now = self.fleet.watch.now();
        let basis = self.basis(id, now);
        let verdict = self.verdict(id);
        let member = self.fleet.snapshot().find(id);
        let last_seen = member.as_ref().map(|member| member.device.last_seen);
        let row = self.rows.entry(id.clone()).or_default();
        row.judge(&verdict, clock::unix_millis(now), |problem| match problem.health {
            Health::Offline => last_seen.filter(|seen| *seen <= now).map(clock::unix_millis),
            _ => self.history.onset(id, problem),
        });
        self.version += 1;
        row.version = self.version;
        row.basis = Some(basis);
        // After a wipe of the server, its places stay until it is back or given up.
        let Some(member) = member else { return };
        let places = match basis.is_routed_to {
            true => catalogue::places(&member, &self.reading.planned, basis.has_tunnel),
            false => Vec::new(),
        };
        self.has_moved |= row.places != places;
        row.places = places;
        row.sample(member.device);

        let seen = member.device.last_seen;
        let absence = verdict.0.first().filter(|worst| worst.health == Health::Offline);
        let is_certain = match basis.liveness {
            Some(Liveness::Online) => true,
            Some(_) => absence.is_some() && !basis.is_routed_to && seen + KEPT_FOR > now,
            None => false,
        };
        if is_certain && self.has_events {
            let why = absence.map(|problem| &*problem.message);
            self.outages.extend(self.history.note_presence(id, seen.min(now), why));
        }
    }

    /// Takes in the latest reading of the bucket, and updates what has changed with time. Now and
    /// then it tells what to read next.
    pub(crate) fn tick(&mut self, reading: Reading, has_lost_reports: bool) -> Option<Wanted> {
        let now = self.fleet.watch.now();
        // While the hub itself is busy, as with the metrics of a large fleet, it can hear nothing.
        if std::mem::replace(&mut self.ticked, Instant::now()).elapsed() > STALL && !self.is_cut_off
        {
            self.stalled_until = self.ticked;
        }
        let silence = reading.at.into_std().max(self.stalled_until).elapsed();
        // The server's clock has been put back, so the dates that were kept are wrong.
        if now + Duration::from_hours(1) < self.heard_at {
            self.history = History::default();
            self.has_events = false;
            self.heard_at = now;
            self.rows.values_mut().for_each(|row| *row = Row::default());
            self.hold = None;
            self.adopt_reading();
            // Or the catalogue would lack the routes of the rest for a while.
            self.update_rows(usize::MAX);
            self.is_history_stale = true;
        }
        let was_cut_off = self.is_cut_off;
        self.is_cut_off = has_lost_reports || silence > DOUBT_AFTER;
        if !self.is_cut_off {
            self.heard_at = now - silence;
        }
        let has_broken = reading.breaks != self.reading.breaks;
        self.hold = match self.hold {
            hold if self.is_cut_off || has_broken => {
                let same = hold.filter(|(_, until)| now + RETURN_TIME < *until + STEADY_AFTER);
                Some((same.map_or(now - silence, |(lost, _)| lost), now + RETURN_TIME))
            }
            hold => hold.filter(|(_, until)| now < *until),
        };
        let earlier = std::mem::replace(&mut self.reading, reading);
        if !earlier.has_same_contents(&self.reading) {
            self.adopt_reading();
        }
        if !Arc::ptr_eq(&earlier.reporters, &self.reading.reporters) && self.hold.is_none() {
            let reporters = &self.reading.reporters;
            self.fleet.watch.view.retain(|device| {
                device.liveness(now) == Liveness::Online
                    || reporters.contains(device.info.device_id.as_str())
            });
        }
        if self.expired.elapsed() > EXPIRE_EVERY {
            self.expired = Instant::now();
            self.history.expire(now, |id| self.rows.contains_key(id));
        }
        let is_due = self.refreshed.elapsed() >= REFRESH_PAUSE * self.rows.len() as u32;
        let wanted = (is_due || was_cut_off != self.is_cut_off).then(|| {
            self.refresh_all(now);
            let workloads = self.fleet.watch.view.devices().flat_map(|one| &one.info.workloads);
            let unplanned = workloads.filter(|one| self.fleet.plan.entry(&one.name).is_none());
            Wanted {
                records: self.fleet.away(),
                deployments: unplanned.map(|one| one.name.clone()).collect(),
            }
        });
        self.update_rows(ROWS_AT_ONCE);
        wanted
    }

    /// Catches up with the devices that changed without a heartbeat.
    fn refresh_all(&mut self, now: SystemTime) {
        self.refreshed = Instant::now();
        let before = self.rows.len();
        // During a hold the server may have been wiped, and the device be on its way back.
        self.rows.retain(|id, _| {
            let stays = self.hold.is_some() || self.fleet.watch.view.device(id).is_some();
            if !stays {
                self.history.forget(id);
            }
            stays
        });
        if self.rows.len() < before {
            self.epoch = self.epoch.wrapping_add(1);
            self.has_moved = true;
        }
        let stale = self.rows.iter().filter(|(id, row)| {
            let basis = self.basis(id, now);
            let may_be_restarting =
                basis.liveness == Some(Liveness::Stopped) && row.health() == Health::Unknown;
            may_be_restarting || row.basis != Some(basis)
        });
        let stale = Vec::from_iter(stale.map(|(id, _)| id.clone()));
        self.outdated.extend(stale);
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
