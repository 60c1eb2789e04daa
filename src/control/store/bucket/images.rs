//! The stream that holds images. It is apart from the bucket, and its limit is raised before each
//! upload, so that the server refuses an image that doesn't fit, and never a change of the plan.

use super::{Bucket, Receipt, Usage, for_each};
use crate::control::error::code::{NO_MESSAGE, STREAM_NOT_FOUND};
use crate::control::error::{ErrorKind, OpResult, StoreError};
use crate::control::store::jetstream::{self, Got, StreamInfo};
use crate::control::store::streams;
use crate::protocol::delivery::{self, Catalogue, DATA_BYTES, Pack, build_key, chunk_key};
use crate::protocol::upgrade::BlobHash;
use async_nats::StatusCode;
use bytes::Bytes;
use futures_util::future::try_join_all;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use std::collections::BTreeSet;
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime};
use tokio::time::Instant;

/// For catalogues and other writers, and since a 2.9 server evicts old messages at the very brim.
const SPARE_BYTES: u64 = 16 << 20;
const MOST_AT_ONCE: usize = 64;
/// A batch that takes longer is halved, so that no request on a slow line runs out of time.
const BATCH_TIME: Duration = Duration::from_millis(500);

/// Does `work` for each number, in batches that suit the line, and hands the results to `take` in order.
async fn in_batches<T, F: Future<Output = OpResult<T>>>(
    mut numbers: &[u64],
    work: impl Fn(u64) -> F,
    mut take: impl FnMut(T) -> OpResult<()>,
) -> OpResult<()> {
    let mut size = 1;
    while let Some(batch) =
        numbers.split_off(..size.min(numbers.len())).filter(|batch| !batch.is_empty())
    {
        let began = Instant::now();
        let all = Vec::from_iter(batch.iter().copied().map(&work));
        try_join_all(all).await?.into_iter().try_for_each(&mut take)?;
        size =
            if began.elapsed() < BATCH_TIME { size * 2 } else { size / 2 }.clamp(1, MOST_AT_ONCE);
    }
    Ok(())
}

impl Bucket {
    fn on_images(&self, operation: &str) -> String {
        format!("STREAM.{operation}.{}", delivery::stream(&self.fleet))
    }

    /// None until the first image is stored.
    async fn images_info(&self) -> Result<Option<StreamInfo>, StoreError> {
        match self.connection.call(&self.on_images("INFO"), Value::Null).await {
            Err(error) if error.is_api(STREAM_NOT_FOUND) => Ok(None),
            info => info.map(Some),
        }
    }

    pub(crate) async fn images_usage(&self) -> Result<Option<Usage>, StoreError> {
        Ok(self.images_info().await?.map(|info| Usage { bytes: info.state.bytes, limit: None }))
    }

    pub(crate) async fn image_keys(&self, wildcard: &str) -> Result<Vec<String>, StoreError> {
        self.subjects(&delivery::stream(&self.fleet), &delivery::subject(&self.fleet, ""), wildcard)
            .await
    }

    /// The stream must be there, or a 2.9 server would not answer.
    async fn image_value(&self, key: String) -> Result<Option<Bytes>, StoreError> {
        let subject = delivery::direct_get(&self.fleet, key);
        let answer = self.connection.request(&subject, None, "".into(), Ok).await?;
        match answer.status {
            None | Some(StatusCode::OK) => Ok(Some(answer.payload)),
            Some(StatusCode::NOT_FOUND) => Ok(None),
            Some(status) => Err(StoreError::Malformed(format!("status {status}"))),
        }
    }

    /// When a key was last written, and its place in the stream.
    pub(crate) async fn image_written(
        &self,
        key: &str,
    ) -> Result<Option<(SystemTime, u64)>, StoreError> {
        let wanted = json!({ "last_by_subj": delivery::subject(&self.fleet, key) });
        match self.connection.call::<Got>(&self.on_images("MSG.GET"), wanted).await {
            Err(error) if error.is_api(NO_MESSAGE) => Ok(None),
            got => got.and_then(|Got { message }| {
                Ok(Some((jetstream::time(&message.time)?, message.seq)))
            }),
        }
    }

    /// None if it is missing or damaged.
    pub(crate) async fn catalogue(&self, id: &BlobHash) -> Result<Option<Catalogue>, StoreError> {
        if self.images_info().await?.is_none() {
            return Ok(None);
        }
        let packed = self.image_value(build_key(id)).await?;
        Ok(packed.and_then(|packed| Catalogue::unpack(id, &packed).ok()))
    }

    /// Each stored build, with its catalogue unless that is damaged.
    pub(crate) async fn catalogues(
        &self,
    ) -> Result<Vec<(BlobHash, Option<Catalogue>)>, StoreError> {
        let keys = self.image_keys(&build_key("*")).await?;
        let ids = keys.iter().filter_map(|key| key.rsplit('.').next()?.parse::<BlobHash>().ok());
        for_each(ids, |id| async move { self.catalogue(&id).await.map(|found| (id, found)) }).await
    }

    pub(crate) async fn lacking_chunks(&self, pack: &Pack) -> Result<Vec<u64>, StoreError> {
        let stored = BTreeSet::from_iter(self.image_keys(&chunk_key(&pack.hash, "*")).await?);
        Ok((0..pack.chunks())
            .filter(|number| !stored.contains(&chunk_key(&pack.hash, number)))
            .collect())
    }

    /// Writes a pack to `out`: with `is_sealed` as its chunks, or else as its data.
    pub(crate) async fn read_pack(
        &self,
        pack: &Pack,
        is_sealed: bool,
        out: &mut (dyn Write + Send),
        done: &AtomicU64,
    ) -> OpResult<()> {
        let read = |number| async move {
            let chunk = self.image_value(chunk_key(&pack.hash, number)).await?.unwrap_or_default();
            match pack.open(number, &chunk) {
                Some(data) => Ok(if is_sealed { chunk.clone() } else { chunk.slice_ref(data) }),
                None => {
                    Err(ErrorKind::Failed.because("a chunk on the server is missing or damaged"))
                }
            }
        };
        let take = |bytes: Bytes| {
            done.fetch_add(bytes.len() as u64, Ordering::Relaxed);
            out.write_all(&bytes).map_err(|error| ErrorKind::Failed.caused_by(error))
        };
        in_batches(&Vec::from_iter(0..pack.chunks()), read, take).await
    }

    async fn set_images_limit(&self, mut config: Value, bytes: u64) -> Result<(), StoreError> {
        config["max_bytes"] = bytes.into();
        self.connection.call::<IgnoredAny>(&self.on_images("UPDATE"), config).await.map(drop)
    }

    /// Makes the stream if there is none.
    pub(crate) async fn reserve_for_images(&self, bytes: u64) -> OpResult<()> {
        let wanted = bytes + bytes / 100 + SPARE_BYTES;
        let reserved = match self.images_info().await? {
            None => {
                let config = streams::images(&self.fleet, self.target().replicas, wanted);
                self.connection.create_stream(&config).await
            }
            Some(StreamInfo { config, state, .. })
                if config["max_bytes"].as_u64() < Some(state.bytes + wanted) =>
            {
                self.set_images_limit(config, state.bytes + wanted).await
            }
            Some(_) => Ok(()),
        };
        match reserved {
            Err(error) if error.is_out_of_storage() => Err(ErrorKind::Unavailable.because(format!(
                "the server has no room for {} MiB more of images; `fleetctl gc` frees what no deployment uses, and `max_file_store` in its `jetstream` block is the limit",
                wanted >> 20
            ))),
            reserved => Ok(reserved?),
        }
    }

    async fn write_image_value(&self, key: String, body: Bytes) -> OpResult<()> {
        let subject = delivery::subject(&self.fleet, key);
        let send =
            || self.connection.request::<Receipt>(&subject, None, body.clone(), jetstream::decode);
        match send().await {
            // Another writer has used the room, or a gc has given it back.
            Err(error) if error.is_full() => self.reserve_for_images(SPARE_BYTES).await?,
            sent => return Ok(sent.map(drop)?),
        }
        Ok(send().await.map(drop)?)
    }

    pub(crate) async fn write_pack(
        &self,
        pack: &Pack,
        numbers: &[u64],
        data: &File,
        done: &AtomicU64,
    ) -> OpResult<()> {
        let write = |number: u64| async move {
            let start = number * DATA_BYTES as u64;
            let mut bytes = vec![0; (pack.bytes - start).min(DATA_BYTES as u64) as usize];
            data.read_exact_at(&mut bytes, start)
                .map_err(|error| ErrorKind::Failed.caused_by(error))?;
            self.write_image_value(chunk_key(&pack.hash, number), pack.seal(number, &bytes).into())
                .await?;
            done.fetch_add(pack.chunk_bytes(number) as u64, Ordering::Relaxed);
            Ok(())
        };
        in_batches(numbers, write, Ok).await
    }

    pub(crate) async fn write_catalogue(
        &self,
        id: &BlobHash,
        catalogue: &Catalogue,
    ) -> OpResult<()> {
        let packed = catalogue.pack().map_err(|cause| {
            ErrorKind::Invalid.because(format!("the config of {} {cause}", catalogue.name))
        })?;
        self.reserve_for_images(0).await?;
        self.write_image_value(build_key(id), packed.into()).await
    }

    /// Erases what `wildcard` matches, up to that place in the stream.
    pub(crate) async fn erase_images(
        &self,
        wildcard: &str,
        through: u64,
    ) -> Result<(), StoreError> {
        let wanted =
            json!({ "filter": delivery::subject(&self.fleet, wildcard), "seq": through + 1 });
        self.connection.call::<IgnoredAny>(&self.on_images("PURGE"), wanted).await.map(drop)
    }

    /// Gives the server back the room that images no longer take.
    pub(crate) async fn release_image_room(&self) -> Result<(), StoreError> {
        match self.images_info().await? {
            Some(info) => self.set_images_limit(info.config, info.state.bytes + SPARE_BYTES).await,
            None => Ok(()),
        }
    }
}
