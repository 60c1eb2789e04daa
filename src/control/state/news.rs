//! Tells which heartbeats are worth showing to someone who watches the devices. Pure.

use super::health::{DUPLICATE_ID, Verdict};
use super::snapshot::Member;
use crate::protocol::device_info::DeviceInfo;
use crate::protocol::names::DeviceId;
use std::collections::HashMap;

#[derive(Default)]
pub(crate) struct DeviceNews(HashMap<DeviceId, (DeviceInfo, Verdict)>);

impl DeviceNews {
    /// Whether more than the device's usage has changed since it was last news.
    pub(crate) fn is_news(&mut self, member: &Member<'_>, verdict: &Verdict) -> bool {
        let info = member.info();
        let is_news = self.0.get(member.id()).is_none_or(|(old_info, old_verdict)| {
            // Clones take turns for ever, which is one piece of news.
            let are_clones = verdict.has(DUPLICATE_ID) && old_verdict.has(DUPLICATE_ID);
            !are_clones && (old_verdict != verdict || old_info.differs_from(&info))
        });
        if is_news {
            self.0.insert(member.id().clone(), (info.into_owned(), verdict.clone()));
        }
        is_news
    }
}
