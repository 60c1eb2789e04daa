//! A [`FleetView`] that keeps itself up to date.

use super::backlog::Backlog;
use super::view::{Device, FleetView, Liveness};
use crate::control::error::StoreError;
use crate::control::store::stream_reader::{StoredMessage, StreamEntry, StreamReader, Update};
use crate::control::store::target::Target;
use crate::protocol::device_info::RunState;
use crate::protocol::labels::Labels;
use crate::protocol::names::DeviceId;
use crate::protocol::selector::Selector;
use crate::protocol::subjects::{self, Report};
use serde::Deserialize;
use std::collections::HashSet;
use std::time::{Duration, Instant, SystemTime};

const PAUSE: Duration = Duration::from_secs(2);
const BACKLOG: usize = 256;

/// How long to listen after a look that `began` then. One at a large fleet takes long, and must leave most
/// of the time for its heartbeats.
pub(crate) fn listening_after(began: tokio::time::Instant, least: Duration) -> Duration {
    least.max(began.elapsed() * 5)
}

pub struct FleetWatch {
    reader: StreamReader,
    pub view: FleetView,
    /// The server's time, and when it was learnt.
    clock: (SystemTime, Instant),
    live_only: bool,
    listened_at: Instant,
    /// The devices that a selector has kept out of the view, if only the last heartbeats were read.
    left_out: Option<HashSet<DeviceId>>,
}

impl FleetWatch {
    /// The whole fleet or one device, as of now.
    pub async fn load(target: &Target, device: Option<&DeviceId>) -> Result<Self, StoreError> {
        Self::read(|| StreamReader::open(target, Report::Info, device), &Selector::default()).await
    }

    /// Of a large fleet, it reads only the last heartbeats, and leaves out the online devices that `wanted`
    /// doesn't match. An offline one may have been given other labels since.
    pub(super) async fn sift(
        target: &Target,
        wanted: &Selector,
        most: usize,
    ) -> Result<Self, StoreError> {
        Self::read(|| StreamReader::of_last_heartbeats(target, most as u64), wanted).await
    }

    async fn read(open: impl Fn() -> StreamReader, wanted: &Selector) -> Result<Self, StoreError> {
        let mut backlog = Backlog::default();
        let mut watch = Self::catch_up(open(), wanted, Some(&mut backlog)).await?;
        if backlog.finish(&mut watch.view) {
            return Ok(watch);
        }
        drop(watch);
        Self::catch_up(open(), wanted, None).await
    }

    async fn catch_up(
        reader: StreamReader,
        wanted: &Selector,
        mut backlog: Option<&mut Backlog>,
    ) -> Result<Self, StoreError> {
        let clock = (SystemTime::now(), Instant::now());
        let mut watch = Self {
            reader,
            view: FleetView::default(),
            clock,
            live_only: false,
            listened_at: Instant::now(),
            left_out: None,
        };
        loop {
            let entry = match watch.reader.next().await {
                Update::Item(entry) => entry,
                Update::CaughtUp => return Ok(Self { listened_at: Instant::now(), ..watch }),
                Update::Lost(error) => return Err(error),
            };
            match (entry, &mut backlog) {
                (StreamEntry::Message(message), _) if watch.is_sifted() => {
                    watch.take_if_wanted(message, wanted)
                }
                (StreamEntry::Message(message), Some(backlog)) => {
                    backlog.take(&mut watch.view, message)
                }
                (entry @ StreamEntry::Reset, Some(backlog)) => {
                    **backlog = Backlog::default();
                    watch.take(entry);
                }
                (entry, _) => drop(watch.take(entry)),
            }
        }
    }

    fn take_if_wanted(&mut self, message: StoredMessage, wanted: &Selector) {
        #[derive(Deserialize)]
        struct Labelled {
            labels: Labels,
            state: RunState,
            interval_s: u32,
        }
        let now = self.now();
        let is_unwanted = serde_json::from_slice(&message.body).is_ok_and(
            |Labelled { labels, state, interval_s }| {
                let is_online =
                    Liveness::of_running(interval_s, message.time, now) == Liveness::Online;
                is_online && state == RunState::Running && !wanted.matches(&labels)
            },
        );
        let (Some(id), Some(left_out)) = (subjects::sender(&message.subject), &mut self.left_out)
        else {
            return;
        };
        if is_unwanted && self.view.device(&id).is_none() {
            left_out.insert(id);
        } else if self.view.apply(&message.subject, &message.body, message.time).is_some() {
            left_out.remove(&id);
        }
    }

    pub(super) fn is_sifted(&self) -> bool {
        self.left_out.is_some()
    }

    /// Gives the device, if it was a heartbeat.
    fn take(&mut self, entry: StreamEntry) -> Option<DeviceId> {
        self.listened_at = Instant::now();
        match entry {
            StreamEntry::Message(message) => {
                return self.view.apply(&message.subject, &message.body, message.time);
            }
            StreamEntry::Now(now) => self.clock = (now, Instant::now()),
            StreamEntry::Reset => (self.view, self.left_out) = (FleetView::default(), None),
            StreamEntry::LiveOnly => self.live_only = true,
            StreamEntry::Skipped => self.left_out = Some(HashSet::new()),
        }
        None
    }

    /// With those that were left out.
    pub(crate) fn count(&self) -> usize {
        self.view.devices().count() + self.left_out.as_ref().map_or(0, HashSet::len)
    }

    pub(crate) fn has_heard_from(&self, id: &DeviceId) -> bool {
        self.view.device(id).is_some() || self.left_out.as_ref().is_some_and(|all| all.contains(id))
    }

    /// Takes in the next heartbeat, and tells whose it was. Safe to cancel.
    pub async fn next(&mut self) -> Update<DeviceId> {
        loop {
            match self.reader.next().await {
                Update::Item(entry) => {
                    if let Some(id) = self.take(entry) {
                        return Update::Item(id);
                    }
                }
                Update::CaughtUp => return Update::CaughtUp,
                Update::Lost(error) => return Update::Lost(error),
            }
        }
    }

    /// Takes in what has come while nobody listened, or a pause would make devices seem silent.
    pub(crate) async fn refresh(&mut self) {
        if self.listened_at.elapsed() < PAUSE {
            return;
        }
        let (began, mut taken) = (self.now(), 0);
        // After a backlog, the reader may have lost its consumer, and must make another.
        let quiet = |taken| if taken < BACKLOG { PAUSE / 8 } else { PAUSE };
        while let Ok(update @ (Update::Item(_) | Update::CaughtUp)) =
            tokio::time::timeout(quiet(taken), self.next()).await
        {
            taken += 1;
            if matches!(update, Update::Item(id) if self.view.device(&id).is_some_and(|one| one.last_seen >= began))
            {
                break;
            }
        }
        self.listened_at = Instant::now();
    }

    /// Keeps up for `span`, and passes on each update.
    pub async fn follow_for(&mut self, span: Duration, mut tell: impl FnMut(Update<DeviceId>)) {
        let end = tokio::time::Instant::now() + span;
        // The timer is polled first, or a busy fleet's heartbeats would never let this end.
        loop {
            tokio::select! {
                biased;
                () = tokio::time::sleep_until(end) => return,
                update = self.next() => tell(update),
            }
        }
    }

    /// The device, if it is online now.
    pub(crate) fn online(&self, id: &DeviceId) -> Option<&Device> {
        self.view.device(id).filter(|device| device.liveness(self.now()) == Liveness::Online)
    }

    /// By the server's clock, the only one that liveness is judged by.
    pub fn now(&self) -> SystemTime {
        self.clock.0 + self.clock.1.elapsed()
    }

    /// Whether the server has no JetStream, and so no memory of devices that aren't connected.
    pub fn is_live_only(&self) -> bool {
        self.live_only
    }
}
