//! `/healthz`, `/readyz` and `/metrics`.

use super::Status;
use crate::net::http::{self, ListenAddr, Response};
use crate::protocol::condition::{Code, HostCode};
use crate::tunnel::device::Meters;
use hyper::StatusCode;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;
use std::time::Duration;

const RETRY_BIND: Duration = Duration::from_secs(2);

/// Serves for ever. A port that is taken costs the device nothing but this endpoint.
pub(super) async fn serve(address: ListenAddr, status: Status) {
    let listener = loop {
        match address.bind().await {
            Ok(listener) => break listener,
            Err(error) => {
                let problem =
                    format!("can't listen on {address}: {error}; free it or choose another");
                status.set(Code::HealthListenFailed, Some(problem));
                tokio::time::sleep(RETRY_BIND).await;
            }
        }
    };
    status.set(Code::HealthListenFailed, None);
    if let Ok(bound) = listener.local_addr() {
        tracing::info!("health endpoint on {bound}");
    }
    http::serve(listener, move |path| answer(&status, path)).await;
}

fn answer(status: &Status, path: &str) -> Response {
    match path {
        "/healthz" if status.is_wedged() => {
            http::text(StatusCode::SERVICE_UNAVAILABLE, "the agent's main loop is stuck\n")
        }
        "/healthz" => http::text(StatusCode::OK, "ok\n"),
        "/readyz" => readiness(status),
        "/metrics" => http::metrics(metrics(status)),
        _ => http::text(StatusCode::NOT_FOUND, "try /healthz, /readyz or /metrics\n"),
    }
}

fn readiness(status: &Status) -> Response {
    let state = status.state();
    let (code, mut lines) = match state.failures() {
        none if none.is_empty() => (StatusCode::OK, vec!["ok".to_owned()]),
        failures => (StatusCode::SERVICE_UNAVAILABLE, failures),
    };
    lines.extend(state.warnings().iter().map(|line| format!("warning {line}")));
    http::text(code, lines.join("\n") + "\n")
}

/// Built for each scrape, so that an agent nobody scrapes holds none of it.
fn metrics(status: &Status) -> Registry {
    let (state, counters) = (status.state(), status.counters());
    let mut registry = Registry::with_prefix("fleet_agent");
    let labelled = Family::<[(&str, &str); 1], Gauge>::default;

    let build = labelled();
    build.get_or_create(&[("version", crate::sys::version())]).set(1);
    registry.register("build_info", "The agent's version", build);
    let conditions = labelled();
    for code in Code::ALL {
        let raised = state.conditions.contains_key(code);
        conditions.get_or_create(&[("code", code.as_str())]).set(raised.into());
    }
    for code in HostCode::ALL.iter().map(|code| code.as_str()) {
        let raised = state.host_conditions().any(|one| one.code == code);
        conditions.get_or_create(&[("code", code)]).set(raised.into());
    }
    registry.register("condition", "Whether the condition is raised", conditions);
    for (name, help, on) in [
        ("ready", "Whether /readyz answers 200", state.failures().is_empty()),
        ("nats_connected", "Whether the NATS connection is up", state.server.is_some()),
    ] {
        registry.register(name, help, ConstGauge::new(i64::from(on)));
    }
    for (name, help, counter) in [
        ("heartbeats", "Heartbeats published", &counters.heartbeats),
        ("nats_connects", "NATS connections made", &counters.connects),
        ("nats_connect_failures", "Rounds in which no NATS URL worked", &counters.connect_failures),
        ("events_dropped", "Events lost to a full queue while offline", &counters.events_dropped),
    ] {
        registry.register(name, help, counter.clone());
    }
    state.expiries.register(&mut registry);
    if let Some(up) = state.tunnel {
        tunnel_metrics(registry.sub_registry_with_prefix("tunnel"), up, &counters.tunnel);
    }
    registry
}

fn tunnel_metrics(registry: &mut Registry, up: bool, meters: &Meters) {
    registry.register("connected", "Whether the tunnel is up", ConstGauge::new(i64::from(up)));
    registry.register("streams_open", "Visitors' streams now", meters.open.clone());
    for (name, help, counter) in [
        ("connects", "Connections made to the gateway", &meters.connects),
        ("connect_failures", "Attempts that failed", &meters.connect_failures),
        ("streams", "Streams opened", &meters.streams),
        (
            "streams_refused",
            "Streams to a target that is unknown or took no connection",
            &meters.refused,
        ),
        ("sent_bytes", "Carried to visitors", &meters.traffic.sent),
        ("received_bytes", "Carried from visitors", &meters.traffic.received),
    ] {
        registry.register(name, help, counter.clone());
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use tokio::time::{Instant, advance};

    #[tokio::test(start_paused = true)]
    async fn liveness_fails_only_when_the_main_loop_is_long_overdue() {
        let status = Status::default();
        status.set(Code::NatsUnreachable, Some("down".into()));
        status.pulse(Instant::now() + Duration::from_secs(60));
        advance(Duration::from_secs(89)).await;
        assert_eq!(answer(&status, "/healthz").status(), 200);
        advance(Duration::from_secs(2)).await;
        assert_eq!(answer(&status, "/healthz").status(), 503);
    }
}
