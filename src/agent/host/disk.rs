//! The filesystem that holds the state folder. One `statvfs`: listing every mount, as `sysinfo`
//! does, hangs on a dead network share.

use super::MIB;
use rustix::fs::{StatVfsMountFlags, statvfs};
use std::path::{Path, PathBuf};

const GIB: u64 = 1024 * MIB;

pub(super) struct Disk {
    folder: PathBuf,
    /// A read-only filesystem is a fault only if the agent needs it, or once saw it writable.
    should_be_writable: bool,
    was_low: bool,
}

#[derive(Debug, Default)]
pub(super) struct Reading {
    pub total: u64,
    pub used: u64,
    pub low: Option<String>,
    pub read_only: Option<String>,
}

impl Disk {
    pub(super) fn new(folder: &Path, needs_writes: bool) -> Self {
        Self { folder: folder.to_owned(), should_be_writable: needs_writes, was_low: false }
    }

    pub(super) fn read(&mut self) -> Reading {
        // The folder itself need not exist.
        let Some(stat) = self.folder.ancestors().find_map(|path| statvfs(path).ok()) else {
            return Reading::default();
        };
        let bytes = |blocks: u64| blocks.saturating_mul(stat.f_frsize);
        let writable = !stat.f_flag.contains(StatVfsMountFlags::RDONLY);
        let out_of_inodes = stat.f_files > 0 && stat.f_favail < stat.f_files / 100;
        let used = bytes(stat.f_blocks.saturating_sub(stat.f_bfree));
        // Without the blocks reserved for root, as `df` reckons its percentage.
        self.judge(used + bytes(stat.f_bavail), used, writable, out_of_inodes)
    }

    fn judge(&mut self, total: u64, used: u64, writable: bool, out_of_inodes: bool) -> Reading {
        self.should_be_writable |= writable;
        let mut reserve = (total / 10).min(2 * GIB);
        if self.was_low {
            // Clears at a higher mark than it is raised at, so that it doesn't flap.
            reserve += reserve / 5;
        }
        self.was_low = writable && (total - used < reserve || out_of_inodes);
        let about =
            |problem: &str| format!("the filesystem of {} {problem}", self.folder.display());
        Reading {
            total,
            used,
            low: self.was_low.then(|| about("is nearly out of space or inodes; free some")),
            read_only: (self.should_be_writable && !writable).then(|| {
                about("is read-only; if it shouldn't be, the card or disk may be failing")
            }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn low_space_is_raised_at_a_tenth_and_cleared_a_little_above() {
        let mut disk = Disk::new(Path::new("/x"), true);
        let low =
            [890, 901, 890, 870].map(|used| disk.judge(1000, used, true, false).low.is_some());
        assert_eq!(low, [false, true, true, false]);
        assert!(disk.judge(1000 * GIB, 990 * GIB, true, false).low.is_none());
        assert!(disk.judge(1000, 0, true, true).low.is_some());
    }

    #[test]
    fn read_only_is_no_fault_by_design_but_is_when_it_happens() {
        let mut disk = Disk::new(Path::new("/x"), false);
        let image = disk.judge(1000, 1000, false, false);
        assert_eq!((image.low, image.read_only), (None, None));
        disk.judge(1000, 0, true, false);
        assert!(disk.judge(1000, 0, false, false).read_only.is_some());
    }
}
