//! Writes a resource's status and its Events, and counts it in the metrics.

use super::KIND;
use super::status::{Finding, Stage, Status};
use crate::control::provision::kubernetes::controller::NAME;
use crate::controller::api::{self, Cluster, Object};
use crate::sys::clock;
use anyhow::Result;
use k8s_openapi::api::core::v1::Event;
use kube::api::{PatchParams, PostParams};
use kube::{Api, Resource, ResourceExt};
use serde_json::json;
use std::time::SystemTime;

pub(super) struct Publisher<'a> {
    cluster: &'a Cluster,
    /// As it should be. The watch may lag behind our own writes.
    pub status: Status,
}

fn stored(object: &Object) -> Status {
    serde_json::from_value(api::value(&object.status)).unwrap_or_default()
}

impl Drop for Publisher<'_> {
    fn drop(&mut self) {
        self.count(-1);
    }
}

impl<'a> Publisher<'a> {
    pub(super) fn new(cluster: &'a Cluster, object: &Object) -> Self {
        let publisher = Self { cluster, status: stored(object) };
        publisher.count(1);
        publisher
    }

    fn count(&self, step: i64) {
        let Some(ready) = self.status.ready() else { return };
        self.cluster
            .vitals
            .resources
            .get_or_create(&[("reason", ready.reason.clone())])
            .inc_by(step);
    }

    /// Writes the status if it differs, with an Event if the resource has newly stalled or got ready.
    pub(super) async fn publish(&mut self, object: &Object, finding: Finding) -> Result<()> {
        let generation = object.generation();
        let before = self.status.ready().map(|one| (one.reason.clone(), one.observed_generation));
        self.count(-1);
        self.status.conclude(&finding, generation, &clock::rfc3339(SystemTime::now()));
        self.count(1);
        let Finding { stage, reason, message } = &finding;
        if before != Some((reason.clone(), generation)) {
            match stage {
                Stage::Ready => self.event(object, "Normal", reason, message).await,
                Stage::Stalled => self.event(object, "Warning", reason, message).await,
                Stage::Reconciling => {}
            }
        }
        if stored(object) == self.status {
            return Ok(());
        }
        let patch = api::json_patch(json!([
            { "op": "test", "path": "/metadata/uid", "value": object.uid() },
            { "op": "add", "path": "/status", "value": self.status },
        ]))?;
        let api = self.cluster.objects(KIND, Some(object.home()));
        self.cluster
            .write(KIND, api.patch_status(&object.name_any(), &PatchParams::default(), &patch))
            .await?;
        Ok(())
    }

    /// It is logged too, so a failure loses nothing.
    pub(super) async fn event(&self, object: &Object, kind: &str, reason: &str, words: &str) {
        tracing::info!("{}: {reason}: {words}", object.title());
        let now = clock::rfc3339(SystemTime::now());
        let event = serde_json::from_value::<Event>(json!({
            "metadata": { "name": format!("{:.200}.{:016x}", object.name_any(), fastrand::u64(..)) },
            "involvedObject": object.object_ref(&api::kind(KIND)),
            "type": kind,
            "reason": reason,
            "message": words,
            "source": { "component": NAME },
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }));
        let api = Api::namespaced(self.cluster.client.clone(), object.home());
        if let Ok(event) = event {
            let _ = self.cluster.write("Event", api.create(&PostParams::default(), &event)).await;
        }
    }
}
