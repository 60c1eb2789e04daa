//! The process's last log lines, in memory, since the agent may not read the journal.

use std::collections::VecDeque;
use std::sync::LazyLock;
use std::time::{Duration, Instant};
use tokio::sync::watch;

const MAX_BYTES: usize = 32 * 1024;

static RECENT: LazyLock<watch::Sender<Recent>> = LazyLock::new(watch::Sender::default);

#[derive(Default)]
pub struct Recent {
    /// In one block: lines kept singly would lie all over the heap, and make it grow around them.
    text: VecDeque<u8>,
    /// When each came, and its length in `text`.
    lines: VecDeque<(Instant, usize)>,
    /// The number of the first line that is still here.
    first: usize,
}

pub(super) fn add(line: &str) {
    RECENT.send_modify(|recent| recent.add(line));
}

pub fn subscribe() -> watch::Receiver<Recent> {
    RECENT.subscribe()
}

impl Recent {
    fn add(&mut self, line: &str) {
        let line = &line[..line.floor_char_boundary(MAX_BYTES - 1)];
        while self.text.len() + line.len() >= MAX_BYTES
            && let Some((_, oldest)) = self.lines.pop_front()
        {
            self.text.drain(..oldest);
            self.first = self.first.wrapping_add(1);
        }
        self.text.reserve_exact(MAX_BYTES - self.text.len());
        self.text.extend(line.bytes().chain([b'\n']));
        self.lines.push_back((Instant::now(), line.len() + 1));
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
        let gap = if from < self.first { "(lines were lost here)\n" } else { "" };
        let passed = self.lines.iter().take(from.saturating_sub(self.first));
        let unread = self.text.range(passed.map(|(_, length)| length).sum::<usize>()..);
        String::from_utf8(gap.bytes().chain(unread.copied()).collect()).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_keeps_the_newest_lines_and_tells_a_reader_that_fell_behind() {
        let (mut recent, mut next) = (Recent::default(), 0);
        (0..10_000).for_each(|number| recent.add(&format!("{number:07}")));
        assert_eq!(recent.read(&mut recent.start(Some(2), None)), "0009998\n0009999\n");
        assert!(recent.read(&mut next).starts_with("(lines were lost here)\n0005904\n"));
        assert_eq!(recent.read(&mut next), "");
    }

    #[test]
    fn a_line_longer_than_all_its_room_is_cut_between_characters() {
        let (mut recent, mut next) = (Recent::default(), 1);
        recent.add("before");
        recent.add(&"é".repeat(MAX_BYTES));
        assert_eq!(recent.read(&mut next), "é".repeat(MAX_BYTES / 2 - 1) + "\n");
        recent.add("after");
        assert_eq!(recent.read(&mut next), "after\n");
        assert_eq!(recent.text.capacity(), MAX_BYTES);
    }
}
