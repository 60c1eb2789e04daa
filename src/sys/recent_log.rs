//! The process's last log lines, in memory, since the agent may not read the journal.

use std::collections::VecDeque;
use std::sync::LazyLock;
use std::time::{Duration, Instant};
use tokio::sync::watch;

const MAX_BYTES: usize = 32 * 1024;

static RECENT: LazyLock<watch::Sender<Recent>> = LazyLock::new(watch::Sender::default);

#[derive(Default)]
pub struct Recent {
    lines: VecDeque<(Instant, String)>,
    bytes: usize,
    /// The number of the first line that is still here.
    first: usize,
}

pub(super) fn add(line: String) {
    RECENT.send_modify(|recent| recent.add(line));
}

pub fn subscribe() -> watch::Receiver<Recent> {
    RECENT.subscribe()
}

impl Recent {
    fn add(&mut self, line: String) {
        self.bytes += line.len();
        self.lines.push_back((Instant::now(), line));
        while self.bytes > MAX_BYTES
            && let Some((_, oldest)) = self.lines.pop_front()
        {
            (self.bytes, self.first) = (self.bytes - oldest.len(), self.first.wrapping_add(1));
        }
    }

    /// The number of the first line that is among the last `tail`, and no older than `age`.
    pub fn start(&self, tail: Option<u32>, age: Option<Duration>) -> usize {
        let older = self
            .lines
            .iter()
            .take_while(|(at, _)| age.is_some_and(|age| at.elapsed() > age))
            .count();
        self.first.wrapping_add(
            older.max(tail.map_or(0, |tail| self.lines.len().saturating_sub(tail as usize))),
        )
    }

    /// The lines from `next` on, which then moves past them.
    pub fn read(&self, next: &mut usize) -> String {
        let from = std::mem::replace(next, self.first.wrapping_add(self.lines.len()));
        let gap = (from < self.first).then_some("(lines were lost here)");
        let lines =
            self.lines.iter().skip(from.saturating_sub(self.first)).map(|(_, line)| line.as_str());
        gap.into_iter().chain(lines).flat_map(|line| [line, "\n"]).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_keeps_the_newest_lines_and_tells_a_reader_that_fell_behind() {
        let (mut recent, mut next) = (Recent::default(), 0);
        (0..10_000).for_each(|number| recent.add(format!("{number:08}")));
        assert_eq!(recent.read(&mut recent.start(Some(2), None)), "00009998\n00009999\n");
        assert!(recent.read(&mut next).starts_with("(lines were lost here)\n00005904\n"));
        assert_eq!(recent.read(&mut next), "");
    }
}
