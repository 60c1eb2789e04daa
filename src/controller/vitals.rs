//! What is amiss and what has been done, for the log, `/readyz` and `/metrics`.

use crate::net::http;
use crate::sys::task::lock;
use hyper::StatusCode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use std::collections::BTreeMap;
use std::sync::Mutex;

type Labels<const N: usize> = [(&'static str, &'static str); N];

#[derive(Default)]
pub(super) struct Vitals {
    /// By the part that has it, and which one if there are many.
    faults: Mutex<BTreeMap<(&'static str, String), String>>,
    leading: Gauge,
    writes: Family<Labels<2>, Counter>,
    changes: Family<Labels<1>, Counter>,
    pub devices: Gauge,
    /// Those whose resource is not as it should be.
    pub devices_behind: Gauge,
    /// By the reason of their condition `Ready`.
    pub resources: Family<[(&'static str, String); 1], Gauge>,
}

fn result(is_ok: bool) -> (&'static str, &'static str) {
    ("result", if is_ok { "ok" } else { "error" })
}

impl Vitals {
    /// Logs a part's fault when it changes, and when it has passed.
    pub(super) fn report(&self, part: &'static str, fault: Option<String>) {
        self.report_of(part, String::new(), fault);
    }

    pub(super) fn report_of(&self, part: &'static str, which: String, fault: Option<String>) {
        let key = (part, which);
        let mut faults = lock(&self.faults);
        match fault {
            Some(fault) if faults.get(&key) != Some(&fault) => {
                tracing::warn!("{fault}");
                faults.insert(key, fault);
            }
            None if let Some(old) = faults.remove(&key) => tracing::info!("no longer so: {old}"),
            _ => {}
        }
    }

    /// Only the leader has any part but the Lease.
    pub(super) fn set_leading(&self, leads: bool) {
        self.leading.set(leads.into());
        lock(&self.faults).retain(|(part, _), _| *part == "Lease");
        self.devices.set(0);
        self.devices_behind.set(0);
    }

    pub(super) fn count_write(&self, kind: &'static str, is_ok: bool) {
        self.writes.get_or_create(&[("kind", kind), result(is_ok)]).inc();
    }

    pub(super) fn count_change(&self, is_ok: bool) {
        self.changes.get_or_create(&[result(is_ok)]).inc();
    }

    pub(super) fn answer(&self, path: &str) -> http::Response {
        let faults = String::from_iter(lock(&self.faults).values().map(|one| format!("{one}\n")));
        match path {
            "/healthz" => http::text(StatusCode::OK, "ok\n"),
            "/readyz" if !faults.is_empty() => http::text(StatusCode::SERVICE_UNAVAILABLE, faults),
            "/readyz" if self.leading.get() == 0 => http::text(StatusCode::OK, "ok\nstanding by\n"),
            "/readyz" => http::text(StatusCode::OK, "ok\n"),
            "/metrics" => self.metrics(),
            _ => http::text(StatusCode::NOT_FOUND, "try /healthz, /readyz or /metrics\n"),
        }
    }

    fn metrics(&self) -> http::Response {
        let mut all = Registry::with_prefix("fleet_controller");
        let faults = Family::<Labels<1>, Gauge>::default();
        lock(&self.faults)
            .keys()
            .for_each(|(part, _)| _ = faults.get_or_create(&[("part", part)]).inc());
        all.register("fault", "What doesn't work just now, by part", faults);
        all.register("leading", "Whether this copy holds the Lease", self.leading.clone());
        all.register("api_writes", "Requests that write to Kubernetes", self.writes.clone());
        all.register("changes", "Tries to apply or delete a deployment", self.changes.clone());
        all.register("devices", "Devices in the fleet", self.devices.clone());
        all.register(
            "devices_behind",
            "Devices whose resource is yet to be written",
            self.devices_behind.clone(),
        );
        all.register(
            "deployments",
            "FleetDeployments, by the reason of Ready",
            self.resources.clone(),
        );
        http::metrics(all)
    }
}
