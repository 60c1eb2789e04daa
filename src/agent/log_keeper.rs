//! Sends one container's log to the server.
//!
//! podman's own log is the buffer: while the server takes nothing, nothing more is read. The rate limit
//! goes by the times of the lines, so what an outage has held back is treated as if it had just come.

use super::link::Connection;
use super::runtime::{InstanceId, Runtime, Sink};
use super::{LiveConfig, Status};
use crate::net::backoff::Backoff;
use crate::protocol::command::Pods;
use crate::protocol::command::{LogQuery, Piece};
use crate::protocol::condition::HostCode;
use crate::protocol::kept_logs::{self, MAX_BYTES};
use crate::sys::{atomic, clock, task};
use std::io::Write;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep};

const MAX_LINE_BYTES: usize = 3072;
/// What a container may print at once: a minute's worth, and no less than this.
const LEAST_BURST: u64 = 64 * 1024;
/// The longest that a line waits for others to share its message.
const GATHER: Duration = Duration::from_secs(10);
/// A later start of the agent sends again what was sent since, which readers pass over.
const SAVE_EVERY: Duration = Duration::from_mins(10);
const RETRY: Backoff = Backoff { first: Duration::from_secs(1), cap: Duration::from_mins(5) };
const GAP: &[u8] =
    b"fleet-agent: the log started afresh while it was not being read; lines may be missing here";

/// What the worker knows of the container.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Runs {
    pub count: u32,
    pub is_up: bool,
    pub bytes_a_second: u64,
}

/// The last line that was dealt with. podman 4 dates lines only to the second.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
struct Cursor {
    millis: u64,
    /// It is the so-manyth line with that time.
    nth: u64,
    /// The time of its series' first line, and its number in that.
    series: u64,
    number: u64,
}

/// Turns the lines of a log into messages. Pure.
#[derive(Default)]
struct Batcher {
    pod: String,
    cursor: Cursor,
    /// While a log is read from its start up to the cursor: how many lines with the cursor's time have
    /// passed, and whether any line has.
    seeking: Option<(u64, bool)>,
    /// In thousandths of a byte, how far the rate has been overdrawn.
    debt: u64,
    /// The last line was dropped.
    is_dropping: bool,
    open: Vec<u8>,
    full: Vec<Vec<u8>>,
}

impl Batcher {
    fn rewind(&mut self, now_millis: u64) {
        // After the clock was put back, later lines may be dated before the cursor.
        if self.cursor.millis > now_millis {
            self.cursor = Cursor::default();
        }
        self.seeking = Some((0, false));
    }

    fn take(&mut self, line: &[u8], bytes_a_second: u64) {
        // The agent's own word that the log started afresh.
        let Some((millis, text)) = clock::dated(line) else { return self.add(Some(line)) };
        let Cursor { millis: last, nth, .. } = self.cursor;
        if let Some((passed, has_overlap)) = self.seeking.take() {
            if millis < last || (millis == last && passed < nth) {
                return self.seeking = Some((passed + u64::from(millis == last), true));
            } else if !has_overlap {
                self.close();
                self.cursor = Cursor { millis, nth: 0, series: millis, number: 0 };
                (last > 0).then(|| self.add(Some(GAP)));
            }
        }
        self.cursor.nth = if millis == last { nth + 1 } else { 1 };
        self.cursor.millis = millis;
        self.debt =
            self.debt.saturating_sub(millis.saturating_sub(last).saturating_mul(bytes_a_second));
        // Its number and time are paid for too.
        let debt = self.debt + (text.len() as u64 + 20) * 1000;
        if debt / 1000 <= (bytes_a_second * 60).max(LEAST_BURST) {
            self.debt = debt;
            self.add(Some(text));
        } else {
            self.cursor.number += 1;
            self.is_dropping = true;
        }
    }

    /// With no text, it only marks the line at the cursor as dropped.
    fn add(&mut self, text: Option<&[u8]>) {
        self.is_dropping = false;
        if self.open.len() + text.map_or(0, <[u8]>::len) + 48 > MAX_BYTES {
            self.close();
        }
        if self.open.is_empty() {
            let _ = writeln!(self.open, "1 {} {}", self.pod, self.cursor.series);
        }
        self.cursor.number += u64::from(text.is_some());
        let _ = write!(self.open, "{} {}", self.cursor.number, self.cursor.millis);
        self.open.extend(text.map(|text| [b" ", text].concat()).unwrap_or_default());
        self.open.push(b'\n');
    }

    fn close(&mut self) {
        if self.is_dropping {
            self.add(None);
        }
        self.full.extend(Some(std::mem::take(&mut self.open)).filter(|open| !open.is_empty()));
    }
}

pub(super) struct LogKeeper {
    id: InstanceId,
    config: LiveConfig,
    status: Status,
    connection: Connection,
    runs: watch::Receiver<Runs>,
    batcher: Batcher,
    cursor_file: PathBuf,
    saved_at: Instant,
}

impl LogKeeper {
    pub(super) fn new(
        id: InstanceId,
        config: LiveConfig,
        status: Status,
        connection: Connection,
        runs: watch::Receiver<Runs>,
    ) -> Self {
        let folder = id.side_folder(&config.borrow().own_state_dir());
        // Without it, a later start sends the whole log again.
        let _ = std::fs::create_dir_all(&folder);
        let cursor_file = folder.join("kept-logs");
        let saved = std::fs::read(&cursor_file).unwrap_or_default();
        let [millis, nth, series, number] = serde_json::from_slice(&saved).unwrap_or([0; 4]);
        let pod = Pods::one(&id.deployment, &id.container, id.replica).to_string();
        let batcher =
            Batcher { pod, cursor: Cursor { millis, nth, series, number }, ..Batcher::default() };
        Self {
            id,
            config,
            status,
            connection,
            runs,
            batcher,
            cursor_file,
            saved_at: Instant::now(),
        }
    }

    /// Ends once the container is gone, and all that it printed has been sent.
    pub(super) async fn run(mut self, runtime: &impl Runtime) {
        let (id, query) =
            (self.id.clone(), LogQuery { follow: true, timestamps: true, ..LogQuery::default() });
        loop {
            let count = self.runs.borrow().count;
            let (pieces, output) = mpsc::channel(2);
            let reading = async {
                runtime.logs(&id, &query, &Sink { pod: String::new(), pieces }).await.is_ok()
            };
            let (is_whole, sent) = tokio::join!(reading, self.pass_on(output));
            let has_more = |runs: &Runs| runs.count != count || runs.is_up || !is_whole;
            sleep(if is_whole { RETRY.first } else { GATHER }).await;
            if sent.is_none()
                || self.runs.has_changed().is_err()
                || self.runs.wait_for(has_more).await.is_err()
            {
                return;
            }
        }
    }

    /// Gives none if the agent has stopped.
    async fn pass_on(&mut self, mut output: mpsc::Receiver<Piece>) -> Option<()> {
        self.batcher.rewind(clock::unix_millis(SystemTime::now()));
        let (mut line, mut due) = (Vec::new(), None);
        loop {
            let piece = tokio::select! {
                piece = output.recv() => Some(piece),
                () = task::until(due) => None,
            };
            let rate = self.runs.borrow().bytes_a_second;
            for part in piece
                .iter()
                .flatten()
                .flat_map(|it| it.data.0.split_inclusive(|byte| *byte == b'\n'))
            {
                let text = part.strip_suffix(b"\n");
                line.extend(text.unwrap_or(part));
                if line.len() > MAX_LINE_BYTES {
                    line.truncate(MAX_LINE_BYTES);
                    line.extend("…".bytes());
                }
                text.inspect(|_| self.batcher.take(&std::mem::take(&mut line), rate));
            }
            let has_ended = piece == Some(None);
            if has_ended && !line.is_empty() {
                self.batcher.take(&line, rate);
            }
            if has_ended
                || due.is_some_and(|due| due <= Instant::now())
                || self.saved_at.elapsed() > SAVE_EVERY
            {
                self.batcher.close();
            }
            for body in std::mem::take(&mut self.batcher.full) {
                self.send(body).await?;
            }
            if self.batcher.open.is_empty() && !self.batcher.is_dropping {
                due = None;
                self.save().await;
            } else {
                due.get_or_insert(
                    Instant::now() + self.config.borrow().heartbeat_interval.min(GATHER),
                );
            }
            if has_ended {
                return Some(());
            }
        }
    }

    async fn save(&mut self) {
        if self.saved_at.elapsed() > SAVE_EVERY {
            let (path, Cursor { millis, nth, series, number }) =
                (self.cursor_file.clone(), self.batcher.cursor);
            let saved = format!("[{millis},{nth},{series},{number}]");
            let _ = task::blocking(move || atomic::write(&path, saved.as_bytes(), atomic::PRIVATE))
                .await;
            self.saved_at = Instant::now();
        }
    }

    fn report(&self, problem: Option<String>) {
        self.status.set_host(HostCode::LogsNotKept, self.id.deployment.as_str(), problem);
    }

    async fn send(&mut self, body: Vec<u8>) -> Option<()> {
        let config = self.config.borrow().clone();
        let subject = kept_logs::subject(&config.fleet, &config.device_id);
        for failures in 0.. {
            let client = self.connection.wait_for(Option::is_some).await.ok()?.clone()?;
            let receipt = client.request(subject.clone(), body.clone().into()).await;
            if receipt.as_ref().is_ok_and(|receipt| receipt.payload.starts_with(b"{\"stream\"")) {
                break;
            } else if failures > 1 {
                let cause = if receipt.is_ok() {
                    "the stream for them is full"
                } else {
                    "no stream takes them"
                };
                self.report(Some(format!(
                    "{}: its logs wait on the device, since {cause}",
                    self.id.deployment
                )));
            }
            tokio::select! {
                () = sleep(RETRY.delay(failures)) => {}
                _ = self.connection.changed() => {}
            }
        }
        self.report(None);
        Some(())
    }
}

impl Drop for LogKeeper {
    fn drop(&mut self) {
        self.report(None);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The lines that a reading of `log` sends. Each has its second and its text.
    fn read(batcher: &mut Batcher, log: &[(u32, &str)]) -> Vec<String> {
        batcher.rewind(u64::MAX);
        for (second, text) in log {
            batcher.take(format!("1970-01-01T01:00:{second:02}+01:00 {text}").as_bytes(), 1024);
        }
        batcher.close();
        assert!(batcher.full.iter().all(|body| body.len() <= MAX_BYTES));
        let bodies =
            std::mem::take(&mut batcher.full).into_iter().map(|it| String::from_utf8(it).unwrap());
        bodies.flat_map(|body| Vec::from_iter(body.lines().skip(1).map(String::from))).collect()
    }

    #[test]
    fn a_second_reading_goes_on_within_the_same_second() {
        let (batcher, log) =
            (&mut Batcher::default(), [(1, "a"), (2, "b"), (2, "b"), (2, ""), (1, "set back")]);
        assert_eq!(read(batcher, &log[..2]), ["1 1000 a", "2 2000 b"]);
        assert_eq!(read(batcher, &log), ["3 2000 b", "4 2000 ", "5 1000 set back"]);
    }

    #[test]
    fn a_log_that_started_afresh_unseen_says_so() {
        let batcher = &mut Batcher::default();
        read(batcher, &[(1, "a")]);
        let sent = read(batcher, &[(9, "z")]);
        assert!(sent[0].contains("may be missing") && sent[1] == "2 9000 z", "{sent:?}");
    }

    #[test]
    fn a_flood_is_cut_to_the_rate_and_its_last_line_is_numbered() {
        let text = "x".repeat(1004);
        let log = [vec![(1, &*text); 100], vec![(4, &*text); 100]].concat();
        let sent = read(&mut Batcher::default(), &log);
        let numbers = Vec::from_iter(
            sent.iter().map(|line| line.split(' ').next().unwrap().parse::<u32>().unwrap()),
        );
        assert_eq!(numbers, Vec::from_iter((1..=64).chain([101, 102, 103, 200])));
        assert_eq!(sent.last().unwrap(), "200 4000");
    }
}
