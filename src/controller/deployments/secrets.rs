//! Reads the values that a resource takes from Secrets in its namespace.

use super::spec::KeyRef;
use crate::control::identity::signer::SIGNING_KEY;
use crate::control::ops::owned::Secrets;
use crate::control::provision::kubernetes::{self, controller};
use crate::controller::api::Cluster;
use crate::protocol::names::SecretName;
use crate::protocol::stored::Blob;
use crate::sys::text::quote;
use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::Secret;
use kube::{Api, ResourceExt};
use std::collections::BTreeMap;

/// The controller may share a namespace with resources, and those must not get its keys or a login to
/// the cluster.
fn is_barred(secret: &Secret) -> bool {
    let app = secret.labels().get(kubernetes::APP_LABEL);
    secret.type_.as_deref() == Some("kubernetes.io/service-account-token")
        || secret.name_any() == controller::NAME
        || app.is_some_and(|app| kubernetes::APPS.contains(&app.as_str()))
        || secret.data.iter().any(|all| all.contains_key(SIGNING_KEY))
}

fn value(secret: Option<&Secret>, KeyRef { name, key }: &KeyRef) -> Result<Blob> {
    let name = quote(name);
    let secret = secret.with_context(|| format!("there is no Secret {name} in this namespace"))?;
    ensure!(!is_barred(secret), "the Secret {name} holds keys of the fleet or the cluster");
    let found = secret.data.as_ref().and_then(|all| all.get(key));
    Ok(Blob(
        found.with_context(|| format!("the Secret {name} has no key {}", quote(key)))?.0.clone(),
    ))
}

/// Each Secret is read once, so that its keys belong together. The inner error is the resource's fault.
pub(super) async fn read(
    cluster: &Cluster,
    namespace: &str,
    wanted: &BTreeMap<SecretName, KeyRef>,
) -> Result<Result<Secrets>> {
    let api = Api::<Secret>::namespaced(cluster.client.clone(), namespace);
    let mut found = BTreeMap::new();
    // A name goes into the request's path.
    for KeyRef { name, .. } in
        wanted.values().filter(|one| one.name.split('.').all(kubernetes::is_label))
    {
        if !found.contains_key(name) {
            found.extend(cluster.read(api.get_opt(name)).await?.map(|secret| (name, secret)));
        }
    }
    let all = wanted
        .iter()
        .map(|(name, source)| Ok((name.clone(), value(found.get(&source.name), source)?)));
    Ok(all.collect())
}
