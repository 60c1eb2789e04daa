//! Lets one copy work at a time. No clock is compared with another: a Lease has lapsed once this copy
//! has seen it stay the same for its whole duration.

use super::api::Cluster;
use crate::control::provision::kubernetes::controller::NAME;
use anyhow::Result;
use k8s_openapi::api::coordination::v1::{self, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::Api;
use kube::api::PostParams;
use std::time::Duration;
use tokio::time::{Instant, sleep, sleep_until};

const LASTS: Duration = Duration::from_secs(15);
/// The holder stops this long after it last asked, which is well before another may begin.
const TRUSTED_FOR: Duration = Duration::from_secs(10);
const RENEW_EVERY: Duration = Duration::from_secs(4);
const RETRY: Duration = Duration::from_millis(500);

pub(super) struct Lease<'a> {
    cluster: &'a Cluster,
    api: Api<v1::Lease>,
    identity: String,
    /// Another holder's, and since when it has been so.
    seen: Option<(LeaseSpec, Instant)>,
}

impl<'a> Lease<'a> {
    pub(super) fn new(cluster: &'a Cluster, namespace: Option<&str>) -> Self {
        let namespace = namespace.unwrap_or(cluster.client.default_namespace());
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        Self {
            cluster,
            api: Api::namespaced(cluster.client.clone(), namespace),
            identity: format!("{host}_{:08x}", fastrand::u32(..)),
            seen: None,
        }
    }

    fn is_ours(&self, spec: &LeaseSpec) -> bool {
        spec.holder_identity.as_ref() == Some(&self.identity)
    }

    fn is_anothers(&mut self, spec: &LeaseSpec) -> bool {
        let holder = spec.holder_identity.as_ref().filter(|holder| !holder.is_empty());
        let Some(holder) = holder.filter(|_| !self.is_ours(spec)) else { return false };
        if self.seen.as_ref().is_none_or(|(seen, _)| seen.holder_identity != spec.holder_identity) {
            tracing::info!("standing by, since {holder} leads");
        }
        let same = self.seen.take().filter(|(seen, _)| seen == spec);
        self.seen.insert(same.unwrap_or((spec.clone(), Instant::now()))).1.elapsed() < LASTS
    }

    /// Takes or renews it, and gives the time from which that counts. None if another holds it.
    pub(super) async fn take(&mut self) -> Result<Option<Instant>> {
        let taken = self.try_take().await;
        let fault = taken.as_ref().err().map(|error| format!("can't hold the Lease: {error}"));
        self.cluster.vitals.report("Lease", fault);
        taken
    }

    async fn try_take(&mut self) -> Result<Option<Instant>> {
        let asked = Instant::now();
        let found = self.cluster.read(self.api.get_opt(NAME)).await?;
        let exists = found.is_some();
        let mut lease = found.unwrap_or_default();
        let spec = lease.spec.get_or_insert_default();
        if self.is_anothers(spec) {
            return Ok(None);
        }
        spec.renew_time = Some(MicroTime(Timestamp::now()));
        spec.lease_duration_seconds = Some(LASTS.as_secs() as i32);
        if !self.is_ours(spec) {
            spec.holder_identity = Some(self.identity.clone());
            spec.acquire_time = spec.renew_time.clone();
            spec.lease_transitions =
                Some(spec.lease_transitions.map_or(0, |n| n.saturating_add(1)));
        }
        lease.metadata.name = Some(NAME.into());
        let plain = PostParams::default();
        // Both fail if another copy has written since the read.
        match exists {
            true => self.cluster.write("Lease", self.api.replace(NAME, &plain, &lease)).await?,
            false => self.cluster.write("Lease", self.api.create(&plain, &lease)).await?,
        };
        Ok(Some(asked))
    }

    /// Renews it, and completes when it can no longer be counted on.
    pub(super) async fn keep(&mut self, mut taken: Instant) {
        // A process that was frozen is polled before its timers have fired.
        let lapse = |taken: Instant| async move {
            let mut timer = std::pin::pin!(sleep_until(taken + TRUSTED_FOR));
            std::future::poll_fn(|context| match taken.elapsed() >= TRUSTED_FOR {
                true => std::task::Poll::Ready(()),
                false => timer.as_mut().poll(context),
            })
            .await;
        };
        loop {
            let renewal = async {
                sleep(RENEW_EVERY).await;
                loop {
                    match self.take().await {
                        Ok(taken) => return taken,
                        Err(_) => sleep(RETRY).await,
                    }
                }
            };
            let renewed = tokio::select! {
                biased;
                () = lapse(taken) => None,
                renewed = renewal => renewed,
            };
            let Some(renewed) = renewed else { return };
            taken = renewed;
        }
    }

    /// So that another copy need not wait for it to lapse.
    pub(super) async fn give_up(&self) -> Result<()> {
        let mut lease = self.cluster.read(self.api.get(NAME)).await?;
        if let Some(spec) = lease.spec.as_mut().filter(|spec| self.is_ours(spec)) {
            spec.holder_identity = None;
            self.cluster
                .write("Lease", self.api.replace(NAME, &PostParams::default(), &lease))
                .await?;
        }
        Ok(())
    }
}
