//! Which keys the bucket has, and which devices the server has heard from.

use super::Bucket;
use crate::control::error::StoreError;
use crate::control::error::code::{NO_MESSAGE, STREAM_NOT_FOUND};
use crate::control::store::jetstream::{Encoded, Got};
use crate::control::store::stream_reader::StoredMessage;
use crate::protocol::names::DeviceId;
use crate::protocol::subjects::Report;
use serde::Deserialize;
use serde_json::{Value, json};
use std::collections::BTreeMap;

#[derive(Deserialize)]
struct Page {
    #[serde(default)]
    total: usize,
    state: State,
}

#[derive(Deserialize)]
struct State {
    #[serde(default)]
    subjects: BTreeMap<String, u64>,
}

impl Bucket {
    /// The keys that match `wildcard`, in order.
    pub async fn keys(&self, wildcard: &str) -> Result<Vec<String>, StoreError> {
        let whole = self.locate(wildcard);
        let mark = whole.strip_suffix(wildcard).unwrap_or_default();
        let subject = self.subject_of(&whole);
        let prefix = subject.strip_suffix(&whole).unwrap_or_default().to_owned() + mark;
        self.subjects(&self.stream_of(&whole), &prefix, wildcard).await
    }

    /// The ids that the server has heartbeats of, in order.
    pub async fn reporters(&self) -> Result<Vec<String>, StoreError> {
        let prefix = Report::Info.subject(&self.fleet, "");
        self.subjects(&Report::Info.stream(&self.fleet), &prefix, "*").await
    }

    /// Whether the server holds a heartbeat of `device`.
    pub async fn has_heard_from(&self, device: &DeviceId) -> Result<bool, StoreError> {
        Ok(self.last_heartbeat(device).await?.is_some())
    }

    pub(crate) async fn last_heartbeat(
        &self,
        device: &DeviceId,
    ) -> Result<Option<Vec<u8>>, StoreError> {
        let wanted = json!({ "last_by_subj": Report::Info.subject(&self.fleet, device) });
        Ok(self.heartbeat(wanted).await?.map(|found| found.data.0))
    }

    /// The first that is stored after that place in the stream.
    pub(crate) async fn heartbeat_after(
        &self,
        device: &DeviceId,
        sequence: u64,
    ) -> Result<Option<StoredMessage>, StoreError> {
        let wanted = json!({ "seq": sequence + 1, "next_by_subj": Report::Info.subject(&self.fleet, device) });
        self.heartbeat(wanted).await?.map(StoredMessage::try_from).transpose()
    }

    async fn heartbeat(&self, wanted: Value) -> Result<Option<Encoded>, StoreError> {
        let operation = format!("STREAM.MSG.GET.{}", Report::Info.stream(&self.fleet));
        match self.connection.call::<Got>(&operation, wanted).await {
            Err(error) if error.is_api(NO_MESSAGE) => Ok(None),
            found => found.map(|got| Some(got.message)),
        }
    }

    /// What follows `prefix` in each of a stream's subjects.
    pub(super) async fn subjects(
        &self,
        stream: &str,
        prefix: &str,
        wildcard: &str,
    ) -> Result<Vec<String>, StoreError> {
        let counted = self.counts(stream, &format!("{prefix}{wildcard}")).await?;
        Ok(counted.into_iter().map(|(subject, _)| subject.replacen(prefix, "", 1)).collect())
    }

    /// The subjects of a stream that match `filter`, each with its number of messages.
    pub(crate) async fn counts(
        &self,
        stream: &str,
        filter: &str,
    ) -> Result<Vec<(String, u64)>, StoreError> {
        let operation = format!("STREAM.INFO.{stream}");
        let mut found = Vec::new();
        loop {
            let wanted = json!({ "subjects_filter": filter, "offset": found.len() });
            let Page { total, state } = match self.connection.call(&operation, wanted).await {
                Err(error) if error.is_api(STREAM_NOT_FOUND) => return Ok(found),
                page => page?,
            };
            let is_last = state.subjects.is_empty();
            found.extend(state.subjects);
            if is_last || found.len() >= total {
                return Ok(found);
            }
        }
    }
}
