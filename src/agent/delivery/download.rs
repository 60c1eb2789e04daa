//! Fetches the chunks that a pack lacks, as fast as the link goes, with no queue before other traffic.

use super::packs::{Folder, PackFile};
use super::setback::Setback;
use crate::agent::pace::Pace;
use crate::agent::source::{self, Answer};
use crate::protocol::delivery::{self, CHUNK_BYTES, chunk_key};
use crate::protocol::names::FleetName;
use crate::sys::task::{self, blocking};
use async_nats::Client;
use futures_util::stream::{FuturesOrdered, StreamExt};
use std::collections::VecDeque;
use std::time::Duration;
use tokio::time::Instant;

/// What a power cut can lose, and how long another image waits for its turn.
const SPELL: Duration = Duration::from_secs(5);
const MOST_AT_ONCE: usize = 8;
/// How much longer than the quickest a chunk may take. Everything else on the link waits that long too.
const QUEUE: Duration = Duration::from_millis(100);

/// Whether a download has cost so little that the card may be spared its packs.
pub(super) fn is_quick(began: Instant) -> bool {
    began.elapsed() < SPELL
}

/// How many chunks to ask for at once.
pub(super) struct Window {
    chunks: usize,
    quickest: Duration,
}

impl Default for Window {
    fn default() -> Self {
        Self { chunks: 1, quickest: Duration::MAX }
    }
}

impl Window {
    fn note(&mut self, took: Duration) {
        self.quickest = self.quickest.min(took);
        let wanted = if took > self.quickest + QUEUE { self.chunks - 1 } else { self.chunks + 1 };
        self.chunks = wanted.clamp(1, MOST_AT_ONCE);
    }
}

pub(super) struct Spell<'a> {
    pub client: &'a Client,
    pub fleet: &'a FleetName,
    pub pace: &'a Pace,
    pub folder: &'a Folder,
    pub window: &'a mut Window,
    /// Of the whole download.
    pub began: Instant,
    /// Told the size of each chunk that is saved.
    pub arrived: &'a mut (dyn FnMut(usize) + Send),
}

impl Spell<'_> {
    /// Downloads for a few seconds, or until `cut`, and leaves it all on disk.
    pub(super) async fn run(
        mut self,
        file: &PackFile,
        lacking: &mut VecDeque<u64>,
        cut: impl Future<Output = ()>,
    ) -> Result<(), Setback> {
        let fetched = self.fetch(file, lacking, cut).await;
        if !lacking.is_empty() || !is_quick(self.began) {
            let file = file.file.clone();
            let synced = blocking(move || file.sync_data()).await;
            synced.map_err(|error| Setback::unwritable(self.folder, &error))?;
        }
        fetched
    }

    async fn fetch(
        &mut self,
        file: &PackFile,
        lacking: &mut VecDeque<u64>,
        cut: impl Future<Output = ()>,
    ) -> Result<(), Setback> {
        let (Self { client, fleet, pace, folder, .. }, pack) = (&*self, &file.pack);
        let (client, fleet, pace, folder) = (*client, *fleet, *pace, *folder);
        let ask = |number: u64| async move {
            let (subject, asked) =
                (delivery::direct_get(fleet, chunk_key(&pack.hash, number)), Instant::now());
            (number, source::direct_get(client, subject, source::DEADLINE).await, asked.elapsed())
        };
        let mut asked = FuturesOrdered::from_iter(None.map(ask));
        let (mut cut, end) = (std::pin::pin!(cut), Instant::now() + SPELL);
        while !lacking.is_empty() && (!asked.is_empty() || Instant::now() < end) {
            let has_room = asked.len() < self.window.chunks && Instant::now() < end;
            let next = lacking.get(asked.len()).copied().filter(|_| has_room);
            tokio::select! {
                // What has arrived is kept before a cut counts.
                biased;
                Some((number, answer, took)) = asked.next() => {
                    let unusable = |cause: &str| Setback::Lacking(pack.clone(), cause.into());
                    let chunk = match answer {
                        Ok(message) if pack.open(number, &message.payload).is_some() => message.payload,
                        Ok(_) => return Err(unusable("a chunk on the server is damaged")),
                        Err(Answer::Absent) => return Err(unusable("a chunk is not on the server")),
                        Err(_) => return Err(Setback::Silence),
                    };
                    let (file, size) = (file.clone(), chunk.len());
                    let saved = blocking(move || file.write(number, &chunk)).await;
                    saved.map_err(|error| Setback::unwritable(folder, &error))?;
                    lacking.pop_front();
                    // A short one would make every other look late.
                    if size == CHUNK_BYTES {
                        self.window.note(took);
                    }
                    (self.arrived)(size);
                }
                () = &mut cut => {
                    *self.window = Window::default();
                    break;
                }
                () = task::until(next.map(|_| pace.ready_at())) => {
                    next.into_iter().for_each(|number| {
                        pace.spend(pack.chunk_bytes(number));
                        asked.push_back(ask(number));
                    });
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Where the window settles on a link with that round trip, and that time for each chunk.
    fn settled(round_trip_ms: u64, chunk_ms: u64) -> usize {
        let mut window = Window::default();
        for _ in 0..100 {
            let took = (round_trip_ms + chunk_ms).max(chunk_ms * window.chunks as u64);
            window.note(Duration::from_millis(took));
        }
        window.chunks
    }

    #[test]
    fn a_slow_link_has_few_chunks_on_their_way_and_a_long_one_many() {
        assert!(settled(300, 2000) <= 2);
        assert!((3..=5).contains(&settled(50, 50)));
        assert_eq!(settled(600, 10), MOST_AT_ONCE);
    }
}
