//! Keeps copies of some devices' records, and follows changes to them.

use crate::control::error::StoreError;
use crate::control::store::bucket::{Bucket, for_each};
use crate::control::store::records;
use crate::protocol::keys::Key;
use crate::protocol::names::DeviceId;
use crate::protocol::record::DeviceRecord;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use tokio::time::Instant;

/// Tells from `head` whether the plan or a record may have changed.
#[derive(Default)]
pub(crate) struct Head([Option<Vec<u8>>; 2]);

impl Head {
    /// `head` changes just before the write that it announces, so each change is news twice.
    pub(crate) async fn is_news(&mut self, bucket: &Bucket) -> Result<bool, StoreError> {
        let keys = bucket.places(Key::Head).await?;
        let heads = for_each(&keys, |key| bucket.read_at(key)).await?;
        let head = Some(heads.into_iter().flatten().flat_map(|head| head.bytes).collect());
        let is_news = self.0.iter().any(|earlier| *earlier != head);
        self.0 = [self.0[1].take(), head];
        Ok(is_news)
    }
}

#[derive(Default)]
pub(crate) struct RecordCache {
    pub by_id: Arc<BTreeMap<DeviceId, DeviceRecord>>,
    /// With those that turned out to have none.
    asked: BTreeSet<DeviceId>,
    is_outdated: bool,
    rests_until: Option<Instant>,
}

impl RecordCache {
    async fn read(
        bucket: &Bucket,
        ids: &BTreeSet<DeviceId>,
    ) -> Result<BTreeMap<DeviceId, DeviceRecord>, StoreError> {
        let stored = match ids.len() {
            0 | 1 => ids.iter().cloned().collect(),
            _ => records::ids(bucket, None).await?,
        };
        let records = for_each(stored.into_iter().filter(|id| ids.contains(id)), |id| async move {
            let record = bucket.get_leniently(&Key::Device(id.clone())).await?;
            Ok(record.map(|record| (id, record)))
        });
        Ok(records.await?.into_iter().flatten().collect())
    }

    /// Reads those that it has not read yet.
    pub(crate) async fn add(
        &mut self,
        bucket: &Bucket,
        wanted: &BTreeSet<DeviceId>,
    ) -> Result<(), StoreError> {
        let new = wanted - &self.asked;
        let found = Self::read(bucket, &new).await?;
        if !found.is_empty() {
            Arc::make_mut(&mut self.by_id).extend(found);
        }
        self.asked.extend(new);
        Ok(())
    }

    /// After news it reads all that are `wanted` again, and drops the others. However many they are,
    /// that takes at most a fifth of the time.
    pub(crate) async fn follow(
        &mut self,
        bucket: &Bucket,
        wanted: &BTreeSet<DeviceId>,
        is_news: bool,
    ) -> Result<(), StoreError> {
        self.is_outdated |= is_news;
        let started = Instant::now();
        if !self.is_outdated || self.rests_until > Some(started) {
            return self.add(bucket, wanted).await;
        }
        let found = Self::read(bucket, wanted).await?;
        if found != *self.by_id {
            self.by_id = Arc::new(found);
        }
        self.asked.clone_from(wanted);
        self.is_outdated = false;
        self.rests_until = Some(started + started.elapsed() * 5);
        Ok(())
    }
}
