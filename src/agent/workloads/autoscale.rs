//! Picks a container's number of replicas from its CPU use, on the device and so offline too.

use crate::agent::runtime::{Instance, Runtime};
use crate::protocol::names::ContainerName;
use crate::protocol::spec::{Autoscale, Container};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::time::Duration;
use tokio::time::{Instant, sleep};

/// Use within this many percent of the target changes nothing.
const TOLERANCE: u64 = 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Scale {
    /// The spec's `replicas` at the time. Scaling by hand changes that, and so overrules this.
    pub from: u32,
    pub to: u32,
}

pub(super) type Scales = BTreeMap<ContainerName, Scale>;

pub(super) fn replicas(scales: &Scales, name: &ContainerName, container: &Container) -> u32 {
    let given = container.replicas();
    let chosen =
        scales.get(name).filter(|scale| scale.from == given).map_or(given, |scale| scale.to);
    container.scaler().map_or(given, |autoscale| autoscale.bound(chosen))
}

/// Readings for one number of replicas. A new number starts afresh, so each change is damped alike.
struct Damper {
    replicas: u32,
    /// What the last reading called for.
    last: u32,
    /// Since when every reading has called for fewer, and the most that any of them did.
    low: Option<(Instant, u32)>,
}

impl Damper {
    /// `percent` is the copies' average. More takes two readings in a row, and at most doubles;
    /// fewer takes the whole cooldown.
    fn take(&mut self, autoscale: &Autoscale, percent: u32, now: Instant) -> Option<u32> {
        let (used, target) = (u64::from(percent), u64::from(autoscale.cpu_percent.max(1)));
        let wanted = match used.abs_diff(target) * 100 <= target * TOLERANCE {
            true => self.replicas,
            false => autoscale.bound(
                (used * u64::from(self.replicas)).div_ceil(target).min(u64::from(self.replicas) * 2)
                    as u32,
            ),
        };
        let agreed = wanted.min(std::mem::replace(&mut self.last, wanted));
        self.low = (wanted < self.replicas)
            .then(|| self.low.map_or((now, wanted), |(since, most)| (since, most.max(wanted))));
        let fewer = self
            .low
            .filter(|(since, _)| now - *since >= autoscale.cooldown())
            .map(|(_, most)| most);
        (agreed > self.replicas).then_some(agreed).or(fewer)
    }
}

async fn cpu_times(
    runtime: &impl Runtime,
    copies: &[Instance],
) -> Option<Vec<(Duration, Instant)>> {
    let mut times = Vec::new();
    for copy in copies {
        times.push((runtime.spent(&copy.id).await.ok()?.cpu, Instant::now()));
    }
    Some(times)
}

/// The share of a core that was used between two readings, in thousandths. None after a restart.
pub(crate) fn milli_cores(
    (before, then): (Duration, Instant),
    (after, now): (Duration, Instant),
) -> Option<u32> {
    Some(after.checked_sub(before)?.as_micros().checked_div((now - then).as_millis())? as u32)
}

/// Watches all the copies of one container until another number is called for, and gives that with their use.
pub(super) async fn decide(runtime: &impl Runtime, copies: &[Instance]) -> Option<(u32, u32)> {
    let (container, replicas) = (&copies.first()?.shape.container, copies.len() as u32);
    let (autoscale, whole) =
        (container.scaler()?, container.cpus.map_or(1000, |cpus| cpus.thousandths.max(1)));
    let (mut damper, mut before) =
        (Damper { replicas, last: replicas, low: None }, cpu_times(runtime, copies).await);
    loop {
        sleep(autoscale.interval()).await;
        let after = cpu_times(runtime, copies).await;
        let used = before.as_ref().zip(after.as_ref()).and_then(|(before, after)| {
            before
                .iter()
                .zip(after)
                .map(|(before, after)| milli_cores(*before, *after).map(u64::from))
                .sum::<Option<u64>>()
        });
        before = after;
        let Some(percent) =
            used.map(|used| (used * 100 / u64::from(whole) / u64::from(replicas)) as u32)
        else {
            // Not knowing is no sign of a low load.
            damper = Damper { replicas, last: replicas, low: None };
            continue;
        };
        if let Some(wanted) = damper.take(autoscale, percent, Instant::now()) {
            return Some((wanted, percent));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The first change that readings a minute apart call for, and after how many, from 4 replicas.
    fn change(readings: &[u32]) -> Option<(usize, u32)> {
        let autoscale = Autoscale { min: 2, max: 10, cpu_percent: 50, ..Autoscale::default() };
        let (mut damper, start) = (Damper { replicas: 4, last: 4, low: None }, Instant::now());
        let mut changes = (1..).zip(readings).map(|(count, percent)| {
            Some((
                count,
                damper.take(&autoscale, *percent, start + Duration::from_mins(count as u64))?,
            ))
        });
        changes.find_map(|change| change)
    }

    #[test]
    fn a_spike_or_a_dip_changes_nothing_and_a_lasting_load_does() {
        assert_eq!(change(&[55, 55, 55, 100, 10, 100, 0, 0, 0, 0, 0, 45, 0]), None);
        assert_eq!(change(&[100, 70]), Some((2, 6)));
        assert_eq!(change(&[900, 900]), Some((2, 8)));
        assert_eq!(change(&[0, 0, 30, 0, 0, 0]), Some((6, 3)));
        assert_eq!(change(&[0; 6]), Some((6, 2)));
    }
}
