//! A container's own limits, from the cgroup at the root of its view. On a host that root has none.
//!
//! `sysinfo` has no CPU limit, and counts the page cache as used memory.

use crate::sys::kernel::read_value;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub(super) struct Cgroup(PathBuf);

impl Cgroup {
    pub(super) fn new(root: &Path) -> Self {
        Self(root.join("sys/fs/cgroup"))
    }

    pub(super) fn cpus(&self) -> Option<f32> {
        let (quota, period): (u64, u64) = match read_value(self.0.join("cpu.max")) {
            Some(both) => {
                let (quota, period) = both.split_once(' ')?;
                (quota.parse().ok()?, period.parse().ok()?)
            }
            None => (self.number("cpu/cpu.cfs_quota_us")?, self.number("cpu/cpu.cfs_period_us")?),
        };
        (quota > 0 && period > 0).then(|| quota as f32 / period as f32)
    }

    pub(super) fn cpu_time(&self) -> Option<Duration> {
        let v2 = self.stat("cpu.stat", "usage_usec").map(Duration::from_micros);
        v2.or_else(|| self.number("cpuacct/cpuacct.usage").map(Duration::from_nanos))
    }

    /// The limit and the working set, as Kubernetes counts it.
    pub(super) fn memory(&self) -> Option<(u64, u64)> {
        let read = |limit, used, stat, idle| {
            let (limit, used) = (self.number(limit)?, self.number(used)?);
            Some((limit, used.saturating_sub(self.stat(stat, idle).unwrap_or(0))))
        };
        read("memory.max", "memory.current", "memory.stat", "inactive_file").or_else(|| {
            let (limit, used) = ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes");
            read(limit, used, "memory/memory.stat", "total_inactive_file")
        })
    }

    fn number(&self, file: &str) -> Option<u64> {
        read_value(self.0.join(file))?.parse().ok()
    }

    fn stat(&self, file: &str, name: &str) -> Option<u64> {
        let text = read_value(self.0.join(file))?;
        text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::kernel::tests::tree;

    #[test]
    fn reads_cgroup_v2_limits() {
        let root = tree(&[
            ("sys/fs/cgroup/cpu.max", "25000 100000\n"),
            ("sys/fs/cgroup/cpu.stat", "usage_usec 1500000\nuser_usec 1\n"),
            ("sys/fs/cgroup/memory.max", "8589934592\n"),
            ("sys/fs/cgroup/memory.current", "5000\n"),
            ("sys/fs/cgroup/memory.stat", "active_file 7\ninactive_file 2000\n"),
        ]);
        let cgroup = Cgroup::new(root.path());
        assert_eq!(cgroup.cpus(), Some(0.25));
        assert_eq!(cgroup.cpu_time(), Some(Duration::from_millis(1500)));
        assert_eq!(cgroup.memory(), Some((8 << 30, 3000)));
    }

    #[test]
    fn max_means_no_limit() {
        let root = tree(&[
            ("sys/fs/cgroup/cpu.max", "max 100000\n"),
            ("sys/fs/cgroup/memory.max", "max\n"),
            ("sys/fs/cgroup/memory.current", "5000\n"),
        ]);
        let cgroup = Cgroup::new(root.path());
        assert_eq!((cgroup.cpus(), cgroup.memory()), (None, None));
    }
}
