//! Carries one running command's output and input, at the pace of whoever takes each.

use crate::agent::runtime::Sink;
use crate::protocol::command::{
    End, Feed, Frame, IDLE, Input, MAX_UNREAD_BYTES, MAX_UNTAKEN_INPUTS, Piece, Reply,
};
use crate::sys::task::Task;
use async_nats::Client;
use std::collections::VecDeque;
use std::time::Duration;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep_until, timeout_at};

const MAX_FRAME_BYTES: u64 = 32 * 1024;
/// What naming a piece's source costs on the wire. Counting it bounds a frame of tiny pieces too.
const PIECE_OVERHEAD: u64 = 64;
/// Lines come one by one, and a message for each would cost more than the lines.
const GATHER: Duration = Duration::from_millis(5);
/// Heartbeats queue behind the output, so no more is sent ahead than is read in about this time.
const PROMPT: Duration = Duration::from_secs(1);
/// A feed that comes this long after the last frame gets an empty one.
const ALIVE: Duration = Duration::from_secs(2);

pub(super) struct Session {
    feeds: mpsc::Sender<Feed>,
    task: Task,
}

impl Session {
    pub(super) fn start<F>(
        client: Client,
        subject: String,
        work: impl FnOnce(mpsc::Receiver<Input>, Sink) -> F,
    ) -> Self
    where
        F: Future<Output = Result<i32, String>> + Send + 'static,
    {
        let ((feeds, fed), (inputs, input), (pieces, output), (tell, end)) =
            (mpsc::channel(32), mpsc::channel(1), mpsc::channel(16), oneshot::channel());
        let work = Box::pin(work(input, Sink { pod: String::new(), pieces }));
        let task = Task::spawn(async move {
            let _work = Task::spawn(async {
                drop(tell.send(work.await.map_or_else(End::Error, End::Exit)))
            });
            let mut pump = Pump {
                client,
                subject,
                frame: Frame::default(),
                window: Window::default(),
                sent_at: Instant::now(),
            };
            pump.run(fed, inputs, output, end).await;
        });
        Self { feeds, task }
    }

    /// One that doesn't fit is as if NATS had lost it.
    pub(super) fn feed(&self, feed: Feed) {
        let _ = self.feeds.try_send(feed);
    }

    pub(super) fn has_ended(&self) -> bool {
        self.task.has_ended()
    }
}

/// How much may be unread: it doubles while frames are read promptly, and halves when they are not.
struct Window {
    size: u64,
    sent: u64,
    read: u64,
    /// The end of one frame that is being timed, and when that was sent.
    timed: Option<(u64, Instant)>,
}

impl Default for Window {
    fn default() -> Self {
        Self { size: Sink::MAX_PIECE_BYTES as u64, sent: 0, read: 0, timed: None }
    }
}

impl Window {
    fn room(&self) -> u64 {
        self.size.saturating_sub(self.sent - self.read)
    }

    fn send(&mut self, bytes: u64, now: Instant) {
        self.sent += bytes;
        // Only a full window shows what the link can carry.
        if self.room() < self.size / 2 {
            self.timed.get_or_insert((self.sent, now));
        }
    }

    fn acknowledge(&mut self, read: u64, now: Instant) {
        self.read = read.clamp(self.read, self.sent);
        let size = match self
            .timed
            .take_if(|(end, _)| *end <= self.read)
            .map(|(_, sent_at)| now - sent_at)
        {
            Some(delay) if delay < PROMPT / 2 => self.size * 2,
            Some(delay) if delay > PROMPT => self.size / 2,
            _ => self.size,
        };
        self.size = size.clamp(Sink::MAX_PIECE_BYTES as u64, MAX_UNREAD_BYTES);
    }
}

struct Pump {
    client: Client,
    subject: String,
    /// The next one.
    frame: Frame,
    window: Window,
    sent_at: Instant,
}

impl Pump {
    async fn send(&mut self) -> Option<()> {
        let next = Frame { seq: self.frame.seq + 1, taken: self.frame.taken, ..Frame::default() };
        let body =
            serde_json::to_vec(&Reply::Frame(std::mem::replace(&mut self.frame, next))).ok()?;
        self.sent_at = Instant::now();
        timeout_at(self.sent_at + IDLE, self.client.publish(self.subject.clone(), body.into()))
            .await
            .ok()?
            .ok()
    }

    async fn gather(&mut self, first: Piece, output: &mut mpsc::Receiver<Piece>) {
        let (room, until) = (self.window.room().min(MAX_FRAME_BYTES), Instant::now() + GATHER);
        let (mut next, mut bytes, pieces) = (Some(first), 0, &mut self.frame.pieces);
        while let Some(piece) = next.take() {
            bytes += piece.data.0.len() as u64;
            match pieces
                .last_mut()
                .filter(|last| (&last.pod, last.stderr) == (&piece.pod, piece.stderr))
            {
                Some(last) => last.data.0.extend(piece.data.0),
                None => pieces.push(piece),
            }
            if bytes + pieces.len() as u64 * PIECE_OVERHEAD < room {
                next = timeout_at(until, output.recv()).await.ok().flatten();
            }
        }
        self.window.send(bytes, Instant::now());
    }

    async fn run(
        &mut self,
        mut feeds: mpsc::Receiver<Feed>,
        inputs: mpsc::Sender<Input>,
        mut output: mpsc::Receiver<Piece>,
        end: oneshot::Receiver<End>,
    ) -> Option<()> {
        let (mut waiting, mut heard_at) = (VecDeque::new(), Instant::now());
        self.send().await?;
        self.frame.end = loop {
            tokio::select! {
                feed = feeds.recv() => {
                    let Feed { read, given, input, .. } = feed.filter(|feed| !feed.cancel)?;
                    heard_at = Instant::now();
                    self.window.acknowledge(read, heard_at);
                    let due = self.frame.taken + waiting.len() as u64;
                    match input {
                        _ if given < due => {}
                        _ if given > due => break Some(End::Error("some of the input was lost on the way".into())),
                        Some(input) if (waiting.len() as u64) < MAX_UNTAKEN_INPUTS => waiting.push_back(input),
                        Some(_) => break Some(End::Error("it was sent more input than it had asked for".into())),
                        None if heard_at - self.sent_at > ALIVE => self.send().await?,
                        None => {}
                    }
                }
                place = inputs.reserve(), if !waiting.is_empty() => {
                    place.into_iter().zip(waiting.pop_front()).for_each(|(place, input)| place.send(input));
                    self.frame.taken += 1;
                    if self.frame.taken.is_multiple_of(MAX_UNTAKEN_INPUTS / 2) {
                        self.send().await?;
                    }
                }
                piece = output.recv(), if self.window.room() > 0 => {
                    let Some(piece) = piece else { break end.await.ok() };
                    self.gather(piece, &mut output).await;
                    self.send().await?;
                }
                () = sleep_until(heard_at + IDLE) => return None,
            }
        };
        self.send().await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The longest that a heartbeat would queue behind endless output, on a link of `speed` bytes a second.
    fn worst_delay(speed: u64) -> Duration {
        let (mut window, mut now, mut worst) = (Window::default(), Instant::now(), Duration::ZERO);
        for _ in 0..100 {
            let bytes = window.room();
            window.send(bytes, now);
            let delay = Duration::from_millis(bytes * 1000 / speed);
            (now, worst) = (now + delay, worst.max(delay));
            window.acknowledge(window.sent, now);
        }
        assert!(window.size == MAX_UNREAD_BYTES || worst >= PROMPT / 2, "the link is left idle");
        worst
    }

    #[test]
    fn output_fills_a_link_of_any_speed_for_no_more_than_a_second() {
        for speed in [4096, 10_000, 100_000, 10_000_000] {
            assert!(worst_delay(speed) <= PROMPT, "{speed}");
        }
    }
}
