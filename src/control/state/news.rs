//! Tells which heartbeats are worth showing to someone who watches the devices. Pure.

use super::view::{Device, Liveness};
use crate::protocol::device_info::DeviceInfo;
use crate::protocol::names::DeviceId;
use std::collections::HashMap;
use std::time::SystemTime;

struct Shown {
    info: DeviceInfo,
    liveness: Liveness,
    is_duplicated: bool,
}

#[derive(Default)]
pub(crate) struct DeviceNews(HashMap<DeviceId, Shown>);

impl DeviceNews {
    /// Whether more than the device's usage has changed since it was last news. Falling silent
    /// counts. Its heartbeat is compared only if it `was_heard` just now.
    pub(crate) fn is_news(&mut self, device: &Device, now: SystemTime, was_heard: bool) -> bool {
        let info = &device.info;
        let liveness = device.liveness(now);
        let is_duplicated = device.is_duplicated(now);
        let is_news = self.0.get(&info.device_id).is_none_or(|old| {
            // Clones take turns for ever, which is one piece of news.
            (old.liveness, old.is_duplicated) != (liveness, is_duplicated)
                || (was_heard && !is_duplicated && old.info.differs_from(info))
        });
        if is_news {
            self.0.insert(
                info.device_id.clone(),
                Shown { info: info.clone(), liveness, is_duplicated },
            );
        }
        is_news
    }
}
