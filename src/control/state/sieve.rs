//! Finds the devices of a large fleet that a selector matches, from the last heartbeat of each. The earlier
//! ones, which show clones and restarts, are then fetched only for those.

use super::live::LiveFleet;
use super::view::{Device, Liveness};
use super::watch::FleetWatch;
use crate::control::error::StoreError;
use crate::control::store::bucket::{Bucket, for_each};
use crate::control::store::stream_reader::StoredMessage;
use crate::control::store::streams::HEARTBEATS_PER_DEVICE;
use crate::control::store::target::Target;
use crate::protocol::device_info::DeviceInfo;
use crate::protocol::selector::Selector;
use std::time::Duration;

/// With a fleet up to this size, or more matches than this, it is as quick to read every heartbeat.
const FEW: usize = 5000;

/// A fleet that is right about the devices that `wanted` matches, and may lack others.
pub(crate) async fn load(target: &Target, wanted: &Selector) -> Result<LiveFleet, StoreError> {
    let mut fleet = LiveFleet::with(target, FleetWatch::sift(target, wanted, FEW)).await?;
    if !fleet.watch.is_sifted() {
        return Ok(fleet);
    }
    // A goodbye may be that of a run whose successor is up, with any labels.
    let now = fleet.watch.now();
    let may_run = |one: &Device| {
        one.liveness(now) == Liveness::Stopped && now < one.last_seen + one.silence_limit()
    };
    let members =
        fleet.snapshot().members().filter(|one| wanted.matches(&one.labels) || may_run(one.device));
    let devices = Vec::from_iter(members.map(|one| one.device));
    // Behind a last message that is garbage, there may be a heartbeat.
    if devices.len() > FEW || fleet.watch.view.ignored() > 0 {
        drop(fleet);
        return LiveFleet::take(target).await;
    }
    let histories = for_each(devices, |device| history(&fleet.bucket, device)).await?;
    histories.iter().for_each(|history| fleet.watch.view.replace(history));
    Ok(fleet)
}

/// All of a device's stored heartbeats, or none if the last says all that they do.
async fn history(bucket: &Bucket, device: &Device) -> Result<Vec<StoredMessage>, StoreError> {
    let mut all = Vec::<StoredMessage>::new();
    // With room for some that come meanwhile.
    while all.len() < 2 * HEARTBEATS_PER_DEVICE as usize {
        let after = all.last().map_or(0, |last| last.sequence);
        match bucket.heartbeat_after(&device.info.device_id, after).await? {
            Some(oldest) if after == 0 && is_one_run(&oldest, device) => break,
            Some(next) => all.push(next),
            None => break,
        }
    }
    Ok(all)
}

/// Whether the oldest heartbeat is of the same run as the last, and so long before it that the two between
/// must be as well. Version 0.1 tells of crashes only by what changes between them.
fn is_one_run(oldest: &StoredMessage, device: &Device) -> bool {
    let two_intervals = Duration::from_millis(u64::from(device.info.interval_s) * 2300);
    let is_same = |info: DeviceInfo| {
        (info.instance, info.state) == (device.info.instance.clone(), device.info.state)
    };
    device.extras.held.is_some()
        && oldest.time + two_intervals < device.last_seen
        && serde_json::from_slice(&oldest.body).is_ok_and(is_same)
}
