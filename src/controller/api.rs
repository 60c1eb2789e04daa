//! The connection to Kubernetes. Every request has a deadline, and every write is counted.

use super::vitals::Vitals;
use crate::control::provision::kubernetes::controller::{GROUP, VERSION};
use crate::net::{system_roots, tls};
use crate::sys::text;
use anyhow::{Context, Result, anyhow};
use futures_util::StreamExt;
use kube::api::{ApiResource, GroupVersionKind, ObjectMeta, Patch};
use kube::core::DynamicResourceScope;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client, Config};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;
use std::borrow::Cow;
use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::{sleep, timeout};

const DEADLINE: Duration = Duration::from_secs(10);
/// The server ends a watch after this many seconds, so a longer silence is a dead connection.
const WATCH_SECONDS: u32 = 60;
const RETRY: Duration = Duration::from_secs(1);

/// One of our resources. Its content stays text, so that one which can't be read spoils no list.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Object {
    api_version: String,
    kind: String,
    pub metadata: ObjectMeta,
    pub spec: Option<Box<RawValue>>,
    pub status: Option<Box<RawValue>>,
}

impl Object {
    /// Its namespace.
    pub(super) fn home(&self) -> &str {
        self.metadata.namespace.as_deref().unwrap_or_default()
    }

    pub(super) fn title(&self) -> String {
        format!("{}/{}", self.home(), self.metadata.name.as_deref().unwrap_or_default())
    }

    pub(super) fn generation(&self) -> i64 {
        self.metadata.generation.unwrap_or_default()
    }
}

impl kube::Resource for Object {
    type DynamicType = ApiResource;
    type Scope = DynamicResourceScope;

    fn kind(of: &ApiResource) -> Cow<'_, str> {
        (&of.kind).into()
    }

    fn group(of: &ApiResource) -> Cow<'_, str> {
        (&of.group).into()
    }

    fn version(of: &ApiResource) -> Cow<'_, str> {
        (&of.version).into()
    }

    fn plural(of: &ApiResource) -> Cow<'_, str> {
        (&of.plural).into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

pub(super) fn kind(name: &str) -> ApiResource {
    ApiResource::from_gvk(&GroupVersionKind::gvk(GROUP, VERSION, name))
}

/// Null if it is absent or can't be read.
pub(super) fn value(part: &Option<Box<RawValue>>) -> Value {
    part.as_ref().and_then(|raw| serde_json::from_str(raw.get()).ok()).unwrap_or_default()
}

pub(super) fn json_patch(steps: Value) -> Result<Patch<()>> {
    Ok(Patch::Json(serde_json::from_value(steps)?))
}

/// `workload-failing` as `WorkloadFailing`.
pub(super) fn camel(code: &str) -> String {
    let words = code.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    words.take(8).map(|word| word[..1].to_uppercase() + &word[1..]).collect()
}

/// A device's or a user's text, fit for a status.
pub(super) fn message(words: &str) -> String {
    text::shorten(&text::escape(words), 1000).into_owned()
}

fn explain(error: kube::Error) -> anyhow::Error {
    match error {
        kube::Error::Api(status) => anyhow!("{}", status.message.trim()),
        other => anyhow!("can't reach Kubernetes: {}", text::chain(&other)),
    }
}

pub(super) struct Cluster {
    pub client: Client,
    pub vitals: Arc<Vitals>,
}

impl Cluster {
    pub(super) async fn connect(vitals: Arc<Vitals>) -> Result<Self> {
        let _ = rustls::crypto::CryptoProvider::clone(&tls::provider()).install_default();
        let mut config = Config::infer()
            .await
            .map_err(|error| anyhow!("{error}"))
            .context("there is no login to Kubernetes; set KUBECONFIG, or run this in a Pod")?;
        // `patches/` keeps the crate from finding the system's authorities by itself.
        config
            .root_cert
            .get_or_insert_with(|| system_roots::load().iter().map(|one| one.to_vec()).collect());
        config.connect_timeout = Some(DEADLINE);
        config.read_timeout = Some(Duration::from_secs(WATCH_SECONDS.into()) + DEADLINE);
        Ok(Self { client: config.try_into().context("the login to Kubernetes")?, vitals })
    }

    pub(super) fn objects(&self, of: &str, namespace: Option<&str>) -> Api<Object> {
        match namespace {
            Some(name) => Api::namespaced_with(self.client.clone(), name, &kind(of)),
            None => Api::all_with(self.client.clone(), &kind(of)),
        }
    }

    pub(super) async fn read<T>(
        &self,
        request: impl Future<Output = kube::Result<T>>,
    ) -> Result<T> {
        let answer = timeout(DEADLINE, request).await;
        answer.map_err(|_| anyhow!("Kubernetes did not answer in time"))?.map_err(explain)
    }

    pub(super) async fn write<T>(
        &self,
        kind: &'static str,
        request: impl Future<Output = kube::Result<T>>,
    ) -> Result<T> {
        let written = self.read(request).await;
        self.vitals.count_write(kind, written.is_ok());
        written
    }

    /// Lists and watches. After any error it lists again: a cluster that was restored or replaced would
    /// leave a resumed watch waiting for a version that is yet to come.
    pub(super) async fn follow(
        &self,
        of: &'static str,
        namespace: Option<&str>,
        mut take: impl FnMut(Event<Object>),
    ) -> Infallible {
        let config = watcher::Config::default().timeout(WATCH_SECONDS);
        loop {
            let mut events = pin!(watcher::watcher(self.objects(of, namespace), config.clone()));
            let error = loop {
                match events.next().await {
                    Some(Ok(event)) => {
                        if matches!(event, Event::InitDone) {
                            self.vitals.report(of, None);
                        }
                        take(event);
                    }
                    Some(Err(error)) => break Some(error),
                    None => break None,
                }
            };
            use watcher::Error::{InitialListFailed, WatchStartFailed};
            // A watch that breaks is no fault, unless the next list fails too.
            if let Some(InitialListFailed(error) | WatchStartFailed(error)) = error {
                let cause = match error {
                    kube::Error::Api(status) if status.code == 404 => {
                        "its definition is missing; apply `fleetctl render crds`".into()
                    }
                    error => explain(error).to_string(),
                };
                self.vitals.report(of, Some(format!("can't watch {of} resources: {cause}")));
            }
            sleep(RETRY).await;
        }
    }
}
