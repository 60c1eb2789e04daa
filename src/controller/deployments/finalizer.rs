//! The finalizer, and the one question that decides whether a deletion reaches devices.

use super::KIND;
use crate::control::provision::kubernetes::controller::{DEFINITION, GROUP};
use crate::controller::Settings;
use crate::controller::api::{Cluster, Object};
use anyhow::Result;
use k8s_openapi::api::core::v1::Namespace;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::api::{ListParams, Patch, PatchParams};
use kube::{Api, Resource, ResourceExt};
use serde_json::json;

fn name() -> String {
    format!("{GROUP}/remove-workload")
}

pub(super) fn is_set(object: &Object) -> bool {
    object.finalizers().contains(&name())
}

/// It fails if the resource has changed since it was read.
pub(super) async fn set(cluster: &Cluster, object: &Object, is_on: bool) -> Result<()> {
    let others = object.finalizers().iter().filter(|one| **one != name()).cloned();
    let all = Vec::from_iter(others.chain(is_on.then(name)));
    let patch =
        json!({ "metadata": { "resourceVersion": object.resource_version(), "finalizers": all } });
    let api = cluster.objects(KIND, Some(object.home()));
    cluster
        .write(KIND, api.patch(&object.name_any(), &PatchParams::default(), &Patch::Merge(patch)))
        .await?;
    Ok(())
}

/// One that was forced out and made anew brings back the resources that were being deleted with it.
fn is_going(holder: Option<impl Resource>, object: &Object) -> bool {
    let deleted = &object.metadata.deletion_timestamp;
    holder.is_none_or(|one| {
        one.meta().deletion_timestamp.is_some()
            || (deleted.is_some() && one.meta().creation_timestamp >= *deleted)
    })
}

/// Whether its namespace or its definition is being deleted. Kubernetes marks those before it deletes
/// what they hold, so it asks the server, after the resource was read, and never a cache.
pub(super) async fn is_doomed(cluster: &Cluster, object: &Object) -> Result<bool> {
    let namespaces = Api::<Namespace>::all(cluster.client.clone());
    let definitions = Api::<CustomResourceDefinition>::all(cluster.client.clone());
    Ok(is_going(cluster.read(namespaces.get_metadata_opt(object.home())).await?, object)
        || is_going(cluster.read(definitions.get_metadata_opt(DEFINITION)).await?, object))
}

/// It touches no workload, and so needs no Lease.
pub(crate) async fn release_doomed(settings: &Settings, cluster: &Cluster) -> Result<()> {
    let api = cluster.objects(KIND, settings.namespace.as_deref());
    for object in
        cluster.read(api.list(&ListParams::default())).await?.iter().filter(|one| is_set(one))
    {
        if is_doomed(cluster, object).await? {
            set(cluster, object, false).await?;
        }
    }
    Ok(())
}
