//! A [`FleetView`] that keeps itself up to date.

use super::backlog::Backlog;
use super::view::{Device, FleetView, Liveness};
use crate::control::error::StoreError;
use crate::control::store::stream_reader::{StreamEntry, StreamReader, Update};
use crate::control::store::target::Target;
use crate::protocol::names::DeviceId;
use crate::protocol::selector::Selector;
use crate::protocol::subjects::Report;
use std::collections::HashSet;
use std::time::{Duration, Instant, SystemTime};

pub struct FleetWatch {
    reader: StreamReader,
    pub view: FleetView,
    /// The server's time, and when it was learnt.
    clock: (SystemTime, Instant),
    live_only: bool,
    /// The devices that a selector has kept out of the view.
    left_out: HashSet<DeviceId>,
}

impl FleetWatch {
    /// The whole fleet or one device, as of now.
    pub async fn load(target: &Target, device: Option<&DeviceId>) -> Result<Self, StoreError> {
        Self::load_some(target, device, None).await
    }

    /// The same, but it may leave out devices that `wanted` doesn't match.
    pub(crate) async fn load_some(
        target: &Target,
        device: Option<&DeviceId>,
        wanted: Option<&Selector>,
    ) -> Result<Self, StoreError> {
        let mut watch = Self {
            reader: StreamReader::open(target, Report::Info, device),
            view: FleetView::default(),
            clock: (SystemTime::now(), Instant::now()),
            live_only: false,
            left_out: HashSet::new(),
        };
        let mut backlog = Backlog::default();
        loop {
            match watch.reader.next().await {
                Update::Item(StreamEntry::Message(message)) => {
                    backlog.take(&mut watch.view, message)
                }
                Update::Item(entry) => {
                    if matches!(entry, StreamEntry::Reset) {
                        backlog = Backlog::default();
                    }
                    watch.take(entry);
                }
                Update::CaughtUp => break,
                Update::Lost(error) => return Err(error),
            }
        }
        let now = watch.now();
        watch.left_out = backlog.finish(&mut watch.view, wanted, now);
        Ok(watch)
    }

    /// Gives the device, if it was a heartbeat.
    fn take(&mut self, entry: StreamEntry) -> Option<DeviceId> {
        match entry {
            StreamEntry::Message(message) => {
                return self.view.apply(&message.subject, &message.body, message.time);
            }
            StreamEntry::Now(now) => self.clock = (now, Instant::now()),
            StreamEntry::Reset => self.view = FleetView::default(),
            StreamEntry::LiveOnly => self.live_only = true,
            StreamEntry::Skipped => {}
        }
        None
    }

    /// With those that were left out.
    pub(crate) fn count(&self) -> usize {
        self.view.devices().count() + self.left_out.len()
    }

    pub(crate) fn has_heard_from(&self, id: &DeviceId) -> bool {
        self.view.device(id).is_some() || self.left_out.contains(id)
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
