//! The real machine, through `sysinfo`.

use super::board::{self, PowerSupply};
use super::cgroup::Cgroup;
use super::disk::Disk;
use super::{Host, MIB, Sample};
use crate::config::Config;
use crate::protocol::condition::Code;
use crate::protocol::device_info::{Inventory, Usage};
use crate::sys::clock;
use std::net::IpAddr;
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};
use sysinfo::{Components, MemoryRefreshKind, Networks, System};

const MAX_ADDRESSES: usize = 4;

/// Interfaces that come and go with containers, and that nobody reaches the device by.
const CONTAINER_INTERFACES: [&str; 7] = ["veth", "podman", "cni", "docker", "br-", "virbr", "cali"];

pub struct LinuxHost {
    system: Option<System>,
    sensors: Option<Components>,
    cgroup: Cgroup,
    disk: Disk,
    power: PowerSupply,
    os: String,
    model: Option<String>,
    /// When CPU time was last read, the container's total then, and the share that it gave.
    cpu: Option<(Instant, Option<Duration>, Option<f32>)>,
}

impl LinuxHost {
    pub fn new(config: &Config) -> Self {
        let root = Path::new("/");
        let os = [System::name(), System::os_version()].into_iter().flatten();
        Self {
            system: System::new().ok(),
            sensors: Components::new_with_refreshed_list().ok(),
            cgroup: Cgroup::new(root),
            disk: Disk::new(&config.state_dir, config.takes_deployments()),
            power: PowerSupply::new(root),
            os: os.collect::<Vec<_>>().join(" "),
            model: board::model(root),
            cpu: None,
        }
    }

    /// The number of CPUs, and how busy they were since the last reading.
    fn cpus(&mut self) -> (f32, Option<f32>) {
        let Some(system) = &mut self.system else { return (0.0, None) };
        let now = Instant::now();
        let previous = self.cpu;
        let too_soon =
            previous.is_some_and(|(at, ..)| now - at < sysinfo::MINIMUM_CPU_UPDATE_INTERVAL);
        if !too_soon {
            system.refresh_cpu_usage();
        }
        let machine = system.cpus().len() as f32;
        let limit = self.cgroup.cpus().filter(|limit| *limit < machine);
        let cpus = limit.unwrap_or(machine);
        if !too_soon {
            let used = limit.and_then(|_| self.cgroup.cpu_time());
            let percent = previous.map(|(at, before, _)| match used.zip(before) {
                Some((used, before)) => {
                    used.saturating_sub(before).div_duration_f32(now - at) * 100.0 / cpus
                }
                None => system.global_cpu_usage(),
            });
            self.cpu = Some((now, used, percent.and_then(|percent| tenths(percent.min(100.0)))));
        }
        (cpus, self.cpu.and_then(|(.., percent)| percent))
    }

    /// Total and used bytes.
    fn memory(&mut self) -> (u64, u64) {
        let Some(system) = &mut self.system else { return (0, 0) };
        system.refresh_memory_specifics(MemoryRefreshKind::nothing().with_ram());
        let limited = self.cgroup.memory().filter(|(limit, _)| *limit < system.total_memory());
        limited.unwrap_or((system.total_memory(), system.used_memory()))
    }

    /// The hottest sensor.
    fn temperature(&mut self) -> Option<f32> {
        let readings = self.sensors.as_mut()?.iter_mut().filter_map(|sensor| {
            sensor.refresh();
            // Sensors with nothing attached read absurdly.
            sensor.temperature().filter(|celsius| (-60.0..150.0).contains(celsius))
        });
        tenths(readings.reduce(f32::max)?)
    }
}

impl Host for LinuxHost {
    fn sample(&mut self) -> Sample {
        let (cpus, cpu_percent) = self.cpus();
        let (memory, memory_used) = self.memory();
        let disk = self.disk.read();
        let behind = clock::is_behind(SystemTime::now())
            .then(|| "the clock is earlier than this agent's build; let NTP through".to_owned());
        Sample {
            inventory: Inventory {
                hostname: System::host_name().unwrap_or_default(),
                os: self.os.clone(),
                kernel: System::kernel_version().unwrap_or_default(),
                arch: System::cpu_arch(),
                model: self.model.clone(),
                cpus,
                memory_mib: memory / MIB,
                disk_mib: disk.total / MIB,
                addresses: addresses(),
            },
            usage: Usage {
                cpu_percent,
                memory_mib: memory_used / MIB,
                disk_mib: disk.used / MIB,
                temperature_c: self.temperature(),
                uptime_s: System::uptime().unwrap_or_default(),
            },
            conditions: vec![
                (Code::DiskLow, disk.low),
                (Code::DiskReadOnly, disk.read_only),
                (Code::Undervoltage, self.power.check(Instant::now())),
                (Code::ClockBehind, behind),
            ],
        }
    }
}

fn tenths(value: f32) -> Option<f32> {
    value.is_finite().then(|| (value * 10.0).round() / 10.0)
}

/// IPv4 first, in a fixed order.
fn addresses() -> Vec<IpAddr> {
    let Ok(networks) = Networks::new_with_refreshed_list() else { return Vec::new() };
    let mut addresses: Vec<IpAddr> = networks
        .iter()
        .filter(|(name, _)| {
            !CONTAINER_INTERFACES.iter().any(|prefix| name.to_string_lossy().starts_with(prefix))
        })
        .flat_map(|(_, network)| network.ip_networks().iter().map(|network| network.addr))
        .filter(|address| match address {
            IpAddr::V4(v4) => !v4.is_loopback() && !v4.is_link_local(),
            IpAddr::V6(v6) => !v6.is_loopback() && !v6.is_unicast_link_local(),
        })
        .collect();
    addresses.sort();
    addresses.dedup();
    addresses.truncate(MAX_ADDRESSES);
    addresses
}
