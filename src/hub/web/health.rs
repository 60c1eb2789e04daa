//! `/healthz`, `/readyz` and `/metrics`, which the web listener and the health endpoint both serve.

use super::prometheus;
use crate::control::state::capacity::Gauge;
use crate::hub::cache::{Board, FleetCache};
use crate::hub::files::Files;
use crate::hub::gateway::GatewayService;
use crate::net::http;
use hyper::StatusCode;
use prometheus_client::registry::Registry;
use std::sync::Arc;

#[derive(Clone)]
pub(crate) struct HealthPages {
    pub gateway: Option<GatewayService>,
    pub cache: Option<Arc<FleetCache>>,
    pub files: Files,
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
        let mut faults = self.files.faults();
        let mut warnings = Vec::from_iter(self.gateway.iter().flat_map(GatewayService::warnings));
        faults.extend(self.gateway.as_ref().and_then(GatewayService::doubt));
        let read = |board: &Board| {
            warnings.extend(board.reading.gauges.iter().filter_map(Gauge::warning));
            board.doubt()
        };
        match self.cache.as_ref().map(|cache| cache.read(read)) {
            // A gateway is of use before the fleet has been read, and may be the way to NATS.
            Some(Err(unread)) if self.gateway.is_some() => warnings.push(unread),
            Some(Err(fault) | Ok(Some(fault))) => faults.push(fault),
            Some(Ok(None)) | None => {}
        }
        let lines: String = warnings.iter().map(|line| format!("warning {line}\n")).collect();
        match faults.is_empty() {
            true => http::text(StatusCode::OK, format!("ok\n{lines}")),
            false => http::text(
                StatusCode::SERVICE_UNAVAILABLE,
                format!("{}\n{lines}", faults.join("\n")),
            ),
        }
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
