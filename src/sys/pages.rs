//! Lets go of the program's own pages that it no longer uses.
//!
//! Most of the agent's memory is its code, and most of that runs only at the start or for a change. Once
//! unmapped, such pages are plain cache, which the kernel gives to others first. Those that are still in
//! use come straight back from that cache, with no read of the card.

use rustix::mm::{Advice, madvise};
use std::time::Duration;
use tokio::time::sleep;

/// By then the agent has connected, and started its workloads.
const FIRST_AFTER: Duration = Duration::from_secs(20);
const EVERY: Duration = Duration::from_mins(10);

pub(crate) async fn keep_shedding() {
    sleep(FIRST_AFTER).await;
    loop {
        shed();
        sleep(EVERY).await;
    }
}

#[expect(unsafe_code, reason = "no safe call unmaps pages and leaves them in the cache")]
fn shed() {
    let maps = std::fs::read_to_string("/proc/self/smaps").unwrap_or_default();
    for (start, end) in clean_mappings(&maps) {
        // SAFETY: the range is a file's, can't be written, and has no page that differs from the file.
        // So it reads the same afterwards.
        let _ = unsafe {
            madvise(std::ptr::without_provenance_mut(start), end - start, Advice::LinuxDontNeed)
        };
    }
}

/// The ranges of `smaps` that are as their file has them. One that the loader has filled in is not,
/// although it is read-only by now.
fn clean_mappings(smaps: &str) -> Vec<(usize, usize)> {
    let (mut clean, mut candidate) = (Vec::new(), None);
    for line in smaps.lines() {
        let mut words = line.split_ascii_whitespace();
        match (words.next().unwrap_or_default(), words.next().unwrap_or_default()) {
            ("Anonymous:" | "Swap:", size) if size != "0" => candidate = None,
            ("VmFlags:", _) => clean.extend(candidate.take()),
            (range, "r--p" | "r-xp") if line.contains(" /") => {
                let address = |text| usize::from_str_radix(text, 16).ok();
                candidate =
                    range.split_once('-').and_then(|(start, end)| address(start).zip(address(end)));
            }
            _ => {}
        }
    }
    clean
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_the_file_can_give_back_is_shed() {
        let mapping = |range: &str, mode: &str, path: &str, anonymous: u32, swapped: u32| {
            format!(
                "{range} {mode} 0 fe:00 7 {path}\nAnonymous: {anonymous} kB\nSwap: {swapped} kB\nVmFlags: rd\n"
            )
        };
        let smaps = [
            mapping("1000-2000", "r--p", "/bin/a", 0, 0),
            mapping("2000-3000", "r-xp", "/bin/a (deleted)", 0, 0),
            mapping("3000-4000", "r--p", "/bin/a", 4, 0),
            mapping("4000-5000", "r--p", "/bin/a", 0, 4),
            mapping("5000-6000", "rw-p", "/bin/a", 0, 0),
            mapping("6000-7000", "r-xp", "[vdso]", 0, 0),
        ];
        assert_eq!(clean_mappings(&smaps.concat()), [(0x1000, 0x2000), (0x2000, 0x3000)]);
    }

    #[test]
    fn the_program_goes_on_after_it() {
        let smaps = std::fs::read_to_string("/proc/self/smaps").unwrap();
        let code = shed as *const () as usize;
        assert!(clean_mappings(&smaps).iter().any(|(start, end)| (*start..*end).contains(&code)));
        shed();
    }
}
