//! `/healthz`, `/readyz` and `/metrics`, which the web listener and the health endpoint both serve.

use super::prometheus;
use crate::hub::cache::FleetCache;
use crate::hub::gateway::GatewayService;
use crate::net::http;
use hyper::StatusCode;
use prometheus_client::registry::Registry;
use std::sync::Arc;

#[derive(Clone)]
pub(crate) struct HealthPages {
    pub gateway: Option<GatewayService>,
    pub cache: Option<Arc<FleetCache>>,
}

impl HealthPages {
    pub(crate) fn answer(&self, path: &str) -> http::Response {
        match path {
            "/healthz" => http::text(StatusCode::OK, "ok\n"),
            "/readyz" => self.readiness(),
            "/metrics" => self.metrics(),
            _ => http::text(StatusCode::NOT_FOUND, "try /healthz, /readyz or /metrics\n"),
        }
    }

    fn readiness(&self) -> http::Response {
        let unread = self.cache.as_ref().and_then(|cache| cache.read(|_| ()).err());
        // A gateway is of use before the fleet has been read, and may be the way to NATS.
        if let (Some(cause), None) = (&unread, &self.gateway) {
            return http::text(StatusCode::SERVICE_UNAVAILABLE, format!("{cause}\n"));
        }
        let warnings = self.gateway.iter().flat_map(GatewayService::warnings).chain(unread);
        let lines: String = warnings.map(|line| format!("warning {line}\n")).collect();
        http::text(StatusCode::OK, format!("ok\n{lines}"))
    }

    fn metrics(&self) -> http::Response {
        let mut registry = Registry::with_prefix("fleet_hub");
        if let Some(gateway) = &self.gateway {
            gateway.register_metrics(&mut registry);
        }
        if let Some(cache) = &self.cache {
            prometheus::register(cache, &mut registry);
        }
        http::metrics(registry)
    }
}
