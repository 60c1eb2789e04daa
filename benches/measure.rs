//! Reads a process's costs from the kernel, and prints figures.

use crate::harness::{command, run};
use std::fs;
use std::time::Duration;

pub enum Goal {
    None,
    AtMost(f64),
    AtLeast(f64),
}

pub fn report(what: &str, value: f64, unit: &str, goal: Goal) {
    let verdict = |met: bool| if met { "met" } else { "MISSED" };
    let goal = match goal {
        Goal::None => String::new(),
        Goal::AtLeast(limit) => format!("goal at least {limit}: {}", verdict(value >= limit)),
        Goal::AtMost(limit) => format!("goal at most {limit}: {}", verdict(value <= limit)),
    };
    let decimals = if value < 1.0 {
        3
    } else if value < 100.0 {
        2
    } else {
        0
    };
    println!("  {what:<66}{value:>9.decimals$} {unit:<8}{goal}");
}

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn field(path: &str, name: &str) -> f64 {
    let text = fs::read_to_string(path).unwrap();
    let line = text.lines().find_map(|line| line.strip_prefix(name)).unwrap();
    line.split_whitespace().next().unwrap().parse().unwrap()
}

/// `Pss`, `Rss` or `Anonymous`.
pub fn memory_mib(pid: u32, kind: &str) -> f64 {
    field(&format!("/proc/{pid}/smaps_rollup"), &format!("{kind}:")) / 1024.0
}

/// In MiB, of a process that may end at any time.
pub fn pss_if_alive(pid: u32) -> Option<f64> {
    let text = fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).ok()?;
    let line = text.lines().find_map(|line| line.strip_prefix("Pss:"))?;
    Some(line.split_whitespace().next()?.parse::<f64>().ok()? / 1024.0)
}

/// The most that was ever resident.
pub fn peak_mb(pid: u32) -> f64 {
    field(&format!("/proc/{pid}/status"), "VmHWM:") * 1024.0 / 1e6
}

pub fn bytes_written(pid: u32) -> f64 {
    field(&format!("/proc/{pid}/io"), "write_bytes:")
}

/// Without what was deleted before it reached the disk.
pub fn bytes_kept(pid: u32) -> f64 {
    bytes_written(pid) - field(&format!("/proc/{pid}/io"), "cancelled_write_bytes:")
}

/// Of the threads now alive, to the nanosecond. `/proc/PID/stat` counts only in 10 ms ticks.
pub fn cpu_time(pid: u32) -> Duration {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    let stats =
        threads.filter_map(|thread| fs::read_to_string(thread.path().join("schedstat")).ok());
    Duration::from_nanos(
        stats.map(|stat| stat.split(' ').next().unwrap().parse::<u64>().unwrap()).sum(),
    )
}

/// The share of a core that each process takes, from now for `span`.
pub fn cpu_percent<const N: usize>(pids: [u32; N], span: Duration) -> [f64; N] {
    let before = pids.map(cpu_time);
    std::thread::sleep(span);
    std::array::from_fn(|at| (cpu_time(pids[at]) - before[at]).div_duration_f64(span) * 100.0)
}

/// Each is a page that had to be read from the disk.
pub fn major_faults(pid: u32) -> f64 {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    stat.rsplit(") ").next().unwrap().split(' ').nth(9).unwrap().parse().unwrap()
}

/// Both directions of a process's TCP connections to `port`, with IPv4 and TCP headers.
pub fn wire_bytes(pid: u32, port: u16) -> f64 {
    count_bytes(pid, port, true)
}

pub fn received_bytes(pid: u32, port: u16) -> f64 {
    count_bytes(pid, port, false)
}

fn count_bytes(pid: u32, port: u16, with_sent: bool) -> f64 {
    const HEADERS: f64 = 52.0;
    let sockets = run(&mut command("ss", &["-tinpOH", "dport", "=", &format!(":{port}")])).ok();
    let own = sockets.lines().filter(|line| line.contains(&format!("pid={pid},")));
    let counters = own.flat_map(str::split_whitespace).filter_map(|word| word.split_once(':'));
    let bytes = counters.filter_map(|(name, value)| match name {
        "bytes_sent" | "segs_out" if !with_sent => None,
        "bytes_sent" | "bytes_received" => value.parse::<f64>().ok(),
        "segs_in" | "segs_out" => Some(value.parse::<f64>().ok()? * HEADERS),
        _ => None,
    });
    let total: f64 = bytes.sum();
    assert!(total > 0.0, "no connection found in:\n{sockets}");
    total
}
