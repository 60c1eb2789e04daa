//! Follows the fleet for the hub's HTTP side, and outlasts the loss of NATS.

mod board;
mod planned;
mod row;

pub use board::Board;
pub use planned::{Outline, Planned};
pub use row::{Health, Row, memory_percent, plain};

use super::catalogue::Catalogue;
use super::inlets::Inlets;
use crate::control::census::Census;
use crate::control::events::EventLog;
use crate::control::{Target, Update};
use crate::protocol::names::FleetName;
use crate::sys::task::{Task, lock};
use std::future::poll_fn;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::task::Poll;
use std::time::Duration;
use tokio::sync::watch;
use tokio::time::{Instant, MissedTickBehavior, interval, sleep};

const TICK: Duration = Duration::from_millis(250);
/// Each change makes a watching Traefik read the whole catalogue, so a burst of them becomes one a second.
const PUBLISH_EVERY: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_secs(1);

pub struct Lookout {
    pub fleet: FleetName,
    /// None until the fleet has been read once.
    board: Mutex<Option<Board>>,
    pub catalogue: watch::Sender<Option<Arc<Catalogue>>>,
    /// Why the bucket can't be read.
    problem: Mutex<Option<String>>,
}

impl Lookout {
    pub fn start(target: Target, inlets: Option<Inlets>) -> (Arc<Self>, Vec<Task>) {
        let (board, catalogue, problem) = Default::default();
        let lookout = Arc::new(Self { fleet: target.fleet.clone(), board, catalogue, problem });
        let (readings, reading) = watch::channel(None);
        let (reporter, watcher, same) = (lookout.clone(), lookout.clone(), target.clone());
        let tasks = vec![
            Task::spawn(async move {
                match planned::follow(same, readings, |problem| reporter.report(problem)).await {}
            }),
            Task::spawn(async move { watcher.follow(&target, reading, inlets).await }),
        ];
        (lookout, tasks)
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
    pub fn read<T>(&self, read: impl FnOnce(&Board) -> T) -> Result<T, String> {
        lock(&self.board).as_ref().map(read).ok_or_else(|| self.why_not_loaded())
    }

    pub fn why_not_loaded(&self) -> String {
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
        mut readings: watch::Receiver<Option<planned::Reading>>,
        inlets: Option<Inlets>,
    ) {
        let _ = readings.wait_for(Option::is_some).await;
        let census = loop {
            match Census::take(target).await {
                Ok(census) => break census,
                Err(error) => self.report(Some(error.to_string())),
            }
            sleep(RETRY).await;
        };
        let Some(reading) = readings.borrow().clone() else { return };
        tracing::info!("fleet {} loaded", self.fleet);
        *lock(&self.board) = Some(Board::new(census, reading, inlets));
        let (mut events, mut ticks, mut lost, mut publish_at) =
            (EventLog::open(target, None), interval(TICK), None, Instant::now());
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            // The feed keeps the waker, so the lock is held only for each poll.
            let heartbeat = poll_fn(|context| {
                lock(&self.board)
                    .as_mut()
                    .map_or(Poll::Pending, |board| pin!(board.census.watch.next()).poll(context))
            });
            tokio::select! {
                biased;
                now = ticks.tick() => self.change(|board| {
                    readings.borrow().clone().into_iter().for_each(|reading| board.tick(reading, lost.is_some()));
                    if publish_at <= now && board.catalogue().is_some_and(|new| self.publish(new)) {
                        publish_at = now + PUBLISH_EVERY;
                    }
                }),
                update = heartbeat => match update {
                    Update::Item(id) => self.change(|board| board.hear(&id)),
                    other => other.note_loss(&mut lost),
                },
                update = events.next() => if let Update::Item(event) = update {
                    self.change(|board| board.note(event));
                },
            }
        }
    }
}
