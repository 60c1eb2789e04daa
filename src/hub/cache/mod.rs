//! Follows the fleet for the hub's HTTP side, and outlasts the loss of NATS.

mod board;
mod bucket_reader;
mod history;
mod row;

pub(super) use board::Board;
pub(super) use history::{Filter, Page};
pub(super) use row::{Noted, Row, memory_percent, plain};

use super::discovery::catalogue::Catalogue;
use super::gateway::listeners::Listeners;
use crate::control::state::events::{self, EventLog};
use crate::control::state::live::LiveFleet;
use crate::control::store::stream_reader::Update;
use crate::control::store::target::Target;
use crate::protocol::names::FleetName;
use crate::sys::task::{Task, lock};
use bucket_reader::{Reader, Reading, Wanted};
use std::future::poll_fn;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::task::Poll;
use std::time::Duration;
use tokio::sync::watch;
use tokio::time::{Instant, MissedTickBehavior, interval, sleep, timeout};

const TICK: Duration = Duration::from_millis(250);
/// Each change makes a watching Traefik read the whole catalogue, so a burst of them becomes one a
/// second.
const PUBLISH_EVERY: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_secs(1);

pub(super) struct FleetCache {
    pub fleet: FleetName,
    /// None until the fleet has been read once.
    board: Mutex<Option<Board>>,
    pub catalogue: watch::Sender<Option<Arc<Catalogue>>>,
    /// Why the bucket can't be read.
    problem: Mutex<Option<String>>,
}

impl FleetCache {
    pub(super) fn start(target: Target, listeners: Option<Listeners>) -> (Arc<Self>, Vec<Task>) {
        let cache = Arc::new(Self {
            fleet: target.fleet.clone(),
            board: Mutex::default(),
            catalogue: watch::Sender::default(),
            problem: Mutex::default(),
        });
        let (readings, reading) = watch::channel(None);
        let (wants, wanted) = watch::channel(Arc::default());
        let reader = Reader { target: target.clone(), readings, wanted };
        let [reporter, watcher, recorder] = [(); 3].map(|()| cache.clone());
        let same = target.clone();
        let tasks = vec![
            Task::spawn(
                async move { match reader.follow(|problem| reporter.report(problem)).await {} },
            ),
            Task::spawn(async move { watcher.follow(&target, reading, wants, listeners).await }),
            Task::spawn(async move { recorder.store_outages(&same).await }),
        ];
        (cache, tasks)
    }

    fn report(&self, problem: Option<String>) {
        let before = std::mem::replace(&mut *lock(&self.problem), problem.clone());
        match problem {
            same if same == before => {}
            Some(cause) => {
                tracing::warn!("can't read the fleet: {cause}; the catalogue stays as it is")
            }
            None => tracing::info!("reading the fleet again"),
        }
    }

    /// What `read` makes of the board, or why there is none yet.
    pub(super) fn read<T>(&self, read: impl FnOnce(&Board) -> T) -> Result<T, String> {
        lock(&self.board).as_ref().map(read).ok_or_else(|| self.why_not_loaded())
    }

    pub(super) fn why_not_loaded(&self) -> String {
        lock(&self.problem)
            .iter()
            .fold("the hub has not read the fleet yet".into(), |words, cause| {
                format!("{words}: {cause}")
            })
    }

    fn change(&self, change: impl FnOnce(&mut Board)) {
        if let Some(board) = lock(&self.board).as_mut() {
            change(board);
        }
    }

    fn publish(&self, mut new: Catalogue) -> bool {
        self.catalogue.send_if_modified(|current| {
            new.index = current.as_ref().map_or(0, |old| old.index);
            let is_news = current.as_deref() != Some(&new);
            new.index += 1;
            is_news.then(|| *current = Some(Arc::new(new))).is_some()
        })
    }

    async fn follow(
        &self,
        target: &Target,
        mut readings: watch::Receiver<Option<Reading>>,
        wants: watch::Sender<Arc<Wanted>>,
        listeners: Option<Listeners>,
    ) {
        let _ = readings.wait_for(Option::is_some).await;
        let fleet = loop {
            match LiveFleet::take(target).await {
                Ok(fleet) => break fleet,
                Err(error) => self.report(Some(error.to_string())),
            }
            sleep(RETRY).await;
        };
        wants.send_replace(Arc::new(Wanted { records: fleet.away(), ..Wanted::default() }));
        let has_records = |reading: &Option<Reading>| {
            let mut ids = fleet.records.by_id.keys();
            reading.as_ref().is_some_and(|one| ids.all(|id| one.records.contains_key(id)))
        };
        let _ = timeout(RETRY * 3, readings.wait_for(has_records)).await;
        let Some(reading) = readings.borrow().clone() else { return };
        tracing::info!("fleet {} loaded", self.fleet);
        *lock(&self.board) = Some(Board::new(fleet, reading, listeners));
        let mut events = EventLog::open(target, None);
        let mut ticks = interval(TICK);
        let mut lost = None;
        let mut publish_at = Instant::now();
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            // The reader keeps the waker, so the lock is held only for each poll.
            let heartbeat = poll_fn(|context| {
                lock(&self.board)
                    .as_mut()
                    .map_or(Poll::Pending, |board| pin!(board.fleet.watch.next()).poll(context))
            });
            tokio::select! {
                biased;
                now = ticks.tick() => self.change(|board| {
                    let reading = readings.borrow().clone();
                    if let Some(wanted) = reading.and_then(|one| board.tick(one, lost.is_some())) {
                        wants.send_replace(Arc::new(wanted));
                    }
                    if std::mem::take(&mut board.is_history_stale) {
                        events = EventLog::open(target, None);
                    }
                    let began = Instant::now();
                    if publish_at <= now && board.catalogue().is_some_and(|new| self.publish(new)) {
                        publish_at = now + PUBLISH_EVERY.max(began.elapsed() * 10);
                    }
                }),
                update = heartbeat => match update {
                    Update::Item(id) => self.change(|board| board.hear(&id)),
                    other => other.note_loss(&mut lost),
                },
                update = events.next() => match update {
                    Update::Item(event) => self.change(|board| board.history.add(event)),
                    Update::CaughtUp => self.change(Board::catch_up),
                    Update::Lost(_) => {}
                },
            }
        }
    }

    /// With a read-only login, or if this fails, they last only as long as the hub runs.
    async fn store_outages(&self, target: &Target) {
        loop {
            sleep(RETRY).await;
            let taken = lock(&self.board)
                .as_mut()
                .map(|board| (std::mem::take(&mut board.outages), board.fleet.watch.now()));
            if let Some((outages, now)) = taken
                && !outages.is_empty()
                && !target.is_read_only()
                && let Err(error) = events::record(target, outages, now).await
            {
                tracing::warn!("can't store devices' outages: {error}");
            }
        }
    }
}
